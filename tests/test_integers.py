"""No integer wraps or narrows in silence. Python's own integers give the expected values."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import both_forms, raises

pytestmark = pytest.mark.core

KEY, ZEROS = jax.random.key(0), pt.initializers.zeros()
DTYPES = [np.int8, np.uint8, np.int32, np.uint32]


def extremes(dtype):
    info = np.iinfo(dtype)
    return [info.min, info.min + 1, 0, 5, 100, info.max - 1, info.max]


@pytest.mark.parametrize("dtype", DTYPES)
def test_bounds_of_any_size(dtype):
    values = extremes(dtype)
    tree = pt.Params({"n": np.array(values, dtype), "w": 0.5})
    for low, high in [
        (0, 256),
        (-1, 2**32),
        (-(2**70), 2**70),
        (np.int64(-(2**40)), np.uint64(2**63 + 7)),
        (-math.inf, 16777217.5),
        (2.5, math.inf),
        (jnp.int8(-1), jnp.uint32(2**32 - 2)),
        (jnp.float32(-1e20), jnp.float32(2**31)),
        (np.full(7, -(2**33)), np.full(7, 2**32 + 3)),
    ]:
        ends = [np.ravel(np.asarray(end, object))[0] for end in (low, high)]
        least, most = math.ceil(max(ends[0], -(2**99))), math.floor(min(ends[1], 2**99))
        rules = {"n": (low, high)} if np.ndim(low) else {"**": (low, high)}
        found = pt.project(tree, rules)
        assert found["n"].tolist() == [min(max(x, least), most) for x in values], (low, high)
        assert found["w"] == max(0.5, ends[0])


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [(np.uint8, (300, None)), (np.int32, (0.2, 0.8)), (np.float16, (None, -1e5))],
)
def test_bounds_that_no_value_meets_raise(dtype, bound):
    with raises(ValueError, dtype.__name__, str(bound)):
        pt.project({"n": dtype(1)}, {"n": bound})


def test_a_bound_beyond_a_narrow_float_moves_inwards():
    found = pt.project({"w": jnp.array([jnp.inf, -jnp.inf], jnp.float16)}, {"w": (-1e6, 1e300)})
    assert found["w"].tolist() == [65504, -65504]


def test_violations_tell_large_integers_apart():
    tree = {"near": jnp.int32(2**30 + 1), "far": jnp.int8(-128)}
    assert pt.violations(tree, {"near": (0, 2**30), "far": (127, 127)}) == {"near": 1, "far": 255}


@pytest.mark.parametrize("dtype", DTYPES)
def test_boundaries_of_any_size(dtype):
    boundaries = [-(2**40), -1, 4.5, 127, 255, 300, 2**31 - 2, 3_000_000_000, 2**40]
    schedule = pt.optim.piecewise_constant(boundaries, range(10))
    schedule, steps = pickle.loads(pickle.dumps(schedule)), extremes(dtype)
    expected = [sum(step > edge for edge in boundaries) for step in steps]
    assert jax.jit(schedule)(np.array(steps, dtype)).tolist() == expected
    assert [schedule(step) for step in (*steps, 2**41)] == [*expected, 9]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("every", [np.uint8(100), 128, 300, 2**32 + 5])
def test_periods_of_any_size(dtype, every):
    def updated(step):
        trees = {"target": {"w": 0.0}, "source": {"w": 1.0}, "step": step, "every": every}
        return pt.copy(**trees)["w"], pt.polyak(**trees, tau=1.0)["w"]

    steps = [*extremes(dtype), 44]
    expected = [step % int(every) == 0 for step in steps]
    assert np.array(jax.vmap(updated)(np.array(steps, dtype))).tolist() == [expected] * 2
    assert [updated(3 * int(every) + n)[0] for n in (0, 1)] == [1, 0]


@both_forms
def test_a_batch_of_wide_integers_must_fit(form):
    def loss(s, batch, seed=0):
        return s.param("w", (), ZEROS) * batch["time"].mean()

    opt = pt.Optimizer(pt.optim.sgd(1.0))
    state, step = opt.init(form({"w": 0.0})), opt.minimize(loss)
    assert step(state, {"time": np.array([-1, 5])})[0].params["w"] == -2
    with raises(ValueError, "batch/time", "4294967301", "jax_enable_x64"):
        step(state, {"time": np.array([1, 2**32 + 5])})
    with raises(ValueError, "seed"):
        step(state, {"time": np.array([1, 5])}, seed=2**40)
    with raises(ValueError, "value"):
        opt.step(state, {"w": 1.0}, value=np.int64(2**40))
    with jax.enable_x64(True):
        assert step(state, {"time": np.array([2**33])})[0].params["w"] == -(2**33)


@pytest.mark.parametrize(
    "model",
    [
        lambda s, x: pt.layers.dense(s, x, 1),
        lambda s, x: pt.layers.conv(s, x, 1, 1),
        pt.layers.layer_norm,
        lambda s, x: pt.layers.dropout(KEY, x, 0.5),
        lambda s, x: (s.state("n", (1, 1, 1), ZEROS, dtype=jnp.int32), s.assign("n", x)),
        lambda s, x: pt.layers.layer_norm(s, jnp.ones(1), scale=x[0, 0]),
        lambda s, x: s.add_loss("n", x[0, 0, 0]),
        lambda s, x: pt.map(jnp.add, jnp.ones(x.shape, int), x),
        lambda s, x: pt.materialize({"n": pt.Spec(x.shape, int, lambda *_: x)}, KEY),
    ],
    ids=["dense", "conv", "norm", "dropout", "assign", "scale", "loss", "map", "initializer"],
)
def test_a_model_takes_wide_integers_only_if_they_fit(model):
    params = pt.init(model, KEY, np.ones((1, 1, 1), np.int64))
    with raises(ValueError, "4294967296"):
        pt.run(model, params, np.full((1, 1, 1), 2**32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_uniform_draws_from_the_whole_range_of_a_dtype(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max + 1
    for start in (low, high - 2):
        drawn = np.float64(pt.initializers.uniform(start, high)(KEY, (4000,), dtype))
        assert start <= drawn.min() < drawn.max() < high
        assert drawn.mean() == pytest.approx((start + high - 1) / 2, abs=(high - start) / 40)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_narrow_ids_reach_into_a_large_table(dtype):
    table = {"w": jnp.arange(300.0)[:, None]}
    look_up = jax.jit(lambda ids: pt.apply(pt.layers.embedding, table, ids, 300, 1))
    assert look_up(np.array([0, 127], dtype)).tolist() == [[0], [127]]


def test_the_count_of_batch_norm_stops_at_its_largest_value():
    x = jnp.ones((2, 1))
    params = pt.init(pt.layers.batch_norm, KEY, x, mode="train").set({"count": 2**31 - 1})
    assert pt.run(pt.layers.batch_norm, params, x, mode="finetune").state["count"] == 2**31 - 1


def test_set_refuses_a_host_value_that_overflows():
    params = pt.Params({"w": jnp.float16(0), "v": 0.0})
    assert params.set({"v": 2**70})["v"] == 2.0**70
    for value in (1e6, np.float32(1e6)):
        with raises(ValueError, "'w'", "float16"):
            params.set({"w": value})
