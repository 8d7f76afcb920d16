"""A whole train step (forward, backward, Adam, Polyak) on 200 small leaves."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import P, lax
from jax.sharding import AxisType, Mesh

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender
from benchmarks.updates import RATE, TAU

MOST_QUEUED = 24  # On few cores, XLA can hang once over 32 calls with an all-reduce are queued.

# With the default eps, Adam's first step is the sign of the gradient, and rounding can flip that.
EPS = 1e-3


def loss(read, table, x):
    for i in range(len(table) // 2):
        x = x + jnp.tanh(x @ read(f"l{i}/w") + read(f"l{i}/b")) / 10
    return jnp.mean(x**2)


def scoped_loss(table, s, x):
    return loss(lambda path: s.param(path, table[path], None), table, x)


def repeated(step, length):
    def run(carry, x):
        return lax.scan(lambda carry, _: (step(carry, x), None), carry, length=length)[0]

    return run


def peer(table, x, length):
    tx = optax.adam(RATE, eps=EPS)
    params = trees.on_device(table, 0)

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
    opt = pt.Optimizer(pt.optim.adam(RATE, eps=EPS))
    params = form(trees.on_device(table, 0))
    learn = opt.minimize(partial(scoped_loss, table), donate=True)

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


def data_parallel(step, state, x, result):
    """`step(state, rows)` on every device, each with its part of the rows of `x`."""
    placement = pt.sharding.Placement(jax.devices())
    mapped = jax.shard_map(step, mesh=placement.mesh, in_specs=(P(), P("data")), out_specs=P())
    call = jax.jit(mapped, donate_argnums=0)
    x = placement.batch(x)
    return Contender(lambda state: call(state, x), pt.sharding.place(state, placement), result)


def peer_on_replicas(table, x):
    tx = optax.adam(RATE, eps=EPS)
    params = trees.on_device(table, 0)

    def step(state, x):
        own = lax.pcast(state[0], "data", to="varying")  # Or JAX would sum the gradients itself.
        grads = lax.pmean(jax.grad(lambda p: loss(p.get, table, x))(own), "data")
        updates, opt_state = tx.update(grads, state[1])
        return optax.apply_updates(state[0], updates), opt_state

    return data_parallel(step, (params, tx.init(params)), x, lambda state: state[0])


def ours_on_replicas(table, x, form):
    opt = pt.Optimizer(pt.optim.adam(RATE, eps=EPS))
    learn = opt.minimize(partial(scoped_loss, table), axis_name="data")
    state = opt.init(form(trees.on_device(table, 0)))
    return data_parallel(lambda state, x: learn(state, x)[0], state, x, lambda state: state.params)


def in_microbatches(n, kind, quick):
    """Four layers on 8,192 rows, which are split over all devices under plain `jit`."""
    rows, width = (32 * jax.device_count(), 8) if quick else (8192, 256)

    def loss(s, x):
        for i in range(4):
            x = jnp.tanh(pt.layers.dense(s / f"l{i}", x, width))
        return jnp.mean(x**2)

    placement = pt.sharding.Placement(Mesh(jax.devices(), ("data",), axis_types=(kind,)))
    x = 16 * trees.on_host({"x": (rows, width)}, 2)["x"]
    opt = pt.Optimizer(pt.optim.adam(RATE, eps=EPS))
    state = opt.init(pt.sharding.place(pt.init(loss, jax.random.key(0), x), placement))
    learn = opt.minimize(loss, microbatches=n, donate=True)
    batch = placement.batch(x)
    return Contender(lambda state: learn(state, batch)[0], state, lambda state: state.params)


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
        if length:
            contenders["unpacked inside"] = partial(ours, *given, pt.pack, unpack=True)
        yield Case(name, contenders, tolerance=1e-3)
    contenders = {
        "optax": partial(peer_on_replicas, table, x),
        "Params": partial(ours_on_replicas, table, x, pt.Params),
        "Packed": partial(ours_on_replicas, table, x, pt.pack),
    }
    yield Case("train/shard_map", contenders, tolerance=1e-3, most_calls=MOST_QUEUED)
    for kind in (AxisType.Auto, AxisType.Explicit):
        contenders = {
            "whole": partial(in_microbatches, 1, kind, args.quick),
            "4 microbatches": partial(in_microbatches, 4, kind, args.quick),
        }
        yield Case(f"microbatches/{kind.name}", contenders, tolerance=1e-3, most_calls=MOST_QUEUED)
