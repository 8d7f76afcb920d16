"""Reading one Orbax checkpoint.

One that we wrote is a checkpoint of nested dicts, with our manifest as its custom metadata.
"""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import AnyArray, PyTree, in_batches
from paramtree._base.dtypes import canonical
from paramtree._base.errors import import_extra
from paramtree._storage import atomic
from paramtree._storage.archive import Archive, Entry, Wanted, foreign_entry, foreign_key_entry
from paramtree._storage.formats.orbax_sums import StoredArray, compute_sums, verify_sums
from paramtree._storage.manifest import (
    MANIFEST,
    Contents,
    JsonObject,
    Manifest,
    Sums,
    as_text,
    seal,
    unseal,
)
from paramtree._storage.places import NO_DIRECTORIES, Place
from paramtree._storage.refusals import mismatch, refusal, refuse_damage
from paramtree._tree.extras import Extras
from paramtree._tree.keys import ROOT, key_names

STEP_METADATA = "_CHECKPOINT_METADATA"
_PLAIN_PATH = re.compile(r"(?!.*(\.__lock|/\.\.|//))([A-Z]:)?[\w/.,=+ -]*", re.ASCII)
UNFINISHED = ".orbax-checkpoint-tmp"
# Orbax refuses an empty tree. No escaped path gives this name.
FILLER = {"%": 0}
# This mark stands in another file than the manifest. Without it, a checkpoint that has lost its
# manifest would pass for someone else's.
OURS = {"written_by": "paramtree"}

# Orbax reads many arrays in one call, and the host holds them all. A call for each would be slow.
_BATCH_BYTES = 2**25


def import_orbax() -> ModuleType:
    return import_extra(
        "orbax.checkpoint",
        "orbax",
        "A checkpoint directory (any path that does not end in .safetensors)",
    )


def is_checkpoint(folder: Place) -> bool:
    return (folder / atomic.MARKER).is_file()


def readable(folder: Place) -> Path:
    if not isinstance(folder, Path):
        raise refusal(folder, f"it is an Orbax directory. {NO_DIRECTORIES}", is_damage=False)
    return folder


def stored_name(path: str) -> str:
    """Orbax joins names with dots and uses them as keys of files, so all else is escaped."""
    return quote(path, errors="surrogatepass").replace(".", "%2E")


