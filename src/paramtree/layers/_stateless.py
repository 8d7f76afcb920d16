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

    `rate` may be traced. A plain 0 returns `x` and needs no key.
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
    """A recurrent state of zeros, `(layers * directions, batch, size)`.

    It has the batch size, the dtype and the devices of `x`.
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
