"""The manifest in our own files: each leaf's path, shape, dtype and tags, and the metadata."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp

from paramtree._base.dtypes import is_numeric
from paramtree._base.messages import shorten
from paramtree._layout.layout import tag_set
from paramtree._storage.archive import Entry, key_dtype, refusal

FORMAT_VERSION = 1


class Contents(NamedTuple):
    """What a save writes."""

    entries: Mapping[str, Entry]
    leaves: Sequence[Any]  # One for each entry.
    metadata: Mapping[str, Any]


def write_manifest(contents: Contents) -> dict[str, Any]:
    leaves = {}
    for path, entry in contents.entries.items():
        kind = {"key": entry.key_impl} if entry.key_impl else {"dtype": entry.dtype.name}
        name = {} if entry.name == path else {"name": entry.name}
        leaves[path] = {"shape": list(entry.shape), "tags": sorted(entry.tags), **kind, **name}
        if entry.weak:
            leaves[path]["weak"] = True
    metadata = {"metadata": contents.metadata} if contents.metadata else {}
    return {"version": FORMAT_VERSION, "leaves": leaves, **metadata}


def read_manifest(file: Path, manifest: Any) -> tuple[list[tuple[str, Entry]], dict[str, Any]]:
    """The entries by path, and the metadata."""
    try:
        version = manifest["version"]
        if version in range(1, FORMAT_VERSION + 1):
            entries = [(path, _entry(path, leaf)) for path, leaf in manifest["leaves"].items()]
            return entries, dict(manifest.get("metadata", {}))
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
