"""`Params` and `Packed`: immutable mappings from path to array."""

import math
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from itertools import compress
from typing import Any, NoReturn, Self, TypeVar

import jax

from paramtree._base import arrays
from paramtree._base.arrays import ARRAYS, HOST_ARRAYS, NUMBERS, Array, PyTree
from paramtree._base.devices import to_device, to_numpy
from paramtree._base.dtypes import canonical, castable, holds, is_floating, is_key
from paramtree._base.errors import ArgumentError, ArgumentTypeError, PathError
from paramtree._base.messages import count, shorten, some, suggest
from paramtree._base.paths import check_path, first_in, nest, no_scope, path_order, scopes
from paramtree._base.tracing import is_concrete
from paramtree._exec.job import Flat
from paramtree._exec.overflow import check_overflow
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import (
    PARTLY_FROZEN,
    STATE,
    TRAINABLE,
    Buffers,
    Layout,
    Mask,
    Tags,
    only_floating,
    tag_set,
)
from paramtree._layout.pairing import check_pair, takes_values, types_by_path
from paramtree._layout.selectors import Where, first_matches, resolve
from paramtree._tree.flatten import flatten, key_path, settings
from paramtree._tree.node import Node, read_layout, register_export, write_layout
from paramtree._tree.spec import Spec

T = TypeVar("T")


# What `Params` and `Packed` have in common: a read-only mapping from path to array.


class PathMapping(Node, Mapping[str, jax.Array]):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._layout.paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.paths)

    def __contains__(self, path: object) -> bool:
        return path in self._layout.index

    def __getitem__(self, path: str) -> jax.Array:
        layout, i = self._layout, self._position(path)
        leaf: jax.Array = self._buffers[layout.places[i][0] if layout.shared else i]
        if i not in layout.packed_shapes:
            return leaf
        layout.check_buffers(self._buffers)
        _, start, stop = layout.places[i]
        return leaf[..., start:stop].reshape(leaf.shape[:-1] + layout.packed_shapes[i])

    def get(self, path: str, default: Any = None) -> Any:
        return self[path] if path in self._layout.index else default

    def items(self) -> ItemsView[str, jax.Array]:
        return self._flat.by_path().items()

    def values(self) -> ValuesView[jax.Array]:
        return self._flat.by_path().values()

    def _position(self, path: str) -> int:
        if (i := self._layout.index.get(path)) is not None:
            return i
        if isinstance(path, str) and self._layout.under(path):
            raise PathError(
                f"'{shorten(path)}' is a scope, not a leaf. For its leaves, use .scope()."
            )
        raise PathError(
            f"No leaf at '{shorten(path)}'{suggest(str(path), self)}.\n"
            f"The tree has: {some(self._layout.paths)}."
        )

    def tags(self, path: str) -> Tags:
        """The tags of one leaf."""
        return self._layout.tags[self._position(path)]

    def set(self, mapping: Mapping[str, Any]) -> Self:
        """This tree with new values at some of its paths.

        Shapes must agree, and each leaf keeps its dtype and its tags.

        Examples:
            >>> p = pt.Params({"a": 1.0, "b": 2.0}).set({"b": 5.0})
            >>> float(p["b"])
            5.0
        """
        layout, (given, values) = self._layout, read_mapping(mapping, "set")
        ours = types_by_path(layout, self._buffers)
        if not given.shared:
            values = tuple(map(self._adopt, given.paths, values))
        check_pair(
            "set",
            ("the tree", ours),
            ("the new values", types_by_path(given, values)),
            "set only replaces arrays: give a list to jnp.asarray. To add a leaf use pt.merge.",
            unfit_remedy="set keeps each shape, and does not broadcast. To change one, use "
            "pt.map(lambda _: value, p, where=path).",
            allow_missing=True,
        )
        check_overflow("set", Flat(given, values), self._flat)
        dtypes = [x.dtype for x in self._buffers]
        return self._flat.rebuild(
            regroup(layout, (given, values), (layout, self._buffers), dtypes=dtypes)
        )

    def _adopt(self, path: str, value: Any) -> Any:
        """A host `value` as an array, on the devices of the leaf that it replaces."""
        if path not in self:
            return to_device(path, value)
        i = self._layout.index[path]
        old = self._buffers[self._layout.places[i][0]]
        # A Python number has no dtype of its own, so it takes the leaf's where it fits.
        if type(value) in NUMBERS and holds(old.dtype, value):
            value = float(value) if type(value) is int and is_floating(old.dtype) else value
            value = arrays.to_host(path, value, old.dtype)
        elif isinstance(value, HOST_ARRAYS) and castable(value.dtype, old.dtype):
            value = arrays.to_host(path, value, canonical(old.dtype), copy=False)
        same = is_concrete(old) and old.committed and old.shape == arrays.shape_of(value)
        return to_device(path, value, old.sharding if same else None)

    def to_nested(self) -> dict[str, Any]:
        """The leaves in nested dicts, without their tags."""
        return nest(self)

    def to_tree(self, like: T) -> T:
        """The leaves in the structure of `like`, which must have the same paths."""
        target, ours = flatten(like), types_by_path(self._layout, self._buffers)
        for path in settings(like):
            ours.pop(path, None)
        check_pair(
            "to_tree",
            ("like", target.types_by_path()),
            ("the tree", ours),
            "Rename, drop or merge leaves until the paths agree. For a file with other names, "
            "use pt.load(path, like=like, via=pt.Conversion(rules)).",
            unfit_remedy="A Packed takes only values of its own shapes. Call pt.unpack on like.",
            fits=takes_values if target.layout.shared else lambda a, b: True,
        )
        return target.rebuild(regroup(target.layout, self._flat.source))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PathMapping):
            return NotImplemented
        if self._layout.unpacked() is not other._layout.unpacked():
            return False
        return all(map(same_leaf, self._flat.leaves(), other._flat.leaves()))

    def __repr__(self) -> str:
        head = f"{type(self).__name__}({count(len(self), 'leaf', 'leaves')}"
        if self._layout.shared:
            head += f" in {count(len(self._buffers), 'buffer')}"
        try:
            rows = self._layout.describe(self._buffers)
        except (AttributeError, ValueError):  # The buffers were mapped to something else.
            return head + ")"
        if rows and all(dtype is not None for _, dtype in rows):
            head += f", {count(sum(math.prod(shape) for shape, _ in rows), 'element')}"
        lines = []
        for i, (path, (shape, dtype)) in enumerate(zip(self, rows[:8], strict=False)):
            text = shorten(repr(self._buffers[i]), 40) if dtype is None else f"{dtype}{list(shape)}"
            lines.append(f"  {shorten(path, 60)}: {text}")
        lines += [f"  ... and {len(self) - 8:,} more"] * (len(self) > 8)
        return "\n".join([head + ":", *lines]) + ")" if lines else head + ")"

    def _repr_html_(self) -> str:
        from paramtree._inspect.summary import summary

        return summary(self)._repr_html_()

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        from paramtree._inspect.summary import render_treescope

        return render_treescope(self, path, subtree_renderer)


