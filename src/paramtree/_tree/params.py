"""`Params` and `Packed`: immutable mappings from path to array."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, NoReturn

import jax

from paramtree._base import arrays
from paramtree._base.arrays import Array, PyTree
from paramtree._base.devices import to_device
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError, ArgumentTypeError, PathError
from paramtree._base.messages import shorten, suggest
from paramtree._base.paths import check_path, first_in, no_scope, path_order, scopes
from paramtree._base.public import Public
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Layout, only_floating
from paramtree._layout.masks import Mask, positions_of
from paramtree._layout.picks import Getter, getter
from paramtree._layout.selectors import Where, first_matches, resolve
from paramtree._layout.tags import PARTLY_FROZEN, STATE, TRAINABLE, Tags, tag_set
from paramtree._tree.export import read_layout, register_export, write_layout
from paramtree._tree.flatten import flatten
from paramtree._tree.node import Node
from paramtree._tree.path_mapping import PathMapping, are_jax_arrays, read_mapping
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

    def __new__(cls, mapping: Mapping[str, PyTree] | None = None) -> "Params":
        return _to_params(read_mapping({} if mapping is None else mapping, "Params"))

    @staticmethod
    def from_tree(tree: PyTree) -> "Params":
        """The arrays of any pytree, by path. `to_tree` is the way back."""
        return _to_params(flatten(tree).source)

    def scope(self, prefix: str) -> "Params":
        """The leaves below `prefix`, without it."""
        layout, part = _scoped(self._layout, check_path(prefix))
        return Params._of(layout, self._buffers[part])

    def prefixed(self, prefix: str) -> "Params":
        """These leaves, below `prefix`."""
        layout = self._layout
        if layout.paths:
            layout = _prefixed(layout, check_path(prefix))
        return Params._of(layout, self._buffers)

    def select(self, where: Where) -> "Params":
        """The leaves that `where` selects."""
        return self._masked(resolve(self._layout, where, "select"))

    def drop(self, where: Where) -> "Params":
        """The leaves that `where` does not select."""
        _, rest = first_matches(self._layout, [where], "drop")
        return self._masked(rest)

    def partition(self, *wheres: Where) -> tuple["Params", ...]:
        """One part for each selector, and then the rest. The first match wins."""
        return tuple(map(self._masked, first_matches(self._layout, wheres, "partition")))

    def _masked(self, mask: Mask) -> "Params":
        return Params._of(self._layout.subset(mask), _picker(mask)(self._buffers))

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
            order = arrange(paths, self._layout.tags, "rename")
        else:
            _check_strings(mapping_or_fn.values())
            order = _renamed(self._layout, tuple(mapping_or_fn.items()))
        return order.fill(self._buffers)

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
        mask = resolve(self._layout, where, "unfreeze")
        if not all(map(is_floating, self._flat.dtypes())) or not are_jax_arrays(self._buffers):
            mask = only_floating(self._flat.describe(), mask)
        return self._retag(mask, _unfrozen)

    def _retag(self, mask: Mask, change: Callable[[Tags], Tags]) -> "Params":
        # Leaves with equal tags share one set of them.
        changed = {old: change(old) for old in set(self._layout.tags)}
        rows = zip(self._layout.tags, mask, strict=True)
        tags = [changed[old] if chosen else old for old, chosen in rows]
        return Params._of(Layout(self._layout.paths, tags), self._buffers)


def merge(*parts: Mapping[str, PyTree]) -> Params:
    """The union of `parts`, with their tags. A path that occurs twice raises."""
    layouts = []
    leaves: list[Array] = []
    for part in parts:
        params = as_params(part, "merge")
        layouts.append(params._layout)
        leaves += params._buffers
    return _merged(*layouts).fill(leaves)


def as_params(tree: Mapping[str, PyTree], what: str) -> Params:
    if isinstance(tree, Params):
        return tree
    if isinstance(tree, Node):
        raise ArgumentTypeError(f"{what} takes Params. Call pt.unpack on a Packed first.")
    return Params(tree)


def _to_params(source: Source) -> Params:
    layout = source.layout.unpacked()
    leaves = regroup(layout, source)
    if _are_strong_arrays(leaves):
        return Params._of(layout, leaves)
    return Params._of(layout, map(_to_leaf, layout.paths, leaves))


def _are_strong_arrays(leaves: Sequence[object]) -> bool:
    """Whether `_to_leaf` would leave each as it is."""
    return are_jax_arrays(leaves) and not any(getattr(x, "weak_type", False) for x in leaves)


def _to_leaf(path: str, value: object) -> object:
    if isinstance(value, (Spec, jax.ShapeDtypeStruct)):
        return value
    leaf = to_device(path, value)
    # A weakly typed leaf comes back strong from its first update, which compiles again.
    if getattr(leaf, "weak_type", False):
        return arrays.cast(leaf, leaf.dtype)
    return leaf


def _unfrozen(tags: Tags) -> Tags:
    if STATE in tags:
        return tags
    return (tags | {TRAINABLE}) - {PARTLY_FROZEN}


class Arrangement(NamedTuple):
    """How to make `Params` of leaves that come in another order than their paths'."""

    layout: Layout
    in_path_order: Getter

    def fill(self, leaves: Sequence[Array]) -> Params:
        return Params._of(self.layout, self.in_path_order(leaves))


