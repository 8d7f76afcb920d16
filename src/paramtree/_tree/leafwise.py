"""`map`: calling a function on each leaf, with its partners in other trees."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from paramtree._base.arrays import ARRAYS, check_fits_int32
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing, printable
from paramtree._exec.guards import check_alive
from paramtree._exec.regroup import regroup
from paramtree._layout.pairing import LEAVE_OUT, check_pair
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
    ours, partners = flat.types_by_path(mask), []
    for n, other in enumerate(others, 2):
        theirs = flatten(other)
        check_pair(
            "map",
            ("tree 1", ours),
            (f"tree {n}", theirs.types_by_path()),
            "To map over only part of the first tree, pass where=.",
            unfit_remedy=LEAVE_OUT,
            fits=lambda a, b: b[0] in (a[0], ()),
            allow_extra=where is not None,
        )
        # `Params` must not share NumPy's memory, which JAX may do for an argument of `fn`.
        copies = (x.copy() if isinstance(x, np.ndarray) else x for x in theirs.buffers)
        theirs = theirs.with_buffers(tuple(copies)) if is_node(tree) else theirs
        partners.append(theirs.by_path())
    leaves = list(flat.leaves())
    for i, path in enumerate(layout.paths):
        if not mask[i]:
            continue
        operands = [leaves[i], *(partner[path] for partner in partners)]
        check_alive([path] * len(operands), operands)
        if any(isinstance(x, jax.Array) for x in operands):
            operands = [check_fits_int32(path, x) for x in operands]
        try:
            leaves[i] = fn(path, *operands) if with_path else fn(*operands)
        except Exception as error:
            error.add_note(f"In pt.map, at '{printable(path)}'.")
            raise
        if is_node(tree) and isinstance(leaves[i], np.ndarray):
            leaves[i] = leaves[i].copy()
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
