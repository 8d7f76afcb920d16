"""Finding out what a path holds, by its content, and opening it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from paramtree._storage import npz_file, orbax_directory, safetensors_file
from paramtree._storage.archive import Archive, refusal
from paramtree._storage.atomic import previous
from paramtree._tree.errors import (
    ArgumentError,
    ArgumentTypeError,
    FileAccessError,
    MissingFileError,
    printable,
    shorten,
    some,
    suggest,
)

PathLike = str | os.PathLike[str]
_INDEX = ".safetensors.index.json"


def full_path(path: PathLike, what: str) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ArgumentTypeError(
            f"{what} takes the path of a file or a directory first, not {shorten(repr(path))}."
        )
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ArgumentError(
            f"{what}: '{shorten(path)}' is a URL, and only paths of the file system work. Mount "
            "the bucket, or copy the file."
        )
    return Path(path).expanduser().absolute()


@contextmanager
def opened(path: PathLike) -> Iterator[Archive]:
    file = full_path(path, "load")
    with ExitStack() as streams:
        try:
            if not file.exists() and previous(file.resolve()).is_dir():
                file = previous(file.resolve())
            archive = _open_folder(file, streams) if file.is_dir() else _open_file(file, streams)
        except FileAccessError:
            raise
        except FileNotFoundError:
            hint = suggest(file.name, os.listdir(file.parent)) if file.parent.is_dir() else ""
            raise MissingFileError(
                f"Cannot load '{printable(file)}': there is no such file or directory{hint}."
            ) from None
        except OSError as error:
            raise FileAccessError(f"Cannot load '{printable(file)}': {printable(error)}.") from None
        yield archive


def _open_file(file: Path, streams: ExitStack) -> Archive:
    stream = streams.enter_context(file.open("rb"))
    head = stream.read(64)
    if not head:
        raise refusal(
            file, "it is empty. The download or the copy that made it has failed: get it again."
        )
    if head.startswith(b"version https://git-lfs"):
        raise refusal(
            file,
            "it is a Git LFS pointer, and not the weights. Run 'git lfs pull' in its repository.",
        )
    if file.name.lower().endswith(_INDEX):
        return _open_index(file, streams)
    if head[8:9] == b"{":
        return safetensors_file.read(file, stream)
    if head.startswith(b"PK"):
        return npz_file.read(file, stream)
    if head[0] == 0x80 and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        raise refusal(file, npz_file.PICKLE)
    raise refusal(
        file, f"it is truncated, or neither safetensors nor .npz: it starts with {head[:16]!r}."
    )


def _open_folder(folder: Path, streams: ExitStack) -> Archive:
    if orbax_directory.is_checkpoint(folder):
        return orbax_directory.read(folder)
    names = sorted(os.listdir(folder))
    for suffix in (_INDEX, ".safetensors", "pytorch_model.bin"):
        found = [name for name in names if name.lower().endswith(suffix)]
        found = ["model" + suffix] if "model" + suffix in found else found
        if len(found) > 1 or any("-00001-of-" in name for name in found):
            raise refusal(
                folder,
                f"it holds {some(found)}, and no index says how they belong together. Name one "
                "file.",
            )
        if found:
            return _open_file(folder / found[0], streams)
    raise refusal(
        folder, f"it is no checkpoint and holds no .safetensors file. It holds: {some(names)}."
    )


def _open_index(index: Path, streams: ExitStack) -> Archive:
    try:
        listed = dict(json.loads(index.read_bytes())["weight_map"])
        files = sorted({os.fspath(name) for name in listed.values()})
    except (ValueError, KeyError, TypeError):
        raise refusal(
            index, "it is no shard index: that is JSON, with a 'weight_map' from tensor to file."
        ) from None
    shards, entries, homes = {}, [], {}
    for name in files:
        # Judged by the name alone: in Hugging Face's cache every shard is a link to elsewhere.
        parts = PureWindowsPath(name)
        if parts.anchor or ".." in parts.parts or name.lower().endswith(_INDEX):
            raise refusal(
                index, f"it names '{shorten(name)}', which is outside its folder or is no shard."
            )
        if not (index.parent / name).is_file():
            raise MissingFileError(
                f"Cannot load '{printable(index)}': its shard '{shorten(name)}' is missing. "
                "Download that too."
            )
        shards[name] = _open_file(index.parent / name, streams)
        for path, entry in shards[name].entries.items():
            if listed.get(entry.name, name) == name:
                entries.append((path, entry))
                homes[path] = shards[name]
    if absent := sorted(listed.keys() - {entry.name for _, entry in entries}):
        raise refusal(
            index, f"its shards lack tensors that it lists: {some(absent)}. Download them again."
        )

    def arrays(wanted: Mapping[str, Any]) -> Iterator[Any]:
        return (next(homes[path].read_raw({path: None})) for path in wanted)

    return Archive(index, entries, arrays)
