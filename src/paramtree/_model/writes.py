"""The `state` that a function of the parameters themselves returns."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from paramtree._base.dtypes import NUMBERS, as_array, cast, holds
from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._layout.layout import STATE, Layout
from paramtree._layout.pairing import Described, check_pair, described
from paramtree._tree.flatten import flatten
from paramtree._tree.mold import mold_of

_FROM_THE_ROOT = (
    "Give each leaf its path from the root of the parameters, as in state={'stats': new}. Only "
    "arrays are written, and a Python int in the parameters is none. Other values go into aux=."
)


def checked_state(state: Any, leaves: Described, given: Mapping[str, Any], trained: Layout) -> Any:
    """`state` as arrays in the dtypes of their `leaves`, with `None` for all else.

    Of the Python numbers that the function was `given`, it may hand back any as it was.
    """

    def array(path: str, x: Any) -> Any:
        if type(x) in NUMBERS and path in leaves and holds(leaves[path][1], x):
            return jnp.asarray(x, leaves[path][1])
        is_setting = type(x) in NUMBERS and type(given.get(path)) is type(x) and given[path] == x
        return None if is_setting else as_array(path, x)

    flat = flatten(state, numbers=True)
    state = flat.rebuild(map(array, flat.layout.buffer_names, flat.buffers))
    flat = flatten(state)
    check_pair(
        "The loss",
        ("the parameters", leaves),
        ("the state that it returns", described(*flat.source)),
        _FROM_THE_ROOT,
        unfit_remedy="A leaf keeps its shape. Under jax.vmap, reduce the new value first.",
        allow_missing=True,
    )
    _check_untrained(flat.layout, trained)
    dtypes = (leaves[flat.layout.paths[group[0]]][1] for group in flat.layout.groups)
    return mold_of(state, flat).without_settings().fill(list(map(cast, flat.buffers, dtypes)))


def _check_untrained(returned: Layout, trained: Layout) -> None:
    # `value_and_grad(where=None)` also differentiates by what a `Scope` calls state.
    rows = [
        (path, "")
        for path, tags in zip(trained.paths, trained.tags, strict=True)
        if path in returned.index and STATE not in tags
    ]
    if rows:
        headline = "The loss returns these leaves as state, but they are trained too."
        remedy = (
            "Return only what is not trained, and say what is, as in where='params' or "
            "where=pt.find(model, nnx.Param). Otherwise every floating leaf is."
        )
        raise ScopeError(listing(headline, rows, remedy))
