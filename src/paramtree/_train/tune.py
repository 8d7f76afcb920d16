"""`Optimizer.tune`: new values for the numbers that rules keep in their states."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base import dtypes
from paramtree._base.arrays import ARRAYS, Shape, broadcasts, to_host
from paramtree._base.axes import split_like
from paramtree._base.devices import keep_on, to_device, to_numpy
from paramtree._base.dtypes import DType
from paramtree._base.errors import ArgumentError, ArgumentTypeError, SelectorError, StructureError
from paramtree._base.messages import listing, shorten, some, suggest
from paramtree._base.offload import to_device_memory, to_memory_of
from paramtree._base.paths import first_in
from paramtree._base.tracing import is_tracer, tracing
from paramtree._exec.guards import check_alive
from paramtree._layout.layout import CACHE_SIZE, Layout
from paramtree._layout.masks import Mask, both, complement
from paramtree._train.rules import START_OVER, ResolvedRule, ResolvedRules, check_opt_state
from paramtree._train.state import TrainState
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import (
    OptaxState,
    ends_search,
    fields_of,
    find_injected,
    is_injected,
    labelled_like,
    schedule_counts,
)
from paramtree.optim._ranges import check_numbers
from paramtree.optim._transforms import info_of

T = TypeVar("T")


MAKE_TUNABLE = (
    "Build it with tunable=True, as in pt.optim.adam(1e-3, tunable=True), or with "
    "optax.inject_hyperparams. opt.init(state.params, carry=state) takes a run over to it."
)


def pick_rules(
    resolved: ResolvedRules, state: TrainState[Any], selection: Mask, what: str
) -> list[ResolvedRule]:
    """Find the rules that train a selected leaf, and check that `state` is theirs."""
    picked = [rule for rule in resolved.active if 1 in both(rule.mask, selection)]
    if not picked:
        raise SelectorError(
            f"{what}: where= selects no leaf that this optimizer trains.\n"
            f"It trains: {some(resolved.trained.paths)}."
        )
    check_alive(["step"], [state.step])
    check_opt_state(resolved, state.opt_state, what)
    for rule in picked:
        if not _belongs(rule, state.opt_state.rules[rule.index]):
            raise StructureError(f"{what}: opt_state does not fit {rule}.\n{START_OVER}")
    return picked


def _belongs(rule: ResolvedRule, state: OptaxState) -> bool:
    info = info_of(rule.tx)
    if info.settings and info.tunable != is_injected(state):
        return False
    if info.settings and info.has_schedule != bool(schedule_counts(state)):
        return False
    known = rule.tree if rule.view.structure else rule.layout
    return all(_is_within(flatten(x).layout, known) for _, x in fields_of(state, rule.structure))


@lru_cache(CACHE_SIZE)
def _is_within(part: Layout, whole: Layout) -> bool:
    return all(first_in(whole.index, path) for path in part.paths)


_TUNE = "Optimizer.tune"


def tune_state(
    resolved: ResolvedRules, state: TrainState[T], selection: Mask, values: Mapping[str, Any]
) -> TrainState[T]:
    picked, rules = pick_rules(resolved, state, selection, _TUNE), list(state.opt_state.rules)
    for rule in picked:
        _check_whole(rule, selection)
        injected = list(find_injected(rules[rule.index]))
        for name in values:
            _check_name(rule, injected, name)
        rules[rule.index] = _with_values(rules[rule.index], values)
    new = labelled_like(rules, state.opt_state.rules)
    return state.replace(opt_state=state.opt_state._replace(rules=new))


def _check_whole(rule: ResolvedRule, selection: Mask) -> None:
    if 1 in (left := both(rule.mask, complement(selection))):
        headline = f"{_TUNE}: a rule has one set of values, but where= lacks these of its leaves."
        remedy = (
            "Select the whole rule. Or give the selected leaves a rule of their own, and go over "
            "to it with opt.init(state.params, carry=state)."
        )
        raise SelectorError(listing(headline, rule.tree.subset(left).paths, remedy))


def _check_name(rule: ResolvedRule, injected: list[Any], name: str) -> None:
    settings = info_of(rule.tx).settings
    if callable(settings.get(name)) or any(name in node.hyperparams_states for node in injected):
        raise ArgumentError(
            f"{_TUNE}: in {rule}, {name} follows a schedule, which would overwrite "
            "the value.\nBuild it with a number instead, and with tunable=True."
        )
    if not injected:
        raise ArgumentError(
            f"{_TUNE}: {rule} is not tunable.\n{MAKE_TUNABLE} To tune only other "
            "rules, pass where=."
        )
    known = sorted({key for node in injected for key in node.hyperparams})
    if name not in known:
        raise ArgumentError(
            f"{_TUNE}: {rule} has no '{shorten(name)}'{suggest(name, known)}.\n"
            f"It has: {some(known, 12)}. To tune only other rules, pass where=."
        )


def _with_values(state: OptaxState, values: Mapping[str, Any]) -> Any:
    def one(node: Any) -> Any:
        if not is_injected(node):
            return node
        inner = _with_values(node.inner_state, values)
        return node._replace(hyperparams=_set(node.hyperparams, values), inner_state=inner)

    return jax.tree.map(one, state, is_leaf=ends_search)


def _set(hyperparams: Any, values: Mapping[str, Any]) -> Any:
    """Write into `hyperparams`, a dict or a `Packed`, those of `values` that it has."""
    flat = flatten(hyperparams).on_device()
    layout, buffers, held = flat.layout, list(flat.buffers), flat.types_by_path()
    for name in values.keys() & held.keys():
        i, (shape, dtype) = layout.index[name], held[name]
        given = _check_value(name, values[name], shape, dtype)
        value = given if is_tracer(given) else to_host(name, given, dtype)
        if is_node(hyperparams):  # What a name means is known only for an optimizer of ours.
            check_numbers(_TUNE, {name: given}, dtype)
        n, column, _ = layout.places[i]
        write = _write_traced if tracing() else _write_on_host
        buffers[n] = write(buffers[n], column if i in layout.packed_shapes else None, value)
    return flat.rebuild(buffers)


def _check_value(name: str, value: Any, shape: Shape, dtype: DType) -> Any:
    if isinstance(value, (int, float, list, tuple)):
        is_traced = any(map(is_tracer, jax.tree.leaves(value)))
        value = jnp.asarray(value) if is_traced else np.asarray(value)
    if not isinstance(value, ARRAYS) or not _is_real(value.dtype):
        raise ArgumentTypeError(
            f"{_TUNE}: {name} must be a real number, or one for each member of a population, not "
            f"{shorten(repr(value))}."
        )
    if dtypes.is_floating(value.dtype) and not dtypes.is_floating(dtype):
        raise ArgumentTypeError(
            f"{_TUNE}: {name} was injected as an integer, and cannot take a float. Build the "
            "optimizer with a float, as in 1.0."
        )
    if not broadcasts(value.shape, shape):
        raise ArgumentError(
            f"{_TUNE}: the state holds {name} in shape {shape}, but the value has {value.shape}. "
            "For a population, stack the states first, with pt.stack or jax.vmap(opt.init)."
        )
    if is_tracer(value):
        return value
    if np.isnan(value := to_numpy(value)).any():
        raise ArgumentError(f"{_TUNE}: {name} is NaN, which the next step would spread.")
    return value


def _is_real(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number)) and not dtypes.is_complex(dtype)


def _write_traced(old: Any, column: int | None, value: Any) -> Any:
    before, value = to_device_memory(old), jnp.asarray(value).astype(old.dtype)
    if column is None:
        return to_memory_of(split_like(jnp.broadcast_to(value, old.shape), before), old)
    spread = split_like(jnp.broadcast_to(value[..., None], old.shape), before)
    return to_memory_of(jnp.where(np.arange(old.shape[-1]) == column, spread, before), old)


def _write_on_host(old: Any, column: int | None, value: Any) -> Any:
    """A few numbers take less time to fetch and send than any program takes to compile."""
    host = to_numpy(old).copy()
    (host if column is None else host[..., column])[...] = value
    if old.committed:
        return to_device(_TUNE, host, old.sharding)
    return keep_on(old.sharding, jax.device_put)(host)
