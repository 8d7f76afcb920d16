"""Moving arrays between the host, devices and processes."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.typing import ArrayLike

from paramtree._base.arrays import (
    HOST_ARRAYS,
    NUMBERS,
    Array,
    HostArray,
    device_put,
    rewrap_keys,
    to_host,
)
from paramtree._base.dtypes import is_key
from paramtree._base.errors import ArgumentTypeError, PlacementError
from paramtree._base.messages import shorten
from paramtree._base.offload import is_offloaded, not_offloaded, to_device_memory
from paramtree._base.shardings import devices_of, home_of, replicated, shardings_of
from paramtree._base.tracing import is_concrete

P = ParamSpec("P")
T = TypeVar("T")

# Before 0.11.1, a warm program on a mesh kills the process where XLA refuses one of its buffers.
MESH_CRASHES_ON_REFUSAL = jax.__version_info__ < (0, 11, 1)


def jax_options() -> Hashable:
    """The options of JAX that decide where a host value lands, and in which dtype."""
    return jax.default_device.value, jax.enable_x64.value


def keep_on(sharding: Sharding | None, program: Callable[P, T]) -> Callable[P, T]:
    """Keep `program` from moving uncommitted arrays off `sharding` to the default device."""
    if sharding is None or isinstance(sharding, NamedSharding) or sharding.num_devices > 1:
        return program
    (device,) = sharding.device_set
    if device == (jax.default_device.value or jax.local_devices()[0]):
        return program

    def run(*args: P.args, **kw: P.kwargs) -> T:
        with jax.default_device(device):
            return program(*args, **kw)

    return run


def make_resident(sharding: Sharding, value: object) -> jax.Array:
    """A host value where a program on `sharding` takes it with no transfer."""
    if isinstance(sharding, NamedSharding):
        return from_host(np.asarray(value), replicated(sharding))
    return keep_on(sharding, device_put)(value)


def put(x: Array, sharding: Sharding) -> Array:
    """`jax.device_put`, also from a device of this process to a mesh that spans processes."""
    if is_concrete(x) and x.sharding != sharding:
        x = to_device_memory(x)
        if is_offloaded(sharding):  # JAX cannot always change devices and memory at once.
            return device_put(put(x, not_offloaded(sharding)), sharding)
    if x.is_fully_addressable and not sharding.is_fully_addressable:
        if is_key(x.dtype):
            data = put(jax.random.key_data(x), sharding)
            return rewrap_keys(data, x)
        return _from_equal_copies(np.asarray(x), sharding)
    return device_put(x, sharding)


def to_device(path: str, value: object, sharding: Sharding | None = None) -> Array:
    """Make `value` a JAX array. On the CPU `device_put` shares NumPy's memory, hence the copy."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, (*HOST_ARRAYS, *NUMBERS)):
        return _from_equal_copies(to_host(path, value), sharding)
    raise ArgumentTypeError(
        f"'{shorten(path)}' is a {type(value).__name__}, where an array is needed. "
        "Give it a value or leave it out; pt.materialize makes arrays from specs."
    )


def from_host(x: HostArray, sharding: Sharding | None) -> jax.Array:
    """The NumPy array `x` on devices. Each process gives its own part, and asks no other.

    `device_put` would gather every process's copy and compare them with `==`, which a NaN fails.
    """
    if sharding is not None and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__, x.dtype)
    return device_put(x, sharding)


def _from_equal_copies(x: HostArray, sharding: Sharding | None) -> jax.Array:
    """`from_host`, for a value that the processes may not agree on."""
    if sharding is not None and _spans_all_processes(sharding) and not processes_agree(x.tobytes()):
        raise PlacementError(
            f"The processes hold different values for one {x.dtype}{list(x.shape)} array.\n"
            "Make it from the same key in each, or join their rows with placement.batch."
        )
    return from_host(x, sharding)


def _spans_all_processes(sharding: Sharding) -> bool:
    if sharding.is_fully_addressable:
        return False
    processes = {device.process_index for device in devices_of(sharding)}
    return bool(len(processes) == jax.process_count())


def from_each_process(data: bytes) -> list[bytes]:
    """The `data` of each process. All of them call this, with the same number of bytes."""
    from jax.experimental import multihost_utils

    rows = multihost_utils.process_allgather(np.frombuffer(data, np.uint8))
    return [row.tobytes() for row in rows]


def processes_agree(data: bytes) -> bool:
    """Whether all processes have the same `data`. All of them call this."""
    return len(set(from_each_process(hashlib.sha256(data).digest()))) == 1


def distinct_shards(x: jax.Array) -> dict[str, Array]:
    """One copy of each shard that this process holds, by the text of its index."""
    return {str(shard.index): shard.data for shard in x.addressable_shards}


def move_beside(x: T, sharding: Sharding) -> T | Array:
    """Copy `x` to the devices of `sharding`, if it is committed to others."""
    if is_concrete(x) and x.committed and home_of(x.sharding) != home_of(sharding):
        (moved,) = move_each([x], [replicated(sharding)])
        return moved
    return x


def move_each(arrays: Sequence[Array], shardings: Sequence[Sharding | None]) -> tuple[Array, ...]:
    """Put each array into its sharding. One whose sharding is `None` stays as it is."""
    if not jax.sharding.get_mesh().empty:
        # Every program runs on the mesh of the context, and refuses arrays committed elsewhere.
        shardings = [s if isinstance(s, NamedSharding) else None for s in shardings]
    return tuple(x if s is None else put(x, s) for x, s in zip(arrays, shardings, strict=True))


def gather(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Bring `arrays` to the devices of the first that is committed to some."""
    placed = sorted(filter(is_concrete, arrays), key=lambda x: not x.committed)
    whole = replicated(placed[0].sharding)
    is_away = (s is not None and home_of(s) != home_of(whole) for s in shardings_of(arrays))
    return move_each(arrays, [whole if away else None for away in is_away])


def to_numpy(x: ArrayLike) -> HostArray:
    """All of `x` on the host. Where it spans processes, each of them must call this."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = jax.device_put(x, replicated(x.sharding))
    return np.asarray(x)
