"""The nodes in which plain optax would get a tree, and what a `Packed` remembers of them."""

from collections.abc import Container, Iterable
from functools import lru_cache
from itertools import compress

import jax
from jax.tree_util import DictKey

from paramtree._base.arrays import PyTree
from paramtree._base.paths import join, nest, scopes, segments
from paramtree._layout.layout import CACHE_SIZE
from paramtree._layout.selectors import IS_TRAINABLE, resolve
from paramtree._tree import flax
from paramtree._tree.keys import ROOT, Keys, key_name, key_path
from paramtree._tree.node import is_node
from paramtree._tree.structure import BLANK, Structure

# The values of `Layout.origin`, which pickles keep. No text stands for `Params`.
DICTS = "dicts"
NNX = "nnx"
OTHER = "other"


def as_plain_tree(structure: Structure, paths: Iterable[str]) -> PyTree:
    """Build a tree of blanks for plain optax to see.

    An NNX module becomes an `nnx.State` of its variables at `paths`. A `Packed` becomes the kind of
    tree that it came from, where that is known.
    """
    kept = set(paths)
    kept |= scopes(kept)

    def convert(keys: Keys, node: PyTree) -> PyTree:
        scope = key_path(keys)
        if is_node(node):
            return _from_paths(node._layout.origin, node._layout.paths, kept, scope) or node
        if not flax.is_nnx(node) or flax.is_variable(node):
            return node
        rows = jax.tree.leaves_with_path(node, lambda x: is_node(x) or flax.is_variable(x))
        chosen = [(keys, x) for keys, x in rows if join(scope, key_path(keys)) in kept]
        return flax.make_state({tuple(map(key_name, keys)): x for keys, x in chosen})

    blank = structure.fill([BLANK] * len(structure.layout.groups))
    return jax.tree.map_with_path(convert, blank, is_leaf=lambda x: is_node(x) or flax.is_nnx(x))


def _from_paths(origin: str, paths: Iterable[str], kept: Container[str], scope: str = "") -> PyTree:
    """A tree of blanks of the kind `origin`, or `None` where that cannot be built from paths."""
    if origin == DICTS:
        return nest(dict.fromkeys(paths, BLANK))
    param = flax.nnx_class("Param")
    if origin != NNX or not param:
        return None
    variables = {}
    for path in paths:
        if join(scope, path) in kept:
            *names, _value = segments(path)
            variables[tuple(int(n) if n.isdecimal() else n for n in names)] = param(BLANK)
    return flax.make_state(variables)


@lru_cache(CACHE_SIZE)
def origin_of(structure: Structure) -> str:
    """Find the kind of tree that shows a mask the same keys as this one does."""
    layout = structure.layout
    if structure.is_flat:
        return layout.origin
    trained = set(compress(layout.paths, resolve(layout, IS_TRAINABLE, "pack")))
    tree = as_plain_tree(structure, trained)
    found = _keys_of(tree, trained)
    in_variables = bool(trained) and all(path.endswith(f"/{flax.VALUE}") for path in trained)
    candidates = [DICTS, NNX] if in_variables else [DICTS]
    for origin in candidates:
        if found == _keys_of(_from_paths(origin, layout.paths, trained), trained):
            return origin
    # A mask sees the keys of `Params` in a flat dict of whole paths, and in a tree of `Params`.
    is_flat = all(
        list(map(type, keys)) == [DictKey] and kind is type(BLANK) for keys, kind in found
    )
    return "" if is_flat or origins_in(tree) == {""} else OTHER


def origins_in(tree: PyTree) -> set[str]:
    """Those of each `Params` and `Packed` in `tree`."""
    return {x._layout.origin for x in jax.tree.leaves(tree, is_node) if is_node(x)}


def _keys_of(tree: PyTree, paths: Container[str]) -> set[tuple[Keys, type]]:
    """The keys of the leaves at `paths`, or of their NNX variables, with the class of each."""
    return {
        (keys, type(x))
        for keys, x in jax.tree.leaves_with_path(tree, flax.is_variable)
        if flax.is_variable(x) or (key_path(keys) or ROOT) in paths
    }
