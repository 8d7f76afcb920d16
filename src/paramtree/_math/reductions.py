"""`dot` and `norm`: numbers from whole trees."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, overload

import jax
import jax.numpy as jnp

from paramtree._base.axes import split_like
from paramtree._base.dtypes import wide, widest
from paramtree._base.norms import norms
from paramtree._base.paths import check_depth, segments
from paramtree._base.sums import coalesced, total
from paramtree._exec.job import Job
from paramtree._exec.runners import Columns
from paramtree._exec.steps import shares, step
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout, Mask, cut_by
from paramtree._layout.pairing import check_batch_ndim
from paramtree._layout.selectors import Where
from paramtree._math.terms import Terms, operand, selection


def dot(a: Any, b: Any, *, where: "Where | None" = None, batch_ndim: int = 0) -> jax.Array:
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
    first, second = operand(a), operand(b)
    job = _dot_job((first.layout, second.layout), selection(first.layout, where, "dot"))
    result: jax.Array = job((first, second), (), batch_ndim)[0]
    return result


@lru_cache(CACHE_SIZE)
def _dot_job(layouts: tuple[Layout, Layout], mask: Mask | None) -> Job:
    terms = Terms("dot", "ab", layouts, mask)

    def body(_: Columns, read: Columns, extra: Any, batch_ndim: int) -> tuple[Columns, Any]:
        columns = terms.aligned(terms.layout(read, batch_ndim), read)
        parts = [step(_products, batch_ndim, *share) for _, share in shares(columns)]
        return [], step(total, batch_ndim, parts) if len(parts) > 1 else parts[0]

    return Job("dot", body, [], terms.parts, leaves=terms.leaves)


def _products(batch_ndim: int, a: Buffers, b: Buffers) -> Any:
    dtype = widest(wide(x.dtype) for x in (*a, *b))
    pairs = zip(*coalesced(batch_ndim, a, b), strict=True)
    return total(
        batch_ndim, [jnp.conj(x.astype(dtype)) * split_like(y, x).astype(dtype) for x, y in pairs]
    )


@overload
def norm(
    tree: Any, *, where: "Where | None" = None, depth: None = None, batch_ndim: int = 0
) -> jax.Array: ...


@overload
def norm(
    tree: Any, *, where: "Where | None" = None, depth: int, batch_ndim: int = 0
) -> dict[str, jax.Array]: ...


def norm(
    tree: Any, *, where: "Where | None" = None, depth: int | None = None, batch_ndim: int = 0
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
    flat = operand(tree)
    job = _norm_job(flat.layout, selection(flat.layout, where, "norm"), depth or 0)
    result: jax.Array | dict[str, jax.Array] = job((flat,), (), batch_ndim)[0]
    return result


@lru_cache(CACHE_SIZE)
def _norm_job(whole: Layout, mask: Mask | None, depth: int) -> Job:
    terms = Terms("norm", [""], [whole], mask)

    def body(_: Columns, read: Columns, extra: Any, batch_ndim: int) -> tuple[Columns, Any]:
        layout, scopes = _cut_by_scope(terms.layout(read, batch_ndim), depth)
        parts: dict[str, list[Any]] = {}
        for positions, (buffers,) in shares(terms.aligned(layout, read)):
            groups: dict[str, list[Any]] = {}
            for i, x in zip(positions, buffers, strict=True):
                groups.setdefault(scopes[i], []).append(x)
            for scope, part in _norms_by_scope(batch_ndim, groups).items():
                parts.setdefault(scope, []).append(part)
        found = {scope: own[0] for scope, own in sorted(parts.items())}
        # A scope that took several steps has the norm of their norms.
        if several := {scope: own for scope, own in parts.items() if len(own) > 1}:
            found |= _norms_by_scope(batch_ndim, several)
        return [], found if depth else found[""]

    leaves = len(terms.first.paths) if depth else terms.leaves
    return Job("norm", body, [], terms.parts, leaves=leaves)


def _cut_by_scope(layout: Layout, depth: int) -> tuple[Layout, Sequence[str]]:
    """`layout` with no buffer that spans two scopes at `depth`, and each buffer's scope."""
    scopes = ["/".join(segments(path)[:depth]) for path in layout.paths]
    cut = cut_by(layout, scopes)
    return cut, [scopes[group[0]] for group in cut.groups]


def _norms_by_scope(batch_ndim: int, groups: dict[str, list[Any]]) -> dict[str, Any]:
    # The names stay outside, so that steps of equal shapes share a program.
    return dict(zip(groups, step(norms, batch_ndim, list(groups.values())), strict=True))
