import jax
import jax.numpy as jnp
import numpy as np
import pbt_cartpole as pbt
import pytest

import paramtree as pt
from tests.helpers import assert_same

pytestmark = pytest.mark.optimized


def test_a_short_run_learns_and_prints_its_rates(capsys):
    pbt.main(["--members", "4", "--generations", "3"])
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert list(printed) == ["rates", "mean return"]
    rates = list(map(float, printed["rates"].split()))
    assert (len(rates), min(rates) > pbt.LOWEST) == (4, True)
    assert float(printed["mean return"]) > 100  # Random pushes score about 22.


def test_the_weakest_takes_the_whole_state_of_the_strongest_and_perturbs_its_rate():
    def member(i):
        state = pbt.opt.tune(pbt.opt.init({"w": 0.0}), learning_rate=0.01 * (i + 1))
        return pbt.opt.step(state, {"w": i + 1.0})

    before = [member(i) for i in range(4)]
    scores = jnp.array([30.0, 10.0, 40.0, 20.0])
    after = pt.unstack(jax.jit(pbt.select)(jax.random.key(0), pt.stack(before), scores))
    rate = pbt.opt.hyperparams(after[1])["learning_rate"]
    assert np.isclose(rate, [0.015, 0.06]).any()
    before[1] = pbt.opt.tune(before[2], learning_rate=rate)
    assert_same(after, before)
