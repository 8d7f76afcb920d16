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

from paramtree._base.arrays import Array, Shape, cast
from paramtree._base.axes import in_windows, split_like, unsplit
from paramtree._base.devices import gather, jax_options
from paramtree._base.dtypes import DType, is_complex, widest
from paramtree._base.offload import is_offloaded, to_memory_of
from paramtree._base.shardings import are_together, distinct, sharding_of, shardings_of
from paramtree._base.tracing import tracing
from paramtree._exec.guards import check_alive
from paramtree._exec.program import (
    Columns,
    Outputs,
    Program,
    Scalars,
    keep_placement,
    with_operands_on_device,
)
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout
from paramtree._layout.picks import getter

_Call = Callable[..., Any]
_Getter = Callable[[Sequence[Array]], Buffers]

# A gather's index costs memory, so one is used only up to this many entries.
_MAX_INDEX = 2**22
# Beyond this many runs, one gather compiles faster than a cut for each.
_MAX_RUNS = 64
# A window of more elements is not joined apart, which would cost a pass over memory and a copy.
_MAX_JOINED_TWICE = 2**22
_FLAT = (-1,)


class Source(NamedTuple):
    """Buffers, and the layout that says which parameters they hold."""

    layout: Layout
    buffers: Sequence[Array]


class _Span(NamedTuple):
    """One cut of a buffer."""

    start: int
    stop: int
    shape: Shape


_Spans = tuple[_Span, ...]


class _Run(NamedTuple):
    """Neighbours in a source buffer that are neighbours in the result too."""

    buffer: int
    start: int
    stop: int
    shape: Shape | None  # What to reshape the cut to. `None`: the source buffer is not cut.
    ndim: int  # How many trailing axes are flattened into the result.


def regroup(
    layout: Layout,
    *sources: tuple[Layout, Sequence[Array]],
    dtypes: Sequence[DType] | None = None,
    place: Sharding | None = None,
) -> Buffers:
    """Build the buffers of `layout`, with each parameter taken from the first source that has it.

    A buffer that a source already has is passed on as it is. Any other is cut and joined, in
    `dtypes` or else in the widest dtype of its members. A caller that knows all buffers to be in
    the memory of one `place` spares the look at each.
    """
    first_layout, first_buffers = sources[0]
    if first_layout is layout and dtypes is None:
        return tuple(first_buffers)
    for source, given in sources:
        source.check_buffers(given)
    pool = [buffer for _, given in sources for buffer in given]
    plan = _plan(layout, *(source for source, _ in sources))
    is_traced = tracing()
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
        build = _gather if join.block else _join
        pool.append(build(call, pool, join, dtype))
    results = plan.pick_results(pool)
    return results if dtypes is None else _in_dtypes(results, dtypes)


def needs_windows(layout: Layout, *sources: Layout) -> bool:
    """Whether this `regroup` is too long to compile as one program."""
    plan = _plan(layout, *sources)
    has_long_join = any(len(join.sizes) > 1 and not join.block for join in plan.joins)
    return has_long_join or any(len(cut.windows) > 1 for cut in plan.cuts)


class _Cut(NamedTuple):
    buffer: int
    spans: _Spans
    windows: list[tuple[np.int32, _Spans]]  # The start of each, and its spans from there.


class _Join(NamedTuple):
    result: int  # The position of the joined buffer among the results.
    runs: list[_Run]
    block: int  # The size of the rows to gather, or 0.
    pick: _Getter  # Takes the array of each run from the pool.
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
    owners = _find_owners(layout, sources)
    wanted = [_runs(layout, group, owners) for group in layout.groups]
    blocks = list(map(_block, wanted))

    to_cut: dict[int, list[_Run]] = {}
    for runs, block in zip(wanted, blocks, strict=True):
        for run in runs:
            if run.shape is not None and not block:
                to_cut.setdefault(run.buffer, []).append(run)
    cuts = []
    in_pool: dict[_Run, int] = {}
    positions = itertools.count(len(names))  # The pool's next free places, after the sources.
    for buffer, runs in to_cut.items():
        runs.sort(key=attrgetter("start", "stop"))
        in_pool |= {run: next(positions) for run in runs}
        windows = [(np.int32(w[0].start), _spans(w, w[0].start)) for w in in_windows(runs)]
        cuts.append(_Cut(buffer, _spans(runs, 0), windows))

    joins = []
    results = []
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


