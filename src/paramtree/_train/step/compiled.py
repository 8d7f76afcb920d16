"""A step as one compiled program, and the program of `Optimizer.step`."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax

from paramtree._base.arrays import PyTree
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._exec.jobs import StepJob
from paramtree._exec.program import Columns
from paramtree._exec.regroup import Source
from paramtree._layout.layout import Buffers, Cover, Layout
from paramtree._layout.masks import complement
from paramtree._layout.selector_log import SelectorLog
from paramtree._train.rules import ResolvedRules, check_opt_state
from paramtree._train.state import StateLeaves, StateStructure, check_one_state
from paramtree._train.step.reduce import accept_gradient, complete_objectives
from paramtree._train.step.stages import take_step
from paramtree._train.step.values import StepState
from paramtree._train.views import PARAMS, make_view
from paramtree._tree.static_args import StaticArgs
from paramtree._tree.structure import Structure

T = TypeVar("T")
# From the state, the trees that are only read and the user's arguments to the next state.
StepFunction = Callable[[StepState, Sequence[Source], PyTree], tuple[StepState, PyTree]]


class CompiledStep:
    """Compiles a step. It gives the parameters, `(opt_state, step)` and one more result.

    Args:
        what: The public function, for errors.
        resolved: The rules.
        function: The step.
        params: What it may write of the parameters.
        state: The structure of the optimizer's state.
        read: What it takes of each other tree.
    """

    def __init__(
        self,
        what: str,
        resolved: ResolvedRules,
        function: StepFunction,
        params: Cover,
        state: StateStructure,
        read: Sequence[Cover],
    ) -> None:
        log = self._log = SelectorLog()

        def body(
            buffers: Buffers,
            leaves: Buffers,
            columns: Columns,
            traced: PyTree,
            static: tuple[StaticArgs | None, Hashable],
        ) -> tuple[Buffers, Buffers, PyTree]:
            rest, _answers = static
            opt_state, step = state.treedef.unflatten(leaves)
            check_one_state(step, what)
            check_opt_state(resolved, opt_state, "Optimizer")
            before = StepState(Source(params.layout, buffers), opt_state, step)
            sources = [Source(cover.layout, x) for cover, x in zip(read, columns, strict=True)]
            arguments = None if rest is None else rest.fill(traced)
            with log.recording():
                after, result = function(before, sources, arguments)
            new_leaves = jax.tree.leaves((after.opt_state, after.step))
            return tuple(after.params.buffers), tuple(new_leaves), result

        self._job = StepJob(what, body, params, Cover(state.layout), read)

    @property
    def asks_functions(self) -> bool:
        """Whether a trace has asked a selector function, which each call then has to ask again."""
        return not self._log.is_empty

    def __call__(
        self,
        params: Flat[T],
        state: StateLeaves,
        read: Sequence[AnyFlat],
        traced: PyTree,
        rest: StaticArgs | None,
        donate: bool,
    ) -> tuple[T, StateLeaves, PyTree]:
        """Take a step. The user's arguments, if any, come split into `traced` and the `rest`."""
        # A selector function in a mask is asked while JAX traces. New answers need a new program.
        return self._job(params, state, read, traced, (rest, self._log.changes()), donate=donate)


def unwritten(layout: Layout, written: Cover) -> Cover:
    """The buffers of the parameters that a step only reads."""
    return Cover(layout, complement(layout.paths_in(written.layout)), "params")


def compile_gradient_step(
    resolved: ResolvedRules, state: StateStructure, grads: Layout, whole: Structure | None
) -> CompiledStep:
    """The step from given gradients, which it reads.

    If a keyword is an objective, `whole` is the structure of the parameters, and the step also
    reads those that it does not write.
    """
    params = Cover(resolved.layout, resolved.mask, "params")
    read = [Cover(grads, grads.paths_in(resolved.trained), "grads")]
    view = PARAMS
    if whole is not None:
        read.append(unwritten(resolved.layout, params))
        paths = resolved.layout.subset(resolved.within).paths
        view = make_view(resolved.arguments.view, whole, paths, ())

    def step(before: StepState, read: Sequence[Source], keywords: PyTree) -> tuple[StepState, None]:
        gradient, *frozen = read
        keywords = keywords or {}
        if view.structure is not None:
            keywords = complete_objectives(keywords, view, before.params, *frozen)
        reduced = accept_gradient(resolved, before.params, gradient, keywords)
        after, _ = take_step(resolved, before, reduced)
        return after, None

    return CompiledStep("Optimizer", resolved, step, params, state, read)
