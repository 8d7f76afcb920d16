"""Moving parameters between groupings: the one choice between whole buffers and their parts.

Packing, unpacking, raveling, and reading or writing part of a `Packed` are all `regroup`.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.axes import split_like, unsplit
from paramtree._base.devices import tracing
from paramtree._base.dtypes import Shape, cast, is_complex, widest
from paramtree._exec.guards import check_alive
from paramtree._exec.steps import chunks, per_buffer, step
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout, Picks

Source = tuple[Layout, Sequence[Any]]
_Spans = tuple[tuple[int, int, Any], ...]  # The start, the stop and the shape of each cut.

# A gather's index costs memory, so one is used only up to this many entries.
_MAX_INDEX = 2**22
# Beyond this many runs, one gather compiles faster than a cut for each.
_MAX_RUNS = 64
# A chunk of more elements is not joined apart, which would cost a pass over memory and a copy.
_MAX_JOINED_TWICE = 2**22
_FLAT = (-1,)


class _Run(NamedTuple):
    """Neighbours in a source buffer that are neighbours in the result too."""

    buffer: int
    start: int
    stop: int
    shape: Shape | None  # What to reshape the cut to. `None`: the source buffer is not cut.
    ndim: int  # How many trailing axes are flattened into the result.


def regroup(layout: Layout, *sources: Source, dtypes: Sequence[Any] | None = None) -> Buffers:
    """The buffers of `layout`, with each parameter taken from the first source that has it.

    A buffer that a source already has is passed on as it is. Any other is cut and joined, in
    `dtypes` or else in the widest dtype of its members.
    """
    if sources[0][0] is layout and dtypes is None:
        return tuple(sources[0][1])
    for source, own in sources:
        source.check_buffers(own)
    buffers = [buffer for _, own in sources for buffer in own]
    plan = _plan(layout, *(source for source, _ in sources))
    if not tracing():
        check_alive(plan.names.values(), [buffers[i] for i in plan.names])
    pieces: dict[_Run, Any] = {}
    for buffer, runs in plan.cuts.items():
        pieces.update(zip(runs, _cut(buffers[buffer], runs), strict=True))
    results = []
    for n, (runs, block) in enumerate(plan.results):
        if not block and len(runs) == 1 and not runs[0].ndim:
            results.append(pieces.get(runs[0], buffers[runs[0].buffer]))
            continue
        dtype = widest(buffers[run.buffer].dtype for run in runs) if dtypes is None else dtypes[n]
        if block:
            results.append(_gather(buffers, runs, block, dtype))
        else:
            parts = [pieces.get(run, buffers[run.buffer]) for run in runs]
            results.append(_join(parts, [run.ndim for run in runs], dtype))
    return tuple(results) if dtypes is None else _in_dtypes(results, dtypes)


class _Plan(NamedTuple):
    """What `regroup` needs that follows from the layouts alone."""

    results: list[tuple[list[_Run], int]]  # The runs of each, and its gather block or 0.
    cuts: dict[int, list[_Run]]  # For each source buffer that is cut, in their order in it.
    names: dict[int, str]  # For each source buffer that is read.


@lru_cache(CACHE_SIZE)
def _plan(layout: Layout, *sources: Layout) -> _Plan:
    results, cuts = [], dict[int, list[_Run]]()
    for group in layout.groups:
        runs = _runs(layout, group, sources)
        block = _block(runs)
        results.append((runs, block))
        for run in runs:
            if run.shape is not None and not block:
                cuts.setdefault(run.buffer, []).append(run)
    for runs in cuts.values():
        runs.sort(key=attrgetter("start", "stop"))
    names = [name for source in sources for name in source.buffer_names]
    used = sorted({run.buffer for runs, _ in results for run in runs})
    return _Plan(results, cuts, {buffer: names[buffer] for buffer in used})


def _runs(layout: Layout, group: Sequence[int], sources: Sequence[Layout]) -> list[_Run]:
    """Where the members of one buffer of `layout` come from."""
    runs: list[_Run] = []
    for i in group:
        path, wanted = layout.paths[i], layout.packed_shapes.get(i)
        k = next(k for k, source in enumerate(sources) if path in source.index)
        source, j = sources[k], sources[k].index[path]
        (own, start, stop), shape = source.places[j], source.packed_shapes.get(j)
        buffer = own + sum(len(earlier.groups) for earlier in sources[:k])
        if shape is None:  # It is a buffer of its own.
            runs.append(_Run(buffer, 0, math.prod(wanted or ()), None, len(wanted or ())))
        elif shape != wanted:  # It is cut out, and takes its shape.
            runs.append(_Run(buffer, start, stop, shape, len(wanted or ())))
        elif runs and (runs[-1].buffer, runs[-1].stop, runs[-1].shape) == (buffer, start, _FLAT):
            runs[-1] = runs[-1]._replace(stop=stop)  # It stays beside its neighbour.
        else:
            runs.append(_Run(buffer, start, stop, _FLAT, 1))
    is_whole = len(runs) == 1 and runs[0].shape == _FLAT and len(source.groups[own]) == len(group)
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


def _convert(x: Any, dtype: Any) -> Any:
    # A real leaf comes back from a complex vector.
    return cast(x.real if is_complex(x.dtype) and not is_complex(dtype) else x, dtype)


def _in_dtypes(buffers: Sequence[Any], dtypes: Sequence[Any]) -> Buffers:
    picks = Picks([i for i, x in enumerate(buffers) if x.dtype != dtypes[i]], len(buffers))
    if not (others := picks.pick(buffers)):
        return tuple(buffers)
    return picks.put(buffers, *per_buffer(_converted, picks.pick(dtypes), [others]))


def _converted(dtype: Any, position: Any, x: Any) -> tuple[Any]:
    return (_convert(x, dtype),)


def _cut(buffer: Any, runs: Sequence[_Run]) -> list[Any]:
    windows = chunks(runs)
    if len(windows) == 1:
        return list(step(_split, _spans(runs, 0), buffer))
    # A window's start is an operand, so that windows of equal shapes share a program.
    return [
        piece
        for own in windows
        for piece in step(_split_window, _spans(own, own[0].start), buffer, own[0].start)
    ]


def _spans(runs: Sequence[_Run], origin: int) -> _Spans:
    return tuple((run.start - origin, run.stop - origin, run.shape) for run in runs)


def _split_window(spans: _Spans, buffer: Any, start: Any) -> list[Any]:
    return _split(spans, lax.dynamic_slice_in_dim(unsplit(buffer, 1), start, spans[-1][1], axis=-1))


def _split(spans: _Spans, buffer: Any) -> list[Any]:
    # The derivative of one `split` is one concatenate, where that of each slice would be a pad.
    sizes, wanted, at = [], [], 0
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


def _join(parts: Sequence[Any], ndims: Sequence[int], dtype: Any) -> Any:
    pieces = chunks(list(zip(parts, ndims, strict=True)))
    if len(pieces) > 1:
        parts, ndims = [], []
        for chunk in pieces:
            own, own_ndims = zip(*chunk, strict=True)
            if sum(x.size for x in own) <= _MAX_JOINED_TWICE:
                own, own_ndims = (step(_concatenate, (own_ndims, dtype), own),), (1,)
            parts += own
            ndims += own_ndims
    return step(_concatenate, (tuple(ndims), dtype), parts)


def _concatenate(static: tuple[Sequence[int], Any], parts: Sequence[Any]) -> Any:
    (ndims, dtype), flat = static, list[Any]()
    for x, ndim in zip(parts, ndims, strict=True):
        lead, own = x.shape[: x.ndim - ndim], x.shape[x.ndim - ndim :]
        x = _convert(unsplit(jnp.asarray(x), ndim).reshape((*lead, math.prod(own))), dtype)
        flat.append(split_like(x, flat[0]) if flat else x)
    return jnp.concatenate(flat, axis=-1)


def _gather(buffers: Sequence[Any], runs: Sequence[_Run], block: int, dtype: Any) -> Any:
    """The runs, joined, by moving rows of `block` elements."""
    lengths = np.array([run.stop - run.start for run in runs]) // block
    shifts = np.array([run.start for run in runs]) // block - (lengths.cumsum() - lengths)
    # For each row of the result, the source buffer that has it, and its row there.
    owners = np.repeat([run.buffer for run in runs], lengths)
    rows = (np.arange(lengths.sum()) + np.repeat(shifts, lengths)).astype(np.int32)
    # All rows are taken from the largest source, and those of the others are written over them.
    # Joining the sources first would be one more pass over all of them.
    lasts = sorted({run.buffer: run for run in runs}.values(), key=lambda run: -run.stop)
    sources = [
        buffers[run.buffer] if run.shape else _join([buffers[run.buffer]], [run.ndim], dtype)
        for run in lasts
    ]
    places = [np.flatnonzero(owners == run.buffer).astype(np.int32) for run in lasts[1:]]
    others = [(x, rows[own], own) for x, own in zip(sources[1:], places, strict=True) if len(own)]
    first = np.where(owners == lasts[0].buffer, rows, 0)
    return step(_move_rows, (block, dtype), sources[0], first, others)


def _move_rows(static: tuple[int, Any], source: Any, index: Any, others: Any) -> Any:
    block, dtype = static

    def take(buffer: Any, index: Any) -> Any:
        rows = _rows(unsplit(jnp.asarray(buffer), 1), block)
        return _convert(rows.at[..., index, :].get(mode="promise_in_bounds"), dtype)

    result = take(source, index)
    for other, rows, places in others:
        place = result.at[..., places, :]
        result = place.set(take(other, rows), mode="promise_in_bounds", unique_indices=True)
    return result.reshape((*source.shape[:-1], len(index) * block))


def _rows(buffer: Any, block: int) -> Any:
    n = buffer.shape[-1] // block
    return buffer[..., : n * block].reshape((*buffer.shape[:-1], n, block))
