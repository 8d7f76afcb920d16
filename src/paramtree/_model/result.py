"""What a run of a model gives."""

from dataclasses import dataclass, field
from typing import Any

import jax

from paramtree._tree.exporting import exportable
from paramtree._tree.packed import Packed
from paramtree._tree.params import Params


class Outside(int):
    """The start of a run on a tree. It equals 0, so all such results have one pytree structure."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Result:
    """A model's output and its writes, by full path. It is a pytree.

    Attributes:
        out: What the function returned, without `aux`.
        state: All the `state` leaves, written or not, so `params.set(state)` is the next tree.
        losses: The sum of the `add_loss` calls at each path.
        watched: The values at each `watch`. It is empty except under `probe`.
        aux: The function's second result under `has_aux`, and otherwise `None`.
    """

    out: Any
    state: Params | Packed
    losses: dict[str, jax.Array]
    watched: dict[str, jax.Array]
    aux: Any = None
    # For a run inside a model, how many of the outer call's writes it saw.
    _started: int = field(default=0, kw_only=True, repr=False, metadata={"static": True})

    @property
    def loss(self) -> jax.Array:
        """`out` plus the added losses."""
        total: jax.Array = sum(self.losses.values(), self.out)
        return total


exportable(Result)
