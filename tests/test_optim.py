import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from tests.helpers import assert_close, both_forms, raises, random_tree, reference

pytestmark = pytest.mark.core

ONEFLOW = {
    "sgd": pt.optim.sgd(0.1),
    "sgd_momentum0.9_lr_drop": pt.optim.sgd(
        pt.optim.piecewise_constant([2], [0.1, 0.01]), momentum=0.9, lr_in_velocity=True
    ),
    "rmsprop_0.99": pt.optim.rmsprop(0.1, decay=0.99),
    "adam_no_bias_correction": pt.optim.adam(0.1, bias_correction=False),
}


@both_forms
@pytest.mark.parametrize("case", ONEFLOW)
def test_the_recorded_steps_of_oneflow(form, case):
    data, opt = reference("oneflow_optimizers"), pt.Optimizer(ONEFLOW[case])

    def tree(values):
        return {"a": np.float32(values[:1]), "b": np.float32(values[1:])}

    state = opt.init(form(tree(data["params0"])))
    for grads, expected in zip(data["grads"], data["cases"][case]["params"], strict=True):
        state = opt.step(state, tree(grads))
        assert_close(state.params, tree(expected))


PYTORCH = {
    "SGD(momentum=0.9, nesterov=True)": lambda lr: pt.optim.sgd(lr, 0.9, nesterov=True),
    "SGD(momentum=0.9, weight_decay=0.1)": lambda lr: optax.chain(
        optax.add_decayed_weights(0.1), pt.optim.sgd(lr, 0.9)
    ),
    "Adam()": pt.optim.adam,
    "Adam(weight_decay=0.1)": lambda lr: optax.chain(
        optax.add_decayed_weights(0.1), pt.optim.adam(lr)
    ),
    "AdamW()": partial(pt.optim.adamw, weight_decay=1e-2),
    "RMSprop()": partial(pt.optim.rmsprop, decay=0.99, eps_in_sqrt=False),
    "RMSprop(centered=True)": partial(
        pt.optim.rmsprop, decay=0.99, eps_in_sqrt=False, centered=True
    ),
    "RMSprop(momentum=0.9)": lambda lr: optax.chain(
        optax.scale_by_rms(0.99, eps_in_sqrt=False), pt.optim.sgd(lr, 0.9)
    ),
}


@pytest.mark.parametrize("case", PYTORCH)
def test_the_settings_that_the_manual_gives_take_the_recorded_steps_of_pytorch(case):
    data = reference("pytorch_optimizers")
    opt = pt.Optimizer(PYTORCH[case](lambda step: jnp.array(data["rates"])[step]))
    state = opt.init(np.float32(data["start"]))
    for gradient in data["gradients"]:
        state = opt.step(state, np.float32(gradient))
    assert_close(state.params, np.float32(data["ends"][case]))


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "rmsprop"])
def test_arguments_and_defaults_are_optaxs(name):
    ours, theirs = (
        [
            (p.name, p.default, p.kind)
            for p in inspect.signature(getattr(module, name)).parameters.values()
        ]
        for module in (pt.optim, optax)
    )
    assert ours[: len(theirs)] == theirs


def plain_optax(tx, params, steps=3):
    state = tx.init(params)
    for i in range(steps):
        updates, state = tx.update(dict(random_tree(i + 1)), state, params)
        params = optax.apply_updates(params, updates)
    return params


def ours(tx, params, steps=3):
    opt = pt.Optimizer(tx)
    state = opt.init(params)
    for i in range(steps):
        state = opt.step(state, random_tree(i + 1))
    return state.params


@both_forms
@pytest.mark.parametrize(
    ("name", "kw"),
    [
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adam", {"b1": 0.8, "b2": 0.9, "eps": 0.1, "eps_root": 0.2, "nesterov": True}),
        ("adamw", {"weight_decay": 0.3}),
        (
            "rmsprop",
            {"centered": True, "momentum": 0.5, "eps_in_sqrt": False, "initial_scale": 1.0},
        ),
    ],
)
def test_values_are_optaxs(form, name, kw):
    expected = plain_optax(getattr(optax, name)(0.1, **kw), dict(random_tree()))
    assert_close(ours(getattr(pt.optim, name)(0.1, **kw), form(random_tree())), expected)


