"""A write in a thread of its own."""

import threading
from collections.abc import Callable

from paramtree._base.messages import notice


class Write:
    """Runs `work` at once. The program does not end before it has."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._failure, self._done = "", threading.Event()
        # No pool: that refuses work once the main thread has ended, while a learner's may run on.
        threading.Thread(target=self._run, name="paramtree-save", daemon=False).start()

    def _run(self) -> None:
        try:
            assert self._work is not None
            self._work()
        except Exception as error:
            # Only the text is kept, since a traceback would keep the snapshot in memory.
            self._failure = str(error) or repr(error)
            # The next call may be hours away, or never come.
            notice(self._failure)
        finally:
            self._work = None
            self._done.set()

    def failure(self) -> str:
        """Wait for the end, and say what went wrong, if anything did."""
        self._done.wait()
        return self._failure
