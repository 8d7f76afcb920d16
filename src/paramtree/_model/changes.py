"""Finding what a loss changes in place, as an `nnx.Module` does."""

from collections.abc import Callable, Container
from typing import Any

import jax

from paramtree._base.arrays import ARRAYS, NUMBERS, PyTree
from paramtree._base.errors import ScopeError
from paramtree._base.messages import Row, listing
from paramtree._base.paths import first_in
from paramtree._base.tracing import current_trace
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.tags import STATE, TRAINABLE
from paramtree._model.aliases import find_aliases
from paramtree._model.result import Result
from paramtree._tree import flax
from paramtree._tree.equinox import is_used_up
from paramtree._tree.flatten import TreeBuilder, flatten, key_names, nodes_by_path, on_rebuild
from paramtree._tree.node import is_node
from paramtree._tree.structure import Structure

_IN_THE_TREE = (
    "The loss changes these leaves in place, and the change would be lost.",
    "Return them, as in pt.Result(loss, state=nnx.state(model, nnx.Not(nnx.Param))). Or change a "
    "copy, which jax.tree.map(lambda x: x, tree) makes.",
)
_IN_ITS_OWN = (
    "The loss builds an NNX module and changes these of its leaves, which would be lost with it.",
    "Return those of that module, as in pt.Result(loss, state=nnx.state(built, nnx.Not(nnx.Param)))"
    ", or state={'name': ...} if it stands in a dict. Or change a copy: nnx.clone(built).",
)
KEEP_IT_IN_THE_TREE = (
    "Keep it in the tree, where its changes are written: opt.init({'model': model, 'target': "
    "target}), with where='model' for the Optimizer. Or switch its dropout and statistics off with "
    ".eval(). For an nnx.Rngs, pass a key, and make nnx.Rngs(key) in the loss."
)
_IN_AN_ARGUMENT = (
    "The loss changes these leaves of an NNX module among its arguments, which would be lost.",
    KEEP_IT_IN_THE_TREE,
)


class _Watched:
    """A tree, and what stood at its ends before the loss had it."""

    def __init__(self, tree: PyTree, layout: Layout | None = None) -> None:
        self.tree, self.layout, self.before = tree, layout, _ends(tree)
        self.trace = current_trace()

    def replaced(self) -> dict[str, Any]:
        return {path: x for path, x in _ends(self.tree).items() if x is not self.before.get(path)}

    def nodes(self, test: Callable[[Any], bool]) -> dict[str, Any]:
        found = nodes_by_path(self.tree, lambda x: test(x) or is_used_up(x))
        return {path: x for path, x in found.items() if test(x)}

    def has_tag(self, path: str, tag: str) -> bool:
        layout = self.layout
        return bool(layout and path in layout.index and tag in layout.tags[layout.index[path]])


def _ends(tree: PyTree) -> dict[str, Any]:
    """What stands at each end of `tree`, to be compared by identity."""
    ends = jax.tree.leaves_with_path(tree, lambda x: is_node(x) or is_used_up(x))
    return {"/".join(key_names(keys)): x for keys, x in ends}


Place = tuple[int, str]  # The number of a watched tree, and a path in it.
_TREE, _ARGUMENTS = 0, 1  # The others are those that the loss has built.


