"""All that the library knows of optax's states, and the node that holds them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import optax
from jax.tree_util import GetAttrKey

from paramtree._base.arrays import shape_of
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentError
from paramtree._base.paths import first_in
from paramtree._tree.export import register_export
from paramtree._tree.flatten import flatten
from paramtree._tree.node import is_node
from paramtree._tree.params import Packed, Params
from paramtree._tree.structure import Structure

# What is known of optax's states. They go by field name, since files and Flax NNX drop types.

OptaxState: TypeAlias = Any
AGE, COUNT, HYPERPARAMS = "age", "count", "hyperparams"
SCHEDULES = "hyperparams_states"  # Beside injected values, the states of those that are schedules.
MOMENTS = ("mu", "nu", "v", "v_row", "v_col")
# A state with one of these corrects it by the count beside it.
SECOND_MOMENTS = ("nu", "v_row")
# These fields do not rescale what passes through. The second is that of `optax.zero_nans`.
NO_SCALES = frozenset({AGE, "found_nan"})
# These hold an optimizer's arguments beside its moments: in Muon, and in schedule-free methods.
SETTINGS = ("ns_coeffs", "b1")
# Under these names, wrappers keep the state of what they wrap.
BY_LABEL = "inner_states"  # That of `optax.partition`, which has one for each label.
WRAPPED = ("inner_state", BY_LABEL, "inner_opt_state", "base_optimizer_state")
# These are dicts, whose keys may happen to be those of parameters.
OTHER_DICTS = (HYPERPARAMS, SCHEDULES, BY_LABEL)

_NOT_SERVED = {
    "LookaheadState": (
        "optax.lookahead needs its own tree of fast and slow parameters. Keep the slow ones "
        "yourself, with pt.polyak and pt.copy."
    ),
    "DifferentiallyPrivateAggregateState": (
        "optax's private aggregation takes a gradient for each example. Call it yourself, and pass "
        "its result to opt.step."
    ),
}

OLD_COUNT = "New moments under an old count can make Adam's steps over 6 times too large."


def is_injected(state: OptaxState) -> bool:
    """Whether `state` is one of `optax.inject_hyperparams`, as a tunable rule's is."""
    return isinstance(state, tuple) and hasattr(state, SCHEDULES)


def check_served(state: OptaxState) -> None:
    """Raise for a transformation that takes other trees than a step has."""
    for node in jax.tree.leaves(state, lambda x: type(x).__name__ in _NOT_SERVED):
        if text := _NOT_SERVED.get(type(node).__name__):
            raise ArgumentError(f"Optimizer: {text}")


def has_mask(state: OptaxState) -> bool:
    """Whether a transformation in it has a mask or labels."""

    def is_masked(x: Any) -> bool:
        return isinstance(x, optax.MaskedState)

    return any(map(is_masked, jax.tree.leaves(state, is_masked)))


# The fields of some state: its parts that are keyed by the paths of parameters, as `mu` is.
#
# One is a `Params` or a `Packed`, or else any node with the parameters' paths below it.

Keys = tuple[Any, ...]
_HYPERPARAMS, _OTHER_DICTS = GetAttrKey(HYPERPARAMS), tuple(map(GetAttrKey, OTHER_DICTS))


def is_field(structure: Structure | None, keys: Keys, x: Any) -> bool:
    """Whether `x`, at `keys` in the state, is one. `structure` is that of the parameters."""
    if is_node(x):
        return keys[-1:] != (_HYPERPARAMS,)
    if structure is None or not keys or keys[-1] in _OTHER_DICTS:
        return False
    if jax.tree_util.all_leaves([x]):
        is_float = hasattr(x, "dtype") and is_floating(x.dtype) and _HYPERPARAMS not in keys
        is_bare = structure.kind is None and is_float
        return is_bare and shape_of(x)[x.ndim - len(structure.shape) :] == structure.shape
    if isinstance(x, tuple) and type(x) is not structure.kind:
        return False
    paths = flatten(x).layout.paths
    if type(x) is tuple:  # So is the state of a chain, which has more below each position.
        return bool(paths) and all(path in structure.layout.index for path in paths)
    return bool(paths) and all(first_in(structure.layout.index, path) for path in paths)


