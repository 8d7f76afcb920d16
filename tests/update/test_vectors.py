from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import assert_close, assert_same, both_forms, compilations, raises, random_tree

pytestmark = pytest.mark.core


def test_every_kind_of_tree_ravels_in_path_order():
    tree = OrderedDict(z=jnp.array([[1.0, 2.0], [3.0, 4.0]]), a=[float(i) for i in range(11)])
    expected = [0, 1, 10, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4]
    for form in (tree, pt.Params(tree), pt.pack(tree, by="a/1")):
        assert pt.ravel(form).tolist() == expected
        assert pt.ravel_index(form)["z"] == slice(11, 15)


@both_forms
def test_integers_and_keys_never_go_in(form):
    tree = form({"n": jnp.int32(16777217), "key": jax.random.key(3), "w": jnp.ones(2)})
    assert pt.ravel(tree, "**").shape == (2,)
    assert_same(pt.unravel(np.zeros(2), tree, "**"), tree.set({"w": np.zeros(2)}))
    with raises(ValueError, "no floating leaf"):
        pt.ravel(tree, "n")


@both_forms
def test_the_vector_is_widest_and_each_leaf_keeps_its_dtype(form):
    tree = form(
        {
            "a": jnp.ones(2, jnp.bfloat16),
            "b": jnp.ones(1, jnp.bfloat16),
            "c": jnp.ones(1, jnp.float16),
        }
    )
    assert pt.ravel(tree, ["a", "b"]).dtype == jnp.bfloat16
    assert pt.ravel(tree).dtype == pt.ravel(tree, "a", dtype=jnp.float32).dtype == jnp.float32
    assert_same(pt.unravel(np.ones(4), tree), tree)


@both_forms
def test_a_population_goes_to_every_leaf(form):
    like = form(random_tree().freeze("head"))
    population = np.random.default_rng(0).normal(size=(4, 144)).astype(np.float32)
    trees = pt.unravel(population, like)
    np.testing.assert_array_equal(trees["fc1/w"], population[:, 16:].reshape(4, 8, 16))
    np.testing.assert_array_equal(trees["head/b"], np.tile(like["head/b"], (4, 1)))
    assert_same(trees, jax.vmap(lambda v: pt.unravel(v, like))(population))
    np.testing.assert_array_equal(pt.ravel(trees, batch_ndim=1), population)


@both_forms
def test_gradients_pass_both_ways(form):
    like = form(random_tree())
    vector = pt.ravel(like)
    grad = jax.jit(jax.grad(lambda v: (pt.unravel(v, like)["head/b"] ** 2).sum()))(vector)
    expected = np.zeros(vector.size)
    expected[144:152] = 2 * np.asarray(like["head/b"])
    np.testing.assert_allclose(grad, expected)
    assert_close(jax.grad(lambda p: (pt.ravel(p) ** 2).sum() / 2)(like), like)


@pytest.mark.slow
@pytest.mark.parametrize("bias", [4, 3])
def test_interleaved_buffers_ravel_in_path_order(bias):
    shapes = {
        f"l{i:02}/{name}": shape
        for i in range(70)
        for name, shape in (("b", (bias,)), ("w", (2, 4)))
    }
    tree = random_tree(**shapes, **{"l40/big": (4, 4)}).tag("*/w", "regularizable")
    expected, packed = (
        np.concatenate([np.ravel(x) for x in jax.device_get(tree).values()]),
        pt.pack(tree, max_size=8),
    )
    np.testing.assert_array_equal(pt.ravel(packed), expected)
    doubled = pt.unravel(np.stack([expected, 2 * expected]), packed)
    np.testing.assert_array_equal(doubled["l41/w"][1], 2 * tree["l41/w"])
    np.testing.assert_array_equal(pt.ravel(doubled, batch_ndim=1)[1], 2 * expected)


@both_forms
def test_a_wrong_vector_raises(form):
    like = form(random_tree())
    with raises(ValueError, "(279,)", "280", "fc1/w", "where="):
        pt.unravel(np.zeros(279), like)
    with raises(ValueError, "280"):
        pt.unravel(np.float32(0), like)
    with raises(TypeError, "int32"):
        pt.unravel(np.zeros(280, np.int32), like)
    with raises(ValueError, "batch_ndim=1", "fc1/w"):
        pt.ravel(like, batch_ndim=1)


@both_forms
def test_a_repeated_call_compiles_nothing(form):
    like = form(random_tree())
    pt.unravel(pt.ravel(like), like)
    with compilations() as seen:
        pt.unravel(np.float64(pt.ravel(like)), like)
    assert seen == []


@pytest.mark.filterwarnings("error")
def test_host_leaves_ravel_in_the_dtype_that_jax_gives_them():
    for x64, dtype in [(False, np.float32), (True, np.float64), (False, np.float32)]:
        with jax.enable_x64(x64):
            vector = pt.ravel(tree := {"a": np.ones(2), "b": np.ones(1)})
            assert vector.dtype == pt.unravel(vector, tree)["a"].dtype == dtype


def test_a_tree_keeps_its_64_bits_after_a_call_without_them():
    with jax.enable_x64(True):
        tree = pt.Params({"a": jnp.ones(2), "b": jnp.ones(2)})
    pt.ravel_index(tree)
    with jax.enable_x64(True):
        assert pt.unravel(pt.ravel(tree), tree)["a"].dtype == pt.ravel(tree).dtype == np.float64
