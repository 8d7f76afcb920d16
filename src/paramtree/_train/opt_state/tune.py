"""`Optimizer.tune`: new values for the hyperparameters that rules keep in their states."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import ARRAYS, AnyArray, Array, Shape, broadcasts, device_put, to_host
from paramtree._base.axes import split_like
from paramtree._base.devices import keep_on, to_device, to_numpy
from paramtree._base.dtypes import DType, is_complex, is_floating
from paramtree._base.errors import ArgumentError, ArgumentTypeError, SelectorError
from paramtree._base.messages import listing, shorten, some, suggest
from paramtree._base.offload import to_device_memory, to_memory_of
from paramtree._base.tracing import is_tracer, tracing
from paramtree._exec.guards import on_device
from paramtree._layout.masks import Mask, both, complement
from paramtree._train.opt_state.picking import MAKE_TUNABLE, pick_rules
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._tree.state_table import OPT_STATE, Injected, flatten_opt_state
from paramtree.optim._ranges import check_ranges
from paramtree.optim._transforms import info_of

T = TypeVar("T")
_WHAT = "Optimizer.tune"


def tune_state(
    resolved: ResolvedRules, state: TrainState[T], selection: Mask, values: Mapping[str, object]
) -> TrainState[T]:
    picked, table = pick_rules(resolved, state, selection, _WHAT)
    chosen = []
    for rule in picked:
        _check_whole(rule, selection)
        injected = table.injected_into(rule.index)
        for name in values:
            _check_name(rule, injected, name)
        chosen += [held for held in injected if held.name in values]

    flat = flatten_opt_state(state.opt_state)
    buffers = list(flat.buffers)
    write = _write_traced if tracing() else _write_on_host
    for held in chosen:
        position = flat.layout.index[held.path]
        place = flat.layout.places[position]
        (old,) = on_device([held.name], [buffers[place.buffer]])
        shape = table.entries[held.path].type.shape
        given = _check_value(held.name, values[held.name], shape, old.dtype)
        value = given if is_tracer(given) else to_host(held.name, given, old.dtype)
        if held.is_ours:  # Only then is it known what the name means.
            check_ranges(_WHAT, {held.name: given}, old.dtype)
        column = place.start if position in flat.layout.packed_shapes else None
        buffers[place.buffer] = write(old, column, value)
    return state.replace(opt_state=flat.rebuild(buffers)[OPT_STATE])


def _check_whole(rule: ResolvedRule, selection: Mask) -> None:
    left = both(rule.mask, complement(selection))
    if 1 in left:
        headline = f"{_WHAT}: a rule has one set of values, but where= lacks these of its leaves."
        remedy = (
            "Select the whole rule. Or give the selected leaves a rule of their own, and go over "
            "to it with opt.init(state.params, carry=state)."
        )
        raise SelectorError(listing(headline, rule.tree.subset(left).paths, remedy))


def _check_name(rule: ResolvedRule, injected: list[Injected], name: str) -> None:
    is_our_schedule = callable(info_of(rule.tx).hyperparams.get(name))
    if is_our_schedule or any(held.is_scheduled for held in injected if held.name == name):
        raise ArgumentError(
            f"{_WHAT}: in {rule}, {name} follows a schedule, which would overwrite "
            "the value.\nBuild it with a number instead, and with tunable=True."
        )
    if not injected:
        raise ArgumentError(
            f"{_WHAT}: {rule} is not tunable.\n{MAKE_TUNABLE} To tune only other "
            "rules, pass where=."
        )
    known = sorted({held.name for held in injected})
    if name not in known:
        raise ArgumentError(
            f"{_WHAT}: {rule} has no '{shorten(name)}'{suggest(name, known)}.\n"
            f"It has: {some(known, 12)}. To tune only other rules, pass where=."
        )


def _check_value(name: str, value: object, shape: Shape, dtype: DType) -> AnyArray:
    """`value` as a tracer or a NumPy array, if it can replace one of this `shape` and `dtype`."""
    if isinstance(value, (int, float, list, tuple)):
        is_traced = any(map(is_tracer, jax.tree.leaves(value)))
        value = jnp.asarray(value) if is_traced else np.asarray(value)
    if not isinstance(value, ARRAYS) or not _is_real(value.dtype):
        raise ArgumentTypeError(
            f"{_WHAT}: {name} must be a real number, or one for each member of a population, not "
            f"{shorten(repr(value))}."
        )
    if is_floating(value.dtype) and not is_floating(dtype):
        raise ArgumentTypeError(
            f"{_WHAT}: {name} was injected as an integer, and cannot take a float. Build the "
            "optimizer with a float, as in 1.0."
        )
    if not broadcasts(value.shape, shape):
        raise ArgumentError(
            f"{_WHAT}: the state holds {name} in shape {shape}, but the value has {value.shape}. "
            "For a population, stack the states first, with pt.stack or jax.vmap(opt.init)."
        )
    if is_tracer(value):
        return value
    host = to_numpy(np.asarray(value) if isinstance(value, np.generic) else value)
    if np.isnan(host).any():
        raise ArgumentError(f"{_WHAT}: {name} is NaN, which the next step would spread.")
    return host


def _is_real(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number)) and not is_complex(dtype)


def _write_traced(old: Array, column: int | None, value: AnyArray) -> Array:
    """Write `value` into one `column` of the last axis of `old`, or with `None` into all of it."""
    before = to_device_memory(old)
    new = jnp.asarray(value).astype(old.dtype)
    if column is None:
        return to_memory_of(split_like(jnp.broadcast_to(new, old.shape), before), old)
    spread = split_like(jnp.broadcast_to(new[..., None], old.shape), before)
    return to_memory_of(jnp.where(np.arange(old.shape[-1]) == column, spread, before), old)


def _write_on_host(old: Array, column: int | None, value: AnyArray) -> Array:
    """A few numbers take less time to fetch and send than any program takes to compile."""
    host = to_numpy(old).copy()
    if column is None:
        host[...] = value
    else:
        host[..., column] = value
    if old.committed:
        return to_device(_WHAT, host, old.sharding)
    return keep_on(old.sharding, device_put)(host)