def read(folder: Path, key_impls: Mapping[str, str] | None = None) -> Archive:
    """`key_impls` names the arrays that are random keys, where the checkpoint does not."""
    import_orbax()
    if UNFINISHED in folder.name:
        raise refusal(folder, "it is what an unfinished save left. Load an earlier checkpoint.")
    manifest = read_manifest(folder)
    is_ours = manifest is not None
    with _checkpointer(folder, is_ours) as (checkpointer, place):
        described = checkpointer.handler.metadata(place)
    leaves = [(_name(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(described.tree)]
    stored = [(name, leaf) for name, leaf in leaves if getattr(leaf, "dtype", None) is not None]
    if manifest is None:
        if described.custom_metadata == OURS:
            raise refusal(folder, f"it is incomplete: its {STEP_METADATA} is gone. Copy it again.")
        impls = _key_impls(folder) if key_impls is None else key_impls
        entries = [(name, _foreign(name, leaf, impls)) for name, leaf in stored]
        manifest = Manifest(entries, extras=Extras(_strings(folder, leaves)))
    else:
        _check_listed(folder, manifest, dict(stored))
    reader = _Reader(
        folder, is_ours, described.tree, dict(manifest.entries), dict(stored), manifest.sums
    )
    return manifest.archive(folder, reader.arrays)


def _check_listed(folder: Path, manifest: Manifest, stored: Mapping[str, StoredArray]) -> None:
    # Orbax refuses empty arrays, so only the manifest has those.
    listed = {entry.name: entry.stored() for _, entry in manifest.entries if 0 not in entry.shape}
    found = {name: (tuple(x.shape), x.dtype) for name, x in stored.items() if name not in FILLER}
    if listed != found:
        raise refusal(folder, "it is damaged: its arrays are not those that it lists.")


@dataclass
class _Reader:
    """Reads the arrays of one open checkpoint."""

    folder: Path
    is_ours: bool
    tree: PyTree  # Orbax's description of each leaf.
    entries: Mapping[str, Entry]  # By path.
    stored: Mapping[str, StoredArray]  # By name.
    sums: Sums | None

    def arrays(self, wanted: Wanted) -> Iterator[AnyArray]:
        def host_bytes(path: str) -> int:
            return self.entries[path].stored_bytes() if wanted[path] is None else 0

        for batch in in_batches(wanted, host_bytes, _BATCH_BYTES):
            yield from self._read_batch({path: wanted[path] for path in batch})

    def _read_batch(self, wanted: Wanted) -> Iterator[AnyArray]:
        found: dict[str, AnyArray] = {}
        shardings: dict[str, Sharding | None] = {}  # By name. `None` asks for a NumPy array.
        for path, sharding in wanted.items():
            entry = self.entries[path]
            if 0 in entry.shape:
                found[entry.name] = np.empty(*entry.stored())
            elif entry.is_native and canonical(entry.dtype) == entry.dtype:
                shardings[entry.name] = sharding
            else:
                # Keys and rare dtypes are decoded on the host. 64-bit values go there too, so that
                # those which do not fit into 32 bits are noticed.
                shardings[entry.name] = None
        if self.sums is not None:
            parts = [(self.stored[name], sharding) for name, sharding in shardings.items()]
            with plain_path(self.folder) as place:
                verify_sums(self.folder, place, self.sums, parts)
        if shardings:
            found |= _restore(self.folder, self.is_ours, self.tree, shardings)
        return (found.pop(self.entries[path].name) for path in wanted)


def verify_all(folder: Path) -> None:
    """Raise unless it opens and every checksum is right. It needs no other process."""
    read(folder)
    manifest = read_manifest(folder)
    if manifest is not None and manifest.sums is not None:
        with plain_path(folder) as place:
            if compute_sums(place) != manifest.sums:
                raise mismatch(folder, "a chunk")


def _name(keys: Sequence[object]) -> str:
    return "/".join(key_names(keys)) or ROOT


def step_metadata(folder: Path) -> JsonObject:
    file = folder / STEP_METADATA
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def read_manifest(folder: Path) -> Manifest | None:
    notes = dict(step_metadata(folder).get("custom_metadata") or {})
    if MANIFEST in notes:
        notes[MANIFEST] = as_text(notes[MANIFEST])
    return unseal(folder, notes)


def add_manifest(folder: Path, contents: Contents, *, checksum: bool) -> None:
    """Add the manifest to what Orbax has written. The checksums are not known before that."""
    with plain_path(folder) as place:
        notes = seal(contents, compute_sums(place) if checksum else None)
    custom = {"custom_metadata": notes | {MANIFEST: json.loads(notes[MANIFEST])}}
    (folder / STEP_METADATA).write_text(json.dumps({**step_metadata(folder), **custom}))


def _strings(folder: Path, leaves: Sequence[tuple[str, object]]) -> dict[str, str]:
    """The strings of someone else's checkpoint, by path."""
    file = folder / "_strings.json"
    texts = json.loads(file.read_bytes()) if file.is_file() else {}
    names = [(path, getattr(leaf, "name", "")) for path, leaf in leaves]
    return {path: texts[name] for path, name in names if name in texts}


def _key_impls(folder: Path) -> dict[str, str]:
    """The implementation of each typed key, by Orbax's dotted name. Its API does not show them."""
    impls = {}
    for file in folder.glob("array_metadatas/process_*"):
        for row in json.loads(file.read_bytes())["array_metadatas"]:
            array = row["array_metadata"]
            extension = array.get("ext_metadata") or {}
            if impl := extension.get("random_key_impl"):
                impls[array["param_name"]] = impl
    return impls


def _foreign(name: str, leaf: StoredArray, key_impls: Mapping[str, str]) -> Entry:
    if leaf.name in key_impls:
        return foreign_key_entry(name, leaf.shape, key_impls[leaf.name])
    return foreign_entry(name, leaf.shape, np.dtype(leaf.dtype))


def _restore(
    folder: Path, is_ours: bool, tree: PyTree, shardings: Mapping[str, Sharding | None]
) -> dict[str, AnyArray]:
    """The arrays that `shardings` names. The other leaves of `tree` are not read."""
    orbax = import_orbax()

    def restore_args(name: str) -> object:
        if name not in shardings:
            return orbax.RestoreArgs()
        if shardings[name] is None:
            return orbax.RestoreArgs(restore_type=np.ndarray)
        return orbax.ArrayRestoreArgs(restore_type=jax.Array, sharding=shardings[name])

    treedef: Any  # JAX's stubs lack the methods of a treedef.
    rows, treedef = jax.tree.flatten_with_path(tree)
    names = [_name(keys) for keys, _ in rows]
    args = orbax.args.PyTreeRestore(
        item=treedef.unflatten([0 if name in shardings else orbax.PLACEHOLDER for name in names]),
        restore_args=treedef.unflatten(list(map(restore_args, names))),
    )
    with _checkpointer(folder, is_ours) as (checkpointer, place):
        restored = checkpointer.restore(place, args=args)
    return dict(zip(names, treedef.flatten_up_to(restored), strict=True))


@contextmanager
def _checkpointer(folder: Path, is_ours: bool) -> Iterator[tuple[Any, Path]]:
    """Orbax's reader, and the path to give it."""
    orbax = import_orbax()
    # Orbax takes anything named "checkpoint" for the aggregate file of its old format. In our
    # directories that is a file of the user's, and ArraySave makes a folder of that name. So Orbax
    # is told to look for a name that is never there.
    is_new = is_ours or (folder / "checkpoint").is_dir()
    options = {"aggregate_filename": "%"} if is_new else {}
    with (
        plain_path(folder) as place,
        refuse_damage(folder),
        orbax.Checkpointer(orbax.PyTreeCheckpointHandler(**options)) as checkpointer,
    ):
        yield checkpointer, place


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """`folder`, or a link to it. Orbax reads a path as a glob and a URL, and then misses files."""
    if _PLAIN_PATH.fullmatch(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="paramtree-") as scratch:
        link = Path(scratch, "checkpoint")
        link.symlink_to(folder, target_is_directory=True)
        yield link
