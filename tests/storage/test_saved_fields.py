"""The paths of optimizer states and of layers are part of the format. This run has them all."""

import operator
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import ROOT, assert_close

pytestmark = pytest.mark.core

FIXTURE = ROOT / "tests" / "data" / "run2"
X = np.float32([[1, 2], [4, -3], [0, 5]])
HALVING = partial(operator.pow, 0.5)
OPT = pt.Optimizer(
    {
        "gru": pt.optim.adamw(HALVING, resettable=True, tunable=True),
        "lstm/input": pt.optim.sgd(0.1, 0.5, tunable=True),
        "lstm/hidden": pt.optim.rmsprop(0.1, tunable=True),
    }
)


def loss(s, x):
    x, h = pt.layers.running_norm(s / "norm", x, update=True), jnp.ones((3, 1))
    h = pt.layers.gru(s / "gru", x, h)
    return jnp.mean(sum(pt.layers.lstm(s / "lstm", x, (h, h))) ** 2)


STEP = OPT.minimize(loss)


def start():
    params = pt.init(loss, jax.random.key(0), X)
    state = OPT.tune(OPT.init(params), "gru", b1=0.75)
    return {"state": state, "average": pt.MovingAverage.of(params.select("gru"), HALVING)}


def after(steps, run):
    for _ in range(steps):
        state, _ = STEP(run["state"], X)
        run = {"state": state, "average": run["average"].update(state.params.select("gru"))}
    return run


def test_the_paths_stay():
    cell = [f"{part}/{leaf}" for part in ("hidden", "input") for leaf in "bw"]
    expected = {
        "average": ["count", "weight", *(f"value/gru/{path}" for path in cell)],
        "state": ["step"],
        "state/params/gru": cell,
        "state/params/lstm": cell,
        "state/params/norm": [a + b for a in ("count", "mean", "var") for b in ("", "_residual")],
        "state/opt_state/rules/0": [
            *(f"hyperparams/{name}" for name in ("b1", "b2", "eps", "eps_root", "weight_decay")),
            "hyperparams/learning_rate",
            "hyperparams_states/learning_rate/count",
            *(f"inner_state/0/{name}/gru/{path}" for name in ("age", "mu", "nu") for path in cell),
        ],
        "state/opt_state/rules/1": [
            *(f"hyperparams/{name}" for name in ("learning_rate", "momentum")),
            *(f"inner_state/0/trace/lstm/input/{leaf}" for leaf in "bw"),
        ],
        "state/opt_state/rules/2": [
            *(f"hyperparams/{name}" for name in ("decay", "eps", "initial_scale", "learning_rate")),
            *(f"inner_state/0/nu/lstm/hidden/{leaf}" for leaf in "bw"),
        ],
    }
    paths = {f"{scope}/{path}" for scope, own in expected.items() for path in own}
    assert set(pt.Params.from_tree(start())) == paths
    assert set(pt.load(FIXTURE / "run.safetensors")) == paths


def opened(name):
    if name == "run.pickle":
        return pickle.loads((FIXTURE / name).read_bytes())
    return pt.load(FIXTURE / name, like=start())


@pytest.mark.parametrize("name", ["run.safetensors", "orbax", "run.pickle"])
def test_a_run_of_the_second_release_goes_on(name):
    run = opened(name)
    values, saved = OPT.hyperparams(run["state"], "gru"), pt.Params.from_tree(run)
    assert (values["b1"], values["learning_rate"], run["average"].weight) == (0.75, 0.25, 0.5)
    assert saved["state/opt_state/rules/0/inner_state/0/age/gru/input/b"].tolist() == [2] * 3
    assert saved["state/params/norm/mean"].tolist() == pytest.approx(X.mean(0))
    assert_close(after(1, run), after(3, start()), 1e-4)
