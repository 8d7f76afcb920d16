"""`map`: calling a function on each leaf, with its partners in other trees."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
from typing import TypeVar

import jax
import numpy as np

from paramtree._base.arrays import ARRAYS, Array, ArrayType, PyTree, check_fits_int32, shape_of
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing, printable
from paramtree._base.tracing import is_concrete
from paramtree._exec.flat import AnyFlat
from paramtree._exec.guards import check_alive
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.masks import Mask, positions_of
from paramtree._layout.pairing import LEAVE_OUT, check_pair
from paramtree._layout.picks import Getter, Picks
from paramtree._layout.selectors import Where, resolve
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node

T = TypeVar("T")


def map(
    fn: Callable[..., PyTree],
    tree: T,
    *others: PyTree,
    where: "Where | None" = None,
    with_path: bool = False,
) -> T:
    """Apply `fn` to each selected leaf of `tree` and to its partners in `others`.

    Trees are paired by path, whatever their types and tags. A partner has the leaf's shape or is a
    scalar, as in a mask. `fn` sees each parameter of a `Packed`, and not its buffers. It may
    change the leading axes of a packed stack, as a mean over the members does.

    Args:
        fn: Takes one leaf from each tree.
        tree: Any pytree.
        *others: Trees with the same paths. With `where` they need only the selected ones.
        where: The leaves to change. The rest stay.
        with_path: Call `fn(path, leaf, ...)`.

    Returns:
        A tree with the type and the tags of `tree`. The leaves outside `where` may share their
            buffers with it.

    Raises:
        StructureError: If the trees do not pair, or `fn` changes the packed axes of a leaf that
            shares a buffer, or the leading axes or the dtype of only some in that buffer.

    Examples:
        >>> total = pt.map(jnp.add, {"a": {"w": 1.0}}, pt.Params({"a/w": 2.0}))
        >>> float(total["a"]["w"])
        3.0
    """
    flat = flatten(tree)
    layout = flat.layout
    mask = resolve(layout, where, "map")
    selected, paths = _selection(layout, mask)
    # `Params` must not share NumPy's memory, which its owner may go on to change.
    copies_numpy = is_node(tree)

    leaves = flat.leaves()
    ours = selected.pick(leaves)
    columns = [ours]
    for n, other in enumerate(others, 2):
        theirs = flatten(other)
        columns.append(_partners(flat, mask, ours, theirs, n, allow_extra=where is not None))
    are_on_devices = all(_are_on_devices(column) for column in columns)
    if copies_numpy and not are_on_devices:  # JAX may share an argument's memory with its result.
        columns[1:] = [_with_numpy_copied(partners) for partners in columns[1:]]

    results = []
    for path, operands in zip(paths, zip(*columns, strict=True), strict=True):
        # Each leaf is checked only now, since an `fn` that donates may have deleted a tied one.
        if not are_on_devices or True in [x.is_deleted() for x in operands]:
            _check_operands(path, operands)
        try:
            result = fn(path, *operands) if with_path else fn(*operands)
        except Exception as error:
            error.add_note(f"In pt.map, at '{printable(path)}'.")
            raise
        if copies_numpy and isinstance(result, np.ndarray):
            result = result.copy()
        results.append(result)

    leaves = selected.put(leaves, results)
    if layout.shared:
        _check_still_packs(layout, leaves)
    return flat.rebuild(regroup(layout, Source(layout.unpacked(), leaves)))


@lru_cache(CACHE_SIZE)
def _selection(layout: Layout, mask: Mask) -> tuple[Picks, tuple[str, ...]]:
    """The leaves that `mask` selects, and their paths."""
    selected = Picks(positions_of(mask), len(mask))
    return selected, selected.pick(layout.paths)


@lru_cache(CACHE_SIZE)
def _pairing(layout: Layout, mask: Mask, other: Layout, allow_extra: bool) -> Getter | None:
    """What picks the selected paths from the leaves of `other`, or `None` if they do not pair."""
    paths = list(compress(layout.paths, mask))
    has_all = all(path in other.index for path in paths)
    has_extra = len(other.paths) > len(paths)
    if not has_all or (has_extra and not allow_extra):
        return None
    return Picks([other.index[path] for path in paths], len(other.paths)).pick


def _partners(
    flat: AnyFlat, mask: Mask, ours: Buffers, theirs: AnyFlat, n: int, *, allow_extra: bool
) -> Buffers:
    """The leaves of tree `n`, which is `theirs`, for `ours`: the leaves of `flat` in `mask`."""
    pick = _pairing(flat.layout, mask, theirs.layout, allow_extra)
    partners = () if pick is None else pick(theirs.leaves())
    if pick is None or not _shapes_pair(ours, partners):
        check_pair(
            "map",
            ("tree 1", flat.types_by_path(mask)),
            (f"tree {n}", theirs.types_by_path()),
            "To map over only part of the first tree, pass where=.",
            unfit_remedy=LEAVE_OUT,
            fits=_is_same_shape_or_scalar,
            allow_extra=allow_extra,
        )
    return partners


def _is_same_shape_or_scalar(ours: ArrayType, theirs: ArrayType) -> bool:
    return theirs.shape in (ours.shape, ())


def _shapes_pair(ours: Buffers, theirs: Buffers) -> bool:
    """`_is_same_shape_or_scalar` for all leaves, without reading their dtypes."""
    for leaf, partner in zip(ours, theirs, strict=True):
        shape = getattr(partner, "shape", ())
        if shape != () and shape != getattr(leaf, "shape", ()):
            return False
    return True


def _with_numpy_copied(leaves: Buffers) -> Buffers:
    return tuple([x.copy() if isinstance(x, np.ndarray) else x for x in leaves])


def _check_operands(path: str, operands: Buffers) -> None:
    """Raise for a deleted array, or for a host integer that JAX would wrap into 32 bits."""
    if any(isinstance(x, jax.Array) for x in operands):
        check_alive([path] * len(operands), operands)
        for x in operands:
            check_fits_int32(path, x)


def _are_on_devices(leaves: Buffers) -> bool:
    """Whether all are JAX arrays and no tracers. One leaf of each type shows it."""
    return all(is_concrete(x) for x in {type(x): x for x in leaves}.values())


def _check_still_packs(layout: Layout, leaves: Sequence[Array]) -> None:
    """Raise unless the new `leaves` can be joined into the shared buffers of `layout`."""
    rows: list[Row] = []
    for group in layout.shared:
        first = group.members[0]
        # The leading axes stand outside the buffer, so they may change if they do for all.
        first_shape = shape_of(leaves[first])
        leading = first_shape[: max(len(first_shape) - len(group.shapes[0]), 0)]
        for i, shape in zip(group.members, group.shapes, strict=True):
            leaf = leaves[i]
            has_shape = isinstance(leaf, ARRAYS) and leaf.shape == leading + shape
            if not has_shape or leaf.dtype != getattr(leaves[first], "dtype", None):
                rows.append((layout.paths[i], "no longer fits the buffer that it shares"))
    if rows:
        headline = "map: fn changes the shapes in a Packed, or only some dtypes."
        raise StructureError(listing(headline, rows, "Call pt.unpack first."))
