"""`step=`, `every=` and `when=`: whether an update is due."""

import operator
from typing import NamedTuple, SupportsIndex, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import AnyArray, Array, array_argument
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten


class Timing(NamedTuple):
    """The operands that say whether an update is due. Either is `None` where it was not given."""

    phase: Array | np.int32 | None  # The step, or a stand-in that is due when the step is.
    when: AnyArray | np.bool_ | None

    def is_due(self, every: int) -> AnyArray | np.bool_ | None:
        """One bool, or one for each member. `None` stands for always."""
        if self.phase is None:
            return self.when
        is_multiple = _is_multiple(self.phase, every)
        return is_multiple if self.when is None else is_multiple & self.when


ALWAYS = Timing(None, None)


def read_timing(what: str, when: ArrayLike | None, step: ArrayLike | None, every: int) -> Timing:
    """The arguments of `what`, checked."""
    if when is None and step is None and every == 1:
        return ALWAYS
    return Timing(_phase_of(step, every, what), None if when is None else _condition(when, what))


def _condition(when: ArrayLike, what: str) -> AnyArray | np.bool_:
    condition = array_argument(when)
    if condition.dtype != np.bool_:
        raise ArgumentTypeError(
            f"{what}: when is a bool or an array of bools, not {shorten(repr(when))}. Compare a "
            "number, as in done != 0. For members by their index, use pt.put."
        )
    return condition if isinstance(condition, jax.Array) else condition[()]


def _is_multiple(step: Array | np.int32, every: int) -> Array | np.bool_:
    info = jnp.iinfo(step.dtype)
    if every <= info.max:
        return step % np.asarray(every, step.dtype) == 0
    # The period does not fit into the dtype of the step, which holds hardly any multiple of it.
    return (step == 0) | ((step == info.min) & (every == -info.min))


def _phase_of(step: ArrayLike | None, every: int, what: str) -> Array | np.int32 | None:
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
