import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import (
    addresses,
    assert_close,
    assert_same,
    both_forms,
    compilations,
    raises,
    random_tree,
)

VALUES = np.float32(np.random.default_rng(0).normal(size=40))


def history(average, values):
    def step(average, x):
        average = average.update({"x": x})
        return average, average.value["x"]

    return lax.scan(step, average, values)[1]


@pytest.mark.parametrize(
    ("decay", "debias"), [(0.9, True), (0.9999, True), (0.9, False), (0.0, True), (None, True)]
)
def test_the_average_is_the_weighted_mean(decay, debias):
    expected = []
    for t in range(1, 41):
        weights = (1 if decay is None else decay) ** np.arange(t)[::-1]
        expected.append(weights @ VALUES[:t] * (1 / weights.sum() if debias else 1 - decay))
    np.testing.assert_allclose(
        history(pt.MovingAverage.of({"x": np.nan}, decay, debias=debias), VALUES),
        expected,
        atol=1e-6,
    )


def test_a_constant_stays_exact():
    values = np.full(2000, 0.7, np.float32)
    np.testing.assert_array_equal(history(pt.MovingAverage.of({"x": 0.0}, 0.9999), values), values)


@both_forms
def test_it_is_float32_and_copies_what_it_does_not_average(form):
    def tree(x):
        return form({"a": jnp.bfloat16(x), "b": jnp.bfloat16(x), "n": x, "key": jax.random.key(x)})

    average = pt.MovingAverage.of(tree(1), 0.75, debias=False, where=["a", "n"]).update(tree(8))
    assert type(average.value) is type(tree(1))
    assert_same(average.value, {"a": 2.0, "b": 8.0, "n": np.int32(8), "key": jax.random.key(8)})


@both_forms
def test_an_update_compiles_once_and_can_donate(form):
    tree = form(random_tree(w=(3, 17), b=(17,)))
    average = pt.MovingAverage.of(tree, 0.5)
    before = addresses(average.value)
    with compilations() as seen:
        for _ in range(3):
            average = average.update(tree, donate=True)
    assert (len(seen), average.count, addresses(average.value)) == (1, 3, before)
    assert_close(average.value, tree)


def test_bad_input_raises():
    with raises(ValueError, "[0, 1)"):
        pt.MovingAverage.of({"x": 0.0}, 1.0)
    with raises(ValueError, "x", "average (), tree (2,)"):
        pt.MovingAverage.of({"x": 0.0}, 0.9).update({"x": jnp.ones(2)})
