"""What `carry=` takes: our own state or one of plain optax, in memory or from a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from paramtree._base.arrays import AnyArray, PyTree, to_host, type_of
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import shorten, some
from paramtree._base.paths import first_in, join, scopes, segments
from paramtree._exec.flat import AnyFlat
from paramtree._layout.tags import TRAINABLE
from paramtree._train.state import TrainState
from paramtree._tree.extras import extras_of
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import VALUE
from paramtree._tree.keys import ROOT
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import COUNT, AnyOptState, Paths, labels_of
from paramtree._tree.params import assemble
from paramtree._tree.state_guesses import Model, guess_models, guess_saved_fields, guess_table
from paramtree._tree.state_table import (
    LOSS_SCALE,
    OPT_STATE,
    RESIDUAL,
    RULES,
    StateTable,
    is_hyperparameter,
    places_in,
)
from paramtree._tree.structure import structure_of

WHAT = "Optimizer.init"
STEP = "step"
_OUR_PARTS = (RULES, RESIDUAL, LOSS_SCALE)
_FIRST_RULE = f"{RULES}/0"  # A state of plain optax counts as this one.
_Leaves = Mapping[str, AnyArray]


@dataclass(frozen=True)
class CarriedState:
    """A state to go on from, under the paths that a `TrainState` of ours would have."""

    params: AnyFlat  # Those that the state is for.
    values: AnyFlat  # The values that it last had for them. A state of plain optax may lack those.
    arrays: AnyFlat  # Those of `opt_state`, and `step`.
    table: StateTable
    labels: Mapping[int, Paths | None] = field(default_factory=dict)  # By rule.


def read_carry(carry: PyTree, params: AnyFlat, trained: Sequence[str]) -> CarriedState:
    """Read `carry` for a new state, which has `params` and trains the paths `trained`."""
    if isinstance(carry, TrainState) and isinstance(carry.opt_state, AnyOptState):
        carried = _read_train_state(carry)
    else:
        carried = _read_other(carry, params, trained)
    step = carried.arrays.types_by_path().get(STEP)
    if step is None or step.shape:
        raise ArgumentError(
            f"{WHAT}: the step of carry= must be one number. For a population, use jax.vmap."
        )
    return carried


def _read_train_state(state: TrainState[PyTree]) -> CarriedState:
    params = flatten(state.params)
    table = guess_table(state.opt_state, structure_of(state.params, params))
    arrays = flatten({OPT_STATE: state.opt_state, STEP: state.step}, numbers=True)
    labels = dict(enumerate(labels_of(state.opt_state.rules)))
    return CarriedState(params, params, arrays, table, labels)


def _read_other(carry: PyTree, params: AnyFlat, trained: Sequence[str]) -> CarriedState:
    flat = flatten(None if jax.tree_util.all_leaves([carry]) else carry, numbers=True)
    leaves = flat.by_path()
    if f"{STEP}/{VALUE}" in leaves:  # An `nnx.Optimizer` has each array in a variable.
        leaves = {path.removesuffix(f"/{VALUE}"): x for path, x in leaves.items()}
    if _is_from_optax(flat, leaves):
        return _read_optax(leaves, params, trained, _places_in_optax(carry))
    if is_node(carry) or isinstance(carry, dict) or STEP in leaves:
        return _read_file(carry, flat)
    raise ArgumentTypeError(
        f"{WHAT}: carry= takes a pt.TrainState, Flax's TrainState, an nnx.Optimizer, or "
        f"what pt.load gives for one, not this {type(carry).__name__}. For a bare "
        "opt_state, pass pt.TrainState(params, opt_state, step)."
    )


def _read_file(loaded: PyTree, flat: AnyFlat) -> CarriedState:
    """Read what `load` gives for a `TrainState` of ours."""
    paths = flat.layout.paths
    leaves = flat.by_path()
    rows = []
    for path, tags in zip(paths, flat.layout.tags, strict=True):
        head, _, name = path.partition("/")
        if head == "params":
            rows.append((name or ROOT, tags, leaves[path]))
    params = assemble(rows, WHAT)
    state = {path: x for path, x in leaves.items() if first_in(_OUR_PARTS, path)}
    if not params or STEP not in leaves or len(params) + len(state) + 1 != len(leaves):
        raise StructureError(
            f"{WHAT}: carry= is no saved TrainState, which has params, opt_state and step.\n"
            f"It has: {some(paths)}.\n{_where_to_find_one(paths)}"
        )
    arrays = flatten({**state, STEP: _as_count(leaves[STEP])}, numbers=True)
    types = arrays.types_by_path()
    table = StateTable(types, guess_saved_fields(types, params), params, _places_in_file(loaded))
    saved_labels = extras_of(loaded).rules
    labels = {link.rule: saved_labels.get(f"{RULES}/{link.rule}") for link in table.links}
    saved = flatten(params)
    return CarriedState(saved, saved, arrays, table, labels)


def _places_in_file(loaded: PyTree) -> set[str]:
    lengths = extras_of(loaded).lengths
    return {f"{path}/{i}" for path, length in lengths.items() for i in range(length)}


def _where_to_find_one(paths: Paths) -> str:
    known = scopes(paths).union(paths)
    for scope in sorted(scopes(paths)):
        if f"{scope}/{STEP}" in known and known & {f"{scope}/params", f"{scope}/{OPT_STATE}"}:
            return f"Pass the part that is one: pt.load(path).scope('{shorten(scope)}')."
    return "Pass all of what was saved for one. Without an old state, leave carry= out."


def _is_from_optax(flat: AnyFlat, leaves: _Leaves) -> bool:
    if STEP not in leaves or any(first_in(_OUR_PARTS, path) for path in leaves):
        return False
    if any(map(_is_in_opt_state, leaves)) or len(leaves) == 1 or _find_loss_scale(leaves):
        return True
    # Plain SGD has no state. Flax's `TrainState` may have statistics beside its `params`.
    tagged = zip(flat.layout.paths, flat.layout.tags, strict=True)
    others = [tags for path, tags in tagged if not first_in(("params", STEP), path)]
    return bool(others) and not any(TRAINABLE in tags for tags in others)


def _is_in_opt_state(path: str) -> bool:
    return path.partition("/")[0] == OPT_STATE


def _in_first_rule(path: str) -> str:
    return _FIRST_RULE + path.removeprefix(OPT_STATE)


def _places_in_optax(carry: PyTree) -> set[str]:
    """The paths of its states, with the empty ones. Some files lack those."""
    state = carry.get(OPT_STATE) if type(carry) is dict else getattr(carry, OPT_STATE, None)
    if isinstance(state, tuple):
        return places_in({0: state})
    return {_in_first_rule(path) for path in _places_in_file(carry) if _is_in_opt_state(path)}


def _read_optax(
    leaves: _Leaves, params: AnyFlat, trained: Sequence[str], places: set[str]
) -> CarriedState:
    """Read a state of plain optax, whose fields lack the scope in which the model now stands."""
    state = {_in_first_rule(p): _as_array(p, x) for p, x in leaves.items() if _is_in_opt_state(p)}
    model = _find_model(state, trained)
    renamed = {ours: leaves[theirs] for theirs, ours in _find_loss_scale(leaves).items()}
    renamed[STEP] = _as_count(leaves[STEP])
    for path, x in state.items():
        if in_field := first_in(model.fields, path):
            name = join(model.scope, path[len(in_field) + 1 :])
            if f"{name}/{VALUE}" in params.layout.index:  # The parameter is an NNX variable.
                name = f"{name}/{VALUE}"
            renamed[join(in_field, name)] = x
        else:
            renamed[path] = _as_count(x) if segments(path)[-1] == COUNT else x
    arrays = flatten({path: _as_array(path, x) for path, x in renamed.items()})
    table = StateTable(arrays.types_by_path(), model.fields, params.layout.index, places)
    return CarriedState(params, _find_values(leaves, params, model.scope), arrays, table)


def _find_values(leaves: _Leaves, params: AnyFlat, scope: str) -> AnyFlat:
    """The old values under "params", which holds all of the tree or else only its `scope`."""
    values = {}
    for path in params.layout.paths:
        full = path.removesuffix(f"/{VALUE}")
        within = full.removeprefix(f"{scope}/")
        for name in (path, full, within, join(within, VALUE)):
            if join("params", name) in leaves:
                values[path] = leaves[join("params", name)]
                break
    return flatten(values)


def _find_model(state: _Leaves, trained: Sequence[str]) -> Model:
    models = guess_models({path: type_of(x) for path, x in state.items()}, trained)
    if len(models) > 1:
        raise StructureError(
            f"{WHAT}: the state in carry= fits each of {some([m.scope for m in models])}.\n"
            "Say which one it is for with the Optimizer's where=, and give the others an optimizer "
            "of their own."
        )
    if not models and (arrays := [path for path, x in state.items() if x.ndim]):
        names = [p.replace(_FIRST_RULE, OPT_STATE, 1) for p in arrays if not is_hyperparameter(p)]
        raise StructureError(
            f"{WHAT}: no path in carry= ends in that of a trained leaf.\nIt has: {some(names)}.\n"
            f"The optimizer trains: {some(trained)}.\nGive the parameters the names that they "
            "had, or leave carry= out and start afresh. A state under optax.flatten has no names."
        )
    return models[0] if models else Model("", set())


def _find_loss_scale(leaves: _Leaves) -> dict[str, str]:
    """For each path of a `DynamicScale` of Flax, the path that it has in our state."""
    for path in leaves:
        scope, _, name = path.rpartition("/")
        if name == "fin_steps" and (scale := join(scope, "scale")) in leaves:
            return {scale: f"{LOSS_SCALE}/value", path: f"{LOSS_SCALE}/good_steps"}
    return {}


def _as_array(path: str, x: AnyArray | float) -> AnyArray:
    """A Python number has no dtype, and so would fit nothing in the new state."""
    return to_host(path, x) if isinstance(x, (int, float)) else x


def _as_count(x: AnyArray | float) -> AnyArray:
    """PyTorch counts in floats."""
    if isinstance(x, (int, float)):
        return to_host(STEP, round(x))
    return x.astype(np.int32) if is_floating(x.dtype) else x
