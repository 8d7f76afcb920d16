"""Sums over all elements of many arrays, for each index along their first `batch_ndim` axes."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from paramtree._base.arrays import Array
from paramtree._base.axes import on_mesh, split_like
from paramtree._base.dtypes import DType, widest

# Up to this size, copying an array costs less than giving it a kernel of its own.
_MAX_JOINED = 2**14


def sum_all(batch_ndim: int, arrays: Sequence[Array]) -> Array:
    dtype = widest(x.dtype for x in arrays)
    first, *rest = (jnp.sum(x, range(batch_ndim, x.ndim)).astype(dtype) for x in arrays)
    return sum((split_like(x, first) for x in rest), first)


def any_true(flags: Array) -> Array:
    # XLA's CPU backend reduces bytes faster than bools.
    return flags.astype(jnp.int8).max(initial=0) > 0


def coalesce(batch_ndim: int, *columns: Sequence[Array]) -> list[list[Array]]:
    """The same elements with the small arrays joined, alike in each column.

    Arrays on a mesh stay apart, since joining would gather them.
    """
    rows: list[Sequence[Array]] = []
    small: dict[tuple[DType, ...], list[list[Array]]] = {}
    for row in zip(*columns, strict=True):
        first = row[0]
        if first.size > _MAX_JOINED or any(map(on_mesh, row)):
            rows.append(row)
        else:
            shape = (*first.shape[:batch_ndim], math.prod(first.shape[batch_ndim:]))
            dtypes = tuple(x.dtype for x in row)
            small.setdefault(dtypes, []).append([x.reshape(shape) for x in row])
    for group in small.values():
        rows.append([jnp.concatenate(parts, axis=-1) for parts in zip(*group, strict=True)])
    return list(map(list, zip(*rows, strict=True)))
