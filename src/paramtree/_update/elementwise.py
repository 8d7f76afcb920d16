"""Rewriting the selected leaves of a tree, alone or from their partners in another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from paramtree._base.arrays import NO_ARRAY, Array, PyTree
from paramtree._base.axes import split_like
from paramtree._base.messages import shorten
from paramtree._exec.device_sets import EQUAL_PATHS, Partners
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.program import Columns, Scalars
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout
from paramtree._layout.masks import Mask, both, complement, mask_of, union
from paramtree._layout.pairing import LEAVE_OUT, TypesByPath, check_pair, types_by_path
from paramtree._layout.scopes import moved


@dataclass(frozen=True)
class Update:
    """Elementwise arithmetic, so that it is the same on one leaf as on a buffer of many."""

    what: str
    sides = ("target", "source")
    remedy = "To update only part of the target, or from a larger source, pass where=."
    unfit_remedy = LEAVE_OUT

    def check(self, layout: Layout, modes: list[int], old: Buffers, *scalars: Any) -> None:
        """Raise for buffers that this update cannot take, or not with these scalars."""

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
    partners: Partners = EQUAL_PATHS,
) -> UpdateJob:
    """Plan `update` on the disjoint `masks`. With `allow_extra`, `source` may have more paths."""
    work = target.subset(*masks)  # The leaves to write, in buffers that have one mode each.
    firsts = [target.index[work.paths[group[0]]] for group in work.groups]
    modes = [next(n for n, mask in enumerate(masks) if mask[i]) for i in firsts]
    target_name, source_name = update.sides
    ours = Cover(target, union(masks), target_name)
    theirs = []
    if source is not None:
        partners.scopes.check_source(source, update.what)
        needed = partners.scopes.in_source(source, work.paths)
        if partners.is_one_tree:  # A buffer that is donated must not stand in the call twice.
            needed = both(needed, complement(source.paths_in(ours.layout)))
        theirs.append(Cover(source, needed, source_name))

    def body(written: Buffers, read: Columns, scalars: Scalars, _: None) -> tuple[Buffers, PyTree]:
        old = Source(ours.layout, written)
        before = regroup(work, old)
        columns = [before]
        if source is not None:
            given = [Source(theirs[0].layout, read[0])]
            if partners.is_one_tree:
                given.append(old)
            pairing = _Pairing(update, Source(work, before), source, given, allow_extra)
            found = [pairing.read(*pair) for pair in partners.scopes.pairs]
            columns.append(tuple(map(split_like, regroup(work, *found), before)))
        update.check(work, modes, before, *scalars)
        values, result = update.prepare(*scalars)
        after = [
            update.apply(mode, position, *arrays, *values)
            for position, (mode, *arrays) in enumerate(zip(modes, *columns, strict=True))
        ]
        return regroup(ours.layout, (work, after), old), result

    return UpdateJob(update.what, body, ours, theirs, partners=partners)


class _Pairing(NamedTuple):
    """The two sides of an update, while its body is traced."""

    update: Update
    target: Source  # The leaves to write.
    source: Layout  # All of it, so that an error can suggest any path.
    given: Sequence[Source]  # The parts of the source that the job has taken.
    allow_extra: bool

    def read(self, ours: str, theirs: str) -> Source:
        """The partners of the leaves in the scope `ours`, from `theirs` and under our paths."""
        layout = self.target.layout
        mask = mask_of(layout.at_or_under(ours), len(layout.paths))
        self._check(mask, ours, theirs)
        part = layout.subset(mask)
        # Under the source's names the leaves have the same order, and so the same buffers.
        renamed = Layout([moved(path, ours, theirs) for path in part.paths], part.tags, part.shared)
        return Source(part, regroup(renamed, *self.given))

    def _check(self, mask: Mask, ours: str, theirs: str) -> None:
        taken: TypesByPath = {}
        for part in self.given:
            taken |= types_by_path(*part)
        paths = [self.source.paths[i] for i in self.source.at_or_under(theirs)]
        their_types = {moved(path, theirs, ours): taken.get(path, NO_ARRAY) for path in paths}
        target_name, source_name = self.update.sides
        if theirs:
            source_name += f" '{shorten(theirs)}'"
        check_pair(
            self.update.what,
            (target_name, types_by_path(*self.target, mask)),
            (source_name, their_types),
            self.update.remedy,
            unfit_remedy=self.update.unfit_remedy,
            allow_extra=self.allow_extra,
        )
