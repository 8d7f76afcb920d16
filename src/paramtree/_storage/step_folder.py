"""A directory of numbered checkpoints: which are there, which stay, and which to load."""

import errno
import math
import os
import re
import sys
import time
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import jax

from paramtree._base.errors import (
    FileAccessError,
    FileFormatError,
    MissingFileError,
    WaitTimeoutError,
)
from paramtree._base.messages import notice, printable, shorten, some
from paramtree._storage import atomic
from paramtree._storage.archive import StepRecord, refuse_damage
from paramtree._storage.formats import orbax_read, safetensors
from paramtree._storage.formats.orbax_read import OWN_FILES, STEP_METADATA
from paramtree._storage.formats.safetensors import SUFFIX
from paramtree._storage.processes import by_each, spans_processes

T = TypeVar("T")


_STEP = re.compile(rf"step-([0-9]{{8}}|[1-9][0-9]{{8,}})({re.escape(SUFFIX)})?")
_SCANS = 3


def path_of(folder: Path, step: int, *, sharded: bool) -> Path:
    return folder / f"step-{step:08d}{'' if sharded else SUFFIX}"


def list_steps(folder: Path) -> dict[int, Path]:
    """The finished steps, rising. Of one that is there in both formats, the file."""
    return {step: folder / name for step, name in _list_names(folder)}


def _list_names(folder: Path) -> list[tuple[int, str]]:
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
    folder = atomic.current_path(path)
    is_closed = os.path.isdir(folder) and not os.access(folder, os.X_OK)
    return is_closed or any(os.path.isfile(folder / n) for n in (atomic.MARKER, STEP_METADATA))


def clear_litter(folder: Path) -> None:
    """Remove what killed saves have left."""
    for name in {atomic.saved_beside(entry.name) for entry in _entries(folder)}:
        if _STEP.fullmatch(name):
            with _notice_failure(f"What a killed save left beside '{printable(folder / name)}'"):
                atomic.settle(folder / name, OWN_FILES)


def prune(saved: Path, step: int, kept: Container[int]) -> None:
    """Now that `step` is whole at `saved`, remove its other format and older steps not `kept`."""
    for n, name in _list_names(saved.parent):
        if name != saved.name and (n == step or (n < step and n not in kept)):
            with _notice_failure(f"The old step '{printable(saved.parent / name)}'"):
                atomic.remove(saved.parent / name, OWN_FILES)


