"""What every kind of file looks like once it is open."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import ArrayType, Shape
from paramtree._base.dtypes import DType, is_floating, is_key
from paramtree._base.messages import listing, shorten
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


class Entry(NamedTuple):
    """One leaf of a file."""

    name: str  # What the file calls it.
    shape: Shape
    dtype: Any
    tags: Tags
    key_impl: str | None = None
    problem: str = ""  # Why it cannot be read. That stops only those who select it.
    weak: bool = False  # Whether it comes back weakly typed.
    scales: tuple[str, ...] = ()  # For an 8-bit float, the names of the scales beside it.

    @property
    def is_native(self) -> bool:
        return self.key_impl is None and self.dtype.name in NATIVE.values()

    def stored(self) -> ArrayType:
        """The shape and dtype in the file: a key's data, or bytes for a rare dtype."""
        if self.key_impl is not None:
            data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(self.shape, self.dtype))
            return data.shape, data.dtype
        if self.is_native:
            return self.shape, self.dtype
        return (*self.shape, self.dtype.itemsize), np.dtype(np.uint8)

    def decode(self, raw: Any) -> Any:
        if self.key_impl is not None:
            return jax.random.wrap_key_data(raw, impl=self.key_impl)
        as_is = self.is_native or raw.dtype != np.uint8  # Other people's files hold no such bytes.
        return raw if as_is else raw.reshape(-1).view(self.dtype).reshape(self.shape)


# From the wanted paths to their stored arrays, in that order. A sharding is a hint: a format that
# can read shard by shard gives a JAX array that has it, and any other gives a NumPy array.
Read = Callable[[Mapping[str, Sharding | None]], Iterator[Any]]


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
        metadata: Mapping[str, Any] | None = None,
        extras: Extras | None = None,
        checksum: str = "",
    ) -> None:
        """`checksum` is that of the manifest, which tells this file from any other."""
        self.file = file
        self.metadata = dict(metadata or {})
        self.extras = extras or Extras()
        self.checksum = checksum
        self._read = read
        self.entries: dict[str, Entry] = {}
        for path, entry in sorted(entries, key=lambda item: segments(item[0])):
            problem = "occurs more than once." if path in self.entries else _flaw(path, entry)
            self.entries[path] = unreadable(entry.name, problem) if problem else entry
        self.unread = set(self.entries)
        self.layout = Layout(self.entries, (entry.tags for entry in self.entries.values()))
        for path, entry in self.entries.items():
            if entry.dtype.itemsize == 1 and is_floating(entry.dtype):
                # A part of a file may lack them, so the entry keeps those that the whole has shown.
                self.entries[path] = entry._replace(scales=self._find_scales(path) or entry.scales)

    def _find_scales(self, path: str) -> tuple[str, ...]:
        scope, _, name = path.rpartition("/")
        beside = (self.layout.paths[i].rpartition("/") for i in self.layout.under(scope))
        scales = [last for above, _, last in beside if above == scope and "scale" in last]
        # Where it has a `weight_scale`, an `input_scale` is not the weight's.
        own = [scale for scale in scales if name in scale] or scales
        return tuple(self.entries[join(scope, scale)].name for scale in own)

    def describe(self) -> dict[str, ArrayType]:
        return {path: (entry.shape, entry.dtype) for path, entry in self.entries.items()}

    def problems(self, paths: Sequence[str]) -> list[tuple[str, str]]:
        """Those of `paths`, in path order, that cannot be read or cannot stand beside the rest."""
        rows = [(p, self.entries[p].problem) for p in paths if self.entries[p].problem]
        return rows + collisions([path for path in paths if not self.entries[path].problem])

    def check_readable(self, paths: Sequence[str]) -> None:
        if rows := self.problems(paths):
            remedy = "To load the others, leave these out: where=lambda path: path not in [...]."
            cause = listing("some entries cannot be leaves.", rows, remedy)
            raise refusal(self.file, cause, is_damage=False)

    def read_raw(self, wanted: Mapping[str, Sharding | None]) -> Iterator[Any]:
        self.unread.difference_update(wanted)
        return self._read(wanted)

    def read(self, wanted: Mapping[str, Sharding | None]) -> Iterator[Any]:
        with refuse_damage(self.file):
            arrays = self.read_raw(wanted)
            for path in wanted:  # No name here holds an array while the next is read.
                yield self.entries[path].decode(next(arrays))


def _flaw(path: str, entry: Entry) -> str:
    if "" in segments(path) or len(segments(path)) > MAX_DEPTH:
        return f"is no path: that has 1 to {MAX_DEPTH} segments, none of them empty."
    # An array with no elements takes no bytes, so the size of the file does not bound its shape.
    size = math.prod(filter(None, entry.shape)) * entry.dtype.itemsize
    if len(entry.shape) > 64 or min(entry.shape, default=0) < 0 or size >= 2**63:
        return f"has the shape {shorten(entry.shape)}, which no array can have."
    return entry.problem


def join_archives(
    file: object,
    parts: Sequence[tuple[str, Archive, str]],
    metadata: Mapping[str, Any] | None = None,
    extras: Extras | None = None,
    checksum: str = "",
) -> Archive:
    """One archive of several. Each part is a path, and the archive and the path that it is from."""
    homes = {path: (archive, inner) for path, archive, inner in parts}

    def arrays(wanted: Mapping[str, Sharding | None]) -> Iterator[Any]:
        shares: dict[Archive, dict[str, Sharding | None]] = {}
        for path, sharding in wanted.items():
            archive, inner = homes[path]
            shares.setdefault(archive, {})[inner] = sharding
        readers = {archive: archive.read_raw(share) for archive, share in shares.items()}
        return (next(readers[homes[path][0]]) for path in wanted)

    entries = ((path, archive.entries[inner]) for path, archive, inner in parts)
    return Archive(file, entries, arrays, metadata, extras, checksum)


def as_bytes(array: Any) -> Any:
    """The elements in C order and little-endian. safetensors would write a view's raw memory."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def entry_of(name: str, shape: Shape, buffer: Any, tags: Tags) -> Entry:
    """The entry of a leaf that stands in `buffer`."""
    if is_key(buffer.dtype):
        return Entry(name, shape, buffer.dtype, tags, str(jax.random.key_impl(buffer)))
    return Entry(name, shape, stored_dtype(buffer.dtype), tags)


@cache
def stored_dtype(dtype: DType) -> DType:
    """`dtype` in the machine's byte order."""
    return jnp.dtype(dtype.name)


def foreign_entry(name: str, shape: Any, dtype: DType) -> Entry:
    return Entry(name, tuple(shape), dtype, default_tags(dtype, dots_to_path(name)))


def foreign_key_entry(name: str, stored_shape: Any, impl: str) -> Entry:
    """Typed keys, of which a file holds the `key_data`."""
    one = Entry(name, (), key_dtype(impl), frozenset(), impl)
    return one._replace(shape=tuple(stored_shape)[: len(stored_shape) - len(one.stored()[0])])


def unreadable(name: str, problem: str) -> Entry:
    return Entry(name, (0,), np.dtype(np.uint8), frozenset(), problem=problem)


def dots_to_path(name: str) -> str:
    """The path for a name in PyTorch's style."""
    return name.replace(".", "/")


@cache
def key_dtype(impl: str) -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype
