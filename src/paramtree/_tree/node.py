"""The storage of `Params` and `Packed`, as JAX sees it."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Self, TypeGuard, TypeVar, cast

import jax

from paramtree._base.arrays import Array
from paramtree._exec.flat import AnyFlat, Builder, Flat
from paramtree._layout.layout import Buffers, Layout


class Key(enum.Enum):
    """Pytree keys for the children of our own nodes."""

    UNNAMED = "paths"  # It adds no segment to the paths below it.
    HIDDEN = "internal"  # The arrays below it are no parameters, and have no path.

    def __str__(self) -> str:
        return f".{self.value}"


class Node:
    """A layout and its buffers: the storage and the pytree protocol of `Params` and `Packed`."""

    __slots__ = ("__weakref__", "_buffers", "_flat", "_layout")
    _layout: Layout
    _buffers: Buffers
    _flat: "Flat[Self]"

    @classmethod
    def _of(cls, layout: Layout, buffers: Iterable[object]) -> Self:
        # JAX rebuilds trees around placeholders, so nothing may be checked here.
        return _NodeBuilder(cls, layout).build(cast(Buffers, tuple(buffers)), None)

    def __reduce__(self) -> tuple[object, ...]:
        return _load_node, (type(self), self._layout, self._buffers)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, cls._of, _flatten)


N = TypeVar("N", bound=Node)


@dataclass(slots=True, eq=False)
class _NodeBuilder(Builder[N]):
    kind: type[N]
    layout: Layout

    def build(self, buffers: Buffers, like: "AnyFlat | None") -> N:
        node = object.__new__(self.kind)
        node._layout = self.layout
        node._buffers = buffers
        node._flat = Flat(self.layout, buffers, self, like)
        return node


def _load_node(kind: type[Node], layout: Layout, buffers: Buffers) -> Node:
    """What pickles call. It is no class method, since cloudpickle would store the code of one."""
    return kind._of(layout, buffers)


# JAX calls this for every argument of every compiled call, and this way no Python code runs.
_flatten = attrgetter("_buffers", "_layout")


def _flatten_with_keys(node: Node) -> tuple[list[tuple[jax.tree_util.DictKey, Array]], Layout]:
    keys = map(jax.tree_util.DictKey, node._layout.buffer_names)
    return list(zip(keys, node._buffers, strict=True)), node._layout


def is_node(x: object) -> TypeGuard[Node]:
    return isinstance(x, Node)
