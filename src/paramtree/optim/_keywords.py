"""Calling any transformation, with those of a step's keyword arguments that it takes."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten, some

CHANGE_A_SETTING = (
    "To change a setting between steps, use a schedule, or call opt.tune(state, name=value). That "
    "needs tunable=True on an optimizer from pt.optim, or optax.inject_hyperparams on any other."
)
# Under these keywords a transformation takes a function of the parameters.
OBJECTIVES = ("value_fn", "obj_fn")


def check_transformation(tx: Any, what: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ArgumentTypeError(
            f"{what}: {shorten(repr(tx))} is no optax transformation. Make one with a call like "
            "pt.optim.adam(1e-3)."
        )


def stand_ins(grads: Any) -> dict[str, Any]:
    """The keywords of a line search, for a step that is traced and whose result does not count."""
    return {"value": jnp.zeros(()), "grad": grads, "value_fn": lambda params, **_: jnp.zeros(())}


def call_update(tx: Any, grads: Any, state: Any, params: Any, keywords: Mapping[str, Any]) -> Any:
    """`tx.update`. It goes by the signature, since `optax.MultiSteps` lacks the usual type."""
    if ignored := sorted(keywords.keys() & getattr(state, "hyperparams", ())):
        raise ArgumentTypeError(
            f"Optimizer: optax would ignore the keyword {some(ignored)}. {CHANGE_A_SETTING}"
        )
    if not keywords or isinstance(tx, optax.GradientTransformationExtraArgs):
        return tx.update(grads, state, params, **keywords)
    parameters = inspect.signature(tx.update).parameters
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        try:
            return tx.update(grads, state, params, **keywords)
        except TypeError as error:
            # A wrapper's `**kw` says nothing of what it wraps.
            if "unexpected keyword" not in str(error):
                raise
    named = {name: keywords[name] for name in list(parameters)[3:] if name in keywords}
    return tx.update(grads, state, params, **named)
