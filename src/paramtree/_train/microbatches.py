"""One gradient from several pieces of a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.axes import count_parts, explicit_sharding, explicit_spec, split_like
from paramtree._base.dtypes import ARRAYS, is_floating, is_key, is_raw_key, wide
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing
from paramtree._base.tracing import is_tracer
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._model.result import Result
from paramtree._tree.flatten import flatten, key_path
from paramtree._tree.mold import mold_of
from paramtree._tree.statics import split_static

Weight = Callable[[Any], Any] | None


@dataclass(frozen=True)
class Pieces:
    """`gradient(buffers, piece, extra)` over the pieces of a batch, at the buffers of `params`."""

    gradient: Callable[[Buffers, Any, Any], tuple[Result, Buffers]]
    params: Source
    trained: Layout
    state: Layout  # The leaves that pass from piece to piece.

    def mean(self, batch: Any, extra: Any, n: int, weight: Weight) -> tuple[Result, Buffers]:
        """The mean result and gradient of `n` pieces, with the last state and every `aux`."""
        first = regroup(self.state, self.params)
        if n == 1:
            share = None if weight is None else _shares(_weight_of(weight, batch))
            return self._one(first, batch, extra, share)
        _check_rows(batch, n)
        arrays, rest = split_static(batch, lambda x: isinstance(x, ARRAYS))
        pieces, shares = [_pieces(x, n) for x in arrays], None
        if weight is not None:
            shares = _shares(jax.vmap(lambda piece: _weight_of(weight, rest.fill(piece)))(pieces))

        def body(carry: tuple[Buffers, Buffers], item: Any) -> Any:
            (old, total), (index, piece, share) = carry, item
            folded = jax.tree.map(lambda x: _fold(x, index), extra)
            result, grads = self._one(old, rest.fill(piece), folded, share)
            if share is None:  # Dividing first keeps the sum from overflowing.
                grads = tuple(g.astype(wide(g.dtype)) / n for g in grads)
            new = regroup(self.state, flatten(result.state).source, (self.state, old))
            carry = tuple(map(split_like, new, old)), tuple(map(jnp.add, total, grads))
            # Of the state, only the structure goes out this way. A mold has no arrays to stack.
            return carry, replace(result, state=mold_of(result.state))

        like = regroup(self.trained, self.params)
        zeros = tuple(split_like(jnp.zeros(x.shape, wide(x.dtype)), x) for x in like)
        (last, mean), results = lax.scan(body, (first, zeros), (jnp.arange(n), pieces, shares))
        reduce = jnp.mean if shares is None else jnp.sum
        out, losses = jax.tree.map(reduce, (results.out, results.losses))
        state = results.state.fill(regroup(results.state.layout, (self.state, last)))
        return replace(results, out=out, losses=losses, state=state), mean

    def _one(self, state: Buffers, piece: Any, extra: Any, share: Any) -> tuple[Result, Buffers]:
        """One piece, and with a `share` its part of the weighted means."""
        inputs = regroup(self.params[0], (self.state, state), self.params), piece, extra
        if share is None:
            return self.gradient(*inputs)
        # A piece of padding alone has a loss of 0 / 0, so select and do not multiply by 0. Its
        # NaN would also reach a derivative through the step, by way of the inputs.
        is_empty = share == 0

        def guarded(x: Any) -> Any:
            is_float = is_tracer(x) and is_floating(x.dtype)
            return jnp.where(is_empty, lax.stop_gradient(x), x) if is_float else x

        def part(x: Any) -> Any:
            x = jnp.asarray(x)
            dtype = wide(x.dtype) if is_floating(x.dtype) else share.dtype
            return jnp.where(is_empty, 0, x.astype(dtype)) * share.astype(dtype)

        result, grads = self.gradient(*jax.tree.map(guarded, inputs))
        new = flatten(result.state)
        pairs = zip(regroup(new.layout, (self.state, state)), new.buffers, strict=True)
        kept = new.rebuild(jnp.where(is_empty, old, split_like(x, old)) for old, x in pairs)
        out, losses, grads = jax.tree.map(part, (result.out, result.losses, grads))
        return replace(result, out=out, losses=losses, state=kept), grads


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
