import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from envs import CartPole, EnvState, Pendulum


def test_a_cartpole_step_is_gymnasiums():
    rng, real, step = (
        np.random.default_rng(0),
        gymnasium.make("CartPole-v1"),
        jax.jit(CartPole().step),
    )
    ended = set()
    for physics in rng.uniform(-1, 1, (200, 4)) * [2.5, 2, 0.22, 2]:
        action = int(rng.integers(2))
        real.reset()
        real.unwrapped.state = physics
        obs, reward, terminated, _, _ = real.step(action)
        after, ours = step(jax.random.key(0), EnvState(jnp.asarray(physics), jnp.int32(7)), action)
        np.testing.assert_allclose(ours.next_obs, obs, atol=1e-5)
        assert (ours.reward, ours.terminated, after.time) == (
            reward,
            terminated,
            0 if terminated else 8,
        )
        ended.add(terminated)
    assert ended == {False, True}
    assert CartPole.max_steps == real.spec.max_episode_steps


def test_a_pendulum_step_is_gymnasiums():
    real, step = gymnasium.make("Pendulum-v1"), jax.jit(Pendulum().step)
    # These ranges pass a full turn, the top speed and the largest torque.
    for row in np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [10, 8, 3]:
        physics, action = row[:2], row[2:].astype(np.float32)
        real.reset()
        real.unwrapped.state = physics
        obs, reward, terminated, _, _ = real.step(action)
        _, ours = step(jax.random.key(0), EnvState(jnp.asarray(physics), jnp.int32(7)), action)
        np.testing.assert_allclose(ours.next_obs, obs, atol=1e-5)
        np.testing.assert_allclose(ours.reward, reward, atol=1e-4)
        assert ours.terminated == terminated
    assert Pendulum.max_steps == real.spec.max_episode_steps
    assert Pendulum.max_torque == real.action_space.high[0]


def test_pendulums_start_where_gymnasiums_do():
    real = gymnasium.make("Pendulum-v1").unwrapped
    theirs = []
    for seed in range(1000):
        real.reset(seed=seed)
        theirs.append(real.state)
    ours = jax.vmap(Pendulum().start)(jax.random.split(jax.random.key(0), 1000))
    np.testing.assert_allclose(ours.min(0), np.min(theirs, 0), atol=0.05)
    np.testing.assert_allclose(ours.max(0), np.max(theirs, 0), atol=0.05)


def test_a_rollout_follows_its_policy_and_resets_at_the_time_limit():
    env = Pendulum()
    states = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 3))
    states, steps = env.rollout(jax.random.key(1), states, lambda _, obs: obs[:, :1], 205)
    np.testing.assert_allclose(steps.action, steps.obs[..., :1], atol=1e-6)
    continues = np.isclose(steps.obs[1:], steps.next_obs[:-1], atol=1e-5).all(-1)
    np.testing.assert_array_equal(continues, ~steps.truncated[:-1])
    np.testing.assert_array_equal(np.nonzero(steps.truncated)[0], [199] * 3)
    np.testing.assert_array_equal(states.time, [5] * 3)
