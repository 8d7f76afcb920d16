"""The files of `flax.serialization.to_bytes`: nested maps in msgpack, with arrays as extensions."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader

import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import NUMBERS, HostArray
from paramtree._base.dtypes import is_numeric
from paramtree._base.errors import import_extra
from paramtree._base.paths import join
from paramtree._storage import places
from paramtree._storage.archive import Archive, Wanted, foreign_entry, unreadable
from paramtree._storage.refusals import refusal
from paramtree._tree.extras import Extras, Plain
from paramtree._tree.keys import ROOT

# Flax's codes for its extensions of msgpack.
_ARRAY = 1
_COMPLEX = 2
_SCALAR = 3
_CHUNKED = "__msgpack_chunked_array__"
# The first bytes of a map with at least one key, and of an extension.
_STARTS = frozenset([*range(0x81, 0x90), 0xDE, 0xDF, 0xC7, 0xC8, 0xC9, 0xD8])


@dataclass
class _Unknown:
    """A leaf that cannot be read."""

    problem: str


def recognizes(head: bytes) -> bool:
    if head == b"\x80":  # An empty map.
        return True
    # 0x89 starts a map of nine keys, but also an HDF5 file and a picture.
    return head[0] in _STARTS and head[1:4] not in (b"HDF", b"PNG")


def read(file: object, stream: BufferedReader) -> Archive:
    """The format has no header, so the whole file is read here."""
    entries = []
    arrays = {}
    values: dict[str, Plain] = {}
    for path, leaf in _leaves(_unpack(file, stream), ""):
        if isinstance(leaf, _Unknown):
            entries.append((path, unreadable(path, leaf.problem)))
        elif isinstance(leaf, (str, bytes)):
            values[path] = leaf
        else:
            entries.append((path, foreign_entry(path, leaf.shape, leaf.dtype)))
            arrays[path] = leaf

    def read_arrays(wanted: Wanted) -> Iterator[HostArray]:
        return (arrays[path] for path in wanted)

    return Archive(file, entries, read_arrays, extras=Extras(values))


def _unpack(file: object, stream: BufferedReader) -> object:
    msgpack = import_extra("msgpack", "msgpack", "A file of Flax's to_bytes")

    def extension(code: int, data: bytes) -> complex | HostArray | _Unknown:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        if code not in (_ARRAY, _SCALAR):
            return _Unknown(f"is a msgpack extension of type {code}, which Flax does not write.")
        shape, name, raw = msgpack.unpackb(data)
        if name.startswith(("str", "bytes", "void")) or not is_numeric(jnp.dtype(name)):
            return _Unknown(f"holds {name} data, not numbers.")
        array: HostArray = np.frombuffer(raw, jnp.dtype(name)).reshape(shape)
        return array.copy()

    size = places.size_of(stream)
    places.announce(stream, 0, size)
    stream.seek(0)
    unpacker = msgpack.Unpacker(
        stream, ext_hook=extension, strict_map_key=False, max_buffer_size=min(size, 2**31 - 1)
    )
    tree = unpacker.unpack()
    if unpacker.tell() != size:
        raise refusal(file, "it is damaged or no msgpack file, for data follows its tree.")
    return tree


def _leaves(node: object, path: str) -> Iterator[tuple[str, HostArray | _Unknown | str | bytes]]:
    """The arrays, numbers and strings below `node`."""
    if isinstance(node, dict) and _CHUNKED in node:  # Flax cuts up an array of more than 1 GiB.
        shape = list(node["shape"].values())
        node = np.concatenate(list(node["chunks"].values())).reshape(shape)
    if isinstance(node, (dict, list)):
        children = node.items() if isinstance(node, dict) else enumerate(node)
        for key, child in children:
            yield from _leaves(child, join(path, str(key)))
    elif isinstance(node, NUMBERS):
        yield path or ROOT, np.asarray(node)
    elif isinstance(node, (np.ndarray, _Unknown, str, bytes)):
        yield path or ROOT, node
