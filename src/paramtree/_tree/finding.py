"""`find`: selecting leaves by what they are, where other selectors see only their paths."""

from collections.abc import Callable
from typing import Any

import jax

from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import notice, shorten
from paramtree._layout.selectors import Selector, of_paths
from paramtree._tree.flatten import flatten


def find(tree: Any, test: Callable[[str, Any], object] | type | tuple[type, ...]) -> Selector:
    """A selector of the paths in `tree` whose leaves pass `test`.

    It holds only paths, so it also serves the tree's packed form, its gradients and its files. Like
    a glob, it raises where it is used on a tree that has none of them, unless it is wrapped in
    `pt.match(..., optional=True)`.

    Args:
        tree: Any pytree.
        test: A function of a path and its leaf. Or a class, or a tuple of them, which finds the
            leaves inside the nodes of that class, such as `nnx.Param` or `eqx.nn.Linear`.

    Examples:
        >>> p = pt.Params({"fc/w": jnp.ones((2, 2)), "fc/b": jnp.ones(2)})
        >>> list(p.select(pt.find(p, lambda path, leaf: leaf.ndim > 1)))
        ['fc/w']
    """
    classes = test if isinstance(test, tuple) else (test,)
    if all(isinstance(own, type) for own in classes):
        return of_paths(_inside(tree, classes))
    if not callable(test):
        raise ArgumentTypeError(
            f"find takes a tree, and then a function (path, leaf) or a class, not "
            f"{shorten(repr(test))}. A glob needs no tree: use pt.match."
        )
    if type(test).__module__.startswith("flax."):
        raise ArgumentTypeError(
            f"find: the filter {shorten(repr(test))} would see arrays and no variables. Find each "
            "class, and combine the selectors, as in ~pt.find(model, nnx.Param)."
        )
    return of_paths(path for path, x in flatten(tree).by_path().items() if _passes(test, path, x))


def _inside(tree: Any, classes: Any) -> list[str]:
    flat, nodes = flatten(tree), jax.tree.leaves(tree, lambda x: isinstance(x, classes))
    boxes = [x for x in nodes if isinstance(x, classes) and not isinstance(x, (dict, list, float))]
    if any(list(map(type, jax.tree.leaves(x))) == [float] for x in boxes):
        notice(
            "find: a node of this class holds just a Python float, which counts as a setting and "
            "is neither found nor trained. Make it an array, as in nnx.Param(jnp.array(1.0))."
        )
    found = flat.buffers_of([isinstance(x, classes) for x in nodes for _ in jax.tree.leaves(x)])
    places = zip(flat.layout.paths, flat.layout.places, strict=True)
    return [path for path, (buffer, _, _) in places if found[buffer]]


def _passes(test: Callable[..., object], path: str, leaf: Any) -> bool:
    try:
        return bool(test(path, leaf))
    except Exception as error:
        error.add_note(f"In find's test(path, leaf), which gives one bool, at '{shorten(path)}'.")
        raise
