"""Reading a file's arrays into the buffers of a tree, in its dtypes and on its devices."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Sharding

from paramtree._base.arrays import ARRAYS, HOST_ARRAYS, NUMBERS, cast, to_host, weak
from paramtree._base.devices import from_host, put, to_device, to_numpy
from paramtree._base.dtypes import DType, canonical, castable
from paramtree._base.errors import ArgumentError, StructureError
from paramtree._base.messages import listing
from paramtree._base.shardings import on_real_devices, replicated
from paramtree._exec.flat import AnyFlat
from paramtree._exec.overflow import check_cast
from paramtree._exec.regroup import regroup
from paramtree._storage.archive import Archive
from paramtree._storage.fitting import as_arrays, check_splits, load_headline
from paramtree._tree.inventory import Inventory
from paramtree.sharding._placement import Placement, check_placement


def target_shardings(inventory: Inventory, placement: Placement | None) -> list[Any]:
    """Where each buffer goes. `None` leaves it to JAX."""
    flat = inventory.flat
    if placement is not None:
        found = flat.buffers_of(check_placement(placement, "load").shardings(inventory.tree))
        return [
            s if isinstance(s, Sharding) and name not in inventory.settings else None
            for name, s in zip(flat.layout.buffer_names, found, strict=True)
        ]
    fixed = (x if getattr(x, "committed", True) else None for x in flat.buffers)
    return on_real_devices([getattr(x, "sharding", None) for x in fixed])


def fill(
    archive: Archive, flat: AnyFlat, dtypes: Mapping[str, DType], shardings: list[Any]
) -> list[Any]:
    """The buffers of `flat`, with the file's values at the paths of `dtypes`."""
    layout, old = flat.layout, as_arrays(flat.buffers)
    homes = {path: place[0] for path, place in zip(layout.paths, layout.places, strict=True)}
    part = layout.unpacked().subset(bytes(path in dtypes for path in layout.paths))
    rows = [
        (p, "") for p, b in homes.items() if p not in part.index and not isinstance(old[b], ARRAYS)
    ]
    if rows:
        headline = (
            f"{load_headline(archive)}: these leaves are not read, and like has no values for them."
        )
        raise StructureError(
            listing(
                headline,
                rows,
                "Pass a tree of arrays as like, or build= a function that makes one.",
            )
        )

    wanted = {}
    # The largest come first, so that their copies on the host are gone before memory is full.
    for path in sorted(part.paths, key=lambda path: -math.prod(archive.entries[path].shape)):
        sharding = shardings[homes[path]]
        shared = sharding is not None and layout.index[path] in layout.packed_shapes
        wanted[path] = replicated(sharding) if shared else sharding
    check_splits(archive, wanted)
    leaves, values = {}, archive.read(wanted)
    for path, sharding in wanted.items():
        template = flat.buffers[homes[path]]
        on_host = sharding is None and isinstance(template, (*NUMBERS, *HOST_ARRAYS))
        try:
            leaf = _convert(path, next(values), dtypes[path], sharding, on_host)
        except ArgumentError as error:
            advice = "To read the rest, pass where= or scope=."
            raise ArgumentError(f"{load_headline(archive)}: {error}\n{advice}") from None
        leaves[path] = weak(leaf) if archive.entries[path].weak and not on_host else leaf
    buffers = regroup(layout, (part, [leaves[path] for path in part.paths]), (layout, old))
    return list(map(_finish, buffers, flat.buffers, shardings))


def _convert(path: str, value: Any, dtype: DType, sharding: Any, on_host: bool) -> Any:
    if isinstance(value, jax.Array) and castable(value.dtype, dtype):
        check_cast("load", path, value, dtype)
        return cast(value, dtype)
    if on_host:
        return to_host(path, value, dtype, copy=False)
    return from_host(to_host(path, to_numpy(value), canonical(dtype), copy=False), sharding)


def _finish(buffer: Any, template: Any, sharding: Any) -> Any:
    if sharding is None:
        return buffer.item() if type(template) in NUMBERS else buffer
    if isinstance(buffer, jax.Array):
        return put(buffer, sharding)
    return to_device("like", buffer, sharding)
