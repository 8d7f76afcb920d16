"""What is known of optax's states. They go by field name, since files and Flax NNX drop types."""

from typing import Any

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
WRAPPED = ("inner_state", "inner_states", "inner_opt_state", "base_optimizer_state")
# These are dicts, whose keys may happen to be those of parameters.
OTHER_DICTS = (HYPERPARAMS, SCHEDULES, "inner_states")

OLD_COUNT = "New moments under an old count can make Adam's steps over 6 times too large."


def is_injected(state: Any) -> bool:
    """Whether `state` is one of `optax.inject_hyperparams`, as a tunable rule's is."""
    return isinstance(state, tuple) and hasattr(state, SCHEDULES)
