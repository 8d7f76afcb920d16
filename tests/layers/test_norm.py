import jax
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import assert_close, both_forms, raises, reference

pytestmark = pytest.mark.core

KEY, CHAINER = jax.random.key(0), reference("chainer_batch_norm")


def replay(params, mode, inputs, steps):
    for x, expected in zip(inputs, steps, strict=True):
        result = pt.run(pt.layers.batch_norm, params, np.float32(x), mode=mode, eps=CHAINER["eps"])
        params = params.set(result.state)
        np.testing.assert_allclose(result.out, expected["y"], atol=2e-6)
        assert_close(
            result.state,
            {
                "mean": np.array(expected["avg_mean"]),
                "var": np.array(expected["avg_var"]),
                "count": np.int32(expected["N"]),
            },
        )
    return params


@both_forms
def test_batch_norm_gives_the_recorded_numbers_of_chainer(form):
    fresh = pt.init(pt.layers.batch_norm, KEY, np.ones((4, 3)), mode="eval")
    fresh = form(
        fresh.set({"scale": np.array(CHAINER["gamma"]), "offset": np.array(CHAINER["beta"])})
    )
    inputs, single = CHAINER["inputs"], CHAINER["train_single_row"]
    trained = replay(fresh, "train", inputs, CHAINER["train"])
    replay(trained, "eval", inputs, CHAINER["eval_after_train"])
    tuned = replay(fresh, "finetune", inputs, CHAINER["finetune_fresh"])
    replay(tuned.set({"count": 0}), "finetune", inputs, CHAINER["finetune_fresh"])
    replay(fresh, "train", [single["x"]], single["steps"])


def standardize(x, axes):
    x = np.float64(x)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


X = np.float32(np.random.default_rng(0).normal(size=(4, 3, 5, 2)))


def run(layer, x, **kw):
    params = pt.init(layer, KEY, x, **kw)
    return params, pt.run(layer, params, x, **kw)


def test_a_large_mean_does_no_harm():
    x = X + np.float32(3000)
    np.testing.assert_allclose(
        run(pt.layers.batch_norm, x, mode="train", axis=1)[1].out,
        standardize(x, (0, 2, 3)),
        atol=2e-3,
    )


def test_scale_and_offset_are_learned_absent_or_supplied():
    params, result = run(
        pt.layers.layer_norm, X, axis=(1, -1), scale=np.full((3, 2), 2.0), offset=False
    )
    assert not params
    np.testing.assert_allclose(result.out, 2 * standardize(X, (1, 3)), atol=1e-5)
    params, _ = run(pt.layers.batch_norm, X, mode="train")
    assert list(params.select(pt.tagged("regularizable"))) == ["scale"]
    assert list(params.select(pt.tagged("state"))) == ["count", "mean", "var"]


def test_instance_norm_with_and_without_running_statistics():
    params, result = run(pt.layers.instance_norm, X)
    assert list(params) == ["offset", "scale"]
    np.testing.assert_allclose(result.out, standardize(X, (1, 2)), atol=1e-5)
    params, result = run(pt.layers.instance_norm, X, mode="train", decay=0.5)
    mean, var = 0.5 * X.mean((0, 1, 2)), 0.5 + 0.5 * X.var((1, 2), ddof=1).mean(0)
    np.testing.assert_allclose(result.out, standardize(X, (1, 2)), atol=1e-5)
    evaluated = pt.apply(pt.layers.instance_norm, params.set(result.state), X, mode="eval")
    np.testing.assert_allclose(evaluated, (X - mean) / np.sqrt(var + 1e-5), atol=1e-5)


@pytest.mark.parametrize(
    ("kw", "phrase"),
    [
        ({"mode": "test"}, "'eval'"),
        ({"axis": 4}, "no axis"),
        ({"scale": np.ones(1)}, "(2,)"),
        ({"decay": 9}, "decay"),
    ],
)
def test_bad_arguments_name_the_scope(kw, phrase):
    with raises(ValueError, "'bn'", phrase):
        pt.specs(lambda s: pt.layers.batch_norm(s / "bn", X, **{"mode": "train"} | kw))
