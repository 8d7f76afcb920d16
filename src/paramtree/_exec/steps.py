"""What a body is built from, so that it can run on every route.

Inside a trace a step is a plain function call. Outside, it is one compiled call, which takes its
arguments from wherever they are.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from paramtree._base.axes import split_like
from paramtree._base.devices import (
    home_of,
    in_device_memory,
    in_memory_of,
    is_concrete,
    is_offloaded,
    not_offloaded,
    out_shardings,
    put,
    replicated,
    resident_on,
    sharding_of,
    staying_on,
    tracing,
    with_leading,
)
from paramtree._exec.route import CHUNK, Route, route
from paramtree._exec.tape import recording
from paramtree._layout.layout import CACHE_SIZE, Buffers, Picks

T = TypeVar("T")


def chunks(items: Sequence[T]) -> list[Sequence[T]]:
    """`items` in pieces that one step can take."""
    if route(tracing(), (), len(items)) is not Route.STEP_BY_STEP:
        return [items]
    return [items[i : i + CHUNK] for i in range(0, len(items), CHUNK)]


def step(fn: Callable[..., Any], static: Hashable, *args: Any) -> Any:
    """`fn(static, *args)`, on the devices of the first array that is committed to some."""
    if tracing():
        return fn(static, *args)
    arrays = [x for x in jax.tree.leaves(args) if isinstance(x, jax.Array)]
    anchor = next((x.sharding for x in sorted(arrays, key=lambda x: not x.committed)), None)
    # Inside a job the executor places the results. Outside, what is offloaded stays so.
    offloaded = [x for x in arrays if is_offloaded(x.sharding) and recording.get() is None]
    program = partial(staying_on(anchor, _program(None, False)), _whole, (fn, static), ())
    _, result = _call(program, anchor, _gathered(args, anchor))
    return jax.tree.map(lambda x: in_memory_of(x, offloaded[0]), result) if offloaded else result


def _whole(static: Any, _: Any, args: Any) -> Any:
    fn, own = static
    return (), fn(own, *args)


def per_buffer(
    op: Callable[..., tuple[Any, ...]],
    modes: Sequence[Hashable],
    written: Sequence[Buffers],
    read: Sequence[Buffers] = (),
    values: tuple[Any, ...] = (),
    *,
    lead: int = 0,
    last_use: bool = False,
) -> list[Buffers]:
    """`op(mode, position, *row, *values)` for each row of buffers, and its results by column.

    Args:
        op: Gives a new buffer for each written one, and then any reductions of the row.
        modes: A static argument for each row.
        written: Columns of buffers. Each new one has the sharding of the one that it replaces.
        read: More columns. A row runs where its first buffer is.
        values: Scalars for every row.
        lead: How many more leading axes the new buffers have.
        last_use: Nothing reads `written` afterwards, so a call that donates may reuse its memory.
    """
    rows, n = list(zip(*written, *read, strict=True)), len(written)
    if not rows:
        return [()] * n
    results: list[Any] = [None] * len(rows)
    if tracing():
        for i, row in enumerate(rows):
            results[i] = _one_row(op, modes[i], i, row, values)
        return list(zip(*results, strict=True))
    tape, near = recording.get(), dict[Any, Any]()
    for chunk, columns in shares([*written, *read]):
        anchor = sharding_of(columns[0][0])
        if (home := home_of(anchor)) not in near:
            near[home] = _gathered(values, anchor)
        old = tuple(x for column in columns[:n] for x in column)
        out = out_shardings([with_leading(sharding_of(x), lead) for x in old])
        compiled = _program(out, last_use and tape is not None and tape.donate)
        static = (op, tuple(modes[i] for i in chunk), n)
        program = partial(staying_on(anchor, compiled), _some_rows, static)
        positions = np.array(chunk, np.uint32)
        new, reductions = _call(program, anchor, old, (columns[n:], positions, near[home]))
        for k, i in enumerate(chunk):
            results[i] = (*new[k :: len(chunk)], *reductions[k])
    return list(zip(*results, strict=True))


def shares(columns: Sequence[Buffers]) -> Iterator[tuple[Sequence[int], Sequence[Buffers]]]:
    """`columns` in pieces that one step can take, each with the positions of its rows.

    A row is brought to the devices of its first buffer.
    """
    if tracing():
        yield range(len(columns[0])), columns
        return
    by_home: dict[Any, list[int]] = {}
    for i, x in enumerate(columns[0]):
        by_home.setdefault(home_of(sharding_of(x)), []).append(i)
    for members in by_home.values():
        for chunk in chunks(members):
            models = [sharding_of(columns[0][i]) for i in chunk]
            yield chunk, [_beside([column[i] for i in chunk], models) for column in columns]


def _some_rows(static: Any, old: Buffers, args: Any) -> Any:
    (op, modes, n), (read, positions, values) = static, args
    results = [
        _one_row(op, mode, positions[k], (*old[k :: len(modes)], *(c[k] for c in read)), values)
        for k, mode in enumerate(modes)
    ]
    return tuple(row[j] for j in range(n) for row in results), [row[n:] for row in results]


def _one_row(op: Any, mode: Any, position: Any, row: Buffers, values: Any) -> Any:
    return op(mode, position, row[0], *(split_like(x, row[0]) for x in row[1:]), *values)


def moved(arrays: Sequence[Any], shardings: Sequence[Sharding | None]) -> Buffers:
    """`arrays` in these shardings. One whose sharding is `None` stays as it is."""
    if not jax.sharding.get_mesh().empty:
        # Every program runs on the mesh of the context, and refuses arrays committed elsewhere.
        shardings = [s if isinstance(s, NamedSharding) else None for s in shardings]
    picks = Picks([i for i, sharding in enumerate(shardings) if sharding], len(arrays))
    if not (wanted := picks.pick(shardings)):
        return tuple(arrays)
    new = _call(lambda *xs: list(map(put, xs, wanted)), None, *picks.pick(arrays))
    return picks.put(arrays, new)


def _beside(arrays: Sequence[Any], shardings: Sequence[Any]) -> Buffers:
    """`arrays`, of which those on other devices take their partner's sharding."""
    return moved(
        arrays,
        [
            not_offloaded(s) if s and is_concrete(x) and home_of(x.sharding) != home_of(s) else None
            for x, s in zip(arrays, shardings, strict=True)
        ],
    )


def _gathered(tree: Any, anchor: Sharding | None) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    whole = anchor and replicated(anchor)
    return jax.tree.unflatten(treedef, _beside(leaves, [whole] * len(leaves)))


def _call(program: Callable[..., Any], anchor: Sharding | None, *args: Any) -> Any:
    tape = recording.get()
    if tape is None:
        return program(*args)

    def kept(x: Any) -> Any:
        return x if isinstance(x, jax.Array) else tape.constant(resident_on(anchor, x))

    return tape.call(program, *jax.tree.map(kept, args))


@lru_cache(CACHE_SIZE)
def _program(out: tuple[Sharding, ...] | None, donate: bool) -> Any:
    return jax.jit(
        _run,
        static_argnums=(0, 1),
        donate_argnums=2 if donate else (),
        out_shardings=(out, None),
        keep_unused=True,
    )


def _run(fn: Callable[..., Any], static: Any, old: Buffers, args: Any) -> Any:
    new, result = fn(static, *in_device_memory((old, args)))
    return tuple(map(in_memory_of, new, old)), result
