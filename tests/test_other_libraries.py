"""Other people's models under paramtree, and `Params` under other people's tools."""

import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

import paramtree as pt
from tests.helpers import assert_close, assert_same, both_forms, random_tree

X = np.float32(np.random.default_rng(0).normal(size=(16, 3)))
Y = X @ np.float32([[1], [-2], [0.5]])


def haiku_model(key):
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([8, 1])(x)))
    return model.init(key, X), model.apply


def linen_model(key):
    model = linen.Sequential(
        [linen.Dense(8), linen.BatchNorm(use_running_average=True), linen.relu, linen.Dense(1)]
    )
    return model.init(key, X), model.apply


def nnx_model(key):
    rngs = nnx.Rngs(key)
    graph, state = nnx.split(
        nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 1, rngs=rngs))
    )
    return state, lambda state, x: nnx.merge(graph, state)(x)


def equinox_model(key):
    model = eqx.nn.Sequential(
        [eqx.nn.MLP(3, 1, 8, 1, key=key), eqx.nn.Dropout(0.25, inference=True)]
    )
    return model, lambda model, x: jax.vmap(model)(x)


@pytest.mark.slow
@pytest.mark.parametrize("make", [haiku_model, linen_model, nnx_model, equinox_model])
def test_train_average_ravel_save_and_load(make, tmp_path):
    (model, apply), (other, _) = make(jax.random.key(0)), make(jax.random.key(1))

    def loss(model):
        return jnp.mean((apply(model, X) - Y) ** 2)

    opt = pt.Optimizer(pt.optim.adam(0.03), where=~pt.match("batch_stats", optional=True))
    state, target, grad = opt.init(model), pt.clone(model), eqx.filter_jit(eqx.filter_grad(loss))
    for _ in range(80):
        state = opt.step(state, grad(state.params), donate=True)
        target = pt.polyak(target, source=state.params, tau=0.2, donate=True)
    assert loss(target) < loss(model) / 20

    restored = [pt.unravel(pt.ravel(target), other), pt.Params.from_tree(target).to_tree(other)]
    for file in (tmp_path / "run", tmp_path / "run.safetensors"):
        pt.save(file, (state, target))
        again, loaded = pt.load(file, like=(opt.init(other), other))
        assert_same(opt.step(again, grad(again.params)), opt.step(state, grad(state.params)))
        restored.append(loaded)
    for tree in restored:
        assert jax.tree.structure(tree) == jax.tree.structure(model)
        np.testing.assert_array_equal(apply(tree, X), apply(target, X))


def test_settings_in_a_module_pass_through():
    model, _ = equinox_model(jax.random.key(0))
    halved = pt.map(lambda x: x / 2, model)
    assert (halved.layers[1].p, type(halved.layers[1].p)) == (0.25, float)
    assert pt.ravel(model).size == 3 * 8 + 8 + 8 + 1


def test_params_under_plain_optax():
    params, grads = random_tree(0), random_tree(1)
    labels = pt.map(lambda is_w: "w" if is_w else "b", params.mask("**/w"))

    def step(wrap):
        tx = optax.chain(
            optax.masked(optax.scale_by_adam(), wrap(params.mask("fc1"))),
            optax.partition({"w": optax.sgd(0.1, 0.9), "b": optax.set_to_zero()}, wrap(labels)),
        )
        updates, _ = jax.jit(tx.update)(wrap(grads), tx.init(wrap(params)))
        return optax.apply_updates(wrap(params), updates)

    assert_same(step(lambda tree: tree), step(dict))


def test_a_masked_chain_can_be_placed_and_saved(tmp_path, mesh):
    opt = pt.Optimizer(optax.masked(optax.adam(0.1), lambda p: p.mask("fc1")))
    placement = pt.sharding.Placement(mesh, {"**/w": pt.sharding.split(0)})
    state = opt.step(opt.init(pt.sharding.place(random_tree(), placement)), random_tree(1))
    assert not optax.tree.get(state.opt_state, "mu")["fc1/w"].is_fully_replicated
    assert_same(pt.sharding.place(state, placement), state)
    pt.save(tmp_path / "s.safetensors", state)
    assert_same(pt.load(tmp_path / "s.safetensors", state), state)


@both_forms
def test_chex_assertions(form):
    tree = form(random_tree())
    chex.assert_trees_all_close(tree, pt.clone(tree))
    chex.assert_trees_all_equal_shapes_and_dtypes(tree, form(random_tree(1)))
    with pytest.raises(AssertionError, match="fc1/b"):
        chex.assert_trees_all_close(tree, form(random_tree(1)))


def test_params_under_plain_orbax(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", random_tree(0))
        checkpointer.wait_until_finished()
        assert checkpointer.restore(tmp_path / "theirs", random_tree(1)) == random_tree(0)


@pytest.mark.slow
@both_forms
def test_x64_keeps_every_digit(form, x64, tmp_path):
    params = form(
        {
            "a": np.array([1.0, 2.0]),
            "b": np.array(3.0),
            "half": np.float32(1),
            "n": 2**40,
            "z": 1j / 3,
        }
    )
    zeros = jax.tree.map(jnp.zeros_like, params)
    assert pt.polyak(zeros, source=params, tau=0.1)["b"] == 0.1 * 3.0
    assert pt.MovingAverage.of(zeros, None).update(params).update(zeros).update(zeros).value[
        "b"
    ] == pytest.approx(1, abs=1e-15)
    assert pt.unravel(pt.ravel(params), params) == params
    opt = pt.Optimizer(
        pt.optim.sgd(pt.optim.piecewise_constant([1], [1e-12, 0])), clip_norm=100.0, conjugate=True
    )
    state = opt.step(opt.init(params), params)
    assert state.params["b"] == 3 - 3e-12
    assert state.params["half"].dtype == jnp.float32
    assert (
        pt.init(
            lambda s: s.param("w", 2, pt.initializers.normal(), dtype=jnp.float64),
            jax.random.key(0),
        )["w"].dtype
        == jnp.float64
    )
    for file in (tmp_path / "s", tmp_path / "s.safetensors"):
        pt.save(file, state)
        assert_same(pt.load(file), state)


@pytest.mark.slow
@both_forms
def test_complex_leaves(form):
    def loss(s, goal):
        return (
            jnp.sum(
                jnp.abs(s.param("z", 2, pt.initializers.normal(), dtype=jnp.complex64) - goal) ** 2
            )
            + s.param("r", (), pt.initializers.ones()) ** 2
        )

    goal = np.complex64([1 + 2j, -3j])
    params = form(pt.init(loss, jax.random.key(0), goal))
    opt = pt.Optimizer(pt.optim.sgd(0.5), clip_norm=100.0, skip_nonfinite=True)
    trained = opt.minimize(loss)(opt.init(params), goal)[0].params
    assert_close(trained, {"r": 0.0, "z": goal})
    assert_close(
        pt.polyak(trained, source={"r": 2.0, "z": 3 * goal}, tau=0.5), {"r": 1.0, "z": 2 * goal}
    )
    assert pt.unravel(pt.ravel(trained), params) == trained
    assert pt.stats(trained)["z"].norm == pytest.approx(np.sqrt(14))
