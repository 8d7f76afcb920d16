"""`summary`: a table of a tree by scope, as text and in a notebook."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import jax

from paramtree._base.arrays import ArrayType, PyTree
from paramtree._base.dtypes import canonical
from paramtree._base.errors import import_extra
from paramtree._base.messages import count, shorten, shorten_all, some
from paramtree._base.paths import MAX_DEPTH, check_depth
from paramtree._base.public import Public
from paramtree._inspect import markup
from paramtree._inspect.footprint import footprint, fullest
from paramtree._inspect.outline import (
    HEADINGS,
    NUMERIC,
    Line,
    fewer,
    fold,
    narrow,
    natural,
    outline,
    size_text,
    with_nonfinite,
    with_warnings,
)
from paramtree._inspect.statistics import Values, nonfinite, sample_values
from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask
from paramtree._layout.tags import TRAINABLE
from paramtree._tree.flatten import flatten
from paramtree._tree.holder import is_holder, parameters_of
from paramtree.sharding._placement import Placement, check_placement, find_unsplit

_ROWS = 60


class Summary(metaclass=Public):
    """What `summary` gives: text through `str`, and folding HTML in a notebook.

    Attributes:
        leaves: The number of leaves.
        elements: The number of their elements.
        nbytes: Their size, with each counted once however many devices hold it.
        nbytes_per_device: The most that one device holds. A leaf that is on none yet counts whole,
            and an offloaded one not at all.
    """

    def __init__(
        self,
        layout: Layout,
        described: Sequence[ArrayType],
        buffers: Sequence[Any] | None,
        depth: int | None,
        planned: tuple[Sequence[Any], Mask] | None = None,
        trainable: int | None = None,
    ) -> None:
        """`planned` has a sharding for each buffer, and the leaves that `fsdp` left whole."""
        check_depth(depth, "summary")
        self._layout, self._buffers, self._depth = layout, buffers, depth
        nothing = [None] * len(layout.groups)
        shardings, unsplit = planned or (nothing, b"")
        footprints = list(map(footprint, buffers or nothing, shardings))
        root, self._advice = outline(layout, described, footprints), ""
        if 1 in unsplit:
            root = with_warnings(root, lambda i: {"unsplit": 1} if unsplit[i] else {})
            self._advice = _advice(sorted(compress(layout.paths, unsplit), key=natural))
        self._root, self.nbytes_per_device = root, fullest(root.held)
        self.leaves, self.elements, self.nbytes = root.leaves, root.elements, root.nbytes
        trainable = _trainable(layout, described) if trainable is None else trainable
        per_device = planned is not None or any(where.is_sharded for where in footprints)
        self._headings = HEADINGS if per_device else HEADINGS[:-1]
        self._total = (
            f"{count(root.leaves, 'leaf', 'leaves')}, {count(root.elements, 'element')} "
            f"({trainable:,} trainable), {size_text(root.nbytes)}"
        ) + f", {size_text(self.nbytes_per_device)} per device" * per_device

    def __repr__(self) -> str:
        return self._text(fold(self._root, self._depth, _ROWS), {})

    def _with_values(
        self, values: Mapping[int, Values], counts: Mapping[str, tuple[int, int]]
    ) -> str:
        """The text with what was read of each leaf. No layer is like another then."""
        root = with_nonfinite(self._root, self._layout, counts)
        return self._text(fold(root, self._depth or MAX_DEPTH, _ROWS), values)

    def _text(self, shown: Line, values: Mapping[Any, Values]) -> str:
        walked = list(shown.walk())
        names = shorten_all([line.name for _, line in walked], 60)
        rows = [
            {"path": "  " * level + name + "/" * line.is_scope}
            | {"warning": line.warning}
            | {key: shorten(text, 60) for key, text in line.columns().items()}
            | _value_cells(values.get(line.index))
            for (level, line), name in zip(walked, names, strict=True)
        ]
        columns = []
        for key in ("path", "warning", *self._headings, *_value_cells(None)):
            if any(cells := [row[key] for row in rows]):
                width, align = max(map(len, [key, *cells])), ">" if key in NUMERIC else "<"
                columns.append([f"{cell:{align}{width}}" for cell in [key, *cells]])
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join(filter(None, [*lines, self._total, self._advice]))

    def _repr_html_(self) -> str:
        tree = self._layout, self._buffers or [None] * len(self._layout.groups)
        return render_html(self._root, self._depth, self._headings, self._total, self._advice, tree)


def _trainable(layout: Layout, described: Sequence[ArrayType]) -> int:
    rows = zip(described, layout.tags, strict=True)
    return sum(math.prod(shape) for (shape, _), tags in rows if TRAINABLE in tags)


def _value_cells(values: Values | None) -> dict[str, str]:
    moments, span = (values.moments("+-"), values.span()) if values else ("", "")
    return {"mean +- std": moments, "range": span}


def _advice(paths: Sequence[str]) -> str:
    return (
        f"fsdp finds no axis that divides in {count(len(paths), 'leaf', 'leaves')}, so each device "
        f"holds all of: {some(paths, 3)}. Pad an axis that batch_ndim does not hold back, or split "
        "over fewer devices."
    )


def summary(
    tree: PyTree, *, depth: int | None = None, placement: Placement | None = None
) -> Summary:
    """The shapes, dtypes, tags, devices and sizes in `tree`, by scope.

    Args:
        tree: Any pytree of arrays, tracers, abstract shapes or specs.
        depth: Show every row down to this many levels. By default a large tree is folded to about
            a screen, and a run of equal layers is shown once.
        placement: Show the tree as this would shard it, and mark the parameters of `min_size` or
            more that `fsdp` has to replicate. Nothing is moved, so an `AbstractMesh` will do.

    Returns:
        A `Summary`, which prints as the table and has the totals as attributes.

    Examples:
        >>> pt.summary({"fc/w": pt.Spec((4, 8)), "fc/b": pt.Spec((8,))})
        path  shape     dtype    tags       elements   size
        fc/   2 leaves  float32  trainable        40  160 B
          b   (8,)      float32  trainable         8   32 B
          w   (4, 8)    float32  trainable        32  128 B
        2 leaves, 40 elements (40 trainable), 160 B
    """
    flat, planned = flatten(tree), None
    described = flat.describe()
    if placement is not None:
        shardings = check_placement(placement, "summary").shardings(tree)
        planned = flat.buffers_of(shardings), find_unsplit(tree, placement)
        described = [(shape, canonical(dtype)) for shape, dtype in described]
    # An optimizer's moments carry the tags of their parameters, and are not trained themselves.
    has_holder = any(map(is_holder, jax.tree.leaves(tree, is_holder)))
    params = flatten(parameters_of(tree)) if has_holder else flat
    trainable = _trainable(params.layout, params.describe())
    return Summary(flat.layout, described, flat.buffers, depth, planned, trainable)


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


# How treescope shows `Params` and `Packed`. Only treescope itself calls this.


def render_treescope(tree: Mapping[str, Any], path: str | None, subtree_renderer: Any) -> Any:
    repr_lib = import_extra("treescope.repr_lib", "treescope", "Rendering with treescope")
    leaves = dict(sorted(tree.items(), key=lambda item: natural(item[0])))
    return repr_lib.render_dictionary_wrapper(type(tree), leaves, path, subtree_renderer)
