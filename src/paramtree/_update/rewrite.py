"""Rewriting the selected leaves of one tree from their partners in another, in one dispatch."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from paramtree._exec.dispatch import Program, each
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import (
    CACHE_SIZE,
    Buffers,
    Cover,
    Layout,
    Mask,
    partners,
    subset,
    union,
)
from paramtree._layout.pairing import LEAVE_OUT, check_pair, described
from paramtree._tree.flat import Flat


@dataclass(frozen=True)
class Update:
    """Elementwise arithmetic, so that it is the same on one leaf as on a buffer of many."""

    what: str
    sides = ("target", "source")
    remedy = "To update only part of the target, or from a larger source, pass where=."
    unfit_remedy = LEAVE_OUT

    def check(self, layout: Layout, modes: list[int], old: Buffers) -> None:
        """Raise for buffers that this update cannot take."""

    def prepare(self, *extra: Any) -> tuple[tuple[Any, ...], Any]:
        """The values that every buffer gets, and a result for the caller."""
        return extra, None

    def __call__(self, mode: int, old: Any, new: Any, position: Any, *values: Any) -> Any:
        """One new buffer. `mode` is the number of the mask that selected it."""
        raise NotImplementedError


class Rewrite(NamedTuple):
    """An update, planned for two layouts."""

    written: Cover
    read: Cover
    program: Program

    def __call__(
        self, target: Flat, source: Flat, extra: tuple[Any, ...] = (), donate: bool = False
    ) -> tuple[Buffers, Any]:
        """The buffers of `target` after the update, and the result of its `prepare`."""
        written, read, program = self
        foreign = target.foreign or source.foreign
        done: tuple[Buffers, Any] = program(
            written.pick(target.buffers), read.pick(source.buffers), extra, None, donate, foreign
        )
        return done if written.whole else (written.put(target.buffers, done[0]), done[1])


@lru_cache(CACHE_SIZE)
def plan(
    update: Update, target: Layout, source: Layout, masks: tuple[Mask, ...], partial: bool
) -> Rewrite:
    """`masks` are disjoint. With `partial`, `source` may have paths that they leave out."""
    work = subset(target, *masks)
    written, read = Cover(target, union(masks)), Cover(source, partners(source, work))
    firsts = [target.index[work.paths[group[0]]] for group in work.groups]
    modes = [next(n for n, mask in enumerate(masks) if mask[i]) for i in firsts]

    def body(old: Buffers, new: Buffers, extra: Any, _: None, donate: bool = False) -> Any:
        ours = described(written.layout, old, partners(written.layout, work))
        theirs = dict.fromkeys(source.paths, ((), None)) | described(read.layout, new)
        a, b = update.sides
        check_pair(
            update.what,
            (a, ours),
            (b, theirs),
            update.remedy,
            unfit_remedy=update.unfit_remedy,
            allow_extra=partial,
        )
        before = regroup(work, (written.layout, old))
        update.check(work, modes, before)
        values, result = update.prepare(*extra)
        after = each(
            update, modes, before, regroup(work, (read.layout, new)), values, donate=donate
        )
        return regroup(written.layout, (work, after), (written.layout, old)), result

    names = [
        f"{side} {name}"
        for side, cover in zip(update.sides, (written, read), strict=True)
        for name in cover.layout.buffer_names
    ]
    whole = work is written.layout and (work.paths, work.shared) == (
        read.layout.paths,
        read.layout.shared,
    )
    return Rewrite(
        written, read, Program(update.what, body, names, len(work.groups if whole else work.paths))
    )
