"""Replacing or removing a file or a directory: one saver at a time, and never by halves."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from paramtree._base.errors import FileAccessError
from paramtree._base.messages import printable, shorten
from paramtree._storage.processes import by_lead

# Every checkpoint directory has this file, and every save writes it anew.
MARKER = "_METADATA"
# The names that Orbax writes there. Any other is the user's, and is never removed.
_OWN_FILES = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|_strings\.json|array_metadatas|commit_success\.txt|d"
    r"|manifest\.ocdbt|ocdbt\.process_.*"
)
_LOCK = "lock"  # The name of the lock file.
_LOCK_TRIES = 1000
_NOTE_SECONDS = 5  # How long to wait for a lock before asking whether it may be a stale one.

if TYPE_CHECKING:
    from filelock import BaseFileLock


def replace(
    target: Path,
    finish: Callable[[Path], None],
    *,
    together: bool,
    share: Callable[[Path], None] | None = None,
    any_folder: bool = False,
    owner: Path | None = None,
) -> None:
    """Write to a new path, and put that in the place of `target` if all goes well.

    Args:
        target: The file or directory to replace.
        finish: Completes the new path, and raises unless it opens. One process runs it.
        together: All processes are in this call, and wait for each other.
        share: For a directory: writes to the new path before `finish`. Each process runs it.
        any_folder: The old directory need not be a checkpoint.
        owner: For a shard, its index file. The shard takes that file's lock and permissions.
    """
    owner = owner or target
    is_directory = share is not None
    with ExitStack() as held:

        def prepare() -> str:
            with unchanged_on_error(target):
                held.enter_context(take_turn(owner))
                problem = _obstacle(target, any_folder) if is_directory else ""
                if problem:
                    raise FileAccessError(
                        f"Cannot save '{printable(target)}': {problem}. It is unchanged. Name a "
                        "new directory, or a file that ends in .safetensors."
                    )
                return _make_workroom(owner).name

        def swap() -> None:
            with unchanged_on_error(target), held:
                finish(new)
                _flush_all(new)
                if is_directory:
                    _swap_directory(new, target)
                else:
                    _swap_file(new, target, owner)
                with suppress(OSError):  # Not every system can open a directory.
                    _flush(target.parent)

        workroom = by_lead(prepare, together=together)
        new = _stage(owner) / workroom / "new"
        if share is not None:
            with unchanged_on_error(target):
                share(new)
        by_lead(swap, together=together)


def remove(target: Path) -> None:
    """Make `target` vanish in one step. Of a directory, the user's files stay."""
    with take_turn(target):
        if target.is_symlink() or not target.is_dir():
            target.unlink(missing_ok=True)
            return
        if problem := _obstacle(target, any_folder=True):
            raise OSError(problem)
        trash = _make_workroom(target)
        if all(_OWN_FILES.fullmatch(name) for name in os.listdir(target)):
            os.rename(target, trash / "old")
        else:
            empty = trash / "new"
            empty.mkdir()
            _swap_directory(empty, target)


def settle(target: Path) -> None:
    """Clear what a killed save left beside `target`, and finish or undo its swap."""
    with take_turn(target):
        old = _previous(target)
        if old.is_dir() and target.exists():
            _retire(old, target, _make_workroom(target), "the new checkpoint is in place")
        elif old.is_dir():
            os.rename(old, target)


