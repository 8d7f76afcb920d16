"""`MovingAverage`: an exponential or plain mean of a tree over time."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from paramtree._base.arrays import Array, PyTree, Scalar, cast, increment
from paramtree._base.axes import make_counter
from paramtree._base.dtypes import is_complex, is_floating, widen
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.offload import to_memory_of
from paramtree._base.public import Public
from paramtree._base.tracing import is_tracer
from paramtree._exec.copying import copy_buffers
from paramtree._exec.flat import bare
from paramtree._exec.overflow import check_overflow
from paramtree._layout.layout import CACHE_SIZE, Layout
from paramtree._layout.masks import Mask, complement
from paramtree._layout.selectors import Where, require_some, resolve
from paramtree._tree.export import register_export
from paramtree._tree.flatten import flatten
from paramtree._tree.holder import Holder, check_not_stacked
from paramtree._update.blend import blend
from paramtree._update.elementwise import Update, update_job
from paramtree._update.integers import with_ints_of
from paramtree._update.targets import BLEND
from paramtree.sharding._placement import Placement, place

T = TypeVar("T")
Schedule = Callable[[jax.Array], ArrayLike]
_OnTree = Callable[[PyTree], PyTree]
_WHAT = "MovingAverage.update"


@dataclass(frozen=True)
class _Average(Update):
    decay: float | Schedule | None
    debias: bool
    sides = ("average", "tree")
    unfit_remedy = "Pass a tree with the paths and shapes that MovingAverage.of was given."
    remedy = unfit_remedy + " A Python int counts as no array: write 1.0."

    def prepare(self, *counters: Array) -> tuple[tuple[Scalar], tuple[Array, ...]]:
        """The share of the new tree in this update, and the next `counters`."""
        if callable(self.decay):
            count, product = counters
            decay = jnp.asarray(self.decay(count)).astype(product.dtype)
            product = product * decay
            share = 1 - decay
            if self.debias:
                # While every decay has been 1, nothing has gone in, and the divisor would be 0.
                share /= jnp.where(product == 1, 1, 1 - product)
            return (share,), (increment(count), product)
        (count,) = counters
        count = increment(count)
        return (self._share(self.decay, count),), (count,)

    def _share(self, decay: float | None, count: Array) -> Scalar:
        t = count.astype(float)
        if decay is None:
            return 1 / t
        if not self.debias or decay == 0:
            return 1 - decay
        # Without `expm1`, 1 - d**t would lose most of its digits in float32 while d**t is near 1.
        share = (1 - decay) / -jnp.expm1(t * math.log(decay))
        return jnp.where(count == 1, 1, share)  # Rounding must not keep the first from copying.

    def apply(self, mode: int, position: int, old: Array, *operands: Array) -> Array:
        new, share = operands
        if mode == BLEND and is_floating(old.dtype):
            return cast(blend(old, new, share), old.dtype)
        return cast(new.copy(), old.dtype)


class _Zero(Update):
    def apply(self, mode: int, position: int, old: Array, *operands: Array) -> Array:
        # Unlike `zeros_like`, a `where` depends on `old`, and so stays on its devices.
        return jnp.where(True, 0, old) if is_floating(old.dtype) else old


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MovingAverage(Holder, Generic[T], metaclass=Public):
    """A running mean of a tree, and itself a pytree. Make one with `of`.

    Attributes:
        value: The average, in the type of the tree. Floating leaves are float32 or wider.
        count: The number of updates so far.
        weight: Only where `decay` is a function: the product of the decays so far.

    Examples:
        >>> average = pt.MovingAverage.of({"loss": 0.0}, decay=None)
        >>> float(average.update({"loss": 1.0}).update({"loss": 3.0}).value["loss"])
        2.0
    """

    value: T
    count: jax.Array
    _update: _Average = field(metadata={"static": True}, repr=False)
    _mask: Mask = field(metadata={"static": True}, repr=False)

    @classmethod
    def of(
        cls,
        tree: T,
        decay: float | Schedule | None,
        *,
        debias: bool = True,
        where: "Where | None" = None,
        placement: Placement | None = None,
    ) -> "MovingAverage[T]":
        """An average with no update in it yet.

        Args:
            tree: Any pytree.
            decay: The share `d` that the past keeps, in [0, 1). `None` gives the plain mean.
                For a warm-up, pass a function of the number of updates so far, which is traced.
            debias: Update `t` moves `(1 - d) / (1 - d**t)` of the distance, so the first one is a
                copy and a constant stays exact. Otherwise the average starts from zero. With a
                function, the product of the decays so far takes the place of `d**t`.
            where: The leaves to average. The rest, and all that are not floating, are copied.
            placement: Where the average lives. By default, where `tree` does.

        Returns:
            An average in new buffers, whose `count` is 0. Its `value` is `tree` with the floating
                leaves in float32 or wider. With `debias=False` the averaged ones are zero.
        """
        update = _Average(_WHAT, _check_decay(decay), bool(debias))
        flat = flatten(tree).on_device()
        mask = resolve(flat.layout, where, "MovingAverage")
        require_some(flat.layout, mask, "MovingAverage")
        buffers = copy_buffers(flat.buffers, [widen(x.dtype) for x in flat.buffers])
        if not debias:
            zero = update_job(_Zero("MovingAverage.of"), (mask,), flat.layout)
            buffers, _ = zero(bare(flat.layout, buffers))
        value = flat.rebuild(buffers)
        count = make_counter(0, buffers)
        average: MovingAverage[T]
        if callable(decay):
            average = ScheduledAverage(value, count, update, mask, make_counter(1, buffers, float))
        else:
            average = cls(value, count, update, mask)
        return average if placement is None else place(average, placement)

    def update(self, tree: PyTree, *, donate: bool = False) -> Self:
        """The average with `tree` folded in. `donate` reuses, and uses up, this one's memory."""
        value, (count,) = self._fold_in(tree, donate, self.count)
        return type(self)(value, to_memory_of(count, self.count), self._update, self._mask)

    def _fold_in(self, tree: PyTree, donate: bool, *counters: Array) -> tuple[T, tuple[Array, ...]]:
        """The next value and the next `counters`."""
        check_not_stacked(self.count, _WHAT, "average", "count")
        flat, given = with_ints_of(_WHAT, flatten(self.value), flatten(tree))
        job = update_job(self._update, _masks(self._mask, flat.layout), flat.layout, given.layout)
        check_overflow(_WHAT, given, flat)
        return job(flat, [given], counters, donate=donate)

    def _parameters(self) -> T:
        return self.value

    def _map(self, on_parameters: _OnTree, on_rest: _OnTree) -> Self:
        return replace(self, value=on_parameters(self.value), count=on_rest(self.count))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScheduledAverage(MovingAverage[T]):
    """An average whose decay is a function.

    It is a class of its own, since one more field would change the structure of all averages.
    """

    weight: jax.Array

    def update(self, tree: PyTree, *, donate: bool = False) -> Self:
        value, (count, weight) = self._fold_in(tree, donate, self.count, self.weight)
        count = to_memory_of(count, self.count)
        weight = to_memory_of(weight, self.weight)
        return replace(self, value=value, count=count, weight=weight)

    def _map(self, on_parameters: _OnTree, on_rest: _OnTree) -> Self:
        return replace(super()._map(on_parameters, on_rest), weight=on_rest(self.weight))


