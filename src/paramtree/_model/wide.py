"""Float32 copies of 16-bit parameters, in which the gradients of many reads are summed.

JAX sums a gradient in the dtype of the array that was read, and in bfloat16 a sum stalls at 256
terms. A copy that is made within a `scan` helps only within one step of it. So the copy is made
once, where the run began, and each inner transform closes over it.
"""

import weakref

import jax

from paramtree._base.dtypes import widen
from paramtree._base.tracing import in_trace, innermost_trace
from paramtree._tree.params import Params


class WideCopies:
    """The copies of one run, each made at its first use. The inner runs share them."""

    def __init__(self, params: Params) -> None:
        self._params = params
        # JAX's leak checker would report a strong reference to the trace.
        self._trace = weakref.ref(innermost_trace())
        self._mesh = jax.sharding.get_abstract_mesh()
        self._copies: dict[str, jax.Array] = {}

    def of(self, path: str, value: jax.Array) -> jax.Array:
        """`value`, which was read at `path`, in float32 or wider."""
        dtype = widen(value.dtype)
        trace = self._trace()
        is_as_given = self._params.get(path) is value
        # Within a `shard_map`, an array from outside has no type that could be computed with.
        is_same_mesh = jax.sharding.get_abstract_mesh() == self._mesh
        if trace is None or not is_as_given or not is_same_mesh:
            return value.astype(dtype)
        if path not in self._copies:
            with in_trace(trace):
                self._copies[path] = value.astype(dtype)
        return self._copies[path]
