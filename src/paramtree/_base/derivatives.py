"""Giving one array the derivative of another."""

from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array


@jax.custom_jvp
def with_gradient_of(x: Array, value: Array) -> Array:
    """Return `value`, bit for bit, and differentiate it as if it were `x`."""
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(primals: Any, tangents: Any) -> Any:
    # Under `shard_map` the tangent must vary over the same devices as `value`, as these ones do.
    return with_gradient_of(*primals), tangents[0] * jnp.ones_like(primals[1])
