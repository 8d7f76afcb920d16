"""The fields of some state: its parts that are keyed by the paths of parameters, as `mu` is.

One is a `Params` or a `Packed`, or else a tree of the parameters' own type.
"""

from typing import Any

import jax
from jax.tree_util import GetAttrKey

from paramtree._base.dtypes import is_floating, shape_of
from paramtree._base.paths import first_in
from paramtree._base.states import HYPERPARAMS, OTHER_DICTS
from paramtree._tree.flatten import flatten
from paramtree._tree.mold import Mold
from paramtree._tree.node import is_node

Keys = tuple[Any, ...]
_HYPERPARAMS, _OTHER_DICTS = GetAttrKey(HYPERPARAMS), tuple(map(GetAttrKey, OTHER_DICTS))


def is_field(mold: Mold | None, keys: Keys, x: Any) -> bool:
    """Whether `x`, at `keys` in the state, is one. `mold` is that of the parameters."""
    if is_node(x):
        return keys[-1:] != (_HYPERPARAMS,)
    if mold is None or not keys or keys[-1] in _OTHER_DICTS:
        return False
    if mold.kind is None:
        is_float = hasattr(x, "dtype") and is_floating(x.dtype) and _HYPERPARAMS not in keys
        return is_float and shape_of(x)[x.ndim - len(mold.shape) :] == mold.shape
    if type(x) is not mold.kind or not (paths := flatten(x).layout.paths):
        return False
    if mold.kind is tuple:  # So is the state of a chain, which has more below each position.
        return all(path in mold.layout.index for path in paths)
    return all(first_in(mold.layout.index, path) for path in paths)


def parts_of(state: Any, mold: Mold | None) -> tuple[list[tuple[Keys, Any]], Any]:
    """`state`, flattened with its keys as far as its fields and nodes."""
    return jax.tree.flatten_with_path(
        state, lambda keys, x: is_node(x) or is_field(mold, keys, x), is_leaf_takes_path=True
    )


def fields_of(state: Any, mold: Mold | None) -> list[tuple[Keys, Any]]:
    """The keys and the tree of each field in `state`."""
    return [row for row in parts_of(state, mold)[0] if is_field(mold, *row)]
