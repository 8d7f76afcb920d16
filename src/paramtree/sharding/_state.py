"""Optimizer state goes where its parameter goes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from paramtree._base.arrays import Array, Shape, shape_of
from paramtree._base.paths import first_in
from paramtree._base.shardings import replicated, with_leading
from paramtree._layout.layout import Layout
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import is_field, parts_of
from paramtree._tree.structure import Structure

ShardingTable = dict[str, tuple[Shape, Sharding]]


def sharding_table(
    layout: Layout, buffers: Sequence[Array], shardings: Sequence[Sharding]
) -> ShardingTable:
    """The shape and the sharding of each buffer, under the path of its first member."""
    rows = zip(layout.groups, buffers, shardings, strict=True)
    return {layout.paths[group[0]]: (shape_of(x), sharding) for group, x, sharding in rows}


def shard_like_params(
    state: Any, structure: Structure | None, table: ShardingTable, anywhere: Sharding
) -> Any:
    """Shardings for `state`: its parameter's for an array of that path and shape, else whole."""
    whole = replicated(anywhere)

    def shardings_of(keys: Any, node: Any) -> Any:
        if not is_field(structure, keys, node):
            return jax.tree.map(lambda _: whole, node)
        flat, children = flatten(node), []
        for group, child in zip(flat.layout.groups, flat.buffers, strict=True):
            shape, sharding = table.get(first_in(table, flat.layout.paths[group[0]]), ((), whole))
            leaves, treedef = jax.tree.flatten(child)
            found = [_like(shape_of(x), shape, sharding) for x in leaves]
            children.append(jax.tree.unflatten(treedef, found))
        return flat.rebuild(children)

    parts, treedef = parts_of(state, structure)
    return treedef.unflatten(shardings_of(*part) for part in parts)


def _like(state_shape: Shape, shape: Shape, sharding: Sharding) -> Sharding:
    """An array may have more leading axes than its parameter, as the history of L-BFGS does."""
    lead = len(state_shape) - len(shape)
    fits = state_shape[max(lead, 0) :] == shape
    return with_leading(sharding, lead) if fits else replicated(sharding)
