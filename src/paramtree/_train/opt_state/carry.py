"""`Optimizer.init(carry=)`: a new state that goes on from an old one."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Array, PyTree, cast
from paramtree._base.axes import split_like
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import listing, listings, notice, shorten, some
from paramtree._base.offload import to_device_memory
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import AnyFlat
from paramtree._layout.pairing import takes_any_integers
from paramtree._layout.selectors import match
from paramtree._train.opt_state.dropped import dropped_arrays, dropped_hyperparams
from paramtree._train.opt_state.old_rules import OldRules
from paramtree._train.opt_state.partners import partners_of
from paramtree._train.opt_state.sources import STEP, WHAT, CarriedState, read_carry
from paramtree._train.rules import EXACT_WAYS, OLD_COUNT, ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import AGE, COUNT, OptaxState
from paramtree._tree.path_mapping import same_leaf
from paramtree._tree.state_guesses import guess_table
from paramtree._tree.state_table import (
    LOSS_SCALE,
    OPT_STATE,
    RESIDUAL,
    Link,
    StateTable,
    flatten_opt_state,
)
from paramtree._tree.structure import structure_of
from paramtree._update.targets import copy

T = TypeVar("T")
_ByPath = dict[str, Array]

_KEEP_APART = (
    "Give each of those schedules a rule of its own, or pass keep_count=True to go on from the "
    "furthest."
)


def carry_over(
    resolved: ResolvedRules,
    first: TrainState[T],
    carry: PyTree,
    copies: Sequence[str],
    init: Callable[[T], TrainState[T]],
    *,
    keep_count: bool,
) -> TrainState[T]:
    """Copy the step and the optimizer state from `carry` into `first`, which is used up.

    `init` has made `first`, and the arrays at the paths `copies` from the parameters' values.
    """
    params = flatten(first.params)
    carried = read_carry(carry, params, resolved.trained.paths)
    old_rules = OldRules(carried)
    # The old state has no transformations to ask. Read by another rule, the new one might not pair.
    table = guess_table(first.opt_state, structure_of(first.params, params))
    carrier = _Carrier(table, params, carried, old_rules, keep_count)
    for rule in resolved.rules:
        carrier.take_rule(rule)
    carrier.take_residual()
    carrier.take_loss_scale()
    carrier.restart_copies(first, copies, init)

    dropped = dropped_arrays(carried, carrier.unused)
    dropped += dropped_hyperparams(resolved, table, first.opt_state, carried, old_rules)
    values = carrier.values
    rest = {OPT_STATE: first.opt_state, STEP: first.step}
    rest = copy(rest, source=values, where=match(values.__contains__), donate=True)
    if parts := listings({"Started afresh:": list(carrier.afresh.items()), "Dropped:": dropped}):
        notice("\n".join([f"{WHAT} with carry=.", *parts]))
    return first.replace(**rest)


class _Carrier:
    """Works out, rule by rule, what the arrays of a new state take from an old one.

    Attributes:
        values: By the paths of the new state, the arrays to copy there.
        afresh: By path, why a parameter or a link takes nothing.
        unused: The paths of the old arrays that nothing has taken.
    """

    def __init__(
        self,
        new: StateTable,
        params: AnyFlat,
        carried: CarriedState,
        old_rules: OldRules,
        keep_count: bool,
    ) -> None:
        self._new = new
        self._old = carried.table
        self._old_rules = old_rules
        self._keep_count = keep_count
        self._params = params
        self._old_values = carried.values
        self._types = params.types_by_path()
        self._old_types = carried.params.types_by_path()
        self._arrays = carried.arrays.on_device().by_path()
        self.unused = set(self._arrays)
        self.afresh: dict[str, str] = {}
        self.values = {STEP: self._take(STEP).astype(jnp.int32)}

    def take_rule(self, rule: ResolvedRule) -> None:
        """Take the rule's moments, and then the rest from the old rules that those came from."""
        links = self._new.links_of(rule.index)
        origins: set[int] = set()
        for link in links:
            if link.by_parameter:
                origins |= self._take_moments(link)
            elif link.is_opaque:
                origins |= self._take_opaque(link, rule.layout.paths)
        has_moments = any(link.has_moments for link in links)
        old_parameters = [path for path in rule.layout.paths if not self._is_new(path)]
        if old_parameters and not has_moments:
            sources = self._old_rules.without_moments
        else:
            sources = origins
        for link in links:
            if link.is_schedule:
                self._take_schedule(link, origins, old_parameters, has_moments)
            elif not link.has_moments and not self._take_whole(link, sources):
                self.afresh[link.prefix] = f"{some(list(link.shared))} has no one match in carry"

    def _take_moments(self, link: Link) -> set[int]:
        """Take the fields of `link` and what they share. The result is the rules that gave any."""
        partners = partners_of(link, self._new, self._old)
        origins: dict[Link, list[str]] = {}  # With the parameters that each has given.
        fresh: dict[str, str] = {}
        for parameter in link.by_parameter:
            origin = None if self._is_new(parameter) else partners.get(parameter)
            if origin is not None and self._take_fields(link, origin, parameter):
                origins.setdefault(origin, []).append(parameter)
            else:
                fresh[parameter] = self._why_afresh(link, parameter)
        self.afresh |= fresh
        if not origins:
            return set()
        if fresh and link.shared and not self._keep_count:
            headline = (
                f"{WHAT}: these leaves start afresh, but share {some(list(link.shared))} in "
                f"'{shorten(link.prefix)}' with others that go on. {OLD_COUNT}"
            )
            raise ArgumentError(listing(headline, list(fresh.items()), EXACT_WAYS))
        for name, path in link.shared.items():
            values = []
            for origin, parameters in origins.items():
                values += self._take_shared(origin, name, parameters)
            self._put(path, self._common(values, link, name))
        return {origin.rule for origin in origins}

    def _take_fields(self, link: Link, origin: Link, parameter: str) -> bool:
        """Take all the state of one parameter, if all of it fits."""
        ours = link.by_parameter[parameter]
        theirs = origin.by_parameter[parameter]
        pairs = [(path, theirs.get(name)) for name, path in ours.items() if name != AGE]
        pairs += [
            (link.shared[name], origin.shared[name]) for name in link.shared.keys() & origin.shared
        ]
        if not all(old is not None and self._fits(new, old) for new, old in pairs):
            return False
        for name, path in ours.items():
            if name in theirs:
                self._put(path, self._take(theirs[name]))
            else:  # The count becomes an age, which is shaped and split as the moments are.
                count = self._take(origin.shared[COUNT])
                moment = self._take(min(theirs.values()))
                self._put(path, jnp.zeros_like(moment, count.dtype) + count)
        return True

    def _take_shared(self, origin: Link, name: str, parameters: Iterable[str]) -> list[Array]:
        """A shared array of `origin`. For a count that it keeps as ages, their extremes."""
        if name in origin.shared:
            return [self._take(origin.shared[name])]
        ages = [self._take(origin.by_parameter[parameter][AGE]) for parameter in parameters]
        extremes = [end for age in ages if age.size for end in (age.min(), age.max())]
        return extremes or [self._take(STEP)]

    def _take_opaque(self, link: Link, parameters: Sequence[str]) -> set[int]:
        """State that goes by the order of the leaves fits only a rule of the very same ones."""
        same = self._old_rules.with_exactly(parameters)
        if not any(map(self._is_new, parameters)) and self._take_whole(link, same):
            return same
        self.afresh[link.prefix] = (
            "is not kept by the paths of parameters, and no rule of carry has just these"
        )
        return set()

    def _take_whole(self, link: Link, rules: Set[int]) -> bool:
        """Take from the old `rules` a link that names no parameter, as `reduce_on_plateau` has."""
        ours = [other for other in self._new.links_of(link.rule) if other.names == link.names]
        old_links = (other for rule in sorted(rules) for other in self._old.links_of(rule))
        theirs = [other for other in old_links if other.names == link.names]
        if len(ours) != len(theirs):
            return False
        origin = theirs[ours.index(link)]
        pairs = [(path, origin.shared[name]) for name, path in link.shared.items()]
        if not all(self._fits(new, old) for new, old in pairs):
            return False
        for new, old in pairs:
            self._put(new, self._take(old))
        return True

    def _take_schedule(
        self, link: Link, origins: Set[int], old_parameters: Sequence[str], has_moments: bool
    ) -> None:
        """Continue from the old rules' count. Without one, continue from the step.

        The schedule starts at 0 if all of its parameters are new, or if they get new moments and
        none of them is known to have been trained.
        """
        old_rules = self._old_rules
        continues = bool(old_parameters)
        if continues and has_moments:
            continues = old_rules.trained_any(old_parameters)
        if not origins:
            find = old_rules.possibly_with_any if continues else old_rules.with_any
            origins = find(old_parameters) & old_rules.scheduled
        is_idle = self._new.is_idle(link)
        if origins:
            counts = [self._count_of(rule, link) for rule in sorted(origins)]
            self._put(link.shared[COUNT], self._common(counts, link, COUNT, may_differ=is_idle))
        elif continues:
            self._put(link.shared[COUNT], self._take(STEP))
        elif not is_idle:
            self.afresh[link.prefix] = "is a schedule, and starts at 0"

    def _count_of(self, rule: int, schedule: Link) -> Array:
        """How far the old `rule` has come: by its like schedule, by its count, or by the step."""
        ours = [link for link in self._new.links_of(schedule.rule) if link.is_schedule]
        theirs = [link for link in self._old.links_of(rule) if link.is_schedule]
        if theirs:
            place = ours.index(schedule) if len(ours) == len(theirs) else 0
            return self._take(theirs[place].shared[COUNT])
        for link in self._old.links_of(rule):
            if link.by_parameter and (COUNT in link.shared or AGE in link.fields):
                return reduce(jnp.maximum, self._take_shared(link, COUNT, link.by_parameter))
        return self._take(STEP)

    def _common(
        self, values: list[Array], link: Link, name: str, *, may_differ: bool = False
    ) -> Array:
        """The one value that `values` agree on. With `keep_count`, the largest count among them."""
        first, *others = values
        are_known = not any(map(is_tracer, values))
        if not others or (are_known and all(same_leaf(first, x) for x in others)):
            return first
        if self._keep_count or may_differ:
            is_count = jnp.issubdtype(first.dtype, jnp.integer)
            return reduce(jnp.maximum, values) if is_count else first
        found = "inside jit theirs cannot be compared."
        if are_known:
            found = f"in carry they have {some(list(dict.fromkeys(map(str, values))))}."
        remedy = _KEEP_APART if link.is_schedule else EXACT_WAYS
        raise ArgumentError(
            f"{WHAT}: '{shorten(link.shared[name])}' is one value for all leaves of its rule, but "
            f"{found}\n{remedy}"
        )

    def take_residual(self) -> None:
        """A residual belongs to the value that it was rounded from, so it goes only with that."""
        paths = {}  # For each parameter, that of its residual.
        for parameter, found in self._types.items():
            path = f"{RESIDUAL}/{parameter}"
            is_in_both = path in self._new.entries and path in self._old.entries
            if is_in_both and found == self._old_types.get(parameter):
                paths[parameter] = path
        if not paths:
            return
        old_values = self._old_values.on_device().by_path()
        before = {parameter: old_values[parameter] for parameter in paths}
        now = copy(before, source=self._params.by_path(), where="**")  # On the devices of `before`.
        lost = {parameter: self._take(path) for parameter, path in paths.items()}
        zeros = dict.fromkeys(paths, 0)
        for parameter, kept in _where_equal(before, now, lost, zeros).items():
            self._put(paths[parameter], kept)

    def restart_copies(
        self, first: TrainState[T], copies: Sequence[str], init: Callable[[T], TrainState[T]]
    ) -> None:
        """An old copy of a parameter would pull it back, so an element with a new value restarts.

        Those are the elements in which `first` differs from the state that the old values give.
        """
        paths = self.values.keys() & copies
        if not paths:
            return
        old_values = self._old_values.by_path()
        known = {
            path
            for path, (shape, dtype) in self._types.items()
            if is_floating(dtype) and path in old_values and old_values[path].shape == shape
        }
        if not known:
            return
        old = copy(first.params, source=old_values, where=match(known.__contains__))
        before, now = (_pick(state.opt_state, paths) for state in (init(old), first))
        taken = copy(now, source={path: self.values[path] for path in paths})
        self.values |= _where_equal(before, now, taken, now)

    def take_loss_scale(self) -> None:
        for path in self._new.entries:
            if path.startswith(f"{LOSS_SCALE}/") and path in self._old.entries:
                self._put(path, self._take(path))

    def _fits(self, new: str, old: str) -> bool:
        return takes_any_integers(self._new.entries[new].type, self._old.entries[old].type)

    def _is_new(self, parameter: str) -> bool:
        old = self._old_types.get(parameter)
        return old is None or not takes_any_integers(self._types[parameter], old)

    def _why_afresh(self, link: Link, parameter: str) -> str:
        if not self._is_new(parameter):
            return f"has no such {some(sorted(link.fields - {AGE}))} in carry"
        old = self._old_types.get(parameter)
        return "is new" if old is None else f"was {old.dtype}{list(old.shape)}"

    def _take(self, path: str) -> Array:
        """An old array, which then does not count as dropped."""
        self.unused.discard(path)
        return to_device_memory(self._arrays[path])

    def _put(self, path: str, value: Array) -> None:
        dtype = self._new.entries[path].type.dtype
        self.values[path] = value if is_floating(dtype) else cast(value, dtype)


def _pick(opt_state: OptaxState, paths: Iterable[str]) -> dict[str, Array]:
    arrays = flatten_opt_state(opt_state).on_device().by_path()
    return {path: arrays[path] for path in paths}


@jax.jit
def _where_equal(a: _ByPath, b: _ByPath, values: _ByPath, others: _ByPath) -> dict[str, Array]:
    """`values` where `a` equals `b`, and `others` elsewhere."""
    a, b, values, others = to_device_memory((a, b, values, others))
    return {
        path: jnp.where(split_like(a[path] == b[path], x), x, others[path])
        for path, x in values.items()
    }
