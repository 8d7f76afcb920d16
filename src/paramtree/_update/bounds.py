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
from paramtree._update.limits import HIGH, LOW, fit_limit, fit_on_host

T = TypeVar("T")


Bound = tuple[Any, Any] | Callable[[jax.Array], jax.Array]
_SIDES = (LOW, HIGH)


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
    flat, (selectors, bounds) = flatten(tree), read_bounds(rules, "project")
    masks = first_matches(flat.layout, selectors, "project")[:-1]
    return flat.rebuild(apply_bounds(flat.source, masks, bounds))


def violations(tree: PyTree, rules: Mapping[Any, Bound]) -> dict[str, jax.Array]:
    """For each leaf that has a rule, the most that `project` would move one of its elements.

    That is 0 for a leaf within its bounds, and NaN for one that holds NaN.
    """
    flat, (selectors, bounds) = flatten(tree).on_device(), read_bounds(rules, "violations")
    *masks, rest = first_matches(flat.layout, selectors, "violations")
    after = flat.with_buffers(apply_bounds(flat.source, masks, bounds))
    excess = _excess_job(flat.layout, complement(rest))([flat, after])
    return {path: excess[path] for path in compress(flat.layout.paths, complement(rest))}


@lru_cache(CACHE_SIZE)
def _excess_job(layout: Layout, mask: Mask) -> ReductionJob:
    cover = Cover(layout, mask)
    mask = cover.layout.paths_in(layout.subset(mask))

    def body(read: Columns, static: None) -> dict[str, jax.Array]:
        ruled = cover.layout.unpacked().subset(both(mask, present(cover.layout, read[0])))
        before, after = (regroup(ruled, (cover.layout, buffers)) for buffers in read)
        excess = map(_excess, before, map(split_like, after, before))
        return dict(zip(ruled.paths, excess, strict=True))

    return ReductionJob("violations", body, [cover, cover], merge=jnp.maximum)


def _excess(before: jax.Array, after: jax.Array) -> jax.Array:
    if jnp.issubdtype(before.dtype, jnp.integer):
        # Subtracted first, since floats cannot tell large integers apart, and without a sign,
        # so that no distance overflows.
        unsigned = jnp.dtype(f"uint{8 * before.dtype.itemsize}")
        ends = jnp.maximum(before, after), jnp.minimum(before, after)
        distance = (ends[0].astype(unsigned) - ends[1].astype(unsigned)).astype(float)
    else:
        dtype = widen(before.dtype) if is_floating(before.dtype) else float
        distance = jnp.abs(before.astype(dtype) - after.astype(dtype))
    return jnp.max(jnp.where(before == after, 0, distance), initial=0)


def read_bounds(
    rules: Mapping[Any, Bound], what: str
) -> tuple[tuple[Selector, ...], tuple[Bound, ...]]:
    selectors, bounds = rule_table(rules, what)
    for selector, bound in zip(selectors, bounds, strict=True):
        if callable(bound):
            continue
        rule = f"{what}: the rule for {shorten(repr(selector))}"
        is_pair = isinstance(bound, (tuple, list)) and len(bound) == 2
        if not is_pair or not all(b is None or isinstance(b, (*ARRAYS, *NUMBERS)) for b in bound):
            raise ArgumentTypeError(
                f"{rule} is {shorten(repr(bound))}. Give (low, high), with None for an open side, "
                "or a function of the leaf."
            )
        if not any(b is None or is_tracer(b) for b in bound) and not np.all(np.less_equal(*bound)):
            raise ArgumentError(
                f"{rule} has low above high, or a NaN: {shorten(bound)}. The order is (low, high)."
            )
    return selectors, bounds


def apply_bounds(tree: Source, masks: Sequence[Mask], bounds: Sequence[Bound]) -> Buffers:
    """The buffers of `tree` with each of the disjoint `masks` within its bound."""
    layout, buffers = tree
    # Scalar bounds are elementwise, and so run on whole buffers. The rest need single leaves.
    is_scalar = [not callable(bound) and not any(map(shape_of, bound)) for bound in bounds]
    if any(is_scalar):
        scalar_masks = tuple(compress(masks, is_scalar))
        dtypes = [dtype for _, dtype in layout.describe(buffers)]
        limits = tuple(
            limit
            for mask, bound in zip(scalar_masks, compress(bounds, is_scalar), strict=True)
            for limit in _for_dtypes(bound, set(compress(dtypes, mask)))
        )
        job = update_job(_Clip("project"), scalar_masks, layout)
        buffers, _ = job(bare(layout, buffers), scalars=limits)
    sources = []
    for mask, bound, done in zip(masks, bounds, is_scalar, strict=True):
        if not done:
            part = layout.unpacked().subset(mask)
            leaves = regroup(part, (layout, on_device(layout.buffer_names, buffers)))
            new = [_bound_in_place(p, x, bound) for p, x in zip(part.paths, leaves, strict=True)]
            sources.append((part, new))
    return regroup(layout, *sources, (layout, buffers))


def _bound_in_place(path: str, x: Array, bound: Bound) -> Any:
    """A user's function runs in no job, so its result is brought to where `x` is."""
    if tracing():
        return to_memory_of(_bound_leaf(path, to_device_memory(x), bound), x)
    new = keep_on(x.sharding, _bound_leaf)(path, to_device_memory(x), bound)
    return put(new, x.sharding) if x.committed else new


def _bound_leaf(path: str, x: Array, bound: Bound) -> Any:
    if callable(bound):
        new = as_array(path, bound(x))
        if new.shape == x.shape and castable(new.dtype, x.dtype):
            return cast(new, x.dtype)
        got = f"its function returns {jax.typeof(new)}"
    else:
        _check_ordered(path, x.dtype)
        if all(shape_of(limit) in ((), x.shape) for limit in bound):
            return _clip(x, *fit_on_host(bound, x.dtype))
        got = f"its bounds have shapes {shape_of(bound[0])} and {shape_of(bound[1])}"
    raise StructureError(
        f"project: '{shorten(path)}' is {jax.typeof(x)}, but {got}. A rule keeps "
        "shape and dtype. Give bounds that shape with jnp.broadcast_to, or map over a population "
        "with jax.vmap."
    )


def _for_dtypes(bound: Any, dtypes: Iterable[Any]) -> list[Any]:
    """The two limits of `bound`. One from the host becomes a dict, with a value for each dtype."""
    ordered = (canonical(dtype) for dtype in dtypes if dtype is not None and _is_ordered(dtype))
    fitted = {dtype.name: fit_on_host(bound, dtype) for dtype in ordered}
    return [
        limit
        if limit is None or isinstance(limit, jax.Array)
        else {name: pair[side] for name, pair in fitted.items()}
        for side, limit in enumerate(bound)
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
def _clip(x: Array, low: Any, high: Any) -> Array:
    for limit, side, outside in zip((low, high), _SIDES, (jnp.less, jnp.greater), strict=True):
        if limit is not None:
            value = limit[x.dtype.name] if isinstance(limit, dict) else limit
            edge = fit_limit(value, x.dtype, side)
            edge = split_like(edge, x) if shape_of(edge) else edge
            x = jnp.where(outside(x, edge), edge, x)
    return x


class _Clip(Update):
    def check(self, layout: Layout, modes: list[int], old: Buffers) -> None:
        for group, x in zip(layout.groups, old, strict=True):
            _check_ordered(layout.paths[group[0]], x.dtype)

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        low, high = operands[2 * mode : 2 * mode + 2]
        return _clip(old, low, high)
