"""Joining the state that the replicas wrote. Floats are averaged, and keys are replica 0's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, rewrap_keys
from paramtree._base.dtypes import is_floating, is_key, widen


class Terms(NamedTuple):
    """What each replica adds to the sums for one array of the state, or else those sums."""

    first: Array | None = None  # Zero on all replicas but the first, so the sum is the first's.
    weighted: Array | None = None  # The value times the replica's share.


def restore_unused_key(new: Array, stored: Array, given: Array) -> Array:
    """`new`, unless it is still the key that the replica was `given`: then the `stored` one.

    The replica's index would otherwise be folded into the stored key once more at each step.
    """
    if not is_key(new.dtype):
        return new
    return jnp.where(new == given, stored, new)


def terms_of_state(x: Array, share: Array, index: Array | int) -> Terms:
    if is_key(x.dtype):
        return Terms(first=jnp.where(index == 0, jax.random.key_data(x), 0))
    if not is_floating(x.dtype):  # Integers and bools are the same on all replicas.
        return Terms()
    wide = x.astype(widen(x.dtype))
    return Terms(
        first=jnp.where(index == 0, wide, 0),
        # Select, don't multiply: a replica with nothing but padding may have written NaN.
        weighted=jnp.where(share == 0, 0, wide * share.astype(wide.dtype)),
    )


def state_from_sums(x: Array, sums: Terms, total_share: Array, count: int) -> Array:
    """The value of `x` for all `count` replicas, from the sums of their `terms_of_state`."""
    if sums.first is None:  # It is an integer or a bool.
        return x
    if sums.weighted is None:  # It is a key.
        return rewrap_keys(sums.first, x)
    mean = sums.weighted / total_share.astype(sums.weighted.dtype)
    # Even a mean of equal values is rounded, and state on which the replicas agree must stay exact.
    # So the first replica's value is kept where the mean is within rounding of it.
    tolerance = 2 * count * float(jnp.finfo(mean.dtype).eps)
    is_close = jnp.abs(mean - sums.first) <= jnp.abs(mean) * tolerance
    keeps_first = (is_close & jnp.isfinite(mean)) | (total_share == 0)
    return jnp.where(keeps_first, sums.first, mean).astype(x.dtype)
