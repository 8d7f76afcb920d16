"""One safetensors file, with our manifest in its metadata."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from io import BufferedReader
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from paramtree._base.arrays import blocks
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._storage import archive, places, transfer
from paramtree._storage.archive import NATIVE, Archive
from paramtree._storage.manifest import (
    Contents,
    Manifest,
    as_text,
    crc32,
    seal,
    unseal,
    write_manifest,
)
from paramtree._storage.places import Place
from paramtree._storage.plan import Plan
from paramtree._storage.processes import check_agreement
from paramtree._storage.refusals import mismatch, refusal

SUFFIX, RESERVED = ".safetensors", "__metadata__"
MAX_HEADER = 100_000_000
# On the CPU, JAX takes over memory with this alignment instead of copying it.
_ALIGNMENT = 64


class Options(NamedTuple):
    for_torch: bool = False
    checksum: bool = True
    together: bool = False  # Whether all processes are in this call.


def named(plan: Plan, sep: str | None = None) -> Plan:
    if sep:
        return plan.named(lambda path: path.replace("/", sep), RESERVED)
    return plan.named(lambda path: plan.entries[path].name, RESERVED)


def write(target: Place, contents: Contents, options: Options, owner: Place | None = None) -> None:
    """`owner` is the index of a shard."""
    data = gather_bytes(contents, repeat(False, len(contents.leaves)), together=options.together)
    finish = partial(write_new, data, options)
    places.replace_file(target, finish, together=options.together, owner=owner)


def gather_bytes(contents: Contents, copies: Iterable[bool], *, together: bool) -> Contents:
    """Turn the leaves into their stored bytes, in the process that will write them.

    `copies` says for each leaf whether its owner may change it before the write ends.
    """
    check_header_size(contents)
    if together:
        check_agreement(contents)
    if together and jax.process_index() != 0:
        for leaf in contents.leaves:
            jax.block_until_ready(transfer.gather(leaf))
        return contents._replace(leaves=())
    arrays = transfer.fetch_all(contents.leaves, copies)
    return contents._replace(leaves=list(map(archive.as_bytes, arrays)))


def check_header_size(contents: Contents) -> None:
    """Raise if the header would be larger than the format allows."""

    def size(value: Any) -> int:  # The manifest is JSON within JSON.
        return len(json.dumps(as_text(value)))

    manifest = write_manifest(contents)
    names = [entry.name for entry in contents.entries.values()]
    # Each tensor's name stands there again: with its place, its checksum, and in a step's record.
    if size(manifest) + 3 * size(names) + 200 * (len(names) + 1) > MAX_HEADER:
        parts = {"metadata": contents.metadata, "the list of its leaves": manifest["leaves"]}
        parts |= {f"'{shorten(path)}'": value for path, value in manifest["values"].items()}
        largest = max(parts, key=lambda name: size(parts[name]))
        raise ArgumentError(
            f"save: a safetensors header holds {MAX_HEADER:,} bytes, and {largest} takes "
            f"{size(parts[largest]):,}. Nothing was saved.\nPut large data into the tree as "
            "arrays, such as np.frombuffer(data, np.uint8), or save a directory."
        )


def write_new(contents: Contents, options: Options, new: Path) -> None:
    """Write what `gather_bytes` gave, and raise unless it opens."""
    tensors = {}
    for entry, raw in zip(contents.entries.values(), contents.leaves, strict=True):
        shape, dtype = entry.stored()
        tensors[entry.name] = safetensors.TensorSpec(
            dtype=dtype.name, shape=shape, data_ptr=raw.ctypes.data, data_len=raw.nbytes
        )
    sums = None
    if options.checksum:
        sums = dict(zip(tensors, map(crc32, contents.leaves), strict=True))
    notes = seal(contents, sums)
    if options.for_torch:
        notes["format"] = "pt"  # Accelerate refuses a file that has metadata, but not this.
    safetensors.serialize_file(tensors, new, notes)
    with new.open("rb") as stream:
        written = read(new, stream)
    for path in contents.entries:  # One by one, since an export's names need not make a tree.
        written.check_readable([path])


def verify(file: Place) -> None:
    """Raise unless every checksum is right. Memory holds one tensor at a time."""
    with places.open_file(file) as stream:
        opened = read(file, stream)
        deque(opened.read_raw(dict.fromkeys(opened.entries)), maxlen=0)


class _Tensor(NamedTuple):
    """A row of the header."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]

    @classmethod
    def of(cls, row: Any) -> "_Tensor":
        """The library also takes the fields as a list, and a dtype as `{"F32": null}`."""
        dtype, shape, offsets = row if isinstance(row, list) else map(row.__getitem__, cls._fields)
        if isinstance(dtype, dict):
            (dtype,) = dtype
        return cls(dtype, shape, offsets)


