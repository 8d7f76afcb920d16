"""A write in a thread of its own."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from paramtree._base.messages import notice


class Write:
    """One write. It is made and started by the thread that called `save`, its `caller`."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.caller = threading.current_thread()
        self._process = os.getpid()
        # `work` holds the snapshot. The thread pops it, so that the memory is freed with the write.
        self._work = [work]
        self._failure: Future[str] = Future()

    def start(self) -> None:
        threading.Thread(target=self._run, name="paramtree-save", daemon=False).start()

    def _run(self) -> None:
        if not self._failure.set_running_or_notify_cancel():
            return
        failure = ""
        try:
            self._work.pop()()
        except Exception as error:
            failure = str(error) or repr(error)
            _drop_tracebacks(error)
            # The call that will raise for this failure may be hours away.
            notice(failure)
        finally:
            self._failure.set_result(failure)

    def failure(self) -> str:
        """Wait for the end, and say what went wrong, if anything did."""
        # A forked child has no copy of the thread, and would wait for ever.
        has_thread = os.getpid() == self._process and not self._failure.cancelled()
        return self._failure.result() if has_thread else ""

    def abandon(self) -> None:
        """Keep the work from beginning, or else wait for it."""
        self._failure.cancel()
        self.failure()


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the snapshot, in cycles that would last until the next full collection."""
    while error is not None:
        error = error.with_traceback(None).__context__
