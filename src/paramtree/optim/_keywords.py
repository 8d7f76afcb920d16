"""Calling any transformation, with those of a step's keyword arguments that it takes."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import some
from paramtree._tree.optax_state import HYPERPARAMS, OptaxState
from paramtree.optim._transforms import Transform, info_of

CHANGE_A_SETTING = (
    "To change a setting between steps, use a schedule, or call opt.tune(state, name=value). That "
    "needs tunable=True on an optimizer from pt.optim, or optax.inject_hyperparams on any other."
)
# Under these keywords a transformation takes a function of the parameters.
OBJECTIVES = ("value_fn", "obj_fn")
_REFUSED = re.compile(r"unexpected keyword argument '(\w+)'")
_NEEDED = re.compile(r"required keyword-only arguments?: (.*)|^(\w+_fn) must be provided")


def dummy_keywords(grads: PyTree) -> dict[str, Any]:
    """The keywords of a line search, for a step that is traced and whose result does not count."""
    return {"value": jnp.zeros(()), "grad": grads, "value_fn": lambda params, **_: jnp.zeros(())}


class Updated(NamedTuple):
    updates: PyTree
    state: OptaxState
    refused: frozenset[str]  # The keywords that the transformation does not take.


def call_update(
    tx: Transform, grads: PyTree, state: OptaxState, params: PyTree, keywords: Mapping[str, Any]
) -> Updated:
    """`tx.update`, without the keywords that it refuses. No type or signature shows those."""
    info = info_of(tx)
    if info.unwrap is not None:
        return call_update(info.unwrap(keywords), grads, state, params, keywords)
    if ignored := sorted(keywords.keys() & getattr(state, HYPERPARAMS, ())):
        raise ArgumentTypeError(
            f"Optimizer: optax would ignore the keyword {some(ignored)}. {CHANGE_A_SETTING}"
        )
    try:
        updates, new = tx.update(grads, state, params, **keywords)
        # Ours accept every keyword, so that they can stand in a chain, and use none.
        return Updated(updates, new, frozenset(keywords if info.settings else ()))
    except (TypeError, ValueError) as error:
        if needed := _NEEDED.search(str(error)):
            raise ArgumentTypeError(
                f"Optimizer: this transformation needs {needed[1] or needed[2]}, as a keyword of "
                "opt.step or opt.update.\nminimize gives only value=, so a line search takes "
                "opt.step(state, grads, value=, grad=, value_fn=). In a chain, all parts must "
                "accept the keyword."
            ) from error
        refused = _REFUSED.search(str(error))
        if not refused or refused[1] not in keywords:
            raise
    rest = {name: value for name, value in keywords.items() if name != refused[1]}
    done = call_update(tx, grads, state, params, rest)
    return done._replace(refused=done.refused | {refused[1]})
