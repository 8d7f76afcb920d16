"""The compiled step of `minimize`: from a loss and a batch to the next state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from paramtree._base.errors import ArgumentError, ArgumentTypeError, ScopeError
from paramtree._base.messages import listing, shorten
from paramtree._exec.operand import Operand, covered
from paramtree._exec.regroup import regroup
from paramtree._exec.runners import Columns
from paramtree._layout.layout import Buffers, Cover, Mask, both, complement, partners, subset, union
from paramtree._layout.selectors import IS_STATE, resolve
from paramtree._model.gradients import differentiate
from paramtree._model.losses import Loss
from paramtree._model.result import Result
from paramtree._model.running import packed_like
from paramtree._train.metrics import Metrics, measured
from paramtree._train.microbatches import Pieces
from paramtree._train.recipe import Recipe
from paramtree._train.steps import Compiled, advance, compiled
from paramtree._tree.flatten import flatten
from paramtree._tree.mold import Mold
from paramtree._tree.packed import tree_of
from paramtree._tree.statics import Static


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


class LossStep:
    """The step for one structure of the state.

    A program passes on all that it writes, which would copy a frozen model at each step. So it
    writes the leaves that are tagged as state, and others only once the loss has returned them.

    Args:
        objective: What to minimize.
        recipe: How.
        treedef: That of `(opt_state, step)`.
        mold: That of the tree which the loss takes, or `None` if it takes a scope.
        packed: Whether the parameters are a `Packed`.
    """

    def __init__(
        self, objective: Objective, recipe: Recipe, treedef: Any, mold: Mold | None, packed: bool
    ) -> None:
        self._settings = objective, recipe, treedef, mold, packed
        self._compiled = _program(*self._settings, _tagged_state(recipe))

    def __call__(
        self, trees: Sequence[Operand[Any]], traced: Any, static: Static, donate: bool
    ) -> list[Any]:
        while True:
            job, questions = self._compiled
            try:
                return job(trees, traced, (static, questions.changes()), donate)
            except _WritesMore as more:
                self._compiled = _program(*self._settings, more.state)


def _tagged_state(recipe: Recipe) -> Mask:
    is_state = resolve(recipe.layout, IS_STATE, "minimize")
    if rows := [(path, "") for path in subset(recipe.layout, both(is_state, recipe.mask)).paths]:
        headline = (
            "minimize: these leaves are both 'state' and 'trainable', so two writes would compete."
        )
        raise ScopeError(listing(headline, rows, "Freeze them with p.freeze(where)."))
    return is_state


def _program(
    objective: Objective,
    recipe: Recipe,
    treedef: Any,
    mold: Mold | None,
    packed: bool,
    is_state: Mask,
) -> Compiled:
    layout, trained = recipe.layout, recipe.trained
    loss = Loss(objective.fn, objective.has_aux, mold)
    params = Cover(layout, union([recipe.mask, is_state]))
    frozen = Cover(layout, complement(partners(layout, params.layout)))
    state_layout = subset(layout.unpacked(), is_state)

    def evaluate(*call: Any) -> Result:
        result = loss(*call)
        if result.metrics is not None:
            raise ArgumentError(
                "minimize: Result.metrics is for the step's own. Return the loss's in aux=."
            )
        written = union([is_state, partners(layout, flatten(result.state).layout)])
        if written != is_state:
            raise _WritesMore(written)
        return result

    def body(written: Columns, read: Columns, traced: Any, static: Static) -> Any:
        batch, extra = static.fill(traced)
        sources = (params.layout, written[0]), (frozen.layout, read[0])

        def gradient(buffers: Buffers, batch: Any, extra: Any) -> tuple[Result, Buffers]:
            args, kw = (batch, *extra[0]), extra[1]
            result, grads = differentiate(evaluate, (layout, buffers), trained, args, kw)
            # For a complex parameter, the direction of descent is the conjugate of JAX's gradient.
            return result, tuple(map(jnp.conj, grads))

        pieces = Pieces(gradient, (layout, regroup(layout, *sources)), trained, state_layout)
        result, grads = pieces.mean(batch, extra, objective.microbatches, objective.weight)
        writes, rest = [flatten(result.state).source], treedef.unflatten(written[1])
        keywords = {"value": result.loss}
        new, *report = advance(recipe, sources[0], rest, (trained, grads), writes, keywords)
        result = replace(result, metrics=measured(objective.metrics, trained, *report))
        return new, result if mold else packed_like(tree_of(layout, (), packed), result)

    return compiled("minimize", body, params, treedef, [covered(frozen, "params")])
