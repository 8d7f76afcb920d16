"""A bound as a value of a leaf's dtype. One that the dtype cannot hold moves inwards."""

import math
from types import ModuleType
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import Array, HostArray
from paramtree._base.dtypes import DType, is_floating, is_narrow, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._update.rounding import round_to

LOW = "low"
HIGH = "high"
Limit: TypeAlias = ArrayLike | None  # One side of a bound. `None` leaves that side open.
Interval: TypeAlias = tuple[Limit, Limit]
A = TypeVar("A", Array, HostArray)


def fit_on_host(bound: Interval, dtype: DType) -> Interval:
    """Fit the limits that are host values to `dtype`, before JAX cuts them to 32 bits.

    A limit that is a JAX array stays as it is, since it may be traced.
    """
    low, high = bound
    least, most = _range_of(dtype)
    is_empty = False
    new_low = _on_host(low)
    if new_low is not None:
        is_empty |= bool(np.any(np.isfinite(new_low) & (new_low > most)))
        new_low = _fit_one(new_low, dtype, LOW)
    new_high = _on_host(high)
    if new_high is not None:
        is_empty |= bool(np.any(np.isfinite(new_high) & (new_high < least)))
        new_high = _fit_one(new_high, dtype, HIGH)
    if new_low is not None and new_high is not None:
        is_empty |= bool(np.any(new_low > new_high))
    if is_empty:
        raise ArgumentError(
            f"project: no {dtype} value lies within {shorten(bound)}. Change the bounds or the "
            "leaf's dtype. Dtypes of 64 bits need jax_enable_x64."
        )
    return low if new_low is None else new_low, high if new_high is None else new_high


def _range_of(dtype: DType) -> tuple[HostArray, HostArray]:
    """The least and the greatest finite value. NumPy would narrow a Python number to compare it."""
    if is_floating(dtype):
        floats = jnp.finfo(dtype)
        return np.array(float(floats.min)), np.array(float(floats.max))
    integers = jnp.iinfo(dtype)
    return np.array(integers.min), np.array(integers.max)


def _on_host(limit: Limit) -> HostArray | None:
    if limit is None or isinstance(limit, jax.Array):
        return None
    given = np.asarray(limit)
    is_huge_int = given.dtype == object  # NumPy has no dtype for an int of more than 64 bits.
    return given.astype(float) if is_huge_int else given


def _fit_one(limit: HostArray, dtype: DType, side: str) -> HostArray:
    if not is_floating(dtype):
        return _integer_edge(np, limit, dtype, side)
    # A finite limit must not round to infinity. `fit_limit` takes it on to a narrow float.
    largest = jnp.finfo(widen(dtype)).max
    return np.where(np.isinf(limit), limit, np.clip(limit, -largest, largest)).astype(widen(dtype))


def fit_limit(limit: ArrayLike, dtype: DType, side: str) -> Array:
    """Convert `limit`, which may be traced, to a value of `dtype`."""
    if not is_floating(dtype):
        return _integer_edge(jnp, jnp.asarray(limit), dtype, side)
    value = jnp.asarray(limit).astype(widen(dtype))
    if is_narrow(dtype):
        largest = float(jnp.finfo(dtype).max)
        beyond = value < -largest if side == LOW else value > largest
        value = jnp.where(beyond & jnp.isfinite(value), jnp.sign(value) * largest, value)
        value = round_to(value, dtype, jnp.ceil if side == LOW else jnp.floor)
    return value.astype(dtype)


def _integer_edge(xp: ModuleType, limit: A, dtype: DType, side: str) -> A:
    """The integer of `dtype` that is next to `limit` on the inside. `xp` is `np` or `jnp`."""
    info = jnp.iinfo(dtype)
    if not is_floating(limit.dtype):
        if limit.dtype != bool:
            given = jnp.iinfo(limit.dtype)
            shared_range = max(info.min, given.min), min(info.max, given.max)
            limit = xp.clip(limit, *np.array(shared_range, limit.dtype))
        integer: A = limit.astype(dtype)
        return integer
    inwards = xp.ceil if side == LOW else xp.floor
    open_side = -math.inf if side == LOW else math.inf
    whole = inwards(limit.astype(widen(limit.dtype)))
    whole = xp.where(xp.isnan(whole), open_side, whole)  # As for floats, a NaN bounds nothing.
    # `max + 1` is a power of two, which a float holds exactly. `max` itself may round up.
    above = whole >= float(info.max + 1)
    below = whole < float(info.min)
    inside = xp.where(above | below, 0, whole).astype(dtype)
    least = np.asarray(info.min, dtype)
    most = np.asarray(info.max, dtype)
    edge: A = xp.where(above, most, xp.where(below, least, inside))
    return edge
