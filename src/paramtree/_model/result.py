"""What a run of a model gives."""

from dataclasses import dataclass, field
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import jax

from paramtree._tree.exporting import exportable
from paramtree._tree.packed import Packed
from paramtree._tree.params import Params

if TYPE_CHECKING:  # Python's own type variables take no default before 3.13.
    import typing_extensions

    Out = typing_extensions.TypeVar("Out", covariant=True, default=Any)
    Aux = typing_extensions.TypeVar("Aux", covariant=True, default=Any)
else:
    Out, Aux = TypeVar("Out", covariant=True), TypeVar("Aux", covariant=True)


class Outside(int):
    """The start of a run on a tree. It equals 0, so all such results have one pytree structure."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Result(Generic[Out, Aux]):
    """A model's output and its writes, by full path. It is a pytree.

    In an annotation, `Result[Out, Aux]` gives the types of `out` and `aux`.

    Attributes:
        out: What the function returned, without `aux`.
        state: All the `state` leaves, written or not, so `params.set(state)` is the next tree.
        losses: The sum of the `add_loss` calls at each path.
        watched: The values at each `watch`. It is empty except under `probe`.
        aux: The function's second result under `has_aux`, and otherwise `None`.
    """

    out: Out
    state: Params | Packed
    losses: dict[str, jax.Array]
    watched: dict[str, jax.Array]
    aux: Aux = None  # type: ignore[assignment]
    # For a run inside a model, how many of the outer call's writes it saw.
    _started: int = field(default=0, kw_only=True, repr=False, metadata={"static": True})

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)  # Unlike `Generic`, this lets the second be left out.

    @property
    def loss(self) -> jax.Array:
        """`out` plus the added losses."""
        total: jax.Array = sum(self.losses.values(), cast(Any, self.out))
        return total


exportable(Result)
