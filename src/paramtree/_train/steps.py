"""The compiled step of an optimizer, from given gradients to the next state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.dtypes import increment
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import some
from paramtree._exec.job import Body, Job
from paramtree._exec.operand import Part, covered
from paramtree._exec.regroup import Source, regroup
from paramtree._exec.runners import Columns
from paramtree._layout.layout import (
    Cover,
    Layout,
    complement,
    partners,
)
from paramtree._layout.questions import Questions
from paramtree._train.recipe import Recipe
from paramtree._train.skipping import state_changes, stays_finite
from paramtree._train.state import rest_part
from paramtree._train.update import Stepped, update
from paramtree._train.views import on_every_leaf
from paramtree._tree.statics import Static
from paramtree.optim._keywords import CHANGE_A_SETTING, OBJECTIVES

# What code that is written for any optax transformation may pass.
_OPTAX_KEYWORDS = {"value", "grad", *OBJECTIVES}


class Compiled(NamedTuple):
    """A job that writes the parameters and `(opt_state, step)`, and reads other trees."""

    job: Job
    questions: Questions


def gradient_step(recipe: Recipe, treedef: Any, grads: Layout) -> Compiled:
    """Its job reads the gradients and, where the recipe has a mold, the untrained leaves."""
    params, given = Cover(recipe.layout, recipe.mask), Cover(grads, partners(grads, recipe.trained))
    frozen = Cover(recipe.layout, complement(partners(recipe.layout, params.layout)))

    def body(written: Columns, read: Columns, traced: Any, static: Static | None) -> Any:
        extra = {} if static is None else static.fill(traced)
        if recipe.is_ours and (unknown := sorted(extra.keys() - _OPTAX_KEYWORDS)):
            raise ArgumentTypeError(
                f"Optimizer: nothing in pt.optim takes the keyword {some(unknown)}. "
                + CHANGE_A_SETTING
            )
        old, rest = (params.layout, written[0]), treedef.unflatten(written[1])
        if recipe.mold is not None:
            extra = on_every_leaf(extra, recipe.mold, old, (frozen.layout, read[1]))
        return advance(recipe, old, rest, (given.layout, read[0]), [], extra)[0], None

    read = [covered(given, "grads"), *([covered(frozen, "params")] if recipe.mold else [])]
    return compiled("Optimizer", body, params, treedef, read)


def advance(
    recipe: Recipe,
    params: Source,
    rest: tuple[Any, Any],
    grads: Source,
    writes: Sequence[Source],
    extra: Mapping[str, Any],
) -> tuple[Columns, Stepped, Any]:
    """The new buffers of `params` and leaves of `rest`, the update, and whether that stands.

    The last is `None` without `skip_nonfinite`.
    """
    opt_state, step = rest
    done, finite = update(recipe, params, opt_state, grads, extra), None
    results = [(recipe.trained, done.params), *writes]
    new = regroup(params[0], *results, params), done.state
    if recipe.skip_nonfinite:
        changes = [(part, regroup(part, params), tuple(values)) for part, values in results]
        changes += state_changes(opt_state, done.state, recipe.mold)
        finite = stays_finite((recipe.trained, done.gradient), changes)
        new = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, (params[1], opt_state))
    step = None if step is None else increment(step)
    return [new[0], tuple(jax.tree.leaves((new[1], step)))], done, finite


def compiled(what: str, body: Body, params: Cover, treedef: Any, read: Sequence[Part]) -> Compiled:
    rest, questions = rest_part(treedef), Questions()

    def recorded(written: Columns, read: Columns, traced: Any, static: Any) -> Any:
        own, _answers = static  # The answers only tell programs apart.
        with questions.recording():
            return body(written, read, traced, own)

    return Compiled(Job(what, recorded, [covered(params, "params"), rest], read), questions)
