"""Evolution strategies on CartPole, with rank-1 noise: no member's weights are ever formed."""

import argparse
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
from envs import CartPole
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import paramtree as pt

env = CartPole()
SIGMA = 0.05


def policy(s: pt.Scope, obs: jax.Array) -> jax.Array:
    h = obs * env.obs_scale
    for name in ("fc1", "fc2"):
        h = jnp.tanh(pt.layers.dense(s / name, h, 256))
    return pt.layers.dense(s / "head", h, 2).argmax(-1)


def episode(params: pt.Params, start: jax.Array) -> jax.Array:
    """The return, as plain code that knows nothing of members or noise."""

    def step(carry, _):
        physics, is_live = carry
        physics, reward, has_fallen = env.move(physics, pt.apply(policy, params, physics))
        return (physics, is_live & ~has_fallen), reward * is_live

    return jax.lax.scan(step, (start, jnp.ones_like(start[0], bool)), length=env.max_steps)[1].sum()


def gradient(params: pt.Params, key: jax.Array, pairs: int) -> tuple[pt.Params, jax.Array]:
    """An estimate from one device's `pairs`, and their mean return."""
    noise_key, start_key = jax.random.split(key)
    like = pt.lowrank.init(key, params, 1, where="**/w"), params.select("**/b")
    factors, biases = pt.random_like(noise_key, like, batch_shape=pairs)
    starts = jax.vmap(env.start)(jax.random.split(start_key, pairs))

    def member(sigma, factors, biases, start):
        shifted = pt.combine([params, biases], [1, sigma], where="**/b")
        return pt.lowrank.adapt(episode, scale=sigma, strict=True)(shifted, factors, start)

    # The two members of an antithetic pair have the same noise and start, and opposite signs.
    def side(sigma):
        return jax.vmap(partial(member, sigma))(factors, biases, starts)

    up, down = jax.vmap(side)(jnp.array([SIGMA, -SIGMA]))
    shares = jnp.sign(down - up) / (2 * pairs * SIGMA)  # Only the winner of a pair counts.
    grads = pt.lowrank.merge(pt.map(jnp.zeros_like, params), factors, scale=shares)
    return grads.set(pt.map(lambda noise: shares @ noise, biases)), jnp.mean((up + down) / 2)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--generations", type=int, default=30)
    parser.add_argument("--members", type=int, default=1024)
    parser.add_argument("--devices", type=int, default=1, help="simulated, on a CPU")
    args = parser.parse_args(argv)
    if min(args.generations, args.members, args.devices) < 1 or args.members % (2 * args.devices):
        parser.error("each size must be 1 or more, and --members a multiple of twice --devices")
    with suppress(RuntimeError):  # Once JAX runs, the number of simulated devices is fixed.
        jax.config.update("jax_num_cpu_devices", args.devices)
    mesh = jax.make_mesh((args.devices,), ("members",))
    init_key, train_key = jax.random.split(jax.random.key(args.seed))
    opt = pt.Optimizer(pt.optim.adam(3e-3))

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=P(), out_specs=P())
    def generation(state, key):
        own_key = jax.random.fold_in(key, jax.lax.axis_index("members"))
        own = gradient(state.params, own_key, args.members // (2 * args.devices))
        grads, score = jax.lax.pmean(own, "members")
        return opt.step(state, grads), score

    state = opt.init(pt.init(policy, init_key, jnp.zeros(4)))
    state = jax.device_put(state, jax.NamedSharding(mesh, P()))
    for i in (bar := tqdm(range(args.generations), "Evolution")):
        state, score = generation(state, jax.random.fold_in(train_key, i))
        bar.set_postfix(score=f"{score:.0f}", refresh=False)
    act = partial(jax.jit(partial(pt.apply, policy)), state.params)
    print(f"mean return: {env.evaluate(act, args.seed):.1f}")


if __name__ == "__main__":
    main()
