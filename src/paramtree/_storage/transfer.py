"""Bringing arrays to the host for a save, so that no copy outlives it.

JAX keeps what `np.asarray` has fetched for as long as that array lives. So all that needs a
transfer or a join is fetched through a temporary alias.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from paramtree._base.arrays import Array, Shape
from paramtree._base.devices import distinct_shards
from paramtree._base.dtypes import is_key
from paramtree._base.offload import is_offloaded
from paramtree._base.shardings import replicated


def _platform(x: jax.Array) -> str:
    return str(next(iter(x.devices())).platform)


def _is_in_host_memory(x: jax.Array) -> bool:
    """NumPy's view of such an array is no copy. It may even be the memory of a NumPy array."""
    return _platform(x) == "cpu" or is_offloaded(x.sharding)


def _alias(x: jax.Array) -> jax.Array:
    """Another array on the same buffers."""
    shards = (shard.data for shard in x.addressable_shards)
    aliases = [jax.make_array_from_single_device_arrays(s.shape, s.sharding, [s]) for s in shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, aliases)


def needs_other_processes(x: Array) -> bool:
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def gather(x: Array) -> Array:
    """All of `x` on this process's devices. Where it spans processes, each must call this."""
    return jax.device_put(x, replicated(x.sharding)) if needs_other_processes(x) else x


def _view(x: Array, index: Shape) -> Array:
    whole: Array = np.asarray(x)
    return whole[*index, ...]


class _Piece(NamedTuple):
    region: tuple[slice, ...]
    data: Array


class Transfer:
    """`x[index]` on its way to the host. `index` runs along the leading axes.

    A key gives its data.
    """

    def __init__(self, x: Array, index: Shape = ()) -> None:
        x = jax.random.key_data(x) if is_key(x.dtype) else x
        self._shape = x.shape[len(index) :]
        self._dtype = x.dtype
        self._is_view = isinstance(x, np.ndarray) or _is_in_host_memory(x)
        if isinstance(x, np.ndarray) or (self._is_view and x.is_fully_replicated):
            self._pieces = [_Piece((), _view(x, index))]
        else:
            self._pieces = list(self._start(x, index))

    def _start(self, x: jax.Array, index: Shape) -> Iterator[_Piece]:
        for shard in {str(shard.index): shard for shard in x.addressable_shards}.values():
            spans = [range(size)[axis] for axis, size in zip(shard.index, x.shape, strict=True)]
            if not all(i in span for i, span in zip(index, spans, strict=False)):
                continue
            within = tuple(span.index(i) for i, span in zip(index, spans, strict=False))
            data: Array = _alias(shard.data)
            if self._is_view:
                data = _view(data, within)
            else:
                data = data[within] if within else data
                data.copy_to_host_async()
            yield _Piece(shard.index[len(index) :], data)

    def result(self, *, copy: bool = False) -> Array:
        """Wait for the NumPy array. With `copy`, nothing else can change it."""
        if len(self._pieces) == 1:
            whole = np.asarray(self._pieces[0].data)
            return whole.copy() if copy and self._is_view else whole
        whole = np.empty(self._shape, self._dtype)
        for piece in self._pieces:
            whole[piece.region] = piece.data
        return whole


def fetch_all(arrays: Iterable[Array], copies: Iterable[bool]) -> Iterator[Array]:
    """Each on the host, as `Transfer` gives it. All transfers start before the first is awaited.

    What spans processes waits for its turn instead, or each device would hold the whole tree.
    """
    waiting = deque(x if needs_other_processes(x) else Transfer(x) for x in arrays)
    for copy in copies:
        x = waiting.popleft()
        yield x.result(copy=copy) if isinstance(x, Transfer) else Transfer(gather(x)).result()


def detach(x: jax.Array, *, copy: bool) -> jax.Array:
    """`x` with its sharding, for a writer that fetches each shard before the caller goes on."""
    x = jax.random.key_data(x) if is_key(x.dtype) else x
    if not (copy and _is_in_host_memory(x)):
        return _alias(x)
    shards = distinct_shards(x)
    return jax.make_array_from_callback(
        x.shape, x.sharding, lambda index: np.array(shards[str(index)]), x.dtype
    )
