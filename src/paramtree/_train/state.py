"""What training carries from step to step. The field names are paths in saved files."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Generic, Self, TypeVar

import jax
from jax.tree_util import PyTreeDef

from paramtree._base.arrays import Array, PyTree
from paramtree._base.public import Public
from paramtree._exec.flat import AnyFlat, Builder, Flat
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout, layout_of_names
from paramtree._tree.export import register_export
from paramtree._tree.holder import Holder, check_not_stacked
from paramtree._tree.keys import key_path
from paramtree._tree.optax_state import OptaxState

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainState(Holder, Generic[T], metaclass=Public):
    """Parameters with their optimizer state. It is a pytree, and `Optimizer.init` makes it.

    Attributes:
        params: The only copy of the parameters. To change them, use `replace`.
        opt_state: optax's state for each rule in `.rules`, the rounding residual of 16-bit
            parameters in `.residual`, and under `loss_scale=True` the scale in `.loss_scale.value`.
        step: The number of steps so far, skipped ones included.
    """

    __slots__ = ("_flattened",)  # See `unflatten_state`.

    params: T
    opt_state: OptaxState
    step: jax.Array

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.params, self.opt_state, self.step)

    def replace(self, **changes: PyTree) -> Self:
        """This state with some of its fields replaced."""
        return dataclasses.replace(self, **changes)

    def _parameters(self) -> T:
        return self.params

    def _map(
        self, on_parameters: Callable[[PyTree], PyTree], on_rest: Callable[[PyTree], PyTree]
    ) -> Self:
        return type(self)(on_parameters(self.params), on_rest(self.opt_state), on_rest(self.step))


register_export(TrainState)


class StateLeaves(Flat["StateLeaves"]):
    """The leaves of `(opt_state, step)` by position, as a job takes and gives them."""

    __slots__ = ()
    builder: "StateStructure"


@dataclasses.dataclass(frozen=True, eq=False)
class StateStructure(Builder[StateLeaves]):
    """That of `(opt_state, step)`. Equal ones are one object, and so a cheap cache key."""

    treedef: PyTreeDef
    layout: Layout  # Its paths serve only in errors.

    def build(self, buffers: Buffers, like: AnyFlat | None) -> StateLeaves:
        return StateLeaves(self.layout, buffers, self, like)


@lru_cache(CACHE_SIZE)
def _structure(treedef: PyTreeDef) -> StateStructure:
    opt_state, step = treedef.unflatten(range(treedef.num_leaves))
    names = [f"opt_state {key_path(keys)}" for keys, _ in jax.tree.leaves_with_path(opt_state)]
    return StateStructure(treedef, layout_of_names(names if step is None else [*names, "step"]))


def check_one_state(step: Array | None, what: str) -> None:
    if step is not None:
        check_not_stacked(step, what, "state", "step")


def flatten_state(state: TrainState[T]) -> StateLeaves:
    known: StateLeaves | None = getattr(state, "_flattened", None)
    if known is not None:
        return known
    leaves, treedef = jax.tree_util.tree_flatten((state.opt_state, state.step))
    return _structure(treedef).build(tuple(leaves), None)


def unflatten_state(params: T, rest: StateLeaves, immutable: bool) -> TrainState[T]:
    """A step's result. `immutable` says that `rest` has no dict or list that a user could edit."""
    opt_state, step = rest.builder.treedef.unflatten(rest.buffers)
    state = TrainState(params, opt_state, step)
    if immutable:
        # Flattening it and reading its shardings again would take a tenth of a small step.
        object.__setattr__(state, "_flattened", rest)
    return state
