"""`Placement`: a mesh, and a rule table that shards a tree over it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from paramtree._base.arrays import Array, HostArray, PyTree, Shape, rewrap_keys, shape_of, to_host
from paramtree._base.axes import AnyMesh, axis_names, constrain, spec_entry
from paramtree._base.devices import put, to_device
from paramtree._base.dtypes import is_key
from paramtree._base.errors import ArgumentTypeError, PlacementError
from paramtree._base.messages import count, listing, shorten
from paramtree._base.public import Public
from paramtree._base.tracing import tracing
from paramtree._exec.copying import copy_buffers
from paramtree._exec.flat import AnyFlat
from paramtree._exec.guards import check_alive
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.masks import Mask, mask_of
from paramtree._layout.selectors import Planner, first_match_numbers, rule_table
from paramtree._tree.flatten import TreeBuilder, flatten
from paramtree._tree.holder import Holder, has_holders, is_holder, parameters_of
from paramtree._tree.structure import structure_of
from paramtree.sharding._rules import (
    Over,
    Rule,
    asks_fsdp,
    broadcast,
    check_rule,
    partition_spec,
    split,
)
from paramtree.sharding._state import shard_like_params, sharding_table

T = TypeVar("T")
AnyRule = Rule | PartitionSpec


class Placement(metaclass=Public):
    """Where each leaf of a tree lives.

    Args:
        mesh_or_devices: A `Mesh` with Auto or Explicit axes, or devices, which make a mesh with
            one Auto axis named `"data"`. An `AbstractMesh` will do for `shardings`.
        rules: From selector to `split(...)`, `broadcast()`, `fsdp(...)` or a `PartitionSpec`.
            The first match wins, and a leaf with no rule is broadcast.

    Attributes:
        mesh: The mesh.

    Examples:
        >>> placement = pt.sharding.Placement(jax.devices(), {"table": pt.sharding.split(0)})
        >>> params = pt.sharding.place(pt.Params({"table": jnp.ones((64, 4))}), placement)
        >>> params["table"].sharding.spec[0]
        'data'
    """

    def __init__(
        self,
        mesh_or_devices: AnyMesh | Sequence[object] | HostArray | jax.Device,
        rules: Mapping[Any, Rule | PartitionSpec] | None = None,
    ) -> None:
        mesh = _to_mesh(mesh_or_devices)
        # A union of both kinds of mesh would keep typed programs from passing it to JAX.
        self.mesh: Any = mesh
        self._selectors, self._rules = rule_table({} if rules is None else rules, "Placement")
        for selector, rule in zip(self._selectors, self._rules, strict=True):
            check_rule(rule, mesh, f"Placement: the rule for {shorten(repr(selector))}")

    def __repr__(self) -> str:
        rules = dict(zip(self._selectors, self._rules, strict=True))
        return f"Placement({dict(self.mesh.shape)}, {rules})"

    def shardings(self, tree: T) -> T:
        """`tree` with a `NamedSharding` for each array, as `out_shardings` takes it.

        Specs and abstract shapes will do. In a `TrainState`, a `MovingAverage` or a `Delayed`, the
        rules see the parameters' own paths, and the other state follows its parameter.
        """

        def of_rest(parameters: PyTree, twin: PyTree, rest: PyTree) -> PyTree:
            flat = flatten(parameters)
            table = sharding_table(flat.layout, flat.buffers, flat.buffers_of(twin))
            whole = NamedSharding(self.mesh, PartitionSpec())
            return shard_like_params(rest, structure_of(parameters, flat), table, whole)

        return _map_buffers(tree, self._of_buffers, of_rest)

    def batch(self, tree: T, *, over: Over = None, axis: int = 0) -> T:
        """This process's rows as one global batch, split over the devices.

        Args:
            tree: Arrays with a batch axis.
            over: The mesh axes to split it over. By default, the first.
            axis: The batch axis of each array. Pass 1 where time comes first.

        Returns:
            `tree` in new buffers, whose batch axis has the rows of all processes.
        """
        rule = split(axis, over or self.mesh.axis_names[0])
        check_rule(rule, self.mesh, "batch: over=")
        local = self.mesh.local_mesh if self.mesh.is_multi_process else self.mesh
        flat = flatten(tree)
        names = flat.layout.buffer_names
        remedy = "Give every array a batch axis that divides, by dropping or padding rows."
        shapes = list(map(shape_of, flat.buffers))
        found = [partition_spec(rule, shape, local) for shape in shapes]
        specs = _check_specs("batch", names, found, local, remedy)
        shardings = [NamedSharding(self.mesh, spec) for spec in specs]
        if tracing() or not self.mesh.is_multi_process:
            buffers = move(names, flat.buffers, shardings)
        else:
            buffers = tuple(map(_from_local, names, flat.buffers, shardings))
        return flat.rebuild(buffers)

    def _rules_for(self, layout: Layout) -> list[AnyRule]:
        """The rule of each path."""
        choices = (*self._rules, broadcast())
        return [choices[n] for n in first_match_numbers(layout, self._selectors, "Placement")]

    def _of_paths(self, layout: Layout, shapes: Sequence[Shape]) -> list[NamedSharding]:
        """The sharding of each path, whose leaves have `shapes`."""
        rules = self._rules_for(layout)
        spec_of = cache(partial(partition_spec, mesh=self.mesh))  # Most leaves share a shape.
        found = list(map(spec_of, rules, shapes))
        remedy = (
            "Split another axis, pad this one, or use fsdp(), which picks an axis that divides."
        )
        specs = _check_specs("Placement", layout.paths, found, self.mesh, remedy)
        # Equal shardings are one object, which later calls compare far faster.
        shardings = {spec: NamedSharding(self.mesh, spec) for spec in set(specs)}
        return [shardings[spec] for spec in specs]

    def _of_buffers(self, flat: AnyFlat) -> tuple[NamedSharding, ...]:
        """The sharding of each buffer."""
        if flat.layout.shared:
            shapes = [found.shape for found in flat.describe()]
        else:
            shapes = [getattr(x, "shape", ()) for x in flat.buffers]
        plan = _buffer_shardings.given(self._selectors)
        return plan(self, self.mesh, flat.layout, tuple(shapes))


def _to_mesh(mesh_or_devices: object) -> AnyMesh:
    if isinstance(mesh_or_devices, (Mesh, AbstractMesh)):
        return mesh_or_devices
    listed = list(np.ravel(np.array(mesh_or_devices, dtype=object)))
    are_devices = all(isinstance(device, jax.Device) for device in listed)
    if not listed or not are_devices or len(set(listed)) < len(listed):
        raise PlacementError(
            f"Placement takes a Mesh or distinct devices, not {shorten(repr(mesh_or_devices))}. "
            "pt.sharding.devices() lists those that are available."
        )
    return Mesh(np.array(listed), ("data",))


@Planner
def _buffer_shardings(
    placement: Placement, mesh: AnyMesh, layout: Layout, shapes: tuple[Shape, ...]
) -> tuple[NamedSharding, ...]:
    """`mesh` is the placement's. It is part of the cache key, since a user can assign another."""
    by_path = placement._of_paths(layout, shapes)
    shardings = []
    rows = []
    for group in layout.groups:
        first = group[0]
        if len(group) == 1:
            shardings.append(by_path[first])
            continue
        ndim = len(shapes[first]) - len(layout.packed_shapes[first])
        specs = {i: leading_split(by_path[i], ndim) for i in group}
        shared = specs[first]
        if shared is not None and len(set(specs.values())) == 1:
            shardings.append(NamedSharding(mesh, shared))
        else:
            rows += [
                (layout.paths[i], f"needs {by_path[i].spec}") for i in group if is_split(by_path[i])
            ]
    if rows:
        headline = "Placement: the rules split parameters that share a buffer of a Packed."
        remedy = "Pack with pt.pack(params, placement=placement): it keeps such leaves apart."
        raise PlacementError(listing(headline, rows, remedy))
    return tuple(shardings)


