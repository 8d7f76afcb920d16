"""`Optimizer.hyperparams`: the values that the next step will use."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paramtree._base import dtypes
from paramtree._base.arrays import Array, Shape, shape_of
from paramtree._base.devices import to_numpy
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import listing, shorten
from paramtree._base.offload import to_device_memory
from paramtree._base.tracing import is_tracer
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers
from paramtree._layout.masks import Mask
from paramtree._train.optax_call import call_transform
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._train.tune import MAKE_TUNABLE, pick_rules
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import (
    OptaxState,
    find_injected,
    injects_schedule,
    is_accumulating,
    schedule_counts,
)
from paramtree._tree.params import tree_of
from paramtree.optim._keywords import dummy_keywords
from paramtree.optim._transforms import Transform, info_of

_HYPERPARAMS = "Optimizer.hyperparams"
# From the parameters and a rule's state to its values. A chain may hold several sets of them.
Reader = Callable[[Buffers, Any], list[dict[str, Any]]]


def read_hyperparams(
    resolved: ResolvedRules, state: TrainState[Any], selection: Mask, readers: Callable[..., Reader]
) -> dict[str, jax.Array]:
    """The names that all picked rules have. `readers` is a cache of `make_reader`."""
    members = shape_of(state.step)
    picked = pick_rules(resolved, state, selection, _HYPERPARAMS)
    tables = {rule: _tables(rule, state, readers(rule, len(members))) for rule in picked}
    names = set.intersection(*({name for t in sets for name in t} for sets in tables.values()))

    def values_of(name: str) -> list[tuple[ResolvedRule, Array]]:
        return [(rule, t[name]) for rule, sets in tables.items() for t in sets if name in t]

    return {name: _agree(name, values_of(name), members) for name in sorted(names)}


def _tables(rule: ResolvedRule, state: TrainState[Any], read: Reader) -> list[dict[str, Any]]:
    whole = state.opt_state.rules[rule.index]
    tx, inner = _unwrap(rule.tx, whole)
    info, injected = info_of(tx), list(find_injected(inner))
    if not info.settings and not injected:
        raise ArgumentError(
            f"{_HYPERPARAMS}: {rule} does not show its numbers, as only an "
            "optimizer from pt.optim does, outside any chain."
            f"\n{MAKE_TUNABLE} To ask only other rules, pass where=."
        )
    if injected:
        takes_a_step = not info.settings and injects_schedule(inner)
        if any(
            map(injects_schedule, filter(is_accumulating, jax.tree.leaves(inner, is_accumulating)))
        ):
            raise ArgumentError(
                f"{_HYPERPARAMS}: in {rule}, a schedule is hidden in a MultiSteps "
                "within another transformation.\nGive the Optimizer the MultiSteps object itself, "
                "with the others inside it."
            )
        return read(flatten(state.params).buffers if takes_a_step else (), whole)
    # Constants stay on the host, where they can be compared inside `jit` too.
    constants = {
        name: x if isinstance(x, jax.Array) else np.asarray(x, dtypes.canonical(float))
        for name, x in info.settings.items()
        if not callable(x)
    }
    return [constants | (read((), whole)[0] if info.has_schedule else {})]


def _unwrap(tx: Transform, state: OptaxState) -> tuple[Any, Any]:
    """`MultiSteps` throws most steps of its inner optimizer away, so that one is asked."""
    if isinstance(tx, optax.MultiSteps):
        return tx.inner_opt, state.inner_opt_state
    return tx, state


def make_reader(rule: ResolvedRule, ndim: int) -> Reader:
    """The program for `rule`, in a population with `ndim` axes."""
    read: Reader = partial(_read, rule)
    for _ in range(ndim):
        read = jax.vmap(read)
    return jax.jit(read)


def _read(rule: ResolvedRule, params: Buffers, state: OptaxState) -> list[dict[str, Any]]:
    tx, state = _unwrap(rule.tx, to_device_memory(state))
    if params:
        # optax stores a schedule's last value and hides the schedule. A step brings the next one,
        # and XLA drops all the rest of it.
        buffers = regroup(rule.layout, (rule.tree, to_device_memory(params)))
        ones = rule.layout, [jnp.ones_like(x, dtypes.widen(x.dtype)) for x in buffers]
        keywords = dummy_keywords(tree_of(*ones))
        state = call_transform(replace(rule, tx=tx), state, ones, ones, keywords).state
    tables = [dict(node.hyperparams.items()) for node in find_injected(state)] or [{}]
    for name, schedule in info_of(tx).settings.items():
        if callable(schedule):  # All schedules of one of our optimizers stand at one count.
            with dtypes.standard_promotion():
                tables[0][name] = jnp.asarray(schedule(schedule_counts(state)[0]), float)
    copies: list[dict[str, Any]] = jax.tree.map(jnp.copy, tables)  # The state may be donated.
    return copies


def _agree(name: str, found: list[tuple[ResolvedRule, Any]], members: Shape) -> jax.Array:
    first = found[0][1]
    if len(found) > 1:
        remedy = "Pick one rule with where=, by one of its parameters."
        if len(dict(found)) == 1:
            remedy = "One rule holds several. Make each a rule of the Optimizer, and pass where=."
        if any(is_tracer(x) for _, x in found):
            headline = (
                f"{_HYPERPARAMS}: inside a JAX transform, the rules' {name} cannot be compared."
            )
            raise ArgumentError(listing(headline, [str(rule) for rule, _ in found], remedy))
        values = [(rule, to_numpy(x).astype(np.float32)) for rule, x in found]
        if any(np.any(x != values[0][1]) for _, x in values):
            rows = [(str(rule), f"has {shorten(x)}") for rule, x in values]
            raise ArgumentError(
                listing(f"{_HYPERPARAMS}: the rules disagree on {name}.", rows, remedy)
            )
    if isinstance(first, np.ndarray):
        return jnp.asarray(np.broadcast_to(first, members + first.shape))
    return first if shape_of(first) or not members else jnp.broadcast_to(first, members)
