import re

import digits
import jax
import numpy as np
import pytest

import paramtree as pt

pytestmark = pytest.mark.optimized


def test_a_short_run_reads_most_digits_and_probes_every_layer(capsys):
    digits.main(["--epochs", "2"])
    out = capsys.readouterr().out
    assert float(re.fullmatch(r"accuracy: (\S+)", out.splitlines()[-1])[1]) > 0.85
    norms = dict(re.findall(r"(\w+)/out +(\S+)", out))
    assert list(norms) == ["block1", "block2", "block3", "head"]
    assert all(0 < float(norm) < np.inf for norm in norms.values())


def test_finetuning_takes_the_mean_over_batches_and_leaves_the_weights():
    shades = [0.2, 0.5, 1.1]
    start = params = pt.init(digits.network, jax.random.key(0), np.ones((1, 8, 8, 1)), "eval")
    for shade in shades:
        params = digits.finetune(params, np.full((2, 8, 8, 1), shade, np.float32))
    # With zero padding, an outer tap of the 3x3 window sees the image at 7 of 8 positions.
    seen = np.array([7 / 8, 1, 7 / 8])
    mean = np.mean(shades) * np.einsum("i,j,ijcf->f", seen, seen, start["block1/conv/w"])
    np.testing.assert_allclose(params["block1/norm/mean"], mean, atol=1e-5)
    assert params.drop(pt.tagged("state")) == start.drop(pt.tagged("state"))
