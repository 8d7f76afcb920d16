"""Normalizing by the statistics of all rows so far, which stay exact over very long runs."""

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from paramtree._base import dtypes
from paramtree._base.arrays import is_one_bool
from paramtree._base.dtypes import DType
from paramtree._base.mapped import averaged_axes
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer
from paramtree._model.scope import Scope
from paramtree.layers._common import ONES, ZEROS, input_of, misuse, statistic
from paramtree.layers._means import count_over, mapped_axes, mean_over

T = TypeVar("T")


class _Precise(NamedTuple):
    """A number with twice the digits of a float: the sum of a value and of what it lacks."""

    value: Any
    residual: Any

    def minus(self, other: "_Precise") -> Any:
        return (self.value - other.value) + (self.residual - other.residual)

    def plus(self, change: Any) -> "_Precise":
        return _Precise(self.value, self.residual + change)


class _Rows(NamedTuple):
    """The statistics of some rows."""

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
    out_dtype = x.dtype if dtypes.is_floating(x.dtype) else jnp.dtype(jnp.float32)
    features = x.shape[-1:]
    stored = _Rows(
        _declare(s, "count", ()), _declare(s, "mean", features), _declare(s, "var", features)
    )
    dtype = dtypes.widest(dtypes.widen(part) for part in (out_dtype, stored.mean.value.dtype))
    x, seen = x.astype(dtype), _Rows._make(_widen(part, dtype) for part in stored)
    if (is_tracer(update) or update) and x.size != 0:
        # The mean of the replicas' statistics would be wrong, so each takes the rows of all.
        axes = mapped_axes(s, axis_name, averaged_axes.value)
        joined = _join(seen, _of_batch(lax.stop_gradient(x), axes))
        seen = _where(update, joined, seen)
        for name, new, old in zip(_Rows._fields, seen, stored, strict=True):
            value, residual = _round(new, old.value.dtype)
            s.assign(name, value)
            s.assign(f"{name}_residual", residual)
    mean, rest, var = (
        jnp.expand_dims(part, range(x.ndim - 1)) for part in (*seen.mean, sum(seen.var))
    )
    y: jax.Array = (x - mean - rest) / jnp.sqrt(var + eps)
    return (y if clip is None else y.clip(-clip, clip)).astype(out_dtype)


def _check_running(s: Scope, x: jax.Array, update: Any, clip: Any) -> None:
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


def _declare(s: Scope, name: str, shape: Any) -> _Precise:
    value = statistic(s, name, shape, ONES if name == "var" else ZEROS, jnp.float32)
    return _Precise(value, statistic(s, f"{name}_residual", shape, ZEROS, jnp.float32))


def _widen(stored: _Precise, dtype: DType) -> _Precise:
    value, residual = (lax.stop_gradient(part).astype(dtype) for part in stored)
    # More than rounding could have left means that the value has been replaced since.
    is_current = jnp.abs(residual) <= jnp.abs(value) * float(jnp.finfo(stored.value.dtype).eps)
    return _Precise(value, jnp.where(is_current, residual, 0))


def _round(x: _Precise, dtype: DType) -> _Precise:
    """The same number, with the nearest value that `dtype` holds."""
    info = jnp.finfo(dtype)
    # XLA may remove a cast down and up again, and the residual would then be zero.
    value = lax.reduce_precision(x.value + x.residual, info.nexp, info.nmant)
    return _Precise(value, (x.value - value) + x.residual)


def _of_batch(x: jax.Array, axis_name: Hashable) -> _Rows:
    rows = tuple(range(x.ndim - 1))
    # Under a large mean, the first pass is off by more than a small spread allows.
    rough = mean_over(x, rows, axis_name)
    rest = mean_over(x - rough, rows, axis_name)
    var = mean_over(jnp.square(x - rough - rest), rows, axis_name).squeeze(rows)
    count = jnp.asarray(count_over(x, rows, axis_name), x.dtype)
    return _Rows(
        _Precise(count, 0), _Precise(rough.squeeze(rows), rest.squeeze(rows)), _Precise(var, 0)
    )


def _join(old: _Rows, new: _Rows) -> _Rows:
    """The statistics of both together: those of the larger part, with a small correction."""
    large, small = _where(new.count.value > old.count.value, (new, old), (old, new))
    count = large.count.plus(sum(small.count))
    share = sum(small.count) / sum(count)
    gap = small.mean.minus(large.mean)
    spread = share * small.var.minus(large.var) + (share * gap) * ((1 - share) * gap)
    # Select, so that a count of 0 starts over even from NaN.
    return _where(
        share == 0, large, _Rows(count, large.mean.plus(share * gap), large.var.plus(spread))
    )


def _where(condition: Any, a: T, b: T) -> T:
    chosen: T = jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)
    return chosen
