"""Which of a step's keyword arguments a transformation gets."""

import inspect
from collections.abc import Mapping
from typing import Any

import optax


def taken_by(tx: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """All of them where `tx` says so by its type, and otherwise those that its `update` names.

    `optax.MultiSteps` passes keywords on, without having the type that announces it.
    """
    if not keywords or isinstance(tx, optax.GradientTransformationExtraArgs):
        return dict(keywords)
    parameters = inspect.signature(tx.update).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    # A bare `*args, **kw` is a wrapper, and says nothing of what it wraps.
    if inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        return dict(keywords)
    return {name: keywords[name] for name in list(parameters)[3:] if name in keywords}
