"""The table of an optimizer's state, and the keywords that reach a transformation."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from paramtree._tree.flatten import flatten
from paramtree._tree.state_guesses import guess_saved_fields, guess_table
from paramtree._tree.state_table import Kind, flatten_opt_state
from paramtree._tree.structure import structure_of
from tests.helpers import alive, assert_same, notices, raises

pytestmark = pytest.mark.core

TREE = {"fc": {"b": jnp.ones(2), "w": jnp.ones((3, 2))}, "head": jnp.ones(2, jnp.bfloat16)}


def table_of(opt, state):
    return opt._stepper.resolve(state.params, flatten(state.params), ()).state_table(
        state.opt_state
    )


def test_each_array_has_its_rule_its_parameter_and_its_kind():
    rules = {"fc/w": optax.flatten(optax.adam(0.1)), "**": pt.optim.adam(0.1, tunable=True)}
    opt = pt.Optimizer(rules)
    entries = table_of(opt, opt.init(TREE)).entries
    found = {
        path.removeprefix("opt_state/"): (e.rule, e.kind, e.parameter)
        for path, e in entries.items()
    }
    expected = {
        "residual/head": (None, Kind.PER_PARAMETER, "head"),
        "rules/0/0/count": (0, Kind.SHARED, ""),
        "rules/0/0/mu": (0, Kind.OPAQUE, ""),
        "rules/0/0/nu": (0, Kind.OPAQUE, ""),
        "rules/1/inner_state/0/count": (1, Kind.SHARED, ""),
    }
    for name in ("b1", "b2", "eps", "eps_root", "learning_rate"):
        expected[f"rules/1/hyperparams/{name}"] = (1, Kind.HYPERPARAMETER, "")
    for field in ("mu", "nu"):
        for path in ("fc/b", "head"):
            expected[f"rules/1/inner_state/0/{field}/{path}"] = (1, Kind.PER_PARAMETER, path)
    assert found == expected


@pytest.mark.parametrize("form", [dict, pt.Params, pt.pack])
@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.1),
        optax.lbfgs(),
        optax.MultiSteps(optax.adamw(optax.linear_schedule(1.0, 0.0, 9)), 2),
        optax.inject_hyperparams(optax.lion)(0.1),
        optax.partition({"a": optax.sgd(0.1, 0.9)}, lambda p: jax.tree.map(lambda _: "a", p)),
        pt.optim.adamw(0.1, mask="**/w", resettable=True),
    ],
    ids=["adafactor", "lbfgs", "accumulated", "injected", "partition", "ours"],
)
def test_the_importer_finds_the_fields_that_the_transformation_names(tx, form):
    opt = pt.Optimizer(tx)
    state = jax.eval_shape(opt.init, form(TREE))
    table = table_of(opt, state)
    entries = table.entries.values()
    asked = {entry.field for entry in entries if entry.field and entry.rule is not None}
    assert asked
    assert guess_table(state.opt_state, structure_of(state.params)).entries == table.entries
    saved = flatten_opt_state(state.opt_state).types_by_path()
    assert guess_saved_fields(saved, flatten(TREE).layout.index) == asked


class Tally(NamedTuple):
    steps: dict


def test_state_that_only_looks_like_a_field_is_not_reset_as_one():
    def update(grads, state, params=None):
        return grads, Tally({"a": state.steps["a"] + 1})

    tally = optax.GradientTransformation(lambda params: Tally({"a": jnp.int32(0)}), update)
    opt = pt.Optimizer(tally)
    state = opt.step(opt.init({"a": 0.0, "b": 0.0}), {"a": 1.0, "b": 1.0})
    assert opt.reset(state, "a").opt_state.rules[0].steps["a"] == 1


@pytest.mark.parametrize(
    "params", [jnp.ones((2, 3)), (jnp.ones((2, 3)), jnp.ones(3))], ids=["bare", "tuple"]
)
def test_state_in_a_list_for_each_leaf_is_reset_and_carried(params, caplog):
    opt = pt.Optimizer(optax.sm3(0.1), view="tree")
    first = opt.init(params)
    state = opt.step(first, params)
    assert all(map(np.all, jax.tree.leaves(state.opt_state)))
    assert_same(opt.reset(state).opt_state, first.opt_state)
    assert_same(opt.init(state.params, carry=state), state)
    assert not notices(caplog)


def test_labels_and_settings_are_pickled_in_one_tuple_as_in_earlier_releases():
    class Pair(NamedTuple):
        rate: float
        w: jax.Array

    opt = pt.Optimizer(pt.optim.sgd(0.1, tunable=True), where="**")
    rules = opt.init(Pair(0.5, jnp.ones(2))).opt_state.rules
    assert rules.__reduce_ex__(2)[2] == {"labels": (("w",), ("rate",))}
    for twin in (pickle.loads(pickle.dumps(rules)), jax.tree.map(jnp.copy, rules)):
        assert (twin.labels, twin.settings) == ((("w",),), ("rate",))


def with_update(update):
    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    return optax.chain(optax.identity(), tx)


def test_a_type_error_in_an_optional_objective_is_not_taken_for_a_refused_keyword():
    def update(grads, state, params=None, *, value_fn=None):
        factor = 1.0 if value_fn is None else value_fn(params)
        return jax.tree.map(lambda g: -factor * g, grads), state

    opt = pt.Optimizer(with_update(update))
    state = opt.init({"w": 0.0})
    assert opt.step(state, {"w": 1.0}, value=9.0, value_fn=lambda p: 2.0).params["w"] == -2
    for more in ({}, {"value": 9.0}):
        with pytest.raises(TypeError, match="unsupported operand"):
            opt.step(state, {"w": 1.0}, value_fn=lambda p: 1 + "w", **more)


def test_a_bug_that_an_optional_keyword_brings_out_is_raised():
    def update(grads, state, params=None, *, value=None, **others):
        return grads if value is None or value > 0 else None, state

    opt = pt.Optimizer(with_update(update))
    with pytest.raises(jax.errors.TracerBoolConversionError):
        opt.minimize(lambda p, x: p["w"] * x, scope=False)(opt.init({"w": 1.0}), 1.0)


def test_an_error_in_the_loss_is_not_hidden_by_a_fault_of_the_call():
    def loss(params, target):
        raise ValueError("a bug in the loss")

    opt = pt.Optimizer(pt.optim.sgd(1.0))
    state = opt.init({"w": 1.0})
    with pytest.raises(ValueError, match="a bug in the loss"):
        opt.minimize(loss, scope=False, donate=True)(state, state.params)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_a_part_of_a_chain_gets_its_keyword_though_it_refuses_another(wrap):
    def update(grads, state, params=None, *, boost):
        return jax.tree.map(lambda g: -boost * g, grads), state

    bare = optax.GradientTransformationExtraArgs(optax.init_empty_state, wrap(update))
    for tx in (bare, with_update(wrap(update))):
        opt = pt.Optimizer(tx)
        assert opt.step(opt.init({"w": 0.0}), {"w": 1.0}, value=1.0, boost=3.0).params["w"] == -3


def test_a_step_that_fails_while_it_runs_is_not_blamed_on_its_donation():
    def check(x):
        if x > 1:
            raise ArithmeticError("too large")
        return np.float32(0)

    def loss(params, x):
        return params["w"] * x + jax.pure_callback(check, jax.ShapeDtypeStruct((), "float32"), x)

    opt = pt.Optimizer(pt.optim.sgd(1.0))
    step = opt.minimize(loss, scope=False, donate=True)
    first = opt.init({"w": 1.0})
    state, _ = step(first, jnp.float32(1))
    assert not alive(first)
    with pytest.raises(Exception, match="too large") as caught:
        jax.block_until_ready(step(state, jnp.float32(2)))
    assert not isinstance(caught.value, pt.DonationError)
    with raises(pt.DonationError, "params w"):
        step(first, jnp.float32(1))
