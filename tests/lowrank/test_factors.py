"""`lowrank.init` and `lowrank.merge`, and what `adapt` asks of its arguments."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import assert_close, assert_same, both_forms, compilations, raises
from tests.lowrank.by_hand import KEY, merged, nonzero_factors, normal, shapes_made

pytestmark = pytest.mark.core

TREE = pt.Params({"fc/w": normal(5, 3), "fc/b": normal(3), "head/w": normal(3, 4), "n": 7})
ATTENTION = {"q": normal(6, 8, 2, 4), "out": normal(6, 2, 4, 8), "mlp": normal(6, 8, 9)}


def shapes(factors):
    return {path: x.shape for path, x in factors.items()}


def test_new_factors_change_nothing_and_are_trainable_float32():
    base = pt.clone(TREE, dtype=jnp.bfloat16).freeze("**")
    factors = pt.lowrank.init(KEY, base, 2, where="**/w")
    expected = {"fc/w/a": (5, 2), "fc/w/b": (2, 3), "head/w/a": (3, 2), "head/w/b": (2, 4)}
    assert shapes(factors.select(pt.tagged("trainable"))) == expected
    assert {x.dtype for x in factors.values()} == {np.dtype("float32")}
    assert_same(pt.lowrank.merge(base, factors), base)


def test_each_argument_may_be_a_rule_table():
    factors = pt.lowrank.init(
        KEY,
        ATTENTION,
        {"mlp": 1, "**": 3},
        where="**",
        batch_ndim={"**": 1},
        split={"out": 2, "q": 1},
    )
    assert shapes(factors) == {
        "mlp/a": (6, 8, 1),
        "mlp/b": (6, 1, 9),
        "out/a": (6, 2, 4, 3),
        "out/b": (6, 3, 8),
        "q/a": (6, 8, 3),
        "q/b": (6, 3, 2, 4),
    }
    one_int = pt.lowrank.init(KEY, ATTENTION, 3, where=["out", "mlp"], batch_ndim=1, split=2)
    assert (one_int["out/a"].shape, one_int["mlp/a"].shape) == ((6, 2, 4, 3), (6, 8, 3))


def test_a_has_the_variance_of_lecuns_normal_in_each_layer():
    tree = {"w": jax.ShapeDtypeStruct((2, 40, 25, 3), jnp.float32)}
    a = pt.lowrank.init(KEY, tree, 16, where="w", batch_ndim=1, split=2)["w/a"]
    np.testing.assert_allclose(np.var(a, axis=(1, 2, 3)), 1 / (40 * 25), rtol=0.04)
    assert abs(np.corrcoef(a[0].ravel(), a[1].ravel())[0, 1]) < 0.04


def test_a_factor_depends_on_the_key_and_its_path_alone():
    init = partial(pt.lowrank.init, rank=2, where="**/w")
    both = init(KEY, TREE)
    assert_same(init(KEY, TREE.select("head")), both.select("head"))
    assert_same(init(KEY, jax.eval_shape(lambda: TREE)), both)
    assert_same(init(KEY, pt.pack(TREE)), both)
    assert_same(init(KEY, {path: pt.Spec(x.shape, x.dtype) for path, x in TREE.items()}), both)
    assert_close(jax.jit(init)(KEY, TREE), both, 1e-6)
    assert not np.allclose(init(jax.random.key(1), TREE)["fc/w/a"], both["fc/w/a"])


@pytest.mark.parametrize(
    ("tree", "kw", "error", "phrases"),
    [
        (TREE, {"where": "fc"}, ValueError, ["fc/b  (3,)", "no matrices"]),
        (TREE, {"where": "fc/w", "batch_ndim": 1}, ValueError, ["fc/w  (5, 3)", "no matrices"]),
        (TREE, {"where": "fc/w", "split": 2}, ValueError, ["fc/w  (5, 3)", "no columns"]),
        (TREE, {"where": "**/kernel"}, ValueError, ["matches no path"]),
        (TREE, {"where": "n"}, TypeError, ["n  is int32"]),
        (TREE, {"where": "**/w", "rank": {"fc": 2}}, ValueError, ["head/w", "no rule of rank"]),
        (TREE, {"where": "**/w", "rank": {"fx": 2}}, ValueError, ["rank", "'fx' matches no"]),
        (TREE, {"where": "**/w", "rank": 0}, TypeError, ["rank is an int of 1 or more"]),
        (TREE, {"where": "**/w", "rank": 2.0}, TypeError, ["not 2.0"]),
        (TREE, {"where": "**/w", "batch_ndim": True}, TypeError, ["batch_ndim is an int"]),
        (ATTENTION, {"where": "mlp"}, ValueError, ["mlp  (6, 8, 9)", "batch_ndim=1", "split="]),
        (ATTENTION, {"where": "**", "batch_ndim": 1, "split": 1}, ValueError, ["differ in shape"]),
        ({"w": jnp.ones((2, 2), jnp.float8_e4m3fn)}, {"where": "w"}, TypeError, ["quantized"]),
    ],
)
def test_init_refuses(tree, kw, error, phrases):
    with raises(error, "lowrank.init", *phrases):
        pt.lowrank.init(KEY, tree, **{"rank": 2} | kw)


@both_forms
@pytest.mark.parametrize("form_of_factors", [pt.Params, pt.pack, lambda p: p.to_nested()])
def test_merge_adds_the_scaled_product_in_the_trees_own_type(form, form_of_factors):
    factors = nonzero_factors(TREE, where="fc/w")
    found = pt.lowrank.merge(form(TREE), form_of_factors(factors), scale=3)
    change = 3 * np.float64(factors["fc/w/a"]) @ np.float64(factors["fc/w/b"])
    assert jax.tree.structure(found) == jax.tree.structure(form(TREE))
    assert_close(found, TREE.set({"fc/w": np.float32(TREE["fc/w"] + change)}))


def test_shapes_show_the_split():
    factors = nonzero_factors(ATTENTION, batch_ndim={"q": 1, "mlp": 1}, split={"out": 3, "q": 1})
    found = pt.lowrank.merge(ATTENTION, factors)
    for name, pattern in {"q": "ldr,lrhk->ldhk", "out": "lhkr,rd->lhkd"}.items():
        change = np.einsum(pattern, factors[f"{name}/a"], factors[f"{name}/b"])
        assert_close(found[name], ATTENTION[name] + change)


@pytest.mark.optimized
def test_a_16_bit_leaf_is_rounded_once():
    # The change is just over half of 1's last digit. Rounded alone it would be a tie, and be lost.
    factors = {"w/a": jnp.full((1, 1), 2.0**-8), "w/b": jnp.full((1, 1), 1 + 2.0**-10)}
    found = pt.lowrank.merge({"w": jnp.ones((1, 1), jnp.bfloat16)}, factors)["w"]
    assert (found.dtype, float(found[0, 0])) == (jnp.bfloat16, 1 + 2.0**-7)


@pytest.mark.parametrize("vector", [list, np.array, jnp.array])
def test_a_vector_weighs_members_in_one_product(vector):
    tree = {"q": ATTENTION["q"]}
    noise = pt.random_like(KEY, nonzero_factors(tree, batch_ndim=1, split=1), batch_shape=3)
    weights = [0.5, -2, 1]
    expected = tree["q"] + np.einsum("n,nldr,nlrhk->ldhk", weights, noise["q/a"], noise["q/b"])
    merge = partial(pt.lowrank.merge, scale=vector(weights))
    assert_close(merge(tree, noise), {"q": expected})
    assert max(map(np.prod, shapes_made(merge, tree, noise))) == expected.size
    adapted = pt.lowrank.adapt(lambda t: normal(8) @ t["q"][1, :, 0], scale=vector(weights))
    assert_close(adapted(tree, noise), normal(8) @ expected[1, :, 0], 1e-4)


def test_merge_is_differentiated_and_mapped():
    factors = nonzero_factors(TREE, where="**/w")

    def gradients(merge):
        def loss(factors, scale):
            return pt.norm(merge(TREE, factors, scale=scale), where="**/w")

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (None, 0)))(factors, jnp.array([1.0, 2]))

    assert_close(gradients(pt.lowrank.merge), gradients(merged))


def test_another_scale_compiles_nothing():
    factors = nonzero_factors(TREE, where="**/w")
    pt.lowrank.merge(TREE, factors, scale=0.5)
    with compilations() as seen:
        for scale in (0.25, 2, np.float32(3), np.int64(4)):
            pt.lowrank.merge(TREE, factors, scale=scale)
    assert not seen


def adapt_and_call(tree, factors, **kw):
    return pt.lowrank.adapt(lambda tree: None, **kw)(tree, factors)


A, B = jnp.ones((5, 2)), jnp.ones((2, 3))


@pytest.mark.parametrize("call", [pt.lowrank.merge, adapt_and_call])
@pytest.mark.parametrize(
    ("factors", "scale", "error", "phrases"),
    [
        ({"fc/x/a": A, "fc/x/b": B}, 1, ValueError, ["the tree has no 'fc/x'", "did you mean"]),
        ({"fc/w/a": A}, 1, ValueError, ["fc/w/a  has no 'b' beside it"]),
        ({"fc/w/A": A, "fc/w/B": B}, 1, ValueError, ["fc/w/A  is neither"]),
        ({}, 1, ValueError, ["no factors"]),
        ({"fc/w/a": B.T, "fc/w/b": A.T}, 1, ValueError, ["fc/w  is float32[5, 3], with a"]),
        ({"fc/w/a": A, "fc/w/b": B[:1]}, 1, ValueError, ["b float32[1, 3]"]),
        ({"fc/w/a": A[:1], "fc/w/b": B}, 1, ValueError, ["a float32[1, 2]"]),
        ({"fc/w/a": A * 1j, "fc/w/b": B}, 1, ValueError, ["complex64"]),
        ({"fc/w/a": A[None], "fc/w/b": B[None]}, 1, ValueError, ["jax.vmap"]),
        ({"fc/w/a": A, "fc/w/b": B}, [1, 2], ValueError, ["With 2 scales"]),
        ({"fc/w/a": A, "fc/w/b": B}, {"fc": 2}, TypeError, ["scale is a real number"]),
        ({"fc/w/a": A, "fc/w/b": B}, np.ones((2, 2)), TypeError, ["scale is a real number"]),
    ],
)
def test_factors_that_do_not_fit_raise(call, factors, scale, error, phrases):
    with raises(error, "lowrank.", *phrases):
        call(TREE, factors, scale=scale)


def test_a_sum_over_members_is_not_lost_in_16_bits():
    half = pt.clone(TREE, dtype=jnp.bfloat16)
    with raises(TypeError, "fc/w  is bfloat16", "float32"):
        pt.lowrank.merge(half, {"fc/w/a": A[None], "fc/w/b": B[None]}, scale=[0.1])


def test_adapt_takes_a_function():
    with raises(TypeError, "takes a function", "Params"):
        pt.lowrank.adapt(TREE)


def test_adapt_takes_packed_trees_and_numpy_arrays():
    factors = nonzero_factors(TREE, where="**/w")

    def fn(tree):
        assert isinstance(tree["packed"], pt.Packed)
        return normal(5) @ tree["packed"]["fc/w"] + tree["packed"]["fc/b"]

    found = pt.lowrank.adapt(fn, strict=True)(
        {"packed": pt.pack(TREE)}, {"packed": pt.pack(factors)}
    )
    assert_close(found, fn({"packed": pt.pack(merged(TREE, factors))}))
    on_host = jax.tree.map(np.asarray, (TREE.to_nested(), factors.to_nested()))
    found = pt.lowrank.adapt(lambda t: normal(5) @ t["fc"]["w"], strict=True)(*on_host)
    assert_close(found, normal(5) @ merged(TREE, factors)["fc/w"])