def recognizes(head: bytes) -> bool:
    """The first eight bytes are the header's length, which can look like the mark of any format."""
    return head[4:8] == bytes(4) and head[8:9] in (b"{", b" ", b"\n", b"\r", b"\t")


def read(file: Place, stream: BufferedReader) -> Archive:
    """The caller may close `stream` before the tensors are read.

    The library's own reader takes only local files, lacks float8 in NumPy, and would leave a second
    copy of each tensor in memory.
    """
    header, manifest = read_header(file, stream)
    start, read_ranges = stream.tell(), places.range_reader(file, stream)
    stored = {
        name: (tuple(tensor.shape), jnp.dtype(NATIVE[tensor.dtype]))
        for name, tensor in header.items()
        if tensor.dtype in NATIVE
    }

    def foreign(name: str) -> archive.Entry:
        if name in stored:
            return archive.foreign_entry(name, *stored[name])
        return archive.unreadable(name, f"has the unsupported dtype {shorten(header[name].dtype)}.")

    if manifest is None:
        manifest = Manifest([(archive.dots_to_path(name), foreign(name)) for name in header])
    elif {e.name: e.stored() for _, e in manifest.entries} != stored or len(header) > len(stored):
        raise refusal(
            file,
            "its tensors are not those that its paramtree metadata lists, so another program "
            "has changed it. Write it again without the 'paramtree' keys in its metadata.",
        )
    names, sums = {path: entry.name for path, entry in manifest.entries}, manifest.sums

    def tensors(wanted: Mapping[str, Any]) -> Iterator[Any]:
        chosen = [names[path] for path in wanted]
        offsets = (header[name].data_offsets for name in chosen)
        sources = read_ranges([(start + first, start + stop) for first, stop in offsets])
        for name, opened in zip(chosen, sources, strict=True):
            shape, dtype = stored[name]
            raw, total = _aligned(math.prod(shape) * dtype.itemsize), 0
            with opened as source:
                for block in blocks(raw):  # Each is summed while it is in the cache.
                    if source.readinto(block) != block.size:
                        raise refusal(file, f"it was truncated while '{shorten(name)}' was read.")
                    total = 0 if sums is None else crc32(block, total)
            if sums is not None and total != sums[name]:
                raise mismatch(file, f"the tensor '{shorten(name)}'")
            yield raw.view(dtype).reshape(shape)

    return manifest.archive(file, tensors)


def read_header(file: Place, stream: BufferedReader) -> tuple[dict[str, _Tensor], Manifest | None]:
    """What it says of each tensor, and our manifest if it has one. The data comes next."""
    length, size = _header_length(stream), places.size_of(stream)
    if 8 + length > size:
        raise refusal(
            file,
            f"its header claims {length:,} bytes, but the file holds {size:,}. It is truncated or "
            "damaged: get it again.",
        )
    try:
        if length > MAX_HEADER:
            raise ValueError(f"the format allows it {MAX_HEADER:,} bytes")
        places.announce(stream, 8, 8 + length)
        found = json.loads(stream.read(length).decode(), object_pairs_hook=_as_object)
        notes = found.pop(RESERVED, None) or {}
        header = {name: _Tensor.of(description) for name, description in found.items()}
        _check_tensors(header, size - 8 - length)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise refusal(
            file,
            f"it is truncated or damaged, for its header does not describe its {size:,} bytes "
            f"({shorten(error, 200)}). Get it again.",
        ) from None
    return header, unseal(file, notes)


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """As in the library, the last of equal keys wins, but a tensor has each field once."""
    found = dict(pairs)
    if len(found) < len(pairs) and isinstance(found.get("data_offsets"), list):
        fields = [key for key, _ in pairs if key in _Tensor._fields]
        if len(set(fields)) < len(fields):
            raise ValueError("a tensor has a field twice")
    return found


def _check_tensors(header: Mapping[str, _Tensor], size: int) -> None:
    """Raise unless they lie one after the other in `size` bytes, each as long as its shape says."""
    end = 0
    for name in sorted(header, key=lambda name: header[name].data_offsets):
        dtype, shape, (start, stop) = header[name]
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
