"""A tree in a notebook: a summary as HTML, and treescope."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from paramtree._base.errors import import_extra
from paramtree._base.messages import count, some
from paramtree._inspect import markup
from paramtree._inspect.outline import NUMERIC, Line, fewer, narrowed, natural, with_nonfinite
from paramtree._inspect.statistics import Values, nonfinite, sampled
from paramtree._layout.layout import Layout

# Which rows of a summary go into a notebook's page, and which scopes start open.

# Rows on a screen, in the page, and under one fold. And the leaves that must be in view.
_SCREEN, _PAGE, _FOLD, _IN_VIEW = 40, 400, 100, 8


@dataclass
class Branch:
    """A row, and those that it opens to. `depth` is how many more levels the user asked for."""

    name: str
    line: Line
    depth: int | None
    children: list["Branch"] = field(default_factory=list)  # Those in the page.
    is_open: bool = False

    @cached_property
    def inside(self) -> list["Branch"]:
        lines = [] if self.depth == 0 else self.line.children
        if self.depth is None and self.line.is_scope:
            lines = fewer(lines, _SCREEN)
        elif self.depth is None:
            lines = narrowed([[line] for line in lines], _FOLD)
        return [_branch(line, self.depth and self.depth - 1) for line in lines]

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Branch"]]:
        for child in self.children:
            yield level, child
            yield from child.walk(level + 1)


def _branch(line: Line, depth: int | None) -> Branch:
    """A scope with one child shares a row with it."""
    name = line.name
    while depth != 0 and len(line.children) == 1:
        line, depth = line.children[0], depth and depth - 1
        name += f"/{line.name}"
    return Branch(name + "/" * line.is_scope, line, depth)


def unfolded(root: Line, depth: int | None) -> Branch:
    """The page opens on the leaves with warnings, or else on a screen of the first ones."""
    top = Branch("", root, depth)
    screen = _Screen(top)
    room = 0 if root.warning else _SCREEN

    def leads_to_warning(branch: Branch) -> bool:
        fits = screen.rows + len(branch.inside) <= _SCREEN
        return bool(branch.line.warning) and (fits or not screen.warned)

    def shows_values(branch: Branch) -> bool:
        is_needed = branch.line.is_scope and screen.leaves < _IN_VIEW
        return is_needed or screen.rows + len(branch.inside) <= room

    screen.open(top, leads_to_warning)
    screen.open(top, shows_values)
    rows, waiting = screen.rows, deque(top.children)
    while waiting:
        branch = waiting.popleft()
        if not branch.children and (depth or rows + len(branch.inside) <= _PAGE):
            branch.children = branch.inside
            rows += len(branch.children)
        waiting += branch.children
    return top


class _Screen:
    """Counts what is in view while scopes are opened."""

    def __init__(self, top: Branch) -> None:
        self.rows = self.leaves = self.warned = 0
        self._show(top)

    def _show(self, branch: Branch) -> None:
        branch.children, branch.is_open = branch.inside, True
        ends = [child.line for child in branch.children if not child.inside]
        self.rows += len(branch.children)
        self.leaves += len(ends)
        self.warned += sum(bool(line.warning) for line in ends)

    def open(self, branch: Branch, wanted: Callable[[Branch], bool]) -> None:
        for child in branch.children:
            if not child.is_open and child.inside and wanted(child):
                self._show(child)
            self.open(child, wanted)


# A summary as HTML.

_HISTOGRAM = 12  # Its width in characters.
# Where all leaves agree in one of these, it is said once, below the table.
_OFTEN_EQUAL = {"tags": "tagged {}", "devices": "devices: {}"}


def render_html(
    root: Line,
    depth: int | None,
    headings: Sequence[str],
    total: str,
    advice: str,
    tree: tuple[Layout, Sequence[Any]],
) -> str:
    counts = nonfinite(*tree)
    top = unfolded(with_nonfinite(root, tree[0], counts), depth)
    branches = list(top.walk())
    values = sampled(*tree, {branch.line.index for _, branch in branches})
    rows = [branch.line.columns() for _, branch in branches]
    common = {key: value for key in _OFTEN_EQUAL if (value := root.columns()[key])}
    shown = [key for key in headings if key not in common and any(row[key] for row in rows)]
    names = (2 * level + len(b.name) + len(b.line.warning) + 4 for level, b in branches)
    labels = (max(len(v.moments("+")), math.ceil(len(v.span()) / 1.2)) for v in values.values())
    widths = [max(names, default=6), *[_HISTOGRAM + max(labels, default=0)] * bool(values)]
    widths += [max(len(key), *(len(row[key]) for row in rows)) for key in shown]
    head = [markup.name_cell("path"), markup.cell("values") * bool(values)]
    head += [_cell(key, key) for key in shown]
    body = _rows(top, 0, shown, values)
    below = [total, *(_OFTEN_EQUAL[key].format(markup.text(own)) for key, own in common.items())]
    return markup.page(
        _alerts(sorted(counts, key=natural), advice),
        widths,
        markup.row(head, "pt-dim") + body,
        markup.note("; ".join(below)),
    )


def _alerts(paths: Sequence[str], advice: str) -> str:
    found = f"NaN or infinity in {count(len(paths), 'leaf', 'leaves')}: {some(paths, 3)}"
    alerts = (found * bool(paths), "pt-bad"), (advice, "pt-warn")
    return "".join(
        markup.note(markup.text(alert, 1000), f"pt-alert {kind}") for alert, kind in alerts if alert
    )


def _cell(heading: str, text: str) -> str:
    return markup.cell(markup.text(text), "pt-right" * (heading in NUMERIC))


def _rows(above: Branch, level: int, shown: Sequence[str], values: Mapping[Any, Values]) -> str:
    names = markup.names([child.name for child in above.children])
    return "".join(_row(own, names[own.name], level, shown, values) for own in above.children)


def _row(
    branch: Branch, name: str, level: int, shown: Sequence[str], values: Mapping[Any, Values]
) -> str:
    line, columns = branch.line, branch.line.columns()
    cells = [markup.name_cell(name, line.warning, level)]
    if values:
        cells.append(_picture(values[line.index]) if line.index in values else markup.cell(""))
    cells += [_cell(key, columns[key]) for key in shown]
    inside = _rows(branch, level + 1, shown, values)
    kind = "pt-bad" if line.nan or line.inf else "pt-warn" * bool(line.unsplit)
    return markup.row(cells, kind, inside, branch.is_open)


def _picture(values: Values) -> str:
    heights = [math.ceil(16 * n / max(values.counts)) for n in values.counts]
    bars = "".join(f"M{4 * i} 16v-{h}h3v{h}z" for i, h in enumerate(heights) if h)
    moments, span = values.moments("±"), values.span()
    label = moments if span == moments else f"{moments}<small>{span}</small>"
    picture = f'<svg viewBox="0 0 80 16"><path d="{bars}"/></svg>'
    return markup.cell(picture + markup.cell(label), "pt-values")


# How treescope shows `Params` and `Packed`. Only treescope itself calls this.


def render_treescope(tree: Mapping[str, Any], path: str | None, subtree_renderer: Any) -> Any:
    repr_lib = import_extra("treescope.repr_lib", "treescope", "Rendering with treescope")
    leaves = dict(sorted(tree.items(), key=lambda item: natural(item[0])))
    return repr_lib.render_dictionary_wrapper(type(tree), leaves, path, subtree_renderer)
