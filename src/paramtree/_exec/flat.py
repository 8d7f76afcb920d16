"""`Flat`: any tree, seen as a layout and buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import numpy as np

from paramtree._base.arrays import NUMBERS, Array, ArrayType, PyTree
from paramtree._base.dtypes import DType
from paramtree._base.shardings import Shardings, shardings_of
from paramtree._exec.guards import on_device
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import TypesByPath, types_by_path

Tree = TypeVar("Tree", covariant=True)


class Builder(Generic[Tree]):
    """The way from buffers back to one kind of tree."""

    __slots__ = ()

    def build(self, buffers: Buffers, like: "AnyFlat | None") -> Tree:
        """Make the tree. If `like` is given, `buffers` have its shardings and dtypes."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if `build` would. A call that donates has to know before it starts."""

    def pick(self, leaves: Sequence[Any]) -> Buffers:
        """Find the buffers among the tree's pytree leaves."""
        return tuple(leaves)


class _TupleBuilder(Builder[Buffers]):
    def build(self, buffers: Buffers, like: "AnyFlat | None") -> Buffers:
        return buffers


@dataclass(frozen=True, eq=False)
class Types:
    """The shape and dtype of each buffer, as a key that hashes in constant time."""

    each: tuple[ArrayType, ...]


_interned_types = lru_cache(CACHE_SIZE)(Types)


class Flat(Generic[Tree]):
    """The arrays of a tree by path, and the way back to a tree of its type.

    Arrays never change, so their shardings, shapes and dtypes are read only once.

    Args:
        layout: The tree's paths.
        buffers: One for each group of `layout`. Until `on_device`, they may also be NumPy arrays,
            abstract shapes, or whatever a user has mapped a `Params` to.
        builder: The way back.
        like: A tree whose buffers have the same shardings and dtypes.
        dtypes: Without `like`, those of the buffers if they are known.
    """

    __slots__ = ("_dtypes", "_shardings", "_types", "buffers", "builder", "layout")

    def __init__(
        self,
        layout: Layout,
        buffers: Buffers,
        builder: Builder[Tree],
        like: "AnyFlat | None" = None,
        dtypes: frozenset[DType] | None = None,
    ) -> None:
        self.layout = layout
        self.buffers = buffers
        self.builder = builder
        self._shardings: Shardings | None = None if like is None else like._shardings
        self._dtypes: frozenset[DType] | None = dtypes if like is None else like._dtypes
        self._types: Types | None = None

    def rebuild(self, buffers: Iterable[Any]) -> Tree:
        """A tree of this one's type, with something else in the place of each buffer."""
        return self.builder.build(tuple(buffers), None)

    def shardings(self) -> Shardings:
        if self._shardings is None:
            self._shardings = shardings_of(self.buffers)
        return self._shardings

    def dtypes(self) -> frozenset[DType]:
        if self._dtypes is None:
            self._dtypes = frozenset([x.dtype for x in self.buffers if hasattr(x, "dtype")])
        return self._dtypes

    def types(self) -> Types:
        if self._types is None:
            self._types = _interned_types(tuple(map(_type_of, self.buffers)))
        return self._types

    @property
    def source(self) -> Source:
        return Source(self.layout, self.buffers)

    def leaves(self) -> Buffers:
        """One array for each path."""
        return regroup(self.layout.unpacked(), self.source)

    def by_path(self) -> dict[str, Array]:
        return dict(zip(self.layout.paths, self.leaves(), strict=True))

    def buffers_of(self, twin: PyTree) -> tuple[Any, ...]:
        """What stands in the place of each buffer in `twin`, a tree of the same structure."""
        return self.builder.pick(jax.tree.leaves(twin))

    def describe(self) -> list[ArrayType]:
        return self.layout.describe(self.buffers)

    def types_by_path(self, mask: Mask | None = None) -> TypesByPath:
        return types_by_path(self.layout, self.buffers, mask)

    def with_buffers(self, buffers: Buffers) -> "Flat[Tree]":
        return Flat(self.layout, buffers, self.builder)

    def on_device(self) -> "Flat[Tree]":
        return self.with_buffers(on_device(self.layout.buffer_names, self.buffers))


AnyFlat: TypeAlias = Flat[object]


def bare(layout: Layout, buffers: Iterable[Any]) -> Flat[Buffers]:
    """Buffers that belong to no tree. They are rebuilt as a tuple."""
    return Flat(layout, tuple(buffers), _TupleBuilder())


def _type_of(leaf: Any) -> ArrayType:
    if not hasattr(leaf, "dtype"):
        # What is no number counts as a float, so that a job takes it and says what it is.
        leaf = np.asarray(leaf if type(leaf) in NUMBERS else 0.0)
    return ArrayType(leaf.shape, leaf.dtype)
