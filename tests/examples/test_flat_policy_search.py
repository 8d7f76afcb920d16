import re

import flat_policy_search as search
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def params():
    like = pt.init(search.policy, jax.random.key(0), jnp.zeros(4))
    return pt.unravel(np.random.default_rng(0).normal(size=len(pt.ravel(like))) / 2, like)


@pytest.mark.parametrize("method", ["cem", "npg"])
def test_a_short_search_balances_the_pole_within_the_bounds(method, capsys):
    search.main(["--method", method, "--iterations", "20", "--population", "32"])
    bounds, last = capsys.readouterr().out.splitlines()
    before, after = map(float, re.findall(r"\d+\.\d+", bounds))
    assert before > 0 or method == "npg"  # Its small steps need not reach a bound.
    assert after == 0
    assert float(re.fullmatch(r"mean return: (\S+)", last)[1]) > 200


def test_a_natural_step_ends_within_the_bounds(params):
    outside = params.set({"gain": jnp.array([-3.0, 0.5, 0.5, 4.0])})
    moved, report = jax.jit(search.npg_step)(jax.random.key(0), outside)
    assert report["excess"]["gain"] > 1
    assert moved["gain"][::3].tolist() == [0, 1]


def test_the_fisher_product_is_that_of_the_explicit_matrix(params):
    rng = np.random.default_rng(1)
    obs, weights = rng.normal(size=(5, 4)) / search.env.obs_scale, rng.random(5)

    def log_probs(params):
        return pt.apply(search.policy, params, obs)

    # The definition: the expected outer product of the score, here from per-leaf Jacobians.
    leaves = jax.jit(jax.jacobian(log_probs))(params).values()
    scores = np.concatenate([np.reshape(x, (5, 2, -1)) for x in leaves], -1)
    matrix = np.einsum("n,na,nai,naj->ij", weights, np.exp(log_probs(params)), scores, scores)
    v = rng.normal(size=len(matrix)).astype(np.float32)
    product = jax.jit(lambda v: search.fisher_product(params, obs, weights)(v))(v)
    np.testing.assert_allclose(product, matrix @ v, atol=1e-5)


def test_advantages_leave_out_the_steps_after_a_fall():
    live = np.array([[1, 1], [1, 0], [0, 0]], bool)
    # The returns at the start are 1.99 and 1. After that no episode has a rival.
    expected = [[0.495, -0.495], [0, 0], [0, 0]]
    np.testing.assert_allclose(search.advantages(jnp.ones((3, 2)), live), expected, atol=1e-6)


def test_only_the_first_episode_counts():
    steps, live = search.play(jax.random.key(0), lambda _, obs: jnp.zeros(len(obs), int))
    assert steps.terminated.sum(0).min() > 1
    np.testing.assert_array_equal(live, np.arange(500)[:, None] <= steps.terminated.argmax(0))
