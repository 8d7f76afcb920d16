"""`combine`: weighted sums of trees."""

from collections.abc import Iterable, Iterator, Sequence, ValuesView
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import ARRAYS, Array, cast, shape_of
from paramtree._base.axes import split_like, unsplit
from paramtree._base.dtypes import is_complex, is_key, widen, widest
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import count, listing, shorten
from paramtree._exec.copying import copy_buffers
from paramtree._exec.flat import bare
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.overflow import check_overflow, needs_check
from paramtree._exec.program import Columns, Scalars
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import TypesByPath
from paramtree._layout.selectors import Where
from paramtree._math.terms import Terms, flatten_term, select_terms

T = TypeVar("T")


def combine(
    trees: Iterable[T],
    weights: Sequence[ArrayLike] | ArrayLike | None = None,
    *,
    where: "Where | None" = None,
) -> T:
    """`weights[0] * trees[0] + weights[1] * trees[1] + ...`, summed in float32 or wider.

    Args:
        trees: A list of pytrees of any types, paired by path.
        weights: A number for each tree, in a list or an array. They may be traced, and are not
            normalized. By default the result is the mean. A Python 0 skips its tree, NaN included.
        where: The leaves to combine. The rest, and all that are not floating, come from the first
            tree and need no partner.

    Returns:
        A tree with the type, dtypes, tags and devices of the first.

    Raises:
        ArgumentTypeError: For a selected integer leaf of 8 bits or fewer, as quantized weights are.

    Examples:
        >>> float(pt.combine([{"w": 1.0}, {"w": 4.0}], [2, -0.25])["w"])
        1.0
    """
    if not isinstance(trees, (list, tuple, Sequence, Iterator, ValuesView)):
        raise ArgumentTypeError(
            f"combine takes a list of trees, not a {type(trees).__name__}. "
            "Write pt.combine([a, b], [0.5, 0.5])."
        )
    flats = list(map(flatten_term, trees))
    if not flats:
        raise ArgumentError("combine needs at least one tree.")
    layouts = tuple([flat.layout for flat in flats])
    job = _combine_job(layouts, select_terms(layouts[0], where, "combine"))
    first, scalars = flats[0], _scalars(weights, len(flats))
    if any(needs_check(other, first) for other in flats[1:]):
        buffers = first.on_device().buffers
        wide = bare(first.layout, copy_buffers(buffers, [widen(x.dtype) for x in buffers]))
        sums, _ = job(wide, flats[1:], scalars)
        check_overflow("combine", bare(first.layout, sums), first)
    new, _ = job(first, flats[1:], scalars)
    return new


def _scalars(weights: Any, n: int) -> tuple[Any, ...]:
    """`n` scalars with `None` for a 0, or one JAX array of all. Other reals share a program."""
    if weights is None:
        return (1 / n,) * n
    is_vector = isinstance(weights, ARRAYS) and weights.ndim == 1
    if not is_vector and not isinstance(weights, (list, tuple, Sequence)):
        shown = jax.typeof(weights) if isinstance(weights, ARRAYS) else repr(weights)
        raise ArgumentTypeError(
            f"combine: weights are a list with one number for each tree, not {shorten(shown)}. "
            "For several sets of weights, use jax.vmap."
        )
    if len(weights) != n:
        raise ArgumentError(
            f"combine: {count(len(weights), 'weight')} for {count(n, 'tree')}. Give one for each."
        )
    if isinstance(weights, jax.Array) and not is_key(weights.dtype):
        return (weights,)
    return tuple([w or None if type(w) is float else _number(w) for w in weights])


def _number(weight: Any) -> Any:
    if isinstance(weight, jax.Array):
        if not weight.ndim and not is_key(weight.dtype):
            return weight
    elif isinstance(weight, (int, float, complex, *ARRAYS)) and not np.ndim(weight):
        return (complex(weight) if np.iscomplexobj(weight) else complex(weight).real) or None
    raise ArgumentTypeError(f"combine: a weight is one number, not {shorten(repr(weight))}.")


@lru_cache(CACHE_SIZE)
def _combine_job(layouts: tuple[Layout, ...], mask: Mask | None) -> UpdateJob:
    terms = Terms("combine", [f"tree {n}" for n in range(len(layouts))], layouts, mask)

    def body(old: Buffers, sources: Columns, weights: Scalars, _: None) -> tuple[Buffers, None]:
        _check_not_quantized(terms.selected(old))
        columns = [old, *sources]
        layout = terms.layout(columns)
        first, *others = terms.aligned(layout, columns)
        real = [layout.buffer_names[i] for i, x in enumerate(first) if not is_complex(x.dtype)]
        if real and any(map(jnp.iscomplexobj, jax.tree.leaves(weights))):
            raise ArgumentTypeError(
                f"combine: a weight is complex, and '{shorten(real[0])}' is real. Leave it out "
                "with where=, or cast the trees with pt.clone(tree, dtype=jnp.complex64)."
            )
        rows = zip(first, *(map(split_like, other, first) for other in others), strict=True)
        sums = [_sum_of_products(row, weights) for row in rows]
        return regroup(terms.first, (layout, sums), (terms.first, old)), None

    return UpdateJob("combine", body, terms.covers[0], terms.covers[1:])


def _check_not_quantized(leaves: TypesByPath) -> None:
    rows = [
        (path, f"is {dtype}")
        for path, (_, dtype) in leaves.items()
        if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 1
    ]
    if rows:
        headline = (
            "combine: these leaves may be quantized weights. They would come from the first tree, "
            "beside combined scales."
        )
        remedy = (
            "Combine the weights as floats, and quantize the result. To keep the first tree's "
            "values, leave them out with where=~pt.match([...])."
        )
        raise ArgumentTypeError(listing(headline, rows, remedy))


@jax.jit  # Traced once for each shape, and not for each buffer.
def _sum_of_products(arrays: Sequence[Array], weights: Sequence[Any]) -> Any:
    dtype = widest(widen(x.dtype) for x in arrays)
    pairs = zip(arrays, unsplit(weights[0], 1) if shape_of(weights[0]) else weights, strict=True)
    products = [x.astype(dtype) * w.astype(dtype) for x, w in pairs if w is not None]
    first, *rest = products or [jnp.where(True, 0, arrays[0])]  # Zeros, on the same devices.
    return cast(sum(rest, first), arrays[0].dtype)
