"""What all formats share: an open file's entries, our manifest, and why a file is refused."""

import base64
import errno
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import ArrayType, Shape
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import DType, is_floating, is_key, is_numeric
from paramtree._base.errors import FileAccessError, FileFormatError, ParamtreeError
from paramtree._base.messages import listing, printable, shorten
from paramtree._base.paths import MAX_DEPTH, collisions, join, segments
from paramtree._layout.layout import Layout, Tags, default_tags, tag_set
from paramtree._tree.inventory import Extras, Member, Plain

# What every kind of file looks like once it is open.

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

    def encode(self, leaf: Any) -> Any:
        if self.key_impl is not None:
            return jax.random.key_data(leaf)
        return leaf if self.is_native else as_bytes(to_numpy(leaf)).reshape(self.stored()[0])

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
        self.file, self.read_raw, self.metadata = file, read, dict(metadata or {})
        self.extras, self.checksum = extras or Extras(), checksum
        self.entries: dict[str, Entry] = {}
        for path, entry in sorted(entries, key=lambda item: segments(item[0])):
            problem = "occurs more than once." if path in self.entries else _flaw(path, entry)
            self.entries[path] = unreadable(entry.name, problem) if problem else entry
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
    return Archive(file, entries, arrays, metadata, extras)


def as_bytes(array: Any) -> Any:
    """The elements in C order and little-endian. safetensors would write a view's raw memory."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def entry_of(name: str, leaf: Any, tags: Tags) -> Entry:
    if is_key(leaf.dtype):
        return Entry(name, leaf.shape, leaf.dtype, tags, str(jax.random.key_impl(leaf)))
    return Entry(name, leaf.shape, jnp.dtype(leaf.dtype.name), tags)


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


# The manifest in our own files: what they say of the tree, its metadata and its checksums.

FORMAT_VERSION = 1
MANIFEST, _MANIFEST_SUM = "paramtree", "paramtree_crc32"  # Keys of the format's own metadata.
_SUMS = "crc32"  # A key of the manifest.


class StepRecord(NamedTuple):
    """What decides whether a step of `Checkpoints` is kept. The names are keys of the manifest."""

    milestone: bool
    nan: int  # How many leaves hold one.
    score: float | None = None


class Contents(NamedTuple):
    """What a save writes."""

    entries: Mapping[str, Entry]
    leaves: Sequence[Any]  # One for each entry.
    metadata: Mapping[str, Any]
    extras: Extras
    step: Callable[[], StepRecord] | None = None  # It takes time, so the writing thread calls it.


class Manifest(NamedTuple):
    """What a load reads first."""

    entries: Sequence[tuple[str, Entry]]
    metadata: Mapping[str, Any] = {}
    extras: Extras = Extras()
    step: StepRecord | None = None
    sums: Mapping[str, int] | None = None  # Of the stored data.
    checksum: str = ""  # Its own.

    def archive(self, file: object, read: Read) -> Archive:
        return Archive(file, self.entries, read, self.metadata, self.extras, self.checksum)


def crc32(data: Any, so_far: int = 0) -> int:
    """The same sum as zlib's, which is too slow for a load."""
    from zlib_ng import zlib_ng

    return zlib_ng.crc32(data, so_far)


def as_text(manifest: Any) -> str:
    return json.dumps(manifest, separators=(",", ":"))


def write_manifest(contents: Contents) -> dict[str, Any]:
    """The part of it that is known before anything is written."""
    leaves, extras = {}, contents.extras
    for path, entry in contents.entries.items():
        kind = {"key": entry.key_impl} if entry.key_impl else {"dtype": entry.dtype.name}
        name = {} if entry.name == path else {"name": entry.name}
        leaves[path] = {"shape": list(entry.shape), "tags": sorted(entry.tags), **kind, **name}
        if entry.weak:
            leaves[path]["weak"] = True
    values = {path: _write_value(value) for path, value in extras.values.items()}
    others = {"lengths": extras.lengths, "rules": extras.rules, "metadata": contents.metadata}
    present = {key: part for key, part in others.items() if part}
    return {"version": FORMAT_VERSION, "leaves": leaves, "values": values, **present}


def seal(contents: Contents, sums: Mapping[str, int] | None) -> dict[str, str]:
    """The whole manifest and its checksum, as texts for the metadata of a format."""
    manifest = write_manifest(contents)
    if contents.step is not None:
        record = contents.step()._asdict()
        manifest["step"] = {key: value for key, value in record.items() if value is not None}
    if sums is None:
        return {MANIFEST: as_text(manifest)}
    text = as_text(manifest | {_SUMS: sums})
    return {MANIFEST: text, _MANIFEST_SUM: str(crc32(text.encode()))}


