"""Batch, instance and layer normalization. Statistics are computed in float32 or wider."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from paramtree._base import dtypes
from paramtree._base.arrays import Array, Scalar, as_array, increment
from paramtree._base.dtypes import DType
from paramtree._base.tracing import is_tracer
from paramtree._model.scope import Scope
from paramtree.layers._common import ONES, ZEROS, input_of, misuse, statistic, variable
from paramtree.layers._means import count_over, mapped_axes
from paramtree.layers._standardize import standardize, standardize_by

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
        norm.running(mode, decay, eps, over, mapped_axes(s, axis_name)), scale, offset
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
        m = count_over(self.x, over, axis_name)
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
