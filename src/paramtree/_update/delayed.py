"""`Delayed`: a tree as it was some pushes ago."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import make_counter
from paramtree._base.errors import ArgumentError
from paramtree._base.public import Public
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import Flat
from paramtree._layout.layout import Buffers
from paramtree._tree.export import register_export
from paramtree._tree.flatten import flatten
from paramtree._tree.holder import Holder, check_not_stacked
from paramtree._tree.sameness import check_same_settings, may_differ_in_settings
from paramtree._update.clone import clone
from paramtree._update.versions import in_new_containers, overwrite

T = TypeVar("T")

_MOST_SLOTS = 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Delayed(Holder, Generic[T], metaclass=Public):
    """A ring of past versions of a tree, and itself a pytree. Make one with `of`.

    Each slot has arrays of its own, so a push writes one slot even where nothing is donated. Inside
    `jit` on an accelerator it passes over all slots, and takes no branch.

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
        """`buffer_size` copies of `tree`, at most 1,024. A size of 1 has no lag."""
        if not isinstance(buffer_size, int) or not 1 <= buffer_size <= _MOST_SLOTS:
            raise ArgumentError(
                f"Delayed: buffer_size must be a Python int of 1 or more, up to {_MOST_SLOTS:,}, "
                f"not {buffer_size!r}. Each slot is a copy of the tree. For a longer lag, push "
                "less often."
            )
        slots = tuple(clone(tree) for _ in range(buffer_size))
        return cls(slots, make_counter(0, flatten(slots[0]).buffers))

    @property
    def value(self) -> T:
        """The tree of `buffer_size - 1` pushes before the last."""
        check_not_stacked(self.cursor, "Delayed.value", "ring", "cursor")
        if not is_tracer(self.cursor):
            return in_new_containers(self.slots[int(self.cursor)])
        flats = _flatten_alike("Delayed.value", self.slots)
        branches = [partial(_pick, i) for i in range(len(flats))]
        oldest = lax.switch(self.cursor, branches, [flat.buffers for flat in flats])
        return flats[0].rebuild(oldest)

    def push(self, tree: PyTree, *, donate: bool = False) -> Self:
        """The ring with a copy of `tree` in place of its oldest version.

        `donate` reuses the memory of that version, which is what `value` gave last.
        """
        check_not_stacked(self.cursor, "Delayed.push", "ring", "cursor")
        slots = list(self.slots)
        if not is_tracer(self.cursor):
            i = int(self.cursor)
            slots[i] = overwrite(slots[i], tree, "Delayed.push", donate=donate)
            return type(self)(tuple(slots), make_counter((i + 1) % len(slots), [self.cursor]))
        # The slot is not known while JAX traces, but all slots have the structure of the first.
        pushed = overwrite(slots[0], tree, "Delayed.push")
        *flats, new = _flatten_alike("Delayed.push", [*slots, pushed])
        written = lax.platform_dependent(
            self.cursor,
            new.buffers,
            [flat.buffers for flat in flats],
            cpu=_write_by_branches,
            default=_write_by_selections,
        )
        slots = [flat.rebuild(buffers) for flat, buffers in zip(flats, written, strict=True)]
        return type(self)(tuple(slots), (self.cursor + 1) % len(slots))

    def _parameters(self) -> T:
        return self.slots[0]

    def _map(
        self, on_parameters: Callable[[PyTree], PyTree], on_rest: Callable[[PyTree], PyTree]
    ) -> Self:
        return type(self)(tuple(map(on_parameters, self.slots)), on_rest(self.cursor))


register_export(Delayed)


def _flatten_alike(what: str, versions: Sequence[T]) -> list[Flat[T]]:
    """Raise if `versions` differ in more than arrays, since only those can follow a tracer."""
    flats = list(map(flatten, versions))
    if any(may_differ_in_settings(flats[0], flat) for flat in flats):
        named = {f"version {n}": version for n, version in enumerate(versions)}
        reason = "a traced cursor cannot choose among them"
        check_same_settings(what, named, flats[0].layout.index, reason=reason)
    return flats


def _write_by_branches(cursor: Array, new: Buffers, slots: list[Buffers]) -> list[Buffers]:
    """A `where` would rewrite every slot. XLA does not touch one that a `cond` passes on."""
    take_new = partial(_pick, 0)
    keep_old = partial(_pick, 1)
    return [lax.cond(cursor == i, take_new, keep_old, (new, old)) for i, old in enumerate(slots)]


def _write_by_selections(cursor: Array, new: Buffers, slots: list[Buffers]) -> list[Buffers]:
    """On an accelerator, a `cond` for each slot would make the host wait for the device."""
    written = []
    for i, old in enumerate(slots):
        is_oldest = cursor == i
        written.append(tuple(jnp.where(is_oldest, x, y) for x, y in zip(new, old, strict=True)))
    return written


def _pick(i: int, options: Sequence[Buffers]) -> Buffers:
    return options[i]
