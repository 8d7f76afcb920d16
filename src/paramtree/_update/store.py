"""`Store`: one current version of a tree, shared between threads."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentError, WaitTimeoutError
from paramtree._base.public import Public
from paramtree._base.tracing import tracing
from paramtree._base.unpicklable import Unpicklable
from paramtree._exec.flat import Flat
from paramtree._tree.flatten import flatten
from paramtree._update.clone import clone
from paramtree._update.versions import overwrite

T = TypeVar("T")


class _Version(Generic[T]):
    """A tree and its number. They are published as one object, so no thread sees half a write."""

    def __init__(self, number: int, tree: T) -> None:
        self.number = number
        self.tree = tree
        self._flat: Flat[T] | None = None

    def for_reader(self) -> T:
        """The same arrays in new containers, so that a reader's edits reach no one else."""
        if self._flat is None:  # Actors read a version many times, and flatten it only once.
            self._flat = flatten(self.tree)
        return self._flat.builder.build(self._flat.buffers, self._flat)


class Store(Unpicklable, Generic[T], metaclass=Public):
    """The latest version of a tree, for a learner that writes and actors that read.

    A write copies the tree and then publishes the copy whole, so the writer may donate its own
    afterwards. Readers never wait for the copy, and share its arrays: they must not donate them.

    Args:
        tree: Version 0. Every version has its type, dtypes and devices.

    Examples:
        >>> store = pt.Store({"w": 0.0})
        >>> store.write({"w": 1.0})
        1
        >>> version, tree = store.read(min_version=1, timeout=5)
    """

    _why_not = (
        "its locks work among the threads of one process, and a copy would never see a later "
        "write. Send store.read()[1], or let other processes follow pt.Checkpoints."
    )

    def __init__(self, tree: T) -> None:
        _check_outside_trace("Store")
        self._current = _Version(0, clone(tree))
        self._writing = threading.RLock()  # `update` holds it while it calls `write`.
        self._published = threading.Condition()

    @property
    def version(self) -> int:
        """The number of the current version."""
        return self._current.number

    def write(self, tree: PyTree) -> int:
        """Publish a copy of `tree`, and return its version."""
        _check_outside_trace("Store.write")
        with self._writing:
            old = self._current
            new = _Version(old.number + 1, overwrite(old.tree, tree, "Store.write"))
            with self._published:
                self._current = new
                self._published.notify_all()
            return new.number

    def update(self, fn: Callable[[T], PyTree]) -> int:
        """Publish `fn(current tree)` with no other write in between, and return its version.

        `fn` gets a copy, which it may donate.
        """
        with self._writing:
            old = self._current
            new = fn(clone(old.tree))
            if self._current is not old:
                raise ArgumentError(
                    "Store.update: fn wrote to the store, and its result would undo that write. "
                    "Let fn return the new tree instead."
                )
            return self.write(new)

    def read(self, *, min_version: int = 0, timeout: float | None = None) -> tuple[int, T]:
        """The current version and its tree. No array is copied.

        Args:
            min_version: Wait until the version is at least this.
            timeout: Raise `WaitTimeoutError` after this many seconds. `None` waits for ever.
        """
        _check_outside_trace("Store.read")
        with self._published:
            if not self._published.wait_for(lambda: self.version >= min_version, timeout):
                raise WaitTimeoutError(
                    f"Store.read: waited {timeout} s for version {min_version}, but the store is "
                    f"at {self.version}. Check that the writer runs, or raise timeout=."
                )
            current = self._current
        return current.number, current.for_reader()


def _check_outside_trace(what: str) -> None:
    if tracing():
        raise ArgumentError(
            f"{what} was called inside a JAX transform, where it would run only once, at trace "
            "time. Call it outside, and pass the tree as an argument or a result."
        )
