"""Finding the newest whole step of a directory, into which another process may be saving."""

import math
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar

import jax

from paramtree._base.errors import FileFormatError, MissingFileError, WaitTimeoutError
from paramtree._base.messages import notice, printable, some
from paramtree._storage import atomic, step_folder
from paramtree._storage.processes import by_each, spans_processes

T = TypeVar("T")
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
        steps = set(map(int, by_each(lambda: str(step), together)))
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
            steps = step_folder.steps(self._folder)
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
        return missing(self._folder, self._step, steps)


def missing(folder: Path, step: int | None, steps: list[int]) -> MissingFileError:
    if not steps:
        return MissingFileError(
            f"There is no finished step in '{printable(folder)}'. Check the name, or start afresh "
            "where .steps is empty."
        )
    return MissingFileError(
        f"There is no finished step {step} in '{printable(folder)}'. From the newest, it has: "
        f"{some([str(n) for n in reversed(steps)])}."
    )
