"""`(x - mean) / sqrt(var + eps)`, with a derivative in closed form."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import jax
from jax import lax

from paramtree._base import dtypes
from paramtree._base.arrays import Array, Scalar
from paramtree.layers._means import mean_over


class Standardized(NamedTuple):
    y: Array
    mean: Array
    var: Array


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
    over: tuple[int, ...],
    axis_name: Hashable,
    primals: tuple[Array, Scalar],
    tangents: tuple[Array, Array],
) -> tuple[Standardized, Standardized]:
    """The closed form takes fewer reductions than differentiating through both passes."""
    x, eps = primals
    dx, d_eps = tangents
    result = standardize(x, eps, over, axis_name)
    d_mean = mean_over(dx, over, axis_name)
    # Centering `dx` first changes only the rounding, which a large mean would magnify.
    d_centered = dx - d_mean
    d_var = 2 * mean_over(((x - result.mean).conj() * d_centered).real, over, axis_name)
    with dtypes.standard_promotion():
        inverse_std = lax.rsqrt(result.var + eps)
        # The tangent of an integer `eps` is float0, which cannot be added.
        d_var_plus_eps = d_var if dtypes.is_float0(d_eps) else d_var + d_eps
        d_std = inverse_std * d_var_plus_eps / 2
        dy = inverse_std * (d_centered - result.y * d_std)
    return result, Standardized(dy, d_mean, d_var)
