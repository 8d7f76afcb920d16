"""Writing an Orbax directory, at once or in the background.

`CheckpointManager` is not used: it refuses a repeated step, or deletes the old one before the new
one is whole.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeGuard

import jax
import numpy as np

from paramtree._base.arrays import AnyArray, Array
from paramtree._base.errors import ArgumentError, FileAccessError
from paramtree._base.messages import printable
from paramtree._base.paths import nest, path_order
from paramtree._storage import atomic, transfer
from paramtree._storage.archive import as_bytes
from paramtree._storage.formats.orbax_read import (
    FILLER,
    OURS,
    UNFINISHED,
    add_manifest,
    import_orbax,
    plain_path,
    read,
    stored_name,
)
from paramtree._storage.manifest import Contents
from paramtree._storage.plan import Plan
from paramtree._storage.processes import by_lead, check_agreement, is_local


def named(plan: Plan) -> Plan:
    """`plan` with the names that Orbax gets for its leaves."""
    # This raises unless the paths make a tree. The names that a `Conversion` gives need not.
    path_order(list(plan.entries), "save")
    plan = plan.named(stored_name)
    plan.check_names()
    return plan


def write(target: Path, contents: Contents, *, checksum: bool) -> None:
    write_staged(target, stage(contents, [False] * len(contents.leaves)), checksum=checksum)


def write_staged(
    target: Path, contents: Contents, *, checksum: bool, any_folder: bool = False
) -> None:
    orbax = import_orbax()
    target = Path(os.path.realpath(target))
    if UNFINISHED in target.name:
        raise ArgumentError(
            f"save: Orbax takes '{printable(target)}' for an unfinished checkpoint. Choose a name "
            f"without '{UNFINISHED}'."
        )
    arguments = _arguments(contents)

    def share(new: Path) -> None:
        with plain_path(new.parent) as parent, orbax.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(parent / new.name, args=arguments)

    finish = partial(_finish, contents, checksum=checksum)
    together = jax.process_count() > 1
    atomic.replace(target, finish, together=together, share=share, any_folder=any_folder)


def start(target: Path, contents: Contents, spawn: Callable[[Callable[[], None]], None]) -> None:
    """Bring what `stage` gave to the host, and leave the rest to a thread that `spawn` starts.

    The background thread takes the lock and swaps the directories, since a lock belongs to one
    thread. But Orbax must start in the calling thread, since it runs collectives. So the two meet
    twice. The background thread sends the path to write to, through `room`. The caller starts Orbax
    there, and sends the running write back through `writing`. Any later failure is raised in the
    background thread.
    """
    target = Path(os.path.realpath(target))
    arguments = _arguments(contents)
    finish = partial(_finish, contents, checksum=True)
    room: Future[str] = Future()
    writing: Future[ExitStack] = Future()

    def share(new: Path) -> None:
        room.set_result(new.relative_to(target.parent).as_posix())
        writing.result().close()

    def lead() -> None:
        try:
            # The old folder need not be a checkpoint: it may have lost its marker, or hold only the
            # user's files from a step that was removed.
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
            new = by_lead(room.result, together=jax.process_count() > 1)
            writing.set_result(_begin(target.parent / new, arguments))
        except Exception as error:
            cause = str(error)
    finally:
        if not writing.done():
            writing.set_exception(OSError(cause))


def _begin(new: Path, arguments: object) -> ExitStack:
    """Start Orbax's write. Closing the result waits for it, and raises if it has failed."""
    orbax = import_orbax()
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


def stage(contents: Contents, copies: Sequence[bool]) -> Contents:
    """Turn the leaves into the arrays that are stored. Those on several devices stay there.

    `copies` says for each leaf whether its owner may change it before the write ends.
    """
    if jax.process_count() > 1:
        check_agreement(contents)
    entries = list(contents.entries.values())
    leaves = list(contents.leaves)
    on_host = []
    for i, (entry, leaf) in enumerate(zip(entries, contents.leaves, strict=True)):
        if _is_by_shard(leaf) and (entry.is_native or entry.key_impl):
            leaves[i] = transfer.detach(leaf, copy=copies[i])
        else:
            on_host.append(i)
    fetched = transfer.fetch_all([leaves[i] for i in on_host], [copies[i] for i in on_host])
    for i, array in zip(on_host, fetched, strict=True):
        shape, dtype = entries[i].stored()
        leaves[i] = as_bytes(array).view(dtype).reshape(shape)
    return contents._replace(leaves=leaves)


def _is_by_shard(x: AnyArray) -> TypeGuard[Array]:
    """Whether Orbax can write `x` shard by shard. With several processes it must be global."""
    if not isinstance(x, jax.Array) or len(x.sharding.device_set) == 1:
        return False
    return jax.process_count() == 1 or not is_local(x)


def _arguments(contents: Contents) -> object:
    """The `args=` of a checkpointer's `save`."""
    rows = zip(contents.entries.values(), contents.leaves, strict=True)
    # Orbax refuses empty arrays. The manifest says all about them.
    arrays = {entry.name: leaf for entry, leaf in rows if 0 not in entry.shape}
    return import_orbax().args.PyTreeSave(nest(arrays) or FILLER, custom_metadata=OURS)


def _finish(contents: Contents, new: Path, *, checksum: bool) -> None:
    add_manifest(new, contents, checksum=checksum)
    if read(new).entries != contents.entries:
        raise OSError("what was written does not read back")
