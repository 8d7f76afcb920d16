"""An optimizer's rules, resolved against one tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from paramtree._layout.layout import Buffers, Layout, Mask, partners, subset, union
from paramtree._update.bounds import Bound, bounded
from paramtree.optim import _Elementwise

START_OVER = (
    "This state belongs to another optimizer or tree. After freezing, unfreezing, adding or "
    "casting leaves, call opt.init again."
)


@dataclass(frozen=True, eq=False)
class Recipe:
    """Which transformation and which bound each path of `layout` gets."""

    layout: Layout
    transforms: tuple[Any, ...]  # `None` for a rule that freezes or has no leaf.
    masks: tuple[Mask, ...]
    clip_norm: Any
    bounds: tuple[Bound, ...]
    bound_masks: tuple[Mask, ...]
    skip_nonfinite: bool

    @cached_property
    def mask(self) -> Mask:
        return union(self._active)

    @cached_property
    def trained(self) -> Layout:
        """The trained leaves, in buffers that belong to one rule each."""
        return subset(self.layout, *self._active)

    @cached_property
    def is_ours(self) -> bool:
        """Whether every transformation is from `pt.optim`."""
        return all(tx is None or isinstance(tx, _Elementwise) for tx in self.transforms)

    @property
    def _active(self) -> list[Mask]:
        return [m for tx, m in zip(self.transforms, self.masks, strict=True) if tx is not None]

    def rules(self) -> Iterator[tuple[Any, Layout]]:
        """Each transformation, and what it sees: buffers if it is elementwise, otherwise leaves."""
        for tx, mask in zip(self.transforms, self.masks, strict=True):
            view = subset(self.layout, mask)
            yield tx, view if isinstance(tx, _Elementwise) else view.unpacked()

    def bounded(self, buffers: Buffers, functions: bool = True) -> Buffers:
        """The buffers of `trained` within their bounds. `functions` includes the callable ones."""
        chosen = [n for n, bound in enumerate(self.bounds) if functions or not callable(bound)]
        masks = [partners(self.trained, subset(self.layout, self.bound_masks[n])) for n in chosen]
        return bounded((self.trained, buffers), masks, [self.bounds[n] for n in chosen])
