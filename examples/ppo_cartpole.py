"""ChainerRL's PPO on CartPole: several seeds in a `jax.vmap`, each on several devices."""

import argparse
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from envs import CartPole, Transition
from jax import P
from tqdm import tqdm

import paramtree as pt

ENVS, HORIZON = 8, 256  # 2048 steps per update.
BATCH, EPOCHS, GAMMA, LAMBDA, CLIP = 64, 10, 0.99, 0.95, 0.2
VALUE_COEF, ENTROPY_COEF = 1.0, 0.01
env = CartPole()


class Batch(NamedTuple):
    obs: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    target: jax.Array


def tower(s: pt.Scope, obs: jax.Array, features: int, gain: float) -> jax.Array:
    h = obs * env.obs_scale
    for name in ("fc1", "fc2"):
        h = jnp.tanh(pt.layers.dense(s / name, h, 64))
    return pt.layers.dense(s / "head", h, features, w_init=pt.initializers.orthogonal(gain))


def policy(s: pt.Scope, obs: jax.Array) -> jax.Array:
    """Log-probabilities of the actions. The small gain makes the first policy nearly uniform."""
    return jax.nn.log_softmax(tower(s / "policy", obs, 2, gain=0.01))


def value(s: pt.Scope, obs: jax.Array) -> jax.Array:
    return tower(s / "value", obs, 1, gain=1.0)[..., 0]


def chosen(log_probs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(log_probs, action[..., None], -1)[..., 0]


def ppo_loss(s: pt.Scope, batch: Batch, value_clip: float | None) -> tuple[jax.Array, dict]:
    log_probs, v = policy(s, batch.obs), value(s, batch.obs)
    ratio = jnp.exp(chosen(log_probs, batch.action) - batch.log_prob)
    gain = jnp.minimum(ratio * batch.advantage, ratio.clip(1 - CLIP, 1 + CLIP) * batch.advantage)
    error = (v - batch.target) ** 2
    if value_clip is not None:
        near = v.clip(batch.value - value_clip, batch.value + value_clip)
        error = jnp.maximum(error, (near - batch.target) ** 2)
    losses = {
        "policy": -gain.mean(),
        "value": error.mean(),
        # Negated, like the policy's gain, so that minimizing rewards exploration.
        "entropy": (jnp.exp(log_probs) * log_probs).sum(-1).mean(),
    }
    total = losses["policy"] + VALUE_COEF * losses["value"] + ENTROPY_COEF * losses["entropy"]
    return total, losses


def advantages(steps: Transition, values: jax.Array, next_values: jax.Array) -> jax.Array:
    """Generalized advantage estimates. Time is the first axis."""
    # Running out of time is no failure, so the value beyond a truncation still counts.
    deltas = steps.reward + GAMMA * next_values * ~steps.terminated - values

    def back(later, step):
        delta, ended = step
        advantage = delta + GAMMA * LAMBDA * later * ~ended
        return advantage, advantage

    ended = steps.terminated | steps.truncated
    return jax.lax.scan(back, jnp.zeros_like(deltas[0]), (deltas, ended), reverse=True)[1]


def prepare(s: pt.Scope, steps: Transition, axes: tuple[str, ...] = ()) -> Batch:
    """One row per step, with advantages that are standardized, also over the mapped `axes`."""
    v = value(s, steps.obs)
    advantage = advantages(steps, v, value(s, steps.next_obs))
    centered = advantage - jax.lax.pmean(advantage.mean(), axes)
    standard = centered / (jnp.sqrt(jax.lax.pmean(jnp.mean(centered**2), axes)) + 1e-8)
    log_prob = chosen(policy(s, steps.obs), steps.action)
    batch = Batch(steps.obs, steps.action, log_prob, v, standard, v + advantage)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)


def new_averages() -> dict[str, pt.MovingAverage]:
    """ChainerRL's statistics: they start at 0 and are not debiased."""
    losses = {"policy": 0.0, "value": 0.0, "entropy": 0.0}
    return {
        "value": pt.MovingAverage.of(jnp.zeros(()), 0.999, debias=False),
        "losses": pt.MovingAverage.of(losses, 0.99, debias=False),
    }


