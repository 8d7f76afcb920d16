"""Moving parameters between groupings: the one choice between whole buffers and their parts.

Packing, unpacking, raveling, and reading or writing part of a `Packed` are all `regroup`.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from paramtree._base.axes import split_like, unsplit
from paramtree._base.dtypes import Shape, cast, is_complex, widest
from paramtree._base.shardings import beside
from paramtree._base.tracing import is_concrete, tracing
from paramtree._exec.dispatch import CHUNK, check_alive, chunks
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout

Source = tuple[Layout, Sequence[Any]]

# A gather's index costs memory, so one is used only up to this many entries.
_MAX_INDEX = 2**22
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
    recipes, cuts, used = _plan(layout, *(source for source, _ in sources))
    if not tracing():
        check_alive(used.values(), [buffers[i] for i in used])
    pieces: dict[_Run, Any] = {}
    for buffer, runs in cuts.items():
        pieces.update(zip(runs, _cut(buffers[buffer], runs), strict=True))
    results = []
    for n, (runs, block) in enumerate(recipes):
        if dtypes is None and len(runs) == 1 and runs[0].shape is None:
            results.append(buffers[runs[0].buffer])
            continue
        dtype = widest(buffers[run.buffer].dtype for run in runs) if dtypes is None else dtypes[n]
        if block:
            results.append(_gather(buffers, runs, block, dtype))
            continue
        parts = [buffers[run.buffer] if run.shape is None else pieces[run] for run in runs]
        if len(runs) > 1 or runs[0].ndim:
            results.append(_join(parts, [run.ndim for run in runs], dtype))
        else:
            results.append(parts[0] if parts[0].dtype == dtype else _convert(parts[0], dtype))
    return tuple(results)


@lru_cache(CACHE_SIZE)
def _plan(
    layout: Layout, *sources: Layout
) -> tuple[list[tuple[list[_Run], int]], dict[int, list[_Run]], dict[int, str]]:
    """What `regroup` needs that follows from the layouts alone.

    That is the runs and the gather block (or 0) of each result, the cuts of each source buffer,
    and the name of each source buffer that is read.
    """
    offsets = np.cumsum([0, *(len(source.groups) for source in sources)]).tolist()
    recipes, cuts = [], dict[int, list[_Run]]()
    for group in layout.groups:
        runs: list[_Run] = []
        for i in group:
            path, wanted = layout.paths[i], layout.packed_shapes.get(i)
            k = next(k for k, source in enumerate(sources) if path in source.index)
            source, j = sources[k], sources[k].index[path]
            (buffer, start, stop), shape = source.places[j], source.packed_shapes.get(j)
            run = _Run(offsets[k] + buffer, start, stop, shape, len(wanted or ()))
            if shape is None:
                run = run._replace(stop=math.prod(wanted or ()))
            elif shape == wanted:
                last = runs[-1] if runs else None
                if last and (last.buffer, last.stop, last.shape) == (run.buffer, start, _FLAT):
                    start = runs.pop().start
                run = _Run(run.buffer, start, stop, _FLAT, 1)
            runs.append(run)
        if runs[0].shape == _FLAT and len(runs) == 1 and len(source.groups[buffer]) == len(group):
            runs = [_Run(runs[0].buffer, 0, 0, None, 0)]
        block = _block(runs)
        recipes.append((runs, block))
        for run in runs:
            if run.shape is not None and not block:
                cuts.setdefault(run.buffer, []).append(run)
    cuts = {buffer: sorted(runs, key=lambda r: r[1:3]) for buffer, runs in cuts.items()}
    names = [name for source in sources for name in source.buffer_names]
    used = sorted({run.buffer for runs, _ in recipes for run in runs})
    return recipes, cuts, {buffer: names[buffer] for buffer in used}


def _block(runs: Sequence[_Run]) -> int:
    """The size of the rows to gather, or 0 where cutting and joining is the better way.

    Many short runs from a few buffers compile a hundred times faster as one gather.
    """
    if len(runs) <= CHUNK or len({run.buffer for run in runs}) > CHUNK:
        return 0
    if any(run.shape not in (None, _FLAT) for run in runs):
        return 0
    block = math.gcd(*(edge for run in runs for edge in (run.start, run.stop)))
    small = sum(run.stop - run.start for run in runs) <= block * _MAX_INDEX
    return block if small else 0


def _step(*static: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function outside a trace, and inline it inside one."""

    def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jax.jit(fn, static_argnums=static)
        return lambda *args: (fn if tracing() else compiled)(*args)

    return wrap


def _convert(x: Any, dtype: Any) -> Any:
    # A real leaf comes back from a complex vector.
    return cast(x.real if is_complex(x.dtype) and not is_complex(dtype) else x, dtype)


