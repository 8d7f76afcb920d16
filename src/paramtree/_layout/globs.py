"""Globs over whole segments of a path, matched without backtracking."""

from collections.abc import Callable, Sequence
from itertools import groupby

from paramtree._base.paths import segments


def compile_glob(pattern: str) -> Callable[[str], bool]:
    """A test for the paths that `pattern` matches, and all paths below them."""
    if "*" not in pattern:
        below = pattern + "/"
        return lambda path: path == pattern or path.startswith(below)
    parts = segments(pattern)
    anchored = parts[0] != "**"
    runs = [
        [part.split("*") for part in run]
        for is_gap, run in groupby(parts, lambda part: part == "**")
        if not is_gap
    ]

    def matches(path: str) -> bool:
        # Whatever follows the last run is allowed, so the earliest fit of each run is the best.
        names, at = segments(path), 0
        for n, run in enumerate(runs):
            last = len(names) - len(run)
            for start in range(at, (min(last, 0) if anchored and n == 0 else last) + 1):
                if all(map(_fits, run, names[start : start + len(run)])):
                    at = start + len(run)
                    break
            else:
                return False
        return True

    return matches


def _fits(pieces: Sequence[str], name: str) -> bool:
    if len(pieces) == 1:
        return name == pieces[0]
    at, end = len(pieces[0]), len(name) - len(pieces[-1])
    if at > end or not name.startswith(pieces[0]) or not name.endswith(pieces[-1]):
        return False
    for piece in pieces[1:-1]:
        if (found := name.find(piece, at, end)) < 0:
            return False
        at = found + len(piece)
    return True
