"""Batch, instance and layer normalization. Statistics are computed in float32 or wider."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from paramtree._base import dtypes
from paramtree._base.arrays import Array, Scalar, as_array, increment
from paramtree._base.tracing import is_tracer
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer
from paramtree.layers._common import (
    ONES,
    ZEROS,
    input_of,
    misuse,
    normalized_dtype,
    statistic,
    variable,
)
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
    y = norm.running(mode, decay, eps, norm.other_axes, mapped_axes(s, axis_name))
    return norm.affine(y, scale, offset)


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
    space = tuple(i for i in norm.other_axes if i != 0)
    if not space or norm.axes == (0,):
        raise norm.misuse(
            f"x has shape {norm.x.shape}, but needs axes for batch, space and channels."
        )
    if mode is None:
        y = standardize(norm.x, eps, space, None).y
    else:
        y = norm.running(mode, decay, eps, space, None)
    return norm.affine(y, scale, offset)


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
    axes = axis if isinstance(axis, Sequence) else [axis]
    norm = _Norm(s, "layer_norm", x, axes, dtype)
    y = standardize(norm.x, eps, norm.axes, None).y
    return norm.affine(y, scale, offset)


class _Norm:
    """One call of a norm layer.

    Attributes:
        x: The input, in float32 or wider.
        axes: The axes of `x` that the variables have.
        other_axes: The rest of its axes.
        shape: The shape of the variables.
    """

    def __init__(
        self, s: Scope, name: str, x: ArrayLike, axes: Sequence[int], dtype: DTypeLike
    ) -> None:
        x = input_of(s, name, x)
        self.misuse = partial(misuse, s, name)
        if not all(-x.ndim <= axis < x.ndim for axis in axes):
            raise self.misuse(f"x has shape {x.shape}, so it has no axis {list(axes)}.")
        self.s = s
        self.dtype = dtype
        self.out_dtype = normalized_dtype(x)
        self.x = x.astype(dtypes.widen(self.out_dtype))
        self.axes = tuple(sorted({axis % x.ndim for axis in axes}))
        self.other_axes = tuple(i for i in range(x.ndim) if i not in self.axes)
        self.shape = tuple(x.shape[axis] for axis in self.axes)

    def spread(self, value: Array) -> Array:
        """Give a value in the variables' shape the other axes, so that it broadcasts to `x`."""
        return jnp.expand_dims(value, self.other_axes)

    def running(
        self, mode: str, decay: Scalar, eps: Scalar, over: tuple[int, ...], axis_name: Hashable
    ) -> Array:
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

        size = count_over(self.x, over, axis_name)
        if not size or not self.x.size:
            raise self.misuse(f"x has shape {self.x.shape}, and an empty batch has no statistics.")
        batch = standardize(self.x, eps, over, axis_name)
        if mode == "finetune":
            s.assign("count", increment(count))
            decay = 1 - 1 / (count.astype(float) + 1)  # This gives the plain mean over batches.
        # Unlike `max`, `max_dim` also takes the symbolic batch size of `jax.export`.
        unbiased_var = batch.var * (size / jax.core.max_dim(size - 1, 1))
        s.assign("mean", self._moved(old_mean, batch.mean, decay))
        s.assign("var", self._moved(old_var, unbiased_var, decay))
        return batch.y

    def _moved(self, old: Array, new: Array, decay: Scalar) -> Array:
        """The running value `old`, moved towards the batch's `new`."""
        dtype = dtypes.widest([dtypes.widen(old.dtype), new.dtype])
        kept = jnp.asarray(decay).astype(dtype)
        taken = jnp.asarray(1 - decay).astype(dtype)
        # Select at decay 0: 0 * NaN would keep a NaN that fine-tuning must replace.
        past = jnp.where(decay == 0, 0, kept * old.astype(dtype))
        # Under instance norm, `new` still has a value for each example.
        return past + taken * jnp.mean(new, self.other_axes).astype(dtype)

    def affine(self, y: Array, scale: Affine, offset: Affine) -> Array:
        """`y * scale + offset`, in the dtype of the layer's result."""
        if scale is not False:
            factor = self._affine_value("scale", scale, ONES)
            y = _combine(jnp.multiply, y, factor, self.other_axes)
        if offset is not False:
            term = self._affine_value("offset", offset, ZEROS)
            y = _combine(jnp.add, y, term, self.other_axes)
        return y.astype(self.out_dtype)

    def _affine_value(self, name: str, given: Affine, init: Initializer) -> Array:
        if given is True:
            return variable(self.s, name, self.shape, init, self.dtype)
        value = as_array(name, given)
        if value.shape != self.shape:
            raise self.misuse(f"{name} has shape {value.shape}, but needs {self.shape}.")
        return value


# Outside `jit`, one compiled call takes far less time than the two operations.
@partial(jax.jit, static_argnames=("operation", "new_axes"), inline=True)
def _combine(
    operation: Callable[[Array, Array], Array], y: Array, value: Array, new_axes: tuple[int, ...]
) -> Array:
    """`operation` of `y` and `value`, which broadcasts along `new_axes`."""
    with dtypes.standard_promotion():
        return operation(y, jnp.expand_dims(value, new_axes))
