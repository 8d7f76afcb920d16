"""The rules that `where=` picks, and the injected values in their states."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jax

from paramtree._base.errors import SelectorError, StructureError
from paramtree._base.messages import some
from paramtree._base.paths import first_in
from paramtree._base.states import COUNT, is_injected
from paramtree._exec.checks import check_alive
from paramtree._layout.layout import CACHE_SIZE, Layout, Mask, both
from paramtree._train.recipe import START_OVER, Recipe, check_opt_state
from paramtree._train.state import TrainState
from paramtree._tree.fields import fields_of
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node
from paramtree.optim._marks import marks_of

MAKE_TUNABLE = (
    "Build it with tunable=True, as in pt.optim.adam(1e-3, tunable=True), or with "
    "optax.inject_hyperparams. opt.init(state.params, carry=state) takes a run over to it."
)


def picked_rules(recipe: Recipe, state: TrainState[Any], selection: Mask, what: str) -> list[int]:
    """The rules that train a selected leaf, checked to be those of `state`."""
    picked = [
        n
        for n, (tx, mask) in enumerate(zip(recipe.transforms, recipe.masks, strict=True))
        if tx is not None and 1 in both(mask, selection)
    ]
    if not picked:
        raise SelectorError(
            f"{what}: where= selects no leaf that this optimizer trains.\n"
            f"It trains: {some(recipe.trained.paths)}."
        )
    check_alive(["step"], [state.step])
    check_opt_state(recipe, state.opt_state, what)
    for n in picked:
        if not _belongs(recipe, n, state.opt_state.rules[n]):
            raise StructureError(
                f"{what}: opt_state does not fit {rule_name(recipe, n)}.\n{START_OVER}"
            )
    return picked


def _belongs(recipe: Recipe, n: int, state: Any) -> bool:
    marks = marks_of(recipe.transforms[n])
    if marks.settings and marks.tunable != is_injected(state):
        return False
    if marks.settings and marks.has_schedule != bool(schedule_counts(state)):
        return False
    mold = recipe.shown_in(n)
    known = recipe.part(n) if mold is None else recipe.layout
    return all(_is_within(flatten(node).layout, known) for _, node in fields_of(state, mold))


@lru_cache(CACHE_SIZE)
def _is_within(part: Layout, whole: Layout) -> bool:
    return all(first_in(whole.index, path) for path in part.paths)


def rule_name(recipe: Recipe, n: int) -> str:
    return f"the rule of {some(recipe.part(n).paths, 1)}"


def schedule_counts(state: Any) -> list[Any]:
    def is_schedule(x: Any) -> bool:
        return isinstance(x, tuple) and getattr(x, "_fields", None) == (COUNT,)

    found = jax.tree.leaves(state, is_leaf=lambda x: is_node(x) or is_schedule(x))
    return [own.count for own in found if is_schedule(own)]


def ends_search(state: Any) -> bool:
    return is_node(state) or is_injected(state)


def injected_in(state: Any) -> Iterator[Any]:
    for own in filter(is_injected, jax.tree.leaves(state, is_leaf=ends_search)):
        yield own
        yield from injected_in(own.inner_state)
