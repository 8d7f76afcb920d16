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
