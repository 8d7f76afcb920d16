"""Keeping leaves within bounds: `project` and `violations`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import ARRAYS, NUMBERS, Array, PyTree, as_array, cast, shape_of
from paramtree._base.axes import split_like
from paramtree._base.devices import keep_on, put
from paramtree._base.dtypes import DType, canonical, castable, is_floating, widen
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import shorten
from paramtree._base.offload import to_device_memory, to_memory_of
from paramtree._base.tracing import is_tracer, tracing
from paramtree._exec.device_sets import present
from paramtree._exec.flat import bare
from paramtree._exec.guards import on_device
from paramtree._exec.jobs import ReductionJob
from paramtree._exec.program import Columns
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout
from paramtree._layout.masks import Mask, both, complement
from paramtree._layout.selectors import Selector, first_matches, rule_table
from paramtree._tree.flatten import flatten
from paramtree._update.elementwise import Update, update_job
from paramtree._update.limits import HIGH, LOW, Interval, Limit, fit_limit, fit_on_host

T = TypeVar("T")
Bound = Interval | Callable[[jax.Array], jax.Array]
# A limit as `_clip` takes it. One from the host is a dict, with a value for each dtype by its name.
_Fitted = Limit | dict[str, Limit]


def project(tree: T, rules: Mapping[Any, Bound]) -> T:
    """`tree` with the leaves that `rules` select brought within their bounds.

    Args:
        tree: Any pytree.
        rules: From selector to `(low, high)`, either of which may be `None`, or to a function from
            a leaf to the nearest allowed one. A bound is a scalar or has the leaf's shape.

    Examples:
        >>> float(pt.project({"leak_rate": 1.5}, {"leak_rate": (0, 1)})["leak_rate"])
        1.0
    """
    flat = flatten(tree)
    selectors, bounds = read_bounds(rules, "project")
    *masks, _ = first_matches(flat.layout, selectors, "project")
    return flat.rebuild(apply_bounds(flat.source, masks, bounds))


def violations(tree: PyTree, rules: Mapping[Any, Bound]) -> dict[str, jax.Array]:
    """For each leaf that has a rule, the most that `project` would move one of its elements.

    That is 0 for a leaf within its bounds, and NaN for one that holds NaN.
    """
    flat = flatten(tree).on_device()
    selectors, bounds = read_bounds(rules, "violations")
    *masks, rest = first_matches(flat.layout, selectors, "violations")
    after = flat.with_buffers(apply_bounds(flat.source, masks, bounds))
    ruled = complement(rest)
    excess = _excess_job(flat.layout, ruled)([flat, after])
    return {path: excess[path] for path in compress(flat.layout.paths, ruled)}


@lru_cache(CACHE_SIZE)
def _excess_job(layout: Layout, mask: Mask) -> ReductionJob:
    cover = Cover(layout, mask)
    mask = cover.layout.paths_in(layout.subset(mask))

    def body(read: Columns, static: None) -> dict[str, jax.Array]:
        old, new = read
        ruled = cover.layout.unpacked().subset(both(mask, present(cover.layout, old)))
        before = regroup(ruled, Source(cover.layout, old))
        after = regroup(ruled, Source(cover.layout, new))
        excess = map(_excess, before, map(split_like, after, before))
        return dict(zip(ruled.paths, excess, strict=True))

    return ReductionJob("violations", body, [cover, cover], merge=jnp.maximum)


def _excess(before: jax.Array, after: jax.Array) -> jax.Array:
    if jnp.issubdtype(before.dtype, jnp.integer):
        # Floats cannot tell large integers apart, so these are subtracted as integers. A signed
        # difference could overflow, so they are unsigned.
        unsigned = jnp.dtype(f"uint{8 * before.dtype.itemsize}")
        larger = jnp.maximum(before, after).astype(unsigned)
        smaller = jnp.minimum(before, after).astype(unsigned)
        distance = (larger - smaller).astype(float)
    else:
        dtype = widen(before.dtype) if is_floating(before.dtype) else float
        distance = jnp.abs(before.astype(dtype) - after.astype(dtype))
    # An infinity that stays would otherwise count as inf - inf, which is NaN.
    return jnp.max(jnp.where(before == after, 0, distance), initial=0)


def read_bounds(
    rules: Mapping[Any, Bound], what: str
) -> tuple[tuple[Selector, ...], tuple[Bound, ...]]:
    selectors, bounds = rule_table(rules, what)
    for selector, bound in zip(selectors, bounds, strict=True):
        if not callable(bound):
            _check_interval(what, selector, bound)
    return selectors, bounds


def _check_interval(what: str, selector: Selector, bound: Interval) -> None:
    def rule() -> str:
        return f"{what}: the rule for {shorten(repr(selector))}"

    is_pair = isinstance(bound, (tuple, list)) and len(bound) == 2
    if not is_pair or not all(x is None or isinstance(x, (*ARRAYS, *NUMBERS)) for x in bound):
        raise ArgumentTypeError(
            f"{rule()} is {shorten(repr(bound))}. Give (low, high), with None for an open side, "
            "or a function of the leaf."
        )
    low, high = bound
    if low is None or high is None or is_tracer(low) or is_tracer(high):
        return
    if not np.all(np.less_equal(low, high)):
        raise ArgumentError(
            f"{rule()} has low above high, or a NaN: {shorten(bound)}. The order is (low, high)."
        )


def apply_bounds(tree: Source, masks: Sequence[Mask], bounds: Sequence[Bound]) -> Buffers:
    """The buffers of `tree` with each of the disjoint `masks` within its bound."""
    layout, buffers = tree
    # Scalar bounds are elementwise, and so run on whole buffers. The rest need single leaves.
    on_buffers: list[tuple[Mask, Interval]] = []
    on_leaves: list[tuple[Mask, Bound]] = []
    for mask, bound in zip(masks, bounds, strict=True):
        if callable(bound) or any(map(shape_of, bound)):
            on_leaves.append((mask, bound))
        else:
            on_buffers.append((mask, bound))
    if on_buffers:
        buffers = _clip_buffers(Source(layout, buffers), on_buffers)
    if not on_leaves:
        return tuple(buffers)

    on_devices = Source(layout, on_device(layout.buffer_names, buffers))
    bounded = []
    for mask, bound in on_leaves:
        part = layout.unpacked().subset(mask)
        leaves = zip(part.paths, regroup(part, on_devices), strict=True)
        bounded.append(Source(part, [_bound_in_place(path, x, bound) for path, x in leaves]))
    return regroup(layout, *bounded, Source(layout, buffers))


def _clip_buffers(tree: Source, rules: Sequence[tuple[Mask, Interval]]) -> Buffers:
    dtypes = [dtype for _, dtype in tree.layout.describe(tree.buffers)]
    limits: list[_Fitted] = []
    for mask, bound in rules:
        limits += _for_dtypes(bound, set(compress(dtypes, mask)))
    job = update_job(_Clip("project"), tuple(mask for mask, _ in rules), tree.layout)
    buffers, _ = job(bare(tree.layout, tree.buffers), scalars=tuple(limits))
    return buffers


def _bound_in_place(path: str, x: Array, bound: Bound) -> Array:
    """Bound `x`, and bring the result to where `x` is. A user's function may leave it anywhere."""
    if tracing():
        return to_memory_of(_bound_leaf(path, to_device_memory(x), bound), x)
    new = keep_on(x.sharding, _bound_leaf)(path, to_device_memory(x), bound)
    return put(new, x.sharding) if x.committed else new


