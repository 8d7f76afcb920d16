"""An optimizer's state by path, from memory or from a file."""

from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax

from paramtree._base.dtypes import is_floating
from paramtree._base.paths import first_in, join, scopes, segments
from paramtree._exec.flat import AnyFlat
from paramtree._layout.pairing import TypesByPath
from paramtree._train.state import TrainState
from paramtree._tree import optax_state
from paramtree._tree.flatten import ROOT, flatten, key_path
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import AGE, COUNT, HYPERPARAMS, SCHEDULES, SETTINGS, WRAPPED
from paramtree._tree.structure import Structure, structure_of

# An optimizer's state, read by path: what belongs to each parameter, and what they share.
#
# A stage is the state of one transformation in a rule's chain, such as `opt_state/rules/0/0`. Its
# fields, such as `mu`, are keyed by parameter. States in memory and from files are read alike.

RULES, RESIDUAL, LOSS_SCALE = OURS = "opt_state/rules", "opt_state/residual", "opt_state/loss_scale"


@dataclass(eq=False)
class Stage:
    """The paths of one transformation's arrays, each under its name within the stage."""

    prefix: str
    by_parameter: dict[str, dict[str, str]] = field(
        default_factory=dict
    )  # Those of each parameter.
    fields: set[str] = field(default_factory=set)
    shared: dict[str, str] = field(default_factory=dict)
    # It has arrays that no path ties to a parameter, as after `optax.flatten`.
    is_opaque: bool = False

    @cached_property
    def rule(self) -> int:
        return int(segments(self.prefix)[2])

    @property
    def kind(self) -> tuple[set[str], set[str]]:
        """The names of its fields and of what they share. An age stands for a count."""
        return self.fields - {AGE}, set(self.shared) | ({COUNT} if AGE in self.fields else set())

    @property
    def has_moments(self) -> bool:
        return bool(self.by_parameter) or self.is_opaque

    @property
    def is_schedule(self) -> bool:
        return not self.has_moments and self.shared.keys() == {COUNT}


def stages_of(
    state: TypesByPath, fields: Collection[str], parameters: Container[str]
) -> list[Stage]:
    """The stages among the paths of `state`, in the order of the rules and of their chains.

    Args:
        state: The shape and dtype at each path of a `TrainState`.
        fields: The paths of its fields.
        parameters: The paths of its parameters.
    """
    field_of = {path: first_in(fields, path) for path in state if path.startswith(f"{RULES}/")}
    shared = [path for path, name in field_of.items() if not name and not is_setting(path)]
    arrays = {path for path in shared if state[path][0] and is_floating(state[path][1])}
    with_scalars = {_parent(path) for path in shared if path not in arrays}
    with_scalars_alone = with_scalars - set(map(_parent, fields))
    stages: dict[str, Stage] = {}

    def stage_of(path: str, has_moments: bool) -> tuple[Stage, str]:
        prefix = _parent(path)
        if has_moments and prefix not in with_scalars:
            # A user's state may nest its moments below its count, as in `(count, (m, v))`.
            prefix = next(filter(with_scalars_alone.__contains__, _enclosing(prefix)), prefix)
        return stages.setdefault(prefix, Stage(prefix)), path[len(prefix) + 1 :]

    for path, prefix in field_of.items():
        if prefix:
            stage, name = stage_of(prefix, True)
            within = path[len(prefix) + 1 :] or ROOT
            parameter = first_in(parameters, within) or within
            stage.fields.add(name)
            stage.by_parameter.setdefault(parameter, {})[name + within[len(parameter) :]] = path
    for path in shared:
        stage, name = stage_of(path, path in arrays)
        stage.shared[name] = path
        stage.is_opaque |= path in arrays and not stage.by_parameter
    return sorted(stages.values(), key=lambda s: [(len(n), n) for n in segments(s.prefix)])


def is_setting(path: str) -> bool:
    return HYPERPARAMS in segments(path) or segments(path)[-1] in SETTINGS


