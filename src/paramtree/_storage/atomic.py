"""Replacing a file or a directory so that a kill or a full disk leaves the old one whole."""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from paramtree._tree.errors import FileAccessError, ParamtreeError, printable, shorten


def previous(target: Path) -> Path:
    """Where the old directory stands for the moment in which it is swapped for the new one."""
    return target.with_name(f".{target.name}.previous")


@contextmanager
def replacing(
    target: Path, *, together: bool = False, lead: bool = True, own: str = ""
) -> Iterator[Path]:
    """A path to write to, which becomes `target` if the block ends well.

    Args:
        target: The file or directory to replace.
        together: All processes are in this call, and wait for each other.
        lead: This is the process that moves and removes things.
        own: A regex for the names in an old directory that are ours to remove. The rest are kept.
    """
    # A fixed name, so that each save clears away what a killed one left.
    stage = target.with_name(f".{target.name}.saving-{0 if together else jax.process_index()}")
    new = stage / ("new" if together else uuid.uuid4().hex)
    try:
        if lead:
            shutil.rmtree(stage, ignore_errors=True)
            stage.mkdir(parents=True, exist_ok=True)
        _wait(together, "staged")
        yield new
        if lead:
            if new.is_dir():
                _swap_directory(new, target, own)
            else:
                _swap_file(new, target)
            with suppress(OSError):  # Not every system can open a directory.
                _flush(target.parent)
    except ParamtreeError:
        raise
    except Exception as error:
        raise FileAccessError(
            f"Cannot save '{printable(target)}': {shorten(error, 400)}\n"
            "What was there before is unchanged. Check the free space and the permissions."
        ) from error
    finally:
        if lead:
            shutil.rmtree(stage, ignore_errors=True)
    _wait(together, "saved")


def _swap_file(new: Path, target: Path) -> None:
    _flush(new)
    # The writer's temporary file is private. The staging directory shows what the umask allows.
    mode = target.stat().st_mode if target.exists() else new.parent.stat().st_mode & 0o666
    new.chmod(stat.S_IMODE(mode))
    os.replace(new, target)


def _swap_directory(new: Path, target: Path, own: str) -> None:
    # No portable call exchanges two directories. Between the renames, `load` finds `old`.
    old = previous(target)

    def retire() -> None:
        if not old.exists():
            return
        for name in os.listdir(old):
            if not re.fullmatch(own, name) and not os.path.lexists(target / name):
                os.rename(old / name, target / name)
        # Moved away first, so that a half-removed directory never passes for the previous one.
        os.rename(old, new.with_name(uuid.uuid4().hex))

    if target.exists():
        retire()
        os.rename(target, old)
    try:
        os.rename(new, target)
    except OSError:
        if old.exists():
            os.rename(old, target)
        raise
    retire()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _wait(together: bool, name: str) -> None:
    if together:
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices(f"paramtree {name}")
