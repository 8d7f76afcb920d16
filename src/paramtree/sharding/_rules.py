"""How one array is sharded on a mesh."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from paramtree._base.arrays import Shape
from paramtree._base.axes import axis_names, count_parts
from paramtree._base.errors import ArgumentTypeError, PlacementError
from paramtree._base.messages import shorten
from paramtree._base.public import Public
from paramtree._layout.pairing import check_batch_ndim

Over = str | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class Rule(metaclass=Public):
    """A sharding for a `Placement`. Make one with `split`, `broadcast` or `fsdp`."""

    _kind: str
    _number: int = 0  # The axis of `split`, or the `min_size` of `fsdp`.
    _over: tuple[str, ...] = ()
    _batch_ndim: int = 0

    def __repr__(self) -> str:
        first = {"split": [str(self._number)], "fsdp": [f"min_size={self._number}"]}
        args = first.get(self._kind, []) + [f"over={self._over}"] * bool(self._over)
        args += [f"batch_ndim={self._batch_ndim}"] * bool(self._batch_ndim)
        return f"{self._kind}({', '.join(args)})"


def split(axis: int, over: Over = None) -> Rule:
    """Split the array's `axis` over the mesh axes `over`, by default all of them."""
    if not isinstance(axis, int):
        raise ArgumentTypeError(
            f"split: axis is the array's axis, an int, not {axis!r}. Name the mesh axis with over=."
        )
    return Rule("split", axis, axis_names(over))


def broadcast() -> Rule:
    """Keep a whole copy on every device."""
    return Rule("broadcast")


def fsdp(over: Over = None, min_size: int = 2**14, *, batch_ndim: int = 0) -> Rule:
    """Split the largest axis that divides evenly over the mesh axes `over`, by default all.

    Args:
        over: The name of a mesh axis, or several.
        min_size: An array with fewer elements is broadcast, and so is one with no such axis.
        batch_ndim: How many leading axes are never split. Pass 1 for a stack of layers: a scan
            over a split axis gathers all of it.

    Returns:
        A value for the rule table of a `Placement`.
    """
    check_batch_ndim(batch_ndim, "fsdp")
    return Rule("fsdp", min_size, axis_names(over), batch_ndim)


def asks_fsdp(rule: Rule | PartitionSpec, shape: Shape) -> bool:
    """Whether `rule` is `fsdp`, and an array of `shape` is large enough for it."""
    return isinstance(rule, Rule) and rule._kind == "fsdp" and math.prod(shape) >= rule._number


def check_rule(rule: Any, mesh: Any, what: str) -> None:
    if not isinstance(rule, (Rule, PartitionSpec)):
        raise ArgumentTypeError(
            f"{what} is {shorten(repr(rule))}. Use split(axis), broadcast(), fsdp() or a "
            "PartitionSpec."
        )
    names = rule._over if isinstance(rule, Rule) else [n for e in rule for n in axis_names(e)]
    for name in names:
        if name not in mesh.axis_names or names.count(name) > 1:
            problem = (
                "more than once" if name in mesh.axis_names else "which the mesh does not have"
            )
            raise PlacementError(
                f"{what} names the mesh axis {name!r}, {problem}. Available: {dict(mesh.shape)}."
            )


def partition_spec(rule: Rule | PartitionSpec, shape: Shape, mesh: Any) -> PartitionSpec | str:
    """The sharding of an array under `rule`, or the reason why it has none."""
    if isinstance(rule, Rule):
        over = rule._over or tuple(mesh.axis_names)
        axis: int | None = rule._number if rule._kind == "split" else None
        if asks_fsdp(rule, shape):
            axes = range(rule._batch_ndim, len(shape))
            even = [i for i in axes if shape[i] % count_parts(over, mesh) == 0]
            axis = max(even, key=shape.__getitem__, default=None)
        if axis is None:
            return PartitionSpec()
        if not -len(shape) <= axis < len(shape):
            return f"shape {shape} has no axis {axis}"
        rule = PartitionSpec(*[None] * (axis % len(shape)), over[0] if len(over) == 1 else over)
    if len(rule) > len(shape):
        return f"shape {shape} has fewer axes than {rule}"
    for i, entry in enumerate(rule):
        names = axis_names(entry)
        if shape[i] % count_parts(names, mesh):
            return (
                f"axis {i} of shape {shape} has size {shape[i]}, which does not divide by "
                f"{count_parts(names, mesh)} (mesh axes {', '.join(map(repr, names))})"
            )
    return rule
