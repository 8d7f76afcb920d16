"""One optimizer step, from given gradients to the next state."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.arrays import cast, increment, strong
from paramtree._base.axes import explicit_spec, split_like
from paramtree._base.dtypes import is_floating, is_narrow, wide
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._base.messages import listing, some
from paramtree._base.norms import clip_by_norm
from paramtree._exec.job import Job
from paramtree._exec.program import Body, Columns
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Cover, Layout, complement, partners
from paramtree._layout.pairing import check_pair, described
from paramtree._layout.selectors import Questions
from paramtree._train.optax_call import EVERY_LEAF, on_every_leaf, transform
from paramtree._train.rules import START_OVER, Recipe, check_opt_state
from paramtree._train.state import layout_of_rest
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import OptState, fields_of, labelled, labels_of
from paramtree._tree.structure import Mold, Static
from paramtree._update.rounding import round_to, spacing
from paramtree.optim._transforms import CHANGE_A_SETTING, OBJECTIVES

# The arithmetic of one step: from a gradient to new parameters and a new optimizer state.


class Stepped(NamedTuple):
    """One step. All but `state` is in the buffers of the trained leaves."""

    params: Buffers
    state: OptState
    gradient: Buffers  # Before clipping.
    changes: Callable[[], Buffers]  # What was added to each parameter, before rounding.


def update(
    recipe: Recipe, params: Source, state: OptState, grads: Source, extra: Mapping[str, Any]
) -> Stepped:
    old = regroup(recipe.trained, params)
    gradient = _paired(recipe.trained, old, grads)
    narrow = narrow_part(recipe.trained, old)
    check_opt_state(recipe, state, "Optimizer")
    check_residual(narrow, state.residual)
    exact = restored(narrow, old, state.residual)
    steps, rules = _steps(recipe, exact, _guarded(recipe, gradient), state.rules, extra)
    free = tuple(map(operator.add, exact, steps))
    stepped = recipe.bounded(free)
    new, residual = rounded_like(stepped, old), None
    if state.residual is not None:
        new = recipe.bounded(new, functions=False)  # Rounding may have crossed a bound.
        residual = next_residual(narrow, stepped, new, state.residual)
    new_state = jax.tree.map(_as_before, OptState(rules, residual), state)
    return Stepped(
        new, new_state, gradient, lambda: tuple(map(_change, exact, steps, free, stepped))
    )


def _change(old: Any, step: Any, free: Any, bounded: Any) -> Any:
    # `bounded - old` loses the digits of a small step, so it serves only where a bound acted.
    return step if bounded is free else jnp.where(bounded == free, step, bounded - old)


def _paired(trained: Layout, old: Buffers, grads: Source) -> Buffers:
    """The gradient of each of `old`, in float32 or wider."""
    check_pair(
        "Optimizer",
        ("params", described(trained, old)),
        ("grads", described(*grads)),
        EVERY_LEAF,
        unfit_remedy="A gradient has its parameter's shape. For a batch of them, use jax.vmap.",
        allow_extra=True,
    )
    gradient = regroup(trained, grads, dtypes=[wide(x.dtype) for x in old])
    return tuple(map(split_like, gradient, old))


def _guarded(recipe: Recipe, gradient: Buffers) -> Buffers:
    """`gradient` after `skip_nonfinite` and `clip_norm`."""
    if recipe.skip_nonfinite:
        # Such a step is dropped, but its NaNs would still reach a derivative through it.
        gradient = tuple(jnp.where(jnp.isfinite(g), g, 1) for g in gradient)
    return gradient if recipe.clip_norm is None else clip_by_norm(gradient, recipe.clip_norm)


def _steps(
    recipe: Recipe, exact: Buffers, gradient: Buffers, states: Any, extra: Mapping[str, Any]
) -> tuple[Buffers, tuple[Any, ...]]:
    """What the rules add to `exact`, and the rules' new states."""
    params, grads = (recipe.trained, exact), (recipe.trained, gradient)
    steps, labels, states = [], labels_of(states), list(states)
    for n, (tx, seen, mold) in enumerate(recipe.rules()):
        if tx is not None:
            step, states[n] = transform(tx, seen, mold, states[n], params, grads, extra)
            steps.append(step)
    pairs = zip(exact, regroup(recipe.trained, *steps), strict=True)
    return tuple(split_like(step.astype(x.dtype), x) for x, step in pairs), labelled(states, labels)


def _as_before(new: Any, old: Any) -> Any:
    """`new` in the type of `old`, so that the next step runs the same program."""
    new = strong(new)
    if new.shape != old.shape:
        raise StructureError(
            f"Optimizer: a leaf of opt_state has shape {old.shape}, where {new.shape} is needed.\n"
            f"{START_OVER}"
        )
    return split_like(new.astype(old.dtype) if is_floating(old.dtype) else new, old)


# The compiled step of an optimizer, from given gradients to the next state.

# What code that is written for any optax transformation may pass.
_OPTAX_KEYWORDS = {"value", "grad", *OBJECTIVES}


