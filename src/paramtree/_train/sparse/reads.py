"""Making the loss's own lookups read a table in place.

Left alone, XLA may cast a whole table before it looks up some rows. It may also copy a table, if it
cannot tell that each read comes before the step's write.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from paramtree._base.arrays import Array
from paramtree._base.dtypes import DType
from paramtree._base.sums import any_true
from paramtree._jaxpr.calls import inline_checkpoint, through_jit
from paramtree._jaxpr.copies import COPIES, keeps_values
from paramtree._jaxpr.walk import Rule, StandIn, Value, Walk, array_of, bind

T = TypeVar("T")
# Later versions order such reads and writes themselves.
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
        **dict.fromkeys(["gather", "dynamic_slice", "slice"], partial(_look_up, flags)),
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


def _look_up(flags: list[Array], walk: Walk, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Value]:
    table, *indices = operands
    (rows,) = bind(eqn, [table.stored, *indices])
    if _NEEDS_ORDER:
        # Without the barrier, XLA repeats the lookup for each use, and the flag follows only one.
        rows = lax.optimization_barrier(rows)
        flags.append(any_true(jnp.real(rows) < jnp.real(rows)))
    for dtype in table.casts:
        rows = rows.astype(dtype)
    return [rows]
