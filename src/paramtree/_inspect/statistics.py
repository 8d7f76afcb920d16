"""`stats` and `check_finite`: numbers about the values of each leaf."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import Array, PyTree, Shape
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import is_complex, is_floating, is_key, widen
from paramtree._base.errors import ArgumentError, NonFiniteError
from paramtree._base.messages import count, listing
from paramtree._base.norms import norms
from paramtree._base.tracing import tracing
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.pairing import check_batch_ndim, check_leading
from paramtree._layout.selectors import Where, resolve
from paramtree._tree.flatten import flatten


class Stats(NamedTuple):
    """Numbers about one leaf, in float32 or wider. A NaN in the leaf makes the first four NaN.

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


def stats(tree: PyTree, *, where: "Where | None" = None, batch_ndim: int = 0) -> dict[str, Stats]:
    """The `Stats` of each leaf but the random keys, by path. It works inside `jit`.

    Args:
        tree: Any pytree.
        where: The leaves to take.
        batch_ndim: How many leading axes to keep, for a number for each member or layer of a stack.

    Returns:
        A dict whose numbers are arrays with those axes.

    Examples:
        >>> float(pt.stats({"w": jnp.array([3.0, 4.0])})["w"].norm)
        5.0
        >>> pt.stats({"w": jnp.array([[1.0, 2.0], [3.0, jnp.nan]])}, batch_ndim=1)["w"].nonfinite
        Array([0, 1], dtype=int32)
    """
    check_batch_ndim(batch_ndim, "stats")
    flat = flatten(tree).on_device()
    layout = flat.layout.unpacked()
    if where is not None:
        layout = layout.subset(resolve(layout, where, "stats"))
    pairs = zip(layout.paths, regroup(layout, flat.source), strict=True)
    leaves = {path: x for path, x in pairs if not is_key(x.dtype)}
    if leaves and batch_ndim:
        check_leading("stats", {path: x.shape for path, x in leaves.items()}, batch_ndim)
    return {path: _stats(x, batch_ndim) for path, x in leaves.items()}


@partial(jax.jit, static_argnums=1)
def _stats(x: Array, batch_ndim: int) -> Stats:
    axes = range(batch_ndim, x.ndim)
    x = x.astype(widen(x.dtype) if is_floating(x.dtype) else float)
    ordered = jnp.abs(x) if is_complex(x.dtype) else x
    # The sum of exploding gradients can overflow where their mean does not. The mean of scaled
    # values then takes its place.
    plain_mean = jnp.mean(x, axes)
    scaled_mean = jnp.mean(x * 2.0**-40, axes) * 2.0**40
    (norm,) = norms(batch_ndim, [[x]])
    has_nan = jnp.isnan(ordered).any(axes)  # A minimum or a maximum across devices can drop it.
    return Stats(
        norm=norm,
        mean=jnp.where(jnp.isfinite(plain_mean), plain_mean, scaled_mean),
        min=jnp.where(has_nan, jnp.nan, jnp.min(ordered, axes, initial=jnp.inf)),
        max=jnp.where(has_nan, jnp.nan, jnp.max(ordered, axes, initial=-jnp.inf)),
        nonfinite=jnp.sum(~jnp.isfinite(x), axes),
    )


def check_finite(tree: PyTree) -> None:
    """Raise `NonFiniteError` if `tree` holds NaN or infinity. This blocks.

    The error has each such leaf's path, and the index of its first such element. In a stack, that
    shows the layer or the member.
    """
    if tracing():
        raise ArgumentError(
            "check_finite needs values, and inside a JAX transform there are none. Return "
            "pt.stats(tree) from it and look at .nonfinite, or use Optimizer(skip_nonfinite=True)."
        )
    flat = flatten(tree).on_device()
    counts = nonfinite_leaves(flat.source, count_nonfinite)
    if not counts:
        return
    leaves = flat.by_path()
    # Only the leaves that the error shows are searched.
    rows = [(path, partial(_remark, leaves[path], found)) for path, found in counts.items()]
    headline = f"check_finite: NaN or infinity in {count(len(rows), 'leaf', 'leaves')}."
    remedy = "pt.probe shows where in a model they arise, and skip_nonfinite=True skips such steps."
    raise NonFiniteError(listing(headline, rows, remedy))


class NonFinite(NamedTuple):
    """How many elements of a leaf are NaN, and how many are infinite."""

    nan: int
    inf: int


def _remark(x: Array, found: NonFinite) -> str:
    counts = f"{found.nan:,} NaN and {found.inf:,} infinite, of {x.size:,}"
    return counts + first_at(int(np.argmin(np.isfinite(to_numpy(x)))), x.shape)


def first_at(position: int, shape: Shape) -> str:
    """The end of a remark: where the element with this flat `position` stands."""
    return f", first at {list(map(int, np.unravel_index(position, shape)))}" if shape else ""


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
