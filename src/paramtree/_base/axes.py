"""All that differs between Auto and Explicit mesh axes.

On Explicit axes a sharding is part of an array's type, and `reshard` changes it. On Auto axes a
tracer shows no sharding, and only constraints and `out_shardings` steer the compiler.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from paramtree._base.arrays import Array, device_put
from paramtree._base.devices import move_beside, put
from paramtree._base.dtypes import canonical
from paramtree._base.offload import is_offloaded, to_device_memory, to_memory_of
from paramtree._base.shardings import out_shardings, replicated, shardings_of
from paramtree._base.tracing import is_concrete, is_tracer, tracing

T = TypeVar("T")
AnyMesh = Mesh | AbstractMesh
SpecEntry = Hashable  # For one axis of an array: `None`, a mesh axis, or a tuple of them.
# The most parts that one program cuts or joins, since compile time grows faster than their number.
# It holds whole layers of 2, 3, 4, 6, 8 or 12 leaves, so that the windows of a model are alike.
_WINDOW = 96


def axis_names(entry: SpecEntry) -> tuple[Hashable, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    if entry is None:
        return ()
    return tuple(entry) if isinstance(entry, (tuple, list)) else (entry,)


def spec_entry(names: Sequence[Hashable]) -> SpecEntry:
    """The entry of a `PartitionSpec` for these mesh axes: the inverse of `axis_names`."""
    if not names:
        return None
    return names[0] if len(names) == 1 else tuple(names)


def count_parts(entry: SpecEntry, mesh: AnyMesh) -> int:
    """Into how many parts one entry of a `PartitionSpec` splits its axis."""
    return int(math.prod(mesh.shape[name] for name in axis_names(entry)))


def explicit_spec(x: Array) -> tuple[SpecEntry, ...]:
    """How `x` is split over Explicit axes: an entry for each of its axes."""
    spec = jax.typeof(x).sharding.spec
    # Newer versions of JAX refuse to iterate over a spec with `reduced` axes.
    entries = tuple(getattr(spec, "partitions", spec))
    return entries + (None,) * (x.ndim - len(entries))


def without_reduced(x: Array) -> Array:
    """Drop any `reduced` axes from the type of `x`, since few of JAX's operations take those."""
    sharding = jax.typeof(x).sharding
    if not sharding.spec.reduced:
        return x
    return _reshard(x, sharding.update(spec=PartitionSpec(*explicit_spec(x))))


def explicit_sharding(spec: Iterable[SpecEntry], *arrays: Array) -> NamedSharding | None:
    """`spec` on the mesh of `arrays`, or `None` unless one of them is split over Explicit axes."""
    split = next((x for x in arrays if any(explicit_spec(x))), None)
    if split is None:
        return None
    return NamedSharding(jax.typeof(split).sharding.mesh, PartitionSpec(*spec))


def _reshard(x: Array, sharding: NamedSharding | None) -> Array:
    result: Array = jax.sharding.reshard(x, sharding)
    return result


def respec(x: Array, spec: tuple[SpecEntry, ...], *others: Array) -> Array:
    """Split `x` over Explicit axes as `spec` says. The mesh is that of `x`, or else of `others`."""
    if spec == explicit_spec(x):
        return x
    return _reshard(x, explicit_sharding(spec, x, *others))


def split_on(x: Array, spec: tuple[SpecEntry, ...], mesh: AbstractMesh) -> Array:
    """`respec`, for a `spec` that no array has yet."""
    if spec == explicit_spec(x):
        return x
    return _reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))


def split_like(x: Array, model: Array) -> Array:
    """Split `x` over Explicit axes as `model` is, so that the two combine."""
    return respec(x, (None,) * (x.ndim - model.ndim) + explicit_spec(model), model)


def align_leading(x: Array, model: Array) -> Array:
    """Make `x`, whose axes are the leading ones of `model`, broadcast against it."""
    if not np.ndim(x):  # With `jit` disabled, a scalar may be a Python number.
        return x
    x = respec(x, explicit_spec(model)[: x.ndim], model)
    return jax.lax.expand_dims(x, range(x.ndim, model.ndim))


def in_windows(items: Sequence[T]) -> list[Sequence[T]]:
    """Split the parts of a long cut or join, so that equal windows share a program."""
    # A full window and a remainder are two programs. One of twice the size compiles no slower.
    if len(items) <= 2 * _WINDOW:
        return [items]
    return [items[i : i + _WINDOW] for i in range(0, len(items), _WINDOW)]


def rows_of(x: Array) -> list[Array]:
    """The slices of `x` along its first axis, each split as the other axes are."""
    # Iterating over a split array would take it through the host, to the default device.
    if is_tracer(x) or isinstance(x.sharding, NamedSharding):
        _, *other_axes = explicit_spec(x)
        x = respec(x, (None, *other_axes))
    windows = in_windows(range(x.shape[0]))
    if len(windows) == 1 or tracing():
        return list(jax.numpy.unstack(x))
    rows: list[Array] = []
    for window in windows:
        rows += jax.numpy.unstack(jax.lax.dynamic_slice_in_dim(x, window[0], len(window)))
    return rows


def stack_rows(rows: Sequence[Array]) -> Array:
    """Stack `rows` on the devices of the first that is committed to some, and in its memory."""
    if not tracing() and _lie_alike(rows):
        return _stack(rows)
    model = next((x for x in rows if is_concrete(x) and x.committed), rows[0])
    if is_concrete(model):
        rows = [move_beside(x, model.sharding) for x in rows]
    split_model = to_device_memory(next(filter(on_mesh, rows), model))
    rows = [split_like(x, split_model) for x in to_device_memory(rows)]
    return to_memory_of(_stack(rows), model)


