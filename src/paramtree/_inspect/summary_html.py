"""A summary as HTML."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from paramtree._base.messages import count, some
from paramtree._inspect import markup
from paramtree._inspect.branches import Branch, unfold
from paramtree._inspect.outline import NUMERIC, Line, natural, with_nonfinite
from paramtree._inspect.values import Values, nonfinite, sample_values
from paramtree._layout.layout import Layout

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
    top = unfold(with_nonfinite(root, tree[0], counts), depth)
    branches = list(top.walk())
    values = sample_values(*tree, {branch.line.index for _, branch in branches})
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
    below = [
        total,
        *(_OFTEN_EQUAL[key].format(markup.text(value)) for key, value in common.items()),
    ]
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
    return "".join(_row(child, names[child.name], level, shown, values) for child in above.children)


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
    return markup.row(cells, kind, inside, is_open=branch.is_open)


def _picture(values: Values) -> str:
    heights = [math.ceil(16 * n / max(values.counts)) for n in values.counts]
    bars = "".join(f"M{4 * i} 16v-{h}h3v{h}z" for i, h in enumerate(heights) if h)
    moments, span = values.moments("±"), values.span()
    label = moments if span == moments else f"{moments}<small>{span}</small>"
    picture = f'<svg viewBox="0 0 80 16"><path d="{bars}"/></svg>'
    return markup.cell(picture + markup.cell(label), "pt-values")
