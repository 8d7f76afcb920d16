"""Resolving an optimizer's rule table against a tree, with every leaf and rule accounted for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from paramtree._base.errors import SelectorError
from paramtree._base.messages import listing, shorten
from paramtree._layout.layout import Layout, Mask, both, subset
from paramtree._layout.selectors import (
    Planner,
    Selector,
    first_matches,
    is_optional,
    require_some,
    resolve,
)
from paramtree._train.recipe import Recipe
from paramtree._tree.mold import Mold
from paramtree._update.bounds import Bound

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
