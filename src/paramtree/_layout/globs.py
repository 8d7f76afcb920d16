"""Globs over whole segments of a path, matched without backtracking."""

from collections.abc import Callable, Sequence
from itertools import groupby, takewhile

from paramtree._base.paths import segments

_Name = Sequence[str]  # One segment of a glob: the literal pieces around each `*`.
_Run = Sequence[_Name]  # The segments between one `**` and the next.


def fixed_head(pattern: str) -> str:
    """The segments before the first wildcard. Each match is this path, or stands below it."""
    return "/".join(takewhile(lambda part: "*" not in part, segments(pattern)))


def compile_glob(pattern: str) -> Callable[[str], bool]:
    """A test for the paths that `pattern` matches, and all paths below them."""
    parts = segments(pattern)
    runs = []
    for is_gap, run in groupby(parts, lambda part: part == "**"):
        if not is_gap:
            runs.append([part.split("*") for part in run])
    starts_at_root = parts[0] != "**"

    def matches(path: str) -> bool:
        # Whatever follows the last run is allowed, so the earliest fit of each run is the best.
        names = segments(path)
        at = 0
        for run in runs:
            last_start = len(names) - len(run)
            if starts_at_root and at == 0:
                last_start = min(last_start, 0)
            start = _find_run(run, names, range(at, last_start + 1))
            if start is None:
                return False
            at = start + len(run)
        return True

    return matches


def _find_run(run: _Run, names: Sequence[str], starts: range) -> int | None:
    """The first of `starts` from which `names` fit `run`."""
    for start in starts:
        if all(map(_fits, run, names[start : start + len(run)])):
            return start
    return None


def _fits(pieces: _Name, name: str) -> bool:
    if len(pieces) == 1:
        return name in pieces
    prefix, *middle, suffix = pieces
    at = len(prefix)
    end = len(name) - len(suffix)
    if at > end or not name.startswith(prefix) or not name.endswith(suffix):
        return False
    for piece in middle:
        found = name.find(piece, at, end)
        if found < 0:
            return False
        at = found + len(piece)
    return True
