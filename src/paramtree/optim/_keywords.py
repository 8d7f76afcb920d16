"""Calling any transformation, with those of a step's keyword arguments that it takes."""

import inspect
import re
from typing import NamedTuple

import jax.numpy as jnp

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import some
from paramtree._tree.optax_state import HYPERPARAMS, OptaxState
from paramtree.optim._transforms import Keywords, Transform, info_of

HOW_TO_TUNE = (
    "To change a setting between steps, use a schedule, or call opt.tune(state, name=value). That "
    "needs tunable=True on an optimizer from pt.optim, or optax.inject_hyperparams on any other."
)
# Under these keywords a transformation takes a function of the parameters.
OBJECTIVES = ("value_fn", "obj_fn")
# Code that is written for any optax transformation may pass these, so no rule has to take them.
OPTAX_KEYWORDS = frozenset({"value", "grad", *OBJECTIVES})
# A chain accepts any keyword and hands it to parts whose signatures it hides. Only Python's message
# tells a part's refusal from a bug in it, after which the keyword must not be dropped.
_REFUSED = re.compile(r"unexpected keyword argument '(\w+)'")
# How Python and optax say that a keyword is missing. The call fails whether or not this matches.
_NEEDED = re.compile(r"required keyword-only arguments?: (.*)|^(\w+_fn) must be provided")


def dummy_keywords(grads: PyTree) -> dict[str, PyTree]:
    """The keywords of a line search, for a step that is traced and whose result does not count."""
    return {"value": jnp.zeros(()), "grad": grads, "value_fn": lambda params, **_: jnp.zeros(())}


class Updated(NamedTuple):
    updates: PyTree
    state: OptaxState
    taken: frozenset[str]  # The keywords that the transformation takes.


def call_update(
    tx: Transform, grads: PyTree, state: OptaxState, params: PyTree, keywords: Keywords
) -> Updated:
    """Call `tx.update` with those of `keywords` that it takes."""
    info = info_of(tx)
    if info.unwrap is not None:
        return call_update(info.unwrap(keywords), grads, state, params, keywords)
    if ignored := sorted(keywords.keys() & getattr(state, HYPERPARAMS, ())):
        raise ArgumentTypeError(
            f"Optimizer: optax would ignore the keyword {some(ignored)}. {HOW_TO_TUNE}"
        )

    # Our optimizers accept every keyword, so that they can stand in a chain, and use none.
    offered = {} if info.hyperparams else _in_signature(tx, keywords)
    while True:
        try:
            updates, new = tx.update(grads, state, params, **offered)
            return Updated(updates, new, frozenset(offered))
        except (TypeError, ValueError) as error:
            _raise_if_keyword_is_missing(error)
            refused = _REFUSED.search(str(error))
            if not refused or refused[1] not in offered:
                raise
            del offered[refused[1]]


def _in_signature(tx: Transform, keywords: Keywords) -> dict[str, PyTree]:
    parameters = inspect.signature(tx.update, follow_wrapped=False).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(keywords)
    return {name: value for name, value in keywords.items() if name in parameters}


def _raise_if_keyword_is_missing(error: Exception) -> None:
    if needed := _NEEDED.search(str(error)):
        raise ArgumentTypeError(
            f"Optimizer: this transformation needs {needed[1] or needed[2]}, as a keyword of "
            "opt.step or opt.update.\nminimize gives only value=, so a line search takes "
            "opt.step(state, grads, value=, grad=, value_fn=). In a chain, all parts must "
            "accept the keyword."
        ) from error
