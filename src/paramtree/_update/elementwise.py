"""Rewriting the selected leaves of a tree, alone or from their partners in another."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from paramtree._base.arrays import Array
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

    def prepare(self, *scalars: Any) -> tuple[tuple[Any, ...], Any]:
        """From a call's scalars, the values for every buffer and a result for the caller."""
        return scalars, None

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        """One new buffer. `operands` are its partner, if there is a source, and then the values.

        `mode` is the number of the mask that selected it, and `position` its place in the work.
        """
        raise NotImplementedError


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
    work = target.subset(*masks)
    firsts = [target.index[work.paths[group[0]]] for group in work.groups]
    modes = [next(n for n, mask in enumerate(masks) if mask[i]) for i in firsts]
    ours = Cover(target, union(masks), update.sides[0])
    theirs = [] if source is None else [Cover(source, source.paths_in(work), update.sides[1])]

    def body(written: Buffers, read: Columns, scalars: Scalars, _: None) -> tuple[Buffers, Any]:
        old = Source(ours.layout, written)
        given = [Source(cover.layout, buffers) for cover, buffers in zip(theirs, read, strict=True)]
        if source is not None:
            _check_partners(update, work, old, source, given[0], allow_extra=allow_extra)
        before = regroup(work, old)
        update.check(work, modes, before)
        values, result = update.prepare(*scalars)
        columns = [map(split_like, regroup(work, tree), before) for tree in given]
        rows = zip(modes, itertools.count(), before, *columns, strict=False)
        after = [update.apply(*row, *values) for row in rows]
        return regroup(ours.layout, (work, after), old), result

    return UpdateJob(update.what, body, ours, theirs)


def _check_partners(
    update: Update, work: Layout, old: Source, source: Layout, given: Source, *, allow_extra: bool
) -> None:
    check_pair(
        update.what,
        (update.sides[0], types_by_path(*old, old[0].paths_in(work))),
        (update.sides[1], types_within(source, *given)),
        update.remedy,
        unfit_remedy=update.unfit_remedy,
        allow_extra=allow_extra,
    )
