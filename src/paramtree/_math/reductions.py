"""`dot` and `norm`: numbers from whole trees."""

from functools import lru_cache
from typing import overload

import jax
import jax.numpy as jnp

from paramtree._base.arrays import PyTree
from paramtree._base.axes import split_like
from paramtree._base.dtypes import widen, widest
from paramtree._base.norms import norms
from paramtree._base.paths import check_depth, segments
from paramtree._base.sums import coalesce, sum_all
from paramtree._exec.jobs import ReductionJob
from paramtree._exec.program import Columns
from paramtree._layout.layout import CACHE_SIZE, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import check_batch_ndim
from paramtree._layout.selectors import Where
from paramtree._math.terms import Terms, flatten_term, select_terms

_ROOT = ""  # The scope of the whole tree. A reduction gives its results by scope.


def dot(a: PyTree, b: PyTree, *, where: "Where | None" = None, batch_ndim: int = 0) -> jax.Array:
    """The sum of `conj(a) * b` over all elements of the floating leaves.

    Args:
        a: Any pytree.
        b: A tree of any type with the same floating leaves.
        where: The leaves of `a` to take. The rest need no partner, and `b` may have more.
        batch_ndim: How many leading axes to keep, as for a stacked population. Both trees have
            them.

    Returns:
        An array with those axes, in float32 or wider.

    Examples:
        >>> float(pt.dot({"w": jnp.ones(2), "b": 2.0}, pt.Params({"w": jnp.ones(2), "b": 3.0})))
        8.0
    """
    check_batch_ndim(batch_ndim, "dot")
    first = flatten_term(a)
    second = flatten_term(b)
    job = _dot_job((first.layout, second.layout), select_terms(first.layout, where, "dot"))
    return job((first, second), batch_ndim)[_ROOT]


@lru_cache(CACHE_SIZE)
def _dot_job(layouts: tuple[Layout, Layout], mask: Mask | None) -> ReductionJob:
    terms = Terms("dot", ["a", "b"], layouts, mask)

    def body(read: Columns, batch_ndim: int) -> dict[str, jax.Array]:
        a, b = terms.aligned(terms.layout(read, batch_ndim), read)
        if not a:  # No selected leaf is on this set of devices.
            return {}
        dtype = widest(widen(x.dtype) for x in (*a, *b))
        pairs = zip(*coalesce(batch_ndim, a, b), strict=True)
        products = [jnp.conj(x.astype(dtype)) * split_like(y, x).astype(dtype) for x, y in pairs]
        return {_ROOT: sum_all(batch_ndim, products)}

    return ReductionJob("dot", body, terms.covers, merge=jnp.add)


@overload
def norm(
    tree: PyTree, *, where: "Where | None" = None, depth: None = None, batch_ndim: int = 0
) -> jax.Array: ...


@overload
def norm(
    tree: PyTree, *, where: "Where | None" = None, depth: int, batch_ndim: int = 0
) -> dict[str, jax.Array]: ...


def norm(
    tree: PyTree, *, where: "Where | None" = None, depth: int | None = None, batch_ndim: int = 0
) -> jax.Array | dict[str, jax.Array]:
    """The Euclidean norm of all elements of the floating leaves.

    It is accurate wherever they and the result are normal floats, also where their squares are
    not. Its gradient at zero is zero.

    Args:
        tree: Any pytree.
        where: The leaves to take.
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
    flat = flatten_term(tree)
    job = _norm_job(flat.layout, select_terms(flat.layout, where, "norm"), depth or 0)
    by_scope = job((flat,), batch_ndim)
    return by_scope if depth else by_scope[_ROOT]


@lru_cache(CACHE_SIZE)
def _norm_job(whole: Layout, mask: Mask | None, depth: int) -> ReductionJob:
    terms = Terms("norm", [""], [whole], mask)

    def body(read: Columns, batch_ndim: int) -> dict[str, jax.Array]:
        layout = terms.layout(read, batch_ndim)
        scopes = ["/".join(segments(path)[:depth]) for path in layout.paths]
        layout = layout.cut_by(scopes)
        (buffers,) = terms.aligned(layout, read)
        if not buffers:  # No selected leaf is on this set of devices.
            return {}
        by_scope: dict[str, list[jax.Array]] = {}
        for (first_member, *_), x in zip(layout.groups, buffers, strict=True):
            by_scope.setdefault(scopes[first_member], []).append(x)
        return dict(zip(by_scope, norms(batch_ndim, list(by_scope.values())), strict=True))

    return ReductionJob("norm", body, terms.covers, merge=_norm_of_norms)


@jax.jit
def _norm_of_norms(a: jax.Array, b: jax.Array) -> jax.Array:
    (joined,) = norms(a.ndim, [[a, b]])
    return joined
