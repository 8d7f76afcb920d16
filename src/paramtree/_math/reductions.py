"""`dot` and `norm`: numbers from whole trees."""

import math
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import NamedTuple, overload

import jax
import jax.numpy as jnp

from paramtree._base.arrays import PyTree
from paramtree._base.axes import split_like
from paramtree._base.dtypes import widen, widest
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._base.norms import Groups, largest_magnitudes, norms, sums_of_magnitudes
from paramtree._base.paths import check_depth, segments
from paramtree._base.sums import coalesce, sum_all
from paramtree._exec.device_sets import Merge
from paramtree._exec.jobs import ReductionJob
from paramtree._exec.program import Columns
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import check_batch_ndim
from paramtree._layout.picks import getter
from paramtree._layout.selectors import Where
from paramtree._math.terms import Terms, flatten_term, select_terms

_ROOT = ""  # The scope of the whole tree. A reduction gives its results by scope.


@overload
def dot(
    a: PyTree, b: PyTree, *, where: "Where | None" = None, depth: None = None, batch_ndim: int = 0
) -> jax.Array: ...


@overload
def dot(
    a: PyTree, b: PyTree, *, where: "Where | None" = None, depth: int, batch_ndim: int = 0
) -> dict[str, jax.Array]: ...


def dot(
    a: PyTree,
    b: PyTree,
    *,
    where: "Where | None" = None,
    depth: int | None = None,
    batch_ndim: int = 0,
) -> jax.Array | dict[str, jax.Array]:
    """The sum of `conj(a) * b` over all elements of the floating leaves.

    Args:
        a: Any pytree.
        b: A tree of any type with the same floating leaves.
        where: The leaves of `a` to take. The rest need no partner, and `b` may have more.
        depth: Give a sum for each scope this many levels down, and for each shallower leaf.
        batch_ndim: How many leading axes to keep, as for a stacked population. Both trees have
            them.

    Returns:
        An array with those axes, in float32 or wider. With `depth`, a dict of them by path.

    Examples:
        >>> float(pt.dot({"w": jnp.ones(2), "b": 2.0}, pt.Params({"w": jnp.ones(2), "b": 3.0})))
        8.0
    """
    check_batch_ndim(batch_ndim, "dot")
    check_depth(depth, "dot")
    first = flatten_term(a)
    second = flatten_term(b)
    mask = select_terms(first.layout, where, "dot")
    by_scope = _dot_job((first.layout, second.layout), mask, depth or 0)(
        (first, second), batch_ndim
    )
    return by_scope if depth else by_scope[_ROOT]


@lru_cache(CACHE_SIZE)
def _dot_job(layouts: tuple[Layout, Layout], mask: Mask | None, depth: int) -> ReductionJob:
    terms = Terms("dot", ["a", "b"], layouts, mask)

    def body(read: Columns, batch_ndim: int) -> dict[str, jax.Array]:
        by_scope = _by_scope(terms, read, depth, batch_ndim)
        return {scope: _dot(batch_ndim, a, b) for scope, (a, b) in by_scope.items()}

    return ReductionJob("dot", body, terms.covers, merge=jnp.add)


def _dot(batch_ndim: int, a: Buffers, b: Buffers) -> jax.Array:
    dtype = widest(widen(x.dtype) for x in (*a, *b))
    pairs = zip(*coalesce(batch_ndim, a, b), strict=True)
    products = [jnp.conj(x.astype(dtype)) * split_like(y, x).astype(dtype) for x, y in pairs]
    return sum_all(batch_ndim, products)


def _by_scope(terms: Terms, read: Columns, depth: int, batch_ndim: int) -> dict[str, Columns]:
    """Each tree's buffers in each scope. It is empty on devices that have no selected leaf."""
    layout = terms.layout(read, batch_ndim)
    scopes = ["/".join(segments(path)[:depth]) for path in layout.paths]
    layout = layout.cut_by(scopes)
    positions: dict[str, list[int]] = {}
    for position, (first_member, *_) in enumerate(layout.groups):
        positions.setdefault(scopes[first_member], []).append(position)
    columns = terms.aligned(layout, read)
    return {scope: list(map(getter(found), columns)) for scope, found in positions.items()}


@overload
def norm(
    tree: PyTree,
    *,
    where: "Where | None" = None,
    ord: float = 2,
    depth: None = None,
    batch_ndim: int = 0,
) -> jax.Array: ...


@overload
def norm(
    tree: PyTree, *, where: "Where | None" = None, ord: float = 2, depth: int, batch_ndim: int = 0
) -> dict[str, jax.Array]: ...


def norm(
    tree: PyTree,
    *,
    where: "Where | None" = None,
    ord: float = 2,
    depth: int | None = None,
    batch_ndim: int = 0,
) -> jax.Array | dict[str, jax.Array]:
    """The norm of all elements of the floating leaves, by default the Euclidean one.

    It is accurate wherever they and the result are normal floats, also where their squares are
    not. Its gradient at zero is zero.

    Args:
        tree: Any pytree.
        where: The leaves to take.
        ord: 2, or 1 for the sum of the magnitudes, or `math.inf` for the largest.
        depth: Give a norm for each scope this many levels down, and for each shallower leaf.
        batch_ndim: How many leading axes to keep, as for a stacked population.

    Returns:
        An array with those axes, in float32 or wider. With `depth`, a dict of them by path.

    Examples:
        >>> tree = {"fc": {"w": 3.0, "b": 4.0}, "head": {"w": 12.0}}
        >>> float(pt.norm(tree)), float(pt.norm(tree, depth=1)["fc"])
        (13.0, 5.0)
    """
    check_batch_ndim(batch_ndim, "norm")
    check_depth(depth, "norm")
    if not isinstance(ord, Real) or ord not in _NORMS:
        raise ArgumentError(f"norm: ord is 1, 2 or math.inf, not {shorten(repr(ord))}.")
    flat = flatten_term(tree)
    job = _norm_job(flat.layout, select_terms(flat.layout, where, "norm"), ord, depth or 0)
    by_scope = job((flat,), batch_ndim)
    return by_scope if depth else by_scope[_ROOT]


@lru_cache(CACHE_SIZE)
def _norm_job(whole: Layout, mask: Mask | None, order: float, depth: int) -> ReductionJob:
    terms = Terms("norm", [""], [whole], mask)
    kind = _NORMS[order]

    def body(read: Columns, batch_ndim: int) -> dict[str, jax.Array]:
        by_scope = _by_scope(terms, read, depth, batch_ndim)
        if not by_scope:
            return {}
        groups = [buffers for (buffers,) in by_scope.values()]
        return dict(zip(by_scope, kind.of_groups(batch_ndim, groups), strict=True))

    return ReductionJob("norm", body, terms.covers, merge=kind.merge)


@jax.jit
def _norm_of_norms(a: jax.Array, b: jax.Array) -> jax.Array:
    (joined,) = norms(a.ndim, [[a, b]])
    return joined


class _Norm(NamedTuple):
    of_groups: Callable[[int, Groups], list[jax.Array]]
    merge: Merge


_NORMS = {
    1: _Norm(sums_of_magnitudes, jnp.add),
    2: _Norm(norms, _norm_of_norms),
    math.inf: _Norm(largest_magnitudes, jnp.maximum),
}
