"""Calling one optax transformation on the leaves of its rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import compress
from typing import Any

import jax
import optax

from paramtree._base.arrays import shape_of
from paramtree._base.axes import split_like
from paramtree._base.dtypes import standard_promotion
from paramtree._base.errors import ParamtreeError, StructureError
from paramtree._exec.job import Flat
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout, subset
from paramtree._layout.pairing import check_pair, described
from paramtree._train.rules import START_OVER
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import fields_of
from paramtree._tree.params import tree_of
from paramtree._tree.structure import Mold
from paramtree.optim._transforms import OBJECTIVES, call_update, marks_of

EVERY_LEAF = "Every trained leaf needs a gradient. To train fewer, pass where= to the Optimizer."


def transform(
    tx: Any,
    seen: Layout,
    mold: Mold | None,
    state: Any,
    params: Source,
    grads: Source,
    extra: Mapping[str, Any],
) -> tuple[Source, Any]:
    """The step that `tx` takes on the paths of `seen`, and its new state."""
    fields = [flatten(field) for _, field in fields_of(state, mold)]
    leader = _leader(tx, seen, fields) if mold is None else _leader_in_trees(seen, fields)
    seen, models = (seen, [None] * len(seen.groups)) if leader is None else leader

    def arranged(source: Source, dtypes: Any = None) -> Buffers:
        return tuple(map(_split_like_state, regroup(seen, source, dtypes=dtypes), models))

    own, keywords = arranged(params), dict(extra)
    tree = shown(mold, seen, own)
    # A line search takes a gradient of its own. Other rules may ignore one that is not theirs.
    given = unmasked(None if marks_of(tx).is_ours else keywords.get("grad"))
    if given[0].index.keys() >= set(seen.paths):
        _check_grad((seen, own), given)
        keywords["grad"] = shown(mold, seen, arranged(given, [x.dtype for x in own]))
    try:
        with standard_promotion(), explaining(tx, mold):
            step, new = call_update(tx, shown(mold, seen, arranged(grads)), state, tree, keywords)
    except (ValueError, TypeError, AttributeError):
        _check_belongs(tx, tree, state)
        if not marks_of(tx).elementwise:
            _check_node_types(tx, tree, state)
        if given[1]:
            _check_grad((seen, own), given)
        raise
    buffers = unmasked(step)[1]
    reshaped = any(a.shape != b.shape for a, b in zip(buffers, own, strict=True))
    if reshaped or mold is not None or (fields and leader is None):
        _check_belongs(tx, tree, state)
    return (seen, buffers), new


def _leader(tx: Any, seen: Layout, fields: list[Flat[Any]]) -> Source | None:
    """The state may be packed or split otherwise than the parameters. As the larger, it leads."""
    leader = next((flat for flat in fields if flat.layout.paths == seen.paths), None)
    if leader is None or (leader.layout.shared and not marks_of(tx).elementwise):
        return None
    return leader.source


def _leader_in_trees(seen: Layout, fields: list[Flat[Any]]) -> Source:
    """For each path, its array in the first field that has one."""
    found = {p: x for flat in reversed(fields) for p, x in flat.by_path().items() if shape_of(x)}
    return seen, [found.get(path) for path in seen.paths]


def _split_like_state(x: Any, state: Any) -> Any:
    return split_like(x, state) if getattr(state, "shape", None) == x.shape else x


def _check_grad(params: Source, grad: Source) -> None:
    sides = ("params", described(*params)), ("grad=", described(*grad))
    check_pair("Optimizer", *sides, EVERY_LEAF, allow_extra=True)


def _check_belongs(tx: Any, params: Any, state: Any) -> None:
    """Raise if `state` is not one that `tx` would make for `params`."""
    needed, found = (
        described(*flatten(tree).source) for tree in (jax.eval_shape(tx.init, params), state)
    )
    check_pair("Optimizer", ("the state it needs", needed), ("opt_state", found), START_OVER)


def _check_node_types(tx: Any, params: Any, state: Any) -> None:
    """Raise if `state` has the right paths, but in other nodes than `tx` would make."""
    needed: Any = jax.tree.structure(jax.eval_shape(tx.init, params), is_node)
    if needed != jax.tree.structure(state, is_node):
        raise StructureError(
            "Optimizer: opt_state was made under another view, or for a tree of another type or "
            "with other static attributes, as before model.eval().\nChange that back, or go on "
            "with opt.init(state.params, carry=state)."
        )


# Showing a transformation the whole tree in its own type, as `view="tree"` does.

_SEES_PARAMS = (
    "The transformation sees a Params of its rule's leaves, whose keys are whole paths. If its "
    'masks, labels or value_fn were written for the tree itself, pass view="tree" to the Optimizer.'
)
_SEES_THE_TREE = (
    'Under view="tree" the transformation sees the whole tree, with optax.MaskedNode for the '
    "arrays outside its rule and None for other leaves. It sees a Packed as Params."
)


def shown(mold: Mold | None, layout: Layout, buffers: Sequence[Any]) -> Any:
    """What a transformation sees of its rule's leaves. With a `mold`, they stand in that tree."""
    if mold is None:
        return tree_of(layout, buffers)
    own, masked = dict(zip(layout.paths, buffers, strict=True)), optax.MaskedNode()
    return mold.without_settings().fill_leaves([own.get(p, masked) for p in mold.layout.paths])


def unmasked(tree: Any) -> Source:
    """The arrays in what `shown` gave, or in a tree like it."""
    layout, buffers = flatten(tree).source
    kept = bytes(not isinstance(x, optax.MaskedNode) for x in buffers)
    return (subset(layout, kept), list(compress(buffers, kept))) if 0 in kept else (layout, buffers)


def on_every_leaf(extra: Mapping[str, Any], mold: Mold, *params: Source) -> dict[str, Any]:
    """The keywords of a step, whose objective gets the leaves outside a rule from `params`."""

    def completed(objective: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(objective)  # optax reads from its signature which keywords to pass.
        def whole(tree: Any, *args: Any, **kw: Any) -> Any:
            return objective(mold.fill(regroup(mold.layout, unmasked(tree), *params)), *args, **kw)

        return whole

    return {name: completed(x) if name in OBJECTIVES else x for name, x in extra.items()}


@contextmanager
def explaining(tx: Any, mold: Mold | None) -> Iterator[None]:
    """Tell, below an error from someone else's transformation, what that was given."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ParamtreeError) and not marks_of(tx).elementwise:
            error.add_note(_SEES_PARAMS if mold is None else _SEES_THE_TREE)
        raise
