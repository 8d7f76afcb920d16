"""Population-based training on CartPole: PPO learners in one `jax.vmap`, which tune their rates."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
from ppo_cartpole import env, policy, ppo_loss, prepare, value
from tqdm import tqdm

import paramtree as pt

ENVS, HORIZON, BATCH, EPOCHS = 8, 128, 256, 4
UPDATES = 5  # Between two selections.
LOWEST, HIGHEST, FACTORS = 1e-5, 1e-1, (0.5, 2.0)

# The rate lives in the state, so each member has its own, and a copy of a state brings it along.
opt = pt.Optimizer(pt.optim.adam(1e-3, eps=1e-5, tunable=True), clip_norm=10.0)
learn = opt.minimize(partial(ppo_loss, value_clip=None), has_aux=True)


def new_member(key: jax.Array, rate: jax.Array) -> pt.TrainState:
    params = pt.init(lambda s, obs: (policy(s, obs), value(s, obs)), key, jnp.zeros(4))
    return opt.tune(opt.init(pt.pack(params)), learning_rate=rate)


def new_envs(key: jax.Array):
    return jax.vmap(env.reset)(jax.random.split(key, ENVS))


def act(params: pt.Packed, key: jax.Array, obs: jax.Array) -> jax.Array:
    return jax.random.categorical(key, pt.apply(policy, params, obs))


def train(key: jax.Array, state: pt.TrainState, envs):
    """Some updates of one member."""

    def update(carry, key):
        (state, envs), (rollout_key, shuffle_key) = carry, jax.random.split(key)
        envs, steps = env.rollout(rollout_key, envs, partial(act, state.params), HORIZON)
        batch = pt.apply(prepare, state.params, steps)

        def descend(state, rows):
            return learn(state, pt.take(batch, rows))[0], None

        epochs = jnp.tile(jnp.arange(ENVS * HORIZON), (EPOCHS, 1))
        order = jax.random.permutation(shuffle_key, epochs, axis=1, independent=True)
        return (jax.lax.scan(descend, state, order.reshape(-1, BATCH))[0], envs), None

    return jax.lax.scan(update, (state, envs), jax.random.split(key, UPDATES))[0]


def fitness(key: jax.Array, params: pt.Packed) -> jax.Array:
    """One member's mean return, over a first episode in each environment."""
    reset_key, rollout_key = jax.random.split(key)
    _, steps = env.rollout(rollout_key, new_envs(reset_key), partial(act, params), env.max_steps)
    return jnp.mean(jnp.argmax(steps.terminated | steps.truncated, 0) + 1.0)


def select(key: jax.Array, population: pt.TrainState, scores: jax.Array) -> pt.TrainState:
    """The weakest quarter become copies of the strongest, with their rates halved or doubled."""
    order, n = jnp.argsort(scores), max(1, len(scores) // 4)
    weak, strong = order[:n], order[-n:]
    population = pt.put(population, weak, pt.take(population, strong))
    factors = jax.random.choice(key, jnp.array(FACTORS), (n,))
    rates = opt.hyperparams(population)["learning_rate"].at[weak].multiply(factors)
    return opt.tune(population, learning_rate=rates.clip(LOWEST, HIGHEST))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--generations", type=int, default=24, help=f"of {UPDATES} updates")
    args = parser.parse_args(argv)
    if args.members < 2 or args.generations < 1:
        parser.error("--members must be 2 or more, and --generations 1 or more")

    @jax.jit
    def start(key):
        init_keys, env_keys = jax.random.split(key, (2, args.members))
        rates = jnp.geomspace(LOWEST, HIGHEST, args.members)
        return jax.vmap(new_member)(init_keys, rates), jax.vmap(new_envs)(env_keys)

    @partial(jax.jit, donate_argnums=(1, 2))
    def generation(key, population, envs):
        train_key, score_key, select_key = jax.random.split(key, 3)
        keys = jax.random.split(train_key, args.members)
        population, envs = jax.vmap(train)(keys, population, envs)
        scores = jax.vmap(partial(fitness, score_key))(population.params)
        return select(select_key, population, scores), envs, scores

    start_key, *keys = jax.random.split(jax.random.key(args.seed), 1 + args.generations)
    population, envs = start(start_key)
    for key in (bar := tqdm(keys, desc="PBT")):
        population, envs, scores = generation(key, population, envs)
        bar.set_postfix(best=f"{scores.max():.0f}", mean=f"{scores.mean():.0f}", refresh=False)

    print("rates:", *(f"{rate:.1e}" for rate in opt.hyperparams(population)["learning_rate"]))
    best = pt.take(population.params, jnp.argsort(scores)[-1])
    greedy = jax.jit(lambda params, obs: pt.apply(policy, params, obs).argmax(-1))
    print(f"mean return: {env.evaluate(partial(greedy, best), args.seed):.1f}")


if __name__ == "__main__":
    main()
