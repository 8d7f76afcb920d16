"""`norm` at the edges of float32, on the machine code that users get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramtree as pt

pytestmark = [pytest.mark.core, pytest.mark.optimized]

SIZES = np.float32([0, 1e-37, 1e-25, 1e-11, 1, 1e17, 1e19, 1e29, 5e37])


def test_each_member_and_scope_is_right_at_every_magnitude():
    tree = {"a/w": 3 * SIZES[:, None], "a/b": -4 * SIZES, "c": SIZES[::-1].copy()}
    found = pt.norm(pt.pack(tree), depth=1, batch_ndim=1)
    assert_allclose([found["a"], found["c"]], [5 * SIZES, SIZES[::-1]], rtol=1e-6)
    gradient = jax.jit(jax.grad(lambda tree: pt.norm(tree, where="a", batch_ndim=1).sum()))(tree)
    assert_allclose(gradient["a/b"], -0.8 * (SIZES > 0), rtol=1e-6)


def test_leaves_on_different_devices_are_right_at_every_magnitude():
    for size in SIZES:
        tree = jax.device_put([3 * size, 4 * size], jax.devices("cpu")[:2])
        assert_allclose(pt.norm(tree), 5 * size, rtol=1e-6)


def test_a_scope_whose_values_the_compiler_knows_is_right():
    """Such as the gradient of a parameter that the loss does not use."""
    for size in SIZES:
        found = jax.jit(lambda x, size=size: pt.norm({"known": jnp.array(size), "x": x}, depth=1))(
            1.0
        )
        assert_allclose([found["known"], found["x"]], [size, 1], rtol=1e-6)


def test_long_sums_keep_their_digits():
    x = np.random.default_rng(0).uniform(1, 2, 2**22).astype(np.float32)
    expected = np.float64(x) @ np.float64(x)
    assert_allclose([pt.dot(x, x), pt.norm(x) ** 2], expected, rtol=1e-6)


def test_nan_and_infinity_come_through():
    found = pt.norm({"a": jnp.array([1, jnp.nan]), "b": jnp.array([1, -jnp.inf])}, depth=1)
    assert_allclose([found["a"], found["b"]], [np.nan, np.inf])
