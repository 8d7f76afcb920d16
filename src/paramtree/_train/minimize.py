"""`Optimizer.minimize`: from a loss and a batch to the next state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree, are_raw_keys
from paramtree._base.dtypes import is_key
from paramtree._base.errors import ArgumentError, ArgumentTypeError, ScopeError
from paramtree._base.mapped import varies_over
from paramtree._base.messages import listing, shorten
from paramtree._exec.flat import AnyFlat
from paramtree._exec.program import Columns
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover
from paramtree._layout.masks import Mask, both, complement, union
from paramtree._layout.selectors import IS_STATE, IS_TRAINABLE, resolve
from paramtree._model.gradients import differentiate
from paramtree._model.losses import Loss
from paramtree._model.replicas import OnReplica, Replicas
from paramtree._model.result import Result
from paramtree._model.running import with_all_state
from paramtree._train.loss_scale import unscale
from paramtree._train.metrics import Metrics, compute_metrics
from paramtree._train.microbatches import Microbatches, Split
from paramtree._train.rules import ResolvedRules
from paramtree._train.step import StepJob, make_step_job, take_step
from paramtree._tree.flatten import flatten
from paramtree._tree.static_args import StaticArgs, split_static
from paramtree._tree.structure import Structure


@dataclass(frozen=True, eq=False)
class Objective:
    """The arguments of `minimize` that its programs depend on."""

    fn: Callable[..., Any]
    has_aux: bool
    split: Split
    metrics: Metrics
    replicas: Replicas

    def __post_init__(self) -> None:
        if not isinstance(self.metrics, bool) and not callable(self.metrics):
            raise ArgumentTypeError(
                "minimize: metrics is True, False or a function (grads, updates), not "
                f"{shorten(repr(self.metrics))}."
            )


class _WritesMore(Exception):
    """Ends a trace in which the loss returns state that the program does not write."""

    def __init__(self, state: Mask) -> None:
        self.state = state


@dataclass(eq=False)
class LossStep:
    """The step for one structure of the state.

    A program passes on all that it writes, which would copy a frozen model at each step. So it
    writes a scope's state, and a tree's leaves only once the loss has changed or returned them.
    """

    objective: Objective
    resolved: ResolvedRules
    treedef: Any  # That of `(opt_state, step)`.
    structure: Structure | None  # That of the tree which the loss takes, if it takes no scope.
    packed: bool  # Whether the parameters are a `Packed`.

    def __post_init__(self) -> None:
        is_state = _tagged_state(self.resolved)
        self._job = _plan(self, bytes(len(is_state)) if self.structure else is_state)

    def __call__(
        self, trees: Sequence[AnyFlat], traced: Any, static: StaticArgs, *, donate: bool
    ) -> list[Any]:
        while True:
            try:
                return self._job.run(trees, traced, static, donate)
            except _WritesMore as more:
                self._job = _plan(self, more.state)


def _tagged_state(resolved: ResolvedRules) -> Mask:
    is_state = resolve(resolved.layout, IS_STATE, "minimize")
    is_trainable = resolve(resolved.layout, IS_TRAINABLE, "minimize")
    if rows := resolved.layout.subset(both(both(is_state, is_trainable), resolved.mask)).paths:
        headline = (
            "minimize: these leaves are both 'state' and 'trainable', so two writes would compete."
        )
        raise ScopeError(listing(headline, rows, "Freeze them with p.freeze(where)."))
    return is_state


def _is_one_key(x: Any) -> bool:
    is_typed = isinstance(x, jax.Array) and is_key(x.dtype)
    return not x.ndim if is_typed else are_raw_keys(x) and x.ndim == 1


def _check_whole_model(
    resolved: ResolvedRules, metrics: Metrics, loss: Array, grads: Buffers
) -> None:
    """Raise where a `shard_map` has split one model, and the step has to see all of it."""
    table, pairs = resolved.table, zip(resolved.trained.buffer_names, grads, strict=True)
    rows = [name for name, g in pairs if varies_over(g) - varies_over(loss)]
    if rows and (table.may_drop or table.clip_norm is not None or metrics is True):
        headline = (
            "minimize: shard_map has split these leaves of one model, so each device would clip, "
            "skip and measure its part alone."
        )
        remedy = (
            "Leave that mesh axis to jit: name only the batch's in shard_map(axis_names=), and "
            "split the parameters with a Placement."
        )
        raise ArgumentError(listing(headline, rows, remedy))


def _plan(step: LossStep, is_state: Mask) -> StepJob:
    # The job must not refer to `step`: in a cycle, both would outlive the function that has them.
    objective, resolved, structure = step.objective, step.resolved, step.structure
    treedef, packed = step.treedef, step.packed
    layout, trained, replicas = resolved.layout, resolved.trained, objective.replicas
    loss = Loss(objective.fn, objective.has_aux, structure, writes=True)
    params = Cover(layout, union([resolved.mask, is_state]), "params")
    frozen = Cover(layout, complement(layout.paths_in(params.layout)), "params")
    state_layout = layout.unpacked().subset(is_state)

    def evaluate(*call: Any) -> Result:
        result = loss(*call)
        if result.metrics is not None:
            raise ArgumentError(
                "minimize: Result.metrics is for the step's own. Return the loss's in aux=."
            )
        written = union([is_state, layout.paths_in(flatten(result.state).layout)])
        if written != is_state:
            raise _WritesMore(written)
        return result

    def body(written: Columns, read: Columns, traced: Any, static: StaticArgs) -> Any:
        sources = (params.layout, written[0]), (frozen.layout, read[0])
        whole, rest = (layout, regroup(layout, *sources)), treedef.unflatten(written[1])
        scale = rest[0].loss_scale and rest[0].loss_scale.value

        def gradient(buffers: Buffers, batch: PyTree, extra: Any, factor: Any) -> Any:
            args, kw = (batch, *extra["extra"]), extra["keywords"]
            factors = [x for x in (factor, scale) if x is not None]
            return differentiate(evaluate, (layout, buffers), trained, args, kw, replicas, factors)

        def on_replica(own: Source, given: Any) -> OnReplica:
            microbatches = Microbatches(gradient, own, trained, state_layout, replicas)
            return microbatches.mean(rows.fill(given.pop("batch")), given, objective.split)

        batch, (extra, named) = static.fill(traced)
        # Keys that are rows of the batch are data, and each replica has its own already.
        keys, rows = split_static(batch, _is_one_key)
        arguments = {"batch": keys, "extra": extra, "keywords": named}
        result, grads = replicas.run(on_replica, whole, arguments)
        _check_whole_model(resolved, objective.metrics, result.loss, grads)
        # For a complex parameter, the direction of descent is the conjugate of JAX's gradient.
        grads = tuple(jnp.conj(g if scale is None else unscale(g, scale)) for g in grads)
        writes, keywords = [flatten(result.state).source], {"value": result.loss}
        new, report = take_step(resolved, sources[0], rest, (trained, grads), writes, keywords)
        metrics = compute_metrics(objective.metrics, trained, report, scale)
        result = replace(result, metrics=metrics)
        return new, result if structure else with_all_state(result, whole, packed=packed)

    return make_step_job("minimize", resolved, body, params, treedef, [frozen])
