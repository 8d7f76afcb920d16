"""From a tree to an optimizer's rules for it, and from those to its step on given gradients."""

from collections.abc import Hashable
from functools import lru_cache
from typing import TypeVar

from paramtree._base.arrays import ARRAYS, PyTree
from paramtree._exec.flat import AnyFlat
from paramtree._exec.program import Scalars
from paramtree._layout.selectors import holds_function
from paramtree._train.resolving import make_resolver
from paramtree._train.rules import TREES, OptimizerArguments, ResolvedRules
from paramtree._train.state import TrainState, flatten_state, unflatten_state
from paramtree._train.step.compiled import compile_gradient_step
from paramtree._tree.direct import NeedsJob
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import Paths, settings_of
from paramtree._tree.static_args import check_integers, split_static
from paramtree._tree.structure import structure_of
from paramtree.optim._keywords import OBJECTIVES
from paramtree.optim._transforms import Keywords

T = TypeVar("T")


class Stepper:
    """Keeps what one optimizer has worked out for each tree."""

    def __init__(self, arguments: OptimizerArguments) -> None:
        self._shows_tree = arguments.shows_tree
        self._resolver = make_resolver(arguments)
        self._compiled = lru_cache(TREES)(compile_gradient_step)

    def resolve(self, params: PyTree, flat: AnyFlat, settings: Paths) -> ResolvedRules:
        """The rules for `params`, of which `flat` is the flattening."""
        structure = structure_of(params, flat).without_settings() if self._shows_tree else None
        return self._resolver(flat.layout, structure, settings)

    def step(
        self, state: TrainState[T], grads: PyTree, keywords: Keywords, donate: bool
    ) -> TrainState[T]:
        params = flatten(state.params)
        leaves = flatten_state(state)
        gradient = flatten(grads)
        resolved = self.resolve(state.params, params, settings_of(state.opt_state))
        read = [gradient]
        whole = traced = rest = None
        if keywords:
            traced, rest = split_static(keywords, is_traced)
            check_integers(keywords, traced)
            if self._shows_tree and not keywords.keys().isdisjoint(OBJECTIVES):
                whole = structure_of(state.params, params)  # An objective takes every leaf.
                read.append(params)
        step = self._compiled(resolved, leaves.builder, gradient.layout, whole)
        new, leaves, _ = step(params, leaves, read, traced, rest, donate)
        return unflatten_state(new, leaves, resolved.has_immutable_state)

    def direct_step(
        self, state: TrainState[T], grads: PyTree, scalars: Scalars, static: Hashable
    ) -> TrainState[T]:
        """`step`, as the function of a `DirectCall`."""
        resolved = self.resolve(state.params, flatten(state.params), settings_of(state.opt_state))
        arguments = resolved.arguments
        # A job would leave frozen leaves alone, ask selector functions on each call, and run users'
        # code outside the transfer guards.
        selectors = (arguments.within, *arguments.selectors, *arguments.bounded)
        if 0 in resolved.mask or holds_function(selectors) or not resolved.is_ours:
            raise NeedsJob
        new = self.step(state, grads, {}, False)
        step = self._compiled(resolved, flatten_state(state).builder, flatten(grads).layout, None)
        if step.asks_functions:
            raise NeedsJob
        return new


def is_traced(x: object) -> bool:
    """Whether a leaf of the user's arguments goes into the program. Others pick the program."""
    return isinstance(x, (*ARRAYS, int, float, complex)) and not isinstance(x, bool)