def place(tree: T, placement: Placement) -> T:
    """`tree` in new buffers, sharded by `placement`.

    In a `TrainState`, optimizer state goes where its parameter goes. With several processes,
    each must pass the same values. Inside `jit` this is a sharding constraint.
    """
    flat = flatten(tree)
    shardings = flat.buffers_of(check_placement(placement, "place").shardings(tree))
    return flat.rebuild(move(flat.layout.buffer_names, flat.buffers, shardings))


def find_unsplit(tree: PyTree, placement: Placement) -> Mask:
    """The parameters in `tree` that are large enough for their `fsdp` rule, and are not split."""

    def of_buffers(flat: AnyFlat) -> list[set[int]]:
        """For each buffer, the numbers of its unsplit members. To JAX, a set is one leaf."""
        layout = flat.layout
        shapes = [found.shape for found in flat.describe()]
        rules = placement._rules_for(layout)
        shardings = placement._of_paths(layout, shapes)

        def is_unsplit(i: int) -> bool:
            return asks_fsdp(rules[i], shapes[i]) and not is_split(shardings[i])

        return [{n for n, i in enumerate(members) if is_unsplit(i)} for members in layout.groups]

    def of_rest(parameters: PyTree, twin: PyTree, rest: PyTree) -> PyTree:
        return jax.tree.map(lambda _: set(), rest)

    flat = flatten(tree)
    by_buffer = flat.buffers_of(_map_buffers(tree, of_buffers, of_rest))
    positions = []
    for members, unsplit in zip(flat.layout.groups, by_buffer, strict=True):
        positions += [members[n] for n in unsplit]
    return mask_of(positions, len(flat.layout.paths))


