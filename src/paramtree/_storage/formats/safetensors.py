"""One safetensors file, with our manifest in its metadata."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from paramtree._base.arrays import blocks
from paramtree._base.devices import to_numpy
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._storage import archive, places
from paramtree._storage.archive import NATIVE, Archive, Contents, Manifest
from paramtree._storage.places import Place
from paramtree._storage.processes import check_agreement

SUFFIX, RESERVED = ".safetensors", "__metadata__"
MAX_HEADER = 100_000_000
# On the CPU, JAX takes over memory with this alignment instead of copying it.
_ALIGNMENT = 64


def write(
    target: Place, contents: Contents, *, for_torch: bool, checksum: bool, together: bool
) -> None:
    finish = partial(
        write_new, gather_bytes(contents, together=together), for_torch=for_torch, checksum=checksum
    )
    places.replace_file(target, finish, together=together)


def gather_bytes(contents: Contents, *, together: bool) -> Contents:
    """Turn the leaves into their stored bytes, in the process that will write them."""
    if together:
        check_agreement(contents)
    lead, data = not together or jax.process_index() == 0, []
    for entry, leaf in zip(contents.entries.values(), contents.leaves, strict=True):
        raw = archive.as_bytes(to_numpy(entry.encode(leaf)))
        if lead:
            data.append(raw)
    return contents._replace(leaves=data)


def check_header_size(contents: Contents) -> None:
    """Raise if the header would be larger than the format allows."""

    def size(value: Any) -> int:  # The manifest is JSON within JSON.
        return len(json.dumps(archive.as_text(value)))

    manifest = archive.write_manifest(contents)
    names = [entry.name for entry in contents.entries.values()]
    # Each tensor's name and shape stand there again, with its place and its checksum.
    if size(manifest) + 2 * size(names) + 200 * (len(names) + 1) > MAX_HEADER:
        parts = {"metadata": contents.metadata, "the list of its leaves": manifest["leaves"]}
        parts |= {f"'{shorten(path)}'": value for path, value in manifest["values"].items()}
        largest = max(parts, key=lambda name: size(parts[name]))
        raise ArgumentError(
            f"save: a safetensors header holds {MAX_HEADER:,} bytes, and {largest} takes "
            f"{size(parts[largest]):,}. Nothing was saved.\nPut large data into the tree as "
            "arrays, such as np.frombuffer(data, np.uint8), or save a directory."
        )


def write_new(contents: Contents, new: Path, *, for_torch: bool, checksum: bool) -> None:
    """Write what `gather_bytes` gave, and raise unless it opens."""
    tensors = {}
    for entry, raw in zip(contents.entries.values(), contents.leaves, strict=True):
        shape, dtype = entry.stored()
        tensors[entry.name] = safetensors.TensorSpec(
            dtype=dtype.name, shape=shape, data_ptr=raw.ctypes.data, data_len=raw.nbytes
        )
    sums = (
        dict(zip(tensors, map(archive.crc32, contents.leaves), strict=True)) if checksum else None
    )
    notes = archive.seal(contents, sums)
    if for_torch:
        notes["format"] = "pt"  # Accelerate refuses a file that has metadata, but not this.
    safetensors.serialize_file(tensors, new, notes)
    with new.open("rb") as stream:
        read(new, stream).check_readable(list(contents.entries))


def read(file: Place, stream: BufferedReader) -> Archive:
    """The caller may close `stream` before the tensors are read.

    The library's own reader takes only local files, lacks float8 in NumPy, and would leave a second
    copy of each tensor in memory.
    """
    header, manifest = read_header(file, stream)
    start, read_ranges = stream.tell(), places.range_reader(file, stream)
    stored = {
        name: (tuple(tensor["shape"]), jnp.dtype(NATIVE[tensor["dtype"]]))
        for name, tensor in header.items()
        if tensor["dtype"] in NATIVE
    }

    def foreign(name: str) -> archive.Entry:
        if name in stored:
            return archive.foreign_entry(name, *stored[name])
        return archive.unreadable(name, f"has the unsupported dtype {header[name]['dtype']}.")

    if manifest is None:
        manifest = Manifest([(archive.dots_to_path(name), foreign(name)) for name in header])
    elif {e.name: e.stored() for _, e in manifest.entries} != stored or len(header) > len(stored):
        raise archive.refusal(
            file,
            "its tensors are not those that its paramtree metadata lists, so another program "
            "has changed it. Write it again without the 'paramtree' keys in its metadata.",
        )
    names, sums = {path: entry.name for path, entry in manifest.entries}, manifest.sums

    def tensors(wanted: Mapping[str, Any]) -> Iterator[Any]:
        chosen = [names[path] for path in wanted]
        offsets = (header[name]["data_offsets"] for name in chosen)
        sources = read_ranges([(start + first, start + stop) for first, stop in offsets])
        for name, opened in zip(chosen, sources, strict=True):
            shape, dtype = stored[name]
            raw, total = _aligned(math.prod(shape) * dtype.itemsize), 0
            with opened as source:
                for block in blocks(raw):  # Each is summed while it is in the cache.
                    if source.readinto(block) != block.size:
                        raise archive.refusal(
                            file, f"it was truncated while '{shorten(name)}' was read."
                        )
                    total = 0 if sums is None else archive.crc32(block, total)
            if sums is not None and total != sums[name]:
                raise archive.mismatch(file, f"the tensor '{shorten(name)}'")
            yield raw.view(dtype).reshape(shape)

    return manifest.archive(file, tensors)


def read_header(file: Place, stream: BufferedReader) -> tuple[dict[str, Any], Manifest | None]:
    """What it says of each tensor, and our manifest if it has one. The data comes next."""
    length, size = _header_length(stream), places.size_of(stream)
    if 8 + length > size:
        raise archive.refusal(
            file,
            f"its header claims {length:,} bytes, but the file holds {size:,}. It is truncated or "
            "damaged: get it again.",
        )
    try:
        if length > MAX_HEADER:
            raise ValueError(f"the format allows it {MAX_HEADER:,} bytes")
        header = json.loads(stream.read(length).decode(), object_pairs_hook=_without_repeats)
        notes = header.pop(RESERVED, None) or {}
        _check_tensors(header, size - 8 - length)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise archive.refusal(
            file,
            f"it is truncated or damaged, for its header does not describe its {size:,} bytes "
            f"({shorten(error, 200)}). Get it again.",
        ) from None
    return header, archive.unseal(file, notes)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return found


def _check_tensors(header: Mapping[str, Any], size: int) -> None:
    """Raise unless they lie one after the other in `size` bytes, each as long as its shape says."""
    end = 0
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        (start, stop), shape, dtype = (header[name][k] for k in ("data_offsets", "shape", "dtype"))
        are_sizes = type(shape) is list and all(
            type(n) is int and n >= 0 for n in (*shape, start, stop)
        )
        if not are_sizes or not end == start <= stop:
            raise ValueError(f"'{name}' has a wrong shape or place")
        if dtype in NATIVE and stop - start != math.prod(shape) * jnp.dtype(NATIVE[dtype]).itemsize:
            raise ValueError(f"'{name}' has another length than its shape")
        end = stop
    if end != size:
        raise ValueError(f"its tensors take {end:,}")


def _header_length(stream: BufferedReader) -> int:
    stream.seek(0)
    return int.from_bytes(stream.read(8), "little")


def _aligned(size: int) -> Any:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]
