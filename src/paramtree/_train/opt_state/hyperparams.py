"""`Optimizer.hyperparams`: the values that the next step will use."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paramtree._base.arrays import AnyArray, Array, PyTree, Shape, shape_of
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import canonical, standard_promotion, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import listing, shorten
from paramtree._base.offload import to_device_memory
from paramtree._base.paths import segments
from paramtree._base.tracing import is_tracer
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers
from paramtree._layout.masks import Mask
from paramtree._train.opt_state.picking import MAKE_TUNABLE, pick_rules
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._train.step.update import update_rule
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import ACCUMULATED, COUNT, OptaxState
from paramtree._tree.params import tree_of
from paramtree._tree.state_table import StateTable, flatten_rule
from paramtree.optim._keywords import dummy_keywords
from paramtree.optim._transforms import info_of

_WHAT = "Optimizer.hyperparams"
# A rule's values by name. In a chain, several transformations may have one of the same name.
_Values = dict[str, list[AnyArray]]
# From the parameters, where it needs them, and a rule's state to the rule's values.
Reader = Callable[[Buffers, OptaxState], _Values]


def read_hyperparams(
    resolved: ResolvedRules,
    state: TrainState[PyTree],
    selection: Mask,
    readers: Callable[[ResolvedRule, int], Reader],
) -> dict[str, Array]:
    """The values of the names that all picked rules have. `readers` is a cache of `make_reader`."""
    members = shape_of(state.step)
    picked, table = pick_rules(resolved, state, selection, _WHAT)
    values = {rule: _values(rule, table, state, readers(rule, len(members))) for rule in picked}
    result = {}
    for name in sorted(set.intersection(*map(set, values.values()))):
        found = [(rule, x) for rule in picked for x in values[rule][name]]
        result[name] = _for_each_member(_agreed(name, found), members)
    return result


def _values(
    rule: ResolvedRule, table: StateTable, state: TrainState[PyTree], read: Reader
) -> _Values:
    is_accumulating = isinstance(rule.tx, optax.MultiSteps)
    info = info_of(_unwrapped(rule).tx)
    injected = table.injected_into(rule.index)
    scheduled = [value for value in injected if value.is_scheduled]
    own_state = state.opt_state.rules[rule.index]
    if not info.hyperparams and not injected:
        raise ArgumentError(
            f"{_WHAT}: {rule} does not show its numbers, as only an "
            "optimizer from pt.optim does, outside any chain."
            f"\n{MAKE_TUNABLE} To ask only other rules, pass where=."
        )
    if any(segments(value.path).count(ACCUMULATED) > int(is_accumulating) for value in scheduled):
        raise ArgumentError(
            f"{_WHAT}: in {rule}, a schedule is hidden in a MultiSteps "
            "within another transformation.\nGive the Optimizer the MultiSteps object itself, "
            "with the others inside it."
        )
    if injected:
        needs_a_step = bool(scheduled) and not info.hyperparams
        return read(flatten(state.params).buffers if needs_a_step else (), own_state)
    values = read((), own_state) if info.has_schedule else {}
    for name, x in info.hyperparams.items():
        if not callable(x):  # Constants stay on the host, where they compare inside `jit` too.
            values[name] = [x if isinstance(x, jax.Array) else np.asarray(x, canonical(float))]
    return values


def _unwrapped(rule: ResolvedRule) -> ResolvedRule:
    """`MultiSteps` throws most steps of its inner optimizer away, so that one has to be asked."""
    return replace(rule, tx=rule.tx.inner_opt) if isinstance(rule.tx, optax.MultiSteps) else rule


def make_reader(rule: ResolvedRule, ndim: int) -> Reader:
    """Compile the reader of `rule`, for a population with `ndim` axes."""
    read: Reader = partial(_read, rule)
    for _ in range(ndim):
        read = jax.vmap(read)
    return jax.jit(read)


def _read(outer: ResolvedRule, params: Buffers, state: OptaxState) -> _Values:
    rule = _unwrapped(outer)
    state = to_device_memory(state if rule is outer else state.inner_opt_state)
    table = rule.state_table(state)
    if params:
        # optax stores a schedule's last value and hides the schedule. Only a step brings the next
        # value, and XLA drops all the rest of that step.
        buffers = regroup(rule.layout, (rule.tree, to_device_memory(params)))
        ones = Source(rule.layout, [jnp.ones_like(x, widen(x.dtype)) for x in buffers])
        state = update_rule(rule, table, ones, ones, state, dummy_keywords(tree_of(*ones))).state
    flat = flatten_rule(rule.index, state)

    def array_at(path: str) -> Array:
        only = flat.layout.unpacked().subset(bytes(other == path for other in flat.layout.paths))
        (x,) = regroup(only, flat.source)
        return x

    values: _Values = defaultdict(list)
    for value in table.injected_into(rule.index):
        values[value.name].append(array_at(value.path).copy())  # The state may be donated later.
    for name, schedule in info_of(rule.tx).hyperparams.items():
        if callable(schedule):  # All schedules of one of our optimizers stand at the same count.
            links = table.links_of(rule.index)
            link = next(link for link in links if link.is_schedule and not table.is_idle(link))
            with standard_promotion():
                values[name] = [jnp.array(schedule(array_at(link.shared[COUNT])), float)]
    return dict(values)


def _agreed(name: str, found: list[tuple[ResolvedRule, AnyArray]]) -> AnyArray:
    """The one value that all of `found` have."""
    rules, values = zip(*found, strict=True)
    first: AnyArray = values[0]
    if len(found) == 1:
        return first
    remedy = "Pick one rule with where=, by one of its parameters."
    if len(set(rules)) == 1:
        remedy = "One rule holds several. Make each a rule of the Optimizer, and pass where=."
    if any(map(is_tracer, values)):
        headline = f"{_WHAT}: inside a JAX transform, the rules' {name} cannot be compared."
        raise ArgumentError(listing(headline, list(map(str, rules)), remedy))
    on_host = [to_numpy(x).astype(np.float32) for x in values]
    if any(np.any(x != on_host[0]) for x in on_host):
        rows = [(str(rule), f"has {shorten(x)}") for rule, x in zip(rules, on_host, strict=True)]
        raise ArgumentError(listing(f"{_WHAT}: the rules disagree on {name}.", rows, remedy))
    return first


def _for_each_member(value: AnyArray, members: Shape) -> Array:
    """Give a constant the leading axes of a population, which values from its state have."""
    if isinstance(value, np.ndarray):
        return jnp.asarray(np.broadcast_to(value, members + value.shape))
    return jnp.broadcast_to(value, members) if members and not value.shape else value
