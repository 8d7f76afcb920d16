"""The manifest in our own files: what they say of the tree, its metadata and its checksums."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax.numpy as jnp

from paramtree._base.arrays import AnyArray, HostArray, Shape
from paramtree._base.dtypes import DType, is_numeric
from paramtree._base.messages import shorten
from paramtree._layout.tags import Tags, as_state, is_optimizer_state, tag_set
from paramtree._storage.archive import MAX_KINDS, Archive, Entry, Read, key_dtype
from paramtree._storage.refusals import mismatch, refusal
from paramtree._tree.extras import Extras, Member, Plain

FORMAT_VERSION = 1
# The keys of the manifest and of its checksum, in the metadata that a format has of its own.
MANIFEST = "paramtree"
_MANIFEST_SUM = "paramtree_crc32"
_SUMS = "crc32"  # A key of the manifest.

# A parsed JSON object from a file. Nothing is known of its values until they have been read.
JsonObject = Mapping[str, Any]


class StepRecord(NamedTuple):
    """What decides whether a step of `Checkpoints` is kept. The names are keys of the manifest."""

    milestone: bool
    nan: int  # How many leaves are not finite. In steps of 0.3.0, how many hold a NaN.
    score: float | None = None
    nonfinite: Sequence[str] | None = None  # Their paths. Steps of 0.3.0 lack them.


Sums = Mapping[str, int]


class Contents(NamedTuple):
    """What a save writes."""

    entries: Mapping[str, Entry]
    leaves: Sequence[AnyArray]  # One for each entry.
    metadata: Mapping[str, object]
    extras: Extras
    # For a step of `Checkpoints`. The writing thread calls it once the checksums are known.
    step: Callable[[Sums], StepRecord] | None = None


class Manifest(NamedTuple):
    """What a load reads first."""

    entries: Sequence[tuple[str, Entry]]
    metadata: Mapping[str, object] = {}
    extras: Extras = Extras()
    step: StepRecord | None = None
    sums: Sums | None = None  # The checksums of the stored data.
    checksum: str = ""  # The checksum of the manifest itself.

    def archive(self, file: object, read: Read) -> Archive:
        return Archive(file, self.entries, read, self.metadata, self.extras, self.checksum)


def crc32(data: bytes | HostArray, so_far: int = 0) -> int:
    """The same sum as zlib's, which is too slow for a load."""
    return _import_crc32()(data, so_far)


@cache
def _import_crc32() -> Callable[..., int]:
    from zlib_ng import zlib_ng

    return zlib_ng.crc32


def as_text(manifest: object) -> str:
    # A manifest holds no cycle, since `copy_metadata` refuses one. Looking for it takes time.
    return json.dumps(manifest, separators=(",", ":"), check_circular=False)


def write_manifest(contents: Contents) -> dict[str, object]:
    """The part of the manifest that is known before anything is written."""
    extras = contents.extras
    manifest: dict[str, object] = {
        "version": FORMAT_VERSION,
        "leaves": write_leaves(contents.entries),
        "values": {path: write_value(value) for path, value in extras.values.items()},
    }
    optional = {
        "lengths": extras.lengths,
        "rules": extras.rules,
        "types": extras.types,
        "empty": list(extras.empty),
        "orders": extras.orders,
        "metadata": contents.metadata,
    }
    return manifest | {key: part for key, part in optional.items() if part}


def write_leaves(entries: Mapping[str, Entry]) -> dict[str, JsonObject]:
    leaves = {}
    for path, entry in entries.items():
        leaf = _write_kind(entry.shape, entry.dtype, entry.tags, entry.key_impl)
        if entry.name != path:
            leaf = {**leaf, "name": entry.name}
        if entry.weak:
            leaf = {**leaf, "weak": True}
        leaves[path] = leaf
    return leaves


@lru_cache(MAX_KINDS)
def _write_kind(shape: Shape, dtype: DType, tags: Tags, key_impl: str | None) -> JsonObject:
    if key_impl:
        return {"shape": list(shape), "tags": sorted(tags), "key": key_impl}
    return {"shape": list(shape), "tags": sorted(tags), "dtype": dtype.name}