class Compiled(NamedTuple):
    """A job that writes the parameters and `(opt_state, step)`, and reads other trees."""

    job: Job
    questions: Questions


def gradient_step(recipe: Recipe, treedef: Any, grads: Layout) -> Compiled:
    """Its job reads the gradients and, where the recipe has a mold, the untrained leaves."""
    params = Cover(recipe.layout, recipe.mask, "params")
    given = Cover(grads, partners(grads, recipe.trained), "grads")
    frozen = Cover(recipe.layout, complement(partners(recipe.layout, params.layout)), "params")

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

    return compiled("Optimizer", body, params, treedef, [given, frozen] if recipe.mold else [given])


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


def compiled(what: str, body: Body, params: Cover, treedef: Any, read: Sequence[Cover]) -> Compiled:
    rest, questions = Cover(layout_of_rest(treedef)), Questions()

    def recorded(written: Columns, read: Columns, traced: Any, static: Any) -> Any:
        own, _answers = static  # The answers only tell programs apart.
        with questions.recording():
            return body(written, read, traced, own)

    return Compiled(Job(what, recorded, [params, rest], read, has_user_code=True), questions)


# What rounding takes from 16-bit parameters. It is kept in float32, so small steps add up.


def narrow_part(layout: Layout, buffers: Buffers) -> Cover:
    """The buffers of 16 bits or fewer."""
    return Cover(layout, bytes(is_narrow(dtype) for _, dtype in layout.describe(buffers)))


def check_residual(narrow: Cover, residual: Any) -> None:
    if changed := set(narrow.layout.paths).symmetric_difference(residual or ()):
        headline = "Optimizer: the 16-bit leaves that are trained are not those of opt_state."
        raise StructureError(
            listing(headline, [(path, "") for path in sorted(changed)], START_OVER)
        )


def restored(narrow: Cover, buffers: Buffers, residual: Any) -> Buffers:
    """`buffers`, with the float32 value behind each narrow one."""
    if residual is None:
        return buffers
    lost = regroup(narrow.layout, flatten(residual).source)
    return narrow.put(buffers, tuple(map(_restore, narrow.pick(buffers), lost)))


def _restore(rounded: Any, lost: Any) -> Any:
    value, lost = rounded.astype(jnp.float32), split_like(lost, rounded)
    # More than rounding could have left means that the parameter has been replaced since.
    return value + jnp.where(jnp.abs(lost) <= spacing(value, rounded.dtype) / 2, lost, 0)


def rounded_like(exact: Buffers, old: Buffers) -> Buffers:
    """`exact` in the dtypes of `old`."""
    return tuple(
        cast(round_to(x, like.dtype) if is_narrow(like.dtype) else x, like.dtype)
        for x, like in zip(exact, old, strict=True)
    )


def next_residual(narrow: Cover, exact: Buffers, kept: Buffers, residual: Any) -> Any:
    """What `kept` lacks of `exact`, in the buffers of the last `residual`."""
    pairs = zip(narrow.pick(exact), narrow.pick(kept), strict=True)
    flat, lost = flatten(residual), [x - rounded.astype(x.dtype) for x, rounded in pairs]
    return flat.rebuild(regroup(flat.layout, (narrow.layout, lost)))


# Whether `skip_nonfinite` lets a step stand.

# Buffers of one layout, before and after a step.
Change = tuple[Layout, Buffers, Buffers]


def state_changes(before: Any, after: Any, mold: Mold | None) -> list[Change]:
    """The state that is kept for each parameter. A line search's scalars may well be infinite."""
    old, new = (
        [flatten(field) for _, field in fields_of(state, mold)] for state in (before, after)
    )
    return [(a.layout, a.buffers, b.buffers) for a, b in zip(old, new, strict=True)]


def stays_finite(gradient: tuple[Layout, Buffers], changes: Iterable[Change]) -> Any:
    """Whether the gradient is finite, and so is each element that was finite before."""
    # Reductions are slow to run and to compile, so a parameter shares one with all its state.
    fine: dict[Any, Any] = {}
    for layout, old, new in [(gradient[0], (None,) * len(gradient[1]), gradient[1]), *changes]:
        for name, before, after in zip(layout.buffer_names, old, new, strict=True):
            for a, b in zip(_arrays(before), _arrays(after), strict=True):
                if b is not None and is_floating(b.dtype):
                    own = jnp.isfinite(b) if a is None else jnp.isfinite(b) | ~jnp.isfinite(a)
                    key = (name, own.shape, explicit_spec(own))
                    fine[key] = fine[key] & own if key in fine else own
    # XLA's CPU backend sums floats faster than it reduces bools.
    return jnp.all(jnp.array([jnp.where(x, 0.0, 1.0).sum() == 0 for x in fine.values()]))


def _arrays(buffer: Any) -> list[Any]:
    """optax puts empty nodes and lists in the place of some leaves."""
    return list(jax.tree.leaves(buffer, is_leaf=lambda x: x is None))
