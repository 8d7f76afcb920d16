"""`combine`: weighted sums of trees."""

from collections.abc import Iterable, Iterator, Sequence, ValuesView
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.axes import unsplit
from paramtree._base.dtypes import ARRAYS, cast, is_complex, is_key, wide, widest
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import count, shorten
from paramtree._exec.job import Job
from paramtree._exec.regroup import regroup
from paramtree._exec.runners import Columns
from paramtree._exec.steps import per_buffer
from paramtree._layout.layout import CACHE_SIZE, Layout, Mask
from paramtree._layout.selectors import Where
from paramtree._math.terms import Terms, operand, selection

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
            normalized. By default the result is the mean.
        where: The leaves to combine. The rest, and all that are not floating, come from the first
            tree and need no partner.

    Returns:
        A tree with the type, dtypes, tags and devices of the first.

    Examples:
        >>> float(pt.combine([{"w": 1.0}, {"w": 4.0}], [2, -0.25])["w"])
        1.0
    """
    if not isinstance(trees, (list, tuple, Sequence, Iterator, ValuesView)):
        raise ArgumentTypeError(
            f"combine takes a list of trees, not a {type(trees).__name__}. "
            "Write pt.combine([a, b], [0.5, 0.5])."
        )
    flats = list(map(operand, trees))
    if not flats:
        raise ArgumentError("combine needs at least one tree.")
    layouts = tuple([flat.layout for flat in flats])
    job = _job(layouts, selection(layouts[0], where, "combine"))
    new: T = job(flats, _scalars(weights, len(flats)))[0]
    return new


def _scalars(weights: Any, n: int) -> tuple[Any, ...]:
    """`n` scalars, or one JAX array of all. Python's real numbers all run the same program."""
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
    return tuple([w if type(w) is float else _number(w) for w in weights])


def _number(weight: Any) -> Any:
    if isinstance(weight, jax.Array):
        if not weight.ndim and not is_key(weight.dtype):
            return weight
    elif isinstance(weight, (int, float, complex, *ARRAYS)) and not np.ndim(weight):
        return complex(weight) if np.iscomplexobj(weight) else complex(weight).real
    raise ArgumentTypeError(f"combine: a weight is one number, not {shorten(repr(weight))}.")


@lru_cache(CACHE_SIZE)
def _job(layouts: tuple[Layout, ...], mask: Mask | None) -> Job:
    terms = Terms("combine", [f"tree {n}" for n in range(len(layouts))], layouts, mask)

    def body(written: Columns, read: Columns, weights: Any, _: None) -> tuple[Columns, None]:
        layout = terms.layout(columns := [*written, *read])
        first, *others = terms.aligned(layout, columns)
        real = [layout.buffer_names[i] for i, x in enumerate(first) if not is_complex(x.dtype)]
        if real and any(map(jnp.iscomplexobj, weights)):
            raise ArgumentTypeError(
                f"combine: a weight is complex, and '{shorten(real[0])}' is real. Leave it out "
                "with where=, or cast the trees with pt.clone(tree, dtype=jnp.complex64)."
            )
        (sums,) = per_buffer(_weighted_sum, [len(layouts)] * len(first), [first], others, weights)
        return [regroup(terms.first, (layout, sums), (terms.first, written[0]))], None

    return Job("combine", body, terms.parts[:1], terms.parts[1:], leaves=terms.leaves)


def _weighted_sum(n: int, position: Any, *operands: Any) -> tuple[Any]:
    return (_sum_of_products(operands[:n], operands[n:]),)


@jax.jit  # Traced once for each shape, and not for each buffer.
def _sum_of_products(arrays: Sequence[Any], weights: Sequence[Any]) -> Any:
    dtype = widest(wide(x.dtype) for x in arrays)
    pairs = zip(arrays, unsplit(weights[0], 1) if weights[0].ndim else weights, strict=True)
    first, *rest = (x.astype(dtype) * weight.astype(dtype) for x, weight in pairs)
    return cast(sum(rest, first), arrays[0].dtype)
