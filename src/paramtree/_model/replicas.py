"""One loss on several replicas, each with its own part of the batch: `axis_name=`."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array, PyTree, Scalar
from paramtree._base.axes import axis_names
from paramtree._base.dtypes import DType, is_floating, is_key, widen
from paramtree._base.errors import ArgumentError, ScopeError
from paramtree._base.mapped import Axes, AxisName, varies_over, vary
from paramtree._base.messages import Row, listing, shorten
from paramtree._base.rows import Rows
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.tags import RNG
from paramtree._model.keys import check_no_raw_keys, fold_keys
from paramtree._model.replica_state import restore_unused_key, state_from_sums, terms_of_state
from paramtree._model.result import Result
from paramtree._tree.flatten import flatten

T = TypeVar("T")


class OnReplica(NamedTuple):
    """What one replica has computed, or the mean of that over all of them."""

    result: Result
    grads: Buffers
    rows: Mapping[str, Rows] = MappingProxyType({})  # The gradients of sparse tables, by path.
    weight: Scalar = 1.0  # What its state counts for. Over the replicas, the mean is 1 or 0.


@dataclass(frozen=True)
class Replicas:
    """The named axes to average over. Without any there is one replica, and nothing to do."""

    what: str
    axes: Axes = ()

    @classmethod
    def over(cls, what: str, axis_name: AxisName) -> "Replicas":
        return cls(what, tuple(dict.fromkeys(axis_names(axis_name))))

    def count(self) -> int:
        """How many replicas there are. It raises unless JAX can sum over their axes here."""
        try:
            # An axis index varies by its type only where a `shard_map` checks types.
            checked = [name for name in self.axes if varies_over(lax.axis_index(name))]
        except NameError:
            raise ArgumentError(
                f"{self.what}: no mapped function around this call has axis_name="
                f"{shorten(', '.join(map(repr, self.axes)))}.\nCall it inside a shard_map, pmap or "
                "vmap with that axis. On a batch that is sharded under jit, leave axis_name= out."
            ) from None
        vmap_axes = set(checked).difference(jax.sharding.get_abstract_mesh().manual_axes)
        if vmap_axes:
            raise ArgumentError(
                f"{self.what}: JAX cannot sum over the vmap axis {_show(vmap_axes)} inside a "
                "shard_map that checks types. Give the shard_map check_vma=False."
            )
        return math.prod(lax.axis_size(name) for name in self.axes)

    def index(self) -> Array | int:
        """The number of this replica, from 0 up to `count`."""
        index: Array | int = 0
        for name in self.axes:
            index = index * lax.axis_size(name) + lax.axis_index(name)
        return index

    def run(
        self,
        gradient: Callable[[Source, PyTree], OnReplica],
        params: Source,
        arguments: PyTree,
    ) -> OnReplica:
        """Call `gradient` with this replica's own keys, and average what it gives."""
        if not self.axes:
            return gradient(params, arguments)
        count = self.count()
        index = self.index()
        check_no_raw_keys(self.what, arguments, "replica")
        own = _with_own_keys(params, index)
        result, grads, rows, weight = gradient(own, fold_keys(arguments, index))

        state = flatten(result.state)
        stored = regroup(state.layout, params)
        given = regroup(state.layout, own)
        written = list(map(restore_unused_key, state.buffers, stored, given))
        self._check_state(state.layout, written)

        values = jax.tree.map(jnp.asarray, (result.out, result.losses, grads))
        # Dividing first keeps the sum from overflowing.
        terms = jax.tree.map(lambda x: x.astype(_dtype_of_mean(x)) / count, values)
        share = jnp.asarray(weight / count)
        state_terms = [terms_of_state(x, share, index) for x in written]
        own_rows = {path: Rows(ids, x / count) for path, (ids, x) in rows.items()}
        # All sums are in one `psum`, so the devices wait for each other only once.
        means, state_sums, total_share, rows = self._sum(
            (terms, state_terms, share if written else None, self._in_own_place(own_rows))
        )

        out, losses, grads = jax.tree.map(_rounded_like, means, values)
        new_state = state.rebuild(
            state_from_sums(x, sums, total_share, count)
            for x, sums in zip(written, state_sums, strict=True)
        )
        return OnReplica(replace(result, out=out, losses=losses, state=new_state), grads, rows)

    def join(self, tree: T) -> T:
        """Join the replicas' arrays along their first axis."""
        joined: T = self._sum(self._in_own_place(tree))
        return joined

    def _in_own_place(self, tree: PyTree) -> PyTree:
        """Pad each array with zeros for the other replicas, so that a sum joins them.

        Unlike that of an `all_gather`, its result is typed as the same on all replicas.
        """

        def place(x: Array) -> Array:
            is_own = jnp.arange(self.count()) == self.index()
            placed = jnp.where(lax.expand_dims(is_own, range(1, 1 + x.ndim)), x[None], 0)
            return lax.collapse(placed, 0, 2)

        return jax.tree.map(place, tree)

    def mean(self, x: Array) -> Array:
        if not self.axes:
            return x
        mean: Array = self._sum(x / self.count())
        return mean

    def _sum(self, tree: PyTree) -> PyTree:
        return lax.psum(jax.tree.map(lambda x: vary(x, self.axes), tree), self.axes)

    def apart(self, trained: Layout, buffers: Buffers) -> Buffers:
        """Type the shared `buffers` as each replica's own, or JAX would sum their gradients."""
        rows = self._varying(zip(trained.buffer_names, buffers, strict=True))
        if rows:
            headline = f"{self.what}: the replicas of axis_name= must have the same parameters."
            remedy = (
                "Give shard_map in_specs that do not split them over that axis. For another model "
                "on each device, leave the axis out of axis_name=."
            )
            raise ArgumentError(listing(headline, rows, remedy))
        return tuple(vary(x, self.axes) for x in buffers)

    def check_not_summed(self, loss: Array, trained: Layout, buffers: Buffers) -> None:
        """Raise if `loss` varies over an axis that a trained buffer does not vary over."""
        axes = varies_over(loss)
        if not axes:
            return
        shared = {}
        for name, x in zip(trained.buffer_names, buffers, strict=True):
            summed_over = axes - varies_over(x)
            if summed_over:
                shared[name] = summed_over
        if shared:
            names = _show(frozenset().union(*shared.values()))
            headline = (
                f"{self.what}: the loss differs along {names} and these leaves do not, so JAX "
                "would give them the sum of the devices' gradients."
            )
            remedy = (
                f"For their mean, add {names} to axis_name=. For another model on each device, "
                "make the parameters varying first, with jax.lax.pcast."
            )
            raise ArgumentError(listing(headline, list(shared), remedy))

    def _check_state(self, layout: Layout, buffers: list[Array]) -> None:
        """Raise for written state that the replicas cannot join."""
        untagged_keys = []
        without_mean = []
        for name, members, x in zip(layout.buffer_names, layout.groups, buffers, strict=True):
            first = members[0]
            if is_key(x.dtype):
                if RNG not in layout.tags[first]:
                    untagged_keys.append(layout.paths[first])
            elif not is_floating(x.dtype):
                without_mean.append((name, x))
        if untagged_keys:
            headline = f"{self.what}: the loss advances these keys, alike on every replica."
            remedy = (
                "Give each replica its own with p.tag(where, 'rng'), or pass a key to the loss."
            )
            raise ScopeError(listing(headline, untagged_keys, remedy))
        varying = self._varying(without_mean)
        if varying:
            headline = f"{self.what}: the replicas write different values, which have no mean."
            remedy = "Join them in the loss, as with jax.lax.psum of what each replica adds."
            raise ScopeError(listing(headline, varying, remedy))

    def _varying(self, named: Iterable[tuple[str, Array]]) -> list[Row]:
        """A row of an error for each array whose type says that it differs between replicas."""
        if not self.axes:
            return []
        rows: list[Row] = []
        for name, x in named:
            axes = varies_over(x).intersection(self.axes)
            if axes:
                rows.append((name, f"varies over {_show(axes)}"))
        return rows


def _with_own_keys(params: Source, index: Array | int) -> Source:
    """`params`, with the replica's `index` folded into each key that has the tag `rng`."""
    layout, buffers = params
    own = []
    for members, x in zip(layout.groups, buffers, strict=True):
        is_stream = RNG in layout.tags[members[0]]
        own.append(fold_keys(x, index) if is_stream else x)
    return Source(layout, tuple(own))


def _show(names: Iterable[Hashable]) -> str:
    return shorten(", ".join(sorted(map(repr, names))))


def _dtype_of_mean(x: Array) -> DType:
    return widen(x.dtype) if is_floating(x.dtype) else jnp.result_type(float)


def _rounded_like(mean: Array, x: Array) -> Array:
    return mean.astype(x.dtype) if is_floating(x.dtype) else mean
