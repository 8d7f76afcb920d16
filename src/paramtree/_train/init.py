"""`Optimizer.init`: the first `TrainState`, sharded as every later one will be."""

import dataclasses
import re
from collections.abc import Container, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from paramtree._base.arrays import PyTree, to_strong
from paramtree._base.axes import constrain, explicit_sharding, explicit_spec, make_counter
from paramtree._base.devices import (
    home_of,
    is_offloaded,
    not_offloaded,
    out_shardings,
    put,
    to_device_memory,
)
from paramtree._base.dtypes import is_floating, widen
from paramtree._base.errors import ArgumentTypeError, PlacementError
from paramtree._base.mapped import varies_over, vary
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import first_in, join, scopes
from paramtree._base.tracing import is_tracer, tracing
from paramtree._exec.job import Flat, copy_buffers
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import TRAINABLE, Buffers, Layout
from paramtree._layout.pairing import types_by_path
from paramtree._train.loss_scale import first_scale
from paramtree._train.optax_call import start_transform
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._train.step import narrow_part
from paramtree._tree.equinox import is_equinox_module
from paramtree._tree.flatten import flatten, key_path, paths_in_fields, settings
from paramtree._tree.flax import is_nnx
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import (
    AnyOptState,
    OptaxState,
    OptState,
    ScaledOptState,
    fields_of,
    with_labels,
)
from paramtree._tree.params import tree_of
from paramtree.sharding._placement import (
    Placement,
    ShardingTable,
    is_split,
    shard_like_params,
    sharding_table,
)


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

    def __call__(self, flat: Flat[Any], placement: Placement | None) -> TrainState[Any]:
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


def _on_one_mesh(flat: Flat[Any], placement: Placement | None) -> Buffers:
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
    flat: Flat[Any], placement: Placement | None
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


# Python floats that are settings. Under a user's `jit` they are arrays, so a state names them.


T = TypeVar("T")


def find_settings(params: T, earlier: Sequence[str]) -> tuple[T, tuple[str, ...]]:
    """Find their paths. Those that were settings `earlier` and went through `jit` are so again."""
    if earlier:
        flat = flatten(params)
        rows = zip(flat.layout.buffer_names, flat.buffers, strict=True)
        params = flat.rebuild(
            float(x) if path in earlier and _is_weak(x) and not is_tracer(x) else x
            for path, x in rows
        )
    layout, found = flatten(params, numbers=True).layout, settings(params)
    return params, tuple(sorted(p for p in found if TRAINABLE in layout.tags[layout.index[p]]))


def check_no_lost_settings(params: PyTree, flat: Flat[Any], resolved: ResolvedRules) -> None:
    """Raise for a field to be trained that looks like a Python float after `jit`."""
    fields = paths_in_fields(flat)
    rows = zip(flat.layout.buffer_names, flat.buffers, strict=True)
    weak = {p: x for p, x in rows if p in fields and p in resolved.trained.index and _is_weak(x)}
    declared = _declared_as_float(params) if weak else set()
    if paths := [path for path, x in weak.items() if is_tracer(x) or first_in(declared, path)]:
        headline = (
            "Optimizer.init: these fields may be parameters, or Python floats that a JAX transform "
            "has made arrays."
        )
        remedy = (
            "Give a parameter a dtype, as in jnp.float32(1.0). Make a setting static or a float "
            "again, or leave it out with where=."
        )
        raise ArgumentTypeError(listing(headline, paths, remedy))


def check_no_floats_in_tuples(params: PyTree, settings: Container[str]) -> None:
    """Raise for a setting that is a field of a NamedTuple outside any module."""
    paths: list[str] = []

    def visit(keys: Any, node: Any) -> bool:
        if isinstance(node, tuple):
            fields = (join(key_path(keys), name) for name in getattr(node, "_fields", ()))
            paths.extend(path for path in fields if path in settings)
        return is_node(node) or is_nnx(node) or is_equinox_module(node)

    if settings:
        jax.tree.leaves_with_path(params, visit, is_leaf_takes_path=True)
    if paths:
        headline = (
            "Optimizer.init: these Python floats stand in a NamedTuple. optax would train them, "
            "and here they would stay as they are."
        )
        remedy = (
            "Make a parameter an array, as in jnp.float32(0.0). To keep them all as they are, give "
            "the Optimizer where='**'."
        )
        raise ArgumentTypeError(listing(headline, paths, remedy))


def _declared_as_float(tree: PyTree) -> set[str]:
    """The paths of the dataclasses' fields whose types name `float` and no array."""
    found: set[str] = set()

    def visit(keys: Any, node: Any) -> bool:
        for field in dataclasses.fields(node) if dataclasses.is_dataclass(node) else ():
            if re.search(r"\bfloat\b", text := str(field.type)) and "array" not in text.lower():
                found.add(join(key_path(keys), field.name))
        return False

    jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True)
    return found


def _is_weak(x: Any) -> bool:
    """Whether `x` is what JAX makes of a Python number."""
    return isinstance(x, jax.Array) and not x.shape and jax.typeof(x).weak_type
