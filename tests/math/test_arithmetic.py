from collections import deque
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramtree as pt
from paramtree.sharding import Placement, place, split
from tests.helpers import (
    AXIS_TYPES,
    BOTH_FORMS,
    COLLECTIVES,
    EAGER_AND_JIT,
    addresses,
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    both_forms,
    compilations,
    named,
    needs_offloading,
    pairwise,
    raises,
    random_tree,
)

pytestmark = pytest.mark.core

CPUS = jax.devices("cpu")
A, B, C = map(random_tree, range(3))


class Layer(NamedTuple):
    w: jax.Array
    b: jax.Array
    rate: float = 0.5


def exact(tree):
    return {path: np.float64(x) for path, x in tree.items()}


def vector(tree):
    return np.concatenate([x.ravel() for x in exact(tree).values()])


def weighted(trees, weights):
    return {
        p: sum(w * np.float64(t[p]) for t, w in zip(trees, weights, strict=True)) for p in trees[0]
    }


def check_all(a, b):
    """Each function on `a` and `b`, against NumPy."""
    combined = pt.combine([a, b], [2, -1])
    assert_close(combined, weighted([a, b], [2, -1]))
    assert_laid_out_alike(combined, a)
    assert_allclose(pt.dot(a, b), vector(a) @ vector(b), rtol=1e-5)
    assert_allclose(pt.norm(a), np.linalg.norm(vector(a)), rtol=1e-6)
    norms = pt.norm(a, depth=1)
    assert set(norms) == {path.split("/")[0] for path in a}
    for scope, norm in norms.items():
        inside = {path: x for path, x in a.items() if path.startswith(f"{scope}/")}
        assert_allclose(norm, np.linalg.norm(vector(inside)), rtol=1e-6)


@both_forms
def test_combine_is_the_mean_by_default_in_new_buffers(form):
    first = form(A.freeze("fc1"))
    mean = pt.combine(deque([first, B.to_nested(), pt.pack(C, by="head")]))
    assert jax.tree.structure(mean) == jax.tree.structure(first)
    assert_close(mean, weighted([A, B, C], [1 / 3] * 3), 1e-6)
    assert not addresses(pt.combine([first])) & addresses(first)


def test_trees_are_paired_by_path_and_not_by_position():
    first, other = Layer(w=jnp.array(1.0), b=jnp.array(2.0)), {"b": 10.0, "w": 20.0}
    assert pt.combine(iter([first, other]), [1, 1]) == Layer(21.0, 12.0, 0.5)
    assert pt.dot(first, other) == 40


def test_weights_are_any_numbers_and_python_numbers_share_a_program():
    trees = [{"w": jnp.float32(1)}, {"w": jnp.float32(10)}]
    with compilations() as seen:
        for weights in ([2, -1], (2.0, -1.0), np.array([2, -1]), [np.float16(2), np.int8(-1)]):
            assert float(pt.combine(trees, weights)["w"]) == -8
    assert len(seen) == 1
    for weights in (jnp.array([2, -1]), [jnp.bfloat16(2), -1]):
        assert pt.combine(trees, weights)["w"] == -8
    sweep = jax.vmap(lambda weights: pt.combine(trees, weights))(jnp.array([[1, 0], [0.5, 0.5]]))
    assert sweep["w"].tolist() == [1, 5.5]
    assert pt.combine([{"z": jnp.complex64(1 + 2j)}], [1j])["z"] == -2 + 1j


@both_forms
def test_what_is_not_combined_comes_from_the_first_tree_and_needs_no_partner(form):
    first = form({"w": 1.0, "frozen": 5.0, "n": 3, "key": jax.random.key(0)})
    others = {"w": 3.0, "frozen": 7.0, "n": jnp.int8(9), "m": jnp.int8(1)}
    assert_same(pt.combine([first, others]), dict(first) | {"w": 2.0, "frozen": 6.0})
    assert_same(pt.combine([first, {"w": 3.0, "more": 0.0}], where="w"), dict(first) | {"w": 2.0})
    assert (pt.dot(first, others), pt.dot(first, {"w": 3.0}, where=["w", "n"])) == (38, 3)
    assert pt.norm(first, depth=1, where=~pt.match("w")) == {"frozen": 5}


