"""Pytrees that keep parameters beside other state, as the rest of the package sees them."""

from collections.abc import Callable
from typing import Self

import jax

from paramtree._base.arrays import Array, PyTree, shape_of
from paramtree._base.errors import ArgumentError


class Holder:
    """A pytree that keeps parameters beside state that follows them, as `TrainState` does.

    Placement rules name the parameters' own paths, and reach the rest through these methods.
    """

    def _parameters(self) -> PyTree:
        raise NotImplementedError

    def _map(
        self, on_parameters: Callable[[PyTree], PyTree], on_rest: Callable[[PyTree], PyTree]
    ) -> Self:
        """Apply `on_parameters` to the parameters, and `on_rest` to each other part."""
        raise NotImplementedError


def check_not_stacked(counter: Array, what: str, noun: str, name: str) -> None:
    """Raise if a holder's `counter` shows that it is a stack of holders."""
    if shape := shape_of(counter):
        raise ArgumentError(
            f"{what} takes one {noun}, and this is a population, with a {name} of shape {shape}. "
            "Call it under jax.vmap."
        )


def is_holder(x: object) -> bool:
    return isinstance(x, Holder)


def has_holders(tree: PyTree) -> bool:
    kinds = set(map(type, jax.tree.leaves(tree, is_holder)))
    return any(issubclass(kind, Holder) for kind in kinds)


def parameters_of(tree: PyTree) -> PyTree:
    """Replace each `Holder` in `tree` with its parameters."""
    return jax.tree.map(lambda x: x._parameters() if is_holder(x) else x, tree, is_leaf=is_holder)
