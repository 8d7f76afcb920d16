"""Flat vectors: a tree's selected floating leaves as one more grouping of its buffers."""

import math
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from paramtree._base.arrays import PyTree, Shape
from paramtree._base.axes import unsplit
from paramtree._base.devices import move_each, to_device
from paramtree._base.dtypes import DType, canonical, castable, floating_dtype, is_complex, widest
from paramtree._base.errors import ArgumentTypeError, ParamtreeError, StructureError
from paramtree._base.messages import listing
from paramtree._base.offload import to_device_memory
from paramtree._base.shardings import shardings_of
from paramtree._exec.copying import copy_buffers, copy_passed_on
from paramtree._exec.flat import AnyFlat, Types, bare
from paramtree._exec.jobs import RegroupJob
from paramtree._exec.overflow import check_casts, check_overflow
from paramtree._exec.program import Columns
from paramtree._exec.regroup import needs_windows, regroup
from paramtree._layout.layout import CACHE_SIZE, Cover, Layout, check_size, layout_of_names
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import check_batch_ndim, check_leading
from paramtree._layout.selectors import IS_TRAINABLE, Planner, Where, require_floats, resolve
from paramtree._tree.flatten import flatten

T = TypeVar("T")


def ravel(
    tree: PyTree,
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
    vector = _vector_of(flat, where, batch_ndim, "ravel")
    if dtype is not None and is_complex(vector.dtype) and not is_complex(dtype):
        raise ArgumentTypeError(f"ravel: {dtype} cannot hold the complex leaves. Leave dtype= out.")
    if dtype is not None:
        check_casts("ravel", flat, [dtype] * len(flat.buffers), where)
    result: jax.Array = vector.join([flat], vector.dtype if dtype is None else dtype)[0]
    return result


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
    if lead:
        flat = flat.with_buffers(copy_buffers(flat.on_device().buffers, lead=lead))
    plan = _vector_of(flat, where, len(lead), "unravel")
    fits = vector.dtype == plan.dtype or castable(vector.dtype, plan.dtype)
    if not fits or vector.shape[-1:] != (plan.size,):
        raise _misfit(vector, plan)
    check_overflow("unravel", bare(plan.layout, (vector,)), flat)
    tree: T = plan.cut([flat, bare(_VECTOR, (vector,))])[0]
    return tree


def ravel_index(tree: PyTree, where: "Where | None" = IS_TRAINABLE) -> dict[str, slice]:
    """Where each leaf stands in `ravel(tree, where)`."""
    vector = _vector_of(flatten(tree), where, 0, "ravel_index")
    stops = list(accumulate(map(math.prod, vector.shapes)))
    return dict(zip(vector.layout.paths, map(slice, [0, *stops], stops), strict=True))


def _vector_of(flat: AnyFlat, where: "Where | None", batch_ndim: int, what: str) -> "_Vector":
    types = flat.types(), jax.enable_x64.value
    return _plan.given(where)(flat.layout, types, where, batch_ndim, what)


_Types = tuple[Types, bool]  # With JAX's setting for 64 bits, which decides what they become.


@Planner
def _plan(layout: Layout, types: _Types, where: Any, batch_ndim: int, what: str) -> "_Vector":
    return _vectors(layout, types, resolve(layout, where, what), batch_ndim, what)


class _Vector:
    """The layout in which the selected floating leaves share one buffer, and the ways there."""

    def __init__(
        self, layout: Layout, types: _Types, mask: Mask, batch_ndim: int, what: str
    ) -> None:
        buffers = [jax.ShapeDtypeStruct(shape, canonical(dtype)) for shape, dtype in types[0].each]
        described = layout.describe(buffers)
        cover, mask = Cover(layout, mask), require_floats(layout, described, mask, what)
        part, self._batch_ndim = layout.unpacked().subset(mask), batch_ndim
        shapes, dtypes = zip(*compress(described, mask), strict=True)
        check_leading(what, dict(zip(part.paths, shapes, strict=True)), batch_ndim)
        self.shapes = [shape[batch_ndim:] for shape in shapes]
        self.size, self.dtype = sum(map(math.prod, self.shapes)), widest(dtypes)
        check_size(self.size, part.paths[0])
        self.layout = part.group_by([0] * len(shapes), self.shapes)
        self._covered = cover.layout
        self._dtypes = [x.dtype for x in cover.pick(buffers)]
        is_long = needs_windows(self.layout, cover.layout)
        self.join = RegroupJob(what, self._join, self._join, [], [cover], is_long=is_long)
        is_long = needs_windows(cover.layout, self.layout, cover.layout)
        self.cut = RegroupJob(
            what, self._cut, self._cut_and_move, [cover], [Cover(_VECTOR)], is_long=is_long
        )

    def _join(
        self, _: Columns, read: Columns, dtype: DType, place: Sharding | None
    ) -> tuple[Columns, Any]:
        (x,) = regroup(self.layout, (self._covered, read[0]), dtypes=[dtype], place=place)
        return [], to_device_memory(x if self.layout.shared else self._reshape(x, (self.size,)))

    def _cut(
        self, written: Columns, read: Columns, _: None, place: Sharding | None
    ) -> tuple[Columns, None]:
        given = read[0] if self.layout.shared else [self._reshape(read[0][0], self.shapes[0])]
        sources = (self.layout, given), (self._covered, written[0])
        is_cast = self._dtypes.count(given[0].dtype) < len(self._dtypes)
        dtypes = self._dtypes if is_cast else None
        return [regroup(self._covered, *sources, dtypes=dtypes, place=place)], None

    def _cut_and_move(
        self, written: Columns, read: Columns, _: None, place: Sharding | None
    ) -> tuple[Columns, None]:
        new = self._cut(written, read, None, place)[0][0]
        if place is None or len(self.layout.paths) < len(self._covered.paths):
            new = copy_passed_on(new, (*written[0], *read[0]))
        if place is None or place.num_devices > 1:
            pairs = zip(shardings_of(new), shardings_of(written[0]), strict=True)
            new = move_each(new, [None if found == wanted else wanted for found, wanted in pairs])
        return [new], None

    def _reshape(self, x: jax.Array, shape: Shape) -> Any:
        """A single leaf is a buffer in its own shape."""
        n = self._batch_ndim
        return unsplit(x, x.ndim - n).reshape(x.shape[:n] + shape)


_vectors = lru_cache(CACHE_SIZE)(_Vector)
_VECTOR = layout_of_names(["vector"])


def _misfit(given: jax.Array, vector: _Vector) -> ParamtreeError:
    if not castable(given.dtype, vector.dtype):
        return ArgumentTypeError(
            f"unravel: the vector is {given.dtype}, but the leaves ravel to {vector.dtype}. "
            "Convert it with .astype."
        )
    rows = [
        (path, f"{shape} takes {math.prod(shape)}")
        for path, shape in zip(vector.layout.paths, vector.shapes, strict=True)
    ]
    headline = (
        f"unravel: the vector has shape {given.shape}, but its last axis needs length "
        f"{vector.size}."
    )
    remedy = "Pass the where= that ravel was given, and one unstacked tree as like."
    return StructureError(listing(headline, rows, remedy))
