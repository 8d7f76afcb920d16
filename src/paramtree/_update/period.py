"""`step=` and `every=`: whether an update is due."""

import operator
from typing import SupportsIndex, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import Array
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten

# The step, or what stands in for it: a multiple of the period when an update is due.
Phase = Array | np.int32 | None


def is_due(step: Phase, every: int) -> Array | np.bool_ | None:
    """Whether `step` is a multiple of `every`. `None`, for no step, stands for always."""
    if step is None:
        return None
    info = jnp.iinfo(step.dtype)
    if every <= info.max:
        return step % np.asarray(every, step.dtype) == 0
    # The period does not fit into the dtype of the step, which holds hardly any multiple of it.
    return (step == 0) | ((step == info.min) & (every == -info.min))


def phase_of(step: ArrayLike | None, every: int, what: str) -> Phase:
    """Check `step` and `every`, and bring the step into a form that one program serves."""
    if not isinstance(every, (int, np.integer)) or every < 1:
        raise ArgumentError(f"{what}: every must be a Python int of 1 or more, not {every!r}.")
    if step is None:
        if every != 1:
            raise ArgumentError(f"{what}: every={every} needs to know the step. Pass step= too.")
        return None
    if isinstance(step, jax.Array) and not step.ndim and jnp.issubdtype(step.dtype, jnp.integer):
        return step.astype(step.dtype) if step.weak_type else step
    try:
        # Reduced on the host, so that a step beyond 32 bits works.
        return np.int32(operator.index(cast(SupportsIndex, step)) % int(every) != 0)
    except TypeError:
        raise ArgumentTypeError(
            f"{what}: step is one integer, not {shorten(repr(step))}."
        ) from None
