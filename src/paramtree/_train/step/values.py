"""What the stages of a step take and give.

Unless it is a `Source`, each tuple of buffers is in the layout of the trained leaves.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from types import MappingProxyType
from typing import NamedTuple

from paramtree._base.arrays import Array
from paramtree._base.rows import Rows
from paramtree._exec.regroup import Source
from paramtree._layout.layout import Buffers
from paramtree._tree.optax_state import AnyOptState, OptaxState
from paramtree.optim._transforms import Keywords


class StepState(NamedTuple):
    """The part of a `TrainState` that a step may change."""

    params: Source  # The buffers with a trained leaf, or with state that the loss writes.
    opt_state: AnyOptState
    step: Array | None  # `Optimizer.update` counts no steps.


class Trained(NamedTuple):
    """The trained parameters and the optimizer's state: all that a dropped step leaves alone."""

    params: Buffers
    opt_state: AnyOptState


class Reduced(NamedTuple):
    """The result of stage 1: one gradient for the whole batch, and what came with it."""

    gradient: Source
    keywords: Keywords  # For the transformations. `minimize` gives the loss as `value`.
    needs_conjugate: bool  # JAX's gradient of a complex leaf does, to be a direction of ascent.
    writes: Sequence[Source] = ()  # The state that the loss has written.
    loss_scale: Array | None = None  # What the loss, and so the gradient, was multiplied by.
    rows: Mapping[str, Rows] = MappingProxyType({})  # For sparse tables, which `gradient` lacks.


class Prepared(NamedTuple):
    """The result of stage 2: the true gradient, in float32 or wider."""

    buffers: Buffers
    clip_factors: Sequence[Array]

    def clipped(self) -> Buffers:
        """Stage 3 applies the factors, so that XLA fuses them into its pass over the gradient."""
        return tuple(
            reduce(operator.mul, (factor.astype(g.dtype) for factor in self.clip_factors), g)
            for g in self.buffers
        )


class Updates(NamedTuple):
    """The result of stage 3: what to add to which values, and the next state of each rule."""

    params: Buffers  # With what the loss has written into them.
    exact: Buffers  # The same, with the residuals of those in 16 bits, in float32.
    deltas: Buffers
    states: Sequence[OptaxState]


class Report(NamedTuple):
    """What stage 4 tells the metrics."""

    gradient: Buffers  # Before clipping.
    # What was added to each parameter, before rounding. Only a step with metrics traces this.
    changes: Callable[[], Buffers]
    is_kept: Array | None  # `None` where no step is ever dropped.
