"""One safetensors file, with our manifest in its metadata."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from io import BufferedIOBase, BufferedReader
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors

from paramtree._base.arrays import HostArray
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._storage import archive, places, transfer
from paramtree._storage.archive import NATIVE, NATIVE_DTYPES, Archive, Wanted
from paramtree._storage.drivers import Range
from paramtree._storage.manifest import (
    Contents,
    JsonObject,
    Manifest,
    Sums,
    as_text,
    crc32,
    seal,
    unseal,
    write_leaves,
    write_manifest,
    write_value,
)
from paramtree._storage.places import Place
from paramtree._storage.plan import Plan
from paramtree._storage.processes import check_agreement
from paramtree._storage.refusals import mismatch, refusal

SUFFIX = ".safetensors"
RESERVED = "__metadata__"  # The header's key for the metadata. No tensor can have this name.
MAX_HEADER = 100_000_000
# On the CPU, JAX takes over memory with this alignment instead of copying it.
_ALIGNMENT = 64
_BLOCK_BYTES = 2**18
_NAMES = {NATIVE_DTYPES[code]: name for code, name in NATIVE.items()}  # `dtype.name` is slow.


class Options(NamedTuple):
    for_torch: bool = False
    checksum: bool = True
    together: bool = False  # Whether all processes are in this call.


def named(plan: Plan, sep: str | None = None) -> Plan:
    """`plan` with the names that the file gives its tensors."""
    if sep:
        plan = plan.named(lambda path: path.replace("/", sep))
    plan.check_names(RESERVED)
    return plan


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
        # The first process needs the others' help to gather each leaf.
        for leaf in contents.leaves:
            jax.block_until_ready(transfer.gather(leaf))
        return contents._replace(leaves=())
    arrays = transfer.fetch_all(contents.leaves, copies)
    return contents._replace(leaves=list(map(archive.as_bytes, arrays)))


def check_header_size(contents: Contents) -> None:
    """Raise if the header would be larger than the format allows."""
    names = [entry.name for entry in contents.entries.values()]
    # Each tensor's name stands there three more times: with its place, with its checksum, and in a
    # step's record.
    size = _header_bytes(write_manifest(contents)) + 3 * _header_bytes(names)
    if size + 200 * (len(names) + 1) <= MAX_HEADER:
        return
    sizes = {
        "metadata": _header_bytes(contents.metadata),
        "the list of its leaves": _header_bytes(write_leaves(contents.entries)),
    }
    for path, value in contents.extras.values.items():
        sizes[f"'{shorten(path)}'"] = _header_bytes(write_value(value))
    largest = max(sizes, key=sizes.__getitem__)
    raise ArgumentError(
        f"save: a safetensors header holds {MAX_HEADER:,} bytes, and {largest} takes "
        f"{sizes[largest]:,}. Nothing was saved.\nPut large data into the tree as "
        "arrays, such as np.frombuffer(data, np.uint8), or save a directory."
    )


def _header_bytes(value: object) -> int:
    """The manifest is a JSON string within the header's JSON, so it is escaped twice."""
    return len(json.dumps(as_text(value)))


def write_new(contents: Contents, options: Options, new: Path) -> None:
    """Write what `gather_bytes` gave, and raise unless it opens."""
    tensors = {}
    sums = {}
    for entry, raw in zip(contents.entries.values(), contents.leaves, strict=True):
        assert isinstance(raw, np.ndarray)
        shape, dtype = entry.stored()
        tensors[entry.name] = safetensors.TensorSpec(
            dtype=_NAMES[dtype], shape=shape, data_ptr=raw.ctypes.data, data_len=raw.nbytes
        )
        if options.checksum:
            sums[entry.name] = crc32(raw)
    notes = seal(contents, sums if options.checksum else None)
    if options.for_torch:
        notes["format"] = "pt"  # Accelerate refuses a file that has metadata without this key.
    safetensors.serialize_file(tensors, new, notes)
    with new.open("rb") as stream:
        written = _describe(new, read_header(new, stream))
    archive.check_each_readable(new, written.entries)


def verify(file: Place) -> None:
    """Raise unless every checksum is right. Memory holds one tensor at a time."""
    with places.open_file(file) as stream:
        opened = read(file, stream)
        # This reads every tensor and keeps none.
        deque(opened.read_raw(dict.fromkeys(opened.entries)), maxlen=0)


class _Tensor(NamedTuple):
    """A row of the header."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]  # Its start and its stop, counted from the end of the header.


class Header(NamedTuple):
    tensors: dict[str, _Tensor]
    manifest: Manifest | None  # Other people's files have none.


def recognizes(head: bytes) -> bool:
    """The first eight bytes are the header's length, which can look like the mark of any format."""
    return head[4:8] == bytes(4) and head[8:9] in (b"{", b" ", b"\n", b"\r", b"\t")


