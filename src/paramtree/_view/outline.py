"""A tree's scopes as nested rows, folded until they fit."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

from paramtree._base.dtypes import Shape
from paramtree._base.messages import count
from paramtree._base.paths import MAX_DEPTH, nest
from paramtree._layout.layout import Layout

_DIGITS = re.compile(r"([0-9]+)")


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

    def columns(self) -> list[str]:
        first = self.cells[0] if self.index is not None else count(self.leaves, "leaf", "leaves")
        return [first, *self.cells[1:], f"{self.elements:,}", size_text(self.nbytes)]

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Line"]]:
        for child in self.children:
            yield level, child
            yield from child.walk(level + 1)


HEADINGS = ("path", "shape", "dtype", "tags", "devices", "elements", "size")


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


def outline(layout: Layout, described: Sequence[tuple[Shape, Any]], devices: Sequence[str]) -> Line:
    nested: dict[str, Any] = nest({path: i for i, path in enumerate(layout.paths)})

    def build(name: str, node: Any) -> Line:
        if isinstance(node, dict):
            return _scope(name, [build(key, node[key]) for key in sorted(node, key=natural)])
        shape, dtype = described[node]
        cells = (
            str(shape),
            "" if dtype is None else str(dtype),
            ", ".join(sorted(layout.tags[node])),
            devices[node],
        )
        elements = math.prod(shape)
        return Line(
            name,
            1,
            elements,
            elements * getattr(dtype, "itemsize", 0),
            node,
            cells,
            [],
            hash(cells),
        )

    return build("", nested)


def _scope(name: str, children: list[Line]) -> Line:
    leaves, elements, nbytes = (
        sum(getattr(c, total) for c in children) for total in ("leaves", "elements", "nbytes")
    )
    # A scope shows the dtype, tags and devices that all below it agree on.
    agreed = [{child.cells[i] for child in children} for i in (1, 2, 3)]
    a, b, c = (values.pop() if len(values) == 1 else "" for values in agreed)
    signature = hash(tuple((child.name, child.signature) for child in children))
    return Line(name, leaves, elements, nbytes, None, ("", a, b, c), children, signature, True)


def folded(root: Line, depth: int | None, budget: int) -> Line:
    """`root` down to `depth`. Without one, the most of it that fits into `budget` rows."""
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
    children = line.children if depth else []
    if width is not None:
        runs = [
            list(run)
            for _, run in groupby(children, lambda c: (_DIGITS.sub("", c.name), c.signature))
        ]
        groups = [
            part
            for run in runs
            for part in ([run[:1], run[1:]] if len(run) > 3 else [[c] for c in run])
        ]
        children = [_fold(group, f"alike, to {group[-1].name}") for group in groups[:width]]
        if rest := [child for group in groups[width:] for child in group]:
            children.append(_fold(rest, f"to {rest[-1].name}"))
    return replace(line, children=[_cut(child, depth - 1, width) for child in children])


def _fold(lines: list[Line], label: str) -> Line:
    return (
        lines[0]
        if len(lines) == 1
        else replace(_scope(f"... {len(lines):,} more {label}", lines), children=[], is_scope=False)
    )
