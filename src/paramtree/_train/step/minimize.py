"""The program of `Optimizer.minimize`: from a loss and a batch to the next state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from paramtree._base.arrays import Array, PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError, ScopeError
from paramtree._base.mapped import varies_over
from paramtree._base.messages import listing, shorten
from paramtree._exec.flat import Flat
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Cover
from paramtree._layout.masks import Mask, both, union
from paramtree._layout.pairing import types_by_path
from paramtree._layout.selectors import IS_STATE, IS_TRAINABLE, resolve
from paramtree._model.losses import Loss
from paramtree._model.replicas import Replicas
from paramtree._model.result import Result
from paramtree._model.running import with_all_state
from paramtree._train.rules import ResolvedRules
from paramtree._train.sparse.step import take_sparse_step
from paramtree._train.sparse.tables import check_tables, with_tables_apart
from paramtree._train.state import StateLeaves, StateStructure
from paramtree._train.step.compiled import CompiledStep, unwritten
from paramtree._train.step.metrics import Metrics, compute_metrics
from paramtree._train.step.microbatches import Split
from paramtree._train.step.reduce import LossReducer
from paramtree._train.step.stages import take_step
from paramtree._train.step.values import Reduced, StepState
from paramtree._tree.flatten import flatten
from paramtree._tree.static_args import StaticArgs
from paramtree._tree.structure import Structure

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class MinimizeArguments:
    """The arguments of `minimize` that its programs depend on."""

    loss_fn: Callable[..., PyTree]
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
    """The step of `minimize` for one structure of the `TrainState`.

    A program returns all that it may write, so writing everything would copy a frozen model at each
    step. Beside the trained leaves it writes a scope's state. Under `scope=False` only the loss's
    result shows what it writes, so the trace starts again whenever that has more.

    Attributes:
        arguments: Those of `minimize`.
        resolved: The rules.
        state: The structure of the optimizer's state.
        structure: That of the tree which the loss takes, or `None` if it takes a scope.
        packed: Whether the parameters are a `Packed`.
        sparse: The tables that take the sparse step.
    """

    arguments: MinimizeArguments
    resolved: ResolvedRules
    state: StateStructure
    structure: Structure | None
    packed: bool
    sparse: Mask | None

    def __post_init__(self) -> None:
        is_state = _tagged_state(self.resolved)
        nothing = bytes(len(is_state))
        self._compiled = self._compile(is_state if self.structure is None else nothing)

    def __call__(
        self, params: Flat[T], state: StateLeaves, traced: PyTree, rest: StaticArgs, donate: bool
    ) -> tuple[T, StateLeaves, Result]:
        while True:
            try:
                return self._compiled(params, state, [params], traced, rest, donate)
            except _WritesMore as more:
                self._compiled = self._compile(more.state)

    def _compile(self, is_state: Mask) -> CompiledStep:
        # The step must not refer to `self`. In a cycle, both would outlive the user's function, and
        # so would the arrays that its loss closes over.
        arguments = self.arguments
        takes_scope = self.structure is None
        packed = self.packed

        layout = self.resolved.layout
        tables = layout.unpacked().subset(self.sparse or bytes(len(layout.paths)))
        resolved = with_tables_apart(self.resolved, tables)
        structure = self.structure and self.structure.apart(tables.index)
        loss = Loss(arguments.loss_fn, arguments.has_aux, structure, writes=True)

        def checked_loss(trained: Source, params: Source, args: PyTree, kw: PyTree) -> Result:
            result = loss(trained, params, args, kw)
            if result.metrics is not None:
                raise ArgumentError(
                    "minimize: Result.metrics is for the step's own. Return the loss's in aux=."
                )
            written = union([is_state, layout.paths_in(flatten(result.state).layout)])
            if written != is_state:
                raise _WritesMore(written)
            return result

        state = layout.unpacked().subset(is_state)
        reducer = LossReducer(
            checked_loss, resolved.trained, tables, state, arguments.split, arguments.replicas
        )

        def step(
            before: StepState, frozen: Sequence[Source], call: PyTree
        ) -> tuple[StepState, Result]:
            batch, args, kw = call
            params = Source(resolved.layout, regroup(resolved.layout, before.params, *frozen))
            scale = before.opt_state.loss_scale
            scale_value = None if scale is None else scale.value
            check_tables(resolved, types_by_path(*params, layout.paths_in(tables)))
            reduced, result = reducer.reduce(params, scale_value, batch, args, kw)
            _check_whole_model(resolved, arguments.metrics, result.loss, reduced)
            if tables.paths:
                after, report = take_sparse_step(resolved, tables, before, reduced)
            else:
                after, report = take_step(resolved, before, reduced)
            metrics = compute_metrics(arguments.metrics, resolved.trained, report, scale_value)
            result = replace(result, metrics=metrics)
            return after, with_all_state(result, params, packed=packed) if takes_scope else result

        written = Cover(layout, union([resolved.mask, is_state]), "params")
        read = [unwritten(layout, written)]
        return CompiledStep("minimize", resolved, step, written, self.state, read)


def _tagged_state(resolved: ResolvedRules) -> Mask:
    is_state = resolve(resolved.layout, IS_STATE, "minimize")
    is_trained = both(resolve(resolved.layout, IS_TRAINABLE, "minimize"), resolved.mask)
    if rows := resolved.layout.subset(both(is_state, is_trained)).paths:
        headline = (
            "minimize: these leaves are both 'state' and 'trainable', so two writes would compete."
        )
        raise ScopeError(listing(headline, rows, "Freeze them with p.freeze(where)."))
    return is_state


def _check_whole_model(
    resolved: ResolvedRules, metrics: Metrics, loss: Array, reduced: Reduced
) -> None:
    """Raise where a `shard_map` has split one model, and the step has to see all of it."""
    arguments = resolved.arguments
    needs_all = arguments.may_drop or arguments.clip_norm is not None or metrics is True
    layout, buffers = reduced.gradient
    gradients = dict(zip(layout.buffer_names, buffers, strict=True))
    gradients |= {path: rows.values for path, rows in reduced.rows.items()}
    rows = [name for name, g in gradients.items() if varies_over(g) - varies_over(loss)]
    if rows and needs_all:
        headline = (
            "minimize: shard_map has split these leaves of one model, so each device would clip, "
            "skip and measure its part alone."
        )
        remedy = (
            "Leave that mesh axis to jit: name only the batch's in shard_map(axis_names=), and "
            "split the parameters with a Placement."
        )
        raise ArgumentError(listing(headline, rows, remedy))
