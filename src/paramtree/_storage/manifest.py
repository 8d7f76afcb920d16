"""The manifest in our own files: what they say of the tree, its metadata and its checksums."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax.numpy as jnp

from paramtree._base.dtypes import is_numeric
from paramtree._base.messages import shorten
from paramtree._layout.tags import as_state, is_optimizer_state, tag_set
from paramtree._storage.archive import Archive, Entry, Read, key_dtype
from paramtree._storage.refusals import mismatch, refusal
from paramtree._tree.extras import Extras, Member, Plain

FORMAT_VERSION = 1
MANIFEST, _MANIFEST_SUM = "paramtree", "paramtree_crc32"  # Keys of the format's own metadata.
_SUMS = "crc32"  # A key of the manifest.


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
    leaves: Sequence[Any]  # One for each entry.
    metadata: Mapping[str, Any]
    extras: Extras
    step: Callable[[Sums], StepRecord] | None = None  # The writing thread calls it, last of all.


class Manifest(NamedTuple):
    """What a load reads first."""

    entries: Sequence[tuple[str, Entry]]
    metadata: Mapping[str, Any] = {}
    extras: Extras = Extras()
    step: StepRecord | None = None
    sums: Sums | None = None  # Of the stored data.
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
    others = {
        "lengths": extras.lengths,
        "rules": extras.rules,
        "types": extras.types,
        "empty": list(extras.empty),
        "orders": extras.orders,
        "metadata": contents.metadata,
    }
    present = {key: part for key, part in others.items() if part}
    return {"version": FORMAT_VERSION, "leaves": leaves, "values": values, **present}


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
                step and _read_step(step),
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
    tags = tag_set(leaf["tags"])
    if is_optimizer_state(path):  # Files before 0.4.0 tag an optimizer's moments as trainable.
        tags = as_state(tags)
    return Entry(
        str(leaf.get("name", path)),
        tuple(map(int, leaf["shape"])),
        dtype,
        tags,
        impl,
        weak=bool(leaf.get("weak")),
    )


def _read_step(step: Mapping[str, Any]) -> StepRecord:
    return StepRecord(step["milestone"], step["nan"], step.get("score"), step.get("nonfinite"))


def _read_extras(manifest: Mapping[str, Any]) -> Extras:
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


def _write_value(value: Plain) -> Any:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    return {"enum": value.name} if isinstance(value, Member) else value


def _read_value(value: Any) -> Plain:
    if value is None or isinstance(value, str):
        return value
    return base64.b64decode(value["bytes"]) if "bytes" in value else Member(value["enum"])
