"""`Optimizer.hyperparams`: the values that the next step will use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paramtree._base.dtypes import Shape, canonical, shape_of, standard_promotion, wide
from paramtree._base.errors import ArgumentError
from paramtree._base.memory import in_device_memory
from paramtree._base.messages import listing, shorten
from paramtree._base.shardings import to_numpy
from paramtree._base.tracing import is_tracer
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers, Mask
from paramtree._train.picking import (
    MAKE_TUNABLE,
    injected_in,
    picked_rules,
    rule_name,
    schedule_counts,
)
from paramtree._train.recipe import Recipe
from paramtree._train.state import TrainState
from paramtree._train.transforms import transform
from paramtree._tree.flatten import flatten
from paramtree._tree.packed import tree_of
from paramtree.optim._keywords import stand_ins
from paramtree.optim._marks import marks_of

WHAT = "Optimizer.hyperparams"
# From the parameters and a rule's state to its values. A chain may hold several sets of them.
Reader = Callable[[Buffers, Any], list[dict[str, Any]]]


def read_hyperparams(
    recipe: Recipe, state: TrainState[Any], selection: Mask, readers: Callable[..., Reader]
) -> dict[str, jax.Array]:
    """The names that all picked rules have. `readers` is a cache of `reader`."""
    members = shape_of(state.step)
    tables = {
        rule_name(recipe, n): _tables(recipe, n, state, readers(recipe, n, len(members)))
        for n in picked_rules(recipe, state, selection, WHAT)
    }
    names = set.intersection(*({name for t in own for name in t} for own in tables.values()))
    return {
        name: _agreed(
            name,
            [(rule, t[name]) for rule, own in tables.items() for t in own if name in t],
            members,
        )
        for name in sorted(names)
    }


def _tables(recipe: Recipe, n: int, state: TrainState[Any], read: Reader) -> list[dict[str, Any]]:
    whole = state.opt_state.rules[n]
    tx, own = _unwrapped(recipe.transforms[n], whole)
    marks, injected = marks_of(tx), list(injected_in(own))
    if not marks.settings and not injected:
        raise ArgumentError(
            f"{WHAT}: {rule_name(recipe, n)} does not show its numbers, as only an "
            "optimizer from pt.optim does, outside any chain."
            f"\n{MAKE_TUNABLE} To ask only other rules, pass where=."
        )
    if injected:
        takes_a_step = not marks.settings and _has_schedule(own)
        if any(_has_schedule(x) for x in jax.tree.leaves(own, _accumulates) if _accumulates(x)):
            raise ArgumentError(
                f"{WHAT}: in {rule_name(recipe, n)}, a schedule is hidden in a MultiSteps within "
                "another transformation.\nGive the Optimizer the MultiSteps object itself, with "
                "the others inside it."
            )
        return read(flatten(state.params).buffers if takes_a_step else (), whole)
    # Constants stay on the host, where they can be compared inside `jit` too.
    constants = {
        name: x if isinstance(x, jax.Array) else np.asarray(x, canonical(float))
        for name, x in marks.settings.items()
        if not callable(x)
    }
    return [constants | (read((), whole)[0] if marks.has_schedule else {})]


def _has_schedule(state: Any) -> bool:
    return any(own.hyperparams_states for own in injected_in(state))


def _accumulates(state: Any) -> bool:
    return isinstance(state, optax.MultiStepsState)


def _unwrapped(tx: Any, state: Any) -> tuple[Any, Any]:
    """`MultiSteps` throws most steps of its inner optimizer away, so that one is asked."""
    if isinstance(tx, optax.MultiSteps):
        return tx.inner_opt, state.inner_opt_state
    return tx, state


def reader(recipe: Recipe, n: int, ndim: int) -> Reader:
    """The program for rule `n`, in a population with `ndim` axes."""
    read: Reader = partial(_read, recipe, n)
    for _ in range(ndim):
        read = jax.vmap(read)
    return jax.jit(read)


def _read(recipe: Recipe, n: int, params: Buffers, state: Any) -> list[dict[str, Any]]:
    tx, state = _unwrapped(recipe.transforms[n], in_device_memory(state))
    if params:
        # optax stores a schedule's last value and hides the schedule. A step brings the next one,
        # and XLA drops all the rest of it.
        seen, mold = recipe.seen(n), recipe.shown_in(n)
        buffers = regroup(seen, (recipe.layout, in_device_memory(params)))
        ones = seen, [jnp.ones_like(x, wide(x.dtype)) for x in buffers]
        _, state = transform(tx, seen, mold, state, ones, ones, stand_ins(tree_of(*ones)))
    tables = [dict(own.hyperparams.items()) for own in injected_in(state)] or [{}]
    for name, schedule in marks_of(tx).settings.items():
        if callable(schedule):  # All schedules of one of our optimizers stand at one count.
            with standard_promotion():
                tables[0][name] = jnp.asarray(schedule(schedule_counts(state)[0]), float)
    copies: list[dict[str, Any]] = jax.tree.map(jnp.copy, tables)  # The state may be donated.
    return copies


def _agreed(name: str, found: list[tuple[str, Any]], members: Shape) -> jax.Array:
    first = found[0][1]
    if len(found) > 1:
        remedy = "Pick one rule with where=, by one of its parameters."
        if len(dict(found)) == 1:
            remedy = "One rule holds several. Make each a rule of the Optimizer, and pass where=."
        if any(is_tracer(x) for _, x in found):
            headline = f"{WHAT}: inside a JAX transform, the rules' {name} cannot be compared."
            raise ArgumentError(listing(headline, [(rule, "") for rule, _ in found], remedy))
        values = [(rule, to_numpy(x).astype(np.float32)) for rule, x in found]
        if any(np.any(x != values[0][1]) for _, x in values):
            rows = [(rule, f"has {shorten(x)}") for rule, x in values]
            raise ArgumentError(listing(f"{WHAT}: the rules disagree on {name}.", rows, remedy))
    if isinstance(first, np.ndarray):
        return jnp.asarray(np.broadcast_to(first, members + first.shape))
    return first if shape_of(first) or not members else jnp.broadcast_to(first, members)
