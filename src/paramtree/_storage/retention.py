"""Which steps of a run stay."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from paramtree._base.errors import FileAccessError, FileFormatError, MissingFileError
from paramtree._base.messages import notice, printable
from paramtree._storage import places, step_folder
from paramtree._storage.formats import orbax_read, safetensors
from paramtree._storage.manifest import Manifest, StepRecord
from paramtree._storage.places import Place
from paramtree._storage.refusals import damaged_file, known_damage, refuse_damage


class Step(NamedTuple):
    """What is known of a step without reading its data."""

    record: StepRecord | None = None  # Steps before 0.3.0 have none.
    leaves: frozenset[str] = frozenset()
    nonfinite: frozenset[str] = frozenset()
    is_damaged: bool = False
    is_unread: bool = False  # It cannot be judged. So it stays, and pushes no other out.

    @property
    def is_milestone(self) -> bool:
        return self.is_unread or (self.record is not None and self.record.milestone)

    @property
    def nan(self) -> float:
        """How many leaves it has recorded as not finite."""
        return math.inf if self.record is None else self.record.nan

    @property
    def has_unnamed_nans(self) -> bool:
        """Steps of 0.3.0 count their leaves with a NaN, and do not say which they are."""
        return self.record is not None and self.record.nan > 0 and self.record.nonfinite is None

    def has_finite(self, leaf: str) -> bool:
        is_known = self.record is not None and not self.has_unnamed_nans
        return is_known and leaf in self.leaves and leaf not in self.nonfinite


Steps = Mapping[int, Step]  # Rising.


def scores_of(steps: Steps) -> dict[int, float]:
    scores = {n: step.record.score for n, step in steps.items() if step.record}
    return {
        n: score
        for n, score in scores.items()
        if score is not None and not math.isnan(score) and not steps[n].is_damaged
    }


def by_score(scores: Mapping[int, float]) -> list[int]:
    """From the best. Of equals, the earlier comes first."""
    return sorted(scores, key=lambda n: (-scores[n], n))


class _Contest(NamedTuple):
    """Steps that compete for a reason to stay."""

    winners: list[int]
    losers: list[int]


def _contests_to_be_good(whole: Steps) -> Iterator[_Contest]:
    """One for each leaf that is not finite in the newest step."""
    newest_first = sorted(whole, reverse=True)
    for leaf in whole[newest_first[0]].nonfinite if whole else ():
        ranked = [n for n in newest_first if whole[n].has_finite(leaf)]
        # The tree may have changed with the very step that diverged.
        ranked = ranked or [n for n in newest_first if whole[n].nan == 0]
        if not ranked:
            # An earlier release has not recorded enough to rule its steps out.
            yield _Contest([n for n, step in whole.items() if step.record is None], [])
            ranked = [n for n in newest_first if whole[n].has_unnamed_nans]
            ranked.sort(key=lambda n: whole[n].nan)
        yield _Contest(ranked[:1], ranked[1:])


class Retention:
    """It knows a step by its version, since one that is saved again is another."""

    def __init__(self, *, keep: int | None = None, every: int | None = None, best: int = 0) -> None:
        self.keep = keep
        self.every = every
        self.best = best
        self._known: dict[Hashable, Step] = {}
        self._trusted: set[Hashable] = set()

    def trust(self, version: Hashable) -> None:
        """Note that this step has been written or read whole, and needs no verifying."""
        self._trusted.add(version)
        known_damage.discard(version)

    def new_record(
        self,
        step: int,
        old: Place | None,
        score: float | None,
        new: Manifest,
        nonfinite: Sequence[str],
    ) -> StepRecord:
        """`old` is where the step has been saved before, if anywhere."""
        is_milestone = self._is_multiple(step)
        try:
            before = None if old is None else _read_manifest(old)
        except (FileAccessError, FileFormatError) as error:
            before = None
            is_milestone |= not damaged_file(error)  # It may have been one.
        if before and before.step:
            is_milestone |= before.step.milestone
            if score is None and _hold_the_same(before, new):
                score = before.step.score  # As in a last save, after the loop.
        return StepRecord(is_milestone, len(nonfinite), score, nonfinite)

    def _is_multiple(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def kept(self, paths: Mapping[int, Place], saved: int, before: Sequence[int]) -> set[int]:
        """Of `paths`, just after the step `saved`. `before` are those that the save found."""
        if self.keep is None or saved not in paths:
            return set(paths)
        versions = {n: step_folder.version(path) for n, path in paths.items()}
        self.trust(versions[saved])
        steps = {n: self._read_or_spare(path) for n, path in paths.items()}
        if steps[saved].is_unread:  # Nothing then shows which steps are the last good ones.
            return set(paths)
        self._known = {v: self._known[v] for v in versions.values() if v in self._known}
        self._trusted.intersection_update(versions.values())
        while True:
            kept, pushing = self._choose(steps, self.keep, before)
            doubtful = [n for n in pushing if versions[n] not in self._trusted]
            if not doubtful:
                return kept
            n = max(doubtful)
            steps[n] = self._verified(paths[n], versions[n], steps[n])

    def _choose(self, steps: Steps, keep: int, before: Sequence[int]) -> tuple[set[int], set[int]]:
        """The steps that stay, and those among them that another has to make way for."""
        whole = {n: step for n, step in steps.items() if not step.is_damaged}
        oldest = min(list(whole)[-keep:], default=0)
        kept = {n for n in steps if n >= oldest or self._is_multiple(n) or steps[n].is_milestone}
        # If a step from before 0.3.0 has outlived the newest so far, `keep_every` has kept it.
        kept |= {n for n, step in whole.items() if step.record is None}.difference(before[-keep:])
        ranked = by_score(scores_of(whole))
        contests = [_Contest(ranked[: self.best], ranked[self.best :])]
        contests += _contests_to_be_good(whole)
        kept = kept.union(*(contest.winners for contest in contests))
        decisive = (contest for contest in contests if not kept.issuperset(contest.losers))
        return kept, {n for contest in decisive for n in contest.winners}

    def _verified(self, path: Place, version: Hashable, step: Step) -> Step:
        try:
            _verify(path)
        except (FileAccessError, FileFormatError) as error:
            if not damaged_file(error):
                return _spared(error)
            _note_damage(version, error)
            return step._replace(is_damaged=True)
        self.trust(version)
        return step

    def survey(self, folder: Place) -> Steps:
        """The steps that are in `folder` now. Raises where one cannot be judged."""
        while True:
            paths = step_folder.list_steps(folder)
            try:
                return {n: self._read(path) for n, path in paths.items()}
            except MissingFileError:
                # The best may have been removed just now, for a better one that is not listed.
                if paths.keys() <= step_folder.list_steps(folder).keys():
                    raise

    def _read_or_spare(self, path: Place) -> Step:
        try:
            return self._read(path)
        except (FileAccessError, FileFormatError) as error:
            return _spared(error)

    def _read(self, path: Place) -> Step:
        version = step_folder.version(path)
        step = self._known.get(version)
        if step is None:
            try:
                step = self._known[version] = _step_of(_read_manifest(path))
            except FileFormatError as error:
                if not damaged_file(error):
                    raise
                _note_damage(version, error)
                step = Step()
        return step._replace(is_damaged=version in known_damage)


def _spared(error: Exception) -> Step:
    notice(f"A step stays, since it may be one to keep. {error}")
    return Step(is_unread=True)


def _note_damage(version: Hashable, error: Exception) -> None:
    if version not in known_damage:
        notice(f"A step no longer counts. {error}")
    known_damage.add(version)


# The steps of a run share one set of paths.
_shared_set = lru_cache(4)(frozenset[str])


def _step_of(manifest: Manifest | None) -> Step:
    if manifest is None or manifest.step is None:
        return Step()
    leaves = _shared_set(tuple(path for path, _ in manifest.entries))
    return Step(manifest.step, leaves, frozenset(manifest.step.nonfinite or ()))


def _hold_the_same(a: Manifest, b: Manifest) -> bool:
    """Sums of a file and of a directory differ, so a change of format counts as new data."""

    def data(manifest: Manifest) -> object:
        types = {path: (entry.shape, entry.dtype) for path, entry in manifest.entries}
        return types, manifest.sums, manifest.extras.values

    return data(a) == data(b)


def _read_manifest(step: Place) -> Manifest | None:
    """Raises a `MissingFileError` for a step that has gone."""
    manifest = None
    try:
        with refuse_damage(step):
            if step.suffix:
                with places.open_file(step) as stream:
                    return safetensors.read_header(step, stream)[1]
            manifest = orbax_read.read_manifest(orbax_read.readable(places.current_path(step)))
    except FileFormatError:
        _check_exists(step)
        raise
    if manifest is None:
        _check_exists(step)
    return manifest


def _check_exists(step: Place) -> None:
    if not places.exists(places.current_path(step)):
        raise MissingFileError(f"Cannot load '{printable(step)}': it has been removed.")


def _verify(step: Place) -> None:
    with refuse_damage(step):
        if step.suffix:
            safetensors.verify(step)
        else:
            orbax_read.verify_all(orbax_read.readable(places.current_path(step)))
