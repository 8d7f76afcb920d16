"""One gradient from several pieces of a batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.axes import count_parts, explicit_sharding, explicit_spec, split_like
from paramtree._base.dtypes import ARRAYS, is_floating, is_key, is_raw_key, wide
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers
from paramtree._model.result import Result
from paramtree._tree.flatten import flatten, key_path
from paramtree._tree.mold import mold_of
from paramtree._tree.statics import split_static

Gradient = Callable[[Source, Any, Any], tuple[Result, Buffers]]
Weight = Callable[[Any], Any] | None


def accumulate(
    gradient: Gradient, state: Source, like: Buffers, batch: Any, extra: Any, n: int, weight: Weight
) -> tuple[Result, Buffers]:
    """The mean of `gradient(state, piece, extra)` over `n` pieces, `state` threaded through."""
    if n == 1:
        share = None if weight is None else _shares(_weight_of(weight, batch))
        return _weighted(*gradient(state, batch, extra), state, share)
    _check_rows(batch, n)
    arrays, rest = split_static(batch, lambda x: isinstance(x, ARRAYS))
    pieces, layout, shares = [_pieces(x, n) for x in arrays], state[0], None
    if weight is not None:
        shares = _shares(jax.vmap(lambda piece: _weight_of(weight, rest.fill(piece)))(pieces))

    def body(carry: tuple[Buffers, Buffers], item: Any) -> Any:
        (old, total), (index, piece, share) = carry, item
        folded = jax.tree.map(lambda x: _fold(x, index), extra)
        result, grads = gradient((layout, old), rest.fill(piece), folded)
        grads = tuple(g.astype(t.dtype) for g, t in zip(grads, total, strict=True))
        result, grads = _weighted(result, grads, (layout, old), share)
        # Dividing first keeps the sum from overflowing.
        total = tuple(map(jnp.add, total, [g / n for g in grads] if share is None else grads))
        new = regroup(layout, flatten(result.state).source, (layout, old))
        carry = tuple(map(split_like, new, old)), total
        return carry, replace(result, state=mold_of(result.state))

    zeros = tuple(split_like(jnp.zeros(x.shape, wide(x.dtype)), x) for x in like)
    (last, mean), results = lax.scan(
        body, (tuple(state[1]), zeros), (jnp.arange(n), pieces, shares)
    )
    reduce = jnp.mean if shares is None else jnp.sum
    out, losses = jax.tree.map(reduce, (results.out, results.losses))
    written = results.state.fill(regroup(results.state.layout, (layout, last)))
    return replace(results, out=out, losses=losses, state=written), mean


def _weight_of(weight: Callable[[Any], Any], piece: Any) -> Any:
    value = weight(piece)
    is_number = isinstance(value, (*ARRAYS, int, float)) and not jnp.iscomplexobj(value)
    if not is_number or jnp.shape(value):
        got = jax.typeof(value) if isinstance(value, ARRAYS) else type(value).__name__
        raise StructureError(
            f"minimize: weight= gives one real number for a microbatch, but returned {got}. For a "
            "mask, return its sum."
        )
    return jnp.asarray(value, float)


def _shares(weights: Any) -> Any:
    """`weights`, scaled to a sum of 1, or all 0. A negative one has no meaning, and gives NaN."""
    total = jnp.sum(weights)
    return jnp.where(weights < 0, jnp.nan, weights / jnp.where(total == 0, 1, total))


def _weighted(result: Result, grads: Buffers, old: Source, share: Any) -> tuple[Result, Buffers]:
    """A piece's part of the weighted means. At a `share` of 0 its state is the `old` one."""
    if share is None:
        return result, grads

    def part(x: Any) -> Any:
        x = jnp.asarray(x)
        dtype = wide(x.dtype) if is_floating(x.dtype) else share.dtype
        # Select, since a piece of padding alone has a loss of 0 / 0.
        return jnp.where(share == 0, 0, x.astype(dtype) * share.astype(dtype))

    new = flatten(result.state)
    pairs = zip(regroup(new.layout, old), new.buffers, strict=True)
    state = new.rebuild(jnp.where(share == 0, a, split_like(b, a)) for a, b in pairs)
    out, losses, grads = jax.tree.map(part, (result.out, result.losses, grads))
    return replace(result, out=out, losses=losses, state=state), grads


def _check_rows(batch: Any, n: int) -> None:
    shapes = {
        key_path(keys) or "batch": x.shape
        for keys, x in jax.tree.leaves_with_path(batch)
        if isinstance(x, ARRAYS)
    }
    sizes = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(sizes) != 1 or 0 in sizes or sizes.pop() % n:
        rows: list[Row] = [(path, f"has shape {shape}") for path, shape in shapes.items()]
        headline = (
            f"minimize: microbatches={n} needs arrays with one first axis that divides by {n}."
        )
        remedy = "Change the batch size, and pass what is not to be split after the batch."
        raise StructureError(listing(headline, rows, remedy))


def _pieces(x: Any, n: int) -> Any:
    # Each piece is split over the devices as the batch is.
    sharding = explicit_sharding((None, *explicit_spec(x)), x)
    if sharding is not None:
        parts = count_parts(sharding.spec[1], sharding.mesh)
        if x.shape[0] // n % parts:
            raise StructureError(
                f"minimize: microbatches={n} gives pieces of {x.shape[0] // n} rows, which "
                f"Explicit mesh axes cannot split over {parts} devices. Use a multiple of "
                f"{n * parts} rows."
            )
    return lax.reshape(x, (n, x.shape[0] // n, *x.shape[1:]), out_sharding=sharding)


def _fold(x: Any, index: Any) -> Any:
    if is_raw_key(x):
        return jax.random.fold_in(x, index)
    if not isinstance(x, jax.Array) or not is_key(x.dtype):
        return x
    return jax.vmap(lambda key: _fold(key, index))(x) if x.ndim else jax.random.fold_in(x, index)
