"""A tree's scopes as nested rows, folded until they fit."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

from paramtree._base.arrays import ArrayType
from paramtree._base.messages import count
from paramtree._base.paths import MAX_DEPTH, nest
from paramtree._inspect.footprint import Footprint, Held, fullest, sum_held
from paramtree._layout.layout import Layout

_DIGITS = re.compile(r"([0-9]+)")
# So many rows with a warning are taken out of a fold. It counts the warnings of the rest.
_MAX_SINGLED_OUT = 8
HEADINGS = ("shape", "dtype", "tags", "devices", "elements", "size", "per device")
NUMERIC = HEADINGS[-3:]


@dataclass
class Line:
    """A leaf, a scope, or a run of siblings that is folded away."""

    name: str
    leaves: int = 0
    elements: int = 0
    nbytes: int = 0
    index: int | None = None  # A leaf's position in the layout.
    cells: tuple[str, str, str, str] = ("", "", "", "")  # Shape, dtype, tags and devices.
    children: list["Line"] = field(default_factory=list)
    signature: int = 0  # Equal for subtrees that differ in nothing but their own name.
    is_scope: bool = False
    held: Held = ()
    nan: int = 0
    inf: int = 0
    unsplit: int = 0  # How many leaves `fsdp` had to replicate.

    def columns(self) -> dict[str, str]:
        first = self.cells[0] if self.index is not None else count(self.leaves, "leaf", "leaves")
        sizes = size_text(self.nbytes), size_text(fullest(self.held))
        cells = first, *self.cells[1:], f"{self.elements:,}", *sizes
        return dict(zip(HEADINGS, cells, strict=True))

    @property
    def warning(self) -> str:
        unsplit = "not split" if self.index is not None else f"{self.unsplit:,} not split"
        found = nonfinite_text(self.nan, self.inf), unsplit if self.unsplit else ""
        return ", ".join(filter(None, found))

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Line"]]:
        for child in self.children:
            yield level, child
            yield from child.walk(level + 1)


def natural(name: str) -> list[Any]:
    """A sort key under which `layer2` comes before `layer10`."""
    parts = _DIGITS.split(name)
    return [(len(p.lstrip("0")), p.lstrip("0"), p) if i % 2 else p for i, p in enumerate(parts)]


def size_text(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.95 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"


def nonfinite_text(nan: int, inf: int) -> str:
    return ", ".join(f"{n:,} {kind}" for n, kind in ((nan, "NaN"), (inf, "inf")) if n)


def outline(
    layout: Layout, described: Sequence[ArrayType], footprints: Sequence[Footprint]
) -> Line:
    """The root of the tree. There is a footprint for each buffer."""

    def build(name: str, node: Any) -> Line:
        if isinstance(node, dict):
            return _scope(name, [build(key, node[key]) for key in sorted(node, key=natural)])
        (shape, dtype), where = described[node], footprints[layout.places[node][0]]
        tags = ", ".join(sorted(layout.tags[node]))
        cells = str(shape), "" if dtype is None else str(dtype), tags, where.text
        elements = math.prod(shape)
        nbytes = elements * getattr(dtype, "itemsize", 0)
        return Line(
            name, 1, elements, nbytes, node, cells, [], hash(cells), held=where.held(nbytes)
        )

    return build("", nest({path: i for i, path in enumerate(layout.paths)}))


def with_warnings(line: Line, of_leaf: Callable[[int], dict[str, int]]) -> Line:
    """Add the counts that `of_leaf` gives for each leaf, and sum them in the scopes above."""
    if line.index is None:
        return _scope(line.name, [with_warnings(child, of_leaf) for child in line.children])
    counts: Any = of_leaf(line.index)
    # A layer with a warning is not like those without.
    return replace(line, signature=hash((line.signature, True)), **counts) if counts else line


def with_nonfinite(root: Line, layout: Layout, counts: Mapping[str, tuple[int, int]]) -> Line:
    found = {layout.index[path]: {"nan": nan, "inf": inf} for path, (nan, inf) in counts.items()}
    return with_warnings(root, lambda i: found.get(i, {})) if found else root


def _scope(name: str, children: list[Line]) -> Line:
    totals: Any = {
        total: sum(getattr(child, total) for child in children)
        for total in ("leaves", "elements", "nbytes", "nan", "inf", "unsplit")
    }
    # A scope shows every dtype below it, and the tags and devices that all there agree on.
    dtypes = {dtype for child in children for dtype in child.cells[1].split(", ") if dtype}
    agreed = [{child.cells[i] for child in children} for i in (2, 3)]
    tags, devices = (values.pop() if len(values) == 1 else "" for values in agreed)
    return Line(
        name,
        cells=("", ", ".join(sorted(dtypes, key=natural)), tags, devices),
        children=children,
        signature=hash(tuple((child.name, child.signature) for child in children)),
        is_scope=True,
        held=sum_held(child.held for child in children),
        **totals,
    )


def fold(root: Line, depth: int | None, budget: int) -> Line:
    """Cut `root` at `depth`. Without one, keep the most that fits into `budget` rows."""
    if depth is not None or _fits(root, budget):
        return _cut(root, depth or MAX_DEPTH, None)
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
    children = line.children if depth and line.is_scope else []
    children = children if width is None else narrow(_alike_runs(children), width)
    return replace(line, children=[_cut(child, depth - 1, width) for child in children])


def fewer(lines: list[Line], width: int) -> list[Line]:
    """Fold `lines`, if there are more than `width`."""
    return lines if len(lines) <= width else narrow(_alike_runs(lines), width)


def _alike_runs(lines: list[Line]) -> list[list[Line]]:
    """Group `lines`: each run of equal layers is its first, and then all the others."""
    runs = [
        list(run) for _, run in groupby(lines, lambda c: (_DIGITS.sub("", c.name), c.signature))
    ]
    return [
        part
        for run in runs
        for part in ([run[:1], run[1:]] if len(run) > 3 else [[c] for c in run])
    ]


def narrow(groups: list[list[Line]], width: int) -> list[Line]:
    """A row for each of the first `width` groups, and few for the rest."""
    lines = [_fold(group, "alike, to") for group in groups[:width]]
    rest = [line for group in groups[width:] for line in group]
    singled_out = set(islice((line.name for line in rest if line.warning), _MAX_SINGLED_OUT))
    for alone, run in groupby(rest, lambda line: line.name in singled_out):
        members = list(run)
        lines += members if alone else [_fold(members, "to")]
    return lines


def _fold(lines: list[Line], label: str) -> Line:
    if len(lines) == 1:
        return lines[0]
    name = f"... {len(lines):,} more {label} {lines[-1].name}"
    return replace(_scope(name, lines), is_scope=False)
