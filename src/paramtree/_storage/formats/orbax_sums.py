"""Checksums for the chunks of an Orbax directory. A reader verifies only those that it reads.

The directory is a key-value store. An array has one key for its description, and one for each
chunk: `fc.w/.zarray`, `fc.w/0.0`, `fc.w/1.0`.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from jax.sharding import Sharding

from paramtree._base.arrays import Shape
from paramtree._base.dtypes import DType
from paramtree._base.messages import shorten
from paramtree._storage.manifest import crc32
from paramtree._storage.refusals import mismatch

if TYPE_CHECKING:
    from tensorstore import KvStore


class _Storage(Protocol):
    chunk_shape: Shape


class StoredArray(Protocol):
    """Orbax's description of one array, as far as it is used here."""

    name: str  # The keys on the way to it, joined by dots.
    shape: Shape
    dtype: DType
    storage: _Storage


def compute_sums(place: Path) -> dict[str, int]:
    store = _open(place)
    return {key.decode(): _sum(store, key) for key in sorted(store.list().result())}


def verify_sums(
    folder: Path,
    place: Path,
    sums: Mapping[str, int],
    arrays: Iterable[tuple[StoredArray, Sharding | None]],
) -> None:
    """Raise if a chunk is damaged. Each array comes with the sharding to read it in, if any."""
    store = _open(place)
    for array, sharding in arrays:
        for part in (".zarray", *sorted(set(_chunks(array, sharding)))):
            key = f"{array.name}/{part}"
            # Orbax may leave out a chunk of zeros, which then reads as no bytes.
            if _sum(store, key) != sums.get(key, crc32(b"")):
                raise mismatch(folder, f"the chunk '{shorten(key)}'")


def _chunks(array: StoredArray, sharding: Sharding | None) -> Iterator[str]:
    """The names of the chunks that this process needs."""
    shape = tuple(array.shape)
    regions: Iterable[tuple[slice, ...] | None] = [(slice(None),) * len(shape)]
    if sharding is not None:
        regions = sharding.addressable_devices_indices_map(shape).values()
    for region in regions:
        axes = zip(region or (), shape, array.storage.chunk_shape, strict=True)
        spans = [_chunk_span(part, size, chunk) for part, size, chunk in axes]
        for position in product(*spans):
            yield ".".join(map(str, position)) or "0"  # A scalar has the one chunk "0".


def _chunk_span(part: slice, size: int, chunk: int) -> range:
    """Along an axis of `size`, the chunks that `part` touches."""
    start, stop, _ = part.indices(size)
    return range(start // chunk, (stop + chunk - 1) // chunk)


def _open(place: Path) -> "KvStore":
    import tensorstore

    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{place.as_posix()}/"}}
    return tensorstore.KvStore.open(spec).result()


def _sum(store: "KvStore", key: str | bytes) -> int:
    return crc32(store.read(key).result().value)
