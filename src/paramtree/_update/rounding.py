"""Rounding float32 values to the grid of a narrower float.

The results stay float32, and are computed from the bits. XLA may remove a cast down and up again,
which would make every rounding error look like zero.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.arrays import Array, Shape
from paramtree._base.axes import split_like
from paramtree._base.derivatives import with_gradient_of
from paramtree._base.dtypes import DType

# The bias of a float32's exponent, and the number of bits in its mantissa.
_BIAS = 127
_MANTISSA = 23


def spacing(x: Array, dtype: DType) -> Array:
    """The unit in the last place of `dtype` at the float32 values `x`."""
    info = jnp.finfo(dtype)
    exponent = (lax.bitcast_convert_type(lax.stop_gradient(x), jnp.int32) >> _MANTISSA) & 0xFF
    # The lower bound covers subnormals, and keeps the spacing itself a normal float32.
    exponent = jnp.maximum(exponent, max(info.minexp + _BIAS, info.nmant + 1)) - info.nmant
    return lax.bitcast_convert_type(exponent << _MANTISSA, jnp.float32)


def round_to(x: Array, dtype: DType, direction: Callable[[Array], Array] = jnp.round) -> Array:
    unit = spacing(x, dtype)
    return with_gradient_of(x, direction(x * _reciprocal(unit)) * unit)


@partial(jax.jit, static_argnums=1)  # Traced once for each shape, and not for each buffer.
def round_stochastic(x: Array, dtype: DType, seed: Array, position: int) -> Array:
    """One of the two neighbours of `x` in `dtype`, chosen so that the mean is `x`."""
    unit = spacing(x, dtype)
    units = x * _reciprocal(unit)
    below = jnp.floor(units)
    up = split_like(_uniform(x.shape, seed, position), x) < units - below
    return with_gradient_of(x, (below + up.astype(x.dtype)) * unit)


def _reciprocal(power_of_two: Array) -> Array:
    """The exact inverse, from the exponent's bits. XLA finds a division too costly to fuse."""
    word = (2 * _BIAS << _MANTISSA) - lax.bitcast_convert_type(power_of_two, jnp.int32)
    return lax.bitcast_convert_type(word, jnp.float32)


def _uniform(shape: Shape, seed: Array, position: int) -> Array:
    """Noise in [0, 1) from two random words, by hashing each element's index.

    A draw for each leaf takes minutes to compile and a pass over memory to run; this fuses with
    the update. The hash is a bijection of `seed[0]`, so each element's noise is exactly uniform.
    """
    index = jnp.zeros(shape, jnp.uint32)
    stride = 1
    for axis in reversed(range(len(shape))):
        index += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride % 2**32)
        stride *= shape[axis]
    # This is `_mix(seed[1] + position)`. XLA would build a scalar `position` into the kernel, and
    # so compile one for each buffer. A vector stays an operand of the kernel, as long as none of
    # its entries is 0. That is why the entry that is not used has a factor of 2.
    stream = _mix((seed + np.array([2, 1], np.uint32) * jnp.uint32(position))[1])
    word = _mix((index * np.uint32(0x9E3779B9) ^ stream) + seed[0])
    return (word >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _mix(word: Array) -> Array:
    """The 32-bit finalizer of MurmurHash3."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
