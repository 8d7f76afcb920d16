"""Calling a loss, and reading what it returns or changes in place."""

import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from paramtree._base.arrays import ARRAYS, NUMBERS, PyTree, as_array, cast, shape_of
from paramtree._base.dtypes import holds
from paramtree._base.errors import ArgumentTypeError, ScopeError, StructureError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.paths import first_in
from paramtree._base.tracing import jaxprs_in_params
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import STATE, Buffers, Layout
from paramtree._layout.pairing import TypesByPath, check_pair, types_by_path
from paramtree._model.frame import Result
from paramtree._model.running import call, enter
from paramtree._model.scope import Scope
from paramtree._tree.equinox import is_used_up
from paramtree._tree.flatten import flatten, key_names
from paramtree._tree.node import is_node
from paramtree._tree.params import params_of
from paramtree._tree.structure import Structure, structure_of

_NO_SCOPE = "If it takes the parameters themselves, pass scope=False."


@dataclass(frozen=True)
class Loss:
    """A user's function, and how to call it."""

    fn: Callable[..., Any]
    has_aux: bool
    structure: Structure | None  # Of the tree that it takes. With `None` it takes a scope.

    def __call__(self, trained: Source, params: Source, args: Any, kw: Any) -> Result:
        """Its result on `params`, with the values of `trained` in their places."""
        if self.structure is None:
            everything = params[0].unpacked()
            tree = params_of(everything, regroup(everything, trained, params))
            return _with_scalar(self._on_scope(enter(tree, args, kw), args, kw), self.has_aux)
        if not callable(self.fn):
            raise ArgumentTypeError(f"The loss is a function, not a {type(self.fn).__name__}.")
        buffers = regroup(self.structure.layout, trained, params)
        watched = WatchedCall(lambda tree: self._on_tree(tree, args, kw), self.structure, buffers)
        result: Result = watched.returned
        leaves = types_by_path(self.structure.layout, buffers)
        state = check_state(result.state, leaves, watched.before, trained[0])
        watched.check_nothing_is_lost(flatten(state).layout)
        return replace(result, state=state)

    def _on_tree(self, tree: PyTree, args: Any, kw: Any) -> Result:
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


def check_state(state: Any, leaves: TypesByPath, given: Mapping[str, Any], trained: Layout) -> Any:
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
    _check_untrained(flat.layout, trained)
    dtypes = (leaves[flat.layout.paths[group[0]]][1] for group in flat.layout.groups)
    return structure_of(state, flat).without_settings().fill(list(map(cast, flat.buffers, dtypes)))


def _check_untrained(returned: Layout, trained: Layout) -> None:
    # `value_and_grad(where=None)` also differentiates by what a `Scope` calls state.
    pairs = zip(trained.paths, trained.tags, strict=True)
    rows = [path for path, tags in pairs if path in returned.index and STATE not in tags]
    if rows:
        headline = "The loss returns these leaves as state, but they are trained too."
        remedy = (
            "Return only what is not trained, and say what is, as in where='params' or "
            "where=pt.find(model, nnx.Param). Otherwise every floating leaf is."
        )
        raise ScopeError(listing(headline, rows, remedy))


# Finding what a function changes in the tree that it is given, as an `nnx.Module` does.

_RETURN_THEM = (
    "Return them, as in pt.Result(loss, state=nnx.state(model, nnx.Not(nnx.Param))), and train "
    "only the others, as in where=pt.find(model, nnx.Param). Or change a copy, which "
    "jax.tree.map(lambda x: x, tree) makes."
)


class WatchedCall:
    """One call of `fn` on a new tree around `buffers`."""

    def __init__(self, fn: Callable[[Any], Any], structure: Structure, buffers: Buffers) -> None:
        self._fn, self._structure, self._buffers = fn, structure, buffers
        tree = structure.fill(buffers)
        self.before = _ends(tree)
        self.returned = fn(tree)
        self._replaced = {p: x for p, x in _ends(tree).items() if x is not self.before.get(p)}

    def check_nothing_is_lost(self, kept: Layout) -> None:
        """Raise if a leaf has changed that is not among the `kept` ones."""
        lost = [
            p for p in self._structure.layout.paths if p not in kept.index and self._is_replaced(p)
        ]
        same = self._only_rewritten(
            [p for p in lost if isinstance(self._replaced.get(p), jax.Array)]
        )
        rows: list[Row] = [path for path in lost if path not in same]
        rows += [
            (path, "is a Python number, which is never written: make it an array")
            for path, x in self._replaced.items()
            if type(old := self.before.get(path)) in NUMBERS and (type(x), x) != (type(old), old)
        ]
        if rows:
            headline = "The loss changes these leaves in place, and the change would be lost."
            raise ScopeError(listing(headline, rows, _RETURN_THEM))

    def _is_replaced(self, path: str) -> bool:
        return "" in self._replaced or bool(first_in(self._replaced, path))

    def _only_rewritten(self, paths: list[str]) -> set[str]:
        """Those that get their own value back, as from `nnx.remat`. Only a trace shows that."""
        if not paths:
            return set()

        def after(buffers: Buffers) -> list[Any]:
            ends = WatchedCall(self._fn, self._structure, buffers)._replaced
            return [
                ends.get(path, buffers[place]) for path, place in zip(paths, places, strict=True)
            ]

        layout = self._structure.layout
        places = [layout.places[layout.index[path]][0] for path in paths]
        origins = find_forwarded(jax.make_jaxpr(after)(self._buffers).jaxpr)
        return {
            p for p, place, origin in zip(paths, places, origins, strict=True) if place == origin
        }


def _ends(tree: PyTree) -> dict[str, Any]:
    """What stands at each end of `tree`, to be compared by identity."""
    ends = jax.tree.leaves_with_path(tree, lambda x: is_node(x) or is_used_up(x))
    return {"/".join(key_names(keys)): x for keys, x in ends}


# Which results of a traced function are its arguments, handed on unchanged.


def find_forwarded(jaxpr: Any) -> list[int | None]:
    """For each output the input that it is, also through `jit`, `checkpoint`, `scan` and `cond`."""
    origins: dict[Any, int | None] = {var: n for n, var in enumerate(jaxpr.invars)}

    def origin(atom: Any) -> int | None:
        return None if isinstance(atom, Literal) else origins.get(atom)

    for eqn in jaxpr.eqns:
        bodies = [j for j in jaxprs_in_params(eqn.params) if len(j.outvars) == len(eqn.outvars)]
        # A body's inputs are the last of the operands, so they count from the end.
        found = [[n if n is None else n - len(j.invars) for n in find_forwarded(j)] for j in bodies]
        for var, (n, *others) in zip(eqn.outvars, zip(*found, strict=True), strict=False):
            if n is not None and -n <= len(eqn.invars) and all(other == n for other in others):
                same_shape = eqn.invars[n].aval.shape == var.aval.shape
                origins[var] = origin(eqn.invars[n]) if same_shape else None
    return list(map(origin, jaxpr.outvars))