def parts_of(state: OptaxState, structure: Structure | None) -> tuple[list[tuple[Keys, Any]], Any]:
    """Flatten `state` with its keys, as far as its fields and nodes."""
    return jax.tree.flatten_with_path(
        state, lambda keys, x: is_node(x) or is_field(structure, keys, x), is_leaf_takes_path=True
    )


def fields_of(state: OptaxState, structure: Structure | None) -> list[tuple[Keys, Any]]:
    """The keys and the tree of each field in `state`."""
    return [row for row in parts_of(state, structure)[0] if is_field(structure, *row)]


# The state of an optimizer's rules. The field names are paths in saved files.

# For each rule the paths of its parameters, or `None` where its state needs no label. One more may
# follow, with the paths of the Python floats that are settings: `jit` makes arrays of those.
Labels = tuple[tuple[str, ...] | None, ...]


class OptState(NamedTuple):
    rules: tuple[Any, ...]  # optax's state for each rule, in the order of the table.
    residual: Params | Packed | None  # What rounding took from the 16-bit parameters.

    @property
    def loss_scale(self) -> None:
        return None


class LossScale(NamedTuple):
    value: jax.Array  # What `minimize` multiplies the loss by.
    good_steps: jax.Array  # Those since it last changed, or since the last overflow.


class ScaledOptState(NamedTuple):
    """The form under `loss_scale=True`. A field in the other would change its structure."""

    rules: tuple[Any, ...]
    residual: Params | Packed | None
    loss_scale: LossScale


AnyOptState = OptState | ScaledOptState


class LabelledRules(tuple[Any, ...]):
    """`OptState.rules`, where a state has arrays whose paths do not name the rule's parameters.

    A tuned rate is such an array. Without its label it would fit any other rule.
    """

    labels: Labels


def with_labels(rules: Iterable[Any], labels: Labels) -> tuple[Any, ...]:
    return _unflatten(labels, rules) if any(labels) else tuple(rules)


def _unflatten(labels: Any, rules: Iterable[Any]) -> LabelledRules:
    result = LabelledRules(rules)
    result.labels = labels
    return result


def labelled_like(rules: Iterable[Any], like: tuple[Any, ...]) -> tuple[Any, ...]:
    return with_labels(rules, getattr(like, "labels", ()))


def labels_of(rules: tuple[Any, ...]) -> Labels:
    return getattr(rules, "labels", (None,) * len(rules))[: len(rules)]


def settings_of(state: Any) -> tuple[str, ...]:
    """The paths that were settings when `state` was made. It need not be an `OptState`."""
    rules = getattr(state, "rules", None)
    if isinstance(rules, LabelledRules) and len(rules.labels) > len(rules):
        return rules.labels[-1] or ()
    return ()


jax.tree_util.register_pytree_with_keys(
    LabelledRules,
    lambda rules: ([(jax.tree_util.SequenceKey(n), x) for n, x in enumerate(rules)], rules.labels),
    _unflatten,
    lambda rules: (tuple(rules), rules.labels),
)
register_export(
    LabelledRules, read=lambda labels: tuple(paths and tuple(paths) for paths in labels)
)
for _kind in (OptState, ScaledOptState, LossScale):
    jax.export.register_namedtuple_serialization(
        _kind, serialized_name=f"paramtree.{_kind.__name__}"
    )


# Finding schedules and injected values in a state.


def schedule_counts(state: OptaxState) -> list[Any]:
    def is_schedule(x: Any) -> bool:
        return isinstance(x, tuple) and getattr(x, "_fields", None) == (COUNT,)

    found = jax.tree.leaves(state, is_leaf=lambda x: is_node(x) or is_schedule(x))
    return [node.count for node in found if is_schedule(node)]


def ends_search(state: OptaxState) -> bool:
    return is_node(state) or is_injected(state)


def find_injected(state: OptaxState) -> Iterator[Any]:
    for node in filter(is_injected, jax.tree.leaves(state, is_leaf=ends_search)):
        yield node
        yield from find_injected(node.inner_state)


def injects_schedule(state: OptaxState) -> bool:
    return any(node.hyperparams_states for node in find_injected(state))


def is_accumulating(state: OptaxState) -> bool:
    return isinstance(state, optax.MultiStepsState)
