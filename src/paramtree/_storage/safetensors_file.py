"""One safetensors file, with our manifest in its metadata."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from paramtree._base.messages import shorten
from paramtree._base.shardings import to_numpy
from paramtree._storage import atomic
from paramtree._storage.archive import (
    NATIVE,
    Archive,
    Entry,
    as_bytes,
    foreign_entry,
    refusal,
    undotted,
    unreadable,
)
from paramtree._storage.manifest import read_manifest, write_manifest
from paramtree._storage.processes import check_agreement, is_local

RESERVED = "__metadata__"
# On the CPU, JAX takes over memory with this alignment instead of copying it.
_ALIGNMENT = 64


def write(target: Path, entries: Mapping[str, Entry], leaves: Sequence[Any], sep: str) -> None:
    together = not all(map(is_local, leaves))
    if together:
        check_agreement(entries, leaves)
    lead = not together or jax.process_index() == 0
    data, tensors = [], {}
    for entry, leaf in zip(entries.values(), leaves, strict=True):
        raw, (shape, dtype) = as_bytes(to_numpy(entry.encode(leaf))), entry.stored()
        if lead:
            data.append(raw)  # A TensorSpec holds only the address.
            tensors[entry.name] = safetensors.TensorSpec(
                dtype=dtype.name, shape=shape, data_ptr=raw.ctypes.data, data_len=raw.nbytes
            )
    metadata = {"paramtree": json.dumps(write_manifest(entries), separators=(",", ":"))}
    if sep == ".":
        metadata["format"] = "pt"  # Accelerate refuses a file that has metadata, but not this.

    def finish(new: Path) -> None:
        safetensors.serialize_file(tensors, new, metadata)
        with new.open("rb") as stream:
            read(new, stream).check_readable(list(entries))

    atomic.replace(target, finish, together=together)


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
    metadata = header.pop(RESERVED, None) or {}
    stored = {
        name: (tuple(tensor["shape"]), jnp.dtype(NATIVE[tensor["dtype"]]))
        for name, tensor in header.items()
        if tensor["dtype"] in NATIVE
    }
    if "paramtree" not in metadata:
        entries = [
            (undotted(name), foreign_entry(name, *stored[name]))
            if name in stored
            else (undotted(name), unreadable(name, f"has the unsupported dtype {tensor['dtype']}."))
            for name, tensor in header.items()
        ]
    else:
        entries = read_manifest(file, _json_or_none(metadata["paramtree"]))
        if {entry.name: entry.stored() for _, entry in entries} != stored or len(header) > len(
            stored
        ):
            raise refusal(
                file,
                "its tensors are not those that its paramtree metadata lists, so another program "
                "has changed it. Write it again without the 'paramtree' key in its metadata.",
            )
    names = {path: entry.name for path, entry in entries}

    def tensors(wanted: Mapping[str, Any]) -> Iterator[Any]:
        for name in map(names.__getitem__, wanted):
            shape, dtype = stored[name]
            raw = _aligned(math.prod(shape) * dtype.itemsize)
            stream.seek(8 + length + header[name]["data_offsets"][0])
            if stream.readinto(raw) != raw.size:
                raise refusal(file, f"it was truncated while '{shorten(name)}' was read.")
            yield raw.view(dtype).reshape(shape)

    return Archive(file, entries, tensors)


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
