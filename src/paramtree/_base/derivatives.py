"""Giving one array the derivative of another."""

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array


@jax.custom_jvp
def with_gradient_of(x: Array, value: Array) -> Array:
    """Return `value`, bit for bit, and differentiate it as if it were `x`."""
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x, value = primals
    dx, _ = tangents
    # Under `shard_map` the tangent must vary over the same devices as `value`, as these ones do.
    return with_gradient_of(x, value), dx * jnp.ones_like(value)
