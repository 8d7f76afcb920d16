"""Work on trees leaf by leaf: `map`, `stack` and `unstack`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

from paramtree._base.axes import rows_of, stacked
from paramtree._base.dtypes import ARRAYS, shape_of, unwrapped
from paramtree._base.errors import ArgumentError, StructureError
from paramtree._base.messages import Row, listing, printable
from paramtree._exec.checks import check_alive
from paramtree._exec.regroup import regroup
from paramtree._layout.pairing import LEAVE_OUT, check_pair, described
from paramtree._layout.selectors import Where, resolve
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node

T = TypeVar("T")


def map(
    fn: Callable[..., Any],
    tree: T,
    *others: Any,
    where: "Where | None" = None,
    with_path: bool = False,
) -> T:
    """Apply `fn` to each selected leaf of `tree` and to its partners in `others`.

    Trees are paired by path, whatever their types and tags. A partner has the leaf's shape or is a
    scalar, as in a mask. `fn` sees each parameter of a `Packed`, and not its buffers.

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
        StructureError: If the trees do not pair, or `fn` changes the shape of a leaf that shares a
            buffer of a `Packed`, or the dtype of only some in that buffer.

    Examples:
        >>> total = pt.map(jnp.add, {"a": {"w": 1.0}}, pt.Params({"a/w": 2.0}))
        >>> float(total["a"]["w"])
        3.0
    """
    flat = flatten(tree)
    layout, mask = flat.layout, resolve(flat.layout, where, "map")
    ours, partners = described(*flat.source, mask), []
    for n, other in enumerate(others, 2):
        theirs = flatten(other)
        check_pair(
            "map",
            ("tree 1", ours),
            (f"tree {n}", described(*theirs.source)),
            "To map over only part of the first tree, pass where=.",
            unfit_remedy=LEAVE_OUT,
            fits=lambda a, b: b[0] in (a[0], ()),
            allow_extra=where is not None,
        )
        # `fn` may return its argument, and `Params` must not share NumPy's memory.
        own = (x.copy() if isinstance(x, np.ndarray) else x for x in theirs.buffers)
        theirs = theirs.holding(tuple(own)) if is_node(tree) else theirs
        partners.append(theirs.by_path())
    leaves = list(flat.leaves())
    for i, path in enumerate(layout.paths):
        if not mask[i]:
            continue
        operands = [leaves[i], *(partner[path] for partner in partners)]
        check_alive([path] * len(operands), operands)
        if any(isinstance(x, jax.Array) for x in operands):
            operands = [unwrapped(path, x) for x in operands]
        try:
            leaves[i] = fn(path, *operands) if with_path else fn(*operands)
        except Exception as error:
            error.add_note(f"In pt.map, at '{printable(path)}'.")
            raise
    changed: list[Row] = [
        (layout.paths[i], "no longer fits the buffer that it shares")
        for members, _ in layout.shared
        for i in members
        if not isinstance(leaves[i], ARRAYS)
        or leaves[i].dtype != leaves[members[0]].dtype
        or leaves[i].shape != flat.buffers[layout.places[i][0]].shape[:-1] + layout.packed_shapes[i]
    ]
    if changed:
        headline = "map: fn changes the shapes in a Packed, or only some dtypes."
        raise StructureError(listing(headline, changed, "Call pt.unpack first."))
    return flat.rebuild(regroup(layout, (layout.unpacked(), leaves)))


def stack(trees: Iterable[T]) -> T:
    """One tree like the first, whose leaves have a leading axis over `trees`."""
    flats = [flatten(tree).on_device() for tree in trees]
    if not flats:
        raise ArgumentError("stack needs at least one tree.")
    first, columns = flats[0], []
    ours, dtypes = described(*first.source), [x.dtype for x in first.buffers]
    for n, flat in enumerate(flats):
        theirs = (f"tree {n}", described(*flat.source))
        check_pair("stack", ("tree 0", ours), theirs, "All trees need the same paths and shapes.")
        columns.append(regroup(first.layout, flat.source, dtypes=dtypes))
    return first.rebuild(stacked(row) for row in zip(*columns, strict=True))


def unstack(tree: T) -> list[T]:
    """The trees along the leading axis of `tree`: the inverse of `stack`."""
    flat = flatten(tree).on_device()
    layout, shapes = flat.layout, [shape for shape, _ in flat.describe()]
    if not shapes:
        raise ArgumentError("unstack: the tree has no arrays, so it has no leading axis.")
    rows: list[Row] = [
        (path, f"has shape {shape}")
        for path, shape in zip(layout.paths, shapes, strict=True)
        if not shape or shape[0:1] != shapes[0][0:1]
    ]
    if rows:
        headline = (
            f"unstack: leaves need the leading axis of the first, whose shape is {shapes[0]}."
        )
        raise StructureError(listing(headline, rows, "Select the stacked leaves first."))
    if any(len(shape_of(flat.buffers[layout.places[m[0]][0]])) < 2 for m, _ in layout.shared):
        raise StructureError(
            "unstack: the leading axis lies inside the packed buffers. Call pt.unpack first, or "
            "stack packed trees instead of packing a stack."
        )
    return [flat.rebuild(row) for row in zip(*(rows_of(x) for x in flat.buffers), strict=True)]
