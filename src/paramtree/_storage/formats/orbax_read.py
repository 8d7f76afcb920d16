"""Reading what Orbax wrote: a checkpoint, the folders around it, and our checksums."""

import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import PyTree, in_batches
from paramtree._base.dtypes import canonical
from paramtree._base.errors import import_extra
from paramtree._base.messages import notice, printable, shorten, some
from paramtree._storage import atomic
from paramtree._storage.archive import (
    Archive,
    Entry,
    foreign_entry,
    foreign_key_entry,
    join_archives,
)
from paramtree._storage.manifest import MANIFEST, Contents, Manifest, as_text, crc32, seal, unseal
from paramtree._storage.places import NO_DIRECTORIES, Place
from paramtree._storage.refusals import mismatch, refusal, refuse_damage
from paramtree._tree.extras import Extras
from paramtree._tree.flatten import ROOT, key_names

# An Orbax checkpoint of nested dicts, with our manifest as its custom metadata.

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
                verify(folder, place, sums, parts)
        found |= _restore(opened, tree, how) if how else {}
        return (found.pop(by_path[path].name) for path in wanted)

    return manifest.archive(folder, arrays)


def verify_all(folder: Path) -> None:
    """Raise unless it opens and every checksum is right. It needs no other process."""
    read(folder)
    manifest = read_manifest(folder)
    if manifest and manifest.sums is not None:
        with plain_path(folder) as place:
            if compute(place) != manifest.sums:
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
        notes = seal(contents, compute(place) if checksum else None)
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


# The folders that Orbax puts around a checkpoint: a run of steps, and a step of items.

_COMMIT = "commit_success.txt"
# Other handlers write a tree too, as that of a partial save does. Their items show it.
_TREE_HANDLER = re.compile(r"\.(PyTree|Standard)(Checkpoint)?Handler$")
# Flax's steps may be floats.
_STEP = re.compile(r"(.*_)?([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")


def newest_step(folder: Path, names: Sequence[str]) -> Path | None:
    """The last step of a `CheckpointManager` or of Flax's `save_checkpoint` that was committed."""
    runs: dict[str, dict[float, Path]] = {}
    for name in map(atomic.target_name, names):
        if found := _STEP.fullmatch(name):
            runs.setdefault(found[1] or "", {})[float(found[2])] = atomic.current_path(
                folder / name
            )
    last = [
        _newest_committed(folder, [steps[n] for n in sorted(steps, reverse=True)])
        for prefix, steps in runs.items()
        if prefix == "checkpoint_" or any(map(is_step, steps.values()))
    ]
    if len(last) > 1:
        raise refusal(folder, f"it holds several runs: {some([s.name for s in last])}. Name one.")
    return last[0] if last else None


def _newest_committed(folder: Path, steps: Sequence[Path]) -> Path:
    # Orbax's older versions rename a finished step, and write no such file into any.
    has_commits = any((step / _COMMIT).exists() for step in steps)
    for step in steps:
        if step.is_file() or (step / _COMMIT).exists() or not (has_commits or _is_open(step)):
            return step
        notice(f"'{printable(step)}' is passed over: Orbax has not committed it.")
    raise refusal(folder, "Orbax has committed none of its steps. Wait for the save to end.")


def _is_open(step: Path) -> bool:
    """Whether Orbax has noted the start of this save, and not its end."""
    notes = step_metadata(step)
    return bool(notes.get("init_timestamp_nsecs")) and not notes.get("commit_timestamp_nsecs")


def is_step(folder: Place) -> bool:
    if is_checkpoint(folder):
        return False
    return (folder / STEP_METADATA).is_file() or is_checkpoint(folder / "default")


