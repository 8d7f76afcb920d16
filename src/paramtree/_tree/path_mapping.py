"""What `Params` and `Packed` have in common: a read-only mapping from path to array."""

import math
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, Self, TypeVar

import jax

from paramtree._base import arrays
from paramtree._base.arrays import ARRAYS, HOST_ARRAYS, NUMBERS
from paramtree._base.devices import to_device, to_numpy
from paramtree._base.dtypes import canonical, castable, holds, is_floating, is_key
from paramtree._base.errors import ArgumentTypeError, PathError
from paramtree._base.messages import count, shorten, some, suggest
from paramtree._base.paths import nest
from paramtree._base.tracing import is_concrete
from paramtree._exec.flat import bare
from paramtree._exec.overflow import check_overflow
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import check_pair, takes_values, types_by_path
from paramtree._layout.tags import Tags
from paramtree._tree.flatten import flatten, key_path, settings
from paramtree._tree.node import Node

T = TypeVar("T")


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
        check_overflow("set", bare(given, values), self._flat)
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
