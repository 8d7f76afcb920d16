"""Classic control tasks in JAX, and their scoring on gymnasium's real environments.

`reset` and `step` are for one environment. Use `jax.vmap`, or `rollout`, for many.
"""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import paramtree as pt


class EnvState(NamedTuple):
    physics: jax.Array
    time: jax.Array


class Transition(NamedTuple):
    obs: jax.Array
    action: jax.Array
    reward: jax.Array
    next_obs: jax.Array  # What the action led to, also where the episode ended there.
    terminated: jax.Array
    truncated: jax.Array


class Env:
    name: str
    max_steps: int

    def reset(self, key: jax.Array) -> EnvState:
        return EnvState(self.start(key), jnp.int32(0))

    def step(
        self, key: jax.Array, state: EnvState, action: jax.Array
    ) -> tuple[EnvState, Transition]:
        """One step, and a reset with `key` where the episode ends."""
        physics, reward, terminated = self.move(state.physics, action)
        moved = EnvState(physics, state.time + 1)
        truncated = moved.time >= self.max_steps
        ended = terminated | truncated
        after = pt.copy(moved, source=self.reset(key), when=ended)
        obs, next_obs = self.observe(state), self.observe(moved)
        return after, Transition(obs, action, reward, next_obs, terminated, truncated)

    def rollout(
        self,
        key: jax.Array,
        states: EnvState,
        policy: Callable[[jax.Array, jax.Array], jax.Array],
        steps: int,
    ) -> tuple[EnvState, Transition]:
        """Steps a batch of environments with `policy(key, obs)`. Transitions have time first."""

        def advance(states, key):
            action_key, step_key = jax.random.split(key)
            action = policy(action_key, jax.vmap(self.observe)(states))
            return jax.vmap(self.step)(jax.random.split(step_key, len(action)), states, action)

        return jax.lax.scan(advance, states, jax.random.split(key, steps))

    def evaluate(
        self, policy: Callable[[np.ndarray], jax.Array], seed: int, episodes: int = 50
    ) -> float:
        """The mean return on gymnasium's environment. `policy` takes a batch of observations."""
        envs = gymnasium.make_vec(self.name, episodes, vectorization_mode="sync")
        obs, _ = envs.reset(seed=seed)
        returns, running = np.zeros(episodes), np.ones(episodes, bool)
        while running.any():
            obs, reward, terminated, truncated, _ = envs.step(np.asarray(policy(obs)))
            returns += reward * running
            running &= ~(terminated | truncated)
        envs.close()
        return float(returns.mean())


class CartPole(Env):
    """Balance a pole on a cart by pushing left (0) or right (1)."""

    name, max_steps = "CartPole-v1", 500
    # Brings the position and the angle to the range of the two velocities.
    obs_scale = np.array([2 / 2.4, 1, 2 / 0.21, 1], np.float32)

    def start(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def observe(self, state: EnvState) -> jax.Array:
        return state.physics

    def move(self, physics: jax.Array, action: jax.Array) -> tuple[jax.Array, ...]:
        gravity, pole_mass, total_mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
        _, speed, angle, spin = physics
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (
            jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin
        ) / total_mass
        turn = (gravity * sin - cos * push) / (
            half_length * (4 / 3 - pole_mass * cos**2 / total_mass)
        )
        slide = push - pole_mass * half_length * turn * cos / total_mass
        physics = physics + dt * jnp.stack([speed, slide, spin, turn])
        fallen = (jnp.abs(physics[0]) > 2.4) | (jnp.abs(physics[2]) > np.radians(12))
        return physics, jnp.float32(1), fallen


class Pendulum(Env):
    """Swing a pendulum upright and hold it there, with a torque of shape (1,)."""

    name, max_steps = "Pendulum-v1", 200
    max_torque = 2.0
    # Brings the angular velocity near the range of the cosine and the sine.
    obs_scale = np.array([1, 1, 1 / 4], np.float32)

    def start(self, key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([np.pi, 1])

    def observe(self, state: EnvState) -> jax.Array:
        angle, spin = state.physics
        return jnp.stack([jnp.cos(angle), jnp.sin(angle), spin])

    def move(self, physics: jax.Array, action: jax.Array) -> tuple[jax.Array, ...]:
        gravity, max_spin, dt = 10.0, 8.0, 0.05
        angle, spin = physics
        torque = jnp.clip(action[0], -self.max_torque, self.max_torque)
        from_upright = (angle + np.pi) % (2 * np.pi) - np.pi
        cost = from_upright**2 + 0.1 * spin**2 + 0.001 * torque**2
        # A rod of unit mass and length has a moment of inertia of 1/3 about its end.
        turn = 3 * (gravity / 2 * jnp.sin(angle) + torque)
        spin = jnp.clip(spin + dt * turn, -max_spin, max_spin)
        return jnp.stack([angle + dt * spin, spin]), -cost, jnp.bool_(False)
