"""What the processes of one job tell each other while they save or load together."""

import hashlib
import json
from collections.abc import Callable, Mapping
from itertools import compress
from typing import NamedTuple

import jax

from paramtree._base.arrays import AnyArray, PyTree
from paramtree._base.devices import from_each_process, processes_agree
from paramtree._base.errors import FileAccessError, StructureError
from paramtree._base.messages import listing, some
from paramtree._storage.archive import as_bytes
from paramtree._storage.manifest import Contents, write_manifest
from paramtree._storage.transfer import Transfer

_MESSAGE_BYTES = 4096
_DIGEST_BYTES = 16


def by_lead(work: Callable[[], str | None], *, together: bool) -> str:
    """Run `work` once. Where processes save together, each gets its text or its error."""
    is_lead = not together or jax.process_index() == 0
    lead_text, *_ = by_each(work if is_lead else lambda: None, together=together)
    return lead_text


def by_each(work: Callable[[], str | None], *, together: bool) -> list[str]:
    """The text of `work` in each process. Where it fails in one, it fails in all."""
    if not together:
        return [work() or ""]
    failure = None
    try:
        outcome = _Outcome(has_failed=False, text=work() or "")
    except FileAccessError as error:
        failure = error
        outcome = _Outcome(has_failed=True, text=str(error))
    outcomes = list(map(_Outcome.decode, from_each_process(outcome.encode())))
    for outcome in outcomes:
        if outcome.has_failed:
            raise failure or FileAccessError(outcome.text)
    return [outcome.text for outcome in outcomes]


class _Outcome(NamedTuple):
    """What one process tells the others. All messages must have the same length."""

    has_failed: bool
    text: str

    def encode(self) -> bytes:
        message = bytes([self.has_failed]) + self.text.encode()
        return message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)

    @classmethod
    def decode(cls, message: bytes) -> "_Outcome":
        # The cut may have fallen within a character.
        return cls(bool(message[0]), message[1:].decode(errors="ignore").rstrip())


def check_agreement(contents: Contents) -> None:
    """Raise unless all processes save the same tree: of each local array, only one is written."""
    local = [is_local(leaf) for leaf in contents.leaves]
    described = json.dumps([write_manifest(contents), local], sort_keys=True)
    if not processes_agree(described.encode()):
        raise StructureError(
            "save: the processes hold trees with different paths, shapes, dtypes, tags, devices, "
            "strings or metadata, and nothing was saved.\nPass the same in each of them."
        )
    leaves = zip(contents.entries, contents.leaves, strict=True)
    _check_same_values(dict(compress(leaves, local)))


def _check_same_values(leaves: Mapping[str, AnyArray]) -> None:
    if not leaves:
        return
    messages = from_each_process(b"".join(map(_digest, leaves.values())))
    rows = []
    for n, path in enumerate(leaves):
        digests = [message[n * _DIGEST_BYTES : (n + 1) * _DIGEST_BYTES] for message in messages]
        differing = [process for process, digest in enumerate(digests) if digest != digests[0]]
        if differing:
            rows.append((path, f"process {min(differing)} has other values than process 0"))
    if rows:
        headline = "save: these leaves differ between the processes, and nothing was saved."
        remedy = (
            "Join them into global arrays with placement.batch, or leave them out and save them "
            "to a .safetensors file for each process."
        )
        raise StructureError(listing(headline, rows, remedy))


def check_same_file(tree: PyTree, identity: str) -> None:
    """Raise if `tree` spans processes that have read it from different files."""
    if not spans_processes(tree):
        return
    found = set(by_each(lambda: identity, together=True))
    if len(found) > 1:
        raise FileAccessError(
            f"load: the processes have read different files: {some(sorted(found))}.\nName one on "
            "a file system that all of them see. If it was saved just now, load it again."
        )


def spans_processes(tree: PyTree) -> bool:
    return jax.process_count() > 1 and not all(map(is_local, jax.tree.leaves(tree)))


def is_local(leaf: object) -> bool:
    """Whether this process holds all of `leaf`, and no other process knows of it."""
    return bool(getattr(leaf, "is_fully_addressable", True))


def _digest(leaf: AnyArray) -> bytes:
    data = as_bytes(Transfer(leaf).result())
    return hashlib.sha256(data.data).digest()[:_DIGEST_BYTES]
