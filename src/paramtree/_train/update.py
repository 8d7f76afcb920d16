"""The arithmetic of one step: from a gradient to new parameters and a new optimizer state."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.axes import split_like
from paramtree._base.dtypes import is_floating, strong, wide
from paramtree._base.errors import StructureError
from paramtree._base.norms import clip_by_norm
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import check_pair, described
from paramtree._train.recipe import START_OVER, Recipe, check_opt_state
from paramtree._train.residual import (
    check_residual,
    narrow_part,
    next_residual,
    restored,
    rounded_like,
)
from paramtree._train.transforms import EVERY_LEAF, transform
from paramtree._tree.opt_state import OptState, labelled, labels_of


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
