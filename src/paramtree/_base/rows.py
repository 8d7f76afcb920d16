"""Reading and writing rows along an array's first axis, which may be split over devices.

These are gathers and scatters even for one row. Each device then handles the rows that it has,
where for a dynamic slice the compiler would collect the whole array on all of them.
"""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from paramtree._base.arrays import Array
from paramtree._base.axes import (
    SpecEntry,
    axis_names,
    constrain,
    explicit_axes,
    explicit_sharding,
    explicit_spec,
    gather_along,
    mesh_of,
    on_mesh,
    respec,
    without_axes,
)

Spec = tuple[SpecEntry, ...]
# Before JAX 0.12.1, XLA can corrupt an array where it should drop the write of a single row. On a
# mesh, all devices but one drop such a write, also in the derivative of a lookup. Writes of several
# rows are right, so there a single entry gets a second.
_DROPS_ONE_ROW_WRONGLY = jax.__version_info__ < (0, 12, 1)


class Rows(NamedTuple):
    """Some rows of a table's gradient. Those of equal ids add up."""

    ids: Array  # The number of the table's rows stands for none of them.
    values: Array


def look_up(x: Array, index: Array, *, mode: Literal["fill", "clip"]) -> Array:
    """The rows `index` of `x`, split as the index is. Each device of `x` gets the whole index."""
    if not index.ndim:  # JAX would make a dynamic slice of this lookup.
        return look_up(x, index[None], mode=mode).squeeze(0)
    if index.size == 1 and _DROPS_ONE_ROW_WRONGLY and on_mesh(x):
        return look_up(x, jnp.concatenate([index, index]), mode=mode)[:1]
    everywhere = gather_along(index, _axes_in(explicit_spec(x)))
    spec = rows_first(explicit_spec(everywhere), explicit_spec(x)[1:])
    rows = x.at[everywhere].get(
        mode=mode, wrap_negative_indices=False, out_sharding=_stated(spec, x, index)
    )
    sharding = rows_by_columns(index, index.ndim, x)
    return rows if sharding is None else constrain(rows, sharding)


@partial(jax.jit, static_argnames="is_distinct")  # Traced once for each shape.
def write_rows(x: Array, index: Array, rows: Array, *, is_distinct: bool) -> Array:
    """`x` with `rows` at `index`. An entry that is negative or too large writes nothing.

    On the CPU the last of equal entries wins, which spares a sort that is far slower than the
    write. A test pins that order. Elsewhere, pass the index through `last_of_equals`.
    """
    if not index.ndim:
        index = index[None]
    if index.size == 1 and _DROPS_ONE_ROW_WRONGLY:
        index, rows = _without_a_single_drop(x, index, rows)
    _, *columns = explicit_spec(x)
    whole = (None,) * index.ndim
    rows = jnp.broadcast_to(rows, index.shape + x.shape[1:])
    return x.at[respec(index, whole)].set(
        respec(rows, (*whole, *columns), x),
        mode="drop",
        unique_indices=is_distinct,
        wrap_negative_indices=False,
        out_sharding=_stated(explicit_spec(x), x, index),
    )


def _without_a_single_drop(x: Array, index: Array, rows: Array) -> tuple[Array, Array]:
    """An index and rows that write the same as these, whose index has one entry."""
    if any(map(on_mesh, (x, index, rows))):
        return jnp.concatenate([index, jnp.full_like(index, -2)]), rows  # -1 may be there.
    # On one device it is quicker to write an old row back.
    nearest = jnp.clip(index, 0, len(x) - 1)
    old = look_up(x, nearest, mode="clip")
    return nearest, jnp.where((index == nearest).all(), jnp.broadcast_to(rows, old.shape), old)


def _stated(spec: Spec, *arrays: Array) -> NamedSharding | None:
    """`spec`, on Explicit axes. Even where nothing is split, `vmap` over such an axis needs it."""
    mesh = mesh_of(*arrays)
    return NamedSharding(mesh, PartitionSpec(*spec)) if explicit_axes(mesh) else None


def last_of_equals(index: Array) -> Array:
    """Make sure that of equal entries, `write_rows` writes the last.

    An accelerator writes them in any order, so there the others are dropped. The CPU writes them
    in turn, and its sort would take thirty times as long as a write of short rows.
    """
    index = respec(index, (None,) * index.ndim)
    kept: Array = lax.platform_dependent(index, cpu=lambda x: x, default=_drop_earlier_equals)
    return kept


def _drop_earlier_equals(index: Array) -> Array:
    flat = index.reshape(-1)
    order = jnp.argsort(flat, stable=True)
    ordered = flat[order]
    is_last = jnp.append(ordered[:-1] != ordered[1:], True)
    kept = jnp.where(is_last, ordered, -1)
    return flat.at[order].set(kept, unique_indices=True).reshape(index.shape)


def rows_by_columns(x: Array, ndim: int, w: Array) -> NamedSharding | None:
    """On Explicit axes, the sharding with the first `ndim` axes of `x` and the rest of `w`."""
    return explicit_sharding(rows_first(explicit_spec(x)[:ndim], explicit_spec(w)[1:]), x, w)


def rows_first(rows: Spec, columns: Spec) -> Spec:
    """Join two specs. A mesh axis may split only one axis of an array, so `columns` gives way."""
    return rows + without_axes(columns, _axes_in(rows))


def _axes_in(spec: Iterable[SpecEntry]) -> set[Hashable]:
    return {name for entry in spec for name in axis_names(entry)}
