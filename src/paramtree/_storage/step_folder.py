"""A directory of numbered steps: their names, which are there, and removing them."""

import errno
import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

from paramtree._base.errors import FileAccessError
from paramtree._base.messages import notice, printable, shorten
from paramtree._storage import atomic
from paramtree._storage.orbax_directory import OWN_FILES, STEP_METADATA
from paramtree._storage.safetensors_file import SUFFIX

_STEP = re.compile(rf"step-([0-9]{{8}}|[1-9][0-9]{{8,}})({re.escape(SUFFIX)})?")
_SCANS = 3


def path_of(folder: Path, step: int, sharded: bool) -> Path:
    return folder / f"step-{step:08d}{'' if sharded else SUFFIX}"


def steps(folder: Path) -> dict[int, Path]:
    """The finished steps, rising. Of one that is there in both formats, the file."""
    return {step: folder / name for step, name in _listed(folder)}


def _listed(folder: Path) -> list[tuple[int, str]]:
    # A name that turns out to be no step may have been removed just now, for one that is newer than
    # the list. It may also be the user's, and stay.
    for _ in range(_SCANS):
        named = list(_named_like_steps(folder))
        if all(is_step for _, _, is_step in named):
            break
    return sorted({(step, name) for step, name, is_step in named if is_step})


def _named_like_steps(folder: Path) -> Iterator[tuple[int, str, bool]]:
    for entry in _entries(folder):
        if found := _STEP.fullmatch(name := atomic.target_name(entry.name)):
            is_step = entry.is_file() if found[2] else _is_checkpoint(folder / name)
            yield int(found[1]), name, is_step


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise FileAccessError(
            f"Cannot list the steps in '{printable(folder)}': {shorten(error, 400)}\n"
            "Check the name of the directory, and its permissions."
        ) from error


def _is_checkpoint(path: Path) -> bool:
    """One that has lost either file, or cannot be entered, is still a step and no one's folder."""
    folder = atomic.standing(path)
    is_closed = os.path.isdir(folder) and not os.access(folder, os.X_OK)
    return is_closed or any(os.path.isfile(folder / n) for n in (atomic.MARKER, STEP_METADATA))


def clear_litter(folder: Path) -> None:
    """Remove what killed saves have left."""
    for name in {atomic.saved_beside(entry.name) for entry in _entries(folder)}:
        if _STEP.fullmatch(name):
            with _tidying(f"What a killed save left beside '{printable(folder / name)}'"):
                atomic.settle(folder / name, OWN_FILES)


def prune(saved: Path, step: int, kept: Container[int]) -> None:
    """Now that `step` is whole at `saved`, remove its other format and older steps not `kept`."""
    for n, name in _listed(saved.parent):
        if name != saved.name and (n == step or (n < step and n not in kept)):
            with _tidying(f"The old step '{printable(saved.parent / name)}'"):
                atomic.remove(saved.parent / name, OWN_FILES)


def remove(folder: Path, doomed: Container[int]) -> None:
    """The newest goes first, so that a kill leaves no gap in the run."""
    for n, name in reversed(_listed(folder)):
        try:
            if n in doomed:
                atomic.remove(folder / name, OWN_FILES)
        except OSError as error:
            raise FileAccessError(
                f"Cannot remove '{printable(folder / name)}': {shorten(error, 400)}"
            ) from error


@contextmanager
def _tidying(what: str) -> Iterator[None]:
    """A run is worth more than a tidy directory, so this fails no save."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOLCK:  # Each later save would wait for that lock again.
            raise FileAccessError(str(error)) from None
        notice(f"{what} cannot be removed: {shorten(error, 400)}\nRemove it, or move it away.")
