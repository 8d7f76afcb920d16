import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import assert_close, assert_same, both_forms, raises

pytestmark = [pytest.mark.core, pytest.mark.optimized]

TREE = {
    "leak_rate": np.array([-0.5, 0.5, 1.25]),
    "tc": np.array([0.0, 3.0]),
    "u": np.array([3.0, 4.0]),
    "w": 9.0,
}


@both_forms
def test_the_clamps_of_rllab_with_a_report(form):
    def rules(dt):
        return {"leak_rate": (0, 1), "tc": (dt, None), "u": lambda u: u / jnp.linalg.norm(u)}

    expected = TREE | {
        "leak_rate": np.array([0, 0.5, 1]),
        "tc": np.array([0.25, 3]),
        "u": np.array([0.6, 0.8]),
    }
    assert_close(pt.project(form(TREE), rules(0.25)), expected)
    assert_close(jax.jit(lambda tree, dt: pt.project(tree, rules(dt)))(form(TREE), 0.25), expected)
    assert pt.violations(form(TREE), rules(0.25)) == pytest.approx(
        {"leak_rate": 0.5, "tc": 0.25, "u": 3.2}
    )


def test_the_first_rule_wins_and_bounds_may_be_arrays():
    result = pt.project(TREE, {"u": (None, np.array([5.0, 1.0])), "**": (None, 0)})
    assert (result["u"].tolist(), result["w"]) == ([3, 1], 0)


def test_dtypes_stay_and_nan_is_reported():
    tree = {
        "n": jnp.array([-3, 16777217]),
        "w": jnp.array([5.0, np.nan], jnp.bfloat16),
        "x": np.inf,
    }
    rules = {"n": (0.5, None), "w": (0, 1), "x": (0, None)}
    assert_same(pt.project(tree, rules)["n"], jnp.array([1, 16777217]))
    assert pt.project(tree, rules)["w"].dtype == jnp.bfloat16
    assert_close(pt.violations(tree, rules), {"n": 4.0, "w": np.nan, "x": 0.0})


@pytest.mark.parametrize(
    ("rule", "builtin", "phrase"),
    [
        ((1, 0), ValueError, "low above high"),
        (1.0, TypeError, "(low, high)"),
        (jnp.sum, ValueError, "returns"),
        ((np.zeros(1), None), ValueError, "(1,)"),
    ],
)
def test_a_bad_rule_raises(rule, builtin, phrase):
    with raises(builtin, "'tc'", phrase):
        pt.project(TREE, {"tc": rule})


@both_forms
def test_a_bound_that_16_bits_cannot_hold_moves_inwards(form):
    tree = form({"gamma": jnp.ones((), jnp.bfloat16), "var": jnp.zeros((), jnp.float16)})
    rules = {"gamma": (0, 0.999), "var": (1e-8, None)}
    opt = pt.Optimizer(pt.optim.sgd(1.0), constraints=rules)
    stepped = opt.step(opt.init(tree), {"gamma": -1.0, "var": 1.0}).params
    for bounded in (pt.project(tree, rules), stepped):
        assert [float(x) for x in bounded.values()] == [1 - 2**-8, 2**-24]
    assert pt.violations(tree, rules)["gamma"] == 2**-8
