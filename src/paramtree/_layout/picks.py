"""Taking some items out of a tuple and putting new ones back, with no Python code for each."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Protocol, TypeVar

T = TypeVar("T")


class Getter(Protocol):
    def __call__(self, items: Sequence[T], /) -> tuple[T, ...]:
        """The items at some fixed positions."""


def getter(positions: Sequence[int]) -> Getter:
    """Like `itemgetter`, but it gives a tuple for one position and for none too."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple([items[i] for i in positions])


class Picks:
    """The items at `positions`, in that order, among `total`."""

    def __init__(self, positions: Sequence[int], total: int) -> None:
        self.whole = list(positions) == list(range(total))
        self.pick: Getter = tuple if self.whole else getter(positions)
        # `put` appends the new items to the old ones, and picks its result from that sequence.
        replacements = {position: total + n for n, position in enumerate(positions)}
        self._merge = getter([replacements.get(i, i) for i in range(total)])

    def put(self, items: Sequence[T], new: Sequence[T]) -> tuple[T, ...]:
        """Replace the picked `items` with `new`."""
        return tuple(new) if self.whole else self._merge((*items, *new))
