"""The weighted mean of two arrays, as Polyak updates and moving averages take it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, Scalar
from paramtree._base.dtypes import is_complex, widen, widest


def blend(old: Array, new: Array, weight: Scalar) -> Array:
    """`old + weight * (new - old)`, in float32 or wider. A weight of 0 or 1 is exact."""
    dtype = widest([widen(old.dtype), widen(new.dtype)])
    mixed: Array = _blend(old.astype(dtype), new.astype(dtype), jnp.asarray(weight).astype(dtype))
    return mixed


@jax.custom_jvp
def _mix(old: Array, new: Array, weight: Array) -> Array:
    # Clamped, because inf - inf would make a NaN in an attention mask.
    limit = jnp.finfo(old.dtype).max
    finite = old if is_complex(old.dtype) else jax.lax.clamp(-limit, old, limit)
    mixed = old + weight * (new - finite)
    # Select, don't blend: 0 * NaN would keep a NaN that a weight of 1 must replace.
    return jnp.where(weight == 1, new, jnp.where(weight == 0, old, mixed))


@_mix.defjvp
def _mix_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """The derivative of the formula, which the selections would cut off at both ends."""
    old, new, weight = primals
    d_old, d_new, d_weight = tangents
    gap = jnp.where(jnp.isfinite(new - old), new - old, 0)
    return _mix(old, new, weight), (1 - weight) * d_old + weight * d_new + gap * d_weight


_blend = jax.jit(_mix)  # Traced once for each shape, and not for each buffer.
