"""What a function of the parameters themselves may write: the `state` that it returns."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.dtypes import NUMBERS, as_array, cast, holds
from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._base.paths import first_in
from paramtree._layout.layout import STATE, Buffers, Layout
from paramtree._layout.pairing import check_pair, described
from paramtree._tree.flatten import flatten, key_names
from paramtree._tree.mold import Mold, mold_of
from paramtree._tree.node import is_node

_FROM_THE_ROOT = (
    "Give each leaf its path from the root of the parameters, as in state={'stats': new}. Only "
    "arrays are written, and a Python int in the parameters is none. Other values go into aux=."
)
_RETURN_THEM = (
    "Return them, as in pt.Result(loss, state=nnx.state(model, nnx.Not(nnx.Param))), and train "
    "only the others, as in where=pt.find(model, nnx.Param). Or change a copy, which "
    "jax.tree.map(lambda x: x, tree) makes."
)


class Loan:
    """A new `tree` for one call of a function, which may change it in place."""

    def __init__(self, mold: Mold, buffers: Buffers) -> None:
        self.tree, self._mold, self._buffers = mold.fill(buffers), mold, buffers
        self._leaves = described(mold.layout, buffers)
        self._before = _places(self.tree)

    def settle(self, state: Any, trained: Layout) -> Any:
        """`state`, checked, as arrays in the dtypes of their leaves and with nothing else in it."""
        flat = flatten(state, numbers=True)
        state = flat.rebuild(map(self._as_array, flat.layout.buffer_names, flat.buffers))
        flat = flatten(state)
        check_pair(
            "The loss",
            ("the parameters", self._leaves),
            ("the state that it returns", described(*flat.source)),
            _FROM_THE_ROOT,
            unfit_remedy="A leaf keeps its shape. Under jax.vmap, reduce the new value first.",
            allow_missing=True,
        )
        _check_untrained(flat.layout, trained)
        self._check_returned(flat.layout)
        dtypes = (self._leaves[flat.layout.paths[group[0]]][1] for group in flat.layout.groups)
        return mold_of(state, flat).without_settings().fill(list(map(cast, flat.buffers, dtypes)))

    def _as_array(self, path: str, x: Any) -> Any:
        """`None` for a setting that comes back as it was."""
        if type(x) not in NUMBERS:
            return as_array(path, x)
        if path in self._leaves and holds(self._leaves[path][1], x):
            return jnp.asarray(x, self._leaves[path][1])
        before = self._before.get(path)
        return None if type(before) is type(x) and before == x else as_array(path, x)

    def _check_returned(self, returned: Layout) -> None:
        changed = {p for p, x in _places(self.tree).items() if x is not self._before.get(p)}
        rows = [
            (path, "")
            for path in self._leaves
            if path not in returned.index and ("" in changed or first_in(changed, path))
        ]
        if rows:
            headline = "The loss changes these leaves in place, and the change would be lost."
            raise ScopeError(listing(headline, rows, _RETURN_THEM))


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


def _places(tree: Any) -> dict[str, Any]:
    """What stands at each end of `tree`, to be compared by identity."""
    ends = jax.tree.leaves_with_path(tree, lambda x: is_node(x) or _is_used_up(x))
    return {"/".join(key_names(keys)): x for keys, x in ends}


def _is_used_up(node: Any) -> bool:
    """Whether `node` refuses to be read, as Equinox's `State` does once it has a successor."""
    visits = itertools.count()
    try:
        jax.tree.leaves(node, is_leaf=lambda _: next(visits) > 0)  # One level alone.
    except ValueError:
        return True
    return False
