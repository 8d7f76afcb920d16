"""The names that pickles hold. They do not follow the source when it moves.

A public class or function goes by its public name, and a private class by its name here.
"""

import inspect
import sys
from collections.abc import Iterable
from types import ModuleType

from paramtree._base import errors
from paramtree._layout import layout, selectors
from paramtree._layout.layout import Layout, Shared
from paramtree._model.drawing import Stacked
from paramtree._model.result import Outside
from paramtree._train import state
from paramtree._tree.opt_state import LabelledRules, OptState
from paramtree._update.average import ScheduledAverage, _Average
from paramtree._view.outline import Line
from paramtree.optim._adam import ResettableAdamState

_PRIVATE = (
    LabelledRules,
    Layout,
    Line,
    OptState,
    Outside,
    ResettableAdamState,
    ScheduledAverage,
    Shared,
    Stacked,
    _Average,
)
# The modules that pickles of version 0.1.0 name, and where their contents are.
_MOVED = {"_tree.errors": errors, "_tree.layout": layout, "_tree.selectors": selectors}


def settle_names(packages: Iterable[ModuleType]) -> None:
    """Give everything that `packages` export, and each private class above, its lasting name."""
    for package in packages:
        for name in package.__all__:
            _rename(getattr(package, name), package.__name__)
    for cls in _PRIVATE:
        _rename(cls, __name__)
    sys.modules.update({f"paramtree.{old}": module for old, module in _MOVED.items()})
    vars(state)["OptState"] = OptState  # They name it there too.


def _rename(value: object, module: str) -> None:
    if inspect.isclass(value):
        # `doctest` leaves out a method whose module is not that of its class.
        for member in vars(value).values():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) and function.__module__ == value.__module__:
                function.__module__ = module
    if not inspect.ismodule(value):
        value.__module__ = module
