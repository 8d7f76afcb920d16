"""Kinds of dtypes, and which of them go together."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cache, reduce
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from paramtree._base.errors import ArgumentTypeError

DType: TypeAlias = np.dtype[Any]  # JAX types the dtype of a random key as one too.


@cache
def is_floating(dtype: DType) -> bool:
    """Complex types count as floating: they are trained, blended and raveled."""
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_complex(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_key(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def is_float0(x: object) -> bool:
    """Whether `x` is what `jax.grad(..., allow_int=True)` gives for an integer: no values."""
    return bool(getattr(x, "dtype", None) == jax.dtypes.float0)


def is_narrow(dtype: DType) -> bool:
    """Whether `dtype` is a float of 16 bits or fewer, in which small steps are lost."""
    return is_floating(dtype) and jnp.dtype(dtype).itemsize < 4


def widen(dtype: DType) -> DType:
    """The dtype to compute in: float32 for narrow floats, otherwise `dtype` itself."""
    return jnp.dtype(jnp.float32) if is_narrow(dtype) else dtype


def widest(dtypes: Iterable[DType]) -> DType:
    """A dtype that holds every value of each of `dtypes`."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    return reduce(np.promote_types, map(widen, distinct))


def standard_promotion() -> AbstractContextManager[None]:
    """Lifts a user's strict promotion, for code that mixes dtypes on purpose, as optax does."""
    context: AbstractContextManager[None] = jax.numpy_dtype_promotion("standard")
    return context


def canonical(dtype: DTypeLike) -> DType:
    """The dtype that JAX gives an array of `dtype`: 32 bits for 64 unless x64 mode is on."""
    return cast(DType, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))


def floating_dtype(dtype: DTypeLike, what: str) -> DType:
    """The `dtype=` argument of `what`, checked."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ArgumentTypeError(f"{what}: dtype must be floating, like jnp.float32, not {dtype}.")
    return canonical(dtype)


def after_cast(old: DType, new: DType, *, narrow: bool) -> DType:
    """The dtype that `dtype=new` gives a leaf. Without `narrow`, none that holds less."""
    can_change = is_floating(old) and is_complex(new) >= is_complex(old)
    return new if can_change and (narrow or widest([old, new]) == new) else old


def castable(source: DType, target: DType) -> bool:
    """Whether `source` may go where `target` is: float to float, complex to complex, or equal."""
    if is_floating(source) and is_floating(target):
        return is_complex(source) == is_complex(target)
    return bool(canonical(source) == canonical(target))


def holds(dtype: DType, number: complex) -> bool:
    """Whether a Python number can take `dtype`: rounded if that is floating, otherwise exactly."""
    if isinstance(number, bool):
        return bool(dtype == np.bool_)
    if is_floating(dtype):
        return not isinstance(number, complex) or is_complex(dtype)
    is_integer = isinstance(number, int) and jnp.issubdtype(dtype, jnp.integer)
    return bool(is_integer and jnp.iinfo(dtype).min <= number.real <= jnp.iinfo(dtype).max)


def is_numeric(dtype: DType) -> bool:
    """Whether a NumPy dtype is one of numbers or bools."""
    return dtype.kind not in "OUSMm" and dtype.type is not np.void
