"""The first `TrainState`, laid out as every later one will be."""

from functools import lru_cache
from itertools import compress
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from paramtree._base.axes import constrain, counter, explicit_sharding, explicit_spec
from paramtree._base.errors import PlacementError
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.shardings import home_of, on_one_mesh, put
from paramtree._base.tracing import tracing
from paramtree._exec.dispatch import fresh
from paramtree._layout.layout import Buffers
from paramtree._train.recipe import Recipe
from paramtree._train.state import OptState, TrainState
from paramtree._tree.flat import Flat
from paramtree.sharding._follow import Leaders, follow, leaders
from paramtree.sharding._placement import Placement, is_split


class Starter:
    """Compiles `recipe.init` once for each layout of the state."""

    def __init__(self, recipe: Recipe) -> None:
        self._program = lru_cache(8)(
            lambda treedef, shardings: jax.jit(
                recipe.init,
                static_argnums=1,
                out_shardings=None if treedef is None else treedef.unflatten(shardings),
                keep_unused=True,  # Zeros then land on the parameters' device.
            )
        )

    def __call__(self, flat: Flat, placement: Placement | None) -> TrainState[Any]:
        buffers = fresh(flat.buffers if tracing() else _on_one_mesh(flat, placement))
        table, apart = _leaders(flat.holding(buffers), placement)
        plain = self._program(None, None)
        state: OptState
        if not table:
            state = plain(buffers, apart)
        else:
            out = follow(plain.eval_shape(buffers, apart), table, next(iter(table.values()))[1])
            if tracing():
                state = jax.tree.map(constrain, plain(buffers, apart), out)
            else:
                shardings, treedef = jax.tree.flatten(out)
                state = self._program(treedef, tuple(shardings))(buffers, apart)
        return TrainState(flat.rebuild(buffers), state, counter(0, buffers))


def _on_one_mesh(flat: Flat, placement: Placement | None) -> Buffers:
    """The parameters, with those that are on a single device replicated where the others are."""
    meshes = [x.sharding.mesh for x in flat.buffers if isinstance(x.sharding, NamedSharding)]
    meshes = meshes if placement is None else [placement.mesh]
    buffers = flat.buffers
    if meshes:
        whole = NamedSharding(meshes[0], PartitionSpec())
        buffers = tuple(
            x if isinstance(x.sharding, NamedSharding) else put(x, whole) for x in buffers
        )
    fixed = [
        (n, x.sharding)
        for n, x in zip(flat.layout.buffer_names, buffers, strict=True)
        if x.committed
    ]
    home = meshes[0] if meshes else home_of(fixed[0][1]) if fixed else None
    rows: list[Row] = [(n, f"is on {shorten(home_of(s))}") for n, s in fixed if home_of(s) != home]
    if rows:
        headline = f"Optimizer: one step runs on one set of devices, here {shorten(home)}."
        raise PlacementError(
            listing(headline, rows, "Bring the tree together with pt.sharding.place.")
        )
    return tuple(x if x.committed or not fixed else jax.device_put(x, fixed[0][1]) for x in buffers)


def _leaders(flat: Flat, placement: Placement | None) -> tuple[Leaders, frozenset[str]]:
    """The layouts for the state to follow, if any, and the paths whose state is split."""
    layout = flat.layout
    if placement is not None:
        shapes = [shape for shape, _ in flat.describe()]
        found = placement._of_paths(layout, shapes)
        table: Leaders = dict(zip(layout.paths, zip(shapes, found, strict=True), strict=True))
        return table, frozenset(compress(layout.paths, map(is_split, found)))
    shardings: Any
    if tracing():
        whole = explicit_sharding((), *flat.buffers)
        specs = map(explicit_spec, flat.buffers)
        shardings = whole and [whole.update(spec=PartitionSpec(*spec)) for spec in specs]
    else:
        shardings = on_one_mesh([x.sharding for x in flat.buffers])
    return leaders(*flat.source, shardings) if shardings else {}, frozenset()
