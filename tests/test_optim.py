import inspect

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from tests.helpers import assert_close, both_forms, raises, random_tree, reference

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


@both_forms
def test_other_transformations_see_single_parameters(form):
    tx = optax.chain(optax.clip_by_block_rms(0.5), optax.lamb(0.1))
    assert_close(ours(tx, form(random_tree())), plain_optax(tx, dict(random_tree())))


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
