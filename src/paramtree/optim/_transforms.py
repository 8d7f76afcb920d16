"""What is known of an optax transformation, and how to call any of them."""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import optax

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten, some
from paramtree._tree.optax_state import HYPERPARAMS, OptaxState

Transform: TypeAlias = Any  # Anything with optax's `init` and `update`.


@dataclass(frozen=True)
class TransformInfo:
    """What `Optimizer` can know of a transformation that this package made."""

    elementwise: bool = False  # It gives the same values however elements are grouped into leaves.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Its numbers and schedules.
    tunable: bool = False
    # For a wrapper: from a step's keywords to the transformation within, checked for those.
    unwrap: Callable[[Mapping[str, Any]], Transform] | None = None

    @property
    def is_ours(self) -> bool:
        """Whether it runs no code of the user's on the tree, and so takes no keywords."""
        return self.elementwise and bool(self.settings)

    @property
    def has_schedule(self) -> bool:
        return any(map(callable, self.settings.values()))


class _WithInfo(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    _info = TransformInfo()


def with_info(tx: Transform, info: TransformInfo) -> optax.GradientTransformationExtraArgs:
    """Attach `info` to `tx`, whose `update` takes any keyword."""
    result = _WithInfo(tx.init, tx.update)
    result._info = info
    return result


def info_of(tx: Transform) -> TransformInfo:
    return tx._info if isinstance(tx, _WithInfo) else _WithInfo._info


# Calling any transformation, with those of a step's keyword arguments that it takes.

CHANGE_A_SETTING = (
    "To change a setting between steps, use a schedule, or call opt.tune(state, name=value). That "
    "needs tunable=True on an optimizer from pt.optim, or optax.inject_hyperparams on any other."
)
# Under these keywords a transformation takes a function of the parameters.
OBJECTIVES = ("value_fn", "obj_fn")
_REFUSED = re.compile(r"unexpected keyword argument '(\w+)'")
_NEEDED = re.compile(r"required keyword-only arguments?: (.*)|^(\w+_fn) must be provided")
# Where the tree that a transformation is being shown stands in the whole one, for selectors.
shown_scope = ContextVar("paramtree scope", default="")


def check_transformation(tx: Any, what: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ArgumentTypeError(
            f"{what}: {shorten(repr(tx))} is no optax transformation. Make one with a call like "
            "pt.optim.adam(1e-3)."
        )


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
