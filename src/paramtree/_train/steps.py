"""The compiled steps of an optimizer: from given gradients, and from a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.dtypes import increment
from paramtree._base.errors import ArgumentTypeError, ScopeError
from paramtree._base.messages import listing, some
from paramtree._exec.job import Body, Job
from paramtree._exec.operand import Part, covered
from paramtree._exec.regroup import Source, regroup
from paramtree._exec.runners import Columns
from paramtree._layout.layout import (
    Buffers,
    Cover,
    Layout,
    both,
    complement,
    partners,
    subset,
    union,
)
from paramtree._layout.questions import Questions
from paramtree._layout.selectors import IS_STATE, resolve
from paramtree._model.gradients import differentiate
from paramtree._model.result import Result
from paramtree._model.running import packed_like
from paramtree._train.microbatches import accumulate
from paramtree._train.recipe import Recipe
from paramtree._train.skipping import state_changes, stays_finite
from paramtree._train.state import rest_part
from paramtree._train.update import update
from paramtree._tree.flatten import flatten
from paramtree._tree.packed import params_of, tree_of
from paramtree._tree.params import Params
from paramtree._tree.statics import Static
from paramtree.optim._keywords import CHANGE_A_SETTING

# What code that is written for any optax transformation may pass.
_OPTAX_KEYWORDS = {"value", "grad", "value_fn", "obj_fn"}


class Compiled(NamedTuple):
    """A job that writes the parameters and `(opt_state, step)`, and reads one more tree."""

    job: Job
    questions: Questions


def gradient_step(recipe: Recipe, treedef: Any, grads: Layout) -> Compiled:
    params, given = Cover(recipe.layout, recipe.mask), Cover(grads, partners(grads, recipe.trained))

    def body(written: Columns, read: Columns, traced: Any, static: Static | None) -> Any:
        extra = {} if static is None else static.fill(traced)
        if recipe.is_ours and (unknown := sorted(extra.keys() - _OPTAX_KEYWORDS)):
            raise ArgumentTypeError(
                f"Optimizer: nothing in pt.optim takes the keyword {some(unknown)}. "
                + CHANGE_A_SETTING
            )
        old, rest = (params.layout, written[0]), treedef.unflatten(written[1])
        return _advance(recipe, old, rest, (given.layout, read[0]), [], extra), None

    return _compiled("Optimizer", body, params, treedef, covered(given, "grads"))


def loss_step(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    microbatches: int,
    recipe: Recipe,
    treedef: Any,
    packed: bool,
) -> Compiled:
    layout, trained = recipe.layout, recipe.trained
    is_state = resolve(layout, IS_STATE, "minimize")
    contested = subset(layout, both(is_state, recipe.mask)).paths
    if contested:
        headline = (
            "minimize: these leaves are both 'state' and 'trainable', so two writes would compete."
        )
        raise ScopeError(
            listing(
                headline, [(path, "") for path in contested], "Freeze them with p.freeze(where)."
            )
        )
    params = Cover(layout, union([recipe.mask, is_state]))
    frozen = Cover(layout, complement(partners(layout, params.layout)))
    state_layout = subset(layout.unpacked(), is_state)

    def body(written: Columns, read: Columns, traced: Any, static: Static) -> Any:
        batch, extra = static.fill(traced)
        sources = (params.layout, written[0]), (frozen.layout, read[0])

        def gradient(state: Params, batch: Any, extra: Any) -> tuple[Result, Buffers]:
            now = regroup(layout, flatten(state).source, *sources)
            result, (_, grads) = differentiate(
                loss_fn, (layout, now), trained, has_aux, (batch, *extra[0]), extra[1]
            )
            # For a complex parameter, the direction of descent is the conjugate of JAX's gradient.
            return result, tuple(map(jnp.conj, grads))

        state = params_of(state_layout, regroup(state_layout, *sources))
        if microbatches == 1:
            result, grads = gradient(state, batch, extra)
        else:
            result, grads = accumulate(
                gradient, state, regroup(trained, *sources), batch, extra, microbatches
            )
        writes, rest = [flatten(result.state).source], treedef.unflatten(written[1])
        new = _advance(recipe, sources[0], rest, (trained, grads), writes, {"value": result.loss})
        return new, packed_like(tree_of(layout, (), packed), result)

    return _compiled("minimize", body, params, treedef, covered(frozen, "params"))


def _advance(
    recipe: Recipe,
    params: Source,
    rest: tuple[Any, Any],
    grads: Source,
    writes: Sequence[Source],
    extra: Mapping[str, Any],
) -> Columns:
    """The new buffers of `params`, and the new leaves of `rest`."""
    opt_state, step = rest
    trained, new_state, gradient = update(recipe, params, opt_state, grads, extra)
    results = [(recipe.trained, trained), *writes]
    new = regroup(params[0], *results, params), new_state
    if recipe.skip_nonfinite:
        changes = [(part, regroup(part, params), tuple(values)) for part, values in results]
        changes += state_changes(opt_state, new_state)
        finite = stays_finite((recipe.trained, gradient), changes)
        new = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, (params[1], opt_state))
    step = None if step is None else increment(step)
    return [new[0], tuple(jax.tree.leaves((new[1], step)))]


def _compiled(what: str, body: Body, params: Cover, treedef: Any, read: Part) -> Compiled:
    rest, questions = rest_part(treedef), Questions()

    def recorded(written: Columns, read: Columns, traced: Any, static: Any) -> Any:
        own, _answers = static  # The answers only tell programs apart.
        with questions.recording():
            return body(written, read, traced, own)

    return Compiled(Job(what, recorded, [covered(params, "params"), rest], [read]), questions)