def read_step(folder: Path, names: Sequence[str]) -> Archive:
    """The arrays of each item, under its name. The only item of a plain save has no prefix.

    The items that are JSON are its metadata.
    """
    if _is_open(folder) and _COMMIT not in names:
        raise refusal(folder, "Orbax has not committed it. Load an earlier step.")
    handlers = step_metadata(folder).get("item_handlers")
    if isinstance(handlers, str):
        raise refusal(folder, "the checkpoint is damaged or holds no tree: it lacks '_METADATA'.")
    handlers = handlers or {name: "" for name in names if is_checkpoint(folder / name)}
    items, parts, metadata = [], [], {}
    for name, handler in sorted(handlers.items()):
        if name in names and handler.endswith(".JaxRandomKeyCheckpointHandler"):
            parts.append((name, _read_key(folder / name), "checkpoint"))
        elif name in names and handler.endswith(".ArrayCheckpointHandler"):
            parts.append((name, read(folder / name), "checkpoint"))
        elif name in names and re.search(r"\.Json(Checkpoint)?Handler$", handler):
            metadata[name] = _read_json(folder / name)
        elif _TREE_HANDLER.search(handler) or is_checkpoint(folder / name):
            if name not in names:
                raise refusal(folder, f"it is incomplete: it lacks the item {some([name])}.")
            items.append((name, read(folder / name)))
    is_v1 = any(".v1." in handler for handler in handlers.values())
    unnamed = ("state", "pytree") if is_v1 else ("default",)
    if not parts and len(items) == 1 and items[0][0] in unnamed:
        items[0][1].metadata |= metadata
        return items[0][1]
    parts += [(f"{name}/{path}", item, path) for name, item in items for path in item.entries]
    if not parts:
        raise refusal(folder, f"none of its items holds arrays. It holds: {some(names)}.")
    values = {f"{name}/{p}": x for name, item in items for p, x in item.extras.values.items()}
    return join_archives(folder, parts, metadata, Extras(values))


def _read_json(item: Path) -> Any:
    """The handler lets its user name the one file."""
    (name,) = (n for n in os.listdir(item) if n not in (_COMMIT, STEP_METADATA) and n[0] != ".")
    return json.loads((item / name).read_bytes())


def _read_key(item: Path) -> Archive:
    """An item of `JaxRandomKeySave`. It records no implementation, so Orbax takes the default."""
    (notes,) = item.glob("*_metadata")
    typed = json.loads((notes / "metadata").read_bytes())["typed"]
    impl = str(jax.random.key_impl(jax.random.key(0)))
    data = item / notes.name.removesuffix("_metadata")
    return read(data, {"checkpoint": impl} if typed else {})


# Checksums for the chunks of an Orbax directory. A reader verifies only those that it reads.
#
# The directory is a key-value store. An array has one key for its description, and one for each
# chunk: `fc.w/.zarray`, `fc.w/0.0`, `fc.w/1.0`.


def compute(place: Path) -> dict[str, int]:
    store = _open(place)
    return {key.decode(): _sum(store, key) for key in sorted(store.list().result())}


def verify(
    folder: Path,
    place: Path,
    sums: Mapping[str, int],
    arrays: Iterable[tuple[Any, Sharding | None]],
) -> None:
    """Each array is Orbax's description of it, and the sharding that it is read in, if any."""
    store = _open(place)
    for array, sharding in arrays:
        for part in (".zarray", *sorted(set(_chunks(array, sharding)))):
            key = f"{array.name}/{part}"
            if _sum(store, key) != sums.get(key, crc32(b"")):  # Orbax may leave out one of zeros.
                raise mismatch(folder, f"the chunk '{shorten(key)}'")


def _chunks(array: Any, sharding: Sharding | None) -> Iterator[str]:
    """The names of those that this process needs."""
    shape, whole = tuple(array.shape), {None: (slice(None),) * len(array.shape)}
    regions = whole if sharding is None else sharding.addressable_devices_indices_map(shape)
    for region in regions.values():
        ends = [axis.indices(size)[:2] for axis, size in zip(region or (), shape, strict=True)]
        axes = [
            range(start // size, -(-stop // size))
            for (start, stop), size in zip(ends, array.storage.chunk_shape, strict=True)
        ]
        yield from (".".join(map(str, position)) or "0" for position in product(*axes))


def _open(place: Path) -> Any:
    import tensorstore

    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{place.as_posix()}/"}}
    return tensorstore.KvStore.open(spec).result()


def _sum(store: Any, key: str | bytes) -> int:
    return crc32(store.read(key).result().value)
