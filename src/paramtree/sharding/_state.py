"""Optimizer state goes where its parameter goes."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.sharding import Sharding

from paramtree._base.arrays import Array, PyTree, Shape, shape_of
from paramtree._base.shardings import Shardings, replicated, with_leading
from paramtree._layout.layout import Layout
from paramtree._tree.state_guesses import guess_table
from paramtree._tree.state_table import OPT_STATE, StateTable, flatten_opt_state
from paramtree._tree.structure import Structure


class Placed(NamedTuple):
    shape: Shape
    sharding: Sharding


ShardingTable = dict[str, Placed]


def sharding_table(layout: Layout, buffers: Sequence[Array], shardings: Shardings) -> ShardingTable:
    """The shape and the sharding of each buffer, under the path of its first member."""
    rows = zip(layout.groups, buffers, shardings, strict=True)
    return {layout.paths[group[0]]: Placed(shape_of(x), sharding) for group, x, sharding in rows}


def shard_like_params(
    state: PyTree, structure: Structure, params: ShardingTable, anywhere: Sharding
) -> PyTree:
    """`state_shardings`, for a state that comes without its transformations."""
    return state_shardings(state, guess_table(state, structure), params, anywhere)


def state_shardings(
    state: PyTree, table: StateTable, params: ShardingTable, anywhere: Sharding
) -> PyTree:
    """`state` with a sharding for each array: its parameter's if the shapes fit, or else whole."""
    flat = flatten_opt_state(state)
    whole = replicated(anywhere)
    shardings = []
    for group, x in zip(flat.layout.groups, flat.buffers, strict=True):
        placed = params.get(table.entries[flat.layout.paths[group[0]]].parameter)
        shardings.append(whole if placed is None else _follow(shape_of(x), placed))
    return flat.rebuild(shardings)[OPT_STATE]


def _follow(shape: Shape, parameter: Placed) -> Sharding:
    """An array may have more leading axes than its parameter, as the history of L-BFGS does."""
    lead = len(shape) - len(parameter.shape)
    if lead >= 0 and shape[lead:] == parameter.shape:
        return with_leading(parameter.sharding, lead)
    return replicated(parameter.sharding)