def remove(folder: Path, doomed: Container[int]) -> None:
    """The newest goes first, so that a kill leaves no gap in the run."""
    for n, name in reversed(_list_names(folder)):
        try:
            if n in doomed:
                atomic.remove(folder / name, OWN_FILES)
        except OSError as error:
            raise FileAccessError(
                f"Cannot remove '{printable(folder / name)}': {shorten(error, 400)}"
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


# Which steps of a run stay.

# What counts for a step that cannot be judged: it stays, and is nobody's good step.
_UNREAD = StepRecord(milestone=True, nan=sys.maxsize)


class Retention:
    """It knows a step by its path and version, since one that is saved again is another."""

    def __init__(self, *, keep: int | None, every: int | None) -> None:
        self.keep, self.every = keep, every
        self._passed_over: dict[Path, Hashable] = {}
        self._records: dict[Path, tuple[Hashable, StepRecord | None]] = {}

    def pass_over(self, path: Path) -> None:
        self._passed_over[path] = atomic.version(path)

    def is_passed_over(self, path: Path) -> bool:
        return path in self._passed_over and self._passed_over[path] == atomic.version(path)

    def is_milestone(self, step: int, path: Path | None) -> bool:
        """`path` is where the step has been saved before, if anywhere."""
        return self._stays(step, None if path is None else self._record(path))

    def _stays(self, step: int, record: StepRecord | None) -> bool:
        return bool((self.every and step % self.every == 0) or (record and record.milestone))

    def kept(self, steps: Mapping[int, Path], before: Sequence[int]) -> set[int]:
        """Of `steps`, just after a save. `before` are those that it found. Both are rising."""
        if self.keep is None:
            return set(steps)
        records = {n: self._record(path) for n, path in steps.items()}
        self._records = {
            path: self._records[path] for path in self._records.keys() & steps.values()
        }
        whole = [n for n, path in steps.items() if not self.is_passed_over(path)]
        oldest = min(whole[-self.keep :], default=0)
        kept = {n for n in steps if n >= oldest or self._stays(n, records[n])}
        # A step from before 0.3.0 has no record, so it may be the last good one. And if it has
        # outlived the newest steps so far, `keep_every` has kept it.
        unknown = [n for n in whole if records[n] is None]
        kept |= set(unknown).difference(before[-self.keep :])
        # A leaf may hold NaN on purpose, as a best score does until there is one.
        nans = {n: record.nan for n in reversed(whole) if (record := records[n])}
        good = sorted(nans, key=nans.__getitem__)[:1]
        return kept.union(good, () if 0 in nans.values() else unknown)

    def _record(self, path: Path) -> StepRecord | None:
        version = atomic.version(path)
        if path not in self._records or self._records[path][0] != version:
            try:
                self._records[path] = version, _read_record(atomic.current_path(path))
            except (FileAccessError, FileFormatError) as error:
                if not getattr(error, "_is_damage", False):
                    notice(f"A step stays, since it may be one to keep. {error}")
                    return _UNREAD
                self.pass_over(path)
                self._records[path] = version, None
        return self._records[path][1]


def _read_record(path: Path) -> StepRecord | None:
    with refuse_damage(path):
        if path.is_dir():
            manifest = orbax_read.read_manifest(path)
        else:
            with path.open("rb") as stream:
                _, manifest = safetensors.read_header(path, stream)
    return manifest and manifest.step


# Finding the newest whole step of a directory, into which another process may be saving.

# Seconds between two looks at the directory. The pause grows with the time spent waiting.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


class Search:
    """One call of `Checkpoints.load`."""

    def __init__(
        self,
        folder: Path,
        step: int | None,
        min_step: int,
        timeout: float | None,
        pass_over: Callable[[Path], None],
    ) -> None:
        """`pass_over` is told of each step that is damaged."""
        self._pass_over = pass_over
        self._folder, self._step, self._min_step = folder, step, min_step
        self._start, self._timeout = time.monotonic(), math.inf if timeout is None else timeout
        self._tried: list[tuple[int, Path]] = []
        # With each step's version, since one that is saved again deserves another try.
        self._damaged: dict[int, tuple[Hashable, FileFormatError]] = {}

    def run(self, load: Callable[[Callable[[], Path]], T]) -> tuple[int, T]:
        """The step and its tree. `load` reads the path that its argument chooses."""
        tree = self._first_whole(load)
        step = self._tried[-1][0]
        if gone := sorted({n for n, _ in self._tried if n > step} - self._damaged.keys()):
            notice(
                f"Step {some(list(map(str, gone)))} of '{printable(self._folder)}' was removed "
                f"while it was read. Step {step} is used."
            )
        # Each process reads only its own shards of a directory, so one alone may meet damage.
        has_directory = any(not path.suffix for _, path in self._tried)
        together = spans_processes(tree) or (jax.process_count() > 1 and has_directory)
        steps = set(map(int, by_each(lambda: str(step), together=together)))
        if len(steps) == 1:
            return step, tree
        del tree
        if step > min(steps):
            self._pass_over(self._tried[-1][1])
        return Search(self._folder, min(steps), 0, 0, self._pass_over).run(load)

    def _first_whole(self, load: Callable[[Callable[[], Path]], T]) -> T:
        while True:
            try:
                return load(self._choose)
            except FileFormatError as error:
                step, path = self._tried[-1]
                if self._step is not None or not error._is_damage or self._is_damaged(step, path):
                    raise
                self._damaged[step] = atomic.version(path), error.with_traceback(None)
                self._pass_over(path)
                notice(f"Step {step} is passed over. {error}")

    def _is_damaged(self, step: int, path: Path) -> bool:
        return step in self._damaged and self._damaged[step][0] == atomic.version(path)

    def _choose(self) -> Path:
        while True:
            steps = list_steps(self._folder)
            for step, path in reversed(steps.items()):
                is_wanted = step >= self._min_step and self._step in (None, step)
                if is_wanted and not self._is_damaged(step, path):
                    self._tried.append((step, path))
                    return path
            waited = time.monotonic() - self._start
            if waited >= self._timeout:
                raise self._nothing_among(list(steps))
            time.sleep(min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE, self._timeout - waited))

    def _nothing_among(self, steps: list[int]) -> Exception:
        if self._step is None and self._min_step:
            whole = [step for step in steps if step not in self._damaged]
            return WaitTimeoutError(
                f"Checkpoints.load: waited {self._timeout} s for step {self._min_step} or a later "
                f"one, but '{printable(self._folder)}' "
                + (f"is at step {whole[-1]}" if whole else "has no whole step")
                + ". Check that the writer runs, or raise timeout=."
            )
        if self._step is None and steps:
            return self._damaged[steps[-1]][1]
        return no_such_step(self._folder, self._step, steps)


def no_such_step(folder: Path, step: int | None, steps: list[int]) -> MissingFileError:
    if not steps:
        return MissingFileError(
            f"There is no finished step in '{printable(folder)}'. Check the name, or start afresh "
            "where .steps is empty."
        )
    return MissingFileError(
        f"There is no finished step {step} in '{printable(folder)}'. From the newest, it has: "
        f"{some([str(n) for n in reversed(steps)])}."
    )
