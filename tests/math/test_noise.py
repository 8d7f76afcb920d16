import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree.sharding import Placement, split
from tests.helpers import (
    AXIS_TYPES,
    BOTH_FORMS,
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    both_forms,
    compilations,
    pairwise,
    raises,
    random_tree,
)

pytestmark = pytest.mark.core

KEY = jax.random.key(0)
TREE = random_tree(w=(8, 4), v=(8, 4), b=(4,))


def test_noise_is_standard_normal_and_unrelated_between_paths_members_keys_and_init():
    tree, normal = dict.fromkeys("ab", jnp.ones(10_000)), pt.initializers.normal(1.0)
    draws = np.vstack(
        [
            *pt.random_like(KEY, tree).values(),
            *pt.random_like(KEY, tree, batch_shape=2).values(),
            *pt.random_like(jax.random.key(1), tree).values(),
            *pt.materialize(dict.fromkeys("ab", pt.Spec(10_000, init=normal)), KEY).values(),
        ]
    )
    # Five standard errors.
    np.testing.assert_allclose(np.cov(draws), np.eye(10), atol=5 * np.sqrt(2 / 10_000))
    np.testing.assert_allclose(draws.mean(1), 0, atol=0.05)


def test_a_value_depends_on_the_key_the_path_and_the_member_alone():
    three = pt.random_like(KEY, TREE, batch_shape=(3,))
    two = pt.random_like(KEY, pt.pack(pt.merge(TREE.drop("v"), {"a": 1.0})), batch_shape=2)
    np.testing.assert_array_equal(two["w"], three["w"][:2])
    traced = jax.jit(lambda key: pt.random_like(key, TREE.to_nested(), batch_shape=3))(KEY)
    assert_close(traced, three, 1e-6)


def test_the_values_of_a_key_and_a_path_stay():
    # The first 64 bits of the SHA-256 of "/noise/w", from `sha256sum`.
    key = jax.random.fold_in(jax.random.fold_in(KEY, 0x45433D66), 0x77F3FAFC)
    expected = jax.random.normal(jax.random.fold_in(key, 2), (8, 4))
    assert_close(pt.random_like(KEY, TREE, batch_shape=(3,))["w"][2], expected, 1e-6)


def test_each_member_is_drawn_in_the_leafs_own_shape():
    noise = pt.random_like(KEY, TREE, pt.initializers.orthogonal(), where="w", batch_shape=(2, 3))
    w = np.float64(noise["w"])
    np.testing.assert_allclose(w.mT @ w, np.broadcast_to(np.eye(4), (2, 3, 4, 4)), atol=1e-5)
    assert len({member.tobytes() for member in w.reshape(6, -1)}) == 6


@both_forms
def test_the_rest_is_zero_or_the_trees_own(form):
    tree = form({"w": jnp.bfloat16(1), "mask": -jnp.inf, "v": 2.0, "n": 3, "key": KEY})
    noise = pt.random_like(
        KEY, tree, pt.initializers.ones(), where=~pt.match("mask"), batch_shape=2
    )
    assert jax.tree.structure(noise) == jax.tree.structure(tree)
    one = {"w": jnp.bfloat16(1), "mask": 0.0, "v": 1.0, "n": jnp.int32(3), "key": KEY}
    assert_same(noise, pt.stack([one, one]))


@pairwise(form=BOTH_FORMS, mesh=AXIS_TYPES)
def test_noise_is_sharded_like_the_tree_and_has_the_same_values(mesh, form):
    placement = Placement(mesh, {"w": split(0), "v": split(1, "model")})
    tree = (
        pt.sharding.place(TREE, placement)
        if form is pt.Params
        else pt.pack(TREE, placement=placement)
    )
    noise = pt.random_like(KEY, tree)
    assert_laid_out_alike(noise, tree)
    assert_close(noise, pt.random_like(KEY, TREE), 1e-6)
    members = pt.random_like(KEY, tree, where="w", batch_shape=3)
    assert [members[p].sharding.shard_shape((3, 8, 4)) for p in "wv"] == [(3, 1, 4), (3, 8, 2)]
    perturbed = jax.jit(lambda tree: pt.combine([tree, pt.random_like(KEY, tree)], [0, 1]))(tree)
    assert_laid_out_alike(perturbed, tree)
    assert_close(perturbed, noise, 1e-6)


def test_noise_stays_on_the_leafs_device_and_compiles_once():
    tree = jax.device_put(TREE, jax.devices("cpu")[3])
    other = jax.random.key(1)
    assert_laid_out_alike(pt.random_like(KEY, tree, where="w"), tree)
    with compilations() as seen:
        pt.random_like(other, tree, pt.initializers.normal(1.0), where="w")
    assert not seen


@pytest.mark.parametrize(
    ("call", "builtin", "phrase"),
    [
        (lambda: pt.random_like(TREE, KEY), TypeError, "one random key"),
        (lambda: pt.random_like(KEY, TREE, 0.1), TypeError, "init is a function"),
        (lambda: pt.random_like(KEY, TREE, pt.initializers.normal), TypeError, "call it first"),
        (lambda: pt.random_like(KEY, TREE, batch_shape=-1), TypeError, "batch_shape"),
        (lambda: pt.random_like(KEY, TREE, pt.initializers.orthogonal()), ValueError, "'b'"),
        (lambda: pt.random_like(KEY, {"n": jnp.int32(1)}), ValueError, "no floating leaf"),
    ],
)
def test_bad_input_raises(call, builtin, phrase):
    with raises(builtin, phrase):
        call()


@both_axis_types
@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_noise_from_a_jit_of_its_own_lies_as_the_tree_does(mesh, batch_shape):
    tree = pt.sharding.place(TREE, Placement(mesh, {"w": split(0, over="data")}))
    tree = pt.map(lambda x: x * jnp.nan, tree)

    def draw(key, tree):
        return pt.random_like(key, tree, batch_shape=batch_shape)

    noise = jax.jit(draw)(KEY, tree)
    assert noise["w"].addressable_data(0).shape == (*batch_shape, 2, 4)
    assert_close(noise, draw(KEY, TREE), 1e-6)


def test_by_default_only_trainable_leaves_get_noise():
    tree = pt.Params({"fixed": 1.0, "running_var": 1.0, "w": 1.0}).freeze("fixed")
    assert [bool(x) for x in pt.random_like(KEY, tree).values()] == [False, False, True]
    assert all(pt.random_like(KEY, tree, where=None).values())
