"""Copying buffers where they are."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp

from paramtree._base.arrays import Array, Shape, cast
from paramtree._base.dtypes import DType
from paramtree._base.shardings import adding_axes
from paramtree._exec.flat import bare
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.program import Columns, Scalars
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout, layout_of_names
from paramtree._layout.picks import Picks


class _Changes(NamedTuple):
    dtypes: tuple[DType, ...]  # One for each buffer, or none to keep them all.
    lead: Shape


def copy_buffers(
    buffers: Sequence[Array], dtypes: Sequence[DType] = (), *, lead: Shape = ()
) -> Buffers:
    """Copy `buffers` where they are, in `dtypes` and with the leading axes `lead`."""
    if not buffers:
        return ()
    job, layout = _copy_job(len(buffers), len(lead))
    new, _ = job(bare(layout, buffers), static=_Changes(tuple(dtypes), lead))
    return new


def copy_passed_on(new: Buffers, old: Buffers) -> Buffers:
    """Copy those of `new` that are among `old`, or donating one tree would delete part of both."""
    given = set(map(id, old))
    if given.isdisjoint(map(id, new)):
        return new
    passed_on = Picks([i for i, buffer in enumerate(new) if id(buffer) in given], len(new))
    return passed_on.put(new, copy_buffers(passed_on.pick(new)))


@lru_cache(CACHE_SIZE)
def _copy_job(n: int, ndim: int) -> tuple[UpdateJob, Layout]:
    layout = layout_of_names(["a leaf"] * n)
    return UpdateJob("clone", _copy, Cover(layout), resplit=adding_axes(ndim)), layout


def _copy(
    old: Buffers, sources: Columns, scalars: Scalars, changes: _Changes
) -> tuple[Buffers, None]:
    dtypes = changes.dtypes or [x.dtype for x in old]
    converted = map(cast, old, dtypes)
    return tuple(jnp.broadcast_to(x, changes.lead + x.shape).copy() for x in converted), None
