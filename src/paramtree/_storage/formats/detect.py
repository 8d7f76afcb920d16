"""Finding out what a path holds, by its content, and opening it."""

import itertools
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import TypeVar

import jax

from paramtree._base.errors import (
    FileAccessError,
    FileFormatError,
    MissingFileError,
    ParamtreeError,
)
from paramtree._base.messages import printable, shorten, some, suggest
from paramtree._storage import places, step_folder
from paramtree._storage.archive import Archive
from paramtree._storage.formats import (
    huggingface,
    msgpack,
    npz,
    orbax_folders,
    orbax_read,
    safetensors,
)
from paramtree._storage.places import PathLike, Place, full_path
from paramtree._storage.refusals import (
    damaged_file,
    known_damage,
    no_access,
    refusal,
    refuse_damage,
)

T = TypeVar("T")

_EQUINOX = (
    "Equinox's .eqx format has no names for its leaves. Read it with eqx.tree_deserialise_leaves, "
    "and write the model with pt.save."
)
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-z][^\0]{8}", re.IGNORECASE)
_NOT_READ = {
    b"\x93NUMPY": (
        "it is an .npy file, which has no names. Read it with np.load, or if Equinox wrote it as "
        "an .eqx file, with eqx.tree_deserialise_leaves."
    ),
    b"\x89HDF": "it is an HDF5 file. Read it with h5py, and give the arrays to pt.Params.",
    b"GGUF": "it is a GGUF file. Get the weights as .safetensors.",
    **{bytes([0x80, protocol]): npz.PICKLE for protocol in (2, 3, 4, 5)},
}


def read_with(path: PathLike, use: Callable[[Archive], T]) -> T:
    """Call `use` on the open file, or on the newest step in a directory of steps."""
    return read_chosen(make_chooser(path), use)


def make_chooser(path: PathLike, what: str = "load") -> Callable[[], Place]:
    """A function that says which file or directory `path` stands for at the moment."""
    target = full_path(path, what)

    def choose() -> Place:
        with refuse_damage(target):
            places.refresh(target)
            return _resolve(target)

    return choose


def _resolve(place: Place) -> Place:
    """What a folder stands for: the newest step of a run, or a model's file or index."""
    if not place.is_dir() or orbax_read.is_checkpoint(place):
        return place
    names = places.names_in(place)
    if steps := step_folder.list_steps(place):
        newest = steps[max(steps)]
        for name in names:
            if huggingface.is_main_file(name):
                raise _ambiguous(place, newest.name, name)
        return newest
    model = huggingface.weights_file(place, names, safetensors.SUFFIX)
    if model is None and orbax_folders.is_step(place):
        return place
    step = orbax_folders.newest_step(place, names) if isinstance(place, Path) else None
    if model and step:
        raise _ambiguous(place, step.name, model.name)
    if step:
        return _resolve(step)
    return model or huggingface.weights_file(place, names, ".msgpack") or place


def _ambiguous(folder: Place, step: str, model: str) -> FileFormatError:
    return refusal(
        folder,
        f"it holds both a run, whose newest step is '{shorten(step)}', and '{shorten(model)}'. "
        "Name the one that you mean.",
    )


class _Streams(ExitStack):
    """All that one attempt at a load has opened."""

    def __init__(self) -> None:
        super().__init__()
        self.opened: list[BufferedReader] = []

    def open(self, file: Place) -> BufferedReader:
        stream = self.enter_context(places.open_file(file))
        self.opened.append(stream)
        return stream


