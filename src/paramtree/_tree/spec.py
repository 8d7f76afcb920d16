"""The description of a variable that does not exist yet."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from paramtree._base.arrays import Shape
from paramtree._base.dtypes import DType, canonical
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.public import Public
from paramtree._layout.tags import Tags, default_tags, tag_set

# JAX's own initializers and users' differ in how they type their dtype, and all of them must fit.
Initializer = Callable[[jax.Array, Shape, Any], ArrayLike]


def as_shape(shape: SupportsIndex | Iterable[SupportsIndex], what: str) -> Shape:
    """The `shape` argument of `what`, checked. One number is the shape of a vector."""
    given = shape if isinstance(shape, Iterable) else [shape]
    try:
        sizes = tuple(map(operator.index, given))
        if all(size >= 0 for size in sizes):
            return sizes
    except TypeError:  # A size is a float or a tracer.
        pass
    raise ArgumentTypeError(
        f"{shorten(what)}: a shape is a tuple of non-negative Python ints, "
        f"not {shorten(repr(shape))}. Under jit, bind sizes with functools.partial."
    )


@dataclass(frozen=True, init=False)
class Spec(metaclass=Public):
    """A variable's shape, dtype, initializer and tags, with no array behind them.

    Args:
        shape: The sizes of the axes.
        dtype: The dtype of the elements.
        init: A function `(key, shape, dtype) -> array`. Only `materialize` needs it.
        tags: By default a floating variable is `trainable`.
    """

    shape: Shape
    dtype: DType
    init: Initializer | None
    tags: Tags

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: DTypeLike = jnp.float32,
        init: Initializer | None = None,
        tags: str | Iterable[str] | None = None,
    ) -> None:
        dtype = canonical(dtype)
        tags = default_tags(dtype) if tags is None else tag_set(tags)
        # The class is frozen, so its fields cannot be assigned.
        vars(self).update(shape=as_shape(shape, "Spec"), dtype=dtype, init=init, tags=tags)
