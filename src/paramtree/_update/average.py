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

from paramtree._base.arrays import Array, PyTree, cast, increment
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
from paramtree._update.targets import BLEND
from paramtree.sharding._placement import Placement, place

T = TypeVar("T")
Schedule = Callable[[jax.Array], ArrayLike]
_WHAT = "MovingAverage.update"


@dataclass(frozen=True)
class _Average(Update):
    decay: float | Schedule | None
    debias: bool
    sides = ("average", "tree")
    unfit_remedy = "Pass a tree with the paths and shapes that MovingAverage.of was given."
    remedy = unfit_remedy + " A Python int counts as no array: write 1.0."

    def prepare(self, *scalars: Any) -> tuple[tuple[Any, ...], Any]:
        count = increment(scalars[0])
        if callable(self.decay):
            before, product = scalars
            decay = jnp.asarray(self.decay(before)).astype(product.dtype)
            share, product = 1 - decay, product * decay
            if self.debias:  # While every decay has been 1, nothing has gone in.
                share /= jnp.where(product == 1, 1, 1 - product)
            return (share,), (count, product)
        t = count.astype(float)
        if self.decay is None:
            return (1 / t,), count
        if not self.debias or self.decay == 0:
            return (1 - self.decay,), count
        # 1 - d**t loses most of its digits in float32 while d**t is near 1.
        weight = (1 - self.decay) / -jnp.expm1(t * math.log(self.decay))
        return (jnp.where(count == 1, 1, weight),), count

    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
        new, weight = operands
        averaged = mode == BLEND and is_floating(old.dtype)
        return cast(blend(old, new, weight) if averaged else new.copy(), old.dtype)


class _Zero(Update):
    def apply(self, mode: int, position: int, old: Array, *operands: Any) -> Array:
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
            buffers, _ = update_job(_Zero("MovingAverage.of"), (mask,), flat.layout)(
                bare(flat.layout, buffers)
            )
        fields = flat.rebuild(buffers), make_counter(0, buffers), update, mask
        average = cls(*fields)
        if callable(decay):
            average = ScheduledAverage(*fields, make_counter(1, buffers, float))
        return average if placement is None else place(average, placement)

    def update(self, tree: PyTree, *, donate: bool = False) -> Self:
        """The average with `tree` folded in. `donate` reuses, and uses up, this one's memory."""
        value, count = self._fold_in(tree, donate, self.count)
        return type(self)(value, to_memory_of(count, self.count), self._update, self._mask)

    def _fold_in(self, tree: PyTree, donate: bool, *scalars: jax.Array) -> tuple[T, Any]:
        check_not_stacked(self.count, _WHAT, "average", "count")
        flat, given = flatten(self.value), flatten(tree)
        job = update_job(self._update, _masks(self._mask, flat.layout), flat.layout, given.layout)
        check_overflow(_WHAT, given, flat)
        return job(flat, [given], scalars, donate=donate)

    def _parameters(self) -> Any:
        return self.value

    def _map(self, on_parameters: Callable[[Any], Any], on_rest: Callable[[Any], Any]) -> Self:
        return replace(self, value=on_parameters(self.value), count=on_rest(self.count))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ScheduledAverage(MovingAverage[T]):
    """The form whose decay is a function. A field in the other would change its structure."""

    weight: jax.Array

    def update(self, tree: PyTree, *, donate: bool = False) -> Self:
        value, scalars = self._fold_in(tree, donate, self.count, self.weight)
        count, weight = map(to_memory_of, scalars, (self.count, self.weight))
        return replace(self, value=value, count=count, weight=weight)

    def _map(self, on_parameters: Callable[[Any], Any], on_rest: Callable[[Any], Any]) -> Self:
        return replace(super()._map(on_parameters, on_rest), weight=on_rest(self.weight))


def _check_decay(decay: Any) -> float | Schedule | None:
    if not callable(decay):
        if decay is not None and (is_tracer(decay) or not 0 <= decay < 1):
            raise ArgumentError(
                "MovingAverage: decay must be a plain number in [0, 1), like 0.999, a function of "
                f"the number of updates, or None for the mean of all updates, not {decay}."
            )
        return None if decay is None else float(decay)
    schedule: Schedule = decay
    if not isinstance(decay, Hashable):
        raise ArgumentTypeError(
            f"MovingAverage: a {type(decay).__name__} cannot be hashed, which JAX asks of a tree's "
            "structure. Wrap it: lambda n: decay(n)."
        )
    try:
        first = jax.eval_shape(lambda n: jnp.asarray(schedule(n)), np.int32(0))
    except jax.errors.JAXTypeError as error:
        raise ArgumentTypeError(
            "MovingAverage: decay is called with a traced count. Write jnp.minimum and jnp.where "
            "in the place of min and if."
        ) from error
    if first.shape or is_complex(first.dtype):
        raise ArgumentTypeError(
            f"MovingAverage: decay must return one real number, not {first.dtype} {first.shape}."
        )
    return schedule


register_export(
    MovingAverage,
    lambda static: {"decay": static[0].decay, "debias": static[0].debias, "mask": list(static[1])},
    lambda data: (_Average(_WHAT, data["decay"], data["debias"]), bytes(data["mask"])),
)


@lru_cache(CACHE_SIZE)
def _masks(averaged: Mask, layout: Layout) -> tuple[Mask, Mask]:
    """The leaves to average and those to copy. A user's `jit` adds the Python numbers to them."""
    if len(averaged) != len(layout.paths):
        if 0 in averaged:
            raise StructureError(
                f"{_WHAT}: where= chose among {len(averaged)} leaves, and there are now "
                f"{len(layout.paths)}. jax.jit makes arrays of Python numbers.\nKeep those out of "
                "the tree, or call update outside of jit or under eqx.filter_jit."
            )
        averaged = layout.everything
    return averaged, complement(averaged)
