"""Reading a file's arrays into the buffers of a tree, in its dtypes and on its devices."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import (
    ARRAYS,
    HOST_ARRAYS,
    NUMBERS,
    AnyArray,
    Array,
    HostArray,
    cast,
    in_batches,
    to_host,
    weak,
)
from paramtree._base.devices import from_host, put, to_device, to_numpy
from paramtree._base.dtypes import DType, canonical, castable
from paramtree._base.errors import ArgumentError, StructureError
from paramtree._base.messages import listing
from paramtree._base.shardings import on_real_devices, replicated
from paramtree._base.tracing import is_concrete
from paramtree._exec.flat import AnyFlat
from paramtree._exec.overflow import check_cast
from paramtree._exec.regroup import Source, regroup
from paramtree._storage.archive import Archive
from paramtree._storage.fitting import as_arrays, check_splits, load_headline
from paramtree._tree.inventory import Inventory
from paramtree.sharding._placement import Placement, check_placement

# One `device_put` takes the small leaves together, up to about this many elements. A call for
# each would cost more than reading it.
_BATCH_ELEMENTS = 2**18
_HOST_LEAVES = (*NUMBERS, *HOST_ARRAYS)


def target_shardings(inventory: Inventory, placement: Placement | None) -> list[Sharding | None]:
    """Where each buffer goes. `None` leaves it to JAX."""
    flat = inventory.flat
    if placement is None:
        return on_real_devices(list(map(_fixed_sharding, flat.buffers)))
    found = flat.buffers_of(check_placement(placement, "load").shardings(inventory.tree))
    return [
        s if isinstance(s, Sharding) and name not in inventory.settings else None
        for name, s in zip(flat.layout.buffer_names, found, strict=True)
    ]


def _fixed_sharding(x: object) -> Sharding | None:
    """The sharding of a committed array or of an abstract shape."""
    if not getattr(x, "committed", True):
        return None
    return getattr(x, "sharding", None)


class _Target(NamedTuple):
    """What one leaf of the file becomes."""

    path: str
    dtype: DType
    sharding: Sharding | None
    on_host: bool  # Whether it stays a NumPy array, as the leaf of `like` is.
    size: int


def fill(
    archive: Archive,
    flat: AnyFlat,
    dtypes: Mapping[str, DType],
    shardings: Sequence[Sharding | None],
) -> list[object]:
    """The buffers of `flat`, with the file's values at the paths of `dtypes`."""
    layout = flat.layout
    old = Source(layout, as_arrays(flat.buffers))
    _check_the_rest_has_values(archive, old, dtypes)
    leaves = _read_leaves(archive, _targets(archive, flat, dtypes, shardings))
    part = layout.unpacked().subset(bytes(map(dtypes.__contains__, layout.paths)))
    new = Source(part, tuple(leaves[path] for path in part.paths))
    return list(map(_finish, regroup(layout, new, old), flat.buffers, shardings))


def _check_the_rest_has_values(archive: Archive, like: Source, read: Container[str]) -> None:
    rows = [
        (path, "")
        for path, place in zip(like.layout.paths, like.layout.places, strict=True)
        if path not in read and not isinstance(like.buffers[place.buffer], ARRAYS)
    ]
    if rows:
        headline = (
            f"{load_headline(archive)}: these leaves are not read, and like has no values for them."
        )
        remedy = "Pass a tree of arrays as like, or build= a function that makes one."
        raise StructureError(listing(headline, rows, remedy))


def _targets(
    archive: Archive,
    flat: AnyFlat,
    dtypes: Mapping[str, DType],
    shardings: Sequence[Sharding | None],
) -> list[_Target]:
    """The largest come first, so that their copies on the host are gone before memory is full."""
    layout = flat.layout
    targets = []
    for i, (path, place) in enumerate(zip(layout.paths, layout.places, strict=True)):
        if path not in dtypes:
            continue
        sharding = shardings[place.buffer]
        if sharding is not None and i in layout.packed_shapes:
            sharding = replicated(sharding)  # The split of a packed buffer fits no single leaf.
        on_host = sharding is None and isinstance(flat.buffers[place.buffer], _HOST_LEAVES)
        size = math.prod(archive.entries[path].shape)
        targets.append(_Target(path, dtypes[path], sharding, on_host, size))
    return sorted(targets, key=attrgetter("size"), reverse=True)


def _read_leaves(archive: Archive, targets: Sequence[_Target]) -> dict[str, Any]:
    """By path, a JAX array, or a NumPy array for a target `on_host`."""
    wanted = {target.path: target.sharding for target in targets}
    check_splits(archive, wanted)
    values = archive.read(wanted)
    leaves: dict[str, Any] = {}
    for batch in in_batches(targets, attrgetter("size"), _BATCH_ELEMENTS):
        try:
            leaves |= {target.path: _convert(next(values), target) for target in batch}
        except ArgumentError as error:
            advice = "To read the rest, pass where= or scope=."
            raise ArgumentError(f"{load_headline(archive)}: {error}\n{advice}") from None
        for_devices = [target for target in batch if not target.on_host]
        leaves |= _to_devices(leaves, for_devices)
        for target in for_devices:
            if archive.entries[target.path].weak:
                leaves[target.path] = weak(leaves[target.path])
    return leaves


def _convert(value: AnyArray, target: _Target) -> AnyArray:
    """`value` in the target's dtype. Raises if a number does not fit into that."""
    if isinstance(value, jax.Array) and castable(value.dtype, target.dtype):
        check_cast("load", target.path, value, target.dtype)
        return cast(value, target.dtype)
    host = to_numpy(value)
    dtype = target.dtype if target.on_host else canonical(target.dtype)
    if host.dtype == dtype and host.flags.c_contiguous:
        return host
    return to_host(target.path, host, dtype, copy=False)


def _to_devices(leaves: Mapping[str, AnyArray], targets: Sequence[_Target]) -> dict[str, Array]:
    """Move those leaves of `targets` that are NumPy arrays, in one call for each sharding."""
    groups = defaultdict[Sharding | None, dict[str, HostArray]](dict)
    for target in targets:
        leaf = leaves[target.path]
        if isinstance(leaf, np.ndarray):
            groups[target.sharding][target.path] = leaf
    moved: dict[str, Array] = {}
    for sharding, group in groups.items():
        if sharding is None or sharding.is_fully_addressable:
            arrays = jax.device_put(list(group.values()), sharding)
        else:
            arrays = [from_host(x, sharding) for x in group.values()]
        moved.update(zip(group, arrays, strict=True))
    return moved


def _finish(buffer: AnyArray, template: object, sharding: Sharding | None) -> object:
    """`buffer` in its sharding, or as a Python number where `template` is one."""
    if sharding is None:
        return buffer.item() if type(template) in NUMBERS else buffer
    if not isinstance(buffer, jax.Array):
        return to_device("like", buffer, sharding)
    is_new = buffer is not template and is_concrete(buffer)
    if is_new and buffer.committed and buffer.sharding == sharding:
        return buffer
    return put(buffer, sharding)
