"""The `state` that a loss returns under `scope=False`."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import ArrayLike

from paramtree._base.arrays import Array, PyTree, as_array, cast, is_python_number
from paramtree._base.dtypes import holds
from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._layout.layout import Layout
from paramtree._layout.pairing import TypesByPath, check_pair
from paramtree._layout.tags import STATE
from paramtree._tree.flatten import flatten
from paramtree._tree.structure import structure_of

_FROM_THE_ROOT = (
    "Give each leaf its path from the root of the parameters, as in state={'stats': new}. Only "
    "arrays are written, and a Python int in the parameters is none. Other values go into aux=."
)


def check_state(state: PyTree, leaves: TypesByPath, given: Mapping[str, object]) -> PyTree:
    """Convert `state` to arrays in the dtypes of their `leaves`, with `None` for all else.

    The loss may also hand back a setting of the tree that it was `given`, if it is unchanged.
    """

    def as_leaf(path: str, x: ArrayLike) -> Array | None:
        if is_python_number(x):
            if path in leaves and holds(leaves[path].dtype, x):
                return jnp.asarray(x, leaves[path].dtype)
            is_unchanged_setting = type(given.get(path)) is type(x) and given[path] == x
            if is_unchanged_setting:
                return None
        return as_array(path, x)

    flat = flatten(state, numbers=True)
    state = flat.rebuild(map(as_leaf, flat.layout.buffer_names, flat.buffers))
    flat = flatten(state)
    check_pair(
        "The loss",
        ("the parameters", leaves),
        ("the state that it returns", flat.types_by_path()),
        _FROM_THE_ROOT,
        unfit_remedy="A leaf keeps its shape. Under jax.vmap, reduce the new value first.",
        allow_missing=True,
    )
    buffers = []
    for (first_member, *_), x in zip(flat.layout.groups, flat.buffers, strict=True):
        path = flat.layout.paths[first_member]  # The members of a buffer have one dtype.
        buffers.append(cast(x, leaves[path].dtype))
    return structure_of(state, flat).without_settings().fill(buffers)


def check_untrained(returned: Layout, trained: Layout) -> None:
    """Raise if the `returned` state has a leaf that the optimizer is to write too."""
    # A leaf with the tag `state` is let through: `value_and_grad(where=None)` differentiates by it.
    pairs = zip(trained.paths, trained.tags, strict=True)
    rows = [path for path, tags in pairs if path in returned.index and STATE not in tags]
    if rows:
        headline = "The loss returns these leaves as state, but they are trained too."
        remedy = (
            "Return only what is not trained, as Linen's mutable='batch_stats' does. If these are "
            "no parameters, say which leaves are, as in where='params'."
        )
        raise ScopeError(listing(headline, rows, remedy))
