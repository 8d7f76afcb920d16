"""Adam with a count for each element, so that any part of its state can start again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from paramtree._base.dtypes import increment, wide

# expm1(y) / y as a polynomial, highest power first. The fit minimizes the largest relative error of
# `1 + _excess(y)` over all positive y, which is 4e-7.
_EXPM1 = (0.0025908467, 0.0064317409, 0.042845221, 0.16638429, 0.50001944, 1.0)


class ResettableAdamState(NamedTuple):
    """The field names are paths in saved files."""

    age: Any  # How many gradients the moments of each element have seen.
    mu: Any
    nu: Any


def scale_by_resettable_adam(
    b1: Any, b2: Any, eps: Any, eps_root: Any, mu_dtype: Any, nesterov: bool, corrected: bool
) -> optax.GradientTransformation:
    """`optax.scale_by_adam`, with `age` in the place of its count."""

    def init(params: Any) -> ResettableAdamState:
        dtypes = jnp.int32, mu_dtype, None
        return ResettableAdamState(*(optax.tree.zeros_like(params, dtype) for dtype in dtypes))

    def debiased(moment: Any, decay: Any, age: Any) -> Any:
        return _debiased(moment, decay, age) if corrected else moment

    def direction(g: Any, age: Any, mu: Any, nu: Any) -> Any:
        if nesterov:
            mean = b1 * debiased(mu, b1, increment(age)) + (1 - b1) * debiased(g, b1, age)
        else:
            mean = debiased(mu, b1, age)
        return mean / (jnp.sqrt(debiased(nu, b2, age) + eps_root) + eps)

    def update(grads: Any, state: ResettableAdamState, params: Any = None) -> Any:
        age = jax.tree.map(increment, state.age)
        mu = optax.tree.update_moment(grads, state.mu, b1, 1)
        nu = optax.tree.update_moment_per_elem_norm(grads, state.nu, b2, 2)
        new = ResettableAdamState(age, mu, nu)
        return jax.tree.map(direction, grads, *new), optax.tree.cast_like(new, state)

    return optax.GradientTransformation(init, update)


def _debiased(moment: Any, decay: Any, age: Any) -> Any:
    """`moment / (1 - decay**age)`."""
    real = jnp.finfo(wide(moment.dtype))
    rate = -jnp.log(jnp.maximum(jnp.asarray(decay, real.dtype), real.tiny))
    excess = _excess(age.astype(real.dtype) * (rate / 4))
    return (moment + moment * excess).astype(moment.dtype)


@jax.custom_jvp
def _excess(y: Any) -> Any:
    """`1 / expm1(4 * y)`: by how much `1 / (1 - exp(-4 * y))` is above 1."""
    if y.dtype == jnp.float64:
        return 1 / jnp.expm1(4 * y)
    # Two calls of XLA's `exp` for each element would nearly double the time of a step.
    growth: Any = 0.0
    for coefficient in _EXPM1:
        growth = (growth + coefficient) * y
    for _ in range(2):
        growth = growth * (growth + 2)  # From expm1(y) to expm1(2 * y).
    return 1 / growth


@_excess.defjvp
def _excess_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # At a great age the growth is infinite, and differentiating through it would give NaN.
    excess = _excess(*primals)
    return excess, -4 * excess * (1 + excess) * tangents[0]


jax.export.register_namedtuple_serialization(
    ResettableAdamState, serialized_name="paramtree.ResettableAdamState"
)
