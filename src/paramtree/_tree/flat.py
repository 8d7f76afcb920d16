"""Any pytree, seen as a layout and buffers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from paramtree._base.dtypes import HOST_ARRAYS, NUMBERS, Shape, canonical
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.paths import checked, join, path_order
from paramtree._exec.dispatch import on_device
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout, Shared, Tags, default_tags
from paramtree._tree.node import Key, Node, is_node
from paramtree._tree.opaque import Strangers, strangers_of
from paramtree._tree.spec import Spec

# The path of a tree that is one bare array.
ROOT = "value"
_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, *HOST_ARRAYS)


class Flat(NamedTuple):
    """The arrays of a tree, and the way back to a tree of its type."""

    layout: Layout
    buffers: Buffers
    rebuild: Callable[[Iterable[Any]], Any]
    foreign: bool = False  # Whether the tree is anything but one `Params` or `Packed`.
    picks: Sequence[int] = ()  # If so, the pytree leaf behind each buffer.

    @property
    def source(self) -> tuple[Layout, Buffers]:
        return self.layout, self.buffers

    def leaves(self) -> Buffers:
        """One array for each path."""
        return regroup(self.layout.unpacked(), self.source)

    def buffers_of(self, twin: Any) -> Buffers:
        """What stands in the place of each buffer in `twin`, a tree of the same structure."""
        leaves = jax.tree.leaves(twin)
        return tuple([leaves[i] for i in self.picks] if self.foreign else leaves)

    def describe(self) -> list[tuple[Shape, Any]]:
        return self.layout.describe(self.buffers)

    def holding(self, buffers: Buffers) -> "Flat":
        return self._replace(buffers=buffers)

    def on_device(self) -> "Flat":
        return self.holding(on_device(self.layout.buffer_names, self.buffers))


def flatten(tree: Any, *, numbers: bool = False, saving: bool = False) -> Flat:
    """See `tree` by path. Leaves that are no arrays stay out, and `rebuild` puts them back.

    Args:
        tree: Any pytree. `Params` and `Packed` inside it keep their tags and their buffers.
        numbers: Count every Python number as a leaf, and leave it as it is.
        saving: What stays out is lost, so look for data in it on every call.
    """
    if isinstance(tree, Node):
        # Not `Flat(...)`: each Python call shows in the time of a small update.
        return tuple.__new__(Flat, (tree._layout, tree._buffers, tree._with, False, ()))
    treedef: Any
    leaves, treedef = jax.tree.flatten(tree)
    kinds = tuple(map(_kind, leaves))
    survey = _survey(treedef, kinds, numbers)
    if survey.has_odd_keys:
        # The keys 1, 1.0 and True are equal, and so are their treedefs. Their paths are not.
        survey = _survey(treedef, kinds, numbers, repr(treedef))
    layout, picks, floats, strangers, _ = survey
    strangers.report(leaves, saving)
    for i in floats:
        leaves[i] = np.asarray(leaves[i], canonical(float))

    def rebuild(buffers: Iterable[Any]) -> Any:
        new = list(leaves)
        for i, buffer in zip(picks, buffers, strict=True):
            new[i] = buffer
        return treedef.unflatten(new)

    return Flat(layout, tuple([leaves[i] for i in picks]), rebuild, True, picks)


def settings(tree: Any) -> set[str]:
    """The paths of the Python numbers that count as no arrays. Only files have a use for them."""
    return flatten(tree, numbers=True).layout.index.keys() - flatten(tree).layout.paths


def _kind(leaf: Any) -> Any:
    """All that the layout needs to know of a leaf: an array's tags, or else its type."""
    if isinstance(leaf, _ARRAYS):
        return default_tags(leaf.dtype)
    return leaf.tags if isinstance(leaf, Spec) else type(leaf)


