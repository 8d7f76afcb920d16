"""`Params`: one immutable tree, keyed by path, with a leaf for each path."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import jax

from paramtree._base.dtypes import cast
from paramtree._base.errors import ArgumentError, ArgumentTypeError, PathError
from paramtree._base.messages import shorten, suggest
from paramtree._base.paths import checked, first_in, no_scope, path_order, scopes
from paramtree._base.shardings import to_device
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import STATE, TRAINABLE, Layout, Mask, Tags, subset, tag_set
from paramtree._layout.selectors import Where, first_matches, resolve
from paramtree._tree.flatten import flatten
from paramtree._tree.mapping import PathMapping, read_mapping
from paramtree._tree.node import Node
from paramtree._tree.spec import Spec


class Params(PathMapping):
    """An immutable mapping from path to array, and a pytree with one leaf for each path.

    Leaves stand in path order. Floating leaves that come without tags are `trainable`. NumPy arrays
    are copied and JAX arrays are shared. `==` compares paths, tags, dtypes and values, and takes
    NaN as equal to NaN.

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
        return _owning(*read_mapping({} if mapping is None else mapping, "Params"))

    @staticmethod
    def from_tree(tree: Any) -> "Params":
        """The arrays of any pytree, by path. `to_tree` is the way back."""
        return _owning(*flatten(tree).source)

    def scope(self, prefix: str) -> "Params":
        """The leaves below `prefix`, without it."""
        paths, span = self._layout.paths, self._layout.under(checked(prefix))
        if not span:
            raise PathError(no_scope(prefix, paths))
        part = slice(span.start, span.stop)
        names = (path[len(prefix) + 1 :] for path in paths[part])
        return Params._of(Layout(names, self._layout.tags[part]), self._buffers[part])

    def prefixed(self, prefix: str) -> "Params":
        """These leaves, below `prefix`."""
        paths = [checked(f"{checked(prefix)}/{path}") for path in self]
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
        return Params._of(subset(self._layout, mask), compress(self._buffers, mask))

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
                checked(new)
                if old not in known:
                    hint = suggest(str(old), known)
                    raise PathError(f"rename: no leaf or scope '{shorten(old)}'{hint}.")
            paths = [_renamed(path, mapping_or_fn) for path in self]
        return assemble(paths, self._layout.tags, self._buffers, "rename")

    def tag(self, where: Where, *tags: str) -> "Params":
        """This tree with `tags` added to the selected leaves."""
        added = tag_set(tags)
        return self._retag(resolve(self._layout, where, "tag"), lambda own: own | added)

    def untag(self, where: Where, *tags: str) -> "Params":
        """This tree with `tags` taken from the selected leaves."""
        removed = tag_set(tags)
        return self._retag(resolve(self._layout, where, "untag"), lambda own: own - removed)

    def freeze(self, where: Where) -> "Params":
        """This tree with the selected leaves no longer `trainable`."""
        return self._retag(resolve(self._layout, where, "freeze"), lambda own: own - {TRAINABLE})

    def unfreeze(self, where: Where) -> "Params":
        """This tree with the selected leaves `trainable`, but for state and non-floating ones."""
        mask = self._layout.floating(self._buffers, resolve(self._layout, where, "unfreeze"))
        return self._retag(mask, lambda own: own if STATE in own else own | {TRAINABLE})

    def _retag(self, mask: Mask, change: Callable[[Tags], Tags]) -> "Params":
        old = self._layout.tags
        changed = {own: change(own) for own in set(old)}
        tags = (changed[own] if chosen else own for own, chosen in zip(old, mask, strict=True))
        return Params._of(Layout(self._layout.paths, tags), self._buffers)


def merge(*parts: Mapping[str, Any]) -> Params:
    """The union of `parts`, with their tags. A path that occurs twice raises."""
    trees = [as_params(part, "merge") for part in parts]
    return assemble(
        [path for tree in trees for path in tree],
        [tags for tree in trees for tags in tree._layout.tags],
        [leaf for tree in trees for leaf in tree._buffers],
        "merge",
    )


def as_params(tree: Mapping[str, Any], what: str) -> Params:
    if isinstance(tree, Params):
        return tree
    if isinstance(tree, Node):
        raise ArgumentTypeError(f"{what} takes Params. Call pt.unpack on a Packed first.")
    return Params(tree)


def assemble(
    paths: Sequence[str], tags: Sequence[Tags], leaves: Sequence[Any], what: str
) -> Params:
    """`Params` from paths in any order."""
    order = path_order(paths, what)
    layout = Layout((paths[i] for i in order), (tags[i] for i in order))
    return Params._of(layout, (leaves[i] for i in order))


def _owning(layout: Layout, buffers: Iterable[Any]) -> Params:
    leaves = []
    for path, leaf in zip(
        layout.paths, regroup(layout.unpacked(), (layout, tuple(buffers))), strict=True
    ):
        if not isinstance(leaf, (Spec, jax.ShapeDtypeStruct)):
            leaf = to_device(path, leaf)
            # A weakly typed leaf comes back strong from its first update, which compiles again.
            leaf = cast(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf
        leaves.append(leaf)
    return Params._of(layout.unpacked(), leaves)


def _renamed(path: str, names: Mapping[str, str]) -> str:
    head = first_in(names, path)
    return names[head] + path[len(head) :] if head else path
