"""Adam's direction, with one count or with an age for each element."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from paramtree._base.arrays import Array, PyTree, Scalar, increment
from paramtree._base.dtypes import canonical, widen
from paramtree._tree.optax_state import OptaxState

# expm1(y) / y as a polynomial, highest power first. The fit minimizes the largest relative error of
# `1 + _excess(y)` over all positive y, which is 4e-7.
_EXPM1 = (0.0025908467, 0.0064317409, 0.042845221, 0.16638429, 0.50001944, 1.0)


class ResettableAdamState(NamedTuple):
    """The field names are paths in saved files."""

    age: PyTree  # How many gradients the moments of each element have seen.
    mu: PyTree
    nu: PyTree


def scale_by_adam(
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    *,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    corrected: bool,
    resettable: bool,
) -> optax.GradientTransformation:
    """`optax.scale_by_adam`. With `resettable`, its state has `age` in the place of the count."""
    mu_dtype = None if mu_dtype is None else canonical(mu_dtype)
    kind = ResettableAdamState if resettable else optax.ScaleByAdamState

    def init(params: PyTree) -> OptaxState:
        t = optax.tree.zeros_like(params, jnp.int32) if resettable else jnp.zeros((), jnp.int32)
        return kind(t, optax.tree.zeros_like(params, mu_dtype), optax.tree.zeros_like(params))

    def debias(moments: PyTree, decay: Scalar, t: PyTree) -> PyTree:
        if not corrected:
            return moments
        if resettable:
            return jax.tree.map(lambda moment, age: _debias_by_age(moment, decay, age), moments, t)
        # This spares each element a division. optax divides, so the last bits may differ.
        factor = 1 / (1 - decay**t)
        return jax.tree.map(lambda x: (x * factor.astype(widen(x.dtype))).astype(x.dtype), moments)

    def update(
        grads: PyTree, state: OptaxState, params: PyTree = None
    ) -> tuple[PyTree, OptaxState]:
        t = jax.tree.map(increment, state.age if resettable else state.count)
        mu = optax.tree.update_moment(grads, state.mu, b1, 1)
        nu = optax.tree.update_moment_per_elem_norm(grads, state.nu, b2, 2)
        if nesterov:
            ahead = debias(mu, b1, jax.tree.map(increment, t))
            mean = optax.tree.update_moment(debias(grads, b1, t), ahead, b1, 1)
        else:
            mean = debias(mu, b1, t)
        square = debias(nu, b2, t)
        updates = jax.tree.map(lambda m, v: m / (jnp.sqrt(v + eps_root) + eps), mean, square)
        return updates, kind(t, optax.tree.cast(mu, mu_dtype), optax.tree.cast_like(nu, state.nu))

    return optax.GradientTransformation(init, update)


def _debias_by_age(moment: Array, decay: Scalar, age: Array) -> Array:
    """`moment / (1 - decay**age)`."""
    real = jnp.finfo(widen(moment.dtype))
    rate = -jnp.log(jnp.maximum(jnp.asarray(decay, real.dtype), real.tiny))
    excess = _excess(age.astype(real.dtype) * (rate / 4))
    return (moment + moment * excess).astype(moment.dtype)


@jax.custom_jvp
def _excess(y: Array) -> Array:
    """`1 / expm1(4 * y)`: by how much `1 / (1 - exp(-4 * y))` is above 1."""
    if y.dtype == jnp.float64:
        return 1 / jnp.expm1(4 * y)
    # Two calls of XLA's `exp` for each element would nearly double the time of a step.
    highest, *others = _EXPM1
    growth = highest * y
    for coefficient in others:
        growth = (growth + coefficient) * y
    for _ in range(2):
        growth = growth * (growth + 2)  # From expm1(y) to expm1(2 * y).
    return 1 / growth


@_excess.defjvp
def _excess_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (y,) = primals
    (dy,) = tangents
    # At a great age the growth is infinite, and differentiating through it would give NaN.
    excess = _excess(y)
    return excess, -4 * excess * (1 + excess) * dy


jax.export.register_namedtuple_serialization(
    ResettableAdamState, serialized_name="paramtree.ResettableAdamState"
)
