"""`summary`: a table of a tree by scope, as text and in a notebook."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import jax

from paramtree._base.arrays import ArrayType, PyTree
from paramtree._base.dtypes import canonical
from paramtree._base.messages import count, shorten, shorten_all, some
from paramtree._base.paths import MAX_DEPTH, check_depth
from paramtree._base.public import Public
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
    with_warnings,
)
from paramtree._inspect.summary_html import render_html
from paramtree._inspect.values import Values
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
