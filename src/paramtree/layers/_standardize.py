"""`(x - mean) / sqrt(var + eps)`, with a derivative in closed form."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax

from paramtree._base import dtypes
from paramtree._base.arrays import Array, Scalar
from paramtree.layers._means import mean_over


class Standardized(NamedTuple):
    y: Any
    mean: Any
    var: Any


def standardize_by(x: Array, mean: Array, var: Array, eps: Scalar) -> Array:
    with dtypes.standard_promotion():
        return (x - mean) * lax.rsqrt(var + eps)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def standardize(x: Array, eps: Scalar, over: tuple[int, ...], axis_name: Hashable) -> Standardized:
    """Standardize `x` by its mean and biased variance over the axes `over` and `axis_name`."""
    # Two passes: E[x^2] - E[x]^2 loses the variance under a large mean.
    mean = mean_over(x, over, axis_name)
    centered = x - mean
    var = mean_over((centered * centered.conj()).real, over, axis_name)
    return Standardized(standardize_by(x, mean, var, eps), mean, var)


@standardize.defjvp
def _standardize_jvp(
    over: tuple[int, ...], axis_name: Hashable, primals: Any, tangents: Any
) -> Any:
    """It takes fewer reductions than differentiating through both passes."""
    (x, eps), (dx, d_eps) = primals, tangents
    y, mean, var = result = standardize(x, eps, over, axis_name)
    d_mean = mean_over(dx, over, axis_name)
    # Centering `dx` first changes only the rounding, which a large mean would magnify.
    d_centered = dx - d_mean
    d_var = 2 * mean_over(((x - mean).conj() * d_centered).real, over, axis_name)
    with dtypes.standard_promotion():
        r = lax.rsqrt(var + eps)
        d_spread = r * (d_var if dtypes.is_float0(d_eps) else d_var + d_eps) / 2
        return result, Standardized(r * (d_centered - y * d_spread), d_mean, d_var)
