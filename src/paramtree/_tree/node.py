"""The storage of `Params` and `Packed`, as JAX sees it."""

import enum
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any, Self

import jax

from paramtree._base.arrays import Array
from paramtree._exec.flat import Flat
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
    def _of(cls, layout: Layout, buffers: Iterable[Array], like: Flat[Any] | None = None) -> Self:
        # JAX rebuilds trees around placeholders, so nothing may be checked here.
        node = object.__new__(cls)
        node._layout, node._buffers = layout, tuple(buffers)
        node._flat = Flat(layout, node._buffers, partial(cls._of, layout), like)
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_node, (type(self), self._layout, self._buffers)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, cls._of, _flatten)


def _load_node(kind: type[Node], layout: Layout, buffers: Buffers) -> Node:
    """A function, since cloudpickle would store the code of a class method."""
    return kind._of(layout, buffers)


# JAX calls this for every argument of every compiled call, and this way no Python code runs.
_flatten = attrgetter("_buffers", "_layout")


def _flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Layout]:
    keys = map(jax.tree_util.DictKey, node._layout.buffer_names)
    return list(zip(keys, node._buffers, strict=True)), node._layout


def is_node(x: object) -> bool:
    return isinstance(x, Node)
