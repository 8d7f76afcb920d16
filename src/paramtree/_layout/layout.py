"""The static half of a tree: its paths, its tags, and which paths share a buffer."""

import math
import threading
from bisect import bisect_left
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import compress
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

from paramtree._base.arrays import MAX_ELEMENTS, Array, ArrayType, Shape, shape_of, type_of
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError, StructureError
from paramtree._base.messages import shorten
from paramtree._base.paths import segments
from paramtree._layout.masks import Mask, complement, mask_of, positions_of, union
from paramtree._layout.picks import Picks
from paramtree._layout.tags import Tags

# The bound of every cache of plans and programs.
CACHE_SIZE = 128
_PATHS_IN_REPR = 12

Buffers = tuple[Array, ...]


class Shared(NamedTuple):
    """Several parameters, flattened and joined along the last axis of one buffer."""

    members: tuple[int, ...]
    shapes: tuple[Shape, ...]


class Place(NamedTuple):
    """Where a parameter stands. One that has a buffer of its own starts and stops at 0."""

    buffer: int
    start: int
    stop: int


class Layout:
    """Paths in path order, with their tags and their grouping into buffers.

    A parameter that shares no buffer is its own buffer, in its own shape, and buffers stand in
    the order of their first members. So `Params` is the case where `shared` is empty.
    Layouts are interned: equal ones are one object, and compare and hash in constant time.
    """

    paths: tuple[str, ...]
    tags: tuple[Tags, ...]
    shared: tuple[Shared, ...]
    origin: str  # For a `Packed`, the kind of tree that it was made from.
    _interned: ClassVar["WeakValueDictionary[Hashable, Layout]"] = WeakValueDictionary()
    _lock = threading.Lock()

    def __new__(
        cls,
        paths: Iterable[str],
        tags: Iterable[Tags],
        shared: Iterable[Shared] = (),
        origin: str = "",
    ) -> "Layout":
        new = super().__new__(cls)
        new.paths = tuple(paths)
        new.tags = tuple(tags)
        new.shared = tuple(sorted(group for group in shared if len(group.members) > 1))
        new.origin = origin
        for members, shapes in new.shared:
            check_size(sum(map(math.prod, shapes)), new.paths[members[0]])
        key = (new.paths, new.tags, new.shared, new.origin)
        with cls._lock:
            return cls._interned.setdefault(key, new)

    def __reduce__(self) -> tuple[object, ...]:
        return Layout, (self.paths, self.tags, self.shared, self.origin)

    def __repr__(self) -> str:
        # JAX prints this when two trees differ, and tags or origins may be the only difference.
        shown = [
            f"{shorten(path, 60)}[{shorten(','.join(sorted(tags)))}]"
            for path, tags in zip(self.paths[:_PATHS_IN_REPR], self.tags, strict=False)
        ]
        if len(self.paths) > _PATHS_IN_REPR:
            shown.append("...")
        text = f"({', '.join(shown)})"
        return f"{text} packed from {self.origin}" if self.origin else text

    @cached_property
    def index(self) -> dict[str, int]:
        return {path: i for i, path in enumerate(self.paths)}

    @cached_property
    def everything(self) -> Mask:
        return b"\1" * len(self.paths)

    @cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The members of each buffer."""
        alone = [(i,) for i in range(len(self.paths)) if i not in self.packed_shapes]
        return tuple(sorted(alone + [group.members for group in self.shared]))

    @cached_property
    def packed_shapes(self) -> dict[int, Shape]:
        """The shape, without leading axes, of each parameter that shares a buffer."""
        shapes: dict[int, Shape] = {}
        for group in self.shared:
            shapes.update(zip(group.members, group.shapes, strict=True))
        return shapes

    @cached_property
    def places(self) -> tuple[Place, ...]:
        places = [Place(0, 0, 0)] * len(self.paths)
        for buffer, members in enumerate(self.groups):
            stop = 0
            for i in members:
                start = stop
                if i in self.packed_shapes:
                    stop += math.prod(self.packed_shapes[i])
                places[i] = Place(buffer, start, stop)
        return tuple(places)

    @cached_property
    def buffer_names(self) -> tuple[str, ...]:
        """What errors call each buffer."""
        names = []
        for first, *others in self.groups:
            remark = f" (packed with {len(others)} more)" if others else ""
            names.append(self.paths[first] + remark)
        return tuple(names)

    def unpacked(self) -> "Layout":
        return _unpacked(self) if self.shared or self.origin else self

    def subset(self, *masks: Mask) -> "Layout":
        """Keep the paths of the disjoint `masks`, and cut the buffers wherever two masks meet."""
        return _subset(self, *masks)

    def without(self, other: "Layout") -> "Layout":
        """Keep the paths that `other` lacks."""
        return self.subset(complement(self.paths_in(other)))

    def group_by(self, keys: Sequence[Hashable], shapes: Sequence[Shape]) -> "Layout":
        """Give the paths of each key one buffer. A leaf whose key is `None` stays alone."""
        groups: dict[Hashable, list[int]] = {}
        for i, key in enumerate(keys):
            if key is not None:
                groups.setdefault(key, []).append(i)
        shared = [
            Shared(tuple(members), tuple(shapes[i] for i in members)) for members in groups.values()
        ]
        return Layout(self.paths, self.tags, shared, self.origin)

    def cut_by(self, labels: Iterable[Hashable]) -> "Layout":
        """Cut the buffers between leaves of different labels. A leaf with `None` stays alone."""
        pairs = zip(self.places, labels, strict=True)
        keys = [None if label is None else (place.buffer, label) for place, label in pairs]
        return self.group_by(keys, [self.packed_shapes.get(i, ()) for i in range(len(keys))])

    def apart(self, paths: Container[str]) -> "Layout":
        """Give each of `paths` a buffer of its own."""
        if not self.shared:
            return self
        return self.cut_by(None if path in paths else True for path in self.paths)

    def paths_in(self, other: "Layout") -> Mask:
        """Those of its paths that `other` has too."""
        common = self.index.keys() & other.index.keys()
        return mask_of((self.index[path] for path in common), len(self.paths))

    def under(self, prefix: str) -> range:
        """The positions of the paths below the scope `prefix`."""
        if not prefix:
            return range(len(self.paths))
        # In path order, "a/" comes before all that is below "a", and "a\0" comes right after it.
        start = bisect_left(self.paths, segments(prefix + "/"), key=segments)
        stop = bisect_left(self.paths, segments(prefix + "\0"), key=segments)
        return range(start, stop)

    def at_or_under(self, path: str) -> list[int]:
        """The positions of the leaf `path`, and of the paths below the scope of that name."""
        i = self.index.get(path)
        if i is None:
            return list(self.under(path))
        # Anything below it would come right after it, so a leaf needs no search.
        is_scope_too = any(after.startswith(path + "/") for after in self.paths[i + 1 : i + 2])
        return [*self.under(path), i] if is_scope_too else [i]

    def describe(self, buffers: Sequence[Array]) -> list[ArrayType]:
        """The shape and dtype of each parameter, leading axes included."""
        if not self.shared:
            return list(map(type_of, buffers))
        self.check_buffers(buffers)
        described = []
        for i, place in enumerate(self.places):
            x = buffers[place.buffer]
            if i in self.packed_shapes:
                described.append(ArrayType(x.shape[:-1] + self.packed_shapes[i], x.dtype))
            else:
                described.append(type_of(x))
        return described

    def check_buffers(self, buffers: Sequence[Array]) -> None:
        """Raise unless each shared buffer is as long as its members are together."""
        for group in self.shared:
            buffer, _, size = self.places[group.members[-1]]
            if shape_of(buffers[buffer])[-1:] != (size,):
                raise StructureError(
                    f"The buffer of '{shorten(self.buffer_names[buffer])}' has shape "
                    f"{shape_of(buffers[buffer])}, but its last axis must hold {size} elements. "
                    "jax.tree.map sees the buffers of a Packed: for per-leaf work, pt.unpack first."
                )


def only_floating(types: Sequence[ArrayType], mask: Mask) -> Mask:
    """The paths of `mask` whose dtype is floating."""
    rows = zip(mask, types, strict=True)
    return bytes(is_floating(dtype) if chosen else False for chosen, (_, dtype) in rows)


def check_size(size: int, path: str) -> None:
    if size > MAX_ELEMENTS:
        raise ArgumentError(
            f"The flat buffer that starts with '{shorten(path)}' would hold {size:,} elements, and "
            f"the limit is {MAX_ELEMENTS:,}. Select less, or pack with a lower max_size= or by=."
        )


@lru_cache(CACHE_SIZE)
def _unpacked(layout: Layout) -> Layout:
    return Layout(layout.paths, layout.tags)


@lru_cache(CACHE_SIZE)
def _subset(layout: Layout, *masks: Mask) -> Layout:
    kept = positions_of(union(masks))
    paths = [layout.paths[i] for i in kept]
    tags = [layout.tags[i] for i in kept]
    part = Layout(paths, tags, origin=layout.origin)
    if not layout.shared:
        return part
    # Two paths stay together if they share a buffer, and the same masks select them.
    selected_by: dict[int, list[int]] = {i: [] for i in kept}
    for n, mask in enumerate(masks):
        for i in positions_of(mask):
            selected_by[i].append(n)
    keys = [(layout.places[i].buffer, *selected_by[i]) for i in kept]
    return part.group_by(keys, [layout.packed_shapes.get(i, ()) for i in kept])


class Cover(Picks):
    """The whole buffers of a tree that a selection touches, and their layout.

    `side` is what errors call the tree. Without a `mask` it is all buffers.
    """

    def __init__(self, layout: Layout, mask: Mask | None = None, side: str = "") -> None:
        touched = [mask is None or any(mask[i] for i in group) for group in layout.groups]
        super().__init__(list(compress(range(len(touched)), touched)), len(touched))
        self.layout = layout.subset(bytes(touched[place.buffer] for place in layout.places))
        self.names = [f"{side} {name}".lstrip() for name in self.layout.buffer_names]


def layout_of_names(names: Sequence[str]) -> Layout:
    """A layout for buffers that are taken by position. Their `names` serve only in errors."""
    return Layout(names, [Tags()] * len(names))
