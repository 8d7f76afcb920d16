"""`Optimizer.init(carry=)`: a new state that goes on from an old one."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from paramtree._base.arrays import cast
from paramtree._base.axes import split_like
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import listing, listings, notice, shorten, some
from paramtree._base.offload import to_device_memory
from paramtree._base.tracing import is_tracer, tracing
from paramtree._layout.pairing import takes_any_integers
from paramtree._layout.selectors import IS_TRAINABLE, match, resolve
from paramtree._train.opt_state.partners import partners_of
from paramtree._train.opt_state.paths import (
    LOSS_SCALE,
    RESIDUAL,
    WHAT,
    Stage,
    StateIndex,
    index_state,
)
from paramtree._train.opt_state.sources import read_carry
from paramtree._train.rules import EXACT_WAYS, ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._tree.optax_state import AGE, COUNT, HYPERPARAMS, OLD_COUNT
from paramtree._tree.path_mapping import same_leaf
from paramtree._update.targets import copy
from paramtree.optim._transforms import info_of

T = TypeVar("T")


_KEEP_APART = (
    "Give each of those schedules a rule of its own, or pass keep_count=True to go on from the "
    "furthest."
)


def carry_over(
    resolved: ResolvedRules, first: TrainState[T], carry: Any, *, keep_count: bool
) -> TrainState[T]:
    """Copy the step and the optimizer state from `carry`. Donates `first`."""
    new = index_state(first)
    carrier = _Carrier(new, read_carry(carry, new.params, resolved.trained.paths), keep_count)
    for rule in resolved.rules:
        carrier.take_rule(rule.index, rule.layout.paths)
    carrier.take_residual()
    carrier.take_loss_scale()
    tuned = carrier.find_tuned(resolved.active)
    values, rest = carrier.values, {"opt_state": first.opt_state, "step": first.step}
    rest = copy(rest, source=values, where=match(values.__contains__), donate=True)
    if text := carrier.report(tuned):
        notice(text)
    return first.replace(**rest)


class _Carrier:
    """Collects `values`: for paths of the new state, arrays that are made from the old."""

    def __init__(self, new: StateIndex, old: StateIndex, keep_count: bool) -> None:
        self._new, self._old, self._keep_count = new, old, keep_count
        self._arrays = old.rest.on_device().by_path()
        self._shapes = new.params.types_by_path(), old.params.types_by_path()
        rules = {stage.rule for stage in old.stages} | {n for n, _ in old.injected().values()}
        self._trained = {n: old.parameters_of(n) for n in rules}
        self._unused = set(self._arrays)
        self._afresh: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        self._put("step", self._take("step"))

    def take_rule(self, n: int, parameters: Sequence[str]) -> None:
        """Take the moments of rule `n`, and then the rest from the rules that those came from."""
        stages = [stage for stage in self._new.stages if stage.rule == n]
        origins: set[int] = set()
        for stage in stages:
            if stage.by_parameter:
                origins |= self._take_moments(stage)
            elif stage.is_opaque:
                origins |= self._take_opaque(stage, parameters)
        is_stateless = not any(stage.has_moments for stage in stages)
        old = [path for path in parameters if not self._is_new(path)]
        goes_on = bool(old) and (is_stateless or self._was_trained(old))
        for stage in stages:
            if stage.is_schedule:
                self._take_schedule(stage, origins or self._scheduled(old, goes_on), goes_on)
            elif not stage.has_moments:
                rules = self._rules_without_moments() if is_stateless and old else origins
                if not self._take_whole(stage, rules):
                    names = some(list(stage.shared))
                    self._afresh[stage.prefix] = f"{names} has no one match in carry"

    def _take_schedule(self, stage: Stage, origins: set[int], goes_on: bool) -> None:
        """It goes on from the rules `origins`, or else from the step if it `goes_on` at all."""
        # optax counts the steps beside injected values, and never reads that count.
        path, is_idle = stage.shared[COUNT], f"{stage.prefix}/{HYPERPARAMS}" in self._new.places
        if origins:
            counts = [self._steps_of(rule, stage) for rule in sorted(origins)]
            self._put(path, self._common(counts, stage, COUNT, is_idle))
        elif goes_on:
            self._put(path, self._take("step"))
        elif not is_idle:
            self._afresh[stage.prefix] = "is a schedule, and starts at 0"

    def _scheduled(self, parameters: Sequence[str], goes_on: bool) -> set[int]:
        """The old scheduled rules that had any of `parameters`, or may have if it `goes_on`."""
        rules = {stage.rule for stage in self._old.stages if stage.is_schedule}
        has_unknown = goes_on and bool(set(parameters).difference(*self._trained.values()))
        return {n for n in rules if self._had(n, parameters, unknown=has_unknown)}

    def _had(self, rule: int, parameters: Iterable[str], *, unknown: bool) -> bool:
        """Whether the old `rule` trained any of `parameters`, or `unknown` if nothing shows it."""
        return not self._trained[rule].isdisjoint(parameters) if self._trained[rule] else unknown

    def _was_trained(self, parameters: Sequence[str]) -> bool:
        """Whether any of them surely was. Plain SGD leaves no trace of its leaves in a state."""
        has_state = any(self._had(n, parameters, unknown=False) for n in self._trained)
        return has_state or self._are_all(parameters)

    def _are_all(self, parameters: Sequence[str]) -> bool:
        layout = self._old.params.layout
        trainable = compress(layout.paths, resolve(layout, IS_TRAINABLE, WHAT))
        return set(parameters).issuperset(trainable)

    def _take_opaque(self, stage: Stage, parameters: Sequence[str]) -> set[int]:
        """State that goes by the order of the leaves fits only a rule of the very same ones."""
        is_all = self._are_all(parameters)
        same = {
            n for n, old in self._trained.items() if old == {*parameters} or (is_all and not old)
        }
        if not any(map(self._is_new, parameters)) and self._take_whole(stage, same):
            return same
        self._afresh[stage.prefix] = (
            "is not kept by the paths of parameters, and no rule of carry has just these"
        )
        return set()

    def _take_moments(self, stage: Stage) -> set[int]:
        """Take the fields of `stage` and what they share. The result is the rules that gave any."""
        partners = partners_of(stage, self._new, self._old)
        origins: dict[Stage, list[str]] = {}
        fresh: dict[str, str] = {}
        for parameter in stage.by_parameter:
            origin = None if self._is_new(parameter) else partners.get(parameter)
            if origin is not None and self._take_fields(stage, origin, parameter):
                origins.setdefault(origin, []).append(parameter)
            else:
                fresh[parameter] = self._why_afresh(stage, parameter)
        self._afresh |= fresh
        if origins and fresh and stage.shared and not self._keep_count:
            headline = (
                f"{WHAT}: these leaves start afresh, but share {some(list(stage.shared))} in "
                f"'{shorten(stage.prefix)}' with others that go on. {OLD_COUNT}"
            )
            raise ArgumentError(listing(headline, list(fresh.items()), EXACT_WAYS))
        for name, path in stage.shared.items() if origins else ():
            values = [
                x for origin, taken in origins.items() for x in self._shared(origin, name, taken)
            ]
            self._put(path, self._common(values, stage, name))
        return {origin.rule for origin in origins}

    def _take_fields(self, stage: Stage, origin: Stage, parameter: str) -> bool:
        """Take all the state of one parameter, if all of it fits."""
        ours, theirs = stage.by_parameter[parameter], origin.by_parameter[parameter]
        pairs = [(path, theirs.get(name)) for name, path in ours.items() if name != AGE]
        pairs += [(stage.shared[n], path) for n, path in origin.shared.items() if n in stage.shared]
        if not all(old and self._fits(new, old) for new, old in pairs):
            return False
        for name, path in ours.items():
            if name in theirs:
                self._put(path, self._take(theirs[name]))
            else:  # The count becomes an age.
                count, moment = self._take(origin.shared[COUNT]), self._take(min(theirs.values()))
                self._put(path, jnp.zeros_like(moment, count.dtype) + count)
        return True

    def _shared(self, origin: Stage, name: str, parameters: Iterable[str]) -> list[Any]:
        """A shared array of `origin`. For a count that it keeps as ages, their extremes."""
        if name in origin.shared:
            return [self._take(origin.shared[name])]
        ages = [self._take(origin.by_parameter[parameter][AGE]) for parameter in parameters]
        ends = [end for age in ages if age.size for end in (age.min(), age.max())]
        return ends or [self._take("step")]

    def _steps_of(self, rule: int, schedule: Stage) -> Any:
        """Where `schedule` goes on, for the moments that came from the old `rule`."""
        ours = [s for s in self._new.stages if s.rule == schedule.rule and s.is_schedule]
        stages = [s for s in self._old.stages if s.rule == rule]
        if theirs := [s for s in stages if s.is_schedule]:
            place = ours.index(schedule) if len(ours) == len(theirs) else 0
            return self._take(theirs[place].shared[COUNT])
        for stage in stages:
            if stage.by_parameter and (COUNT in stage.shared or AGE in stage.fields):
                return reduce(jnp.maximum, self._shared(stage, COUNT, stage.by_parameter))
        return self._take("step")

    def _take_whole(self, stage: Stage, rules: set[int]) -> bool:
        """Take from `rules` a stage that names no parameter, as that of `reduce_on_plateau`."""
        ours = [s for s in self._new.stages if s.rule == stage.rule and s.kind == stage.kind]
        theirs = [s for s in self._old.stages if s.rule in rules and s.kind == stage.kind]
        origin = theirs[ours.index(stage)] if len(ours) == len(theirs) else None
        pairs = [(path, origin.shared[name]) for name, path in stage.shared.items() if origin]
        fits = bool(pairs) and all(self._fits(new, old) for new, old in pairs)
        for new, old in pairs if fits else ():
            self._put(new, self._take(old))
        return fits

    def _rules_without_moments(self) -> set[int]:
        stages = self._old.stages
        return {s.rule for s in stages} - {s.rule for s in stages if s.has_moments}

    def _common(self, values: list[Any], stage: Stage, name: str, lenient: bool = False) -> Any:
        """The one value that `values` agree on. With `keep_count`, the largest count among them."""
        first, is_known = values[0], not any(map(is_tracer, values))
        if len(values) == 1 or (is_known and all(same_leaf(first, x) for x in values[1:])):
            return first
        if self._keep_count or lenient:
            is_count = jnp.issubdtype(first.dtype, jnp.integer)
            return reduce(jnp.maximum, values) if is_count else first
        shown = some(list(dict.fromkeys(map(str, values)))) if is_known else ""
        raise ArgumentError(
            f"{WHAT}: '{shorten(stage.shared[name])}' is one value for all leaves of its rule, but "
            + (f"in carry they have {shown}." if shown else "inside jit theirs cannot be compared.")
            + f"\n{_KEEP_APART if stage.is_schedule else EXACT_WAYS}"
        )

    def take_residual(self) -> None:
        """A residual belongs to the value that it was rounded from."""
        new, old = self._shapes
        paths = {
            path: name
            for path in new
            if (name := f"{RESIDUAL}/{path}") in self._new.described
            and name in self._old.described
            and new[path] == old.get(path)
        }
        if not paths:
            return
        values = self._old.params.on_device().by_path()
        before = {path: values[path] for path in paths}
        now = copy(before, source=self._new.params.by_path(), where="**")
        lost = {path: self._take(name) for path, name in paths.items()}
        for path, kept in _where_equal(before, now, lost).items():
            self._put(paths[path], kept)

    def take_loss_scale(self) -> None:
        for path in self._new.described:
            if path.startswith(f"{LOSS_SCALE}/") and path in self._old.described:
                self._put(path, self._take(path))

    def find_tuned(self, rules: Sequence[ResolvedRule]) -> list[tuple[str, str]]:
        """The old values that could be tuned, and that their parameters' new rules do not have."""
        if tracing():
            return []
        arrays, rows = self._new.rest.by_path(), []
        injected = {key: arrays[path] for path, key in self._new.injected().items()}
        for path, (n, name) in self._old.injected().items():
            old = to_numpy(self._arrays[path])
            heirs = (rule for rule in rules if self._had(n, rule.layout.paths, unknown=True))
            new = [injected.get((r.index, name), info_of(r.tx).settings.get(name)) for r in heirs]
            if any(
                x is None or callable(x) or (to_numpy(x).astype(old.dtype) != old).any()
                for x in new
            ):
                rows.append((path, f"was {shorten(old)}, which opt.tune can set again"))
        return rows

    def report(self, tuned: list[tuple[str, str]]) -> str:
        """What started afresh and what was dropped, or no text."""
        lost: dict[str, list[str]] = {}
        for stage in self._old.stages:
            for parameter, paths in stage.by_parameter.items():
                lost.setdefault(parameter, []).extend(n for n in paths if paths[n] in self._unused)
            if not stage.by_parameter and not stage.is_schedule:
                lost[stage.prefix] = [n for n, path in stage.shared.items() if path in self._unused]
        for path in self._shapes[1]:
            if f"{RESIDUAL}/{path}" in self._unused:
                lost.setdefault(path, []).append("residual")
        if f"{LOSS_SCALE}/value" in self._unused:
            lost[LOSS_SCALE] = ["value"]
        dropped = [(path, some(names)) for path, names in lost.items() if names] + tuned
        parts = listings({"Started afresh:": list(self._afresh.items()), "Dropped:": dropped})
        return "\n".join([f"{WHAT} with carry=.", *parts]) if parts else ""

    def _fits(self, new: str, old: str) -> bool:
        return takes_any_integers(self._new.described[new], self._old.described[old])

    def _is_new(self, parameter: str) -> bool:
        new, old = self._shapes
        return parameter not in old or not takes_any_integers(new[parameter], old[parameter])

    def _why_afresh(self, stage: Stage, parameter: str) -> str:
        if not self._is_new(parameter):
            return f"has no such {some(sorted(stage.fields - {AGE}))} in carry"
        shape, dtype = self._shapes[1].get(parameter, ((), None))
        return "is new" if dtype is None else f"was {dtype}{list(shape)}"

    def _take(self, path: str) -> Any:
        """An old array, which then no longer counts as dropped."""
        self._unused.discard(path)
        return to_device_memory(self._arrays[path])

    def _put(self, path: str, value: Any) -> None:
        dtype = self._new.described[path][1]
        self.values[path] = value if is_floating(dtype) else cast(value, dtype)


@jax.jit
def _where_equal(a: Any, b: Any, values: Any) -> Any:
    def one(a: Any, b: Any, value: Any) -> Any:
        return jnp.where(split_like(a == b, value), value, 0)

    return jax.tree.map(one, *to_device_memory((a, b)), values)
