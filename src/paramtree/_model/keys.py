"""Random keys of its own for each replica, and for each microbatch."""

import jax
from jax.typing import ArrayLike

from paramtree._base.arrays import PyTree, are_raw_keys
from paramtree._base.dtypes import is_key
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import listing
from paramtree._tree.keys import key_names


def fold_keys(tree: PyTree, index: ArrayLike) -> PyTree:
    """Fold `index` into each random key of `tree`."""

    def fold(x: object) -> object:
        if not isinstance(x, jax.Array) or not is_key(x.dtype):
            return x
        if x.ndim:  # `fold_in` takes only one key.
            return jax.vmap(fold)(x)
        return jax.random.fold_in(x, index)

    return jax.tree.map(fold, tree)


def check_no_raw_keys(what: str, arguments: PyTree, part: str) -> None:
    """Raise for a raw key. `fold_keys` cannot tell it from data, so each `part` would share it."""
    rows = [
        ("/".join(key_names(keys)), f"is uint32{list(x.shape)}")
        for keys, x in jax.tree.leaves_with_path(arguments)
        if are_raw_keys(x)
    ]
    if rows:
        headline = f"{what}: these arguments may be raw keys, of which each {part} needs its own."
        remedy = (
            "Make a key with jax.random.key, or convert one with jax.random.wrap_key_data. Give "
            "other data another dtype."
        )
        raise ArgumentTypeError(listing(headline, rows, remedy))
