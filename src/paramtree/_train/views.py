"""What a transformation sees of the parameters, as `view=` says."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import jax
import optax

from paramtree._base.arrays import Array, PyTree
from paramtree._base.dtypes import is_floating, standard_promotion
from paramtree._base.errors import ArgumentError, ParamtreeError
from paramtree._base.paths import first_in
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Layout
from paramtree._layout.tags import TRAINABLE
from paramtree._train.fields import find_fields
from paramtree._tree import flax
from paramtree._tree.flatten import flatten
from paramtree._tree.keys import ROOT, Keys
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import OptaxState, Paths, has_mask
from paramtree._tree.origins import as_plain_tree, origins_in
from paramtree._tree.params import params_of, tree_of
from paramtree._tree.structure import BLANK, Structure, structure_of
from paramtree.optim._transforms import Transform, shown_scope

_SEES = {
    "params": "a Params of its rule's leaves, whose keys are whole paths. If its masks, labels or "
    'value_fn were written for the tree itself, pass view="tree" to the Optimizer.',
    "tree": "the whole tree, with optax.MaskedNode for the arrays outside its rule and None for "
    "other leaves. It sees a Packed as Params.",
    None: "what plain optax would: nnx.state(model, nnx.Param), Linen's variables['params'], or "
    "else the tree, with optax.MaskedNode outside its rule. If it was written for Params, pass "
    'view="params" to the Optimizer, and if for the whole tree, view="tree".',
}
_PACKED = (
    "Optimizer: this transformation has a mask or labels, or fails on Params, and a Packed cannot "
    "show it the nodes of the tree that it came from.\nUse selectors, as in "
    "pt.optim.adamw(..., mask='**/weight') or a rule table, or train the tree unpacked. If it goes "
    'only by shapes, as Muon does, or was written for Params, pass view="params".'
)
_BY_POSITION = (
    "Optimizer: this transformation has a mask or labels, and keeps state by the order of the "
    'leaves, as optax.flatten does.\nSay which tree it sees: view="tree" for the tree itself, or '
    'view="params" for Params, in whose order a state from version 0.2.0 is.'
)


@dataclass(frozen=True, eq=False)
class View:
    """The tree in which a transformation is shown the parameters.

    Whatever it is shown, its state is stored under the parameters' whole paths.

    Attributes:
        name: The `view=` that this stands for.
        structure: That of the tree. With `None` it is a `Params` of the rule's leaves.
        scope: The one key of `structure`, if only what is under that is shown.
        settings: The Python floats that are shown as `None`, even if `jit` has made them arrays.
        keeps_params: Whether the fields of the state are stored as `Params`.
        refusal: Why this view cannot serve a mask, if it cannot.
    """

    name: str | None = "params"
    structure: Structure | None = None
    scope: str = ""
    settings: Paths = ()
    keeps_params: bool = False
    refusal: str = ""

    def show(self, own: Source) -> PyTree:
        """Build what a transformation gets for the leaves of its rule."""
        if self.structure is None:
            return tree_of(own.layout, own.buffers)
        found: dict[str, Array | None] = dict.fromkeys(self.settings)
        found.update(zip(own.layout.paths, own.buffers, strict=True))
        leaves = [found.get(path, optax.MaskedNode()) for path in self.structure.layout.paths]
        return self._within_scope(self.structure.fill_leaves(leaves))

    def complete(self, *sources: Source) -> PyTree:
        """Build the tree for an objective, with every leaf."""
        assert self.structure is not None
        return self._within_scope(self.structure.fill(regroup(self.structure.layout, *sources)))

    def _within_scope(self, tree: PyTree) -> PyTree:
        return tree[self.scope] if self.scope else tree

    def read(self, tree: PyTree) -> Source:
        """Take the arrays out of what `show` gave, or out of a tree like it."""
        if self.scope and not is_node(tree):
            tree = {self.scope: tree}
        return from_optax_tree(tree)

    def keep(self, tx: Transform, layout: Layout, state: OptaxState, tree: PyTree) -> OptaxState:
        """Convert the `state` of `tx` for `tree`, so that its fields have whole paths."""
        if not self.scope and not self.keeps_params:
            return state
        if self.scope == ROOT:
            # The parameters are one bare array. Store the state that a dict of it would get.
            with suppress(Exception):  # A transformation may work on nothing but an array.
                like = jax.tree.structure(jax.eval_shape(tx.init, {ROOT: tree}))
                return jax.tree.unflatten(like, jax.tree.leaves(state))
            return state
        fields = set(find_fields(tx, state, self.shown))

        def convert(keys: Keys, x: PyTree) -> PyTree:
            if keys not in fields or is_node(x):
                return x
            field = {self.scope: x} if self.scope else x
            if not self.keeps_params:
                return field
            found, leaves = flatten(field).source
            tags = (layout.tags[layout.index[first_in(layout.index, path)]] for path in found.paths)
            return params_of(Layout(found.paths, tags), leaves)

        return jax.tree.map_with_path(
            convert, state, is_leaf=lambda keys, _: keys in fields, is_leaf_takes_path=True
        )

    @cached_property
    def shown(self) -> Structure:
        """The structure of what `show` gives for a rule of all leaves."""
        assert self.structure is not None
        layout = self.structure.layout
        return structure_of(self.show(Source(layout, [BLANK] * len(layout.paths))))

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Run someone else's transformation, and add to any error a note on what it saw."""
        token = shown_scope.set(self.scope)
        try:
            with standard_promotion():
                yield
        except Exception as error:
            if self is not BUFFERS and not isinstance(error, ParamtreeError):
                error.add_note(f"The transformation sees {_SEES[self.name]}")
            raise
        finally:
            shown_scope.reset(token)


