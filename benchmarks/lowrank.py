"""Evolution strategies and LoRA without the changed matrices, beside the ways that form them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, jitted, stepping
from benchmarks.training import EPS

SIGMA = 0.05
RATE = 1e-3
OBSERVED = 16


class Search(NamedTuple):
    members: int
    steps: int
    width: int  # Of both hidden layers.


class Tuning(NamedTuple):
    width: int  # Of all four layers.
    rows: int
    rank: int


SEARCHES = {
    "small": Search(members=64, steps=32, width=64),
    "medium": Search(members=256, steps=32, width=256),
    "large": Search(members=1024, steps=16, width=384),
}
TUNINGS = {
    "small": Tuning(width=256, rows=32, rank=4),
    "medium": Tuning(width=2048, rows=64, rank=8),
    "large": Tuning(width=1024, rows=2048, rank=16),
}


def weights(sizes):
    """Layers whose outputs stay about as large as their inputs."""
    leaves = trees.on_device(trees.mlp("l/", sizes), 0)
    return pt.map(lambda x: x / x.std() / len(x) ** 0.5, pt.Params(leaves))


def data(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def network(params, x):
    for layer in params.to_nested()["l"].values():
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x


def rollout(params, obs, *, steps):
    """The return of one episode. The environment costs next to nothing."""

    def step(obs, _):
        obs = 0.9 * obs + 0.1 * network(params, obs)
        return obs, -jnp.sum(obs**2)

    _, rewards = jax.lax.scan(step, obs, length=steps)
    return rewards.sum()


def search_inputs(size):
    params = weights([OBSERVED, size.width, size.width, OBSERVED])
    return params, data(size.members, OBSERVED), partial(rollout, steps=size.steps)


def generations(generation, state):
    """The contenders draw other noise, so their results cannot agree."""

    def step(carry):
        key, state = carry
        key, own = jax.random.split(key)
        return key, generation(own, state)

    return jitted(step, (jax.random.key(0), state), result=None)


def full_noise(size):
    from evosax.algorithms import Open_ES

    params, starts, episode = search_inputs(size)
    es = Open_ES(
        size.members,
        params,
        optimizer=optax.adam(RATE),
        std_schedule=optax.constant_schedule(SIGMA),
    )

    def generation(key, state):
        population, state = es.ask(key, state, es.default_params)
        returns = jax.vmap(episode)(population, starts)
        state, _ = es.tell(key, population, -returns, state, es.default_params)
        return state

    return generations(generation, es.init(jax.random.key(1), params, es.default_params))


def low_rank_noise(size):
    params, starts, episode = search_inputs(size)
    opt = pt.Optimizer(pt.optim.adam(RATE))
    adapted = pt.lowrank.adapt(episode, scale=SIGMA, strict=True)

    def member(params, factors, biases, obs):
        return adapted(pt.combine([params, biases], [1, SIGMA], where="**/b"), factors, obs)

    def generation(key, state):
        params = state.params
        like = pt.lowrank.init(key, params, 1, where="**/w"), params.select("**/b")
        half = pt.random_like(key, like, batch_shape=size.members // 2)
        # Antithetic pairs, as evosax draws them. The biases and each factor `b` change their sign.
        other = pt.map(jnp.negative, half, where=pt.match("1") | "0/**/w/b")
        factors, biases = jax.tree.map(lambda *x: jnp.concatenate(x), half, other)
        returns = jax.vmap(member, (None, 0, 0, 0))(params, factors, biases, starts)
        ranks = jnp.argsort(jnp.argsort(returns)) / (size.members - 1) - 0.5
        shares = -ranks / (size.members * SIGMA)
        zeros = pt.map(jnp.zeros_like, params)
        gradient = pt.lowrank.merge(zeros, factors, scale=shares)
        return opt.step(state, gradient.set(pt.map(lambda noise: shares @ noise, biases)))

    return generations(generation, opt.init(params))


def no_noise(size):
    """The rollouts alone, which no method can be quicker than."""
    params, starts, episode = search_inputs(size)

    def step(total, params, starts):
        return total + jax.vmap(episode, (None, 0))(params, starts)

    return jitted(step, jnp.zeros(size.members), params, starts, result=None)


def tuning_inputs(size):
    base = weights([size.width] * 5)
    first = pt.lowrank.init(jax.random.key(0), base, size.rank, where="**/w")
    # With zeros for `b`, the first step would not show whether `a` gets its gradient.
    return base, pt.map(lambda x: x + 0.01, first), data(size.rows, size.width)


def loss(params, x):
    return jnp.mean(network(params, x) ** 2)


def adapted_lora(size):
    base, factors, x = tuning_inputs(size)
    adapted = pt.lowrank.adapt(loss, strict=True)
    opt = pt.Optimizer(pt.optim.adam(RATE, eps=EPS), where="lora")
    step = opt.minimize(lambda t, x: adapted(t["model"], t["lora"], x), scope=False, donate=True)
    state = opt.init({"model": base, "lora": factors})
    return stepping(step, state, x, result=lambda state: state.params["lora"])


def optax_lora(lora_loss, size):
    """`lora_loss` takes the factors as a dict, the frozen weights and the batch."""
    base, factors, x = tuning_inputs(size)
    factors = dict(factors)
    tx = optax.adam(RATE, eps=EPS)

    def step(state, base, x):
        factors, opt_state = state
        updates, opt_state = tx.update(jax.grad(lora_loss)(factors, base, x), opt_state)
        return optax.apply_updates(factors, updates), opt_state

    return jitted(step, (factors, tx.init(factors)), base, x, result=lambda state: state[0])


def by_merging(factors, base, x):
    def merged(path, w):
        return w + factors[f"{path}/a"] @ factors[f"{path}/b"]

    return loss(pt.map(merged, base, where="**/w", with_path=True), x)


def by_hand(factors, base, x):
    for n, layer in base.to_nested()["l"].items():
        change = x @ factors[f"l/{n}/w/a"] @ factors[f"l/{n}/w/b"]
        x = jnp.tanh(x @ layer["w"] + change + layer["b"])
    return jnp.mean(x**2)


def with_quax(size):
    import equinox as eqx
    import quax
    from quax.examples.lora import LoraArray

    def wrapped(w, a, b):
        array = LoraArray(w, rank=size.rank, key=jax.random.key(0))
        return eqx.tree_at(lambda array: (array.a, array.b), array, (a, b))

    def of_layers(layers, x):
        for w, b in layers:
            x = jnp.tanh(x @ w + b)
        return jnp.mean(x**2)

    def lora_loss(factors, base, x):
        layers = [
            (wrapped(layer["w"], factors[f"l/{n}/w/a"], factors[f"l/{n}/w/b"]), layer["b"])
            for n, layer in base.to_nested()["l"].items()
        ]
        return quax.quaxify(of_layers)(layers, x)

    return optax_lora(lora_loss, size)


def cases(args):
    for name, size in SEARCHES.items():
        size = Search(members=4, steps=2, width=8) if args.quick else size
        ways = {"evosax": full_noise, "lowrank": low_rank_noise, "no noise": no_noise}
        contenders = {way: partial(fn, size) for way, fn in ways.items()}
        yield Case(f"evolution/{name}", contenders, frees_much=True)
    for name, size in TUNINGS.items():
        size = Tuning(width=8, rows=4, rank=2) if args.quick else size
        ways = {
            "merging": partial(optax_lora, by_merging),
            "lowrank": adapted_lora,
            "quax": with_quax,
            "by hand": partial(optax_lora, by_hand),
        }
        contenders = {way: partial(fn, size) for way, fn in ways.items()}
        yield Case(f"lora/{name}", contenders, tolerance=1e-4, frees_much=True)
