"""Finding what a function changes in the tree that it is given, as an `nnx.Module` does."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

from paramtree._base.dtypes import NUMBERS
from paramtree._base.errors import ScopeError
from paramtree._base.messages import Row, listing
from paramtree._base.paths import first_in
from paramtree._layout.layout import Buffers, Layout
from paramtree._model.forwarding import forwarded
from paramtree._tree.flatten import key_names
from paramtree._tree.mold import Mold
from paramtree._tree.node import is_node

_RETURN_THEM = (
    "Return them, as in pt.Result(loss, state=nnx.state(model, nnx.Not(nnx.Param))), and train "
    "only the others, as in where=pt.find(model, nnx.Param). Or change a copy, which "
    "jax.tree.map(lambda x: x, tree) makes."
)


class WatchedCall:
    """One call of `fn` on a new tree around `buffers`."""

    def __init__(self, fn: Callable[[Any], Any], mold: Mold, buffers: Buffers) -> None:
        self._fn, self._mold, self._buffers, tree = fn, mold, buffers, mold.fill(buffers)
        self.before = _ends(tree)
        self.returned = fn(tree)
        self._replaced = {p: x for p, x in _ends(tree).items() if x is not self.before.get(p)}

    def check_nothing_is_lost(self, kept: Layout) -> None:
        """Raise if a leaf has changed that is not among the `kept` ones."""
        lost = [p for p in self._mold.layout.paths if p not in kept.index and self._is_replaced(p)]
        same = self._only_rewritten(
            [p for p in lost if isinstance(self._replaced.get(p), jax.Array)]
        )
        rows: list[Row] = [(path, "") for path in lost if path not in same]
        rows += [
            (path, "is a Python number, which is never written: make it an array")
            for path, x in self._replaced.items()
            if type(old := self.before.get(path)) in NUMBERS and (type(x), x) != (type(old), old)
        ]
        if rows:
            headline = "The loss changes these leaves in place, and the change would be lost."
            raise ScopeError(listing(headline, rows, _RETURN_THEM))

    def _is_replaced(self, path: str) -> bool:
        return "" in self._replaced or bool(first_in(self._replaced, path))

    def _only_rewritten(self, paths: list[str]) -> set[str]:
        """Those that get their own value back, as from `nnx.remat`. Only a trace shows that."""
        if not paths:
            return set()

        def after(buffers: Buffers) -> list[Any]:
            ends = WatchedCall(self._fn, self._mold, buffers)._replaced
            return [ends.get(path, buffers[own]) for path, own in zip(paths, places, strict=True)]

        layout = self._mold.layout
        places = [layout.places[layout.index[path]][0] for path in paths]
        origins = forwarded(jax.make_jaxpr(after)(self._buffers).jaxpr)
        return {p for p, own, origin in zip(paths, places, origins, strict=True) if own == origin}


def _ends(tree: Any) -> dict[str, Any]:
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
