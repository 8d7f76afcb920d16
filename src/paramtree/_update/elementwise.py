"""Rewriting the selected leaves of a tree, alone or from their partners in another."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import split_like
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.program import Columns, Scalars
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout
from paramtree._layout.masks import Mask, union
from paramtree._layout.pairing import LEAVE_OUT, check_pair, types_by_path, types_within


@dataclass(frozen=True)
class Update:
    """Elementwise arithmetic, so that it is the same on one leaf as on a buffer of many."""

    what: str
    sides = ("target", "source")
    remedy = "To update only part of the target, or from a larger source, pass where=."
    unfit_remedy = LEAVE_OUT

    def check(self, layout: Layout, modes: list[int], old: Buffers) -> None:
        """Raise for buffers that this update cannot take."""

    def prepare(self, *scalars: Any) -> tuple[Scalars, PyTree]:
        """From a call's scalars, the values for every buffer and a result for the caller."""
        return scalars, None

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        """Compute one new buffer.

        Args:
            mode: The number of the mask that has selected it.
            position: Its place among the buffers that are written.
            old: The buffer.
            *operands: Its partner, if there is a source, and then the values from `prepare`.
        """
        raise NotImplementedError


# A plan with a selector function is made anew for each call. This cache then keeps the program.
@lru_cache(CACHE_SIZE)
def update_job(
    update: Update,
    masks: tuple[Mask, ...],
    target: Layout,
    source: Layout | None = None,
    *,
    allow_extra: bool = False,
) -> UpdateJob:
    """Plan `update` on the disjoint `masks`. With `allow_extra`, `source` may have more paths."""
    work = target.subset(*masks)  # The leaves to write, in buffers that have one mode each.
    firsts = [target.index[work.paths[group[0]]] for group in work.groups]
    modes = [next(n for n, mask in enumerate(masks) if mask[i]) for i in firsts]
    target_name, source_name = update.sides
    ours = Cover(target, union(masks), target_name)
    theirs = [] if source is None else [Cover(source, source.paths_in(work), source_name)]

    def body(written: Buffers, read: Columns, scalars: Scalars, _: None) -> tuple[Buffers, PyTree]:
        old = Source(ours.layout, written)
        before = regroup(work, old)
        columns = [before]
        if source is not None:
            given = Source(theirs[0].layout, read[0])
            check_pair(
                update.what,
                (target_name, types_by_path(*old, old.layout.paths_in(work))),
                (source_name, types_within(source, *given)),
                update.remedy,
                unfit_remedy=update.unfit_remedy,
                allow_extra=allow_extra,
            )
            columns.append(tuple(map(split_like, regroup(work, given), before)))
        update.check(work, modes, before)
        values, result = update.prepare(*scalars)
        after = [
            update.apply(mode, position, *arrays, *values)
            for position, (mode, *arrays) in enumerate(zip(modes, *columns, strict=True))
        ]
        return regroup(ours.layout, (work, after), old), result

    return UpdateJob(update.what, body, ours, theirs)