def _map_buffers(
    tree: T,
    of_buffers: Callable[[AnyFlat], Sequence[object]],
    of_rest: Callable[[PyTree, PyTree, PyTree], PyTree],
) -> T:
    """Put something else in the place of each buffer of `tree`.

    Args:
        tree: Any pytree.
        of_buffers: Gives it for the parameters, which it sees under their own paths.
        of_rest: Gives it for the other state of a `Holder`. It takes the holder's parameters,
            their twin with the results of `of_buffers`, and that state.
    """
    if not has_holders(tree):
        flat = flatten(tree)
        # `rebuild` refuses tied NNX variables. `parameters_of` gives a copy without ties.
        has_ties = isinstance(flat.builder, TreeBuilder) and bool(flat.builder.ties)
        if not has_ties:
            return flat.rebuild(of_buffers(flat))

    def spread(node: PyTree, twin: PyTree) -> PyTree:
        if not isinstance(node, Holder):
            return twin
        return node._map(lambda _: twin, partial(of_rest, node._parameters(), twin))

    parameters = flatten(parameters_of(tree))
    twin = parameters.rebuild(of_buffers(parameters))
    result: T = jax.tree.map(spread, tree, twin, is_leaf=is_holder)
    return result


def check_placement(placement: Placement, what: str) -> Placement:
    if not isinstance(placement, Placement):
        raise ArgumentTypeError(
            f"{what}: placement is a {type(placement).__name__}. "
            "Make one with pt.sharding.Placement(mesh_or_devices, rules)."
        )
    return placement


def is_split(sharding: NamedSharding) -> bool:
    return any(sharding.spec)


def leading_split(sharding: NamedSharding, ndim: int) -> PartitionSpec | None:
    """How the first `ndim` axes are split, or `None` if a later one is, which rules out packing."""
    entries = [spec_entry(axis_names(entry)) for entry in sharding.spec]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries) if len(entries) <= ndim else None


def move(
    names: Sequence[str], buffers: Sequence[Array], shardings: Sequence[NamedSharding]
) -> Buffers:
    """New buffers in `shardings`. Errors call them by their `names`."""
    check_alive(names, buffers)
    if tracing():
        return tuple(map(constrain, map(to_device, names, buffers), shardings))
    rows = zip(names, buffers, shardings, strict=True)
    moved = [_move_one(name, x, sharding) for name, x, sharding in rows]
    # `device_put` reuses the parts that are already in place. Without a copy, donating the result
    # would delete the user's arrays.
    return copy_buffers(moved)


def _move_one(name: str, x: object, sharding: NamedSharding) -> Array:
    if isinstance(x, jax.Array):
        return put(x, sharding)
    return to_device(name, x, sharding)


def _from_local(name: str, x: Array, sharding: NamedSharding) -> Array:
    """The global array of which `x` is this process's part."""
    check_alive([name], [x])
    if is_key(x.dtype):
        return rewrap_keys(_from_local(name, jax.random.key_data(x), sharding), x)
    result: Array = jax.make_array_from_process_local_data(sharding, to_host(name, x))
    return result


def _check_specs(
    what: str,
    paths: Sequence[str],
    found: Sequence[PartitionSpec | str],
    mesh: AnyMesh,
    remedy: str,
) -> list[PartitionSpec]:
    """`found` has the result of `partition_spec` for each path. Raises unless all are specs."""
    specs = []
    rows = []
    for path, spec in zip(paths, found, strict=True):
        if isinstance(spec, str):
            rows.append((path, spec))
        else:
            specs.append(spec)
    if rows:
        headline = (
            f"{what}: {count(len(rows), 'leaf', 'leaves')} cannot be split on the mesh "
            f"{dict(mesh.shape)}."
        )
        raise PlacementError(listing(headline, rows, remedy))
    return specs
