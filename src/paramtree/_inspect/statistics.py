"""`stats` and `check_finite`: numbers about the values of each leaf."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree
from paramtree._base.dtypes import is_complex, is_floating, is_key, widen
from paramtree._base.errors import ArgumentError, NonFiniteError
from paramtree._base.messages import count, listing
from paramtree._base.norms import norm
from paramtree._base.tracing import tracing
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Layout
from paramtree._tree.flatten import flatten


class Stats(NamedTuple):
    """Scalars about one leaf, in float32 or wider. A NaN in the leaf makes the first four NaN.

    Attributes:
        norm: The Euclidean norm of all its elements.
        mean: Their mean.
        min: The least, or for a complex leaf the least magnitude.
        max: The greatest, or the greatest magnitude.
        nonfinite: How many are NaN or infinite.
    """

    norm: jax.Array
    mean: jax.Array
    min: jax.Array
    max: jax.Array
    nonfinite: jax.Array


jax.export.register_namedtuple_serialization(Stats, serialized_name="paramtree.Stats")


def stats(tree: PyTree) -> dict[str, Stats]:
    """The `Stats` of each leaf but the random keys, by path. It works inside `jit`.

    Examples:
        >>> float(pt.stats({"w": jnp.array([3.0, 4.0])})["w"].norm)
        5.0
    """
    flat = flatten(tree).on_device()
    return {path: _stats(x) for path, x in flat.by_path().items() if not is_key(x.dtype)}


@jax.jit
def _stats(x: jax.Array) -> Stats:
    x = x.astype(widen(x.dtype) if is_floating(x.dtype) else float)
    ordered = jnp.abs(x) if is_complex(x.dtype) else x
    extremes = jnp.min(ordered, initial=jnp.inf), jnp.max(ordered, initial=-jnp.inf)
    # The sum of exploding gradients can overflow where their mean does not.
    plain, shrunk = jnp.mean(x), jnp.mean(x * 2.0**-40) * 2.0**40
    mean = jnp.where(jnp.isfinite(plain), plain, shrunk)
    return Stats(norm([x]), mean, *extremes, jnp.sum(~jnp.isfinite(x)))


def check_finite(tree: PyTree) -> None:
    """Raise `NonFiniteError`, with the paths, if `tree` holds NaN or infinity. This blocks."""
    if tracing():
        raise ArgumentError(
            "check_finite needs values, and inside a JAX transform there are none. Return "
            "pt.stats(tree) from it and look at .nonfinite, or use Optimizer(skip_nonfinite=True)."
        )
    flat = flatten(tree).on_device()
    shapes = flat.types_by_path()
    rows = [
        (path, f"{nan:,} NaN and {inf:,} infinite, of {math.prod(shapes[path][0]):,}")
        for path, (nan, inf) in nonfinite_leaves(*flat.source, count_nonfinite).items()
    ]
    if rows:
        headline = f"check_finite: NaN or infinity in {count(len(rows), 'leaf', 'leaves')}."
        remedy = (
            "pt.probe shows where in a model they arise, and skip_nonfinite=True skips such steps."
        )
        raise NonFiniteError(listing(headline, rows, remedy))


def nonfinite_leaves(
    layout: Layout, buffers: Sequence[Array], tally: Callable[[Any], tuple[Any, Any]]
) -> dict[str, tuple[int, int]]:
    """The NaNs and infinities of each leaf that has any. `tally` counts those of one array."""
    # Whole buffers first: a `Packed` is taken apart only where something is wrong.
    counts = jax.device_get([tally(x) if is_floating(x.dtype) else (0, 0) for x in buffers])
    suspects = layout.unpacked().subset(bytes(any(counts[place[0]]) for place in layout.places))
    counts = jax.device_get(list(map(tally, regroup(suspects, (layout, buffers)))))
    rows = zip(suspects.paths, counts, strict=True)
    return {path: (int(nan), int(inf)) for path, (nan, inf) in rows if nan or inf}


@jax.jit
def count_nonfinite(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.isnan(x).sum(), jnp.isinf(x).sum()
