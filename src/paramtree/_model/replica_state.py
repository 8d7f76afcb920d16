"""Joining the state that the replicas wrote. Floats are averaged, and a key is the first's."""

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array
from paramtree._base.dtypes import is_floating, is_key, widen


def unfolded(new: Array, keys: tuple[Array, Array]) -> Array:
    stored, given = keys
    return jnp.where(new == given, stored, new) if is_key(new.dtype) else new


def parts_of_state(x: Array, share: Array, index: Array) -> tuple[Array, ...]:
    """What to sum over the replicas: for the value of the first, and for the mean."""
    if is_key(x.dtype):
        return (jnp.where(index == 0, jax.random.key_data(x), 0),)
    if not is_floating(x.dtype):
        return ()
    wide = x.astype(widen(x.dtype))
    return jnp.where(index == 0, wide, 0), jnp.where(share == 0, 0, wide * share.astype(wide.dtype))


def state_from(x: Array, sums: tuple[Array, ...], share: Array, n: int) -> Array:
    if is_key(x.dtype):
        return jax.random.wrap_key_data(sums[0], impl=jax.random.key_impl(x))
    if not sums:
        return x
    # A mean of equal values is rounded, and state on which the replicas agree must stay exact.
    first, mean = sums[0], sums[1] / share.astype(sums[1].dtype)
    is_rounding = jnp.abs(mean - first) <= jnp.abs(mean) * (
        2 * n * float(jnp.finfo(mean.dtype).eps)
    )
    return jnp.where((is_rounding & jnp.isfinite(mean)) | (share == 0), first, mean).astype(x.dtype)
