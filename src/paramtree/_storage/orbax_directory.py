"""An Orbax checkpoint of nested dicts, with our manifest as its custom metadata."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from paramtree._storage.archive import Archive, Entry, read_manifest, refusal, write_manifest
from paramtree._storage.atomic import replacing
from paramtree._tree.dtypes import canonical
from paramtree._tree.errors import FileAccessError, ParamtreeError, import_extra, printable, shorten
from paramtree._tree.flat import key_path
from paramtree._tree.layout import default_tags
from paramtree._tree.paths import nest

_OWN_FILES = (
    r"_(CHECKPOINT_)?METADATA|_sharding|array_metadatas|d|manifest\.ocdbt|ocdbt\.process_.*"
)


def _orbax() -> Any:
    return import_extra(
        "orbax.checkpoint",
        "orbax",
        "A checkpoint directory (any path that does not end in .safetensors)",
    )


def is_checkpoint(folder: Path) -> bool:
    return (folder / "_METADATA").is_file()


def stored_name(path: str) -> str:
    """Orbax joins names with dots and uses them as keys of files, so all else is escaped."""
    return quote(path, errors="surrogatepass").replace(".", "%2E")


def write(target: Path, entries: Mapping[str, Entry], leaves: Sequence[Any]) -> None:
    orbax, target = _orbax(), target.resolve()
    if target.exists() and not (
        target.is_dir() and (is_checkpoint(target) or not any(target.iterdir()))
    ):
        raise FileAccessError(
            f"Cannot save '{printable(target)}': it exists and is no checkpoint, and saving would "
            "replace it. Name a new directory, or a file that ends in .safetensors."
        )
    arrays = {}
    for entry, leaf in zip(entries.values(), leaves, strict=True):
        if 0 not in entry.shape:  # Orbax refuses empty arrays. The manifest says all about them.
            raw = entry.encode(leaf)
            spread = isinstance(raw, jax.Array) and len(raw.sharding.device_set) > 1
            local = jax.process_count() > 1 and getattr(raw, "is_fully_addressable", True)
            arrays[entry.name] = raw if spread and not local else np.asarray(raw, entry.stored()[1])
    item = nest(arrays) or {"%": 0}  # It refuses an empty tree too.
    together, lead = jax.process_count() > 1, jax.process_index() == 0
    with (
        replacing(target, together=together, lead=lead, own=_OWN_FILES) as new,
        orbax.PyTreeCheckpointer() as checkpointer,
    ):
        checkpointer.save(
            new,
            args=orbax.args.PyTreeSave(item),
            custom_metadata={"paramtree": write_manifest(entries)},
        )


def read(folder: Path) -> Archive:
    orbax = _orbax()
    with _checkpointer(folder) as checkpointer:
        metadata = checkpointer.metadata(folder)
        tree = metadata.item_metadata.tree
    manifest = (metadata.custom_metadata or {}).get("paramtree")
    if manifest is None:
        return _read_foreign(folder, tree)
    entries = read_manifest(folder, manifest)
    by_path = dict(entries)

    def arrays(wanted: Mapping[str, Any]) -> Iterator[Any]:
        how, found = {}, {}
        for path, sharding in wanted.items():
            entry = by_path[path]
            # 64-bit values go through the host, where those that do not fit are noticed.
            if sharding is not None and entry.is_native and canonical(entry.dtype) == entry.dtype:
                how[entry.name] = orbax.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
            else:
                how[entry.name] = orbax.RestoreArgs(restore_type=np.ndarray)
            if 0 in entry.shape:
                del how[entry.name]
                found[entry.name] = np.empty(*entry.stored())
        if how:
            item = nest(dict.fromkeys(how, 0))
            found |= _restore(folder, item=item, restore_args=nest(how), partial_restore=True)
        return (found.pop(by_path[path].name) for path in wanted)

    return Archive(folder, entries, arrays)


def _read_foreign(folder: Path, tree: Any) -> Archive:
    leaves = {key_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}
    entries = [
        (path, Entry(path, tuple(leaf.shape), np.dtype(leaf.dtype), default_tags(leaf.dtype)))
        for path, leaf in leaves.items()
        if getattr(leaf, "dtype", None) is not None
    ]

    def arrays(wanted: Mapping[str, Any]) -> Iterator[Any]:
        args = _orbax().RestoreArgs
        how = jax.tree.map(
            lambda x: args(restore_type=np.ndarray if hasattr(x, "dtype") else None), tree
        )
        found = _restore(folder, restore_args=how)
        return (np.asarray(found[path]) for path in wanted)

    return Archive(folder, entries, arrays)


def _restore(folder: Path, **how: Any) -> dict[str, Any]:
    with _checkpointer(folder) as checkpointer:
        restored = checkpointer.restore(folder, args=_orbax().args.PyTreeRestore(**how))
    return {key_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(restored)}


@contextmanager
def _checkpointer(folder: Path) -> Iterator[Any]:
    try:
        with _orbax().PyTreeCheckpointer() as checkpointer:
            yield checkpointer
    except ParamtreeError:
        raise
    except Exception as error:
        raise refusal(
            folder, f"the checkpoint is incomplete or damaged ({shorten(error, 400)})."
        ) from error
