"""Resolving an optimizer's rule table against a tree, with every leaf and rule accounted for."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from paramtree._base.errors import SelectorError
from paramtree._base.messages import listing, shorten
from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask, both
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
from paramtree._train.rules import TREES, OptimizerArguments, ResolvedRule, ResolvedRules
from paramtree._train.views import BUFFERS, PARAMS, make_view
from paramtree._tree import flax
from paramtree._tree.optax_state import Paths
from paramtree._tree.structure import Structure, structure_of_layout
from paramtree.optim._transforms import info_of

# From a tree's layout, its structure if a transformation may see that, and its settings.
Resolver = Callable[[Layout, Structure | None, Paths], ResolvedRules]


class _Answers(NamedTuple):
    """What an optimizer's selectors choose in one tree."""

    within: Mask
    rules: tuple[Mask, ...]  # For each rule, the paths that it is the first to match.
    unmatched: Mask
    bounded: tuple[Mask, ...]


def trained_within(where: "Where | None", rules: Sequence[Selector]) -> Selector:
    """Narrow the trainable leaves to `where`. NNX variables that are asked for by class count."""
    narrowed = None if where is None or where is IS_TRAINABLE else match(where)
    selectors = rules if narrowed is None else [narrowed, *rules]
    within = IS_TRAINABLE
    if asked := frozenset().union(*map(trained_by, selectors)):
        within |= match(of_paths(asked), optional=True)
    return within if narrowed is None else narrowed & within


def make_resolver(arguments: OptimizerArguments) -> Resolver:
    """Make a function that gives one and the same object for equal answers of the selectors."""
    for_answers = lru_cache(TREES)(partial(_resolve, arguments))

    def ask(layout: Layout, structure: Structure | None, settings: Paths) -> ResolvedRules:
        within = resolve(layout, arguments.within, "Optimizer")
        *rules, unmatched = first_matches(layout, arguments.selectors, "Optimizer")
        *bounded, _ = first_matches(layout, arguments.bounded, "Optimizer: constraints=")
        answers = _Answers(within, tuple(rules), unmatched, tuple(bounded))
        return for_answers(layout, structure, settings, answers)

    return Planner(ask, TREES).given(arguments.within, *arguments.selectors, *arguments.bounded)


def _resolve(
    arguments: OptimizerArguments,
    layout: Layout,
    structure: Structure | None,
    settings: Paths,
    answers: _Answers,
) -> ResolvedRules:
    left_out = set(settings)
    within = both(answers.within, bytes(path not in left_out for path in layout.paths))
    require_some(layout, within, "Optimizer", "trainable leaf", offer_where_none=False)
    paths = layout.subset(within).paths
    flax.check_no_fp8(paths)
    if structure is None:
        view = PARAMS
        structure = structure_of_layout(layout)
    else:
        view = make_view(arguments.view, structure, paths, settings)
    _check_covered(layout, both(answers.unmatched, within))

    rules = []
    for index, matched in enumerate(answers.rules):
        tx = arguments.transforms[index]
        mask = both(matched, within)
        # Freezing what is not trained anyway, such as statistics, is no mistake.
        _check_used(arguments.selectors[index], matched if tx is None else mask)
        if tx is None or 1 not in mask:
            continue
        part = layout.subset(mask)
        _check_no_frozen_layers(part)
        is_elementwise = info_of(tx).elementwise
        rule = ResolvedRule(
            index=index,
            tx=tx,
            tree=layout,
            mask=mask,
            layout=part if is_elementwise else part.unpacked(),
            view=BUFFERS if is_elementwise else view,
            structure=structure,
        )
        rules.append(rule)
    if not rules:
        raise SelectorError(
            "Optimizer: every rule is None, so nothing is trained. Give one a transformation."
        )
    return ResolvedRules(
        arguments=arguments,
        layout=layout,
        structure=structure,
        within=within,
        settings=settings,
        rules=rules,
        bound_masks=answers.bounded,
    )


def _check_covered(layout: Layout, without_rule: Mask) -> None:
    if 1 in without_rule:
        headline = "Optimizer: these trainable leaves have no rule."
        remedy = "End the table with '**': a transformation, or None to freeze the rest."
        raise SelectorError(listing(headline, layout.subset(without_rule).paths, remedy))


def _check_used(selector: Selector, mask: Mask) -> None:
    if 1 not in mask and not is_optional(selector):
        raise SelectorError(
            f"Optimizer: the rule for {shorten(repr(selector))} gets no leaf: whatever it "
            "matches is frozen, outside where=, or taken by an earlier rule.\n"
            "Move it up or remove it, or allow this with pt.match(..., optional=True)."
        )


def _check_no_frozen_layers(trained: Layout) -> None:
    tagged = zip(trained.paths, trained.tags, strict=True)
    if rows := [path for path, tags in tagged if PARTLY_FROZEN in tags]:
        headline = "Optimizer: these leaves were stacked from layers of which some were frozen."
        remedy = (
            "Give the optimizer the layers as they were before pt.stack_layers, and stack them in "
            "the loss. To train all of them, call p.unfreeze(where)."
        )
        raise SelectorError(listing(headline, rows, remedy))
