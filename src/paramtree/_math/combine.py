"""`combine`: weighted sums of trees."""

import operator
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from functools import lru_cache, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import ARRAYS, HOST_ARRAYS, Array, cast
from paramtree._base.axes import split_like, unsplit
from paramtree._base.dtypes import is_complex, is_key, widen, widest
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import count, listing, shorten
from paramtree._exec.copying import copy_buffers
from paramtree._exec.flat import Flat, bare
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.overflow import check_overflow, needs_check
from paramtree._exec.program import Columns, Scalars
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import TypesByPath
from paramtree._layout.selectors import Where
from paramtree._math.terms import Terms, flatten_term, select_terms

T = TypeVar("T")
_Weight = Array | complex | None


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
    flats: list[Flat[T]] = [flatten_term(tree) for tree in trees]
    if not flats:
        raise ArgumentError("combine needs at least one tree.")
    first, *others = flats
    layouts = tuple([flat.layout for flat in flats])
    job = _combine_job(layouts, select_terms(first.layout, where, "combine"))
    scalars = _scalars(weights, len(flats))
    if any(needs_check(other, first) for other in others):
        # The sum may not fit the first tree's dtypes. A trial in wider ones shows whether it does.
        buffers = first.on_device().buffers
        wide = bare(first.layout, copy_buffers(buffers, [widen(x.dtype) for x in buffers]))
        sums, _ = job(wide, others, scalars)
        check_overflow("combine", bare(first.layout, sums), first)
    new, _ = job(first, others, scalars)
    return new


def _scalars(weights: Any, n: int) -> tuple[_Weight, ...]:
    """The weights as the job takes them: `n` scalars, or one JAX array that holds all.

    A 0 from the host becomes `None`, which leaves its tree out. Every other real number from the
    host becomes a Python float, so that all of them share one compiled program.
    """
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
    return tuple(map(_scalar, weights))


def _scalar(weight: object) -> _Weight:
    if type(weight) is float:  # The usual case goes first, since the other checks are slow.
        return None if weight == 0 else weight
    if isinstance(weight, jax.Array):
        if not weight.ndim and not is_key(weight.dtype):
            return weight
    elif isinstance(weight, (int, float, complex, *HOST_ARRAYS)) and not np.ndim(weight):
        number = complex(weight)
        if number == 0:
            return None
        return number if np.iscomplexobj(weight) else number.real
    raise ArgumentTypeError(f"combine: a weight is one number, not {shorten(repr(weight))}.")


@lru_cache(CACHE_SIZE)
def _combine_job(layouts: tuple[Layout, ...], mask: Mask | None) -> UpdateJob:
    terms = Terms("combine", [f"tree {n}" for n in range(len(layouts))], layouts, mask)

    def body(old: Buffers, sources: Columns, weights: Scalars, _: None) -> tuple[Buffers, None]:
        _check_not_quantized(terms.selected(old))
        columns = [old, *sources]
        layout = terms.layout(columns)
        first, *others = terms.aligned(layout, columns)
        _check_weights_fit(weights, Source(layout, first))
        sums = []
        for x, *partners in zip(first, *others, strict=True):
            sums.append(_sum_of_products([x, *(split_like(y, x) for y in partners)], weights))
        return regroup(terms.first, Source(layout, sums), Source(terms.first, old)), None

    target, *sources = terms.covers
    return UpdateJob("combine", body, target, sources)


def _check_weights_fit(weights: Scalars, first: Source) -> None:
    if not any(map(jnp.iscomplexobj, jax.tree.leaves(weights))):
        return
    for name, x in zip(first.layout.buffer_names, first.buffers, strict=True):
        if not is_complex(x.dtype):
            raise ArgumentTypeError(
                f"combine: a weight is complex, and '{shorten(name)}' is real. Leave it out "
                "with where=, or cast the trees with pt.clone(tree, dtype=jnp.complex64)."
            )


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
def _sum_of_products(arrays: Sequence[Array], weights: Sequence[Array | None]) -> Array:
    first = arrays[0]
    dtype = widest(widen(x.dtype) for x in arrays)
    vector = weights[0]
    if vector is not None and vector.ndim:  # One array holds all the weights.
        weights = list(unsplit(vector, 1))
    pairs = zip(arrays, weights, strict=True)
    products = [x.astype(dtype) * w.astype(dtype) for x, w in pairs if w is not None]
    if not products:
        # Unlike `zeros_like`, this depends on `first`, and so stays on its devices.
        return cast(jnp.where(True, 0, first), first.dtype)
    return cast(reduce(operator.add, products), first.dtype)
