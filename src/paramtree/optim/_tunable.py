"""`optax.inject_hyperparams`, with all the values in one buffer."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._exec.regroup import regroup
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import OptaxState
from paramtree._tree.params import packed_of
from paramtree.optim._transforms import Hyperparameter, Transform


def inject(
    build: Callable[..., Transform], hyperparams: Mapping[str, Hyperparameter | None]
) -> optax.GradientTransformationExtraArgs:
    """Wrap `build(**hyperparams)`, so that it reads them from its state.

    JAX pays for each leaf on each call, and loose scalars would slow a small step by a third. For
    the same reason the state lacks the `count` that optax keeps there and never reads.
    """
    hyperparams = {name: _as_float(name, value) for name, value in hyperparams.items()}

    def with_dtype(dtype: DTypeLike) -> optax.GradientTransformationExtraArgs:
        return optax.inject_hyperparams(build, hyperparam_dtype=dtype)(**hyperparams)

    def init(params: PyTree) -> OptaxState:
        found = {jnp.result_type(x).name for x in jax.tree.leaves(params)}
        dtype = jnp.float64 if found & {"float64", "complex128"} else jnp.float32
        state = with_dtype(dtype).init(params)
        flat = flatten(jax.tree.map(lambda x: jnp.asarray(x, dtype), state.hyperparams))
        layout = flat.layout.group_by([0] * len(flat.buffers), [()] * len(flat.buffers))
        values = packed_of(layout, regroup(layout, flat.source))
        return state._replace(count=None, hyperparams=values)

    def update(
        grads: PyTree, state: OptaxState, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, OptaxState]:
        held = flatten(state.hyperparams)
        loose = state._replace(count=jnp.int32(0), hyperparams=dict(state.hyperparams.items()))
        (buffer,) = held.buffers
        updates, new = with_dtype(buffer.dtype).update(grads, loose, params, **extra)
        values = held.buffers
        if state.hyperparams_states:  # A schedule has written its value.
            dtypes = [x.dtype for x in values]
            values = regroup(held.layout, flatten(new.hyperparams).source, dtypes=dtypes)
        # Float32 values would widen 16-bit moments, which no `scan` accepts.
        inner = optax.tree.cast_like(new.inner_state, state.inner_state)
        return updates, new._replace(
            count=None, hyperparams=held.rebuild(values), inner_state=inner
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _as_float(name: str, value: Hyperparameter | None) -> Hyperparameter | None:
    """optax would keep an int as an int, and take a NumPy scalar for no number at all."""
    if value is None or callable(value):
        return value
    if np.shape(value):
        raise ArgumentError(
            f"With tunable=True, {name} is one number or a schedule, not {shorten(repr(value))}. "
            "To give each member of a population its own, call opt.tune on their stacked states."
        )
    return value if isinstance(value, jax.Array) else float(value)
