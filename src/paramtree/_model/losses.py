"""Calling a loss, with a scope or with the parameters themselves, and reading what it returns."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.dtypes import ARRAYS
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._exec.regroup import Source, regroup
from paramtree._model.result import Result
from paramtree._model.running import call, enter
from paramtree._model.scope import Scope
from paramtree._model.writes import Loan
from paramtree._tree.mold import Mold
from paramtree._tree.packed import params_of

_NO_SCOPE = "If it takes the parameters themselves, pass scope=False."


@dataclass(frozen=True)
class Loss:
    """A user's function, and how to call it."""

    fn: Callable[..., Any]
    has_aux: bool
    mold: Mold | None  # Of the tree that it takes. With `None` it takes a scope.

    def __call__(self, trained: Source, params: Source, args: Any, kw: Any) -> Result:
        """Its result on `params`, with the values of `trained` in their places."""
        if self.mold is None:
            everything = params[0].unpacked()
            tree = params_of(everything, regroup(everything, trained, params))
            return _with_scalar(self._on_scope(enter(tree, args, kw), args, kw), self.has_aux)
        if not callable(self.fn):
            raise ArgumentTypeError(f"The loss is a function, not a {type(self.fn).__name__}.")
        loan = Loan(self.mold, regroup(self.mold.layout, trained, params))
        result = _as_result(self.fn(loan.tree, *args, **kw), self.has_aux)
        return replace(result, state=loan.settle(result.state, trained[0]))

    def _on_scope(self, scope: Scope, args: Any, kw: Any) -> Result:
        try:
            return call(self.fn, scope, args, kw)
        except Exception as error:
            if callable(self.fn) and _is_about_the_scope(error):
                error.add_note(f"The loss was called with a pt.Scope. {_NO_SCOPE}")
            raise


def is_loss(x: Any) -> bool:
    is_array = isinstance(x, ARRAYS)
    return isinstance(x, float) or (
        is_array and not x.shape and jnp.issubdtype(x.dtype, jnp.floating)
    )


def _is_about_the_scope(error: Exception) -> bool:
    """Whether a scope was never used as one, and is named in `error` or was passed on to fail."""
    scopes = [
        [x for x in frame.f_locals.values() if type(x) is Scope]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if any(scope._frame.is_used for own in scopes for scope in own):
        return False
    # The first three frames are `_on_scope`, `call` and the loss itself.
    return "Scope" in str(error) or any(scopes[3:])


def _as_result(returned: Any, has_aux: bool) -> Result:
    """What a function of the parameters returned, as a scope's run would give it."""
    if has_aux and _is_pair(returned) and isinstance(returned[0], Result):
        returned = replace(returned[0], out=(returned[0].out, returned[1]))
    elif isinstance(returned, Result):
        has_aux = has_aux and _is_pair(returned.out)  # Otherwise it has its own `aux`.
    else:
        returned = Result(returned)
    result = replace(returned, losses=dict(returned.losses or {}), watched=returned.watched or {})
    for path, value in result.losses.items():
        if jnp.shape(value):
            raise StructureError(
                f"Result.losses has shape {jnp.shape(value)} at {path!r}, and a loss is a scalar. "
                "Reduce it with jnp.mean or jnp.sum."
            )
    return _with_scalar(result, has_aux)


def _with_scalar(result: Result, has_aux: bool) -> Result:
    """`result` with its `aux` set apart, and its `out` checked."""
    if isinstance(result.out, Result):
        raise StructureError(f"A function of a Scope returns its loss, not a Result. {_NO_SCOPE}")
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
