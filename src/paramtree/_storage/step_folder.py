"""A directory of numbered checkpoints: which steps are there, and removing them."""

import errno
import os
import re
from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from paramtree._base.errors import FileAccessError, MissingFileError
from paramtree._base.messages import notice, printable, shorten, some
from paramtree._storage import atomic, places
from paramtree._storage.formats.orbax_read import STEP_METADATA
from paramtree._storage.formats.safetensors import SUFFIX
from paramtree._storage.places import Place
from paramtree._storage.refusals import known_damage
from paramtree._storage.url import uploaded_to

_STEP = re.compile(rf"step-(?P<step>[0-9]{{8}}|[1-9][0-9]{{8,}})(?P<suffix>{re.escape(SUFFIX)})?")
_SCANS = 3


class _Step(NamedTuple):
    number: int
    path: Place


def path_of(folder: Place, step: int, *, sharded: bool) -> Place:
    suffix = "" if sharded else SUFFIX
    return folder / f"step-{step:08d}{suffix}"


def is_file_step(step: Place) -> bool:
    """Whether this step is a safetensors file, and no Orbax directory."""
    return step.suffix == SUFFIX


def list_steps(folder: Place) -> dict[int, Place]:
    """The finished steps, rising. Of one that is there in both formats, the file."""
    return dict(_list_all(folder))


def _list_all(folder: Place) -> list[_Step]:
    # A name that turns out to be no step may have been removed just now, for a step that is newer
    # than the listing. So the folder is listed again, but not for ever: the name may be the user's.
    for _ in range(_SCANS):
        steps, has_others = _scan(folder)
        if not has_others:
            break
    return [steps[key] for key in sorted(steps)]


def _scan(folder: Place) -> tuple[dict[tuple[int, str], _Step], bool]:
    """The steps in `folder` by number and name, and whether anything else is named like one."""
    steps = {}
    has_others = False
    for path, is_file in places.list_folder(folder):
        listed = path.name
        name = atomic.target_name(listed) if listed.startswith(".") else listed
        found = _STEP.fullmatch(name)
        if found is None:
            continue
        if name != listed:  # It is the old directory of a swap.
            path = folder / name
        is_step = is_file() if found["suffix"] else _is_checkpoint(path)
        if is_step:
            number = int(found["step"])
            steps[number, name] = _Step(number, path)
        else:
            has_others = True
    return steps, has_others


def _is_checkpoint(path: Place) -> bool:
    """A folder that has lost one of its two markers, or cannot be entered, still counts."""
    folder = places.current_path(path)
    if isinstance(folder, Path) and os.path.isdir(folder) and not os.access(folder, os.X_OK):
        return True
    return any(places.exists(folder / name) for name in (atomic.MARKER, STEP_METADATA))


def version(step: Place) -> Hashable:
    """The version of a step from `list_steps`. At a URL, the listing has given it."""
    return places.version(step, as_listed=True)


def is_damaged(step: Place) -> bool:
    """Whether this process has found it so, and it has not been saved again since."""
    return bool(known_damage) and version(step) in known_damage


def clear_litter(folder: Place) -> None:
    """Remove what killed saves have left."""
    if isinstance(folder, Path):
        targets = {atomic.saved_beside(name) for name in places.names_in(folder)}
        for name in filter(_STEP.fullmatch, targets):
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
        is_other_format = n == step and path.name != saved.name
        is_dropped = n < step and n not in kept
        if is_other_format or is_dropped:
            with _notice_failure(f"The old step '{printable(path)}'"):
                places.remove(path)


def remove(folder: Place, doomed: Container[int]) -> None:
    """Remove steps from the newest down, so that a kill leaves no gap in the run."""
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
