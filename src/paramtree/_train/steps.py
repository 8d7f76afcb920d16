"""The compiled steps of an optimizer: from given gradients, and from a loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.dtypes import increment
from paramtree._base.errors import ArgumentTypeError, ScopeError
from paramtree._base.messages import listing, some
from paramtree._exec.dispatch import Program
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover, Layout, bits, partners, subset, union
from paramtree._layout.questions import Questions
from paramtree._layout.selectors import IS_STATE, resolve
from paramtree._model.gradients import differentiate
from paramtree._model.result import Result
from paramtree._model.running import packed_like
from paramtree._train.keywords import CHANGE_A_SETTING
from paramtree._train.microbatches import accumulate
from paramtree._train.recipe import Recipe
from paramtree._train.skipping import state_changes, stays_finite
from paramtree._train.state import TrainState
from paramtree._tree.flat import Flat, key_path
from paramtree._tree.packed import tree_of
from paramtree._tree.params import Params
from paramtree._tree.statics import Static

# What code that is written for any optax transformation may pass.
_OPTAX_KEYWORDS = {"value", "grad", "value_fn", "obj_fn"}


class Step(NamedTuple):
    """A program that rewrites some buffers of the parameters, and all of `(opt_state, step)`."""

    written: Cover
    read: Cover
    treedef: Any
    program: Program
    immutable: bool  # Other transformations may keep a dict in their state, which users edit.
    questions: Questions

    def __call__(
        self, params: Flat, rest: Buffers, read: Flat, traced: Any, static: Any, donate: bool
    ) -> tuple[TrainState[Any], Any]:
        """The next state, and the program's other result."""
        written, sources, treedef, program, immutable, questions = self
        old, foreign = written.pick(params.buffers), params.foreign or read.foreign
        new, result = program(
            old + rest,
            sources.pick(read.buffers),
            traced,
            (static, questions.changes()),
            donate,
            foreign,
        )
        new, rest = new[: len(old)], new[len(old) :]
        new = new if written.whole else written.put(params.buffers, new)
        state = TrainState(params.rebuild(new), *treedef.unflatten(rest))
        if immutable:
            # Flattening it again would take a tenth of a small step.
            object.__setattr__(state, "_rest", (rest, treedef))
        return state, result


def rest_of(state: TrainState[Any]) -> tuple[Buffers, Any]:
    """The leaves and the structure of `(state.opt_state, state.step)`."""
    known: tuple[Buffers, Any] | None = getattr(state, "_rest", None)
    if known is not None:
        return known
    leaves, treedef = jax.tree.flatten((state.opt_state, state.step))
    return tuple(leaves), treedef


def gradient_step(recipe: Recipe, treedef: Any, grads: Layout) -> Step:
    written, read = Cover(recipe.layout, recipe.mask), Cover(grads, partners(grads, recipe.trained))

    def body(old: Buffers, given: Buffers, traced: Any, static: Static | None) -> Any:
        extra = {} if static is None else static.fill(traced)
        if recipe.is_ours and (unknown := sorted(extra.keys() - _OPTAX_KEYWORDS)):
            raise ArgumentTypeError(
                f"Optimizer: nothing in pt.optim takes the keyword {some(unknown)}. "
                + CHANGE_A_SETTING
            )
        return _advance(recipe, written.layout, treedef, old, (read.layout, given), [], extra), None

    return _step("Optimizer", recipe, written, read, "grads", treedef, body)


def loss_step(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    microbatches: int,
    recipe: Recipe,
    treedef: Any,
    packed: bool,
) -> Step:
    layout, trained = recipe.layout, recipe.trained
    is_state = resolve(layout, IS_STATE, "minimize")
    both = subset(layout, (bits(is_state) & bits(recipe.mask)).tobytes()).paths
    if both:
        headline = (
            "minimize: these leaves are both 'state' and 'trainable', so two writes would compete."
        )
        raise ScopeError(
            listing(headline, [(path, "") for path in both], "Freeze them with p.freeze(where).")
        )
    written = Cover(layout, union([recipe.mask, is_state]))
    read = Cover(layout, (~bits(partners(layout, written.layout))).tobytes())
    state_layout = subset(layout.unpacked(), is_state)

    def body(old: Buffers, frozen: Buffers, traced: Any, static: Static) -> Any:
        batch, extra = static.fill(traced)
        sources = (written.layout, old[: len(written.layout.groups)]), (read.layout, frozen)

        def gradient(state: Params, batch: Any, extra: Any) -> tuple[Result, Buffers]:
            now = regroup(layout, (state_layout, state._buffers), *sources)
            result, (_, grads) = differentiate(
                loss_fn, (layout, now), trained, has_aux, (batch, *extra[0]), extra[1]
            )
            # For a complex parameter, the direction of descent is the conjugate of JAX's gradient.
            return result, tuple(map(jnp.conj, grads))

        state = Params._of(state_layout, regroup(state_layout, *sources))
        if microbatches == 1:
            result, grads = gradient(state, batch, extra)
        else:
            result, grads = accumulate(
                gradient, state, regroup(trained, *sources), batch, extra, microbatches
            )
        writes = [(state_layout, result.state._buffers)]
        new = _advance(
            recipe, written.layout, treedef, old, (trained, grads), writes, {"value": result.loss}
        )
        return new, packed_like(tree_of(layout, (), packed), result)

    return _step("minimize", recipe, written, read, "params", treedef, body)


def _advance(
    recipe: Recipe,
    layout: Layout,
    treedef: Any,
    old: Buffers,
    grads: Source,
    writes: list[Any],
    extra: Any,
) -> Buffers:
    n = len(layout.groups)
    params, (opt_state, step) = (layout, old[:n]), treedef.unflatten(old[n:])
    trained, new_state, gradient = recipe.update(params, opt_state, grads, extra)
    new = regroup(layout, (recipe.trained, trained), *writes, params), new_state
    if recipe.skip_nonfinite:
        results = [(recipe.trained, trained), *writes]
        changes = [(part, regroup(part, params), values) for part, values in results]
        changes += state_changes(opt_state, new_state)
        finite = stays_finite((recipe.trained, gradient), changes)
        new = jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, (old[:n], opt_state))
    if step is not None:
        step = increment(step)
    return (*new[0], *jax.tree.leaves((new[1], step)))


def _step(
    what: str, recipe: Recipe, written: Cover, read: Cover, side: str, treedef: Any, body: Any
) -> Step:
    rest = jax.tree.leaves_with_path(treedef.unflatten(range(treedef.num_leaves)))
    names = [f"params {name}" for name in written.layout.buffer_names]
    names += ["step" if keys[0].idx else f"opt_state {key_path(keys[1:])}" for keys, _ in rest]
    names += [f"{side} {name}" for name in read.layout.buffer_names]
    questions = Questions()

    def recorded(old: Buffers, given: Buffers, traced: Any, static: Any) -> Any:
        with questions.recording():
            return body(old, given, traced, static[0])

    return Step(written, read, treedef, Program(what, recorded, names), recipe.is_ours, questions)
