"""Where a buffer lives, and how much of it each device holds."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from jax.sharding import AbstractMesh, Sharding

from paramtree._base.arrays import HOST_ARRAYS, Shape, shape_of
from paramtree._base.offload import is_offloaded
from paramtree._base.shardings import devices_of, sharding_of
from paramtree._base.tracing import is_tracer
from paramtree._layout.layout import CACHE_SIZE

# Pairs of a set of device ids and the bytes on each of those devices. An empty set stands for every
# device. Pickles hold these, so they are plain tuples.
Held = tuple[tuple[frozenset[int], int], ...]


class Footprint(NamedTuple):
    text: str = ""
    devices: frozenset[int] = frozenset()
    parts: int = 1  # Into how many parts it is split, or 0 if it takes no device memory.
    is_sharded: bool = False

    def held(self, nbytes: int) -> Held:
        return ((self.devices, nbytes // self.parts),) if self.parts else ()


def footprint(x: object, sharding: Sharding | None = None) -> Footprint:
    """The footprint that the buffer `x` would have in `sharding`, or else the one that it has."""
    if sharding is None and is_tracer(x):
        return Footprint("traced")
    sharding = sharding or sharding_of(x)
    if sharding is None:
        return Footprint("host" if isinstance(x, HOST_ARRAYS) else "")
    return _in_sharding(sharding, shape_of(x))


@lru_cache(CACHE_SIZE)  # Most leaves share their sharding and their shape with others.
def _in_sharding(sharding: Sharding, shape: Shape) -> Footprint:
    is_abstract = isinstance(getattr(sharding, "mesh", None), AbstractMesh)
    devices = set() if is_abstract else devices_of(sharding)
    shard_shape = sharding.shard_shape(shape)
    if len(devices) == 1:
        (device,) = devices
        text = f"{device.platform}:{device.id}"
    else:
        each = "whole" if shard_shape == shape else shard_shape
        text = f"{max(sharding.num_devices, 1)} x {each}"
    ids = frozenset(device.id for device in devices)
    is_sharded = sharding.num_devices > 1
    if is_offloaded(sharding):
        return Footprint(f"{text} offloaded", ids, 0, is_sharded)
    parts = math.prod(shape) // max(math.prod(shard_shape), 1)
    return Footprint(text, ids, parts, is_sharded)


def sum_held(helds: Iterable[Held]) -> Held:
    sums: dict[frozenset[int], int] = {}
    for held in helds:
        for devices, nbytes in held:
            sums[devices] = sums.get(devices, 0) + nbytes
    return tuple(sums.items())


def fullest(held: Held) -> int:
    """The most that any one device holds."""
    on_all = 0
    by_id: dict[int, int] = {}
    for devices, nbytes in held:
        if not devices:
            on_all += nbytes
        for i in devices:
            by_id[i] = by_id.get(i, 0) + nbytes
    return on_all + max(by_id.values(), default=0)
