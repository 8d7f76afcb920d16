"""Calling a loss, and reading what it returns or changes in place."""

import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import ARRAYS, NUMBERS, PyTree, as_array, cast, shape_of
from paramtree._base.dtypes import holds
from paramtree._base.errors import ArgumentTypeError, ScopeError, StructureError
from paramtree._base.messages import listing, shorten
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import TypesByPath, check_pair, types_by_path
from paramtree._layout.tags import STATE
from paramtree._model.changes import WatchedCall
from paramtree._model.result import Result
from paramtree._model.running import call, enter
from paramtree._model.scope import Scope
from paramtree._model.streams import check_streams_advance
from paramtree._tree.flatten import flatten
from paramtree._tree.params import Params, params_of
from paramtree._tree.structure import Structure, structure_of

_NO_SCOPE = "If it takes the parameters themselves, pass scope=False."


@dataclass(frozen=True)
class Loss:
    """A user's function, and how to call it."""

    fn: Callable[..., Any]
    has_aux: bool
    structure: Structure | None  # Of the tree that it takes. With `None` it takes a scope.
    writes: bool = False  # Whether what it changes in the tree's NNX modules counts as returned.

    def __call__(self, trained: Source, params: Source, args: Any, kw: Any) -> Result:
        """Its result on `params` with the values of `trained`. The state is what it has written."""
        if self.structure is None:
            everything = params[0].unpacked()
            tree = params_of(everything, regroup(everything, trained, params))
            watched = WatchedCall(partial(self._on_scope, tree), None, (), args, kw)
            watched.settle(writes=False)
            return watched.returned
        if not callable(self.fn):
            raise ArgumentTypeError(f"The loss is a function, not a {type(self.fn).__name__}.")
        buffers = regroup(self.structure.layout, trained, params)
        watched = WatchedCall(self._on_tree, self.structure, buffers, args, kw)
        result, leaves = watched.returned, types_by_path(self.structure.layout, buffers)
        state = check_state(result.state, leaves, watched.given)
        returned = flatten(state)
        _check_untrained(returned.layout, trained[0])
        if changed := watched.settle(writes=self.writes):
            values = returned.by_path() | check_state(changed, leaves, {})
            layout = params[0].unpacked().subset(bytes(path in values for path in params[0].paths))
            state = params_of(layout, map(values.get, layout.paths))
        if self.writes:

            def returned_state(buffers: Buffers) -> dict[str, Any]:
                again = WatchedCall(self._on_tree, self.structure, buffers, args, kw)
                return flatten(again.returned.state, numbers=True).by_path()

            check_streams_advance(returned_state, self.structure.layout, buffers, changed)
        return replace(result, state=state)

    def _on_tree(self, tree: PyTree, args: Any, kw: Any) -> Result:
        try:
            return _as_result(self.fn(tree, *args, **kw), self.has_aux)
        except TypeError as error:
            if "Scope" in str(error) or re.search(r"for /: .* and 'str'", str(error)):
                error.add_note("Under scope=False the loss gets the parameters, and no pt.Scope.")
            raise

    def _on_scope(self, params: Params, _: None, args: Any, kw: Any) -> Result:
        scope = enter(params, args, kw)
        try:
            result = call(self.fn, scope, args, kw)
        except Exception as error:
            if callable(self.fn) and _is_about_the_scope(error):
                error.add_note(f"The loss was called with a pt.Scope. {_NO_SCOPE}")
            raise
        state = flatten(result.state)
        written = state.layout.subset(bytes(path in scope._frame.state for path in result.state))
        only_written = params_of(written, regroup(written, state.source))
        return _with_scalar(replace(result, state=only_written), self.has_aux)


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
    if any(scope._frame.is_used for in_frame in scopes for scope in in_frame):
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
    """Set the `aux` of `result` apart, and check its `out`."""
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


# The `state` that a function of the parameters themselves returns.

_FROM_THE_ROOT = (
    "Give each leaf its path from the root of the parameters, as in state={'stats': new}. Only "
    "arrays are written, and a Python int in the parameters is none. Other values go into aux=."
)


def check_state(state: Any, leaves: TypesByPath, given: Mapping[str, Any]) -> Any:
    """Convert `state` to arrays in the dtypes of their `leaves`, with `None` for all else.

    Of the Python numbers that the function was `given`, it may hand back any as it was.
    """

    def array(path: str, x: Any) -> Any:
        if type(x) in NUMBERS and path in leaves and holds(leaves[path][1], x):
            return jnp.asarray(x, leaves[path][1])
        is_setting = type(x) in NUMBERS and type(given.get(path)) is type(x) and given[path] == x
        return None if is_setting else as_array(path, x)

    flat = flatten(state, numbers=True)
    state = flat.rebuild(map(array, flat.layout.buffer_names, flat.buffers))
    flat = flatten(state)
    check_pair(
        "The loss",
        ("the parameters", leaves),
        ("the state that it returns", flat.types_by_path()),
        _FROM_THE_ROOT,
        unfit_remedy="A leaf keeps its shape. Under jax.vmap, reduce the new value first.",
        allow_missing=True,
    )
    dtypes = (leaves[flat.layout.paths[group[0]]][1] for group in flat.layout.groups)
    return structure_of(state, flat).without_settings().fill(list(map(cast, flat.buffers, dtypes)))


def _check_untrained(returned: Layout, trained: Layout) -> None:
    # `value_and_grad(where=None)` also differentiates by what a `Scope` calls state.
    pairs = zip(trained.paths, trained.tags, strict=True)
    rows = [path for path, tags in pairs if path in returned.index and STATE not in tags]
    if rows:
        headline = "The loss returns these leaves as state, but they are trained too."
        remedy = (
            "Return only what is not trained, as Linen's mutable='batch_stats' does. If these are "
            "no parameters, say which leaves are, as in where='params'."
        )
        raise ScopeError(listing(headline, rows, remedy))
