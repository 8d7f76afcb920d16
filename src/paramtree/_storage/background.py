"""A write in a thread of its own."""

import concurrent.futures.thread
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from paramtree._base.messages import notice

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
