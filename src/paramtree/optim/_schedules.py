"""Schedules that optax lacks."""

import math
from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paramtree._base.dtypes import is_floating, widen
from paramtree._base.errors import ArgumentError


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> optax.Schedule:
    """A schedule of absolute `values`. At `step == boundary` the earlier value still holds.

    Examples:
        >>> schedule = pt.optim.piecewise_constant([2], [1.0, 0.5])
        >>> [float(schedule(step)) for step in range(4)]
        [1.0, 1.0, 1.0, 0.5]
    """
    if len(values) != len(boundaries) + 1 or any(a >= b for a, b in pairwise(boundaries)):
        raise ArgumentError(
            "piecewise_constant needs rising boundaries and one more value than boundaries, but "
            f"got {list(boundaries)} and {list(values)}."
        )
    return _PiecewiseConstant(boundaries, values)


class _PiecewiseConstant:
    def __init__(self, boundaries: Sequence[int], values: Sequence[float]) -> None:
        self._boundaries = np.asarray(boundaries).tolist()
        self._values = list(values)

    def __reduce__(self) -> tuple[object, ...]:
        return piecewise_constant, (self._boundaries, self._values)

    def __call__(self, step: int | jax.Array) -> jax.Array:
        levels = jnp.asarray(self._values, float)
        if not isinstance(step, jax.Array):  # On the host, a step may have any size.
            return levels[np.searchsorted(self._boundaries, step)]
        step = step.astype(int) if step.dtype == bool else step
        passed = 0
        edges = self._boundaries
        if not is_floating(step.dtype):
            # A boundary that the step's dtype cannot hold is always passed, or never.
            info = jnp.iinfo(step.dtype)
            passed = sum(edge < info.min for edge in edges)
            edges = [math.floor(edge) for edge in edges if info.min <= edge < info.max]
        column = np.array(edges, widen(step.dtype)).reshape(-1, *[1] * step.ndim)
        return levels[passed + jnp.sum(step.astype(column.dtype)[None] > column, 0)]
