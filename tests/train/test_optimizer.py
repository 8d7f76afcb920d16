import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import (
    addresses,
    alive,
    assert_close,
    assert_same,
    both_forms,
    compilations,
    raises,
    random_tree,
)

pytestmark = [pytest.mark.core, pytest.mark.optimized]

SGD, ADAM = pt.optim.sgd(1.0), pt.optim.adam(1e-3)


def repeat(opt, state, grads, n):
    return lax.fori_loop(0, n, lambda _, state: opt.step(state, grads), state)


@both_forms
def test_leaves_outside_where_stay(form):
    opt, ones = pt.Optimizer(SGD, where="a"), pt.Params({"a": 1.0, "b": 1.0})
    state = opt.step(opt.init(form(ones)), ones)
    assert (dict(state.params), state.step) == ({"a": 0, "b": 1}, 1)


@both_forms
def test_frozen_leaves_get_no_state_and_no_decay(form):
    params = pt.Params({"a": 1.0, "by_rule": 1.0, "by_tag": 1.0}).freeze("by_tag")
    opt = pt.Optimizer({"by_rule": None, "**": pt.optim.adamw(0.1, weight_decay=0.1)})
    state = repeat(opt, opt.init(form(params)), {"a": 0.0}, 10)
    assert_close(state.params, {"a": 0.99**10, "by_rule": 1.0, "by_tag": 1.0})
    assert not any("by_" in path for path in pt.Params.from_tree(state.opt_state))


@both_forms
def test_clipping_counts_what_is_trained_across_rules(form):
    opt = pt.Optimizer({"a": SGD, "b": optax.sgd(1.0)}, clip_norm=1.0)
    state = opt.init(form(pt.Params({"a": 0.0, "b": 0.0, "frozen": 0.0}).freeze("frozen")))
    for grads, expected in (
        ((3, 0), (-1, 0)),
        ((3, 4), (-0.6, -0.8)),
        ((0.3, 0), (-0.3, 0)),
        ((0, 0), (0, 0)),
    ):
        params = opt.step(state, {"a": float(grads[0]), "b": float(grads[1]), "frozen": 4.0}).params
        assert [params["a"], params["b"]] == pytest.approx(expected)


