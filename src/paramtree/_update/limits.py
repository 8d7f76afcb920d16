"""A bound as a value of a leaf's dtype. One that the dtype cannot hold moves inwards."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.dtypes import DType, is_floating, is_narrow, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._update.rounding import round_to

LOW, HIGH = "low", "high"


def fit_on_host(bound: tuple[Any, Any], dtype: DType) -> tuple[Any, Any]:
    """Fit the host limits of `bound` to `dtype`, before JAX cuts them to 32 bits."""
    info = (jnp.finfo if is_floating(dtype) else jnp.iinfo)(dtype)
    least, most = (float(x) if is_floating(dtype) else x for x in (info.min, info.max))
    low, high = (None if x is None or isinstance(x, jax.Array) else _as_numpy(x) for x in bound)
    above = low is not None and np.any(np.isfinite(low) & (low > np.array(most)))
    below = high is not None and np.any(np.isfinite(high) & (high < np.array(least)))
    low, high = _fit_one(low, dtype, LOW), _fit_one(high, dtype, HIGH)
    if above or below or (low is not None and high is not None and np.any(low > high)):
        raise ArgumentError(
            f"project: no {dtype} value lies within {shorten(bound)}. Change the bounds or the "
            "leaf's dtype. Dtypes of 64 bits need jax_enable_x64."
        )
    return bound[0] if low is None else low, bound[1] if high is None else high


def _as_numpy(limit: Any) -> Any:
    given = np.asarray(limit)
    return given.astype(float) if given.dtype == object else given  # An int beyond 64 bits.


def _fit_one(limit: Any, dtype: DType, side: str) -> Any:
    if limit is None:
        return None
    if not is_floating(dtype):
        return _integer_edge(np, limit, dtype, side)
    largest = jnp.finfo(widen(dtype)).max
    return np.where(np.isinf(limit), limit, np.clip(limit, -largest, largest)).astype(widen(dtype))


def fit_limit(limit: Any, dtype: DType, side: str) -> Any:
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


def _integer_edge(xp: Any, limit: Any, dtype: DType, side: str) -> Any:
    """`xp` is NumPy or `jax.numpy`."""
    info = jnp.iinfo(dtype)
    least, most = np.asarray(info.min, dtype), np.asarray(info.max, dtype)
    if limit.dtype == bool:
        return limit.astype(dtype)
    if not is_floating(limit.dtype):
        given = jnp.iinfo(limit.dtype)
        span = np.array([max(info.min, given.min), min(info.max, given.max)], limit.dtype)
        return xp.clip(limit, *span).astype(dtype)
    whole = (xp.ceil if side == LOW else xp.floor)(limit.astype(widen(limit.dtype)))
    whole = xp.where(xp.isnan(whole), -math.inf if side == LOW else math.inf, whole)
    # `max + 1` is a power of two, which a float holds exactly. `max` itself may round up.
    above, below = whole >= float(info.max + 1), whole < float(info.min)
    inside = xp.where(above | below, 0, whole).astype(dtype)
    return xp.where(above, most, xp.where(below, least, inside))
