"""`Optimizer.init`: the first `TrainState`, sharded as every later one will be."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from itertools import compress
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef

from paramtree._base.arrays import device_put, to_strong
from paramtree._base.axes import constrain, explicit_sharding, explicit_spec, make_counter
from paramtree._base.devices import put
from paramtree._base.dtypes import is_floating, widen
from paramtree._base.errors import ArgumentError, ArgumentTypeError, PlacementError
from paramtree._base.mapped import varies_over, vary
from paramtree._base.messages import listing, shorten
from paramtree._base.offload import is_offloaded, not_offloaded, to_device_memory
from paramtree._base.shardings import home_of, out_shardings
from paramtree._base.tracing import tracing
from paramtree._exec.copying import copy_buffers
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._exec.regroup import Source, regroup
from paramtree._jaxpr.origins import Origins, find_origins
from paramtree._jaxpr.walk import open_jaxpr
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import types_by_path
from paramtree._train.last_key import check_last_key
from paramtree._train.rules import ResolvedRule, ResolvedRules
from paramtree._train.state import TrainState
from paramtree._train.step.loss_scale import first_scale
from paramtree._train.step.residual import narrow_part
from paramtree._train.views import BUFFERS, fit_view
from paramtree._tree.optax_state import (
    AnyOptState,
    OptaxState,
    OptState,
    Paths,
    ScaledOptState,
    has_mask,
    with_labels,
)
from paramtree._tree.params import tree_of
from paramtree._tree.state_guesses import guess_parameters
from paramtree._tree.state_table import flatten_opt_state
from paramtree.sharding._placement import Placement, is_split
from paramtree.sharding._state import Placed, ShardingTable, sharding_table, state_shardings

T = TypeVar("T")

# By the type of their states, the transformations that take other trees than a step has.
_NOT_SERVED = {
    "LookaheadState": (
        "optax.lookahead needs its own tree of fast and slow parameters. Keep the slow ones "
        "yourself, with pt.polyak and pt.copy."
    ),
    "DifferentiallyPrivateAggregateState": (
        "optax's private aggregation takes a gradient for each example. Call it yourself, and pass "
        "its result to opt.step."
    ),
}


class _Followed(NamedTuple):
    shardings: (
        ShardingTable  # Those that the state is to follow. Empty, where JAX needs no telling.
    )
    apart: frozenset[str] = frozenset()  # The paths whose state is split, and so shares no buffer.


class StateInitializer:
    """Compiles the first optimizer state, once for each of its shardings."""

    def __init__(self, resolved: ResolvedRules) -> None:
        def first(buffers: Buffers, apart: frozenset[str]) -> AnyOptState:
            params = Source(resolved.layout, to_device_memory(buffers))
            return init_opt_state(resolved, params, apart)

        # With `keep_unused`, the zeros land on the parameters' device.
        jit = partial(jax.jit, first, static_argnums=1, keep_unused=True)

        def sharded(
            treedef: PyTreeDef, shardings: tuple[Sharding, ...]
        ) -> Callable[[Buffers, frozenset[str]], AnyOptState]:
            return jit(out_shardings=treedef.unflatten(shardings))

        self._resolved = resolved
        self._plain = jit()
        self._sharded = lru_cache(8)(sharded)

    def __call__(self, flat: Flat[T], placement: Placement | None) -> TrainState[T]:
        buffers = copy_buffers(flat.buffers if tracing() else _on_one_mesh(flat, placement))
        followed = _shardings_to_follow(flat.with_buffers(buffers), placement)
        if followed.shardings:
            state = self._sharded_state(buffers, followed)
        else:
            state = self._plain(buffers, followed.apart)
        return TrainState(flat.rebuild(buffers), state, make_counter(0, buffers))

    def paths_from_values(self, buffers: Buffers) -> list[str]:
        """The paths of the first state that follow the parameters' values, as a copy does."""
        traced = self._plain.trace(buffers, frozenset())
        origins = find_origins(open_jaxpr(traced.jaxpr), [Origins([0])] * len(buffers))
        state = flatten_opt_state(traced.out_info)
        groups = compress(state.layout.groups, state.builder.pick(origins))
        return [state.layout.paths[i] for group in groups for i in group]

    def _sharded_state(self, buffers: Buffers, followed: _Followed) -> OptaxState:
        abstract = self._plain.eval_shape(buffers, followed.apart)
        table = self._resolved.state_table(abstract)
        anywhere = next(iter(followed.shardings.values())).sharding
        wanted = state_shardings(abstract, table, followed.shardings, anywhere)
        if tracing():
            return jax.tree.map(constrain, self._plain(buffers, followed.apart), wanted)
        shardings, treedef = jax.tree_util.tree_flatten(wanted)
        program = self._sharded(treedef, tuple(map(not_offloaded, shardings)))
        state = program(buffers, followed.apart)
        return jax.device_put(state, wanted) if any(map(is_offloaded, shardings)) else state


