"""`Delayed`: a tree as it was some pushes ago."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

import jax
from jax import lax

from paramtree._base.axes import counter
from paramtree._base.errors import ArgumentError
from paramtree._base.tracing import is_tracer
from paramtree._tree.exporting import exportable
from paramtree._tree.flatten import flatten
from paramtree._tree.node import Holder
from paramtree._update.targets import clone, overwrite

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Delayed(Holder, Generic[T]):
    """A ring of past versions of a tree, and itself a pytree. Make one with `of`.

    Each slot has arrays of its own, so a push writes one slot even where nothing is donated.

    Attributes:
        slots: The versions.
        cursor: The slot with the oldest one.

    Examples:
        >>> stale = pt.Delayed.of({"w": 0.0}, buffer_size=2).push({"w": 1.0})
        >>> float(stale.value["w"]), float(stale.push({"w": 2.0}).value["w"])
        (0.0, 1.0)
    """

    slots: tuple[T, ...]
    cursor: jax.Array

    @classmethod
    def of(cls, tree: T, buffer_size: int) -> "Delayed[T]":
        """`buffer_size` copies of `tree`. A size of 1 has no lag."""
        if not isinstance(buffer_size, int) or buffer_size < 1:
            raise ArgumentError(
                f"Delayed: buffer_size must be a Python int of 1 or more, not {buffer_size!r}."
            )
        slots = tuple(clone(tree) for _ in range(buffer_size))
        return cls(slots, counter(0, flatten(slots[0]).buffers))

    @property
    def value(self) -> T:
        """The tree of `buffer_size - 1` pushes before the last."""
        if not is_tracer(self.cursor):
            return self.slots[int(self.cursor)]
        flats = [flatten(slot) for slot in self.slots]
        branches = [partial(_pick, i) for i in range(len(flats))]
        return flats[0].rebuild(lax.switch(self.cursor, branches, [f.buffers for f in flats]))

    def push(self, tree: Any, *, donate: bool = False) -> Self:
        """The ring with a copy of `tree` in place of its oldest version.

        `donate` reuses the memory of that version, which is what `value` gave last.
        """
        slots = list(self.slots)
        if not is_tracer(self.cursor):
            i = int(self.cursor)
            slots[i] = overwrite(slots[i], tree, "Delayed.push", donate)
            return type(self)(tuple(slots), counter((i + 1) % len(slots), [self.cursor]))
        new = flatten(overwrite(slots[0], tree, "Delayed.push")).buffers
        for i, flat in enumerate(map(flatten, self.slots)):
            # A `where` would rewrite every slot. XLA leaves one that `cond` passes on in place.
            both = (new, flat.buffers)
            slots[i] = flat.rebuild(
                lax.cond(self.cursor == i, partial(_pick, 0), partial(_pick, 1), both)
            )
        return type(self)(tuple(slots), (self.cursor + 1) % len(slots))

    def _parameters(self) -> Any:
        return self.slots[0]

    def _map(self, on_parameters: Callable[[Any], Any], on_rest: Callable[[Any], Any]) -> Self:
        return type(self)(tuple(map(on_parameters, self.slots)), on_rest(self.cursor))


exportable(Delayed)


def _pick(i: int, options: Any) -> Any:
    return options[i]
