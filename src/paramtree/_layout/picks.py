"""Taking some items out of a tuple and putting new ones back, with no Python code for each."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

Items = tuple[Any, ...]


def getter(positions: Sequence[int]) -> Callable[[Sequence[Any]], Items]:
    """`itemgetter`, which gives a tuple for one position and for none too."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple([items[i] for i in positions])


class Picks:
    """The items at `positions`, in that order, among `total`."""

    def __init__(self, positions: Sequence[int], total: int) -> None:
        self.whole = list(positions) == list(range(total))
        self.pick: Callable[[Sequence[Any]], Items] = tuple if self.whole else getter(positions)
        newer = {position: total + n for n, position in enumerate(positions)}
        self._merge = getter([newer.get(i, i) for i in range(total)])

    def put(self, items: Sequence[Any], new: Sequence[Any]) -> Items:
        """Replace the picked `items` with `new`."""
        return tuple(new) if self.whole else self._merge((*items, *new))
