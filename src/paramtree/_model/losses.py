"""Calling a loss, and collecting the state that it writes, returns or changes in place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from paramtree._base.arrays import Array, PyTree
from paramtree._base.errors import ArgumentTypeError
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers
from paramtree._layout.pairing import types_by_path
from paramtree._model import hints
from paramtree._model.changes import WatchedCall
from paramtree._model.loss_result import as_result, with_scalar
from paramtree._model.loss_state import check_state, check_untrained
from paramtree._model.result import Result
from paramtree._model.running import call, enter
from paramtree._model.streams import check_streams_advance
from paramtree._tree.flatten import flatten
from paramtree._tree.params import Params, params_of
from paramtree._tree.structure import Structure


@dataclass(frozen=True)
class Loss:
    """A user's function, and how to call it."""

    fn: Callable[..., object]
    has_aux: bool
    structure: Structure | None  # That of the tree which it takes. With `None` it takes a scope.
    writes: bool = False  # Whether what it changes in the tree's NNX modules counts as returned.

    def __call__(
        self, trained: Source, params: Source, args: Sequence[object], kw: Mapping[str, object]
    ) -> Result:
        """Its result on `params` with the values of `trained`. The state is what it has written."""
        if self.structure is None:
            return self._with_scope(trained, params, args, kw)
        return self._with_tree(self.structure, trained, params, args, kw)

    def _with_scope(
        self, trained: Source, params: Source, args: Sequence[object], kw: Mapping[str, object]
    ) -> Result:
        layout, _ = params
        layout = layout.unpacked()
        variables = params_of(layout, regroup(layout, trained, params))
        # `Params` cannot change in place, so only NNX modules in the arguments need watching.
        watched = WatchedCall(partial(self._on_scope, variables), None, (), args, kw)
        watched.settle(writes=False)
        return watched.returned

    def _with_tree(
        self,
        structure: Structure,
        trained: Source,
        params: Source,
        args: Sequence[object],
        kw: Mapping[str, object],
    ) -> Result:
        if not callable(self.fn):
            raise ArgumentTypeError(f"The loss is a function, not a {type(self.fn).__name__}.")
        buffers = regroup(structure.layout, trained, params)
        watched = WatchedCall(self._on_tree, structure, buffers, args, kw)
        leaves = types_by_path(structure.layout, buffers)
        state = check_state(watched.returned.state, leaves, watched.given)
        returned = flatten(state)
        check_untrained(returned.layout, trained.layout)

        changed = watched.settle(writes=self.writes)
        if changed:
            state = _as_part_of(params, returned.by_path() | check_state(changed, leaves, {}))

        def returned_state(buffers: Buffers) -> dict[str, Array]:
            again = WatchedCall(self._on_tree, structure, buffers, args, kw)
            return flatten(again.returned.state, numbers=True).by_path()

        if self.writes:
            check_streams_advance(returned_state, structure.layout, buffers, changed)
        return replace(watched.returned, state=state)

    def _on_tree(self, tree: PyTree, args: Sequence[object], kw: Mapping[str, object]) -> Result:
        try:
            return as_result(self.fn(tree, *args, **kw), self.has_aux)
        except TypeError as error:
            hints.note_if_scope_wanted(error)
            raise

    def _on_scope(
        self, params: Params, no_tree: None, args: Sequence[object], kw: Mapping[str, object]
    ) -> Result:
        scope = enter(params, args, kw)
        try:
            result = call(self.fn, scope, args, kw)
        except Exception as error:
            if callable(self.fn):
                hints.note_if_tree_wanted(error)
            raise
        state = flatten(result.state)
        written = state.layout.subset(bytes(path in scope._frame.state for path in result.state))
        only_written = params_of(written, regroup(written, state.source))
        return with_scalar(replace(result, state=only_written), self.has_aux)


def _as_part_of(params: Source, values: Mapping[str, Array]) -> Params:
    """`values`, with the order and the tags that their paths have in `params`."""
    layout, _ = params
    part = layout.unpacked().subset(bytes(path in values for path in layout.paths))
    return params_of(part, [values[path] for path in part.paths])
