"""Casts to a dtype of less range. Outside a trace, one that would overflow raises first."""

import operator
from collections.abc import Sequence
from functools import lru_cache, reduce

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, to_host
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import DType, canonical, castable, is_floating, widen
from paramtree._base.sums import any_true, coalesce
from paramtree._base.tracing import tracing
from paramtree._exec.device_sets import present
from paramtree._exec.flat import AnyFlat, Types, bare
from paramtree._exec.jobs import ReductionJob
from paramtree._exec.program import Columns
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Cover, Layout, layout_of_names
from paramtree._layout.masks import Mask, both
from paramtree._layout.scopes import SAME_PATHS, Scopes
from paramtree._layout.selectors import Where, resolve

_FLOAT32 = frozenset([jnp.dtype(jnp.float32)])
_FLOAT64 = frozenset([jnp.dtype(jnp.float64)])


def needs_check(source: AnyFlat, target: AnyFlat) -> bool:
    """Whether values may overflow, and can be looked at. In a trace they cannot."""
    return may_overflow(source, target) and not tracing()


def may_overflow(source: AnyFlat, target: AnyFlat) -> bool:
    """Whether `target` has a dtype of less range than one of `source`."""
    # Most targets hold any float that JAX has, and then the source's dtypes need not be read.
    widest = _FLOAT64 if jax.enable_x64.value else _FLOAT32
    into = target.dtypes()
    return _any_loses_range(widest, into) and _any_loses_range(source.dtypes(), into)


def check_overflow(
    what: str,
    source: AnyFlat,
    target: AnyFlat,
    where: "Where | None" = None,
    scopes: Scopes = SAME_PATHS,
) -> None:
    """Raise if a selected leaf of `target` cannot hold the values of its partner in `source`."""
    if not needs_check(source, target):
        return
    mask = resolve(target.layout, where, what)
    job, narrowed = _plan(
        what, source.layout, source.types(), target.layout, target.types(), mask, scopes
    )
    if narrowed and job([source])["overflows"]:
        leaves = source.by_path()
        for path, dtype in narrowed.items():
            to_host(path, to_numpy(leaves[path]), dtype, copy=False)  # Its error names the value.


def check_casts(
    what: str, source: AnyFlat, dtypes: Sequence[DType], where: "Where | None" = None
) -> None:
    """`check_overflow`, for a new dtype for each buffer."""
    check_overflow(what, source, bare(source.layout, map(_blank, dtypes)), where)


def check_cast(what: str, path: str, x: Array, dtype: DType) -> None:
    if x.dtype != dtype:
        check_casts(what, bare(layout_of_names([path]), [x]), [dtype])


@lru_cache(CACHE_SIZE)
def _blank(dtype: DType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), dtype)


@lru_cache(CACHE_SIZE)
def _any_loses_range(old: frozenset[DType], new: frozenset[DType]) -> bool:
    return any(_loses_range(a, b) for a in old for b in new)


def _loses_range(old: DType, new: DType) -> bool:
    return is_floating(old) and is_floating(new) and _largest(new) < _largest(old)


def _largest(dtype: DType) -> float:
    return float(jnp.finfo(dtype).max)


@lru_cache(CACHE_SIZE)
def _plan(
    what: str,
    source: Layout,
    source_types: Types,
    target: Layout,
    target_types: Types,
    mask: Mask,
    scopes: Scopes,
) -> tuple[ReductionJob, dict[str, DType]]:
    """A job that says whether any value is out of range, and each new dtype that has less range."""
    old = _dtypes_by_path(source, source_types)
    new = _dtypes_by_path(target, target_types)
    narrowed: dict[str, DType] = {}  # By the source's paths.
    for path in target.subset(mask).paths:
        partner = scopes.partner(path)
        if partner in old and castable(old[partner], new[path]):
            least = narrowed.get(partner, old[partner])  # One leaf may go to several scopes.
            if _loses_range(least, new[path]):
                narrowed[partner] = canonical(new[path])
    cover = Cover(source, bytes(path in narrowed for path in source.paths))
    layout = cover.layout

    def body(read: Columns, static: None) -> dict[str, Array]:
        (buffers,) = read
        found = []
        for dtype in dict.fromkeys(narrowed.values()):
            chosen = bytes(path in narrowed and narrowed[path] == dtype for path in layout.paths)
            part = layout.subset(both(chosen, present(layout, buffers)))
            if part.paths:
                (arrays,) = coalesce(0, regroup(part, (layout, buffers)))
                found += [_is_beyond(x.astype(widen(x.dtype)), _largest(dtype)) for x in arrays]
        return {"overflows": reduce(operator.or_, found)}

    return ReductionJob(what, body, [cover], jnp.logical_or), narrowed


def _dtypes_by_path(layout: Layout, types: Types) -> dict[str, DType]:
    pairs = zip(layout.paths, layout.places, strict=True)
    return {path: types.each[place.buffer].dtype for path, place in pairs}


def _is_beyond(x: Array, limit: float) -> Array:
    return any_true(jnp.isfinite(x) & (jnp.abs(x) > limit))
