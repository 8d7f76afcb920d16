"""A directory of numbered checkpoints: which steps are there, and removing them."""

import errno
import os
import re
from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from paramtree._base.errors import FileAccessError, MissingFileError
from paramtree._base.messages import notice, printable, shorten, some
from paramtree._storage import atomic, places
from paramtree._storage.formats.orbax_read import STEP_METADATA
from paramtree._storage.formats.safetensors import SUFFIX
from paramtree._storage.places import Place
from paramtree._storage.refusals import known_damage
from paramtree._storage.url import uploaded_to

_STEP = re.compile(rf"step-([0-9]{{8}}|[1-9][0-9]{{8,}})({re.escape(SUFFIX)})?")
_SCANS = 3


def path_of(folder: Place, step: int, *, sharded: bool) -> Place:
    return folder / f"step-{step:08d}{'' if sharded else SUFFIX}"


def list_steps(folder: Place) -> dict[int, Place]:
    """The finished steps, rising. Of one that is there in both formats, the file."""
    return dict(_list_all(folder))


def _list_all(folder: Place) -> list[tuple[int, Place]]:
    # A name that turns out to be no step may have been removed just now, for one that is newer than
    # the list. It may also be the user's, and stay.
    for _ in range(_SCANS):
        named = list(_named_like_steps(folder))
        if all(is_step for _, _, is_step in named):
            break
    steps = {(step, path) for step, path, is_step in named if is_step}
    return sorted(steps, key=lambda found: (found[0], found[1].name))


def _named_like_steps(folder: Place) -> Iterator[tuple[int, Place, bool]]:
    for path, is_file in places.list_folder(folder):
        if found := _STEP.fullmatch(name := atomic.target_name(path.name)):
            is_step = is_file() if found[2] else _is_checkpoint(folder / name)
            yield int(found[1]), path if name == path.name else folder / name, is_step


def _is_checkpoint(path: Place) -> bool:
    """One that has lost either file, or cannot be entered, is still a step and no one's folder."""
    folder = places.current_path(path)
    if isinstance(folder, Path) and os.path.isdir(folder) and not os.access(folder, os.X_OK):
        return True
    return any(places.exists(folder / name) for name in (atomic.MARKER, STEP_METADATA))


def version(step: Place) -> Hashable:
    """Every step here comes from `list_steps`, so a run of any length costs one listing."""
    return places.version(step, as_listed=True)


def is_damaged(step: Place) -> bool:
    """Whether this process has found it so. A step that has been saved again is another."""
    return bool(known_damage) and version(step) in known_damage


def clear_litter(folder: Place) -> None:
    """Remove what killed saves have left."""
    if isinstance(folder, Path):
        for name in filter(_STEP.fullmatch, set(map(atomic.saved_beside, places.names_in(folder)))):
            with _notice_failure(f"What a killed save left beside '{printable(folder / name)}'"):
                atomic.settle(folder / name)
    elif folder.hides_uploads:
        for name in places.names_in(folder):
            if _STEP.fullmatch(uploaded_to(name)):
                with _notice_failure(f"The unfinished upload '{printable(folder / name)}'"):
                    (folder / name).unlink()


def prune(saved: Place, step: int, kept: Container[int]) -> None:
    """Now that `step` is whole at `saved`, remove its other format and older steps not `kept`."""
    for n, path in _list_all(saved.parent):
        if path.name != saved.name and (n == step or (n < step and n not in kept)):
            with _notice_failure(f"The old step '{printable(path)}'"):
                places.remove(path)


def remove(folder: Place, doomed: Container[int]) -> None:
    """The newest goes first, so that a kill leaves no gap in the run."""
    for n, path in reversed(_list_all(folder)):
        try:
            if n in doomed:
                places.remove(path)
        except FileAccessError:
            raise
        except OSError as error:
            raise FileAccessError(
                f"Cannot remove '{printable(path)}': {shorten(error, 400)}"
            ) from error


@contextmanager
def _notice_failure(what: str) -> Iterator[None]:
    """A run is worth more than a tidy directory, so this fails no save."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOLCK:  # Each later save would wait for that lock again.
            raise FileAccessError(str(error)) from None
        notice(f"{what} cannot be removed: {shorten(error, 400)}\nRemove it, or move it away.")


def no_such_step(folder: Place, step: int | None, steps: list[int]) -> MissingFileError:
    if not steps:
        return MissingFileError(
            f"There is no finished step in '{printable(folder)}'. Check the name, or start afresh "
            "where .steps is empty."
        )
    return MissingFileError(
        f"There is no finished step {step} in '{printable(folder)}'. From the newest, it has: "
        f"{some([str(n) for n in reversed(steps)])}."
    )