def test_sums_of_16_bit_leaves_are_taken_in_float32():
    one, small = {"w": jnp.ones(1001, jnp.bfloat16)}, {"w": jnp.full(1001, 2.0**-9, jnp.bfloat16)}
    assert_same(pt.combine([one, *[small] * 4], [1] * 5), {"w": one["w"] + 2.0**-7})
    assert (pt.dot(one, one), pt.dot(one, one).dtype) == (1001, jnp.float32)
    large = {"w": jnp.full(4, 60000, jnp.float16)}
    assert (pt.norm(large), pt.combine([large] * 3, [1, 1, -1])["w"][0]) == (120000, 60000)


def test_a_float64_leaf_makes_the_sum_float64(x64):
    tree = {"a": jnp.float32(1), "b": jnp.float64(2.0**-20)}
    assert pt.dot(tree, tree) == 1 + 2.0**-40
    assert pt.norm(tree) == np.sqrt(1 + 2.0**-40)


def test_dot_conjugates_its_first_tree():
    a, b = {"z": jnp.complex64(1 + 2j), "x": 2.0}, {"z": jnp.complex64(3 - 1j), "x": 1.0}
    assert pt.dot(a, b) == np.vdot([1 + 2j, 2], [3 - 1j, 1])
    assert pt.norm(a) == 3


@both_forms
def test_depth_gives_each_scope_and_each_shallower_leaf(form):
    tree = form({"a/x/w": 3.0, "a/x/b": 4.0, "a/y": 12.0, "a.b": 1.0, "count/n": 7})
    assert pt.norm(tree, depth=1) == {"a": 13, "a.b": 1}
    assert pt.norm(tree, depth=2) == {"a/x": 5, "a/y": 12, "a.b": 1}


@pytest.mark.parametrize(
    "stack",
    [pt.stack, lambda trees: pt.stack(map(pt.pack, trees)), lambda trees: pt.pack(pt.stack(trees))],
    ids=["params", "stacked packs", "a packed stack"],
)
def test_leading_axes_are_kept(stack):
    a, b = stack([A, B]), stack([B, C])
    expected = [vector(A) @ vector(B), vector(B) @ vector(C)]
    assert_allclose(pt.dot(a, b, batch_ndim=1), expected, rtol=1e-5)
    heads = [np.linalg.norm(vector(tree.select("head"))) for tree in (A, B)]
    assert_allclose(pt.norm(a, depth=1, batch_ndim=1)["head"], heads, rtol=1e-6)


@pairwise(form=BOTH_FORMS, mesh=AXIS_TYPES)
def test_on_a_mesh_each_leaf_keeps_its_sharding(mesh, form):
    placement = Placement(mesh, {"fc1/w": split(1), "head/w": split(0, "model")})
    a = place(A, placement) if form is pt.Params else pt.pack(A, placement=placement)
    check_all(a, place(B, Placement(mesh, {"**": split(0, "data")})))
    traced = jax.jit(lambda a: pt.combine([a, a], [1, 2])).lower(a).compile()
    assert not COLLECTIVES.search(traced.as_text())
    assert_laid_out_alike(traced(a), a)


