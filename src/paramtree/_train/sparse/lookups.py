"""Reading the ids and the rows of a table's gradient off JAX's own backward program.

The gradient of a lookup adds rows into zeros, and those of several lookups are summed. A walk notes
the rows beside each such array. The arrays are then dead code, which `jit` removes. The forward
program would not show which lookups have a gradient.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from paramtree._base.arrays import Array, Shape, shape_of
from paramtree._base.axes import mesh_of, onto_mesh, whole_beside
from paramtree._base.dtypes import is_floating, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.mapped import varies_over, vary_like
from paramtree._base.messages import listing
from paramtree._base.rows import Rows
from paramtree._exec.regroup import Source, regroup
from paramtree._jaxpr.calls import inline_checkpoint, through_jit
from paramtree._jaxpr.copies import COPIES, follow, keeps_values
from paramtree._jaxpr.walk import Rule, StandIn, Value, Walk, array_of, bind, type_of_atom
from paramtree._layout.layout import Buffers, Layout
from paramtree._model.replicas import OnReplica, Replicas
from paramtree._model.result import Result
from paramtree._train.sparse.reads import reading_in_place
from paramtree._train.sparse.tables import WAY_OUT


@dataclass(frozen=True, eq=False)
class _Scattered(StandIn):
    """An array that is zero, but for the sum of some rows."""

    parts: tuple[Rows, ...] = ()

    def for_any_use(self) -> Array:
        return self.array


def with_rows(
    differentiate: Callable[[Source], tuple[Result, Buffers]],
    params: Source,
    trained: Layout,
    tables: Layout,
) -> OnReplica:
    """The gradient of the `trained` leaves of `params`, with rows in the place of `tables`."""

    def by_tables(arrays: Sequence[Array]) -> tuple[Result, Buffers, dict[str, Array]]:
        buffers = regroup(params.layout, Source(tables, arrays), params)
        result, grads = differentiate(Source(params.layout, buffers))
        found = Source(trained, grads)
        of_tables = dict(zip(tables.paths, regroup(tables, found), strict=True))
        return result, regroup(trained.without(tables), found), of_tables

    arrays = regroup(tables, params)
    compute = partial(reading_in_place, by_tables, arrays)
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    walk = Walk(_rules({x.shape[1:] for x in arrays}), everywhere=True)
    found, flags = jax.tree.unflatten(jax.tree.structure(shapes), walk.run(traced, []))
    result, dense, gradients = found

    if rows := [path for path, x in gradients.items() if not isinstance(x, _Scattered)]:
        headline = (
            "minimize: the loss does more with these sparse tables than to look up some rows. A "
            "tied output layer does, and so do a penalty on the whole table, a slice of all its "
            "rows, a reshape or a product before the lookup, a stack of tables, and a lookup "
            "inside a scan, a cond or a shard_map."
        )
        remedy = f"Look the rows up first, as in table[ids], and work on those. {WAY_OUT}"
        raise ArgumentError(listing(headline, rows, remedy))
    result, dense = jax.tree.map(lambda x: jnp.asarray(array_of(x)), (result, dense))
    return OnReplica(result, dense, {path: _joined(x, flags) for path, x in gradients.items()})


def _joined(gradient: _Scattered, flags: Sequence[Array]) -> Rows:
    """All its rows, with ids that depend on the `flags` of `reading_in_place`."""
    table = gradient.array
    parts = list(gradient.parts)
    # XLA mishandles a scatter that drops its only row, so there are at least two.
    if (n_missing := 2 - sum(len(part.ids) for part in parts)) > 0:
        zeros = jnp.zeros((n_missing, *table.shape[1:]), widen(table.dtype))
        parts.append(Rows(jnp.full(n_missing, len(table), np.int32), zeros))
    ids = jnp.concatenate([vary_like(part.ids, table) for part in parts])
    for flag in flags:
        if varies_over(flag) <= varies_over(ids):
            ids = jnp.where(onto_mesh(flag, mesh_of(table)), len(table), ids)
    values = [vary_like(part.values.astype(widen(table.dtype)), table) for part in parts]
    return Rows(ids, jnp.concatenate(values))


def _rules(row_shapes: Collection[Shape]) -> dict[str, Rule]:
    """The rules for the operations that give a scalar, or an array with the rows of a table."""
    rules: dict[str, Rule] = {
        "broadcast_in_dim": _zeros,
        "scatter-add": _scatter_add,
        "dynamic_update_slice": _update_slice,
        "pad": _pad,
        "add_any": _add,
        "psum_invariant": _sum_over_devices,
        **dict.fromkeys(COPIES, _copy),
        "jit": through_jit,
        "remat2": inline_checkpoint,
    }

    def if_like_a_table(rule: Rule, walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> Any:
        shapes = [shape_of(var.aval) for var in eqn.outvars]
        is_like = any(shape[1:] in row_shapes if shape else rule is _copy for shape in shapes)
        return rule(walk, eqn, operands) if is_like else None

    return {name: partial(if_like_a_table, rule) for name, rule in rules.items()}


def _result(eqn: JaxprEqn, operands: Sequence[Value], parts: Sequence[Rows]) -> list[Value]:
    (array,) = bind(eqn, operands)
    return [_Scattered(array, "", tuple(parts))]


def _is_zero(eqn: JaxprEqn, operands: Sequence[Value], position: int) -> bool:
    atom = eqn.invars[position]
    if isinstance(atom, Literal):
        return is_floating(type_of_atom(atom).dtype) and not np.any(atom.val)
    operand = operands[position]
    return isinstance(operand, _Scattered) and not operand.parts


def _zeros(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    return _result(eqn, operands, []) if _is_zero(eqn, operands, 0) else None


def _add(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    first, second = operands
    if not isinstance(first, _Scattered) or not isinstance(second, _Scattered):
        return None
    return _result(eqn, operands, first.parts + second.parts)


def _copy(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """The rows stay in float32, and whole."""
    if not keeps_values(eqn):
        return None

    def copied(position: int, array: Array) -> Value:
        old = operands[position]
        if not isinstance(old, _Scattered):
            return _Scattered(array, "") if _is_zero(eqn, operands, position) else array
        parts = jax.tree.map(partial(follow, eqn, position), old.parts)
        return replace(old, array=array, parts=parts)

    return list(starmap(copied, enumerate(bind(eqn, operands))))


def _sum_over_devices(walk: Walk, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value] | None:
    """Under `shard_map`, JAX sums the gradient of a table that the devices share."""
    gradient, *others = operands
    axes = eqn.params["axes"]
    if others or not isinstance(gradient, _Scattered) or not varies_over(gradient.array) >= {*axes}:
        return None
    return _result(eqn, operands, Replicas("minimize", axes).join(gradient.parts))


def _whole(x: Any, table: Array) -> Array:
    """Rows or ids, on each of the devices that `table` is on."""
    return whole_beside(jnp.asarray(x), table)


def _scatter_add(walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value] | None:
    """The gradient of `table[ids]`, `take`, or `table[ids, columns]`."""
    before, indices, updates = operands
    numbers = eqn.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    if not isinstance(before, _Scattered) or 0 not in indexed or numbers.operand_batching_dims:
        return None
    table = before.array
    updates = _whole(array_of(updates), table)
    indices = _whole(array_of(indices), table).astype(int)
    windows = numbers.update_window_dims
    sizes = iter(updates.shape[axis] for axis in windows)
    window = [1 if n in numbers.inserted_window_dims else next(sizes) for n in range(table.ndim)]
    if window[0] != 1:
        return None

    is_clipped = eqn.params["mode"] == lax.GatherScatterMode.CLIP
    column = indexed.index(0)
    ids = indices[..., column]
    values = updates.astype(widen(updates.dtype))
    shape = (ids.size, *table.shape[1:])
    if tuple(window[1:]) == shape[1:] and (is_clipped or len(indexed) == 1):
        values = jnp.moveaxis(values, windows, range(-len(windows), 0)).reshape(shape)
    else:  # It has parts of rows. The same scatter puts each into a row of its own.
        own = indices.at[..., column].set(jnp.arange(ids.size).reshape(ids.shape))
        zeros = vary_like(jnp.zeros(shape, values.dtype), values)
        values = lax.scatter_add(zeros, own, values, numbers, mode=eqn.params["mode"])
    if is_clipped:
        ids = jnp.clip(ids, 0, len(table) - 1)
    ids = jnp.where((ids >= 0) & (ids < len(table)), ids, len(table))
    return _result(eqn, operands, [*before.parts, Rows(ids.ravel().astype(np.int32), values)])


def _update_slice(walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value] | None:
    """The gradient of `table[i]` for one traced id, or of a dynamic slice."""
    before, update, first, *starts = operands
    table = array_of(before)
    n_rows = len(array_of(update))
    if not _is_zero(eqn, operands, 0) or n_rows == len(table) > 1:
        return None
    start = jnp.clip(_whole(first, table).astype(int), 0, len(table) - n_rows).astype(np.int32)

    def widened(rows: Array) -> Array:
        zeros = vary_like(jnp.zeros((len(rows), *table.shape[1:]), rows.dtype), rows)
        corner = [jnp.zeros_like(first), *starts]
        return lax.dynamic_update_slice(zeros, rows, corner, allow_negative_indices=False)

    return _result(eqn, operands, _rows_of_slice(update, table, start, 1, widened))


def _pad(walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value] | None:
    """The gradient of `table[3]` or `table[:length]`."""
    update, _ = operands
    (before, after, between), *others = eqn.params["padding_config"]
    if not _is_zero(eqn, operands, 1) or min(before, after) < 0 or before == after == between == 0:
        return None
    (table,) = bind(eqn, operands)

    def widened(rows: Array) -> Array:
        return lax.pad(rows, np.zeros((), rows.dtype), [(0, 0, 0), *others])

    parts = _rows_of_slice(update, table, before, between + 1, widened)
    return [_Scattered(table, "", tuple(parts))]


def _rows_of_slice(
    gradient: Value,
    table: Array,
    start: Array | int,
    stride: int,
    widened: Callable[[Array], Array],
) -> list[Rows]:
    """The `gradient` of a slice as rows of its `table`: all of them, or those looked up in it."""
    n_rows = len(array_of(gradient))
    if isinstance(gradient, _Scattered):
        parts = gradient.parts
    else:
        parts = (Rows(jnp.arange(n_rows, dtype=np.int32), _whole(gradient, table)),)
    return [
        Rows(jnp.where(ids < n_rows, start + stride * ids, len(table)), widened(values))
        for ids, values in parts
    ]
