"""A summary as HTML."""

import math
from collections.abc import Mapping, Sequence

from paramtree._base.messages import count, some
from paramtree._exec.regroup import Source
from paramtree._inspect import markup
from paramtree._inspect.branches import Branch, unfold
from paramtree._inspect.outline import NUMERIC, Line, natural, with_nonfinite
from paramtree._inspect.values import Values, nonfinite, sample_values

_HISTOGRAM_WIDTH = 12  # In characters.
# Where all leaves agree in one of these columns, its value is said once, below the table.
_OFTEN_EQUAL = {"tags": "tagged {}", "devices": "devices: {}"}


def render_html(
    root: Line, depth: int | None, headings: Sequence[str], total: str, advice: str, tree: Source
) -> str:
    counts = nonfinite(tree)
    top = unfold(with_nonfinite(root, tree.layout, counts), depth)
    lines = [branch.line for _, branch in top.walk()]
    values = sample_values(tree, {line.index for line in lines if line.index is not None})
    rows = [line.columns() for line in lines]
    of_root = root.columns()
    common = {key: of_root[key] for key in _OFTEN_EQUAL if of_root[key]}
    shown = [key for key in headings if key not in common and any(row[key] for row in rows)]

    head = [markup.name_cell("path")]
    widths = [_names_width(top)]
    if values:
        head.append(markup.cell("values"))
        widths.append(_HISTOGRAM_WIDTH + max(map(_label_width, values.values())))
    for key in shown:
        head.append(_cell(key, key))
        widths.append(max(len(key), *(len(row[key]) for row in rows)))

    notes = [_OFTEN_EQUAL[key].format(markup.text(value)) for key, value in common.items()]
    return markup.page(
        _alerts(sorted(counts, key=natural), advice),
        widths,
        markup.row(head, "pt-dim") + _rows(top, 0, shown, values),
        markup.note("; ".join([total, *notes])),
    )


def _names_width(top: Branch) -> int:
    widths = [
        2 * level + len(branch.name) + len(branch.line.warning) + 4 for level, branch in top.walk()
    ]
    return max(widths, default=6)


def _label_width(values: Values) -> int:
    # The range stands below the moments, in a font that is smaller by a factor of 1.2.
    return max(len(values.moments("+")), math.ceil(len(values.span()) / 1.2))


def _alerts(nonfinite_paths: Sequence[str], advice: str) -> str:
    alerts = ""
    if nonfinite_paths:
        leaves = count(len(nonfinite_paths), "leaf", "leaves")
        alerts += markup.alert(f"NaN or infinity in {leaves}: {some(nonfinite_paths, 3)}", "pt-bad")
    if advice:
        alerts += markup.alert(advice, "pt-warn")
    return alerts


def _cell(heading: str, text: str) -> str:
    return markup.cell(markup.text(text), "pt-right" if heading in NUMERIC else "")


def _rows(above: Branch, level: int, shown: Sequence[str], values: Mapping[int, Values]) -> str:
    names = markup.names([child.name for child in above.children])
    return "".join(_row(child, names[child.name], level, shown, values) for child in above.children)


def _row(
    branch: Branch, name: str, level: int, shown: Sequence[str], values: Mapping[int, Values]
) -> str:
    line = branch.line
    columns = line.columns()
    cells = [markup.name_cell(name, line.warning, level)]
    if line.index is not None and line.index in values:
        cells.append(_histogram(values[line.index]))
    elif values:
        cells.append(markup.cell(""))
    cells += [_cell(key, columns[key]) for key in shown]
    inside = _rows(branch, level + 1, shown, values)
    return markup.row(cells, _tint(line), inside, is_open=branch.is_open)


def _tint(line: Line) -> str:
    if line.nan or line.inf:
        return "pt-bad"
    return "pt-warn" if line.unsplit else ""


def _histogram(values: Values) -> str:
    heights = [math.ceil(16 * n / max(values.counts)) for n in values.counts]
    # Each bar is an SVG path around a rectangle 3 wide, and the next one starts 4 to its right.
    bars = "".join(f"M{4 * i} 16v-{h}h3v{h}z" for i, h in enumerate(heights) if h)
    moments = values.moments("±")
    span = values.span()
    label = moments if span == moments else f"{moments}<small>{span}</small>"
    picture = f'<svg viewBox="0 0 80 16"><path d="{bars}"/></svg>'
    return markup.cell(picture + markup.cell(label), "pt-values")