def _lie_alike(rows: Sequence[Array]) -> bool:
    """Whether all have one sharding, in the devices' own memory, so that none has to move."""
    shardings = shardings_of(rows)
    first = shardings[0]
    return shardings.count(first) == len(rows) and not is_offloaded(first)


# `jnp.stack` spends most of an eager call in Python. Leaves of one shape share this program, so a
# tree's first call compiles far less than one program for all of its leaves would.
_compiled_stack: Callable[[Sequence[Array]], Array] = jax.jit(jax.numpy.stack)


def _stack(rows: Sequence[Array]) -> Array:
    if tracing():
        return jax.numpy.stack(rows)
    windows = in_windows(rows)
    if len(windows) == 1:
        return _compiled_stack(tuple(rows))
    return jax.numpy.concatenate([_compiled_stack(tuple(window)) for window in windows])


def follow_sharding(x: Array, model: Array) -> Array:
    """Give `x`, which was not computed from `model`, the mesh and the split of `model`.

    `jit` drops an argument whose values are not read, and its devices with it. This reads `model`
    in a selection, which the compiler removes once it has passed the sharding on.
    """
    if not is_tracer(model) or not on_mesh(model):
        return x
    return jax.numpy.where(True, split_like(x, model), jax.lax.stop_gradient(model))


def mesh_of(*arrays: Array) -> AbstractMesh:
    """The mesh of the first that is on one. It is empty where none is."""
    mesh: AbstractMesh = jax.typeof(next(filter(on_mesh, arrays), arrays[0])).sharding.mesh
    return mesh


def on_mesh(x: Array) -> bool:
    return not jax.typeof(x).sharding.mesh.empty


def on_auto_axes(x: Array) -> bool:
    """Whether `x` is traced on a mesh where the compiler decides how it is split."""
    return is_tracer(x) and AxisType.Auto in jax.typeof(x).sharding.mesh.axis_types


def whole_on_auto_axes(x: Array) -> Array:
    """Tell the compiler to gather `x`. An array that is on no Auto axes stays as it is."""
    if not on_auto_axes(x):
        return x
    whole = NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec())
    gathered: Array = jax.lax.with_sharding_constraint(x, whole)
    return gathered


def unsplit(x: Array, ndim: int) -> Array:
    """Gather `x` along its last `ndim` axes, so that they can be reshaped, cut or joined."""
    return respec(x, explicit_spec(x)[: x.ndim - ndim] + (None,) * ndim)


def whole_beside(x: Array, model: Array) -> Array:
    """Gather `x` over Explicit axes, on the mesh of `model` if it is on none.

    JAX cannot always differentiate a split product by an array that is on no mesh.
    """
    mesh = mesh_of(x, model)
    if not explicit_axes(mesh):
        return x
    if is_concrete(model) and not on_mesh(x):  # Outside `jit`, `reshard` finds no devices.
        return device_put(x, replicated(model.sharding))
    return _reshard(x, NamedSharding(mesh, PartitionSpec()))


def onto_mesh(x: Array, mesh: AbstractMesh) -> Array:
    """Bring `x`, whole, to `mesh` if that has other kinds of axes, as one from `auto_axes` has."""
    if mesh.empty or mesh.axis_types == mesh_of(x).axis_types:
        return x
    return _reshard(x, NamedSharding(mesh, PartitionSpec()))


def without_axes(spec: Iterable[SpecEntry], axes: Collection[Hashable]) -> tuple[SpecEntry, ...]:
    """`spec` with the mesh axes `axes` taken out of each entry."""
    kept = ([name for name in axis_names(entry) if name not in axes] for entry in spec)
    return tuple(map(spec_entry, kept))


def gather_along(x: Array, axes: Collection[Hashable]) -> Array:
    """Gather `x` over the Explicit mesh axes `axes`."""
    return respec(x, without_axes(explicit_spec(x), axes)) if axes else x


def explicit_axes(mesh: AnyMesh) -> set[Hashable]:
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return {name for name, kind in kinds if kind == AxisType.Explicit}


def constrain(x: Array, sharding: NamedSharding) -> Array:
    """Put `x` into `sharding`, inside or outside a trace, on either kind of mesh axis."""
    if not tracing():
        return put(x, sharding)
    explicit = explicit_axes(sharding.mesh)
    auto = set(sharding.mesh.axis_names) - explicit
    if explicit:
        spec = PartitionSpec(*without_axes(sharding.spec, auto))
        x = _reshard(x, sharding.update(spec=spec))
    if auto:
        spec = PartitionSpec(*without_axes(sharding.spec, explicit))
        x = jax.lax.with_sharding_constraint(x, sharding.update(spec=spec))
    return x


def create_in(fn: Callable[..., Array], sharding: NamedSharding) -> Callable[..., Array]:
    """Wrap `fn`, so that each device computes only its own part of the result."""

    def create(*args: object) -> Array:
        if explicit_axes(sharding.mesh) != set(sharding.mesh.axis_names):
            return constrain(fn(*args), sharding)
        # Explicit axes would type every new array in `fn` as whole on each device.
        with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
            result: Array = jax.sharding.auto_axes(fn, out_sharding=sharding.spec)(*args)
        return result

    return create


def make_counter(value: int, buffers: Sequence[Array], dtype: DTypeLike = np.int32) -> jax.Array:
    """A scalar, sharded as a program over `buffers` would return it."""
    scalar = np.asarray(value, canonical(dtype))
    if tracing():
        result = device_put(scalar)
        whole = explicit_sharding((), *buffers)
        return result if whole is None else _reshard(result, whole)
    committed = [x.sharding for x in buffers if is_concrete(x) and x.committed]
    if not committed:
        return device_put(scalar)
    first, *_ = out_shardings(committed) or committed
    return device_put(scalar, replicated(first))
