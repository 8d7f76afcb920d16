"""`summary`: a table of a tree by scope, as text and in a notebook."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from paramtree._base.arrays import Array, ArrayType, PyTree
from paramtree._base.dtypes import canonical
from paramtree._base.messages import count, shorten, shorten_all, some
from paramtree._base.paths import MAX_DEPTH, check_depth
from paramtree._base.public import Public
from paramtree._exec.regroup import Source
from paramtree._inspect.footprint import footprint, fullest
from paramtree._inspect.outline import (
    HEADINGS,
    NUMERIC,
    Line,
    fold,
    natural,
    outline,
    size_text,
    with_nonfinite,
    with_unsplit,
)
from paramtree._inspect.statistics import NonFinite
from paramtree._inspect.summary_html import render_html
from paramtree._inspect.values import Values
from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask
from paramtree._layout.tags import TRAINABLE
from paramtree._tree.flatten import flatten
from paramtree._tree.holder import is_holder, parameters_of
from paramtree.sharding._placement import Placement, check_placement, find_unsplit

_ROWS = 60
_MAX_CELL = 60  # In characters.


class _Planned(NamedTuple):
    """What a placement would do to a tree."""

    shardings: Sequence[Sharding]  # One for each buffer.
    unsplit: Mask  # The leaves that `fsdp` has to replicate.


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
        buffers: Sequence[Array] | None,
        depth: int | None,
        planned: _Planned | None = None,
        trainable: int | None = None,
    ) -> None:
        """A file has no `buffers`. By default, the tags say how many elements are `trainable`."""
        check_depth(depth, "summary")
        self._layout = layout
        self._buffers = buffers
        self._depth = depth
        self._advice = ""
        if planned is None:
            footprints = [footprint(x) for x in self._buffers_or_blanks()]
        else:
            footprints = list(map(footprint, self._buffers_or_blanks(), planned.shardings))
        root = outline(layout, described, footprints)
        if planned is not None and any(planned.unsplit):
            root = with_unsplit(root, planned.unsplit)
            self._advice = _advice(sorted(compress(layout.paths, planned.unsplit), key=natural))
        self._root = root
        self.leaves = root.leaves
        self.elements = root.elements
        self.nbytes = root.nbytes
        self.nbytes_per_device = fullest(root.held)

        if trainable is None:
            trainable = _trainable(layout, described)
        self._total = (
            f"{count(root.leaves, 'leaf', 'leaves')}, {count(root.elements, 'element')} "
            f"({trainable:,} trainable), {size_text(root.nbytes)}"
        )
        self._headings = tuple(key for key in HEADINGS if key != "per device")
        if planned is not None or any(where.is_sharded for where in footprints):
            self._headings = HEADINGS
            self._total += f", {size_text(self.nbytes_per_device)} per device"

    def _buffers_or_blanks(self) -> Sequence[Any]:
        return self._buffers or [None] * len(self._layout.groups)

    def __repr__(self) -> str:
        return self._text(fold(self._root, self._depth, _ROWS), {})

    def _with_values(self, values: Mapping[int, Values], counts: Mapping[str, NonFinite]) -> str:
        """The text with what was read of each leaf. Values differ, so no layers are folded."""
        root = with_nonfinite(self._root, self._layout, counts)
        return self._text(fold(root, self._depth or MAX_DEPTH, _ROWS), values)

    def _text(self, shown: Line, values: Mapping[int, Values]) -> str:
        walked = list(shown.walk())
        names = shorten_all([line.name for _, line in walked], _MAX_CELL)
        rows = [
            _cells(line, "  " * level + name, values)
            for (level, line), name in zip(walked, names, strict=True)
        ]
        table = _table(["path", "warning", *self._headings, "mean +- std", "range"], rows)
        return "\n".join(filter(None, [*table, self._total, self._advice]))

    def _repr_html_(self) -> str:
        tree = Source(self._layout, self._buffers_or_blanks())
        return render_html(self._root, self._depth, self._headings, self._total, self._advice, tree)


def _trainable(layout: Layout, described: Sequence[ArrayType]) -> int:
    rows = zip(described, layout.tags, strict=True)
    return sum(math.prod(shape) for (shape, _), tags in rows if TRAINABLE in tags)


def _cells(line: Line, name: str, values: Mapping[int, Values]) -> dict[str, str]:
    """One row of the text, by heading."""
    cells = line.columns()
    cells["path"] = f"{name}/" if line.is_scope else name
    cells["warning"] = line.warning
    if line.index is not None and line.index in values:
        cells["mean +- std"] = values[line.index].moments("+-")
        cells["range"] = values[line.index].span()
    return cells


def _table(headings: Sequence[str], rows: Sequence[Mapping[str, str]]) -> list[str]:
    """The lines of a table, without the columns that are empty."""
    columns = []
    for heading in headings:
        cells = [row.get(heading, "") for row in rows]
        if any(cells):
            columns.append(_column(heading, cells))
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _column(heading: str, cells: Sequence[str]) -> list[str]:
    """The heading and the cells, all of one width. Most cells are equal, and formatted once."""
    texts = {cell: cell for cell in [heading, *cells]}
    if heading in HEADINGS:  # Paths are short already, and warnings and values are never cut.
        texts = {cell: shorten(cell, _MAX_CELL) for cell in texts}
    width = max(map(len, texts.values()))
    pad = str.rjust if heading in NUMERIC else str.ljust
    padded = {cell: pad(text, width) for cell, text in texts.items()}
    return [padded[cell] for cell in [heading, *cells]]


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
    flat = flatten(tree)
    described = flat.describe()
    planned = None
    if placement is not None:
        shardings = check_placement(placement, "summary").shardings(tree)
        planned = _Planned(flat.buffers_of(shardings), find_unsplit(tree, placement))
        # Placing a 64-bit NumPy array narrows it, unless x64 mode is on.
        described = [ArrayType(shape, canonical(dtype)) for shape, dtype in described]
    # An optimizer's moments carry the tags of their parameters, and are not trained themselves.
    trainable = None
    if any(map(is_holder, jax.tree.leaves(tree, is_holder))):
        params = flatten(parameters_of(tree))
        trainable = _trainable(params.layout, params.describe())
    return Summary(flat.layout, described, flat.buffers, depth, planned, trainable)
