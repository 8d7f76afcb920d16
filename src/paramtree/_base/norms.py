"""The Euclidean norm of many arrays, right wherever they and the result are normal floats."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.dtypes import is_complex, wide, widest


def norm(arrays: Sequence[Any]) -> Any:
    """The norm of all elements of `arrays`, in float32 or wider. Its gradient at zero is zero."""
    scaled, scale = _scaled_norm(_real_parts(arrays))
    return scaled / lax.stop_gradient(scale)


def clip_by_norm(arrays: Sequence[Any], limit: Any) -> tuple[Any, ...]:
    """`arrays`, scaled down together where their norm exceeds `limit`, even an infinite norm."""
    scaled, scale = _scaled_norm(_real_parts(arrays))
    limit = jnp.asarray(limit, scaled.dtype)
    within = (scaled < limit * scale) | (scaled == 0)
    # Three factors, because their product can leave the range where the result does not.
    first, divisor, last = (jnp.where(within, 1, factor) for factor in (scale, scaled, limit))
    return tuple(
        x * first.astype(x.dtype) * (1 / divisor).astype(x.dtype) * last.astype(x.dtype)
        for x in arrays
    )


def _real_parts(arrays: Sequence[Any]) -> list[Any]:
    parts = [part for x in arrays for part in ((x.real, x.imag) if is_complex(x.dtype) else (x,))]
    dtype = widest(wide(part.dtype) for part in parts)
    return [part.astype(dtype) for part in parts]


def _sum_of_squares(parts: Sequence[Any]) -> Any:
    return sum(jnp.sum(jnp.square(x)) for x in parts)


@jax.custom_jvp
def _scaled_norm(parts: Sequence[Any]) -> tuple[Any, Any]:
    """The norm of `scale * parts`, and that `scale`: a power of two, and nearly always 1."""
    plain = _sum_of_squares(parts)
    info = jnp.finfo(plain.dtype)
    # Below `low`, the squares that underflowed could add up to more than a rounding error. Above
    # `high`, the norm's derivatives underflow. `shift` brings any other norm between the two.
    low = float(info.tiny / info.eps) * max(sum(x.size for x in parts), 1)
    high, shift = 2.0 ** (info.maxexp * 7 // 8), 2.0 ** (info.maxexp * 5 // 8)
    one = jnp.ones_like(plain)
    scale = jnp.where(plain < low, one * shift, jnp.where(plain > high, one / shift, one))
    total = lax.cond(scale == 1, lambda: plain, lambda: _sum_of_squares([x * scale for x in parts]))
    return jnp.sqrt(total), scale


@_scaled_norm.defjvp
def _scaled_norm_jvp(primals: Any, tangents: Any) -> Any:
    (parts,), (changes,) = primals, tangents
    scaled, scale = _scaled_norm(parts)
    scale = lax.stop_gradient(scale)
    divisor = jnp.where(scaled == 0, 1, scaled)
    along = sum(jnp.sum(x * scale / divisor * dx) for x, dx in zip(parts, changes, strict=True))
    return (scaled, scale), (along * scale, jnp.zeros_like(scale))
