import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import raises, random_tree

pytestmark = pytest.mark.core

KEY = jax.random.key(0)


def test_dense_is_an_affine_map():
    params, x = random_tree(w=(3, 2), b=(2,)), np.float32(np.arange(12).reshape(2, 2, 3))
    expected = np.float64(x) @ np.float64(params["w"]) + np.float64(params["b"])
    np.testing.assert_allclose(pt.apply(pt.layers.dense, params, x, 2), expected, rtol=1e-5)
    table = pt.specs(pt.layers.dense, x, 2, dtype=jnp.float16)
    assert {p: (s.dtype.name, "regularizable" in s.tags) for p, s in table.items()} == {
        "b": ("float16", False),
        "w": ("float16", True),
    }
    assert list(pt.specs(pt.layers.dense, x, 2, use_bias=False)) == ["w"]
    with raises(TypeError, "Scope"):
        pt.layers.dense(params, x, 2)


def test_embedding_never_reads_a_wrong_row():
    params = random_tree(w=(5, 2))

    def lookup(ids):
        return pt.apply(pt.layers.embedding, params, ids, 5, 2)

    np.testing.assert_array_equal(lookup(np.array([[4, 0]])), np.asarray(params["w"])[[[4, 0]]])
    assert np.isnan(jax.jit(lookup)(np.array([5, -1]))).all()
    with raises(ValueError, "id 5", "[0, 5)"):
        lookup(np.array([5]))
    with raises(ValueError, "integers"):
        lookup(np.array([1.0]))


def test_dropout_keeps_the_mean():
    x = jnp.ones(20_000)
    y = np.asarray(pt.layers.dropout(KEY, x, 0.2))
    assert set(y) == {0, 1.25}
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert pt.layers.dropout(None, x, 0) is x
    assert not jax.jit(jax.grad(lambda x, rate: pt.layers.dropout(KEY, x, rate).sum()))(
        x, 1.0
    ).any()
    with raises(ValueError, "from 0 to 1"):
        pt.layers.dropout(KEY, x, 20)


def test_zero_state_has_the_inputs_dtype_and_device():
    x = jax.device_put(jnp.ones((7, 3, 5), jnp.float16), jax.devices("cpu")[2])
    h = pt.layers.zero_state(x, 4, layers=3, directions=2, batch_axis=1)
    assert (h.shape, h.dtype, h.devices()) == ((6, 3, 4), jnp.float16, x.devices())
    assert not h.any()
