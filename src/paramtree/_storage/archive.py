"""What every kind of file looks like once it is open."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import AnyArray, Array, ArrayType, HostArray, Shape
from paramtree._base.dtypes import DType, is_floating, is_key
from paramtree._base.errors import FileFormatError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.paths import MAX_DEPTH, collisions, join, segments
from paramtree._layout.layout import Layout
from paramtree._layout.tags import Tags, default_tags
from paramtree._storage.refusals import refusal, refuse_damage
from paramtree._tree.extras import Extras

# The dtypes that both formats hold as they are, by their names in a safetensors header.
NATIVE = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
NATIVE_DTYPES: dict[str, DType] = {code: jnp.dtype(name) for code, name in NATIVE.items()}
_NATIVE_SET = frozenset(NATIVE_DTYPES.values())
_BYTE = np.dtype(np.uint8)
_MAX_AXES = 64  # NumPy's limit.
# The bound of the caches that go by a leaf's shape, dtype and tags. Layers repeat, so even a tree
# of many leaves has few such kinds.
MAX_KINDS = 1024


class Entry(NamedTuple):
    """One leaf of a file."""

    name: str  # What the file calls it.
    shape: Shape
    dtype: DType  # In the machine's byte order.
    tags: Tags
    key_impl: str | None = None
    problem: str = ""  # Why it cannot be read. This fails only a load that selects it.
    weak: bool = False  # Whether it comes back weakly typed.
    scales: tuple[str, ...] = ()  # For an 8-bit float, the names of the scales beside it.

    @property
    def is_native(self) -> bool:
        return self.dtype in _NATIVE_SET

    def stored(self) -> ArrayType:
        """The shape and dtype in the file: a key's data, or bytes for a rare dtype."""
        return _stored_type(self.shape, self.dtype)

    def stored_bytes(self) -> int:
        shape, dtype = self.stored()
        return math.prod(shape) * dtype.itemsize

    def decode(self, raw: AnyArray) -> AnyArray:
        """The leaf, from the array that the file stores for it."""
        if self.key_impl is not None:
            # `jnp.asarray` would commit the keys to a mesh in the context. JAX takes NumPy's too.
            keys: Array = jax.random.wrap_key_data(cast(Array, raw), impl=self.key_impl)
            return keys
        # Only our own files store a rare dtype as bytes. Other people's hold it as it is.
        if self.is_native or raw.dtype != _BYTE:
            return raw
        return raw.reshape(-1).view(self.dtype).reshape(self.shape)


@lru_cache(MAX_KINDS)
def _stored_type(shape: Shape, dtype: DType) -> ArrayType:
    if dtype in _NATIVE_SET:
        return ArrayType(shape, dtype)
    if is_key(dtype):
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
        return ArrayType(data.shape, data.dtype)
    return ArrayType((*shape, dtype.itemsize), _BYTE)


# The paths to read, in order. A sharding is a hint: a format that can read shard by shard gives a
# JAX array that has it, and any other gives a NumPy array.
Wanted = Mapping[str, Sharding | None]
# A format's reader. It gives the stored array of each wanted path.
Read = Callable[[Wanted], Iterator[AnyArray]]


class Archive:
    """An open file, of which only the header has been read.

    Its paths need not fit into one tree. `check_readable` asks that of those that are wanted.

    Attributes:
        unread: The paths that nobody has asked for, and whose checksums are thus not verified.
    """

    def __init__(
        self,
        file: object,
        entries: Iterable[tuple[str, Entry]],
        read: Read,
        metadata: Mapping[str, object] | None = None,
        extras: Extras | None = None,
        checksum: str = "",
    ) -> None:
        """`checksum` is that of the manifest, which tells this file from any other."""
        self.file = file
        self.metadata = dict(metadata or {})
        self.extras = extras or Extras()
        self.checksum = checksum
        self._read = read
        self.entries = _with_scales(_checked_entries(entries))
        self.unread = set(self.entries)
        self.layout = Layout(self.entries, [entry.tags for entry in self.entries.values()])

    def describe(self) -> dict[str, ArrayType]:
        return {path: ArrayType(entry.shape, entry.dtype) for path, entry in self.entries.items()}

    def problems(self, paths: Sequence[str]) -> list[tuple[str, str]]:
        """Those of `paths`, in path order, that cannot be read or cannot stand beside the rest."""
        rows = []
        readable = []
        for path in paths:
            if problem := self.entries[path].problem:
                rows.append((path, problem))
            else:
                readable.append(path)
        return rows + collisions(readable)

    def check_readable(self, paths: Sequence[str]) -> None:
        if rows := self.problems(paths):
            raise _no_leaves(self.file, rows)

    def read_raw(self, wanted: Wanted) -> Iterator[AnyArray]:
        """The arrays as they are stored."""
        self.unread.difference_update(wanted)
        return self._read(wanted)

    def read(self, wanted: Wanted) -> Iterator[AnyArray]:
        """The leaves, one at a time."""
        with refuse_damage(self.file):
            arrays = self.read_raw(wanted)
            # A loop variable for the array would keep it in memory while the next is read.
            for path in wanted:
                yield self.entries[path].decode(next(arrays))


