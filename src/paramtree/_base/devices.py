"""Where an array is, on devices or offloaded, and how it moves."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from paramtree._base.arrays import HOST_ARRAYS, NUMBERS, Array, PyTree, to_host
from paramtree._base.dtypes import is_key
from paramtree._base.errors import ArgumentTypeError, PlacementError
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_concrete, is_tracer

# Arrays that are offloaded: they belong to a device, but stand in the host's memory.

_OWN_MEMORY = "device"
# From 0.12.1 on, `device_put` on the CPU refuses an offloaded array that a program computed.
# A compiled move works there, but not under 0.9.
_PUT_REFUSES_OFFLOADED = jax.__version_info__ >= (0, 12, 1)


def is_offloaded(sharding: Sharding | None) -> bool:
    return sharding is not None and sharding.memory_kind not in (None, _OWN_MEMORY)


def not_offloaded(sharding: Sharding) -> Sharding:
    return sharding.with_memory_kind(_OWN_MEMORY) if is_offloaded(sharding) else sharding


def to_device_memory(tree: PyTree) -> Any:
    """The arrays of `tree` where arithmetic can combine them."""
    return jax.tree.map(_to_device_memory, tree)


def _to_device_memory(x: Any) -> Any:
    if is_tracer(x):
        return _to_space(x, jax.memory.Space.Device)
    if not (is_concrete(x) and is_offloaded(x.sharding)):
        return x
    if _PUT_REFUSES_OFFLOADED:
        return _bring_back(x)
    return jax.device_put(x, not_offloaded(x.sharding))


@jax.jit
def _bring_back(x: Array) -> Array:
    return _to_space(x, jax.memory.Space.Device)


def to_memory_of(x: Array, model: Array) -> Array:
    """Offload `x` if `model` is offloaded."""
    if is_tracer(x):
        return _to_space(x, jax.typeof(model).memory_space)
    if is_concrete(model) and is_offloaded(model.sharding):
        return jax.device_put(x, x.sharding.with_memory_kind(model.sharding.memory_kind))
    return x


def _to_space(x: Array, space: Any) -> Array:
    return x if jax.typeof(x).memory_space == space else jax.device_put(x, space)


# Shardings of arrays that live on devices, and moving arrays between them.

Shardings = Sequence[Any]  # One for each buffer, or `None` where that is on no device.
_SHARDING = attrgetter("sharding")
# Before 0.11.1, a warm program on a mesh kills the process where XLA refuses one of its buffers.
MESH_CRASHES_ON_REFUSAL = jax.__version_info__ < (0, 11, 1)


def sharding_of(x: Any) -> Any:
    """The sharding of `x`, or `None` for a value that is on no device."""
    return getattr(x, "sharding", None)


def shardings_of(arrays: Sequence[Array]) -> Shardings:
    try:
        return tuple(map(_SHARDING, arrays))
    except AttributeError:
        return tuple(map(sharding_of, arrays))


def ambient_settings() -> Hashable:
    """Those of JAX's settings that decide where a host value lands, and in which dtype."""
    return jax.default_device.value, jax.enable_x64.value


def distinct(shardings: Shardings) -> list[Sharding]:
    """Each once, in order. Most are the same few objects, and their hash is slow."""
    objects = dict(zip(map(id, shardings), shardings, strict=True)).values()
    return list(filter(None, objects if len(objects) < 2 else dict.fromkeys(objects)))


def are_together(shardings: Shardings) -> bool:
    """Whether one program can take arrays in all of these."""
    return len(found := distinct(shardings)) < 2 or len(set(map(home_of, found))) < 2


def home_of(sharding: Sharding | None) -> Any:
    """Equal for arrays that one program can take together."""
    if isinstance(sharding, NamedSharding):
        return sharding.mesh
    return sharding and frozenset(sharding.device_set)


def replicated(sharding: Sharding) -> Sharding:
    """A whole copy on each of the devices of `sharding`, in their own memory."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return not_offloaded(sharding)


def with_leading(sharding: Sharding, ndim: int) -> Sharding:
    """Extend `sharding` by `ndim` leading axes, which are not split."""
    if not ndim or not isinstance(sharding, NamedSharding):
        return sharding
    return sharding.update(spec=PartitionSpec(*[None] * ndim, *sharding.spec))


def out_shardings(shardings: Sequence[Any]) -> tuple[Sharding, ...] | None:
    """`shardings` as one program can give them, or `None` where JAX needs no telling.

    Naming a single device would commit the results to it, and the next call would compile again.
    """
    named = next((s for s in shardings if isinstance(s, NamedSharding)), None)
    if named is not None:
        whole = replicated(named)
        return tuple(s if isinstance(s, NamedSharding) else whole for s in shardings)
    return tuple(shardings) if any(map(is_offloaded, shardings)) else None


def keep_on(sharding: Sharding | None, program: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `program` from moving uncommitted arrays off `sharding` to the default device."""
    if sharding is None or isinstance(sharding, NamedSharding) or sharding.num_devices > 1:
        return program
    (device,) = sharding.device_set
    if device == (jax.default_device.value or jax.local_devices()[0]):
        return program

    def run(*args: Any) -> Any:
        with jax.default_device(device):
            return program(*args)

    return run


def make_resident(sharding: Any, value: Any) -> jax.Array:
    """A host value where a program on `sharding` takes it with no transfer."""
    if isinstance(sharding, NamedSharding):
        return from_host(np.asarray(value), replicated(sharding))
    result: jax.Array = keep_on(sharding, jax.device_put)(value)
    return result


