"""Checksums for the chunks of an Orbax directory. A reader verifies only those that it reads.

The directory is a key-value store. An array has one key for its description, and one for each
chunk: `fc.w/.zarray`, `fc.w/0.0`, `fc.w/1.0`.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from jax.sharding import Sharding

from paramtree._base.messages import shorten
from paramtree._storage.manifest import crc32
from paramtree._storage.refusals import mismatch


def compute_sums(place: Path) -> dict[str, int]:
    store = _open(place)
    return {key.decode(): _sum(store, key) for key in sorted(store.list().result())}


def verify_sums(
    folder: Path,
    place: Path,
    sums: Mapping[str, int],
    arrays: Iterable[tuple[Any, Sharding | None]],
) -> None:
    """Each array is Orbax's description of it, and the sharding that it is read in, if any."""
    store = _open(place)
    for array, sharding in arrays:
        for part in (".zarray", *sorted(set(_chunks(array, sharding)))):
            key = f"{array.name}/{part}"
            if _sum(store, key) != sums.get(key, crc32(b"")):  # Orbax may leave out one of zeros.
                raise mismatch(folder, f"the chunk '{shorten(key)}'")


def _chunks(array: Any, sharding: Sharding | None) -> Iterator[str]:
    """The names of those that this process needs."""
    shape, whole = tuple(array.shape), {None: (slice(None),) * len(array.shape)}
    regions = whole if sharding is None else sharding.addressable_devices_indices_map(shape)
    for region in regions.values():
        ends = [axis.indices(size)[:2] for axis, size in zip(region or (), shape, strict=True)]
        axes = [
            range(start // size, -(-stop // size))
            for (start, stop), size in zip(ends, array.storage.chunk_shape, strict=True)
        ]
        yield from (".".join(map(str, position)) or "0" for position in product(*axes))


def _open(place: Path) -> Any:
    import tensorstore

    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{place.as_posix()}/"}}
    return tensorstore.KvStore.open(spec).result()


def _sum(store: Any, key: str | bytes) -> int:
    return crc32(store.read(key).result().value)
