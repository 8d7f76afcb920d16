"""Stage 4: the updates are added, bounded and rounded, and the step is kept or dropped."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, increment, to_strong
from paramtree._base.axes import split_like
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import StructureError
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers
from paramtree._train.rules import START_OVER, ResolvedRules
from paramtree._train.step import skipping
from paramtree._train.step.loss_scale import next_scale
from paramtree._train.step.residual import next_residual, round_like
from paramtree._train.step.update import StateForm
from paramtree._train.step.values import Prepared, Reduced, Report, StepState, Trained, Updates
from paramtree._tree.optax_state import ScaledOptState, with_rules
from paramtree._tree.state_table import StateTable


class _Applied(NamedTuple):
    new: Trained
    changes: Callable[[], Buffers]  # As in `Report`.


def commit(
    resolved: ResolvedRules,
    table: StateTable,
    before: StepState,
    old: Trained,
    reduced: Reduced,
    gradient: Prepared,
    update: Callable[[Prepared, Trained], Updates],
) -> tuple[StepState, Report]:
    """Make the next state with `update`, which is stage 3. `old` is part of `before`."""

    def apply(gradient: Prepared, old: Trained) -> _Applied:
        return _apply(resolved, old, update(gradient, old))

    def finite_gradient() -> Prepared:
        finite: Prepared = jax.tree.map(skipping.finite_or_one, gradient)
        return finite

    is_kept = None
    if not resolved.arguments.may_drop:
        new, changes = apply(gradient, old)
    elif _is_cheap_to_repeat(resolved, table, old):
        tried = apply(gradient, old).new
        is_kept = _stands(resolved, table, before, reduced, gradient, old, tried)
        new = skipping.select_in_place(is_kept, lambda old: apply(gradient, old).new, old)

        def changes() -> Buffers:
            return apply(finite_gradient(), old).changes()
    else:
        tried, changes = apply(finite_gradient(), old)
        is_kept = _stands(resolved, table, before, reduced, gradient, old, tried)
        new = skipping.select(is_kept, tried, old)

    opt_state = new.opt_state
    if isinstance(old.opt_state, ScaledOptState):
        # The scale learns from a dropped step too, and goes by the gradient alone.
        fits = skipping.stays_finite(
            skipping.changes_of(Source(resolved.trained, gradient.buffers))
        )
        scale = next_scale(old.opt_state.loss_scale, fits, reduced.keywords["value"])
        opt_state = ScaledOptState(opt_state.rules, opt_state.residual, scale)
    writes = [_kept_writes(is_kept, written, before.params) for written in reduced.writes]
    layout = before.params.layout
    params = regroup(layout, (resolved.trained, new.params), *writes, before.params)
    step = None if before.step is None else increment(before.step)
    after = StepState(Source(layout, params), opt_state, step)
    return after, Report(gradient.buffers, changes, is_kept)


def _apply(resolved: ResolvedRules, old: Trained, updates: Updates) -> _Applied:
    """Add the updates in float32 or wider, bound the sums, and round them to the stored dtypes."""
    free = tuple(map(operator.add, updates.exact, updates.deltas))
    bounded = resolved.project(free)
    params = round_like(bounded, updates.params)
    state = with_rules(old.opt_state, updates.states)
    if state.residual is not None:
        params = resolved.project(params, functions=False)  # Rounding may have crossed a bound.
        residual = next_residual(resolved.trained, bounded, params, state.residual)
        state = state._replace(residual=residual)

    def changes() -> Buffers:
        return tuple(map(_change, updates.exact, updates.deltas, free, bounded))

    return _Applied(Trained(params, jax.tree.map(_cast_like, state, old.opt_state)), changes)


def _change(old: Array, delta: Array, free: Array, bounded: Array) -> Array:
    # `bounded - old` loses the digits of a small update, so it serves only where a bound acted.
    return delta if bounded is free else jnp.where(bounded == free, delta, bounded - old)


def _cast_like(new: Array, old: Array) -> Array:
    """Give `new` the type of `old`, so that the next step runs the same program."""
    new = to_strong(new)
    if new.shape != old.shape:
        raise StructureError(
            f"Optimizer: a leaf of opt_state has shape {old.shape}, where {new.shape} is needed.\n"
            f"{START_OVER}"
        )
    return split_like(new.astype(old.dtype) if is_floating(old.dtype) else new, old)


def _is_cheap_to_repeat(resolved: ResolvedRules, table: StateTable, old: Trained) -> bool:
    """Whether computing the step twice takes less time than storing its result until it is checked.

    That holds for our own arithmetic, unless the state is split. Then each time would gather.
    """
    forms = (StateForm(rule, table, old.opt_state.rules[rule.index]) for rule in resolved.rules)
    return resolved.is_ours and not any(form.is_apart for form in forms)


def _stands(
    resolved: ResolvedRules,
    table: StateTable,
    before: StepState,
    reduced: Reduced,
    gradient: Prepared,
    old: Trained,
    new: Trained,
) -> Array:
    """Whether to keep a step that may be dropped. A loss scale alone asks only for the gradient."""
    checked = skipping.changes_of(Source(resolved.trained, gradient.buffers))
    if resolved.arguments.skip_nonfinite:
        for written in reduced.writes:
            checked += skipping.changes_of(written, regroup(written.layout, before.params))
        checked += skipping.changes_of(Source(resolved.trained, new.params), old.params)
        checked += skipping.changes_of_state(table, new.opt_state, old.opt_state)
    return skipping.stays_finite(checked)


def _kept_writes(is_kept: Array | None, written: Source, params: Source) -> Source:
    """What the loss has written, or the old values if the step is dropped."""
    if is_kept is None:
        return written
    old = regroup(written.layout, params)
    return Source(written.layout, skipping.select(is_kept, tuple(written.buffers), old))
