"""What a run of a model gives."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import jax
from jax.tree_util import GetAttrKey

from paramtree._base.arrays import PyTree
from paramtree._base.public import Public
from paramtree._tree.export import register_export

if TYPE_CHECKING:  # Python's own type variables take no default before 3.13.
    import typing_extensions

    Out = typing_extensions.TypeVar("Out", covariant=True, default=Any)
    Aux = typing_extensions.TypeVar("Aux", covariant=True, default=Any)
else:
    Out = TypeVar("Out", covariant=True)
    Aux = TypeVar("Aux", covariant=True)


@dataclass(frozen=True, eq=False)
class Start:
    """Where a run began, which `absorb` has to know. It is the static data of a `Result`.

    Attributes:
        clock: For a run inside a model, how many of the outer call's writes it saw.
        is_on_tree: Whether the run was given a tree, and not a scope. Equality ignores this, so
            the result has the pytree structure of one that a user makes, and of an exported one.
    """

    clock: int = 0
    is_on_tree: bool = False

    def __eq__(self, other: object) -> bool:
        # A treedef from an export or an old pickle holds the clock alone, and has to match.
        return self.clock == (other.clock if isinstance(other, Start) else other)

    def __hash__(self) -> int:
        return hash(self.clock)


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
    state: PyTree = None
    # `None` stands for no entries. The results that this package makes always have a dict.
    losses: dict[str, jax.Array] = None  # type: ignore[assignment]
    watched: dict[str, jax.Array] = None  # type: ignore[assignment]
    aux: Aux = None  # type: ignore[assignment]
    metrics: PyTree = field(default=None, kw_only=True)
    _started: Start = field(default=Start(), kw_only=True, repr=False)

    def __class_getitem__(cls, types: object) -> GenericAlias:
        # `Generic` would refuse `Result[Out]`, which leaves out the type of `aux`.
        return GenericAlias(cls, types)

    @property
    def loss(self) -> jax.Array:
        """`out` plus the added losses."""
        added = self.losses or {}
        return sum(added.values(), cast(jax.Array, self.out))


_CHILDREN = ("out", "state", "losses", "watched", "aux", "metrics")


def _flatten_with_keys(result: Result) -> tuple[list[tuple[GetAttrKey, PyTree]], tuple[Start]]:
    # Functions that version 0.1.0 exported hold results with five children, without `metrics`.
    names = _CHILDREN[:-1] if result.metrics is None else _CHILDREN
    return [(GetAttrKey(name), getattr(result, name)) for name in names], (result._started,)


def _unflatten(static: tuple[Start | int], children: Iterable[PyTree]) -> Result:
    return Result(**dict(zip(_CHILDREN, children, strict=False)), _started=_read_start(static))


def _read_start(static: tuple[Start | int]) -> Start:
    (start,) = static
    return start if isinstance(start, Start) else Start(start)


def _write_static(static: tuple[Start | int]) -> list[int]:
    return [_read_start(static).clock]


jax.tree_util.register_pytree_with_keys(Result, _flatten_with_keys, _unflatten)
register_export(Result, write=_write_static)
