"""What the params of a `gather` say about its result."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from paramtree._base.arrays import Array
from paramtree._base.axes import split_like
from paramtree._jaxpr.walk import type_of_atom


def index_axes(eqn: JaxprEqn) -> list[int]:
    """The axes of the result that run over the indices."""
    (result,) = map(type_of_atom, eqn.outvars)
    return [n for n in range(result.ndim) if n not in eqn.params["dimension_numbers"].offset_dims]


def is_in_range(eqn: JaxprEqn, indices: Array, result: Array) -> Array:
    """For each element of `result`, whether its index lies within the operand."""
    numbers = eqn.params["dimension_numbers"]
    operand, _ = map(type_of_atom, eqn.invars)
    room = np.subtract(operand.shape, eqn.params["slice_sizes"])
    last = room[list(numbers.start_index_map)].reshape((1,) * (indices.ndim - 1) + (-1,))
    indices = jnp.asarray(indices).astype(int)
    is_inside = ((indices >= 0) & (indices <= last.astype(indices.dtype))).all(-1)
    is_inside = jnp.broadcast_to(lax.expand_dims(is_inside, numbers.offset_dims), result.shape)
    return split_like(is_inside, result)
