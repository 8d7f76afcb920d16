"""Calling a function on each leaf: `map` and `find`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from paramtree._base.arrays import ARRAYS, PyTree, check_fits_int32
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._base.messages import Row, listing, printable, shorten
from paramtree._exec.guards import check_alive
from paramtree._exec.job import Flat
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import STATE, Tags
from paramtree._layout.pairing import LEAVE_OUT, check_pair
from paramtree._layout.selectors import Selector, Where, of_paths, resolve
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import is_flax_filter, nnx_class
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


# `find`: selecting leaves by what they are, where other selectors see only their paths.


def find(tree: PyTree, test: Callable[[str, Any], object] | type | tuple[type, ...]) -> Selector:
    """A selector of the paths in `tree` whose leaves pass `test`.

    It holds only paths, so it also serves the tree's packed form, its gradients and its files. Like
    a glob, it raises where it is used on a tree that has none of them, unless it is wrapped in
    `pt.match(..., optional=True)`.

    Args:
        tree: Any pytree.
        test: A function of a path and its leaf. Or a class, or a tuple of them, which finds the
            leaves inside the nodes of that class, such as `nnx.Param` or `eqx.nn.Linear`. An
            `Optimizer` trains a class of NNX variables that is found so, as `wrt=` does.

    Examples:
        >>> p = pt.Params({"fc/w": jnp.ones((2, 2)), "fc/b": jnp.ones(2)})
        >>> list(p.select(pt.find(p, lambda path, leaf: leaf.ndim > 1)))
        ['fc/w']
    """
    classes: Any = test if isinstance(test, tuple) else (test,)
    if all(isinstance(kind, type) for kind in classes):
        flat = flatten(tree)
        variables = tuple(kind for kind in classes if issubclass(kind, nnx_class("Variable")))
        asked = _inside(tree, flat, variables) if variables else {}
        types = flat.types_by_path()
        trained = (p for p, tags in asked.items() if STATE in tags and is_floating(types[p][1]))
        return of_paths(_inside(tree, flat, classes), trained)
    if not callable(test):
        raise ArgumentTypeError(
            f"find takes a tree, and then a function (path, leaf) or a class, not "
            f"{shorten(repr(test))}. A glob needs no tree: use pt.match."
        )
    if is_flax_filter(test):
        raise ArgumentTypeError(
            f"find: the filter {shorten(repr(test))} would see arrays and no variables. Find each "
            "class, and combine the selectors, as in ~pt.find(model, nnx.Param)."
        )
    return of_paths(path for path, x in flatten(tree).by_path().items() if _passes(test, path, x))


def _inside(tree: PyTree, flat: Flat[Any], classes: Any) -> dict[str, Tags]:
    nodes, layout = jax.tree.leaves(tree, lambda x: isinstance(x, classes)), flat.layout
    found = flat.buffers_of([isinstance(x, classes) for x in nodes for _ in jax.tree.leaves(x)])
    rows = zip(layout.paths, layout.tags, layout.places, strict=True)
    return {path: tags for path, tags, (buffer, _, _) in rows if found[buffer]}


def _passes(test: Callable[..., object], path: str, leaf: Any) -> bool:
    try:
        return bool(test(path, leaf))
    except Exception as error:
        error.add_note(f"In find's test(path, leaf), which gives one bool, at '{shorten(path)}'.")
        raise
