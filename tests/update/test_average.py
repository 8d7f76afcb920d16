import operator
import pickle
from dataclasses import dataclass
from functools import partial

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

pytestmark = [pytest.mark.core, pytest.mark.optimized]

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
@pytest.mark.one_device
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


def warm_up(n):
    return (1 + n) / (10 + n)


@pytest.mark.parametrize("debias", [True, False])
def test_a_decay_may_be_a_function_of_the_updates_so_far(debias):
    decays, expected = warm_up(np.arange(40)), []
    for t in range(1, 41):
        weights = np.array([(1 - decays[i]) * decays[i + 1 : t].prod() for i in range(t)])
        expected.append(weights @ VALUES[:t] / (weights.sum() if debias else 1))
    average = pt.MovingAverage.of({"x": np.nan}, warm_up, debias=debias)
    np.testing.assert_allclose(history(average, VALUES), expected, atol=1e-6)


def test_a_decay_of_1_takes_nothing_in():
    average = pt.MovingAverage.of({"x": 7.0}, lambda n: jnp.where(n < 2, 1, 0.5))
    found = history(average, np.float32([1, 2, 3, 6]))
    np.testing.assert_allclose(found, [7, 7, 3, (0.5 * 3 + 6) / 1.5], rtol=1e-6)


def test_only_a_function_adds_a_weight_and_it_travels_with_the_average(tmp_path):
    assert list(pt.Params.from_tree(pt.MovingAverage.of({"x": 0.0}, 0.5))) == ["count", "value/x"]
    placement = pt.sharding.Placement(jax.devices())
    start = pt.MovingAverage.of({"x": 0.0}, warm_up, placement=placement)
    average = start.update({"x": 1.0})
    with compilations() as seen:
        average = average.update({"x": 2.0})
    assert (seen, isinstance(average, pt.MovingAverage)) == ([], True)
    assert average.weight.sharding == average.count.sharding == start.weight.sharding
    pt.save(file := tmp_path / "average.safetensors", average)
    assert pt.load(file)["weight"] == pytest.approx(1 / 10 * 2 / 11)
    assert_same(pt.load(file, like=start).update({"x": 3.0}), average.update({"x": 3.0}))
    pickled = pickle.dumps(pt.MovingAverage.of({"x": 0.0}, partial(operator.mul, 0.5)))
    assert b"_update.average" not in pickled
    assert pickle.loads(pickled).update({"x": 3.0}).value["x"] == 3


def test_a_function_that_cannot_be_a_decay_raises():
    @dataclass
    class Unhashable:
        __call__ = staticmethod(warm_up)

    for decay, phrase in (
        (lambda n: min(0.99, warm_up(n)), "jnp.minimum"),
        (lambda n: jnp.ones(2), "one real number"),
        (Unhashable(), "lambda n"),
    ):
        with raises(TypeError, phrase):
            pt.MovingAverage.of({"x": 0.0}, decay)


@pytest.mark.parametrize("decay", [None, 0.9, warm_up])
def test_a_python_int_is_copied_as_it_is_under_jit(decay):
    average = pt.MovingAverage.of({"n": 0, "w": 0.0}, decay)
    new = {"n": 5, "w": 2.0}
    assert average.update(new).value["n"] == 5
    assert jax.jit(lambda average, new: average.update(new))(average, new).value["n"] == 5


def test_a_python_number_that_jit_makes_an_array_does_not_shift_the_selection():
    trees = [{"n": 3, "v": jnp.ones(2), "w": jnp.full(2, x)} for x in (1.0, 3.0)]
    update = jax.jit(lambda average, tree: average.update(tree))
    average = update(update(pt.MovingAverage.of(trees[0], None), trees[0]), trees[1])
    assert (average.value["n"], average.value["w"].tolist()) == (3, [2, 2])
    with raises(ValueError, "where= chose among 2 leaves", "Python numbers"):
        update(pt.MovingAverage.of(trees[0], None, where="w"), trees[1])
