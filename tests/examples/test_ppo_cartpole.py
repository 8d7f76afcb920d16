import jax
import numpy as np
import ppo_cartpole as ppo
import pytest
from envs import Transition

import paramtree as pt

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("devices", [[], ["--devices", "2"]], ids=["one device", "two"])
def test_each_seed_learns_and_the_mean_comes_last(capsys, devices):
    ppo.main(["--seed", "4", "--seeds", "2", "--updates", "4", "--value-clip", "10", *devices])
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert list(printed) == ["seed 4", "seed 5", "mean return"]
    *returns, mean = map(float, printed.values())
    assert min(returns) > 100
    assert mean == pytest.approx(np.mean(returns), abs=0.11)


def test_advantages_are_discounted_sums_of_td_errors_within_an_episode():
    rng = np.random.default_rng(0)
    reward, values, next_values = rng.normal(size=(3, 30, 2))
    terminated, truncated = rng.random((2, 30, 2)) < 0.15
    expected = np.zeros((30, 2))
    for start, e in np.ndindex(30, 2):
        for t in range(start, 30):
            future = 0 if terminated[t, e] else 0.99 * next_values[t, e]
            error = reward[t, e] + future - values[t, e]
            expected[start, e] += (0.99 * 0.95) ** (t - start) * error
            if terminated[t, e] or truncated[t, e]:
                break
    steps = Transition(None, None, reward, None, terminated, truncated)
    np.testing.assert_allclose(ppo.advantages(steps, values, next_values), expected, atol=1e-5)


@pytest.mark.parametrize(("value_clip", "value_loss"), [(None, 1.0), (0.5, (3.5**2 + 1) / 2)])
def test_the_loss_takes_the_worse_of_clipped_and_unclipped(value_clip, value_loss):
    # Zero weights give a uniform policy and a value of 0, so the ratios are 2 and 2/3.
    batch = ppo.Batch(
        obs=np.ones((2, 4)),
        action=np.array([0, 1]),
        log_prob=np.log([0.25, 0.75]),
        value=np.array([-3.0, 1.0]),
        advantage=np.array([1.0, 3.0]),
        target=np.array([1.0, 1.0]),
    )
    params = pt.map(lambda x: 0 * x, pt.init(ppo.ppo_loss, jax.random.key(0), batch, value_clip))
    total, _ = pt.apply(ppo.ppo_loss, params, batch, value_clip)
    assert total == pytest.approx(-(1.2 + 2) / 2 + value_loss - 0.01 * np.log(2), abs=1e-5)


def test_running_averages_start_at_zero_and_are_not_debiased():
    averages, series = ppo.new_averages(), np.linspace(1, 5, 50, dtype=np.float32)
    losses = ppo.fold(averages["losses"], dict.fromkeys(averages["losses"].value, series))
    value = ppo.fold(averages["value"], series)
    for actual, decay in [(value.value, 0.999), (losses.value["policy"], 0.99)]:
        expected = (1 - decay) * decay ** np.arange(50) @ series[::-1]
        assert actual == pytest.approx(expected, rel=1e-4)
