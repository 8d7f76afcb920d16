"""One gradient from the pieces of a batch, each with its weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from paramtree._base.arrays import ARRAYS, Array, PyTree, Scalar, shape_of
from paramtree._base.axes import count_parts, explicit_sharding, explicit_spec, on_mesh, split_like
from paramtree._base.dtypes import is_floating, widen
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.mapped import scan_varying, varies_over, vary
from paramtree._base.messages import listing, shorten
from paramtree._base.rows import Rows
from paramtree._base.tracing import is_tracer
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._model.keys import check_no_raw_keys, fold_keys
from paramtree._model.replicas import OnReplica, Replicas
from paramtree._tree.flatten import flatten
from paramtree._tree.keys import key_path
from paramtree._tree.static_args import split_static
from paramtree._tree.structure import structure_of

Weight = Callable[[PyTree], ArrayLike] | None


class Gradient(Protocol):
    def __call__(
        self, buffers: Buffers, batch: PyTree, extra: PyTree, factor: Array | None
    ) -> OnReplica:
        """The result for one microbatch, and the gradient of its loss times `factor`."""


@dataclass(frozen=True)
class Split:
    """How `minimize` is to cut a batch, and to weigh the pieces."""

    n: int
    axis: int
    weight: Weight

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or self.n < 1:
            raise ArgumentError(f"minimize: microbatches is an int of 1 or more, not {self.n!r}.")
        if type(self.axis) is not int:
            raise ArgumentTypeError(f"minimize: batch_axis is one int, not {shorten(self.axis)}.")
        if self.weight is not None and not callable(self.weight):
            raise ArgumentTypeError(
                f"minimize: weight is a function of a microbatch, like lambda batch: "
                f"batch['mask'].sum(), not {shorten(repr(self.weight))}."
            )

    def check_rows(self, batch: PyTree) -> None:
        n = self.n
        axis = self.axis
        shapes = {
            key_path(keys) or "batch": x.shape
            for keys, x in jax.tree.leaves_with_path(batch)
            if isinstance(x, ARRAYS)
        }
        sizes = {s[axis] if -len(s) <= axis < len(s) else 0 for s in shapes.values()}
        if len(sizes) != 1 or 0 in sizes or sizes.pop() % n:
            rows = [(path, f"has shape {shape}") for path, shape in shapes.items()]
            which = f"axis {axis}" if axis else "first axis"
            headline = (
                f"minimize: microbatches={n} needs arrays with one {which} that divides by {n}."
            )
            remedy = (
                "Change the batch size or batch_axis=, and pass what is not to be split after the "
                "batch."
            )
            raise StructureError(listing(headline, rows, remedy))

    def cut(self, x: Array) -> Array:
        """The pieces of `x` along a new first axis, each split over the devices as `x` is."""
        n = self.n
        axis = self.axis % x.ndim
        rows = x.shape[axis]
        spec = explicit_spec(x)
        sharding = explicit_sharding((*spec[:axis], None, *spec[axis:]), x)
        if sharding is None:
            return jnp.moveaxis(_cut_on_auto_axes(x, n, axis), axis, 0)
        parts = count_parts(spec[axis], sharding.mesh)
        if rows // n % parts:
            raise StructureError(
                f"minimize: microbatches={n} gives pieces of {rows // n} rows, which Explicit mesh "
                f"axes cannot split over {parts} devices. Use a multiple of {n * parts} rows."
            )
        shape = (*x.shape[:axis], n, rows // n, *x.shape[axis + 1 :])
        return jnp.moveaxis(lax.reshape(x, shape, out_sharding=sharding), axis, 0)

    def weigh(self, microbatch: PyTree) -> Array:
        assert self.weight is not None
        value = self.weight(microbatch)
        is_number = isinstance(value, (*ARRAYS, int, float)) and not jnp.iscomplexobj(value)
        if not is_number or shape_of(value):
            got = jax.typeof(value) if isinstance(value, ARRAYS) else type(value).__name__
            raise StructureError(
                f"minimize: weight= gives one real number for a microbatch, but returned {got}. "
                "For a mask, return its sum."
            )
        return jnp.asarray(value, float)


def _cut_on_auto_axes(x: Array, n: int, axis: int) -> Array:
    """`x` with `axis` as `(n, rows)`, of which the rows are split over the devices as it was.

    After a plain reshape, XLA gives each device whole pieces, and all devices then compute all of
    them. A tracer shows no sharding to ask for, so that has to reach the rows by propagation.
    """
    devices = jax.typeof(x).sharding.mesh.size if on_mesh(x) else jax.device_count()
    if n % devices:
        return jnp.stack(jnp.split(x, n, axis), axis)  # Each slice is split as `x` is.
    # This takes one all-to-all, where slices take a transfer for each piece and device. Pieces of
    # every n-th row are split rightly, and the selection hands that on before XLA removes it.
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    rows = x.shape[axis] // n
    strided = x.reshape(*before, rows, n, *after).swapaxes(axis, axis + 1)
    return jnp.where(False, strided, x.reshape(*before, n, rows, *after))


class _Share(NamedTuple):
    """What a piece counts for. Each microbatch has one piece on every replica."""

    of_batch: Array  # That of its microbatch. They sum to 1, or are all 0.
    own: Array | None  # Its weight over the mean of that microbatch's, where there are replicas.


def _shares(weights: Array, replicas: Replicas) -> _Share:
    weights = jnp.where(weights < 0, jnp.nan, weights)
    means = replicas.mean(weights)
    total = jnp.sum(means)
    own = weights / jnp.where(means == 0, 1, means)
    return _Share(means / jnp.where(total == 0, 1, total), own if replicas.axes else None)


def _weight_of_replica(share: _Share | None) -> Scalar:
    if share is None or share.own is None:
        return 1.0
    return jnp.sum(share.of_batch * share.own)


class _Carry(NamedTuple):
    state: Buffers
    gradient: Buffers  # The sum so far.


@dataclass(frozen=True)
class Microbatches:
    """Accumulates `gradient` over one replica's batch.

    Its results are weighted so that their plain mean over the replicas is the mean of all rows.
    """

    gradient: Gradient
    params: Source
    trained: Layout  # But for the sparse tables, whose rows are joined and not summed.
    state: Layout  # The leaves that pass from one to the next.
    replicas: Replicas

    def mean(self, batch: PyTree, extra: PyTree, split: Split) -> OnReplica:
        """The mean result and gradient of the pieces, with the last state and every `aux`."""
        first = regroup(self.state, self.params)
        n = split.n
        if n == 1:
            share = None if split.weight is None else _shares(split.weigh(batch), self.replicas)
            return self._one(first, batch, extra, share)._replace(weight=_weight_of_replica(share))
        split.check_rows(batch)
        check_no_raw_keys("minimize", extra, "microbatch")
        arrays, rest = split_static(batch, lambda x: isinstance(x, ARRAYS))
        pieces = list(map(split.cut, arrays))
        shares = None
        if split.weight is not None:
            weights = jax.vmap(lambda piece: split.weigh(rest.fill(piece)))(pieces)
            shares = _shares(weights, self.replicas)

        def body(carry: _Carry, item: PyTree) -> tuple[_Carry, PyTree]:
            old, total = carry
            index, piece, share = item
            own_extra = fold_keys(extra, index)
            result, grads, rows, _ = self._one(old, rest.fill(piece), own_extra, share)
            if share is None:  # Dividing first keeps the sum from overflowing.
                grads = tuple(g.astype(widen(g.dtype)) / n for g in grads)
                rows = {path: Rows(ids, x / n) for path, (ids, x) in rows.items()}
            new = regroup(self.state, flatten(result.state).source, (self.state, old))
            carry = _Carry(tuple(map(split_like, new, old)), tuple(map(jnp.add, total, grads)))
            # The state's values go on in the carry. Its structure is static, so it is not stacked.
            return carry, (replace(result, state=structure_of(result.state)), dict(rows))

        zeros = tuple(map(self._zeros_like, regroup(self.trained, self.params)))
        items = (jnp.arange(n), pieces, shares)
        (last, mean), (results, rows) = scan_varying(body, _Carry(first, zeros), items)
        reduce = jnp.mean if shares is None else jnp.sum
        out, losses = jax.tree.map(reduce, (results.out, results.losses))
        state = results.state.fill(regroup(results.state.layout, (self.state, last)))
        result = replace(results, out=out, losses=losses, state=state)
        rows = jax.tree.map(lambda x: lax.collapse(x, 0, 2), rows)
        return OnReplica(result, mean, rows, _weight_of_replica(shares))

    def _check_weight(self, share: _Share, loss: Array) -> None:
        """Outside `axis_name=`, a weight may vary only where each device has a model of its own."""
        if not (axes := varies_over(share.of_batch)):
            return
        own = varies_over(loss).intersection(*map(varies_over, regroup(self.trained, self.params)))
        if names := ", ".join(sorted(map(repr, axes - own))):
            raise ArgumentError(
                f"minimize: weight= differs along {shorten(names)}, over which the devices share "
                "one model. Each would take a step of its own.\nAdd that to axis_name=, and leave "
                "the mean over the devices out of the loss."
            )

    def _zeros_like(self, x: Array) -> Array:
        # Unlike `zeros_like`, a selection keeps the zeros on the mesh of `x` and split as it is.
        zeros = jnp.where(True, 0, x).astype(widen(x.dtype))
        return vary(zeros, self.replicas.axes)

    def _one(self, state: Buffers, batch: PyTree, extra: PyTree, share: _Share | None) -> OnReplica:
        """Run one piece, and give with a `share` its part of the weighted means."""
        inputs = (regroup(self.params.layout, (self.state, state), self.params), batch, extra)
        if share is None:
            return self.gradient(*inputs, None)
        # A piece of nothing but padding has a loss of 0 / 0. Multiplying that by 0 would keep the
        # NaN, so it is dropped by a selection.
        is_empty = share.of_batch == 0

        def guard(x: object) -> object:
            # The NaN would still reach a derivative through the step, by way of the inputs.
            if is_tracer(x) and is_floating(x.dtype):
                return jnp.where(is_empty, lax.stop_gradient(x), x)
            return x

        def is_dropped(x: Array) -> Array:
            # A replica with only padding may still add to what the replicas share, such as a batch
            # norm's gradient. So only its values that are not finite are dropped.
            if share.own is None or not is_floating(x.dtype):
                return is_empty
            return is_empty | ((share.own == 0) & ~jnp.isfinite(x))

        def part(x: Array, factor: Array) -> Array:
            x = jnp.asarray(x)
            dtype = widen(x.dtype) if is_floating(x.dtype) else factor.dtype
            return jnp.where(is_dropped(x), 0, x.astype(dtype)) * factor.astype(dtype)

        buffers, batch, extra = jax.tree.map(guard, inputs)
        # The weight multiplies the loss and not its gradient. Through a shared batch norm, that
        # gradient has parts of the other replicas' losses, which have other weights.
        result, grads, rows, _ = self.gradient(buffers, batch, extra, share.own)
        self._check_weight(share, result.loss)
        new = flatten(result.state)
        pairs = zip(regroup(new.layout, (self.state, state)), new.buffers, strict=True)
        kept = new.rebuild(jnp.where(is_dropped(x), old, split_like(x, old)) for old, x in pairs)
        whole = share.of_batch if share.own is None else share.of_batch * share.own
        out, losses = jax.tree.map(lambda x: part(x, whole), (result.out, result.losses))
        grads = tuple(part(g, share.of_batch) for g in grads)
        rows = {path: Rows(ids, part(x, share.of_batch)) for path, (ids, x) in rows.items()}
        return OnReplica(replace(result, out=out, losses=losses, state=kept), grads, rows)
