"""What all layers share: their inputs, their variables and their errors."""

import jax
import jax.numpy as jnp

from paramtree import initializers
from paramtree._base.arrays import Array, Shape, as_array
from paramtree._base.axes import without_reduced
from paramtree._base.dtypes import DType
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.paths import join
from paramtree._layout.tags import REGULARIZABLE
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


def input_of(s: Scope, layer: str, x: Array) -> jax.Array:
    """The first two arguments of a layer, checked."""
    check_scope(s, layer)
    return as_array(join(s.path, "x"), x)


def add_bias(y: jax.Array, b: jax.Array) -> jax.Array:
    return y + jnp.expand_dims(b, range(y.ndim - 1))


def variable(s: Scope, name: str, shape: Shape, init: Initializer, dtype: DType) -> jax.Array:
    value = s.param(
        name, shape, init, dtype=dtype, tags=REGULARIZABLE if name in ("w", "scale") else ()
    )
    return _ready(s, value, shape)


def statistic(s: Scope, name: str, shape: Shape, init: Initializer, dtype: DType) -> jax.Array:
    return _ready(s, s.state(name, shape, init, dtype=dtype), shape)


def _ready(s: Scope, value: jax.Array, shape: Shape) -> jax.Array:
    if value.ndim != len(shape):
        raise misuse(
            s, "A layer", "this scope is stacked. Map over it with jax.vmap or lax.scan first."
        )
    plain: jax.Array = without_reduced(value)
    return plain
