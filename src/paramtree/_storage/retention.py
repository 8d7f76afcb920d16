"""Which steps of a run stay."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from paramtree._base.errors import FileAccessError, FileFormatError
from paramtree._base.messages import notice
from paramtree._storage import atomic, orbax_directory, safetensors_file
from paramtree._storage.damage import refusing_damage
from paramtree._storage.manifest import StepRecord

# What counts for a step that cannot be judged: it stays, and is nobody's good step.
_UNREAD = StepRecord(milestone=True, nan=sys.maxsize)


class Retention:
    """It knows a step by its path and version, since one that is saved again is another."""

    def __init__(self, *, keep: int | None, every: int | None) -> None:
        self.keep, self.every = keep, every
        self._passed_over: dict[Path, Hashable] = {}
        self._records: dict[Path, tuple[Hashable, StepRecord | None]] = {}

    def pass_over(self, path: Path) -> None:
        self._passed_over[path] = atomic.version(path)

    def is_passed_over(self, path: Path) -> bool:
        return path in self._passed_over and self._passed_over[path] == atomic.version(path)

    def is_milestone(self, step: int, path: Path | None) -> bool:
        """`path` is where the step has been saved before, if anywhere."""
        return self._stays(step, None if path is None else self._record(path))

    def _stays(self, step: int, record: StepRecord | None) -> bool:
        return bool((self.every and step % self.every == 0) or (record and record.milestone))

    def kept(self, steps: Mapping[int, Path], before: Sequence[int]) -> set[int]:
        """Of `steps`, just after a save. `before` are those that it found. Both are rising."""
        if self.keep is None:
            return set(steps)
        records = {n: self._record(path) for n, path in steps.items()}
        self._records = {
            path: self._records[path] for path in self._records.keys() & steps.values()
        }
        whole = [n for n, path in steps.items() if not self.is_passed_over(path)]
        oldest = min(whole[-self.keep :], default=0)
        kept = {n for n in steps if n >= oldest or self._stays(n, records[n])}
        # A step from before 0.3.0 has no record, so it may be the last good one. And if it has
        # outlived the newest steps so far, `keep_every` has kept it.
        unknown = [n for n in whole if records[n] is None]
        kept |= set(unknown).difference(before[-self.keep :])
        # A leaf may hold NaN on purpose, as a best score does until there is one.
        nans = {n: record.nan for n in reversed(whole) if (record := records[n])}
        good = sorted(nans, key=nans.__getitem__)[:1]
        return kept.union(good, () if 0 in nans.values() else unknown)

    def _record(self, path: Path) -> StepRecord | None:
        version = atomic.version(path)
        if path not in self._records or self._records[path][0] != version:
            try:
                self._records[path] = version, _read_record(atomic.standing(path))
            except (FileAccessError, FileFormatError) as error:
                if not getattr(error, "_is_damage", False):
                    notice(f"A step stays, since it may be one to keep. {error}")
                    return _UNREAD
                self.pass_over(path)
                self._records[path] = version, None
        return self._records[path][1]


def _read_record(path: Path) -> StepRecord | None:
    with refusing_damage(path):
        if path.is_dir():
            manifest = orbax_directory.read_manifest(path)
        else:
            with path.open("rb") as stream:
                _, manifest = safetensors_file.read_header(path, stream)
    return manifest and manifest.step