@both_forms
@pytest.mark.parametrize(
    "mask",
    [
        "**/w",
        pt.match(lambda path: path.endswith("w")),
        lambda p: p.mask("**/w"),
        random_tree().mask("**/w"),
    ],
    ids=["glob", "function of the path", "function of the tree", "tree"],
)
def test_adamw_takes_every_kind_of_mask(form, mask):
    params = random_tree()
    plain = optax.adamw(0.1, weight_decay=0.5, mask={path: path.endswith("w") for path in params})
    assert_close(
        ours(pt.optim.adamw(0.1, weight_decay=0.5, mask=mask), form(params)),
        plain_optax(plain, dict(params)),
    )


@pytest.mark.slow
@both_forms
def test_other_transformations_see_single_parameters(form):
    tx = optax.chain(optax.clip_by_block_rms(0.5), optax.lamb(0.1))
    assert_close(ours(tx, form(random_tree())), plain_optax(tx, dict(random_tree())))


@pytest.mark.parametrize("mask", [None, True, "w", lambda tree: tree.mask("w")])
def test_a_schedule_of_weight_decay_advances(mask):
    opt = pt.Optimizer(pt.optim.adamw(1.0, weight_decay=lambda step: step / 4, mask=mask))
    state = opt.init(pt.Params({"w": 8.0}))
    for _ in range(3):
        state = opt.step(state, {"w": 0.0})
    assert state.params["w"] == 8 * (1 - 1 / 4) * (1 - 2 / 4)


def test_they_work_as_plain_optax_transformations():
    params = dict(random_tree())
    expected = plain_optax(
        optax.adamw(0.1, weight_decay=0.5, mask={p: "fc1" in p for p in params}), params
    )
    assert_close(plain_optax(pt.optim.adamw(0.1, weight_decay=0.5, mask="fc1"), params), expected)


def test_piecewise_constant_holds_the_earlier_value_at_a_boundary():
    schedule = pt.optim.piecewise_constant([2, 4], [1, 0.1, 0])
    assert schedule(jnp.arange(6)).tolist() == pytest.approx([1, 1, 1, 0.1, 0.1, 0])
    for boundaries, values in (([2], [1.0]), ([2, 2], [1, 2, 3])):
        with raises(ValueError, "one more value"):
            pt.optim.piecewise_constant(boundaries, values)


@pytest.mark.parametrize(
    ("name", "kw"),
    [
        ("adam", {}),
        ("adam", {"b1": 0.0, "b2": 0.9, "eps": 0.1, "eps_root": 0.2}),
        ("adamw", {"weight_decay": 0.3, "nesterov": True}),
    ],
)
def test_where_nothing_was_reset_a_resettable_adam_is_optaxs(name, kw):
    expected = plain_optax(getattr(optax, name)(0.1, **kw), dict(random_tree()))
    tx = getattr(pt.optim, name)(0.1, resettable=True, **kw)
    assert_close(ours(tx, pt.pack(random_tree())), expected, 2e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-12)])
