"""The selected floating leaves of a tree, and their partners in other trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import numpy as np

from paramtree._base.arrays import NO_ARRAY, Array
from paramtree._base.dtypes import is_float0, is_floating
from paramtree._exec.device_sets import present
from paramtree._exec.flat import AnyFlat, Builder, Flat
from paramtree._exec.program import Columns
from paramtree._exec.regroup import Source, regroup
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
    float0s = Picks([i for i, x in enumerate(flat.buffers) if is_float0(x)], len(flat.buffers))
    stand_ins = [cast(Array, np.False_) for _ in float0s.pick(flat.buffers)]
    return Flat(flat.layout, float0s.put(flat.buffers, stand_ins), _WithFloat0s(flat, float0s))


@dataclass
class _WithFloat0s(Builder[T]):
    """Puts the `float0` leaves of `original` back in the place of their stand-ins."""

    original: Flat[T]
    float0s: Picks

    def build(self, buffers: Buffers, like: "AnyFlat | None") -> T:
        leaves = self.float0s.pick(self.original.buffers)
        return self.original.rebuild(self.float0s.put(buffers, leaves))


def select_terms(layout: Layout, where: "Where | None", what: str) -> Mask | None:
    """The `mask` for `Terms`, which pairs trees more strictly where there is no selector."""
    return None if where is None else resolve(layout, where, what)


class Terms:
    """What a job takes of some trees.

    Only floating leaves count. A layout has no dtypes, so the job's body has to find them.

    Args:
        what: The public function, for errors.
        names: What errors call each tree.
        layouts: The layout of each tree.
        mask: The selection in the first tree. Without one, no other may have more floating leaves.

    Attributes:
        first: The layout of the buffers that are taken of the first tree.
        covers: What the job takes of each tree.
    """

    def __init__(
        self, what: str, names: Sequence[str], layouts: Sequence[Layout], mask: Mask | None
    ) -> None:
        self._what = what
        self._names = names
        self._layouts = layouts
        self._takes_all = mask is None
        first = layouts[0]
        chosen = first.subset(first.everything if mask is None else mask)
        if mask is not None and any(mask):
            masks = [tree.paths_in(chosen) for tree in layouts]
        else:
            # With nothing selected the body raises, and its message needs all leaves too.
            masks = [tree.everything for tree in layouts]
        self.covers = list(map(Cover, layouts, masks, names))
        self.first = self.covers[0].layout
        self._mask = self.first.paths_in(chosen)

    def layout(self, columns: Columns, batch_ndim: int = 0) -> Layout:
        """The layout of the leaves that count. Raises unless each has a partner in every tree."""
        buffers, *others = columns
        mask = require_floats(self.first, self.first.describe(buffers), self._mask, self._what)
        ours = types_by_path(self.first, buffers, mask)
        for n, other in enumerate(others, start=1):
            self._check_partners(ours, n, other)
        check_leading(self._what, {path: shape for path, (shape, _) in ours.items()}, batch_ndim)
        work = self.first.subset(both(mask, present(self.first, buffers)))
        # A tree that was stacked and then packed has its batch axes flattened into the buffers.
        # Only its single leaves show them.
        for i, packed_shape in work.packed_shapes.items():
            outer_ndim = len(ours[work.paths[i]].shape) - len(packed_shape)
            if outer_ndim < batch_ndim:
                return work.unpacked()
        return work

    def _check_partners(self, ours: TypesByPath, n: int, buffers: Buffers) -> None:
        """Raise unless tree `n`, of which the job has taken `buffers`, pairs with `ours`."""
        theirs = {
            path: found
            for path, found in types_by_path(self.covers[n].layout, buffers).items()
            if path in ours or is_floating(found.dtype)
        }
        if not self._takes_all:  # The error may suggest one of the paths that were not taken.
            theirs = dict.fromkeys(self._layouts[n].paths, NO_ARRAY) | theirs
        check_pair(
            self._what,
            (self._names[0], ours),
            (self._names[n], theirs),
            "To take only some leaves of the first tree, pass where=. The others may then "
            "have more.",
            unfit_remedy=LEAVE_OUT,
            allow_extra=not self._takes_all,
        )

    def selected(self, buffers: Buffers) -> TypesByPath:
        """The selected leaves of the first tree, of any dtype."""
        return types_by_path(self.first, buffers, self._mask)

    def aligned(self, layout: Layout, columns: Columns) -> Columns:
        """The buffers of `layout`, from each tree."""
        pairs = zip(self.covers, columns, strict=True)
        return [regroup(layout, Source(cover.layout, buffers)) for cover, buffers in pairs]
