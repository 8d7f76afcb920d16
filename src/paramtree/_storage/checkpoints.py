"""`Checkpoints`: the numbered steps of a run."""

import operator
import threading
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self, SupportsIndex, TypeVar, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import ARRAYS, NUMBERS, PyTree
from paramtree._base.errors import (
    ArgumentError,
    ArgumentTypeError,
    FileAccessError,
    MissingFileError,
)
from paramtree._base.messages import printable, shorten, some
from paramtree._base.public import Public
from paramtree._base.tracing import is_tracer
from paramtree._storage import step_folder
from paramtree._storage.atomic import out_of_memory
from paramtree._storage.background import Write
from paramtree._storage.formats.orbax_read import import_orbax
from paramtree._storage.loading import Loader, Specs
from paramtree._storage.new_step import NewStep
from paramtree._storage.places import PathLike, Place, check_writable, full_path, on_disk
from paramtree._storage.processes import by_each, by_lead, check_same_file
from paramtree._storage.retention import Retention, by_score, scores_of
from paramtree._storage.search import Search
from paramtree._storage.step_folder import no_such_step
from paramtree._tree.params import Params

T = TypeVar("T")


_LOAD_KEYWORDS = ("where", "scope", "placement", "strict", "via", "build", "dtype")


class Checkpoints(metaclass=Public):
    """The numbered steps of a run, in one directory. Creating one changes nothing on disk.

    Inside `with`, steps are written in the background. A write that fails raises in the next call,
    or at the end of the block.

    With several processes, each of them calls `save`, `remove`, `wait`, `close` and `load`.

    Args:
        directory: Where the steps are: a path, or a URL such as `s3://bucket/run`. Other files in
            it are never touched.
        keep: How many of the newest steps stay. `None` keeps all. For each leaf that holds a NaN
            or an infinity in the newest step, the newest step in which it is finite stays too.
        keep_every: A step that is saved as a multiple of this stays until `remove` is called.
        keep_best: How many of the steps with the highest scores stay too.
        sharded: Write Orbax directories, in which each process writes its own shards, and not
            safetensors files. Both are read either way. They need a path, and no URL.

    Examples:
        >>> with pt.Checkpoints("run", keep=2) as checkpoints:
        ...     for step, score in ((0, 0.9), (10, 0.7), (20, 0.8), (30, 0.6)):
        ...         checkpoints.save(step, {"w": step / 2}, score=score)
        >>> checkpoints.steps, checkpoints.best
        ([0, 20, 30], 0)
        >>> checkpoints.load(like={"w": 0.0})
        (30, {'w': 15.0})
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: int | None = 3,
        keep_every: int | None = None,
        keep_best: int = 1,
        sharded: bool = False,
    ) -> None:
        self._folder = full_path(directory, "Checkpoints")
        self._sharded = bool(sharded)
        self._retention = Retention(
            keep=None if keep is None else _integer("keep", keep, least=1),
            every=None if keep_every is None else _integer("keep_every", keep_every, least=1),
            best=_integer("keep_best", keep_best),
        )
        if sharded:
            on_disk(self._folder, "Checkpoints")
            import_orbax()  # A missing extra raises now, and not hours into the run.
        self._write: Write | None = None
        # Writes run in the background only inside `with`, whose end reports a failed last write.
        self._open_blocks = 0
        # Reentrant, since a signal handler may call in while the same thread waits.
        self._turn = threading.RLock()
        self._is_starting = False  # Whether `save` is between its checks and its return.

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self._options().items())
        return f"Checkpoints({str(self._folder)!r}, {options})"

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        return partial(type(self), **self._options()), (str(self._folder),)

    def _options(self) -> dict[str, Any]:
        return {
            "keep": self._retention.keep,
            "keep_every": self._retention.every,
            "keep_best": self._retention.best,
            "sharded": self._sharded,
        }

    def __enter__(self) -> Self:
        with self._turn:
            self._open_blocks += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._turn:
            self._open_blocks -= 1
        if error is None:
            self.close()
            return
        # `close` asks the other processes, and after an exception they may not be there to answer.
        if _means_success(error):
            self._raise_failure()
            return
        write = self._write
        failure = "" if write is None else write.failure()
        if failure:
            error.add_note(failure)

    @property
    def steps(self) -> list[int]:
        """The finished steps, rising. It waits for this object's own write first."""
        self._let_write_end()
        return list(step_folder.list_steps(self._folder))

    @property
    def scores(self) -> dict[int, float]:
        """The score of each step that has one, by rising step. It waits like `steps`.

        NaN is no score, and a step that was found damaged has none.
        """
        self._let_write_end()
        return scores_of(self._retention.survey(self._folder))

    @property
    def best(self) -> int:
        """The step with the highest score, and of equals the earlier. It waits like `steps`.

        Raises:
            MissingFileError: `scores` is empty.
        """
        if ranked := by_score(self.scores):
            return ranked[0]
        raise MissingFileError(
            f"No step in '{printable(self._folder)}' has a score, so none is the best. NaN is no "
            "score.\nPass score= to save, or test .scores first."
        )

    def _let_write_end(self) -> None:
        # A write that is starting may wait for the very thread that a signal handler has stopped.
        write = self._write
        if write is not None and not self._is_starting:
            write.failure()

    def path(self, step: SupportsIndex | None = None) -> Path | Any:
        """The file or directory of a finished step, by default the newest. A URL is a `str`."""
        self._let_write_end()
        steps = step_folder.list_steps(self._folder)
        wanted = max(steps, default=0) if step is None else _integer("step", step)
        if wanted not in steps:
            raise no_such_step(self._folder, wanted, list(steps))
        path = steps[wanted]
        return path if isinstance(path, Path) else str(path)

    def save(
        self,
        step: SupportsIndex,
        tree: PyTree,
        *,
        metadata: Mapping[str, Any] | None = None,
        score: ArrayLike | None = None,
    ) -> None:
        """Write `tree` as a step. Once that is whole, the steps that are not kept are removed.

        Inside `with`, it waits for the last write, takes a snapshot, and writes that in the
        background. Outside, it returns once the step is whole. Either way, the caller may then
        donate or change anything.

        Args:
            step: An integer from 0. Saving the newest step again replaces it.
            tree: Any pytree, as for `pt.save`.
            metadata: A JSON object, which `pt.metadata(checkpoints.path(step))` reads.
            score: One real number, of which more is better. It is stored with the step. For a
                loss, pass its negative. Without one, a step that is saved again keeps its score
                if its data is the same.

        Raises:
            ArgumentError: The directory has a higher step. To go back, `remove` that first.
            FileAccessError: This write has failed, or the last one in the background. Then this
                step is not saved either.
        """
        step = _integer("step", step)
        number = None if score is None else _score(score)
        check_writable(self._folder)
        with self._turn:
            self.wait()
            self._is_starting = True
            try:
                self._save(step, tree, metadata, number)
            except BaseException:
                # This call raises, so the next must not raise for the same write again. It may be
                # the last save after a Ctrl-C.
                write = self._write
                self._write = None
                if write is not None:
                    write.abandon()
                raise
            finally:
                self._is_starting = False

    def _save(self, step: int, tree: PyTree, metadata: object, score: float | None) -> None:
        # Once the main thread has ended, Python starts no threads, and Orbax needs them too.
        has_threads = threading.main_thread().is_alive()
        sharded = self._sharded and has_threads
        target = step_folder.path_of(self._folder, step, sharded=sharded)
        new = NewStep(target, tree, metadata, sharded=sharded)
        scored = "" if score is None else f" with the score {score}"
        self._agree("save", f"{printable(target)}{scored}")
        before = self._prepare(step)
        record = partial(self._retention.new_record, step, before.get(step), score)

        def prune() -> None:
            kept = self._retention.kept(step_folder.list_steps(self._folder), step, list(before))
            step_folder.prune(target, step, kept)

        def spawn(write: Callable[[], None]) -> None:
            def work() -> None:
                write()
                if jax.process_index() == 0:
                    prune()

            self._write = Write(work)
            self._write.start()

        with out_of_memory(target):
            if self._open_blocks and has_threads:
                new.start(record, spawn)
            else:
                new.write(record)
                by_lead(prune, together=jax.process_count() > 1)

    def _agree(self, what: str, subject: str) -> None:
        """Raise unless all processes have the same `subject`."""
        subjects = by_each(lambda: subject, together=jax.process_count() > 1)
        if len(set(subjects)) > 1:
            raise ArgumentError(
                f"Checkpoints.{what}: the processes name different steps or directories, or give "
                f"different scores: {some(subjects)}.\nPass the same in each, and call wait() "
                "before you read .steps. For what belongs to one process, call pt.save with a "
                ".safetensors file of its own."
            )

    def _prepare(self, step: int) -> dict[int, Place]:
        """Raise if `step` is below the newest. The process that writes gets the steps so far."""
        steps: dict[int, Place] = {}

        def find_newest() -> str:
            step_folder.clear_litter(self._folder)
            steps.update(step_folder.list_steps(self._folder))
            higher = (n for n in steps if n > step and not step_folder.is_damaged(steps[n]))
            return str(max(higher, default=""))

        if newest := by_lead(find_newest, together=jax.process_count() > 1):
            raise ArgumentError(
                f"Checkpoints.save: step {step} is below step {newest} of "
                f"'{printable(self._folder)}', which is the one that a restart would load. Nothing "
                "was saved.\nGive a new run a new directory. To go back in this one, first call "
                f"checkpoints.remove(*(n for n in checkpoints.steps if n > {step}))."
            )
        return steps

    def remove(self, *steps: SupportsIndex) -> None:
        """Wait for the last write, and remove these steps, also those that `keep_every` has kept.

        Raises:
            MissingFileError: One of them is not there. Then none is removed.
            FileAccessError: One cannot be removed, or the last write has failed.
        """
        doomed = {_integer("step", step) for step in steps}
        with self._turn:
            self.wait()
            self._agree("remove", f"{sorted(doomed)} of {printable(self._folder)}")

            def work() -> str:
                if absent := doomed.difference(self.steps):
                    return str(min(absent))
                step_folder.remove(self._folder, doomed)
                return ""

            if absent := by_lead(work, together=jax.process_count() > 1):
                raise no_such_step(self._folder, int(absent), self.steps)

    def wait(self) -> None:
        """Block until the last write is done.

        Raises:
            FileAccessError: It has failed. Each failure is raised once.
        """
        with self._turn:
            if self._is_starting:
                raise ArgumentError(
                    "Checkpoints was called in the middle of its own save, as from a signal "
                    "handler. Let the handler set a flag, and save where the loop sees it."
                )
            if self._write is not None:
                by_each(self._raise_failure, together=jax.process_count() > 1)

    def _raise_failure(self) -> None:
        while write := self._write:  # A signal handler may start another while this one waits.
            failure = write.failure()
            if self._write is write:
                self._write = None
                if failure:
                    raise FileAccessError(failure)

    def close(self) -> None:
        """The same as `wait`. Leaving a `with` block calls it."""
        self.wait()

    @overload
    def load(
        self,
        like: Specs | None = None,
        *,
        step: SupportsIndex | None = None,
        min_step: SupportsIndex = 0,
        timeout: float | None = 0,
        **kw: Any,
    ) -> tuple[int, Params]: ...
    @overload
    def load(
        self,
        like: T,
        *,
        step: SupportsIndex | None = None,
        min_step: SupportsIndex = 0,
        timeout: float | None = 0,
        **kw: Any,
    ) -> tuple[int, T]: ...
    def load(
        self,
        like: PyTree = None,
        *,
        step: SupportsIndex | None = None,
        min_step: SupportsIndex = 0,
        timeout: float | None = 0,
        **kw: Any,
    ) -> tuple[int, Any]:
        """The newest whole step and its tree. It waits for this object's own write first.

        A step that is damaged, or is removed while it is read, is passed over with a notice.

        Args:
            like: As for `pt.load`.
            step: Load this step and no other.
            min_step: Take no step below this.
            timeout: Wait up to this many seconds for such a step. `None` waits for ever.
            **kw: The keywords of `pt.load`, such as `where`, `placement` and `build`.

        Returns:
            The pair `(step, tree)`, with the tree as `pt.load` gives it.

        Raises:
            MissingFileError: There is no step, or not `step`.
            WaitTimeoutError: There is none from `min_step` on.
            FileFormatError: All steps are damaged, or `step` is.
        """
        step = None if step is None else _integer("step", step)
        min_step = _integer("min_step", min_step)
        if step is not None and step < min_step:
            raise ArgumentError(
                f"Checkpoints.load: step={step} is below min_step={min_step}. Pass one of them."
            )
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise ArgumentError(
                f"Checkpoints.load: timeout is 0 or more seconds, or None to wait for ever, not "
                f"{shorten(repr(timeout))}."
            )
        if unknown := sorted(kw.keys() - _LOAD_KEYWORDS):
            raise ArgumentTypeError(
                f"Checkpoints.load has no argument {some(unknown)}. It takes like, step, min_step "
                f"and timeout, and pt.load's {', '.join(_LOAD_KEYWORDS)}."
            )
        write = self._write
        if write is not None and write.caller is threading.current_thread():
            self.wait()
        elif write is not None:
            write.failure()  # This only waits. A failure is raised in the thread that saved.
        search = Search(self._folder, step, min_step, timeout)
        found, loaded = search.run(Loader(like, **kw).load)
        check_same_file(loaded.tree, loaded.identity)
        if loaded.is_verified:
            self._retention.trust(found.version)
        return found.step, loaded.tree


def _means_success(error: BaseException) -> bool:
    """Whether a `with` block that ends with `error` looks to the user as if it went well."""
    if isinstance(error, SystemExit):
        return not error.code
    return isinstance(error, GeneratorExit)


def _integer(name: str, value: SupportsIndex, least: int = 0) -> int:
    if is_tracer(value):
        raise ArgumentTypeError(f"Checkpoints: {name} is a tracer. Save and load outside jit.")
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ArgumentTypeError(f"Checkpoints: {name} is one integer, not {shorten(repr(value))}.")
    if not least <= number < 2**63:
        or_none = ", or None" if least else ""
        raise ArgumentError(
            f"Checkpoints: {name} is from {least} to 2**63 - 1{or_none}, not {number}."
        )
    return number


def _score(value: ArrayLike) -> float:
    if is_tracer(value):
        raise ArgumentTypeError("Checkpoints: score is a tracer. Save outside jit.")
    if isinstance(value, (*ARRAYS, *NUMBERS)) and not np.shape(value):
        number: float = np.asarray(value).item()
        if type(number) in (int, float):
            return number
    raise ArgumentTypeError(
        f"Checkpoints: score is one real number, not {shorten(repr(value))}. Of several, take "
        "the mean."
    )
