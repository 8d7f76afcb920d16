"""Flat vectors: a tree's selected floating leaves as one more grouping of its buffers."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from paramtree._base.axes import unsplit
from paramtree._base.devices import to_device
from paramtree._base.dtypes import Shape, floating_dtype, is_complex, is_floating, widest
from paramtree._base.errors import ArgumentTypeError, Row, StructureError, listing
from paramtree._exec.copies import fresh
from paramtree._exec.job import Job
from paramtree._exec.operand import bare, covered, whole
from paramtree._exec.regroup import regroup
from paramtree._exec.runners import Columns
from paramtree._exec.steps import step
from paramtree._layout.layout import (
    CACHE_SIZE,
    Buffers,
    Cover,
    Layout,
    Mask,
    check_size,
    grouped,
    partners,
    subset,
)
from paramtree._layout.pairing import check_batch_ndim, check_leading
from paramtree._layout.selectors import IS_TRAINABLE, Planner, Where, require_floats, resolve
from paramtree._tree.flatten import flatten

T = TypeVar("T")


def ravel(
    tree: Any,
    where: "Where | None" = IS_TRAINABLE,
    *,
    dtype: DTypeLike | None = None,
    batch_ndim: int = 0,
) -> jax.Array:
    """The selected floating leaves as one vector: in path order, each in C order.

    Args:
        tree: Any pytree. Integers, bools and keys never go in.
        where: The leaves to take, by default the trainable ones.
        dtype: By default, the widest among the leaves.
        batch_ndim: How many leading axes to keep, as for a stacked population.

    Returns:
        An array `(n,)`, after the `batch_ndim` axes that are kept. `ravel_index` says where each
            leaf stands in it.

    Examples:
        >>> pt.ravel({"b": jnp.array([3.0]), "a": jnp.array([[1.0, 2.0]]), "n": jnp.int32(7)})
        Array([1., 2., 3.], dtype=float32)
    """
    check_batch_ndim(batch_ndim, "ravel")
    flat, dtype = flatten(tree), None if dtype is None else floating_dtype(dtype, "ravel")
    job = _plan.given(where)(_ravel_job, "ravel", flat.layout, where)
    vector: jax.Array = job((flat,), (), (dtype, batch_ndim))[0]
    return vector


def unravel(vector: Any, like: T, where: "Where | None" = IS_TRAINABLE) -> T:
    """`like` with the leaves that `ravel` takes replaced from `vector`.

    Args:
        vector: Floats of shape `(..., n)`. Its leading axes, as in a population, go to every leaf,
            also to those that are not selected.
        like: One tree, not a stacked one. It gives the shapes, and the values outside `where`.
        where: The one that `ravel` was given, by default the trainable leaves.

    Returns:
        A tree in the type of `like`, in which each leaf keeps its dtype and its devices.

    Raises:
        StructureError: If `n` is not the number of selected floating elements.

    Examples:
        >>> pt.unravel(np.arange(6.0).reshape(3, 2), {"w": jnp.zeros((2, 1))})["w"].shape
        (3, 2, 1)
    """
    if not isinstance(vector, jax.Array):
        vector = to_device(
            "vector", np.asarray(vector) if isinstance(vector, (list, tuple)) else vector
        )
    flat, lead = flatten(like), vector.shape[:-1]
    job = _plan.given(where)(_unravel_job, "unravel", flat.layout, where)
    if lead:
        flat = flat.holding(fresh(flat.on_device().buffers, lead=lead))
    new: T = job((flat, bare((vector,))))[0]
    return new


def ravel_index(tree: Any, where: "Where | None" = IS_TRAINABLE) -> dict[str, slice]:
    """Where each leaf stands in `ravel(tree, where)`."""
    flat = flatten(tree)
    vector = _Vector(*flat.source, resolve(flat.layout, where, "ravel_index"), 0, "ravel_index")
    stops = list(accumulate(map(math.prod, vector.shapes)))
    return dict(zip(vector.layout.paths, map(slice, [0, *stops], stops), strict=True))


class _Vector:
    """The layout in which the selected floating leaves share one buffer."""

    def __init__(
        self, layout: Layout, buffers: Buffers, mask: Mask, batch_ndim: int, what: str
    ) -> None:
        mask = require_floats(layout, buffers, mask, what)
        part = subset(layout.unpacked(), mask)
        shapes, dtypes = zip(*compress(layout.describe(buffers), mask), strict=True)
        check_leading(what, dict(zip(part.paths, shapes, strict=True)), batch_ndim)
        self.shapes = [shape[batch_ndim:] for shape in shapes]
        self.size, self.dtype = sum(map(math.prod, self.shapes)), widest(dtypes)
        check_size(self.size, part.paths[0])
        self.layout = grouped(part, [0] * len(shapes), self.shapes)


@Planner
def _plan(make: Callable[[Layout, Mask], Job], what: str, layout: Layout, where: Any) -> Job:
    return make(layout, resolve(layout, where, what))


def _covered(layout: Layout, mask: Mask, what: str) -> tuple[Cover, Mask]:
    # With nothing selected, the body raises. It needs all leaves to tell why.
    cover = Cover(layout, mask if 1 in mask else layout.everything)
    return cover, partners(cover.layout, subset(layout, mask))


@lru_cache(CACHE_SIZE)
def _ravel_job(layout: Layout, mask: Mask) -> Job:
    cover, mask = _covered(layout, mask, "ravel")

    def body(_: Columns, read: Columns, extra: Any, static: Any) -> tuple[Columns, Any]:
        dtype, batch_ndim = static
        vector = _Vector(cover.layout, read[0], mask, batch_ndim, "ravel")
        dtype = vector.dtype if dtype is None else dtype
        if is_complex(vector.dtype) and not is_complex(dtype):
            raise ArgumentTypeError(
                f"ravel: {dtype} cannot hold the complex leaves. Leave dtype= out."
            )
        (buffer,) = regroup(vector.layout, (cover.layout, read[0]), dtypes=[dtype])
        if not vector.layout.shared:  # A single leaf is a buffer in its own shape.
            buffer = step(_reshaped, (batch_ndim, (vector.size,)), buffer)
        return [], buffer

    return Job("ravel", body, [], [covered(cover)], leaves=len(mask))


@lru_cache(CACHE_SIZE)
def _unravel_job(layout: Layout, mask: Mask) -> Job:
    cover, mask = _covered(layout, mask, "unravel")

    def body(written: Columns, read: Columns, extra: Any, _: None) -> tuple[Columns, None]:
        old, given = written[0], read[0][0]
        vector = _Vector(cover.layout, old, mask, max(given.ndim - 1, 0), "unravel")
        _check_vector(given, vector)
        if not vector.layout.shared:
            given = step(_reshaped, (given.ndim - 1, vector.shapes[0]), given)
        sources = (vector.layout, (given,)), (cover.layout, old)
        return [regroup(cover.layout, *sources, dtypes=[x.dtype for x in old])], None

    return Job("unravel", body, [covered(cover)], [whole(["vector"])], leaves=len(mask))


def _reshaped(static: tuple[int, Shape], x: Any) -> Any:
    """`x` with its first `batch_ndim` axes, and then `shape`."""
    batch_ndim, shape = static
    return unsplit(x, x.ndim - batch_ndim).reshape(x.shape[:batch_ndim] + shape)


def _check_vector(given: Any, vector: _Vector) -> None:
    if not is_floating(given.dtype) or is_complex(given.dtype) != is_complex(vector.dtype):
        raise ArgumentTypeError(
            f"unravel: the vector is {given.dtype}, but the leaves ravel to {vector.dtype}. "
            "Convert it with .astype."
        )
    if given.shape[-1:] != (vector.size,):
        rows: list[Row] = [
            (path, f"{shape} takes {math.prod(shape)}")
            for path, shape in zip(vector.layout.paths, vector.shapes, strict=True)
        ]
        headline = (
            f"unravel: the vector has shape {given.shape}, but its last axis needs length "
            f"{vector.size}."
        )
        remedy = "Pass the where= that ravel was given, and one unstacked tree as like."
        raise StructureError(listing(headline, rows, remedy))