def _parent(path: str) -> str:
    """The scope of `path`. A rule's whole state may be one field or array, and is then its own."""
    parent = path.rpartition("/")[0]
    return path if parent == RULES else parent


def _enclosing(prefix: str) -> Iterator[str]:
    """The scopes above `prefix` whose scalars may count for it, as a wrapper's do not."""
    while _parent(prefix) != prefix and not prefix.endswith("/inner_state"):
        yield (prefix := _parent(prefix))


def fields_in_memory(rules: Any, structure: Structure | None) -> set[str]:
    return {join(RULES, key_path(keys)) for keys, _ in optax_state.fields_of(rules, structure)}


def places_in_memory(rules: Any) -> set[str]:
    """The path of every state in `rules`, also of the empty ones, which a file does not show."""

    def is_last(x: Any) -> bool:
        return is_node(x) or (isinstance(x, tuple) and not x)

    found = {join(RULES, key_path(keys)) for keys, _ in jax.tree.leaves_with_path(rules, is_last)}
    return found | scopes(found)


def fields_in_file(state: TypesByPath, parameters: Container[str]) -> set[str]:
    """The outermost named scopes below which every path is a parameter's."""

    def search(prefix: str, paths: list[str]) -> list[str]:
        name = prefix.rpartition("/")[2]
        # A schedule's count is no field, even where a parameter has that name.
        is_count = paths == [COUNT] and name != AGE and not is_floating(state[f"{prefix}/count"][1])
        if name.startswith(HYPERPARAMS) or is_count:
            return []
        is_named = not name.isdigit() and name not in WRAPPED and prefix != RULES
        if is_named and all(first_in(parameters, path) for path in paths):
            return [prefix]
        below: dict[str, list[str]] = {}
        for head, _, rest in (path.partition("/") for path in paths if "/" in path):
            below.setdefault(f"{prefix}/{head}", []).append(rest)
        found = [scope for child in below.items() for scope in search(*child)]
        is_unnamed_field = not found and prefix != RULES and all(p in parameters for p in paths)
        return [prefix] if is_unnamed_field else found

    return set(search(RULES, [p[len(RULES) + 1 :] for p in state if p.startswith(f"{RULES}/")]))


# Both sides of a carry: a `TrainState`, or the paths of a saved one, read alike.

WHAT = "Optimizer.init"


@dataclass(frozen=True)
class StateIndex:
    """The arrays of a `TrainState` by path, and their stages."""

    params: AnyFlat
    rest: AnyFlat  # Its paths start at `opt_state` and `step`.
    described: TypesByPath  # Of `rest`.
    stages: list[Stage]
    places: set[str]  # The paths of the states in its rules.
    shows_empty_states: bool
    labels: Mapping[int, tuple[str, ...] | None] = field(default_factory=dict)

    def parameters_of(self, rule: int) -> set[str]:
        """Those that `rule` is known to train. An older state may not show any."""
        named = (stage.by_parameter for stage in self.stages if stage.rule == rule)
        return set(self.labels.get(rule) or ()).union(*named)

    def injected(self) -> dict[str, tuple[int, str]]:
        """The rule and the name of each value that can be tuned, by path."""
        parts = {path: path.rpartition("/") for path in self.described}
        return {
            path: (int(segments(path)[2]), name)
            for path, (scope, _, name) in parts.items()
            if scope.endswith(f"/{HYPERPARAMS}")
            and f"{scope.removesuffix(HYPERPARAMS)}{SCHEDULES}/{name}" not in self.places
            and not any(scope.startswith(f"{s.prefix}/{f}") for s in self.stages for f in s.fields)
        }


def index_state(state: TrainState[Any]) -> StateIndex:
    params = flatten(state.params)
    rest = flatten({"opt_state": state.opt_state, "step": state.step}, numbers=True)
    rules, found = state.opt_state.rules, rest.types_by_path()
    fields = fields_in_memory(rules, structure_of(state.params, params))
    stages = stages_of(found, fields, params.layout.index)
    labels = dict(enumerate(optax_state.labels_of(rules)))
    return StateIndex(params, rest, found, stages, places_in_memory(rules), True, labels)
