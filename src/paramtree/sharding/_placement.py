"""`Placement`: a mesh, and a rule table that shards a tree over it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from paramtree._base.arrays import Array, PyTree, Shape, shape_of, to_host
from paramtree._base.axes import constrain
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
from paramtree._layout.masks import Mask
from paramtree._layout.selectors import first_matches, rule_table
from paramtree._tree.flatten import flatten
from paramtree._tree.holder import Holder, is_holder, parameters_of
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
        self, mesh_or_devices: Any, rules: Mapping[Any, Rule | PartitionSpec] | None = None
    ) -> None:
        mesh = mesh_or_devices
        if not isinstance(mesh, (Mesh, AbstractMesh)):
            listed = list(np.ravel(np.array(mesh, dtype=object)))
            are_devices = all(isinstance(d, jax.Device) for d in listed)
            if not listed or not are_devices or len(set(listed)) < len(listed):
                raise PlacementError(
                    f"Placement takes a Mesh or distinct devices, not {shorten(repr(mesh))}. "
                    "pt.sharding.devices() lists those that are available."
                )
            mesh = Mesh(np.array(listed), ("data",))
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
        whole = NamedSharding(self.mesh, PartitionSpec())

        def of_rest(parameters: Any, twin: PyTree, rest: Any) -> Any:
            flat = flatten(parameters)
            table = sharding_table(*flat.source, flat.buffers_of(twin))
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
        specs = _specs("batch", names, [rule] * len(names), shapes, local, remedy)
        shardings = [NamedSharding(self.mesh, spec) for spec in specs]
        if tracing() or not self.mesh.is_multi_process:
            buffers = move(names, flat.buffers, shardings)
        else:
            buffers = tuple(map(_from_local, names, flat.buffers, shardings))
        return flat.rebuild(buffers)

    def _rules_for(self, layout: Layout) -> list[Any]:
        masks = first_matches(layout, self._selectors, "Placement")
        choices = list(zip((*self._rules, broadcast()), masks, strict=True))
        return [next(rule for rule, mask in choices if mask[i]) for i in range(len(layout.paths))]

    def _of_paths(self, layout: Layout, shapes: Sequence[Shape]) -> list[NamedSharding]:
        rules = self._rules_for(layout)
        remedy = (
            "Split another axis, pad this one, or use fsdp(), which picks an axis that divides."
        )
        specs = _specs("Placement", layout.paths, rules, shapes, self.mesh, remedy)
        shardings = {spec: NamedSharding(self.mesh, spec) for spec in set(specs)}
        return [shardings[spec] for spec in specs]

    def _of_buffers(self, flat: AnyFlat) -> list[NamedSharding]:
        layout = flat.layout
        found = self._of_paths(layout, [shape for shape, _ in flat.describe()])
        rows = [
            (layout.paths[i], f"needs {found[i].spec}")
            for i in layout.packed_shapes
            if is_split(found[i])
        ]
        if rows:
            headline = "Placement: the rules split parameters that share a buffer of a Packed."
            remedy = "Pack with pt.pack(params, placement=placement): it keeps such leaves apart."
            raise PlacementError(listing(headline, rows, remedy))
        whole = NamedSharding(self.mesh, PartitionSpec())
        return [found[group[0]] if len(group) == 1 else whole for group in layout.groups]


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
        shapes, rules = [shape for shape, _ in flat.describe()], placement._rules_for(flat.layout)
        found = placement._of_paths(flat.layout, shapes)
        is_left = [
            asks_fsdp(r, item) and not is_split(s)
            for r, item, s in zip(rules, shapes, found, strict=True)
        ]
        return [{n for n, i in enumerate(group) if is_left[i]} for group in flat.layout.groups]

    flat = flatten(tree)
    twin = _map_buffers(tree, of_buffers, lambda _, item, rest: jax.tree.map(lambda _: set(), rest))
    members = zip(flat.layout.groups, flat.buffers_of(twin), strict=True)
    marked = {group[n] for group, item in members for n in item}
    return bytes(i in marked for i in range(len(flat.layout.paths)))


def _map_buffers(
    tree: T, of_buffers: Callable[[AnyFlat], Any], of_rest: Callable[[Any, Any, Any], Any]
) -> T:
    """Put something else in the place of each buffer of `tree`.

    Args:
        tree: Any pytree.
        of_buffers: Gives it for the parameters, which it sees under their own paths.
        of_rest: Gives it for other state of a `Holder`, from its parameters and their twin.
    """
    parameters = flatten(parameters_of(tree))

    def spread(node: Any, twin: PyTree) -> Any:
        if not isinstance(node, Holder):
            return twin
        return node._map(lambda _: twin, partial(of_rest, node._parameters(), twin))

    result: T = jax.tree.map(
        spread, tree, parameters.rebuild(of_buffers(parameters)), is_leaf=is_holder
    )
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


def move(names: Sequence[str], buffers: Sequence[Array], shardings: Sequence[Any]) -> Buffers:
    check_alive(names, buffers)
    if tracing():
        return tuple(map(constrain, map(to_device, names, buffers), shardings))
    # `device_put` reuses the parts that are already in place, and donating would delete them.
    moved = [
        put(x, s) if isinstance(x, jax.Array) else to_device(name, x, s)
        for name, x, s in zip(names, buffers, shardings, strict=True)
    ]
    return copy_buffers(moved)


def _from_local(name: str, x: Array, sharding: NamedSharding) -> Any:
    check_alive([name], [x])
    if is_key(x.dtype):
        data = _from_local(name, jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return jax.make_array_from_process_local_data(sharding, to_host(name, x))


def _specs(
    what: str,
    paths: Sequence[str],
    rules: Sequence[Any],
    shapes: Sequence[Shape],
    mesh: Any,
    remedy: str,
) -> list[Any]:
    specs = [partition_spec(rule, shape, mesh) for rule, shape in zip(rules, shapes, strict=True)]
    rows = [(p, spec) for p, spec in zip(paths, specs, strict=True) if isinstance(spec, str)]
    if rows:
        headline = (
            f"{what}: {count(len(rows), 'leaf', 'leaves')} cannot be split on the mesh "
            f"{dict(mesh.shape)}."
        )
        raise PlacementError(listing(headline, rows, remedy))
    return specs
