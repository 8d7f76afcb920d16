"""The nodes of an optimizer's state, and the names that optax uses in it.

The names of fields are paths in saved files. optax's states go by those names too, since files and
Flax NNX drop their types.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import optax
from jax.tree_util import SequenceKey

from paramtree._base.arrays import PyTree
from paramtree._tree.export import register_export
from paramtree._tree.params import Packed, Params

OptaxState: TypeAlias = PyTree

COUNT = "count"
AGE = "age"  # In a resettable Adam, a count for each element.
HYPERPARAMS = "hyperparams"  # The values that `optax.inject_hyperparams` has injected.
SCHEDULES = "hyperparams_states"  # Beside those values, the states of the ones that are schedules.
# Muon and the schedule-free methods keep these hyperparameters beside their moments.
OTHER_HYPERPARAMS = ("ns_coeffs", "b1")
# Under these names, wrappers keep the state of what they wrap.
BY_LABEL = "inner_states"  # `optax.partition` has one for each label.
ACCUMULATED = "inner_opt_state"  # `optax.MultiSteps` throws most of that one's steps away.
WRAPPED = ("inner_state", BY_LABEL, ACCUMULATED, "base_optimizer_state")


def is_injected(state: OptaxState) -> bool:
    """Whether `state` is one of `optax.inject_hyperparams`, as a tunable rule's is."""
    return isinstance(state, tuple) and hasattr(state, SCHEDULES)


def has_mask(state: OptaxState) -> bool:
    """Whether a transformation in it has a mask or labels."""

    def is_masked(x: object) -> bool:
        return isinstance(x, optax.MaskedState)

    return any(map(is_masked, jax.tree.leaves(state, is_masked)))


RuleStates = tuple[OptaxState, ...]  # optax's state for each rule, in the order of the table.


class OptState(NamedTuple):
    rules: RuleStates
    residual: Params | Packed | None  # What rounding took from the 16-bit parameters.

    @property
    def loss_scale(self) -> None:
        return None


class LossScale(NamedTuple):
    value: jax.Array  # What `minimize` multiplies the loss by.
    good_steps: jax.Array  # Those since it last changed, or since the last overflow.


class ScaledOptState(NamedTuple):
    """The state under `loss_scale=True`. A third field in `OptState` would change its structure."""

    rules: RuleStates
    residual: Params | Packed | None
    loss_scale: LossScale


AnyOptState = OptState | ScaledOptState

Paths = tuple[str, ...]
# For each rule the paths of its parameters, or `None` where the paths of its state name them.
Labels = tuple[Paths | None, ...]


class LabelledRules(RuleStates):
    """`OptState.rules`, with two facts that the paths of its arrays do not show.

    Attributes:
        labels: Without its label, a state that holds only a tuned rate would fit any other rule.
        settings: The paths of the Python floats that are not trained. A user's `jit` makes arrays
            of them, and a later step could not tell them from parameters.
    """

    labels: Labels
    settings: Paths

    # Pickles, treedefs and exported functions store both in one tuple: a label for each rule, and
    # then the settings if there are any.
    def _stored(self) -> Labels:
        return (*self.labels, self.settings) if self.settings else self.labels

    def _restore(self, stored: Labels) -> "LabelledRules":
        self.labels = stored[: len(self)]
        self.settings = (stored[-1] or ()) if len(stored) > len(self) else ()
        return self

    def __getstate__(self) -> dict[str, Labels]:
        return {"labels": self._stored()}

    def __setstate__(self, state: Mapping[str, Labels]) -> None:
        self._restore(state["labels"])


def with_labels(states: Iterable[OptaxState], labels: Labels, settings: Paths) -> RuleStates:
    """`states` as `OptState.rules`, which is a plain tuple if there is nothing to note."""
    if not any(labels) and not settings:
        return tuple(states)
    rules = LabelledRules(states)
    rules.labels = labels
    rules.settings = settings
    return rules


def with_rules(state: AnyOptState, states: Iterable[OptaxState]) -> AnyOptState:
    """`state` with other `states` for its rules, under the same labels."""
    return state._replace(rules=with_labels(states, labels_of(state.rules), settings_of(state)))


def labels_of(rules: RuleStates) -> Labels:
    return rules.labels if isinstance(rules, LabelledRules) else (None,) * len(rules)


def settings_of(state: object) -> Paths:
    """The paths that were settings when `state` was made. It need not be an `OptState`."""
    rules = getattr(state, "rules", None)
    return rules.settings if isinstance(rules, LabelledRules) else ()


jax.tree_util.register_pytree_with_keys(
    LabelledRules,
    lambda rules: ([(SequenceKey(n), x) for n, x in enumerate(rules)], rules._stored()),
    lambda stored, states: LabelledRules(states)._restore(stored),
    lambda rules: (tuple(rules), rules._stored()),
)
register_export(
    LabelledRules, read=lambda stored: tuple(None if x is None else tuple(x) for x in stored)
)
for _kind in (OptState, ScaledOptState, LossScale):
    jax.export.register_namedtuple_serialization(
        _kind, serialized_name=f"paramtree.{_kind.__name__}"
    )
