"""Flat vectors: a tree's selected floating leaves as one more grouping of its buffers."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from paramtree._base.axes import unsplit
from paramtree._base.dtypes import Shape, floating_dtype, is_complex, is_floating, to_device, widest
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import Row, listing
from paramtree._exec.dispatch import Program, each
from paramtree._exec.regroup import regroup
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
from paramtree._layout.selectors import IS_TRAINABLE, Planner, Where, require_floats, resolve
from paramtree._tree.flat import flatten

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
        where: The leaves to take.
        dtype: By default, the widest among the leaves.
        batch_ndim: How many leading axes to keep, as for a stacked population.

    Examples:
        >>> pt.ravel({"b": jnp.array([3.0]), "a": jnp.array([[1.0, 2.0]]), "n": jnp.int32(7)})
        Array([1., 2., 3.], dtype=float32)
    """
    if not isinstance(batch_ndim, int) or batch_ndim < 0:
        raise ArgumentError(f"ravel: batch_ndim must be an int of 0 or more, not {batch_ndim!r}.")
    flat, dtype = flatten(tree), None if dtype is None else floating_dtype(dtype, "ravel")
    cover, program = _plan.given(where)(_ravel_plan, "ravel", flat.layout, where)
    vector: jax.Array = program(
        (), cover.pick(flat.buffers), (), (dtype, batch_ndim), False, flat.foreign
    )[1]
    return vector


def unravel(vector: Any, like: T, where: "Where | None" = IS_TRAINABLE) -> T:
    """`like` with the leaves that `ravel` takes replaced from `vector`.

    Each leaf keeps its dtype and its devices. Leading axes of `vector`, as in a population, go to
    every leaf, also to those that are not selected.

    Examples:
        >>> pt.unravel(np.arange(6.0).reshape(3, 2), {"w": jnp.zeros((2, 1))})["w"].shape
        (3, 2, 1)
    """
    if not isinstance(vector, jax.Array):
        vector = to_device(
            "vector", np.asarray(vector) if isinstance(vector, (list, tuple)) else vector
        )
    flat, lead = flatten(like), vector.shape[:-1]
    cover, program = _plan.given(where)(_unravel_plan, "unravel", flat.layout, where)
    buffers = flat.buffers
    if lead:
        buffers = flat.on_device().buffers
        buffers = each(_repeat, [lead] * len(buffers), buffers, buffers, lead=len(lead))
    new, _ = program(cover.pick(buffers), (vector,), (), None, False, flat.foreign)
    result: T = flat.rebuild(cover.put(buffers, new))
    return result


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
        self.lead: Shape = shapes[0][:batch_ndim]
        rows: list[Row] = [
            (path, f"has shape {shape}")
            for path, shape in zip(part.paths, shapes, strict=True)
            if len(shape) < batch_ndim or shape[:batch_ndim] != self.lead
        ]
        if rows:
            headline = (
                f"{what}: with batch_ndim={batch_ndim}, all leaves need the same leading axes."
            )
            raise StructureError(listing(headline, rows, f"The first leaf has shape {shapes[0]}."))
        self.shapes = [shape[batch_ndim:] for shape in shapes]
        self.size, self.dtype = sum(map(math.prod, self.shapes)), widest(dtypes)
        check_size(self.size, part.paths[0])
        self.layout = grouped(part, [0] * len(shapes), self.shapes)


@Planner
def _plan(
    make: Callable[[Layout, Mask], tuple[Cover, Program]], what: str, layout: Layout, where: Any
) -> tuple[Cover, Program]:
    return make(layout, resolve(layout, where, what))


def _covered(layout: Layout, mask: Mask, what: str) -> tuple[Cover, Mask]:
    # With nothing selected, the body raises. It needs all leaves to tell why.
    cover = Cover(layout, mask if 1 in mask else layout.everything)
    return cover, partners(cover.layout, subset(layout, mask))


@lru_cache(CACHE_SIZE)
def _ravel_plan(layout: Layout, mask: Mask) -> tuple[Cover, Program]:
    cover, mask = _covered(layout, mask, "ravel")

    def body(_: Buffers, read: Buffers, extra: Any, static: Any, donate: bool = False) -> Any:
        dtype, batch_ndim = static
        vector = _Vector(cover.layout, read, mask, batch_ndim, "ravel")
        dtype = vector.dtype if dtype is None else dtype
        if is_complex(vector.dtype) and not is_complex(dtype):
            raise ArgumentTypeError(
                f"ravel: {dtype} cannot hold the complex leaves. Leave dtype= out."
            )
        (buffer,) = regroup(vector.layout, (cover.layout, read), dtypes=[dtype])
        return (), unsplit(buffer, buffer.ndim - batch_ndim).reshape((*vector.lead, vector.size))

    return cover, Program("ravel", body, cover.layout.buffer_names, len(mask))


@lru_cache(CACHE_SIZE)
def _unravel_plan(layout: Layout, mask: Mask) -> tuple[Cover, Program]:
    cover, mask = _covered(layout, mask, "unravel")

    def body(old: Buffers, read: Buffers, extra: Any, _: None, donate: bool = False) -> Any:
        (given,) = read
        vector = _Vector(cover.layout, old, mask, max(given.ndim - 1, 0), "unravel")
        _check_vector(given, vector)
        if not vector.layout.shared:
            given = unsplit(given, 1).reshape(vector.lead + vector.shapes[0])
        sources = (vector.layout, (given,)), (cover.layout, old)
        new = regroup(cover.layout, *sources, dtypes=[x.dtype for x in old])
        return each(_take, [None] * len(old), old, new), None

    names = [*cover.layout.buffer_names, "vector"]
    return cover, Program("unravel", body, names, len(mask), template=True)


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


def _repeat(lead: Shape, old: Any, new: Any, position: Any) -> Any:
    return jnp.broadcast_to(old, lead + old.shape)


def _take(mode: None, old: Any, new: Any, position: Any) -> Any:
    return new
