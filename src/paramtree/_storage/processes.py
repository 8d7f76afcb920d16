"""What the processes of one job tell each other while they save together."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from paramtree._base.errors import FileAccessError, StructureError
from paramtree._base.messages import Row, listing
from paramtree._storage.archive import as_bytes
from paramtree._storage.manifest import Contents, write_manifest

_MESSAGE_BYTES = 4096


def by_lead(work: Callable[[], str], together: bool) -> str:
    """Run `work` once. Where processes save together, each gets its text or its error."""
    return by_each(work if not together or jax.process_index() == 0 else str, together)[0]


def by_each(work: Callable[[], str], together: bool) -> list[str]:
    """The text of `work` in each process. Where it fails in one, it fails in all."""
    if not together:
        return [work()]
    failure = None
    try:
        text = work()
    except FileAccessError as error:
        text, failure = str(error), error
    message = bytes([failure is not None]) + text.encode()
    messages = _gathered(message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
    texts = [message[1:].decode(errors="ignore").rstrip() for message in messages]
    for message, text in zip(messages, texts, strict=True):
        if message[0]:
            raise failure or FileAccessError(text)
    return texts


def check_agreement(contents: Contents) -> None:
    """Raise unless all processes save the same tree: of each local array, only one is written."""
    entries, leaves, _ = contents
    local = [is_local(leaf) for leaf in leaves]
    described = json.dumps([write_manifest(contents), local], sort_keys=True)
    if len(set(_gathered(_digest(described.encode())))) > 1:
        raise StructureError(
            "save: the processes hold trees with different paths, shapes, dtypes, tags, devices or "
            "metadata, and nothing was saved.\nPass the same tree and metadata in each of them."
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
