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
    scores = {}
    for n, step in steps.items():
        if step.record is None or step.is_damaged:
            continue
        score = step.record.score
        if score is not None and not math.isnan(score):
            scores[n] = score
    return scores


def by_score(scores: Mapping[int, float]) -> list[int]:
    """The steps from the best to the worst. Of equals, the earlier comes first."""
    return sorted(scores, key=lambda n: (-scores[n], n))


class _Contest(NamedTuple):
    """Steps that compete for a reason to stay."""

    winners: list[int]
    losers: list[int]


def _contests_to_be_good(whole: Steps) -> Iterator[_Contest]:
    """For each leaf that is not finite in the newest step, the steps in which it may still be."""
    if not whole:
        return
    newest_first = sorted(whole, reverse=True)
    newest = whole[max(whole)]
    for leaf in newest.nonfinite:
        ranked = [n for n in newest_first if whole[n].has_finite(leaf)]
        if not ranked:
            # The leaf may have been added with the very step that diverged.
            ranked = [n for n in newest_first if whole[n].nan == 0]
        if not ranked:
            # An earlier release has not recorded enough to rule its steps out.
            yield _Contest([n for n, step in whole.items() if step.record is None], [])
            ranked = [n for n in newest_first if whole[n].has_unnamed_nans]
            ranked.sort(key=lambda n: whole[n].nan)
        yield _Contest(ranked[:1], ranked[1:])


class Retention:
    """Chooses the steps to keep.

    It remembers each step by its file's version, since a step that is saved again has other data.
    """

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
            if not damaged_file(error):  # The old step cannot be read, and may be a milestone.
                is_milestone = True
        if before is not None and before.step is not None:
            is_milestone |= before.step.milestone
            # A program often saves its last step again after the loop, without a score.
            if score is None and _hold_the_same(before, new):
                score = before.step.score
        return StepRecord(is_milestone, len(nonfinite), score, nonfinite)

    def _is_multiple(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def kept(self, paths: Mapping[int, Place], saved: int, before: Sequence[int]) -> set[int]:
        """The steps of `paths` that stay, now that the step `saved` has been written.

        `before` has the steps that were there when that save began.
        """
        if self.keep is None or saved not in paths:
            return set(paths)
        versions = {n: step_folder.version(path) for n, path in paths.items()}
        self.trust(versions[saved])
        steps = {n: self._read_or_spare(path, versions[n]) for n, path in paths.items()}
        if steps[saved].is_unread:  # Nothing then shows which steps are the last good ones.
            return set(paths)
        self._known = {v: self._known[v] for v in versions.values() if v in self._known}
        self._trusted.intersection_update(versions.values())
        while True:
            kept, pushing = self._choose(steps, self.keep, before)
            # A step may push another out only if its data is whole. One that fails the check
            # changes the choice, which is then made again.
            doubtful = [n for n in pushing if versions[n] not in self._trusted]
            for n in sorted(doubtful, reverse=True):
                verified = self._verified(paths[n], versions[n], steps[n])
                if verified != steps[n]:
                    steps[n] = verified
                    break
            else:
                return kept

    def _choose(self, steps: Steps, keep: int, before: Sequence[int]) -> tuple[set[int], set[int]]:
        """The steps that stay, and those among them that push another out."""
        whole = {n: step for n, step in steps.items() if not step.is_damaged}
        oldest = min(list(whole)[-keep:], default=0)
        kept = {n for n in steps if n >= oldest or self._is_multiple(n) or steps[n].is_milestone}
        # A step from before 0.3.0 has no record. If it is older than the last `keep` steps and is
        # still there, `keep_every` has kept it.
        unrecorded = {n for n, step in whole.items() if step.record is None}
        kept |= unrecorded.difference(before[-keep:])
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
                return {n: self._read(path, step_folder.version(path)) for n, path in paths.items()}
            except MissingFileError:
                # The best may have been removed just now, for a better one that is not listed.
                if paths.keys() <= step_folder.list_steps(folder).keys():
                    raise

    def _read_or_spare(self, path: Place, version: Hashable) -> Step:
        try:
            return self._read(path, version)
        except (FileAccessError, FileFormatError) as error:
            return _spared(error)

    def _read(self, path: Place, version: Hashable) -> Step:
        step = self._known.get(version)
        if step is None:
            try:
                step = _step_of(_read_manifest(path))
                self._known[version] = step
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


# The steps of a run have the same paths. Sharing one set of them saves memory in a long run.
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
            if step_folder.is_file_step(step):
                with places.open_file(step) as stream:
                    return safetensors.read_header(step, stream).manifest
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
        if step_folder.is_file_step(step):
            safetensors.verify(step)
        else:
            orbax_read.verify_all(orbax_read.readable(places.current_path(step)))
