"""The selected floating leaves of a tree, and their partners in other trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from paramtree._base.dtypes import is_float0, is_floating
from paramtree._exec.device_sets import present
from paramtree._exec.flat import AnyFlat, Builder, Flat
from paramtree._exec.program import Columns
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers, Cover, Layout
from paramtree._layout.masks import Mask, both
from paramtree._layout.pairing import (
    LEAVE_OUT,
    TypesByPath,
    check_leading,
    check_pair,
    types_by_path,
)
from paramtree._layout.picks import Picks
from paramtree._layout.selectors import Where, require_floats, resolve
from paramtree._tree.flatten import flatten

T = TypeVar("T")


def flatten_term(tree: T) -> Flat[T]:
    """Flatten `tree`. No device holds `float0`, so bools stand in for such leaves during a job."""
    flat = flatten(tree)
    if jax.dtypes.float0 not in flat.dtypes():
        return flat
    voids = Picks([i for i, x in enumerate(flat.buffers) if is_float0(x)], len(flat.buffers))
    stand_ins = [np.False_ for _ in voids.pick(flat.buffers)]
    return Flat(flat.layout, voids.put(flat.buffers, stand_ins), _WithVoids(flat, voids))


@dataclass
class _WithVoids(Builder[T]):
    """Puts the `float0` leaves of `original` back in the place of their stand-ins."""

    original: Flat[T]
    voids: Picks

    def build(self, buffers: Buffers, like: "AnyFlat | None") -> T:
        voids = self.voids.pick(self.original.buffers)
        return self.original.rebuild(self.voids.put(buffers, voids))


def select_terms(layout: Layout, where: "Where | None", what: str) -> Mask | None:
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
        covers: What the job takes of each tree.
    """

    def __init__(
        self, what: str, names: Sequence[str], layouts: Sequence[Layout], mask: Mask | None
    ) -> None:
        self._what, self._names, self._layouts, self._is_all = what, names, layouts, mask is None
        first = layouts[0]
        chosen = first.subset(first.everything if mask is None else mask)
        # With nothing selected, the body raises. It needs all leaves to tell why.
        masks = [
            tree.paths_in(chosen) if mask and 1 in mask else tree.everything for tree in layouts
        ]
        self.covers = list(map(Cover, layouts, masks, names))
        self.first = self.covers[0].layout
        self._mask = self.first.paths_in(chosen)

    def layout(self, columns: Columns, batch_ndim: int = 0) -> Layout:
        """That of the leaves that count. Raises unless each has a partner in every tree."""
        mask = require_floats(self.first, self.first.describe(columns[0]), self._mask, self._what)
        ours = types_by_path(self.first, columns[0], mask)
        for n in range(1, len(columns)):
            theirs = types_by_path(self.covers[n].layout, columns[n])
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
        work = self.first.subset(both(mask, present(self.first, columns[0])))
        # A stack that was packed has its leading axes inside the buffers.
        inside = (
            len(ours[work.paths[i]][0]) - len(shape) < batch_ndim
            for i, shape in work.packed_shapes.items()
        )
        return work.unpacked() if any(inside) else work

    def selected(self, buffers: Buffers) -> TypesByPath:
        """The selected leaves of the first tree, of any dtype."""
        return types_by_path(self.first, buffers, self._mask)

    def aligned(self, layout: Layout, columns: Columns) -> Columns:
        """The buffers of `layout`, from each tree."""
        pairs = zip(self.covers, columns, strict=True)
        return [regroup(layout, (cover.layout, buffers)) for cover, buffers in pairs]
