"""Making the loss's own lookups read a table in place.

Left alone, XLA may cast a whole table before it looks up some rows. It may also copy a table, if it
cannot tell that each read comes before the step's write.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from paramtree._base.arrays import Array
from paramtree._base.axes import split_like
from paramtree._base.dtypes import DType
from paramtree._base.rows import look_up
from paramtree._base.sums import any_true
from paramtree._jaxpr.calls import inline_checkpoint, through_jit
from paramtree._jaxpr.copies import COPIES, keeps_values
from paramtree._jaxpr.gathers import index_axes, is_in_range
from paramtree._jaxpr.walk import Rule, StandIn, Value, Walk, array_of, bind

T = TypeVar("T")
# From JAX 0.12.2 on, XLA itself puts the reads of an array before a write into it.
_NEEDS_ORDER = jax.__version_info__ < (0, 12, 2)


@dataclass(frozen=True, eq=False)
class _Table(StandIn):
    """A table, as it is `stored` and after some `casts`."""

    stored: Array
    casts: tuple[DType, ...] = ()

    def for_any_use(self) -> Array:
        return self.array


def reading_in_place(
    fn: Callable[[Sequence[Array]], T], tables: Sequence[Array]
) -> tuple[T, list[Array]]:
    """`fn(tables)`, and flags that are false. What depends on those comes after the lookups."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(tables)
    flags: list[Array] = []
    rules: dict[str, Rule] = {
        **dict.fromkeys([*COPIES, "stop_gradient"], _copy),
        "gather": partial(_gather, flags),
        **dict.fromkeys(["slice", "dynamic_slice"], partial(_slice, flags)),
        "jit": through_jit,
        "remat2": inline_checkpoint,
    }
    results = Walk(rules).run(traced, [_Table(x, "", x) for x in tables])
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), map(array_of, results))
    return result, flags


def _copy(walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value] | None:
    table, *others = operands
    if others or not keeps_values(eqn):
        return None
    (array,) = bind(eqn, [table.array])
    if "new_dtype" in eqn.params:
        (stored,) = bind(eqn, [table.stored], new_dtype=table.stored.dtype)  # It may reshard too.
        return [_Table(array, "", stored, (*table.casts, array.dtype))]
    (stored,) = bind(eqn, [table.stored])
    return [_Table(array, "", stored, table.casts)]


def _gather(flags: list[Array], walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value]:
    table, indices = operands
    is_filled = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    # The value to fill with is one of the last dtype, which the stored one may not hold.
    changes = {"fill_value": 0} if is_filled and table.casts else {}
    axes = index_axes(eqn)
    is_single = math.prod(indices.shape[:-1]) == 1
    if axes and is_single and not eqn.params["dimension_numbers"].operand_batching_dims:
        # XLA would make a slice of this lookup.
        twice = jnp.concatenate([indices, indices])
        (rows,) = bind(eqn, [table.stored, twice], unique_indices=False, **changes)
        rows = lax.slice_in_dim(_finish(flags, table, rows), 0, 1, axis=axes[0])
    else:
        (rows,) = bind(eqn, [table.stored, indices], **changes)
        rows = _finish(flags, table, rows)
    if changes:
        rows = jnp.where(is_in_range(eqn, indices, rows), rows, eqn.params["fill_value"])
    return [rows]


def _slice(
    flags: list[Array], walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]
) -> list[Value] | None:
    """For a slice, XLA would collect a split table, or read it at each use. This is a gather."""
    table, *starts = operands
    (result,) = bind(eqn, [table.array, *starts])
    n_rows = len(result)
    if n_rows in (0, len(table.array)):
        return None
    if starts:
        first = jnp.clip(jnp.asarray(starts[0]).astype(int), 0, len(table.array) - n_rows)
        ids = first + jnp.arange(n_rows)
        starts[0] = jnp.zeros_like(starts[0])
        changes = {}
    else:
        names = "start_indices", "limit_indices", "strides"
        start, limit, stride = (eqn.params[name] or (1,) * result.ndim for name in names)
        ids = jnp.arange(start[0], limit[0], stride[0])
        of_rows = (0, *start[1:]), (n_rows, *limit[1:]), (1, *stride[1:])
        changes = dict(zip(names, of_rows, strict=True))
    rows = look_up(table.stored, jnp.resize(ids, (max(n_rows, 2),)), mode="clip")
    (rows,) = bind(eqn, [_finish(flags, table, rows), *starts], **changes)
    return [split_like(rows, result)]


def _finish(flags: list[Array], table: _Table, rows: Array) -> Array:
    """Note that some stored `rows` have been read, and cast them as the table was."""
    if _NEEDS_ORDER:
        # Without the barrier, XLA repeats the lookup for each use, and the flag follows only one.
        rows = lax.optimization_barrier(rows)
        flags.append(any_true(jnp.real(rows) < jnp.real(rows)))
    for dtype in table.casts:
        rows = rows.astype(dtype)
    return rows
