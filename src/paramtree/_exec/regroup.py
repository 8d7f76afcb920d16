"""Moving parameters between groupings: the one choice between whole buffers and their parts.

Packing, unpacking, raveling, and reading or writing part of a `Packed` are all `regroup`.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding

from paramtree._base.arrays import Array, PyTree, Shape, cast
from paramtree._base.axes import in_windows, split_like, unsplit
from paramtree._base.devices import ambient_settings, gather
from paramtree._base.dtypes import DType, is_complex, widest
from paramtree._base.offload import is_offloaded, to_memory_of
from paramtree._base.shardings import are_together, distinct, sharding_of, shardings_of
from paramtree._base.tracing import tracing
from paramtree._exec.guards import check_alive
from paramtree._exec.program import Columns, Program, keep_placement
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.picks import getter

Source = tuple[Layout, Sequence[Array]]
_Spans = tuple[tuple[int, int, Shape | None], ...]  # The start, the stop and the shape of each cut.
_Call = Callable[..., Any]
_Getter = Callable[[Sequence[Array]], Buffers]

# A gather's index costs memory, so one is used only up to this many entries.
_MAX_INDEX = 2**22
# Beyond this many runs, one gather compiles faster than a cut for each.
_MAX_RUNS = 64
# A window of more elements is not joined apart, which would cost a pass over memory and a copy.
_MAX_JOINED_TWICE = 2**22
_FLAT = (-1,)


class _Run(NamedTuple):
    """Neighbours in a source buffer that are neighbours in the result too."""

    buffer: int
    start: int
    stop: int
    shape: Shape | None  # What to reshape the cut to. `None`: the source buffer is not cut.
    ndim: int  # How many trailing axes are flattened into the result.


def regroup(
    layout: Layout,
    *sources: Source,
    dtypes: Sequence[DType] | None = None,
    place: Sharding | None = None,
) -> Buffers:
    """Build the buffers of `layout`, with each parameter taken from the first source that has it.

    A buffer that a source already has is passed on as it is. Any other is cut and joined, in
    `dtypes` or else in the widest dtype of its members. A caller that knows all buffers to be in
    the memory of one `place` spares the look at each.
    """
    if sources[0][0] is layout and dtypes is None:
        return tuple(sources[0][1])
    for source, given in sources:
        source.check_buffers(given)
    pool = [buffer for _, given in sources for buffer in given]
    plan, is_traced = _plan(layout, *(source for source, _ in sources)), tracing()
    call = partial(_call, place)
    if not is_traced and place is None:
        check_alive(plan.names, plan.pick_read(pool))
    for buffer, spans, windows in plan.cuts:
        if is_traced or len(windows) == 1:
            pool += call(_split, spans, [pool[buffer]])
            continue
        for start, spans in windows:  # The start is an operand, so that windows share a program.
            pool += call(_split_window, spans, [pool[buffer]], start)
    for join in plan.joins:
        members = (pool[run.buffer].dtype for run in join.runs)
        dtype = widest(members) if dtypes is None else dtypes[join.result]
        pool.append((_gather if join.block else _join)(call, pool, join, dtype))
    results = plan.pick_results(pool)
    return results if dtypes is None else _in_dtypes(results, dtypes)


def needs_windows(layout: Layout, *sources: Layout) -> bool:
    """Whether this `regroup` is too long to compile as one program."""
    plan = _plan(layout, *sources)
    joined = (join.runs for join in plan.joins if not join.block)
    return any(len(in_windows(parts)) > 1 for parts in (*joined, *(cut.spans for cut in plan.cuts)))


class _Cut(NamedTuple):
    buffer: int
    spans: _Spans
    windows: list[tuple[np.int32, _Spans]]  # The start of each, and its spans from there.


class _Join(NamedTuple):
    result: int
    runs: list[_Run]
    block: int  # The size of the rows to gather, or 0.
    pick: _Getter
    ndims: tuple[int, ...]
    sizes: list[int]  # Of each window.


class _Plan(NamedTuple):
    """What follows from the layouts. It picks from a pool: the sources, the cuts, the joins."""

    cuts: list[_Cut]
    joins: list[_Join]
    pick_results: _Getter
    pick_read: _Getter
    names: list[str]  # Of the source buffers that are read.


@lru_cache(CACHE_SIZE)
def _plan(layout: Layout, *sources: Layout) -> _Plan:
    names = [name for source in sources for name in source.buffer_names]
    wanted = [_runs(layout, group, sources) for group in layout.groups]
    blocks, to_cut = list(map(_block, wanted)), dict[int, list[_Run]]()
    for runs, block in zip(wanted, blocks, strict=True):
        for run in runs:
            if run.shape is not None and not block:
                to_cut.setdefault(run.buffer, []).append(run)
    cuts, in_pool, positions = [], dict[_Run, int](), itertools.count(len(names))
    for buffer, runs in to_cut.items():
        runs.sort(key=attrgetter("start", "stop"))
        in_pool |= {run: next(positions) for run in runs}
        windows = [(np.int32(w[0].start), _spans(w, w[0].start)) for w in in_windows(runs)]
        cuts.append(_Cut(buffer, _spans(runs, 0), windows))
    joins, results = list[_Join](), []
    for n, (runs, block) in enumerate(zip(wanted, blocks, strict=True)):
        parts = [in_pool.get(run, run.buffer) for run in runs]
        if len(runs) > 1 or runs[0].ndim:
            ndims = tuple(run.ndim for run in runs)
            sizes = [sum(run.stop - run.start for run in window) for window in in_windows(runs)]
            joins.append(_Join(n, runs, block, getter(parts), ndims, sizes))
            parts = [next(positions)]
        results += parts
    read = getter(sorted({run.buffer for runs in wanted for run in runs}))
    return _Plan(cuts, joins, getter(results), read, list(read(names)))


def _runs(layout: Layout, group: Sequence[int], sources: Sequence[Layout]) -> list[_Run]:
    """Where the members of one buffer of `layout` come from."""
    runs: list[_Run] = []
    for i in group:
        path, wanted = layout.paths[i], layout.packed_shapes.get(i)
        k = next(k for k, source in enumerate(sources) if path in source.index)
        source, j = sources[k], sources[k].index[path]
        (in_source, start, stop), shape = source.places[j], source.packed_shapes.get(j)
        buffer = in_source + sum(len(earlier.groups) for earlier in sources[:k])
        if shape is None:  # It is a buffer of its own.
            runs.append(_Run(buffer, 0, math.prod(wanted or ()), None, len(wanted or ())))
        elif shape != wanted:  # It is cut out, and takes its shape.
            runs.append(_Run(buffer, start, stop, shape, len(wanted or ())))
        elif runs and (runs[-1].buffer, runs[-1].stop, runs[-1].shape) == (buffer, start, _FLAT):
            runs[-1] = runs[-1]._replace(stop=stop)  # It stays beside its neighbour.
        else:
            runs.append(_Run(buffer, start, stop, _FLAT, 1))
    is_whole = (
        len(runs) == 1 and runs[0].shape == _FLAT and len(source.groups[in_source]) == len(group)
    )
    return [_Run(buffer, 0, 0, None, 0)] if is_whole else runs


def _block(runs: Sequence[_Run]) -> int:
    """The size of the rows to gather, or 0 where cutting and joining is the better way.

    Many short runs from a few buffers compile a hundred times faster as one gather.
    """
    if len(runs) <= _MAX_RUNS or len({run.buffer for run in runs}) > _MAX_RUNS:
        return 0
    if any(run.shape not in (None, _FLAT) for run in runs):
        return 0
    block = math.gcd(*(edge for run in runs for edge in (run.start, run.stop)))
    small = sum(run.stop - run.start for run in runs) <= block * _MAX_INDEX
    return block if small else 0


def _call(
    place: Sharding | None, fn: _Call, static: Hashable, arrays: Sequence[Array], *indices: Any
) -> Any:
    """`fn(static, arrays, *indices)`. Outside a trace it is one compiled call."""
    if tracing():
        return fn(static, arrays, *indices)
    shardings = shardings_of(arrays) if place is None else [place]
    found = distinct(shardings)
    program = _program(found[0] if found else None, ambient_settings())
    column = tuple(arrays) if are_together(found) else gather(arrays)
    _, result = program([], [column], indices, (fn, static))
    if offloaded := next(filter(is_offloaded, found), None):
        model = arrays[shardings.index(offloaded)]
        return jax.tree.map(lambda x: to_memory_of(x, model), result)
    return result


@lru_cache(CACHE_SIZE)
def _program(anchor: Sharding | None, settings: Hashable) -> Program:
    def body(written: Columns, read: Columns, indices: PyTree, static: Any) -> tuple[Columns, Any]:
        return [], static[0](static[1], read[0], *indices)

    return Program(keep_placement(body), [], anchor, donate=False)


def _convert(x: Array, dtype: DType) -> Array:
    # A real leaf comes back from a complex vector.
    return cast(x.real if is_complex(x.dtype) and not is_complex(dtype) else x, dtype)


def _in_dtypes(buffers: Buffers, dtypes: Sequence[DType]) -> Buffers:
    by_sharding, results = dict[Sharding | None, list[int]](), list(buffers)
    for i in [i for i, x in enumerate(buffers) if x.dtype != dtypes[i]]:
        by_sharding.setdefault(None if tracing() else sharding_of(buffers[i]), []).append(i)
    for window in (window for same in by_sharding.values() for window in in_windows(same)):
        pick = getter(window)
        converted = _call(None, _convert_all, pick(dtypes), pick(buffers))
        for i, x in zip(window, converted, strict=True):
            results[i] = x
    return tuple(results)


def _convert_all(dtypes: Sequence[DType], arrays: Sequence[Array]) -> list[Array]:
    return list(map(_convert, arrays, dtypes))


def _spans(runs: Sequence[_Run], origin: int) -> _Spans:
    return tuple((run.start - origin, run.stop - origin, run.shape) for run in runs)


def _split_window(spans: _Spans, arrays: Sequence[Array], start: jax.Array) -> list[Array]:
    window = lax.dynamic_slice_in_dim(unsplit(arrays[0], 1), start, spans[-1][1], axis=-1)
    return _split(spans, [window])


def _split(spans: _Spans, arrays: Sequence[Array]) -> list[Array]:
    # The derivative of one `split` is one concatenate, where that of each slice would be a pad.
    (buffer,), sizes, wanted, at = arrays, [], [], 0
    for start, stop, _ in spans:
        if start > at:
            sizes.append(start - at)
        wanted.append(len(sizes))
        sizes.append(stop - start)
        at = stop
    if buffer.shape[-1] > at:
        sizes.append(buffer.shape[-1] - at)
    parts = lax.split(unsplit(buffer, 1), sizes, axis=buffer.ndim - 1)
    return [
        parts[i] if shape == _FLAT else parts[i].reshape(buffer.shape[:-1] + shape)
        for i, (_, _, shape) in zip(wanted, spans, strict=True)
    ]


def _join(call: _Call, pool: Sequence[Array], join: _Join, dtype: DType) -> Array:
    parts: Sequence[Array] = join.pick(pool)
    ndims: Sequence[int] = join.ndims
    if len(join.sizes) > 1 and not tracing():
        batch = math.prod(parts[0].shape[: parts[0].ndim - ndims[0]])
        windows = zip(in_windows(parts), in_windows(ndims), join.sizes, strict=True)
        parts, ndims = [], []
        for window, window_ndims, size in windows:
            if batch * size <= _MAX_JOINED_TWICE:
                window, window_ndims = [call(_concatenate, (window_ndims, dtype), window)], [1]
            parts += window
            ndims += window_ndims
    return call(_concatenate, (tuple(ndims), dtype), parts)


def _concatenate(static: tuple[Sequence[int], Any], parts: Sequence[Array]) -> Any:
    (ndims, dtype), flat = static, list[Any]()
    for x, ndim in zip(parts, ndims, strict=True):
        lead, trailing = x.shape[: x.ndim - ndim], x.shape[x.ndim - ndim :]
        x = _convert(unsplit(jnp.asarray(x), ndim).reshape((*lead, math.prod(trailing))), dtype)
        flat.append(split_like(x, flat[0]) if flat else x)
    return jnp.concatenate(flat, axis=-1)


def _gather(call: _Call, buffers: Sequence[Array], join: _Join, dtype: DType) -> Array:
    """The runs, joined, by moving rows of `block` elements."""
    runs, block = join.runs, join.block
    lengths = np.array([run.stop - run.start for run in runs]) // block
    shifts = np.array([run.start for run in runs]) // block - (lengths.cumsum() - lengths)
    # For each row of the result, the source buffer that has it, and its row there.
    owners = np.repeat([run.buffer for run in runs], lengths)
    rows = (np.arange(lengths.sum()) + np.repeat(shifts, lengths)).astype(np.int32)
    # All rows are taken from the largest source, and those of the others are written over them.
    # Joining the sources first would be one more pass over all of them.
    lasts = sorted({run.buffer: run for run in runs}.values(), key=lambda run: -run.stop)
    sources = [
        x if run.shape else call(_concatenate, ((run.ndim,), dtype), [x])
        for run, x in ((run, buffers[run.buffer]) for run in lasts)
    ]
    places = [np.flatnonzero(owners == run.buffer).astype(np.int32) for run in lasts[1:]]
    first = np.where(owners == lasts[0].buffer, rows, 0)
    return call(_move_rows, (block, dtype), sources, first, [(rows[at], at) for at in places])


def _move_rows(
    static: tuple[int, DType], sources: Sequence[Array], index: Array, others: Any
) -> Array:
    block, dtype = static

    def take(buffer: Array, index: Any) -> Array:
        rows = _rows(unsplit(jnp.asarray(buffer), 1), block)
        return _convert(rows.at[..., index, :].get(mode="promise_in_bounds"), dtype)

    result = take(sources[0], index)
    for other, (rows, places) in zip(sources[1:], others, strict=True):
        if len(places):
            place = result.at[..., places, :]
            result = place.set(take(other, rows), mode="promise_in_bounds", unique_indices=True)
    return result.reshape((*sources[0].shape[:-1], len(index) * block))


def _rows(buffer: Array, block: int) -> Array:
    n = buffer.shape[-1] // block
    return buffer[..., : n * block].reshape((*buffer.shape[:-1], n, block))
