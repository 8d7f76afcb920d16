"""The factor that keeps a float16 gradient in range. It adapts as PyTorch's `GradScaler` does."""

import jax.numpy as jnp

from paramtree._base.arrays import Array
from paramtree._base.dtypes import widen
from paramtree._tree.optax_state import LossScale

_LOWEST, _FIRST, _HIGHEST = 1.0, 2.0**16, 2.0**24
_GROWTH_INTERVAL = 2000


def first_scale() -> LossScale:
    return LossScale(jnp.asarray(_FIRST, jnp.float32), jnp.zeros((), jnp.int32))


def unscale(gradient: Array, scale: Array) -> Array:
    dtype = widen(gradient.dtype)
    return gradient.astype(dtype) * (1 / scale).astype(dtype)


def next_scale(scale: LossScale, is_finite: Array) -> LossScale:
    good_steps = jnp.where(is_finite, scale.good_steps + 1, 0)
    grows, old = good_steps >= _GROWTH_INTERVAL, scale.value
    value = jnp.where(is_finite, jnp.where(grows, old * 2, old), old / 2)
    return LossScale(value.clip(_LOWEST, _HIGHEST), jnp.where(grows, 0, good_steps))
