"""An optimizer's rule table, and what it means for one tree."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from paramtree._base.errors import SelectorError, StructureError
from paramtree._base.messages import listing, shorten, some
from paramtree._layout.layout import Buffers, Layout, Mask, both, partners, subset, union
from paramtree._layout.selectors import (
    Planner,
    Selector,
    first_matches,
    is_optional,
    require_some,
    resolve,
)
from paramtree._tree.optax_state import OptState, labels_of
from paramtree._tree.structure import Mold
from paramtree._update.bounds import Bound, bounded
from paramtree.optim._transforms import marks_of

# An optimizer's rules, resolved against one tree.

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


# Resolving an optimizer's rule table against a tree, with every leaf and rule accounted for.

# How many structures of parameters one optimizer keeps programs for.
TREES = 16


@dataclass(frozen=True, eq=False)
class Rules:
    within: Selector
    selectors: tuple[Selector, ...]
    transforms: tuple[Any, ...]
    clip_norm: Any
    bounded: tuple[Selector, ...]
    bounds: tuple[Bound, ...]
    skip_nonfinite: bool

    def recipe(
        self,
        layout: Layout,
        mold: Mold | None,
        within: Mask,
        matches: tuple[Mask, ...],
        bounded: tuple[Mask, ...],
    ) -> Recipe:
        require_some(layout, within, "Optimizer", "trainable leaf")
        *masks, left = (both(mask, within) for mask in matches)
        if 1 in left:
            rows = [(path, "") for path in subset(layout, left).paths]
            remedy = "End the table with '**': a transformation, or None to freeze the rest."
            raise SelectorError(
                listing("Optimizer: these trainable leaves have no rule.", rows, remedy)
            )
        for selector, mask in zip(self.selectors, masks, strict=True):
            if 1 not in mask and not is_optional(selector):
                raise SelectorError(
                    f"Optimizer: the rule for {shorten(repr(selector))} gets no leaf: whatever it "
                    "matches is frozen, outside where=, or taken by an earlier rule.\n"
                    "Move it up or remove it, or allow this with pt.match(..., optional=True)."
                )
        transforms = tuple(
            tx if 1 in mask else None for tx, mask in zip(self.transforms, masks, strict=True)
        )
        if all(tx is None for tx in transforms):
            raise SelectorError(
                "Optimizer: every rule is None, so nothing is trained. Give one a transformation."
            )
        return Recipe(
            layout,
            transforms,
            tuple(masks),
            self.clip_norm,
            self.bounds,
            bounded,
            self.skip_nonfinite,
            mold,
        )


def recipes(rules: Rules) -> Callable[[Layout, Mold | None], Recipe]:
    """A function that gives one and the same recipe for each resolved selection."""
    resolved = lru_cache(TREES)(rules.recipe)

    def find(layout: Layout, mold: Mold | None) -> Recipe:
        return resolved(
            layout,
            mold,
            resolve(layout, rules.within, "Optimizer"),
            first_matches(layout, rules.selectors, "Optimizer"),
            first_matches(layout, rules.bounded, "Optimizer: constraints=")[:-1],
        )

    return Planner(find, TREES).given(rules.within, *rules.selectors, *rules.bounded)
