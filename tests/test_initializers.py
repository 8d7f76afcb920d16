import jax
import jax.numpy as jnp
import numpy as np
import pytest

from paramtree import initializers as init
from tests.helpers import raises

pytestmark = pytest.mark.core

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("make", "variance"),
    [
        (init.glorot_uniform, 2 / (288 + 576)),
        (init.glorot_normal, 2 / (288 + 576)),
        (init.he_uniform, 2 / 288),
        (init.he_normal, 2 / 288),
        (init.lecun_uniform, 1 / 288),
        (init.lecun_normal, 1 / 288),
        (lambda **axes: init.variance_scaling(3.0, "fan_out", "normal", **axes), 3 / 576),
    ],
)
def test_variance_follows_the_fans_of_an_output_first_kernel(make, variance):
    x = np.asarray(make(in_axis=1, out_axis=0)(KEY, (64, 32, 3, 3), jnp.float32))
    assert x.var() == pytest.approx(variance, rel=0.04)
    if "uniform" in make.__name__:
        assert np.abs(x).max() == pytest.approx(np.sqrt(3 * variance), rel=0.001)


def test_normal_and_truncated_normal():
    x = np.asarray(init.normal(2.0, 5.0)(KEY, (20_000,), jnp.float32))
    assert (x.mean(), x.std()) == pytest.approx((5, 2), rel=0.02)
    x = np.asarray(init.truncated_normal(2.0, 5.0)(KEY, (20_000,), jnp.float32))
    assert (x.min(), x.max(), x.std()) == pytest.approx((1, 9, 2 * 0.8796), rel=0.02)


def test_uniform_excludes_its_maximum():
    assert set(init.uniform(-1, 2)(KEY, (200,), jnp.int32).tolist()) == {-1, 0, 1}
    x = np.float32(init.uniform(1.0, 2.0)(KEY, (20_000,), jnp.bfloat16))
    assert (x.min(), x.max()) == (1, 2 - 2**-7)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_orthogonal_and_identity(dtype):
    q = np.float32(init.orthogonal(2.0)(KEY, (6, 4), dtype))
    np.testing.assert_allclose(q.T @ q, 4 * np.eye(4), atol=0.05 if dtype == jnp.bfloat16 else 1e-5)
    np.testing.assert_array_equal(
        np.float32(init.identity(3.0)(KEY, (2, 3), dtype)), 3 * np.eye(2, 3)
    )


def test_constants_are_private_copies():
    value = np.array([1.0, 2.0])
    constant = init.constant(value)
    value[0] = 9
    assert constant(KEY, (2,), jnp.float32).tolist() == [1, 2]
    assert init.zeros()(KEY, (1,), jnp.bool_).tolist() == [False]
    assert init.ones()(KEY, (2,), jnp.int8).tolist() == [1, 1]


def test_they_compare_by_value():
    makers = [
        init.he_normal,
        init.he_uniform,
        init.zeros,
        init.ones,
        lambda: init.constant([1, 2]),
        lambda: init.constant([1, 3]),
    ]
    assert len({make() for make in makers * 2}) == len(makers)


def test_nothing_is_silently_converted():
    with raises(ValueError, "(3,)", "(2, 3)"):
        init.constant(np.ones(3))(KEY, (2, 3), jnp.float32)
    with raises(TypeError, "1.7"):
        init.constant(1.7)(KEY, (), jnp.int32)
    with raises(TypeError, "uniform"):
        init.normal()(KEY, (), jnp.int32)
    with raises(ValueError, "below"):
        init.uniform(1, 1)
    with raises(ValueError, "fan_in"):
        init.variance_scaling(1.0, "in")
