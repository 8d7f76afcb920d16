import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from paramtree.sharding import Placement, fsdp
from tests.helpers import (
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    both_forms,
    by_path,
    compilations,
    raises,
    random_tree,
)
from tests.train.runs import Plain, gradient, run

pytestmark = pytest.mark.core

TREE = random_tree()
ADAM = pt.Optimizer(pt.optim.adam(0.1, tunable=True))
INJECTED = pt.Optimizer(optax.inject_hyperparams(optax.adam)(0.1))
both_kinds = pytest.mark.parametrize("opt", [ADAM, INJECTED], ids=["tunable", "injected"])


def halving(step):
    return 0.5**step


def with_rate(rate, before=2, after=2):
    """Plain Adam, whose rate goes from 0.1 to `rate`."""
    return Plain(optax.adam(lambda i: jnp.where(i < before, 0.1, rate)), TREE).run(before + after)


def floats(values):
    return {name: pytest.approx(float(x)) for name, x in values.items()}


@pytest.mark.parametrize(
    ("name", "kw", "values"),
    [
        ("sgd", {"momentum": 0.9, "nesterov": True}, {"momentum": 0.5}),
        ("adam", {"mu_dtype": jnp.bfloat16}, {"b1": 0.5, "b2": 0.9, "eps": 0.1, "eps_root": 1}),
        ("adamw", {"mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p)}, {"weight_decay": 2}),
        ("rmsprop", {"centered": True, "momentum": 0.0}, {"decay": 0.5, "momentum": 0.5}),
    ],
)
def test_each_tuned_number_gives_the_steps_of_optax_with_that_number(name, kw, values):
    opt = pt.Optimizer(getattr(pt.optim, name)(1, tunable=True, **kw))
    state = opt.tune(opt.init(pt.pack(TREE)), learning_rate=0.25, **values)
    expected = Plain(getattr(optax, name)(0.25, **kw | values), TREE).run(3)
    assert_close(run(opt, state, 3).params, expected, 2e-2 if "mu_dtype" in kw else 1e-5)


@both_kinds
@both_forms
def test_a_tuned_rate_compiles_nothing_and_leaves_the_old_state(opt, form):
    state, rate = run(opt, opt.init(form(TREE)), 2), jnp.float32(0.02)
    with compilations() as seen:
        tuned = opt.tune(opt.tune(state, learning_rate=5), learning_rate=rate)
        after = run(opt, tuned, 2, 2)
    assert seen == []
    assert_close(after.params, with_rate(0.02))
    assert opt.hyperparams(state)["learning_rate"] == np.float32(0.1)


def test_a_tunable_state_is_a_handful_of_buffers_under_the_paths_of_optax():
    state = ADAM.init(pt.pack(TREE))
    assert len(jax.tree.leaves(state)) == 6
    assert_same(state, pt.Params.from_tree(INJECTED.init(TREE)).drop("opt_state/rules/0/count"))


def test_an_unpacked_tunable_state_is_that_of_unpacked_parameters():
    unpacked = pt.unpack(ADAM.init(pt.pack(TREE)))
    assert jax.tree.structure(unpacked) == jax.tree.structure(ADAM.init(TREE))


@pytest.mark.parametrize("suffix", [".safetensors", ""])
def test_a_tuned_rate_survives_a_save_and_a_pickle(tmp_path, suffix):
    state = ADAM.tune(run(ADAM, ADAM.init(pt.pack(TREE)), 2), learning_rate=0.02)
    pt.save(file := tmp_path / f"run{suffix}", state)
    for again in (pt.load(file, ADAM.init(pt.pack(TREE))), pickle.loads(pickle.dumps(state))):
        assert_close(run(ADAM, again, 2, 2).params, with_rate(0.02))


def test_values_that_were_read_or_given_outlive_a_donation():
    rate = jnp.float32(0.5)
    for opt in (INJECTED, pt.Optimizer(pt.optim.sgd(1.0, tunable=True))):
        state = opt.tune(opt.init(TREE), learning_rate=rate)
        read = opt.hyperparams(state)
        opt.step(state, TREE, donate=True)
        assert read["learning_rate"] == rate == 0.5
        with raises(ValueError, "deleted"):
            opt.tune(state, learning_rate=1.0)


@both_kinds
def test_tuning_in_a_scan(opt):
    def body(state, grads):
        rate = opt.hyperparams(state)["learning_rate"]
        state = opt.tune(state, learning_rate=jnp.where(state.step == 2, rate / 5, rate))
        return opt.step(state, grads), None

    grads = jax.tree.map(lambda *g: np.stack(g), *(gradient(TREE, i) for i in range(4)))
    assert_close(jax.lax.scan(body, opt.init(pt.pack(TREE)), grads)[0].params, with_rate(0.02))


@both_kinds
def test_a_population_has_a_value_for_each_member(opt):
    population, rates = pt.stack([run(opt, opt.init(pt.pack(TREE)), 2)] * 2), [0.02, 0.3]
    tuned = opt.tune(population, learning_rate=rates, b1=0.9)
    assert_same(tuned, jax.jit(lambda s: opt.tune(s, learning_rate=np.array(rates)))(population))
    vmapped = jax.vmap(lambda s, rate: opt.tune(s, learning_rate=rate))
    assert_same(tuned, vmapped(population, jnp.array(rates)))
    assert opt.hyperparams(tuned)["learning_rate"].tolist() == pytest.approx(rates)
    for member, rate in zip(pt.unstack(tuned), rates, strict=True):
        assert_close(run(opt, member, 2, 2).params, with_rate(rate))
    with raises(ValueError, "(2,)", "(3,)"):
        opt.tune(population, learning_rate=np.ones(3))


@both_axis_types
def test_on_a_mesh_the_shardings_stay_also_where_a_parameter_is_named_like_a_value(mesh):
    opt = pt.Optimizer(pt.optim.adamw(0.1, weight_decay=0, tunable=True))
    placement = Placement(mesh, {"**": fsdp("model", min_size=0)})
    params = pt.sharding.place(pt.Params({"b1": np.ones(6), "w": np.ones(8)}), placement)
    state = run(opt, opt.init(params), 1)
    assert jax.tree.leaves(state.opt_state.rules[0].hyperparams)[0].is_fully_replicated
    for tune in (opt.tune, jax.jit(opt.tune)):
        assert_laid_out_alike(tune(state, learning_rate=0.0), state)
    with compilations() as seen:
        after = run(opt, opt.tune(state, learning_rate=0.0), 1)
    assert seen == []
    assert_same(after.params, state.params)


@pytest.mark.parametrize(
    "tx",
    [
        pt.optim.adamw(halving, weight_decay=lambda step: 3.0 * step),
        pt.optim.adamw(halving, weight_decay=lambda step: 3.0 * step, mask="head", tunable=True),
        optax.inject_hyperparams(optax.adamw)(halving, weight_decay=lambda step: 3.0 * step),
        optax.chain(
            optax.clip(1.0), pt.optim.adamw(halving, weight_decay=lambda i: 3.0 * i, tunable=True)
        ),
    ],
    ids=["ours", "tunable", "injected", "in a chain"],
)
def test_hyperparams_has_the_next_value_of_a_schedule(tx):
    opt = pt.Optimizer(tx, skip_nonfinite=True)
    first = opt.init(pt.pack(TREE))
    state = opt.step(run(opt, first, 2), pt.map(lambda x: x * np.nan, TREE))
    fixed = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "eps_root": 0.0}
    assert floats(opt.hyperparams(state)) == fixed | {"learning_rate": 0.25, "weight_decay": 6.0}
    both = opt.hyperparams(pt.stack([first, state]))
    assert (both["learning_rate"].tolist(), both["b1"].shape) == ([1.0, 0.25], (2,))
    with raises(ValueError, "learning_rate follows a schedule"):
        opt.tune(state, learning_rate=0.1)


def test_hyperparams_looks_into_multi_steps():
    for inner in (pt.optim.sgd(halving), optax.inject_hyperparams(optax.sgd)(halving)):
        opt = pt.Optimizer(optax.MultiSteps(inner, 2))
        assert opt.hyperparams(run(opt, opt.init(TREE), 4))["learning_rate"] == 0.25
    opt = pt.Optimizer(optax.chain(optax.clip(9), optax.MultiSteps(inner, 2)))
    with raises(ValueError, "the MultiSteps object itself"):
        opt.hyperparams(opt.init(TREE))


def test_a_schedule_is_read_beside_a_line_search_and_an_infinite_parameter():
    injected = optax.inject_hyperparams(optax.sgd)(halving)
    opt = pt.Optimizer(optax.apply_if_finite(injected, 5))
    assert opt.hyperparams(run(opt, opt.init({"w": -np.inf}), 1))["learning_rate"] == 0.5
    opt = pt.Optimizer(optax.chain(injected, optax.scale_by_backtracking_linesearch(3)))
    assert opt.hyperparams(opt.init({"w": 1.0}))["learning_rate"] == 1


def test_where_picks_rules():
    opt = pt.Optimizer(
        {
            "head": pt.optim.adam(0.1, tunable=True),
            "fc1/w": pt.optim.sgd(0.1, 0.9),
            "fc1/b": None,
        }
    )
    state = opt.init(pt.pack(TREE))
    assert floats(opt.hyperparams(state)) == {"learning_rate": 0.1}
    state = opt.tune(state, "head", learning_rate=0.5)
    assert opt.hyperparams(state, "head/b")["learning_rate"] == 0.5
    assert floats(opt.hyperparams(state, "fc1")) == {"learning_rate": 0.1, "momentum": 0.9}
    with raises(ValueError, "disagree on learning_rate", "head/b", "0.5", "where="):
        opt.hyperparams(state)
    with raises(ValueError, "cannot be compared", "where="):
        jax.jit(opt.hyperparams)(state)
    with raises(ValueError, "head/b", "a rule of their own"):
        opt.tune(state, "head/w", learning_rate=0.5)
    with raises(ValueError, "fc1/w", "not tunable", "tunable=True"):
        opt.tune(state, learning_rate=0.5)
    with raises(ValueError, "no leaf that this optimizer trains"):
        opt.hyperparams(state, "fc1/b")


def test_constants_of_several_rules_are_compared_inside_jit_too():
    opt = pt.Optimizer({"head": pt.optim.adam(0.5), "**": pt.optim.adamw(0.5)})
    assert jax.jit(opt.hyperparams)(opt.init(TREE))["learning_rate"] == 0.5


def test_each_injection_in_a_chain_is_served():
    inject = optax.inject_hyperparams
    opt = pt.Optimizer(optax.chain(inject(optax.clip)(9.0), inject(optax.sgd)(1.0)))
    state = opt.tune(opt.init({"w": 0.0}), max_delta=2.0, learning_rate=0.25)
    assert floats(opt.hyperparams(state)) == {"learning_rate": 0.25, "max_delta": 2.0}
    assert opt.step(state, {"w": 8.0}).params["w"] == -0.5


@pytest.mark.parametrize(
    ("values", "error", "phrase"),
    [
        ({"learningrate": 0.1}, ValueError, "did you mean 'learning_rate'"),
        ({"nesterov": 1.0}, ValueError, "It has: b1, b2"),
        ({"learning_rate": halving}, TypeError, "real number"),
        ({"learning_rate": "0.1"}, TypeError, "real number"),
        ({"learning_rate": True}, TypeError, "real number"),
        ({"learning_rate": np.nan}, ValueError, "NaN"),
        ({"learning_rate": 1e60}, ValueError, "float32 cannot"),
        ({"learning_rate": [0.1, 0.2]}, ValueError, "pt.stack"),
    ],
)
def test_a_bad_value_raises(values, error, phrase):
    with raises(error, phrase):
        ADAM.tune(ADAM.init(TREE), **values)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (pt.optim.adam, "eps", 1e-50),
        (pt.optim.adam, "eps_root", -1e-8),
        (pt.optim.adam, "b1", 1.0),
        (pt.optim.adamw, "b2", 1 - 1e-9),
        (pt.optim.adamw, "weight_decay", np.inf),
        (pt.optim.rmsprop, "eps", 1e-50),
        (pt.optim.rmsprop, "decay", 1.5),
        (pt.optim.rmsprop, "initial_scale", -1.0),
        (pt.optim.sgd, "learning_rate", np.nan),
    ],
)
def test_a_value_that_gives_nan_is_refused_wherever_it_is_set(make, name, value):
    for tunable in (False, True):
        with raises(ValueError, name):
            pt.Optimizer(make(**{"learning_rate": 0.1, name: value}, tunable=tunable)).init(TREE)
    opt = pt.Optimizer(optax.chain(optax.clip(1.0), make(0.1, tunable=True)))
    with raises(ValueError, "tune", name):
        opt.tune(opt.init({"w": 1.0}), **{name: value})


