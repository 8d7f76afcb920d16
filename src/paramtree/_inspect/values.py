"""What a summary tells of a leaf's values.

Nothing here runs a collective, so one process may ask for a summary while the others do not.
"""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import HOST_ARRAYS, AnyArray, Array, HostArray, blocks
from paramtree._base.devices import distinct_shards
from paramtree._base.dtypes import is_complex, is_float0, is_floating, is_key, widen
from paramtree._base.offload import to_device_memory
from paramtree._base.tracing import is_concrete
from paramtree._exec.regroup import Source, regroup
from paramtree._inspect.statistics import NonFinite, count_nonfinite, nonfinite_leaves
from paramtree._layout.masks import Mask

_BINS = 20
_MAX_FETCHED = 2**20  # An array of more elements is sampled, and not fetched whole.
_SAMPLE_SIZE = 2**15


class Values(NamedTuple):
    """About the finite values of a leaf, or their magnitudes if it is complex."""

    mean: float
    std: float
    low: float
    high: float
    counts: Sequence[int]  # A histogram, in equal bins from `low` to `high`.
    is_sample: bool  # Even then, `low` and `high` are exact.
    is_local_part: bool = False  # Whether other processes hold a part that was not read.

    def moments(self, plus_minus: str) -> str:
        if self.low == self.high:
            return self._constant()
        text = f"{self.mean:.3g} {plus_minus} {self.std:.3g}"
        return f"{text} (sample)" if self.is_sample else text

    def span(self) -> str:
        text = self._constant() if self.low == self.high else f"{self.low:.3g} to {self.high:.3g}"
        return f"{text} (this process)" if self.is_local_part else text

    def _constant(self) -> str:
        is_count = self.low.is_integer() and abs(self.low) < 2**32
        return f"{self.low:,.0f}" if is_count else f"{self.low:.3g}"


def _finite_blocks(x: HostArray) -> Iterator[HostArray]:
    """The finite values of `x` as float64, in pieces that are not empty."""
    for block in blocks(x):
        real = np.abs(block) if is_complex(x.dtype) else block
        wide = real.astype(np.float64)
        finite = wide[np.isfinite(wide)]
        if finite.size:
            yield finite


def values_of(x: HostArray, extremes: HostArray | None = None) -> Values | None:
    """Describe `x`, or return `None` if it has no finite value.

    Where `x` is a sample, pass the `extremes` of the leaf that it was taken from.
    """
    is_sample = extremes is not None
    if extremes is None:
        extremes = _extremes(x)
    if not extremes.size:
        return None
    low = float(np.min(extremes))
    high = float(np.max(extremes))
    if next(_finite_blocks(x), None) is None:  # The sample has missed every finite value.
        x = extremes

    # The variance is taken of each value's position from 0 to 1 between `low` and `high`, and all
    # differences are of halves. Otherwise large float64 values would overflow.
    half_range = high / 2 - low / 2
    counts = np.zeros(_BINS, int)
    per_block = []
    for block in _finite_blocks(x):
        positions = (block / 2 - low / 2) / half_range if half_range else np.full(block.size, 0.5)
        bins = np.clip(positions * _BINS, 0, _BINS - 1).astype(int)
        counts += np.bincount(bins, minlength=_BINS)
        per_block.append((block.size, positions.mean(), positions.var(), np.sum(block / x.size)))
    if half_range:  # A sample may have missed the extremes, whose bins must not look empty.
        counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)

    sizes, means, variances, shares_of_mean = np.transpose(per_block)
    between_blocks = (means - np.average(means, weights=sizes)) ** 2
    variance = np.average(variances + between_blocks, weights=sizes)
    mean = float(shares_of_mean.sum()) * (x.size / float(sizes.sum()))
    std = 2 * math.sqrt(variance) * half_range
    return Values(mean, std, low, high, counts.tolist(), is_sample)


def _extremes(x: AnyArray) -> HostArray:
    """Some finite values of `x`, among them the least and the greatest that this process holds."""
    if isinstance(x, HOST_ARRAYS):
        return np.ravel([(block.min(), block.max()) for block in _finite_blocks(x)])
    found = [_finite_extremes(to_device_memory(shard)) for shard in distinct_shards(x).values()]
    extremes = np.ravel(jax.device_get(found)).astype(np.float64)
    return extremes[np.isfinite(extremes)]


