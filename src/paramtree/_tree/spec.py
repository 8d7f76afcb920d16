"""The description of a variable that does not exist yet."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._base.arrays import Shape
from paramtree._base.dtypes import DType, canonical
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.public import Public
from paramtree._layout.tags import Tags, default_tags, tag_set

Initializer = Callable[[jax.Array, Shape, Any], Any]


def as_shape(shape: Any, what: str) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        if all(size >= 0 for size in sizes):
            return sizes
    except TypeError:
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
    dtype: Any
    init: Initializer | None
    tags: Tags

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: DType = jnp.float32,
        init: Initializer | None = None,
        tags: str | Iterable[str] | None = None,
    ) -> None:
        dtype = canonical(dtype)
        tags = default_tags(dtype) if tags is None else tag_set(tags)
        vars(self).update(shape=as_shape(shape, "Spec"), dtype=dtype, init=init, tags=tags)
