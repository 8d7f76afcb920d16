"""A whole train step (forward, backward, Adam, Polyak) on 200 small leaves."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender, Goal
from benchmarks.updates import RATE, TAU

# With the default eps, Adam's first step is the sign of the gradient, and rounding can flip that.
EPS = 1e-3


def loss(read, table, x):
    for i in range(len(table) // 2):
        x = x + jnp.tanh(x @ read(f"l{i}/w") + read(f"l{i}/b")) / 10
    return jnp.mean(x**2)


def repeated(step, length):
    def run(carry, x):
        return lax.scan(lambda carry, _: (step(carry, x), None), carry, length=length)[0]

    return run


def peer(table, x, length):
    tx, params = optax.adam(RATE, eps=EPS), trees.on_device(table, 0)

    def step(carry, x):
        params, opt_state, target = carry
        updates, opt_state = tx.update(jax.grad(lambda p: loss(p.get, table, x))(params), opt_state)
        params = optax.apply_updates(params, updates)
        return params, opt_state, optax.incremental_update(params, target, TAU)

    call = jax.jit(repeated(step, length) if length else step, donate_argnums=0)
    return Contender(
        lambda carry: call(carry, x),
        (params, tx.init(params), trees.on_device(table, 0)),
        lambda c: (c[0], c[2]),
    )


def ours(table, x, length, form, unpack=False):
    opt, params = pt.Optimizer(pt.optim.adam(RATE, eps=EPS)), form(trees.on_device(table, 0))
    learn = opt.minimize(
        lambda s, x: loss(lambda path: s.param(path, table[path], None), table, x), donate=True
    )

    def step(carry, x):
        state, _ = learn(carry[0], x)
        return state, pt.polyak(carry[1], source=state.params, tau=TAU, donate=True)

    def per_leaf_inside(carry, x):
        return pt.copy(carry, source=repeated(step, length)(pt.unpack(carry), x))

    call = (
        jax.jit(per_leaf_inside if unpack else repeated(step, length), donate_argnums=0)
        if length
        else step
    )
    return Contender(
        lambda carry: call(carry, x),
        (opt.init(params), pt.clone(params)),
        lambda c: (c[0].params, c[1]),
    )


def cases(args):
    table = trees.shapes("small200", args.quick)
    x = 16 * trees.on_host({"x": (32, table["l0/b"][0])}, 2)["x"]
    for name, length in (("train/loop", 0), ("train/scan", 2 if args.quick else 100)):
        given = (table, jax.device_put(x), length)
        contenders = {
            "optax": partial(peer, *given),
            "Params": partial(ours, *given, pt.Params),
            "Packed": partial(ours, *given, pt.pack),
        }
        goals = [Goal("4", "Packed", 1.2, backend="cpu"), Goal("4", "Packed", 1.5, backend="gpu")]
        if length:
            contenders["unpacked inside"] = partial(ours, *given, pt.pack, unpack=True)
            goals = [Goal("4", "unpacked inside", 0.95)]
        yield Case(name, contenders, goals, tolerance=1e-3)