class _Entry(NamedTuple):
    """One pytree leaf: a parameter, a buffer of several, or something else."""

    paths: tuple[str, ...]
    tags: tuple[Tags, ...] | None  # Known where the leaf stands in `Params` or `Packed`.
    shapes: tuple[Shape, ...] = ()
    plain: bool = False  # Whether it stands in a mapping or a list, or is the root.
    odd_keys: bool = False  # Whether a key on the way to it is neither a string nor a position.


def _walk(tree: Any, prefix: str = "") -> Iterator[_Entry]:
    for keys, leaf in jax.tree.flatten_with_path(tree, is_leaf=is_node)[0]:
        path = join(prefix, key_path(keys))
        odd = any(isinstance(key, DictKey) and type(key.key) is not str for key in keys)
        if not isinstance(leaf, Node):
            plain = not keys or isinstance(keys[-1], (DictKey, SequenceKey))
            hidden = any(key is Key.HIDDEN for key in keys)
            yield _Entry(() if hidden else (path or ROOT,), None, plain=plain, odd_keys=odd)
            continue
        layout = leaf._layout
        for group, child in zip(layout.groups, leaf._buffers, strict=True):
            paths = tuple(join(path, layout.paths[i]) for i in group)
            if jax.tree_util.all_leaves([child]):
                shapes = tuple(layout.packed_shapes.get(i, ()) for i in group)
                yield _Entry(paths, tuple(layout.tags[i] for i in group), shapes, odd_keys=odd)
            else:  # optax puts empty nodes and lists in the place of leaves.
                yield from _walk(child, paths[0])


def key_names(keys: Sequence[Any]) -> list[str]:
    names = (
        key.name
        if isinstance(key, GetAttrKey)
        else key.idx
        if isinstance(key, SequenceKey)
        else getattr(key, "key", key)
        for key in keys
        if key is not Key.UNNAMED
    )
    return list(map(str, names))


def key_path(keys: Sequence[Any]) -> str:
    names = key_names(keys)
    return checked("/".join(names)) if names else ""


class _Survey(NamedTuple):
    layout: Layout
    picks: list[int]  # The pytree leaf behind each buffer.
    floats: list[int]  # The Python floats among those.
    strangers: Strangers
    has_odd_keys: bool


@lru_cache(CACHE_SIZE)
def _survey(treedef: Any, kinds: tuple[Any, ...], numbers: bool, spelling: str = "") -> _Survey:
    """What follows from a tree's structure. `spelling` only tells cache entries apart."""
    if treedef.node_data() is None and isinstance(kinds[0], type) and kinds[0] not in NUMBERS:
        raise ArgumentTypeError(
            f"Expected a pytree of arrays, but got a {kinds[0].__name__}. Pass Params, nested "
            "dicts, or an object that is registered as a JAX pytree."
        )
    paths: list[str] = []
    tags: list[Tags] = []
    found, floats, others = [], [], {}
    entries = list(_walk(treedef.unflatten([object() for _ in kinds])))
    for i, entry in enumerate(entries):
        kind, own = kinds[i], entry.tags
        if not entry.paths:
            continue
        if own is None and not isinstance(kind, type):
            own = (kind,)
        elif own is None and (kind in NUMBERS if numbers else kind is float and entry.plain):
            own = (default_tags(np.dtype(kind)),)
            floats += [] if numbers else [i]
        if own is not None:
            found.append((i, range(len(paths), len(paths) + len(own)), entry.shapes))
            paths += entry.paths
            tags += own
        elif kind not in (*NUMBERS, str):
            others[i] = entry.paths[0]
    order = path_order(paths, "Reading a tree by path")
    rank = np.argsort(order).tolist()
    shared = [Shared(tuple(rank[j] for j in members), shapes) for _, members, shapes in found]
    layout = Layout((paths[j] for j in order), (tags[j] for j in order), shared)
    picks = [i for i, _, _ in sorted(found, key=lambda f: rank[f[1][0]])]
    strangers = strangers_of(treedef, tuple((i, path, kinds[i]) for i, path in others.items()))
    return _Survey(layout, picks, floats, strangers, any(entry.odd_keys for entry in entries))
