"""Our own pytree nodes, as JAX and the rest of the package see them."""

import enum
import json
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, Self

import jax

from paramtree._base.arrays import Array, PyTree, shape_of
from paramtree._base.errors import ArgumentError
from paramtree._exec.job import Flat
from paramtree._layout.layout import Buffers, Layout, Shared

# The two kinds of pytree node that the rest of the package recognizes inside any tree.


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


class Holder:
    """A pytree that keeps parameters beside state that follows them, as `TrainState` does.

    Placement rules name the parameters' own paths, and reach the rest through these methods.
    """

    def _parameters(self) -> Any:
        raise NotImplementedError

    def _map(self, on_parameters: Callable[[Any], Any], on_rest: Callable[[Any], Any]) -> Self:
        raise NotImplementedError


def check_not_stacked(counter: Array, what: str, noun: str, name: str) -> None:
    """Raise if a holder's `counter` shows that it is a stack of holders."""
    if shape := shape_of(counter):
        raise ArgumentError(
            f"{what} takes one {noun}, and this is a population, with a {name} of shape {shape}. "
            "Call it under jax.vmap."
        )


def is_holder(x: object) -> bool:
    return isinstance(x, Holder)


def parameters_of(tree: PyTree) -> Any:
    """Replace each `Holder` in `tree` with its parameters."""
    return jax.tree.map(lambda x: x._parameters() if is_holder(x) else x, tree, is_leaf=is_holder)


# Telling `jax.export` how to write our pytree nodes. The names and the JSON are kept for good.


def register_export(
    cls: type,
    write: Callable[[Any], Any] = list,
    read: Callable[[Any], Any] = tuple,
) -> None:
    """Register `cls`. `write` and `read` take its static data to and from what JSON holds."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"paramtree.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(write(static)).encode(),
        deserialize_auxdata=lambda data: read(json.loads(data)),
    )


def write_layout(layout: Layout) -> Any:
    data = {"paths": layout.paths, "tags": list(map(sorted, layout.tags)), "shared": layout.shared}
    return data | {"origin": layout.origin} if layout.origin else data


def read_layout(data: Any) -> Layout:
    shared = (Shared(tuple(group), tuple(map(tuple, shapes))) for group, shapes in data["shared"])
    return Layout(data["paths"], map(frozenset, data["tags"]), shared, data.get("origin", ""))