def _find_owners(layout: Layout, sources: Sequence[Layout]) -> dict[str, tuple[Layout, int]]:
    """For each path the first source that has it, and where its buffers start in the pool."""
    owners: dict[str, tuple[Layout, int]] = {}
    offset = 0
    for source in sources:
        for path in source.index.keys() & layout.index.keys():
            owners.setdefault(path, (source, offset))
        offset += len(source.groups)
    return owners


def _runs(
    layout: Layout, group: Sequence[int], owners: dict[str, tuple[Layout, int]]
) -> list[_Run]:
    """Where the members of one buffer of `layout` come from."""
    runs: list[_Run] = []
    for i in group:
        path = layout.paths[i]
        wanted = layout.packed_shapes.get(i)
        source, offset = owners[path]
        in_source, start, stop = source.places[source.index[path]]
        shape = source.packed_shapes.get(source.index[path])
        buffer = offset + in_source
        if shape is None:  # It is a buffer of its own.
            runs.append(_Run(buffer, 0, math.prod(wanted or ()), None, len(wanted or ())))
        elif shape != wanted:  # It is cut out, and takes its shape.
            runs.append(_Run(buffer, start, stop, shape, len(wanted or ())))
        elif runs and (runs[-1].buffer, runs[-1].stop, runs[-1].shape) == (buffer, start, _FLAT):
            runs[-1] = runs[-1]._replace(stop=stop)  # It stays beside its neighbour.
        else:
            runs.append(_Run(buffer, start, stop, _FLAT, 1))
    is_one_run = len(runs) == 1 and runs[0].shape == _FLAT
    if is_one_run and len(source.groups[in_source]) == len(group):  # It is the whole source buffer.
        return [_Run(buffer, 0, 0, None, 0)]
    return runs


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
    place: Sharding | None, fn: _Call, static: Hashable, arrays: Sequence[Array], *indices: object
) -> Any:
    """`fn(static, arrays, *indices)`. Outside a trace it is one compiled call."""
    if tracing():
        return fn(static, arrays, *indices)
    shardings = shardings_of(arrays) if place is None else [place]
    found = distinct(shardings)
    program = _program(found[0] if found else None, jax_options())
    column = tuple(arrays) if are_together(found) else gather(arrays)
    _, result = program([], [column], indices, (fn, static))
    if offloaded := next(filter(is_offloaded, found), None):
        model = arrays[shardings.index(offloaded)]
        return jax.tree.map(lambda x: to_memory_of(x, model), result)
    return result


@lru_cache(CACHE_SIZE)
def _program(anchor: Sharding | None, options: Hashable) -> Program:
    """The program behind `_call`. JAX's `options` only tell cache entries apart."""

    def body(
        written: Columns, read: Columns, indices: Scalars, call: tuple[_Call, Hashable]
    ) -> Outputs:
        fn, static = call
        (arrays,) = read
        return [], fn(static, arrays, *indices)

    return Program(keep_placement(with_operands_on_device(body)), [], anchor, donate=False)


def _convert(x: Array, dtype: DType) -> Array:
    # A real leaf comes back from a complex vector.
    return cast(x.real if is_complex(x.dtype) and not is_complex(dtype) else x, dtype)


def _in_dtypes(buffers: Buffers, dtypes: Sequence[DType]) -> Buffers:
    by_sharding: dict[Sharding | None, list[int]] = {}
    for i, x in enumerate(buffers):
        if x.dtype != dtypes[i]:
            by_sharding.setdefault(None if tracing() else sharding_of(x), []).append(i)
    results = list(buffers)
    for window in (window for same in by_sharding.values() for window in in_windows(same)):
        pick = getter(window)
        converted = _call(None, _convert_all, pick(dtypes), pick(buffers))
        for i, x in zip(window, converted, strict=True):
            results[i] = x
    return tuple(results)


def _convert_all(dtypes: Sequence[DType], arrays: Sequence[Array]) -> list[Array]:
    return list(map(_convert, arrays, dtypes))


def _spans(runs: Sequence[_Run], origin: int) -> _Spans:
    return tuple(_Span(run.start - origin, run.stop - origin, run.shape or ()) for run in runs)


def _split_window(spans: _Spans, arrays: Sequence[Array], start: jax.Array) -> list[Array]:
    (buffer,) = arrays
    window = lax.dynamic_slice_in_dim(unsplit(buffer, 1), start, spans[-1].stop, axis=-1)
    return _split(spans, [window])


