"""The masks of weight decay: selectors, trees of bools, and optax's functions."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import jax
import numpy as np
import optax

from paramtree._base.arrays import PyTree, increment
from paramtree._base.errors import ArgumentError, SelectorError
from paramtree._base.messages import shorten, some
from paramtree._exec.flat import AnyFlat
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask
from paramtree._layout.pairing import check_pair
from paramtree._layout.selector_log import resolve_and_log
from paramtree._layout.selectors import Where, is_optional, is_selector, match
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import PARAMS
from paramtree._tree.optax_state import OptaxState
from paramtree._tree.params import Packed, Params, tree_of
from paramtree.optim._transforms import Hyperparameter, Transform, shown_scope


def is_function(mask: object) -> bool:
    """Whether `mask` is optax's function of the tree, which needs a leaf for each parameter."""
    is_tree = not all(map(callable, jax.tree.leaves(mask)))  # A module of bools is callable too.
    is_callable = callable(mask) and not isinstance(mask, type)
    return isinstance(mask, partial) or (is_callable and not is_tree)


def weight_decay_within(weight_decay: Hyperparameter, mask: PyTree) -> optax.GradientTransformation:
    """`optax.add_decayed_weights`, for any kind of mask."""
    decay = _decay(weight_decay)
    if mask is None:
        return decay
    if is_function(mask):
        return optax.masked(decay, _of_the_tree(mask))
    if isinstance(mask, bool):
        return optax.masked(decay, mask)
    return _masked(decay, mask)


def _decay(weight_decay: Hyperparameter) -> optax.GradientTransformation:
    tx = optax.add_decayed_weights(weight_decay)
    if not callable(weight_decay):
        return tx

    def update(
        updates: PyTree, state: OptaxState, params: PyTree = None
    ) -> tuple[PyTree, OptaxState]:
        decayed, _ = tx.update(updates, state, params)
        # optax 0.2.6 never advances this count, so its schedule would stay at step 0.
        return decayed, state._replace(count=increment(state.count))

    return optax.GradientTransformation(tx.init, update)


def _of_the_tree(mask: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """Wrap optax's kind of mask, so that it raises if it was meant as a function of the path."""
    remedy = (
        "A bare function gets the whole tree, and returns a tree of bools. For a function of the "
        "path, pass mask=pt.match(function)."
    )

    def checked(tree: PyTree) -> PyTree:
        try:
            answer = mask(tree)
        except Exception as error:
            error.add_note(f"In adamw's mask=. {remedy}")
            raise
        if isinstance(answer, (bool, np.bool_)):
            by_path = set()
            with suppress(Exception):  # If it fails on a path, it is no function of one.
                by_path = {bool(mask(path)) for path in flatten(tree).layout.paths}
            if by_path - {bool(answer)}:
                raise SelectorError(
                    f"adamw: mask= gives {answer} for all leaves at once.\n{remedy}"
                )
        return answer

    return checked


def _masked(inner: Transform, mask: PyTree) -> optax.GradientTransformation:
    """Run `inner` on the leaves of `mask`, which in a `Packed` may be parts of buffers."""
    # A module of bools is callable, and would pass for a function of the path but for its leaves.
    is_a_selector = is_selector(mask) and all(map(is_selector, jax.tree.leaves(mask)))
    if is_a_selector:
        match(mask)  # A class is refused here, where the user has passed it.

    def part_of(tree: PyTree) -> Params | Packed:
        flat = flatten(tree)
        scope = shown_scope.get()
        whole = flatten({scope: tree}) if scope else flat
        chosen = _by_selector(whole.layout, mask) if is_a_selector else _by_tree(whole, mask)
        layout = flat.layout.subset(chosen)
        return tree_of(layout, regroup(layout, flat.source))

    def update(
        updates: PyTree, state: OptaxState, params: PyTree = None
    ) -> tuple[PyTree, OptaxState]:
        if params is None:
            raise ArgumentError(
                "adamw decays the parameters, so pass them: tx.update(grads, state, params)."
            )
        flat = flatten(updates)
        decayed = part_of(params)
        part = flatten(decayed)
        selected = part.rebuild(regroup(part.layout, flat.source))
        selected, state = inner.update(selected, state, decayed)
        return flat.rebuild(regroup(flat.layout, flatten(selected).source, flat.source)), state

    return optax.GradientTransformation(lambda params: inner.init(part_of(params)), update)


def _by_selector(layout: Layout, mask: Where) -> Mask:
    selector = match(mask)
    chosen = resolve_and_log(layout, selector, "adamw: mask=")
    if 1 not in chosen and not is_optional(selector):
        raise SelectorError(
            f"adamw: mask={shorten(repr(mask))} selects none of its rule's leaves "
            f"({some(layout.paths)}), so nothing would decay.\n"
            "To allow this, pass pt.match(..., optional=True). Otherwise select by path, "
            "like '**/w', or add the tag to Params with p.tag(where, tag): leaves from "
            "other programs and their files have only 'trainable' and 'state'."
        )
    return chosen


def _by_tree(params: AnyFlat, mask: PyTree) -> Mask:
    paths = params.layout.paths
    flags = flatten(mask, numbers=True)
    is_in_linen = all(path.startswith(f"{PARAMS}/") for path in paths)
    if is_in_linen and flags.layout.index.keys().isdisjoint(paths):
        flags = flatten({PARAMS: mask}, numbers=True)  # It was written for `variables["params"]`.
    check_pair(
        "adamw",
        ("params", params.types_by_path()),
        ("mask", flags.types_by_path()),
        "A mask tree needs a bool for each parameter. A selector is simpler.",
        fits=lambda leaf, flag: flag.shape == (),
        allow_extra=True,
    )
    return bytes(bool(flags.buffers[flags.layout.index[path]]) for path in paths)
