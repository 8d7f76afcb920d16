"""Whether two trees have the same settings, so that a stack may keep those of the first."""

import dataclasses
import inspect
from collections.abc import Container, Mapping, Sequence
from functools import partial
from numbers import Number
from types import FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from paramtree._base.arrays import ARRAYS, PyTree
from paramtree._base.errors import StructureError
from paramtree._base.messages import listing, shorten
from paramtree._base.tracing import is_tracer
from paramtree._tree.flatten import key_path
from paramtree._tree.node import is_node
from paramtree._tree.opaque import has_only_attributes, held_by, wrapped_by
from paramtree._tree.path_mapping import same_leaf


def check_same_settings(trees: Sequence[PyTree], arrays: Container[str]) -> None:
    """Raise unless `trees` agree in all but the leaves at the paths `arrays`."""
    first = _settings(trees[0], arrays)
    for n, tree in enumerate(trees[1:], 1):
        other = _settings(tree, arrays)
        # Trees of different types are paired by their arrays, and one may have no place for more.
        paths = first | other if type(tree) is type(trees[0]) else first.keys() & other.keys()
        rows = []
        for path in sorted(paths):
            if difference := _first_difference(first.get(path), other.get(path)):
                a, b = difference
                rows.append((path, f"tree 0 has {_show(a)}, tree {n} has {_show(b)}"))
        if rows:
            headline = "stack: these settings differ, and a stack has room for only one."
            remedy = (
                "Make a number an array, with jnp.asarray, in a field that is not static. Make "
                "strings and functions equal, with all that they close over, or keep them out of "
                "the trees."
            )
            raise StructureError(listing(headline, rows, remedy))


def _settings(tree: PyTree, arrays: Container[str]) -> dict[str, Any]:
    """What `tree` holds beside its `arrays`: as leaves, and in the static fields of each node."""
    found = {}

    def visit(keys: Any, x: Any) -> bool:
        if jax.tree_util.all_leaves([x]):
            if (path := key_path(keys)) not in arrays and not isinstance(x, ARRAYS):
                found[path] = x
        elif not isinstance(x, (Mapping, list, tuple)) and x is not None:
            found[f"{key_path(keys) or type(x).__name__} (static fields)"] = _one_level(x)[0]
        return is_node(x)

    jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True)
    return found


def _one_level(node: PyTree) -> tuple[Any, list[Any]]:
    """The static data of a pytree node, and its children."""
    treedef: Any
    children, treedef = jax.tree.flatten(node, lambda child: child is not node)
    _, static = treedef.node_data()
    return static, children


def _show(x: Any) -> str:
    if isinstance(x, FunctionType) and x.__name__ == "<lambda>":
        return f"the lambda of line {x.__code__.co_firstlineno}"
    return shorten(getattr(x, "__name__", None) or repr(x))


def _first_difference(a: Any, b: Any) -> tuple[Any, Any] | None:
    """The innermost pair in which they differ. Each tree may have made its own equal closures."""
    # A function may close over itself. The values keep the ids from being used again.
    seen: dict[tuple[int, int], tuple[Any, Any]] = {}
    waiting = [(a, b)]
    while waiting:
        a, b = waiting.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = a, b
        parts = _pairs_within(a, b)
        if parts is None:
            return a, b
        waiting += reversed(parts)
    return None


def _pairs_within(a: Any, b: Any) -> list[tuple[Any, Any]] | None:
    """What must be the same for `a` and `b` to be so, or `None` if they are not."""
    if isinstance(a, Number) and isinstance(b, Number):
        is_equal = a == b or (a != a and b != b)
        return [] if is_equal and isinstance(a, bool) == isinstance(b, bool) else None
    if isinstance(a, ARRAYS) and isinstance(b, ARRAYS):
        return [] if not (is_tracer(a) or is_tracer(b)) and same_leaf(a, b) else None
    if isinstance(a, np.dtype) or isinstance(b, np.dtype):
        return [] if a is not None and b is not None and _are_equal(a, b) else None
    if type(a) is not type(b) or (isinstance(a, FunctionType) and a.__code__ != b.__code__):
        return None
    ours = _parts_of(a)
    theirs = _parts_of(b)
    if ours is None or theirs is None:
        return [] if _are_equal(a, b) else None
    return list(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else None


def _parts_of(x: Any) -> list[Any] | None:
    """What `x` consists of, or `None` where only `==` can tell."""
    if isinstance(x, type):
        return None
    if not jax.tree_util.all_leaves([x]):
        static, children = _one_level(x)
        return [static, *children]
    if dataclasses.is_dataclass(x):
        return [getattr(x, f.name, None) for f in dataclasses.fields(x) if f.compare]
    if isinstance(x, (FunctionType, MethodType, partial)) or wrapped_by(x) is not None:
        return held_by(x)
    if isinstance(x, Mapping):
        return [dict(x)]
    if has_only_attributes(x) and inspect.getattr_static(type(x), "__eq__") is object.__eq__:
        return [object.__getstate__(x)]
    return None


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except (TypeError, ValueError):  # It holds arrays.
        return False
