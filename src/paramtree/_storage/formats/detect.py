"""Finding out what a path holds, by its content, and opening it."""

import itertools
import re
from collections.abc import Callable
from contextlib import ExitStack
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
from paramtree._storage.archive import Archive, no_access, refusal, refuse_damage
from paramtree._storage.formats import huggingface, msgpack, npz, orbax_read, safetensors
from paramtree._storage.places import PathLike, Place, full_path

T = TypeVar("T")

_EQUINOX = (
    "Equinox's .eqx format has no names for its leaves. Read it with eqx.tree_deserialise_leaves, "
    "and write the model with pt.save."
)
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
            if not target.is_dir() or orbax_read.is_checkpoint(target):
                return target
            steps = step_folder.list_steps(target)
            if not steps:
                return target
            if model := next(filter(huggingface.is_main_file, places.names_in(target)), None):
                raise _ambiguous(target, steps[max(steps)].name, model)
            return steps[max(steps)]

    return choose


def _ambiguous(folder: Place, step: str, model: str) -> FileFormatError:
    return refusal(
        folder,
        f"it holds both a run, whose newest step is '{shorten(step)}', and '{shorten(model)}'. "
        "Name the one that you mean.",
    )


def read_chosen(choose: Callable[[], Place], use: Callable[[Archive], T]) -> T:
    """Call `use` on what `choose` names. Start again if a save replaces or removes it meanwhile."""
    for attempt in itertools.count():
        target = choose()
        with ExitStack() as held:
            with refuse_damage(target):
                held.enter_context(places.keep_savers_out(target, attempt))
                file = places.current_path(target)
                version, is_file = places.version(file), file.is_file()
            try:
                result = use(_open(file, held))
            except MemoryError:
                raise no_access(file, "there is not enough memory. Read a part of it") from None
            except ParamtreeError:
                is_superseded = not places.exists(file) and choose() != target
                if _still_stands(target, file, version) and not is_superseded:
                    raise
            else:
                # What is read from an open file is whole, whatever becomes of its name.
                if is_file or _still_stands(target, file, version):
                    break
        # The others may not start again, and would keep the old one.
        if jax.process_count() > 1 and target.suffix != safetensors.SUFFIX:
            raise FileAccessError(
                f"Cannot load '{printable(target)}': another program saved it while this job's "
                "processes read it. Load it again, or load a copy."
            )
    return result


def _still_stands(target: Place, file: Place, version: object) -> bool:
    return places.current_path(target) == file and places.version(file) == version


def _open(file: Place, streams: ExitStack) -> Archive:
    with refuse_damage(file):
        if file.is_dir():
            return _open_folder(file, streams)
        if file.exists():
            return _open_file(file, streams)
        hint = suggest(file.name, places.names_in(file.parent)) if file.parent.is_dir() else ""
    raise MissingFileError(
        f"Cannot load '{printable(file)}': there is no such file or directory{hint}."
    )


def _open_shard(file: Place) -> Archive:
    """A model may have more shards than the process has descriptors, so none is kept open."""
    with ExitStack() as streams:
        return _open(file, streams)


def _open_file(file: Place, streams: ExitStack) -> Archive:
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
    if huggingface.is_index(file.name):
        return huggingface.read_index(file, _open_shard)
    # A safetensors file starts with the length of its header, which can look like anything else.
    if head[4:9] == b"\0\0\0\0{":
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
    if head[8:9] == b"{":  # One with a damaged length.
        return safetensors.read(file, stream)
    raise refusal(
        file,
        f"it is truncated, or none of safetensors, .npz and Flax's msgpack: it starts with "
        f"{head[:16]!r}.",
    )


def _open_folder(folder: Place, streams: ExitStack) -> Archive:
    if orbax_read.is_checkpoint(folder):
        return orbax_read.read(orbax_read.readable(folder))
    names = places.names_in(folder)
    model = huggingface.weights_file(folder, names, ".safetensors")
    if model is None and orbax_read.is_step(folder):
        return orbax_read.read_step(orbax_read.readable(folder), names)
    step = orbax_read.newest_step(folder, names) if isinstance(folder, Path) else None
    if model and step:
        raise _ambiguous(folder, step.name, model.name)
    if file := model or step or huggingface.weights_file(folder, names, ".msgpack"):
        return _open(file, streams)
    if any(re.fullmatch(r".*pytorch_model.*\.bin", name) for name in names):
        raise refusal(folder, f"its only weights are a pytorch_model.bin, and {npz.PICKLE}")
    raise refusal(
        folder,
        f"it is no checkpoint and holds no .safetensors file. It holds: {some(names)}. "
        "If one of those is a checkpoint, name that.",
    )
