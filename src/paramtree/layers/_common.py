"""What the layers share: their variables and their errors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from paramtree import initializers
from paramtree._base.dtypes import Shape, as_array
from paramtree._base.errors import ArgumentError, ArgumentTypeError, shorten
from paramtree._base.paths import join
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer

WEIGHTS, ZEROS, ONES = initializers.lecun_normal(), initializers.zeros(), initializers.ones()


def check_scope(s: Scope, layer: str) -> None:
    if not isinstance(s, Scope):
        raise ArgumentTypeError(
            f"{layer} takes a Scope first, not a {type(s).__name__}. Call the model through "
            "pt.init or pt.apply."
        )


def misuse(s: Scope, layer: str, problem: str) -> ArgumentError:
    return ArgumentError(f"{layer} at '{shorten(s.path or '/')}': {problem}")


def input_of(s: Scope, layer: str, x: Any) -> jax.Array:
    """The first two arguments of a layer, checked."""
    check_scope(s, layer)
    return as_array(join(s.path, "x"), x)


def add_bias(y: jax.Array, b: jax.Array) -> jax.Array:
    return y + jnp.expand_dims(b, range(y.ndim - 1))


def mean_over(x: Any, axes: tuple[int, ...], axis_name: Any) -> Any:
    """The mean over `axes`, which are kept, and over the mapped axis `axis_name`."""
    mean = jnp.mean(x, axes, keepdims=True)
    return mean if axis_name is None else lax.pmean(mean, axis_name)


def count_over(x: Any, axes: tuple[int, ...], axis_name: Any) -> Any:
    """Of how many elements `mean_over` takes each mean."""
    mapped = 1 if axis_name is None else lax.axis_size(axis_name)
    return math.prod(x.shape[i] for i in axes) * mapped


def variable(s: Scope, name: str, shape: Shape, init: Initializer, dtype: Any) -> jax.Array:
    value = s.param(
        name, shape, init, dtype=dtype, tags="regularizable" if name in ("w", "scale") else ()
    )
    return unstacked(s, value, shape)


def unstacked(s: Scope, value: jax.Array, shape: Shape) -> jax.Array:
    if value.ndim != len(shape):
        raise misuse(
            s, "A layer", "this scope is stacked. Map over it with jax.vmap or lax.scan first."
        )
    return value
