"""What a carry leaves behind, for its notice."""

from collections import defaultdict
from collections.abc import Set

from paramtree._base.arrays import HostArray
from paramtree._base.devices import to_numpy
from paramtree._base.messages import Row, shorten, some
from paramtree._base.tracing import tracing
from paramtree._train.opt_state.old_rules import OldRules
from paramtree._train.opt_state.sources import CarriedState
from paramtree._train.rules import ResolvedRules
from paramtree._tree.optax_state import AnyOptState
from paramtree._tree.state_table import LOSS_SCALE, RESIDUAL, StateTable, flatten_opt_state
from paramtree.optim._transforms import Hyperparameter, info_of


def dropped_arrays(carried: CarriedState, unused: Set[str]) -> list[Row]:
    """The names of the `unused` arrays, by their parameter or their link."""
    names: dict[str, list[str]] = defaultdict(list)
    for link in carried.table.links:
        for parameter, paths in link.by_parameter.items():
            names[parameter] += [name for name, path in paths.items() if path in unused]
        if not link.by_parameter and not link.is_schedule:
            names[link.prefix] = [name for name, path in link.shared.items() if path in unused]
    for parameter in carried.params.layout.paths:
        if f"{RESIDUAL}/{parameter}" in unused:
            names[parameter].append("residual")
    if f"{LOSS_SCALE}/value" in unused:
        names[LOSS_SCALE] = ["value"]
    return [(path, some(lost)) for path, lost in names.items() if lost]


def dropped_hyperparams(
    resolved: ResolvedRules,
    table: StateTable,
    first: AnyOptState,
    carried: CarriedState,
    old_rules: OldRules,
) -> list[Row]:
    """The old values that could be tuned, and that their parameters' new rules do not have."""
    if tracing() or not carried.table.injected:
        return []
    old_arrays = carried.arrays.by_path()
    new_values = _hyperparams_by_rule(resolved, table, first)
    rule_of = {path: rule.index for rule in resolved.rules for path in rule.layout.paths}
    rows: list[Row] = []
    for rule, injected in carried.table.injected.items():
        heirs = set(new_values)  # Any new rule may have the leaves of one that does not show them.
        if parameters := old_rules.parameters_of(rule):
            heirs = {rule_of[path] for path in parameters if path in rule_of}
        for held in injected:
            old = to_numpy(old_arrays[held.path])
            is_kept = all(_equals(new_values[heir].get(held.name), old) for heir in heirs)
            if not held.is_scheduled and not is_kept:
                rows.append((held.path, f"was {shorten(old)}, which opt.tune can set again"))
    return rows


def _hyperparams_by_rule(
    resolved: ResolvedRules, table: StateTable, state: AnyOptState
) -> dict[int, dict[str, Hyperparameter]]:
    arrays = flatten_opt_state(state).by_path()
    found = {rule.index: dict(info_of(rule.tx).hyperparams) for rule in resolved.rules}
    for rule, injected in table.injected.items():
        found[rule] |= {held.name: arrays[held.path] for held in injected if not held.is_scheduled}
    return found


def _equals(new: Hyperparameter | None, old: HostArray) -> bool:
    if new is None or callable(new):
        return False
    return bool((to_numpy(new).astype(old.dtype) == old).all())
