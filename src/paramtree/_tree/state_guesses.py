"""The importer: it recognizes optimizer state by names and shapes, and nothing else does.

It serves where no transformation is at hand: for files, for the states of other programs, and for
a `TrainState` that comes without its `Optimizer`.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import GetAttrKey

from paramtree._base.arrays import ArrayType, type_of
from paramtree._base.dtypes import is_floating
from paramtree._base.paths import first_in, join, segments
from paramtree._layout.layout import Layout
from paramtree._layout.pairing import TypesByPath
from paramtree._layout.tags import is_optimizer_state
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import VALUE
from paramtree._tree.keys import Keys, key_path
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import (
    AGE,
    BY_LABEL,
    COUNT,
    HYPERPARAMS,
    SCHEDULES,
    WRAPPED,
    AnyOptState,
    OptaxState,
)
from paramtree._tree.state_table import (
    OPT_STATE,
    RULES,
    StateTable,
    flatten_opt_state,
    flatten_rule,
    is_hyperparameter,
    places_in,
)
from paramtree._tree.structure import Structure

_HYPERPARAMS = GetAttrKey(HYPERPARAMS)
# optax keeps dicts under these names, whose keys may happen to be those of parameters.
_OTHER_DICTS = tuple(map(GetAttrKey, (HYPERPARAMS, SCHEDULES, BY_LABEL)))
_MOMENTS = ("mu", "nu", "v", "v_row", "v_col")
# A transformation that has one of these corrects its bias by the count beside it.
_SECOND_MOMENTS = ("nu", "v_row")
_COUNT = re.compile(f"(?P<scope>.*/)?{COUNT}(/{VALUE})?", re.DOTALL)


def guess_fields(state: OptaxState, params: Structure) -> list[Keys]:
    """Find the keys of the fields of `state`: its nodes with the parameters' paths below them."""

    def is_last(keys: Keys, x: object) -> bool:
        return is_node(x) or _is_field(keys, x, params)

    parts = jax.tree.leaves_with_path(state, is_last, is_leaf_takes_path=True)
    return [keys for keys, x in parts if _is_field(keys, x, params)]


def guess_table(opt_state: OptaxState, params: Structure) -> StateTable:
    """The table of a whole `opt_state` in memory, which may also be a bare state of optax."""
    types = flatten_opt_state(opt_state).types_by_path()
    if isinstance(opt_state, AnyOptState):
        return _table_of_rules(types, dict(enumerate(opt_state.rules)), params)
    fields = [join(OPT_STATE, key_path(keys)) for keys in guess_fields(opt_state, params)]
    return StateTable(types, fields, params.layout.index)


def guess_parameters(rule: int, state: OptaxState, params: Structure) -> set[str]:
    """The parameters that the paths of one rule's `state` name."""
    table = _table_of_rules(flatten_rule(rule, state).types_by_path(), {rule: state}, params)
    return {entry.parameter for entry in table.entries.values() if entry.parameter}


def _table_of_rules(
    types: TypesByPath, rules: Mapping[int, OptaxState], params: Structure
) -> StateTable:
    fields = [
        join(f"{RULES}/{rule}", key_path(keys))
        for rule, state in rules.items()
        for keys in guess_fields(state, params)
    ]
    return StateTable(types, fields, params.layout.index, places_in(rules))


def _is_field(keys: Keys, x: object, params: Structure) -> bool:
    if is_node(x):
        return keys[-1:] != (_HYPERPARAMS,)
    if keys and keys[-1] in _OTHER_DICTS:
        return False
    if jax.tree_util.all_leaves([x]):  # Only where the parameters are one array is a field one too.
        if params.kind is not None or _HYPERPARAMS in keys or not hasattr(x, "dtype"):
            return False
        shape, dtype = type_of(x)
        ends_alike = shape[len(shape) - len(params.shape) :] == params.shape
        return ends_alike and is_floating(dtype)
    if isinstance(x, tuple) and type(x) is not params.kind:
        return False
    paths = flatten(x).layout.paths
    if type(x) is tuple:  # The state of a chain is one too, but has more below each position.
        return bool(paths) and all(path in params.layout.index for path in paths)
    return bool(paths) and all(first_in(params.layout.index, path) for path in paths)


