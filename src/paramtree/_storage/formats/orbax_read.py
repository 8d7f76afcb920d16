"""Reading one Orbax checkpoint.

One that we wrote is a checkpoint of nested dicts, with our manifest as its custom metadata.
"""

import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from paramtree._base.arrays import PyTree, in_batches
from paramtree._base.dtypes import canonical
from paramtree._base.errors import import_extra
from paramtree._storage import atomic
from paramtree._storage.archive import Archive, Entry, foreign_entry, foreign_key_entry
from paramtree._storage.formats.orbax_sums import compute_sums, verify_sums
from paramtree._storage.manifest import MANIFEST, Contents, Manifest, as_text, seal, unseal
from paramtree._storage.places import NO_DIRECTORIES, Place
from paramtree._storage.refusals import mismatch, refusal, refuse_damage
from paramtree._tree.extras import Extras
from paramtree._tree.flatten import ROOT, key_names

STEP_METADATA = "_CHECKPOINT_METADATA"
_PLAIN_PATH = re.compile(r"(?!.*(\.__lock|/\.\.|//))([A-Z]:)?[\w/.,=+ -]*", re.ASCII)
UNFINISHED = ".orbax-checkpoint-tmp"
# Orbax refuses an empty tree. No escaped path gives this name.
FILLER = {"%": 0}
# It stands in another file than the manifest, so that the loss of that one is noticed.
OURS = {"written_by": "paramtree"}

# Orbax reads many arrays in one call, and the host holds them all. A call for each would be slow.
_BATCH_BYTES = 2**25


def import_orbax() -> Any:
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
    orbax = import_orbax()
    if UNFINISHED in folder.name:
        raise refusal(folder, "it is what an unfinished save left. Load an earlier checkpoint.")
    manifest = read_manifest(folder)
    opened = partial(_checkpointer, folder, manifest is not None)
    with opened() as (checkpointer, place):
        described = checkpointer.handler.metadata(place)
    tree = described.tree
    leaves = [(_name(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(tree)]
    stored = [(name, leaf) for name, leaf in leaves if getattr(leaf, "dtype", None) is not None]
    if manifest is None:
        if described.custom_metadata == OURS:
            raise refusal(folder, f"it is incomplete: its {STEP_METADATA} is gone. Copy it again.")
        impls = _key_impls(folder) if key_impls is None else key_impls
        entries = [(name, _foreign(name, leaf, impls)) for name, leaf in stored]
        manifest = Manifest(entries, extras=Extras(_strings(folder, leaves)))
    else:
        listed = {
            entry.name: entry.stored() for _, entry in manifest.entries if 0 not in entry.shape
        }
        found = {name: (tuple(x.shape), x.dtype) for name, x in stored if name not in FILLER}
        if listed != found:
            raise refusal(folder, "it is damaged: its arrays are not those that it lists.")
    by_path, by_name, sums = dict(manifest.entries), dict(stored), manifest.sums

    def arrays(wanted: Mapping[str, Any]) -> Iterator[Any]:
        def host_bytes(path: str) -> int:
            shape, dtype = by_path[path].stored()
            return 0 if wanted[path] else int(math.prod(shape) * dtype.itemsize)

        for batch in in_batches(wanted, host_bytes, _BATCH_BYTES):
            yield from restore({path: wanted[path] for path in batch})

    def restore(wanted: Mapping[str, Any]) -> Iterator[Any]:
        how, found = {}, {}
        for path, sharding in wanted.items():
            entry = by_path[path]
            # 64-bit values go through the host, where those that do not fit are noticed.
            by_shard = sharding and entry.is_native and canonical(entry.dtype) == entry.dtype
            if 0 in entry.shape:
                found[entry.name] = np.empty(*entry.stored())
            elif by_shard:
                how[entry.name] = orbax.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
            else:
                how[entry.name] = orbax.RestoreArgs(restore_type=np.ndarray)
        if sums is not None:
            with plain_path(folder) as place:
                parts = [(by_name[name], getattr(how[name], "sharding", None)) for name in how]
                verify_sums(folder, place, sums, parts)
        found |= _restore(opened, tree, how) if how else {}
        return (found.pop(by_path[path].name) for path in wanted)

    return manifest.archive(folder, arrays)


def verify_all(folder: Path) -> None:
    """Raise unless it opens and every checksum is right. It needs no other process."""
    read(folder)
    manifest = read_manifest(folder)
    if manifest and manifest.sums is not None:
        with plain_path(folder) as place:
            if compute_sums(place) != manifest.sums:
                raise mismatch(folder, "a chunk")


def _name(keys: Sequence[Any]) -> str:
    return "/".join(key_names(keys)) or ROOT


def step_metadata(folder: Path) -> dict[str, Any]:
    file = folder / STEP_METADATA
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def read_manifest(folder: Path) -> Manifest | None:
    notes = dict(step_metadata(folder).get("custom_metadata") or {})
    if MANIFEST in notes:
        notes[MANIFEST] = as_text(notes[MANIFEST])
    return unseal(folder, notes)


def add_manifest(folder: Path, contents: Contents, *, checksum: bool) -> None:
    """Orbax has finished, and only now are the checksums known."""
    with plain_path(folder) as place:
        notes = seal(contents, compute_sums(place) if checksum else None)
    custom = {"custom_metadata": notes | {MANIFEST: json.loads(notes[MANIFEST])}}
    (folder / STEP_METADATA).write_text(json.dumps(step_metadata(folder) | custom))


def _strings(folder: Path, leaves: Sequence[tuple[str, Any]]) -> dict[str, str]:
    file = folder / "_strings.json"
    texts = json.loads(file.read_bytes()) if file.is_file() else {}
    return {path: texts[leaf.name] for path, leaf in leaves if getattr(leaf, "name", "") in texts}


def _key_impls(folder: Path) -> dict[str, str]:
    """The implementation of each typed key, by Orbax's dotted name. Its API does not show them."""
    return {
        row["array_metadata"]["param_name"]: impl
        for file in folder.glob("array_metadatas/process_*")
        for row in json.loads(file.read_bytes())["array_metadatas"]
        if (impl := (row["array_metadata"].get("ext_metadata") or {}).get("random_key_impl"))
    }


def _foreign(name: str, leaf: Any, key_impls: Mapping[str, str]) -> Entry:
    if leaf.name in key_impls:
        return foreign_key_entry(name, leaf.shape, key_impls[leaf.name])
    return foreign_entry(name, leaf.shape, np.dtype(leaf.dtype))


def _restore(opened: Callable[[], Any], tree: PyTree, how: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that `how` names. The other leaves of `tree` are not read."""
    treedef: Any
    orbax, (rows, treedef) = import_orbax(), jax.tree.flatten_with_path(tree)
    names = [_name(keys) for keys, _ in rows]
    args = orbax.args.PyTreeRestore(
        item=treedef.unflatten([0 if name in how else orbax.PLACEHOLDER for name in names]),
        restore_args=treedef.unflatten([how.get(name, orbax.RestoreArgs()) for name in names]),
    )
    with opened() as (checkpointer, place):
        restored = checkpointer.restore(place, args=args)
    return dict(zip(names, treedef.flatten_up_to(restored), strict=True))


@contextmanager
def _checkpointer(folder: Path, is_ours: bool) -> Iterator[tuple[Any, Any]]:
    orbax = import_orbax()
    # Orbax takes a file "checkpoint" for a part of an old format. In ours it would be the user's,
    # and ArraySave makes a folder of that name.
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
