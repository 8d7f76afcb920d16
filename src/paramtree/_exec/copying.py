"""Copying buffers where they are."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import PyTree, Shape, cast
from paramtree._base.dtypes import DType
from paramtree._exec.flat import Flat
from paramtree._exec.job import Job
from paramtree._exec.program import Columns
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout, layout_of_names
from paramtree._layout.picks import Picks


def copy_buffers(
    buffers: Sequence[jax.Array], dtypes: Sequence[DType | None] = (), *, lead: Shape = ()
) -> Buffers:
    """Copy `buffers` where they are, in `dtypes` and with the leading axes `lead`."""
    if not buffers:
        return ()
    job, layout = _copy_job(len(buffers), len(lead))
    new: Buffers = job([Flat(layout, tuple(buffers))], (), (tuple(dtypes), lead))[0]
    return new


def copy_passed_on(new: Buffers, old: Buffers) -> Buffers:
    """Copy those of `new` that are among `old`, or donating one tree would delete part of both."""
    if (given := set(map(id, old))).isdisjoint(map(id, new)):
        return new
    passed_on = Picks([i for i, buffer in enumerate(new) if id(buffer) in given], len(new))
    return passed_on.put(new, copy_buffers(passed_on.pick(new)))


@lru_cache(CACHE_SIZE)
def _copy_job(n: int, ndim: int) -> tuple[Job, Layout]:
    def body(written: Columns, read: Columns, traced: PyTree, static: Any) -> tuple[Columns, None]:
        (dtypes, lead), new = static, []
        for x, dtype in zip(written[0], dtypes or [None] * n, strict=True):
            x = cast(x, x.dtype if dtype is None else dtype)
            new.append(jnp.broadcast_to(x, lead + x.shape).copy())
        return [tuple(new)], None

    layout = layout_of_names(["a leaf"] * n)
    return Job("clone", body, [Cover(layout)], lead=ndim), layout
