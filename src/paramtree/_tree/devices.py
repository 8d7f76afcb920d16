"""Everything that differs between JAX versions, or between Auto and Explicit mesh axes.

On Explicit axes a layout is part of an array's type, and `reshard` changes it. On Auto axes a
tracer shows no layout, and only constraints and `out_shardings` steer the compiler.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend.core import find_top_trace, get_opaque_trace_state
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from paramtree._tree.dtypes import is_key
from paramtree._tree.errors import PlacementError

current_trace: Callable[[], object] = get_opaque_trace_state

with jax.core.eval_context():
    _NO_TRACE = find_top_trace(())


def tracing() -> bool:
    """Whether the caller runs inside any JAX transform."""
    return find_top_trace(()) is not _NO_TRACE


def nowhere_else(buffers: Sequence[Any]) -> bool:
    """Whether there is no trace and no layout to keep, so that no other sharding need be read."""
    if not buffers or not only_one_cpu() or find_top_trace(()) is not _NO_TRACE:
        return False
    return type(buffers[0].sharding) is not NamedSharding


@cache
def only_one_cpu() -> bool:
    # Beside a single GPU there is always the CPU.
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def is_tracer(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_concrete(x: object) -> bool:
    """Whether `x` is a JAX array that lives on devices."""
    return isinstance(x, jax.Array) and not is_tracer(x)


def home(sharding: Sharding) -> Any:
    """Equal for arrays that one program can take together."""
    return sharding.mesh if isinstance(sharding, NamedSharding) else frozenset(sharding.device_set)


def replicated(sharding: Sharding) -> Sharding:
    """A whole copy on each of the devices of `sharding`."""
    named = isinstance(sharding, NamedSharding)
    return NamedSharding(home(sharding), PartitionSpec()) if named else sharding


def with_leading(sharding: Sharding, ndim: int) -> Sharding:
    """`sharding` for an array with `ndim` more leading axes, which are not split."""
    if not ndim or not isinstance(sharding, NamedSharding):
        return sharding
    return sharding.update(spec=PartitionSpec(*[None] * ndim, *sharding.spec))


def on_one_mesh(shardings: Sequence[Sharding]) -> tuple[Sharding, ...] | None:
    """`shardings` as the `out_shardings` of one program, or `None` where there is no mesh.

    Naming a single device would commit the results to it, and the next call would compile again.
    """
    named = next((s for s in shardings if isinstance(s, NamedSharding)), None)
    if named is None:
        return None
    whole = replicated(named)
    return tuple(s if isinstance(s, NamedSharding) else whole for s in shardings)


def on_real_devices(shardings: Sequence[Any]) -> list[Any]:
    """`shardings`, with devices for the abstract meshes that `jax.eval_shape` gives.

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


def put(x: Any, sharding: Sharding) -> Any:
    """`jax.device_put`, also from a device of this process to a mesh that spans processes."""
    if x.is_fully_addressable and not sharding.is_fully_addressable:
        if is_key(x.dtype):
            data = put(jax.random.key_data(x), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        x = np.asarray(x)
    return jax.device_put(x, sharding)


def beside(x: Any, sharding: Sharding) -> Any:
    """`x`, copied to the devices of `sharding` if it is committed to others."""
    if is_concrete(x) and x.committed and home(x.sharding) != home(sharding):
        return put(x, replicated(sharding))
    return x


def counter(value: int, buffers: Sequence[Any]) -> jax.Array:
    """An int32 scalar, laid out as a program over `buffers` would return it."""
    result: jax.Array
    if tracing():
        result, whole = jax.device_put(np.int32(value)), explicit_sharding((), *buffers)
        return result if whole is None else jax.sharding.reshard(result, whole)
    committed = [x.sharding for x in buffers if is_concrete(x) and x.committed]
    shardings = on_one_mesh(committed) or committed
    result = jax.device_put(np.int32(value), replicated(shardings[0]) if shardings else None)
    return result


def to_numpy(x: Any) -> Any:
    """All of `x` on the host. Where it spans processes, each of them must call this."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = jax.device_put(x, replicated(x.sharding))
    return np.asarray(x)


def axis_names(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)


def parts(entry: Any, mesh: Any) -> int:
    """Into how many parts one entry of a `PartitionSpec` splits its axis."""
    return int(math.prod(mesh.shape[name] for name in axis_names(entry)))


def explicit_spec(x: Any) -> tuple[Any, ...]:
    """How `x` is split over Explicit axes: an entry for each of its axes."""
    spec = jax.typeof(x).sharding.spec
    return (*spec, *[None] * (x.ndim - len(spec)))


def explicit_sharding(spec: Iterable[Any], *arrays: Any) -> NamedSharding | None:
    """`spec` on the mesh of `arrays`, or `None` unless one of them is split over Explicit axes."""
    split = next((x for x in arrays if any(explicit_spec(x))), None)
    if split is None:
        return None
    return NamedSharding(jax.typeof(split).sharding.mesh, PartitionSpec(*spec))


def _respec(x: Any, spec: tuple[Any, ...], *others: Any) -> Any:
    if spec == explicit_spec(x):
        return x
    return jax.sharding.reshard(x, explicit_sharding(spec, x, *others))


def split_like(x: Any, model: Any) -> Any:
    """`x`, split over Explicit axes as `model` is, so that the two combine."""
    return _respec(x, (None,) * (x.ndim - model.ndim) + explicit_spec(model), model)


def unsplit(x: Any, ndim: int) -> Any:
    """`x`, whole along its last `ndim` axes, so that they can be reshaped, cut or joined."""
    return _respec(x, explicit_spec(x)[: x.ndim - ndim] + (None,) * ndim)


def without_axes(spec: Iterable[Any], axes: Collection[Any]) -> tuple[Any, ...]:
    kept = (tuple(name for name in axis_names(entry) if name not in axes) for entry in spec)
    return tuple(names[0] if len(names) == 1 else names or None for names in kept)


def gather_along(x: Any, axes: Collection[Any]) -> Any:
    """`x`, no longer split over the Explicit mesh axes `axes`."""
    return _respec(x, without_axes(explicit_spec(x), axes)) if axes else x


def explicit_axes(mesh: Any) -> set[Any]:
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return {name for name, kind in kinds if kind == AxisType.Explicit}


def constrain(x: Any, sharding: NamedSharding) -> Any:
    """Give `x` the layout `sharding`, inside or outside a trace, on either kind of mesh axis."""
    if not tracing():
        return put(x, sharding)
    explicit = explicit_axes(sharding.mesh)
    auto = set(sharding.mesh.axis_names) - explicit
    for apply, own, other in (
        (jax.sharding.reshard, explicit, auto),
        (jax.lax.with_sharding_constraint, auto, explicit),
    ):
        if own:
            spec = PartitionSpec(*without_axes(sharding.spec, other))
            x = apply(x, sharding.update(spec=spec))  # type: ignore[no-untyped-call]
    return x


def created_in(fn: Callable[..., Any], sharding: NamedSharding) -> Callable[..., Any]:
    """`fn`, traced so that each device computes only its own part of the result."""

    def create(*args: Any) -> Any:
        if explicit_axes(sharding.mesh) != set(sharding.mesh.axis_names):
            return constrain(fn(*args), sharding)
        # Explicit axes would type every new array in `fn` as whole on each device.
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            return jax.sharding.auto_axes(fn, out_sharding=sharding.spec)(*args)

    return create
