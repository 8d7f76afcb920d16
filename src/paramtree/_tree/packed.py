"""`Packed`: the same mapping as `Params`, held in a few flat buffers."""

from collections.abc import Iterable
from typing import Any, NoReturn

from paramtree._base.errors import ArgumentTypeError
from paramtree._layout.layout import Layout
from paramtree._tree.exporting import exportable, read_layout, write_layout
from paramtree._tree.mapping import PathMapping
from paramtree._tree.params import Params


class Packed(PathMapping):
    """A read-only mapping like `Params`, whose pytree leaves are a few flat buffers.

    JAX pays for every leaf on every call, so this is the fast form of a tree with many small
    leaves. Make one with `pack`. To rename, tag or select, `unpack` first.
    """

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> "Packed":
        raise ArgumentTypeError("Make a Packed with pt.pack(params).")

    def __getattr__(self, name: str) -> NoReturn:
        per_leaf = not name.startswith("_") and hasattr(Params, name)
        remedy = f": use pt.unpack(packed).{name}(...), and pack the result" if per_leaf else ""
        raise AttributeError(f"A Packed has no attribute {name!r}{remedy}.")


exportable(Params, write_layout, read_layout)
exportable(Packed, write_layout, read_layout)


def params_of(layout: Layout, leaves: Iterable[Any]) -> Params:
    """`Params` around `leaves` as they are, with nothing checked or copied."""
    return Params._of(layout, leaves)


def packed_of(layout: Layout, buffers: Iterable[Any]) -> Packed:
    return Packed._of(layout, buffers)


def tree_of(layout: Layout, buffers: Iterable[Any], packed: bool = False) -> Params | Packed:
    return (Packed if packed or layout.shared else Params)._of(layout, buffers)
