"""Every layer under every transform, with JAX's leak checker on."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import paramtree as pt
from paramtree import layers
from tests.helpers import assert_close, make_mesh, pairwise

KEY = jax.random.key(0)
LAYERS = {
    "dense": partial(layers.dense, features=3),
    "conv": partial(layers.conv, features=3, kernel_size=2),
    "conv_transpose": partial(layers.conv_transpose, features=3, kernel_size=2, strides=2),
    "batch_norm": partial(layers.batch_norm, mode="train"),
    "instance_norm": partial(layers.instance_norm, mode="finetune"),
    "layer_norm": layers.layer_norm,
    # Its statistics pass no gradient, so they must not depend on the gain.
    "running_norm": lambda s, x: x * layers.running_norm(s, jnp.sign(x), update=True),
    "gru": lambda s, x: layers.gru(s, x, x[..., :2]),
    "lstm": lambda s, x: sum(layers.lstm(s, x, (x[..., :2], x[..., 1:]))),
    "embedding": lambda s, x: layers.embedding(s, (x > 0).astype(jnp.int32), 2, 3),
    "dropout": lambda s, x: layers.dropout(KEY, x, 0.5),
    "zero_state": lambda s, x: layers.zero_state(x, 3),
}
X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(jnp.bfloat16).astype(np.float32)


def first(results):
    return jax.tree.map(lambda x: x[0], results)


# Each takes a function of a scope and an input, and calls it inside a transform.
INSIDE = {
    "jit": lambda f, s, x: jax.jit(f)(s, x),
    "vmap": lambda f, s, x: first(jax.vmap(f, (None, 0))(s, jnp.stack([x, -x]))),
    "scan": lambda f, s, x: first(
        lax.scan(lambda _, x: (None, f(s, x)), None, jnp.stack([x, -x]))[1]
    ),
    "checkpoint": lambda f, s, x: jax.checkpoint(f)(s, x),
}


def model(name, inside, s, x):
    x = x * s.param("gain", (3,), pt.initializers.ones())
    if inside is None:
        y = LAYERS[name](s / "layer", x)
    else:
        result = INSIDE[inside](partial(pt.run, LAYERS[name]), s / "layer", x)
        s.absorb(result)
        y = result.out
    return jnp.sin(y.astype(jnp.float32)).mean(), y


def outcome(fn, params, x):
    result, grads = jax.jit(pt.value_and_grad(fn, has_aux=True))(params, x)
    return {"y": result.aux, "state": result.state, "grads": grads}


@cache
def plain(name):
    fn = partial(model, name, None)
    params = pt.init(fn, KEY, X)
    return params, outcome(fn, params, X)


@pairwise(case=[*INSIDE, "grad", "bfloat16", "packed"], name=list(LAYERS))
def test_layer(name, case):
    params, expected = plain(name)
    fn = partial(model, name, case if case in INSIDE else None)
    with jax.checking_leaks():
        assert pt.init(fn, KEY, X) == params
        if case == "grad":
            loss = jax.jit(lambda t: pt.run(fn, pt.unravel(pt.ravel(params) + t, params), X).out[0])
            slope = float(loss(0.01) - loss(-0.01)) / 0.02
            assert pt.ravel(expected["grads"]).sum() == pytest.approx(slope, abs=2e-3)
        elif case == "bfloat16":
            actual = outcome(fn, pt.clone(params, dtype=jnp.bfloat16), X.astype(jnp.bfloat16))
            assert actual["y"].dtype == jnp.bfloat16
            assert_close(actual, expected, 0.05)
        else:
            assert_close(outcome(fn, pt.pack(params) if case == "packed" else params, X), expected)


def every_layer(s, x):
    """With a scan whose carry starts from `zero_state`, and so must have the type of `x`."""
    h, _ = lax.scan(lambda h, _: (h + x[:, 0], None), layers.zero_state(x, 3)[0], length=2)
    return h.mean() + sum(model(name, None, s / name, x)[0] for name in LAYERS)


def train(key, x, place=lambda params: params):
    """From a key to the parameters after two steps, with microbatches and skipping."""
    opt = pt.Optimizer(pt.optim.sgd(lambda step: 0.1), skip_nonfinite=True)
    state = opt.init(place(pt.pack(pt.init(every_layer, key, x))))
    return lax.scan(opt.minimize(every_layer, microbatches=2), state, jnp.stack([x, -x]))[0].params


@cache
def on_one_device():
    return jax.jit(train)(KEY, ROWS)


ROWS = np.concatenate([X, X[::-1] + 1])


@pytest.mark.slow
def test_every_layer_trains_with_a_seed_on_each_device_of_a_shard_map():
    def own(key, x):
        return jax.tree.map(lambda leaf: leaf[None], train(key[0], x))

    mesh, keys = make_mesh((2, 4)), jnp.stack([jax.random.key(1), KEY])
    mapped = jax.shard_map(own, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    _, second = pt.unstack(jax.jit(mapped)(keys, np.concatenate([-ROWS, ROWS])))
    assert_close(second, on_one_device())


@pytest.mark.slow
def test_every_layer_trains_on_explicit_axes():
    placement = pt.sharding.Placement(make_mesh((2, 4), AxisType.Explicit))
    place = partial(pt.sharding.place, placement=placement)
    assert_close(jax.jit(partial(train, place=place))(KEY, placement.batch(ROWS)), on_one_device())


@pytest.mark.slow
def test_every_layer_takes_reduced_weights():
    def loss(params, x, spec):
        params = pt.map(
            lambda w: jax.sharding.reshard(w, spec),
            params,
            where=pt.tagged("trainable") & "**/layer",
        )
        return pt.run(every_layer, params, x).out

    with jax.set_mesh(make_mesh((2, 4), AxisType.Explicit)):
        params, x = pt.init(every_layer, KEY, ROWS), jax.device_put(ROWS, P("data"))
        reduced, plain = (
            jax.jit(pt.value_and_grad(partial(loss, spec=spec), scope=False))(params, x)[1]
            for spec in (P(reduced={"data"}), P())
        )
    assert_close(reduced, plain)


@pytest.mark.parametrize("name", ["batch_norm", "running_norm"])
def test_a_norm_over_an_axis_is_initialized_outside_of_it(name):
    options = {"mode": "train"} if name == "batch_norm" else {"update": True}
    layer = partial(getattr(layers, name), **options)
    assert pt.specs(layer, X, axis_name="data") == pt.specs(layer, X)