def read_mapping(mapping: Mapping[str, Any], what: str) -> tuple[Layout, Buffers]:
    """The leaves of a flat or nested mapping. Here a leaf that is no array is an error."""
    if isinstance(mapping, Node):
        return mapping._layout, mapping._buffers
    if not isinstance(mapping, Mapping):
        raise ArgumentTypeError(
            f"{what} takes a mapping from path to array, not a {type(mapping).__name__}. "
            "Params.from_tree reads any other pytree."
        )
    mapping = dict(mapping)
    flat = flatten(mapping, numbers=True)
    entries = jax.tree.leaves(mapping, is_leaf=lambda x: x is None)
    if len(entries) != len(flat.buffers):
        kept = set(map(id, flat.buffers))
        for keys, leaf in jax.tree.leaves_with_path(mapping, is_leaf=lambda x: x is None):
            if id(leaf) not in kept:
                to_device(key_path(keys), leaf)
    return flat.source


def same_leaf(a: Any, b: Any) -> bool:
    if not isinstance(a, ARRAYS) or not isinstance(b, ARRAYS):
        return type(a) is type(b) and bool(a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if is_key(a.dtype):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    a, b = to_numpy(a), to_numpy(b)
    return bool(((a == b) | ((a != a) & (b != b))).all())


# `Params`: one immutable tree, keyed by path, with a leaf for each path.


class Params(PathMapping):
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

    __slots__ = ("_from_file",)
    _from_file: Any  # The file's `Extras`, on what `load` gives without `like`.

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


# `Packed`: the same mapping as `Params`, held in a few flat buffers.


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