def guess_saved_fields(state: TypesByPath, parameters: Container[str]) -> set[str]:
    """Find the fields in a file of ours: the outermost named scopes with only parameters below."""

    def search(prefix: str, paths: list[str]) -> list[str]:
        name = prefix.rpartition("/")[2]
        if name.startswith(HYPERPARAMS):
            return []
        # A schedule's state is no field, even where the only parameter is called `count`.
        if paths == [COUNT] and name != AGE and not is_floating(state[f"{prefix}/{COUNT}"].dtype):
            return []
        is_in_rule = prefix != RULES
        if is_in_rule and _is_named(name) and all(first_in(parameters, path) for path in paths):
            return [prefix]
        below = defaultdict(list)
        for head, _, rest in (path.partition("/") for path in paths if "/" in path):
            below[f"{prefix}/{head}"].append(rest)
        found = [scope for child, rests in below.items() for scope in search(child, rests)]
        if is_in_rule and not found and all(path in parameters for path in paths):
            return [prefix]  # A field without a name, as in the state `(count, m)`.
        return found

    in_rules = [path.removeprefix(f"{RULES}/") for path in state if path.startswith(f"{RULES}/")]
    return set(search(RULES, in_rules))


def _is_named(name: str) -> bool:
    """Whether a field may have this name. A position in a chain or a wrapper's slot may not."""
    return not name.isdigit() and name not in WRAPPED


class Model(NamedTuple):
    """A part of the parameters that a state of plain optax may have been made for."""

    scope: str  # Where it now stands. The state's paths lack this.
    fields: set[str]


def guess_models(state: TypesByPath, trained: Sequence[str]) -> list[Model]:
    """Find the scopes in which most of `trained` have the names that end the paths of `state`."""
    by_name = defaultdict(list)
    for path in trained:
        for scope, name in {*_splits(path), *_splits(path.removesuffix(f"/{VALUE}"))}:
            by_name[name].append((scope, path))
    matched = defaultdict(set)  # For each scope, the trained paths in it that `state` names.
    heads = defaultdict(set)  # For each scope, the paths in `state` below which those names stand.
    for state_path, found in state.items():
        for head, name in _splits(state_path):
            if name in by_name and _may_be_moment(head, name, found):
                for scope, path in by_name[name]:
                    matched[scope].add(path)
                    heads[scope].add(head)
    most = max(map(len, matched.values()), default=0)
    best = _outermost({scope for scope, paths in matched.items() if len(paths) == most})
    return [Model(scope, _outermost(heads[scope])) for scope in sorted(best)]


def _may_be_moment(head: str, name: str, found: ArrayType) -> bool:
    """Whether an array may be that of the parameter `name` in the field `head`.

    optax has its own uses for some names, but never within a field such as `mu`.
    """
    above = segments(head)
    if name == VALUE or HYPERPARAMS in above or SCHEDULES in above:
        return False
    if name == COUNT:
        return _is_named(above[-1]) and is_floating(found.dtype)
    return _is_named(above[-1]) or not is_hyperparameter(name)


def _splits(path: str) -> Iterator[tuple[str, str]]:
    """Each way to write `path` as a scope, which may be the root, and a name within it."""
    names = segments(path)
    return (("/".join(names[:i]), "/".join(names[i:])) for i in range(len(names)))


def _outermost(paths: set[str]) -> set[str]:
    if "" in paths:
        return {""}
    return {path for path in paths if not first_in(paths, path.rpartition("/")[0])}


def guess_counted_states(layout: Layout, known: Container[str]) -> dict[str, list[str]]:
    """Find each count that has moments beside it, in any tree and outside the scopes `known`.

    Returns:
        For the scope of each, the paths of the count and of its moments.
    """
    states = {}
    for count in layout.paths:
        found = _COUNT.fullmatch(count)
        if not found or first_in(known, count):
            continue
        scope = found["scope"] or ""
        if any(_is_moment(layout, scope + name) for name in _SECOND_MOMENTS):
            moments = [path for name in _MOMENTS for path in at_or_below(layout, scope + name)]
            states[scope.removesuffix("/")] = [count, *moments]
    return states


def _is_moment(layout: Layout, path: str) -> bool:
    # Users call leaves `nu` too. A moment is a leaf only where the parameters are one bare array.
    return bool(at_or_below(layout, path) if is_optimizer_state(path) else layout.under(path))


def at_or_below(layout: Layout, scope: str) -> list[str]:
    if scope in layout.index:
        return [scope]
    return [layout.paths[i] for i in layout.under(scope)]