@pytest.mark.slow
@both_axis_types
def test_a_population_may_be_split_over_devices(mesh):
    members = [random_tree(seed, w=(2, 4), b=(4,)) for seed in range(4)]
    rules = {"w": split(0, "data"), "b": split(0, "model")}
    population = place(pt.stack(members), Placement(mesh, rules))
    expected = np.linalg.norm(list(map(vector, members)), axis=1)
    assert_allclose(pt.norm(population, batch_ndim=1), expected, rtol=1e-6)
    assert_allclose(pt.dot(population, population, batch_ndim=1), expected**2, rtol=1e-6)
    gradient = jax.jit(jax.grad(lambda tree: pt.norm(tree, batch_ndim=1).sum()))(population)
    assert_allclose(gradient["b"], np.float64(population["b"]) / expected[:, None], rtol=1e-5)
    assert pt.unstack(population) == members
    assert {x.sharding.num_devices for x in jax.tree.leaves(pt.unstack(population))} == {8}


def test_a_device_that_holds_only_integers_adds_nothing():
    tree = jax.device_put([np.float32(3), np.int32(7), np.float32(4)], CPUS[:3])
    assert (pt.norm(tree), pt.dot(tree, tree)) == (5, 25)
    assert pt.norm(tree, depth=1) == {"0": 3, "2": 4}


@pytest.mark.slow
@needs_offloading
def test_leaves_may_be_on_different_devices_and_offloaded():
    a = pt.Params({path: jax.device_put(x, CPUS[i]) for i, (path, x) in enumerate(A.items())})
    check_all(a, jax.device_put(B, CPUS[5]))
    pinned = jax.device_put(A, A["fc1/w"].sharding.with_memory_kind("pinned_host"))
    check_all(pinned, B)
    assert pt.combine([pinned, B])["fc1/w"].sharding.memory_kind == "pinned_host"


@pytest.mark.slow
def test_many_leaves_and_a_repeated_call():
    shapes = {f"l{i // 70}/{i}": (2,) for i in range(200)}
    check_all(random_tree(0, **shapes), random_tree(1, **shapes))
    a, b = random_tree(2, **shapes), random_tree(3, **shapes)
    with compilations() as seen:
        check_all(a, b)
    assert not seen


def test_strict_promotion_is_kept():
    def work(tree):
        noise = pt.random_like(jax.random.key(0), tree, batch_shape=2)
        combined = pt.combine([tree, pt.clone(tree, dtype=jnp.float32)], [2, jnp.int8(1)])
        average = pt.MovingAverage.of(tree, lambda n: 0.5).update(tree)
        return combined, average, pt.dot(noise, noise, batch_ndim=1), pt.norm(noise, batch_ndim=1)

    tree = {
        str(dtype): jnp.ones(3, dtype) for dtype in ("bfloat16", "float32", "complex64", "int16")
    }
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        *_, dot, norm = jax.eval_shape(work, tree)
    assert (dot.dtype, norm.dtype, norm.shape) == (jnp.complex64, jnp.float32, (2,))


W = {"w": np.ones(2, np.float32)}


@pytest.mark.parametrize(
    ("call", "builtin", "phrases"),
    [
        (lambda: pt.combine(W, W), TypeError, ["a list of trees"]),
        (lambda: pt.combine([]), ValueError, ["at least one"]),
        (lambda: pt.combine([W, W], [1]), ValueError, ["1 weight for 2 trees"]),
        (lambda: pt.combine([W, W], 0.5), TypeError, ["one number for each tree"]),
        (lambda: pt.combine([W, W], np.ones((2, 2))), TypeError, ["jax.vmap"]),
        (lambda: pt.combine([W, W], [1, "2"]), TypeError, ["one number, not '2'"]),
        (lambda: pt.combine([W, W], [1, jnp.ones(2)]), TypeError, ["one number"]),
        (lambda: pt.combine([W], [1j]), TypeError, ["'w' is real"]),
        (lambda: pt.combine([W, W, W | {"b": 1.0}]), ValueError, ["tree 2", "b  not in", "where="]),
        (lambda: pt.combine([W, {"w": np.ones(2, int)}]), ValueError, ["float32", "int32"]),
        (lambda: pt.dot(W, {"w": 1.0}), ValueError, ["w  a (2,), b ()"]),
        (lambda: pt.dot({"bias": 1.0}, {"biases": 1.0}, where="bias"), ValueError, ["'biases'"]),
        (lambda: pt.dot(W, W, batch_ndim=2), ValueError, ["same leading axes"]),
        (lambda: pt.norm(A, batch_ndim=1), ValueError, ["fc1/w", "same leading axes"]),
        (lambda: pt.norm(W, batch_ndim=-1), ValueError, ["0 or more"]),
        (lambda: pt.norm(W, depth=0), ValueError, ["1 or more"]),
        (lambda: pt.norm({"n": jnp.int32(1)}), ValueError, ["no floating leaf"]),
        (lambda: pt.norm(A, where=pt.tagged("state")), ValueError, ["no floating leaf", "fc1/b"]),
        (lambda: pt.norm({}), ValueError, ["holds arrays"]),
    ],
)
def test_bad_input_raises(call, builtin, phrases):
    with raises(builtin, *phrases):
        call()


