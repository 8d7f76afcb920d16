"""Flat vectors: a tree's selected floating leaves as one more grouping of its buffers."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, compress, pairwise, starmap
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from paramtree._base.arrays import Array, PyTree, Shape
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
from paramtree._exec.regroup import Source, needs_windows, regroup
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
    flat = flatten(tree)
    asked = None if dtype is None else floating_dtype(dtype, "ravel")
    plan = _plan_for(flat, where, batch_ndim, "ravel")
    if asked is not None:
        if is_complex(plan.dtype) and not is_complex(asked):
            raise ArgumentTypeError(
                f"ravel: {asked} cannot hold the complex leaves. Leave dtype= out."
            )
        check_casts("ravel", flat, [asked] * len(flat.buffers), where)
    vector: jax.Array = plan.join([flat], plan.dtype if asked is None else asked).pop()
    return vector


def unravel(
    vector: ArrayLike | Sequence[object], like: T, where: "Where | None" = IS_TRAINABLE
) -> T:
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
        if isinstance(vector, (list, tuple)):
            vector = np.asarray(vector)
        vector = to_device("vector", vector)
    flat = flatten(like)
    lead = vector.shape[:-1]
    if lead:
        flat = flat.with_buffers(copy_buffers(flat.on_device().buffers, lead=lead))
    plan = _plan_for(flat, where, len(lead), "unravel")
    dtype_fits = vector.dtype == plan.dtype or castable(vector.dtype, plan.dtype)
    if not dtype_fits or vector.shape[-1:] != (plan.size,):
        raise _misfit(vector, plan)
    check_overflow("unravel", bare(plan.layout, (vector,)), flat)
    tree: T
    tree, _ = plan.cut([flat, bare(_VECTOR, (vector,))])
    return tree


def ravel_index(tree: PyTree, where: "Where | None" = IS_TRAINABLE) -> dict[str, slice]:
    """Where each leaf stands in `ravel(tree, where)`."""
    return dict(_plan_for(flatten(tree), where, 0, "ravel_index").slices)


def _plan_for(flat: AnyFlat, where: "Where | None", batch_ndim: int, what: str) -> "_Plan":
    x64 = jax.enable_x64.value
    return _plan_by_selector.given(where)(flat.layout, flat.types(), x64, where, batch_ndim, what)


@Planner
def _plan_by_selector(
    layout: Layout, types: Types, x64: bool, where: "Where | None", batch_ndim: int, what: str
) -> "_Plan":
    # A selector function is asked on each call. The second cache still spares it a compilation.
    return _plan_by_mask(layout, types, x64, resolve(layout, where, what), batch_ndim, what)


class _Plan:
    """The layout in which the selected floating leaves share one buffer, and jobs to and from it.

    `x64` only tells cache entries apart: that option of JAX decides the dtypes of NumPy leaves.

    Attributes:
        layout: That of the vector.
        shapes: The shape of each of its leaves, without the batch axes.
        size: Its length.
        dtype: The widest among its leaves.
        join: Makes the vector of a tree, in the dtype that is its static argument.
        cut: Makes a new tree of a tree and a vector.
    """

    def __init__(
        self, layout: Layout, types: Types, x64: bool, mask: Mask, batch_ndim: int, what: str
    ) -> None:
        buffers: list[Any] = [jax.ShapeDtypeStruct(x.shape, canonical(x.dtype)) for x in types.each]
        described = layout.describe(buffers)
        cover = Cover(layout, mask)
        floats = require_floats(layout, described, mask, what)
        part = layout.unpacked().subset(floats)
        shapes, dtypes = zip(*compress(described, floats), strict=True)
        check_leading(what, dict(zip(part.paths, shapes, strict=True)), batch_ndim)
        self.shapes = [shape[batch_ndim:] for shape in shapes]
        self.size = sum(map(math.prod, self.shapes))
        self.dtype = widest(dtypes)
        check_size(self.size, part.paths[0])
        self.layout = part.group_by([0] * len(shapes), self.shapes)  # One key gives one buffer.
        self._batch_ndim = batch_ndim
        self._covered = cover.layout
        self._dtypes = [x.dtype for x in cover.pick(buffers)]
        is_long = needs_windows(self.layout, cover.layout)
        self.join = RegroupJob(what, self._join, self._join, [], [cover], is_long=is_long)
        is_long = needs_windows(cover.layout, self.layout, cover.layout)
        self.cut = RegroupJob(
            what, self._cut, self._cut_and_move, [cover], [Cover(_VECTOR)], is_long=is_long
        )

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Where each leaf stands in the vector."""
        edges = accumulate(map(math.prod, self.shapes), initial=0)
        return dict(zip(self.layout.paths, starmap(slice, pairwise(edges)), strict=True))

    def _join(
        self, written: Columns, read: Columns, dtype: DType, place: Sharding | None
    ) -> tuple[Columns, Array]:
        (buffers,) = read
        source = Source(self._covered, buffers)
        (vector,) = regroup(self.layout, source, dtypes=[dtype], place=place)
        if not self.layout.shared:
            vector = self._reshape_only_leaf(vector, (self.size,))
        return [], to_device_memory(vector)

    def _cut(
        self, written: Columns, read: Columns, static: None, place: Sharding | None
    ) -> tuple[Columns, None]:
        (old,) = written
        ((vector,),) = read
        if not self.layout.shared:
            vector = self._reshape_only_leaf(vector, *self.shapes)
        sources = Source(self.layout, [vector]), Source(self._covered, old)
        # Without `dtypes`, `regroup` spares itself a look at each leaf.
        needs_cast = self._dtypes.count(vector.dtype) < len(self._dtypes)
        dtypes = self._dtypes if needs_cast else None
        return [regroup(self._covered, *sources, dtypes=dtypes, place=place)], None

    def _cut_and_move(
        self, written: Columns, read: Columns, static: None, place: Sharding | None
    ) -> tuple[Columns, None]:
        """`_cut` outside a program, which would give new buffers in the old ones' shardings."""
        (old,) = written
        (vectors,) = read
        (new,), _ = self._cut(written, read, None, place)
        keeps_some_leaves = len(self.layout.paths) < len(self._covered.paths)
        if place is None or keeps_some_leaves:
            new = copy_passed_on(new, (*old, *vectors))
        if place is None or place.num_devices > 1:
            pairs = zip(shardings_of(new), shardings_of(old), strict=True)
            new = move_each(new, [None if found == wanted else wanted for found, wanted in pairs])
        return [new], None

    def _reshape_only_leaf(self, x: Array, shape: Shape) -> Array:
        """A layout keeps a leaf that shares no buffer in its own shape, and a vector is flat."""
        n = self._batch_ndim
        return unsplit(x, x.ndim - n).reshape(x.shape[:n] + shape)


_plan_by_mask = lru_cache(CACHE_SIZE)(_Plan)
_VECTOR = layout_of_names(["vector"])


def _misfit(given: jax.Array, plan: _Plan) -> ParamtreeError:
    if not castable(given.dtype, plan.dtype):
        return ArgumentTypeError(
            f"unravel: the vector is {given.dtype}, but the leaves ravel to {plan.dtype}. "
            "Convert it with .astype."
        )
    rows = [
        (path, f"{shape} takes {math.prod(shape)}")
        for path, shape in zip(plan.layout.paths, plan.shapes, strict=True)
    ]
    headline = (
        f"unravel: the vector has shape {given.shape}, but its last axis needs length {plan.size}."
    )
    remedy = "Pass the where= that ravel was given, and one unstacked tree as like."
    return StructureError(listing(headline, rows, remedy))