@contextmanager
def take_turn(target: Path) -> Iterator[None]:
    """Wait until no thread or process saves to `target`, and keep the others waiting."""
    import filelock

    stage = _stage(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(stage / _LOCK, poll_interval=0.01, is_singleton=True)
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            _acquire(lock)
            break
        except (FileNotFoundError, FileExistsError):
            # The saver before us removes the stage as it leaves, perhaps while we enter.
            if not tries_left:
                raise
    # This thread has the turn already: it writes a shard of an index, or a signal handler saves in
    # the middle of a save. Clearing the stage would destroy the outer save's work.
    if lock.lock_counter > 1:
        try:
            yield
        finally:
            lock.release()
        return
    try:
        _clear(stage)  # What a killed save left.
        yield
    finally:
        _clear(stage)
        with suppress(OSError):
            os.unlink(stage / _LOCK)
        lock.release()
        with suppress(OSError):  # The next saver may be in it already.
            stage.rmdir()


def _acquire(lock: "BaseFileLock") -> None:
    """Wait for `lock`, unless it may be one that a killed process has left.

    Where the file system has no `flock`, the lock file holds its owner's name, and stays after a
    kill. With `flock` the file is empty, and the system releases the lock.
    """
    while True:
        with suppress(TimeoutError):
            lock.acquire(timeout=_NOTE_SECONDS)
            return
        if os.path.getsize(lock.lock_file):
            error = FileAccessError(
                f"'{printable(lock.lock_file)}' is held by another save, or by one that was "
                "killed: this file system has no flock to tell which.\nIf no other job saves "
                "there, remove that file, and start again."
            )
            error.errno = errno.ENOLCK
            raise error


def current_path(target: Path) -> Path:
    """`target`, or its old directory in the moment between the two renames of a swap."""
    if os.path.exists(target):
        return target
    old = _previous(target)
    return old if os.path.isdir(old) else target


def target_name(name: str) -> str:
    """`name`, or for the old directory of a swap, the name that it had before."""
    found = re.fullmatch(r"\.(.+)\.previous", name)
    return found[1] if found else name


def saved_beside(name: str) -> str:
    """The target whose save keeps something called `name` beside it, or an empty string."""
    found = re.fullmatch(r"\.(.+)\.(previous|saving-0)", name)
    return found[1] if found else ""


def version(path: Path) -> Hashable:
    """A value that changes whenever a save replaces `path`, and that no other path has."""
    try:
        found = os.stat(path / MARKER if os.path.isdir(path) else path)
    except (OSError, ValueError):
        return path, os.path.exists(path)
    return path.name, found.st_dev, found.st_ino, found.st_mtime_ns, found.st_size


def _stage(target: Path) -> Path:
    """The hidden folder beside `target` that holds its lock and its unfinished saves."""
    # The name is the same in every release, so that each save clears away what a killed one left.
    return target.parent / f".{target.name}.saving-0"


def _previous(target: Path) -> Path:
    real = Path(os.path.realpath(target))
    return real.parent / f".{real.name}.previous"


def _clear(stage: Path) -> None:
    with suppress(OSError):
        for entry in stage.iterdir():
            if entry.name != _LOCK:
                shutil.rmtree(entry, ignore_errors=True)


def _make_workroom(target: Path) -> Path:
    """A folder that only this user can enter, since the target may be private."""
    room = _stage(target) / uuid.uuid4().hex
    room.mkdir(0o700)
    return room


@contextmanager
def unchanged_on_error(target: object) -> Iterator[None]:
    """Turn any error into one that says that `target` is unchanged.

    Code that fails after it has changed `target` must raise a `FileAccessError` of its own.
    """
    try:
        with out_of_memory(target):
            yield
    except FileAccessError:
        raise
    except Exception as error:
        raise FileAccessError(
            f"Cannot save '{printable(target)}': {shorten(error, 400)}\n"
            "What was there before is unchanged. Check the free space, the permissions and the "
            "name."
        ) from error


@contextmanager
def out_of_memory(target: object) -> Iterator[None]:
    """Give our error where the host or a device has no room for what a save needs."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        # XLA has one error class for all failures, and gives the status only in the text.
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise FileAccessError(
            f"Cannot save '{printable(target)}': there is not enough memory "
            f"({shorten(str(error) or 'on the host', 200)}).\nWhat was there before is unchanged. "
            "Less is needed for shards: give pt.save a name that ends in .safetensors.index.json "
            "and a small max_shard_bytes=, or give Checkpoints sharded=True."
        ) from None


def _obstacle(target: Path, any_folder: bool) -> str:
    """Why the directory `target` cannot be replaced, or an empty string."""
    if not target.exists():
        return ""
    if not (target.is_dir() and (any_folder or _is_checkpoint_or_empty(target))):
        return "it exists and is no checkpoint, and saving would replace it"
    if _would_remove_working_directory(target):
        return "saving would remove the working directory"
    if not os.access(target, os.W_OK):
        return "it is read-only"
    return ""


def _is_checkpoint_or_empty(folder: Path) -> bool:
    return (folder / MARKER).is_file() or not any(folder.iterdir())


def _would_remove_working_directory(target: Path) -> bool:
    try:
        names = Path.cwd().relative_to(target).parts
    except (FileNotFoundError, ValueError):  # The working directory is gone, or is elsewhere.
        return False
    # A folder of the user's is moved into the new directory, and so lives on.
    return not names or _OWN_FILES.fullmatch(names[0]) is not None


def _swap_file(new: Path, target: Path, owner: Path) -> None:
    if owner.exists():
        _inherit_access(new, owner)
    else:
        # The safetensors library makes its file private. An ordinary new file shows which mode the
        # umask gives, and the result gets that.
        usual = new.with_name("usual")
        usual.touch()
        _copy_mode(usual, new)
    os.replace(new, target)


def _swap_directory(new: Path, target: Path) -> None:
    # No portable call exchanges two directories. Between the renames, `load` finds `old`.
    old = _previous(target)
    if target.exists():
        _retire(old, target, new.parent, "it is unchanged")
        os.rename(target, old)
    try:
        if old.exists():
            _inherit_access(new, old)
        os.rename(new, target)
    except OSError as error:
        with suppress(OSError):
            os.rename(old, target)
        if not old.exists():
            raise
        raise FileAccessError(
            f"Cannot save '{printable(target)}': {shorten(error, 400)}\n"
            f"What was there before is now in '{printable(old)}'. Rename that back."
        ) from error
    _retire(old, target, new.parent, "the new checkpoint is in place")


def _retire(old: Path, target: Path, trash: Path, outcome: str) -> None:
    """Move the user's files from `old` to `target`, and then `old` out of the way."""
    if not old.exists():
        return
    try:
        for name in os.listdir(old):
            if not _OWN_FILES.fullmatch(name):
                _move_over(old / name, target / name)
        # Renamed first, so that a half-removed directory never passes for the previous one.
        os.rename(old, trash / uuid.uuid4().hex)
    except OSError as error:
        raise FileAccessError(
            f"Saving '{printable(target)}': {outcome}, but some of your files are stuck in "
            f"'{printable(old)}' ({shorten(error, 400)}).\n"
            "Move what you need out of that folder, remove it, and save again."
        ) from error


def _move_over(source: Path, destination: Path) -> None:
    while os.path.lexists(destination):  # Written since a save was killed. Both are kept.
        destination = destination.with_name(destination.name + ".previous")
    mode = source.lstat().st_mode
    # Moving a folder rewrites its entry "..", so the folder must be writable meanwhile.
    locked = stat.S_ISDIR(mode) and not os.access(source, os.W_OK)
    if locked:
        source.chmod(stat.S_IMODE(mode) | stat.S_IWUSR)
    os.rename(source, destination)
    if locked:
        destination.chmod(stat.S_IMODE(mode))


def _inherit_access(new: Path, old: Path) -> None:
    group = old.stat().st_gid
    if group != new.stat().st_gid:
        with suppress(OSError):  # Only a member of the group may give it a file.
            os.chown(new, -1, group)
    _copy_mode(old, new)


def _copy_mode(model: Path, new: Path) -> None:
    """Some shares refuse every `chmod`. That fails a save only if it would let others in."""
    wanted = stat.S_IMODE(model.stat().st_mode)
    found = stat.S_IMODE(new.stat().st_mode)
    if wanted == found:
        return
    lets_others_in = found & ~wanted & (stat.S_IRWXG | stat.S_IRWXO)
    try:
        os.chmod(new, wanted)
    except OSError:
        if lets_others_in:
            raise


def _flush_all(new: Path) -> None:
    if new.is_file():
        _flush(new)
        return
    for file in filter(Path.is_file, new.rglob("*")):
        _flush(file)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
