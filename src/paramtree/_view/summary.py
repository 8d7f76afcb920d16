"""`summary`: a table of a tree, by scope."""

import math
from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding

from paramtree._base.dtypes import HOST_ARRAYS, Shape
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import count, shorten
from paramtree._base.tracing import is_tracer
from paramtree._layout.layout import TRAINABLE, Layout
from paramtree._tree.flatten import flatten
from paramtree._view import page
from paramtree._view.outline import HEADINGS, folded, outline, size_text

_TEXT_ROWS, _HTML_ROWS = 60, 400


class Summary:
    """What `summary` gives: text through `str`, and folding HTML in a notebook.

    Attributes:
        leaves: The number of leaves.
        elements: The number of their elements.
        nbytes: Their size, with each counted once however many devices hold it.
    """

    def __init__(
        self,
        layout: Layout,
        described: Sequence[tuple[Shape, Any]],
        buffers: Sequence[Any] | None,
        depth: int | None,
    ) -> None:
        if depth is not None and (not isinstance(depth, int) or depth < 1):
            raise ArgumentError(
                f"summary: depth is a number of levels, 1 or more, or None, not {depth!r}."
            )
        where = [_devices(x) for x in buffers or [None] * len(layout.groups)]
        self._root = root = outline(layout, described, [where[place[0]] for place in layout.places])
        self._layout, self._buffers, self._depth = layout, buffers, depth
        self.leaves, self.elements, self.nbytes = root.leaves, root.elements, root.nbytes
        trainable = sum(
            math.prod(shape)
            for (shape, _), tags in zip(described, layout.tags, strict=True)
            if TRAINABLE in tags
        )
        self._total = (
            f"{count(root.leaves, 'leaf', 'leaves')}, {count(root.elements, 'element')} "
            f"({trainable:,} trainable), {size_text(root.nbytes)}"
        )

    def __repr__(self) -> str:
        rows = [list(HEADINGS)] + [
            [
                "  " * level + shorten(line.name, 60) + "/" * line.is_scope,
                *(shorten(c, 60) for c in line.columns()),
            ]
            for level, line in folded(self._root, self._depth, _TEXT_ROWS).walk()
        ]
        columns = []
        for i, cells in enumerate(zip(*rows, strict=True)):
            if any(cells[1:]):
                width = max(map(len, cells))
                columns.append(
                    [cell.rjust(width) if i >= 5 else cell.ljust(width) for cell in cells]
                )
        return "\n".join([*map("  ".join, zip(*columns, strict=True)), self._total])

    def _repr_html_(self) -> str:
        return page.render(
            folded(self._root, self._depth, _HTML_ROWS), self._total, self._layout, self._buffers
        )


def summary(tree: Any, *, depth: int | None = None) -> Summary:
    """The shapes, dtypes, tags, devices and sizes in `tree`, by scope.

    Args:
        tree: Any pytree of arrays, tracers, abstract shapes or specs.
        depth: Show every row down to this many levels. By default a large tree is folded to about
            a screen, and a run of equal layers is shown once.

    Examples:
        >>> pt.summary({"fc/w": pt.Spec((4, 8)), "fc/b": pt.Spec((8,))})
        path  shape     dtype    tags       elements   size
        fc/   2 leaves  float32  trainable        40  160 B
          b   (8,)      float32  trainable         8   32 B
          w   (4, 8)    float32  trainable        32  128 B
        2 leaves, 40 elements (40 trainable), 160 B
    """
    flat = flatten(tree)
    return Summary(flat.layout, flat.describe(), flat.buffers, depth)


def _devices(x: Any) -> str:
    if is_tracer(x):
        return "traced"
    sharding = getattr(x, "sharding", None)
    if sharding is None:
        return "host" if isinstance(x, HOST_ARRAYS) else ""
    if isinstance(sharding, NamedSharding) and sharding.num_devices > 1:
        shard = sharding.shard_shape(x.shape)
        return f"{sharding.num_devices} x {'whole' if shard == x.shape else shard}"
    device = next(iter(sharding.device_set))
    return f"{device.platform}:{device.id}"
