from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import paramtree as pt
from paramtree.layers import running_norm
from tests.helpers import assert_close, assert_same, both_axis_types, make_mesh, named, raises

pytestmark = [pytest.mark.core, pytest.mark.optimized]

KEY = jax.random.key(0)
LEARN = partial(running_norm, update=True)


def rows(*shape, mean=0.0, spread=1.0):
    return np.random.default_rng(0).normal(mean, spread, shape).astype(np.float32)


def first(x):
    return pt.init(LEARN, KEY, x)


@jax.jit
def feed(params, batches):
    def one(params, x):
        result = pt.run(LEARN, params, x)
        return params.set(result.state), result.out

    return lax.scan(one, params, batches)


def fine(params, name):
    return np.float64(params[name]) + np.float64(params[f"{name}_residual"])


@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1e4, 1), (-3, 1e-3), (1e15, 1e14)])
def test_every_output_is_that_of_numpy_in_float64(mean, spread):
    batches = rows(300, 2, 4, 3, mean=mean, spread=spread)
    params, outputs = feed(first(batches[0]), batches)
    exact = np.float64(batches)
    for n, output in enumerate(outputs):
        seen = exact[: n + 1].reshape(-1, 3)
        expected = (exact[n] - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8)
        np.testing.assert_allclose(output, expected, atol=2e-6)
    assert params["count"] == 2400
    np.testing.assert_allclose(fine(params, "mean"), seen.mean(0), rtol=0, atol=1e-7 * spread)
    np.testing.assert_allclose(params["var"], seen.var(0), rtol=3e-7)


def test_single_rows_still_count_after_two_to_the_32():
    old, batches = 2.0**32, rows(5000, 3, mean=60, spread=30)
    params = first(batches[0]).set({"count": old, "mean": np.ones(3), "var": np.full(3, 4.0)})
    params, _ = feed(params, batches)
    exact, count = np.float64(batches), old + 5000
    mean = (old * 1 + exact.sum(0)) / count
    var = (old * (4 + 1**2) + (exact**2).sum(0)) / count - mean**2
    assert fine(params, "count") == count
    np.testing.assert_allclose(fine(params, "mean") - 1, mean - 1, rtol=1e-4)
    np.testing.assert_allclose(fine(params, "var") - 4, var - 4, rtol=1e-4)


def test_a_count_of_zero_starts_over_whatever_the_other_leaves_hold():
    x = rows(1, 6, 3)
    stale = first(x[0]).set({"count_residual": 200.0, "mean": np.full(3, np.nan)})
    assert_same(feed(stale, x), feed(first(x[0]), x))


def test_without_an_update_it_reads_only_and_passes_a_plain_gradient():
    x = np.int32([[5, -100], [0, 100]])
    params = first(x).set({"count": 9.0, "mean": np.ones(2), "var": np.full(2, 3.0)})
    y = pt.apply(running_norm, params, x, update=False, eps=1.0, clip=10.0)
    assert (y.dtype, y.tolist()) == (jnp.float32, [[2, -10], [-0.5, 10]])
    flagged = jax.jit(lambda x, update: pt.run(running_norm, params, x, update=update).state)
    assert flagged(x * np.nan, False) == params == pt.run(LEARN, params, x[:0]).state
    assert flagged(x * 1.0, True)["count"] == 11
    slope = jax.jit(jax.grad(lambda x: pt.run(LEARN, params, x).out.sum()))(x * 1.0)
    np.testing.assert_allclose(slope[0], flagged(x * 1.0, True)["var"] ** -0.5, rtol=1e-6)


@both_axis_types
def test_the_rows_of_all_devices_and_of_a_named_axis_count(mesh):
    x = rows(16, 3, mean=5)
    params = first(x)
    expected = {"count": 16.0, "mean": x.mean(0), "var": x.var(0)}

    def state(x, **kw):
        return pt.run(LEARN, params, x, **kw).state.select(list(expected))

    assert_close(jax.jit(state)(jax.device_put(x, named(mesh, "data"))), expected)
    specs = {"in_specs": PartitionSpec("data"), "out_specs": PartitionSpec()}
    mapped = jax.shard_map(partial(state, axis_name="data"), mesh=make_mesh((8,)), **specs)
    assert_close(jax.jit(mapped)(x), expected)


@pytest.mark.parametrize(
    ("x", "options", "phrase"),
    [
        (1.0, {}, "x[..., None]"),
        (np.ones(2, np.complex64), {}, "complex"),
        (np.ones(2), {"update": "eval"}, "update is one bool, not 'eval'"),
        (np.ones(2), {"update": np.ones(2, bool)}, "update is one bool"),
        (np.ones(2), {"clip": 0}, "clip must be above 0"),
    ],
)
def test_misuse_raises(x, options, phrase):
    with raises(ValueError, "running_norm at 'obs'", phrase):
        pt.specs(lambda s: LEARN(s / "obs", x, **options))
