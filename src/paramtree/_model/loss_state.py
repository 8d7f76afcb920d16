"""The `state` that a loss returns under `scope=False`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from paramtree._base.arrays import NUMBERS, as_array, cast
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


def check_state(state: Any, leaves: TypesByPath, given: Mapping[str, Any]) -> Any:
    """Convert `state` to arrays in the dtypes of their `leaves`, with `None` for all else.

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
        ("the state that it returns", flat.types_by_path()),
        _FROM_THE_ROOT,
        unfit_remedy="A leaf keeps its shape. Under jax.vmap, reduce the new value first.",
        allow_missing=True,
    )
    dtypes = (leaves[flat.layout.paths[group[0]]][1] for group in flat.layout.groups)
    return structure_of(state, flat).without_settings().fill(list(map(cast, flat.buffers, dtypes)))


def check_untrained(returned: Layout, trained: Layout) -> None:
    # `value_and_grad(where=None)` also differentiates by what a `Scope` calls state.
    pairs = zip(trained.paths, trained.tags, strict=True)
    rows = [path for path, tags in pairs if path in returned.index and STATE not in tags]
    if rows:
        headline = "The loss returns these leaves as state, but they are trained too."
        remedy = (
            "Return only what is not trained, as Linen's mutable='batch_stats' does. If these are "
            "no parameters, say which leaves are, as in where='params'."
        )
        raise ScopeError(listing(headline, rows, remedy))