def test_what_cannot_be_read_or_tuned_says_how_to_get_there():
    plain = pt.Optimizer(optax.adam(0.1))
    state = run(plain, plain.init(TREE), 2)
    with raises(ValueError, "inject_hyperparams", "carry=state"):
        plain.hyperparams(state)
    with raises(ValueError, "does not fit", "carry=state"):
        ADAM.tune(state, learning_rate=0.02)
    with raises(ValueError, "does not fit", "carry=state"):
        pt.Optimizer(pt.optim.adam(halving)).hyperparams(state)
    state = ADAM.tune(ADAM.init(state.params, carry=state), learning_rate=0.02)
    assert_close(run(ADAM, state, 2, 2).params, with_rate(0.02))
    whole = pt.Optimizer(optax.inject_hyperparams(optax.sgd)(1))
    with raises(TypeError, "integer", "1.0"):
        whole.tune(whole.init(TREE), learning_rate=0.5)
    with raises(ValueError, "opt.tune"):
        pt.optim.adam(np.ones(3), tunable=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64, jnp.float64])
def test_values_are_real_and_at_least_float32(dtype, x64):
    state = ADAM.init(pt.Params({"w": jnp.ones(2, dtype)}))
    opt = pt.Optimizer(pt.optim.adam(0.1, tunable=True), conjugate=True)
    state = opt.step(ADAM.tune(state, learning_rate=0.25), {"w": jnp.ones(2, dtype)})
    assert ADAM.hyperparams(state)["b2"].dtype == ("float64" if dtype == jnp.float64 else "float32")
    assert_close(by_path(state.params), {"w": np.full(2, 0.75)})


def test_rules_whose_long_names_look_alike_are_still_compared():
    a, b = (f"model/vision_tower/encoder/layers/{i}/self_attention/query_proj/w_t" for i in "01")
    opt = pt.Optimizer({a: pt.optim.sgd(0.1), b: pt.optim.sgd(0.5)})
    with raises(ValueError, "disagree on learning_rate"):
        opt.hyperparams(opt.init(pt.Params({a: 1.0, b: 1.0})))
