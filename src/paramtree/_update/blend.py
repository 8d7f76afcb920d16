"""Between an old array and a new one: their weighted mean, or one of the two."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array, Scalar
from paramtree._base.derivatives import with_gradient_of
from paramtree._base.dtypes import is_complex, is_narrow, widen, widest


def blend(old: Array, new: Array, weight: Scalar) -> Array:
    """`old + weight * (new - old)`, in float32 or wider. A weight of 0 or 1 is exact."""
    dtype = widest([widen(old.dtype), widen(new.dtype)])
    mixed: Array = _blend(old.astype(dtype), new.astype(dtype), jnp.asarray(weight).astype(dtype))
    return mixed


def choose(is_new: Array, new: Array, old: Array) -> Array:
    """`jnp.where`, which keeps every bit of either side."""
    chosen = jnp.where(is_new, new, old)
    if not is_narrow(old.dtype) or old.dtype == jnp.float16:
        return chosen
    # XLA's CPU backend selects these floats in float32, and the way back changes the bits of a NaN.
    word = jnp.dtype(f"uint{jnp.finfo(old.dtype).bits}")
    new_bits, old_bits = (lax.bitcast_convert_type(lax.stop_gradient(x), word) for x in (new, old))
    exact = lax.bitcast_convert_type(jnp.where(is_new, new_bits, old_bits), old.dtype)
    return with_gradient_of(chosen, exact)


@jax.custom_jvp
def _mix(old: Array, new: Array, weight: Array) -> Array:
    # Halving is exact, and the distance between two halves cannot overflow.
    half = 0.5 * old
    # Clamped, because inf - inf would make a NaN in an attention mask.
    limit = jnp.finfo(old.dtype).max / 2
    finite = half if is_complex(old.dtype) else lax.clamp(-limit, half, limit)
    mixed = 2 * (half + weight * (0.5 * new - finite))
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
