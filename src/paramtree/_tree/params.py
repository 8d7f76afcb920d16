"""`Params` and `Packed`: immutable mappings from path to array."""

from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from typing import Any, NoReturn

import jax

from paramtree._base import arrays
from paramtree._base.arrays import Array, PyTree
from paramtree._base.devices import to_device
from paramtree._base.errors import ArgumentError, ArgumentTypeError, PathError
from paramtree._base.messages import shorten, suggest
from paramtree._base.paths import check_path, first_in, no_scope, path_order, scopes
from paramtree._base.public import Public
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Layout, only_floating
from paramtree._layout.masks import Mask
from paramtree._layout.selectors import Where, first_matches, resolve
from paramtree._layout.tags import PARTLY_FROZEN, STATE, TRAINABLE, Tags, tag_set
from paramtree._tree.export import read_layout, register_export, write_layout
from paramtree._tree.flatten import flatten
from paramtree._tree.node import Node
from paramtree._tree.path_mapping import PathMapping, read_mapping
from paramtree._tree.spec import Spec


class Params(PathMapping, metaclass=Public):
    """An immutable mapping from path to array, and a pytree with one leaf for each path.

    Leaves stand in path order. A leaf that comes without tags is `state` if it stands under
    `batch_stats` or is called `running_mean` or `running_var`, and else `trainable` if it is
    floating. NumPy arrays are copied and JAX arrays are shared. `==` compares paths, tags, dtypes
    and values, and takes NaN as equal to NaN.

    Args:
        mapping: From path to array, flat or nested. `Params` inside it keep their tags.

    Examples:
        >>> p = pt.Params({"fc": {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}, "step": 0})
        >>> p
        Params(3 leaves, 10 elements:
          fc/b: float32[3]
          fc/w: float32[2, 3]
          step: int32[])
        >>> list(p.select(pt.tagged("trainable")))
        ['fc/b', 'fc/w']
    """

    __slots__ = ()

    def __new__(cls, mapping: Mapping[str, Any] | None = None) -> "Params":
        return _to_params(*read_mapping({} if mapping is None else mapping, "Params"))

    @staticmethod
    def from_tree(tree: PyTree) -> "Params":
        """The arrays of any pytree, by path. `to_tree` is the way back."""
        return _to_params(*flatten(tree).source)

    def scope(self, prefix: str) -> "Params":
        """The leaves below `prefix`, without it."""
        paths, span = self._layout.paths, self._layout.under(check_path(prefix))
        if not span:
            raise PathError(no_scope(prefix, paths))
        part = slice(span.start, span.stop)
        names = (path[len(prefix) + 1 :] for path in paths[part])
        return Params._of(Layout(names, self._layout.tags[part]), self._buffers[part])

    def prefixed(self, prefix: str) -> "Params":
        """These leaves, below `prefix`."""
        paths = [check_path(f"{check_path(prefix)}/{path}") for path in self]
        return Params._of(Layout(paths, self._layout.tags), self._buffers)

    def select(self, where: Where) -> "Params":
        """The leaves that `where` selects."""
        return self._masked(resolve(self._layout, where, "select"))

    def drop(self, where: Where) -> "Params":
        """The leaves that `where` does not select."""
        return self._masked(first_matches(self._layout, [where], "drop")[1])

    def partition(self, *wheres: Where) -> tuple["Params", ...]:
        """One part for each selector, and then the rest. The first match wins."""
        return tuple(map(self._masked, first_matches(self._layout, wheres, "partition")))

    def _masked(self, mask: Mask) -> "Params":
        return Params._of(self._layout.subset(mask), compress(self._buffers, mask))

    def mask(self, where: Where) -> "Params":
        """This tree with a Python bool at each path, as optax takes masks."""
        return self._flat.rebuild(map(bool, resolve(self._layout, where, "mask")))

    def rename(self, mapping_or_fn: Mapping[str, str] | Callable[[str], str]) -> "Params":
        """These leaves under new paths.

        Args:
            mapping_or_fn: A function from old path to new, or a dict. A key of the dict is a leaf
                or a whole scope, and the longest key that fits a path wins.
        """
        if callable(mapping_or_fn):
            paths = [mapping_or_fn(path) for path in self]
        else:
            known = {*self, *scopes(self)}
            for old, new in mapping_or_fn.items():
                if new == "":
                    raise ArgumentError(
                        "rename: a name cannot be empty. To strip a prefix, pass lambda path: "
                        f"path.removeprefix('{shorten(old)}/'). To keep only its leaves, use "
                        ".scope."
                    )
                check_path(new)
                if old not in known:
                    hint = suggest(str(old), known)
                    raise PathError(f"rename: no leaf or scope '{shorten(old)}'{hint}.")
            paths = [_rename_path(path, mapping_or_fn) for path in self]
        return assemble(zip(paths, self._layout.tags, self._buffers, strict=True), "rename")

    def tag(self, where: Where, *tags: str) -> "Params":
        """This tree with `tags` added to the selected leaves."""
        added = tag_set(tags)
        return self._retag(resolve(self._layout, where, "tag"), lambda old: old | added)

    def untag(self, where: Where, *tags: str) -> "Params":
        """This tree with `tags` taken from the selected leaves."""
        removed = tag_set(tags)
        return self._retag(resolve(self._layout, where, "untag"), lambda old: old - removed)

    def freeze(self, where: Where) -> "Params":
        """This tree with the selected leaves no longer `trainable`."""
        return self._retag(resolve(self._layout, where, "freeze"), lambda old: old - {TRAINABLE})

    def unfreeze(self, where: Where) -> "Params":
        """This tree with the selected leaves `trainable`, but for state and non-floating ones."""
        mask = only_floating(self._flat.describe(), resolve(self._layout, where, "unfreeze"))
        return self._retag(
            mask, lambda old: old if STATE in old else (old | {TRAINABLE}) - {PARTLY_FROZEN}
        )

    def _retag(self, mask: Mask, change: Callable[[Tags], Tags]) -> "Params":
        old = self._layout.tags
        changed = {before: change(before) for before in set(old)}
        tags = (
            changed[before] if chosen else before for before, chosen in zip(old, mask, strict=True)
        )
        return Params._of(Layout(self._layout.paths, tags), self._buffers)


