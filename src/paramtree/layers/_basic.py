"""Dense layers, embeddings and dropout."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from paramtree import initializers
from paramtree._base.arrays import as_array, typed_key
from paramtree._base.axes import split_like
from paramtree._base.derivatives import with_gradient_of
from paramtree._base.dtypes import is_floating, is_narrow, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.paths import join
from paramtree._base.rows import look_up, rows_by_columns
from paramtree._base.tracing import is_tracer
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer
from paramtree.layers._common import (
    WEIGHTS,
    ZEROS,
    add_bias,
    check_scope,
    input_of,
    misuse,
    variable,
)


def dense(
    s: Scope,
    x: ArrayLike,
    features: int,
    *,
    w_init: Initializer = WEIGHTS,
    b_init: Initializer = ZEROS,
    use_bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """`x @ w + b` over the last axis, with `w` of shape `(in, features)`.

    Args:
        s: The scope of the variables.
        x: The input, `(..., in)`.
        features: The number of outputs.
        w_init: The initializer of `w`, by default `lecun_normal()`.
        b_init: The initializer of `b`, by default zeros.
        use_bias: Whether there is a `b`.
        dtype: The dtype that the variables are created in. It does not cast `x`.

    Returns:
        An array `(..., features)`, in the dtype that JAX promotes `x` and the variables to.
    """
    x = input_of(s, "dense", x)
    if not x.ndim:
        raise misuse(s, "dense", "x is a scalar. Give it a feature axis, as in x[..., None].")
    w = variable(s, "w", (x.shape[-1], features), w_init, dtype)
    y = jnp.matmul(x, w, out_sharding=rows_by_columns(x, x.ndim - 1, w))
    if use_bias:
        y = add_bias(y, variable(s, "b", (features,), b_init, dtype))
    return y


def embedding(
    s: Scope,
    ids: ArrayLike,
    vocab_size: int,
    features: int,
    *,
    w_init: Initializer | None = None,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """The rows `ids` of a table `w` of shape `(vocab_size, features)`.

    The gradient of a 16-bit table is summed in float32, over all lookups of one run, also those in
    a `scan` that closes over the scope. Across runs, and across transforms that take the scope as
    an argument, JAX sums it in the table's dtype, as for any parameter.

    Args:
        s: The scope of the table.
        ids: Integers of any shape. A negative one does not count from the end.
        vocab_size: The number of rows.
        features: The length of a row.
        w_init: The initializer of `w`, by default normal with variance `1 / features`.
        dtype: The dtype that `w` is created in.

    Returns:
        An array `(*ids.shape, features)`, in the dtype of `w`.

    Raises:
        ArgumentError: For an id outside `[0, vocab_size)`. Inside `jit`, where that cannot be
            checked, its row is NaN.
    """
    check_scope(s, "embedding")
    _check_ids(s, ids, vocab_size)
    ids = jnp.asarray(ids)
    init = w_init or initializers.normal(features**-0.5)
    w = variable(replace(s, _gathers=False), "w", (vocab_size, features), init, dtype)
    rows = look_up(w, ids, mode="fill")
    if not is_tracer(w) or not is_narrow(w.dtype):
        return rows
    # The gradient goes through a float32 copy of the table, and is summed there. The values do not
    # come from the copy, so the compiler drops it from a forward pass.
    wide = s._frame.wide.of(join(s.path, "w"), w)
    return with_gradient_of(look_up(wide, ids, mode="fill").astype(w.dtype), rows)


def _check_ids(s: Scope, ids: ArrayLike, vocab_size: int) -> None:
    dtype = ids.dtype if hasattr(ids, "dtype") else np.asarray(ids).dtype
    if not jnp.issubdtype(dtype, jnp.integer):
        raise misuse(s, "embedding", "ids must be integers. Convert them with .astype(jnp.int32).")
    if is_tracer(ids) or not getattr(ids, "is_fully_addressable", True):
        return  # This process cannot read the values.
    values = np.asarray(ids)
    outside = values[(values < 0) | (values >= vocab_size)]
    if outside.size:
        first = outside[0]
        remedy = "Raise vocab_size" if first > 0 else "Give padding an id of 0 or more"
        raise misuse(s, "embedding", f"id {first} is outside [0, {vocab_size}). {remedy}.")


def dropout(key: jax.Array | None, x: ArrayLike, rate: ArrayLike) -> jax.Array:
    """Zero each element with probability `rate`, and scale the rest by `1 / (1 - rate)`.

    Args:
        key: A new random key for each call. It may be `None` where `rate` is a plain 0.
        x: The input.
        rate: The share to drop, from 0 to 1. It may be traced, and then needs a key even at 0. To
            evaluate, pass 0.

    Returns:
        An array of the shape of `x`, and of its dtype if that is floating.
    """
    x = as_array("x", x)
    if not is_tracer(rate):
        if jnp.ndim(rate) or not 0 <= rate <= 1:  # type: ignore[operator]
            raise ArgumentError(f"dropout: rate is the share to drop, from 0 to 1, not {rate}.")
        if rate == 0:
            return x
    key = typed_key(key, "dropout")  # type: ignore[arg-type]  # It raises for `None`.
    kept_share = 1 - jnp.asarray(rate, float)
    keep = split_like(jax.random.bernoulli(key, kept_share, x.shape), x)
    # At a rate of 1, an infinite scale would make the gradient NaN.
    scale = 1 / jnp.where(kept_share > 0, kept_share, 1)
    dtype = x.dtype if is_floating(x.dtype) else kept_share.dtype
    scaled = x.astype(widen(dtype)) * scale.astype(widen(dtype))
    return jnp.where(keep, scaled.astype(dtype), 0)