def test_the_correction_is_accurate_at_every_age(x64, dtype, tolerance):
    ages = np.unique(np.geomspace(1, 2**31 - 1, 2000).astype(np.int32))

    @jax.jit
    def step_and_age(b1):
        # With these, the step is `mu / (1 - b1**age)`, and `mu` becomes `b1`.
        tx, zeros = pt.optim.adam(-1.0, b1, 0.0, 1.0, resettable=True), np.zeros(len(ages), dtype)
        first, rest = tx.init(zeros)
        step, state = tx.update(zeros, (first._replace(age=ages, mu=zeros + 1), rest))
        return step / b1, state[0].age

    for b1 in map(dtype, (1e-9, 0.5, 0.9, 0.999, 0.999999)):
        correction, age = step_and_age(b1)
        expected = -1 / np.expm1((ages + 1.0) * np.log(np.float64(b1)))
        np.testing.assert_allclose(correction, expected, rtol=tolerance)
    assert (age[0], age[-1]) == (2, 2**31 - 1)
    slope = jax.jvp(lambda b1: step_and_age(b1)[0], (dtype(0.9),), (dtype(1),))[1]
    t = ages + 1.0
    np.testing.assert_allclose(slope, t * 0.9 ** (t - 1) / (1 - 0.9**t) ** 2, rtol=1e-4, atol=1e-4)


def test_a_meta_gradient_through_a_tuned_resettable_adam_is_optaxs():
    def loss(make, values):
        tx, w = make(**values), jnp.array([1.0, -2.0])
        state = tx.init(w)
        for _ in range(3):
            step, state = tx.update(w**3, state, w)
            w += step
        return jnp.sum(w**2)

    values = {"learning_rate": 0.3, "b1": 0.8, "b2": 0.9}
    make = partial(pt.optim.adam, resettable=True, tunable=True)
    found, expected = (jax.jit(jax.grad(partial(loss, f)))(values) for f in (make, optax.adam))
    assert_close(found, expected, 1e-4)


def test_as_a_plain_transformation_the_state_keeps_its_16_bits():
    tx, w = pt.optim.adam(0.1, resettable=True, tunable=True), jnp.ones(2, jnp.bfloat16)
    state = tx.init(w)
    after = jax.eval_shape(lambda: tx.update(w, state)[1])
    assert [x.dtype for x in jax.tree.leaves(after)] == [x.dtype for x in jax.tree.leaves(state)]


@pytest.mark.parametrize(
    "tx",
    [
        optax.lion(0.1),
        optax.MultiSteps(optax.chain(optax.clip(0.5), optax.adabelief(0.1)), 2),
        optax.scale(-0.1),
    ],
    ids=["lion", "accumulating", "without keywords"],
)
def test_elementwise_runs_another_transformation_on_whole_buffers(tx):
    opt = pt.Optimizer(pt.optim.elementwise(tx))
    state = opt.init(pt.pack(random_tree()))
    assert {x.size for x in jax.tree.leaves(state)} == {1, 280}
    for i in range(3):
        state = opt.step(state, random_tree(i + 1), value=1.0)
    assert_close(state.params, plain_optax(tx, dict(random_tree())))


@pytest.mark.parametrize(
    ("tx", "phrase"),
    [
        (optax.lamb(0.1), "combines elements"),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)), "clip_norm="),
        (optax.adafactor(0.1, clipping_threshold=None, multiply_by_parameter_scale=False), "sum"),
        (optax.lbfgs(), "combines elements"),
        (optax.apply_if_finite(optax.sgd(0.1), 1), "skip_nonfinite="),
        (optax.stateless_with_tree_map(lambda g, _: jnp.cumsum(g, 0)), "cumsum"),
        (optax.adamw(0.1, mask={"w": True}), "mask"),
        (optax.adamw(0.1, mask=lambda p: p.mask("**/w")), "mask"),
        (pt.optim.adamw(0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)), "mask"),
        (optax.contrib.muon(0.1), "labels"),
    ],
)
def test_elementwise_refuses_masks_and_whatever_combines_elements(tx, phrase):
    with raises(ValueError, phrase, "without elementwise"):
        pt.optim.elementwise(tx)


