"""An optimizer's rules, resolved against one tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from paramtree._base.errors import StructureError
from paramtree._base.messages import some
from paramtree._layout.layout import Buffers, Layout, Mask, partners, subset, union
from paramtree._tree.mold import Mold
from paramtree._tree.opt_state import OptState, labels_of
from paramtree._update.bounds import Bound, bounded
from paramtree.optim._marks import marks_of

START_OVER = (
    "This state belongs to another optimizer or tree. After freezing, unfreezing, adding or "
    "casting leaves or changing rules, call opt.init again: opt.init(params, carry=state) keeps "
    "what still fits."
)
EXACT_WAYS = (
    "Give leaves that start at another time a rule of their own. Where the count is Adam's, "
    "pt.optim.adam(..., resettable=True) keeps one for each element instead. To accept the old "
    "count, pass keep_count=True."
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
    mold: Mold | None  # Of the tree, under `view="tree"`.

    @cached_property
    def mask(self) -> Mask:
        return union(self._active)

    @cached_property
    def trained(self) -> Layout:
        """The trained leaves, in buffers that belong to one rule each."""
        return subset(self.layout, *self._active)

    @cached_property
    def is_ours(self) -> bool:
        """Whether every transformation is an optimizer from `pt.optim`."""
        return all(tx is None or marks_of(tx).is_ours for tx in self.transforms)

    @cached_property
    def has_immutable_state(self) -> bool:
        """Whether its state has no dict that a user could edit, as injected schedules have."""
        marks = map(marks_of, self.transforms)
        return self.is_ours and not any(own.tunable and own.has_schedule for own in marks)

    @property
    def _active(self) -> list[Mask]:
        return [m for tx, m in zip(self.transforms, self.masks, strict=True) if tx is not None]

    def part(self, n: int) -> Layout:
        """The leaves of rule `n`."""
        return subset(self.layout, self.masks[n])

    def seen(self, n: int) -> Layout:
        """What the transformation of rule `n` sees: buffers if it is elementwise, else leaves."""
        return self.part(n) if marks_of(self.transforms[n]).elementwise else self.part(n).unpacked()

    def shown_in(self, n: int) -> Mold | None:
        """The tree in which that transformation sees them, if any."""
        return None if marks_of(self.transforms[n]).elementwise else self.mold

    def rules(self) -> Iterator[tuple[Any, Layout, Mold | None]]:
        return ((tx, self.seen(n), self.shown_in(n)) for n, tx in enumerate(self.transforms))

    def bounded(self, buffers: Buffers, functions: bool = True) -> Buffers:
        """The buffers of `trained` within their bounds. `functions` includes the callable ones."""
        chosen = [n for n, bound in enumerate(self.bounds) if functions or not callable(bound)]
        masks = [partners(self.trained, subset(self.layout, self.bound_masks[n])) for n in chosen]
        return bounded((self.trained, buffers), masks, [self.bounds[n] for n in chosen])


def check_opt_state(recipe: Recipe, state: Any, what: str) -> None:
    if not isinstance(state, OptState) or len(state.rules) != len(recipe.transforms):
        raise StructureError(f"{what}: opt_state does not fit the rules.\n{START_OVER}")
    for n, label in enumerate(labels_of(state.rules)):
        if label and recipe.transforms[n] is not None and label != recipe.part(n).paths:
            raise StructureError(
                f"{what}: the state of rule {n} is for {some(label, 3)}, and the rule now has "
                f"{some(recipe.part(n).paths, 3)}.\n{START_OVER}"
            )
