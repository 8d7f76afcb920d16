"""An actor and two critics in each library: dense layers with layer norm, from the same weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import paramtree as pt
from benchmarks import trees

OBSERVATIONS = 17
ACTIONS = 6
NORM_EPS = 1e-5


class Nets(NamedTuple):
    actor: Any
    critics: Any
    act: Callable[[Any], Any]  # From the actor's parameters to a function of the observations.
    judge: Callable[[Any], Any]  # From the critics' to one that gives both values.


def weights(hidden):
    """The matrices and biases of the actor's layers, and of each critic's."""
    ends = [(OBSERVATIONS, ACTIONS), *[(OBSERVATIONS + ACTIONS, 1)] * 2]
    drawn = (
        trees.on_device(trees.mlp("", [first, *hidden, last]), seed)
        for seed, (first, last) in enumerate(ends)
    )
    return [[(4 * net[f"{i}/w"], net[f"{i}/b"]) for i in range(len(hidden) + 1)] for net in drawn]


def named(net, matrix, bias, offset):
    layers = {f"dense{i}": {matrix: w, bias: b} for i, (w, b) in enumerate(net)}
    for i, (_, b) in enumerate(net[:-1]):
        layers[f"norm{i}"] = {"scale": jnp.ones_like(b), offset: jnp.zeros_like(b)}
    return layers


def scoped(hidden):
    def mlp(s, x, features):
        for i, width in enumerate(hidden):
            x = pt.layers.dense(s / f"dense{i}", x, width)
            x = jax.nn.relu(pt.layers.layer_norm(s / f"norm{i}", x, eps=NORM_EPS))
        return pt.layers.dense(s / f"dense{len(hidden)}", x, features)

    def twins(s, x):
        return mlp(s / "q1", x, 1), mlp(s / "q2", x, 1)

    actor, q1, q2 = (named(net, "w", "b", "offset") for net in weights(hidden))
    return Nets(
        pt.Params(actor),
        pt.Params({"q1": q1, "q2": q2}),
        lambda params: partial(pt.apply, mlp, params, features=ACTIONS),
        lambda params: partial(pt.apply, twins, params),
    )


def linen(hidden):
    from flax import linen as nn

    class MLP(nn.Module):
        features: int

        @nn.compact
        def __call__(self, x):
            for i, width in enumerate(hidden):
                x = nn.Dense(width, name=f"dense{i}")(x)
                x = nn.relu(nn.LayerNorm(NORM_EPS, name=f"norm{i}")(x))
            return nn.Dense(self.features, name=f"dense{len(hidden)}")(x)

    class Twins(nn.Module):
        @nn.compact
        def __call__(self, x):
            return MLP(1, name="q1")(x), MLP(1, name="q2")(x)

    actor, q1, q2 = (named(net, "kernel", "bias", "bias") for net in weights(hidden))
    return Nets(
        {"params": actor},
        {"params": {"q1": q1, "q2": q2}},
        lambda variables: partial(MLP(ACTIONS).apply, variables),
        lambda variables: partial(Twins().apply, variables),
    )


def nnx(hidden):
    from flax import nnx

    def mlp(net):
        layers = []
        rngs = nnx.Rngs(0)
        for w, b in net:
            dense = nnx.Linear(*w.shape, rngs=rngs)
            dense.kernel = nnx.Param(w)
            dense.bias = nnx.Param(b)
            layers += [dense, nnx.LayerNorm(len(b), epsilon=NORM_EPS, rngs=rngs), nnx.relu]
        return nnx.Sequential(*layers[:-2])

    class Twins(nnx.Module):
        def __init__(self, q1, q2):
            self.q1 = q1
            self.q2 = q2

        def __call__(self, x):
            return self.q1(x), self.q2(x)

    actor, *critics = map(mlp, weights(hidden))
    return Nets(actor, Twins(*critics), lambda module: module, lambda module: module)


def equinox(hidden):
    import equinox as eqx

    class MLP(eqx.Module):
        dense: list
        norms: list

        def __init__(self, net):
            layers = [eqx.nn.Linear(*w.shape, key=jax.random.key(0)) for w, _ in net]
            self.dense = [
                eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, (w.T, b))
                for layer, (w, b) in zip(layers, net, strict=True)
            ]
            self.norms = [eqx.nn.LayerNorm(width, NORM_EPS) for width in hidden]

        def __call__(self, x):
            for dense, norm in zip(self.dense[:-1], self.norms, strict=True):
                x = jax.nn.relu(norm(dense(x)))
            return self.dense[-1](x)

    actor, *critics = map(MLP, weights(hidden))
    return Nets(actor, critics, jax.vmap, lambda pair: lambda x: [jax.vmap(q)(x) for q in pair])
