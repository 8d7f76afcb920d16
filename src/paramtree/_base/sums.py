"""Sums over all elements of many arrays, for each index along their first `batch_ndim` axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from paramtree._base.arrays import Array
from paramtree._base.axes import on_mesh, split_like
from paramtree._base.dtypes import widest

# Up to this size, copying an array costs less than giving it a kernel of its own.
_MAX_JOINED = 2**14


def sum_all(batch_ndim: int, arrays: Sequence[Array]) -> Any:
    dtype = widest(x.dtype for x in arrays)
    first, *rest = (jnp.sum(x, range(batch_ndim, x.ndim)).astype(dtype) for x in arrays)
    return sum((split_like(x, first) for x in rest), first)


def any_true(flags: Array) -> Array:
    # XLA's CPU backend reduces bytes faster than bools.
    return flags.astype(jnp.int8).max(initial=0) > 0


def coalesce(batch_ndim: int, *columns: Sequence[Any]) -> list[list[Any]]:
    """The same elements with the small arrays joined, alike in each column.

    Arrays on a mesh stay apart, since joining would gather them.
    """
    rows, small = [], dict[Any, list[Any]]()
    for row in zip(*columns, strict=True):
        if row[0].size > _MAX_JOINED or any(map(on_mesh, row)):
            rows.append(row)
        else:
            shape = *row[0].shape[:batch_ndim], math.prod(row[0].shape[batch_ndim:])
            small.setdefault(tuple(x.dtype for x in row), []).append(
                [x.reshape(shape) for x in row]
            )
    for group in small.values():
        rows.append(tuple(jnp.concatenate(parts, axis=-1) for parts in zip(*group, strict=True)))
    return list(map(list, zip(*rows, strict=True)))
