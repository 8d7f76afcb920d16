"""A weight and its low-rank change, kept apart."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array, to_strong
from paramtree._base.axes import unsplit, whole_beside
from paramtree._base.dtypes import widen
from paramtree._base.mapped import varies_over, vary
from paramtree._jaxpr.walk import StandIn
from paramtree.lowrank._contract import Labels, Operand, contract


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Factored(StandIn):
    """Stands for `array + (a * b).sum(-1)`.

    Each factor has all axes of `array`, and then the rank. Where only the other factor varies along
    an axis, its size is 1. So one transpose or slice serves all three arrays. No factor is split
    over Explicit mesh axes.

    Attributes:
        a: The first factor.
        b: The second, with the scale in it.
        is_rows: Whether it is some rows that were sliced out, and so may be formed.
    """

    a: Array
    b: Array
    is_rows: bool = field(default=False, metadata={"static": True})

    def for_any_use(self) -> Array | None:
        return self.formed() if self.is_rows else None

    def formed(self) -> Array:
        """The sum, in the dtype of `array`."""
        return add(self.array, self.product())

    def product(self) -> Array:
        """That of the two factors, in float32 or wider."""
        labels = tuple(range(self.array.ndim))
        factors = self.factors(labels, rank=len(labels))
        return contract(factors, Operand(self.array, labels), lax.Precision.HIGHEST)

    def factors(self, labels: Labels, rank: int) -> list[Operand]:
        """Both factors, with `labels` for the axes of `array`, and the label `rank`."""
        return [Operand(x, (*labels, rank), weight=rank) for x in (self.a, self.b)]

    def owns(self, factor: Array, axis: int) -> bool:
        """Whether `factor` varies along `axis` as `array` does."""
        return factor.shape[axis] == self.array.shape[axis]

    def is_shared(self, axis: int) -> bool:
        """Whether both factors vary along `axis`, as along that of a stack."""
        return self.owns(self.a, axis) and self.owns(self.b, axis)

    @property
    def is_matrix(self) -> bool:
        """Whether each factor has an axis that the other lacks, as those of a single row do not."""
        axes = range(self.array.ndim)
        return not any(all(self.owns(x, axis) for axis in axes) for x in (self.a, self.b))

    def changed(self, array: Array, change: Callable[[Array], Array]) -> "Factored":
        """The result of an operation that has made `array`, and does `change` to a factor."""
        return replace(self, array=array, a=change(self.a), b=change(self.b))


def add(array: Array, change: Array) -> Array:
    """Add in the wider dtype of `change`, and round once."""
    return (array.astype(change.dtype) + change).astype(array.dtype)


def factored(path: str, weight: Array, a: Array, b: Array, scale: Array | float) -> Factored:
    """Stand for `weight + scale * (a @ b)`, whose shapes `check_factors` has passed."""
    if jax.typeof(weight).weak_type:  # `merge` gives a strongly typed weight.
        weight = to_strong(weight)
    a, b = _aligned(whole_beside(a, weight), whole_beside(b, weight), scale, weight.ndim)
    # Under `shard_map`, the model sees a weight that varies wherever its factors do.
    axes = varies_over(weight) | varies_over(a) | varies_over(b)
    return Factored(vary(weight, axes), path, vary(a, axes), vary(b, axes))


@partial(jax.jit, static_argnums=3)  # Traced once for each shape, and not for each leaf.
def _aligned(a: Array, b: Array, scale: Array | float, ndim: int) -> tuple[Array, Array]:
    """The factors as `Factored` has them, for a weight with `ndim` axes."""
    b = b.astype(widen(b.dtype))
    scale = jnp.asarray(scale).astype(b.dtype)
    n_members = scale.ndim
    b = b * lax.expand_dims(unsplit(scale, n_members), range(n_members, b.ndim))

    rank_axis = a.ndim + b.ndim - 2 - ndim - n_members  # Of `b`. The axes before it are shared.
    n_rows = a.ndim - 1 - rank_axis
    n_columns = b.ndim - 1 - rank_axis
    a = lax.expand_dims(a, range(a.ndim - 1, a.ndim - 1 + n_columns))
    b = lax.expand_dims(jnp.moveaxis(b, rank_axis, -1), range(rank_axis, rank_axis + n_rows))
    if n_members:  # A sum of `n` changes of rank `r` is one of rank `n * r`.
        a, b = (lax.collapse(jnp.moveaxis(x, 0, -2), -2) for x in (a, b))
    return a, b
