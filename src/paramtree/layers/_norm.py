"""The normalization layers. Statistics are computed in float32 or wider."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from paramtree._base import dtypes
from paramtree._base.arrays import Array, Scalar, as_array, increment, is_one_bool
from paramtree._base.axes import axis_names
from paramtree._base.dtypes import DType
from paramtree._base.mapped import averaged_axes
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer
from paramtree._model.scope import Scope
from paramtree.layers._basic import ONES, ZEROS, input_of, misuse, statistic, variable

T = TypeVar("T")


Mode = Literal["train", "finetune", "eval"]
Affine = bool | ArrayLike


def batch_norm(
    s: Scope,
    x: ArrayLike,
    *,
    mode: Mode,
    decay: float = 0.9,
    eps: float = 1e-5,
    axis: int = -1,
    axis_name: Hashable | None = None,
    scale: Affine = True,
    offset: Affine = True,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Normalize each channel over all other axes. The state is `mean`, `var` and `count`.

    Args:
        s: The scope of the variables.
        x: The input, with a batch and channels.
        mode: `"train"` uses the batch's mean and biased variance, and moves the running values
            towards its mean and unbiased variance. `"finetune"` does too, but adds 1 to `count`
            and keeps the plain mean over batches; set `count` to 0 to start over. `"eval"` uses
            the running values and writes nothing.
        decay: The share that the running values keep in `"train"`.
        eps: Added to the variance.
        axis: The axis of the channels.
        axis_name: Also normalize over this axis of `shard_map` or `vmap`. A batch that is sharded
            under `jit` needs none.
        scale: `True` for a learned one, `False` for none, or an array with one value per channel.
        offset: As `scale`.
        dtype: That of the learned variables.

    Returns:
        `(x - mean) / sqrt(var + eps) * scale + offset`, in the shape and dtype of `x`.
    """
    norm = _Norm(s, "batch_norm", x, [axis], dtype)
    over = tuple(i for i in range(norm.x.ndim) if i not in norm.axes)
    return norm.affine(
        norm.running(mode, decay, eps, over, _mapped_axes(s, axis_name)), scale, offset
    )


