"""Calling one optax transformation on the leaves of its rule."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree, broadcasts, shape_of
from paramtree._base.axes import split_like, whole_on_auto_axes
from paramtree._base.dtypes import DType
from paramtree._base.errors import StructureError
from paramtree._base.messages import listing
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import check_pair, types_by_path
from paramtree._layout.picks import Picks
from paramtree._train.last_key import check_last_key
from paramtree._train.rules import START_OVER, ResolvedRule
from paramtree._train.views import BUFFERS, View, fit_view, from_optax_tree
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import OptaxState, check_served, fields_of, has_mask
from paramtree.optim._keywords import OBJECTIVES, Updated, call_update
from paramtree.optim._transforms import info_of

EVERY_LEAF = (
    "Every trained leaf needs a gradient, at its path from the root of the parameters. To train "
    "fewer, pass where= to the Optimizer."
)

_RESHAPED = (
    "Optimizer: a step keeps each shape, but these updates have another.",
    "An array as a rate or a decay must broadcast to every leaf of its rule: give leaves of "
    "another rank a rule of their own, and do not pack them. For a population, use jax.vmap.",
)

Keywords = Mapping[str, Any]


def start_transform(rule: ResolvedRule, leaves: Source) -> OptaxState:
    """Make the first state of `rule` for its `leaves`."""
    view, first = (BUFFERS, ()) if rule.view is BUFFERS else fit_view(rule.view, rule.tx, leaves)
    tree = view.show(*leaves)
    check_served(first)
    with view.showing():
        if view.name is None and has_mask(first):
            check_last_key(rule.tx, tree)
        return view.keep(rule.tx, rule.layout, rule.tx.init(tree), tree)


def call_transform(
    rule: ResolvedRule, state: OptaxState, params: Source, grads: Source, extra: Keywords
) -> Updated:
    """Compute the updates of the leaves of `rule`, as a `Source`, and its new state."""
    fields = [field for _, field in fields_of((state,), rule.structure)]
    layout, models = _find_leader(rule, fields)

    def whole_if_packed(buffers: Sequence[Array]) -> Buffers:
        """XLA would otherwise split a packed buffer as its state is, and gather it again."""
        rows = zip(buffers, layout.groups, strict=True)
        return tuple(whole_on_auto_axes(x) if _is_cut_out(rule, layout, g) else x for x, g in rows)

    def to_state_layout(source: Source, dtypes: Sequence[DType] | None = None) -> Buffers:
        buffers = whole_if_packed(regroup(layout, source, dtypes=dtypes))
        return tuple(map(_split_like_state, buffers, models))

    rule_params, keywords = to_state_layout(params), dict(extra)
    reader = _StateReader(rule, (layout, rule_params), state)
    view = reader.view
    # A line search takes a gradient of its own. Other rules may ignore one that is not theirs.
    given = from_optax_tree(None if info_of(rule.tx).is_ours else keywords.get("grad"))
    if given[0].index.keys() >= set(layout.paths):
        _check_grad((layout, rule_params), given)
        dtypes = [x.dtype for x in rule_params]
        keywords["grad"] = view.show(layout, to_state_layout(given, dtypes))
    tree, gradient = (view.show(layout, x) for x in (rule_params, to_state_layout(grads)))
    try:
        with view.showing():
            updates, new, refused = call_update(rule.tx, gradient, reader.shown, tree, keywords)
    except (ValueError, TypeError, AttributeError):
        if given[1]:
            _check_grad((layout, rule_params), given)
        raise
    buffers = view.read(updates)[1]
    reshaped = [
        (name, f"has shape {x.shape}, and its update {shape_of(update)}")
        for name, x, update in zip(layout.buffer_names, rule_params, buffers, strict=True)
        if not broadcasts(shape_of(update), x.shape)
    ]
    if reshaped:
        raise StructureError(listing(_RESHAPED[0], reshaped, _RESHAPED[1]))
    buffers = [jnp.broadcast_to(u, x.shape) for u, x in zip(buffers, rule_params, strict=True)]
    return Updated((layout, whole_if_packed(buffers)), reader.write(new), refused)


def _is_cut_out(rule: ResolvedRule, layout: Layout, group: Sequence[int]) -> bool:
    """Whether this buffer of `layout` is one leaf, which shares a buffer among the parameters."""
    first, *others = group
    return not others and rule.tree.index[layout.paths[first]] in rule.tree.packed_shapes


def has_state_apart(rule: ResolvedRule, state: OptaxState) -> bool:
    """Whether packed parameters have their state leaf by leaf, as they do where it is split."""
    layout, _ = _find_leader(rule, [field for _, field in fields_of((state,), rule.structure)])
    return len(layout.groups) > len(rule.layout.groups)


class _StateReader:
    """A rule's state, read by path into the nodes that its transformation makes, and written back.

    It raises if the state is not one that the transformation would make for these leaves.
    """

    def __init__(self, rule: ResolvedRule, leaves: Source, state: OptaxState) -> None:
        self.view, first = fit_view(rule.view, rule.tx, leaves)
        self._treedef: Any
        blanks, self._treedef = jax.tree.flatten(first)
        with self.view.showing():
            kept = self.view.keep(rule.tx, rule.layout, first, self.view.show(*leaves))
        self._name = f"rules/{rule.index}"
        needed, self._found = flatten({self._name: kept}), flatten({self._name: state})
        check_pair(
            "Optimizer",
            ("the state it needs", needed.types_by_path()),
            ("opt_state", self._found.types_by_path()),
            f"{START_OVER} For a stacked population, use jax.vmap.",
        )
        position = {id(x): i for i, x in enumerate(blanks)}
        self._layout = needed.layout
        self._picks = Picks([position[id(x)] for x in needed.buffers], len(blanks))
        values = regroup(needed.layout, self._found.source)
        self.shown = self._treedef.unflatten(self._picks.put(blanks, values))

    def write(self, new: OptaxState) -> OptaxState:
        """Put `new`, which is like `shown`, into the nodes that the state came in."""
        if jax.tree.structure(new) != self._treedef:
            raise self._changed_structure(new)
        source = self._layout, self._picks.pick(jax.tree.leaves(new))
        return self._found.rebuild(regroup(self._found.layout, source))[self._name]

    def _changed_structure(self, new: OptaxState) -> StructureError:
        before, after = (
            set(flatten({self._name: state}, numbers=True).layout.paths)
            for state in (self.shown, new)
        )
        rows = [(path, "is new") for path in sorted(after - before)]
        rows += [(path, "is gone") for path in sorted(before - after)]
        headline = (
            "Optimizer: this transformation's update gives a state of another structure than its "
            "init, and a compiled step keeps one."
        )
        remedy = (
            "Let init make every part. In place of optax.monitor, give minimize a function as "
            "metrics=."
        )
        return StructureError(listing(headline, rows, remedy))


def _find_leader(rule: ResolvedRule, fields: list[PyTree]) -> Source:
    """The state may be packed or split otherwise than the parameters. As the larger, it leads."""
    layout, flats = rule.layout, list(map(flatten, fields))
    if rule.view is BUFFERS and all(map(is_node, fields)):
        whole = (flat.source for flat in flats if flat.layout.paths == layout.paths)
        return next(whole, (layout, [None] * len(layout.groups)))
    rows = (zip(f.layout.buffer_names, f.buffers, strict=True) for f in flats[::-1])
    found = {path: x for row in rows for path, x in row if getattr(x, "shape", ())}
    return layout.unpacked(), [found.get(path) for path in layout.paths]


def _split_like_state(x: Any, state: OptaxState) -> Any:
    return split_like(x, state) if getattr(state, "shape", None) == x.shape else x


def _check_grad(params: Source, grad: Source) -> None:
    sides = ("params", types_by_path(*params)), ("grad=", types_by_path(*grad))
    check_pair("Optimizer", *sides, EVERY_LEAF, allow_extra=True)


def complete_objectives(extra: Keywords, view: View, *params: Source) -> dict[str, Any]:
    """Let each objective among the keywords get the leaves outside a rule from `params`."""

    def complete(objective: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(objective)  # optax reads from its signature which keywords to pass.
        def whole(tree: PyTree, *args: Any, **kw: Any) -> Any:
            return objective(view.complete(view.read(tree), *params), *args, **kw)

        return whole

    return {name: complete(x) if name in OBJECTIVES else x for name, x in extra.items()}
