"""Double DQN on CartPole, with packed parameters and a Polyak target."""

import argparse
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from envs import CartPole, Transition
from tqdm import tqdm

import paramtree as pt

ENVS, BATCH, N_STEP, GAMMA, TAU = 16, 64, 5, 0.99, 0.02
CHUNK = 250  # Iterations in one compiled call.
env = CartPole()


class Batch(NamedTuple):
    obs: jax.Array
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_obs: jax.Array


def qnet(s: pt.Scope, obs: jax.Array) -> jax.Array:
    h = jax.nn.relu(pt.layers.dense(s / "fc1", obs * env.obs_scale, 64))
    h = jax.nn.relu(pt.layers.dense(s / "fc2", h, 64))
    return pt.layers.dense(s / "head", h, 2)


def td_loss(s: pt.Scope, batch: Batch, target: pt.Packed) -> jax.Array:
    rows = jnp.arange(BATCH)
    best = qnet(s, batch.next_obs).argmax(-1)
    future = pt.apply(qnet, target, batch.next_obs)[rows, best]
    q = qnet(s, batch.obs)[rows, batch.action]
    return jnp.mean((q - batch.reward - batch.discount * future) ** 2)


def sample(key: jax.Array, replay: Transition, filled: jax.Array) -> Batch:
    """Returns over up to N_STEP steps. They stop at an episode's end and at the newest step."""
    time_key, env_key = jax.random.split(key)
    start = jax.random.randint(time_key, (BATCH,), 0, filled)
    which = jax.random.randint(env_key, (BATCH,), 0, ENVS)
    times = jnp.minimum(start[:, None] + jnp.arange(N_STEP), filled - 1)
    window = jax.tree.map(lambda x: x[times, which[:, None]], replay)
    stops = window.terminated | window.truncated | (times == filled - 1)
    last = stops.at[:, -1].set(True).argmax(1)
    weights = GAMMA ** jnp.arange(N_STEP) * (jnp.arange(N_STEP) <= last[:, None])
    end = jax.tree.map(lambda x: x[jnp.arange(BATCH), last], window)
    # Running out of time is no failure, so the value beyond a truncation still counts.
    discount = GAMMA ** (last + 1) * ~end.terminated
    reward = (weights * window.reward).sum(1)
    return Batch(window.obs[:, 0], window.action[:, 0], reward, discount, end.next_obs)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=10_000)
    parser.add_argument(
        "--hard-every", type=int, metavar="N", help="copy to the target every N updates instead"
    )
    args = parser.parse_args(argv)
    if args.iterations < 1 or (args.hard_every is not None and args.hard_every < 1):
        parser.error("--iterations and --hard-every must be 1 or more")
    init_key, reset_key, train_key = jax.random.split(jax.random.key(args.seed), 3)

    params = pt.pack(pt.init(qnet, init_key, jnp.zeros(4)))
    target = pt.clone(params)
    opt = pt.Optimizer(
        pt.optim.adam(optax.linear_schedule(2e-3, 0.0, args.iterations)), clip_norm=10.0
    )
    state, learn = opt.init(params), opt.minimize(td_loss)
    epsilon = optax.linear_schedule(1.0, 0.05, max(args.iterations // 5, 1))

    def act(key, params, envs, t):
        explore_key, action_key, step_key = jax.random.split(key, 3)
        greedy = pt.apply(qnet, params, jax.vmap(env.observe)(envs)).argmax(-1)
        explore = jax.random.bernoulli(explore_key, epsilon(t), (ENVS,))
        action = jnp.where(explore, jax.random.randint(action_key, (ENVS,), 0, 2), greedy)
        return jax.vmap(env.step)(jax.random.split(step_key, ENVS), envs, action)

    def iterate(t, carry):
        state, target, envs, replay = carry
        act_key, sample_key = jax.random.split(jax.random.fold_in(train_key, t))
        envs, transition = act(act_key, state.params, envs, t)
        replay = pt.put(replay, t, transition)
        state, _ = learn(state, sample(sample_key, replay, t + 1), target)
        if args.hard_every:
            target = pt.copy(target, source=state.params, step=state.step, every=args.hard_every)
        else:
            target = pt.polyak(target, source=state.params, tau=TAU)
        return state, target, envs, replay

    @partial(jax.jit, donate_argnums=0)
    def train(carry, start, stop):
        *_, replay = carry = jax.lax.fori_loop(start, stop, iterate, carry)
        recent = (jnp.arange(args.iterations) >= start)[:, None]
        episodes = ((replay.terminated | replay.truncated) & recent).sum()
        return carry, (stop - start) * ENVS / jnp.maximum(episodes, 1)

    envs = jax.vmap(env.reset)(jax.random.split(reset_key, ENVS))
    _, row = jax.eval_shape(act, train_key, params, envs, 0)
    replay = jax.tree.map(lambda x: jnp.zeros((args.iterations, *x.shape), x.dtype), row)
    carry = state, target, envs, replay
    with tqdm(total=args.iterations, desc="DQN") as bar:
        for start in range(0, args.iterations, CHUNK):
            stop = min(start + CHUNK, args.iterations)
            carry, length = train(carry, start, stop)
            bar.set_postfix(steps_per_episode=f"{length:.0f}", refresh=False)
            bar.update(stop - start)

    greedy = jax.jit(lambda params, obs: pt.apply(qnet, params, obs).argmax(-1))
    print(f"mean return: {env.evaluate(partial(greedy, carry[0].params), args.seed):.1f}")


if __name__ == "__main__":
    main()
