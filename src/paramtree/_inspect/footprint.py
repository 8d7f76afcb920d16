"""Where a buffer lives, and how much of it each device holds."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh

from paramtree._base.arrays import HOST_ARRAYS
from paramtree._base.offload import is_offloaded
from paramtree._base.tracing import is_tracer

# Bytes on each of some devices, which go by their ids. No ids stand for any device.
Held = tuple[tuple[frozenset[int], int], ...]


class Footprint(NamedTuple):
    text: str = ""
    devices: frozenset[int] = frozenset()
    parts: int = 1  # Into how many it is split, or 0 if it takes none of a device's memory.
    is_sharded: bool = False

    def held(self, nbytes: int) -> Held:
        return ((self.devices, nbytes // self.parts),) if self.parts else ()


def footprint(x: Any, sharding: Any = None) -> Footprint:
    """That of the buffer `x` in `sharding`, or else where it is."""
    if sharding is None and is_tracer(x):
        return Footprint("traced")
    sharding = sharding or getattr(x, "sharding", None)
    if sharding is None:
        return Footprint("host" if isinstance(x, HOST_ARRAYS) else "")
    is_abstract = isinstance(getattr(sharding, "mesh", None), AbstractMesh)
    devices, shard = [] if is_abstract else list(sharding.device_set), sharding.shard_shape(x.shape)
    if len(devices) == 1:
        text = f"{devices[0].platform}:{devices[0].id}"
    else:
        text = f"{max(sharding.num_devices, 1)} x {'whole' if shard == x.shape else shard}"
    ids, is_sharded = frozenset(device.id for device in devices), sharding.num_devices > 1
    if is_offloaded(sharding):
        return Footprint(f"{text} offloaded", ids, 0, is_sharded)
    return Footprint(text, ids, math.prod(x.shape) // max(math.prod(shard), 1), is_sharded)


def sum_held(helds: Iterable[Held]) -> Held:
    sums: dict[frozenset[int], int] = {}
    for held in helds:
        for devices, nbytes in held:
            sums[devices] = sums.get(devices, 0) + nbytes
    return tuple(sums.items())


def fullest(held: Held) -> int:
    """The most that any one device holds."""
    anywhere = sum(nbytes for devices, nbytes in held if not devices)
    ids = {i for devices, _ in held for i in devices}
    return anywhere + max((sum(n for devices, n in held if i in devices) for i in ids), default=0)
