"""What `Params` and `Packed` have in common: a read-only mapping from path to array."""

import math
import operator
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from functools import lru_cache, partial
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from paramtree._base import arrays
from paramtree._base.arrays import (
    ARRAYS,
    HOST_ARRAYS,
    NUMBERS,
    AnyArray,
    Array,
    ArrayType,
    HostArray,
    PyTree,
)
from paramtree._base.devices import to_device, to_numpy
from paramtree._base.dtypes import canonical, castable, holds, is_floating, is_key
from paramtree._base.errors import ArgumentTypeError, PathError
from paramtree._base.messages import count, shorten, some, suggest
from paramtree._base.paths import nest
from paramtree._base.tracing import is_concrete
from paramtree._exec.flat import AnyFlat, bare
from paramtree._exec.guards import check_alive
from paramtree._exec.overflow import check_overflow
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.pairing import check_pair, takes_values, types_by_path
from paramtree._layout.picks import Picks
from paramtree._layout.tags import Tags
from paramtree._tree.flatten import flatten, settings
from paramtree._tree.keys import key_path
from paramtree._tree.node import Node

T = TypeVar("T")

_LEAVES_IN_REPR = 8
_shape_and_dtype = operator.attrgetter("shape", "dtype")
# JAX calls this for every node of a tree, and this way no Python code runs.
_is_none = partial(operator.is_, None)


class PathMapping(Node, Mapping[str, jax.Array]):
    __slots__ = ("_leaves",)
    _leaves: dict[str, Array]

    def __len__(self) -> int:
        return len(self._layout.paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.paths)

    def __contains__(self, path: object) -> bool:
        return path in self._layout.index

    def __getitem__(self, path: str) -> jax.Array:
        layout = self._layout
        i = self._position(path)
        if not layout.shared:
            return self._buffers[i]
        place = layout.places[i]
        buffer = self._buffers[place.buffer]
        if i not in layout.packed_shapes:
            return buffer
        layout.check_buffers(self._buffers)
        shape = buffer.shape[:-1] + layout.packed_shapes[i]
        return buffer[..., place.start : place.stop].reshape(shape)

    def get(self, path: str, default: Any = None) -> Any:
        layout = self._layout
        i = layout.index.get(path)
        if i is None:
            return default
        return self[path] if layout.shared else self._buffers[i]

    def items(self) -> ItemsView[str, jax.Array]:
        return self._by_path().items()

    def values(self) -> ValuesView[jax.Array]:
        return self._by_path().values()

    def _by_path(self) -> dict[str, Array]:
        try:
            return self._leaves
        except AttributeError:
            leaves = self._flat.by_path()
        if not self._layout.shared:  # The leaves of a `Packed` are copies, and so are not kept.
            self._leaves = leaves
        return leaves

    def _position(self, path: str) -> int:
        i = self._layout.index.get(path)
        if i is not None:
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

    def set(self, mapping: Mapping[str, PyTree]) -> Self:
        """This tree with new values at some of its paths.

        Shapes must agree, and each leaf keeps its dtype and its tags.

        Examples:
            >>> p = pt.Params({"a": 1.0, "b": 2.0}).set({"b": 5.0})
            >>> float(p["b"])
            5.0
        """
        # A flat dict of JAX arrays is the usual case, and needs no walk.
        if type(mapping) is dict:
            buffers = self._replaced(tuple(mapping), tuple(mapping.values()))
            if buffers is not None:
                return self._flat.rebuild(buffers)
        given = read_mapping(mapping, "set")
        buffers = None if given.layout.shared else self._replaced(given.layout.paths, given.buffers)
        return self._flat.rebuild(self._convert_and_set(given) if buffers is None else buffers)

    def _replaced(self, paths: tuple[str, ...], new: Sequence[Array]) -> Buffers | None:
        """The buffers for `set`, or `None` unless each new value can stand as it is."""
        picks = _own_buffers(self._layout, paths)
        if picks is None or not _are_alike(new, picks.pick(self._buffers)):
            return None
        buffers = picks.put(self._buffers, new)
        check_alive(self._layout.paths, buffers)
        return buffers

    def _convert_and_set(self, given: Source) -> Buffers:
        """The buffers for `set`, where the values may need a move, a cast or a join."""
        layout = self._layout
        ours = types_by_path(layout, self._buffers)
        if not given.layout.shared:
            given = Source(given.layout, tuple(map(self._adopt, given.layout.paths, given.buffers)))
        check_pair(
            "set",
            ("the tree", ours),
            ("the new values", types_by_path(given.layout, given.buffers)),
            "set only replaces arrays: give a list to jnp.asarray. To add a leaf use pt.merge.",
            unfit_remedy="set keeps each shape, and does not broadcast. To change one, use "
            "pt.map(lambda _: value, p, where=path).",
            allow_missing=True,
        )
        check_overflow("set", bare(given.layout, given.buffers), self._flat)
        dtypes = [x.dtype for x in self._buffers]
        return regroup(layout, given, self._flat.source, dtypes=dtypes)

    def _adopt(self, path: str, value: object) -> Array:
        """A host `value` as an array, on the devices of the leaf that it replaces."""
        if path not in self:
            return to_device(path, value)
        place = self._layout.places[self._layout.index[path]]
        old = self._buffers[place.buffer]
        if isinstance(value, HOST_ARRAYS):
            if castable(value.dtype, old.dtype):
                value = arrays.to_host(path, value, canonical(old.dtype), copy=False)
        elif isinstance(value, NUMBERS) and type(value) in NUMBERS and holds(old.dtype, value):
            # A Python number has no dtype of its own, so it takes the leaf's where it fits.
            if type(value) is int and is_floating(old.dtype):
                value = float(value)  # NumPy has no integer of more than 64 bits.
            value = arrays.to_host(path, value, old.dtype)
        is_placed = is_concrete(old) and old.committed
        if is_placed and old.shape == arrays.shape_of(value):
            return to_device(path, value, old.sharding)
        return to_device(path, value)

    def to_nested(self) -> dict[str, PyTree]:
        """The leaves in nested dicts, without their tags."""
        nested: dict[str, PyTree] = _nested_dicts(self._layout).unflatten(self._flat.leaves())
        return nested

    def to_tree(self, like: T) -> T:
        """The leaves in the structure of `like`, which must have the same paths."""
        target = flatten(like)
        # The leaves of `like` only give their paths, unless they share a buffer.
        if target.layout.paths != self._layout.paths or target.layout.shared:
            self._check_fills(like, target)
        return target.rebuild(regroup(target.layout, self._flat.source))

    def _check_fills(self, like: PyTree, target: AnyFlat) -> None:
        """Raise unless our leaves fill `target`, which is `flatten(like)`."""
        ours = types_by_path(self._layout, self._buffers)
        for path in settings(like):
            ours.pop(path, None)
        check_pair(
            "to_tree",
            ("like", target.types_by_path()),
            ("the tree", ours),
            "Rename, drop or merge leaves until the paths agree. For a file with other names, "
            "use pt.load(path, like=like, via=pt.Conversion(rules)).",
            unfit_remedy="A Packed takes only values of its own shapes. Call pt.unpack on like.",
            fits=takes_values if target.layout.shared else lambda ours, theirs: True,
        )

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
            types = self._layout.describe(self._buffers)
        except (AttributeError, ValueError):  # The buffers were mapped to something else.
            return head + ")"
        if not types:
            return head + ")"
        if all(dtype is not None for _, dtype in types):
            head += f", {count(sum(math.prod(shape) for shape, _ in types), 'element')}"
        lines = [head + ":"]
        lines += [self._repr_line(i, found) for i, found in enumerate(types[:_LEAVES_IN_REPR])]
        if len(self) > _LEAVES_IN_REPR:
            lines.append(f"  ... and {len(self) - _LEAVES_IN_REPR:,} more")
        return "\n".join(lines) + ")"

    def _repr_line(self, i: int, found: ArrayType) -> str:
        is_array = found.dtype is not None
        if is_array:
            text = f"{found.dtype}{list(found.shape)}"
        else:
            text = shorten(repr(self._buffers[i]), 40)
        return f"  {shorten(self._layout.paths[i], 60)}: {text}"

    def _repr_html_(self) -> str:
        from paramtree._inspect.summary import summary

        return summary(self)._repr_html_()

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Callable[..., object]
    ) -> object:
        from paramtree._inspect.treescope import render_treescope

        return render_treescope(self, path, subtree_renderer)


