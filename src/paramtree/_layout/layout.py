"""The static half of a tree: its paths, its tags, and which paths share a buffer."""

import math
import threading
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from paramtree._base.arrays import MAX_ELEMENTS, Array, ArrayType, Shape, shape_of, type_of
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError, StructureError
from paramtree._base.messages import shorten
from paramtree._base.paths import segments
from paramtree._layout.masks import Mask, union
from paramtree._layout.picks import Picks
from paramtree._layout.tags import Tags

# The bound of every cache of plans and programs.
CACHE_SIZE = 128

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
    _interned: ClassVar["WeakValueDictionary[Any, Layout]"] = WeakValueDictionary()
    _lock = threading.Lock()

    def __new__(
        cls,
        paths: Iterable[str],
        tags: Iterable[Tags],
        shared: Iterable[Shared] = (),
        origin: str = "",
    ) -> "Layout":
        groups = tuple(sorted(group for group in shared if len(group.members) > 1))
        key = (tuple(paths), tuple(tags), groups, origin)
        for group in groups:
            check_size(sum(map(math.prod, group.shapes)), key[0][group.members[0]])
        new = super().__new__(cls)
        new.paths, new.tags, new.shared, new.origin = key
        with cls._lock:
            return cls._interned.setdefault(key, new)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.paths, self.tags, self.shared, self.origin)

    def __repr__(self) -> str:
        # JAX prints this when two trees differ, and tags or origins may be the only difference.
        shown = [
            f"{shorten(path, 60)}[{shorten(','.join(sorted(tags)))}]"
            for path, tags in zip(self.paths[:12], self.tags, strict=False)
        ]
        shown += ["..."] * (len(self.paths) > 12)
        return f"({', '.join(shown)})" + (f" packed from {self.origin}" if self.origin else "")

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
        return {i: s for group in self.shared for i, s in zip(*group, strict=True)}

    @cached_property
    def places(self) -> tuple[Place, ...]:
        places = [Place(0, 0, 0)] * len(self.paths)
        for buffer, members in enumerate(self.groups):
            stop = 0
            for i in members:
                start = stop
                stop += math.prod(self.packed_shapes.get(i, (0,)))
                places[i] = Place(buffer, start, stop)
        return tuple(places)

    @cached_property
    def buffer_names(self) -> tuple[str, ...]:
        return tuple(
            self.paths[g[0]] + (f" (packed with {len(g) - 1} more)" if len(g) > 1 else "")
            for g in self.groups
        )

    def unpacked(self) -> "Layout":
        return _unpacked(self) if self.shared or self.origin else self

    def subset(self, *masks: Mask) -> "Layout":
        """Keep the paths of the disjoint `masks`, and cut the buffers wherever two masks meet."""
        return _subset(self, *masks)

    def group_by(self, keys: Sequence[Hashable], shapes: Sequence[Shape]) -> "Layout":
        """Give the paths of each key one buffer. A leaf whose key is `None` stays alone."""
        groups: dict[Hashable, list[int]] = {}
        for i, key in enumerate(keys):
            if key is not None:
                groups.setdefault(key, []).append(i)
        shared = [Shared(tuple(g), tuple(shapes[i] for i in g)) for g in groups.values()]
        return Layout(self.paths, self.tags, shared, self.origin)

    def cut_by(self, labels: Iterable[Hashable]) -> "Layout":
        """Cut the buffers between leaves of different labels. `None` stays alone."""
        pairs = zip(self.places, labels, strict=True)
        keys = [None if label is None else (place[0], label) for place, label in pairs]
        return self.group_by(keys, [self.packed_shapes.get(i, ()) for i in range(len(keys))])

    def paths_in(self, other: "Layout") -> Mask:
        """Those of its paths that `other` has too."""
        return bytes(path in other.index for path in self.paths)

    def under(self, prefix: str) -> range:
        """The positions of the paths below the scope `prefix`."""
        if not prefix:
            return range(len(self.paths))
        start, stop = segments(prefix + "/"), segments(prefix + "\0")
        return range(*(bisect_left(self.paths, key, key=segments) for key in (start, stop)))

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
        for members, _ in self.shared:
            buffer, _, size = self.places[members[-1]]
            if shape_of(buffers[buffer])[-1:] != (size,):
                raise StructureError(
                    f"The buffer of '{shorten(self.buffer_names[buffer])}' has shape "
                    f"{shape_of(buffers[buffer])}, but its last axis must hold {size} elements. "
                    "jax.tree.map sees the buffers of a Packed: for per-leaf work, pt.unpack first."
                )


def only_floating(types: Sequence[ArrayType], mask: Mask) -> Mask:
    return bytes(chosen and is_floating(t[1]) for chosen, t in zip(mask, types, strict=True))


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
    kept = list(compress(range(len(layout.paths)), union(masks)))
    part = Layout(
        (layout.paths[i] for i in kept), (layout.tags[i] for i in kept), (), layout.origin
    )
    if not layout.shared:
        return part
    keys = [(layout.places[i][0], *(mask[i] for mask in masks)) for i in kept]
    return part.group_by(keys, [layout.packed_shapes.get(i, ()) for i in kept])


class Cover(Picks):
    """The whole buffers of a tree that a selection touches, and their layout.

    `side` is what errors call the tree. Without a `mask` it is all buffers.
    """

    def __init__(self, layout: Layout, mask: Mask | None = None, side: str = "") -> None:
        touched = [mask is None or any(mask[i] for i in group) for group in layout.groups]
        super().__init__(list(compress(range(len(touched)), touched)), len(touched))
        self.layout = layout.subset(bytes(touched[buffer] for buffer, _, _ in layout.places))
        self.names = [f"{side} {name}".lstrip() for name in self.layout.buffer_names]


def layout_of_names(names: Sequence[str]) -> Layout:
    """A layout for buffers that are taken by position. Their `names` serve only in errors."""
    return Layout(names, [Tags()] * len(names))
