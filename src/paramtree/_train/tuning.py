"""`Optimizer.tune`: new values for the numbers that rules keep in their states."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.axes import split_like
from paramtree._base.dtypes import ARRAYS, Shape, broadcasts, is_complex, is_floating, to_host
from paramtree._base.errors import ArgumentError, ArgumentTypeError, SelectorError
from paramtree._base.memory import in_device_memory, in_memory_of
from paramtree._base.messages import listing, shorten, some, suggest
from paramtree._base.shardings import staying_on, to_device, to_numpy
from paramtree._base.states import is_injected
from paramtree._base.tracing import is_tracer, tracing
from paramtree._layout.layout import Mask, both, complement, subset
from paramtree._layout.pairing import described
from paramtree._train.picking import (
    MAKE_TUNABLE,
    ends_search,
    injected_in,
    picked_rules,
    rule_name,
)
from paramtree._train.recipe import Recipe
from paramtree._train.state import TrainState
from paramtree._tree.flatten import flatten
from paramtree._tree.opt_state import labelled, labels_of
from paramtree.optim._marks import marks_of

T = TypeVar("T")
WHAT = "Optimizer.tune"


def tuned(
    recipe: Recipe, state: TrainState[T], selection: Mask, values: Mapping[str, Any]
) -> TrainState[T]:
    picked, rules = picked_rules(recipe, state, selection, WHAT), list(state.opt_state.rules)
    for n in picked:
        _check_whole(recipe, n, selection)
        injected = list(injected_in(rules[n]))
        for name in values:
            _check_name(recipe, n, injected, name)
        rules[n] = _with_values(rules[n], values)
    new = labelled(rules, labels_of(state.opt_state.rules))
    return state.replace(opt_state=state.opt_state._replace(rules=new))


def _check_whole(recipe: Recipe, n: int, selection: Mask) -> None:
    if 1 in (left := both(recipe.masks[n], complement(selection))):
        headline = f"{WHAT}: a rule has one set of values, but where= lacks these of its leaves."
        remedy = (
            "Select the whole rule. Or give the selected leaves a rule of their own, and go over "
            "to it with opt.init(state.params, carry=state)."
        )
        rows = [(path, "") for path in subset(recipe.layout, left).paths]
        raise SelectorError(listing(headline, rows, remedy))


def _check_name(recipe: Recipe, n: int, injected: list[Any], name: str) -> None:
    settings = marks_of(recipe.transforms[n]).settings
    if callable(settings.get(name)) or any(name in own.hyperparams_states for own in injected):
        raise ArgumentError(
            f"{WHAT}: in {rule_name(recipe, n)}, {name} follows a schedule, which would overwrite "
            "the value.\nBuild it with a number instead, and with tunable=True."
        )
    if not injected:
        raise ArgumentError(
            f"{WHAT}: {rule_name(recipe, n)} is not tunable.\n{MAKE_TUNABLE} To tune only other "
            "rules, pass where=."
        )
    known = sorted({key for own in injected for key in own.hyperparams})
    if name not in known:
        raise ArgumentError(
            f"{WHAT}: {rule_name(recipe, n)} has no '{shorten(name)}'{suggest(name, known)}.\n"
            f"It has: {some(known, 12)}. To tune only other rules, pass where=."
        )


def _with_values(state: Any, values: Mapping[str, Any]) -> Any:
    def one(own: Any) -> Any:
        if not is_injected(own):
            return own
        inner = _with_values(own.inner_state, values)
        return own._replace(hyperparams=_set(own.hyperparams, values), inner_state=inner)

    return jax.tree.map(one, state, is_leaf=ends_search)


def _set(hyperparams: Any, values: Mapping[str, Any]) -> Any:
    """`hyperparams`, a dict or a `Packed`, with those of `values` that it has."""
    flat = flatten(hyperparams).on_device()
    layout, buffers, held = flat.layout, list(flat.buffers), described(*flat.source)
    for name in values.keys() & held.keys():
        i, value = layout.index[name], _checked(name, values[name], *held[name])
        n, column, _ = layout.places[i]
        write = _write_traced if tracing() else _write_on_host
        buffers[n] = write(buffers[n], column if i in layout.packed_shapes else None, value)
    return flat.rebuild(buffers)


def _checked(name: str, value: Any, shape: Shape, dtype: Any) -> Any:
    if isinstance(value, (int, float, list, tuple)):
        is_traced = any(map(is_tracer, jax.tree.leaves(value)))
        value = jnp.asarray(value) if is_traced else np.asarray(value)
    if not isinstance(value, ARRAYS) or not _is_real(value.dtype):
        raise ArgumentTypeError(
            f"{WHAT}: {name} must be a real number, or one for each member of a population, not "
            f"{shorten(repr(value))}."
        )
    if is_floating(value.dtype) and not is_floating(dtype):
        raise ArgumentTypeError(
            f"{WHAT}: {name} was injected as an integer, and cannot take a float. Build the "
            "optimizer with a float, as in 1.0."
        )
    if not broadcasts(value.shape, shape):
        raise ArgumentError(
            f"{WHAT}: the state holds {name} in shape {shape}, but the value has {value.shape}. "
            "For a population, stack the states first, with pt.stack or jax.vmap(opt.init)."
        )
    if is_tracer(value):
        return value
    value = to_host(name, to_numpy(value), dtype)
    if np.isnan(value).any():
        raise ArgumentError(f"{WHAT}: {name} is NaN, which the next step would spread.")
    return value


def _is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number)) and not is_complex(dtype)


def _write_traced(old: Any, column: int | None, value: Any) -> Any:
    before, value = in_device_memory(old), jnp.asarray(value).astype(old.dtype)
    if column is None:
        return in_memory_of(split_like(jnp.broadcast_to(value, old.shape), before), old)
    spread = split_like(jnp.broadcast_to(value[..., None], old.shape), before)
    return in_memory_of(jnp.where(np.arange(old.shape[-1]) == column, spread, before), old)


def _write_on_host(old: Any, column: int | None, value: Any) -> Any:
    """A few numbers take less time to fetch and send than any program takes to compile."""
    host = to_numpy(old).copy()
    (host if column is None else host[..., column])[...] = value
    if old.committed:
        return to_device(WHAT, host, old.sharding)
    return staying_on(old.sharding, jax.device_put)(host)
