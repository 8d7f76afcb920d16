"""`diff`: what changed from one tree to another, and how that is shown."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._base.arrays import ARRAYS, NUMBERS, ArrayType, PyTree, Shape, blocks
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import canonical, holds, is_complex, is_float0, is_floating, is_key
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import count, listing, shorten, some
from paramtree._base.paths import segments
from paramtree._base.tracing import is_concrete, tracing
from paramtree._exec.guards import check_alive
from paramtree._inspect import markup
from paramtree._inspect.outline import natural, nonfinite_text
from paramtree._layout.layout import Layout
from paramtree._layout.pairing import TypesByPath
from paramtree._layout.selectors import Where, select_paths, tags_by_path
from paramtree._tree.extras import Member, Plain, as_plain
from paramtree._tree.inventory import Inventory
from paramtree._tree.opaque import is_empty

# How far one leaf is from another, measured on the host.

# The kinds of change, in the order in which they are listed. Pickles hold these words.
GAINED, STRUCTURE, FLOAT, DISCRETE = KINDS = "gained", "structure", "float", "discrete"


class Distance(NamedTuple):
    largest: float
    relative: float
    kind: str
    remark: str = ""  # What to say in the place of the numbers.


def distance(a: Any, b: Any, rtol: float, atol: float) -> Distance | None:
    """`None` for values that are close enough, and for leaves that have none."""
    if not all(is_concrete(x) or isinstance(x, (np.ndarray, np.generic)) for x in (a, b)):
        return None
    if is_float0(a) or is_float0(b):
        return None
    if any(is_concrete(x) and is_key(x.dtype) for x in (a, b)):
        data = (to_numpy(jax.random.key_data(x)) for x in (a, b))
        same = a.dtype == b.dtype and np.array_equal(*data)
        return None if same else Distance(math.inf, math.inf, DISCRETE, "moved to another key")
    a, b = to_numpy(a), to_numpy(b)
    if a.dtype == b.dtype and all(map(np.array_equal, blocks(a), blocks(b))):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        if is_floating(a.dtype) or is_floating(b.dtype):
            return _between_floats(a, b, rtol, atol)
        return _between_integers(a, b)


def _between_floats(a: Any, b: Any, rtol: float, atol: float) -> Distance | None:
    exact = complex if is_complex(a.dtype) or is_complex(b.dtype) else float
    has_moved, peaks, changes, sizes, tallies = False, [], [], [], []
    for x, y in zip(blocks(a), blocks(b), strict=True):
        x, y = x.astype(exact), y.astype(exact)
        # An infinite mask that both have is no part of the leaf's size, and no change.
        sizes.append(_norm(np.abs(x[np.isfinite(x)])))
        changed = (x != y) & ((x == x) | (y == y))
        x, y = x[changed], y[changed]
        gap, lost = np.abs(x - y), ~np.isfinite(x) & np.isfinite(y)
        has_moved |= bool(np.any((gap > atol + rtol * np.abs(x)) | ~np.isfinite(gap)))
        peaks.append(gap.max(initial=0))
        changes.append(_norm(gap))
        tallies.append((np.isnan(y).sum(), (np.isinf(y) & ~np.isnan(y)).sum(), lost.sum()))
    if not has_moved:
        return None
    (nan, inf, n_lost), numbers = np.sum(tallies, axis=0), _measures(peaks, changes, sizes)
    if nan or inf:
        return Distance(*numbers, GAINED, nonfinite_text(nan, inf))
    return Distance(*numbers, FLOAT, "moved from NaN or infinity" if n_lost else "")


def _between_integers(a: Any, b: Any) -> Distance | None:
    # float64 cannot tell all 64-bit integers apart.
    exact = object if max(a.itemsize, b.itemsize) == 8 else float
    peaks, changes, sizes = [], [], []
    for x, y in zip(blocks(a), blocks(b), strict=True):
        gap = np.abs(x.astype(exact) - y.astype(exact)).astype(float)
        peaks.append(gap.max())
        changes.append(_norm(gap))
        sizes.append(_norm(np.abs(x.astype(float))))
    return Distance(*_measures(peaks, changes, sizes), DISCRETE) if any(peaks) else None


def _measures(peaks: list[Any], changes: list[float], sizes: list[float]) -> tuple[float, float]:
    """The largest and the relative change, from those of the blocks."""
    change, size = _norm(np.array(changes)), _norm(np.array(sizes))
    return float(np.max(peaks)), change / size if size else change * math.inf


def _norm(magnitudes: Any) -> float:
    """Scaled first, since the squares of float64 values can leave its range."""
    peak = float(magnitudes.max(initial=0))
    return peak * math.sqrt(np.square(magnitudes / peak).sum()) if 0 < peak < math.inf else peak


# The rows of a diff, with what matters most at the top, as text and as HTML.

SCREEN = 40
_FOLDED = 250  # The most rows of one kind that a page holds beyond those in view.
_COUNTERS = 4  # The rows for integers and keys, where the other kinds need the rest.
_TEXT_BAR, _HTML_BAR = 10, 16
_TITLES = {
    STRUCTURE: "Structure",
    FLOAT: "Floats, by relative change",
    DISCRETE: "Integers and keys",
}
_PLURALS = {
    GAINED: "with NaN or infinity",
    STRUCTURE: "in the structure",
    FLOAT: "floats",
    DISCRETE: "integers and keys",
}


class Change(NamedTuple):
    path: str
    kind: str
    text: str
    rank: tuple[float, ...] = ()  # Lower comes first, among those of its kind.
    relative: float | None = None  # Where it is to be shown.

    def ratio(self) -> str:
        if self.relative is None:
            return ""
        return "from zero" if math.isinf(self.relative) else f"{self.relative:.3g}"


Sections = Mapping[str, Sequence[Change]]


def in_order(changes: Sequence[Change]) -> Sections:
    ordered = sorted(changes, key=lambda change: (change.rank, natural(change.path)))
    return {kind: same for kind in KINDS if (same := [c for c in ordered if c.kind == kind])}


def _shares(sections: Sections, limit: int | None) -> dict[str, int]:
    """How many rows of each kind fit into `limit`, so that no kind crowds another out."""
    wanted = {kind: len(changes) for kind, changes in sections.items()}
    left, shares = limit or sum(wanted.values()), {}
    if DISCRETE in wanted:
        spare = left - sum(wanted.values()) + wanted[DISCRETE]
        wanted[DISCRETE] = min(wanted[DISCRETE], max(spare, _COUNTERS))
    for n, kind in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[kind] = min(wanted[kind], left // (len(wanted) - n))
        left -= shares[kind]
    return shares


def _bars(sections: Sections) -> dict[str, float]:
    """Each finite relative change, as a share of the largest."""
    finite = {c.path: c.relative for c in sections.get(FLOAT, ()) if c.relative}
    finite = {path: relative for path, relative in finite.items() if math.isfinite(relative)}
    longest = max(finite.values(), default=1)
    return {path: relative / longest for path, relative in finite.items()}


def _more(changes: Sequence[Change]) -> str:
    return f"... and {len(changes):,} more {_PLURALS[changes[0].kind]}"


def as_text(headline: str, sections: Sections, limit: int | None) -> str:
    shares, bars, rows = _shares(sections, limit), _bars(sections), []
    floats = sections.get(FLOAT, ())[: shares.get(FLOAT)]
    widths = [max((len(c.text) for c in floats), default=0)]
    widths.append(max((len(c.ratio()) for c in floats if c.path in bars), default=0))
    for kind, changes in sections.items():
        for change in changes[: shares[kind]]:
            text = f"gained {change.text}" if kind == GAINED else change.text
            if change.relative is not None:
                ratio = change.ratio()
                if math.isfinite(change.relative):
                    bar = "#" * round(_TEXT_BAR * bars.get(change.path, 0))
                    ratio = f"relative {ratio:<{widths[1]}}  {bar}"
                text = f"{text:<{widths[0]}}  {ratio}"
            rows.append((change.path, text))
        if rest := changes[shares[kind] :]:
            rows.append(("...", _more(rest).removeprefix("... ")))
    return listing(headline, rows, "", len(rows))


def as_html(headline: str, sections: Sections) -> str:
    shares, bars, body, drawn = _shares(sections, SCREEN), _bars(sections), [], list[Change]()
    for kind, changes in sections.items():
        n = shares[kind]
        drawn += (page := changes[: n + _FOLDED])
        shown = markup.names([change.path for change in page])
        rows = [_change_row(change, shown[change.path], bars) for change in page]
        if beyond := changes[n + _FOLDED :]:
            rows.append(markup.note(_more(beyond)))
        title = markup.note(_TITLES[kind], "pt-title") if kind in _TITLES else ""
        body += [title, *rows[:n]]
        if rows[n:]:
            body.append(
                markup.row([markup.cell(_more(changes[n:]), "pt-all")], "", "".join(rows[n:]))
            )
    names = (len(c.path) + 2 + (len(c.text) + 2) * (c.kind == GAINED) for c in drawn)
    texts = (len(c.text) for c in drawn if c.relative is not None)
    ratios = (len(c.ratio()) for c in drawn)
    widths = [max(20, *names, 0), _HTML_BAR + 1 + max(ratios, default=0), max(texts, default=0)]
    return markup.page(_alert(sections) + markup.note(headline), widths, "".join(body))


def _alert(sections: Sections) -> str:
    if not (paths := [change.path for change in sections.get(GAINED, ())]):
        return ""
    found = f"{count(len(paths), 'leaf', 'leaves')} gained NaN or infinity: {some(paths, 3)}"
    return markup.note(markup.text(found, 1000), "pt-alert pt-bad")


def _change_row(change: Change, path: str, bars: Mapping[str, float]) -> str:
    if change.kind == GAINED:
        return markup.row([markup.name_cell(path, change.text)], "pt-bad")
    name, text = markup.name_cell(path), markup.text(change.text)
    if change.relative is None:
        return markup.row([name, markup.cell(text, "pt-wide")])
    width = _HTML_BAR * bars.get(change.path, 0)
    bar = f'<i class="pt-bar" style="width:{width:.2f}ch"></i>' * (change.path in bars)
    return markup.row([name, markup.cell(bar + change.ratio(), "pt-values"), markup.cell(text)])


# `diff`: what changed from one tree to another.

_FIELDS = ("added", "removed", "reshaped", "retyped", "moved")


class _Object:
    """One that holds data and is no pytree. It has moved unless `==` says otherwise."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)

    def __eq__(self, other: Any) -> bool:
        try:
            return self.value is other.value or bool(self.value == other.value)
        except (ValueError, TypeError):  # It holds arrays.
            return False


