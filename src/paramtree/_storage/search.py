"""Finding the newest whole step of a directory, into which another process may be saving."""

import math
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax

from paramtree._base.errors import FileFormatError, WaitTimeoutError
from paramtree._base.messages import notice, printable, some
from paramtree._storage.loading import Loaded
from paramtree._storage.places import Place
from paramtree._storage.processes import by_each, spans_processes
from paramtree._storage.refusals import damaged_file, known_damage
from paramtree._storage.step_folder import is_file_step, list_steps, no_such_step, version

# Seconds between two looks at the directory. The pause grows with the time spent waiting.
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25


_Load = Callable[[Callable[[], Place]], Loaded]  # It reads the path that its argument chooses.


class Try(NamedTuple):
    """A step that a search has begun to load."""

    step: int
    path: Place
    version: Hashable


class Search:
    """One call of `Checkpoints.load`."""

    def __init__(
        self, folder: Place, step: int | None, min_step: int = 0, timeout: float | None = 0
    ) -> None:
        self._folder = folder
        self._step = step
        self._min_step = min_step
        self._start = time.monotonic()
        self._timeout = math.inf if timeout is None else timeout
        self._tried: list[Try] = []
        self._damaged: dict[int, FileFormatError] = {}
        # A step that is saved again has another version, and deserves another try.
        self._failed_versions: set[Hashable] = set()

    def run(self, load: _Load) -> tuple[Try, Loaded]:
        loaded = self._first_whole(load)
        found = self._tried[-1]
        passed_over = {x.step for x in self._tried if x.step > found.step}
        if gone := passed_over - self._damaged.keys():
            notice(
                f"Step {some(list(map(str, sorted(gone))))} of '{printable(self._folder)}' was "
                f"removed while it was read. Step {found.step} is used."
            )
        # Each process reads only its own shards of a directory, so one alone may meet damage.
        # Then all of them load the oldest step that any has arrived at.
        has_directory = not all(is_file_step(x.path) for x in self._tried)
        together = spans_processes(loaded.tree) or (jax.process_count() > 1 and has_directory)
        steps = set(map(int, by_each(lambda: str(found.step), together=together)))
        if len(steps) == 1:
            return found, loaded
        del loaded  # Two trees may not fit into memory.
        if found.step > min(steps):
            known_damage.add(found.version)
        return Search(self._folder, min(steps)).run(load)

    def _first_whole(self, load: _Load) -> Loaded:
        while True:
            try:
                return load(self._choose)
            except FileFormatError as error:
                last = self._tried[-1]
                has_failed_before = last.version in self._failed_versions
                if self._step is not None or not damaged_file(error) or has_failed_before:
                    raise
                self._damaged[last.step] = error.with_traceback(None)
                self._failed_versions.add(last.version)
                known_damage.add(last.version)
                notice(f"Step {last.step} is passed over. {error}")

    def _choose(self) -> Place:
        while True:
            steps = list_steps(self._folder)
            for step, path in reversed(steps.items()):
                is_wanted = step >= self._min_step and self._step in (None, step)
                if not is_wanted:
                    continue
                found = Try(step, path, version(path))
                if found.version not in self._failed_versions:
                    self._tried.append(found)
                    return path
            waited = time.monotonic() - self._start
            if waited >= self._timeout:
                raise self._nothing_among(list(steps))
            time.sleep(min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE, self._timeout - waited))

    def _nothing_among(self, steps: list[int]) -> Exception:
        if self._step is None and self._min_step:
            whole = [step for step in steps if step not in self._damaged]
            state = f"is at step {whole[-1]}" if whole else "has no whole step"
            return WaitTimeoutError(
                f"Checkpoints.load: waited {self._timeout} s for step {self._min_step} or a later "
                f"one, but '{printable(self._folder)}' {state}. Check that the writer runs, or "
                "raise timeout=."
            )
        if self._step is None and steps:
            return self._damaged[steps[-1]]
        return no_such_step(self._folder, self._step, steps)
