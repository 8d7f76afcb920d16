"""Layers without variables."""

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from paramtree._base.axes import explicit_sharding, explicit_spec, split_like
from paramtree._base.dtypes import as_array, is_floating, typed_key, wide
from paramtree._base.errors import ArgumentError
from paramtree._base.tracing import is_tracer, tracing


def dropout(key: jax.Array | None, x: ArrayLike, rate: ArrayLike) -> jax.Array:
    """Zero each element with probability `rate`, and scale the rest by `1 / (1 - rate)`.

    Args:
        key: A new random key for each call. It may be `None` where `rate` is a plain 0.
        x: The input.
        rate: The share to drop, from 0 to 1. It may be traced, and then needs a key even at 0. To
            evaluate, pass 0.

    Returns:
        An array of the shape of `x`, and of its dtype if that is floating.
    """
    x = as_array("x", x)
    if not is_tracer(rate):
        if jnp.ndim(rate) or not 0 <= rate <= 1:  # type: ignore[operator]
            raise ArgumentError(f"dropout: rate is the share to drop, from 0 to 1, not {rate}.")
        if rate == 0:
            return x
    share = 1 - jnp.asarray(rate, float)
    keep = split_like(jax.random.bernoulli(typed_key(key, "dropout"), share, x.shape), x)
    scale = 1 / jnp.where(share > 0, share, 1)
    dtype = x.dtype if is_floating(x.dtype) else share.dtype
    return jnp.where(keep, (x.astype(wide(dtype)) * scale.astype(wide(dtype))).astype(dtype), 0)


def zero_state(
    x: ArrayLike, size: int, *, layers: int = 1, directions: int = 1, batch_axis: int = 0
) -> jax.Array:
    """A recurrent state of zeros, for the batch in `x`.

    Args:
        x: The input of the recurrent layer. Its values are not read.
        size: The size of one cell's state.
        layers: The number of cells on top of each other.
        directions: 2 for a bidirectional layer.
        batch_axis: The axis of `x` that is the batch.

    Returns:
        Zeros of shape `(layers * directions, batch, size)`, in the dtype of `x` and on its devices.
            For one `gru` or `lstm`, take `[0]`.
    """
    x = jnp.asarray(x)
    if not -x.ndim <= batch_axis < x.ndim or min(size, layers, directions) < 1:
        raise ArgumentError(
            f"zero_state needs sizes of 1 or more and an axis of x, which has shape {x.shape}, but "
            f"got size={size}, layers={layers}, directions={directions}, batch_axis={batch_axis}."
        )
    shape = (layers * directions, x.shape[batch_axis], size)
    if tracing():
        split = explicit_sharding((None, explicit_spec(x)[batch_axis]), x)
        zeros = jnp.zeros(shape, x.dtype)
        return zeros if split is None else jax.sharding.reshard(zeros, split)
    sharding = x.sharding if x.committed else None
    if isinstance(sharding, NamedSharding):
        spec = (*sharding.spec, *[None] * x.ndim)[batch_axis % x.ndim]
        sharding = sharding.update(spec=PartitionSpec(None, spec))
    return jnp.zeros(shape, x.dtype, device=sharding)
