"""The norms' derivative in closed form, beside JAX's own of the formula."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramtree as pt

X, DX, WEIGHTS = np.random.default_rng(0).normal(size=(3, 4, 3, 5))
NORMS = {
    "layer": (pt.layers.layer_norm, (2,)),
    "instance": (pt.layers.instance_norm, (1,)),
    "batch": (partial(pt.layers.batch_norm, mode="train"), (0, 1)),
}


def formula(over, x, eps):
    return (x - x.mean(over, keepdims=True)) / jnp.sqrt(x.var(over, keepdims=True) + eps)


def run(layer, x, eps, **kw):
    layer = partial(layer, scale=False, offset=False)
    return pt.run(layer, pt.init(layer, jax.random.key(0), X), x, eps=eps, **kw)


def ours(layer, x, eps):
    return run(layer, x, eps).out


def derivatives(fn, x, eps):
    """Forward and reverse, first and second, by `x` and by `eps`."""

    def loss(x, eps):
        return jnp.sum(jnp.abs(fn(x, eps) - WEIGHTS) ** 4)

    gradient, tangents = jax.grad(loss, (0, 1)), (DX.astype(x.dtype), eps)
    return [
        jax.jvp(fn, (x, eps), tangents),
        jax.jvp(gradient, (x, eps), tangents),
        jax.grad(lambda *args: jnp.sum(jnp.abs(gradient(*args)[0]) ** 2), (0, 1))(x, eps),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "x", "eps"),
    [
        *((name, X, 0.3) for name in NORMS),
        ("layer", X + 1j * DX[::-1], 0.3),
        ("layer", X, np.linspace(0.1, 1, 5)),
    ],
    ids=[*NORMS, "complex", "an eps for each feature"],
)
def test_they_are_those_of_the_formula(x64, name, x, eps):
    layer, over = NORMS[name]
    found, expected = (
        jax.tree.leaves(jax.jit(partial(derivatives, fn))(x, eps))
        for fn in (partial(ours, layer), partial(formula, over))
    )
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, rtol=1e-8, atol=1e-9)


def test_an_integer_eps_has_no_tangent():
    layer, over = NORMS["layer"]
    found, expected = (
        jax.jit(partial(jax.jvp, partial(fn, eps=0)))([X], [DX])[1]
        for fn in (partial(ours, layer), partial(formula, over))
    )
    assert_allclose(found, expected, atol=1e-5)


def test_a_large_mean_leaks_into_neither_mode():
    """Scaling `x` changes nothing, so this derivative is zero, and a sum of terms near 1e4."""
    x = np.float32(X + 1e4)

    def total(scale):
        return jnp.sum(WEIGHTS * ours(pt.layers.layer_norm, scale * x, 0.0))

    for differentiate in (jax.jacfwd, jax.grad):
        assert abs(jax.jit(differentiate(total))(1.0)) < 0.05


def test_over_a_mapped_axis():
    layer, over = NORMS["batch"]
    mapped = jax.vmap(lambda x: run(layer, x, 0.1, axis_name="i").out, axis_name="i")
    found, expected = (
        jax.jit(partial(jax.jvp, fn))([X], [DX])[1]
        for fn in (mapped, partial(formula, over, eps=0.1))
    )
    assert_allclose(found, expected, atol=1e-5)
