"""Calling one optax transformation on the leaves of its rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from itertools import compress
from typing import Any

import jax
import optax

from paramtree._base.arrays import Array, PyTree, shape_of
from paramtree._base.axes import split_like
from paramtree._base.dtypes import DType, standard_promotion
from paramtree._base.errors import ParamtreeError, StructureError
from paramtree._exec.job import Flat
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import check_pair, types_by_path
from paramtree._train.rules import START_OVER, ResolvedRule
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import OptaxState, fields_of
from paramtree._tree.params import tree_of
from paramtree._tree.structure import Structure
from paramtree.optim._transforms import OBJECTIVES, Transform, call_update, info_of

EVERY_LEAF = "Every trained leaf needs a gradient. To train fewer, pass where= to the Optimizer."


Keywords = Mapping[str, Any]


def call_transform(
    rule: ResolvedRule, state: OptaxState, params: Source, grads: Source, extra: Keywords
) -> tuple[Source, OptaxState]:
    """Compute the updates of the leaves of `rule`, and its new state."""
    fields = [flatten(field) for _, field in fields_of(state, rule.structure)]
    tx, leader = rule.tx, _find_leader(rule, fields)
    layout, models = leader or (rule.layout, [None] * len(rule.layout.groups))
    show = partial(as_optax_tree, rule.structure, layout)

    def to_state_layout(source: Source, dtypes: Sequence[DType] | None = None) -> Buffers:
        return tuple(map(_split_like_state, regroup(layout, source, dtypes=dtypes), models))

    rule_params, keywords = to_state_layout(params), dict(extra)
    tree = show(rule_params)
    # A line search takes a gradient of its own. Other rules may ignore one that is not theirs.
    given = from_optax_tree(None if info_of(tx).is_ours else keywords.get("grad"))
    if given[0].index.keys() >= set(layout.paths):
        _check_grad((layout, rule_params), given)
        keywords["grad"] = show(to_state_layout(given, [x.dtype for x in rule_params]))
    try:
        with standard_promotion(), explain_view(rule):
            updates, new = call_update(tx, show(to_state_layout(grads)), state, tree, keywords)
    except (ValueError, TypeError, AttributeError):
        _check_belongs(tx, tree, state)
        if not info_of(tx).elementwise:
            _check_node_types(tx, tree, state)
        if given[1]:
            _check_grad((layout, rule_params), given)
        raise
    buffers = from_optax_tree(updates)[1]
    reshaped = any(a.shape != b.shape for a, b in zip(buffers, rule_params, strict=True))
    if reshaped or rule.structure is not None or (fields and leader is None):
        _check_belongs(tx, tree, state)
    return (layout, buffers), new


def _find_leader(rule: ResolvedRule, fields: list[Flat[Any]]) -> Source | None:
    """The state may be packed or split otherwise than the parameters. As the larger, it leads."""
    if rule.structure is not None:  # For each path, its array in the first field that has one.
        found = {p: x for flat in fields[::-1] for p, x in flat.by_path().items() if shape_of(x)}
        return rule.layout, [found.get(path) for path in rule.layout.paths]
    leader = next((flat for flat in fields if flat.layout.paths == rule.layout.paths), None)
    if leader is None or (leader.layout.shared and not info_of(rule.tx).elementwise):
        return None
    return leader.source


def _split_like_state(x: Any, state: OptaxState) -> Any:
    return split_like(x, state) if getattr(state, "shape", None) == x.shape else x


def _check_grad(params: Source, grad: Source) -> None:
    sides = ("params", types_by_path(*params)), ("grad=", types_by_path(*grad))
    check_pair("Optimizer", *sides, EVERY_LEAF, allow_extra=True)


def _check_belongs(tx: Transform, params: PyTree, state: OptaxState) -> None:
    """Raise if `state` is not one that `tx` would make for `params`."""
    needed, found = (
        flatten(tree).types_by_path() for tree in (jax.eval_shape(tx.init, params), state)
    )
    check_pair("Optimizer", ("the state it needs", needed), ("opt_state", found), START_OVER)


def _check_node_types(tx: Transform, params: PyTree, state: OptaxState) -> None:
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


def as_optax_tree(structure: Structure | None, layout: Layout, buffers: Sequence[Array]) -> PyTree:
    """Build what a transformation sees: its rule's leaves, within `structure` if there is one."""
    if structure is None:
        return tree_of(layout, buffers)
    by_path = dict(zip(layout.paths, buffers, strict=True))
    leaves = [by_path.get(path, optax.MaskedNode()) for path in structure.layout.paths]
    return structure.without_settings().fill_leaves(leaves)


def from_optax_tree(tree: PyTree) -> Source:
    """The arrays in what `as_optax_tree` gave, or in a tree like it."""
    layout, buffers = flatten(tree).source
    kept = bytes(not isinstance(x, optax.MaskedNode) for x in buffers)
    return (layout.subset(kept), list(compress(buffers, kept))) if 0 in kept else (layout, buffers)


def complete_objectives(extra: Keywords, structure: Structure, *params: Source) -> dict[str, Any]:
    """Let each objective among the keywords get the leaves outside a rule from `params`."""

    def complete(objective: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(objective)  # optax reads from its signature which keywords to pass.
        def whole(tree: PyTree, *args: Any, **kw: Any) -> Any:
            buffers = regroup(structure.layout, from_optax_tree(tree), *params)
            return objective(structure.fill(buffers), *args, **kw)

        return whole

    return {name: complete(x) if name in OBJECTIVES else x for name, x in extra.items()}


@contextmanager
def explain_view(rule: ResolvedRule) -> Iterator[None]:
    """Tell, below an error from someone else's transformation, what that was given."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ParamtreeError) and not info_of(rule.tx).elementwise:
            error.add_note(_SEES_PARAMS if rule.structure is None else _SEES_THE_TREE)
        raise