def on_real_devices(shardings: Sequence[Any]) -> list[Any]:
    """Find devices for the abstract meshes that `jax.eval_shape` gives.

    They are those of an equal mesh beside it or of `jax.set_mesh`, and else `jax.make_mesh`'s.
    """
    meshes = {s.mesh for s in shardings if isinstance(s, NamedSharding)}
    abstract = [mesh for mesh in meshes if isinstance(mesh, AbstractMesh)]
    if not abstract:
        return list(shardings)
    real = {m.abstract_mesh: m for m in (jax.sharding.get_mesh(), *meshes) if isinstance(m, Mesh)}
    for mesh in set(abstract) - real.keys():
        if mesh.size > jax.device_count():
            raise PlacementError(
                f"The abstract shapes are split over {mesh.size} devices, and there are "
                f"{jax.device_count()}. Pass placement= with a mesh that exists."
            )
        real[mesh] = jax.make_mesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
    return [
        NamedSharding(real[s.mesh], s.spec)
        if isinstance(s, NamedSharding) and isinstance(s.mesh, AbstractMesh)
        else s
        for s in shardings
    ]


def put(x: Array, sharding: Sharding) -> Array:
    """`jax.device_put`, also from a device of this process to a mesh that spans processes."""
    if is_concrete(x) and x.sharding != sharding:
        x = to_device_memory(x)
        if is_offloaded(sharding):  # JAX cannot always change devices and memory at once.
            return jax.device_put(put(x, not_offloaded(sharding)), sharding)
    if x.is_fully_addressable and not sharding.is_fully_addressable:
        if is_key(x.dtype):
            data = put(jax.random.key_data(x), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return _from_equal_copies(np.asarray(x), sharding)
    return jax.device_put(x, sharding)


def to_device(path: str, value: Any, sharding: Sharding | None = None) -> Any:
    """Make `value` a JAX array. On the CPU `device_put` shares NumPy's memory, hence the copy."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, (*HOST_ARRAYS, *NUMBERS)):
        return _from_equal_copies(to_host(path, value), sharding)
    raise ArgumentTypeError(
        f"'{shorten(path)}' is a {type(value).__name__}, where an array is needed. "
        "Give it a value or leave it out; pt.materialize makes arrays from specs."
    )


def from_host(x: Array, sharding: Sharding | None) -> jax.Array:
    """The NumPy array `x` on devices. Each process gives its own part, and asks no other.

    `device_put` would gather every process's copy and compare them with `==`, which a NaN fails.
    """
    if sharding is not None and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__, x.dtype)
    result: jax.Array = jax.device_put(x, sharding)
    return result


def _from_equal_copies(x: Array, sharding: Sharding | None) -> jax.Array:
    """`from_host`, for a value that the processes may not agree on."""
    spans = sharding is not None and not sharding.is_fully_addressable
    if spans and _is_everywhere(sharding) and not processes_agree(x.tobytes()):
        raise PlacementError(
            f"The processes hold different values for one {x.dtype}{list(x.shape)} array.\n"
            "Make it from the same key in each, or join their rows with placement.batch."
        )
    return from_host(x, sharding)


def _is_everywhere(sharding: Any) -> bool:
    processes = {device.process_index for device in sharding.device_set}
    return bool(len(processes) == jax.process_count())


def from_each_process(data: bytes) -> list[bytes]:
    """The `data` of each process. All of them call this, with the same number of bytes."""
    from jax.experimental import multihost_utils

    rows = multihost_utils.process_allgather(np.frombuffer(data, np.uint8))
    return [row.tobytes() for row in rows]


def processes_agree(data: bytes) -> bool:
    """Whether all processes have the same `data`. All of them call this."""
    return len(set(from_each_process(hashlib.sha256(data).digest()))) == 1


def distinct_shards(x: jax.Array) -> dict[str, Any]:
    """One copy of each shard that this process holds, by the text of its index."""
    return {str(shard.index): shard.data for shard in x.addressable_shards}


def move_beside(x: Any, sharding: Any) -> Any:
    """Copy `x` to the devices of `sharding`, if it is committed to others."""
    if is_concrete(x) and x.committed and home_of(x.sharding) != home_of(sharding):
        return move_each([x], [replicated(sharding)])[0]
    return x


def move_each(arrays: Sequence[Array], shardings: Sequence[Sharding | None]) -> tuple[Any, ...]:
    """Put each array into its sharding. One whose sharding is `None` stays as it is."""
    if not jax.sharding.get_mesh().empty:
        # Every program runs on the mesh of the context, and refuses arrays committed elsewhere.
        shardings = [s if isinstance(s, NamedSharding) else None for s in shardings]
    return tuple(x if s is None else put(x, s) for x, s in zip(arrays, shardings, strict=True))


def gather(arrays: Sequence[Array]) -> tuple[Any, ...]:
    """Bring `arrays` to the devices of the first that is committed to some."""
    placed = sorted(filter(is_concrete, arrays), key=lambda x: not x.committed)
    whole = replicated(placed[0].sharding)
    is_away = (s is not None and home_of(s) != home_of(whole) for s in shardings_of(arrays))
    return move_each(arrays, [whole if away else None for away in is_away])


def to_numpy(x: Array) -> Array:
    """All of `x` on the host. Where it spans processes, each of them must call this."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = jax.device_put(x, replicated(x.sharding))
    return np.asarray(x)
