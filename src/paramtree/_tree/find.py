"""`find`: selecting leaves by what they are, where other selectors see only their paths."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax

from paramtree._base.arrays import PyTree
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._exec.flat import AnyFlat
from paramtree._layout.masks import Mask, positions_of
from paramtree._layout.selectors import Selector, of_paths
from paramtree._layout.tags import STATE
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import is_flax_filter, nnx_class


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
    if isinstance(test, type):
        return _find_classes(tree, (test,))
    if isinstance(test, tuple) and all(isinstance(kind, type) for kind in test):
        return _find_classes(tree, test)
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
    flat = flatten(tree)
    found = []
    for path, leaf in zip(flat.layout.paths, flat.leaves(), strict=True):
        try:
            if test(path, leaf):
                found.append(path)
        except Exception as error:
            note = f"In find's test(path, leaf), which gives one bool, at '{shorten(path)}'."
            error.add_note(note)
            raise
    return of_paths(found)


def _find_classes(tree: PyTree, classes: tuple[type, ...]) -> Selector:
    flat = flatten(tree)
    found = _inside(tree, flat, classes)
    variables = tuple(kind for kind in classes if issubclass(kind, nnx_class("Variable")))
    trained = []
    if variables:
        in_variables = found if variables == classes else _inside(tree, flat, variables)
        trained = _floating_state(flat, in_variables)
    return of_paths(compress(flat.layout.paths, found), trained)


def _inside(tree: PyTree, flat: AnyFlat, classes: tuple[type, ...]) -> Mask:
    """The paths of `flat`, which is `flatten(tree)`, that stand within nodes of `classes`."""
    is_inside = []  # For each pytree leaf.
    for node in jax.tree.leaves(tree, lambda x: isinstance(x, classes)):
        if isinstance(node, classes):
            is_inside += [True] * len(jax.tree.leaves(node))
        else:
            is_inside.append(False)
    by_buffer = flat.buffers_of(is_inside)
    return bytes([by_buffer[place.buffer] for place in flat.layout.places])


def _floating_state(flat: AnyFlat, mask: Mask) -> list[str]:
    """The paths of `mask` that an optimizer could train, but would pass over for their tags."""
    layout = flat.layout
    state = [i for i in positions_of(mask) if STATE in layout.tags[i]]
    if not state:
        return []
    types = flat.describe()
    return [layout.paths[i] for i in state if is_floating(types[i].dtype)]
