"""Whether two trees have the same settings, so that a stack may keep those of the first."""

import dataclasses
import inspect
import operator
from collections.abc import Container, Mapping, Sequence
from functools import partial
from numbers import Number
from types import FunctionType, MethodType
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from paramtree._base.arrays import ARRAYS, PyTree
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import AnyFlat
from paramtree._tree.flatten import TreeBuilder
from paramtree._tree.keys import key_path
from paramtree._tree.node import is_node
from paramtree._tree.opaque import has_only_attributes, held_by, wrapped_by
from paramtree._tree.path_mapping import same_leaf

_Pair = tuple[object, object]  # A value from each of two trees.


class _Level(NamedTuple):
    """One node of a pytree."""

    static: object
    children: list[object]


def check_same_settings(
    what: str,
    trees: Mapping[str, PyTree],
    arrays: Container[str],
    other_remedy: str = "",
    *,
    reason: str = "a stack has room for only one",
) -> None:
    """Raise unless the named `trees` agree in all but the leaves at the paths `arrays`."""
    (first_name, first), *others = trees.items()
    ours = _settings(first, arrays)
    for name, other in others:
        theirs = _settings(other, arrays)
        if type(other) is type(first):
            paths = ours.keys() | theirs.keys()
        else:
            # Trees of different types pair by their arrays, and one may have no place for more.
            paths = ours.keys() & theirs.keys()
        rows: list[Row] = []
        for path in sorted(paths):
            if difference := _first_difference(ours.get(path), theirs.get(path)):
                a, b = difference
                rows.append((path, f"{first_name} has {_show(a)}, {name} has {_show(b)}"))
        if rows:
            headline = f"{what}: these settings differ, and {reason}."
            remedy = (
                "Make a number an array, with jnp.asarray, in a field that is not static. Make "
                "strings and functions equal, with all that they close over, or keep them out of "
                "the trees."
            )
            raise StructureError(listing(headline, rows, f"{remedy} {other_remedy}".rstrip()))


def is_same_setting(a: object, b: object) -> bool:
    return a is b or _first_difference(a, b) is None


def may_differ_in_settings(a: AnyFlat, b: AnyFlat) -> bool:
    """A quick test before `check_same_settings`, which walks both trees."""
    ours = a.builder
    theirs = b.builder
    if not isinstance(ours, TreeBuilder) or not isinstance(theirs, TreeBuilder):
        return False  # `Params` and `Packed` have none.
    if ours.info is not theirs.info:
        return True
    return any(ours.leaves[i] is not theirs.leaves[i] for i in ours.info.settings)


def _settings(tree: PyTree, arrays: Container[str]) -> dict[str, object]:
    """What `tree` holds beside its `arrays`: as leaves, and in the static fields of each node."""
    found = {}

    def visit(keys: KeyPath[object], x: object) -> bool:
        """Take note of `x`, and say whether JAX is to stop there."""
        if x is None or type(x) in (dict, list, tuple) or isinstance(x, ARRAYS):
            return False  # It is no setting, and has no static fields.
        if jax.tree_util.all_leaves([x]):
            path = key_path(keys)
            if path not in arrays:
                found[path] = x
        elif not isinstance(x, (Mapping, list, tuple)):
            name = key_path(keys) or type(x).__name__
            found[f"{name} (static fields)"] = _one_level(x).static
        return is_node(x)

    jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True)
    return found


def _one_level(node: PyTree) -> _Level:
    treedef: PyTreeDef
    children, treedef = jax.tree.flatten(node, lambda child: child is not node)
    node_data = treedef.node_data()
    assert node_data is not None  # Only a leaf has none.
    _, static = node_data
    return _Level(static, children)


def _show(x: object) -> str:
    if isinstance(x, FunctionType) and x.__name__ == "<lambda>":
        return f"the lambda of line {x.__code__.co_firstlineno}"
    return shorten(getattr(x, "__name__", None) or repr(x))


def _first_difference(a: object, b: object) -> _Pair | None:
    """The innermost pair in which they differ. Each tree may have made its own equal closures."""
    # A function may close over itself, so each pair is compared once. The dict keeps the pair
    # alive, or a new object could get one of its ids.
    seen: dict[tuple[int, int], _Pair] = {}
    waiting = [(a, b)]
    while waiting:
        a, b = waiting.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = (a, b)
        parts = _pairs_within(a, b)
        if parts is None:
            return a, b
        waiting += reversed(parts)
    return None


def _pairs_within(a: object, b: object) -> list[_Pair] | None:
    """What must be the same for `a` and `b` to be so, or `None` if they are not."""
    # Static fields are mostly plain containers, which JAX would take far longer to open.
    if type(a) is tuple and type(b) is tuple:
        return _pair_up(a, b)
    if type(a) is list and type(b) is list:
        return _pair_up(a, b)
    if type(a) is dict and type(b) is dict and _hold_same_objects(a, b):
        return []
    are_same = _compare_values(a, b)
    if are_same is not None:
        return [] if are_same else None
    if type(a) is not type(b):
        return None
    if isinstance(a, FunctionType) and isinstance(b, FunctionType) and a.__code__ != b.__code__:
        return None
    ours = _parts_of(a)
    theirs = _parts_of(b)
    if ours is None or theirs is None:
        return [] if _are_equal(a, b) else None
    return _pair_up(ours, theirs)


def _hold_same_objects(a: dict[object, object], b: dict[object, object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, [*a, *a.values()], [*b, *b.values()]))


def _pair_up(ours: Sequence[object], theirs: Sequence[object]) -> list[_Pair] | None:
    """The pairs that are not one object, or `None` if the lengths differ."""
    if len(ours) != len(theirs):
        return None
    return [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not b]


def _compare_values(a: object, b: object) -> bool | None:
    """Whether two numbers, arrays or dtypes are the same, whatever their types. Else `None`."""
    if isinstance(a, Number) and isinstance(b, Number):
        if isinstance(a, bool) != isinstance(b, bool):
            return False
        both_nan = a != a and b != b
        return bool(a == b or both_nan)
    if isinstance(a, ARRAYS) and isinstance(b, ARRAYS):
        if is_tracer(a) or is_tracer(b):
            return False
        return same_leaf(a, b)
    if isinstance(a, np.dtype) or isinstance(b, np.dtype):
        if a is None or b is None:  # NumPy takes `None` as equal to float64.
            return False
        return _are_equal(a, b)
    return None


def _parts_of(x: object) -> list[object] | None:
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
    compares_by_identity = inspect.getattr_static(type(x), "__eq__") is object.__eq__
    if compares_by_identity and has_only_attributes(x):
        return [object.__getstate__(x)]
    return None


def _are_equal(a: object, b: object) -> bool:
    try:
        return bool(a == b)
    except (TypeError, ValueError):  # It holds arrays.
        return False
