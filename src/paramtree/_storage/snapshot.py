"""Leaves that stay as they are while the program donates or changes its own."""

from typing import Any

import jax
import numpy as np

from paramtree._base.dtypes import is_key
from paramtree._layout.layout import Layout
from paramtree._storage.manifest import Contents
from paramtree._storage.orbax_writing import is_by_shard
from paramtree._storage.processes import is_local


def snapshot(contents: Contents, layout: Layout, sharded: bool) -> Contents:
    """`contents`, such that bringing it to the host gives one copy that nothing else holds.

    `layout` is that of the saved tree. A leaf that was cut out of a buffer is a copy already.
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
    return Contents(entries, leaves, contents.metadata)


def _own(x: Any, sharded: bool) -> Any:
    if isinstance(x, np.ndarray):
        return x.copy()
    if next(iter(x.devices())).platform != "cpu":
        return x  # The transfer is the copy.
    # On the CPU, the host's view of an array is no copy, and may be the memory of a NumPy array.
    if is_key(x.dtype) or not is_local(x) or (sharded and is_by_shard(x)):
        return jax.device_put(x, x.sharding, may_alias=False)
    if x.is_fully_replicated:
        return np.array(x)
    # JAX would keep the array that it joins from the shards for as long as `x` lives.
    whole = np.empty(x.shape, x.dtype)
    for shard in x.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data
    return whole
