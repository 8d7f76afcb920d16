"""How one array is sharded on a mesh."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from jax.sharding import PartitionSpec

from paramtree._base.arrays import Shape
from paramtree._base.axes import AnyMesh, axis_names, count_parts, spec_entry
from paramtree._base.errors import ArgumentTypeError, PlacementError
from paramtree._base.messages import shorten
from paramtree._base.public import Public
from paramtree._layout.pairing import check_batch_ndim

Over = str | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class Rule(metaclass=Public):
    """A sharding for a `Placement`. Make one with `split`, `broadcast` or `fsdp`."""

    _kind: Literal["split", "broadcast", "fsdp"]
    _number: int = 0  # The axis of `split`, or the `min_size` of `fsdp`.
    _over: tuple[Hashable, ...] = ()  # The mesh axes. None at all stands for all of them.
    _batch_ndim: int = 0

    def __repr__(self) -> str:
        args = []
        if self._kind == "split":
            args.append(str(self._number))
        if self._kind == "fsdp":
            args.append(f"min_size={self._number}")
        if self._over:
            args.append(f"over={self._over}")
        if self._batch_ndim:
            args.append(f"batch_ndim={self._batch_ndim}")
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


def check_rule(rule: object, mesh: AnyMesh, what: str) -> None:
    """Raise unless `rule` is one, and names only axes of `mesh`, each of them once."""
    if not isinstance(rule, (Rule, PartitionSpec)):
        raise ArgumentTypeError(
            f"{what} is {shorten(repr(rule))}. Use split(axis), broadcast(), fsdp() or a "
            "PartitionSpec."
        )
    if isinstance(rule, Rule):
        names = list(rule._over)
    else:
        names = [name for entry in rule for name in axis_names(entry)]
    for name in names:
        if name not in mesh.axis_names:
            problem = "which the mesh does not have"
        elif names.count(name) > 1:
            problem = "more than once"
        else:
            continue
        raise PlacementError(
            f"{what} names the mesh axis {name!r}, {problem}. Available: {dict(mesh.shape)}."
        )


def partition_spec(rule: Rule | PartitionSpec, shape: Shape, mesh: AnyMesh) -> PartitionSpec | str:
    """The sharding of an array under `rule`, or the reason why it has none."""
    if not isinstance(rule, Rule):
        return _why_unfit(rule, shape, mesh) or rule
    over = rule._over or tuple(mesh.axis_names)
    axis = _axis_to_split(rule, shape, count_parts(over, mesh))
    if axis is None:
        return PartitionSpec()
    if not -len(shape) <= axis < len(shape):
        return f"shape {shape} has no axis {axis}"
    whole_axes = [None] * (axis % len(shape))
    spec = PartitionSpec(*whole_axes, spec_entry(over))
    return _why_unfit(spec, shape, mesh) or spec


def _axis_to_split(rule: Rule, shape: Shape, n_parts: int) -> int | None:
    if rule._kind == "split":
        return rule._number
    if not asks_fsdp(rule, shape):
        return None
    even = [axis for axis in range(rule._batch_ndim, len(shape)) if shape[axis] % n_parts == 0]
    return max(even, key=lambda axis: shape[axis], default=None)


def _why_unfit(spec: PartitionSpec, shape: Shape, mesh: AnyMesh) -> str | None:
    """Why an array of `shape` cannot be split as `spec` says, or `None` if it can."""
    if len(spec) > len(shape):
        return f"shape {shape} has fewer axes than {spec}"
    for axis, entry in enumerate(spec):
        names = axis_names(entry)
        n_parts = count_parts(names, mesh)
        if shape[axis] % n_parts:
            return (
                f"axis {axis} of shape {shape} has size {shape[axis]}, which does not divide by "
                f"{n_parts} (mesh axes {', '.join(map(repr, names))})"
            )
    return None
