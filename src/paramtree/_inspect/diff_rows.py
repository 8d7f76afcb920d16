"""The rows of a diff, with what matters most at the top, as text and as HTML."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paramtree._base.messages import count, listing, some
from paramtree._inspect import markup
from paramtree._inspect.distance import DISCRETE, FLOAT, GAINED, KINDS, STRUCTURE
from paramtree._inspect.outline import natural

SCREEN = 40
_FOLDED = 250  # The most rows of one kind that a page holds beyond those in view.
_MIN_DISCRETE = 4  # The rows that integers and keys keep where the other kinds need the room.
# The length of the longest bar, in characters.
_TEXT_BAR = 10
_HTML_BAR = 16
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
    relative: float | None = None  # The relative change, or `None` for a row that shows none.

    def ratio(self) -> str:
        if self.relative is None:
            return ""
        return "from zero" if math.isinf(self.relative) else f"{self.relative:.3g}"


Sections = Mapping[str, Sequence[Change]]


def in_order(changes: Sequence[Change]) -> Sections:
    """The changes of each kind that has any."""
    by_kind: dict[str, list[Change]] = {}
    for change in sorted(changes, key=lambda change: (change.rank, natural(change.path))):
        by_kind.setdefault(change.kind, []).append(change)
    return {kind: by_kind[kind] for kind in KINDS if kind in by_kind}


def _shares(sections: Sections, limit: int | None) -> dict[str, int]:
    """How many rows of each kind fit into `limit`, so that no kind crowds another out."""
    wanted = {kind: len(changes) for kind, changes in sections.items()}
    left = limit or sum(wanted.values())
    if DISCRETE in wanted:
        spare = left - sum(wanted.values()) + wanted[DISCRETE]
        wanted[DISCRETE] = min(wanted[DISCRETE], max(spare, _MIN_DISCRETE))
    # The smallest kind goes first, so that the larger ones share the rows that it does not need.
    shares = {}
    for n, kind in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[kind] = min(wanted[kind], left // (len(wanted) - n))
        left -= shares[kind]
    return shares


def _bars(sections: Sections) -> dict[str, float]:
    """Each finite relative change, as a share of the largest."""
    finite = {
        change.path: change.relative
        for change in sections.get(FLOAT, ())
        if change.relative and math.isfinite(change.relative)
    }
    longest = max(finite.values(), default=1)
    return {path: relative / longest for path, relative in finite.items()}


def _more(kind: str, n: int) -> str:
    return f"and {n:,} more {_PLURALS[kind]}"


def as_text(headline: str, sections: Sections, limit: int | None) -> str:
    shares = _shares(sections, limit)
    bars = _bars(sections)
    floats = sections.get(FLOAT, ())[: shares.get(FLOAT)]
    text_width = max((len(change.text) for change in floats), default=0)
    ratio_width = max((len(change.ratio()) for change in floats if change.path in bars), default=0)

    def remark(change: Change) -> str:
        if change.kind == GAINED:
            return f"gained {change.text}"
        if change.relative is None:
            return change.text
        text = change.text.ljust(text_width)
        if not math.isfinite(change.relative):
            return f"{text}  {change.ratio()}"
        bar = "#" * round(_TEXT_BAR * bars.get(change.path, 0))
        return f"{text}  relative {change.ratio().ljust(ratio_width)}  {bar}"

    rows = []
    for kind, changes in sections.items():
        rows += [(change.path, remark(change)) for change in changes[: shares[kind]]]
        if len(changes) > shares[kind]:
            rows.append(("...", _more(kind, len(changes) - shares[kind])))
    return listing(headline, rows, "", len(rows))


def as_html(headline: str, sections: Sections) -> str:
    shares = _shares(sections, SCREEN)
    bars = _bars(sections)
    body = ""
    in_page: list[Change] = []
    for kind, changes in sections.items():
        body += _section(kind, changes, shares[kind], bars)
        in_page += changes[: shares[kind] + _FOLDED]
    return markup.page(_alert(sections) + markup.note(headline), _widths(in_page), body)


def _section(kind: str, changes: Sequence[Change], n_open: int, bars: Mapping[str, float]) -> str:
    """A title, the first `n_open` changes, and a row that opens to more."""
    in_page = changes[: n_open + _FOLDED]
    names = markup.names([change.path for change in in_page])
    rows = [_change_row(change, names[change.path], bars) for change in in_page]
    if len(changes) > len(in_page):
        rows.append(markup.note(f"... {_more(kind, len(changes) - len(in_page))}"))
    html = markup.note(_TITLES[kind], "pt-title") if kind in _TITLES else ""
    html += "".join(rows[:n_open])
    if len(changes) > n_open:
        label = markup.cell(f"... {_more(kind, len(changes) - n_open)}", "pt-all")
        html += markup.row([label], "", "".join(rows[n_open:]))
    return html


def _widths(changes: Sequence[Change]) -> list[int]:
    """Those of the columns for the names, the bars and the texts."""
    names = 20
    ratios = 0
    texts = 0
    for change in changes:
        badge = len(change.text) + 2 if change.kind == GAINED else 0
        names = max(names, len(change.path) + 2 + badge)
        if change.relative is not None:
            ratios = max(ratios, len(change.ratio()))
            texts = max(texts, len(change.text))
    return [names, _HTML_BAR + 1 + ratios, texts]


def _alert(sections: Sections) -> str:
    if GAINED not in sections:
        return ""
    paths = [change.path for change in sections[GAINED]]
    leaves = count(len(paths), "leaf", "leaves")
    return markup.alert(f"{leaves} gained NaN or infinity: {some(paths, 3)}", "pt-bad")


def _change_row(change: Change, path: str, bars: Mapping[str, float]) -> str:
    if change.kind == GAINED:
        return markup.row([markup.name_cell(path, change.text)], "pt-bad")
    name = markup.name_cell(path)
    text = markup.text(change.text)
    if change.relative is None:
        return markup.row([name, markup.cell(text, "pt-wide")])
    bar = ""
    if change.path in bars:
        bar = f'<i class="pt-bar" style="width:{_HTML_BAR * bars[change.path]:.2f}ch"></i>'
    return markup.row([name, markup.cell(bar + change.ratio(), "pt-values"), markup.cell(text)])
