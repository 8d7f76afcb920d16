"""`Optimizer.init`: the first `TrainState`, sharded as every later one will be."""

from functools import lru_cache
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from paramtree._base.arrays import to_strong
from paramtree._base.axes import constrain, explicit_sharding, explicit_spec, make_counter
from paramtree._base.devices import put
from paramtree._base.dtypes import is_floating, widen
from paramtree._base.errors import ArgumentTypeError, PlacementError
from paramtree._base.mapped import varies_over, vary
from paramtree._base.messages import listing, shorten
from paramtree._base.offload import is_offloaded, not_offloaded, to_device_memory
from paramtree._base.paths import scopes
from paramtree._base.shardings import home_of, out_shardings
from paramtree._base.tracing import tracing
from paramtree._exec.copying import copy_buffers
from paramtree._exec.flat import AnyFlat
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import types_by_path
from paramtree._train.loss_scale import first_scale
from paramtree._train.optax_call import start_transform
from paramtree._train.residual import narrow_part
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import (
    AnyOptState,
    OptaxState,
    OptState,
    ScaledOptState,
    fields_of,
    with_labels,
)
from paramtree._tree.params import tree_of
from paramtree.sharding._placement import Placement, is_split
from paramtree.sharding._state import ShardingTable, shard_like_params, sharding_table


class StateInitializer:
    """Compiles the first optimizer state once for each of its shardings."""

    def __init__(self, resolved: ResolvedRules) -> None:
        def first(buffers: Buffers, apart: frozenset[str]) -> AnyOptState:
            return init_opt_state(resolved, (resolved.layout, to_device_memory(buffers)), apart)

        self._structure = resolved.structure
        self._program = lru_cache(8)(
            lambda treedef, shardings: jax.jit(
                first,
                static_argnums=1,
                out_shardings=None if treedef is None else treedef.unflatten(shardings),
                keep_unused=True,  # Zeros then land on the parameters' device.
            )
        )

    def __call__(self, flat: AnyFlat, placement: Placement | None) -> TrainState[Any]:
        buffers = copy_buffers(flat.buffers if tracing() else _on_one_mesh(flat, placement))
        table, apart = _shardings_to_follow(flat.with_buffers(buffers), placement)
        plain = self._program(None, None)
        state: AnyOptState
        if not table:
            state = plain(buffers, apart)
        else:
            abstract, (_, anywhere) = plain.eval_shape(buffers, apart), next(iter(table.values()))
            out = shard_like_params(abstract, self._structure, table, anywhere)
            if tracing():
                state = jax.tree.map(constrain, plain(buffers, apart), out)
            else:
                shardings, treedef = jax.tree.flatten(out)
                state = self._program(treedef, tuple(map(not_offloaded, shardings)))(buffers, apart)
                if any(map(is_offloaded, shardings)):
                    state = jax.device_put(state, out)
        return TrainState(flat.rebuild(buffers), state, make_counter(0, buffers))


def init_opt_state(
    resolved: ResolvedRules, params: Source, apart: frozenset[str] = frozenset()
) -> AnyOptState:
    """The state of the paths in `apart` shares no buffer."""
    trained = resolved.trained
    old = regroup(trained, params)
    types = types_by_path(trained, old)
    rows = [(path, str(dtype)) for path, (_, dtype) in types.items() if not is_floating(dtype)]
    if rows:
        headline = (
            "Optimizer: only floating leaves can be trained, but these are tagged 'trainable'."
        )
        raise ArgumentTypeError(listing(headline, rows, "Freeze them with p.freeze(where)."))
    exact = (trained, [x.astype(widen(x.dtype)) for x in old])

    def part(layout: Layout) -> Source:
        layout = _separate(layout, apart)
        return layout, regroup(layout, exact)

    states = [
        () if rule.tx is None else start_transform(rule, part(rule.layout))
        for rule in resolved.rules
    ]
    last = [resolved.settings] if resolved.settings else []
    rules = with_labels(states, (*map(_label, resolved.rules, states), *last))
    narrow = narrow_part(trained, old).layout
    residual = jax.tree.map(jnp.zeros_like, tree_of(*part(narrow))) if narrow.paths else None
    state: AnyOptState = OptState(rules, residual)
    if resolved.table.loss_scale:
        state = ScaledOptState(rules, residual, first_scale())
    # With another model on each device of a `shard_map`, a dropped step makes counts differ too.
    axes = frozenset.intersection(*map(varies_over, old)) if resolved.table.may_drop else ()
    first: AnyOptState = jax.tree.map(lambda x: vary(to_strong(x), axes), state)
    return first


def _label(rule: ResolvedRule, state: OptaxState) -> tuple[str, ...] | None:
    """The parameters of `rule`, if its state has arrays and does not name them all."""
    paths, fields = rule.layout.paths, fields_of((state,), rule.structure)
    named = {path for _, field in fields for path in flatten(field).layout.paths}
    return paths if jax.tree.leaves(state) and not (named | scopes(named)) >= {*paths} else None


def _separate(layout: Layout, apart: frozenset[str]) -> Layout:
    return layout.cut_by(None if path in apart else True for path in layout.paths)


def _on_one_mesh(flat: AnyFlat, placement: Placement | None) -> Buffers:
    """The parameters, with those that are on a single device replicated where the others are."""
    meshes = [x.sharding.mesh for x in flat.buffers if isinstance(x.sharding, NamedSharding)]
    meshes = meshes if placement is None else [placement.mesh]
    buffers = flat.buffers
    if meshes:
        whole = NamedSharding(meshes[0], PartitionSpec())
        buffers = tuple(
            x if isinstance(x.sharding, NamedSharding) else put(x, whole) for x in buffers
        )
    named = zip(flat.layout.buffer_names, buffers, strict=True)
    fixed = [(name, x.sharding) for name, x in named if x.committed]
    home = meshes[0] if meshes else home_of(fixed[0][1]) if fixed else None
    rows = [(n, f"is on {shorten(home_of(s))}") for n, s in fixed if home_of(s) != home]
    if rows:
        headline = f"Optimizer: one step runs on one set of devices, here {shorten(home)}."
        raise PlacementError(
            listing(headline, rows, "Bring the tree together with pt.sharding.place.")
        )
    return tuple(x if x.committed or not fixed else jax.device_put(x, fixed[0][1]) for x in buffers)


def _shardings_to_follow(
    flat: AnyFlat, placement: Placement | None
) -> tuple[ShardingTable, frozenset[str]]:
    """The shardings for the state to follow, if any, and the paths whose state is split."""
    layout = flat.layout
    if placement is not None:
        shapes = [shape for shape, _ in flat.describe()]
        found = placement._of_paths(layout, shapes)
        table: ShardingTable = dict(zip(layout.paths, zip(shapes, found, strict=True), strict=True))
        return table, frozenset(compress(layout.paths, map(is_split, found)))
    shardings: Any
    if tracing():
        whole = explicit_sharding((), *flat.buffers)
        specs = map(explicit_spec, flat.buffers)
        shardings = whole and [whole.update(spec=PartitionSpec(*spec)) for spec in specs]
    else:
        shardings = out_shardings([x.sharding for x in flat.buffers])
    return sharding_table(*flat.source, shardings) if shardings else {}, frozenset()