@lru_cache(CACHE_SIZE)
def _nested_dicts(layout: Layout) -> PyTreeDef:
    """The structure of `to_nested`. Path order is the order in which JAX fills it."""
    return jax.tree.structure(nest(layout.index))


@lru_cache(CACHE_SIZE)
def _own_buffers(layout: Layout, paths: tuple[str, ...]) -> Picks | None:
    """The buffers of `layout` at `paths`, or `None` unless each is a whole buffer."""
    if layout.shared or not all(path in layout.index for path in paths):
        return None
    return Picks([layout.index[path] for path in paths], len(layout.paths))


def are_jax_arrays(leaves: Sequence[object]) -> bool:
    # `isinstance(x, jax.Array)` runs Python code, so it is asked once for each type.
    return all(issubclass(kind, jax.Array) for kind in set(map(type, leaves)))


def _are_alike(new: Sequence[Array], old: Buffers) -> bool:
    """Whether all are JAX arrays, and each new one has the shape and the dtype of the old one."""
    if not are_jax_arrays([*new, *old]):
        return False
    return list(map(_shape_and_dtype, new)) == list(map(_shape_and_dtype, old))


def read_mapping(mapping: Mapping[str, PyTree], what: str) -> Source:
    """The leaves of a flat or nested mapping. Here a leaf that is no array is an error."""
    if isinstance(mapping, Node):
        return mapping._flat.source
    if not isinstance(mapping, Mapping):
        raise ArgumentTypeError(
            f"{what} takes a mapping from path to array, not a {type(mapping).__name__}. "
            "Params.from_tree reads any other pytree."
        )
    mapping = dict(mapping)
    flat = flatten(mapping, numbers=True)
    if len(jax.tree.leaves(mapping, _is_none)) != len(flat.buffers):
        _refuse_other_leaves(mapping, flat.buffers)
    return flat.source


def _refuse_other_leaves(tree: PyTree, buffers: Buffers) -> None:
    """Raise for a `None`, a string or their like, which `flatten` leaves out without a word."""
    kept = set(map(id, buffers))
    for keys, leaf in jax.tree.leaves_with_path(tree, _is_none):
        if id(leaf) not in kept:
            to_device(key_path(keys), leaf)  # Its error says that an array is needed.


def same_leaf(a: object, b: object) -> bool:
    """Whether both have one shape, one dtype and equal values. NaN is equal to NaN."""
    if not isinstance(a, ARRAYS) or not isinstance(b, ARRAYS):
        return type(a) is type(b) and bool(a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    ours = _host_values(a)
    theirs = _host_values(b)
    both_nan = (ours != ours) & (theirs != theirs)
    return bool(((ours == theirs) | both_nan).all())


def _host_values(x: AnyArray | np.generic) -> HostArray:
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    return to_numpy(jax.random.key_data(x) if is_key(x.dtype) else x)
