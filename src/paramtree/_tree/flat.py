"""A tree, seen as a layout and buffers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from paramtree._base.dtypes import Shape
from paramtree._exec.guards import on_device
from paramtree._exec.operand import Operand, Rebuild
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers, Layout

T_co = TypeVar("T_co", covariant=True)


class Flat(Operand[T_co]):
    """The arrays of a tree by path, and the way back to a tree of its type."""

    __slots__ = ("_pick", "layout")

    def __init__(
        self,
        layout: Layout,
        buffers: Buffers,
        rebuild: Rebuild[T_co],
        like: Operand[Any] | None = None,
        pick: Callable[[Sequence[Any]], Buffers] = tuple,
    ) -> None:
        """`pick` finds the buffers among the tree's pytree leaves."""
        self.layout, self.buffers, self.rebuild, self._pick = layout, buffers, rebuild, pick
        self.shardings, self.types = (None, None) if like is None else (like.shardings, like.types)

    @property
    def source(self) -> tuple[Layout, Buffers]:
        return self.layout, self.buffers

    def leaves(self) -> Buffers:
        """One array for each path."""
        return regroup(self.layout.unpacked(), self.source)

    def by_path(self) -> dict[str, Any]:
        return dict(zip(self.layout.paths, self.leaves(), strict=True))

    def buffers_of(self, twin: Any) -> Buffers:
        """What stands in the place of each buffer in `twin`, a tree of the same structure."""
        return self._pick(jax.tree.leaves(twin))

    def describe(self) -> list[tuple[Shape, Any]]:
        return self.layout.describe(self.buffers)

    def holding(self, buffers: Buffers) -> "Flat[T_co]":
        return Flat(self.layout, buffers, self.rebuild, None, self._pick)

    def on_device(self) -> "Flat[T_co]":
        return self.holding(on_device(self.layout.buffer_names, self.buffers))
