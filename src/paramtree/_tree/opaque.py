"""Objects that hold data and are no pytrees. No function here reaches what is inside them."""

import array
import enum
import functools
import gc
import inspect
import random
from collections import deque
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
from jax.sharding import Mesh

from paramtree._base.dtypes import NUMBERS
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import Row, listing, notice, shorten
from paramtree._layout.layout import CACHE_SIZE

_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_SETTINGS = (*NUMBERS, NoneType, str, bytes, range, type, enum.Enum, np.dtype, ModuleType, Mesh)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, functools.partial)
# An environment or a logger can lead to the whole program, so the search is bounded.
_MAX_DEPTH, _MAX_WIDTH, _MAX_OBJECTS = 8, 200, 2000
_REMEDY = (
    "Use plain dicts, lists and NamedTuples, or jax.tree_util.register_dataclass, and "
    "jax.random keys for generators."
)
_REMEDY_FOR_FILES = (
    f"{_REMEDY}\nA NumPy generator can travel as metadata={{'rng': rng.bit_generator.state}}."
)


def _is(x: Any, *kinds: type) -> bool:
    """`isinstance` would ask `x` for its class, which runs the code of a proxy."""
    return issubclass(type(x), kinds)


def _is_setting(x: Any) -> bool:
    """Whether `x` is a number, a name, a function or their like, which nobody expects saved."""
    if _is(x, *_SETTINGS, *_FUNCTIONS):
        return True
    # JAX's own function objects, such as the result of `jit`, say what they wrap.
    return callable(x) and inspect.getattr_static(x, "__wrapped__", None) is not None


def holds_data(root: Any) -> bool:
    """Whether `root` leads to an array or a random generator, or through containers to a number."""
    queue, seen = deque([(root, 0, True)]), {id(root): root}
    while queue:
        x, depth, contained = queue.popleft()
        if _is_data(x) or (contained and depth and _is(x, *NUMBERS, np.number)):
            return True
        if _is_setting(x) or depth == _MAX_DEPTH or len(seen) > _MAX_OBJECTS:
            continue
        for inner in _contents(x):
            if id(inner) not in seen:
                seen[id(inner)] = inner
                queue.append((inner, depth + 1, contained and _is(x, Mapping, Sequence)))
    return False


def _is_data(x: Any) -> bool:
    # A NumPy scalar in a config is a setting.
    is_array = hasattr(type(x), "__array__") and not _is(x, np.generic)
    return is_array or _is(x, *_GENERATORS, array.array, bytearray)


def _contents(x: Any) -> list[Any]:
    """The attributes and items of `x`, found without running any of its code."""
    return gc.get_referents(x)[:_MAX_WIDTH]


@functools.lru_cache(CACHE_SIZE)
def strangers_of(treedef: Any, found: tuple[tuple[int, str, type], ...]) -> "Strangers":
    """One record for each structure, whatever its dtypes, from positions, paths and types."""
    return Strangers({i: path for i, path, _ in found})


class Strangers:
    """The leaves of one structure that are no arrays."""

    def __init__(self, places: Mapping[int, str]) -> None:
        self._paths = places
        self._told: set[tuple[int, bool]] = set()
        self._looked = not places

    def report(self, leaves: Sequence[Any], saving: bool) -> None:
        """Give a notice for those that hold data, once.

        Updates look on their first call alone. Each save looks, since a buffer may have filled.
        """
        if self._looked and not saving:
            return
        self._looked = self._looked or not saving
        found = [i for i in self._paths if (i, saving) not in self._told and holds_data(leaves[i])]
        self._told.update((i, saving) for i in found)
        if found:
            fate = "are not saved" if saving else "are passed on as they are, with all in them"
            notice(self._listing(leaves, found, fate, _REMEDY_FOR_FILES if saving else _REMEDY))

    def refuse(self, leaves: Sequence[Any]) -> None:
        """Raise if any holds data."""
        if found := [i for i in self._paths if holds_data(leaves[i])]:
            fate = "would be missing from the checkpoint"
            raise ArgumentTypeError(self._listing(leaves, found, fate, _REMEDY_FOR_FILES))

    def _listing(self, leaves: Sequence[Any], found: list[int], fate: str, remedy: str) -> str:
        rows: list[Row] = [
            (self._paths[i], f"is a {shorten(type(leaves[i]).__name__)}") for i in found
        ]
        return listing(f"These objects hold data and are no pytrees, so they {fate}.", rows, remedy)
