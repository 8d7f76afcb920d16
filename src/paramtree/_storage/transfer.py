"""Bringing arrays to the host for a save, so that no copy outlives it.

JAX keeps what `np.asarray` has fetched for as long as that array lives. So all that needs a
transfer or a join is fetched through a temporary alias.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeGuard

import jax
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import AnyArray, Array, ArrayType, HostArray, Shape, device_put
from paramtree._base.devices import distinct_shards
from paramtree._base.offload import is_offloaded
from paramtree._base.shardings import devices_of, replicated
from paramtree._layout.layout import CACHE_SIZE


def _platform(x: jax.Array) -> str:
    return _platform_of(x.sharding)


@lru_cache(CACHE_SIZE)
def _platform_of(sharding: Sharding) -> str:
    return str(next(iter(devices_of(sharding))).platform)


def _is_in_host_memory(x: jax.Array) -> bool:
    """NumPy's view of such an array is no copy. It may even be the memory of a NumPy array."""
    return _platform(x) == "cpu" or is_offloaded(x.sharding)


def _alias(x: jax.Array) -> jax.Array:
    """Another array on the same buffers."""
    shards = (shard.data for shard in x.addressable_shards)
    aliases = [jax.make_array_from_single_device_arrays(s.shape, s.sharding, [s]) for s in shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, aliases)


def needs_other_processes(x: AnyArray) -> TypeGuard[Array]:
    if isinstance(x, np.ndarray):
        return False
    return not (x.is_fully_replicated or x.is_fully_addressable)


def gather(x: AnyArray) -> AnyArray:
    """All of `x` on this process's devices. Where it spans processes, each must call this."""
    return device_put(x, replicated(x.sharding)) if needs_other_processes(x) else x


def _view(x: AnyArray, index: Shape) -> HostArray:
    whole = np.asarray(x)
    for i in index:
        whole = whole[i, ...]  # With the ellipsis, one element does not become a NumPy scalar.
    return whole


class _Piece(NamedTuple):
    region: tuple[slice, ...]  # Where it stands in the result.
    data: AnyArray


class Transfer:
    """`x[index]` on its way to the host. `index` runs along the leading axes.

    A key gives its data.
    """

    def __init__(self, x: AnyArray, index: Shape = ()) -> None:
        if not isinstance(x, np.ndarray):
            x = _without_key_type(x)
        self._is_view = isinstance(x, np.ndarray) or _is_in_host_memory(x)
        self._whole: HostArray | None = None  # The result, where no transfer or join is needed.
        if isinstance(x, np.ndarray) or (self._is_view and x.is_fully_replicated):
            self._whole = _view(x, index)
        else:
            self._type = ArrayType(x.shape[len(index) :], x.dtype)
            self._pieces = list(self._start(x, index))

    def _start(self, x: jax.Array, index: Shape) -> Iterator[_Piece]:
        """Begin to fetch one copy of each shard that holds a part of `x[index]`."""
        distinct = {str(shard.index): shard for shard in x.addressable_shards}
        for shard in distinct.values():
            spans = [range(size)[axis] for axis, size in zip(shard.index, x.shape, strict=True)]
            if not all(i in span for i, span in zip(index, spans, strict=False)):
                continue
            within = tuple(span.index(i) for i, span in zip(index, spans, strict=False))
            region = shard.index[len(index) :]
            data = _alias(shard.data)
            if self._is_view:
                yield _Piece(region, _view(data, within))
                continue
            if within:
                data = data[within]
            data.copy_to_host_async()
            yield _Piece(region, data)

    def result(self, *, copy: bool = False) -> HostArray:
        """Wait for the NumPy array. With `copy`, nothing else can change it."""
        if self._whole is not None:
            return self._whole.copy() if copy else self._whole
        if len(self._pieces) == 1:
            (piece,) = self._pieces
            whole = np.asarray(piece.data)
            return whole.copy() if copy and self._is_view else whole
        whole = np.empty(self._type.shape, self._type.dtype)
        for piece in self._pieces:
            whole[piece.region] = piece.data
        return whole


def fetch_all(arrays: Iterable[AnyArray], copies: Iterable[bool]) -> Iterator[HostArray]:
    """Each on the host, as `Transfer` gives it. All transfers start before the first is awaited.

    What spans processes waits for its turn instead, or each device would hold the whole tree.
    """
    waiting = deque(x if needs_other_processes(x) else Transfer(x) for x in arrays)
    for copy in copies:
        x = waiting.popleft()
        if isinstance(x, Transfer):
            yield x.result(copy=copy)
        else:
            yield Transfer(gather(x)).result()


def detach(x: jax.Array, *, copy: bool) -> jax.Array:
    """`x` with its sharding, for a writer that fetches each shard before the caller goes on."""
    x = _without_key_type(x)
    if not (copy and _is_in_host_memory(x)):
        return _alias(x)
    shards = distinct_shards(x)
    return jax.make_array_from_callback(
        x.shape, x.sharding, lambda index: np.array(shards[str(index)]), x.dtype
    )


def _without_key_type(x: jax.Array) -> jax.Array:
    # A key's dtype is no NumPy dtype, and this test is far quicker than `is_key`.
    return x if isinstance(x.dtype, np.dtype) else jax.random.key_data(x)
