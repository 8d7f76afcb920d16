"""Kinds of leaves, and how a host value becomes a device array."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike

from paramtree._base.dtypes import (
    DType,
    canonical,
    is_float0,
    is_floating,
    is_key,
    is_numeric,
    widen,
)
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer

T = TypeVar("T")
Shape = tuple[int, ...]
PyTree: TypeAlias = Any
Array: TypeAlias = jax.Array  # On devices, or a tracer.
HostArray: TypeAlias = npt.NDArray[Any]
AnyArray: TypeAlias = Array | HostArray
Scalar: TypeAlias = float | Array
_BFLOAT16: type[np.generic] = jnp.dtype(jnp.bfloat16).type
HOST_ARRAYS = (np.ndarray, np.number, np.bool_, _BFLOAT16)
ARRAYS = (jax.Array, *HOST_ARRAYS)
NUMBERS = (bool, int, float, complex)
# XLA indexes one axis with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1
_BLOCK = 2**18


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType


# The type of a leaf that is no array, and of a path that an error may only suggest.
NO_ARRAY = ArrayType((), None)  # type: ignore[arg-type]


def cast(x: Array, dtype: DType) -> Array:
    """Cast `x` to `dtype`, no longer weakly typed. Keys pass through."""
    return x if is_key(dtype) else x.astype(dtype)


def device_put(x: object, where: object = None) -> Array:
    """`jax.device_put` of one array, with a type for its result."""
    result: Array = jax.device_put(x, where)
    return result


def rewrap_keys(data: Array, like: Array) -> Array:
    """Make random keys of `data`, for the generator of the keys `like`."""
    keys: Array = jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    return keys


def to_strong(x: ArrayLike) -> Array:
    """Make `x` an array that is not weakly typed. A weak one makes the next call compile anew."""
    array = jnp.asarray(x)
    return cast(array, array.dtype)


def weak(x: jax.Array) -> jax.Array:
    """Make `x` weakly typed, if it has the dtype that JAX gives a Python number."""
    zero = jnp.asarray(np.zeros((), x.dtype).item())
    if zero.dtype != x.dtype:
        return x
    # No public function sets the flag. This one hands it on, to one element.
    result: jax.Array = jnp.vectorize(partial(jax.lax.full_like, zero))(x)
    return result


def is_one_bool(x: object) -> bool:
    return isinstance(x, bool) or (isinstance(x, ARRAYS) and not x.shape and x.dtype == np.bool_)


def are_raw_keys(x: object) -> bool:
    """Whether `x` looks like what `jax.random.PRNGKey` gives, with any leading axes."""
    if not isinstance(x, ARRAYS) or x.dtype != np.uint32:
        return False
    return bool(x.shape[-1:] == jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape)


def typed_key(key: Array, what: str) -> Array:
    """The `key` argument of `what`, checked to be one random key."""
    if are_raw_keys(key) and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, jax.Array) or not is_key(key.dtype) or key.shape:
        raise ArgumentTypeError(
            f"{what}: key must be one random key, like jax.random.key(0), not "
            f"{shorten(jax.typeof(key) if isinstance(key, ARRAYS) else repr(key))}. "
            "For several keys, use jax.vmap."
        )
    return key


def shape_of(leaf: object) -> Shape:
    return tuple(getattr(leaf, "shape", ()))


def type_of(leaf: object) -> ArrayType:
    """The shape and dtype of `leaf`, or `NO_ARRAY`."""
    return ArrayType(getattr(leaf, "shape", ()), getattr(leaf, "dtype", NO_ARRAY.dtype))


def broadcasts(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n in (1, size) for n, size in pairs)


def to_host(
    path: str, value: object, dtype: DType | None = None, *, copy: bool = True
) -> HostArray:
    """Convert to a NumPy array of `dtype`, by default JAX's for it. Raise if a value overflows."""
    host = np.asarray(value)
    if type(value) is int and host.dtype == object:
        raise ArgumentError(f"'{shorten(path)}' is an integer of more than 64 bits. Use a float.")
    if is_float0(host):
        raise ArgumentTypeError(
            f"'{shorten(path)}' holds float0 data, the gradient of an integer. Leave it out, or "
            "use pt.value_and_grad, which gives the floating leaves alone."
        )
    if not is_numeric(host.dtype):
        raise ArgumentTypeError(
            f"'{shorten(path)}' holds {host.dtype} data. A leaf is an array of numbers or bools."
        )
    native = host.dtype if host.dtype.isnative else host.dtype.newbyteorder("=")
    dtype = canonical(native) if dtype is None else dtype
    with np.errstate(over="ignore"):
        result = host.astype(dtype, order="C", copy=copy)
    if dtype not in (native, widen(native)):
        lost = np.isfinite(host) != np.isfinite(result) if is_floating(dtype) else host != result
        if lost.any():
            x64 = "turn on 64 bits: jax.config.update('jax_enable_x64', True)"
            remedy = x64 if dtype == canonical(native) else "use a wider dtype"
            raise ArgumentError(
                f"'{shorten(path)}' holds the {native} value {host[lost][0]}, which {dtype} "
                f"cannot. To keep it, {remedy}."
            )
    return result


def check_fits_int32(name: str, value: T) -> T:
    """Return `value`, or raise for a host integer that JAX would wrap into 32 bits."""
    is_wide = isinstance(value, HOST_ARRAYS) and value.dtype.kind in "iu" and value.itemsize == 8
    is_large = isinstance(value, int) and not -(2**31) <= value < 2**31
    if is_wide or is_large:
        to_host(name, value, copy=False)
    return value


def array_argument(value: object) -> AnyArray:
    """A number, an array or nested lists of them, as an array whose dtype the caller checks."""
    if isinstance(value, jax.Array):
        return value
    try:
        if isinstance(value, (list, tuple)) and any(map(is_tracer, jax.tree.leaves(value))):
            return jnp.asarray(value)
        return np.array(value)  # A copy, since JAX may read it after the call has returned.
    except (TypeError, ValueError):  # The lists are ragged.
        return np.array(None)


def as_array(name: str, value: ArrayLike) -> jax.Array:
    """`jnp.asarray`, for a value from the user."""
    if isinstance(value, jax.Array):
        return (
            value  # Under `grad`, even `jnp.asarray` of an array is an operation, and a slow one.
        )
    return jnp.asarray(check_fits_int32(name, value))


def increment(count: Array) -> Array:
    """Add 1, but stop at the largest value of the dtype."""
    return count + (count < jnp.iinfo(count.dtype).max).astype(count.dtype)


def in_batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Each batch ends with the item that brings its size to `limit`."""
    batch = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= limit:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


def blocks(x: HostArray) -> Iterator[HostArray]:
    """The elements of a NumPy array in pieces, whose copies in a wider dtype stay small."""
    flat = x.reshape(-1)
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def is_python_number(x: object) -> TypeGuard[complex]:
    """Whether `x` is a number without a dtype. `isinstance` would take `np.float64` for a float."""
    return type(x) in NUMBERS