@jax.jit
def _finite_extremes(x: Array) -> tuple[Array, Array]:
    if not is_floating(x.dtype):
        return x.min(), x.max()
    x = jnp.abs(x) if is_complex(x.dtype) else x.astype(widen(x.dtype))
    is_finite = jnp.isfinite(x)
    return x.min(initial=jnp.inf, where=is_finite), x.max(initial=-jnp.inf, where=is_finite)


def count_here(x: AnyArray) -> NonFinite:
    """How many NaNs and infinities this process holds of `x`."""
    if not isinstance(x, HOST_ARRAYS):
        if not x.is_fully_addressable:
            return _total(map(count_here, distinct_shards(x).values()))
        if x.size > _SAMPLE_SIZE:  # To fetch a smaller array is quicker than to compile for it.
            return NonFinite(*count_nonfinite(to_device_memory(x)).tolist())
    return _total(map(_count_on_host, blocks(np.asarray(x))))


def _count_on_host(x: HostArray) -> NonFinite:
    return NonFinite(int(np.isnan(x).sum()), int(np.isinf(x).sum()))


def _total(parts: Iterable[NonFinite]) -> NonFinite:
    counts = list(parts)
    return NonFinite(sum(part.nan for part in counts), sum(part.inf for part in counts))


def nonfinite(tree: Source) -> dict[str, NonFinite]:
    """`count_here` by path, for the leaves that have any."""
    # Inside a JAX transform, work on concrete arrays would otherwise be traced too.
    with jax.core.eval_context():
        readable = tree.layout.subset(_readable(tree))
        return nonfinite_leaves(Source(readable, regroup(readable, tree)), count_here)


def sample_values(tree: Source, wanted: Container[int]) -> dict[int, Values]:
    """The `Values` of the leaves at the positions `wanted`. A large leaf gives a sample."""
    mask = bytes(i in wanted and is_readable for i, is_readable in enumerate(_readable(tree)))
    with jax.core.eval_context():
        leaves = regroup(tree.layout.unpacked().subset(mask), tree)
        found = list(map(_values_of_leaf, leaves))
    positions = (i for i, chosen in enumerate(mask) if chosen)
    return {i: values for i, values in zip(positions, found, strict=True) if values}


def _values_of_leaf(x: AnyArray) -> Values | None:
    sample = _sample(x)
    if sample.size == x.size:
        return values_of(sample)
    values = values_of(sample, _extremes(x))
    if values is None or isinstance(x, HOST_ARRAYS):
        return values
    size_here = sum(shard.size for shard in distinct_shards(x).values())
    return values._replace(is_local_part=size_here < x.size)


def _readable(tree: Source) -> Mask:
    """The leaves that hold numbers: no tracers, abstract shapes, deleted arrays or keys."""
    has_numbers = list(map(_has_numbers, tree.buffers))
    return bytes(has_numbers[place.buffer] for place in tree.layout.places)


def _has_numbers(x: object) -> bool:
    if isinstance(x, HOST_ARRAYS):
        return not is_float0(x)
    return is_concrete(x) and not (x.is_deleted() or is_key(x.dtype) or is_float0(x))


def _sample(x: AnyArray) -> HostArray:
    """The values of `x` on the host: all of them, or some at random from one shard."""
    if not isinstance(x, HOST_ARRAYS) and (x.size > _MAX_FETCHED or not x.is_fully_addressable):
        x = to_device_memory(x.addressable_data(0))
    if x.size <= _MAX_FETCHED:
        return np.asarray(x)
    # The indices are random, since even strides would see only the corners of a convolution's
    # windows.
    rng = np.random.default_rng(0)
    indices = rng.integers(x.shape, size=(_SAMPLE_SIZE, x.ndim), dtype=np.uint32)
    if isinstance(x, np.ndarray):
        return np.asarray(x[tuple(indices.T)])
    return np.asarray(_take(x, indices))


@jax.jit
def _take(x: Array, indices: Array) -> Array:
    return x[tuple(indices.T)]
