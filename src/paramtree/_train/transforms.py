"""Calling one optax transformation on the leaves of its rule."""

from collections.abc import Mapping
from typing import Any

import jax

from paramtree._base.axes import split_like
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Layout
from paramtree._layout.pairing import check_pair, described
from paramtree._train.recipe import START_OVER
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import flatten
from paramtree._tree.node import fields_of
from paramtree._tree.packed import tree_of
from paramtree.optim._keywords import call_update, optax_promotion
from paramtree.optim._marks import marks_of

EVERY_LEAF = "Every trained leaf needs a gradient. To train fewer, pass where= to the Optimizer."


def transform(
    tx: Any, view: Layout, state: Any, params: Source, grads: Source, extra: Mapping[str, Any]
) -> tuple[Source, Any]:
    """The step that `tx` takes on the paths of `view`, and its new state."""
    nodes = [flatten(node) for _, node in fields_of(state)]
    # The state may be packed or split otherwise than the parameters. It is the larger, so it leads.
    leader = next((flat for flat in nodes if flat.layout.paths == view.paths), None)
    if leader is not None and leader.layout.shared and not marks_of(tx).elementwise:
        leader = None
    view = view if leader is None else leader.layout

    def seen(source: Source, dtypes: Any = None) -> Any:
        own = regroup(view, source, dtypes=dtypes)
        return tree_of(view, own if leader is None else map(_split_like_state, own, leader.buffers))

    own, keywords = flatten(tree := seen(params)), dict(extra)
    # A line search takes a gradient of its own. Other rules may ignore one that is not theirs.
    given = flatten(None if marks_of(tx).is_ours else keywords.get("grad"))
    if given.layout.index.keys() >= set(view.paths):
        _check_grad(own, given)
        keywords["grad"] = seen(given.source, [x.dtype for x in own.buffers])
    try:
        with optax_promotion():
            step, new = call_update(tx, seen(grads), state, tree, keywords)
    except (ValueError, TypeError, AttributeError):
        _check_belongs(tx, tree, state)
        if given.buffers:
            _check_grad(own, given)
        raise
    buffers = flatten(step).buffers
    reshaped = any(a.shape != b.shape for a, b in zip(buffers, own.buffers, strict=True))
    if reshaped or (nodes and leader is None):
        _check_belongs(tx, tree, state)
    return (view, buffers), new


def _split_like_state(x: Any, state: Any) -> Any:
    return split_like(x, state) if getattr(state, "shape", None) == x.shape else x


def _check_grad(params: Flat[Any], grad: Flat[Any]) -> None:
    sides = ("params", described(*params.source)), ("grad=", described(*grad.source))
    check_pair("Optimizer", *sides, EVERY_LEAF, allow_extra=True)


def _check_belongs(tx: Any, params: Any, state: Any) -> None:
    """Raise if `state` is not one that `tx` would make for `params`."""
    needed, found = (
        described(*flatten(tree).source) for tree in (jax.eval_shape(tx.init, params), state)
    )
    check_pair("Optimizer", ("the state it needs", needed), ("opt_state", found), START_OVER)
