"""One gradient from several pieces of a batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.axes import count_parts, explicit_sharding, explicit_spec, split_like
from paramtree._base.dtypes import ARRAYS, is_key, is_raw_key, wide
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing
from paramtree._layout.layout import Buffers
from paramtree._model.result import Result
from paramtree._tree.flatten import key_path
from paramtree._tree.params import Params
from paramtree._tree.statics import split_static

Gradient = Callable[[Params, Any, Any], tuple[Result, Buffers]]


def accumulate(
    gradient: Gradient, state: Params, like: Buffers, batch: Any, extra: Any, n: int
) -> tuple[Result, Buffers]:
    """The mean of `gradient(state, piece, extra)` over `n` pieces, `state` threaded through."""
    _check_rows(batch, n)
    arrays, rest = split_static(batch, lambda x: isinstance(x, ARRAYS))

    def body(carry: tuple[Params, Buffers], item: Any) -> Any:
        (state, total), (index, piece) = carry, item
        folded = jax.tree.map(lambda x: _fold(x, index), extra)
        result, grads = gradient(state, rest.fill(piece), folded)
        # Dividing first keeps the sum from overflowing.
        total = tuple(t + g.astype(t.dtype) / n for t, g in zip(total, grads, strict=True))
        return (result.state, total), replace(result, state=Params())

    zeros = tuple(split_like(jnp.zeros(x.shape, wide(x.dtype)), x) for x in like)
    pieces = (jnp.arange(n), [_pieces(x, n) for x in arrays])
    (state, mean), results = lax.scan(body, (state, zeros), pieces)
    out, losses = jax.tree.map(jnp.mean, (results.out, results.losses))
    return replace(results, out=out, losses=losses, state=state), mean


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
