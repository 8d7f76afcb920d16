"""Finding what a loss changes in place, as an `nnx.Module` does."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax

from paramtree._base.arrays import ARRAYS, NUMBERS, Array, PyTree
from paramtree._base.errors import ScopeError
from paramtree._base.messages import Row, listing
from paramtree._base.paths import first_in
from paramtree._base.tracing import current_trace
from paramtree._jaxpr.aliases import find_aliases
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.tags import STATE, TRAINABLE
from paramtree._model.result import Result
from paramtree._tree import flax
from paramtree._tree.equinox import is_used_up
from paramtree._tree.flatten import TreeBuilder, flatten, on_rebuild
from paramtree._tree.keys import key_names, nodes_by_path
from paramtree._tree.node import is_node
from paramtree._tree.structure import Structure


class _Complaint(NamedTuple):
    headline: str
    remedy: str

    def raise_for(self, rows: Sequence[Row]) -> None:
        if rows:
            raise ScopeError(listing(self.headline, rows, self.remedy))


_IN_THE_TREE = _Complaint(
    "The loss changes these leaves in place, and the change would be lost.",
    "Return them, as in pt.Result(loss, state=nnx.state(model, nnx.Not(nnx.Param))). Or change a "
    "copy, which jax.tree.map(lambda x: x, tree) makes.",
)
_IN_A_BUILT_MODULE = _Complaint(
    "The loss builds an NNX module and changes these of its leaves, which would be lost with it.",
    "Return those of that module, as in pt.Result(loss, state=nnx.state(built, nnx.Not(nnx.Param)))"
    ", or state={'name': ...} if it stands in a dict. Or change a copy: nnx.clone(built).",
)
KEEP_IT_IN_THE_TREE = (
    "Keep it in the tree, where its changes are written: opt.init({'model': model, 'target': "
    "target}), with where='model' for the Optimizer. Or switch its dropout and statistics off with "
    ".eval(). For an nnx.Rngs, pass a key, and make nnx.Rngs(key) in the loss."
)
_IN_AN_ARGUMENT = _Complaint(
    "The loss changes these leaves of an NNX module among its arguments, which would be lost.",
    KEEP_IT_IN_THE_TREE,
)


class _Watched:
    """A tree, and the leaves that it had before the loss could change it."""

    def __init__(self, tree: PyTree, layout: Layout | None = None) -> None:
        self.tree = tree
        self.layout = layout
        self.before = _leaves_by_path(tree)
        self.trace = current_trace()

    def replaced(self) -> dict[str, object]:
        """The leaves that are new, or other objects than before."""
        leaves = _leaves_by_path(self.tree)
        return {path: x for path, x in leaves.items() if x is not self.before.get(path)}

    def nodes(self, test: Callable[[object], bool]) -> dict[str, object]:
        """The outermost nodes that pass `test`."""
        found = nodes_by_path(self.tree, lambda x: test(x) or is_used_up(x))
        return {path: x for path, x in found.items() if test(x)}

    def has_tag(self, path: str, tag: str) -> bool:
        if self.layout is None or path not in self.layout.index:
            return False
        return tag in self.layout.tags[self.layout.index[path]]


def _leaves_by_path(tree: PyTree) -> dict[str, object]:
    """The leaves of `tree`, to be compared by identity.

    `Params` and `Packed` cannot change, so each counts as one leaf. So does an Equinox `State` that
    has been used up, since it would raise if it were flattened.
    """
    leaves = jax.tree.leaves_with_path(tree, lambda x: is_node(x) or is_used_up(x))
    return {"/".join(key_names(keys)): x for keys, x in leaves}


class _Site(NamedTuple):
    """Where a leaf stands. It holds no object, so it means the same in a second call."""

    tree: int  # The position among the watched trees.
    path: str


# The first two watched trees. The NNX modules that the loss builds come after them.
_TREE = 0
_ARGUMENTS = 1


class WatchedCall:
    """One call of `fn(tree, args, kw)`, on a new tree and on copies of the arguments' NNX modules.

    Attributes:
        returned: The result of `fn`.
        given: The leaves of the tree before the call, by path.
    """

    def __init__(
        self,
        fn: Callable[[PyTree, Sequence[object], Mapping[str, object]], Result],
        structure: Structure | None,
        buffers: Buffers,
        args: Sequence[object],
        kw: Mapping[str, object],
    ) -> None:
        self._fn = fn
        self._structure = structure
        self._buffers = buffers
        self._args = args
        self._kw = kw

        if structure is None:
            self._tree = _Watched(None)
        else:
            self._tree = _Watched(structure.fill(buffers), structure.layout)
        self.given = self._tree.before
        self._given_modules = self._tree.nodes(flax.is_nnx)
        args, kw, modules_in_arguments = _copy_modules(args, kw)
        self._watched = [self._tree, _Watched(modules_in_arguments)]
        self._built_from: list[object] = []  # The leaves of the modules that were rebuilt.

        token = on_rebuild.set(self._watch_built)
        try:
            self.returned = fn(self._tree.tree, args, kw)
        finally:
            on_rebuild.reset(token)
        self._changes = {
            _Site(n, path): x
            for n, watched in enumerate(self._watched)
            for path, x in watched.replaced().items()
        }
        self._in_tree = {site.path: x for site, x in self._changes.items() if site.tree == _TREE}

    def _watch_built(self, tree: PyTree, builder: TreeBuilder) -> None:
        self._watched.append(_Watched(tree, builder.info.layout))
        self._built_from += builder.leaves

    def settle(self, *, writes: bool) -> dict[str, object]:
        """Raise if a change would be lost, since the loss has not returned it.

        With `writes`, changes to the tree's NNX modules are not lost: the result has them by path.
        """
        state = flatten(self.returned.state, numbers=True).by_path()
        paths = () if self._tree.layout is None else self._tree.layout.paths
        inside = [path for path in paths if path not in state and _is_below(self._in_tree, path)]
        outside = self._unreturned_outside(state)
        writable = self._writable(inside) if writes else set()

        # Writable state is written in any case, since only another trace could show it to be equal.
        certain = {path for path in writable if self._tree.has_tag(path, STATE)}
        in_doubt = [_Site(_TREE, path) for path in inside if path not in certain]
        unchanged = self._only_rewritten(in_doubt + outside)
        inside = [path for path in inside if _Site(_TREE, path) not in unchanged]
        outside = [site for site in outside if site not in unchanged]

        lost = [path for path in inside if path not in writable]
        _IN_THE_TREE.raise_for([*lost, *self._without_an_array()])
        _IN_AN_ARGUMENT.raise_for([site.path for site in outside if site.tree == _ARGUMENTS])
        _IN_A_BUILT_MODULE.raise_for([site.path for site in outside])
        return {path: self._in_tree[path] for path in inside}

    def _writable(self, paths: Iterable[str]) -> set[str]:
        """Those changed `paths` that are in a module which the loss was given, and are no casts."""
        modules = {
            path
            for path, module in self._tree.nodes(flax.is_nnx).items()
            if module is self._given_modules.get(path)
        }
        return {
            path
            for path in paths
            if path in self._in_tree and _is_below(modules, path) and not self._is_cast_weight(path)
        }

    def _is_cast_weight(self, path: str) -> bool:
        dtypes = {getattr(x, "dtype", None) for x in (self._in_tree[path], self.given.get(path))}
        return self._tree.has_tag(path, TRAINABLE) and len(dtypes) > 1

    def _without_an_array(self) -> list[Row]:
        """The changes in the tree for which it has no array to write to."""
        variables = self._tree.nodes(flax.is_variable)
        rows: list[Row] = []
        for path, new in self._in_tree.items():
            old = self.given.get(path)
            variable = variables.get(first_in(variables, path))
            is_new_variable = old is None and variable is not None
            if type(old) in NUMBERS and (type(new) is not type(old) or new != old):
                rows.append((path, "is a Python number, which is never written: make it an array"))
            elif is_new_variable and not flax.is_intermediate(variable):
                # An intermediate comes from `sow`, and is meant to last for one call only.
                rows.append((path, "is new: make it before the first step"))
        return rows

    def _unreturned_outside(self, state: Mapping[str, Array]) -> list[_Site]:
        """The changes in arguments and in built modules that the loss has not passed on."""
        # A value is passed on if it is returned, put into the tree, or used to build a module.
        destinations = [*jax.tree.leaves(self.returned), *self._in_tree.values(), *self._built_from]
        passed_on = set(map(id, destinations))
        sites = [site for site in self._changes if site.tree != _TREE]
        passed = [site for site in sites if id(self._changes[site]) in passed_on]
        others = [site for site in sites if id(self._changes[site]) not in passed_on]
        # Those that were passed on match first, or their entries in `state` would excuse others.
        in_state = self._matched_in_state(passed + others, state)

        found = []
        for site in others:
            watched = self._watched[site.tree]
            # In an inner transform, weights that NNX has only written back look like changed ones.
            is_inner = watched.trace != self._tree.trace
            may_be_unchanged = is_inner and watched.has_tag(site.path, TRAINABLE)
            if site.path in watched.before and site not in in_state and not may_be_unchanged:
                found.append(site)
        return found

    def _matched_in_state(self, sites: Iterable[_Site], state: Mapping[str, Array]) -> set[_Site]:
        """Those changes in built modules that the returned `state` has an entry for.

        Identity cannot show this, since a value may be cast or averaged on its way into `state`.
        Nor can the whole path, since a built module does not know its place in the tree. So each
        new value in `state` stands for one change whose path ends alike, as `model/bn/mean` does
        for `bn/mean`.
        """
        not_new = set(map(id, self._in_tree.values()))
        for watched in self._watched:
            not_new.update(map(id, watched.before.values()))
        unmatched = [path for path, x in state.items() if id(x) not in not_new]

        matched = set()
        for site in sites:
            if site.tree == _ARGUMENTS:  # The state has no place for an argument's leaves.
                continue
            for path in unmatched:
                if _end_alike(path, site.path):
                    unmatched.remove(path)
                    matched.add(site)
                    break
        return matched

    def _only_rewritten(self, sites: Iterable[_Site]) -> set[_Site]:
        """Those of `sites` that only got their own value back, as they do from `nnx.remat`.

        Such a value is a new object, so the loss is traced again, and the jaxpr compared.
        """
        candidates = [site for site in sites if self._is_comparable(site)]
        if not candidates:
            return set()
        compared: list[_Site] = []

        def olds_and_news(buffers: Buffers) -> list[object]:
            again = WatchedCall(self._fn, self._structure, buffers, self._args, self._kw)
            compared.extend(filter(again._is_comparable, candidates))
            olds = [again._old(site) for site in compared]
            news = [again._changes[site] for site in compared]
            return olds + news

        aliases = find_aliases(jax.make_jaxpr(olds_and_news)(self._buffers).jaxpr)
        olds = aliases[: len(compared)]
        news = aliases[len(compared) :]
        return {site for site, old, new in zip(compared, olds, news, strict=True) if old is new}

    def _old(self, site: _Site) -> object:
        return self._watched[site.tree].before.get(site.path)

    def _is_comparable(self, site: _Site) -> bool:
        """Whether `site` has an old and a new array, and they are not from a trace that ended."""
        if site not in self._changes or self._watched[site.tree].trace != self._tree.trace:
            return False
        return isinstance(self._old(site), ARRAYS) and isinstance(self._changes[site], ARRAYS)


def _copy_modules(
    args: Sequence[object], kw: Mapping[str, object]
) -> tuple[Sequence[object], Mapping[str, object], dict[str, object]]:
    """Copy the arguments' NNX modules into this trace, where Flax lets them be changed.

    It returns the new arguments, and the modules in them under the names that errors use.
    """
    is_nnx_imported = bool(flax.nnx_class("Pytree"))
    if not is_nnx_imported or not nodes_by_path((args, kw), flax.is_nnx):
        return args, kw, {}
    args, kw = jax.tree.map(lambda x: x, (args, kw))
    # The first argument of a loss is the tree or the scope.
    named = {f"argument {n}": x for n, x in enumerate(args, start=2)}
    return args, kw, nodes_by_path({**named, **kw}, flax.is_nnx)


def _is_below(scopes: Container[str], path: str) -> bool:
    """Whether `path` is one of `scopes`, or below one. The empty path is the root."""
    return "" in scopes or bool(first_in(scopes, path))


def _end_alike(a: str, b: str) -> bool:
    """Whether one path is the last segments of the other."""
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")
