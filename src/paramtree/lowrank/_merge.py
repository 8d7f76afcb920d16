"""`merge`: adding the products of factors to their weights."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TypeVar

import jax
from jax.typing import ArrayLike

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import whole_on_auto_axes
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.program import Columns, Scalars
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout
from paramtree._layout.masks import Mask
from paramtree._tree.flatten import flatten
from paramtree.lowrank._factored import factored
from paramtree.lowrank._pairing import check_factors, check_not_frozen, read_factors, read_scale

T = TypeVar("T")
_WHAT = "lowrank.merge"


def merge(tree: T, factors: PyTree, *, scale: ArrayLike | Sequence[ArrayLike] = 1.0) -> T:
    """`w + scale * (a @ b)` for each leaf `w` that has factors, summed in float32 or wider.

    Args:
        tree: Any pytree.
        factors: Any pytree with `<path>/a` and `<path>/b` for some of its leaves, as from `init`.
            Their shapes show which axes each has.
        scale: A number, which may be traced. With a vector, the factors have a leading axis of
            members, and the change is their weighted sum. It is computed as one product.

    Returns:
        A tree with the type, dtypes, tags and shardings of `tree`. A 16-bit leaf is rounded once.

    Raises:
        StructureError: For factors without a leaf, or that do not fit it.
        ArgumentTypeError: For a vector as `scale` with a 16-bit leaf, which would lose the step.

    Examples:
        >>> factors = {"w/a": jnp.array([[1.0], [2.0]]), "w/b": jnp.array([[1.0, 10.0]])}
        >>> pt.lowrank.merge({"w": jnp.ones((2, 2))}, factors, scale=2)["w"].tolist()
        [[3.0, 21.0], [5.0, 41.0]]
    """
    check_not_frozen(_WHAT, tree)
    flat = flatten(tree)
    pairing, firsts, seconds = read_factors(_WHAT, flat.layout, factors)
    new, _ = _job(flat.layout, pairing.mask)(flat, [firsts, seconds], [read_scale(_WHAT, scale)])
    return new


@lru_cache(CACHE_SIZE)
def _job(layout: Layout, mask: Mask) -> UpdateJob:
    target = Cover(layout, mask, "tree")
    adapted = layout.unpacked().subset(mask)

    def body(old: Buffers, sources: Columns, scalars: Scalars, _: None) -> tuple[Buffers, None]:
        (scale,) = scalars
        firsts, seconds = sources
        before = Source(target.layout, old)
        weights = regroup(adapted, before)
        check_factors(_WHAT, adapted.paths, weights, firsts, seconds, scale)
        sums = list(map(partial(_merged, scale), weights, firsts, seconds))
        return regroup(target.layout, Source(adapted, sums), before), None

    sides = [Cover(adapted, side=f"the factor {name} of") for name in ("a", "b")]
    return UpdateJob(_WHAT, body, target, sides)


@jax.jit  # Traced once for each shape, and not for each leaf.
def _merged(scale: Array, weight: Array, a: Array, b: Array) -> Array:
    # The compiler would otherwise split the sum as the factors are, and not as the weight is.
    a, b, scale = map(whole_on_auto_axes, (a, b, scale))
    return factored("", weight, a, b, scale).formed()
