"""Calling a loss, with a scope or with the parameters themselves, and reading what it returns."""

import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.dtypes import ARRAYS, NUMBERS, shape_of
from paramtree._base.errors import ArgumentTypeError, StructureError
from paramtree._base.messages import shorten
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.pairing import described
from paramtree._model.in_place import WatchedCall
from paramtree._model.result import Result
from paramtree._model.running import call, enter
from paramtree._model.scope import Scope
from paramtree._model.writes import checked_state
from paramtree._tree.flatten import flatten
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
        buffers = regroup(self.mold.layout, trained, params)
        watched = WatchedCall(lambda tree: self._on_tree(tree, args, kw), self.mold, buffers)
        result: Result = watched.returned
        leaves = described(self.mold.layout, buffers)
        state = checked_state(result.state, leaves, watched.before, trained[0])
        watched.check_nothing_is_lost(flatten(state).layout)
        return replace(result, state=state)

    def _on_tree(self, tree: Any, args: Any, kw: Any) -> Result:
        try:
            return _as_result(self.fn(tree, *args, **kw), self.has_aux)
        except TypeError as error:
            if "Scope" in str(error) or re.search(r"for /: .* and 'str'", str(error)):
                error.add_note("Under scope=False the loss gets the parameters, and no pt.Scope.")
            raise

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
    return _with_scalar(replace(result, losses=dict(losses), watched=result.watched or {}), has_aux)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, (*ARRAYS, *NUMBERS)) and not shape_of(x)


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
