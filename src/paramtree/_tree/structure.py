"""A tree without its arrays, which serves as the key of a compiled program."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import cast

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from paramtree._base.arrays import Array, PyTree, Shape, shape_of
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import join
from paramtree._exec.flat import AnyFlat
from paramtree._layout.layout import CACHE_SIZE, Layout
from paramtree._layout.picks import Picks
from paramtree._tree.flatten import TreeBuilder, flatten
from paramtree._tree.keys import Keys, key_names, key_path
from paramtree._tree.node import Node, is_node
from paramtree._tree.params import Packed, packed_of, params_of, tree_of

# It stands for any array, in a tree of which only the structure counts.
BLANK = cast(Array, jax.ShapeDtypeStruct((), np.float32))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """A tree's structure, and its settings: the leaves that are no arrays."""

    layout: Layout
    kind: type | None  # Of the root. `None` is a bare array, which has `shape`.
    treedef: PyTreeDef
    picks: Picks = field(compare=False)
    # The position, the type and the value of each. Without the type, 1 would equal True.
    settings: tuple[tuple[int, type, object], ...] = ()
    shape: Shape = ()

    def __hash__(self) -> int:
        try:
            return hash((self.layout, self.settings))
        except TypeError:
            raise self._unhashable() from None

    @property
    def is_flat(self) -> bool:
        """Whether it is that of `Params` or `Packed`, whose keys are whole paths."""
        return self.kind is not None and issubclass(self.kind, Node)

    def without_settings(self) -> "Structure":
        """Put `None` in the place of each setting, which JAX's transforms then pass over."""
        return replace(self, settings=())

    def fill(self, buffers: Sequence[object]) -> PyTree:
        """The tree around the `buffers` of `layout`."""
        leaves: list[object] = [None] * self.treedef.num_leaves
        for position, _, value in self.settings:
            leaves[position] = value
        return self.treedef.unflatten(self.picks.put(leaves, buffers))

    def apart(self, paths: Container[str]) -> "Structure":
        """The same tree, in which each of `paths` has a buffer of its own, also in a `Packed`."""
        if self.layout.apart(paths) is self.layout:
            return self

        def one(keys: Keys, x: object) -> object:
            if not isinstance(x, Packed):
                return x
            layout = flatten(x).layout
            layout = layout.apart({p for p in layout.paths if join(key_path(keys), p) in paths})
            return packed_of(layout, [BLANK] * len(layout.groups))

        blank = self.fill([BLANK] * len(self.layout.groups))
        return structure_of(jax.tree.map_with_path(one, blank, is_leaf=is_node))

    def fill_leaves(self, leaves: Sequence[object]) -> PyTree:
        """The tree around one leaf for each path, with `Params` in the place of any `Packed`."""
        return self._unpacked.rebuild(leaves)

    @cached_property
    def _unpacked(self) -> AnyFlat:
        def one(x: object) -> object:
            if not is_node(x):
                return x
            layout = flatten(x).layout.unpacked()
            return params_of(layout, [BLANK] * len(layout.paths))

        blank = self.fill([BLANK] * len(self.layout.groups))
        return flatten(jax.tree.map(one, blank, is_leaf=is_node))

    def _unhashable(self) -> ArgumentTypeError:
        rows = [
            ("/".join(key_names(keys)), f"is a {shorten(type(x).__name__)}")
            for keys, x in jax.tree.leaves_with_path(self.fill([None] * len(self.layout.groups)))
            if not _is_hashable(x)
        ]
        headline = "Leaves that are no arrays pick the compiled program, but these have no hash."
        remedy = "Use frozen forms of them, or keep them out of the parameters."
        return ArgumentTypeError(listing(headline, rows, remedy))


def structure_of(tree: PyTree, flat: AnyFlat | None = None) -> Structure:
    """`flat` is `flatten(tree)`, for a caller that has it."""
    flat = flatten(tree) if flat is None else flat
    if not isinstance(flat.builder, TreeBuilder):
        return structure_of_layout(flat.layout, isinstance(tree, Packed))
    flat.builder.check()
    info = flat.builder.info
    leaves = flat.builder.leaves
    if info.treedef.node_data() is None:
        return Structure(flat.layout, None, info.treedef, info.picks, shape=shape_of(tree))
    settings = tuple([(i, type(leaves[i]), leaves[i]) for i in info.settings])
    return Structure(flat.layout, type(tree), info.treedef, info.picks, settings)


@lru_cache(CACHE_SIZE)
def structure_of_layout(layout: Layout, packed: bool = False) -> Structure:
    """That of `Params` or `Packed`."""
    n = len(layout.groups)
    blank = tree_of(layout, [BLANK] * n, packed or bool(layout.origin))
    return Structure(layout, type(blank), jax.tree.structure(blank), Picks(range(n), n))


def _is_hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True