def read(file: Place, stream: BufferedReader) -> Archive:
    """The caller may close `stream` before the tensors are read.

    The library's own reader takes only local files, lacks float8 in NumPy, and would leave a second
    copy of each tensor in memory.
    """
    header = read_header(file, stream)
    data_start = stream.tell()
    read_ranges = places.range_reader(file, stream)
    manifest = _describe(file, header)
    names = {path: entry.name for path, entry in manifest.entries}

    def range_of(name: str) -> Range:
        start, stop = header.tensors[name].data_offsets
        return data_start + start, data_start + stop

    def tensors(wanted: Wanted) -> Iterator[HostArray]:
        chosen = [names[path] for path in wanted]
        sources = read_ranges(list(map(range_of, chosen)))
        for name, opened in zip(chosen, sources, strict=True):
            with opened as source:
                array = _read_tensor(file, source, name, header.tensors[name], manifest.sums)
            yield array
            del array  # Otherwise it would stay in memory while the next is read.

    return manifest.archive(file, tensors)


def _describe(file: Place, header: Header) -> Manifest:
    """The file's own manifest, checked against its tensors, or one that is made from them."""
    tensors, manifest = header
    if manifest is None:
        entries = [(archive.dots_to_path(name), _foreign(name, x)) for name, x in tensors.items()]
        return Manifest(entries)
    listed = {entry.name: entry.stored() for _, entry in manifest.entries}
    found = {name: (tuple(x.shape), NATIVE_DTYPES.get(x.dtype)) for name, x in tensors.items()}
    # NumPy takes `None` for float64 in a comparison, so an unknown dtype needs its own test.
    if listed != found or any(x.dtype not in NATIVE for x in tensors.values()):
        raise refusal(
            file,
            "its tensors are not those that its paramtree metadata lists, so another program "
            "has changed it. Write it again without the 'paramtree' keys in its metadata.",
        )
    return manifest


def _foreign(name: str, tensor: _Tensor) -> archive.Entry:
    if tensor.dtype not in NATIVE:
        return archive.unreadable(name, f"has the unsupported dtype {shorten(tensor.dtype)}.")
    return archive.foreign_entry(name, tensor.shape, NATIVE_DTYPES[tensor.dtype])


def _read_tensor(
    file: Place, source: BufferedIOBase, name: str, tensor: _Tensor, sums: Sums | None
) -> HostArray:
    start, stop = tensor.data_offsets
    raw = _aligned(stop - start)
    checksum = 0
    # Each block is summed right after it is read, while it is still in the CPU's cache.
    for offset in range(0, raw.size, _BLOCK_BYTES):
        block = raw[offset : offset + _BLOCK_BYTES]
        if source.readinto(block.data) != block.size:
            raise refusal(file, f"it was truncated while '{shorten(name)}' was read.")
        if sums is not None:
            checksum = crc32(block, checksum)
    if sums is not None and checksum != sums[name]:
        raise mismatch(file, f"the tensor '{shorten(name)}'")
    return raw.view(NATIVE_DTYPES[tensor.dtype]).reshape(tensor.shape)


def _aligned(size: int) -> HostArray:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]


def read_header(file: Place, stream: BufferedReader) -> Header:
    """Read and check the header. `stream` is then at the start of the data.

    The safetensors library checks only a file that it can map.
    """
    stream.seek(0)
    length = int.from_bytes(stream.read(8), "little")
    size = places.size_of(stream)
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
        rows = json.loads(stream.read(length).decode(), object_pairs_hook=_as_object)
        notes = rows.pop(RESERVED, None) or {}
        tensors = {name: _parse_tensor(row) for name, row in rows.items()}
        _check_tensors(tensors, size - 8 - length)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise refusal(
            file,
            f"it is truncated or damaged, for its header does not describe its {size:,} bytes "
            f"({shorten(error, 200)}). Get it again.",
        ) from None
    return Header(tensors, unseal(file, notes))


def _as_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """As in the library, the last of equal keys wins, but a tensor has each field once."""
    found = dict(pairs)
    if len(found) < len(pairs) and isinstance(found.get("data_offsets"), list):
        fields = [key for key, _ in pairs if key in _Tensor._fields]
        if len(set(fields)) < len(fields):
            raise ValueError("a tensor has a field twice")
    return found


def _parse_tensor(row: JsonObject | list[Any]) -> _Tensor:
    """Like the library, this also takes the fields as a list, and a dtype as `{"F32": null}`."""
    if not isinstance(row, list):
        row = [row["dtype"], row["shape"], row["data_offsets"]]
    dtype, shape, offsets = row
    if isinstance(dtype, dict):
        (dtype,) = dtype
    return _Tensor(dtype, shape, offsets)


def _check_tensors(tensors: Mapping[str, _Tensor], size: int) -> None:
    """Raise unless they lie one after the other in `size` bytes, each as long as its shape says."""
    end = 0
    for name in sorted(tensors, key=lambda name: tensors[name].data_offsets):
        dtype, shape, (start, stop) = tensors[name]
        are_sizes = type(shape) is list and _are_sizes(*shape, start, stop)
        if not are_sizes or start != end or stop < start:
            raise ValueError(f"'{name}' has a wrong shape or place")
        if dtype in NATIVE and stop - start != math.prod(shape) * NATIVE_DTYPES[dtype].itemsize:
            raise ValueError(f"'{name}' has another length than its shape")
        end = stop
    if end != size:
        raise ValueError(f"its tensors take {end:,}")


def _are_sizes(*values: object) -> bool:
    # `isinstance` would take JSON's `true` for an integer.
    return all(type(n) is int and n >= 0 for n in values)
