"""Calling a loss, and collecting the state that it writes, returns or changes in place."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers
from paramtree._layout.pairing import types_by_path
from paramtree._model.changes import WatchedCall
from paramtree._model.loss_result import PASS_SCOPE_FALSE, as_result, with_scalar
from paramtree._model.loss_state import check_state, check_untrained
from paramtree._model.result import Result
from paramtree._model.running import call, enter
from paramtree._model.scope import Scope
from paramtree._model.streams import check_streams_advance
from paramtree._tree.flatten import flatten
from paramtree._tree.params import Params, params_of
from paramtree._tree.structure import Structure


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
        check_untrained(returned.layout, trained[0])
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
            return as_result(self.fn(tree, *args, **kw), self.has_aux)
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
                error.add_note(f"The loss was called with a pt.Scope. {PASS_SCOPE_FALSE}")
            raise
        state = flatten(result.state)
        written = state.layout.subset(bytes(path in scope._frame.state for path in result.state))
        only_written = params_of(written, regroup(written, state.source))
        return with_scalar(replace(result, state=only_written), self.has_aux)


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
