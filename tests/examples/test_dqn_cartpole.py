import re

import dqn_cartpole
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from envs import Transition

from tests.helpers import python

pytestmark = pytest.mark.optimized


def test_the_demo_solves_cartpole():
    last = python("examples/dqn_cartpole.py").stdout.splitlines()[-1]
    assert float(re.fullmatch(r"mean return: (\S+)", last)[1]) >= 475


def test_a_periodic_copy_learns_too(capsys):
    dqn_cartpole.main(["--hard-every", "50", "--iterations", "1500"])
    assert float(capsys.readouterr().out.split()[-1]) > 50


def test_returns_stop_at_the_end_of_an_episode_and_of_the_replay():
    time = jnp.tile(jnp.arange(20.0)[:, None], (1, dqn_cartpole.ENVS))
    replay = Transition(time, time, jnp.ones_like(time), time + 1, time == 2, time == 4)
    batch = jax.device_get(dqn_cartpole.sample(jax.random.key(0), replay, 12))
    steps = np.array([3, 2, 1, 2, 1, 5, 5, 5, 4, 3, 2, 1])[batch.obs.astype(int)]
    np.testing.assert_array_equal(batch.next_obs, batch.obs + steps)
    np.testing.assert_allclose(batch.reward, (1 - 0.99**steps) / 0.01, rtol=1e-5)
    np.testing.assert_allclose(batch.discount, 0.99**steps * (batch.obs > 2), rtol=1e-5)
