import re

import jax
import low_rank_evolution as example
import numpy as np
import pytest

import paramtree as pt

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("devices", [1, 2])
def test_a_short_search_balances_the_pole(devices, capsys):
    example.main(["--members", "256", "--generations", "20", "--devices", str(devices)])
    assert float(re.fullmatch(r"mean return: (\S+)\n", capsys.readouterr().out)[1]) > 400


def test_each_leaf_gets_noise_and_no_member_has_weights_of_its_own():
    params = pt.init(example.policy, jax.random.key(0), np.zeros(4))
    arguments = params, jax.random.key(1)
    gradient = jax.jit(example.gradient, static_argnums=2).lower(*arguments, 64).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 2 * 64 * params["fc2/w"].nbytes / 10
    grads, _ = gradient(*arguments)
    assert all(np.all(g) for g in grads.values())


def test_members_that_make_no_whole_pairs_are_refused(capsys):
    with pytest.raises(SystemExit):
        example.main(["--members", "6", "--devices", "2"])
    assert "multiple of twice --devices" in capsys.readouterr().err
