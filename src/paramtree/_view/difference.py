"""`diff`: what changed from one tree to another."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from paramtree._base.dtypes import ARRAYS, NUMBERS, Shape, canonical, holds
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._base.paths import segments
from paramtree._base.tracing import tracing
from paramtree._exec.checks import check_alive
from paramtree._layout.layout import Layout, subset
from paramtree._layout.pairing import Described, described
from paramtree._layout.selectors import Where, require_some, resolve
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import flatten, settings
from paramtree._view.changes import SCREEN, Change, Sections, as_html, as_text, in_order
from paramtree._view.distance import FLOAT, GAINED, STRUCTURE, distance

_FIELDS = ("added", "removed", "reshaped", "retyped", "moved")


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` gives. It is false where the trees are equal, and shows as a table.

    Attributes:
        added: The paths that only the second tree has.
        removed: The paths that only the first has.
        reshaped: For each leaf with another shape, the two shapes.
        retyped: For each leaf with another dtype, the two dtypes.
        moved: For each leaf with other values, the largest absolute change. It is NaN where a NaN
            came or went, and infinite for another random key.
        relative: For each of those, the norm of its change over the norm of its finite elements
            in the first tree. It is infinite from zero, and otherwise NaN or infinite as above.
    """

    added: tuple[str, ...]
    removed: tuple[str, ...]
    reshaped: dict[str, tuple[Shape, Shape]]
    retyped: dict[str, tuple[Any, Any]]
    moved: dict[str, float]
    relative: dict[str, float] = field(default_factory=dict, compare=False)
    # The kind and the remark of each moved leaf's `Distance`.
    _kinds: dict[str, tuple[str, str]] = field(default_factory=dict, compare=False, kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"relative": {}, "_kinds": {}} | state)  # Version 0.1.0 lacks these.

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in _FIELDS)

    def __repr__(self) -> str:
        return self._text(SCREEN)

    def _text(self, limit: int | None) -> str:
        sections = self._sections()
        gained = f" ({len(sections[GAINED]):,} to NaN or infinity)" if GAINED in sections else ""
        return as_text(self._headline() + gained, sections, limit)

    def _repr_html_(self) -> str:
        return as_html(self._headline(), self._sections())

    def _headline(self) -> str:
        counts = [f"{n:,} {name}" for name in _FIELDS if (n := len(getattr(self, name)))]
        return ", ".join(counts) or "no differences"

    def _sections(self) -> Sections:
        changes = list(map(self._movement, self.moved))
        for rank, name in enumerate(_FIELDS[:-1]):
            for path in (found := getattr(self, name)):
                detail = " {} -> {}".format(*found[path]) if isinstance(found, dict) else ""
                changes.append(Change(path, STRUCTURE, name + detail, (rank,)))
        return in_order(changes)

    def _movement(self, path: str) -> Change:
        (kind, remark), largest = self._kinds.get(path, (FLOAT, "")), self.moved[path]
        text, relative = remark or f"moved by up to {largest:.3g}", self.relative.get(path)
        if kind != FLOAT:
            return Change(path, kind, text)
        if remark or relative is None:
            return Change(path, kind, text, (-math.inf, -math.inf))
        return Change(path, kind, text, (-relative, -largest), relative)


class Side(NamedTuple):
    """A tree or a file."""

    layout: Layout
    described: Described
    read: Callable[[list[str]], Iterable[Any]]  # From some of its paths to their values.
    check: Callable[[list[str]], None] = lambda paths: None  # Raises where it cannot give them.


def diff(a: Any, b: Any, *, where: "Where | None" = None, rtol: float = 0, atol: float = 0) -> Diff:
    """What changed from `a` to `b`, by path. Tags, packing and devices do not count.

    A float has moved if any element differs by more than `atol + rtol * abs(a)`, or becomes or
    ceases to be NaN or infinite. Integers, bools and keys are compared exactly.

    Args:
        a: Any pytree.
        b: Any other.
        where: The leaves to compare, among those of both trees. A leaf of both has its tags in `a`.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Returns:
        A `Diff`, which is false where nothing changed, and prints as a table.

    Raises:
        ArgumentError: Inside a JAX transform, where there are no values to compare.

    Examples:
        >>> pt.diff({"w": 1.0, "old": 0.0}, {"w": 1.5})
        1 removed, 1 moved
          old  removed
          w    moved by up to 0.5  relative 0.5  ##########
    """
    if tracing():
        raise ArgumentError("diff needs values, so call it outside JAX transforms.")
    first, second = flatten(a, numbers=True), flatten(b, numbers=True)
    # A Python number that is no array counts only where both trees have its path.
    shared = first.layout.index.keys() & second.layout.index.keys()
    sides = _side(first, settings(a) - shared), _side(second, settings(b) - shared)
    return compare(*sides, where, rtol, atol)


def _side(flat: Flat[Any], ignored: set[str]) -> Side:
    check_alive(flat.layout.buffer_names, flat.buffers)
    flat = flat.holding(tuple(map(_number_as_array, flat.buffers)))
    layout = subset(flat.layout, bytes(path not in ignored for path in flat.layout.paths))
    return Side(layout, described(*flat.source), partial(map, flat.by_path().__getitem__))


def _number_as_array(x: Any) -> Any:
    if type(x) not in NUMBERS:
        return x
    dtype = canonical(type(x))
    return np.asarray(x, dtype if holds(dtype, x) else None)


def compare(first: Side, second: Side, where: "Where | None", rtol: Any, atol: Any) -> Diff:
    measure = partial(distance, rtol=_tolerance(rtol, "rtol"), atol=_tolerance(atol, "atol"))
    chosen = _chosen(first.layout, second.layout, where)
    a, b = ({p: s.described[p] for p in s.layout.paths if p in chosen} for s in (first, second))
    first.check(list(a))
    second.check(list(b))
    common = [path for path in a if path in b]
    reshaped, retyped = (
        {p: (a[p][i], b[p][i]) for p in common if a[p][i] != b[p][i]} for i in (0, 1)
    )
    paired = [path for path in common if path not in reshaped]
    # One pair is read at a time, so that files are never held whole.
    distances = zip(paired, map(measure, first.read(paired), second.read(paired)), strict=True)
    moved = {path: found for path, found in distances if found is not None}
    return Diff(
        tuple(path for path in b if path not in a),
        tuple(path for path in a if path not in b),
        reshaped,
        retyped,
        {path: found.largest for path, found in moved.items()},
        {path: found.relative for path, found in moved.items()},
        _kinds={path: (found.kind, found.remark) for path, found in moved.items()},
    )


def _chosen(a: Layout, b: Layout, where: "Where | None") -> set[str]:
    tags = dict(zip(b.paths + a.paths, b.tags + a.tags, strict=True))
    if where is None:
        return set(tags)
    paths = sorted(tags, key=segments)
    both = Layout(paths, map(tags.__getitem__, paths))
    mask = resolve(both, where, "diff")
    require_some(both, mask, "diff")
    return set(compress(paths, mask))


def _tolerance(value: Any, name: str) -> float:
    number = value.item() if isinstance(value, ARRAYS) and not value.ndim else value
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ArgumentError(
            f"diff: {name} is a finite number, 0 or more, not {shorten(repr(value))}."
        )
    return float(number)