def init_opt_state(
    resolved: ResolvedRules, params: Source, apart: frozenset[str] = frozenset()
) -> AnyOptState:
    """Make the first state. That of the paths in `apart` shares no buffer."""
    trained = resolved.trained
    buffers = regroup(trained, params)
    _check_floating(Source(trained, buffers))
    exact = Source(trained, [x.astype(widen(x.dtype)) for x in buffers])

    def part(layout: Layout) -> Source:
        layout = layout.apart(apart)
        return Source(layout, regroup(layout, exact))

    states: list[OptaxState] = [()] * len(resolved.arguments.transforms)
    labels: list[Paths | None] = [None] * len(states)
    for rule in resolved.rules:
        states[rule.index] = _init_rule(rule, part(rule.layout))
        labels[rule.index] = _label(rule, states[rule.index])
    rules = with_labels(states, tuple(labels), resolved.settings)

    narrow = narrow_part(trained, buffers).layout
    residual = jax.tree.map(jnp.zeros_like, tree_of(*part(narrow))) if narrow.paths else None
    state: AnyOptState = OptState(rules, residual)
    if resolved.arguments.loss_scale:
        state = ScaledOptState(rules, residual, first_scale())
    # Where each device of a `shard_map` has a model of its own, each may drop other steps. Then the
    # counts come to vary too, and must be typed so from the start.
    axes: frozenset[Hashable] = frozenset()
    if resolved.arguments.may_drop:
        axes = frozenset.intersection(*map(varies_over, buffers))
    first: AnyOptState = jax.tree.map(lambda x: vary(to_strong(x), axes), state)
    return first


def _check_floating(trained: Source) -> None:
    types = types_by_path(*trained)
    if rows := [(path, str(dtype)) for path, (_, dtype) in types.items() if not is_floating(dtype)]:
        headline = (
            "Optimizer: only floating leaves can be trained, but these are tagged 'trainable'."
        )
        raise ArgumentTypeError(listing(headline, rows, "Freeze them with p.freeze(where)."))


def _init_rule(rule: ResolvedRule, params: Source) -> OptaxState:
    view = rule.view
    abstract: OptaxState = ()
    if view is not BUFFERS:
        view, abstract = fit_view(view, rule.tx, params)
    for node in jax.tree.leaves(abstract, lambda x: type(x).__name__ in _NOT_SERVED):
        if text := _NOT_SERVED.get(type(node).__name__):
            raise ArgumentError(f"Optimizer: {text}")
    tree = view.show(params)
    with view.showing():
        if view.name is None and has_mask(abstract):
            check_last_key(rule.tx, tree)
        return view.keep(rule.tx, rule.layout, rule.tx.init(tree), tree)


def _label(rule: ResolvedRule, state: OptaxState) -> Paths | None:
    """The parameters of `rule`, if its state has arrays and a later reader could not find them."""
    named = guess_parameters(rule.index, state, rule.structure)
    if jax.tree.leaves(state) and not named.issuperset(rule.layout.paths):
        return rule.layout.paths
    return None


def _on_one_mesh(flat: AnyFlat, placement: Placement | None) -> Buffers:
    """The parameters, with those that are on a single device brought to where the others are."""
    meshes = [x.sharding.mesh for x in flat.buffers if isinstance(x.sharding, NamedSharding)]
    mesh = next(iter(meshes), None) if placement is None else placement.mesh
    buffers = flat.buffers
    if mesh is not None:
        whole = NamedSharding(mesh, PartitionSpec())
        buffers = tuple(
            x if isinstance(x.sharding, NamedSharding) else put(x, whole) for x in buffers
        )
    named = zip(flat.layout.buffer_names, buffers, strict=True)
    committed = {name: x.sharding for name, x in named if x.committed}
    if not committed:
        return buffers
    first = next(iter(committed.values()))
    home = home_of(first) if mesh is None else mesh
    homes = {name: home_of(sharding) for name, sharding in committed.items()}
    if rows := [(name, f"is on {shorten(its)}") for name, its in homes.items() if its != home]:
        headline = f"Optimizer: one step runs on one set of devices, here {shorten(home)}."
        remedy = "Bring the tree together with pt.sharding.place."
        raise PlacementError(listing(headline, rows, remedy))
    return tuple(x if x.committed else device_put(x, first) for x in buffers)


def _shardings_to_follow(flat: AnyFlat, placement: Placement | None) -> _Followed:
    layout = flat.layout
    if placement is not None:
        shapes = [found.shape for found in flat.describe()]
        placed = placement._of_paths(layout, shapes)
        table = dict(zip(layout.paths, map(Placed, shapes, placed), strict=True))
        return _Followed(table, frozenset(compress(layout.paths, map(is_split, placed))))
    if not tracing():
        shardings = out_shardings(flat.shardings())
    elif whole := explicit_sharding((), *flat.buffers):  # A tracer shows only Explicit axes.
        specs = (PartitionSpec(*explicit_spec(x)) for x in flat.buffers)
        shardings = tuple(whole.update(spec=spec) for spec in specs)
    else:
        shardings = None
    return _Followed(sharding_table(layout, flat.buffers, shardings) if shardings else {})
