"""What the processes of one job tell each other while they save or load together."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from paramtree._base.arrays import PyTree
from paramtree._base.devices import from_each_process, processes_agree
from paramtree._base.errors import FileAccessError, StructureError
from paramtree._base.messages import listing, some
from paramtree._storage.archive import as_bytes
from paramtree._storage.manifest import Contents, write_manifest
from paramtree._storage.transfer import Transfer

_MESSAGE_BYTES = 4096


def by_lead(work: Callable[[], str | None], *, together: bool) -> str:
    """Run `work` once. Where processes save together, each gets its text or its error."""
    return by_each(work if not together or jax.process_index() == 0 else str, together=together)[0]


def by_each(work: Callable[[], str | None], *, together: bool) -> list[str]:
    """The text of `work` in each process. Where it fails in one, it fails in all."""
    if not together:
        return [work() or ""]
    failure = None
    try:
        text = work() or ""
    except FileAccessError as error:
        text, failure = str(error), error
    message = bytes([failure is not None]) + text.encode()
    messages = from_each_process(message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
    texts = [message[1:].decode(errors="ignore").rstrip() for message in messages]
    for message, text in zip(messages, texts, strict=True):
        if message[0]:
            raise failure or FileAccessError(text)
    return texts


def check_agreement(contents: Contents) -> None:
    """Raise unless all processes save the same tree: of each local array, only one is written."""
    entries, leaves = contents.entries, contents.leaves
    local = [is_local(leaf) for leaf in leaves]
    described = json.dumps([write_manifest(contents), local], sort_keys=True)
    if not processes_agree(described.encode()):
        raise StructureError(
            "save: the processes hold trees with different paths, shapes, dtypes, tags, devices, "
            "strings or metadata, and nothing was saved.\nPass the same in each of them."
        )
    digests = {
        path: _digest(as_bytes(Transfer(leaf).result()))
        for path, leaf, is_here in zip(entries, leaves, local, strict=True)
        if is_here
    }
    if not digests:
        return
    found = np.array([list(row) for row in from_each_process(b"".join(digests.values()))])
    differs = (found != found[0]).reshape(len(found), len(digests), -1).any(-1)
    rows = [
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


def check_same_file(tree: PyTree, identity: str) -> None:
    """Raise if `tree` spans processes that have read it from different files."""
    if spans_processes(tree) and len(found := set(by_each(lambda: identity, together=True))) > 1:
        raise FileAccessError(
            f"load: the processes have read different files: {some(sorted(found))}.\nName one on "
            "a file system that all of them see. If it was saved just now, load it again."
        )


def spans_processes(tree: PyTree) -> bool:
    return jax.process_count() > 1 and not all(map(is_local, jax.tree.leaves(tree)))


def is_local(leaf: Any) -> bool:
    """Whether this process holds all of `leaf`, and no other process knows of it."""
    return bool(getattr(leaf, "is_fully_addressable", True))


def _digest(data: Any) -> bytes:
    return hashlib.sha256(data).digest()[:16]
