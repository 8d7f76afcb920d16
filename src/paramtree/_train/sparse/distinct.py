"""Summing the rows of equal ids, in arrays whose size does not depend on the ids."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.arrays import Array
from paramtree._base.axes import whole_on_auto_axes
from paramtree._base.mapped import vary_like
from paramtree._base.rows import Rows
from paramtree._base.sums import any_true

# Multiplying by an odd number and keeping the top bits spreads ids that follow a pattern. This one
# is 2**32 over the golden ratio, and each round of hashing takes its next power.
_MULTIPLIER = np.uint32(0x9E3779B1)
_SLOTS_FOR_EACH_ID = 4


def sum_equal_ids(rows: Rows, n_rows: int) -> Rows:
    """The first position of each id gets its sum. The others get zeros and the id `n_rows`."""
    ids = whole_on_auto_axes(rows.ids)
    # XLA's sort is slow on the CPU, and on an accelerator a loop would make the host wait.
    first = lax.platform_dependent(ids, cpu=_first_by_hashing, default=_first_by_sorting)
    first = jnp.where(ids < n_rows, first, len(ids))
    sums = (
        jnp.zeros_like(rows.values)
        .at[first]
        .add(rows.values, mode="drop", wrap_negative_indices=False)
    )
    is_first = first == jnp.arange(len(ids), dtype=first.dtype)
    return Rows(jnp.where(is_first, ids, n_rows), sums)


def _first_by_sorting(ids: Array) -> Array:
    """For each position, the first one that has the same id."""
    positions = vary_like(jnp.arange(len(ids), dtype=np.int32), ids)
    ordered, order = lax.sort((ids, positions), num_keys=1, is_stable=True)
    starts_run = ordered != jnp.roll(ordered, 1)
    start = lax.cummax(jnp.where(starts_run, positions, 0))
    return positions.at[order].set(order[start], unique_indices=True)


class _Search(NamedTuple):
    first: Array  # The number of ids, where it is not found yet.
    multiplier: Array


def _first_by_hashing(ids: Array) -> Array:
    """As `_first_by_sorting`. The earliest id in a slot is settled, and the others try again."""
    n = len(ids)
    bits = min((_SLOTS_FOR_EACH_ID * n - 1).bit_length(), 30)
    positions = jnp.arange(n, dtype=np.int32)

    def one_round(search: _Search) -> _Search:
        is_open = search.first == n
        slots = (ids.astype(np.uint32) * search.multiplier >> np.uint32(32 - bits)).astype(np.int32)
        table = jnp.full(2**bits, n - 1, np.int32)
        table = table.at[slots].min(jnp.where(is_open, positions, n - 1), mode="promise_in_bounds")
        earliest = table.at[slots].get(mode="promise_in_bounds")
        is_settled = is_open & (ids.at[earliest].get(mode="promise_in_bounds") == ids)
        first = jnp.where(is_settled, earliest, search.first)
        return _Search(first, search.multiplier * _MULTIPLIER)

    # Selections put both on the mesh of `ids`, which `vmap` over an Explicit axis needs.
    start = _Search(jnp.where(True, n, ids), jnp.where(True, _MULTIPLIER, ids[0].astype(np.uint32)))
    last: _Search = lax.while_loop(lambda search: any_true(search.first == n), one_round, start)
    return last.first