def test_elementwise_checks_a_transformation_that_needs_keywords_at_its_first_step():
    def with_gain(scale):
        def update(grads, state, params, *, gain, **extra):
            return jax.tree.map(lambda g: gain * scale(g), grads), state

        tx = optax.GradientTransformationExtraArgs(lambda _: (), update)
        opt = pt.Optimizer(pt.optim.elementwise(tx))
        return opt.step(opt.init({"w": 0.0}), {"w": 1.0}, gain=3.0).params["w"]

    assert with_gain(jnp.negative) == -3
    with raises(ValueError, "combines elements"):
        with_gain(lambda g: g / g.sum())
    with raises(TypeError, "no optax transformation"):
        pt.optim.elementwise(optax.lion)


@pytest.mark.parametrize("resettable", [False, True])
def test_adam_refuses_an_eps_that_its_state_would_flush_to_zero(resettable):
    tx, params = pt.optim.adam(0.1, resettable=resettable), {"w": jnp.ones(2, jnp.float16)}
    with raises(ValueError, "eps=1e-08", "float16", "6.1e-05"):
        tx.update(params, tx.init(params))


@pytest.mark.parametrize("mu_dtype", [None, jnp.bfloat16])
def test_adam_has_the_state_of_optax_and_its_steps_in_16_bits(mu_dtype):
    """Here `1 / (1 - b2)` is past the range of float16, and the corrected moment is not."""
    params, kw = {"w": jnp.float16([200, -90])}, {"b2": 0.99999, "eps": 1e-3, "mu_dtype": mu_dtype}
    found, expected = (
        tx.update(params, tx.init(params)) for tx in (pt.optim.adam(1, **kw), optax.adam(1, **kw))
    )
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    assert found[0]["w"].tolist() == pytest.approx([-1, 1], rel=1e-2)


def test_elementwise_refuses_a_state_of_another_shape_than_its_parameter():
    with raises(ValueError, "factored"):
        pt.optim.elementwise(optax.scale_by_factored_rms(min_dim_size_to_factor=256))

    def by_rows_if_large(params):
        return jax.tree.map(lambda x: jnp.zeros(x.shape[:1] if x.size > 10**5 else x.shape), params)

    tx = optax.GradientTransformation(by_rows_if_large, lambda g, state, _=None: (g, state))
    opt = pt.Optimizer(pt.optim.elementwise(tx))
    assert opt.step(opt.init({"w": jnp.ones((2, 2))}), {"w": jnp.ones((2, 2))}).step == 1
    large = {"w": jnp.ones((400, 400)), "b": jnp.ones(2)}
    for init, params in ((opt.init, large), (jax.jit(opt.init), pt.pack(large))):
        with raises(ValueError, "shape (400, 400)", "shape (400,)"):
            init(params)


def scale_by_keyword():
    def update(grads, state, params=None, *, boost=1.0):
        return jax.tree.map(lambda g: -boost * g, grads), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, pt.optim.elementwise], ids=["plain", "elementwise"]
)
@pytest.mark.parametrize("other", [optax.scale(-1.0), pt.optim.sgd(1.0)], ids=["optax", "ours"])
@pytest.mark.parametrize("through", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_keyword_needs_one_rule_that_takes_it(wrap, other, through):
    opt = pt.Optimizer({"a": wrap(scale_by_keyword()), "b": wrap(other)})
    state, grads = opt.init(pt.pack({"a": 0.0, "b": 0.0})), {"a": 1.0, "b": 1.0}
    assert dict(through(opt.step)(state, grads, boost=3.0, value=1.0).params) == {"a": -3, "b": -1}
    with raises(TypeError, "no rule takes the keyword learning_rate"):
        through(opt.step)(state, grads, boost=3.0, learning_rate=0.1)


@pytest.mark.parametrize("form", [dict, pt.pack])
@pytest.mark.skipif(not hasattr(optax, "monitor"), reason="this optax has no monitor")
def test_a_state_that_changes_its_structure_is_refused_by_path(form):
    opt = pt.Optimizer(optax.chain(optax.monitor({"norm": optax.tree.norm}), optax.sgd(0.1)))
    with raises(ValueError, "another structure", "norm  is new", "metrics="):
        opt.step(opt.init(form({"w": 1.0})), {"w": 1.0})
