"""Reading, comparing and deriving shardings. Nothing here moves an array."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, cast

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from paramtree._base.arrays import Array
from paramtree._base.errors import PlacementError
from paramtree._base.offload import is_offloaded, not_offloaded

Shardings = Sequence[Sharding]  # One for each buffer.
_SHARDING = attrgetter("sharding")


def sharding_of(x: object) -> Sharding | None:
    """The sharding of `x`, or `None` for a value that is on no device."""
    return getattr(x, "sharding", None)


def shardings_of(arrays: Sequence[Array]) -> Shardings:
    """The sharding of each. A leaf that is on no device has `None`, which `distinct` drops."""
    try:
        return tuple(map(_SHARDING, arrays))
    except AttributeError:
        return cast(Shardings, tuple(map(sharding_of, arrays)))


def distinct(shardings: Shardings) -> list[Sharding]:
    """Each once, in order. Most are the same few objects, and their hash is slow."""
    objects = dict(zip(map(id, shardings), shardings, strict=True)).values()
    return list(filter(None, objects if len(objects) < 2 else dict.fromkeys(objects)))


def are_together(shardings: Shardings) -> bool:
    """Whether one program can take arrays in all of these."""
    found = distinct(shardings)
    return len(found) < 2 or len(set(map(home_of, found))) < 2


def devices_of(sharding: Sharding) -> set[Any]:
    """Its set of devices. JAX's stubs give a device no attributes."""
    return sharding.device_set


def home_of(sharding: Sharding | None) -> Hashable:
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


def adding_axes(ndim: int) -> Callable[[Sharding], Sharding] | None:
    """`with_leading` as a job takes it, which is `None` for no change."""
    return partial(with_leading, ndim=ndim) if ndim else None


def out_shardings(shardings: Shardings) -> tuple[Sharding, ...] | None:
    """`shardings` as one program can give them, or `None` where JAX needs no telling.

    Naming a single device would commit the results to it, and the next call would compile again.
    """
    named = next((s for s in shardings if isinstance(s, NamedSharding)), None)
    if named is not None:
        whole = replicated(named)
        return tuple(s if isinstance(s, NamedSharding) else whole for s in shardings)
    return tuple(shardings) if any(map(is_offloaded, shardings)) else None


def on_real_devices(shardings: Sequence[Sharding | None]) -> list[Sharding | None]:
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
