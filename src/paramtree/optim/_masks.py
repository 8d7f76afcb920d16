"""The masks of weight decay: selectors, trees of bools, and optax's functions."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from paramtree._base.arrays import PyTree, Scalar, increment
from paramtree._base.errors import ArgumentError, SelectorError
from paramtree._base.messages import shorten, some
from paramtree._exec.regroup import regroup
from paramtree._layout.pairing import check_pair
from paramtree._layout.selector_log import resolve_and_log
from paramtree._layout.selectors import is_optional, is_selector, match
from paramtree._tree.flatten import flatten
from paramtree._tree.flax import PARAMS
from paramtree._tree.optax_state import OptaxState
from paramtree._tree.params import tree_of
from paramtree.optim._transforms import shown_scope


def is_function(mask: Any) -> bool:
    """Whether `mask` is optax's function of the tree, which needs a leaf for each parameter."""
    is_tree = not all(map(callable, jax.tree.leaves(mask)))  # A module of bools is callable too.
    is_callable = callable(mask) and not isinstance(mask, type)
    return isinstance(mask, partial) or (is_callable and not is_tree)


def weight_decay_within(weight_decay: Scalar, mask: Any) -> Any:
    """`optax.add_decayed_weights`, for any kind of mask."""
    decay = _decay(weight_decay)
    if mask is None:
        return decay
    if is_function(mask):
        return optax.masked(decay, _of_the_tree(mask))
    return optax.masked(decay, mask) if isinstance(mask, bool) else _masked(decay, mask)


def _decay(weight_decay: Scalar) -> Any:
    tx = optax.add_decayed_weights(weight_decay)

    def scheduled(updates: PyTree, state: OptaxState, params: PyTree = None) -> Any:
        # optax 0.2.6 never advances this count, and its schedule stays at step 0.
        return tx.update(updates, state, params)[0], state._replace(count=increment(state.count))

    return optax.GradientTransformation(tx.init, scheduled) if callable(weight_decay) else tx


def _of_the_tree(mask: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function that is optax's kind of mask, checked not to be meant for a path."""
    remedy = (
        "A bare function gets the whole tree, and returns a tree of bools. For a function of the "
        "path, pass mask=pt.match(function)."
    )

    def checked(tree: PyTree) -> Any:
        try:
            answer = mask(tree)
        except Exception as error:
            error.add_note(f"In adamw's mask=. {remedy}")
            raise
        if isinstance(answer, (bool, np.bool_)):
            by_path = set()
            with suppress(Exception):  # Then it is no function of a path.
                by_path = {bool(mask(path)) for path in flatten(tree).layout.paths}
            if by_path - {bool(answer)}:
                raise SelectorError(
                    f"adamw: mask= gives {answer} for all leaves at once.\n{remedy}"
                )
        return answer

    return checked


def _masked(inner: Any, mask: Any) -> Any:
    """Run `inner` on the leaves of `mask`, which in a `Packed` may be parts of buffers."""
    # A module of bools is callable, and would pass for a function of the path.
    has_only_selectors = all(map(is_selector, jax.tree.leaves(mask)))
    selector = match(mask) if has_only_selectors and is_selector(mask) else None

    def part_of(tree: PyTree) -> Any:
        flat, scope = flatten(tree), shown_scope.get()
        whole = flatten({scope: tree}) if scope else flat
        if selector is not None:
            chosen = resolve_and_log(whole.layout, selector, "adamw: mask=")
            if 1 not in chosen and not is_optional(selector):
                raise SelectorError(
                    f"adamw: mask={shorten(repr(mask))} selects none of its rule's leaves "
                    f"({some(whole.layout.paths)}), so nothing would decay.\n"
                    "To allow this, pass pt.match(..., optional=True). Otherwise select by path, "
                    "like '**/w', or add the tag to Params with p.tag(where, tag): leaves from "
                    "other programs and their files have only 'trainable' and 'state'."
                )
        else:
            flags = flatten(mask, numbers=True)
            if not any(path in flags.layout.index for path in whole.layout.paths) and all(
                path.startswith(f"{PARAMS}/") for path in whole.layout.paths
            ):  # It was written for Linen's `variables["params"]`.
                flags = flatten({PARAMS: mask}, numbers=True)
            sides = ("params", whole.types_by_path()), ("mask", flags.types_by_path())
            remedy = "A mask tree needs a bool for each parameter. A selector is simpler."
            check_pair("adamw", *sides, remedy, fits=lambda a, b: b[0] == (), allow_extra=True)
            chosen = bytes(bool(flags.buffers[flags.layout.index[p]]) for p in whole.layout.paths)
        layout = flat.layout.subset(chosen)
        return tree_of(layout, regroup(layout, flat.source))

    def update(updates: PyTree, state: OptaxState, params: PyTree = None) -> Any:
        if params is None:
            raise ArgumentError(
                "adamw decays the parameters, so pass them: tx.update(grads, state, params)."
            )
        flat, decayed = flatten(updates), part_of(params)
        part = flatten(decayed)
        selected = part.rebuild(regroup(part.layout, flat.source))
        selected, state = inner.update(selected, state, decayed)
        return flat.rebuild(regroup(flat.layout, flatten(selected).source, flat.source)), state

    return optax.GradientTransformation(lambda params: inner.init(part_of(params)), update)
