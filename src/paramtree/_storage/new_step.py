"""Writing one step of `Checkpoints` in either format, at once or in the background."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import AnyArray, Array, PyTree, blocks
from paramtree._base.dtypes import DType, is_floating
from paramtree._base.offload import to_device_memory
from paramtree._storage import places
from paramtree._storage.formats import orbax_write, safetensors
from paramtree._storage.manifest import Contents, Manifest, StepRecord, Sums
from paramtree._storage.metadata import copy_metadata
from paramtree._storage.places import Place, on_disk
from paramtree._storage.plan import plan_of
from paramtree._tree.inventory import Inventory

# It takes the manifest of what has been written, and the paths of the leaves that are not finite.
MakeRecord = Callable[[Manifest, Sequence[str]], StepRecord]


class NewStep:
    """A step to write. Creating it checks that the tree can be saved. Each process has its own."""

    def __init__(self, target: Place, tree: PyTree, metadata: object, *, sharded: bool) -> None:
        self._target = target
        self._sharded = sharded
        self._together = jax.process_count() > 1
        self._metadata = copy_metadata(metadata)
        inventory = Inventory(tree, "save")
        plan = plan_of(inventory)
        self._plan = orbax_write.named(plan) if sharded else safetensors.named(plan)
        self._layout = inventory.flat.layout

    def write(self, make_record: MakeRecord) -> None:
        contents = self._stage(make_record, [False] * len(self._layout.paths))
        if self._sharded:
            # The old folder need not be a checkpoint: it may have lost its marker, or hold only the
            # user's files from a step that was removed.
            folder = on_disk(self._target, "Checkpoints")
            orbax_write.write_staged(folder, contents, checksum=True, any_folder=True)
        else:
            _write_file(self._target, contents, together=self._together)

    def start(self, make_record: MakeRecord, spawn: Callable[[Callable[[], None]], None]) -> None:
        """Take a snapshot, and give the rest of the work to `spawn`."""
        # A leaf that is cut out of a packed buffer is a copy already.
        groups = self._layout.groups
        copies = [len(groups[place.buffer]) == 1 for place in self._layout.places]
        contents = self._stage(make_record, copies)
        if self._sharded:
            orbax_write.start(on_disk(self._target, "Checkpoints"), contents, spawn)
        elif jax.process_index() == 0:
            spawn(partial(_write_file, self._target, contents, together=False))
        else:
            spawn(lambda: None)

    def _stage(self, make_record: MakeRecord, copies: Sequence[bool]) -> Contents:
        contents = _with_weak_types(self._plan.contents(self._metadata))
        if self._sharded:
            contents = orbax_write.stage(contents, copies)
        else:
            contents = safetensors.gather_bytes(contents, copies, together=self._together)
        # For a file, only the first process has leaves, so this zip cannot be strict.
        rows = zip(contents.entries.items(), contents.leaves, strict=False)
        witnesses = {
            path: _witness(leaf, entry.dtype)
            for (path, entry), leaf in rows
            if is_floating(entry.dtype)
        }
        manifest = Manifest(list(contents.entries.items()), extras=contents.extras)

        def record(sums: Sums) -> StepRecord:
            nonfinite = [path for path, x in witnesses.items() if not _is_finite(x)]
            return make_record(manifest._replace(sums=sums), nonfinite)

        return contents._replace(step=record)


def _write_file(target: Place, contents: Contents, *, together: bool) -> None:
    finish = partial(safetensors.write_new, contents, safetensors.Options())
    places.replace_file(target, finish, together=together)


def _with_weak_types(contents: Contents) -> Contents:
    """A weak leaf that came back strong would change the dtypes that the run computes in."""
    entries = {
        path: entry._replace(weak=bool(getattr(leaf, "weak_type", False)))
        for (path, entry), leaf in zip(contents.entries.items(), contents.leaves, strict=True)
    }
    return contents._replace(entries=entries)


def _witness(stored: AnyArray, dtype: DType) -> AnyArray:
    """An array that is finite if the leaf is, and that the writing thread can read alone."""
    if isinstance(stored, np.ndarray):
        return stored.reshape(-1).view(dtype)
    # The host of one process may never see the whole of a split leaf, so its devices test it.
    verdict: Array = _zero_if_finite(to_device_memory(stored))
    return verdict


@jax.jit
def _zero_if_finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x).all(), 0, jnp.nan)


def _is_finite(x: AnyArray) -> bool:
    return all(np.isfinite(block).all() for block in blocks(np.asarray(x)))
