"""One small network with batch norm in each framework: its own optax loop, and its loss for us."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import paramtree as pt

KEY = jax.random.key(0)
X, Y = (np.float32(np.random.default_rng(n).normal(1, 2, size=(10, 16, n))) for n in (3, 1))


class Model(NamedTuple):
    tree: Any
    where: Any
    loss: Callable  # For `scope=False`.
    own_loop: Callable  # From a transformation and batches to the tree after them.


def error(out, batch):
    return jnp.mean((out - batch[1]) ** 2)


def functional_loop(loss, params, stats, grad=jax.grad, jit=jax.jit, apply=optax.apply_updates):
    """The loop of Linen, Haiku and Equinox, for a `loss(params, stats, batch) -> (loss, stats)`."""

    def loop(tx, batches):
        @jit
        def step(params, stats, opt_state, batch):
            grads, stats = grad(loss, has_aux=True)(params, stats, batch)
            updates, opt_state = tx.update(grads, opt_state, eqx.filter(params, eqx.is_array))
            return apply(params, updates), stats, opt_state

        carry = params, stats, tx.init(eqx.filter(params, eqx.is_array))
        for batch in batches:
            carry = step(*carry, batch)
        return carry[:2]

    return loop


def paired(loss, params, stats, names=("params", "state"), **tools):
    loop = functional_loop(loss, params, stats, **tools)

    def ours(tree, batch):
        value, new = loss(*(tree[name] for name in names), batch)
        return pt.Result(value, state={names[1]: new})

    def named(parts):
        return dict(zip(names, parts, strict=True))

    return Model(named((params, stats)), names[0], ours, lambda *args: named(loop(*args)))


@cache
def flax_linen():
    layers = [linen.Dense(8, False), linen.BatchNorm(False), jnp.tanh, linen.Dense(1)]
    model = linen.Sequential(layers)

    def loss(params, stats, batch):
        out, new = model.apply({"params": params, "batch_stats": stats}, batch[0], mutable=True)
        return error(out, batch), new["batch_stats"]

    first = jax.jit(model.init)(KEY, X[0])
    return paired(loss, first["params"], first["batch_stats"], ("params", "batch_stats"))


@cache
def haiku():
    def net(x):
        h = hk.BatchNorm(True, True, 0.9)(hk.Linear(8, with_bias=False)(x), is_training=True)
        return hk.Linear(1)(jnp.tanh(h))

    model = hk.without_apply_rng(hk.transform_with_state(net))

    def loss(params, stats, batch):
        out, stats = model.apply(params, stats, batch[0])
        return error(out, batch), stats

    return paired(loss, *jax.jit(model.init)(KEY, X[0]))


@cache
def equinox():
    layers = [
        eqx.nn.Linear(3, 8, use_bias=False, key=KEY),
        eqx.nn.BatchNorm(8, "batch", mode="batch"),
        eqx.nn.Lambda(jnp.tanh),
        eqx.nn.Linear(8, 1, key=KEY),
    ]

    def loss(model, stats, batch):
        out, stats = jax.vmap(model, (0, None), (0, None), "batch")(batch[0], stats)
        return error(out, batch), stats

    tools = {"grad": eqx.filter_grad, "jit": eqx.filter_jit, "apply": eqx.apply_updates}
    return paired(loss, *eqx.nn.make_with_state(eqx.nn.Sequential)(layers), **tools)


@cache
def flax_nnx():
    rngs = nnx.Rngs(0)
    first = nnx.Sequential(
        nnx.Linear(3, 8, use_bias=False, rngs=rngs),
        nnx.BatchNorm(8, rngs=rngs),
        jnp.tanh,
        nnx.Linear(8, 1, rngs=rngs),
    )

    def loop(tx, batches):
        @nnx.jit
        def step(model, optimizer, batch):
            optimizer.update(model, nnx.grad(lambda model: error(model(batch[0]), batch))(model))

        model = nnx.clone(first)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for batch in batches:
            step(model, optimizer, batch)
        return model

    def ours(model, batch):
        value = error(model(batch[0]), batch)
        return pt.Result(value, state=nnx.state(model, nnx.Not(nnx.Param)))

    return Model(first, pt.find(first, nnx.Param), ours, loop)


FRAMEWORKS = [flax_linen, flax_nnx, equinox, haiku]
