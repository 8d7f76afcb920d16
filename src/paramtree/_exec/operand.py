"""A tree as the executor sees it."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from paramtree._layout.layout import Buffers, Cover, Picks

T_co = TypeVar("T_co", covariant=True)
Shardings = tuple[Any, ...]


class Rebuild(Protocol[T_co]):
    def __call__(self, buffers: Iterable[Any], like: "Operand[Any] | None" = None, /) -> T_co:
        """A tree around other buffers. They have the shardings, shapes and dtypes of `like`."""


class Operand(Generic[T_co]):
    """Buffers, and the way back to a tree. Arrays never change, so their traits are read once."""

    __slots__ = ("buffers", "rebuild", "shardings", "types")

    def __init__(
        self, buffers: Buffers, rebuild: Rebuild[T_co], like: "Operand[Any] | None" = None
    ) -> None:
        self.buffers, self.rebuild = buffers, rebuild
        self.shardings: Shardings | None = None if like is None else like.shardings
        self.types: Any = None if like is None else like.types

    def read_shardings(self) -> Shardings:
        self.shardings = _of_each(self.buffers, "sharding")
        return self.shardings

    def read_types(self) -> Any:
        self.types = _of_each(self.buffers, "shape"), _of_each(self.buffers, "dtype")
        return self.types


def _of_each(buffers: Buffers, name: str) -> tuple[Any, ...]:
    return tuple([getattr(x, name, None) for x in buffers])


def bare(buffers: Iterable[Any]) -> Operand[Buffers]:
    """Buffers that belong to no tree."""
    return Operand(tuple(buffers), _as_tuple)


def _as_tuple(buffers: Iterable[Any], like: Any = None) -> Buffers:
    return tuple(buffers)


class Part(NamedTuple):
    """Which buffers of a tree a job takes, and their names for errors."""

    picks: Picks
    names: Sequence[str]


def covered(cover: Cover, side: str = "") -> Part:
    return Part(cover, [f"{side} {name}".lstrip() for name in cover.layout.buffer_names])


def whole(names: Sequence[str]) -> Part:
    return Part(Picks(range(len(names)), len(names)), names)
