"""The leading axes of a stack, which every leaf must have."""

from collections import Counter
from collections.abc import Sequence

from paramtree._base.arrays import Array, Shape
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, count, listing
from paramtree._layout.layout import Layout


def count_members(what: str, layout: Layout, buffers: Sequence[Array], remedy: str) -> int:
    """The length of the leading axis. Raises for the leaves that lack it."""
    # Most leaves decide, so that the error names the odd ones.
    lengths = Counter(found.shape[0] for found in layout.describe(buffers) if found.shape)
    n = max(lengths, key=lengths.__getitem__, default=1)
    needed = f"the leading axis of {count(n, 'member')}" if lengths else "a leading axis"
    check_lead(what, layout, buffers, (n,), needed, remedy)
    return n


def check_lead(
    what: str, layout: Layout, buffers: Sequence[Array], lead: Shape, needed: str, remedy: str
) -> None:
    """Raise unless each leaf, and each buffer too, starts with the axes `lead`.

    Args:
        what: The public function, for errors.
        layout: The leaves to check.
        buffers: Those of `layout`.
        lead: The shape of those axes.
        needed: What the error calls them.
        remedy: For leaves that lack them.
    """
    described = zip(layout.paths, layout.describe(buffers), strict=True)
    rows: list[Row] = [
        (path, f"has shape {shape}") for path, (shape, _) in described if shape[: len(lead)] != lead
    ]
    if rows:
        headline = f"{what}: each leaf needs {needed}."
        raise StructureError(listing(headline, rows, remedy))
    check_outside_buffers(what, layout, buffers, len(lead))


def check_outside_buffers(what: str, layout: Layout, buffers: Sequence[Array], ndim: int) -> None:
    """Raise if packing has flattened any of the first `ndim` axes into a buffer."""
    for group in layout.shared:
        buffer = layout.places[group.members[0]].buffer
        if buffers[buffer].ndim <= ndim:
            raise StructureError(
                listing(
                    f"{what}: the leading axis lies inside the packed buffers.",
                    [layout.buffer_names[buffer]],
                    f"Pack a stack with pt.pack(tree, batch_ndim={ndim}), or call pt.unpack first.",
                )
            )
