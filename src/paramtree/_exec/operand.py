"""A tree as the executor sees it."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from paramtree._base.shardings import sharding_of
from paramtree._layout.layout import Buffers, Cover
from paramtree._layout.picks import Picks

T_co = TypeVar("T_co", covariant=True)
Shardings = tuple[Any, ...]

_sharding = attrgetter("sharding")


class Rebuild(Protocol[T_co]):
    def __call__(self, buffers: Iterable[Any], shardings: Shardings | None = None, /) -> T_co:
        """A tree around other buffers, whose shardings the caller may already know."""


class Operand(Generic[T_co]):
    """Buffers, and the way back to a tree. Arrays never move, so their shardings are read once."""

    __slots__ = ("buffers", "rebuild", "shardings")

    def __init__(self, buffers: Buffers, rebuild: Rebuild[T_co]) -> None:
        self.buffers, self.rebuild = buffers, rebuild
        self.shardings: Shardings | None = None

    def read_shardings(self) -> Shardings:
        try:
            self.shardings = tuple(map(_sharding, self.buffers))
        except AttributeError:
            self.shardings = tuple(map(sharding_of, self.buffers))
        return self.shardings


def bare(buffers: Iterable[Any]) -> Operand[Buffers]:
    """Buffers that belong to no tree."""
    return Operand(tuple(buffers), _as_tuple)


def _as_tuple(buffers: Iterable[Any], shardings: Shardings | None = None) -> Buffers:
    return tuple(buffers)


class Part(NamedTuple):
    """Which buffers of a tree a job takes, and their names for errors."""

    picks: Picks
    names: Sequence[str]


def covered(cover: Cover, side: str = "") -> Part:
    return Part(cover, [f"{side} {name}".lstrip() for name in cover.layout.buffer_names])


def whole(names: Sequence[str]) -> Part:
    return Part(Picks(range(len(names)), len(names)), names)
