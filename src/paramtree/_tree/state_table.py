"""What an optimizer's state holds: one table, with an entry for each array.

The table follows from the paths of the arrays, once it is known which scopes are fields. A field,
such as Adam's `mu`, is a part of the state that is keyed by the parameters' paths. An `Optimizer`
asks its transformations for those. Where there is none to ask, `state_guesses.py` finds them.
"""

import enum
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax

from paramtree._base.arrays import ArrayType, PyTree
from paramtree._base.dtypes import is_floating
from paramtree._base.paths import first_in, join, scopes, segments
from paramtree._exec.flat import Flat
from paramtree._layout.pairing import TypesByPath
from paramtree._tree.flatten import flatten
from paramtree._tree.keys import ROOT, key_path
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import (
    AGE,
    COUNT,
    HYPERPARAMS,
    OTHER_HYPERPARAMS,
    SCHEDULES,
    OptaxState,
)

# Every path here starts at the `TrainState`, as in a saved file.
OPT_STATE = "opt_state"
RULES = "opt_state/rules"
RESIDUAL = "opt_state/residual"
LOSS_SCALE = "opt_state/loss_scale"


class Kind(enum.Enum):
    PER_PARAMETER = enum.auto()  # It stands in a field: a moment, an age or a residual.
    SHARED = enum.auto()  # A count, or another scalar that holds for all parameters of its link.
    OPAQUE = enum.auto()  # Numbers that no path ties to a parameter, as after `optax.flatten`.
    HYPERPARAMETER = enum.auto()


class Entry(NamedTuple):
    """One array of the state."""

    kind: Kind
    type: ArrayType
    rule: int | None  # `None` outside the rules, as for a residual or the loss scale.
    field: str = ""  # The path of its field, if it stands in one.
    parameter: str = ""  # In a field, the path of its parameter.


@dataclass(eq=False)
class Link:
    """The state of one transformation in a rule's chain, such as `opt_state/rules/0/0`.

    Attributes:
        prefix: Its path.
        rule: The number of its rule.
        fields: The names of its fields.
        by_parameter: For each parameter the paths of its arrays, by name, as in `{"mu": path}`.
        shared: The paths of its other arrays, by name. Hyperparameters are not among them.
        is_opaque: Whether it has opaque arrays and no field.
    """

    prefix: str
    rule: int
    fields: set[str] = field(default_factory=set)
    by_parameter: dict[str, dict[str, str]] = field(default_factory=dict)
    shared: dict[str, str] = field(default_factory=dict)
    is_opaque: bool = False

    @property
    def names(self) -> tuple[set[str], set[str]]:
        """Those of its fields and of what they share. An age stands for a count."""
        counts = {COUNT} if AGE in self.fields else set()
        return self.fields - {AGE}, self.shared.keys() | counts

    @property
    def has_moments(self) -> bool:
        return bool(self.by_parameter) or self.is_opaque

    @property
    def is_schedule(self) -> bool:
        return not self.has_moments and self.shared.keys() == {COUNT}

    @cached_property
    def position(self) -> list[tuple[int, str]]:
        """Sorts links by rule, and then as their chain runs them: 2 comes before 10."""
        return [(len(name), name) for name in segments(self.prefix)]


class Injected(NamedTuple):
    """A value that `optax.inject_hyperparams` keeps in a state, as a tunable rule does."""

    path: str
    name: str
    is_scheduled: bool  # The state then has only the value of the last step.
    is_ours: bool  # Whether it is from `pt.optim`, whose states lack optax's idle count.


class StateTable:
    """The arrays of an optimizer's state.

    Args:
        types: The shape and dtype at each path.
        fields: The paths of the rules' fields.
        parameters: The paths of the parameters.
        places: The paths of the transformations' states, where those that hold no array are known.

    Attributes:
        entries: By path.
        places: The path of each state that is known, with the scopes above it.
        shows_empty_states: Whether `places` is complete. Some files leave empty states out.
    """

    def __init__(
        self,
        types: TypesByPath,
        fields: Collection[str],
        parameters: Collection[str],
        places: Set[str] = frozenset(),
    ) -> None:
        self._fields = {*fields, RESIDUAL}
        self.entries = {
            path: _entry(path, found, self._fields, parameters) for path, found in types.items()
        }
        self.places = scopes(types) | places
        self.shows_empty_states = bool(places)

    @cached_property
    def links(self) -> list[Link]:
        """In the order of the rules, and within each rule in that of its chain."""
        return sorted(_find_links(self.entries, self._fields), key=lambda link: link.position)

    def links_of(self, rule: int) -> list[Link]:
        return self._links_by_rule.get(rule, [])

    def links_with(self, parameter: str) -> list[Link]:
        """Those that keep state for `parameter`."""
        return self._links_by_parameter.get(parameter, [])

    def is_idle(self, link: Link) -> bool:
        """Whether `link` is the count that optax keeps beside injected values, and never reads."""
        return f"{link.prefix}/{HYPERPARAMS}" in self.places

    def injected_into(self, rule: int) -> list[Injected]:
        return self.injected.get(rule, [])

    @cached_property
    def injected(self) -> dict[int, list[Injected]]:
        """By rule."""
        found = defaultdict(list)
        for path, entry in self.entries.items():
            owner, _, name = path.rpartition(f"/{HYPERPARAMS}/")
            is_injected = entry.kind is Kind.HYPERPARAMETER and owner and "/" not in name
            if is_injected and entry.rule is not None:
                is_scheduled = f"{owner}/{SCHEDULES}/{name}" in self.places
                is_ours = f"{owner}/{COUNT}" not in self.entries
                found[entry.rule].append(Injected(path, name, is_scheduled, is_ours))
        return dict(found)

    @cached_property
    def _links_by_rule(self) -> dict[int, list[Link]]:
        found = defaultdict(list)
        for link in self.links:
            found[link.rule].append(link)
        return found

    @cached_property
    def _links_by_parameter(self) -> dict[str, list[Link]]:
        found = defaultdict(list)
        for link in self.links:
            for parameter in link.by_parameter:
                found[parameter].append(link)
        return found


