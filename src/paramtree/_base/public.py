"""The mark of a class that pickles know by its public name."""

from abc import ABCMeta


class Public(ABCMeta):
    """The metaclass of public classes.

    Such a class keeps its true `__module__`, so `inspect` finds its source. A pickle that named
    that module would break when the class moves. Pickle lets only a metaclass say how a class is
    stored, and `_pickles.py` does so for this one.
    """
