"""Slices and lookups of a `Factored`. Each factor is cut along the axes that it varies along."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from paramtree._base.arrays import Array
from paramtree._base.axes import explicit_spec, respec, split_like, unsplit
from paramtree._jaxpr.gathers import index_axes, is_in_range
from paramtree._jaxpr.walk import Value, Walk, bind, type_of_atom
from paramtree.lowrank._factored import Factored, add


def static_slice(walk: Walk, eqn: JaxprEqn, operands: Sequence[Factored]) -> list[Value]:
    (weight,) = operands
    (array,) = bind(eqn, [weight.array])
    starts = eqn.params["start_indices"]
    stops = eqn.params["limit_indices"]
    strides = eqn.params["strides"] or [1] * array.ndim

    def cut(factor: Array, axis: int) -> Array:
        return lax.slice_in_dim(factor, starts[axis], stops[axis], strides[axis], axis)

    return [_sliced(weight, array, cut)]


def split(walk: Walk, eqn: JaxprEqn, operands: Sequence[Factored]) -> list[Value]:
    (weight,) = operands
    edges = np.cumsum([0, *eqn.params["sizes"]]).tolist()

    def part(n: int, array: Array) -> Factored:
        def cut(factor: Array, axis: int) -> Array:
            return lax.slice_in_dim(factor, edges[n], edges[n + 1], axis=axis)

        # A split takes all rows, so it is no lookup, and its parts may not be formed.
        return replace(_sliced(weight, array, cut), is_rows=weight.is_rows)

    return [part(n, array) for n, array in enumerate(bind(eqn, [weight.array]))]


def unstack(walk: Walk, eqn: JaxprEqn, operands: Sequence[Factored]) -> list[Value] | None:
    """The layers of a stack."""
    (weight,) = operands
    if not weight.is_shared(eqn.params["axis"]):
        return None
    layers = zip(*(bind(eqn, [x]) for x in (weight.array, weight.a, weight.b)), strict=True)
    return [replace(weight, array=array, a=a, b=b) for array, a, b in layers]


def dynamic_slice(walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value]:
    weight, *starts = operands
    (array,) = bind(eqn, [weight.array, *starts])

    def cut(factor: Array, axis: int) -> Array:
        size = array.shape[axis]
        return lax.dynamic_slice_in_dim(
            factor, starts[axis], size, axis, allow_negative_indices=False
        )

    return [_sliced(weight, array, cut)]


def _sliced(weight: Factored, array: Array, cut: Callable[[Array, int], Array]) -> Factored:
    """The part `array` of `weight`. `cut` does to one axis of a factor what was done to it."""
    axes = [axis for axis in range(array.ndim) if array.shape[axis] != weight.array.shape[axis]]

    def cut_all(factor: Array) -> Array:
        for axis in [axis for axis in axes if weight.owns(factor, axis)]:
            factor = cut(factor, axis)
        return factor

    is_rows = weight.is_rows or any(not weight.owns(weight.b, axis) for axis in axes)
    return replace(weight.changed(array, cut_all), is_rows=is_rows)


def gather(walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value] | None:
    """Rows are formed. Whole matrices out of a stack, such as experts, stay factored."""
    weight, indices = operands
    numbers = eqn.params["dimension_numbers"]
    batch_axes = numbers.operand_batching_dims
    axes = [
        axis
        for axis, size in enumerate(eqn.params["slice_sizes"])
        if size != weight.array.shape[axis] or (size == 1 and axis in numbers.start_index_map)
    ]

    if not all(map(weight.is_shared, batch_axes)):
        return None
    (array,) = bind(eqn, [weight.array, indices])
    indices = jnp.asarray(indices)

    def look_up(factor: Array) -> Array:
        if any(weight.owns(factor, axis) for axis in [*axes, *batch_axes]):
            return _gather_factor(eqn, weight, factor, indices)
        return _for_each_index(eqn, factor)

    found = weight.changed(array, look_up)
    if axes and all(map(weight.is_shared, axes)) and found.is_matrix:
        return [found.changed(array, lambda factor: unsplit(factor, factor.ndim))]
    change = split_like(jnp.broadcast_to(found.product(), array.shape), array)
    return [add(array, _as_out_of_range(eqn, change, indices))]


def _gather_factor(eqn: JaxprEqn, weight: Factored, factor: Array, indices: Array) -> Array:
    numbers = eqn.params["dimension_numbers"]
    (result,) = map(type_of_atom, eqn.outvars)
    is_own = [weight.owns(factor, axis) for axis in numbers.start_index_map]
    sizes = [
        size if weight.owns(factor, axis) else 1
        for axis, size in enumerate(eqn.params["slice_sizes"])
    ]
    params = {
        "dimension_numbers": numbers._replace(offset_dims=(*numbers.offset_dims, result.ndim)),
        "slice_sizes": (*sizes, factor.shape[-1]),
        "fill_value": 0,
    }
    if not all(is_own):
        indices = jnp.where(np.reshape(is_own, (1,) * (indices.ndim - 1) + (-1,)), indices, 0)
        params |= {"unique_indices": False, "indices_are_sorted": False}
    if (stated := eqn.params.get("out_sharding")) is not None:
        # The rows are split as the indices are.
        entries = iter(explicit_spec(indices))
        offsets = numbers.offset_dims
        spec = [None if axis in offsets else next(entries) for axis in range(result.ndim)]
        params["out_sharding"] = NamedSharding(stated.mesh, PartitionSpec(*spec, None))
    entries = enumerate(explicit_spec(weight.array))
    batched = [entry if axis in numbers.operand_batching_dims else None for axis, entry in entries]
    (rows,) = bind(eqn, [respec(factor, (*batched, None), weight.array), indices], **params)
    return rows


def _for_each_index(eqn: JaxprEqn, factor: Array) -> Array:
    """A factor that is the same for each index, with the axes of the gather's result."""
    collapsed = eqn.params["dimension_numbers"].collapsed_slice_dims
    return lax.expand_dims(lax.squeeze(factor, collapsed), index_axes(eqn))


def _as_out_of_range(eqn: JaxprEqn, change: Array, indices: Array) -> Array:
    """Treat the change at an index that is out of range as the gather treats the weight there."""
    mode = eqn.params["mode"]
    if mode == lax.GatherScatterMode.CLIP:
        return change
    is_inside = is_in_range(eqn, indices, change)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        return jnp.where(is_inside, change, 0)
    # Plain indexing reads the nearest row, and gives it no gradient.
    return jnp.where(is_inside, change, jax.lax.stop_gradient(change))
