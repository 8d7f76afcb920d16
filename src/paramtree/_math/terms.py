"""The selected floating leaves of a tree, and their partners in other trees."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from paramtree._base.dtypes import is_float0, is_floating
from paramtree._exec.operand import covered
from paramtree._exec.regroup import regroup
from paramtree._exec.runners import Columns
from paramtree._layout.layout import Cover, Layout, Mask, partners, subset
from paramtree._layout.pairing import LEAVE_OUT, check_leading, check_pair, described
from paramtree._layout.picks import Picks
from paramtree._layout.selectors import Where, require_floats, resolve
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import flatten

T = TypeVar("T")


def operand(tree: T) -> Flat[T]:
    """`tree` by path. No device holds `float0`, so bools stand in for such leaves during a job."""
    flat = flatten(tree)
    if flat.shardings and all(flat.shardings):  # An earlier job has found them all on devices.
        return flat
    if all(issubclass(kind, jax.Array) for kind in set(map(type, flat.buffers))):
        return flat
    voids = Picks([i for i, x in enumerate(flat.buffers) if is_float0(x)], len(flat.buffers))
    own = voids.pick(flat.buffers)

    def rebuild(buffers: Iterable[Any], like: Any = None) -> T:
        return flat.rebuild(voids.put(tuple(buffers), own))

    return Flat(flat.layout, voids.put(flat.buffers, [np.False_] * len(own)), rebuild)


def selection(layout: Layout, where: "Where | None", what: str) -> Mask | None:
    return None if where is None else resolve(layout, where, what)


class Terms:
    """What a job takes of some trees. Its body learns the dtypes, and so which leaves count.

    Args:
        what: The public function, for errors.
        names: What errors call each tree.
        layouts: Theirs.
        mask: The selection in the first tree. Without one, no other may have more floating leaves.

    Attributes:
        first: The layout of the buffers that are taken of the first tree.
        parts: What the job takes of each tree.
        leaves: How many leaves it handles one by one.
    """

    def __init__(
        self, what: str, names: Sequence[str], layouts: Sequence[Layout], mask: Mask | None
    ) -> None:
        self._what, self._names, self._layouts, self._is_all = what, names, layouts, mask is None
        first = layouts[0]
        chosen = subset(first, first.everything if mask is None else mask)
        # With nothing selected, the body raises. It needs all leaves to tell why.
        masks = [partners(own, chosen) if mask and 1 in mask else own.everything for own in layouts]
        self._covers = list(map(Cover, layouts, masks))
        self.first = self._covers[0].layout
        self._mask = partners(self.first, chosen)
        self.parts = list(map(covered, self._covers, names))
        is_whole = all(cover.layout.shared == chosen.shared for cover in self._covers)
        self.leaves = len(chosen.groups if is_whole else chosen.paths)

    def layout(self, columns: Columns, batch_ndim: int = 0) -> Layout:
        """That of the leaves that count. Raises unless each has a partner in every tree."""
        mask = require_floats(self.first, columns[0], self._mask, self._what)
        ours = described(self.first, columns[0], mask)
        for n in range(1, len(columns)):
            theirs = described(self._covers[n].layout, columns[n])
            theirs = {p: d for p, d in theirs.items() if p in ours or is_floating(d[1])}
            if not self._is_all:  # The other paths are there to be suggested.
                theirs = dict.fromkeys(self._layouts[n].paths, ((), None)) | theirs
            check_pair(
                self._what,
                (self._names[0], ours),
                (self._names[n], theirs),
                "To take only some leaves of the first tree, pass where=. The others may then "
                "have more.",
                unfit_remedy=LEAVE_OUT,
                allow_extra=not self._is_all,
            )
        check_leading(self._what, {path: shape for path, (shape, _) in ours.items()}, batch_ndim)
        work = subset(self.first, mask)
        # A stack that was packed has its leading axes inside the buffers.
        inside = (
            len(ours[work.paths[i]][0]) - len(shape) < batch_ndim
            for i, shape in work.packed_shapes.items()
        )
        return work.unpacked() if any(inside) else work

    def aligned(self, layout: Layout, columns: Columns) -> Columns:
        """The buffers of `layout`, from each tree."""
        pairs = zip(self._covers, columns, strict=True)
        return [regroup(layout, (cover.layout, buffers)) for cover, buffers in pairs]
