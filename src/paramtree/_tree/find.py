"""`find`: selecting leaves by what they are, where other selectors see only their paths."""

from collections.abc import Callable
from typing import Any

import jax

from paramtree._base.arrays import PyTree
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._exec.flat import AnyFlat
from paramtree._layout.selectors import Selector, of_paths
from paramtree._layout.tags import STATE, Tags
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


def _inside(tree: PyTree, flat: AnyFlat, classes: Any) -> dict[str, Tags]:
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
