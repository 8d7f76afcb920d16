"""Stage 3: each rule's transformation turns its part of the gradient into updates."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from paramtree._base.arrays import Array, broadcasts, shape_of
from paramtree._base.axes import split_like, whole_on_auto_axes
from paramtree._base.dtypes import DType
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._base.messages import listing, some
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._train.step.prepare import check_gradient
from paramtree._train.step.residual import add_residual
from paramtree._train.step.shown_state import ShownState
from paramtree._train.step.values import Prepared, Reduced, Trained, Updates
from paramtree._train.views import BUFFERS, from_optax_tree
from paramtree._tree.optax_state import OptaxState
from paramtree._tree.state_table import StateTable, flatten_rule
from paramtree.optim._keywords import HOW_TO_TUNE, OPTAX_KEYWORDS, call_update
from paramtree.optim._transforms import Keywords, info_of


def update_rules(
    resolved: ResolvedRules, table: StateTable, old: Trained, prepared: Prepared, reduced: Reduced
) -> Updates:
    trained = resolved.trained
    # An NNX layer may change its own weights, as spectral norm does. The update comes on top.
    params = regroup(trained, *reduced.writes, (trained, old.params))
    exact = Source(trained, add_residual(trained, params, old.opt_state.residual))
    gradient = Source(trained, prepared.clipped())

    states = list(old.opt_state.rules)
    parts = []
    unused = reduced.keywords.keys() - OPTAX_KEYWORDS
    for rule in resolved.rules:
        done = update_rule(rule, table, exact, gradient, states[rule.index], reduced.keywords)
        states[rule.index] = done.state
        parts.append(done.deltas)
        unused -= done.keywords_taken
    if unused:
        raise ArgumentTypeError(
            f"Optimizer: no rule takes the keyword {some(sorted(unused))}. {HOW_TO_TUNE}"
        )

    pairs = zip(regroup(trained, *parts), exact.buffers, strict=True)
    deltas = tuple(split_like(delta.astype(x.dtype), x) for delta, x in pairs)
    return Updates(params, tuple(exact.buffers), deltas, states)


class RuleUpdate(NamedTuple):
    deltas: Source
    state: OptaxState
    keywords_taken: frozenset[str]


def update_rule(
    rule: ResolvedRule,
    table: StateTable,
    params: Source,
    gradient: Source,
    state: OptaxState,
    keywords: Keywords,
) -> RuleUpdate:
    """Compute one rule's updates and its next state, from nothing but the arrays that it is given.

    Args:
        rule: The rule.
        table: Says what `state` holds.
        params: They include the rule's.
        gradient: Likewise.
        state: The rule's.
        keywords: Those of the step. The transformation gets the ones that it takes.
    """
    form = StateForm(rule, table, state)
    own = form.take(params)
    shown = ShownState(rule, own, state)
    view = shown.view

    # A line search takes a gradient of its own. Other rules may ignore one that is not for them.
    second = from_optax_tree(None if info_of(rule.tx).is_ours else keywords.get("grad"))
    if second.layout.index.keys() >= own.layout.index.keys():
        check_gradient(own, second, "grad=")
        dtypes = [x.dtype for x in own.buffers]
        keywords = {**keywords, "grad": view.show(form.take(second, dtypes))}
    try:
        with view.showing():
            done = call_update(
                rule.tx, view.show(form.take(gradient)), shown.state, view.show(own), keywords
            )
    except (ValueError, TypeError, AttributeError):
        if second.buffers:  # The likeliest cause is then that it lacks some of the rule's leaves.
            check_gradient(own, second, "grad=")
        raise

    deltas = _in_shapes_of(own, view.read(done.updates).buffers)
    return RuleUpdate(form.gather_cut_out(deltas), shown.write_back(done.state), done.taken)


class StateForm:
    """The buffers and shardings of a rule's state, into which a step brings all else.

    The state may be packed or split otherwise than the parameters. It is the larger, so it stays.

    Attributes:
        layout: The rule's leaves, in the state's buffers.
    """

    def __init__(self, rule: ResolvedRule, table: StateTable, state: OptaxState) -> None:
        flat = flatten_rule(rule.index, state)
        fields: dict[str, dict[str, int]] = {}  # The position in `flat` of each parameter's array.
        for position, path in enumerate(flat.layout.paths):
            entry = table.entries[path]
            if entry.field and path in (entry.field, f"{entry.field}/{entry.parameter}"):
                fields.setdefault(entry.field, {})[entry.parameter] = position
        paths = rule.layout.paths
        complete = next((field for field in fields.values() if tuple(field) == paths), None)

        self._rule = rule
        self.layout = rule.layout
        if rule.view is BUFFERS and complete is not None:
            positions = complete.values()
            buffers = [flat.layout.places[i].buffer for i in positions]
            shapes = [flat.layout.packed_shapes.get(i, ()) for i in positions]
            self.layout = rule.layout.group_by(buffers, shapes)
        # For each parameter a buffer of its state, to be split like. A scalar is never split.
        self._models: dict[str, Array] = {}
        for field in fields.values():
            for parameter, position in field.items():
                if shape_of(x := flat.buffers[flat.layout.places[position].buffer]):
                    self._models.setdefault(parameter, x)

    @property
    def is_apart(self) -> bool:
        """Whether packed parameters have their state leaf by leaf, as they do where it is split."""
        return len(self.layout.groups) > len(self._rule.layout.groups)

    def take(self, source: Source, dtypes: Sequence[DType] | None = None) -> Source:
        """The rule's leaves of `source`, packed and split as its state is."""
        gathered = self.gather_cut_out(regroup(self.layout, source, dtypes=dtypes))
        buffers = []
        for group, x in zip(self.layout.groups, gathered.buffers, strict=True):
            model = self._models.get(self.layout.paths[group[0]])
            if model is not None and model.shape == x.shape:
                x = split_like(x, model)
            buffers.append(x)
        return Source(self.layout, buffers)

    def gather_cut_out(self, buffers: Buffers) -> Source:
        """Keep whole each leaf that stands alone here, but shares a buffer among the parameters.

        On Auto axes XLA would otherwise split that whole buffer as the state is, and gather it.
        """
        tree = self._rule.tree
        result = []
        for (first, *others), x in zip(self.layout.groups, buffers, strict=True):
            is_cut_out = not others and tree.index[self.layout.paths[first]] in tree.packed_shapes
            result.append(whole_on_auto_axes(x) if is_cut_out else x)
        return Source(self.layout, result)


def _in_shapes_of(params: Source, updates: Sequence[Array]) -> Buffers:
    """Broadcast `updates` to the shapes of `params`, or raise."""
    rows = [
        (name, f"has shape {x.shape}, and its update {shape_of(update)}")
        for name, x, update in zip(params.layout.buffer_names, params.buffers, updates, strict=True)
        if not broadcasts(shape_of(update), x.shape)
    ]
    if rows:
        headline = "Optimizer: a step keeps each shape, but these updates have another."
        remedy = (
            "An array as a rate or a decay must broadcast to every leaf of its rule: give leaves "
            "of another rank a rule of their own, and do not pack them. For a population, use "
            "jax.vmap."
        )
        raise StructureError(listing(headline, rows, remedy))
    return tuple(jnp.broadcast_to(u, x.shape) for u, x in zip(updates, params.buffers, strict=True))