def seal(contents: Contents, sums: Sums | None) -> dict[str, str]:
    """The whole manifest and its checksum, as texts for the metadata of a format."""
    manifest = write_manifest(contents)
    if contents.step is not None:
        record = contents.step(sums or {})._asdict()
        manifest["step"] = {key: value for key, value in record.items() if value is not None}
    if sums is None:
        return {MANIFEST: as_text(manifest)}
    text = as_text(manifest | {_SUMS: sums})
    return {MANIFEST: text, _MANIFEST_SUM: str(crc32(text.encode()))}


def unseal(file: object, notes: Mapping[str, str]) -> Manifest | None:
    """The manifest in `notes`, verified, or `None` in other people's files."""
    text = notes.get(MANIFEST, "")
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        manifest = None
    # Either key asks for the check, so that damage to the name of one does not turn it off.
    has_sums = _MANIFEST_SUM in notes or (isinstance(manifest, dict) and _SUMS in manifest)
    if has_sums and notes.get(_MANIFEST_SUM) != str(crc32(text.encode())):
        raise mismatch(file, "its manifest")
    if MANIFEST not in notes:
        return None
    return _read(file, manifest, notes.get(_MANIFEST_SUM, ""))


def _read(file: object, manifest: JsonObject, checksum: str) -> Manifest:
    try:
        version = manifest["version"]
        if version in range(1, FORMAT_VERSION + 1):
            step = manifest.get("step")
            return Manifest(
                entries=[(path, _entry(path, leaf)) for path, leaf in manifest["leaves"].items()],
                metadata=dict(manifest.get("metadata", {})),
                extras=_read_extras(manifest),
                step=_read_step(step) if step else None,
                sums=manifest.get(_SUMS),
                checksum=checksum,
            )
        is_newer = version > FORMAT_VERSION
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise refusal(
            file, f"its paramtree metadata is damaged ({shorten(repr(error), 200)})."
        ) from None
    advice = "Upgrade paramtree." if is_newer else "The file is damaged."
    raise refusal(
        file,
        f"it has format version {version}, and this paramtree reads versions 1 to "
        f"{FORMAT_VERSION}. {advice}",
        is_damage=not is_newer,
    )


def _entry(path: str, leaf: JsonObject) -> Entry:
    impl = leaf.get("key")
    dtype = key_dtype(impl) if impl else _read_dtype(leaf["dtype"])
    tags = _read_tags(*leaf["tags"])
    if is_optimizer_state(path):  # Files before 0.4.0 tag an optimizer's moments as trainable.
        tags = as_state(tags)
    name = str(leaf.get("name", path))
    shape = tuple(map(int, leaf["shape"]))
    return Entry(name, shape, dtype, tags, impl, weak=bool(leaf.get("weak")))


@lru_cache(MAX_KINDS)
def _read_dtype(name: str) -> DType:
    dtype: DType = jnp.dtype(name)
    if not is_numeric(dtype):
        raise ValueError(f"{dtype} is no dtype of numbers")
    return dtype


@lru_cache(MAX_KINDS)
def _read_tags(*names: str) -> Tags:
    return tag_set(names)


def _read_step(step: JsonObject) -> StepRecord:
    return StepRecord(step["milestone"], step["nan"], step.get("score"), step.get("nonfinite"))


def _read_extras(manifest: JsonObject) -> Extras:
    types = {path: str(name) for path, name in manifest.get("types", {}).items()}
    return Extras(
        values={path: _read_value(value) for path, value in manifest.get("values", {}).items()},
        lengths={path: int(length) for path, length in manifest.get("lengths", {}).items()},
        rules={path: tuple(label) for path, label in manifest.get("rules", {}).items()},
        types=types,
        empty={path: types[path] for path in manifest.get("empty", ())},
        orders={path: list(map(str, keys)) for path, keys in manifest.get("orders", {}).items()},
        is_whole="values" in manifest,
    )


def write_value(value: Plain) -> str | JsonObject | None:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Member):
        return {"enum": value.name}
    return value


def _read_value(value: str | JsonObject | None) -> Plain:
    if value is None or isinstance(value, str):
        return value
    if "bytes" in value:
        return base64.b64decode(value["bytes"])
    return Member(value["enum"])
