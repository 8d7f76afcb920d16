"""`Optimizer.minimize`: from a loss and a batch to the next state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import ARRAYS, Array, PyTree, is_raw_key
from paramtree._base.axes import count_parts, explicit_sharding, explicit_spec, split_like
from paramtree._base.dtypes import is_floating, is_key, widen
from paramtree._base.errors import ArgumentError, ArgumentTypeError, ScopeError, StructureError
from paramtree._base.messages import listing, shorten
from paramtree._base.norms import norm
from paramtree._base.tracing import is_tracer
from paramtree._exec.job import Flat
from paramtree._exec.program import Columns
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover, Layout, Mask, both, complement, union
from paramtree._layout.selectors import IS_STATE, IS_TRAINABLE, resolve
from paramtree._model.frame import Result
from paramtree._model.gradients import differentiate
from paramtree._model.losses import Loss
from paramtree._model.running import pack_like
from paramtree._train.rules import ResolvedRules
from paramtree._train.step import StepJob, StepResult, make_step_job, take_step
from paramtree._tree.flatten import flatten, key_path
from paramtree._tree.params import Params, params_of, tree_of
from paramtree._tree.structure import StaticArgs, Structure, split_static, structure_of

# What a step reports about itself.

Metrics: TypeAlias = bool | Callable[[Params, Params], Any]


def compute_metrics(metrics: Metrics, trained: Layout, done: StepResult, is_kept: Any) -> Any:
    """`is_kept` is whether `skip_nonfinite` let the step stand, or `None` where it is off."""
    if metrics is False:
        return None
    changes = tuple(done.changes())
    if is_kept is not None:
        changes = tuple(jnp.where(is_kept, x, 0) for x in changes)
    if callable(metrics):
        leaves = trained.unpacked()
        pair = (done.gradient, changes)
        return metrics(*(params_of(leaves, regroup(leaves, (trained, side))) for side in pair))
    return {
        "grad_norm": norm(done.gradient),
        "update_norm": norm(changes),
        "skipped": jnp.zeros((), bool) if is_kept is None else ~is_kept,
    }


# The compiled step of `minimize`: from a loss and a batch to the next state.


@dataclass(frozen=True, eq=False)
class Objective:
    """The arguments of `minimize` that its programs depend on."""

    fn: Callable[..., Any]
    has_aux: bool
    microbatches: int
    weight: Callable[[Any], Any] | None
    metrics: Metrics

    def __post_init__(self) -> None:
        if not isinstance(self.microbatches, int) or self.microbatches < 1:
            raise ArgumentError(
                f"minimize: microbatches is an int of 1 or more, not {self.microbatches!r}."
            )
        if self.weight is not None and not callable(self.weight):
            raise ArgumentTypeError(
                f"minimize: weight is a function of a microbatch, like lambda batch: "
                f"batch['mask'].sum(), not {shorten(repr(self.weight))}."
            )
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
        self, trees: Sequence[Flat[Any]], traced: Any, static: StaticArgs, *, donate: bool
    ) -> list[Any]:
        while True:
            job, log = self._job
            try:
                return job(trees, traced, (static, log.changes()), donate=donate)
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


def _plan(step: LossStep, is_state: Mask) -> StepJob:
    # The job must not refer to `step`: in a cycle, both would outlive the function that has them.
    objective, resolved, structure = step.objective, step.resolved, step.structure
    treedef, packed = step.treedef, step.packed
    layout, trained = resolved.layout, resolved.trained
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
        batch, extra = static.fill(traced)
        sources = (params.layout, written[0]), (frozen.layout, read[0])

        def gradient(buffers: Buffers, batch: PyTree, extra: Any) -> tuple[Result, Buffers]:
            args, kw = (batch, *extra[0]), extra[1]
            result, grads = differentiate(evaluate, (layout, buffers), trained, args, kw)
            # For a complex parameter, the direction of descent is the conjugate of JAX's gradient.
            return result, tuple(map(jnp.conj, grads))

        whole = layout, regroup(layout, *sources)
        microbatches = Microbatches(gradient, whole, trained, state_layout)
        result, grads = microbatches.mean(batch, extra, objective.microbatches, objective.weight)
        writes, rest = [flatten(result.state).source], treedef.unflatten(written[1])
        keywords = {"value": result.loss}
        new, *report = take_step(resolved, sources[0], rest, (trained, grads), writes, keywords)
        result = replace(result, metrics=compute_metrics(objective.metrics, trained, *report))
        return new, result if structure else pack_like(tree_of(layout, (), packed), result)

    return make_step_job("minimize", body, params, treedef, [frozen])


# One gradient from several microbatches.

Weight = Callable[[Any], Any] | None


@dataclass(frozen=True)
class Microbatches:
    """`gradient(buffers, microbatch, extra)` over a whole batch, at the buffers of `params`."""

    gradient: Callable[[Buffers, Any, Any], tuple[Result, Buffers]]
    params: Source
    trained: Layout
    state: Layout  # The leaves that pass from one to the next.

    def mean(self, batch: PyTree, extra: Any, n: int, weight: Weight) -> tuple[Result, Buffers]:
        """The mean result and gradient of `n` of them, with the last state and every `aux`."""
        first = regroup(self.state, self.params)
        if n == 1:
            share = None if weight is None else _shares(_weight_of(weight, batch))
            return self._one(first, batch, extra, share)
        _check_rows(batch, n)
        arrays, rest = split_static(batch, lambda x: isinstance(x, ARRAYS))
        split, shares = [_split_batch(x, n) for x in arrays], None
        if weight is not None:
            shares = _shares(jax.vmap(lambda batch: _weight_of(weight, rest.fill(batch)))(split))

        def body(carry: tuple[Buffers, Buffers], item: Any) -> Any:
            (old, total), (index, microbatch, share) = carry, item
            folded = jax.tree.map(lambda x: _fold(x, index), extra)
            result, grads = self._one(old, rest.fill(microbatch), folded, share)
            if share is None:  # Dividing first keeps the sum from overflowing.
                grads = tuple(g.astype(widen(g.dtype)) / n for g in grads)
            new = regroup(self.state, flatten(result.state).source, (self.state, old))
            carry = tuple(map(split_like, new, old)), tuple(map(jnp.add, total, grads))
            # Of the state, only the structure goes out this way. That has no arrays to stack.
            return carry, replace(result, state=structure_of(result.state))

        like = regroup(self.trained, self.params)
        zeros = tuple(split_like(jnp.zeros(x.shape, widen(x.dtype)), x) for x in like)
        (last, mean), results = lax.scan(body, (first, zeros), (jnp.arange(n), split, shares))
        reduce = jnp.mean if shares is None else jnp.sum
        out, losses = jax.tree.map(reduce, (results.out, results.losses))
        state = results.state.fill(regroup(results.state.layout, (self.state, last)))
        return replace(results, out=out, losses=losses, state=state), mean

    def _one(
        self, state: Buffers, batch: PyTree, extra: Any, share: Array
    ) -> tuple[Result, Buffers]:
        """Run one microbatch, and give with a `share` its part of the weighted means."""
        inputs = regroup(self.params[0], (self.state, state), self.params), batch, extra
        if share is None:
            return self.gradient(*inputs)
        # Padding alone has a loss of 0 / 0, so select and do not multiply by 0. Its
        # NaN would also reach a derivative through the step, by way of the inputs.
        is_empty = share == 0

        def guard(x: Any) -> Any:
            is_float = is_tracer(x) and is_floating(x.dtype)
            return jnp.where(is_empty, lax.stop_gradient(x), x) if is_float else x

        def part(x: Array) -> Array:
            x = jnp.asarray(x)
            dtype = widen(x.dtype) if is_floating(x.dtype) else share.dtype
            return jnp.where(is_empty, 0, x.astype(dtype)) * share.astype(dtype)

        result, grads = self.gradient(*jax.tree.map(guard, inputs))
        new = flatten(result.state)
        pairs = zip(regroup(new.layout, (self.state, state)), new.buffers, strict=True)
        kept = new.rebuild(jnp.where(is_empty, old, split_like(x, old)) for old, x in pairs)
        out, losses, grads = jax.tree.map(part, (result.out, result.losses, grads))
        return replace(result, out=out, losses=losses, state=kept), grads


def _weight_of(weight: Callable[[Any], Any], microbatch: Any) -> Any:
    value = weight(microbatch)
    is_number = isinstance(value, (*ARRAYS, int, float)) and not jnp.iscomplexobj(value)
    if not is_number or jnp.shape(value):
        got = jax.typeof(value) if isinstance(value, ARRAYS) else type(value).__name__
        raise StructureError(
            f"minimize: weight= gives one real number for a microbatch, but returned {got}. For a "
            "mask, return its sum."
        )
    return jnp.asarray(value, float)


def _shares(weights: Array) -> Array:
    """Scale `weights` to a sum of 1, or leave all 0. A negative one gives NaN."""
    total = jnp.sum(weights)
    return jnp.where(weights < 0, jnp.nan, weights / jnp.where(total == 0, 1, total))


def _check_rows(batch: PyTree, n: int) -> None:
    shapes = {
        key_path(keys) or "batch": x.shape
        for keys, x in jax.tree.leaves_with_path(batch)
        if isinstance(x, ARRAYS)
    }
    sizes = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(sizes) != 1 or 0 in sizes or sizes.pop() % n:
        rows = [(path, f"has shape {shape}") for path, shape in shapes.items()]
        headline = (
            f"minimize: microbatches={n} needs arrays with one first axis that divides by {n}."
        )
        remedy = "Change the batch size, and pass what is not to be split after the batch."
        raise StructureError(listing(headline, rows, remedy))


def _split_batch(x: Array, n: int) -> Array:
    # Each microbatch is split over the devices as the batch is.
    sharding = explicit_sharding((None, *explicit_spec(x)), x)
    if sharding is not None:
        parts = count_parts(sharding.spec[1], sharding.mesh)
        if x.shape[0] // n % parts:
            raise StructureError(
                f"minimize: microbatches={n} gives pieces of {x.shape[0] // n} rows, which "
                f"Explicit mesh axes cannot split over {parts} devices. Use a multiple of "
                f"{n * parts} rows."
            )
    return lax.reshape(x, (n, x.shape[0] // n, *x.shape[1:]), out_sharding=sharding)


def _fold(x: Any, index: Any) -> Any:
    if is_raw_key(x):
        return jax.random.fold_in(x, index)
    if not isinstance(x, jax.Array) or not is_key(x.dtype):
        return x
    return jax.vmap(lambda key: _fold(key, index))(x) if x.ndim else jax.random.fold_in(x, index)
