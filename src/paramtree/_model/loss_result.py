"""Reading what a loss returns as a `Result` with a scalar output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import ARRAYS, NUMBERS, shape_of
from paramtree._base.errors import StructureError
from paramtree._base.messages import shorten
from paramtree._model.result import Result

PASS_SCOPE_FALSE = "If it takes the parameters themselves, pass scope=False."


def is_loss(x: Any) -> bool:
    is_array = isinstance(x, ARRAYS)
    return isinstance(x, float) or (
        is_array and not x.shape and jnp.issubdtype(x.dtype, jnp.floating)
    )


def as_result(returned: Any, has_aux: bool) -> Result:
    """What a function of the parameters returned, as a scope's run would give it."""
    if has_aux and _is_pair(returned) and isinstance(returned[0], Result):
        result = replace(returned[0], out=(returned[0].out, returned[1]))
    else:
        result = returned if isinstance(returned, Result) else Result(returned)
    # A `Result` with a scalar output has its own `aux`.
    has_aux = has_aux and (result is not returned or _is_pair(result.out))
    if has_aux and result.aux is not None:
        raise StructureError("The loss gives aux twice: in its Result, and in a pair. Keep one.")
    losses = {} if result.losses is None else result.losses
    if not isinstance(losses, Mapping) or not all(map(_is_scalar, losses.values())):
        raise StructureError(
            "Result.losses is a flat dict of scalars, like {'l2': 0.1}, but it has the shapes "
            f"{shorten(jax.tree.map(shape_of, losses))}. Reduce an array with jnp.mean or jnp.sum."
        )
    return with_scalar(replace(result, losses=dict(losses), watched=result.watched or {}), has_aux)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, (*ARRAYS, *NUMBERS)) and not shape_of(x)


def with_scalar(result: Result, has_aux: bool) -> Result:
    """Set the `aux` of `result` apart, and check its `out`."""
    if isinstance(result.out, Result):
        raise StructureError(
            f"A function of a Scope returns its loss, not a Result. {PASS_SCOPE_FALSE}"
        )
    if has_aux:
        if not _is_pair(result.out):
            raise StructureError("With has_aux=True, the function must return a pair (loss, aux).")
        result = replace(result, out=result.out[0], aux=result.out[1])
    if not is_loss(result.out):
        out = result.out
        got = jax.typeof(out) if isinstance(out, ARRAYS) else type(out).__name__
        raise StructureError(
            f"A loss is one real floating scalar, but the function returned {got}.\n"
            "Return one: reduce an array with jnp.mean or jnp.sum, and convert another dtype "
            "with .real or .astype(float). To return more, pass has_aux=True."
        )
    return result


def _is_pair(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and len(x) == 2
