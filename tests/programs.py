"""Small runs that join populations, low-rank changes, sparse steps and checkpoints.

Each gives its first tree, and a function from a tree and a round to the next tree. With `plain`, it
merges, takes dense steps and packs nothing.
"""

import os
import signal
from functools import partial

import jax
import jax.numpy as jnp
import optax

import paramtree as pt

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (8, 6))
ROUNDS = 8


def policy(s, x):
    return pt.layers.dense(s / "head", jnp.tanh(pt.layers.dense(s / "fc", x, 16)), 3)


def changed(fn, plain, scale=1.0):
    if plain:
        return lambda tree, factors, *args: fn(pt.lowrank.merge(tree, factors, scale=scale), *args)
    return pt.lowrank.adapt(fn, scale=scale, strict=True)


def league_of_adapters(plain):
    base = pt.init(policy, KEY, X)
    logits = changed(partial(pt.apply, policy), plain)

    def loss(factors, opponents):
        """Rock, paper, scissors, against another opponent in each row."""
        theirs = jax.nn.softmax(jax.vmap(logits, (None, 0, 0))(base, opponents, X))
        ours = jax.nn.softmax(logits(base, factors, X))
        return jnp.sum(ours * (jnp.roll(theirs, -1, -1) - jnp.roll(theirs, 1, -1)))

    opt = pt.Optimizer(pt.optim.sgd(0.3, 0.9))
    step = opt.minimize(loss, scope=False, donate=True)

    def advance(tree, t):
        drawn = jax.random.randint(jax.random.key(t), (len(X),), 0, 4)
        state, _ = step(tree["state"], pt.take(tree["pool"], drawn))
        return {"state": state, "pool": pt.put(tree["pool"], t % 4, state.params, donate=True)}

    factors = pt.lowrank.init(KEY, base, 2, where="**/w")
    factors = factors if plain else pt.pack(factors)
    return {"state": opt.init(factors), "pool": pt.stack([factors] * 4)}, advance


def evolution_of_a_packed_policy(plain, members=32, sigma=0.1):
    loss = changed(lambda params: jnp.mean((pt.apply(policy, params, X) - 1) ** 2), plain, sigma)
    opt = pt.Optimizer(pt.optim.sgd(0.02, 0.9), where="**/w")

    @partial(jax.jit, donate_argnums=0)
    def advance(state, t):
        like = pt.lowrank.init(KEY, state.params, 1, where="**/w")
        noise = pt.random_like(jax.random.key(t), like, batch_shape=members)
        losses = jax.vmap(loss, (None, 0))(state.params, noise)
        shares = (losses - losses.mean()) / (members * sigma)
        zeros = pt.map(jnp.zeros_like, state.params)
        return opt.step(state, pt.lowrank.merge(zeros, noise, scale=shares))

    params = pt.init(policy, KEY, X)
    return opt.init(params if plain else pt.pack(params)), advance


def population_of_sparse_tables(plain):
    def loss(s, ids):
        words = pt.layers.embedding(s / "words", ids, 20_000, 4).mean(1)
        return jnp.mean((pt.layers.dense(s / "head", words, 1) - ids[:, :1] % 2) ** 2)

    opt = pt.Optimizer(pt.optim.elementwise(optax.adagrad(0.3)), clip_norm=1.0)
    step = opt.minimize(loss, sparse=None if plain else "words")
    step_each = jax.jit(jax.vmap(step), donate_argnums=0)

    def advance(population, t):
        ids = jax.random.randint(jax.random.key(t), (4, 8, 3), 0, 40)
        population, results = step_each(population, ids)
        best = pt.take(population, results.out.argmin())
        return pt.put(population, results.out.argmax(), best, donate=True)

    def new_member(key):
        params = pt.init(loss, key, jnp.zeros((8, 3), int))
        return opt.init(params if plain else pt.pack(params))

    return jax.vmap(new_member)(jax.random.split(KEY, 4)), advance


def run(program, folder, plain=False, die_after=None):
    """Go on from the newest step in `folder`. The kill comes while a step is being written."""
    tree, advance = program(plain)
    done = 0
    with pt.Checkpoints(folder) as checkpoints:
        if checkpoints.steps:
            done, tree = checkpoints.load(like=tree)
        for t in range(done + 1, ROUNDS + 1):
            tree = advance(tree, t)
            checkpoints.save(t, tree)
            if t == die_after:
                os.kill(os.getpid(), signal.SIGKILL)
    return tree