def fold(average: pt.MovingAverage, series) -> pt.MovingAverage:
    """`average` after one update for each row of `series`."""
    return jax.lax.scan(lambda average, row: (average.update(row), None), average, series)[0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds to train at once")
    parser.add_argument(
        "--devices",
        type=int,
        default=1,
        choices=(1, 2, 4, 8),
        help="how many share each seed's work",
    )
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument(
        "--value-clip", type=float, metavar="EPS", help="clip each update's change of the value"
    )
    args = parser.parse_args(argv)
    if min(args.seeds, args.updates) < 1:
        parser.error("--seeds and --updates must be 1 or more")
    if args.value_clip is not None and not args.value_clip > 0:
        parser.error("--value-clip must be above 0")
    with suppress(RuntimeError):  # Once JAX runs, the number of simulated devices is fixed.
        jax.config.update("jax_num_cpu_devices", args.devices)
    if args.devices > jax.device_count():
        parser.error(f"JAX has {jax.device_count()} devices. JAX_PLATFORMS=cpu simulates more")
    placement = pt.sharding.Placement(jax.devices()[: args.devices])  # Its one axis is "data".

    opt = pt.Optimizer(pt.optim.adam(3e-4, eps=1e-5))
    loss = partial(ppo_loss, value_clip=args.value_clip)
    learn = opt.minimize(loss, has_aux=True, axis_name="data")

    # `start` and `update` are written for one seed. `jax.vmap` adds the axis of seeds to every
    # leaf, those of the optimizer and of the averages included.
    @jax.jit
    @jax.vmap
    def start(seed):
        key, init_key, reset_key = jax.random.split(jax.random.key(seed), 3)
        params = pt.init(lambda s, obs: (policy(s, obs), value(s, obs)), init_key, jnp.zeros(4))
        envs = jax.vmap(env.reset)(jax.random.split(reset_key, ENVS))
        return opt.init(params), new_averages(), envs, key

    # Each device has a part of every seed's environments, and a copy of all else.
    specs = P(), P(), P(None, "data"), P()

    @jax.jit
    @jax.shard_map(mesh=placement.mesh, in_specs=specs, out_specs=specs)
    @jax.vmap
    def update(state, averages, envs, key):
        key, *own = jax.random.split(key, 1 + 2 * args.devices)
        rollout_key, shuffle_key = jnp.stack(own).reshape(-1, 2)[jax.lax.axis_index("data")]

        def act(key, obs):
            return jax.random.categorical(key, pt.apply(policy, state.params, obs))

        envs, steps = env.rollout(rollout_key, envs, act, HORIZON)
        batch = pt.apply(prepare, state.params, steps, ("data",))

        def descend(state, rows):
            state, result = learn(state, pt.take(batch, rows))
            return state, result.aux

        epochs = jnp.tile(jnp.arange(len(batch.obs)), (EPOCHS, 1))
        order = jax.random.permutation(shuffle_key, epochs, axis=1, independent=True)
        learned, losses = jax.lax.scan(descend, state, order.reshape(-1, BATCH // args.devices))
        values, losses = jax.lax.pmean((batch.value, losses), "data")
        averages = {
            "value": fold(averages["value"], values),
            "losses": fold(averages["losses"], losses),
        }
        return learned, averages, envs, key

    seeds = range(args.seed, args.seed + args.seeds)
    state, averages, envs, key = start(jnp.array(seeds))
    state, averages, key = pt.sharding.place((state, averages, key), placement)
    envs = placement.batch(envs, axis=1)
    for _ in (bar := tqdm(range(args.updates), desc="PPO")):
        state, averages, envs, key = update(state, averages, envs, key)
        shown = {f"{name}_loss": x for name, x in averages["losses"].value.items()}
        shown["value"] = averages["value"].value
        bar.set_postfix({name: f"{x.mean():.3g}" for name, x in shown.items()}, refresh=False)

    greedy = jax.jit(lambda params, obs: pt.apply(policy, params, obs).argmax(-1))
    returns = []
    for seed, params in zip(seeds, pt.unstack(state.params), strict=True):
        returns.append(env.evaluate(partial(greedy, params), seed))
        print(f"seed {seed}: {returns[-1]:.1f}")
    print(f"mean return: {sum(returns) / len(returns):.1f}")


if __name__ == "__main__":
    main()
