"""Which rows of a summary go into a notebook's page, and which scopes start open."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from paramtree._inspect.outline import Line, fewer, narrow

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
            lines = narrow([[line] for line in lines], _FOLD)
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


def unfold(root: Line, depth: int | None) -> Branch:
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
