"""PPO with a GRU, on CartPole with both velocities hidden.

One observation does not tell a falling pole from a rising one, so the policy has to remember.
"""

import argparse
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from envs import CartPole
from ppo_cartpole import CLIP, advantages, chosen
from tqdm import tqdm

import paramtree as pt

ENVS, HORIZON, SIZE = 64, 32, 64
MINIBATCHES, EPOCHS = 4, 4  # A minibatch holds whole sequences.
RATE, VALUE_COEF, ENTROPY_COEF = 1e-3, 0.5, 0.003
REWARD_SCALE = 0.05  # The policy and the value share the cell, so neither loss may drown the other.
env = CartPole()


class Batch(NamedTuple):
    """Sequences. All but `start` have time on the first axis, and the environment on the second."""

    start: jax.Array  # The cell's state before the first step.
    obs: jax.Array  # As the policy saw it, normalized.
    ended: jax.Array
    action: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    target: jax.Array


def sense(s: pt.Scope, obs: jax.Array, update: bool) -> jax.Array:
    """The position and the angle, without their velocities, scaled by what was seen so far."""
    return pt.layers.running_norm(s / "obs", obs[..., ::2], update=update, clip=10.0)


def think(s: pt.Scope, obs: jax.Array, h: jax.Array, memory: bool) -> tuple[jax.Array, ...]:
    """The next state of the cell, the log-probabilities of the actions, and the value."""
    x = jnp.tanh(pt.layers.dense(s / "embed", obs, SIZE))
    if memory:
        x = h = pt.layers.gru(s / "gru", x, h)

    def head(s, features, gain):
        hidden = jnp.tanh(pt.layers.dense(s / "fc", x, SIZE))
        return pt.layers.dense(s / "out", hidden, features, w_init=pt.initializers.orthogonal(gain))

    return h, jax.nn.log_softmax(head(s / "policy", 2, 0.01)), head(s / "value", 1, 1.0)[..., 0]


def agent(s: pt.Scope, obs: jax.Array, h: jax.Array, memory: bool) -> tuple[jax.Array, ...]:
    return think(s, sense(s, obs, update=False), h, memory)


def forget(h: jax.Array, ended: jax.Array) -> jax.Array:
    return jnp.where(ended[:, None], 0, h)


def ppo_loss(s: pt.Scope, batch: Batch, memory: bool) -> jax.Array:
    def replay(h, step):
        obs, ended = step
        h, *outputs = think(s, obs, h, memory)
        return forget(h, ended), outputs

    _, (log_probs, values) = jax.lax.scan(replay, batch.start, (batch.obs, batch.ended))
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    ratio = jnp.exp(chosen(log_probs, batch.action) - batch.log_prob)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    return -gain + VALUE_COEF * jnp.mean((values - batch.target) ** 2) - ENTROPY_COEF * entropy


def collect(params: pt.Params, envs, start: jax.Array, key: jax.Array, memory: bool):
    """The parameters with new statistics, the environments, the cell's state, and a batch."""

    def advance(carry, key):
        params, envs, h = carry
        action_key, step_key = jax.random.split(key)
        sensed = pt.run(sense, params, jax.vmap(env.observe)(envs), update=True)
        params = params.set(sensed.state)
        h, log_probs, value = pt.apply(think, params, sensed.out, h, memory)
        action = jax.random.categorical(action_key, log_probs)
        envs, step = jax.vmap(env.step)(jax.random.split(step_key, ENVS), envs, action)
        *_, next_value = pt.apply(agent, params, step.next_obs, h, memory)
        step = step._replace(obs=sensed.out, reward=REWARD_SCALE * step.reward)
        h = forget(h, step.terminated | step.truncated)
        return (params, envs, h), (step, chosen(log_probs, action), value, next_value)

    carry, seen = jax.lax.scan(advance, (params, envs, start), jax.random.split(key, HORIZON))
    steps, log_prob, values, next_values = seen
    advantage, ended = advantages(steps, values, next_values), steps.terminated | steps.truncated
    batch = Batch(start, steps.obs, ended, steps.action, log_prob, advantage, values + advantage)
    return *carry, batch


def evaluate(params: pt.Params, seed: int, memory: bool, episodes: int = 50) -> float:
    act, h = jax.jit(partial(pt.apply, agent, memory=memory)), jnp.zeros((episodes, SIZE))

    def greedy(obs):
        nonlocal h
        h, log_probs, _ = act(params, obs, h)
        return log_probs.argmax(-1)

    return env.evaluate(greedy, seed, episodes)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument(
        "--no-memory", dest="memory", action="store_false", help="leave the cell out, and fail"
    )
    args = parser.parse_args(argv)
    if args.updates < 1:
        parser.error("--updates must be 1 or more")

    rate = optax.linear_schedule(RATE, 0.0, args.updates * EPOCHS * MINIBATCHES)
    opt = pt.Optimizer(pt.optim.adam(rate, eps=1e-5), clip_norm=0.5)
    learn = opt.minimize(ppo_loss, metrics=True)

    @jax.jit
    def update(state, envs, h, key):
        key, rollout_key, shuffle_key = jax.random.split(key, 3)
        params, envs, h, batch = collect(state.params, envs, h, rollout_key, args.memory)

        def descend(state, rows):
            part = Batch(batch.start[rows], *(x[:, rows] for x in batch[1:]))
            state, result = learn(state, part, args.memory)
            return state, result.metrics["grad_norm"]

        epochs = jnp.tile(jnp.arange(ENVS), (EPOCHS, 1))
        order = jax.random.permutation(shuffle_key, epochs, axis=1, independent=True)
        minibatches = order.reshape(EPOCHS * MINIBATCHES, -1)
        state, norms = jax.lax.scan(descend, state.replace(params=params), minibatches)
        return state, envs, h, key, {"grad_norm": norms.mean(), "episode_step": envs.time.mean()}

    key, init_key, reset_key = jax.random.split(jax.random.key(args.seed), 3)
    envs, h = jax.vmap(env.reset)(jax.random.split(reset_key, ENVS)), jnp.zeros((ENVS, SIZE))
    state = opt.init(pt.init(agent, init_key, envs.physics, h, args.memory))
    for _ in (bar := tqdm(range(args.updates), desc="Recurrent PPO")):
        state, envs, h, key, shown = update(state, envs, h, key)
        bar.set_postfix({name: f"{x:.3g}" for name, x in shown.items()}, refresh=False)
    print(f"mean return: {evaluate(state.params, args.seed, args.memory):.1f}")


if __name__ == "__main__":
    main()
