"""Writing an Orbax directory, at once or in the background."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from paramtree._base.errors import ArgumentError, FileAccessError
from paramtree._base.messages import printable
from paramtree._base.paths import nest
from paramtree._storage import atomic
from paramtree._storage.archive import Contents
from paramtree._storage.formats.orbax_read import (
    FILLER,
    OURS,
    UNFINISHED,
    add_manifest,
    import_orbax,
    plain_path,
    read,
)
from paramtree._storage.processes import by_lead, check_agreement, is_local


def write(target: Path, contents: Contents, checksum: bool) -> None:
    orbax, together = import_orbax(), jax.process_count() > 1
    target = Path(os.path.realpath(target))
    if UNFINISHED in target.name:
        raise ArgumentError(
            f"save: Orbax takes '{printable(target)}' for an unfinished checkpoint. Choose a name "
            f"without '{UNFINISHED}'."
        )
    arguments = _arguments(contents, together)

    def share(new: Path) -> None:
        with plain_path(new.parent) as parent, orbax.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(parent / new.name, args=arguments)

    finish = partial(_finish, contents, checksum=checksum)
    atomic.replace(target, finish, together=together, share=share)


def start(target: Path, contents: Contents, spawn: Callable[[Callable[[], None]], None]) -> None:
    """Bring a snapshot to the host, and leave the rest to a thread that `spawn` starts.

    The swap runs in that thread, since a lock belongs to one. Orbax must start in this one, since
    it uses collectives. So the swap hands over its new path, and waits to be told what to wait for.
    Whatever fails from then on fails in that thread.
    """
    target, together = Path(os.path.realpath(target)), jax.process_count() > 1
    arguments, finish = _arguments(contents, together), partial(_finish, contents, checksum=True)
    room: Future[str] = Future()
    writing: Future[ExitStack] = Future()

    def share(new: Path) -> None:
        room.set_result(new.relative_to(target.parent).as_posix())
        writing.result().close()

    def lead() -> None:
        try:
            # A step may have lost its marker, or be the user's files from a removed one.
            atomic.replace(target, finish, together=False, share=share, any_folder=True)
        except FileAccessError as error:
            if not room.done():
                room.set_exception(error)
            raise

    def follow() -> None:
        with atomic.unchanged_on_error(target):
            writing.result().close()

    cause = "the save was interrupted"
    try:
        spawn(lead if jax.process_index() == 0 else follow)
        try:
            writing.set_result(
                _begin(target.parent, by_lead(room.result, together=together), arguments)
            )
        except Exception as error:
            cause = str(error)
    finally:
        if not writing.done():
            writing.set_exception(OSError(cause))


def _begin(folder: Path, name: str, arguments: Any) -> ExitStack:
    """Start Orbax's write. Closing the result waits for it, and raises if it has failed."""
    orbax, new = import_orbax(), folder / name
    handlers = orbax.type_handlers
    registry = handlers.create_type_handler_registry(
        *((kind, handlers.get_type_handler(kind)) for kind in (jax.Array, int)),
        (np.ndarray, handlers.NumpyHandler(deepcopy_host_arrays=False)),  # They are copies already.
    )
    checkpointer = orbax.AsyncCheckpointer(
        orbax.PyTreeCheckpointHandler(type_handler_registry=registry),
        # Where a folder cannot be made in the background, Orbax's threads wait for it for minutes.
        async_options=orbax.options.AsyncOptions(create_directories_asynchronously=False),
        multiprocessing_options=orbax.options.MultiprocessingOptions(
            barrier_sync_key_prefix=new.parent.name
        ),
    )
    with ExitStack() as stack:
        parent = stack.enter_context(plain_path(new.parent))
        stack.enter_context(checkpointer).save(parent / new.name, args=arguments)
        return stack.pop_all()


def _arguments(contents: Contents, together: bool) -> Any:
    """The `args=` of a checkpointer's `save`."""
    if together:
        check_agreement(contents)
    arrays = {}
    for entry, leaf in zip(contents.entries.values(), contents.leaves, strict=True):
        if 0 not in entry.shape:  # Orbax refuses empty arrays. The manifest says all about them.
            raw = entry.encode(leaf)
            arrays[entry.name] = raw if is_by_shard(raw) else np.asarray(raw, entry.stored()[1])
    return import_orbax().args.PyTreeSave(nest(arrays) or FILLER, custom_metadata=OURS)


def is_by_shard(x: Any) -> bool:
    """Whether Orbax gets `x` as it lies on its devices."""
    spread = isinstance(x, jax.Array) and len(x.sharding.device_set) > 1
    return spread and not (jax.process_count() > 1 and is_local(x))


def _finish(contents: Contents, new: Path, *, checksum: bool) -> None:
    add_manifest(new, contents, checksum=checksum)
    if read(new).entries != contents.entries:
        raise OSError("what was written does not read back")