def merge(*parts: Mapping[str, Any]) -> Params:
    """The union of `parts`, with their tags. A path that occurs twice raises."""
    trees = [as_params(part, "merge") for part in parts]
    rows = [row for t in trees for row in zip(t, t._layout.tags, t._buffers, strict=True)]
    return assemble(rows, "merge")


def as_params(tree: Mapping[str, Any], what: str) -> Params:
    if isinstance(tree, Params):
        return tree
    if isinstance(tree, Node):
        raise ArgumentTypeError(f"{what} takes Params. Call pt.unpack on a Packed first.")
    return Params(tree)


def assemble(rows: Iterable[tuple[str, Tags, Array]], what: str) -> Params:
    """Make `Params` from the path, the tags and the array of each leaf, in any order."""
    rows = list(rows)
    rows = [rows[i] for i in path_order([path for path, _, _ in rows], what)]
    layout = Layout((path for path, _, _ in rows), (tags for _, tags, _ in rows))
    return Params._of(layout, (leaf for _, _, leaf in rows))


def _to_params(layout: Layout, buffers: Iterable[Array]) -> Params:
    leaves = []
    for path, leaf in zip(
        layout.paths, regroup(layout.unpacked(), (layout, tuple(buffers))), strict=True
    ):
        if not isinstance(leaf, (Spec, jax.ShapeDtypeStruct)):
            leaf = to_device(path, leaf)
            # A weakly typed leaf comes back strong from its first update, which compiles again.
            leaf = arrays.cast(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
        leaves.append(leaf)
    return Params._of(layout.unpacked(), leaves)


def _rename_path(path: str, names: Mapping[str, str]) -> str:
    head = first_in(names, path)
    return names[head] + path[len(head) :] if head else path


class Packed(PathMapping, metaclass=Public):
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
        if per_leaf and self._layout.origin:
            remedy += ". An optax mask then sees whole paths, so to freeze leaves, prefer where="
        raise AttributeError(f"A Packed has no attribute {name!r}{remedy}.")


register_export(Params, write_layout, read_layout)
register_export(Packed, write_layout, read_layout)


def params_of(layout: Layout, leaves: Iterable[Array]) -> Params:
    """`Params` around `leaves` as they are, with nothing checked or copied."""
    return Params._of(layout, leaves)


def packed_of(layout: Layout, buffers: Iterable[Array]) -> Packed:
    return Packed._of(layout, buffers)


def tree_of(layout: Layout, buffers: Iterable[Array], packed: bool = False) -> Params | Packed:
    if packed or layout.shared:
        return Packed._of(layout, buffers)
    return Params._of(layout.unpacked(), buffers)