def test_the_gradient_of_an_integer_does_not_count():
    params = pt.Params({"w": jnp.array([3.0, 4.0]), "n": 7})
    grads = jax.grad(lambda p: (p["w"] ** 2).sum() / 2, allow_int=True)(params)
    assert (pt.norm(grads), pt.dot(params, grads)) == (5, 25)
    assert pt.combine([params, grads], [1, -1]) == params.set({"w": jnp.zeros(2)})
    assert pt.combine([grads, grads])["n"].dtype == jax.dtypes.float0
    assert list(pt.diff(params, grads).retyped) == ["n"]
    assert "3.5" in grads._repr_html_()
    with raises(pt.ArgumentTypeError, "'n'", "pt.value_and_grad"):
        pt.random_like(jax.random.key(0), grads)


def test_nor_does_it_in_a_tree_that_an_update_has_read():
    params = pt.Params({"w": jnp.array([3.0, 4.0]), "n": 7})
    grads = jax.grad(lambda p: (p["w"] ** 2).sum() / 2, allow_int=True)(params)
    pt.copy(params, source=grads, where="w")
    assert (pt.norm(grads), pt.dot(params, grads)) == (5, 25)


@both_axis_types
def test_weights_may_be_split_as_a_populations_scores_are(mesh):
    tree = {"w": jax.device_put(jnp.ones(8), named(mesh, "data"))}
    weights = jax.device_put(jnp.arange(4.0), named(mesh, "data"))
    assert pt.combine([tree] * 4, weights)["w"].tolist() == [6] * 8


def test_a_python_weight_of_zero_skips_its_tree_and_a_traced_one_keeps_its_derivative():
    mask, broken = {"w": jnp.array([2.0, -np.inf])}, {"w": jnp.array([np.nan, -np.inf])}
    assert pt.combine([broken, mask, broken], [0, 1, 0.0])["w"].tolist() == [2, -np.inf]
    assert jax.jit(lambda tree: pt.combine([tree], [0]))(broken)["w"].tolist() == [0, 0]
    assert jax.grad(lambda weight: pt.combine([{"w": 1.0}, {"w": 3.0}], [1, weight])["w"])(0.0) == 3


@pairwise(through=EAGER_AND_JIT, dtype=[jnp.int8, jnp.uint8, jnp.int4], form=BOTH_FORMS)
def test_quantized_weights_are_not_combined_by_their_scales_alone(form, dtype, through):
    rest = {"mask": True, "count": jnp.int16(3)}
    trees = [form({"q": jnp.full(2, n, dtype), "scale": float(n)} | rest) for n in (1, 3)]
    with raises(TypeError, f"q  is {jnp.dtype(dtype)}", "where=~pt.match"):
        through(pt.combine)(trees)
    soup = through(lambda trees: pt.combine(trees, where=~pt.match("q")))(trees)
    assert (soup["q"].tolist(), soup["scale"]) == ([1, 1], 2)
