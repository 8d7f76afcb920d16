"""One safetensors file, with our manifest in its metadata."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from paramtree._base.errors import FileFormatError
from paramtree._base.messages import shorten
from paramtree._base.shardings import to_numpy
from paramtree._storage import atomic
from paramtree._storage.archive import (
    NATIVE,
    Archive,
    as_bytes,
    foreign_entry,
    refusal,
    undotted,
    unreadable,
)
from paramtree._storage.manifest import Contents, read_manifest, write_manifest
from paramtree._storage.processes import check_agreement, is_local

SUFFIX, RESERVED = ".safetensors", "__metadata__"
_MANIFEST, _MANIFEST_SUM = "paramtree", "paramtree_crc32"  # Keys of the header's metadata.
_TENSOR_SUMS = "crc32"  # A key of the manifest.
# On the CPU, JAX takes over memory with this alignment instead of copying it.
_ALIGNMENT = 64


def write(target: Path, contents: Contents, sep: str, checksum: bool) -> None:
    together = not all(map(is_local, contents.leaves))
    finish = partial(write_new, gathered(contents, together), sep, checksum)
    atomic.replace(target, finish, together=together)


def gathered(contents: Contents, together: bool) -> Contents:
    """`contents` with the stored bytes for leaves, in the process that will write them."""
    if together:
        check_agreement(contents)
    lead, data = not together or jax.process_index() == 0, []
    for entry, leaf in zip(contents.entries.values(), contents.leaves, strict=True):
        raw = as_bytes(to_numpy(entry.encode(leaf)))
        if lead:
            data.append(raw)
    return contents._replace(leaves=data)


def write_new(contents: Contents, sep: str, checksum: bool, new: Path) -> None:
    """Write what `gathered` gave, and raise unless it opens."""
    tensors, manifest = {}, write_manifest(contents)
    for entry, raw in zip(contents.entries.values(), contents.leaves, strict=True):
        shape, dtype = entry.stored()
        tensors[entry.name] = safetensors.TensorSpec(
            dtype=dtype.name, shape=shape, data_ptr=raw.ctypes.data, data_len=raw.nbytes
        )
    if checksum:
        manifest[_TENSOR_SUMS] = dict(zip(tensors, map(zlib.crc32, contents.leaves), strict=True))
    metadata = {_MANIFEST: json.dumps(manifest, separators=(",", ":"))}
    if checksum:
        metadata[_MANIFEST_SUM] = _sum_of(metadata[_MANIFEST])
    if sep == ".":
        metadata["format"] = "pt"  # Accelerate refuses a file that has metadata, but not this.
    safetensors.serialize_file(tensors, new, metadata)
    with new.open("rb") as stream:
        read(new, stream).check_readable(list(contents.entries))


def read(file: Path, stream: BufferedReader) -> Archive:
    """The library checks the file, and the data is read here.

    Its own NumPy reader lacks float8, and would leave a second copy of each tensor in memory.
    """
    size, length = stream.seek(0, 2), _header_length(stream)
    if 8 + length > size:
        raise refusal(
            file,
            f"its header claims {length:,} bytes, but the file holds {size:,}. It is truncated or "
            "damaged: get it again.",
        )
    try:
        with safetensors.safe_open(file, "numpy"):
            header = json.loads(stream.read(length))
    except (safetensors.SafetensorError, ValueError) as error:
        raise refusal(
            file,
            f"it is truncated or damaged, for its header does not describe its {size:,} bytes "
            f"({shorten(error, 200)}). Get it again.",
        ) from None
    notes, metadata = header.pop(RESERVED, None) or {}, None
    manifest, sums = _verified_manifest(file, notes)
    stored = {
        name: (tuple(tensor["shape"]), jnp.dtype(NATIVE[tensor["dtype"]]))
        for name, tensor in header.items()
        if tensor["dtype"] in NATIVE
    }
    if _MANIFEST not in notes:
        entries = [
            (undotted(name), foreign_entry(name, *stored[name]))
            if name in stored
            else (undotted(name), unreadable(name, f"has the unsupported dtype {tensor['dtype']}."))
            for name, tensor in header.items()
        ]
    else:
        entries, metadata = read_manifest(file, manifest)
        if {entry.name: entry.stored() for _, entry in entries} != stored or len(header) > len(
            stored
        ):
            raise refusal(
                file,
                "its tensors are not those that its paramtree metadata lists, so another program "
                "has changed it. Write it again without the 'paramtree' keys in its metadata.",
            )
    names = {path: entry.name for path, entry in entries}

    def tensors(wanted: Mapping[str, Any]) -> Iterator[Any]:
        for name in map(names.__getitem__, wanted):
            shape, dtype = stored[name]
            raw = _aligned(math.prod(shape) * dtype.itemsize)
            stream.seek(8 + length + header[name]["data_offsets"][0])
            if stream.readinto(raw) != raw.size:
                raise refusal(file, f"it was truncated while '{shorten(name)}' was read.")
            if sums is not None and zlib.crc32(raw) != sums[name]:
                raise _mismatch(file, f"the tensor '{shorten(name)}'")
            yield raw.view(dtype).reshape(shape)

    return Archive(file, entries, tensors, metadata)


def _verified_manifest(file: Path, notes: Mapping[str, str]) -> tuple[Any, Any]:
    """The manifest and the tensors' checksums, or `None` for either."""
    text = notes.get(_MANIFEST, "")
    manifest = _json_or_none(text)
    sums = manifest.get(_TENSOR_SUMS) if isinstance(manifest, dict) else None
    # Either key asks for the check, so that damage to the name of one does not turn it off.
    if (sums is not None or _MANIFEST_SUM in notes) and notes.get(_MANIFEST_SUM) != _sum_of(text):
        raise _mismatch(file, "its manifest")
    return manifest, sums


def _sum_of(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _mismatch(file: Path, part: str) -> FileFormatError:
    return refusal(
        file,
        f"it is damaged, for {part} does not match its checksum. Get it again, or load an earlier "
        "one.",
    )


def _header_length(stream: BufferedReader) -> int:
    stream.seek(0)
    return int.from_bytes(stream.read(8), "little")


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _aligned(size: int) -> Any:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]
