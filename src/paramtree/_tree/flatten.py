"""Any pytree, seen as a layout and buffers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from paramtree._base.arrays import HOST_ARRAYS, HostArray, PyTree, to_host
from paramtree._base.dtypes import canonical
from paramtree._exec.flat import AnyFlat, Builder, Flat
from paramtree._layout.layout import CACHE_SIZE, Buffers
from paramtree._tree import flax
from paramtree._tree.keys import nodes_by_path
from paramtree._tree.node import Node
from paramtree._tree.opaque import check_settings
from paramtree._tree.spec import Spec
from paramtree._tree.tree_info import LeafKind, TreeInfo, read_treedef

T = TypeVar("T")
ARRAY_LIKE = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, *HOST_ARRAYS)
# While it is set, it is told of each tree with NNX variables that is rebuilt.
on_rebuild: ContextVar["Callable[[PyTree, TreeBuilder], None] | None"] = ContextVar(
    "paramtree rebuilds", default=None
)


def flatten(tree: T, *, numbers: bool = False) -> Flat[T]:
    """See `tree` by path. Leaves that are no arrays stay out, and `rebuild` puts them back.

    Args:
        tree: Any pytree. `Params` and `Packed` inside it keep their tags and their buffers.
        numbers: Count every Python number as a leaf, and leave it as it is. Otherwise an object
            that is no pytree and no setting raises.
    """
    if isinstance(tree, Node):
        return tree._flat
    leaves, treedef = jax.tree_util.tree_flatten(tree)
    kinds = tuple(map(operator.call, _kind_readers(*map(type, leaves)), leaves))
    info = read_treedef(treedef, kinds, numbers)
    if info.has_odd_keys:
        # The keys 1, 1.0 and True are equal, and so are their treedefs. Their paths are not.
        info = read_treedef(treedef, kinds, numbers, repr(treedef))
    if info.objects and not numbers:
        check_settings([(path, leaves[i]) for i, path in info.objects.items()])
    builder = TreeBuilder(info, treedef, leaves)
    if info.variables:
        # A tied variable shows as one array twice, which is quicker to see than the variable.
        # Inside `jit` that cannot be seen.
        held = info.variables(leaves)
        if len(set(map(id, held))) < len(held):
            builder.ties = flax.find_ties(nodes_by_path(tree, flax.is_variable))
    for i, path in info.numbers.items():
        leaves[i] = _number_as_array(path, leaves[i])
    return Flat(info.layout, info.picks.pick(leaves), builder, dtypes=info.dtypes)


@lru_cache(CACHE_SIZE)
def _kind_readers(*types: type) -> list[Callable[[object], LeafKind]]:
    """For each leaf, the function that reads its `LeafKind`. None of them runs Python code."""
    return list(map(_kind_reader, types))


def _kind_reader(kind: type) -> Callable[[object], LeafKind]:
    if issubclass(kind, ARRAY_LIKE):
        return operator.attrgetter("dtype")
    return operator.attrgetter("tags") if issubclass(kind, Spec) else type


def _number_as_array(path: str, number: complex) -> HostArray:
    return np.asarray(number, canonical(float)) if type(number) is float else to_host(path, number)


@dataclass(slots=True, eq=False)
class TreeBuilder(Builder[PyTree]):
    """The way back to a tree that is neither `Params` nor `Packed`."""

    info: TreeInfo
    treedef: PyTreeDef
    leaves: list[Any]  # Those of the original tree, from which the settings come.
    ties: list[tuple[str, str]] | None = None  # Its tied NNX variables, which it cannot rebuild.

    def check(self) -> None:
        if self.ties:
            flax.check_no_ties(self.ties)

    def pick(self, leaves: Sequence[Any]) -> Buffers:
        return self.info.picks.pick(leaves)

    def build(self, buffers: Buffers, like: AnyFlat | None) -> PyTree:
        tree = self.treedef.unflatten(self.info.picks.put(self.leaves, buffers))
        if self.info.variables:
            self.check()
            if tell := on_rebuild.get():
                tell(tree, self)
        return tree


def paths_in_fields(flat: AnyFlat) -> frozenset[str]:
    """The leaves that are attributes or within a module, where a Python float is a setting."""
    return flat.builder.info.fields if isinstance(flat.builder, TreeBuilder) else frozenset()


def settings(tree: PyTree) -> set[str]:
    """The paths of the Python numbers that count as no arrays."""
    builder = flatten(tree, numbers=True).builder
    return set(builder.info.number_settings if isinstance(builder, TreeBuilder) else ())


def has_python_ints(flat: AnyFlat) -> bool:
    return type(flat.builder) is TreeBuilder and bool(flat.builder.info.ints)


def python_ints(flat: AnyFlat) -> dict[str, int]:
    """Those that count as no arrays, by path."""
    builder = flat.builder
    if not isinstance(builder, TreeBuilder):
        return {}
    return {path: builder.leaves[i] for path, i in builder.info.ints.items()}


def python_numbers(flat: AnyFlat) -> dict[str, complex]:
    """Those that count as no arrays, by path: the ints, the bools and a module's floats."""
    builder = flat.builder
    if not isinstance(builder, TreeBuilder):
        return {}
    return {path: builder.leaves[i] for path, i in builder.info.number_settings.items()}


def with_python_numbers(flat: Flat[T], new: Mapping[str, int | HostArray]) -> T:
    """The tree of `flat`, with `new` values at some paths of `python_numbers`."""
    builder = flat.builder
    assert isinstance(builder, TreeBuilder)
    leaves = list(builder.leaves)
    for path, value in new.items():
        leaves[builder.info.number_settings[path]] = value
    tree: T = replace(builder, leaves=leaves).build(flat.buffers, None)
    return tree


def has_hidden_arrays(flat: AnyFlat) -> bool:
    """Whether it holds arrays without a path, as a stacked scope does."""
    return type(flat.builder) is TreeBuilder and flat.builder.info.has_hidden
