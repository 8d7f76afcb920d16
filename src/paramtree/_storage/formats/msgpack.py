"""The files of `flax.serialization.to_bytes`: nested maps in msgpack, with arrays as extensions."""

from collections.abc import Iterator
from io import BufferedReader
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import NUMBERS
from paramtree._base.dtypes import is_numeric
from paramtree._base.errors import import_extra
from paramtree._base.paths import join
from paramtree._storage import places
from paramtree._storage.archive import Archive, foreign_entry, unreadable
from paramtree._storage.refusals import refusal
from paramtree._tree.extras import Extras
from paramtree._tree.flatten import ROOT

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
# The first bytes of a map with at least one key, and of an extension.
_STARTS = frozenset([*range(0x81, 0x90), 0xDE, 0xDF, 0xC7, 0xC8, 0xC9, 0xD8])


def recognizes(head: bytes) -> bool:
    # 0x89 starts a map of nine keys, but also an HDF5 file and a picture.
    return head == b"\x80" or (head[0] in _STARTS and head[1:4] not in (b"HDF", b"PNG"))


def read(file: object, stream: BufferedReader) -> Archive:
    """The format has no header, so the whole file is read here."""
    msgpack = import_extra("msgpack", "msgpack", "A file of Flax's to_bytes")

    def extension(code: int, data: bytes) -> Any:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        if code not in (_ARRAY, _SCALAR):
            return _Unknown(f"is a msgpack extension of type {code}, which Flax does not write.")
        shape, name, raw = msgpack.unpackb(data)
        if name.startswith(("str", "bytes", "void")) or not is_numeric(jnp.dtype(name)):
            return _Unknown(f"holds {name} data, not numbers.")
        return np.frombuffer(raw, jnp.dtype(name)).reshape(shape).copy()

    size = places.size_of(stream)
    places.announce(stream, 0, size)
    stream.seek(0)
    unpacker = msgpack.Unpacker(
        stream, ext_hook=extension, strict_map_key=False, max_buffer_size=min(size, 2**31 - 1)
    )
    leaves = list(_leaves(unpacker.unpack(), ""))
    if unpacker.tell() != size:
        raise refusal(file, "it is damaged or no msgpack file, for data follows its tree.")
    entries = [
        (path, unreadable(path, leaf.problem))
        if isinstance(leaf, _Unknown)
        else (path, foreign_entry(path, leaf.shape, leaf.dtype))
        for path, leaf in leaves
        if not isinstance(leaf, (str, bytes))
    ]
    found = dict(leaves)
    extras = Extras({path: x for path, x in leaves if isinstance(x, (str, bytes))})
    return Archive(file, entries, lambda wanted: map(found.__getitem__, wanted), extras=extras)


class _Unknown:
    def __init__(self, problem: str) -> None:
        self.problem = problem


def _leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The arrays, numbers and strings below `node`."""
    if isinstance(node, dict) and _CHUNKED in node:  # Flax cuts up an array of more than 1 GiB.
        shape, chunks = (list(node[part].values()) for part in ("shape", "chunks"))
        node = np.concatenate(chunks).reshape(shape)
    if isinstance(node, (dict, list)):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, join(path, str(key)))
    elif isinstance(node, (np.ndarray, _Unknown, str, bytes, *NUMBERS)):
        yield path or ROOT, np.asarray(node) if isinstance(node, NUMBERS) else node
