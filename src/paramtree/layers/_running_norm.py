"""Normalizing by the statistics of all rows so far, which stay exact over very long runs."""

from collections.abc import Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from paramtree._base import dtypes
from paramtree._base.arrays import Array, Scalar, Shape, is_one_bool
from paramtree._base.dtypes import DType
from paramtree._base.mapped import averaged_axes
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer
from paramtree.layers._common import ONES, ZEROS, input_of, misuse, normalized_dtype, statistic
from paramtree.layers._means import count_over, mapped_axes, mean_over

T = TypeVar("T")


class _Precise(NamedTuple):
    """A number with twice the digits of a float: `value`, plus the `residual` that it lacks."""

    value: Array
    residual: Scalar

    def total(self) -> Array:
        return self.value + self.residual

    def minus(self, other: "_Precise") -> Array:
        return (self.value - other.value) + (self.residual - other.residual)

    def plus(self, change: Array) -> "_Precise":
        return _Precise(self.value, self.residual + change)


class _Rows(NamedTuple):
    """The statistics of some rows. The fields have the names of the layer's leaves."""

    count: _Precise  # type: ignore[assignment]  # It hides the method of tuples.
    mean: _Precise
    var: _Precise


def running_norm(
    s: Scope,
    x: ArrayLike,
    *,
    update: bool | jax.Array,
    eps: float = 1e-8,
    clip: float | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """`(x - mean) / sqrt(var + eps)`, by the mean and the variance of all rows seen so far.

    The state is `mean` and `var` for each feature, which start at 0 and 1, and `count`. Beside
    each, a leaf like `mean_residual` keeps what float32 would lose, so that a row still counts
    after billions of others. No gradient passes through the statistics.

    Args:
        s: The scope of the variables.
        x: The input. Its last axis has the features, and all others hold rows.
        update: Whether the rows of `x` join the statistics, before these are used. It may be
            traced. With a plain `False` nothing is written, so `pt.apply` will do.
        eps: Added to the variance.
        clip: Limit the result to this distance from 0.
        axis_name: Also take the rows along this axis of `shard_map`, `pmap` or `vmap`. In a loss,
            it always takes the `axis_name` of `minimize` or `value_and_grad`.

    Returns:
        An array of the shape of `x`, in its dtype or, for integers, in float32.

    Examples:
        >>> from functools import partial
        >>> norm, x = partial(pt.layers.running_norm, update=True), jnp.array([[1.0], [5.0]])
        >>> result = pt.run(norm, pt.init(norm, jax.random.key(0), x), x)
        >>> result.out.tolist(), result.state["mean"].tolist()
        ([[-1.0], [1.0]], [3.0])
    """
    x = input_of(s, "running_norm", x)
    _check_running(s, x, update, clip)
    out_dtype = normalized_dtype(x)
    features = x.shape[-1:]
    stored = _Rows(
        count=_declare(s, "count", (), ZEROS),
        mean=_declare(s, "mean", features, ZEROS),
        var=_declare(s, "var", features, ONES),
    )
    dtype = dtypes.widest([dtypes.widen(out_dtype), dtypes.widen(stored.mean.value.dtype)])
    x = x.astype(dtype)
    seen = _Rows._make(_widen(part, dtype) for part in stored)

    may_update = is_tracer(update) or bool(update)
    if may_update and x.size != 0:
        # A mean of the replicas' variances would miss the spread between them. So under a loss's
        # `axis_name`, each replica takes the rows of all.
        axes = mapped_axes(s, axis_name, averaged_axes.value)
        joined = _join(seen, _of_batch(lax.stop_gradient(x), axes))
        seen = _where(update, joined, seen)
        for name, new, old in zip(_Rows._fields, seen, stored, strict=True):
            rounded = _round(new, old.value.dtype)
            s.assign(name, rounded.value)
            s.assign(f"{name}_residual", rounded.residual)

    rows = range(x.ndim - 1)
    # The residual comes off last. Added to a large mean first, it would be rounded away.
    centered = (
        x - jnp.expand_dims(seen.mean.value, rows) - jnp.expand_dims(seen.mean.residual, rows)
    )
    y = centered / jnp.sqrt(jnp.expand_dims(seen.var.total(), rows) + eps)
    if clip is not None:
        y = y.clip(-clip, clip)
    return y.astype(out_dtype)


def _check_running(s: Scope, x: jax.Array, update: object, clip: Scalar | None) -> None:
    problem = ""
    if not x.ndim:
        problem = "x is a scalar. Give it a feature axis, as in x[..., None]."
    elif dtypes.is_complex(x.dtype):
        problem = "x is complex. Stack its real and imaginary parts as features."
    elif not is_one_bool(update):
        problem = f"update is one bool, not {shorten(repr(update))}."
    elif clip is not None and not is_tracer(clip) and not clip > 0:
        problem = f"clip must be above 0, or None, not {clip}."
    if problem:
        raise misuse(s, "running_norm", problem)


def _declare(s: Scope, name: str, shape: Shape, init: Initializer) -> _Precise:
    value = statistic(s, name, shape, init, jnp.float32)
    residual = statistic(s, f"{name}_residual", shape, ZEROS, jnp.float32)
    return _Precise(value, residual)


def _widen(stored: _Precise, dtype: DType) -> _Precise:
    """The stored number in `dtype`, without a gradient."""
    value = lax.stop_gradient(stored.value).astype(dtype)
    residual = jnp.astype(lax.stop_gradient(stored.residual), dtype)
    # If a user has set the value, the residual is still the old value's. One that is larger than
    # rounding could have left shows this, and is dropped.
    is_current = jnp.abs(residual) <= jnp.abs(value) * float(jnp.finfo(stored.value.dtype).eps)
    return _Precise(value, jnp.where(is_current, residual, 0))


def _round(x: _Precise, dtype: DType) -> _Precise:
    """The same number, with the nearest value that `dtype` holds."""
    info = jnp.finfo(dtype)
    # XLA may remove a cast down and up again, and the residual would then be zero.
    value = lax.reduce_precision(x.total(), info.nexp, info.nmant)
    return _Precise(value, (x.value - value) + x.residual)


def _of_batch(x: jax.Array, axis_name: Hashable) -> _Rows:
    rows = tuple(range(x.ndim - 1))
    # The rounding error of a large mean can exceed a small spread, so a second pass corrects it.
    rough = mean_over(x, rows, axis_name)
    rest = mean_over(x - rough, rows, axis_name)
    var = mean_over(jnp.square(x - rough - rest), rows, axis_name).squeeze(rows)
    count = jnp.asarray(count_over(x, rows, axis_name), x.dtype)
    return _Rows(
        count=_Precise(count, 0),
        mean=_Precise(rough.squeeze(rows), rest.squeeze(rows)),
        var=_Precise(var, 0),
    )


def _join(old: _Rows, new: _Rows) -> _Rows:
    """The statistics of both together: those of the larger part, with a small correction."""
    large, small = _where(new.count.value > old.count.value, (new, old), (old, new))
    count = large.count.plus(small.count.total())
    share = small.count.total() / count.total()
    gap = small.mean.minus(large.mean)
    var_change = share * small.var.minus(large.var) + (share * gap) * ((1 - share) * gap)
    joined = _Rows(count, large.mean.plus(share * gap), large.var.plus(var_change))
    # Select at a share of 0, so that a count of 0 starts over even where the old values are NaN.
    return _where(share == 0, large, joined)


def _where(condition: ArrayLike, a: T, b: T) -> T:
    chosen: T = jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)
    return chosen
