"""One optimizer step, from given gradients to the next state."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree, increment, to_strong
from paramtree._base.axes import split_like
from paramtree._base.dtypes import is_complex, is_floating, widen
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import listing, some
from paramtree._base.norms import clipping_factors
from paramtree._exec import jobs
from paramtree._exec.flat import AnyFlat
from paramtree._exec.program import Body, Columns
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover, Layout
from paramtree._layout.masks import complement
from paramtree._layout.pairing import check_pair, types_by_path
from paramtree._layout.selector_log import SelectorLog
from paramtree._train.loss_scale import next_scale
from paramtree._train.optax_call import (
    EVERY_LEAF,
    Keywords,
    call_transform,
    complete_objectives,
    has_state_apart,
)
from paramtree._train.residual import (
    add_residual,
    check_residual,
    narrow_part,
    next_residual,
    round_like,
)
from paramtree._train.rules import START_OVER, ResolvedRules, check_opt_state
from paramtree._train.skipping import (
    finite_in_derivatives,
    finite_or_one,
    select,
    select_in_place,
    state_changes,
    stays_finite,
)
from paramtree._train.state import check_one_state, state_layout_of
from paramtree._train.views import PARAMS, make_view
from paramtree._tree.optax_state import AnyOptState, ScaledOptState, labelled_like
from paramtree._tree.static_args import StaticArgs
from paramtree._tree.structure import Structure
from paramtree.optim._keywords import CHANGE_A_SETTING, OBJECTIVES

# The arithmetic of one step: from a gradient to new parameters and a new optimizer state.


class StepResult(NamedTuple):
    """One step. All but `state` is in the buffers of the trained leaves."""

    params: Buffers
    state: AnyOptState
    changes: Callable[[], Iterator[jax.Array]]  # What was added to each parameter, before rounding.


class Report(NamedTuple):
    """What the metrics of a step are made from, in the buffers of the trained leaves."""

    gradient: Buffers  # Before clipping.
    changes: Callable[[], Iterator[jax.Array]]
    is_kept: Array | None  # `None` where no step is ever dropped.


class _Gradient(NamedTuple):
    """That of each trained buffer, in float32 or wider."""

    buffers: Buffers
    factors: list[Array]  # Those that clip it.

    def clipped(self) -> Buffers:
        return tuple(
            reduce(operator.mul, (factor.astype(g.dtype) for factor in self.factors), g)
            for g in self.buffers
        )


def _compute_step(
    resolved: ResolvedRules, old: Buffers, state: AnyOptState, gradient: _Gradient, extra: Keywords
) -> StepResult:
    trained, narrow = resolved.trained, narrow_part(resolved.trained, old)
    check_residual(narrow, state.residual)
    exact, clipped = add_residual(narrow, old, state.residual), gradient.clipped()
    given, parts, states = ((trained, exact), (trained, clipped)), [], list(state.rules)
    untaken = extra.keys() - _OPTAX_KEYWORDS
    for rule in resolved.active:
        done = call_transform(rule, states[rule.index], *given, extra)
        states[rule.index] = done.state
        parts.append(done.updates)
        untaken &= done.refused
    if untaken:
        raise ArgumentTypeError(
            f"Optimizer: no rule takes the keyword {some(sorted(untaken))}. {CHANGE_A_SETTING}"
        )
    pairs = zip(exact, regroup(trained, *parts), strict=True)
    updates = tuple(split_like(update.astype(x.dtype), x) for x, update in pairs)
    free = tuple(map(operator.add, exact, updates))
    bounded = resolved.project(free)
    new, residual = round_like(bounded, old), None
    if state.residual is not None:
        new = resolved.project(new, functions=False)  # Rounding may have crossed a bound.
        residual = next_residual(narrow, bounded, new, state.residual)
    new_state = state._replace(rules=labelled_like(states, state.rules), residual=residual)
    changes = partial(map, _change, exact, updates, free, bounded)
    return StepResult(new, jax.tree.map(_cast_like, new_state, state), changes)


def _change(old: jax.Array, update: jax.Array, free: jax.Array, bounded: jax.Array) -> jax.Array:
    # `bounded - old` loses the digits of a small update, so it serves only where a bound acted.
    return update if bounded is free else jnp.where(bounded == free, update, bounded - old)


def _prepare_gradient(resolved: ResolvedRules, old: Buffers, grads: Source) -> _Gradient:
    trained, table = resolved.trained, resolved.table
    check_pair(
        "Optimizer",
        ("params", types_by_path(trained, old)),
        ("grads", types_by_path(*grads)),
        EVERY_LEAF,
        unfit_remedy="A gradient has its parameter's shape. For a batch of them, use jax.vmap.",
        allow_extra=True,
    )
    gradient = regroup(trained, grads, dtypes=[widen(x.dtype) for x in old])
    gradient = tuple(map(split_like, gradient, old))
    if table.clip_norm is None:
        return _Gradient(gradient, [])
    summed = list(map(finite_in_derivatives, gradient)) if table.may_drop else gradient
    return _Gradient(gradient, clipping_factors(summed, table.clip_norm))


def _cast_like(new: Any, old: Any) -> Any:
    """Give `new` the type of `old`, so that the next step runs the same program."""
    new = to_strong(new)
    if new.shape != old.shape:
        raise StructureError(
            f"Optimizer: a leaf of opt_state has shape {old.shape}, where {new.shape} is needed.\n"
            f"{START_OVER}"
        )
    return split_like(new.astype(old.dtype) if is_floating(old.dtype) else new, old)


# The compiled step of an optimizer, from given gradients to the next state.

# What code that is written for any optax transformation may pass.
_OPTAX_KEYWORDS = {"value", "grad", *OBJECTIVES}


class StepJob(NamedTuple):
    """A job that writes the parameters and `(opt_state, step)`, and reads other trees."""

    job: jobs.StepJob
    log: SelectorLog

    def run(self, trees: Sequence[AnyFlat], traced: Any, static: Any, donate: bool) -> list[Any]:
        return list(
            self.job(*trees[:2], trees[2:], traced, (static, self.log.changes()), donate=donate)
        )


def plan_step(
    resolved: ResolvedRules, treedef: Any, grads: Layout, whole: Structure | None
) -> StepJob:
    """Its job reads the gradients and, for an objective that takes `whole`, the other leaves."""
    paths = resolved.layout.subset(resolved.within).paths
    view = make_view(resolved.table.view, whole, paths, ()) if whole else PARAMS
    params = Cover(resolved.layout, resolved.mask, "params")
    given = Cover(grads, grads.paths_in(resolved.trained), "grads")
    frozen = Cover(resolved.layout, complement(resolved.layout.paths_in(params.layout)), "params")

    def body(written: Columns, read: Columns, traced: Any, static: StaticArgs | None) -> Any:
        extra = {} if static is None else static.fill(traced)
        if resolved.is_ours and (unknown := sorted(extra.keys() - _OPTAX_KEYWORDS)):
            raise ArgumentTypeError(
                f"Optimizer: nothing in pt.optim takes the keyword {some(unknown)}. "
                + CHANGE_A_SETTING
            )
        old, rest = (params.layout, written[0]), treedef.unflatten(written[1])
        _check_given_gradient(resolved, old)
        if view.structure is not None:
            extra = complete_objectives(extra, view, old, (frozen.layout, read[1]))
        gradient = read[0]
        if resolved.table.conjugate:
            gradient = _conjugate(gradient)
            extra |= {"grad": _conjugate(extra["grad"])} if "grad" in extra else {}
        return take_step(resolved, old, rest, (given.layout, gradient), [], extra)[0], None

    read = [given, frozen] if whole else [given]
    return make_step_job("Optimizer", resolved, body, params, treedef, read)


def _check_given_gradient(resolved: ResolvedRules, params: Source) -> None:
    """Raise where only `minimize` would know what the gradient means."""
    if resolved.table.loss_scale:
        raise ArgumentError(
            "Optimizer: with loss_scale=True only minimize can take a step, since it has to scale "
            "the loss. For gradients of your own, leave loss_scale= out."
        )
    types = types_by_path(*params, params[0].paths_in(resolved.trained))
    rows = [path for path, (_, dtype) in types.items() if is_complex(dtype)]
    if rows and resolved.table.conjugate is None:
        headline = (
            "Optimizer: these leaves are complex, and descent needs JAX's gradient conjugated."
        )
        remedy = (
            "Give the Optimizer conjugate=True for that of jax.grad or pt.value_and_grad, or "
            "conjugate=False for one that you have conjugated."
        )
        raise ArgumentError(listing(headline, rows, remedy))


def _conjugate(tree: PyTree) -> Any:
    return jax.tree.map(lambda x: jnp.conj(x) if isinstance(x, (jax.Array, complex)) else x, tree)


def take_step(
    resolved: ResolvedRules,
    params: Source,
    rest: tuple[Any, Any],
    grads: Source,
    writes: Sequence[Source],
    extra: Keywords,
) -> tuple[Columns, Report]:
    """Compute the new buffers of `params` and leaves of `rest`."""
    (opt_state, step), trained, table = rest, resolved.trained, resolved.table
    old = regroup(trained, params), opt_state
    gradient = _prepare_gradient(resolved, old[0], grads)

    def compute(gradient: _Gradient, buffers: Buffers, state: AnyOptState) -> StepResult:
        # An NNX layer may change its own weights, as spectral norm does. The update comes on top.
        current = regroup(trained, *writes, (trained, buffers))
        return _compute_step(resolved, current, state, gradient, extra)

    finite = jax.tree.map(finite_or_one, gradient) if table.may_drop else gradient
    # Our own arithmetic takes less time to repeat than its result takes to store.
    # With split state, repeating it would also repeat the gather of the updates.
    apart = (has_state_apart(rule, opt_state.rules[rule.index]) for rule in resolved.active)
    repeats = table.may_drop and resolved.is_ours and not any(apart)
    done, is_kept = compute(gradient if repeats else finite, *old), None
    new = done.params, done.state
    if table.loss_scale:
        is_kept = stays_finite((trained, gradient.buffers))
        scale = next_scale(opt_state.loss_scale, is_kept, extra["value"])
    if table.skip_nonfinite:
        changes = [(part, regroup(part, params), tuple(values)) for part, values in writes]
        changes += [(trained, old[0], new[0]), *state_changes(old[1], new[1], resolved.structure)]
        is_kept = stays_finite((trained, gradient.buffers), changes)
    if repeats:
        new = select_in_place(is_kept, lambda *old: compute(gradient, *old)[:2], old)
    elif table.may_drop:
        new = select(is_kept, new, old)
    kept = [(part, select(is_kept, tuple(x), regroup(part, params))) for part, x in writes]
    opt_state = ScaledOptState(*new[1][:2], scale) if table.loss_scale else new[1]
    rest = opt_state, None if step is None else increment(step)
    columns = [regroup(params[0], (trained, new[0]), *kept, params), tuple(jax.tree.leaves(rest))]
    updates = (lambda: compute(finite, *old).changes()) if repeats else done.changes
    return columns, Report(gradient.buffers, updates, is_kept)


def make_step_job(
    what: str,
    resolved: ResolvedRules,
    body: Body,
    params: Cover,
    treedef: Any,
    read: Sequence[Cover],
) -> StepJob:
    rest, log = Cover(state_layout_of(treedef)), SelectorLog()

    def recorded(p: Any, s: Any, read: Columns, traced: Any, static: Any) -> Any:
        written = p, s
        arguments, _answers = static  # The answers only tell programs apart.
        opt_state, step = treedef.unflatten(written[1])
        check_one_state(step, what)
        check_opt_state(resolved, opt_state, "Optimizer")
        with log.recording():
            new, result = body(written, read, traced, arguments)
        return *new, result

    return StepJob(jobs.StepJob(what, recorded, params, rest, read), log)


# What rounding takes from 16-bit parameters. It is kept in float32, so small steps add up.
