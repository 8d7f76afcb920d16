"""Norms of many arrays, right wherever they and the result are normal floats."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array, Scalar
from paramtree._base.axes import align_leading, split_like
from paramtree._base.dtypes import is_complex, widen, widest
from paramtree._base.sums import coalesce, sum_all

Groups = Sequence[Sequence[Array]]
_ScaledNorms = list[tuple[Array, Array]]


def norm(arrays: Sequence[Array]) -> Array:
    """The norm of all elements of `arrays`, in float32 or wider. Its gradient at zero is zero."""
    return norms(0, [arrays])[0]


def norms(batch_ndim: int, groups: Groups) -> list[Array]:
    """The `norm` of each group, for each index along the first `batch_ndim` axes."""
    found = _scaled_norms(batch_ndim, [coalesce(batch_ndim, group)[0] for group in groups])
    return [scaled / lax.stop_gradient(scale) for scaled, scale in found]


def sums_of_magnitudes(batch_ndim: int, groups: Groups) -> list[Array]:
    """As `norms`, of order 1."""
    return [sum_all(batch_ndim, _magnitudes(batch_ndim, group)) for group in groups]


def largest_magnitudes(batch_ndim: int, groups: Groups) -> list[Array]:
    """As `norms`, of infinite order."""
    results = []
    for group in groups:
        arrays = _magnitudes(batch_ndim, group)
        first, *rest = (jnp.max(x, range(batch_ndim, x.ndim), initial=0) for x in arrays)
        largest = jnp.stack([first, *(split_like(x, first) for x in rest)]).max(0)
        # A maximum across devices can drop a NaN, and a sum cannot.
        has_nan = jnp.isnan(sum_all(batch_ndim, arrays))
        results.append(jnp.where(has_nan, jnp.nan, largest))
    return results


def _magnitudes(batch_ndim: int, group: Sequence[Array]) -> list[Array]:
    (arrays,) = coalesce(batch_ndim, group)
    # JAX gives `abs` a slope of 1 at zero, so a penalty would push a zero away.
    found = [jnp.where(x == 0, 0, jnp.abs(x.astype(widen(x.dtype)))) for x in arrays]
    dtype = widest(x.dtype for x in found)
    return [x.astype(dtype) for x in found]


def clipping_factors(arrays: Sequence[Array], limit: Scalar) -> list[Array]:
    """What scales `arrays` down together where their norm exceeds `limit`, even if infinite."""
    ((scaled, scale),) = _scaled_norms(0, coalesce(0, arrays))
    # On the norm's mesh, or `vmap` over an Explicit axis could not batch a choice with it.
    limit = jnp.where(True, jnp.asarray(limit, scaled.dtype), lax.stop_gradient(scaled))
    within = (scaled < limit * scale) | (scaled == 0)
    # Three factors, because their product can leave the range where the result does not.
    first, divisor, last = (jnp.where(within, 1, factor) for factor in (scale, scaled, limit))
    return [first, 1 / divisor, last]


def _real_parts(arrays: Sequence[Array]) -> list[Array]:
    parts = [part for x in arrays for part in ((x.real, x.imag) if is_complex(x.dtype) else (x,))]
    dtype = widest(widen(part.dtype) for part in parts)
    return [part.astype(dtype) for part in parts]


def _scaled_parts(arrays: Sequence[Array], scale: Array) -> Iterator[Array]:
    return (x * align_leading(scale, x) for x in _real_parts(arrays))


def _scale_for(plain: Array, arrays: Sequence[Array]) -> Array:
    """A power of two, and nearly always 1, that brings the sum of squares `plain` into range."""
    info = jnp.finfo(plain.dtype)
    # Below `low`, the squares that underflowed could add up to more than a rounding error. Above
    # `high`, the norm's derivatives underflow. `shift` brings any other norm between the two.
    low = float(info.tiny / info.eps) * max(2 * sum(x.size for x in arrays), 1)
    high = 2.0 ** (info.maxexp * 7 // 8)
    shift = 2.0 ** (info.maxexp * 5 // 8)
    one = jnp.ones_like(plain)
    return jnp.where(plain < low, one * shift, jnp.where(plain > high, one / shift, one))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled_norms(batch_ndim: int, groups: Groups) -> _ScaledNorms:
    """For each group, the norm of `scale * group`, and that `scale`."""
    plain = [sum_all(batch_ndim, [x * x for x in _real_parts(group)]) for group in groups]
    scales = list(map(_scale_for, plain, groups))

    def second_pass() -> list[Array]:
        # Without `abs`, XLA would square a constant scale on its own, which overflows.
        parts = map(_scaled_parts, groups, scales)
        return [sum_all(batch_ndim, [jnp.abs(x * jnp.abs(x)) for x in part]) for part in parts]

    in_range = jnp.stack([jnp.all(scale == 1) for scale in scales]).all()
    # On an accelerator a branch would make the host wait, which takes longer than the pass.
    sums = lax.platform_dependent(
        cpu=lambda: lax.cond(in_range, lambda: plain, second_pass), default=second_pass
    )
    return list(zip(map(jnp.sqrt, sums), scales, strict=True))


@_scaled_norms.defjvp
def _scaled_norms_jvp(
    batch_ndim: int, primals: tuple[Groups], tangents: tuple[Groups]
) -> tuple[_ScaledNorms, _ScaledNorms]:
    (groups,) = primals
    (changes,) = tangents
    results = _scaled_norms(batch_ndim, groups)
    derivatives = []
    for group, change, (scaled, scale) in zip(groups, changes, results, strict=True):
        scale = lax.stop_gradient(scale)
        divisor = jnp.where(scaled == 0, 1, scaled)
        pairs = zip(_scaled_parts(group, scale), _real_parts(change), strict=True)
        along = sum_all(batch_ndim, [x / align_leading(divisor, x) * dx for x, dx in pairs])
        derivatives.append((along * scale, jnp.zeros_like(scale)))
    return results, derivatives
