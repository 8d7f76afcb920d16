"""Finding out what a path holds, by its content, and opening it."""

import itertools
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import jax

from paramtree._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    FileAccessError,
    FileFormatError,
    MissingFileError,
    ParamtreeError,
)
from paramtree._base.messages import printable, shorten, some, suggest
from paramtree._storage import atomic, step_folder
from paramtree._storage.archive import Archive, no_access, refusal, refuse_damage
from paramtree._storage.formats import huggingface, msgpack, npz, orbax_read, safetensors

T = TypeVar("T")
PathLike = str | os.PathLike[str]

# How often saves may overtake a reader before it makes them wait.
_PATIENCE = 3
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


def full_path(path: PathLike, what: str) -> Path:
    text = os.fspath(path) if isinstance(path, (str, os.PathLike)) else ""
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentTypeError(
            f"{what} takes the path of a file or a directory first, not {shorten(repr(path))}."
        )
    if re.match(r"[A-Za-z][\w+.-]+:/", text):
        raise ArgumentError(
            f"{what}: '{shorten(path)}' is a URL, and only paths of the file system work. Mount "
            "the bucket, or copy the file."
        )
    return Path(os.path.expanduser(text)).absolute()


def read_with(path: PathLike, use: Callable[[Archive], T]) -> T:
    """Call `use` on the open file, or on the newest step in a directory of steps."""
    return read_chosen(make_chooser(path), use)


def make_chooser(path: PathLike, what: str = "load") -> Callable[[], Path]:
    """A function that says which file or directory `path` stands for at the moment."""
    target = full_path(path, what)

    def choose() -> Path:
        with refuse_damage(target):
            if not target.is_dir() or orbax_read.is_checkpoint(target):
                return target
            steps = step_folder.list_steps(target)
            if not steps:
                return target
            if model := next(filter(huggingface.is_main_file, sorted(os.listdir(target))), None):
                raise _ambiguous(target, steps[max(steps)].name, model)
            return steps[max(steps)]

    return choose


def _ambiguous(folder: Path, step: str, model: str) -> FileFormatError:
    return refusal(
        folder,
        f"it holds both a run, whose newest step is '{shorten(step)}', and '{shorten(model)}'. "
        "Name the one that you mean.",
    )


def read_chosen(choose: Callable[[], Path], use: Callable[[Archive], T]) -> T:
    """Call `use` on what `choose` names. Start again if a save replaces or removes it meanwhile."""
    for attempt in itertools.count():
        target = choose()
        with ExitStack() as held:
            if attempt >= _PATIENCE:
                with refuse_damage(target):
                    held.enter_context(atomic.take_turn(target.resolve()))
            file = atomic.current_path(target)
            version, is_file = atomic.version(file), os.path.isfile(file)
            try:
                result = use(_open(file, held))
            except MemoryError:
                raise no_access(file, "there is not enough memory. Read a part of it") from None
            except ParamtreeError:
                is_superseded = not os.path.exists(file) and choose() != target
                if _still_stands(target, file, version) and not is_superseded:
                    raise
            else:
                # An open file stays whole, whatever becomes of its name.
                if is_file or _still_stands(target, file, version):
                    break
        # The others may not start again, and would keep the old one.
        if jax.process_count() > 1 and target.suffix != safetensors.SUFFIX:
            raise FileAccessError(
                f"Cannot load '{printable(target)}': another program saved it while this job's "
                "processes read it. Load it again, or load a copy."
            )
    return result


def _still_stands(target: Path, file: Path, version: object) -> bool:
    return atomic.current_path(target) == file and atomic.version(file) == version


def _open(file: Path, streams: ExitStack) -> Archive:
    with refuse_damage(file):
        if file.is_dir():
            return _open_folder(file, streams)
        if file.exists():
            return _open_file(file, streams)
        hint = suggest(file.name, os.listdir(file.parent)) if file.parent.is_dir() else ""
    raise MissingFileError(
        f"Cannot load '{printable(file)}': there is no such file or directory{hint}."
    )


def _open_shard(file: Path) -> Archive:
    """A model may have more shards than the process has descriptors, so none is kept open."""
    with ExitStack() as streams:
        return _open(file, streams)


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


def _open_folder(folder: Path, streams: ExitStack) -> Archive:
    if orbax_read.is_checkpoint(folder):
        return orbax_read.read(folder)
    names = sorted(os.listdir(folder))
    model = huggingface.weights_file(folder, names, ".safetensors")
    if model is None and orbax_read.is_step(folder):
        return orbax_read.read_step(folder, names)
    step = orbax_read.newest_step(folder, names)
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
