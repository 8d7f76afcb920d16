"""`Checkpoints`: the numbered steps of a run, written in the background."""

import concurrent.futures.thread
import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self, SupportsIndex, TypeVar, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import ARRAYS, NUMBERS, PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError, FileAccessError
from paramtree._base.messages import notice, printable, shorten, some
from paramtree._base.tracing import is_tracer
from paramtree._storage import places, step_folder
from paramtree._storage.formats import orbax_write, safetensors
from paramtree._storage.formats.orbax_read import import_orbax
from paramtree._storage.loading import Loader, Specs
from paramtree._storage.places import PathLike, Place, full_path, on_disk
from paramtree._storage.processes import by_each, by_lead, check_same_file
from paramtree._storage.saving import contents_of, snapshot
from paramtree._storage.step_folder import Retention, Search, by_score, no_such_step
from paramtree._tree.inventory import Inventory
from paramtree._tree.params import Params

T = TypeVar("T")


_LOAD_KEYWORDS = ("where", "scope", "placement", "strict", "via", "build", "dtype")


class Checkpoints:
    """The numbered steps of a run, in one directory. Creating one changes nothing on disk.

    With several processes, each of them calls `save`, `remove`, `wait`, `close` and `load`.

    Args:
        directory: Where the steps are: a path, or a URL such as `s3://bucket/run`. Other files in
            it are never touched.
        keep: How many of the newest steps stay. `None` keeps all. The newest step that holds no
            NaN stays too, or else the newest with NaN in the fewest leaves.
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
        self._folder, self._sharded = full_path(directory, "Checkpoints"), bool(sharded)
        self._retention = Retention(
            keep=None if keep is None else _integer("keep", keep, least=1),
            every=None if keep_every is None else _integer("keep_every", keep_every, least=1),
            best=_integer("keep_best", keep_best),
        )
        if sharded:
            on_disk(self._folder, "Checkpoints")
            import_orbax()  # A missing extra raises now, and not hours into the run.
        self._write: Write | None = None
        # Reentrant, since a signal handler may call in while the same thread waits.
        self._turn, self._is_starting = threading.RLock(), False

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self._options().items())
        return f"Checkpoints({str(self._folder)!r}, {options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._options()), (str(self._folder),)

    def _options(self) -> dict[str, Any]:
        keep, every, best = self._retention.keep, self._retention.every, self._retention.best
        return {"keep": keep, "keep_every": every, "keep_best": best, "sharded": self._sharded}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif write := self._write:
            # The error at hand goes first, and the other processes may not be here to answer.
            write.failure()

    @property
    def steps(self) -> list[int]:
        """The finished steps, rising. It waits for this object's own write first."""
        self._let_write_end()
        return list(step_folder.list_steps(self._folder))

    @property
    def best(self) -> int | None:
        """The step with the highest score, or `None` where no step has one. It waits like `steps`.

        Of equal scores the earlier step wins, and NaN is never best.
        """
        self._let_write_end()
        return next(iter(by_score(self._retention.read_scores(self._folder))), None)

    def _let_write_end(self) -> None:
        # A write that is starting may wait for the very thread that a signal handler has stopped.
        if (write := self._write) and not self._is_starting:
            write.failure()

    def path(self, step: SupportsIndex | None = None) -> Path | Any:
        """The file or directory of a finished step, by default the newest. A URL is a `str`."""
        self._let_write_end()
        steps = step_folder.list_steps(self._folder)
        wanted = max(steps, default=0) if step is None else _integer("step", step)
        if wanted not in steps:
            raise no_such_step(self._folder, wanted, list(steps))
        return path if isinstance(path := steps[wanted], Path) else str(path)

    def save(
        self,
        step: SupportsIndex,
        tree: PyTree,
        *,
        metadata: Mapping[str, Any] | None = None,
        score: ArrayLike | None = None,
    ) -> None:
        """Wait for the last write, take a snapshot of `tree`, and write that in the background.

        Afterwards the caller may donate or change anything. Once the step is whole, those that
        are not kept are removed.

        Args:
            step: An integer from 0. Saving the newest step again replaces it.
            tree: Any pytree, as for `pt.save`.
            metadata: A JSON object, which `pt.metadata(checkpoints.path(step))` reads.
            score: One real number, of which more is better. It is stored with the step. For a
                loss, pass its negative. Without one, a step that is saved again keeps its score.

        Raises:
            ArgumentError: The directory has a higher step. To go back, `remove` that first.
            FileAccessError: The last write has failed. This step is then not saved either.
        """
        step, number = _integer("step", step), None if score is None else _score(score)
        with self._turn:
            self.wait()
            self._is_starting = True
            try:
                # Orbax cannot write once the main thread has ended. Such a step is a file.
                with pools_open() if self._sharded else nullcontext(False) as sharded:
                    self._start(step, tree, metadata, number, sharded)
            except BaseException:
                # The caller hears of this now, so it must not fail the save that follows a Ctrl-C.
                write, self._write = self._write, None
                if write is not None:
                    write.abandon()
                raise
            finally:
                self._is_starting = False

    def _start(
        self, step: int, tree: PyTree, metadata: Any, score: float | None, sharded: bool
    ) -> None:
        target, is_lead = (
            step_folder.path_of(self._folder, step, sharded=sharded),
            jax.process_index() == 0,
        )
        inventory = Inventory(tree, "save")
        contents = contents_of(inventory, metadata, single=not sharded)
        self._agree(
            "save",
            printable(target) if score is None else f"{printable(target)} with the score {score}",
        )
        before = self._prepare(step)
        contents, count_nan = snapshot(contents, inventory.flat.layout, sharded)
        record = partial(self._retention.new_record, step, before.get(step))
        contents = contents._replace(step=lambda: record(count_nan(), score))

        def spawn(write: Callable[[], None]) -> None:
            def work() -> None:
                write()
                if is_lead:
                    kept = self._retention.kept(step_folder.list_steps(self._folder), list(before))
                    step_folder.prune(target, step, kept)

            self._write = Write(work)
            self._write.start()

        if sharded:
            orbax_write.start(on_disk(target, "Checkpoints"), contents, spawn)
            return
        data = safetensors.gather_bytes(contents, together=jax.process_count() > 1)
        finish = partial(safetensors.write_new, data, for_torch=False, checksum=True)
        write = partial(places.replace_file, target, finish, together=False)
        spawn(write if is_lead else lambda: None)

    def _agree(self, what: str, subject: str) -> None:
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
            higher = (n for n in steps if n > step and not self._retention.is_passed_over(steps[n]))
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
                by_each(self._outcome, together=jax.process_count() > 1)

    def _outcome(self) -> str:
        while write := self._write:  # A signal handler may start another while this one waits.
            failure = write.failure()
            if self._write is write:
                self._write = None
                if failure:
                    raise FileAccessError(failure)
        return ""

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
        if (write := self._write) and write.caller is threading.current_thread():
            self.wait()
        elif write:
            write.failure()  # A failure is for the thread that saved to hear of.
        search = Search(self._folder, step, min_step, timeout, self._retention.pass_over)
        step, (tree, identity) = search.run(Loader(like, **kw).load)
        check_same_file(tree, identity)
        return step, tree