def _bound_leaf(path: str, x: Array, bound: Bound) -> Array:
    if callable(bound):
        new = as_array(path, bound(x))
        if new.shape != x.shape or not castable(new.dtype, x.dtype):
            raise _misfit(path, x, f"its function returns {jax.typeof(new)}")
        return cast(new, x.dtype)
    _check_ordered(path, x.dtype)
    low_shape, high_shape = map(shape_of, bound)
    if low_shape not in ((), x.shape) or high_shape not in ((), x.shape):
        raise _misfit(path, x, f"its bounds have shapes {low_shape} and {high_shape}")
    clipped: Array = _clip(x, *fit_on_host(bound, x.dtype))
    return clipped


def _misfit(path: str, x: Array, problem: str) -> StructureError:
    return StructureError(
        f"project: '{shorten(path)}' is {jax.typeof(x)}, but {problem}. A rule keeps "
        "shape and dtype. Give bounds that shape with jnp.broadcast_to, or map over a population "
        "with jax.vmap."
    )


def _for_dtypes(bound: Interval, dtypes: Iterable[DType | None]) -> list[_Fitted]:
    """The two limits of `bound`, for leaves of `dtypes`."""
    lows = {}
    highs = {}
    for dtype in dtypes:
        if dtype is not None and _is_ordered(dtype):  # The job raises for any other, by its path.
            name = canonical(dtype).name
            lows[name], highs[name] = fit_on_host(bound, canonical(dtype))
    return [
        limit if limit is None or isinstance(limit, jax.Array) else by_dtype
        for limit, by_dtype in zip(bound, (lows, highs), strict=True)
    ]


def _is_ordered(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer))


def _check_ordered(path: str, dtype: DType) -> None:
    if not _is_ordered(dtype):
        raise ArgumentTypeError(
            f"project: '{shorten(path)}' is {dtype}, which has no order for (low, high). "
            "Leave it out of the selector, or give it a function."
        )


@jax.jit
def _clip(x: Array, low: _Fitted, high: _Fitted) -> Array:
    if low is not None:
        edge = _edge(low, x, LOW)
        x = jnp.where(x < edge, edge, x)
    if high is not None:
        edge = _edge(high, x, HIGH)
        x = jnp.where(x > edge, edge, x)
    return x


def _edge(limit: _Fitted, x: Array, side: str) -> Array:
    """`limit` in the dtype of `x`, and split over devices as `x` is."""
    value = limit[x.dtype.name] if isinstance(limit, dict) else limit
    assert value is not None
    edge = fit_limit(value, x.dtype, side)
    return split_like(edge, x) if edge.shape else edge


class _Clip(Update):
    """Its operands are the low and the high limit of each mask in turn."""

    def check(self, layout: Layout, modes: list[int], old: Buffers, *scalars: object) -> None:
        for (first_member, *_), x in zip(layout.groups, old, strict=True):
            _check_ordered(layout.paths[first_member], x.dtype)

    def apply(self, mode: int, position: int, old: Array, *operands: _Fitted) -> Array:
        low, high = operands[2 * mode : 2 * mode + 2]
        clipped: Array = _clip(old, low, high)
        return clipped
