"""The factor that keeps a float16 gradient in range. From 1 up, it adapts as PyTorch's does."""

import jax.numpy as jnp

from paramtree._base.arrays import Array
from paramtree._tree.optax_state import LossScale

_LOWEST = 2.0**-14
_FIRST = 2.0**16
_HIGHEST = 2.0**24
_GROWTH_INTERVAL = 2000


def first_scale() -> LossScale:
    return LossScale(jnp.asarray(_FIRST, jnp.float32), jnp.zeros((), jnp.int32))


def unscale(gradient: Array, scale: Array) -> Array:
    return gradient * (1 / scale).astype(gradient.dtype)


def next_scale(scale: LossScale, is_finite: Array, loss: Array) -> LossScale:
    """`is_finite` is about the gradient, and `loss` is not scaled."""
    old = scale.value
    good_steps = jnp.where(is_finite, scale.good_steps + 1, 0)
    grows = good_steps >= _GROWTH_INTERVAL
    # No scale mends a loss that is not finite. Below 1, a run of those would cost small gradients.
    floor = jnp.where(jnp.isfinite(loss), _LOWEST, jnp.minimum(old, 1))
    value = jnp.where(is_finite, jnp.where(grows, old * 2, old), jnp.maximum(old / 2, floor))
    return LossScale(value.clip(_LOWEST, _HIGHEST), jnp.where(grows, 0, good_steps))
