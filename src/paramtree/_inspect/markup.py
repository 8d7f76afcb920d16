"""What the notebook's tables share. They have no script, and take the page's own colours."""

from collections.abc import Iterable, Sequence
from html import escape

from paramtree._base.messages import shorten, shorten_all

# Longer names lose their middle, which bounds the size of a page.
_MAX_TEXT = 120
# Nothing is ever clipped: a cell wraps, and a narrow page scrolls the table but not the alerts.
_STYLE = """<style>
.paramtree{font:12px/16px ui-monospace,Menlo,Consolas,monospace}
.paramtree .pt-table{overflow-x:auto;scrollbar-color:#8888 transparent}
.paramtree .pt-row{display:grid;grid-template-columns:var(--pt-columns);column-gap:1.5ch;
  align-items:center;width:max-content;min-height:24px;padding-right:1ch;list-style:none;
  border-bottom:1px solid #8883;overflow-wrap:anywhere}
.paramtree .pt-row:hover{background:#8882}
.paramtree .pt-row>:first-child{padding-left:2ch;text-indent:-2ch}
.paramtree .pt-row>:first-child:before{content:"";display:inline-block;width:2ch;text-indent:0}
.paramtree summary{cursor:pointer;font-weight:600}
.paramtree summary::-webkit-details-marker{display:none}
.paramtree summary.pt-row>:first-child:before{content:"\\25B8"}
.paramtree details[open]>summary.pt-row>:first-child:before{content:"\\25BE"}
.paramtree .pt-right{text-align:right}
.paramtree .pt-all{grid-column:1/-1}
.paramtree .pt-wide{grid-column:2/-1}
.paramtree .pt-dim{opacity:.7}
.paramtree .pt-note{padding:4px 0;overflow-wrap:anywhere}
.paramtree .pt-title{padding:10px 0 2px;font-weight:600}
.paramtree .pt-values{display:flex;align-items:center;gap:1ch;white-space:nowrap}
.paramtree .pt-values small{display:block;font-size:10px;line-height:10px;opacity:.7}
.paramtree svg{flex:none;width:80px;height:16px;fill:#4c8fd6}
.paramtree .pt-bar{display:block;height:12px;min-width:1px;background:#4c8fd6}
.paramtree .pt-bad{--pt-tint:#e5484d33;--pt-solid:#ce2c31}
.paramtree .pt-warn{--pt-tint:#ffb22433;--pt-solid:#9a5b00}
.paramtree div.pt-bad,.paramtree div.pt-warn{background:var(--pt-tint)}
.paramtree .pt-alert{margin-bottom:4px;padding:6px 1ch;border-left:4px solid var(--pt-solid);
  font-weight:600;overflow-wrap:anywhere}
.paramtree .pt-badge{display:inline-block;padding:0 .5ch;border-radius:3px;text-indent:0;
  background:var(--pt-solid);color:#fff;font-weight:600}
.paramtree details[open]>summary .pt-badge{display:none}
</style>"""


def text(value: object, limit: int = _MAX_TEXT) -> str:
    """Users' text, escaped so that a browser never reads it as markup."""
    return escape(shorten(value, limit))


def cell(inner: str, kind: str = "") -> str:
    return f'<span class="{kind}">{inner}</span>' if kind else f"<span>{inner}</span>"


def names(whole: Sequence[str]) -> dict[str, str]:
    """The markup for each of the names on one page."""
    return dict(zip(whole, map(escape, shorten_all(whole, _MAX_TEXT)), strict=True))


def name_cell(name: str, warning: str = "", level: int = 0) -> str:
    """`name` is from `names`. A warning stands beside it, so that a narrow page shows it too."""
    badge = f" {cell(warning, 'pt-badge')}" if warning else ""
    indent = f' style="margin-left:{2 * min(level, 8)}ch"' if level else ""
    return f"<span{indent}>{name}{badge}</span>"


def row(cells: Iterable[str], kind: str = "", inside: str = "", *, is_open: bool = False) -> str:
    """One row, which opens to the rows `inside` if there are any."""
    classes = f"pt-row {kind}".strip()
    content = "".join(cells)
    if not inside:
        return f'<div class="{classes}">{content}</div>'
    details = "<details open>" if is_open else "<details>"
    return f'{details}<summary class="{classes}">{content}</summary>{inside}</details>'


def note(inner: str, kind: str = "pt-note") -> str:
    return f'<div class="{kind}">{inner}</div>'


def alert(message: str, kind: str) -> str:
    """A box for the top of a page. `message` may hold users' text."""
    return note(text(message, 1000), f"pt-alert {kind}")


def page(above: str, widths: Sequence[int], rows: str, below: str = "") -> str:
    """`widths` are those of the columns in characters. The first is that of the names."""
    first, *rest = (f"{min(width, 48) + 0.5}ch" for width in widths)
    columns = " ".join([f"min({first},55vw)", *rest])
    table = f'<div class="pt-table" style="--pt-columns:{columns}">{rows}</div>'
    return f'{_STYLE}<div class="paramtree">{above}{table}{below}</div>'
