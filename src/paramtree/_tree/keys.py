"""From JAX's key paths to ours."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.tree_util import GetAttrKey, SequenceKey

from paramtree._base.arrays import PyTree
from paramtree._base.paths import check_path
from paramtree._tree.node import Key

Keys = tuple[Hashable, ...]  # What `jax.tree.flatten_with_path` gives for a leaf.
# The path of a tree that is one bare array.
ROOT = "value"


def key_name(key: Hashable) -> Any:
    """The attribute's name, the position or the dict's key that `key` stands for."""
    if isinstance(key, GetAttrKey):
        return key.name
    if isinstance(key, SequenceKey):
        return key.idx
    return getattr(key, "key", key)


def key_names(keys: Sequence[Hashable]) -> list[str]:
    return [str(key_name(key)) for key in keys if key is not Key.UNNAMED]


def key_path(keys: Sequence[Hashable]) -> str:
    names = key_names(keys)
    return check_path("/".join(names)) if names else ""


def nodes_by_path(tree: PyTree, test: Callable[[object], bool]) -> dict[str, PyTree]:
    """The outermost nodes of `tree` that pass `test`."""
    rows = jax.tree.leaves_with_path(tree, test)
    return {"/".join(key_names(keys)): x for keys, x in rows if test(x)}


def assign_at(tree: PyTree, keys: Keys, value: object) -> None:
    """Set the attribute or the item of `tree` at `keys`, in place."""
    *above, last = keys
    for key in above:
        tree = getattr(tree, key.name) if isinstance(key, GetAttrKey) else tree[key_name(key)]
    if isinstance(last, GetAttrKey):
        setattr(tree, last.name, value)
    else:
        tree[key_name(last)] = value
