"""`(x - mean) / sqrt(var + eps)`, with a derivative in closed form."""

from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax

from paramtree._base.dtypes import is_float0, standard_promotion
from paramtree.layers._common import mean_over


class Standardized(NamedTuple):
    y: Any
    mean: Any
    var: Any


def standardized_by(x: Any, mean: Any, var: Any, eps: Any) -> Any:
    with standard_promotion():
        return (x - mean) * lax.rsqrt(var + eps)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def standardized(x: Any, eps: Any, over: tuple[int, ...], axis_name: Any) -> Standardized:
    """`x` by its own mean and biased variance over the axes `over` and `axis_name`."""
    # Two passes: E[x^2] - E[x]^2 loses the variance under a large mean.
    mean = mean_over(x, over, axis_name)
    centered = x - mean
    var = mean_over((centered * centered.conj()).real, over, axis_name)
    return Standardized(standardized_by(x, mean, var, eps), mean, var)


@standardized.defjvp
def _standardized_jvp(over: tuple[int, ...], axis_name: Any, primals: Any, tangents: Any) -> Any:
    """It takes fewer reductions than differentiating through both passes."""
    (x, eps), (dx, d_eps) = primals, tangents
    y, mean, var = result = standardized(x, eps, over, axis_name)
    d_mean = mean_over(dx, over, axis_name)
    # Centering `dx` first changes only the rounding, which a large mean would magnify.
    d_centered = dx - d_mean
    d_var = 2 * mean_over(((x - mean).conj() * d_centered).real, over, axis_name)
    with standard_promotion():
        r = lax.rsqrt(var + eps)
        d_spread = r * (d_var if is_float0(d_eps) else d_var + d_eps) / 2
        return result, Standardized(r * (d_centered - y * d_spread), d_mean, d_var)
