"""The index of `take` and `put`: checked on the host where it can be, and else in the program."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from paramtree._base.arrays import AnyArray, Array, HostArray, Shape, array_argument
from paramtree._base.axes import SpecEntry, explicit_spec
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from paramtree._base.messages import count, shorten
from paramtree._base.tracing import is_tracer

IndexLike: TypeAlias = ArrayLike | slice | Sequence[ArrayLike]


class IndexType(NamedTuple):
    """What is known of an index while a program is traced."""

    shape: Shape
    spec: tuple[SpecEntry, ...]  # How it is split over Explicit axes.
    is_in_range: bool  # Then it is int32 too, and no entry is negative.
    is_distinct: bool


class Index(NamedTuple):
    values: AnyArray | np.int32
    type: IndexType


_ONE_MEMBER = IndexType((), (), is_in_range=True, is_distinct=True)


def read_index(what: str, index: IndexLike, n: int) -> Index:
    """The `index` argument of `what`, checked against a stack of `n` members."""
    if type(index) is int:
        if not -n <= index < n:
            raise _out_of_range(what, index, n)
        return Index(np.int32(index % n), _ONE_MEMBER)
    given = _from_slice(what, index, n) if isinstance(index, slice) else _as_integers(what, index)
    spec = explicit_spec(given) if isinstance(given, jax.Array) else (None,) * given.ndim
    if is_tracer(given):
        if given.size and not n:
            raise _out_of_range(what, "a traced one", n)
        return Index(given, IndexType(given.shape, spec, False, is_distinct=given.size < 2))
    values = _in_range(what, to_numpy(given), n)
    is_distinct = len(set(values.ravel().tolist())) == values.size
    return Index(values[()], IndexType(values.shape, spec, True, is_distinct))


def _from_slice(what: str, index: slice, n: int) -> HostArray:
    try:
        return np.arange(*index.indices(n))
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{what}: a slice needs plain ints, and a step that is not 0. For k members from a "
            "traced start, pass start + jnp.arange(k)."
        ) from None


def _as_integers(what: str, index: object) -> AnyArray:
    if isinstance(index, tuple):
        raise ArgumentTypeError(
            f"{what}: an index runs along the first axis alone, so it is no tuple. For several "
            "members, pass a list. For two leading axes, make a call for each."
        )
    given = array_argument(index)
    if not given.size and isinstance(index, Sequence):  # NumPy takes `[]` for floats.
        given = given.astype(int)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        remedy = " Convert it with .astype(int)." if is_floating(given.dtype) else ""
        if given.dtype == np.bool_:
            remedy = " To write by a mask, use pt.copy(when=). np.flatnonzero gives its ints."
        raise ArgumentTypeError(
            f"{what}: index is an int, a slice or an array of ints, not {shorten(repr(index))}."
            + remedy
        )
    return given


def _in_range(what: str, values: HostArray, n: int) -> HostArray:
    """A copy of `values` as int32, counted from the start."""
    if values.size:
        for extreme in (int(values.min()), int(values.max())):
            if not -n <= extreme < n:
                raise _out_of_range(what, extreme, n)
    values = values.astype(np.int32)
    values[values < 0] += n
    return values


def _out_of_range(what: str, index: object, n: int) -> OutOfRangeError:
    remedy = f"Pass one from {-n} to {n - 1}, or for a ring, index % {n}." if n else "It has none."
    return OutOfRangeError(
        f"{what}: the index {index} is out of range for a stack of {count(n, 'member')}. {remedy}"
    )


def positions(index: Array, kind: IndexType, n: int) -> Array:
    """`index` as int32, counted from the start. An entry that is out of range becomes -1 or `n`."""
    if kind.is_in_range:
        return index
    # It is clipped in its own dtype first, since a cast could wrap it into the range.
    limits = jnp.iinfo(index.dtype)
    low = np.asarray(max(-n - 1, limits.min), index.dtype)
    high = np.asarray(min(n, limits.max), index.dtype)
    clipped = lax.clamp(low, index.astype(index.dtype), high).astype(jnp.int32)
    return jnp.where(clipped < 0, clipped + n, clipped)
