import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recurrent_ppo as ppo

import paramtree as pt

pytestmark = pytest.mark.optimized


def test_it_learns_what_takes_memory_and_shows_the_gradient_norm(capsys):
    ppo.main(["--seed", "1", "--updates", "30"])
    printed = capsys.readouterr()
    assert "grad_norm=" in printed.err
    # Without the cell, a whole run stays below 60.
    assert float(printed.out.removeprefix("mean return: ")) > 100


@pytest.mark.parametrize("memory", [True, False])
def test_the_agent_sees_no_velocity_and_remembers_only_with_its_cell(memory):
    obs, h = jnp.ones((1, 4)), jnp.zeros((1, ppo.SIZE))
    specs = pt.specs(ppo.agent, obs, h, memory)
    params = {path: np.full(spec.shape, 0.01, spec.dtype) for path, spec in specs.items()}
    value = jax.jit(lambda obs, h: pt.apply(ppo.agent, params, obs, h, memory)[2])
    assert value(obs * np.array([1, 5, 1, -5]), h) == value(obs, h) != value(-obs, h)
    assert (value(obs, h + 1) != value(obs, h)) == memory
