"""The rules that `Optimizer.tune` and `Optimizer.hyperparams` are asked about."""

from paramtree._base.arrays import PyTree
from paramtree._base.errors import SelectorError, StructureError
from paramtree._base.messages import some
from paramtree._exec.guards import check_alive
from paramtree._layout.masks import Mask, both
from paramtree._train.rules import START_OVER, ResolvedRule, ResolvedRules, check_opt_state
from paramtree._train.state import TrainState
from paramtree._tree.state_table import StateTable
from paramtree.optim._transforms import info_of

MAKE_TUNABLE = (
    "Build it with tunable=True, as in pt.optim.adam(1e-3, tunable=True), or with "
    "optax.inject_hyperparams. opt.init(state.params, carry=state) takes a run over to it."
)


def pick_rules(
    resolved: ResolvedRules, state: TrainState[PyTree], selection: Mask, what: str
) -> tuple[list[ResolvedRule], StateTable]:
    """Find the rules that train a selected leaf, and the table of `state`, checked to be theirs."""
    picked = [rule for rule in resolved.rules if 1 in both(rule.mask, selection)]
    if not picked:
        raise SelectorError(
            f"{what}: where= selects no leaf that this optimizer trains.\n"
            f"It trains: {some(resolved.trained.paths)}."
        )
    check_alive(["step"], [state.step])
    check_opt_state(resolved, state.opt_state, what)
    table = resolved.state_table(state.opt_state)
    for rule in picked:
        if not _belongs(rule, table):
            raise StructureError(f"{what}: opt_state does not fit {rule}.\n{START_OVER}")
    return picked, table


def _belongs(rule: ResolvedRule, table: StateTable) -> bool:
    info = info_of(rule.tx)
    links = table.links_of(rule.index)
    if info.hyperparams:
        is_tunable = bool(table.injected_into(rule.index))
        has_schedule = any(link.is_schedule and not table.is_idle(link) for link in links)
        if info.tunable != is_tunable or info.has_schedule != has_schedule:
            return False
    # A transformation that sees the user's tree may keep state for leaves outside its rule.
    known = rule.layout if rule.view.structure is None else rule.tree
    return all(link.by_parameter.keys() <= known.index.keys() for link in links)
