"""An optimizer's rule table, and what it means for one tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from paramtree._base.errors import SelectorError, StructureError
from paramtree._base.messages import listing, shorten, some
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.masks import Mask, both, union
from paramtree._layout.selectors import (
    IS_TRAINABLE,
    Planner,
    Selector,
    Where,
    first_matches,
    is_optional,
    match,
    of_paths,
    require_some,
    resolve,
    trained_by,
)
from paramtree._layout.tags import PARTLY_FROZEN
from paramtree._train.views import BUFFERS, PARAMS, View, make_view
from paramtree._tree import flax
from paramtree._tree.optax_state import AnyOptState, OptaxState, labels_of
from paramtree._tree.structure import Structure, structure_of_layout
from paramtree._update.bounds import Bound, apply_bounds
from paramtree.optim._transforms import Transform, info_of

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
class ResolvedRule:
    """One rule, and what its transformation sees of the tree."""

    index: int
    tx: Transform  # `None` for a rule that freezes or has no leaf.
    tree: Layout  # Of all parameters.
    mask: Mask  # The rule's, among them.
    layout: Layout  # Of the rule's: in buffers if `tx` is elementwise, and else in leaves.
    view: View  # The tree in which `tx` sees them.
    structure: Structure  # As in `ResolvedRules`.

    def __str__(self) -> str:
        return f"the rule of {some(self.layout.paths, 1)}"


@dataclass(frozen=True, eq=False)
class ResolvedRules:
    """Which transformation and which bound each path of `layout` gets."""

    table: "RuleTable"
    layout: Layout
    # Of the tree, if a transformation may see that, and else of `Params` with its paths.
    structure: Structure
    within: Mask  # The leaves that the rules are about.
    settings: tuple[str, ...]  # The Python floats that are not trained, even as arrays.
    rules: Sequence[ResolvedRule]
    bound_masks: Sequence[Mask]

    @cached_property
    def active(self) -> list[ResolvedRule]:
        return [rule for rule in self.rules if rule.tx is not None]

    @cached_property
    def mask(self) -> Mask:
        return union([rule.mask for rule in self.active])

    @cached_property
    def trained(self) -> Layout:
        """The trained leaves, in buffers that belong to one rule each."""
        return self.layout.subset(*(rule.mask for rule in self.active))

    @cached_property
    def is_ours(self) -> bool:
        """Whether every transformation is an optimizer from `pt.optim`."""
        return all(info_of(rule.tx).is_ours for rule in self.active)

    @cached_property
    def has_immutable_state(self) -> bool:
        """Whether its state has no dict that a user could edit, as injected schedules have."""
        infos = (info_of(rule.tx) for rule in self.active)
        return self.is_ours and not any(info.tunable and info.has_schedule for info in infos)

    def project(self, buffers: Buffers, *, functions: bool = True) -> Buffers:
        """Bring the `trained` buffers within their bounds. `functions` includes callable ones."""
        bounds = self.table.bounds
        chosen = [n for n, bound in enumerate(bounds) if functions or not callable(bound)]
        masks = [self.trained.paths_in(self.layout.subset(self.bound_masks[n])) for n in chosen]
        return apply_bounds((self.trained, buffers), masks, [bounds[n] for n in chosen])


def check_opt_state(resolved: ResolvedRules, state: OptaxState, what: str) -> None:
    if not isinstance(state, AnyOptState) or len(state.rules) != len(resolved.rules):
        raise StructureError(f"{what}: opt_state does not fit the rules.\n{START_OVER}")
    if (state.loss_scale is not None) != resolved.table.loss_scale:
        raise StructureError(
            f"{what}: opt_state was made with loss_scale={not resolved.table.loss_scale}.\n"
            f"{START_OVER}"
        )
    for rule, label in zip(resolved.rules, labels_of(state.rules), strict=True):
        if label and rule.tx is not None and label != rule.layout.paths:
            raise StructureError(
                f"{what}: the state of rule {rule.index} is for {some(label, 3)}, and the rule now "
                f"has {some(rule.layout.paths, 3)}.\n{START_OVER}"
            )


# Resolving an optimizer's rule table against a tree, with every leaf and rule accounted for.

# How many structures of parameters one optimizer keeps programs for.
TREES = 16


@dataclass(frozen=True, eq=False)
class RuleTable:
    """The arguments of an `Optimizer`."""

    within: Selector
    selectors: tuple[Selector, ...]
    transforms: tuple[Any, ...]
    clip_norm: Any
    bounded: tuple[Selector, ...]
    bounds: tuple[Bound, ...]
    skip_nonfinite: bool
    view: str | None
    loss_scale: bool
    conjugate: bool | None

    @property
    def may_drop(self) -> bool:
        """Whether a step may be dropped."""
        return self.skip_nonfinite or self.loss_scale

    @cached_property
    def shows_tree(self) -> bool:
        """Whether the type of the parameters' tree can matter to a transformation."""
        sees_leaves = any(tx is not None and not info_of(tx).elementwise for tx in self.transforms)
        return self.view == "tree" or (self.view is None and sees_leaves)

    def resolve(
        self,
        layout: Layout,
        structure: Structure | None,
        settings: tuple[str, ...],
        within: Mask,
        matches: tuple[Mask, ...],
        bounded: tuple[Mask, ...],
    ) -> ResolvedRules:
        within = bytes(
            chosen and p not in settings for p, chosen in zip(layout.paths, within, strict=True)
        )
        require_some(layout, within, "Optimizer", "trainable leaf")
        paths = layout.subset(within).paths
        flax.check_no_fp8(paths)
        view = PARAMS if structure is None else make_view(self.view, structure, paths, settings)
        structure = structure or structure_of_layout(layout)
        *masks, left = (both(mask, within) for mask in matches)
        if 1 in left:
            remedy = "End the table with '**': a transformation, or None to freeze the rest."
            headline = "Optimizer: these trainable leaves have no rule."
            raise SelectorError(listing(headline, layout.subset(left).paths, remedy))
        rules = list[ResolvedRule]()
        rows = zip(self.selectors, self.transforms, matches[:-1], masks, strict=True)
        for selector, tx, found, mask in rows:
            # Freezing what is not trained anyway, such as statistics, is no mistake.
            if 1 not in (found if tx is None else mask) and not is_optional(selector):
                raise SelectorError(
                    f"Optimizer: the rule for {shorten(repr(selector))} gets no leaf: whatever it "
                    "matches is frozen, outside where=, or taken by an earlier rule.\n"
                    "Move it up or remove it, or allow this with pt.match(..., optional=True)."
                )
            tx, part = tx if 1 in mask else None, layout.subset(mask)
            if tx is not None:
                _check_no_frozen_layers(part)
            seen = (part, BUFFERS) if info_of(tx).elementwise else (part.unpacked(), view)
            rules.append(ResolvedRule(len(rules), tx, layout, mask, *seen, structure))
        if all(rule.tx is None for rule in rules):
            raise SelectorError(
                "Optimizer: every rule is None, so nothing is trained. Give one a transformation."
            )
        return ResolvedRules(self, layout, structure, within, settings, rules, bounded)


