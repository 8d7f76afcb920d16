"""Casts to a dtype of less range. Outside a trace, one that would overflow raises first."""

import operator
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, to_host
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import DType, canonical, castable, is_floating, widen
from paramtree._base.sums import any_true, coalesce
from paramtree._base.tracing import tracing
from paramtree._exec.device_sets import present
from paramtree._exec.flat import Flat, Types
from paramtree._exec.job import Job
from paramtree._exec.program import Columns
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Cover, Layout, layout_of_names
from paramtree._layout.masks import Mask, both
from paramtree._layout.selectors import Where, resolve


def needs_check(source: Flat[Any], target: Flat[Any]) -> bool:
    """Whether `target` has a dtype of less range than one of `source`, outside a trace."""
    into = target.dtypes or target.read_dtypes()
    if not _may_overflow(_FLOAT64 if jax.enable_x64.value else _FLOAT32, into) or tracing():
        return False
    return _may_overflow(source.dtypes or source.read_dtypes(), into)


def check_overflow(
    what: str, source: Flat[Any], target: Flat[Any], where: "Where | None" = None
) -> None:
    """Raise if a selected leaf of `target` cannot hold the values at its path in `source`."""
    if not needs_check(source, target):
        return
    types = (tree.types or tree.read_types() for tree in (source, target))
    job, wanted = _plan(
        what, source.layout, target.layout, resolve(target.layout, where, what), *types
    )
    if wanted and job([source])[0][""]:
        leaves = source.by_path()
        for path, dtype in wanted.items():
            to_host(path, to_numpy(leaves[path]), dtype, copy=False)  # It names the value.


def check_casts(
    what: str, source: Flat[Any], dtypes: Sequence[DType], where: "Where | None" = None
) -> None:
    """`check_overflow`, for a new dtype for each buffer."""
    target = Flat[Any](source.layout, tuple(map(_blank, dtypes)))
    check_overflow(what, source, target, where)


def check_cast(what: str, path: str, x: Array, dtype: DType) -> None:
    if x.dtype != dtype:
        check_casts(what, Flat(layout_of_names([path]), (x,)), [dtype])


_FLOAT32, _FLOAT64 = frozenset([jnp.dtype(jnp.float32)]), frozenset([jnp.dtype(jnp.float64)])


@lru_cache(CACHE_SIZE)
def _blank(dtype: DType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


@lru_cache(CACHE_SIZE)
def _may_overflow(old: frozenset[DType], new: frozenset[DType]) -> bool:
    return any(_loses_range(a, b) for a in old for b in new)


def _loses_range(old: DType, new: DType) -> bool:
    return is_floating(old) and is_floating(new) and _largest(new) < _largest(old)


def _largest(dtype: DType) -> float:
    return float(jnp.finfo(dtype).max)


@lru_cache(CACHE_SIZE)
def _plan(
    what: str, source: Layout, target: Layout, mask: Mask, *types: Types
) -> tuple[Job, dict[str, DType]]:
    """A job that says whether any value is out of range, and the new dtypes that might not do."""
    old, new = (
        {path: found.each[place[0]][1] for path, place in zip(tree.paths, tree.places, strict=True)}
        for tree, found in zip((source, target), types, strict=True)
    )
    wanted = {
        path: canonical(new[path])
        for path in target.subset(mask).paths
        if path in old and castable(old[path], new[path]) and _loses_range(old[path], new[path])
    }
    cover = Cover(source, bytes(path in wanted for path in source.paths))
    layout = cover.layout

    def body(_: Columns, read: Columns, *unused: Any) -> tuple[Columns, Any]:
        found = []
        for dtype in dict.fromkeys(wanted.values()):
            chosen = bytes(path in wanted and wanted[path] == dtype for path in layout.paths)
            if (part := layout.subset(both(chosen, present(layout, read[0])))).paths:
                (arrays,) = coalesce(0, regroup(part, (layout, read[0])))
                found += [_is_beyond(x.astype(widen(x.dtype)), _largest(dtype)) for x in arrays]
        return [], {"": reduce(operator.or_, found)}

    return Job(what, body, [], [cover], merge=jnp.logical_or), wanted


def _is_beyond(x: Array, limit: float) -> Array:
    return any_true(jnp.isfinite(x) & (jnp.abs(x) > limit))
