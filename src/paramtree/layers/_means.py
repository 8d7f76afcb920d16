"""Means over some axes of an array, and over named axes."""

import math
from collections.abc import Hashable

import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array
from paramtree._base.axes import axis_names
from paramtree._model.scope import Scope


def mapped_axes(s: Scope, *given: Hashable) -> Hashable:
    """The names in `given`, or `None`. `pt.init` needs none, so it works outside of the mapping."""
    if s._frame.mode.init:
        return None
    names = tuple(dict.fromkeys(name for entry in given for name in axis_names(entry)))
    return names or None


def mean_over(x: Array, axes: tuple[int, ...], axis_name: Hashable) -> Array:
    """The mean over `axes`, which are kept, and over the mapped axis `axis_name`."""
    mean = jnp.mean(x, axes, keepdims=True)
    return mean if axis_name is None else lax.pmean(mean, axis_name)


def count_over(x: Array, axes: tuple[int, ...], axis_name: Hashable) -> int:
    """The number of elements in each mean of `mean_over`."""
    mapped = 1 if axis_name is None else lax.axis_size(axis_name)
    return math.prod(x.shape[i] for i in axes) * mapped