def unseal(file: object, notes: Mapping[str, Any]) -> Manifest | None:
    """The manifest in `notes`, verified, or `None` in other people's files."""
    text, manifest = notes.get(MANIFEST, ""), None
    with suppress(ValueError, RecursionError):
        manifest = json.loads(text)
    # Either key asks for the check, so that damage to the name of one does not turn it off.
    has_sums = _MANIFEST_SUM in notes or (isinstance(manifest, dict) and _SUMS in manifest)
    if has_sums and notes.get(_MANIFEST_SUM) != str(crc32(text.encode())):
        raise mismatch(file, "its manifest")
    return _read(file, manifest, notes.get(_MANIFEST_SUM, "")) if MANIFEST in notes else None


def _read(file: object, manifest: Any, checksum: str) -> Manifest:
    try:
        version = manifest["version"]
        if version in range(1, FORMAT_VERSION + 1):
            step = manifest.get("step")
            return Manifest(
                [(path, _entry(path, leaf)) for path, leaf in manifest["leaves"].items()],
                dict(manifest.get("metadata", {})),
                _read_extras(manifest),
                step and StepRecord(step["milestone"], step["nan"], step.get("score")),
                manifest.get(_SUMS),
                checksum,
            )
        newer = version > FORMAT_VERSION
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise refusal(
            file, f"its paramtree metadata is damaged ({shorten(repr(error), 200)})."
        ) from None
    raise refusal(
        file,
        f"it has format version {version}, and this paramtree reads versions 1 to "
        f"{FORMAT_VERSION}. " + ("Upgrade paramtree." if newer else "The file is damaged."),
        is_damage=not newer,
    )


def _entry(path: str, leaf: Mapping[str, Any]) -> Entry:
    impl = leaf.get("key")
    dtype = key_dtype(impl) if impl else jnp.dtype(leaf["dtype"])
    if not impl and not is_numeric(dtype):
        raise ValueError(f"{dtype} is no dtype of numbers")
    return Entry(
        str(leaf.get("name", path)),
        tuple(map(int, leaf["shape"])),
        dtype,
        tag_set(leaf["tags"]),
        impl,
        weak=bool(leaf.get("weak")),
    )


def _read_extras(manifest: Mapping[str, Any]) -> Extras:
    return Extras(
        {path: _read_value(value) for path, value in manifest.get("values", {}).items()},
        {path: int(length) for path, length in manifest.get("lengths", {}).items()},
        {path: tuple(label) for path, label in manifest.get("rules", {}).items()},
        is_whole="values" in manifest,
    )


def _write_value(value: Plain) -> Any:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    return {"enum": value.name} if isinstance(value, Member) else value


def _read_value(value: Any) -> Plain:
    if value is None or isinstance(value, str):
        return value
    return base64.b64decode(value["bytes"]) if "bytes" in value else Member(value["enum"])


# Why a file does not load. Damage is only what its bytes show, since it makes a run go back.

# Orbax's storage library raises ValueError for everything, with its status in the text. Python
# raises RuntimeError where it gets no thread.
_NO_ACCESS = re.compile(
    r"\b(PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAVAILABLE): |new thread|new futures|bad_alloc"
)


def refusal(file: object, cause: str, *, is_damage: bool = True) -> FileFormatError:
    error = FileFormatError(f"Cannot load '{printable(file)}': {cause}")
    error._is_damage = is_damage
    return error


def mismatch(file: object, part: str) -> FileFormatError:
    return refusal(
        file,
        f"it is damaged, for {part} does not match its checksum. Get it again, or load an earlier "
        "one.",
    )


def no_access(file: object, cause: str) -> FileAccessError:
    return FileAccessError(f"Cannot load '{printable(file)}': {cause}.")


@contextmanager
def refuse_damage(file: object) -> Iterator[None]:
    """Give our error for whatever a parser raises: a damaged file can make that anything."""
    try:
        yield
    except ParamtreeError:
        raise
    except Exception as error:
        link: BaseException | None = error
        while link is not None:  # Orbax wraps some errors in its own.
            if _is_of_the_system(link):
                raise no_access(file, _describe(link)) from None
            link = link.__cause__
        raise refusal(
            file, f"it is truncated, incomplete or damaged ({_describe(error)}). Get it again."
        ) from error


def _is_of_the_system(error: BaseException) -> bool:
    # A file that is missing from a checkpoint, or a seek to a wrong place, is damage.
    code = error.errno if isinstance(error, OSError) else None
    is_refused = code not in (None, errno.ENOENT, errno.EINVAL) or _NO_ACCESS.search(str(error))
    return bool(is_refused) or isinstance(error, (MemoryError, ImportError))


def _describe(error: BaseException) -> str:
    return shorten(f"{type(error).__name__}: {error}", 400)
