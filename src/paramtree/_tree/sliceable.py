"""Nodes that give their own slices, as the rest of the package sees them."""

from collections.abc import Callable
from typing import Self

from paramtree._base.arrays import PyTree


class Sliceable:
    """A node with more along its leading axis than its leaves show, such as a stacked scope."""

    def _slices(self, take: Callable[[PyTree], PyTree]) -> Self:
        """This node with only some of its slices. `take` gives those of a tree of arrays."""
        raise NotImplementedError
