"""Objects that hold data and are no pytrees. No function here reaches what is inside them."""

import array
import enum
import functools
import gc
import inspect
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from paramtree._base.arrays import NUMBERS
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import listing, shorten
from paramtree._layout.layout import CACHE_SIZE

_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, MethodDescriptorType)
_CODE = (*_FUNCTIONS, functools.partial, np.ufunc, jax.numpy.ufunc, type, np.dtype, ModuleType)
# These belong to the machine, and a run may go on with others.
_DEVICES = (jax.Device, Mesh, AbstractMesh, PartitionSpec, Sharding)
# The types whose instances are nothing but what they refer to.
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque, SimpleNamespace)
# An environment or a logger can lead to the whole program, so a search is bounded.
_MAX_OBJECTS = 2000
_REMEDY = (
    "Use plain dicts, lists and NamedTuples, or jax.tree_util.register_dataclass, and "
    "jax.random keys for generators.\nKeep out of the tree what is to stay as it is, or make it "
    "static, as with jax.tree_util.register_static."
)


def _is(x: Any, *kinds: type) -> bool:
    """`isinstance` would ask `x` for its class, which runs the code of a proxy."""
    return issubclass(type(x), kinds)


def is_code(x: Any) -> bool:
    """Whether `x` is a function, a class or their like, which the program makes anew."""
    # JAX's own function objects, such as the result of `jit`, say what they wrap.
    wraps = callable(x) and inspect.getattr_static(x, "__wrapped__", None) is not None
    return wraps or _is(x, NoneType, *_CODE, *_DEVICES)


def find_captured(function: Any) -> Iterator[Any]:
    """What `function` is bound to or closes over, and likewise for the functions among that."""
    stack, seen = [function], {id(function): function}
    while stack:
        x = stack.pop()
        held = [inspect.getattr_static(x, "__wrapped__", None)]
        if _is(x, MethodType):
            held += [x.__self__]
        elif _is(x, functools.partial):
            held += [x.func, *x.args, *x.keywords.values()]
        elif _is(x, FunctionType):
            held += [*gc.get_referents(*x.__closure__ or ()), *(x.__defaults__ or ())]
        new = {id(y): y for y in held if id(y) not in seen}
        seen |= new
        yield from new.values()
        stack += filter(is_code, new.values())


def has_only_attributes(x: Any) -> bool:
    """Whether `x` is of a class that was written in Python, and keeps nothing in C."""
    kind: Any = type(x)
    return kind is object or (kind.__new__ is object.__new__ and kind.__module__ != "builtins")


def _reachable(root: Any) -> Iterator[tuple[Any, bool]]:
    """What `root` leads to, but for code, and whether the way there is through containers alone.

    None of the objects' own code runs.
    """
    queue, seen = deque([(root, True)]), {id(root): root}
    while queue:
        x, contained = queue.popleft()
        if is_code(x):
            continue
        yield x, contained
        new = {id(y): y for y in gc.get_referents(x) if id(y) not in seen}
        seen |= new
        queue.extend((y, contained and _is(x, Mapping, Sequence)) for y in new.values())


def holds_arrays(root: Any) -> bool:
    """Whether `root` leads to an array or a random generator, or through containers to a number."""

    def counts(x: Any, contained: bool) -> bool:
        if _is(x, *NUMBERS, np.generic):  # As an attribute of a config, it is a setting.
            return contained and x is not root and not _is(x, enum.Enum, str)
        return hasattr(type(x), "__array__") or _is(x, *_GENERATORS, array.array, bytearray)

    return any(counts(*found) for found in islice(_reachable(root), _MAX_OBJECTS))


def is_empty(root: Any) -> bool:
    """Whether `root` surely holds nothing but code, so that leaving it out loses nothing."""

    def is_transparent(x: Any) -> bool:
        return has_only_attributes(x) or _is(x, *_CONTAINERS)

    return all(n < _MAX_OBJECTS and is_transparent(x) for n, (x, _) in enumerate(_reachable(root)))


@functools.lru_cache(CACHE_SIZE)
def opaque_leaves_of(treedef: Any, found: tuple[tuple[int, str, type], ...]) -> "OpaqueLeaves":
    """One record for each structure, whatever its dtypes, from positions, paths and types."""
    return OpaqueLeaves({i: path for i, path, _ in found})


class OpaqueLeaves:
    """The leaves of one structure that are no arrays."""

    def __init__(self, places: Mapping[int, str]) -> None:
        self._unchecked = places

    def check(self, leaves: Sequence[Any]) -> None:
        """Raise if one holds arrays. The search is slow, so one tree passes for all like it."""
        if not self._unchecked:
            return
        rows = [
            (path, f"is a {shorten(type(leaves[i]).__name__)}")
            for i, path in self._unchecked.items()
            if holds_arrays(leaves[i])
        ]
        if rows:
            headline = (
                "These objects hold data and are no pytrees, so that data would not be copied, "
                "updated, trained or loaded."
            )
            raise ArgumentTypeError(listing(headline, rows, _REMEDY))
        self._unchecked = {}
