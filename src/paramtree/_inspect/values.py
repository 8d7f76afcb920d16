"""What a summary tells of a leaf's values. Nothing here runs a collective, so one process may ask."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import HOST_ARRAYS, Array, blocks
from paramtree._base.devices import distinct_shards
from paramtree._base.dtypes import is_complex, is_float0, is_floating, is_key, widen
from paramtree._base.offload import to_device_memory
from paramtree._base.tracing import is_concrete
from paramtree._exec.regroup import regroup
from paramtree._inspect.statistics import count_nonfinite, nonfinite_leaves
from paramtree._layout.layout import Layout
from paramtree._layout.masks import Mask

BINS = 20
_SAMPLE, _TRANSFER = 2**15, 2**20


class Values(NamedTuple):
    """About the finite values of a leaf, or their magnitudes if it is complex."""

    mean: float
    std: float
    low: float
    high: float
    counts: Sequence[int]  # In equal bins from `low` to `high`.
    is_sample: bool  # `low` and `high` are never a sample's.
    is_local_part: bool = False  # Other processes hold the rest.

    def moments(self, plus_minus: str) -> str:
        if self.low == self.high:
            return self._constant()
        return f"{self.mean:.3g} {plus_minus} {self.std:.3g}" + " (sample)" * self.is_sample

    def span(self) -> str:
        span = self._constant() if self.low == self.high else f"{self.low:.3g} to {self.high:.3g}"
        return span + " (this process)" * self.is_local_part

    def _constant(self) -> str:
        is_count = self.low.is_integer() and abs(self.low) < 2**32
        return f"{self.low:,.0f}" if is_count else f"{self.low:.3g}"


def _finite(x: Array) -> Iterator[Any]:
    for block in blocks(x):
        block = (np.abs(block) if is_complex(x.dtype) else block).astype(np.float64)
        if (block := block[np.isfinite(block)]).size:
            yield block


def values_of(x: Array, ends: Any = None) -> Values | None:
    """`None` where the NumPy array `x` has no finite value. A sample needs its leaf's `ends`."""
    is_sample, ends = ends is not None, _ends(x) if ends is None else ends
    if not ends.size:
        return None
    low, high = float(np.min(ends)), float(np.max(ends))
    x = ends if next(_finite(x), None) is None else x
    # Each value goes by its place from 0 to 1, so that no sum leaves the range of float64.
    half, counts, rows = high / 2 - low / 2, np.zeros(BINS, int), []
    for block in _finite(x):
        places = (block / 2 - low / 2) / half if half else np.full(block.size, 0.5)
        counts += np.bincount(np.clip(places * BINS, 0, BINS - 1).astype(int), minlength=BINS)
        rows.append((block.size, places.mean(), places.var(), np.sum(block / x.size)))
    if half:  # A sample may have missed the extremes.
        counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)
    sizes, means, variances, sums = np.transpose(rows)
    variance = np.average(
        variances + (means - np.average(means, weights=sizes)) ** 2, weights=sizes
    )
    mean = float(sums.sum()) * (x.size / float(sizes.sum()))
    return Values(mean, 2 * math.sqrt(variance) * half, low, high, counts.tolist(), is_sample)


def _ends(x: Array) -> Array:
    """Some finite values of `x`, with the least and the greatest that this process holds."""
    if isinstance(x, HOST_ARRAYS):
        return np.ravel([(block.min(), block.max()) for block in _finite(x)])
    found = [_finite_ends(to_device_memory(shard)) for shard in distinct_shards(x).values()]
    ends = np.ravel(jax.device_get(found)).astype(np.float64)
    return ends[np.isfinite(ends)]


@jax.jit
def _finite_ends(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    if not is_floating(x.dtype):
        return x.min(), x.max()
    x = jnp.abs(x) if is_complex(x.dtype) else x.astype(widen(x.dtype))
    is_finite = jnp.isfinite(x)
    return x.min(initial=jnp.inf, where=is_finite), x.max(initial=-jnp.inf, where=is_finite)


def count_here(x: Array) -> tuple[Any, Any]:
    """How many NaNs and infinities this process holds of `x`."""
    rows: list[Any]
    if not isinstance(x, HOST_ARRAYS) and not x.is_fully_addressable:
        rows = list(map(count_here, distinct_shards(x).values()))
    elif isinstance(x, HOST_ARRAYS) or x.size <= _SAMPLE:  # Quicker fetched than compiled for.
        rows = [(np.isnan(block).sum(), np.isinf(block).sum()) for block in blocks(np.asarray(x))]
    else:
        rows = [count_nonfinite(to_device_memory(x))]
    nan, inf = np.sum([(0, 0), *jax.device_get(rows)], axis=0).tolist()
    return nan, inf


def nonfinite(layout: Layout, buffers: Sequence[Array]) -> dict[str, tuple[int, int]]:
    """`count_here` by path, for the leaves that have any."""
    with jax.core.eval_context():
        readable = layout.subset(_readable(layout, buffers))
        return nonfinite_leaves(readable, regroup(readable, (layout, buffers)), count_here)


def sample_values(
    layout: Layout, buffers: Sequence[Array], wanted: Collection[Any]
) -> dict[int, Values]:
    """The `Values` of the leaves at the positions `wanted`. A large leaf gives a sample."""
    mask = bytes(i in wanted and has for i, has in enumerate(_readable(layout, buffers)))
    with jax.core.eval_context():
        leaves = regroup(layout.unpacked().subset(mask), (layout, buffers))
        found = list(map(_values_of_leaf, leaves))
    positions = (i for i, chosen in enumerate(mask) if chosen)
    return {i: values for i, values in zip(positions, found, strict=True) if values}


def _values_of_leaf(x: Array) -> Values | None:
    sample = _sample(x)
    if sample.size == x.size:
        return values_of(sample)
    parts = [x] if isinstance(x, HOST_ARRAYS) else distinct_shards(x).values()
    here = sum(part.size for part in parts)
    values = values_of(sample, _ends(x))
    return values and values._replace(is_local_part=here < x.size)


def _readable(layout: Layout, buffers: Sequence[Array]) -> Mask:
    has_numbers = [
        (isinstance(x, HOST_ARRAYS) or (is_concrete(x) and not x.is_deleted()))
        and not (is_key(x.dtype) or is_float0(x))
        for x in buffers
    ]
    return bytes(has_numbers[place[0]] for place in layout.places)


def _sample(x: Array) -> Array:
    """The values of `x` on the host: all of them, or some at random from one shard."""
    if not isinstance(x, HOST_ARRAYS) and (x.size > _TRANSFER or not x.is_fully_addressable):
        x = to_device_memory(x.addressable_data(0))
    if x.size <= _TRANSFER:
        return np.asarray(x)
    # Even strides would see only the corners of a convolution's windows.
    places = np.random.default_rng(0).integers(x.shape, size=(_SAMPLE, x.ndim), dtype=np.uint32)
    return np.asarray(x[tuple(places.T)] if isinstance(x, np.ndarray) else _take(x, places))


@jax.jit
def _take(x: jax.Array, places: jax.Array) -> jax.Array:
    return x[tuple(places.T)]
