"""All that keeps stored pickles loading. The names in them do not follow the source when it moves.

A public class or function goes by its public name, and a private class by its name here. For a
class with the metaclass `Public`, pickle is told that name. Functions, errors, NamedTuples and
private classes get it as their `__module__`.
"""

import copyreg
import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from paramtree._base.public import Public
from paramtree._exec.flat import Flat
from paramtree._inspect.difference import Diff
from paramtree._inspect.outline import Line
from paramtree._inspect.summary import Summary
from paramtree._layout.layout import Layout, Shared
from paramtree._model.deferred import TracedInitializerError
from paramtree._model.materialize import Stacked
from paramtree._model.result import Result, Start
from paramtree._tree.node import _load_node
from paramtree._tree.optax_state import LabelledRules, LossScale, OptState, ScaledOptState
from paramtree._update.average import ScheduledAverage, _Average
from paramtree.optim._adam import ResettableAdamState


class Outside(int):
    """What version 0.3.0 pickled as the start of a run on a tree. It loads as a `Start`."""

    def __new__(cls, clock: int) -> Start:  # type: ignore[misc]
        return Start(clock, is_on_tree=True)


_PRIVATE = (
    LabelledRules,
    Layout,
    Line,
    LossScale,
    OptState,
    Outside,
    ResettableAdamState,
    ScaledOptState,
    ScheduledAverage,
    Shared,
    Stacked,
    Start,
    TracedInitializerError,
    _Average,
    _load_node,
)
# Pickles of earlier versions name these modules, for things that have moved since.
_OLD_MODULES = (
    "_exec.operand",
    "_model.deferred",
    "_model.result",
    "_train.state",
    "_tree.errors",
    "_tree.flat",
    "_tree.layout",
    "_tree.leafwise",
    "_tree.packed",
    "_tree.selectors",
    "_update.delayed",
    "_update.store",
    "_update.targets",
    "_update.vectors",
    "_view.difference",
    "_view.outline",
    "_view.statistics",
    "_view.summary",
    "layers._linear",
    "layers._stateless",
    "sharding._cast",
)


_NAMES: dict[type, tuple[str, str]] = {}  # The lasting module and name of each `Public` class.


def settle_names(packages: Iterable[ModuleType]) -> None:
    """Give everything that `packages` export, and each private class above, its lasting name."""
    # Earlier versions let cloudpickle store a tree's `Flat`, under one of these two names.
    lasting = SimpleNamespace(Flat=Flat, Operand=Flat)
    public = [(p.__name__, name, getattr(p, name)) for p in packages for name in p.__all__]
    private = [(__name__, value.__name__, value) for value in _PRIVATE]
    for module, name, value in [*public, *private]:
        if isinstance(value, Public) and value not in _PRIVATE:
            _NAMES[value] = module, name
        else:
            _rename(value, module)
        setattr(lasting, name, value)
    for name in _OLD_MODULES:
        # An old module may still exist. Either way, a name that it lacks is looked up in `lasting`.
        old = f"paramtree.{name}"
        stand_in = sys.modules.setdefault(old, ModuleType(old))
        vars(stand_in)["__getattr__"] = partial(getattr, lasting)


def _reduce_class(cls: type) -> tuple[Callable[[str, str], type], tuple[str, str]] | str:
    """How pickle stores `cls`. A user's subclass goes by its own module and name, as usual."""
    return (_load_class, _NAMES[cls]) if cls in _NAMES else cls.__qualname__


def _load_class(module: str, name: str) -> type:
    cls: type = getattr(sys.modules[module], name)
    return cls


copyreg.pickle(Public, _reduce_class)  # type: ignore[arg-type]


def _load_result(result: Result, state: dict[str, object]) -> None:
    vars(result).update(state)
    # Up to version 0.3.0 this was the clock alone. Before protocol 2, pickle does not call
    # `Outside.__new__`, so one of those arrives as an int too.
    clock = state.get("_started")
    if isinstance(clock, int):
        vars(result)["_started"] = Start(int(clock), is_on_tree=isinstance(clock, Outside))


def _load_diff(diff: Diff, state: dict[str, object]) -> None:
    vars(diff).update({"relative": {}, "_kinds": {}} | state)  # Version 0.1.0 lacks these.


def _load_summary(summary: Summary, state: dict[str, Any]) -> None:
    vars(summary).update(state)
    if "nbytes_per_device" not in state:  # The pickle is from version 0.1.0.
        layout = state["_layout"]
        buffers = state["_buffers"]
        Summary.__init__(summary, layout, layout.describe(buffers), buffers, state["_depth"])


Result.__setstate__ = _load_result  # type: ignore[attr-defined]
Diff.__setstate__ = _load_diff  # type: ignore[attr-defined]
Summary.__setstate__ = _load_summary  # type: ignore[attr-defined]


def _rename(value: object, module: str) -> None:
    """Make `module` the one that pickle stores for `value`."""
    if inspect.isclass(value):
        # `doctest` leaves out a method whose module is not that of its class.
        for member in vars(value).values():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) and function.__module__ == value.__module__:
                function.__module__ = module
    if not inspect.ismodule(value):
        value.__module__ = module
