"""Keeping leaves within bounds: `project` and `violations`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._tree.devices import is_tracer
from paramtree._tree.dtypes import (
    ARRAYS,
    NUMBERS,
    cast,
    castable,
    is_floating,
    is_narrow,
    shape_of,
    wide,
)
from paramtree._tree.errors import ArgumentError, ArgumentTypeError, StructureError, shorten
from paramtree._tree.flat import Flat, flatten
from paramtree._tree.layout import Buffers, Layout, Mask, subset
from paramtree._tree.regroup import regroup
from paramtree._tree.selectors import Selector, first_matches, rule_table
from paramtree._update.rewrite import Update, plan
from paramtree._update.rounding import round_to

T = TypeVar("T")
Bound = tuple[Any, Any] | Callable[[jax.Array], jax.Array]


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
    result: T = flat.rebuild(bounded(flat, masks, bounds))
    return result


def violations(tree: Any, rules: Mapping[Any, Bound]) -> dict[str, jax.Array]:
    """For each leaf that has a rule, the most that `project` would move one of its elements.

    That is 0 for a leaf within its bounds, and NaN for one that holds NaN.
    """
    flat, (selectors, bounds) = flatten(tree).on_device(), read_bounds(rules, "violations")
    *masks, rest = first_matches(flat.layout, selectors, "violations")
    ruled = subset(flat.layout.unpacked(), bytes(not left for left in rest))
    before, after = (
        regroup(ruled, flat.source),
        regroup(ruled, (flat.layout, bounded(flat, masks, bounds))),
    )
    return dict(zip(ruled.paths, map(_excess, before, after), strict=True))


@jax.jit
def _excess(before: Any, after: Any) -> Any:
    dtype = wide(before.dtype) if is_floating(before.dtype) else float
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
                f"{rule} has low above high: {shorten(bound)}. The order is (low, high)."
            )
    return selectors, bounds


def bounded(flat: Flat, masks: Sequence[Mask], bounds: Sequence[Bound]) -> Buffers:
    """The buffers of `flat` with each of the disjoint `masks` within its bound."""
    # Scalar bounds are elementwise, and so run on whole buffers. The rest need single leaves.
    scalar = [not callable(bound) and not any(map(shape_of, bound)) for bound in bounds]
    if any(scalar):
        limits = tuple(limit for bound in compress(bounds, scalar) for limit in bound)  # type: ignore[union-attr]
        clip = plan(_CLIP, flat.layout, flat.layout, tuple(compress(masks, scalar)), True)
        clipped, _ = clip(flat, flat, limits)
        flat = flat.holding(clipped)
    sources = []
    for mask, bound, done in zip(masks, bounds, scalar, strict=True):
        if not done:
            part = subset(flat.layout.unpacked(), mask)
            leaves = regroup(part, flat.on_device().source)
            sources.append(
                (part, [_bound_leaf(p, x, bound) for p, x in zip(part.paths, leaves, strict=True)])
            )
    return regroup(flat.layout, *sources, flat.source)


def _bound_leaf(path: str, x: Any, bound: Bound) -> Any:
    if callable(bound):
        new = jnp.asarray(bound(x))
        if new.shape == x.shape and castable(new.dtype, x.dtype):
            return cast(new, x.dtype)
        got = f"its function returns {jax.typeof(new)}"
    else:
        _check_ordered(path, x.dtype)
        if all(shape_of(limit) in ((), x.shape) for limit in bound):
            return _clip(x, *bound)
        got = f"its bounds have shapes {shape_of(bound[0])} and {shape_of(bound[1])}"
    raise StructureError(
        f"project: '{shorten(path)}' is {jax.typeof(x)}, but {got}. A rule keeps "
        "shape and dtype. For a population, use jax.vmap."
    )


def _check_ordered(path: str, dtype: Any) -> None:
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        raise ArgumentTypeError(
            f"project: '{shorten(path)}' is {dtype}, which has no order for (low, high). "
            "Leave it out of the selector, or give it a function."
        )


def _clip(x: Any, low: Any, high: Any) -> Any:
    # A bound that an integer or a 16-bit float cannot hold moves inwards.
    for limit, outside, inwards in ((low, jnp.less, jnp.ceil), (high, jnp.greater, jnp.floor)):
        if limit is not None:
            edge = jnp.asarray(limit, wide(x.dtype)) if is_floating(x.dtype) else inwards(limit)
            if is_narrow(x.dtype):
                edge = round_to(edge, x.dtype, inwards).astype(x.dtype)
            x = jnp.where(outside(x, edge), edge.astype(x.dtype), x)
    return x


class _Clip(Update):
    def check(self, layout: Layout, modes: list[int], old: Buffers) -> None:
        for group, x in zip(layout.groups, old, strict=True):
            _check_ordered(layout.paths[group[0]], x.dtype)

    def __call__(self, mode: int, old: Any, new: Any, position: Any, *values: Any) -> Any:
        return _clip(old, *values[2 * mode : 2 * mode + 2])


_CLIP = _Clip("project")