_TYPES = {str: "str", bytes: "bytes", Member: "enum", _Object: "object"}


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` gives. It is false where the trees are equal, and shows as a table.

    Attributes:
        added: The paths that only the second tree has.
        removed: The paths that only the first has.
        reshaped: For each leaf with another shape, the two shapes.
        retyped: For each leaf with another dtype, the two dtypes.
        moved: For each leaf with other values, the largest absolute change. It is NaN where a NaN
            came or went, and infinite for another random key or string.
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
    described: TypesByPath
    values: Mapping[str, Plain | _Object]  # What is no array.
    read: Callable[[list[str]], Iterable[Any]]  # From some paths of `layout` to their arrays.
    check: Callable[[list[str]], None] = lambda paths: None  # Raises where it cannot give them.

    def kinds(self) -> dict[str, ArrayType]:
        """`described`, with the name of a type in the place of a dtype for each of `values`."""
        names = {path: _TYPES[type(x)] for path, x in self.values.items() if x is not None}
        return {path: ((), name) for path, name in names.items()} | dict(self.described)


def diff(
    a: PyTree, b: PyTree, *, where: "Where | None" = None, rtol: float = 0, atol: float = 0
) -> Diff:
    """What changed from `a` to `b`, by path. Tags, packing and devices do not count.

    A float has moved if any element differs by more than `atol + rtol * abs(a)`, or becomes or
    ceases to be NaN or infinite. Integers, bools, keys, strings, bytes and enum members are
    compared exactly. A Python float keeps its digits, and a dataclass is compared by its fields.
    Any other object that holds data has moved unless `==` says that it is equal.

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
        ArgumentTypeError: For the name of a file. Pass what `load` gives.

    Examples:
        >>> pt.diff({"w": 1.0, "old": 0.0}, {"w": 1.5})
        1 removed, 1 moved
          old  removed
          w    moved by up to 0.5  relative 0.5  ##########
    """
    if tracing():
        raise ArgumentError("diff needs values, so call it outside JAX transforms.")
    for name in (a, b):
        if isinstance(name, (str, os.PathLike)):
            raise ArgumentTypeError(
                f"diff compares trees, and {shorten(repr(name))} is none. For files, call "
                "pt.diff(pt.load(a), pt.load(b)), or run: paramtree diff a b"
            )
    first, second = Inventory(a, "diff"), Inventory(b, "diff")
    return compare(_side(first, second), _side(second, first), where, rtol, atol)


def _side(tree: Inventory, other: Inventory) -> Side:
    flat, partners = tree.flat, other.flat.types_by_path()
    check_alive(flat.layout.buffer_names, flat.buffers)
    dtypes = (partners.get(name, ((), None))[1] for name in flat.layout.buffer_names)
    flat = flat.with_buffers(tuple(map(_number_as_array, flat.buffers, dtypes)))
    values = {path: as_plain(value) for path, value in tree.values.items()}
    objects = {path: _Object(x) for path, x in tree.objects.items() if not is_empty(x)}
    read = partial(map, flat.by_path().__getitem__)
    return Side(flat.layout, flat.types_by_path(), {**values, **objects}, read)


def _number_as_array(x: Any, partner: Any) -> Any:
    """A Python number is exact, unless its partner is the array that JAX would make of it."""
    if type(x) not in NUMBERS:
        return x
    dtype = canonical(type(x))
    is_narrowed = partner is not None and partner == dtype and holds(dtype, x)
    with np.errstate(over="ignore"):
        return np.asarray(x, dtype if is_narrowed else None)


def compare(first: Side, second: Side, where: "Where | None", rtol: Any, atol: Any) -> Diff:
    measure = partial(distance, rtol=_tolerance(rtol, "rtol"), atol=_tolerance(atol, "atol"))
    a, b = first.kinds(), second.kinds()
    tags = tags_by_path(second.layout, b) | tags_by_path(first.layout, a)
    chosen = sorted(select_paths(tags, where, "diff"), key=segments)
    a, b = ({path: side[path] for path in chosen if path in side} for side in (a, b))
    first.check([path for path in a if path in first.described])
    second.check([path for path in b if path in second.described])
    common = [path for path in a if path in b]
    reshaped = {p: (a[p][0], b[p][0]) for p in common if a[p][0] != b[p][0]}
    retyped = {p: (a[p][1], b[p][1]) for p in common if str(a[p][1]) != str(b[p][1])}
    paired = [
        p for p in common if p not in reshaped and p in first.described and p in second.described
    ]
    # One pair is read at a time, so that files are never held whole.
    distances = zip(paired, map(measure, first.read(paired), second.read(paired)), strict=True)
    moved = {path: found for path, found in distances if found is not None}
    for path in common:
        old, new = first.values.get(path), second.values.get(path)
        if path not in retyped and old != new:
            remark = f"moved from {shorten(repr(old), 60)} to {shorten(repr(new), 60)}"
            moved[path] = Distance(math.inf, math.inf, DISCRETE, remark)
    return Diff(
        tuple(path for path in b if path not in a),
        tuple(path for path in a if path not in b),
        reshaped,
        retyped,
        {path: found.largest for path, found in moved.items()},
        {path: found.relative for path, found in moved.items()},
        _kinds={path: (found.kind, found.remark) for path, found in moved.items()},
    )


def _tolerance(value: Any, name: str) -> float:
    number = value.item() if isinstance(value, ARRAYS) and not value.ndim else value
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ArgumentError(
            f"diff: {name} is a finite number, 0 or more, not {shorten(repr(value))}."
        )
    return float(number)
