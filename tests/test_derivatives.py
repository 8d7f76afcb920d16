"""Derivatives and ranges of every public function that takes floats, at the edges too."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import paramtree as pt
from tests.helpers import both_forms, make_mesh

pytestmark = pytest.mark.optimized

KEY = jax.random.key(0)


def tree(x):
    return pt.Params({"a/w": x[:4].reshape(2, 2), "b": x[4:]})


def layer(fn, shape, *args, **kw):
    def of(x, t):
        params = pt.init(fn, KEY, x.reshape(shape), *args, **kw)
        params = pt.map(lambda w: w + t, params, where=pt.tagged("trainable"))
        return pt.run(fn, params, x.reshape(shape), *args, **kw).out

    return of


def trained(make, **kw):
    def of(x, t):
        opt = pt.Optimizer(make(t), **kw)
        state = opt.step(opt.init(pt.pack(tree(x))), tree(jnp.sin(x)))
        return opt.step(state, state.params).params

    return of


def minimized(x, t):
    def loss(s, batch):
        return jnp.mean(jnp.sin(batch * s.param("b", (2,), pt.initializers.ones())))

    opt = pt.Optimizer(pt.optim.sgd(t), clip_norm=t / 10)
    return opt.minimize(loss, microbatches=2)(opt.init({"b": x[4:]}), x[:4].reshape(2, 2))[0].params


def watched(s, x):
    return jnp.sin(s.watch("h", x * x)).sum()


# Each takes six numbers and one from (0, 1).
FUNCTIONS = {
    "clone": lambda x, t: pt.clone(tree(x)),
    "copy": lambda x, t: pt.copy(tree(x), source=tree(t * x), where="a", step=2, every=2),
    "polyak": lambda x, t: pt.polyak(pt.pack(tree(x)), source=tree(x * x), tau=t, hard="b"),
    "average": lambda x, t: (
        pt.MovingAverage.of(tree(x), 0.5).update(tree(x)).update(tree(t * x)).value
    ),
    "delayed": lambda x, t: pt.Delayed.of(tree(x), 2).push(tree(t * x)).push(tree(x)).value,
    "project": lambda x, t: pt.project(tree(x), {"a": (-t, t), "b": jnp.tanh}),
    "violations": lambda x, t: pt.violations(tree(x), {"a": (-t, t), "b": (-9, 9)}),
    "vectors": lambda x, t: pt.unravel(t * pt.ravel(pt.unpack(pt.pack(tree(x)))), tree(x)),
    "leafwise": lambda x, t: pt.unstack(pt.stack([tree(x).set({"b": t * x[:2]}), tree(x)])),
    "arithmetic": lambda x, t: [
        pt.combine([pt.pack(tree(x)), tree(x * x)], [t - 0.37, t]),
        pt.dot(tree(x), pt.pack(tree(t * x)), batch_ndim=1),
        pt.norm(pt.pack(tree(t * x)), depth=1, batch_ndim=1),
        pt.random_like(KEY, tree(x), pt.initializers.normal(t)),
    ],
    "stats": lambda x, t: [s[:4] for s in pt.stats(tree(t * x)).values()],
    "probe": lambda x, t: pt.probe(watched, {}, t * x),
    "initializer": lambda x, t: pt.materialize(
        {"w": pt.Spec(3, x.dtype, pt.initializers.normal(t, x[0]))}, KEY
    ),
    "schedule": lambda x, t: pt.optim.piecewise_constant([1], [t, x[0]])(jnp.arange(3)),
    "sgd": trained(lambda t: pt.optim.sgd(t, t, lr_in_velocity=True), clip_norm=0.5),
    "adam": trained(lambda t: pt.optim.adam(t, t, bias_correction=False), skip_nonfinite=True),
    "adamw": trained(lambda t: pt.optim.adamw(0.1, weight_decay=t, mask="a"), clip_norm=99.0),
    "rmsprop": trained(lambda t: pt.optim.rmsprop(t, t), constraints={"b": (0, 1)}),
    "minimize": minimized,
    "dense": layer(pt.layers.dense, (2, 3), 2, dtype=float),
    "conv": layer(pt.layers.conv, (1, 3, 2), 2, 2, dtype=float),
    "conv_transpose": layer(pt.layers.conv_transpose, (1, 3, 2), 2, 2, dtype=float),
    "batch_norm": layer(pt.layers.batch_norm, (3, 2), mode="train", dtype=float),
    "instance_norm": layer(pt.layers.instance_norm, (1, 3, 2), dtype=float),
    "layer_norm": layer(pt.layers.layer_norm, (2, 3), dtype=float),
    "embedding": lambda x, t: pt.apply(pt.layers.embedding, {"w": t * x[:, None]}, [1, 1, 4], 6, 1),
    "dropout": lambda x, t: pt.layers.dropout(KEY, x, t),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_is_that_of_finite_differences(x64, name):
    x, t = np.array([0.1, -0.7, 1.3, 0.2, -2.1, 0.9]), np.float64(0.37)
    fn = jax.jit(lambda x, t: jax.tree.leaves(FUNCTIONS[name](x, t)))
    check_grads(fn, (x, t), order=1, modes=["rev"], eps=1e-6)


@pytest.mark.parametrize("tau", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_polyak_has_the_derivatives_of_its_formula_at_the_ends(tau, dtype):
    def blended(old, new, tau):
        target, source = ({"w": x, "mask": -jnp.inf} for x in (old, new))
        return pt.polyak(target, source=source, tau=tau, key=KEY)["w"].astype(float)

    for differentiate in (jax.grad, jax.jacfwd):
        found = differentiate(blended, (0, 1, 2))(dtype(1), dtype(3), tau)
        assert found == (1 - tau, tau, 2)


def test_stochastic_rounding_with_a_key_for_each_device_keeps_the_derivative():
    @partial(jax.shard_map, mesh=make_mesh((8,)), in_specs=(P("data"), P()), out_specs=P("data"))
    def blended(keys, new):
        return pt.polyak(jnp.ones(1, jnp.bfloat16), source=new, tau=0.25, key=keys[0]).astype(float)

    total = jax.jit(jax.grad(lambda new: blended(jax.random.split(KEY, 8), new).sum()))
    assert total(jnp.ones(1)) == 8 * 0.25


def clipped(gradient, limit, form=pt.Params):
    opt, grads = (
        pt.Optimizer(pt.optim.sgd(1.0), clip_norm=limit),
        {"a": gradient[0], "b": gradient[1:]},
    )
    return -pt.ravel(opt.step(opt.init(form(jax.tree.map(jnp.zeros_like, grads))), grads).params)


@both_forms
def test_clipping_is_right_at_every_magnitude(form):
    sizes = np.float32([1e-37, 1e-25, 1e-11, 1, 1e17, 1e19, 1e29, 7e37])
    gradients = sizes[:, None] * np.float32([3, -4, 4])
    clip = jax.jit(lambda gradient, limit: clipped(gradient, limit, form))
    for limit in np.float32([1e-37, 1e-12, 1, 1e20, 1e38]):
        exact = np.float64(gradients)
        expected = exact * np.minimum(1, limit / np.linalg.norm(exact, axis=1, keepdims=True))
        assert_allclose([clip(gradient, limit) for gradient in gradients], expected, rtol=1e-6)


def test_the_derivative_of_clipping_at_every_magnitude():
    jacobian, direction = jax.jit(jax.jacrev(clipped, (0, 1))), np.array([0.6, 0.8])
    for size, limit in ((0, 1), (5e-12, 1), (5e-30, 1e-30), (5, 1), (5e25, 1e25), (5e18, 1)):
        by_gradient, by_limit = jacobian(np.float32(size * direction), np.float32(limit))
        across = limit / max(size, limit) * (np.eye(2) - np.outer(direction, direction))
        assert_allclose(by_gradient, across if size > limit else np.eye(2), rtol=1e-5)
        assert_allclose(by_limit, direction * (size > limit), rtol=1e-5)


def test_second_derivatives_of_clipping_are_optaxs():
    def plain(gradient, limit):
        return optax.clip_by_global_norm(limit).update(gradient, ())[0]

    ours, theirs = (jax.jit(jax.hessian(f))(jnp.array([3.0, 4.0]), 2.0) for f in (clipped, plain))
    assert_allclose(ours, theirs, atol=1e-6)


def test_clipping_counts_complex_leaves_by_their_magnitude():
    opt = pt.Optimizer(pt.optim.sgd(1.0), clip_norm=1.0, conjugate=False)
    zeros, grads = {"z": jnp.complex64(0), "w": 0.0}, {"z": jnp.complex64(3 + 4j), "w": 12.0}
    found = opt.step(opt.init(zeros), grads).params
    assert [found["z"], found["w"]] == pytest.approx([-(3 + 4j) / 13, -12 / 13])


def test_stats_hold_their_range_and_have_a_gradient_at_zero():
    found = pt.stats({"big": jnp.full(2, 2e38), "small": jnp.array([3e-30, 4e-30])})
    assert_allclose([*found["big"][:2], found["small"].norm], [2e38 * 2**0.5, 2e38, 5e-30], 1e-6)
    for differentiate in (jax.grad, jax.jacfwd):
        gradient = jax.jit(differentiate(lambda w: pt.stats({"w": w})["w"].norm))
        assert gradient(jnp.zeros(2)).tolist() == [0, 0]
        for size in (1e-30, 1, 1e30):
            assert_allclose(gradient(size * jnp.array([3.0, 4.0])), [0.6, 0.8], 1e-6)


def test_a_skipped_step_is_the_identity_to_a_derivative():
    def after(w, rate):
        opt = pt.Optimizer(pt.optim.adam(rate), clip_norm=1.0, skip_nonfinite=True)
        return opt.step(opt.init({"w": w}), {"w": jnp.nan}).params["w"]

    assert jax.grad(after, (0, 1))(1.0, 0.1) == (1, 0)


@both_forms
def test_a_step_that_would_overflow_is_skipped(form):
    opt = pt.Optimizer(pt.optim.adam(0.1), skip_nonfinite=True)
    state = opt.step(opt.init(form({"w": 1.0, "v": 1.0})), {"w": 1e25, "v": 1.0})
    assert dict(opt.step(state, {"w": 1.0, "v": 1.0}).params) == pytest.approx(
        {"w": 0.9, "v": 0.9}, 1e-5
    )
    opt = pt.Optimizer(pt.optim.sgd(1.0), skip_nonfinite=True)
    state = opt.init(form({"w": jnp.float16(60000), "mask": -jnp.inf}))
    assert opt.step(state, {"w": -1e4, "mask": 0.0}).params["w"] == 60000
    assert opt.step(state, {"w": 1e4, "mask": 0.0}).params["w"] == 49984