def _check_decay(decay: float | Schedule | None) -> float | Schedule | None:
    if decay is None:
        return None
    if callable(decay):
        _check_schedule(decay)
        return decay
    if is_tracer(decay) or not 0 <= decay < 1:
        raise ArgumentError(
            "MovingAverage: decay must be a plain number in [0, 1), like 0.999, a function of "
            f"the number of updates, or None for the mean of all updates, not {decay}."
        )
    return float(decay)


def _check_schedule(decay: Schedule) -> None:
    if not isinstance(decay, Hashable):
        raise ArgumentTypeError(
            f"MovingAverage: a {type(decay).__name__} cannot be hashed, which JAX asks of a tree's "
            "structure. Wrap it: lambda n: decay(n)."
        )
    try:
        first = jax.eval_shape(lambda n: jnp.asarray(decay(n)), np.int32(0))
    except jax.errors.JAXTypeError as error:
        raise ArgumentTypeError(
            "MovingAverage: decay is called with a traced count. Write jnp.minimum and jnp.where "
            "in the place of min and if."
        ) from error
    if first.shape or is_complex(first.dtype):
        raise ArgumentTypeError(
            f"MovingAverage: decay must return one real number, not {first.dtype} {first.shape}."
        )


def _write_static(static: tuple[_Average, Mask]) -> dict[str, object]:
    update, mask = static
    return {"decay": update.decay, "debias": update.debias, "mask": list(mask)}


def _read_static(data: dict[str, Any]) -> tuple[_Average, Mask]:
    return _Average(_WHAT, data["decay"], data["debias"]), bytes(data["mask"])


register_export(MovingAverage, _write_static, _read_static)


@lru_cache(CACHE_SIZE)
def _masks(averaged: Mask, layout: Layout) -> tuple[Mask, Mask]:
    """The leaves to average, and those to copy."""
    # A user's `jit` turns the Python numbers of a tree into arrays, which the mask does not cover.
    # Only a mask that selects everything still has a meaning then.
    if len(averaged) != len(layout.paths):
        if not all(averaged):
            raise StructureError(
                f"{_WHAT}: where= chose among {len(averaged)} leaves, and there are now "
                f"{len(layout.paths)}. jax.jit makes arrays of Python numbers.\nKeep those out of "
                "the tree, or call update outside of jit or under eqx.filter_jit."
            )
        averaged = layout.everything
    return averaged, complement(averaged)
