"""A tree, seen as a layout and buffers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeVar

import jax

from paramtree._base.devices import Shardings, shardings_of
from paramtree._base.dtypes import ArrayType
from paramtree._exec.guards import on_device
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout

T_co = TypeVar("T_co", covariant=True)


class Rebuild(Protocol[T_co]):
    def __call__(self, buffers: Iterable[Any], like: "Flat[Any] | None" = None, /) -> T_co:
        """Make a tree around other buffers, with the shardings, shapes and dtypes of `like`."""


@dataclass(frozen=True, eq=False)
class Types:
    """The shape and dtype of each buffer, as a key that hashes in constant time."""

    each: tuple[ArrayType, ...]


_interned = lru_cache(CACHE_SIZE)(Types)


def _as_tuple(buffers: Iterable[Any], like: object = None) -> Any:
    return tuple(buffers)


class Flat(Generic[T_co]):
    """The arrays of a tree by path, and the way back to a tree of its type.

    Arrays never change, so their shardings, shapes and dtypes are read once.

    Args:
        layout: The tree's paths.
        buffers: One for each group of `layout`.
        rebuild: By default the result is a tuple of buffers.
        like: A tree whose buffers have the same shardings, shapes and dtypes.
        pick: Finds the buffers among the tree's pytree leaves.
    """

    __slots__ = ("_pick", "buffers", "layout", "rebuild", "shardings", "types")

    def __init__(
        self,
        layout: Layout,
        buffers: Buffers,
        rebuild: Rebuild[T_co] = _as_tuple,
        like: "Flat[Any] | None" = None,
        pick: Callable[[Sequence[Any]], Buffers] = tuple,
    ) -> None:
        self.layout, self.buffers, self.rebuild, self._pick = layout, buffers, rebuild, pick
        self.shardings: Shardings | None = None if like is None else like.shardings
        self.types: Types | None = None if like is None else like.types

    def read_shardings(self) -> Shardings:
        self.shardings = shardings_of(self.buffers)
        return self.shardings

    def read_types(self) -> Types:
        self.types = _interned(tuple([(x.shape, x.dtype) for x in self.buffers]))
        return self.types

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

    def describe(self) -> list[ArrayType]:
        return self.layout.describe(self.buffers)

    def with_buffers(self, buffers: Buffers) -> "Flat[T_co]":
        return Flat(self.layout, buffers, self.rebuild, None, self._pick)

    def on_device(self) -> "Flat[T_co]":
        return self.with_buffers(on_device(self.layout.buffer_names, self.buffers))
