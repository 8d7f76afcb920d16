"""Which rows of a summary go into a notebook's page, and which scopes start open."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from paramtree._inspect.outline import Line, fewer, narrow

_SCREEN_ROWS = 40
_PAGE_ROWS = 400  # With those in closed scopes.
_FOLD_ROWS = 100  # What one "... more" row opens to.
_MIN_LEAVES_IN_VIEW = 8


@dataclass
class Branch:
    """A row, and those that it opens to."""

    name: str
    line: Line
    depth: int | None  # How many more levels the user has asked for.
    children: list["Branch"] = field(default_factory=list)  # Those of `inside` in the page.
    is_open: bool = False

    @cached_property
    def inside(self) -> list["Branch"]:
        """The rows that this one could open to."""
        lines = self.line.children
        if self.depth == 0:
            return []
        if self.depth is not None:
            return [_branch(line, self.depth - 1) for line in lines]
        if self.line.is_scope:
            lines = fewer(lines, _SCREEN_ROWS)
        else:
            lines = narrow([[line] for line in lines], _FOLD_ROWS)
        return [_branch(line, None) for line in lines]

    def walk(self, level: int = 0) -> Iterator[tuple[int, "Branch"]]:
        for child in self.children:
            yield level, child
            yield from child.walk(level + 1)


def _branch(line: Line, depth: int | None) -> Branch:
    """The row of `line`. A scope with one child shares a row with it."""
    name = line.name
    while depth != 0 and len(line.children) == 1:
        (line,) = line.children
        name += f"/{line.name}"
        if depth is not None:
            depth -= 1
    return Branch(f"{name}/" if line.is_scope else name, line, depth)


def unfold(root: Line, depth: int | None) -> Branch:
    """The page opens on the leaves with warnings, or else on a screen of the first ones."""
    top = Branch("", root, depth)
    screen = _Screen(top)

    def fits(branch: Branch) -> bool:
        return screen.rows + len(branch.inside) <= _SCREEN_ROWS

    def leads_to_warning(branch: Branch) -> bool:
        # The first warning comes into view even if that takes more than a screen.
        return bool(branch.line.warning) and (fits(branch) or not screen.warnings)

    def shows_values(branch: Branch) -> bool:
        is_needed = branch.line.is_scope and screen.leaves < _MIN_LEAVES_IN_VIEW
        return is_needed or (fits(branch) and not root.warning)

    screen.open(top, leads_to_warning)
    screen.open(top, shows_values)
    _fill_closed_scopes(top, screen.rows)
    return top


def _fill_closed_scopes(top: Branch, rows: int) -> None:
    """Add rows, level by level, to a page that has `rows`. With a depth, it has no limit."""
    waiting = deque(top.children)
    while waiting:
        branch = waiting.popleft()
        if not branch.children and (top.depth or rows + len(branch.inside) <= _PAGE_ROWS):
            branch.children = branch.inside
            rows += len(branch.children)
        waiting += branch.children


class _Screen:
    """Counts what is in view while scopes are opened."""

    def __init__(self, top: Branch) -> None:
        self.rows = 0
        self.leaves = 0  # The rows that open to nothing.
        self.warnings = 0  # Those of them that have a warning.
        self._show(top)

    def _show(self, branch: Branch) -> None:
        branch.children = branch.inside
        branch.is_open = True
        leaves = [child.line for child in branch.children if not child.inside]
        self.rows += len(branch.children)
        self.leaves += len(leaves)
        self.warnings += sum(bool(line.warning) for line in leaves)

    def open(self, branch: Branch, wanted: Callable[[Branch], bool]) -> None:
        for child in branch.children:
            if not child.is_open and child.inside and wanted(child):
                self._show(child)
            self.open(child, wanted)
