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
from paramtree._storage import atomic, places
from paramtree._storage.archive import StepRecord, refuse_damage
from paramtree._storage.formats import orbax_read, safetensors
from paramtree._storage.formats.orbax_read import STEP_METADATA
from paramtree._storage.formats.safetensors import SUFFIX
from paramtree._storage.places import Place
from paramtree._storage.processes import by_each, spans_processes

T = TypeVar("T")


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


def _version(step: Place) -> Hashable:
    """Every step here comes from `list_steps`, so a run of any length costs one listing."""
    return places.version(step, as_listed=True)


def clear_litter(folder: Place) -> None:
    """Remove what killed saves have left on a disk."""
    if isinstance(folder, Path):
        for name in filter(_STEP.fullmatch, set(map(atomic.saved_beside, places.names_in(folder)))):
            with _notice_failure(f"What a killed save left beside '{printable(folder / name)}'"):
                atomic.settle(folder / name)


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


# Which steps of a run stay.

Scores = dict[int, float | None]
# What counts for a step that cannot be judged: it stays, and is nobody's good step.
_UNREAD = StepRecord(milestone=True, nan=sys.maxsize)


class Retention:
    """It knows a step by its path and version, since one that is saved again is another."""

    def __init__(self, *, keep: int | None = None, every: int | None = None, best: int = 0) -> None:
        self.keep, self.every, self.best = keep, every, best
        self._passed_over: dict[Place, Hashable] = {}
        self._records: dict[Place, tuple[Hashable, StepRecord | None]] = {}

    def pass_over(self, path: Place) -> None:
        self._passed_over[path] = _version(path)

    def is_passed_over(self, path: Place) -> bool:
        return path in self._passed_over and self._passed_over[path] == _version(path)

    def new_record(self, step: int, old: Place | None, nan: int, score: float | None) -> StepRecord:
        """`old` is where the step has been saved before, if anywhere."""
        before = None if old is None else self._record(old, is_replaced=True)
        if score is None and old and before and not self.is_passed_over(old):
            score = before.score  # As in a last save, after the loop.
        return StepRecord(self._stays(step, before), nan, score)

    def _stays(self, step: int, record: StepRecord | None) -> bool:
        return bool((self.every and step % self.every == 0) or (record and record.milestone))

    def kept(self, steps: Mapping[int, Place], before: Sequence[int]) -> set[int]:
        """Of `steps`, just after a save. `before` are those that it found. Both are rising."""
        if self.keep is None:
            return set(steps)
        records = {n: self._record(path) for n, path in steps.items()}
        self._records = {path: x for path in steps.values() if (x := self._records.get(path))}
        whole = [n for n, path in steps.items() if not self.is_passed_over(path)]
        oldest = min(whole[-self.keep :], default=0)
        # After a restart, a damaged step with a score would push out the best whole one.
        rivals = {n for n, x in records.items() if x and x.score is not None}.difference(whole)
        kept = {n for n in steps if (n >= oldest and n not in rivals) or self._stays(n, records[n])}
        # A step from before 0.3.0 has no record, so it may be the last good one. And if it has
        # outlived the newest steps so far, `keep_every` has kept it.
        unknown = [n for n in whole if records[n] is None]
        kept |= set(unknown).difference(before[-self.keep :])
        # A leaf may hold NaN on purpose, as a best score does until there is one.
        nans = {n: record.nan for n in reversed(whole) if (record := records[n])}
        good = sorted(nans, key=nans.__getitem__)[:1]
        best = by_score(self._scores(steps, records))[: self.best]
        return kept.union(good, best, () if 0 in nans.values() else unknown)

    def read_scores(self, folder: Place) -> Scores:
        """Those of the steps that are in `folder` now. Raises where one cannot be judged."""
        while True:
            steps = list_steps(folder)
            try:
                records = {n: self._read(path) for n, path in steps.items()}
            except MissingFileError:
                if steps.keys() <= list_steps(folder).keys():
                    raise
                continue
            # The best may have been removed just now, for a better one that is not in the list.
            if all(records[n] or places.exists(places.current_path(steps[n])) for n in steps):
                return self._scores(steps, records)

    def _scores(
        self, steps: Mapping[int, Place], records: Mapping[int, StepRecord | None]
    ) -> Scores:
        return {
            n: record.score if record and not self.is_passed_over(steps[n]) else None
            for n, record in records.items()
        }

    def _record(self, path: Place, *, is_replaced: bool = False) -> StepRecord | None:
        try:
            return self._read(path, is_replaced=is_replaced)
        except (FileAccessError, FileFormatError) as error:
            notice(f"A step stays, since it may be one to keep. {error}")
            return _UNREAD

    def _read(self, path: Place, *, is_replaced: bool = False) -> StepRecord | None:
        """`None` for a step that is damaged, gone from a disk, or older than such records."""
        version, known = _version(path), self._records.get(path)
        if known is None or known[0] != version:
            try:
                known = version, _read_record(path)
            except FileFormatError as error:
                if not error._is_damage:
                    raise
                if not is_replaced and not self.is_passed_over(path) and places.exists(path):
                    notice(f"A step no longer counts. {error}")
                self.pass_over(path)
                known = version, None
            self._records[path] = known
        return known[1]


def by_score(scores: Scores) -> list[int]:
    """The steps that have a score, from the best. Of equals, the earlier comes first."""
    ranked = [(-x, n) for n, x in scores.items() if x is not None and x == x]
    return [n for _, n in sorted(ranked)]


def _read_record(path: Place) -> StepRecord | None:
    with refuse_damage(path):
        if not path.suffix:
            manifest = orbax_read.read_manifest(orbax_read.readable(places.current_path(path)))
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
        folder: Place,
        step: int | None,
        min_step: int,
        timeout: float | None,
        pass_over: Callable[[Place], None],
    ) -> None:
        """`pass_over` is told of each step that is damaged."""
        self._pass_over = pass_over
        self._folder, self._step, self._min_step = folder, step, min_step
        self._start, self._timeout = time.monotonic(), math.inf if timeout is None else timeout
        self._tried: list[tuple[int, Place]] = []
        # With each step's version, since one that is saved again deserves another try.
        self._damaged: dict[int, tuple[Hashable, FileFormatError]] = {}

    def run(self, load: Callable[[Callable[[], Place]], T]) -> tuple[int, T]:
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

    def _first_whole(self, load: Callable[[Callable[[], Place]], T]) -> T:
        while True:
            try:
                return load(self._choose)
            except FileFormatError as error:
                step, path = self._tried[-1]
                if self._step is not None or not error._is_damage or self._is_damaged(step, path):
                    raise
                self._damaged[step] = _version(path), error.with_traceback(None)
                self._pass_over(path)
                notice(f"Step {step} is passed over. {error}")

    def _is_damaged(self, step: int, path: Place) -> bool:
        return step in self._damaged and self._damaged[step][0] == _version(path)

    def _choose(self) -> Place:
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
