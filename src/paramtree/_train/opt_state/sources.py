"""What `carry=` takes: our own state or one of plain optax, in memory or from a file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import NUMBERS, to_host
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import shorten, some
from paramtree._base.paths import first_in, join, scopes, segments
from paramtree._exec.flat import AnyFlat
from paramtree._layout.tags import TRAINABLE
from paramtree._train.opt_state.paths import (
    LOSS_SCALE,
    OURS,
    RULES,
    WHAT,
    StateIndex,
    fields_in_file,
    index_state,
    is_setting,
    places_in_memory,
    stages_of,
)
from paramtree._train.state import TrainState
from paramtree._tree.extras import Extras, extras_of
from paramtree._tree.flatten import ROOT, flatten
from paramtree._tree.flax import VALUE
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import COUNT, HYPERPARAMS, SCHEDULES, WRAPPED, AnyOptState
from paramtree._tree.params import assemble

_OPT_STATE, _STEP = "opt_state", "step"


def read_carry(carry: Any, params: AnyFlat, trained: Sequence[str]) -> StateIndex:
    """Index `carry` for a new state, which has `params` and trains the paths `trained`."""
    if isinstance(carry, TrainState) and isinstance(carry.opt_state, AnyOptState):
        index = index_state(carry)
    else:
        flat = flatten(None if jax.tree_util.all_leaves([carry]) else carry, numbers=True)
        leaves = flat.by_path()
        if f"{_STEP}/{VALUE}" in leaves:  # An `nnx.Optimizer` has each array in a variable.
            leaves = {path.removesuffix(f"/{VALUE}"): x for path, x in leaves.items()}
        if _is_from_optax(flat, leaves):
            index = _index_optax(leaves, params, trained, _places_in_optax(carry))
        elif is_node(carry) or isinstance(carry, dict) or _STEP in leaves:
            index = _index_file(flat, extras_of(carry))
        else:
            raise ArgumentTypeError(
                f"{WHAT}: carry= takes a pt.TrainState, Flax's TrainState, an nnx.Optimizer, or "
                f"what pt.load gives for one, not this {type(carry).__name__}. For a bare "
                "opt_state, pass pt.TrainState(params, opt_state, step)."
            )
    step = index.described.get(_STEP)
    if step is None or step[0]:
        raise ArgumentError(
            f"{WHAT}: the step of carry= must be one number. For a population, use jax.vmap."
        )
    return index


def _index_file(flat: AnyFlat, extras: Extras) -> StateIndex:
    paths, leaves = flat.layout.paths, flat.by_path()
    tagged = zip(paths, flat.layout.tags, strict=True)
    inside = ((path, tags) for path, tags in tagged if segments(path)[0] == "params")
    params = assemble(((p.partition("/")[2] or ROOT, t, leaves[p]) for p, t in inside), WHAT)
    rest = {path: x for path, x in leaves.items() if first_in(OURS, path)}
    if not params or _STEP not in leaves or len(params) + len(rest) + 1 != len(leaves):
        raise StructureError(
            f"{WHAT}: carry= is no saved TrainState, which has params, opt_state and step.\n"
            f"It has: {some(paths)}.\n{_where_to_find_one(paths)}"
        )
    state = flatten(rest | {_STEP: _as_count(leaves[_STEP])}, numbers=True)
    found = state.types_by_path()
    stages = stages_of(found, fields_in_file(found, params), params)
    places, rules = _places_in_file(extras), {stage.rule for stage in stages}
    labels = {n: extras.rules.get(f"{RULES}/{n}") for n in rules}
    return StateIndex(
        flatten(params), state, found, stages, scopes(rest) | places, bool(places), labels
    )


def _places_in_file(extras: Extras) -> set[str]:
    return {f"{path}/{i}" for path, length in extras.lengths.items() for i in range(length)}


def _where_to_find_one(paths: tuple[str, ...]) -> str:
    known = scopes(paths).union(paths)
    for scope in sorted(scopes(paths)):
        if f"{scope}/{_STEP}" in known and known & {f"{scope}/params", f"{scope}/{_OPT_STATE}"}:
            return f"Pass the part that is one: pt.load(path).scope('{shorten(scope)}')."
    return "Pass all of what was saved for one. Without an old state, leave carry= out."


# A state of plain optax. It is one rule, whose fields lack the scope in which the model now stands.


def _is_from_optax(flat: AnyFlat, leaves: dict[str, Any]) -> bool:
    if _STEP not in leaves or any(first_in(OURS, path) for path in leaves):
        return False
    if any(segments(path)[0] == _OPT_STATE for path in leaves) or len(leaves) == 1:
        return True
    # Plain SGD has no state. Flax's `TrainState` may have statistics beside its `params`.
    tagged = zip(flat.layout.paths, flat.layout.tags, strict=True)
    others = [tags for path, tags in tagged if not first_in(("params", _STEP), path)]
    has_scale = bool(_find_loss_scale(leaves))
    return has_scale or (bool(others) and not any(TRAINABLE in tags for tags in others))


def _places_in_optax(carry: Any) -> set[str]:
    """The paths of its states as those of one rule, with the empty ones. Some files lack them."""
    state = carry.get(_OPT_STATE) if type(carry) is dict else getattr(carry, _OPT_STATE, None)
    if isinstance(state, tuple):
        return places_in_memory((state,))
    inside = (p for p in _places_in_file(extras_of(carry)) if segments(p)[0] == _OPT_STATE)
    return {f"{RULES}/0{path.removeprefix(_OPT_STATE)}" for path in inside}


def _index_optax(
    leaves: dict[str, Any], params: AnyFlat, trained: Sequence[str], places: set[str]
) -> StateIndex:
    state = {
        f"{RULES}/0{path.removeprefix(_OPT_STATE)}": x
        for path, x in leaves.items()
        if segments(path)[0] == _OPT_STATE
    }
    scope, fields = _find_model(state, trained)
    renamed = {ours: leaves[theirs] for theirs, ours in _find_loss_scale(leaves).items()}
    renamed[_STEP] = _as_count(leaves[_STEP])
    for path, x in state.items():
        if field := first_in(fields, path):
            name = join(scope, path[len(field) + 1 :])
            is_variable = f"{name}/{VALUE}" in params.layout.index
            renamed[join(field, f"{name}/{VALUE}" if is_variable else name)] = x
        else:
            renamed[path] = _as_count(x) if segments(path)[-1] == COUNT else x
    # A Python number has no dtype, and so would fit nothing in the new state.
    rest = flatten({p: to_host(p, x) if type(x) in NUMBERS else x for p, x in renamed.items()})
    found = rest.types_by_path()
    stages = stages_of(found, fields, params.layout.index)
    return StateIndex(params, rest, found, stages, scopes(renamed) | places, bool(places))


def _find_model(state: dict[str, Any], trained: Sequence[str]) -> tuple[str, set[str]]:
    """Find the scope in which most of `trained` have the names that end the paths of `state`.

    Returns:
        That scope, and the fields: the paths in `state` below which those names stand.
    """
    by_name = defaultdict(list)
    for path in trained:
        for scope, name in {*_splits(path), *_splits(path.removesuffix(f"/{VALUE}"))}:
            by_name[name].append((scope, path))
    matched, heads = defaultdict(set), defaultdict(set)
    splits = (
        pair for path, x in state.items() for pair in _splits(path) if _may_be_moment(*pair, x)
    )
    for head, name in splits:
        for scope, path in by_name.get(name, ()):
            matched[scope].add(path)
            heads[scope].add(head)
    most = max(map(len, matched.values()), default=0)
    best = _outermost({scope for scope, paths in matched.items() if len(paths) == most})
    if len(best) > 1:
        raise StructureError(
            f"{WHAT}: the state in carry= fits each of {some(sorted(best))}.\nSay which one it is "
            "for with the Optimizer's where=, and give the others an optimizer of their own."
        )
    if not best and (arrays := [path for path, x in state.items() if np.ndim(x)]):
        names = [
            path.replace(f"{RULES}/0", _OPT_STATE, 1) for path in arrays if not is_setting(path)
        ]
        raise StructureError(
            f"{WHAT}: no path in carry= ends in that of a trained leaf.\nIt has: {some(names)}.\n"
            f"The optimizer trains: {some(trained)}.\nGive the parameters the names that they "
            "had, or leave carry= out and start afresh. A state under optax.flatten has no names."
        )
    scope = best.pop() if best else ""
    return scope, _outermost(heads[scope])


def _may_be_moment(head: str, name: str, value: Any) -> bool:
    """Whether `value` may be that of the parameter `name` in the field `head`.

    optax has its own uses for some names, but never within a field such as `mu`.
    """
    *_, last = above = segments(head)
    if name == VALUE or HYPERPARAMS in above or SCHEDULES in above:
        return False
    is_named_field = not last.isdigit() and last not in WRAPPED
    if name == COUNT:
        return is_named_field and is_floating(jnp.result_type(value))
    return is_named_field or not is_setting(name)


def _find_loss_scale(leaves: Mapping[str, Any]) -> dict[str, str]:
    """For each path of a `DynamicScale` of Flax, the path that it has in our state."""
    for path in leaves:
        scope, _, name = path.rpartition("/")
        if name == "fin_steps" and (scale := join(scope, "scale")) in leaves:
            return {scale: f"{LOSS_SCALE}/value", path: f"{LOSS_SCALE}/good_steps"}
    return {}


def _splits(path: str) -> Iterator[tuple[str, str]]:
    """Each way to write `path` as a scope, which may be the root, and a name within it."""
    names = segments(path)
    return (("/".join(names[:i]), "/".join(names[i:])) for i in range(len(names)))


def _outermost(paths: set[str]) -> set[str]:
    return {""} if "" in paths else {p for p in paths if not first_in(paths, p.rpartition("/")[0])}


def _as_count(x: Any) -> Any:
    """PyTorch counts in floats."""
    if isinstance(x, float):
        return round(x)
    return x.astype(np.int32) if hasattr(x, "dtype") and is_floating(x.dtype) else x