def _integer(name: str, value: Any, least: int = 0) -> int:
    if is_tracer(value):
        raise ArgumentTypeError(f"Checkpoints: {name} is a tracer. Save and load outside jit.")
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentTypeError(f"Checkpoints: {name} is one integer, not {shorten(repr(value))}.")
    if not least <= number < 2**63:
        none = ", or None" if least else ""
        raise ArgumentError(
            f"Checkpoints: {name} is from {least} to 2**63 - 1{none}, not {number}."
        )
    return number


def _score(value: Any) -> float:
    if is_tracer(value):
        raise ArgumentTypeError("Checkpoints: score is a tracer. Save outside jit.")
    is_scalar = isinstance(value, (*ARRAYS, *NUMBERS)) and not np.shape(value)
    number: float = np.asarray(value).item() if is_scalar else value
    if type(number) not in (int, float):
        raise ArgumentTypeError(
            f"Checkpoints: score is one real number, not {shorten(repr(value))}. Of several, take "
            "the mean."
        )
    return number


# A write in a thread of its own.

_NAME = "paramtree-save"
_starting, _pools_are_closed = threading.RLock(), threading.Event()


class Write:
    """Work that the program does not end before, once it is started."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.caller, self._process = threading.current_thread(), os.getpid()
        self._work, self._failure = [work], concurrent.futures.Future[str]()

    def start(self) -> None:
        if not self.caller.is_alive():  # An atexit handler. Python has joined its threads by then.
            self._run()
            return
        # No pool: that refuses work once the main thread has ended, while a learner's may run on.
        threading.Thread(target=self._run, name=_NAME, daemon=False).start()

    def _run(self) -> None:
        if not self._failure.set_running_or_notify_cancel():
            return
        failure = ""
        try:
            self._work.pop()()
        except Exception as error:
            failure = str(error) or repr(error)
            _drop_tracebacks(error)
            # The next call may be hours away, or never come.
            notice(failure)
        finally:
            self._failure.set_result(failure)

    def failure(self) -> str:
        """Wait for the end, and say what went wrong, if anything did."""
        has_thread = os.getpid() == self._process and not self._failure.cancelled()
        return self._failure.result() if has_thread else ""

    def abandon(self) -> None:
        """Keep the work from beginning, or else wait for it."""
        self._failure.cancel()
        self.failure()


@contextmanager
def pools_open() -> Iterator[bool]:
    """Whether a write that starts in this block can use thread pools to its end, as Orbax does."""
    with _starting:
        yield threading.main_thread().is_alive() and not _pools_are_closed.is_set()


def _finish_writes() -> None:
    with _starting:
        _pools_are_closed.set()
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()


# Python closes all pools as the main thread ends, in a hook of this kind. `atexit` comes too late.
# The hooks run last to first, and that of the pools was added as their module was imported.
with suppress(RuntimeError):  # The main thread has ended already.
    threading._register_atexit(_finish_writes)  # type: ignore[attr-defined]


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the snapshot, in cycles that would last until the next full collection."""
    while error is not None:
        error = error.with_traceback(None).__context__
