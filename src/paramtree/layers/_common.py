"""What all layers share: their inputs, their variables and their errors."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from paramtree import initializers
from paramtree._base.arrays import Array, Shape, as_array
from paramtree._base.axes import without_reduced
from paramtree._base.dtypes import DType, is_floating
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.paths import join
from paramtree._layout.tags import REGULARIZABLE
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer

WEIGHTS = initializers.lecun_normal()
ZEROS = initializers.zeros()
ONES = initializers.ones()


def check_scope(s: Scope, layer: str) -> None:
    if not isinstance(s, Scope):
        raise ArgumentTypeError(
            f"{layer} takes a Scope first, not a {type(s).__name__}. Call the model through "
            "pt.init or pt.apply."
        )


def misuse(s: Scope, layer: str, problem: str) -> ArgumentError:
    return ArgumentError(f"{layer} at '{shorten(s.path or '/')}': {problem}")


def input_of(s: Scope, layer: str, x: ArrayLike) -> Array:
    """The first two arguments of a layer, checked."""
    check_scope(s, layer)
    return as_array(join(s.path, "x"), x)


def normalized_dtype(x: Array) -> DType:
    """The dtype that a norm layer returns for `x`."""
    return x.dtype if is_floating(x.dtype) else jnp.dtype(jnp.float32)


# Outside `jit`, one compiled call takes far less time than the two operations.
@partial(jax.jit, inline=True)
def add_bias(y: Array, b: Array) -> Array:
    # The explicit axes let this work under `jax.numpy_rank_promotion("raise")`.
    return y + jnp.expand_dims(b, range(y.ndim - 1))


def variable(s: Scope, name: str, shape: Shape, init: Initializer, dtype: DTypeLike) -> Array:
    """A parameter of a layer. Weights and scales get the tag `regularizable`."""
    tags = REGULARIZABLE if name in ("w", "scale") else ()
    return _ready(s, s.param(name, shape, init, dtype=dtype, tags=tags), shape)


def statistic(s: Scope, name: str, shape: Shape, init: Initializer, dtype: DTypeLike) -> Array:
    """A state variable of a layer."""
    return _ready(s, s.state(name, shape, init, dtype=dtype), shape)


def _ready(s: Scope, value: Array, shape: Shape) -> Array:
    """`value`, checked to be one layer's, and in a type that all of JAX's operations take."""
    if value.ndim != len(shape):
        raise misuse(
            s, "A layer", "this scope is stacked. Map over it with jax.vmap or lax.scan first."
        )
    return without_reduced(value)
