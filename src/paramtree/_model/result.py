"""What a run of a model gives."""

from dataclasses import dataclass, field
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import jax
from jax.tree_util import GetAttrKey

from paramtree._base.public import Public
from paramtree._tree.export import register_export

if TYPE_CHECKING:  # Python's own type variables take no default before 3.13.
    import typing_extensions

    Out = typing_extensions.TypeVar("Out", covariant=True, default=Any)
    Aux = typing_extensions.TypeVar("Aux", covariant=True, default=Any)
else:
    Out, Aux = TypeVar("Out", covariant=True), TypeVar("Aux", covariant=True)


class Outside(int):
    """The start of a run on a tree. It equals 0, so all such results have one pytree structure."""


@dataclass(frozen=True, eq=False)
class Result(Generic[Out, Aux], metaclass=Public):
    """A model's output and its writes, by full path. It is a pytree.

    A loss under `scope=False` may make one itself. In an annotation, `Result[Out, Aux]` gives the
    types of `out` and `aux`.

    Attributes:
        out: What the function returned, without `aux`.
        state: From a scope, all the `state` leaves, written or not, so `params.set(state)` is the
            next tree. From a loss under `scope=False`, any tree of new values, at the paths of
            leaves that are not trained.
        losses: The sum of the `add_loss` calls at each path.
        watched: The values at each `watch`. It is empty except under `probe`.
        aux: The function's second result under `has_aux`, and otherwise `None`.
        metrics: What `minimize(metrics=)` asked for, and otherwise `None`.
    """

    out: Out
    state: Any = None
    # `None` stands for no entries. The results that this package makes always have a dict.
    losses: dict[str, jax.Array] = None  # type: ignore[assignment]
    watched: dict[str, jax.Array] = None  # type: ignore[assignment]
    aux: Aux = None  # type: ignore[assignment]
    metrics: Any = field(default=None, kw_only=True)
    # For a run inside a model, how many of the outer call's writes it saw.
    _started: int = field(default=0, kw_only=True, repr=False)

    def __class_getitem__(cls, types: Any) -> GenericAlias:
        return GenericAlias(cls, types)  # Unlike `Generic`, this lets the second be left out.

    @property
    def loss(self) -> jax.Array:
        """`out` plus the added losses."""
        total: jax.Array = sum((self.losses or {}).values(), cast(Any, self.out))
        return total


_CHILDREN = ("out", "state", "losses", "watched", "aux", "metrics")


def _flatten_with_keys(result: Result) -> tuple[list[tuple[Any, Any]], tuple[int]]:
    # Functions that version 0.1.0 exported hold results with five children.
    names = _CHILDREN[:-1] if result.metrics is None else _CHILDREN
    return [(GetAttrKey(name), getattr(result, name)) for name in names], (result._started,)


def _unflatten(static: tuple[int], children: Any) -> Result:
    return Result(**dict(zip(_CHILDREN, children, strict=False)), _started=static[0])


jax.tree_util.register_pytree_with_keys(Result, _flatten_with_keys, _unflatten)
register_export(Result)