def _cut(buffer: Any, runs: Sequence[_Run]) -> list[Any]:
    if tracing():
        return _split(unsplit(buffer, 1), _relative(runs, 0))
    pieces = []
    for chunk in chunks(runs):
        pieces += _split_at(buffer, chunk[0].start, _relative(chunk, chunk[0].start))
    return pieces


def _relative(runs: Sequence[_Run], origin: int) -> tuple[tuple[int, int, Any], ...]:
    return tuple((run.start - origin, run.stop - origin, run.shape) for run in runs)


@partial(jax.jit, static_argnums=2)
def _split_at(buffer: Any, start: Any, spans: Sequence[tuple[int, int, Any]]) -> list[Any]:
    window = lax.dynamic_slice_in_dim(unsplit(buffer, 1), start, spans[-1][1], axis=-1)
    return _split(window, spans)


def _split(buffer: Any, spans: Sequence[tuple[int, int, Any]]) -> list[Any]:
    # One `split` transposes to one concatenate, where slices would transpose to a pad each.
    sizes, wanted, at = [], [], 0
    for start, stop, _ in spans:
        sizes += [start - at] * (start > at) + [stop - start]
        wanted.append(len(sizes) - 1)
        at = stop
    sizes += [buffer.shape[-1] - at] * (buffer.shape[-1] > at)
    parts = lax.split(buffer, sizes, axis=buffer.ndim - 1)
    return [
        parts[i] if shape == _FLAT else parts[i].reshape(buffer.shape[:-1] + shape)
        for i, (_, _, shape) in zip(wanted, spans, strict=True)
    ]


def _join(parts: Sequence[Any], ndims: Sequence[int], dtype: Any) -> Any:
    if not tracing():
        if len(parts) > CHUNK:
            joined = [_join(*c, dtype) for c in zip(chunks(parts), chunks(ndims), strict=True)]
            return _join(joined, [1] * len(joined), dtype)
        anchor = next((x for x in parts if is_concrete(x) and x.committed), None)
        if anchor is not None:
            parts = [beside(x, anchor.sharding) for x in parts]
    return _concatenate(parts, tuple(ndims), dtype)


@_step(1, 2)
def _concatenate(parts: Sequence[Any], ndims: Sequence[int], dtype: Any) -> Any:
    flat: list[Any] = []
    for x, ndim in zip(parts, ndims, strict=True):
        lead, own = x.shape[: x.ndim - ndim], x.shape[x.ndim - ndim :]
        x = unsplit(jnp.asarray(x), ndim).reshape((*lead, math.prod(own)))
        flat.append(split_like(_convert(x, dtype), (flat or [x])[0]))
    return jnp.concatenate(flat, axis=-1)


def _gather(buffers: Sequence[Any], runs: Sequence[_Run], block: int, dtype: Any) -> Any:
    lengths = np.array([run.stop - run.start for run in runs]) // block
    shifts = np.array([run.start for run in runs]) // block - (lengths.cumsum() - lengths)
    rows = (np.arange(lengths.sum()) + np.repeat(shifts, lengths)).astype(np.int32)
    owners = np.repeat([run.buffer for run in runs], lengths)
    # Gather all rows from the largest source, and write the others over theirs. Joining the
    # sources first would be one more pass over all of them.
    lasts = sorted({run.buffer: run for run in runs}.values(), key=lambda run: -run.stop)
    result = None
    for last in lasts:
        source = buffers[last.buffer]
        source = source if last.shape else _join([source], [last.ndim], dtype)
        own = np.flatnonzero(owners == last.buffer).astype(np.int32)
        if result is None:
            result = _take_rows(source, np.where(owners == last.buffer, rows, 0), block, dtype)
        elif len(own):
            source = beside(source, result.sharding) if not tracing() else source
            result = _put_rows(result, own, _take_rows(source, rows[own], block, dtype), block)
    return result


@_step(2, 3)
def _take_rows(buffer: Any, index: Any, block: int, dtype: Any) -> Any:
    taken = _rows(unsplit(buffer, 1), block).at[..., index, :].get(mode="promise_in_bounds")
    return _convert(taken, dtype).reshape((*buffer.shape[:-1], len(index) * block))


@_step(3)
def _put_rows(buffer: Any, index: Any, values: Any, block: int) -> Any:
    place = _rows(buffer, block).at[..., index, :]
    return place.set(_rows(values, block), mode="promise_in_bounds", unique_indices=True).reshape(
        buffer.shape
    )


def _rows(buffer: Any, block: int) -> Any:
    n = buffer.shape[-1] // block
    return buffer[..., : n * block].reshape((*buffer.shape[:-1], n, block))