def assemble(rows: Iterable[tuple[str, Tags, Array]], what: str) -> Params:
    """Make `Params` from the path, the tags and the array of each leaf, in any order."""
    rows = list(rows)
    order = arrange([path for path, _, _ in rows], [tags for _, tags, _ in rows], what)
    return order.fill([leaf for _, _, leaf in rows])


def arrange(paths: Sequence[str], tags: Sequence[Tags], what: str) -> Arrangement:
    """Sort `paths`. Raises unless they can stand in one tree."""
    _check_strings(paths)
    return _arranged(tuple(paths), tuple(tags), what)


def _check_strings(paths: Iterable[object]) -> None:
    """Refuse a path of another type in our own words, before a cache fails to hash it."""
    for path in paths:
        if not isinstance(path, str):
            check_path(path)


@lru_cache(CACHE_SIZE)
def _arranged(paths: tuple[str, ...], tags: tuple[Tags, ...], what: str) -> Arrangement:
    in_path_order = getter(path_order(paths, what))
    return Arrangement(Layout(in_path_order(paths), in_path_order(tags)), in_path_order)


@lru_cache(CACHE_SIZE)
def _merged(*layouts: Layout) -> Arrangement:
    paths = [path for layout in layouts for path in layout.paths]
    tags = [leaf_tags for layout in layouts for leaf_tags in layout.tags]
    return arrange(paths, tags, "merge")


@lru_cache(CACHE_SIZE)
def _picker(mask: Mask) -> Getter:
    return getter(positions_of(mask))


@lru_cache(CACHE_SIZE)
def _scoped(layout: Layout, prefix: str) -> tuple[Layout, slice]:
    """The layout of the scope `prefix`, and where its leaves stand in `layout`."""
    span = layout.under(prefix)
    if not span:
        raise PathError(no_scope(prefix, layout.paths))
    part = slice(span.start, span.stop)
    names = [path[len(prefix) + 1 :] for path in layout.paths[part]]
    return Layout(names, layout.tags[part]), part


@lru_cache(CACHE_SIZE)
def _prefixed(layout: Layout, prefix: str) -> Layout:
    return Layout([check_path(f"{prefix}/{path}") for path in layout.paths], layout.tags)


@lru_cache(CACHE_SIZE)
def _renamed(layout: Layout, pairs: tuple[tuple[str, str], ...]) -> Arrangement:
    """`pairs` has the old and the new name of some leaves or scopes."""
    known = scopes(layout.paths).union(layout.paths)
    for old, new in pairs:
        if new == "":
            raise ArgumentError(
                "rename: a name cannot be empty. To strip a prefix, pass lambda path: "
                f"path.removeprefix('{shorten(old)}/'). To keep only its leaves, use .scope."
            )
        check_path(new)
        if old not in known:
            hint = suggest(str(old), known)
            raise PathError(f"rename: no leaf or scope '{shorten(old)}'{hint}.")
    names = dict(pairs)
    return arrange([_rename_path(path, names) for path in layout.paths], layout.tags, "rename")


def _rename_path(path: str, names: Mapping[str, str]) -> str:
    head = first_in(names, path)
    return names[head] + path[len(head) :] if head else path


class Packed(PathMapping, metaclass=Public):
    """A read-only mapping like `Params`, whose pytree leaves are a few flat buffers.

    JAX pays for every leaf on every call, so this is the fast form of a tree with many small
    leaves. Make one with `pack`. To rename, tag or select, `unpack` first.
    """

    __slots__ = ()

    def __new__(cls, *args: object, **kwargs: object) -> "Packed":
        raise ArgumentTypeError("Make a Packed with pt.pack(params).")

    def __getattr__(self, name: str) -> NoReturn:
        remedy = ""
        if not name.startswith("_") and hasattr(Params, name):
            remedy = f": use pt.unpack(packed).{name}(...), and pack the result"
            if self._layout.origin:
                remedy += (
                    ". An optax mask then sees whole paths, so to freeze leaves, prefer where="
                )
        raise AttributeError(f"A Packed has no attribute {name!r}{remedy}.")


register_export(Params, write_layout, read_layout)
register_export(Packed, write_layout, read_layout)


def params_of(layout: Layout, leaves: Iterable[Array]) -> Params:
    """`Params` around `leaves` as they are, with nothing checked or copied."""
    return Params._of(layout, leaves)


def packed_of(layout: Layout, buffers: Iterable[Array]) -> Packed:
    return Packed._of(layout, buffers)


def tree_of(layout: Layout, buffers: Iterable[Array], packed: bool = False) -> Params | Packed:
    """A `Packed` if `packed` asks for one or `layout` needs one, and else `Params`."""
    if packed or layout.shared:
        return Packed._of(layout, buffers)
    return Params._of(layout.unpacked(), buffers)
