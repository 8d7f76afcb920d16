"""Reading what a loss returns as a `Result` with a scalar output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

import jax
import jax.numpy as jnp

from paramtree._base.arrays import ARRAYS, NUMBERS, PyTree, shape_of
from paramtree._base.errors import StructureError
from paramtree._base.messages import shorten
from paramtree._model.result import Result

PASS_SCOPE_FALSE = "If it takes the parameters themselves, pass scope=False."


def is_loss(x: object) -> bool:
    """Whether `x` is one real floating number."""
    if isinstance(x, ARRAYS):
        return not x.shape and jnp.issubdtype(x.dtype, jnp.floating)
    return isinstance(x, float)


def as_result(returned: object, has_aux: bool) -> Result:
    """What a loss returned under `scope=False`, in the form that a run on a scope gives."""
    if isinstance(returned, Result):
        result = returned
        # Unless its `out` is the pair, such a `Result` has set its `aux` apart already.
        has_aux = has_aux and _is_pair(result.out)
    elif has_aux and _is_pair(returned) and isinstance(returned[0], Result):
        first, aux = returned
        result = replace(first, out=(first.out, aux))
    else:
        result = Result(returned)
    if has_aux and result.aux is not None:
        raise StructureError("The loss gives aux twice: in its Result, and in a pair. Keep one.")
    losses = {} if result.losses is None else result.losses
    if not isinstance(losses, Mapping) or not all(map(_is_scalar, losses.values())):
        raise StructureError(
            "Result.losses is a flat dict of scalars, like {'l2': 0.1}, but it has the shapes "
            f"{shorten(jax.tree.map(shape_of, losses))}. Reduce an array with jnp.mean or jnp.sum."
        )
    return with_scalar(replace(result, losses=dict(losses), watched=result.watched or {}), has_aux)


def _is_scalar(x: object) -> bool:
    return isinstance(x, (*ARRAYS, *NUMBERS)) and not shape_of(x)


def with_scalar(result: Result, has_aux: bool) -> Result:
    """Move the second half of a pair in `out` to `aux`, and check that a scalar is left."""
    if isinstance(result.out, Result):
        raise StructureError(
            f"A function of a Scope returns its loss, not a Result. {PASS_SCOPE_FALSE}"
        )
    if has_aux:
        if not _is_pair(result.out):
            raise StructureError("With has_aux=True, the function must return a pair (loss, aux).")
        loss, aux = result.out
        result = replace(result, out=loss, aux=aux)
    if not is_loss(result.out):
        out = result.out
        got = jax.typeof(out) if isinstance(out, ARRAYS) else type(out).__name__
        raise StructureError(
            f"A loss is one real floating scalar, but the function returned {got}.\n"
            "Return one: reduce an array with jnp.mean or jnp.sum, and convert another dtype "
            "with .real or .astype(float). To return more, pass has_aux=True."
        )
    return result


def _is_pair(x: object) -> TypeGuard[Sequence[PyTree]]:
    return isinstance(x, (tuple, list)) and len(x) == 2
