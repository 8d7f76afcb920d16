"""One loss on several replicas, each with its own part of the batch: `axis_name=`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import axis_names
from paramtree._base.dtypes import is_floating, is_key, widen
from paramtree._base.errors import ArgumentError, ScopeError
from paramtree._base.mapped import Axes, varies_over, vary
from paramtree._base.messages import listing, shorten
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.tags import RNG
from paramtree._model.keys import check_no_raw_keys, fold_keys
from paramtree._model.replica_state import parts_of_state, state_from, unfolded
from paramtree._model.result import Result
from paramtree._tree.flatten import flatten


class OnReplica(NamedTuple):
    result: Result
    grads: Buffers
    weight: Array = 1.0  # What its state counts for. The mean over the replicas is 1, or 0.


@dataclass(frozen=True)
class Replicas:
    """The named axes to average over. Without any there is one replica, and nothing to do."""

    what: str
    axes: Axes = ()

    @classmethod
    def over(cls, what: str, axis_name: Any) -> "Replicas":
        return cls(what, tuple(dict.fromkeys(axis_names(axis_name))))

    def count(self) -> int:
        try:
            checked = [name for name in self.axes if varies_over(lax.axis_index(name))]
        except NameError:
            raise ArgumentError(
                f"{self.what}: no mapped function around this call has axis_name="
                f"{shorten(', '.join(map(repr, self.axes)))}.\nCall it inside a shard_map, pmap or "
                "vmap with that axis. On a batch that is sharded under jit, leave axis_name= out."
            ) from None
        if inner := set(checked).difference(jax.sharding.get_abstract_mesh().manual_axes):
            raise ArgumentError(
                f"{self.what}: JAX cannot sum over the vmap axis {_show(inner)} inside a shard_map "
                "that checks types. Give the shard_map check_vma=False."
            )
        return math.prod(lax.axis_size(name) for name in self.axes)

    def index(self) -> Any:
        index: Any = 0
        for name in self.axes:
            index = index * lax.axis_size(name) + lax.axis_index(name)
        return index

    def run(
        self,
        gradient: Callable[[Source, PyTree], OnReplica],
        params: Source,
        arguments: PyTree,
    ) -> tuple[Result, Buffers]:
        """Call `gradient` with this replica's own keys, and average what it gives."""
        if not self.axes:
            return gradient(params, arguments)[:2]
        n, (layout, buffers), index = self.count(), params, self.index()
        check_no_raw_keys(self.what, arguments, "replica")
        own = [
            fold_keys(x, index) if RNG in layout.tags[group[0]] else x
            for group, x in zip(layout.groups, buffers, strict=True)
        ]
        result, grads, weight = gradient((layout, tuple(own)), fold_keys(arguments, index))
        state = flatten(result.state)
        keys = zip(regroup(state.layout, params), regroup(state.layout, (layout, own)), strict=True)
        values = list(map(unfolded, state.buffers, keys))
        self._check_state(state.layout, values)
        means = jax.tree.map(jnp.asarray, (result.out, result.losses, grads))
        parts = jax.tree.map(lambda x: x.astype(_wide(x)) / n, means)
        share = jnp.asarray(weight / n) if values else None
        states = [parts_of_state(x, share, index) for x in values]
        sums, totals, share = self._sum((parts, states, share))
        out, losses, grads = jax.tree.map(_rounded_like, sums, means)
        new = state.rebuild(state_from(x, t, share, n) for x, t in zip(values, totals, strict=True))
        return replace(result, out=out, losses=losses, state=new), grads

    def mean(self, x: Array) -> Array:
        return self._sum(x / self.count()) if self.axes else x

    def _sum(self, tree: PyTree) -> PyTree:
        return lax.psum(jax.tree.map(lambda x: vary(x, self.axes), tree), self.axes)

    def apart(self, trained: Layout, buffers: Buffers) -> Buffers:
        """Type the shared `buffers` as each replica's own, or JAX would sum their gradients."""
        if rows := _varying(trained, buffers, self.axes):
            headline = f"{self.what}: the replicas of axis_name= must have the same parameters."
            remedy = (
                "Give shard_map in_specs that do not split them over that axis. For another model "
                "on each device, leave the axis out of axis_name=."
            )
            raise ArgumentError(listing(headline, rows, remedy))
        return tuple(vary(x, self.axes) for x in buffers)

    def check_not_summed(self, loss: Array, trained: Layout, buffers: Buffers) -> None:
        axes = varies_over(loss)
        rows = zip(trained.buffer_names, buffers, strict=True) if axes else ()
        if shared := {name: left for name, x in rows if (left := axes - varies_over(x))}:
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

    def _check_state(self, layout: Layout, values: list[Array]) -> None:
        rows = zip(layout.groups, values, strict=True)
        keys = [layout.paths[g[0]] for g, x in rows if is_key(x.dtype)]
        if others := [path for path in keys if RNG not in layout.tags[layout.index[path]]]:
            headline = f"{self.what}: the loss advances these keys, alike on every replica."
            remedy = (
                "Give each replica its own with p.tag(where, 'rng'), or pass a key to the loss."
            )
            raise ScopeError(listing(headline, others, remedy))
        exact = [0 if is_floating(x.dtype) or is_key(x.dtype) else x for x in values]
        if varying := _varying(layout, exact, self.axes):
            headline = f"{self.what}: the replicas write different values, which have no mean."
            remedy = "Join them in the loss, as with jax.lax.psum of what each replica adds."
            raise ScopeError(listing(headline, varying, remedy))


def _varying(layout: Layout, buffers: Any, axes: Axes) -> list[tuple[str, str]]:
    rows = zip(layout.buffer_names, buffers, strict=True) if axes else ()
    found = ((name, varies_over(x).intersection(axes)) for name, x in rows)
    return [(name, f"varies over {_show(names)}") for name, names in found if names]


def _show(names: Iterable[Any]) -> str:
    return shorten(", ".join(sorted(map(repr, names))))


def _wide(x: Array) -> Any:
    return widen(x.dtype) if is_floating(x.dtype) else jnp.result_type(float)


def _rounded_like(mean: Array, x: Array) -> Array:
    return mean.astype(x.dtype) if is_floating(x.dtype) else mean
