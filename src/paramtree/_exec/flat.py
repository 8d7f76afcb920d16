"""`Flat`: any tree, seen as a layout and buffers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeVar

import jax
import numpy as np

from paramtree._base.arrays import NUMBERS, Array, ArrayType, PyTree
from paramtree._base.dtypes import DType
from paramtree._base.shardings import Shardings, shardings_of
from paramtree._exec.guards import on_device
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import TypesByPath, types_by_path

T_co = TypeVar("T_co", covariant=True)


class Rebuild(Protocol[T_co]):
    def __call__(self, buffers: Iterable[Array], like: "Flat[Any] | None" = None, /) -> T_co:
        """Make a tree around other buffers, which have the shardings and dtypes of `like`."""


@dataclass(frozen=True, eq=False)
class Types:
    """The shape and dtype of each buffer, as a key that hashes in constant time."""

    each: tuple[ArrayType, ...]


_interned = lru_cache(CACHE_SIZE)(Types)


def _stand_in(leaf: object) -> Array:
    """What is no number counts as a float, so that a job takes it and says what it is."""
    return np.asarray(leaf if type(leaf) in NUMBERS else 0.0)


def _as_tuple(buffers: Iterable[Array], like: object = None) -> Any:
    return tuple(buffers)


class Flat(Generic[T_co]):
    """The arrays of a tree by path, and the way back to a tree of its type.

    Arrays never change, so their shardings, shapes and dtypes are read once.

    Args:
        layout: The tree's paths.
        buffers: One for each group of `layout`.
        rebuild: By default the result is a tuple of buffers.
        like: A tree whose buffers have the same shardings and dtypes.
        pick: Finds the buffers among the tree's pytree leaves.
    """

    __slots__ = ("_pick", "buffers", "dtypes", "layout", "rebuild", "shardings", "types")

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
        self.dtypes: frozenset[DType] | None = None if like is None else like.dtypes
        self.types: Types | None = None

    def read_shardings(self) -> Shardings:
        self.shardings = shardings_of(self.buffers)
        return self.shardings

    def read_dtypes(self) -> frozenset[DType]:
        self.dtypes = frozenset([x.dtype for x in self.buffers if hasattr(x, "dtype")])
        return self.dtypes

    def read_types(self) -> Types:
        arrays = [x if hasattr(x, "dtype") else _stand_in(x) for x in self.buffers]
        self.types = _interned(tuple([(x.shape, x.dtype) for x in arrays]))
        return self.types

    @property
    def source(self) -> tuple[Layout, Buffers]:
        return self.layout, self.buffers

    def leaves(self) -> Buffers:
        """One array for each path."""
        return regroup(self.layout.unpacked(), self.source)

    def by_path(self) -> dict[str, Any]:
        return dict(zip(self.layout.paths, self.leaves(), strict=True))

    def buffers_of(self, twin: PyTree) -> Buffers:
        """What stands in the place of each buffer in `twin`, a tree of the same structure."""
        return self._pick(jax.tree.leaves(twin))

    def describe(self) -> list[ArrayType]:
        return self.layout.describe(self.buffers)

    def types_by_path(self, mask: Mask | None = None) -> TypesByPath:
        return types_by_path(self.layout, self.buffers, mask)

    def with_buffers(self, buffers: Buffers) -> "Flat[T_co]":
        return Flat(self.layout, buffers, self.rebuild, None, self._pick)

    def on_device(self) -> "Flat[T_co]":
        return self.with_buffers(on_device(self.layout.buffer_names, self.buffers))
