"""`stats` and `check_finite`: numbers about the values of each leaf."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree
from paramtree._base.dtypes import is_complex, is_floating, is_key, widen
from paramtree._base.errors import ArgumentError, NonFiniteError
from paramtree._base.messages import count, listing
from paramtree._base.norms import norm
from paramtree._base.tracing import tracing
from paramtree._exec.regroup import Source, regroup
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
def _stats(x: Array) -> Stats:
    x = x.astype(widen(x.dtype) if is_floating(x.dtype) else float)
    ordered = jnp.abs(x) if is_complex(x.dtype) else x
    # The sum of exploding gradients can overflow where their mean does not. The mean of scaled
    # values then takes its place.
    plain_mean = jnp.mean(x)
    scaled_mean = jnp.mean(x * 2.0**-40) * 2.0**40
    return Stats(
        norm=norm([x]),
        mean=jnp.where(jnp.isfinite(plain_mean), plain_mean, scaled_mean),
        min=jnp.min(ordered, initial=jnp.inf),
        max=jnp.max(ordered, initial=-jnp.inf),
        nonfinite=jnp.sum(~jnp.isfinite(x)),
    )


def check_finite(tree: PyTree) -> None:
    """Raise `NonFiniteError`, with the paths, if `tree` holds NaN or infinity. This blocks."""
    if tracing():
        raise ArgumentError(
            "check_finite needs values, and inside a JAX transform there are none. Return "
            "pt.stats(tree) from it and look at .nonfinite, or use Optimizer(skip_nonfinite=True)."
        )
    flat = flatten(tree).on_device()
    counts = nonfinite_leaves(flat.source, count_nonfinite)
    if not counts:
        return
    types = flat.types_by_path()
    rows = [
        (path, f"{nan:,} NaN and {inf:,} infinite, of {math.prod(types[path].shape):,}")
        for path, (nan, inf) in counts.items()
    ]
    headline = f"check_finite: NaN or infinity in {count(len(rows), 'leaf', 'leaves')}."
    remedy = "pt.probe shows where in a model they arise, and skip_nonfinite=True skips such steps."
    raise NonFiniteError(listing(headline, rows, remedy))


class NonFinite(NamedTuple):
    """How many elements of a leaf are NaN, and how many are infinite."""

    nan: int
    inf: int


def nonfinite_leaves(
    tree: Source, tally: Callable[[Array], Array | NonFinite]
) -> dict[str, NonFinite]:
    """The counts of each leaf that has any. `tally` counts the NaNs and infinities of one array."""
    # Whole buffers are counted first, so that a `Packed` is taken apart only where it has some.
    of_buffers = jax.device_get([tally(x) if is_floating(x.dtype) else () for x in tree.buffers])
    is_suspect = bytes(any(of_buffers[place.buffer]) for place in tree.layout.places)
    if not any(is_suspect):
        return {}
    suspects = tree.layout.unpacked().subset(is_suspect)
    of_leaves = jax.device_get([tally(x) for x in regroup(suspects, tree)])
    return {
        path: NonFinite(int(nan), int(inf))
        for path, (nan, inf) in zip(suspects.paths, of_leaves, strict=True)
        if nan or inf
    }


@jax.jit
def count_nonfinite(x: Array) -> Array:
    """The NaNs and the infinities of `x`. As one array, they take one transfer to the host."""
    return jnp.stack([jnp.isnan(x).sum(), jnp.isinf(x).sum()])
