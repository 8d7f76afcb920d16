"""Dropping a step, for `skip_nonfinite` and `loss_scale`."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from itertools import repeat
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import explicit_spec
from paramtree._base.dtypes import is_floating
from paramtree._base.mapped import varies_over
from paramtree._base.sums import any_true
from paramtree._exec.regroup import Source
from paramtree._tree.optax_state import AnyOptState
from paramtree._tree.state_table import Kind, StateTable, flatten_opt_state

T = TypeVar("T")
_Arrays = list[Array]


class Change(NamedTuple):
    """A buffer that has to be finite wherever it was so before the step."""

    parameter: str  # The first that it belongs to.
    new: Array
    old: Array | None  # A gradient has no earlier value.


def changes_of(new: Source, old: Sequence[Array] | None = None) -> list[Change]:
    """Pair the buffers of parameters, or of their gradient, with their `old` values."""
    paths = [new.layout.paths[group[0]] for group in new.layout.groups]
    earlier = repeat(None) if old is None else old
    return list(map(Change, paths, new.buffers, earlier))


def changes_of_state(table: StateTable, new: AnyOptState, old: AnyOptState) -> list[Change]:
    """Pair the state that is kept for each parameter. A line search's scalars may be infinite."""
    flat = flatten_opt_state(new)
    rows = zip(flat.layout.groups, flat.buffers, flatten_opt_state(old).buffers, strict=True)
    changes = []
    for group, after, before in rows:
        entry = table.entries[flat.layout.paths[group[0]]]
        if entry.kind is Kind.PER_PARAMETER:
            changes.append(Change(entry.parameter, after, before))
    return changes


def stays_finite(changes: Iterable[Change]) -> Array:
    """Whether no element has become NaN or infinite."""
    # A reduction is slow to run and to compile, so a parameter shares one with its gradient and its
    # state. `0 * x` is NaN where `x` is not finite, and a sum of those keeps every NaN.
    sums: dict[Hashable, Array] = {}
    for parameter, new, old in changes:
        if is_floating(new.dtype):
            zeros = 0 * (new if old is None else jnp.where(jnp.isfinite(old), new, 0))
            key = (parameter, zeros.shape, zeros.dtype, explicit_spec(zeros))
            sums[key] = sums[key] + zeros if key in sums else zeros
    return ~reduce(operator.or_, (any_true(jnp.isnan(x)) for x in sums.values()))


def finite_or_one(x: Array) -> Array:
    """A selection drops a NaN from a result, but not from its derivative. This keeps it out."""
    return jnp.where(jnp.isfinite(x), x, 1)


@jax.custom_jvp
def finite_in_derivatives(x: Array) -> Array:
    """`finite_or_one`, but only under a derivative. Before a plain sum it would cost a copy."""
    return x


finite_in_derivatives.defjvp(partial(jax.jvp, finite_or_one))


def select(is_kept: Array, new: T, old: T) -> T:
    chosen: T = jax.tree.map(partial(jnp.where, is_kept), new, old)
    return chosen


def select_in_place(is_kept: Array, update: Callable[[T], T], old: T) -> T:
    """`select(is_kept, update(old), old)`, which the CPU computes in the memory of `old`."""
    traced = jax.make_jaxpr(update)(old)
    leaves, treedef = jax.tree_util.tree_flatten(old)
    # All that `update` closes over becomes an argument, since a custom rule may hold no tracer.
    arguments = (is_kept, traced.consts, leaves)
    # Under `shard_map` a loop could not keep the types of values that vary.
    varies = any(map(varies_over, jax.tree.leaves(arguments)))
    choose = _select_guarded if varies else _select_by_platform
    chosen: T = jax.tree.unflatten(treedef, choose(traced.jaxpr, *arguments))
    return chosen


def _select(jaxpr: Jaxpr, is_kept: Array, consts: _Arrays, old: _Arrays) -> _Arrays:
    new: _Arrays = jaxpr_as_fun(ClosedJaxpr(jaxpr, consts))(*old)
    return select(is_kept, new, old)


def _select_guarded(jaxpr: Jaxpr, is_kept: Array, consts: _Arrays, old: _Arrays) -> _Arrays:
    """`_select`, with a derivative that the NaNs of a dropped step do not reach."""
    finite = [
        jnp.where(is_kept, x, finite_or_one(x)) if is_floating(x.dtype) else x for x in consts
    ]
    return _select(jaxpr, is_kept, finite, old)


def _select_by_loop(jaxpr: Jaxpr, is_kept: Array, consts: _Arrays, old: _Arrays) -> _Arrays:
    """A loop of one pass or none. XLA would copy all of `old` for a `cond` or a selection."""

    def is_due(carry: tuple[Array, _Arrays]) -> Array:
        due, _ = carry
        return due

    def body(carry: tuple[Array, _Arrays]) -> tuple[Array, _Arrays]:
        due, values = carry
        # Without the barrier, XLA hoists the gradient's terms out of the loop and stores them.
        due, tied = lax.optimization_barrier((due, consts))
        return ~due, jaxpr_as_fun(ClosedJaxpr(jaxpr, tied))(*values)

    _, chosen = lax.while_loop(is_due, body, (is_kept, old))
    return chosen


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _select_by_platform(jaxpr: Jaxpr, is_kept: Array, consts: _Arrays, old: _Arrays) -> _Arrays:
    """The CPU loops. An accelerator's host would wait for a loop, so it selects, as `vmap` does."""
    selection = partial(_select, jaxpr)
    loop = partial(_select_by_loop, jaxpr)
    choose = custom_vmap(lambda *args: lax.platform_dependent(*args, cpu=loop, default=selection))

    @choose.def_vmap
    def each(size: int, is_batched: PyTree, *args: PyTree) -> tuple[_Arrays, list[bool]]:
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        new = jax.vmap(selection, axes, axis_size=size)(*args)
        return new, [True] * len(new)

    chosen: _Arrays = choose(is_kept, consts, old)
    return chosen


@_select_by_platform.defjvp
def _select_jvp(jaxpr: Jaxpr, primals: PyTree, tangents: PyTree) -> tuple[_Arrays, _Arrays]:
    chosen, derivatives = jax.jvp(partial(_select_guarded, jaxpr), primals, tangents)
    return chosen, derivatives