def _check_no_frozen_layers(trained: Layout) -> None:
    tagged = zip(trained.paths, trained.tags, strict=True)
    if rows := [path for path, tags in tagged if PARTLY_FROZEN in tags]:
        headline = "Optimizer: these leaves were stacked from layers of which some were frozen."
        remedy = (
            "Give the optimizer the layers as they were before pt.stack_layers, and stack them in "
            "the loss. To train all of them, call p.unfreeze(where)."
        )
        raise SelectorError(listing(headline, rows, remedy))


def trained_within(where: "Where | None", rules: Sequence[Selector]) -> Selector:
    """Narrow the trainable leaves to `where`. NNX variables that are asked for by class count."""
    narrowed = [] if where is None or where is IS_TRAINABLE else [match(where)]
    asked = frozenset().union(*map(trained_by, [*narrowed, *rules]))
    within = IS_TRAINABLE | match(of_paths(asked), optional=True) if asked else IS_TRAINABLE
    return narrowed[0] & within if narrowed else within


def make_resolver(table: RuleTable) -> Callable[..., ResolvedRules]:
    """Make a function that gives one and the same object for equal answers of the selectors."""
    cached = lru_cache(TREES)(table.resolve)

    def find(
        layout: Layout, structure: Structure | None, settings: tuple[str, ...]
    ) -> ResolvedRules:
        within = resolve(layout, table.within, "Optimizer")
        matches = first_matches(layout, table.selectors, "Optimizer")
        bounded = first_matches(layout, table.bounded, "Optimizer: constraints=")[:-1]
        return cached(layout, structure, settings, within, matches, bounded)

    return Planner(find, TREES).given(table.within, *table.selectors, *table.bounded)
