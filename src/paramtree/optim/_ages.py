"""Adam with a count for each element, so that any part of its state can start again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from paramtree._base.dtypes import increment, wide

# From here on `1 / expm1(x)` is lost beside 1 in float32.
_SATURATED = 20.0
# expm1(y) / y for y from 0 to 5, highest power first. The fit minimizes the largest relative error
# of the correction that is built from it, which is 4e-7.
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
    """`moment / (1 - decay**age)`, which is `moment * (1 + 1 / expm1(-age * log(decay)))`."""
    real = jnp.finfo(wide(moment.dtype))
    x = age.astype(real.dtype) * -jnp.log(jnp.maximum(jnp.asarray(decay, real.dtype), real.tiny))
    growth = jnp.expm1(jnp.minimum(x, 2 * _SATURATED)) if real.bits > 32 else _quick_expm1(x)
    return (moment + moment / growth).astype(moment.dtype)


def _quick_expm1(x: Any) -> Any:
    # Two calls of XLA's `exp` for each element would take longer than all the rest of a step.
    y = jnp.where(x < _SATURATED, x, _SATURATED) / 4
    result: Any = 0.0
    for coefficient in _EXPM1:
        result = (result + coefficient) * y
    for _ in range(2):
        result = result * (result + 2)  # From expm1(y) to expm1(2 * y).
    return result


jax.export.register_namedtuple_serialization(
    ResettableAdamState, serialized_name="paramtree.ResettableAdamState"
)
