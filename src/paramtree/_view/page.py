"""A summary as HTML. It has no script, and takes its colours from the page around it."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import jax
import numpy as np

from paramtree._base.dtypes import is_complex, is_key
from paramtree._base.messages import printable
from paramtree._base.tracing import is_concrete
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Layout, subset
from paramtree._view.outline import HEADINGS, Line

_BINS, _SAMPLE, _TRANSFER, _OPEN_ROWS = 20, 8192, 2**20, 40

_STYLE = """<style>
.paramtree{font:12px/22px ui-monospace,Menlo,Consolas,monospace;overflow-x:auto}
.paramtree .pt-row{display:grid;grid-template-columns:var(--pt-columns);column-gap:2ch;
  width:max-content;border-bottom:1px solid #8883;list-style:none}
.paramtree .pt-row:hover{background:#8882}
.paramtree .pt-row>span{overflow:hidden;text-overflow:ellipsis;white-space:pre}
.paramtree .pt-row>span:nth-child(6),.paramtree .pt-row>span:nth-child(7){text-align:right}
.paramtree .pt-row>span:first-child:before{content:"  "}
.paramtree summary{cursor:pointer;font-weight:600}
.paramtree summary::-webkit-details-marker{display:none}
.paramtree summary.pt-row>span:first-child:before{content:"\\25B8  "}
.paramtree details[open]>summary.pt-row>span:first-child:before{content:"\\25BE  "}
.paramtree .pt-dim{opacity:.7}
.paramtree svg{width:80px;height:16px;vertical-align:middle;margin-right:1ch;fill:#4c8fd6}
.paramtree .pt-bad{color:#e5484d;font-weight:600}
</style>"""


def render(root: Line, total: str, layout: Layout, buffers: Sequence[Any] | None) -> str:
    lines = list(root.walk())
    values = _values(layout, buffers, {line.index for _, line in lines if line.index is not None})
    table = [
        list(HEADINGS),
        *(["  " * level + line.name + "/", *line.columns()] for level, line in lines),
    ]
    widths = [min(max(map(len, cells)), 48) for cells in zip(*table, strict=True)]
    widths[0] += 3
    columns = " ".join(f"{width + 0.5}ch" for width in [*widths, 38])
    body = "".join(_line(child, 0, values, len(lines) <= _OPEN_ROWS) for child in root.children)
    head = "".join(f"<span>{heading}</span>" for heading in (*HEADINGS, "values" * bool(values)))
    return (
        f'{_STYLE}<div class="paramtree" style="--pt-columns:{columns}">'
        f'<div class="pt-row pt-dim">{head}</div>{body}<div>{total}</div></div>'
    )


def _line(line: Line, level: int, values: Mapping[Any, Any], unfold: bool) -> str:
    name = escape(printable(line.name)) + "/" * line.is_scope
    cells = f'<span style="padding-left:{2 * level}ch" title="{name}">{name}</span>'
    cells += "".join(f"<span>{escape(printable(text))}</span>" for text in line.columns())
    if not line.children:
        picture = _histogram(values[line.index]) if line.index in values else ""
        return f'<div class="pt-row">{cells}<span>{picture}</span></div>'
    inside = "".join(_line(child, level + 1, values, unfold) for child in line.children)
    head = f'<summary class="pt-row">{cells}<span></span></summary>'
    return f"<details{' open' * unfold}>{head}{inside}</details>"


def _values(layout: Layout, buffers: Sequence[Any] | None, shown: set[int]) -> dict[int, Any]:
    """The arrays of the leaves that are shown and have numbers to draw."""
    if buffers is None:
        return {}
    drawable = [
        (isinstance(x, np.ndarray) or (is_concrete(x) and not x.is_deleted()))
        and not is_key(x.dtype)
        for x in buffers
    ]
    mask = bytes(i in shown and drawable[place[0]] for i, place in enumerate(layout.places))
    with jax.core.eval_context():
        leaves = regroup(subset(layout.unpacked(), mask), (layout, buffers))
        return dict(
            zip((i for i, chosen in enumerate(mask) if chosen), map(_sample, leaves), strict=True)
        )


def _sample(x: Any) -> tuple[Any, bool]:
    """Some of the values of `x` on the host, and whether they are all of them."""
    size = x.size
    if not isinstance(x, np.ndarray):
        x = x if x.is_fully_addressable and size <= _TRANSFER else x.addressable_data(0)
        if x.size > _TRANSFER:
            step = math.ceil((x.size / _SAMPLE) ** (1 / sum(n > 1 for n in x.shape))) | 1
            x = x[(slice(None, None, step),) * x.ndim]
    flat = np.asarray(x).reshape(-1)
    if flat.size > _TRANSFER:
        flat = flat[:: flat.size // _TRANSFER | 1]
    return (np.abs(flat) if is_complex(flat.dtype) else flat).astype(np.float64), flat.size == size


def _histogram(sample: tuple[Any, bool]) -> str:
    values, whole = sample
    finite = values[np.isfinite(values)]
    bad = '<span class="pt-bad"> NaN or inf</span>' if finite.size < values.size else ""
    if not finite.size:
        return bad
    low, high = finite.min(), finite.max()
    spread = (
        (finite / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else np.full(1, 0.5)
    )
    counts = np.bincount(np.minimum(spread * _BINS, _BINS - 1).astype(int), minlength=_BINS)
    heights = np.ceil(16 * counts / counts.max()).astype(int)
    bars = "".join(f"M{4 * i} 16v-{h}h3v{h}z" for i, h in enumerate(heights) if h)
    span = f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
    label = span + ("" if whole else " (sample)")
    return (
        f'<svg viewBox="0 0 80 16"><path d="{bars}"/></svg><span class="pt-dim">{label}</span>{bad}'
    )
