"""What every kind of file looks like once it is open, and the manifest in our own files."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from paramtree._tree.devices import to_numpy
from paramtree._tree.dtypes import Shape, is_key, is_numeric
from paramtree._tree.errors import FileFormatError, ParamtreeError, printable
from paramtree._tree.layout import Layout, Tags, default_tags, tag_set
from paramtree._tree.paths import path_order

FORMAT_VERSION = 1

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

    @property
    def is_native(self) -> bool:
        return self.key_impl is None and self.dtype.name in NATIVE.values()

    def stored(self) -> tuple[Shape, Any]:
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
# can read shard by shard gives a JAX array in that layout, and any other gives a NumPy array.
Read = Callable[[Mapping[str, Sharding | None]], Iterator[Any]]


class Archive:
    """An open file, of which only the header has been read."""

    def __init__(self, file: Path, entries: list[tuple[str, Entry]], read: Read) -> None:
        try:
            order = path_order([path for path, _ in entries], "Its names")
        except ParamtreeError as error:
            raise refusal(file, f"its names are not paths of one tree.\n{error}") from None
        self.file, self.entries, self.read_raw = file, dict(entries[i] for i in order), read
        self.layout = Layout(self.entries, (entry.tags for entry in self.entries.values()))

    def describe(self) -> dict[str, tuple[Shape, Any]]:
        return {path: (entry.shape, entry.dtype) for path, entry in self.entries.items()}

    def read(self, wanted: Mapping[str, Sharding | None]) -> Iterator[Any]:
        for path, raw in zip(wanted, self.read_raw(wanted), strict=True):
            yield self.entries[path].decode(raw)


def refusal(file: Path, cause: str) -> FileFormatError:
    return FileFormatError(f"Cannot load '{printable(file)}': {cause}")


def as_bytes(array: Any) -> Any:
    """The elements in C order and little-endian. safetensors would write a view's raw memory."""
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def own_entry(name: str, leaf: Any, tags: Tags) -> Entry:
    if is_key(leaf.dtype):
        return Entry(name, leaf.shape, leaf.dtype, tags, str(jax.random.key_impl(leaf)))
    return Entry(name, leaf.shape, jnp.dtype(leaf.dtype.name), tags)


def foreign_entry(name: str, shape: Any, dtype: Any) -> tuple[str, Entry]:
    return name.replace(".", "/"), Entry(name, tuple(shape), dtype, default_tags(dtype))


def write_manifest(entries: Mapping[str, Entry]) -> dict[str, Any]:
    leaves = {}
    for path, entry in entries.items():
        kind = {"key": entry.key_impl} if entry.key_impl else {"dtype": entry.dtype.name}
        name = {} if entry.name == path else {"name": entry.name}
        leaves[path] = {"shape": list(entry.shape), "tags": sorted(entry.tags), **kind, **name}
    return {"version": FORMAT_VERSION, "leaves": leaves}


def read_manifest(file: Path, manifest: Any) -> list[tuple[str, Entry]]:
    try:
        version = manifest["version"]
        if version in range(1, FORMAT_VERSION + 1):
            return [(path, _entry(path, leaf)) for path, leaf in manifest["leaves"].items()]
        newer = version > FORMAT_VERSION
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise refusal(
            file, f"its paramtree metadata is damaged ({printable(repr(error))})."
        ) from None
    raise refusal(
        file,
        f"it has format version {version}, and this paramtree reads versions 1 to "
        f"{FORMAT_VERSION}. " + ("Upgrade paramtree." if newer else "The file is damaged."),
    )


def _entry(path: str, leaf: Mapping[str, Any]) -> Entry:
    impl = leaf.get("key")
    dtype = (
        jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype
        if impl
        else jnp.dtype(leaf["dtype"])
    )
    if not impl and not is_numeric(dtype):
        raise ValueError(f"{dtype} is no dtype of numbers")
    return Entry(
        str(leaf.get("name", path)),
        tuple(map(int, leaf["shape"])),
        dtype,
        tag_set(leaf["tags"]),
        impl,
    )
