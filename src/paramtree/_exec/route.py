"""The one decision of how a piece of work runs."""

import enum
from collections.abc import Iterable

from jax.sharding import Sharding

from paramtree._base.devices import home_of

# Compile time grows faster than the number of leaves, and chunks of equal shapes share a program.
# 96 leaves are whole layers of 2, 3, 4, 6, 8, 12 or 16, so a model's chunks are mostly equal.
CHUNK = 96
# A full chunk and a remainder compile about as long as this, so the first call has no cliff.
MAX_LEAVES = 2 * CHUNK


class Route(enum.Enum):
    INLINE = "as part of the caller's trace"
    ONE_PROGRAM = "as one compiled call"
    STEP_BY_STEP = "as a compiled call for each chunk and each set of devices"


def route(traced: bool, shardings: Iterable[Sharding], leaves: int | None) -> Route:
    """How to run work on buffers with these `shardings`.

    Args:
        traced: Whether the caller is inside a JAX transform.
        shardings: Those of all that is written or read.
        leaves: How many the work handles one by one, or `None` if it cannot be cut into steps.
    """
    if traced:
        return Route.INLINE
    if leaves is None:
        return Route.ONE_PROGRAM
    if leaves > MAX_LEAVES or len(set(map(home_of, shardings))) > 1:
        return Route.STEP_BY_STEP
    return Route.ONE_PROGRAM
