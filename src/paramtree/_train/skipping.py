"""Dropping a step, for `skip_nonfinite` and `loss_scale`."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from paramtree._base.arrays import Array, PyTree
from paramtree._base.axes import explicit_spec
from paramtree._base.dtypes import is_floating
from paramtree._base.mapped import varies_over
from paramtree._base.sums import any_true
from paramtree._exec.regroup import Source
from paramtree._layout.layout import Buffers, Layout
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import fields_of
from paramtree._tree.structure import Structure

# Whether a step stands.

# Buffers of one layout, before and after a step.
Change = tuple[Layout, Buffers, Buffers]


def state_changes(before: Any, after: Any, structure: Structure) -> list[Change]:
    """The state that is kept for each parameter. A line search's scalars may well be infinite."""
    old, new = (
        [flatten(field) for _, field in fields_of(state, structure)] for state in (before, after)
    )
    return [(a.layout, a.buffers, b.buffers) for a, b in zip(old, new, strict=True)]


def stays_finite(gradient: Source, changes: Iterable[Change] = ()) -> Array:
    """Whether the gradient is finite, and so is each element that was finite before."""
    # Reductions are slow to run and to compile, so a parameter shares one with all its state.
    zeros: dict[Any, Array] = {}  # With a NaN for each element that is not fine.
    for layout, old, new in [(gradient[0], (None,) * len(gradient[1]), gradient[1]), *changes]:
        for name, before, after in zip(layout.buffer_names, old, new, strict=True):
            for a, b in zip(_arrays(before), _arrays(after), strict=True):
                if b is not None and is_floating(b.dtype):
                    x = 0 * (b if a is None else jnp.where(jnp.isfinite(a), b, 0))
                    key = (name, x.shape, x.dtype, explicit_spec(x))
                    zeros[key] = zeros[key] + x if key in zeros else x
    return ~reduce(operator.or_, (any_true(jnp.isnan(x)) for x in zeros.values()))


def _arrays(buffer: Any) -> list[Any]:
    """optax puts empty nodes and lists in the place of some leaves."""
    return list(jax.tree.leaves(buffer, is_leaf=lambda x: x is None))


# The NaNs of a dropped step would still reach a derivative through it.


def finite_or_one(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 1)


@jax.custom_jvp
def finite_in_derivatives(x: Array) -> Array:
    """`x`, and under a derivative `finite_or_one(x)`. Before a sum, that would cost a copy."""
    return x


finite_in_derivatives.defjvp(partial(jax.jvp, finite_or_one))


# Choosing between the new values and the old.


def select(is_kept: Array | None, new: PyTree, old: PyTree) -> PyTree:
    return new if is_kept is None else jax.tree.map(partial(jnp.where, is_kept), new, old)


def select_in_place(is_kept: Array, update: Callable[..., PyTree], old: PyTree) -> Any:
    """`select(is_kept, update(*old), old)`, which the CPU computes in the memory of `old`."""
    traced, leaves = jax.make_jaxpr(update)(*old), jax.tree.leaves(old)
    # All that `update` closes over becomes an argument, as the rules for transforms need it.
    arguments = is_kept, traced.consts, leaves
    varies = any(map(varies_over, jax.tree.leaves(arguments)))  # A loop could not keep the types.
    chosen = (_guarded if varies else _in_place)(traced.jaxpr, *arguments)
    return jax.tree.unflatten(jax.tree.structure(old), chosen)


def _select(jaxpr: Any, is_kept: Array, consts: list[Array], old: list[Array]) -> Any:
    return select(is_kept, jaxpr_as_fun(ClosedJaxpr(jaxpr, consts))(*old), old)


def _guarded(jaxpr: Any, is_kept: Array, consts: list[Array], old: list[Array]) -> Any:
    finite = [
        jnp.where(is_kept, x, finite_or_one(x)) if is_floating(x.dtype) else x for x in consts
    ]
    return _select(jaxpr, is_kept, finite, old)


def _loop(jaxpr: Any, is_kept: Array, consts: list[Array], old: list[Array]) -> Any:
    """A loop of one pass or none. XLA would copy all of `old` for a `cond` or a selection."""

    def body(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        # Or what depends on the gradient alone would be computed before the loop, and stored.
        is_due, tied = lax.optimization_barrier((carry[0], consts))
        return ~is_due, jaxpr_as_fun(ClosedJaxpr(jaxpr, tied))(*carry[1])

    return lax.while_loop(lambda carry: carry[0], body, (is_kept, old))[1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_place(jaxpr: Any, *args: Any) -> Any:
    """Accelerators select, since a loop would make the host wait. So do transforms."""
    selection, loop = partial(_select, jaxpr), partial(_loop, jaxpr)
    choose = custom_vmap(lambda *args: lax.platform_dependent(*args, cpu=loop, default=selection))

    @choose.def_vmap
    def each(size: int, is_batched: Any, *args: Any) -> Any:
        axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
        new = jax.vmap(selection, axes, axis_size=size)(*args)
        return new, [True] * len(new)

    return choose(*args)


_in_place.defjvp(lambda jaxpr, *pair: jax.jvp(partial(_guarded, jaxpr), *pair))
