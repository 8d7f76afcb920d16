"""Leaves that stay as they are while the program donates or changes its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.dtypes import blocks, is_floating, is_key
from paramtree._base.memory import in_device_memory, is_offloaded
from paramtree._base.shardings import distinct_shards
from paramtree._layout.layout import Layout
from paramtree._storage.manifest import Contents
from paramtree._storage.orbax_writing import is_by_shard
from paramtree._storage.processes import is_local


def snapshot(
    contents: Contents, layout: Layout, sharded: bool
) -> tuple[Contents, Callable[[], int]]:
    """`contents`, such that bringing it to the host gives one copy that nothing else holds.

    `layout` is that of the saved tree. A leaf that was cut out of a buffer is a copy already.
    The second result counts the leaves that hold a NaN. Any thread may call it.
    """
    leaves = [
        leaf if len(layout.groups[place[0]]) > 1 else _own(leaf, sharded)
        for leaf, place in zip(contents.leaves, layout.places, strict=True)
    ]
    # A weak leaf that came back strong would change the dtypes that the run computes in.
    entries = {
        path: entry._replace(weak=bool(getattr(leaf, "weak_type", False)))
        for (path, entry), leaf in zip(contents.entries.items(), contents.leaves, strict=True)
    }
    # The host of one process may never see the whole of a split leaf, so its devices look.
    witnesses = [
        _nan_or_zero(in_device_memory(x)) if _stays_split(x, sharded) else np.asarray(x)
        for x in leaves
        if is_floating(x.dtype)
    ]

    def count_nan() -> int:
        return sum(any(np.isnan(part).any() for part in blocks(np.asarray(x))) for x in witnesses)

    return contents._replace(entries=entries, leaves=leaves), count_nan


def _stays_split(x: Any, sharded: bool) -> bool:
    return not is_local(x) or (sharded and is_by_shard(x))


@jax.jit
def _nan_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(), jnp.nan, 0)


def _platform(x: Any) -> str:
    return str(next(iter(x.devices())).platform)


def _own(x: Any, sharded: bool) -> Any:
    if isinstance(x, np.ndarray):
        return x.copy()
    if _platform(x) != "cpu" and not is_offloaded(x.sharding):
        return x  # The transfer is the copy.
    # The host's view of such an array is no copy, and may be the memory of a NumPy array.
    if is_key(x.dtype):
        return jax.random.wrap_key_data(
            _own(jax.random.key_data(x), sharded), impl=jax.random.key_impl(x)
        )
    if _stays_split(x, sharded):
        shards = distinct_shards(x)
        return jax.make_array_from_callback(
            x.shape, x.sharding, lambda index: np.array(shards[str(index)]), x.dtype
        )
    if x.is_fully_replicated:
        return np.array(x)
    # JAX would keep the array that it joins from the shards for as long as `x` lives.
    whole = np.empty(x.shape, x.dtype)
    for shard in x.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data
    return whole
