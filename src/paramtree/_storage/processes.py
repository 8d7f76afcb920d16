"""What the processes of one job tell each other while they save together."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paramtree._base.errors import FileAccessError, StructureError
from paramtree._base.messages import Row, listing
from paramtree._storage.archive import Entry, as_bytes
from paramtree._storage.manifest import write_manifest

_MESSAGE_BYTES = 4096


def by_lead(work: Callable[[], str], together: bool) -> str:
    """Run `work` once. Where processes save together, each gets its text or its error."""
    if not together:
        return work()
    text, failure = "", None
    if jax.process_index() == 0:
        try:
            text = work()
        except FileAccessError as error:
            text, failure = str(error), error
    message = bytes([failure is not None]) + text.encode()
    message = _gathered(message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))[0]
    text = message[1:].decode(errors="ignore").rstrip()
    if message[0]:
        raise failure or FileAccessError(text)
    return text


def check_agreement(entries: Mapping[str, Entry], leaves: Sequence[Any]) -> None:
    """Raise unless all processes save the same tree: of each local array, only one is written."""
    local = [is_local(leaf) for leaf in leaves]
    if len(set(_gathered(_digest(json.dumps([write_manifest(entries), local]).encode())))) > 1:
        raise StructureError(
            "save: the processes hold trees with different paths, shapes, dtypes, tags or devices, "
            "and nothing was saved.\nPass the same tree in each of them."
        )
    digests = {
        path: _digest(as_bytes(np.asarray(entry.encode(leaf))))
        for (path, entry), leaf, own in zip(entries.items(), leaves, local, strict=True)
        if own
    }
    if not digests:
        return
    found = np.array([list(row) for row in _gathered(b"".join(digests.values()))])
    differs = (found != found[0]).reshape(len(found), len(digests), -1).any(-1)
    rows: list[Row] = [
        (path, f"process {column.argmax()} has other values than process 0")
        for path, column in zip(digests, differs.T, strict=True)
        if column.any()
    ]
    if rows:
        headline = "save: these leaves differ between the processes, and nothing was saved."
        remedy = (
            "Join them into global arrays with placement.batch, or leave them out and save them "
            "to a .safetensors file for each process."
        )
        raise StructureError(listing(headline, rows, remedy))


def is_local(leaf: Any) -> bool:
    """Whether this process holds all of `leaf`, and no other process knows of it."""
    return bool(getattr(leaf, "is_fully_addressable", True))


def _digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _gathered(data: bytes) -> list[bytes]:
    """The `data` of each process. All of them call this, with the same number of bytes."""
    from jax.experimental import multihost_utils

    rows = multihost_utils.process_allgather(np.frombuffer(data, np.uint8))
    return [row.tobytes() for row in rows]