@both_forms
def test_small_bfloat16_steps_add_up(form):
    ones = form({"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(1, jnp.bfloat16), "c": 1.0})
    opt = pt.Optimizer(ADAM)
    state = repeat(opt, opt.init(ones), ones, 3000)
    assert state.params["a"].dtype == jnp.bfloat16
    assert state.params["a"].tolist() == [-2, -2]
    assert {x.dtype.name for x in jax.tree.leaves(state.opt_state)} == {"float32", "int32"}


def test_float16_adam_does_not_underflow():
    opt = pt.Optimizer(pt.optim.adam(1e-3, eps=1e-4))
    state = opt.step(opt.init({"w": jnp.float16(0)}), {"w": jnp.float16(4e-3)})
    assert float(state.params["w"]) == pytest.approx(-0.000976, abs=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_parameters_round_as_a_cast_does(dtype):
    rng, opt = np.random.default_rng(0), pt.Optimizer(SGD)
    steps = np.float32(rng.normal(size=5000) * 10.0 ** rng.uniform(-9, 4, 5000))
    state = opt.step(opt.init({"w": jnp.zeros(5000, dtype)}), {"w": -steps})
    np.testing.assert_array_equal(np.float32(state.params["w"]), np.float32(steps.astype(dtype)))
    np.testing.assert_array_equal(
        np.float32(state.params["w"]) + state.opt_state.residual["w"], steps
    )


def test_replaced_parameters_are_the_only_truth():
    opt = pt.Optimizer(SGD)
    state = opt.step(opt.init({"w": jnp.bfloat16(1024)}), {"w": 1.5})
    state = opt.step(state.replace(params={"w": jnp.bfloat16(1)}), {"w": 0.0})
    assert state.params["w"] == 1


def test_rule_tables_leave_no_gap():
    params = random_tree()
    with raises(ValueError, "head/b", "head/w", "'**'"):
        pt.Optimizer({"fc1": SGD}).init(params)
    with raises(ValueError, "'fc2'", "did you mean 'fc1'"):
        pt.Optimizer({"fc2": SGD, "**": SGD}).init(params)
    for rules, tree in (
        ({"**": SGD, "fc1": ADAM}, params),
        ({"fc1": ADAM, "**": SGD}, params.freeze("fc1")),
    ):
        with raises(ValueError, "'fc1'", "gets no leaf"):
            pt.Optimizer(rules).init(tree)
    with raises(ValueError, "no trainable leaf"):
        pt.Optimizer(SGD).init(params.freeze("**"))


def test_bad_arguments_raise():
    with raises(TypeError, "pt.optim.adam(1e-3)"):
        pt.Optimizer(pt.optim.adam)
    with raises(ValueError, "clip_norm"):
        pt.Optimizer(SGD, clip_norm=0)
    with raises(TypeError, "opt.init"):
        pt.Optimizer(SGD).step(random_tree(), random_tree())
    with raises(TypeError, "n", "int32", "freeze"):
        pt.Optimizer(SGD).init(pt.Params({"n": 1}).tag("n", "trainable"))


@both_forms
@pytest.mark.one_device
def test_bad_gradients_raise_before_anything_is_donated(form):
    opt = pt.Optimizer(ADAM)
    state = opt.init(form(random_tree()))
    with raises(ValueError, "fc1/b", "params (16,), grads (1,)", "head/w", "not in grads"):
        opt.step(state, dict(random_tree().drop("head/w")) | {"fc1/b": jnp.ones(1)}, donate=True)
    with raises(ValueError, "params fc1/b", "grads fc1/b", "pt.clone"):
        opt.step(state, state.params, donate=True)
    assert alive(state)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.freeze("fc1"),
        lambda p: pt.clone(p, dtype=jnp.bfloat16),
        lambda p: pt.map(lambda x: x[:1], p),
    ],
    ids=["frozen", "cast", "reshaped"],
)
def test_a_state_for_another_tree_raises(change):
    opt = pt.Optimizer(ADAM)
    state, changed = opt.init(random_tree()), change(random_tree())
    with raises(ValueError, "opt.init again"):
        opt.step(state.replace(params=changed), changed)


@both_forms
def test_several_optimizers_share_one_tree(form):
    params, grads = form(random_tree(0)), random_tree(1)
    for where, rate in (("fc1", 1.0), ("head", 0.5)):
        opt = pt.Optimizer(pt.optim.sgd(rate), where=where)
        params, _ = opt.update(params, opt.init(params).opt_state, grads)
    assert_close(
        params, {p: x - (1 if "fc1" in p else 0.5) * grads[p] for p, x in random_tree(0).items()}
    )


def test_extra_arguments_reach_optax():
    opt = pt.Optimizer({"a": optax.polyak_sgd(10.0), "b": optax.scale(-1.0)})
    state = opt.step(opt.init({"a": 0.0, "b": 0.0}), {"a": 2.0, "b": 1.0}, value=8.0)
    assert state.params == {"a": -8 / 2**2 * 2, "b": -1}


@both_forms
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.one_device
def test_a_step_compiles_once_and_donates_in_place(form, dtype):
    opt = pt.Optimizer(
        {
            "fc1": pt.optim.adam(optax.linear_schedule(1.0, 0.0, 9)),
            "head": optax.inject_hyperparams(optax.sgd)(0.1),
        }
    )
    params = form(random_tree(dtype=dtype))
    state, before = opt.init(params), None
    with compilations() as seen:
        for _ in range(3):
            before, state = addresses(state), opt.step(state, params, donate=True)
        opt.init(params)
    assert len(seen) == 1
    assert addresses(state) == before


def test_a_foreign_tree_comes_back_as_it_went_in():
    opt, tree = pt.Optimizer(SGD), {"layers": [1.0, (jnp.ones(2), jax.nn.relu, 3)]}
    state = opt.step(opt.init(tree), pt.Params.from_tree(tree))
    assert state.params["layers"][1][1:] == (jax.nn.relu, 3)
    assert_same(state.params, {"layers": [0.0, (jnp.zeros(2),)]})


def test_an_optimizer_made_inside_vmap_sweeps_its_rate():
    def train(rate):
        opt = pt.Optimizer(pt.optim.sgd(rate), clip_norm=10 * rate)
        return opt.step(opt.init({"w": 1.0}), {"w": 2.0}).params["w"]

    with jax.checking_leaks():
        assert jax.vmap(train)(jnp.array([0.25, 0.5])).tolist() == [0.5, 0]


def test_a_hyperparameter_that_is_edited_in_place_takes_effect():
    opt = pt.Optimizer(optax.inject_hyperparams(optax.sgd)(learning_rate=1.0))
    state = opt.step(opt.init(pt.Params({"w": 0.0})), {"w": 1.0})
    state.opt_state.rules[0].hyperparams["learning_rate"] = jnp.float32(0.25)
    assert opt.step(state, {"w": 1.0}).params["w"] == -1.25


@pytest.mark.parametrize("again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_state_can_be_copied_pickled_and_reset_between_steps(again):
    opt = pt.Optimizer(pt.optim.sgd(1.0, momentum=0.5))
    first = opt.init(pt.Params({"w": 0.0}))
    state = opt.step(first, {"w": 1.0})
    assert opt.step(again(state), {"w": 1.0}, donate=True).params["w"] == -2.5
    assert opt.step(state.replace(opt_state=first.opt_state), {"w": 1.0}).params["w"] == -2


def test_a_keyword_that_nothing_takes_raises():
    opt = pt.Optimizer(pt.optim.sgd(1.0))
    state = opt.step(opt.init({"w": 0.0}), {"w": 1.0}, value=3.0)
    with raises(TypeError, "learning_rate", "schedule"):
        opt.step(state, {"w": 1.0}, learning_rate=10.0)


def test_a_decay_mask_that_selects_nothing_raises_unless_it_is_optional():
    mask = pt.tagged("regularizable")
    with raises(ValueError, "regularizable", "optional=True"):
        pt.Optimizer(pt.optim.adamw(0.1, mask=mask)).init({"w": 1.0})
    opt = pt.Optimizer(pt.optim.adamw(0.1, weight_decay=0.5, mask=pt.match(mask, optional=True)))
    assert opt.step(opt.init({"w": 1.0}), {"w": 0.0}).params["w"] == 1


def test_a_gradient_whose_square_overflows_is_still_clipped():
    opt = pt.Optimizer(pt.optim.sgd(1.0), clip_norm=1.0)
    state = opt.step(opt.init({"w": jnp.zeros(2)}), {"w": jnp.array([3e20, 4e20])})
    assert state.params["w"].tolist() == pytest.approx([-0.6, -0.8])