PARAMS = View()
BUFFERS = View()  # For elementwise transformations, which see a `Packed` as it is.


def make_view(
    name: str | None, structure: Structure, paths: Sequence[str], settings: Paths
) -> View:
    """Make the view `name` of a tree, in which the optimizer may train `paths`."""
    if name == "tree":
        return View(name, structure, settings=settings)
    if name == "params" or (structure.is_flat and not structure.layout.origin):
        return PARAMS
    layout = structure.layout
    trainable = [p for p, tags in zip(layout.paths, layout.tags, strict=True) if TRAINABLE in tags]
    tree = as_plain_tree(structure, [*trainable, *paths])
    refusal = _PACKED if any(origins_in(tree)) else ""
    if is_node(tree):
        return View(refusal=refusal)
    scope = ""
    if structure.kind is None:
        scope = ROOT
        tree = {scope: tree}
    elif _has_collections(tree) and all(path.startswith(f"{flax.PARAMS}/") for path in paths):
        scope = flax.PARAMS
        tree = {scope: tree[scope]}
    return View(name, structure_of(tree), scope, settings, structure.is_flat, refusal)


def _has_collections(tree: PyTree) -> bool:
    """Whether `tree` is like Linen's variables, with something beside `params`."""
    is_mapping = isinstance(tree, Mapping) and not flax.is_nnx(tree)
    return is_mapping and flax.PARAMS in tree and len(tree) > 1


def fit_view(view: View, tx: Transform, leaves: Source) -> tuple[View, OptaxState]:
    """Settle what `tx` sees of `leaves`, and find the shapes of its state for that."""
    tree = view.show(leaves)
    try:
        with view.showing():
            state = jax.eval_shape(tx.init, tree)
    except Exception as error:
        if view.refusal and not isinstance(error, ParamtreeError):
            raise ArgumentError(view.refusal) from error
        raise
    if view.refusal and has_mask(state):
        raise ArgumentError(view.refusal)
    is_reordered = list(map(id, jax.tree.leaves(tree))) != list(map(id, leaves.buffers))
    if view.name is None and is_reordered and _is_by_position(tx, state, view.shown, leaves):
        # No path shows the order in such a state, so it has to be the same for any kind of tree.
        return fit_view(View(refusal=_BY_POSITION), tx, leaves)
    return view, state


def _is_by_position(tx: Transform, state: OptaxState, shown: Structure, leaves: Source) -> bool:
    """Whether `state` has, outside its fields, a number for each element of `leaves`."""
    fields = set(find_fields(tx, state, shown))
    parts = jax.tree.leaves_with_path(
        state, lambda keys, _: keys in fields, is_leaf_takes_path=True
    )
    others = [x for keys, x in parts if keys not in fields]
    held = sum(x.size for x in others if x.ndim and is_floating(x.dtype))
    return bool(held >= sum(x.size for x in leaves.buffers))


def from_optax_tree(tree: PyTree) -> Source:
    """The arrays of a tree that may have `optax.MaskedNode` in the place of some."""
    layout, buffers = flatten(tree).source
    kept = bytes(not isinstance(x, optax.MaskedNode) for x in buffers)
    if 0 not in kept:
        return Source(layout, buffers)
    return Source(layout.subset(kept), list(compress(buffers, kept)))
