import signal
import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import pytest
import sac_pendulum as sac
from envs import Transition

import paramtree as pt
from tests.helpers import ROOT, assert_close, assert_same

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def agent():
    return sac.new_agent(jax.random.key(0))


@pytest.fixture(scope="module")
def batch():
    rng = np.random.default_rng(0)
    obs, next_obs = rng.normal(size=(2, 16, 3))
    never = np.zeros(16, bool)
    return Transition(obs, rng.uniform(-2, 2, (16, 1)), -rng.random(16), next_obs, never, never)


def test_a_short_run_swings_the_pendulum_up(capsys):
    sac.main(["--rounds", "20"])
    label, score = capsys.readouterr().out.splitlines()[-1].split(": ")
    assert label == "mean return"
    assert float(score) > -600  # Random torques score about -1200.


def test_a_killed_run_prints_the_return_of_one_that_is_left_alone(tmp_path, capsys):
    flags, checkpoints = ["--rounds", "6", "--checkpoints"], pt.Checkpoints(tmp_path / "killed")
    command = [sys.executable, "examples/sac_pendulum.py", *flags, tmp_path / "killed"]
    with subprocess.Popen(command, cwd=ROOT) as learner:
        while learner.poll() is None and not checkpoints.steps:
            time.sleep(0.01)
        learner.kill()
    assert learner.returncode == -signal.SIGKILL
    done = checkpoints.steps[-1]
    for name in ("killed", "alone"):
        sac.main([*flags, str(tmp_path / name)])
    resumed, *results = capsys.readouterr().out.splitlines()
    assert (resumed, results[:2]) == (f"resumed after round {done}", results[2:])
    assert results[0].startswith(f"best round: {checkpoints.best}, return -")
    assert_same(pt.load(tmp_path / "killed"), pt.load(tmp_path / "alone"))
    with pytest.raises(SystemExit):
        sac.main([*flags, str(tmp_path / "killed"), "--seed", "1"])
    assert "'seed': 0" in capsys.readouterr().err


def test_a_reset_renews_the_last_layers_with_their_optimizer_state_and_targets(agent):
    key, old = jax.random.key(1), jax.jit(partial(jax.tree.map, lambda x: x + 1))(agent)
    new, after = sac.new_agent(key), sac.reset_heads(key, old)
    for found, kept, renewed in zip(after[:2], old, new, strict=False):
        assert_same(found, kept.set(renewed.select("*/head")))
    for part in ("actor", "critic"):
        expected = new.opt_states[part].rules[0], old.opt_states[part].rules[1]
        assert_same(after.opt_states[part].rules, expected)


def test_the_twins_are_two_different_networks(agent, batch):
    values = pt.apply(sac.critics, agent.params, batch.obs, batch.action)
    for twin, p in enumerate(pt.unstack(agent.params.scope("critic"))):
        x = np.hstack([batch.obs / [1, 1, 4], batch.action / 2])
        for name in ("fc1", "fc2"):
            x = np.maximum(x @ p[f"{name}/w"] + p[f"{name}/b"], 0)
        np.testing.assert_allclose(values[twin], (x @ p["head/w"] + p["head/b"])[:, 0], atol=1e-5)
    assert np.abs(values[0] - values[1]).max() > 0.01


def test_the_density_of_the_actions_integrates_to_one(agent):
    noise = np.linspace(-6, 6, 4001)[:, None]
    torque, log_prob = pt.apply(sac.actor, agent.params, np.array([0.6, 0.8, 1.0]), noise)
    assert np.trapezoid(np.exp(log_prob), torque[:, 0] / 2) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("part", ["critic", "actor", "temperature"])
def test_each_optimizer_moves_its_own_part_alone(agent, batch, part):
    noise = np.ones((16, 1))
    args = (batch, noise, agent.target) if part == "critic" else (batch.obs, noise)
    after = jax.jit(sac.descend, static_argnums=1)(agent, part, *args).params
    moved = {path for path in after if not np.array_equal(after[path], agent.params[path])}
    assert moved == {path for path in after if path.startswith(part)}


def test_an_update_moves_the_target_and_cools_a_policy_that_is_too_random(agent, batch):
    agent = agent._replace(target=pt.map(lambda x: x + 1, agent.target))
    after = jax.jit(sac.learn)(jax.random.key(1), agent, batch)
    expected = {path: 0.99 * x + 0.01 * after.params[path] for path, x in agent.target.items()}
    assert_close(after.target, expected)
    # Adam's first step is its learning rate.
    assert after.params["temperature/log"] == pytest.approx(-1e-3, rel=1e-3)