class WatchedCall:
    """One call of `fn(tree, args, kw)`, with a new tree and new NNX modules in the arguments.

    Attributes:
        returned: The result of `fn`.
        given: What stood at each end of the tree.
    """

    def __init__(
        self, fn: Callable[..., Any], structure: Structure | None, buffers: Buffers, *arguments: Any
    ) -> None:
        self._call = fn, structure, buffers, arguments
        tree = structure.fill(buffers) if structure else None
        arguments, modules = _copy_modules(arguments)
        self._watched = [_Watched(tree, structure.layout if structure else None), _Watched(modules)]
        self._handed_on: list[Any] = []  # The leaves of the modules that others were built from.
        self.given = self._watched[_TREE].before
        self._modules = self._watched[_TREE].nodes(flax.is_nnx)
        token = on_rebuild.set(self._watch)
        try:
            self.returned: Result = fn(tree, *arguments)
        finally:
            on_rebuild.reset(token)
        self._changes = {
            (n, path): x for n, w in enumerate(self._watched) for path, x in w.replaced().items()
        }

    def _watch(self, tree: PyTree, builder: TreeBuilder) -> None:
        self._watched.append(_Watched(tree, builder.info.layout))
        self._handed_on += builder.leaves

    def settle(self, *, writes: bool) -> dict[str, Any]:
        """Raise if a change would be lost, since the loss has not returned it.

        With `writes`, changes to the tree's NNX modules are not lost: the result has them by path.
        """
        tree, kept = self._watched[_TREE], flatten(self.returned.state, numbers=True).by_path()
        changes = {path: x for (n, path), x in self._changes.items() if n == _TREE}
        paths = () if tree.layout is None else tree.layout.paths
        left = [p for p in paths if p not in kept and _is_below(changes, p)]
        writable = self._writable({p: changes[p] for p in left if p in changes}) if writes else ()
        # State is written without a look at whether it differs, which would cost a trace.
        sure = {path for path in writable if tree.has_tag(path, STATE)}
        others = self._not_returned(kept)
        same = self._only_rewritten([*((_TREE, p) for p in left if p not in sure), *others])
        left = [path for path in left if (_TREE, path) not in same]
        lost = [path for path in left if path not in writable]
        _raise_for([*lost, *_unwritable(tree, changes)], _IN_THE_TREE)
        others = [place for place in others if place not in same]
        _raise_for([path for n, path in others if n == _ARGUMENTS], _IN_AN_ARGUMENT)
        _raise_for([path for _, path in others], _IN_ITS_OWN)
        return {path: changes[path] for path in left}

    def _writable(self, changes: dict[str, Any]) -> set[str]:
        """Those within the modules that the loss was given. Weights that it has cast stay out."""
        tree = self._watched[_TREE]
        modules = {p for p, x in tree.nodes(flax.is_nnx).items() if x is self._modules.get(p)}

        def is_cast(path: str) -> bool:
            dtypes = {getattr(x, "dtype", None) for x in (changes[path], self.given.get(path))}
            return tree.has_tag(path, TRAINABLE) and len(dtypes) > 1

        return {path for path in changes if _is_below(modules, path) and not is_cast(path)}

    def _not_returned(self, state: dict[str, Any]) -> list[Place]:
        """The changes outside the tree, but for those that the loss has passed on.

        A value may have been cast or averaged on its way into `state`. So each value there that is
        not from the tree stands for one change in a built module, at a path with the same ending.
        """
        in_tree = [x for (n, _), x in self._changes.items() if n == _TREE]
        passed_on = set(map(id, [*jax.tree.leaves(self.returned), *in_tree, *self._handed_on]))
        known = set(map(id, [*in_tree, *(x for w in self._watched for x in w.before.values())]))
        unused = [path for path, x in state.items() if id(x) not in known]
        found, now = [], self._watched[_TREE].trace
        places = [place for place in self._changes if place[0] != _TREE]
        for n, path in sorted(places, key=lambda place: id(self._changes[place]) not in passed_on):
            watched = self._watched[n]
            twin = next((p for p in unused if n != _ARGUMENTS and _ends_alike(p, path)), None)
            unused = [p for p in unused if p != twin]
            # In an inner transform, weights that NNX has only written back look like changed ones.
            is_unknown = watched.trace != now and watched.has_tag(path, TRAINABLE)
            is_excused = twin or is_unknown or id(self._changes[n, path]) in passed_on
            if path in watched.before and not is_excused:
                found.append((n, path))
        return found

    def _only_rewritten(self, places: list[Place]) -> set[Place]:
        """Those that get their own value back, as from `nnx.remat`. Only a trace shows that."""
        fn, structure, buffers, arguments = self._call
        places = [place for place in places if self._pair(place)]
        traced: list[Place] = []

        def trace(buffers: Buffers) -> list[Any]:
            again = WatchedCall(fn, structure, buffers, *arguments)
            traced.extend(filter(again._pair, places))
            return [x for place in traced for x in again._pair(place)]

        aliases = find_aliases(jax.make_jaxpr(trace)(buffers).jaxpr) if places else []
        pairs = zip(traced, aliases[::2], aliases[1::2], strict=True)
        return {place for place, old, new in pairs if old is new}

    def _pair(self, place: Place) -> tuple[Any, ...]:
        """The old and the new array at `place`, if there are both and they can still be used."""
        if place not in self._changes:
            return ()
        watched = self._watched[place[0]]
        pair = watched.before.get(place[1]), self._changes[place]
        is_alive = watched.trace == self._watched[_TREE].trace
        return pair if is_alive and all(isinstance(x, ARRAYS) for x in pair) else ()


def _copy_modules(arguments: PyTree) -> tuple[PyTree, dict[str, Any]]:
    """Copy the NNX modules in `(args, kw)` into this trace, where Flax lets them be changed."""
    if not flax.nnx_class("Pytree") or not nodes_by_path(arguments, flax.is_nnx):
        return arguments, {}
    args, kw = jax.tree.map(lambda x: x, arguments)
    named = {f"argument {n}": x for n, x in enumerate(args, 2)} | kw
    return (args, kw), nodes_by_path(named, flax.is_nnx)


def _is_below(scopes: Container[str], path: str) -> bool:
    return "" in scopes or bool(first_in(scopes, path))


def _ends_alike(a: str, b: str) -> bool:
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")


def _unwritable(tree: _Watched, changes: dict[str, Any]) -> list[Row]:
    """The changes that have no array of the tree to go to. What NNX sows is for one call only."""
    variables = tree.nodes(flax.is_variable)
    rows: list[Row] = []
    for path, x in changes.items():
        old, variable = tree.before.get(path), variables.get(first_in(variables, path))
        if type(old) in NUMBERS and (type(x), x) != (type(old), old):
            rows.append((path, "is a Python number, which is never written: make it an array"))
        elif old is None and variable is not None and not flax.is_intermediate(variable):
            rows.append((path, "is new: make it before the first step"))
    return rows


def _raise_for(rows: list[Any], text: tuple[str, str]) -> None:
    if rows:
        raise ScopeError(listing(text[0], rows, text[1]))