def instance_norm(
    s: Scope,
    x: ArrayLike,
    *,
    mode: Mode | None = None,
    decay: float = 0.9,
    eps: float = 1e-5,
    axis: int = -1,
    scale: Affine = True,
    offset: Affine = True,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Normalize each channel of each example over space. The first axis is the batch.

    Args:
        s: The scope of the variables.
        x: The input, with axes for the batch, space and channels.
        mode: As for `batch_norm`, with running statistics that are averaged over the examples.
            With `None` it keeps none.
        decay: The share that the running values keep in `"train"`.
        eps: Added to the variance.
        axis: The axis of the channels.
        scale: `True` for a learned one, `False` for none, or an array with one value per channel.
        offset: As `scale`.
        dtype: That of the learned variables.

    Returns:
        `(x - mean) / sqrt(var + eps) * scale + offset`, in the shape and dtype of `x`.
    """
    norm = _Norm(s, "instance_norm", x, [axis], dtype)
    over = tuple(i for i in range(1, norm.x.ndim) if i not in norm.axes)
    if not over or norm.axes == (0,):
        raise norm.misuse(
            f"x has shape {norm.x.shape}, but needs axes for batch, space and channels."
        )
    if mode is None:
        return norm.affine(standardize(norm.x, eps, over, None).y, scale, offset)
    return norm.affine(norm.running(mode, decay, eps, over, None), scale, offset)


def layer_norm(
    s: Scope,
    x: ArrayLike,
    *,
    eps: float = 1e-5,
    axis: int | Sequence[int] = -1,
    scale: Affine = True,
    offset: Affine = True,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Normalize each example over its features. It keeps no state.

    Args:
        s: The scope of the variables.
        x: The input.
        eps: Added to the variance.
        axis: The axis or axes that the mean and the biased variance are taken over.
        scale: `True` for a learned one, `False` for none, or an array in the shape of those axes.
        offset: As `scale`.
        dtype: That of the learned variables.

    Returns:
        `(x - mean) / sqrt(var + eps) * scale + offset`, in the shape and dtype of `x`.
    """
    norm = _Norm(s, "layer_norm", x, axis if isinstance(axis, Sequence) else [axis], dtype)
    return norm.affine(standardize(norm.x, eps, norm.axes, None).y, scale, offset)


class _Norm:
    """One call, with `axes` the axes of `x` that the variables have."""

    def __init__(self, s: Scope, name: str, x: Array, axes: Sequence[int], dtype: DType) -> None:
        x, self.misuse = input_of(s, name, x), partial(misuse, s, name)
        if not all(-x.ndim <= axis < x.ndim for axis in axes):
            raise self.misuse(f"x has shape {x.shape}, so it has no axis {list(axes)}.")
        self.s, self.dtype = s, dtype
        self.out_dtype = x.dtype if dtypes.is_floating(x.dtype) else jnp.dtype(jnp.float32)
        self.x = x.astype(dtypes.widen(self.out_dtype))
        self.axes = tuple(sorted({axis % x.ndim for axis in axes}))
        self.shape = tuple(x.shape[axis] for axis in self.axes)

    def spread(self, value: Any) -> Any:
        return jnp.expand_dims(value, [i for i in range(self.x.ndim) if i not in self.axes])

    def running(
        self, mode: str, decay: Scalar, eps: Scalar, over: tuple[int, ...], axis_name: Hashable
    ) -> Any:
        """Standardize `x` as `mode` says, and write the running values."""
        s = self.s
        if mode not in ("train", "finetune", "eval"):
            raise self.misuse(f"mode is 'train', 'finetune' or 'eval', not {mode!r}.")
        if not is_tracer(decay) and not 0 <= decay <= 1:
            raise self.misuse(f"decay must be from 0 to 1, not {decay}.")
        dtype = dtypes.widen(jnp.dtype(self.dtype))
        old_mean = statistic(s, "mean", self.shape, ZEROS, dtype)
        old_var = statistic(s, "var", self.shape, ONES, dtype)
        count = statistic(s, "count", (), ZEROS, jnp.int32)
        if mode == "eval":
            var = self.spread(old_var.astype(dtypes.widen(old_var.dtype)))
            return standardize_by(self.x, self.spread(old_mean), var, eps)
        m = _count_over(self.x, over, axis_name)
        if not m or not self.x.size:
            raise self.misuse(f"x has shape {self.x.shape}, and an empty batch has no statistics.")
        y, mean, var = standardize(self.x, eps, over, axis_name)
        if mode == "finetune":
            s.assign("count", increment(count))
            decay = 1 - 1 / (count.astype(float) + 1)
        others = [i for i in range(self.x.ndim) if i not in self.axes]
        for name, old, new in (
            ("mean", old_mean, mean),
            ("var", old_var, var * (m / jax.core.max_dim(m - 1, 1))),
        ):
            # Select at decay 0, so that fine-tuning can replace a NaN.
            dtype = dtypes.widest([dtypes.widen(old.dtype), new.dtype])
            kept, taken = (jnp.asarray(share).astype(dtype) for share in (decay, 1 - decay))
            past = jnp.where(decay == 0, 0, kept * old.astype(dtype))
            s.assign(name, past + taken * jnp.mean(new, others).astype(dtype))
        return y

    def affine(self, y: jax.Array, scale: Any, offset: Any) -> jax.Array:
        for name, given, init, combine in (
            ("scale", scale, ONES, jnp.multiply),
            ("offset", offset, ZEROS, jnp.add),
        ):
            if given is True:
                given = variable(self.s, name, self.shape, init, self.dtype)
            if given is not False:
                given = as_array(name, given)
                if given.shape != self.shape:
                    raise self.misuse(f"{name} has shape {given.shape}, but needs {self.shape}.")
                with dtypes.standard_promotion():
                    y = combine(y, self.spread(given))
        return y.astype(self.out_dtype)


# `(x - mean) / sqrt(var + eps)`, with a derivative in closed form.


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
    mean = _mean_over(x, over, axis_name)
    centered = x - mean
    var = _mean_over((centered * centered.conj()).real, over, axis_name)
    return Standardized(standardize_by(x, mean, var, eps), mean, var)


@standardize.defjvp
def _standardize_jvp(
    over: tuple[int, ...], axis_name: Hashable, primals: Any, tangents: Any
) -> Any:
    """It takes fewer reductions than differentiating through both passes."""
    (x, eps), (dx, d_eps) = primals, tangents
    y, mean, var = result = standardize(x, eps, over, axis_name)
    d_mean = _mean_over(dx, over, axis_name)
    # Centering `dx` first changes only the rounding, which a large mean would magnify.
    d_centered = dx - d_mean
    d_var = 2 * _mean_over(((x - mean).conj() * d_centered).real, over, axis_name)
    with dtypes.standard_promotion():
        r = lax.rsqrt(var + eps)
        d_spread = r * (d_var if dtypes.is_float0(d_eps) else d_var + d_eps) / 2
        return result, Standardized(r * (d_centered - y * d_spread), d_mean, d_var)


# Normalizing by the statistics of all rows so far, which stay exact over very long runs.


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
        axes = _mapped_axes(s, axis_name, averaged_axes.value)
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
    rough = _mean_over(x, rows, axis_name)
    rest = _mean_over(x - rough, rows, axis_name)
    var = _mean_over(jnp.square(x - rough - rest), rows, axis_name).squeeze(rows)
    count = jnp.asarray(_count_over(x, rows, axis_name), x.dtype)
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


# Statistics over some axes of an array, and over named axes.


def _mapped_axes(s: Scope, *given: Any) -> Hashable:
    """The names in `given`, or `None`. `pt.init` needs none, so it works outside of the mapping."""
    names = tuple(dict.fromkeys(name for entry in given for name in axis_names(entry)))
    return None if s._frame.mode.init else names or None


def _mean_over(x: Array, axes: tuple[int, ...], axis_name: Hashable) -> Array:
    """The mean over `axes`, which are kept, and over the mapped axis `axis_name`."""
    mean = jnp.mean(x, axes, keepdims=True)
    return mean if axis_name is None else lax.pmean(mean, axis_name)


def _count_over(x: Array, axes: tuple[int, ...], axis_name: Hashable) -> Array:
    """Of how many elements `_mean_over` takes each mean."""
    mapped = 1 if axis_name is None else lax.axis_size(axis_name)
    return math.prod(x.shape[i] for i in axes) * mapped
