"""Both sides of a carry: a `TrainState`, or the paths of a saved one, read alike."""

from dataclasses import dataclass
from typing import Any

from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import shorten, some
from paramtree._base.paths import scopes, segments
from paramtree._layout.pairing import Described, described
from paramtree._train.stages import (
    RESIDUAL,
    RULES,
    Stage,
    fields_in_file,
    fields_in_memory,
    places_in_memory,
    stages_of,
)
from paramtree._train.state import TrainState
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import ROOT, flatten
from paramtree._tree.mold import mold_of
from paramtree._tree.node import is_node
from paramtree._tree.opt_state import OptState
from paramtree._tree.params import assemble

WHAT = "Optimizer.init"


@dataclass(frozen=True)
class Chart:
    """The arrays of a `TrainState` by path, and their stages."""

    params: Flat[Any]
    rest: Flat[Any]  # Its paths start at `opt_state` and `step`.
    described: Described  # Of `rest`.
    stages: list[Stage]
    places: set[str]  # The paths of the states in its rules.
    shows_empty_states: bool


def chart_of(state: TrainState[Any]) -> Chart:
    params = flatten(state.params)
    rest = flatten({"opt_state": state.opt_state, "step": state.step}, numbers=True)
    rules, found = state.opt_state.rules, described(*rest.source)
    fields = fields_in_memory(rules, mold_of(state.params, params))
    stages = stages_of(found, fields, params.layout.index)
    return Chart(params, rest, found, stages, places_in_memory(rules), True)


def read_carry(carry: Any) -> Chart:
    if isinstance(carry, TrainState) and isinstance(carry.opt_state, OptState):
        chart = chart_of(carry)
    elif is_node(carry) or isinstance(carry, dict):
        chart = _chart_of_file(flatten(carry, numbers=True))
    else:
        raise ArgumentTypeError(
            f"{WHAT}: carry= takes a TrainState that an Optimizer made, or what pt.load gives for "
            f"a saved one, not this {type(carry).__name__}. For a bare opt_state, pass "
            "pt.TrainState(params, opt_state, step)."
        )
    step = chart.described.get("step")
    if step is None or step[0]:
        raise ArgumentError(
            f"{WHAT}: the step of carry= must be one number. For a population, use jax.vmap."
        )
    return chart


def _chart_of_file(flat: Flat[Any]) -> Chart:
    paths, leaves = flat.layout.paths, flat.by_path()
    own = [i for i, path in enumerate(paths) if segments(path)[0] == "params"]
    names = [paths[i].partition("/")[2] or ROOT for i in own]
    params = assemble(
        names, [flat.layout.tags[i] for i in own], [leaves[paths[i]] for i in own], WHAT
    )
    rest = {p: x for p, x in leaves.items() if f"{p}/".startswith((f"{RULES}/", f"{RESIDUAL}/"))}
    if not params or "step" not in leaves or len(params) + len(rest) + 1 != len(leaves):
        raise StructureError(
            f"{WHAT}: carry= is no saved TrainState, which has only params, {RULES}, {RESIDUAL} "
            f"and step.\nIt has: {some(paths)}.\n{_where_to_find_one(paths)}"
        )
    state = flatten(rest | {"step": leaves["step"]}, numbers=True)
    found = described(*state.source)
    stages = stages_of(found, fields_in_file(found, params), params)
    return Chart(flatten(params), state, found, stages, scopes(rest), False)


def _where_to_find_one(paths: tuple[str, ...]) -> str:
    known = scopes(paths).union(paths)
    for path in paths:
        scope, _, name = path.rpartition("/")
        if scope and name == "step" and f"{scope}/params" in known:
            return f"Pass the part that is one: pt.load(path).scope('{shorten(scope)}')."
    return "Pass all of what pt.save wrote for one. Without an old state, leave carry= out."
