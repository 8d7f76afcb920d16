"""Products of several arrays, two at a time, in the order that keeps the results small."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array
from paramtree._base.axes import SpecEntry, explicit_sharding, explicit_spec, split_like
from paramtree._base.dtypes import widen, widest

Labels = tuple[int, ...]


class Operand(NamedTuple):
    """An array with a label for each axis, as in `einsum`. An axis of 1 broadcasts."""

    array: Array
    labels: Labels
    weight: Hashable = None  # The two factors of one weight have the same.


def contract(
    operands: Sequence[Operand], like: Operand, precision: lax.PrecisionLike = None
) -> Array:
    """The `einsum` of `operands`, with the axes and the split of `like`, in float32 or wider.

    The two factors of a weight are multiplied with each other only if there is nothing else.
    """
    dtypes = [x.array.dtype for x in (like, *operands)]
    dtype = widest(widen(d) for d in dtypes if jnp.issubdtype(d, jnp.inexact))
    left = [_squeezed(x._replace(array=x.array.astype(dtype))) for x in operands]
    sizes = {label: n for x in left for label, n in zip(x.labels, x.array.shape, strict=True)}
    wanted = tuple(label for label in like.labels if label in sizes)
    splits = dict(zip(like.labels, explicit_spec(like.array), strict=True))

    def cost(step: _Step) -> tuple[bool, int]:
        return step.forms_weight, math.prod(sizes[label] for label in step.labels)

    while len(left) > 1:
        steps = [_step(left, i, j, wanted) for i, j in combinations(range(len(left)), 2)]
        step = min(steps, key=cost)
        left = [*step.others, _multiply(step, splits, like.array, precision)]
    (product,) = left
    units = [axis for axis, label in enumerate(like.labels) if label not in sizes]
    return split_like(lax.expand_dims(product.array, units), like.array)


def _squeezed(x: Operand) -> Operand:
    units = [axis for axis, size in enumerate(x.array.shape) if size == 1]
    labels = tuple(label for axis, label in enumerate(x.labels) if axis not in units)
    return Operand(lax.squeeze(x.array, units), labels, x.weight)


class _Step(NamedTuple):
    """One product of two operands."""

    first: Operand
    second: Operand
    others: list[Operand]
    labels: Labels  # Of the result.

    @property
    def forms_weight(self) -> bool:
        return self.first.weight is not None and self.first.weight == self.second.weight


def _step(operands: Sequence[Operand], i: int, j: int, wanted: Labels) -> _Step:
    others = [x for n, x in enumerate(operands) if n not in (i, j)]
    present = {*operands[i].labels, *operands[j].labels}
    needed = dict.fromkeys([*wanted, *(label for x in others for label in x.labels)])
    labels = tuple(label for label in needed if label in present)
    return _Step(operands[i], operands[j], others, labels)


def _multiply(
    step: _Step, splits: Mapping[int, SpecEntry], like: Array, precision: lax.PrecisionLike
) -> Operand:
    first, second, _, labels = step
    sharding = explicit_sharding(map(splits.get, labels), like, first.array, second.array)
    product = jnp.einsum(
        first.array,
        first.labels,
        second.array,
        second.labels,
        labels,
        precision=precision,
        out_sharding=sharding,
    )
    return Operand(product, labels)
