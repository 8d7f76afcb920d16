"""A tree's scopes as nested rows, folded until they fit."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby, islice
from typing import TypeAlias

from paramtree._base.arrays import ArrayType
from paramtree._base.dtypes import DType
from paramtree._base.messages import count
from paramtree._base.paths import MAX_DEPTH, nest
from paramtree._inspect.footprint import Footprint, Held, fullest, sum_held
from paramtree._inspect.statistics import NonFinite
from paramtree._layout.layout import CACHE_SIZE, Layout
from paramtree._layout.masks import Mask

_DIGITS = re.compile(r"([0-9]+)")
# Up to this many rows with a warning stay out of a fold. The fold's row sums the other warnings.
_MAX_SINGLED_OUT = 8
HEADINGS = ("shape", "dtype", "tags", "devices", "elements", "size", "per device")
NUMERIC = ("elements", "size", "per device")
# The texts of a row's shape, dtype, tags and devices. Pickles hold them as a plain tuple.
_Cells = tuple[str, str, str, str]
_Nested: TypeAlias = "int | Mapping[str, _Nested]"  # Scopes, with the position of each leaf.


@dataclass
class Line:
    """A leaf, a scope, or a run of siblings that is folded away."""

    name: str
    leaves: int = 0
    elements: int = 0
    nbytes: int = 0
    index: int | None = None  # A leaf's position in the layout.
    cells: _Cells = ("", "", "", "")
    children: list["Line"] = field(default_factory=list)
    signature: int = 0  # Equal for subtrees that differ in nothing but their own name.
    is_scope: bool = False
    held: Held = ()
    nan: int = 0
    inf: int = 0
    unsplit: int = 0  # How many leaves `fsdp` had to replicate.

    def columns(self) -> dict[str, str]:
        """Its text under each of `HEADINGS`."""
        shape, dtype, tags, devices = self.cells
        return {
            "shape": count(self.leaves, "leaf", "leaves") if self.index is None else shape,
            "dtype": dtype,
            "tags": tags,
            "devices": devices,
            "elements": f"{self.elements:,}",
            "size": size_text(self.nbytes),
            "per device": size_text(fullest(self.held)),
        }

    @property
    def warning(self) -> str:
        parts = []
        if self.nan or self.inf:
            parts.append(nonfinite_text(self.nan, self.inf))
        if self.unsplit:
            parts.append(f"{self.unsplit:,} not split" if self.index is None else "not split")
        return ", ".join(parts)

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Line"]]:
        for child in self.children:
            yield level, child
            yield from child.walk(level + 1)


@lru_cache(CACHE_SIZE)  # Each layer repeats the names of its leaves.
def natural(name: str) -> tuple[str | tuple[int, str, str], ...]:
    """A sort key under which `layer2` comes before `layer10`."""
    parts = _DIGITS.split(name)  # Text and digits alternate.
    return tuple(_number_key(part) if i % 2 else part for i, part in enumerate(parts))


def _number_key(digits: str) -> tuple[int, str, str]:
    """Sorts as the number would. `int` refuses very long ones, and a file may hold any name."""
    significant = digits.lstrip("0")
    return len(significant), significant, digits


@lru_cache(CACHE_SIZE)
def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.95 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def nonfinite_text(nan: int, inf: int) -> str:
    return ", ".join(f"{n:,} {kind}" for n, kind in ((nan, "NaN"), (inf, "inf")) if n)


def outline(
    layout: Layout, described: Sequence[ArrayType], footprints: Sequence[Footprint]
) -> Line:
    """The root of the tree. There is a footprint for each buffer."""

    def leaf(name: str, i: int) -> Line:
        shape, dtype = described[i]
        where = footprints[layout.places[i].buffer]
        tags = ", ".join(sorted(layout.tags[i]))
        cells = str(shape), _dtype_text(dtype), tags, where.text
        elements = math.prod(shape)
        nbytes = elements * getattr(dtype, "itemsize", 0)
        return Line(
            name,
            leaves=1,
            elements=elements,
            nbytes=nbytes,
            index=i,
            cells=cells,
            signature=hash(cells),
            held=where.held(nbytes),
        )

    def build(name: str, node: _Nested) -> Line:
        if isinstance(node, int):
            return leaf(name, node)
        return _scope(name, [build(key, node[key]) for key in sorted(node, key=natural)])

    return build("", nest(layout.index))


@lru_cache(CACHE_SIZE)  # NumPy spells the name out anew each time, which is slow.
def _dtype_text(dtype: DType | None) -> str:
    return "" if dtype is None else str(dtype)


def with_unsplit(root: Line, unsplit: Mask) -> Line:
    """Warn of the leaves that `fsdp` has to replicate."""
    return _with_warnings(root, lambda i, line: replace(line, unsplit=unsplit[i]))


def with_nonfinite(root: Line, layout: Layout, counts: Mapping[str, NonFinite]) -> Line:
    """Warn of the leaves that hold NaN or infinity."""

    def mark(i: int, line: Line) -> Line:
        nan, inf = counts.get(layout.paths[i], (0, 0))
        return replace(line, nan=nan, inf=inf)

    return _with_warnings(root, mark) if counts else root


def _with_warnings(line: Line, mark: Callable[[int, Line], Line]) -> Line:
    """Let `mark` set the counts of each leaf, by its position, and sum them in the scopes above."""
    if line.index is None:
        return _scope(line.name, [_with_warnings(child, mark) for child in line.children])
    marked = mark(line.index, line)
    if marked == line:
        return line
    # With its old signature, a layer that has a warning would be folded among those without.
    return replace(marked, signature=hash((line.signature, True)))


def _scope(name: str, children: list[Line]) -> Line:
    scope = Line(name, children=children, is_scope=True)
    for child in children:
        scope.leaves += child.leaves
        scope.elements += child.elements
        scope.nbytes += child.nbytes
        scope.nan += child.nan
        scope.inf += child.inf
        scope.unsplit += child.unsplit
    scope.cells = _cells_of_scope(frozenset([child.cells for child in children]))
    scope.signature = hash(tuple([(child.name, child.signature) for child in children]))
    scope.held = sum_held([child.held for child in children])
    return scope


@lru_cache(CACHE_SIZE)  # Equal layers have equal cells.
def _cells_of_scope(of_children: frozenset[_Cells]) -> _Cells:
    """A scope shows every dtype below it, and the tags and devices that all there agree on."""
    dtypes: set[str] = set()
    tags = set()
    devices = set()
    for _, their_dtypes, their_tags, their_devices in of_children:
        dtypes.update(filter(None, their_dtypes.split(", ")))
        tags.add(their_tags)
        devices.add(their_devices)
    return "", ", ".join(sorted(dtypes, key=natural)), _agreed(tags), _agreed(devices)


def _agreed(texts: set[str]) -> str:
    return texts.pop() if len(texts) == 1 else ""


def fold(root: Line, depth: int | None, budget: int) -> Line:
    """Cut `root` at `depth`. Without one, keep the most that fits into `budget` rows."""
    if depth is not None:
        return _cut(root, depth, None)
    if _fits(root, budget):
        return root
    shown = _cut(root, 1, budget // 2)
    for level in range(2, MAX_DEPTH + 1):
        deeper = _cut(root, level, budget // 2)
        if deeper == shown or not _fits(deeper, budget):
            break
        shown = deeper
    return shown


def _fits(root: Line, budget: int) -> bool:
    return next(islice(root.walk(), budget, None), None) is None


def _cut(line: Line, depth: int, width: int | None) -> Line:
    """Keep `depth` levels below `line`, and fold each scope to about `width` rows."""
    children = line.children if depth and line.is_scope else []
    if width is not None:
        children = narrow(_alike_runs(children), width)
    return replace(line, children=[_cut(child, depth - 1, width) for child in children])


def fewer(lines: list[Line], width: int) -> list[Line]:
    """Fold `lines`, if there are more than `width`."""
    return lines if len(lines) <= width else narrow(_alike_runs(lines), width)


def _alike_runs(lines: list[Line]) -> list[list[Line]]:
    """Group `lines`: each run of equal layers is its first, and then all the others."""
    groups: list[list[Line]] = []
    for _, alike in groupby(lines, lambda line: (_DIGITS.sub("", line.name), line.signature)):
        first, *others = alike
        groups.append([first])
        if len(others) > 2:
            groups.append(others)
        else:  # So few are not worth a fold.
            groups += [[line] for line in others]
    return groups


def narrow(groups: list[list[Line]], width: int) -> list[Line]:
    """A row for each of the first `width` groups, and few for the rest."""
    lines = [_fold(group, "alike, to") for group in groups[:width]]
    rest = [line for group in groups[width:] for line in group]
    singled_out = set(islice((line.name for line in rest if line.warning), _MAX_SINGLED_OUT))
    for alone, run in groupby(rest, lambda line: line.name in singled_out):
        if alone:
            lines += run
        else:
            lines.append(_fold(list(run), "to"))
    return lines


def _fold(lines: list[Line], label: str) -> Line:
    if len(lines) == 1:
        return lines[0]
    name = f"... {len(lines):,} more {label} {lines[-1].name}"
    return replace(_scope(name, lines), is_scope=False)