def flatten_opt_state(state: OptaxState) -> Flat[dict[str, PyTree]]:
    """A whole `opt_state` under the paths of its table. It is rebuilt as `{OPT_STATE: state}`."""
    return flatten({OPT_STATE: state}, numbers=True)


def flatten_rule(rule: int, state: OptaxState) -> Flat[dict[str, PyTree]]:
    """The state of one rule under the paths of its table."""
    return flatten({f"{RULES}/{rule}": state}, numbers=True)


def places_in(rules: Mapping[int, OptaxState]) -> set[str]:
    """The path of every state in `rules`, which are by number. The empty ones are included."""

    def is_last(x: object) -> bool:
        return is_node(x) or (isinstance(x, tuple) and not x)

    found = {join(RULES, key_path(keys)) for keys, _ in jax.tree.leaves_with_path(rules, is_last)}
    return found | scopes(found)


def is_hyperparameter(path: str) -> bool:
    """Whether an array at `path`, outside any field, is one."""
    names = segments(path)
    return HYPERPARAMS in names or names[-1] in OTHER_HYPERPARAMS


def _entry(path: str, found: ArrayType, fields: Set[str], parameters: Collection[str]) -> Entry:
    rule = _rule_at(path)
    if in_field := first_in(fields, path):
        within = path[len(in_field) + 1 :] or ROOT
        is_bare = len(parameters) == 1 and ROOT in parameters  # Then a field has no path for it.
        parameter = ROOT if is_bare else first_in(parameters, within) or within
        return Entry(Kind.PER_PARAMETER, found, rule, in_field, parameter)
    if is_hyperparameter(path):
        return Entry(Kind.HYPERPARAMETER, found, rule)
    if found.shape and is_floating(found.dtype):
        return Entry(Kind.OPAQUE, found, rule)
    return Entry(Kind.SHARED, found, rule)


def _rule_at(path: str) -> int | None:
    number = path.removeprefix(f"{RULES}/").partition("/")[0]
    return int(number) if number.isdecimal() else None


def _find_links(entries: dict[str, Entry], fields: Set[str]) -> list[Link]:
    """Group the rules' arrays by the transformation that keeps them."""
    with_scalars = {_parent(path) for path, entry in entries.items() if entry.kind is Kind.SHARED}
    with_scalars_alone = with_scalars - set(map(_parent, fields))
    links: dict[str, Link] = {}
    for path, entry in entries.items():
        if entry.rule is None or entry.kind is Kind.HYPERPARAMETER:
            continue
        member = entry.field or path
        prefix = _parent(member)
        if entry.kind is not Kind.SHARED and prefix not in with_scalars:
            # A user's state may nest its moments below their count, as in `(count, (m, v))`.
            prefix = next(filter(with_scalars_alone.__contains__, _enclosing(prefix)), prefix)
        if prefix not in links:
            links[prefix] = Link(prefix, entry.rule)
        link = links[prefix]
        name = member[len(prefix) + 1 :]
        if entry.kind is Kind.PER_PARAMETER:
            below_parameter = path.removeprefix(entry.field).removeprefix(f"/{entry.parameter}")
            link.fields.add(name)
            link.by_parameter.setdefault(entry.parameter, {})[name + below_parameter] = path
        else:
            link.shared[name] = path
    for link in links.values():
        has_opaque = any(entries[path].kind is Kind.OPAQUE for path in link.shared.values())
        link.is_opaque = has_opaque and not link.by_parameter
    return list(links.values())


def _parent(path: str) -> str:
    """The scope of `path`. A rule's whole state may be one field or array, and is then its own."""
    parent = path.rpartition("/")[0]
    return path if parent == RULES else parent


def _enclosing(prefix: str) -> Iterator[str]:
    """The scopes above `prefix` whose scalars may count for it. Those of a wrapper do not."""
    while _parent(prefix) != prefix and not prefix.endswith("/inner_state"):
        prefix = _parent(prefix)
        yield prefix