def _checked_entries(entries: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    """Put `entries` in path order, and mark those that can be no leaf as unreadable."""
    checked: dict[str, Entry] = {}
    for path, entry in entries:
        problem = "occurs more than once." if path in checked else _flaw(path, entry)
        checked[path] = unreadable(entry.name, problem) if problem else entry
    return {path: checked[path] for path in sorted(checked, key=segments)}


def check_each_readable(file: object, entries: Iterable[tuple[str, Entry]]) -> None:
    """Raise for the first entry that can be no leaf. Together they need not make a tree."""
    for path, entry in entries:
        if problem := _flaw(path, entry):
            raise _no_leaves(file, [(path, problem)])


def _no_leaves(file: object, rows: Sequence[Row]) -> FileFormatError:
    remedy = "To load the others, leave these out: where=lambda path: path not in [...]."
    return refusal(file, listing("some entries cannot be leaves.", rows, remedy), is_damage=False)


def _flaw(path: str, entry: Entry) -> str:
    """Why `entry` can be no leaf at `path`, or an empty string."""
    names = segments(path)
    if "" in names or len(names) > MAX_DEPTH:
        return f"is no path: that has 1 to {MAX_DEPTH} segments, none of them empty."
    if not _is_possible(entry.shape, entry.dtype):
        return f"has the shape {shorten(entry.shape)}, which no array can have."
    return entry.problem


@lru_cache(MAX_KINDS)
def _is_possible(shape: Shape, dtype: DType) -> bool:
    # An array with no elements takes no bytes, so the size of the file does not bound its shape.
    size = math.prod(n for n in shape if n != 0) * dtype.itemsize
    return len(shape) <= _MAX_AXES and min(shape, default=0) >= 0 and size < 2**63


def _with_scales(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Give each 8-bit float the names of the scales in its scope."""
    quantized = [
        path
        for path, entry in entries.items()
        if entry.dtype.itemsize == 1 and is_floating(entry.dtype)
    ]
    if not quantized:
        return entries
    scales_in = defaultdict(list)
    for path in entries:
        scope, _, name = path.rpartition("/")
        if "scale" in name and join(scope, name) == path:
            scales_in[scope].append(name)
    for path in quantized:
        scope, _, name = path.rpartition("/")
        # Where a weight has a `weight_scale`, the `input_scale` beside it is not its own.
        own = [scale for scale in scales_in[scope] if name in scale] or scales_in[scope]
        # A part of a file may lack the scales. Its entry then keeps those found in the whole file.
        if own:
            scales = tuple(entries[join(scope, scale)].name for scale in own)
            entries[path] = entries[path]._replace(scales=scales)
    return entries


class Part(NamedTuple):
    """One leaf of a joined archive, and where it comes from."""

    path: str
    source: Archive
    source_path: str

    @property
    def entry(self) -> Entry:
        return self.source.entries[self.source_path]


def join_archives(
    file: object,
    parts: Sequence[Part],
    metadata: Mapping[str, object] | None = None,
    extras: Extras | None = None,
    checksum: str = "",
) -> Archive:
    """One archive whose leaves are read from others."""
    by_path = {part.path: part for part in parts}

    def arrays(wanted: Wanted) -> Iterator[AnyArray]:
        wanted_from = defaultdict[Archive, dict[str, Sharding | None]](dict)
        for path, sharding in wanted.items():
            part = by_path[path]
            wanted_from[part.source][part.source_path] = sharding
        readers = {source: source.read_raw(paths) for source, paths in wanted_from.items()}
        return (next(readers[by_path[path].source]) for path in wanted)

    entries = [(part.path, part.entry) for part in parts]
    return Archive(file, entries, arrays, metadata, extras, checksum)


def as_bytes(array: HostArray) -> HostArray:
    """The elements in C order and little-endian. safetensors would write a view's raw memory."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return array.ravel().view(_BYTE)


def entry_of(name: str, kind: ArrayType, buffer: Array, tags: Tags) -> Entry:
    """The entry of a leaf that stands in `buffer`."""
    shape, dtype = kind
    if dtype in _NATIVE_SET:
        return Entry(name, shape, dtype, tags)
    if is_key(dtype):
        return Entry(name, shape, dtype, tags, str(jax.random.key_impl(buffer)))
    in_machine_order = jnp.dtype(dtype.name)
    return Entry(name, shape, in_machine_order, tags)


def foreign_entry(name: str, shape: Sequence[int], dtype: DType) -> Entry:
    """An entry of someone else's file, which has no tags."""
    return Entry(name, tuple(shape), dtype, default_tags(dtype, dots_to_path(name)))


def foreign_key_entry(name: str, stored_shape: Sequence[int], impl: str) -> Entry:
    """Typed keys, of which a file holds the `key_data`."""
    dtype = key_dtype(impl)
    axes_of_one_key = len(_stored_type((), dtype).shape)
    shape = tuple(stored_shape)[: len(stored_shape) - axes_of_one_key]
    return Entry(name, shape, dtype, Tags(), impl)


def unreadable(name: str, problem: str) -> Entry:
    return Entry(name, (0,), _BYTE, Tags(), problem=problem)


def dots_to_path(name: str) -> str:
    """The path for a name in PyTorch's style."""
    return name.replace(".", "/")


@cache
def key_dtype(impl: str) -> DType:
    dtype: DType = jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype
    return dtype
