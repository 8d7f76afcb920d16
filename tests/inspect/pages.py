"""A notebook's table, read as a browser would show it."""

from typing import NamedTuple
from xml.etree import ElementTree

TAGS = {"page", "style", "div", "span", "details", "summary", "svg", "path", "small", "i"}


class Row(NamedTuple):
    cells: list[str]
    in_view: bool
    element: ElementTree.Element

    @property
    def name(self):
        """With its warning, if it has one."""
        return self.cells[0]


def parsed(shown):
    """The page must be well formed, and hold no element or attribute that could run or load."""
    html = shown._repr_html_().replace("<details open>", '<details open="">')
    root = ElementTree.fromstring(f"<page>{html}</page>")
    for element in root.iter():
        assert element.tag in TAGS
        assert set(element.attrib) <= {"class", "style", "open", "viewBox", "d"}
    return root


def words(element):
    return " ".join(" ".join(element.itertext()).split())


def alerts(shown):
    return [words(e) for e in parsed(shown).iter("div") if "pt-alert" in e.get("class")]


def rows(shown):
    """Every row below the headings, in the order of the page."""

    def walk(parent, in_view):
        is_closed = parent.tag == "details" and "open" not in parent.attrib
        for child in parent:
            shows = in_view and (child.tag == "summary" or not is_closed)
            kinds = child.get("class", "").split()
            if "pt-row" not in kinds:
                yield from walk(child, shows)
            elif "pt-dim" not in kinds:
                yield Row(list(map(words, child)), shows, child)

    return list(walk(parsed(shown), True))


def in_view(shown):
    return [row.name for row in rows(shown) if row.in_view]
