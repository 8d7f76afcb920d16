"""New buffers with the values of old ones."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax.numpy as jnp

from paramtree._base.dtypes import Shape, cast
from paramtree._exec.job import Job
from paramtree._exec.operand import bare, whole
from paramtree._exec.runners import Columns
from paramtree._exec.steps import per_buffer
from paramtree._layout.layout import CACHE_SIZE, Buffers


def fresh(buffers: Sequence[Any], dtypes: Sequence[Any] | None = None, lead: Shape = ()) -> Buffers:
    """Copies of the JAX arrays `buffers`, where those are, in `dtypes` and with axes `lead`."""
    if not buffers:
        return ()
    dtypes = [None] * len(buffers) if dtypes is None else dtypes
    new: Buffers = _job(len(buffers), len(lead))([bare(buffers)], (), (tuple(dtypes), lead))[0]
    return new


@lru_cache(CACHE_SIZE)
def _job(n: int, ndim: int) -> Job:
    def body(written: Columns, read: Columns, extra: Any, static: Any) -> tuple[Columns, None]:
        dtypes, lead = static
        return per_buffer(_copy, [(dtype, lead) for dtype in dtypes], written, lead=ndim), None

    return Job("clone", body, [whole(["a leaf"] * n)], leaves=n, lead=ndim)


def _copy(mode: tuple[Any, Shape], position: Any, x: Any) -> tuple[Any]:
    dtype, lead = mode
    x = cast(x, x.dtype if dtype is None else dtype)
    return (jnp.broadcast_to(x, lead + x.shape).copy(),)