def read_chosen(choose: Callable[[], Place], use: Callable[[Archive], T]) -> T:
    """Call `use` on what `choose` names. Start again if a save replaces or removes it meanwhile."""
    for attempt in itertools.count():
        target = choose()
        with _Streams() as streams:
            with refuse_damage(target):
                streams.enter_context(places.keep_savers_out(target, attempt))
                file = places.current_path(target)
                version = places.version(file)
            try:
                archive = _open(file, streams)
                result = use(archive)
            except MemoryError:
                raise no_access(file, "there is not enough memory. Read a part of it") from None
            except ParamtreeError as error:
                # The error counts only if no save has interfered. Otherwise the load starts again.
                stands = _still_stands(target, file, version)
                is_superseded = not places.exists(file) and choose() != target
                if stands and not is_superseded and places.are_unchanged(streams.opened):
                    if damaged_file(error) == str(file):
                        known_damage.add(version)
                    raise
            else:
                # An open file on a disk stays whole, even if a save gives its name to another. A
                # directory is read by name, and may have been swapped in the middle.
                is_safe = bool(streams.opened) or _still_stands(target, file, version)
                if is_safe and places.are_unchanged(streams.opened):
                    break
        is_directory = not streams.opened and target.suffix != safetensors.SUFFIX
        # The other processes may have finished, and would go on with the old checkpoint.
        if is_directory and jax.process_count() > 1:
            raise FileAccessError(
                f"Cannot load '{printable(target)}': another program saved it while this job's "
                "processes read it. Load it again, or load a copy."
            )
    if not archive.unread:
        known_damage.discard(version)  # All of it is whole, so any damage has been repaired.
    return result


def _still_stands(target: Place, file: Place, version: object) -> bool:
    return places.current_path(target) == file and places.version(file) == version


def _open(file: Place, streams: _Streams) -> Archive:
    hint = ""
    with refuse_damage(file):
        if file.is_file():
            return _open_file(file, streams.open(file), streams)
        if file.is_dir():
            return _open_folder(file)
        if file.exists():
            raise refusal(file, "it is neither a file nor a directory.", is_damage=False)
        with suppress(FileAccessError):  # The rights to a file need not cover its folder.
            hint = suggest(file.name, places.names_in(file.parent))
    raise MissingFileError(
        f"Cannot load '{printable(file)}': there is no such file or directory{hint}."
    )


def _open_shard(streams: _Streams, file: Place) -> Archive:
    """A model may have more shards than the process has descriptors, so none is kept open."""
    with refuse_damage(file), streams.open(file) as stream:
        return _open_file(file, stream, streams)


def _open_file(file: Place, stream: BufferedReader, streams: _Streams) -> Archive:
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
    if _WEB_PAGE.match(head):
        raise _web_page(file, head)
    if huggingface.is_index(file.name):
        places.announce(stream, 0, places.size_of(stream))
        return huggingface.read_index(file, head + stream.read(), partial(_open_shard, streams))
    if safetensors.recognizes(head):
        return safetensors.read(file, stream)
    if head.startswith(b"PK"):
        return npz.read(file, stream)
    if msgpack.recognizes(head):
        return msgpack.read(file, stream)
    if file.suffix.lower() == ".eqx":
        raise refusal(file, _EQUINOX)
    for start, cause in _NOT_READ.items():
        if head.startswith(start):
            raise refusal(file, cause)
    if head[8:9] == b"{":  # A safetensors file whose first bytes, a length, are damaged.
        return safetensors.read(file, stream)
    raise refusal(
        file,
        f"it is truncated, or none of safetensors, .npz and Flax's msgpack: it starts with "
        f"{head[:16]!r}.",
    )


def _web_page(file: Place, head: bytes) -> ParamtreeError:
    """The error for a web page. A server may give one for a folder, or ask for a login."""
    if isinstance(file, Path):
        cause = f"it is a web page that starts with {head[:16]!r}. Download the weights themselves."
        return refusal(file, cause)
    return no_access(
        file,
        "the server gives a web page, as for a folder or a login. Name a file or a shard index by "
        "the address that downloads it",
    )


def _open_folder(folder: Place) -> Archive:
    if orbax_read.is_checkpoint(folder):
        return orbax_read.read(orbax_read.readable(folder))
    names = places.names_in(folder)
    if orbax_folders.is_step(folder):
        return orbax_folders.read_step(orbax_read.readable(folder), names)
    if any(re.fullmatch(r".*pytorch_model.*\.bin", name) for name in names):
        raise refusal(folder, f"its only weights are a pytorch_model.bin, and {npz.PICKLE}")
    raise refusal(
        folder,
        f"it is no checkpoint and holds no .safetensors file. It holds: {some(names)}. "
        "If one of those is a checkpoint, name that.",
    )