def _split(spans: _Spans, arrays: Sequence[Array]) -> list[Array]:
    # The derivative of one `split` is one concatenate, where that of each slice would be a pad.
    (buffer,) = arrays
    sizes = []  # Of the spans, and of the gaps between them.
    wanted = []  # The positions of the spans among those.
    at = 0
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
        parts[i] if span.shape == _FLAT else parts[i].reshape(buffer.shape[:-1] + span.shape)
        for i, span in zip(wanted, spans, strict=True)
    ]


def _join(call: _Call, pool: Sequence[Array], join: _Join, dtype: DType) -> Array:
    """Concatenate the runs. Outside a trace, a long join is made window by window."""
    parts: Sequence[Array] = join.pick(pool)
    ndims: Sequence[int] = join.ndims
    if len(join.sizes) > 1 and not tracing():
        first = parts[0]
        batch = math.prod(first.shape[: first.ndim - ndims[0]])
        windows = zip(in_windows(parts), in_windows(ndims), join.sizes, strict=True)
        parts = []
        ndims = []
        for window, window_ndims, size in windows:
            if batch * size <= _MAX_JOINED_TWICE:
                parts.append(call(_concatenate, (window_ndims, dtype), window))
                ndims.append(1)
            else:
                parts += window
                ndims += window_ndims
    joined: Array = call(_concatenate, (tuple(ndims), dtype), parts)
    return joined


def _concatenate(static: tuple[Sequence[int], DType], parts: Sequence[Array]) -> Array:
    ndims, dtype = static
    flat: list[Array] = []
    for x, ndim in zip(parts, ndims, strict=True):
        lead = x.shape[: x.ndim - ndim]
        size = math.prod(x.shape[x.ndim - ndim :])
        x = _convert(unsplit(jnp.asarray(x), ndim).reshape((*lead, size)), dtype)
        flat.append(split_like(x, flat[0]) if flat else x)
    return jnp.concatenate(flat, axis=-1)


def _gather(call: _Call, pool: Sequence[Array], join: _Join, dtype: DType) -> Array:
    """Join the runs by moving rows of `join.block` elements."""
    runs = join.runs
    lengths = np.array([run.stop - run.start for run in runs]) // join.block
    shifts = np.array([run.start for run in runs]) // join.block - (lengths.cumsum() - lengths)
    # For each row of the result, the source buffer that has it, and its row there.
    owners = np.repeat([run.buffer for run in runs], lengths)
    rows = (np.arange(lengths.sum()) + np.repeat(shifts, lengths)).astype(np.int32)

    # All rows are taken from the largest source, and those of the others are written over them.
    # Joining the sources first would be one more pass over all of them.
    last_runs = {run.buffer: run for run in runs}.values()
    largest, *others = sorted(last_runs, key=lambda run: -run.stop)
    sources = []
    for run in (largest, *others):
        x = pool[run.buffer]
        sources.append(x if run.shape else call(_concatenate, ((run.ndim,), dtype), [x]))
    index = np.where(owners == largest.buffer, rows, 0)
    places = [np.flatnonzero(owners == run.buffer).astype(np.int32) for run in others]
    overwrites = [(rows[at], at) for at in places]
    joined: Array = call(_move_rows, (join.block, dtype), sources, index, overwrites)
    return joined


def _move_rows(
    static: tuple[int, DType],
    sources: Sequence[Array],
    index: Array,
    overwrites: Sequence[tuple[Array, Array]],
) -> Array:
    """Take the rows `index` of the first source, and write those of the others over them."""
    block, dtype = static
    largest, *others = sources

    def take(buffer: Array, index: Array) -> Array:
        rows = _rows(unsplit(jnp.asarray(buffer), 1), block)
        return _convert(rows.at[..., index, :].get(mode="promise_in_bounds"), dtype)

    result = take(largest, index)
    for other, (rows, places) in zip(others, overwrites, strict=True):
        if len(places):
            place = result.at[..., places, :]
            result = place.set(take(other, rows), mode="promise_in_bounds", unique_indices=True)
    return result.reshape((*largest.shape[:-1], len(index) * block))


def _rows(buffer: Array, block: int) -> Array:
    n = buffer.shape[-1] // block
    return buffer[..., : n * block].reshape((*buffer.shape[:-1], n, block))
