"""`axis_name=`: every replica takes the step of one device on the whole batch."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import Mesh

import paramtree as pt
from tests.helpers import assert_close, assert_same, in_two_processes, pairwise, raises

pytestmark = pytest.mark.core

N, KEY, ZEROS = 4, jax.random.key(0), pt.initializers.zeros()
MESH = Mesh(np.array(jax.devices()[:N]), ("d",))
SGD = pt.Optimizer(pt.optim.sgd(1.0))


def shard_mapped(fn, check_vma=True, n=N):
    def own(shared, rows):
        return jax.tree.map(lambda x: x[None], fn(shared, jax.tree.map(lambda x: x[0], rows)))

    mesh = Mesh(MESH.devices[:n], ("d",))
    return jax.jit(
        jax.shard_map(own, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"), check_vma=check_vma)
    )


def nested(outer, fn):
    """Two replicas in a `vmap`, on each of the devices of `outer`."""

    def run(shared, rows):
        pairs = jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[1:]), rows)
        found = outer(jax.vmap(fn, (None, 0), axis_name="v"))(shared, pairs)
        return jax.tree.map(lambda x: x.reshape(N, *x.shape[2:]), found)

    return run


def pmapped(fn):
    return jax.pmap(fn, "d", in_axes=(None, 0))


# Each runs `fn(shared, rows)` on N replicas, and stacks their results.
MAPS = {
    "pmap": (pmapped, "d"),
    "vmap": (lambda fn: jax.jit(jax.vmap(fn, (None, 0), axis_name="d")), "d"),
    "pmap and vmap": (partial(nested, pmapped), ("d", "v")),
    "shard_map": (shard_mapped, "d"),
    "shard_map unchecked": (partial(shard_mapped, check_vma=False), "d"),
}
every_map = pytest.mark.parametrize(("mapped", "axes"), MAPS.values(), ids=MAPS)

# Ten batches of two microbatches, with three rows on each replica. One piece is all padding.
_rng = np.random.default_rng(0)
X = np.float32(_rng.normal(size=(N, 10, 6, 3)) + np.arange(N)[:, None, None, None])
MASK = np.float32(_rng.random((N, 10, 6)) < 0.7)
MASK[1, :, :3] = 0


def masked_mean(errors, mask):
    return (errors * mask).sum() / jnp.maximum(mask.sum(), 1)


def scoped(s, batch, axes):
    x, mask = batch
    h = pt.layers.dense(
        s / "fc", pt.layers.running_norm(s / "obs", x, update=True), 4, use_bias=False
    )
    h = pt.layers.batch_norm(s / "bn", h, mode="train", axis_name=axes)
    s.add_loss("size", masked_mean(h[:, 0] ** 2, mask))
    return masked_mean((jnp.tanh(h).sum(-1) - x[:, 0]) ** 2, mask)


def nnx_net(axes):
    nnx = pytest.importorskip("flax.nnx")
    fc = nnx.Linear(3, 4, use_bias=False, rngs=nnx.Rngs(0))
    return nnx.Dict(fc=fc, bn=nnx.BatchNorm(4, momentum=0.9, axis_name=axes, rngs=nnx.Rngs(0)))


def of_module(net, batch):
    x, mask = batch
    return masked_mean((jnp.tanh(net.bn(net.fc(x))).sum(-1) - x[:, 0]) ** 2, mask)


def ten_steps(form, axes):
    """The first state, and a function of it and of ten batches."""
    opt = pt.Optimizer(pt.optim.adam(0.05, eps=1e-3), clip_norm=0.5)
    options = {"microbatches": 2, "weight": lambda batch: batch[1].sum(), "metrics": True}
    if form == "nnx":
        params = nnx_net(axes)
        step = opt.minimize(of_module, scope=False, axis_name=axes, **options)
    else:
        loss = partial(scoped, axes=axes)
        params = pt.init(loss, KEY, (X[0, 0], MASK[0, 0]))
        params = pt.pack(params) if form == "packed" else params
        step = opt.minimize(loss, axis_name=axes, **options)

    def run(state, batches):
        state, results = lax.scan(step, state, batches)
        return state, results.loss, results.metrics["grad_norm"]

    return opt.init(params), run


def whole_batches():
    """Each microbatch has its rows of every replica."""
    pieces = (x.reshape(N, 10, 2, 3, *x.shape[3:]) for x in (X, MASK))
    return tuple(np.moveaxis(x, 0, 2).reshape(10, 6 * N, *x.shape[4:]) for x in pieces)


@cache
def on_one_device(form):
    state, run = ten_steps(form, None)
    return jax.jit(run)(state, whole_batches())


@pairwise(form=["params", "packed", "nnx"], how=list(MAPS))
def test_ten_steps_equal_one_device_on_the_whole_batch(how, form):
    mapped, axes = MAPS[how]
    state, run = ten_steps(form, axes)
    found = jax.device_get(mapped(run)(state, (X, MASK)))
    first, *others = (jax.tree.map(lambda x, i=i: x[i], found) for i in range(N))
    assert_close(first, on_one_device("params" if form == "packed" else form), 2e-4)
    assert (first[2] > 0.5).all()
    for other in others:
        assert_same(other, first)


def test_the_step_of_one_device_is_that_of_plain_optax():
    def loss(w, x, mask):
        return (jnp.tanh(x @ w) ** 2 * mask).sum() / mask.sum()

    tx, w = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0)), jnp.ones(3) / 4
    x, mask = X[:, 0], MASK[:, 0] * (np.arange(N) > 0)[:, None]  # The first replica's loss is NaN.
    value, grads = jax.value_and_grad(loss)(w, x.reshape(-1, 3), mask.reshape(-1))
    opt = pt.Optimizer(pt.optim.sgd(1.0), clip_norm=0.1)
    step = opt.minimize(
        lambda w, batch: loss(w, *batch), scope=False, weight=lambda b: b[1].sum(), axis_name="d"
    )
    state, result = shard_mapped(step)(opt.init(w), (x, np.float32(mask)))
    np.testing.assert_allclose(state.params, [w + tx.update(grads, tx.init(w))[0]] * N, 1e-5)
    np.testing.assert_allclose(result.loss, [value] * N, 1e-5)


@every_map
def test_value_and_grad_averages_all_but_aux(mapped, axes):
    def loss(s, x, own_mean):
        for name in ("unwritten", "mean", "same"):
            s.state(name, (), ZEROS)
        s.assign("mean", x.astype(jnp.float16))
        s.assign("same", 0.1)
        value = s.param("w", (), ZEROS) * x
        return lax.pmean(value, axes) if own_mean else value, x

    params = pt.init(partial(loss, own_mean=False), KEY, jnp.zeros(())).set({"w": 2.0})
    grad = pt.value_and_grad(loss, has_aux=True, axis_name=axes)

    def both(params, x):
        return [grad(params.set({"unwritten": x}), x, own_mean) for own_mean in (False, True)]

    rows = np.float32([1, 2, 3, 6])
    for result, grads in mapped(both)(params, rows):
        assert_same(
            (grads, result.out, result.aux), ({"w": [3.0] * np.ones(N)}, 6 * np.ones(N), rows)
        )
        assert_same(
            result.state, {"unwritten": rows, "mean": np.full(N, 3.0), "same": np.full(N, 0.1)}
        )


@every_map
def test_a_nan_on_one_replica_drops_the_step_on_all(mapped, axes):
    opts = [
        pt.Optimizer(pt.optim.sgd(1.0), **{name: True}) for name in ("skip_nonfinite", "loss_scale")
    ]
    steps = [opt.minimize(lambda w, x: w * x, scope=False, axis_name=axes) for opt in opts]

    def two_steps(states, xs):
        return [lax.scan(step, state, xs)[0] for step, state in zip(steps, states, strict=True)]

    xs = np.float32([[1, 1], [2, 2], [np.nan, 3], [6, 6]])
    skipped, scaled = mapped(two_steps)([opt.init(jnp.zeros(())) for opt in opts], xs)
    assert skipped.params.tolist() == scaled.params.tolist() == [-3] * N
    assert scaled.opt_state.loss_scale.value.tolist() == [2**15] * N


@every_map
def test_no_two_replicas_draw_the_same_mask(mapped, axes):
    nnx = pytest.importorskip("flax.nnx")
    noisy = nnx.Dict(w=nnx.Param(jnp.ones(())), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def loss(net, x, key):
        masks = jnp.stack([net.drop(x[0]), pt.layers.dropout(key, x[0], 0.5)])
        return pt.Result(net.w * x.sum(), nnx.state(net, nnx.RngState), aux=masks)

    step = SGD.minimize(loss, scope=False, microbatches=2, axis_name=axes)

    def run(state, x):
        new, result = step(state, x, KEY)
        stream = new.params.drop.rngs
        return result.aux, stream.key[...] == state.params.drop.rngs.key[...], stream.count[...]

    masks, is_unfolded, count = mapped(run)(SGD.init(noisy), np.ones((N, 2, 64), np.float32))
    assert len(np.unique(np.reshape(masks, (-1, 64)), axis=0)) == N * 2 * 2
    assert (is_unfolded.tolist(), count.tolist()) == ([True] * N, [2] * N)


def test_a_key_is_folded_unless_it_is_a_row_of_the_batch():
    def loss(w, batch):
        return w, jax.tree.map(jax.random.key_data, batch)

    step, rows = (
        SGD.minimize(loss, scope=False, has_aux=True, axis_name="d"),
        jax.random.split(KEY, N),
    )
    one, own = MAPS["vmap"][0](lambda s, k: step(s, (KEY, k))[1].aux)(SGD.init(1.0), rows[:, None])
    assert_same(one, np.stack([jax.random.key_data(jax.random.fold_in(KEY, i)) for i in range(N)]))
    assert_same(own[:, 0], jax.random.key_data(rows))


def test_a_key_that_the_loss_advances_needs_the_tag():
    def loss(s, x):
        key, now = jax.random.split(s.state("key", (), lambda key, *_: key, dtype=KEY.dtype))
        s.assign("key", key)
        return s.param("w", (), ZEROS) * x, jax.random.normal(now)

    params, step = pt.init(loss, KEY, 1.0), SGD.minimize(loss, has_aux=True, axis_name="d")
    with raises(ValueError, "key", "'rng'"):
        shard_mapped(step)(SGD.init(params), X[:, 0, 0, 0])
    run = shard_mapped(lambda state, xs: lax.scan(step, state, xs)[1].aux)
    assert len(np.unique(run(SGD.init(params.tag("key", "rng")), X[:, :3, 0, 0]))) == 3 * N


def test_running_norm_takes_the_axes_of_the_step_also_in_a_function_that_was_traced_before():
    norm = partial(pt.layers.running_norm, update=True)
    run, params = jax.jit(partial(pt.run, norm)), pt.init(norm, KEY, X[0, 0])

    def both(tree, x):
        def loss(tree):
            return pt.Result(tree["w"], run(tree.drop("w"), x).state)

        alone = loss(tree).state
        return alone, pt.value_and_grad(loss, scope=False, axis_name="d")(tree)[0].state

    alone, joined = MAPS["vmap"][0](both)(pt.merge(params, {"w": 1.0}), X[:, 0])
    assert (alone["count"].tolist(), joined["count"].tolist()) == ([6] * N, [6 * N] * N)
    np.testing.assert_allclose(joined["var"][0], X[:, 0].var((0, 1)), 1e-5)


def test_microbatches_keep_state_that_does_not_vary_so_without_axis_name():
    def loss(s, x):
        y = pt.layers.batch_norm(s, x, mode="train", axis_name="d")
        return lax.pmean((y * x).mean(), "d")

    state, x = (
        SGD.init(pt.init(pt.layers.batch_norm, KEY, X[0, 0], mode="eval")),
        X[:, 0].reshape(-1, 3),
    )
    found, expected = (
        jax.jit(jax.shard_map(step, mesh=MESH, in_specs=(P(), P("d")), out_specs=P()))(state, x)[0]
        for step in (SGD.minimize(loss, microbatches=2, axis_name=axes) for axes in (None, "d"))
    )
    assert_close(found, expected)


@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_step_takes_one_all_reduce(microbatches):
    def loss(s, x):
        y = pt.layers.batch_norm(s / "bn", pt.layers.dense(s / "fc", x, 2), mode="train")
        return (y**3).mean()

    step = SGD.minimize(loss, microbatches=microbatches, axis_name="d")
    state = SGD.init(pt.pack(pt.init(loss, KEY, X[0, 0])))
    assert shard_mapped(step).lower(state, X[:, 0]).compile().as_text().count(" all-reduce(") == 1


def count_rows(s, x, *_):
    s.assign("n", s.state("n", (), ZEROS, dtype=jnp.int32) + (x > 0).sum())
    return s.param("w", (), ZEROS) * x.sum()


def test_what_would_be_summed_or_would_drift_raises():
    params, x = pt.init(count_rows, KEY, X[0]), X[:, 0, 0]
    state, step = SGD.init(params), SGD.minimize(count_rows, axis_name="d")
    for fn, first in ((SGD.minimize(count_rows), state), (pt.value_and_grad(count_rows), params)):
        with raises(ValueError, "w", "sum of the devices' gradients", "add 'd' to axis_name="):
            shard_mapped(fn)(first, x)
    with raises(ValueError, "w  varies over 'd'", "same parameters"):
        shard_mapped(lambda x, state: step(state, x))(x, pt.stack([state] * N))
    with raises(ValueError, "n  varies over 'd'", "psum"):
        shard_mapped(step)(state, x)
    with raises(TypeError, "extra/0", "each replica", "jax.random.key"):
        shard_mapped(lambda state, x: step(state, x, jax.random.PRNGKey(0)))(state, x)
    both = SGD.minimize(lambda w, x: w * x.sum(), scope=False, axis_name=("d", "v"))
    with raises(ValueError, "vmap axis 'v'", "check_vma=False"):
        nested(partial(shard_mapped, n=2), both)(SGD.init(0.0), x)
    unchecked = nested(partial(shard_mapped, n=2, check_vma=False), both)
    np.testing.assert_allclose(unchecked(SGD.init(0.0), x)[0].params, -x.sum(1).mean(), 1e-6)
    with raises(ValueError, "axis_name='d'", "inside a shard_map"):
        step(state, x)


def test_a_replica_with_nothing_but_padding_writes_no_state():
    def loss(s, batch):
        s.state("mean", (), ZEROS)
        s.assign("mean", masked_mean(*batch))
        return s.param("w", (), ZEROS)

    step = shard_mapped(SGD.minimize(loss, weight=lambda batch: batch[1].sum(), axis_name="d"))
    state, x = SGD.init(pt.init(loss, KEY, (X, X)).set({"mean": 7.0})), np.float32([1, 2, 3, 6])
    for mask, mean in (([0, 1, 0, 1], 4), ([0, 0, 0, 0], 7)):
        assert step(state, (x, np.float32(mask)))[0].params["mean"].tolist() == [mean] * N


def test_a_model_that_shard_map_has_split_is_not_clipped_in_parts():
    mesh, x = Mesh(MESH.devices.reshape(2, 2), ("d", "m")), np.float32([[30, 40]] * 2)
    opt, w = pt.Optimizer(pt.optim.sgd(1.0), clip_norm=1.0), {"w": jnp.zeros(2)}
    specs = pt.TrainState({"w": P("m")}, P(), P())
    by_hand = opt.minimize(lambda p, x: lax.psum(x[0] @ p["w"], "m"), scope=False, axis_name="d")
    with raises(ValueError, "w", "its part alone", "axis_names="):
        jax.shard_map(by_hand, mesh=mesh, in_specs=(specs, P("d", "m")), out_specs=P())(
            opt.init(w), x
        )
    step = opt.minimize(lambda p, x: x[0] @ p["w"], scope=False, axis_name="d")
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("d")), out_specs=P(), axis_names={"d"})
    placed = pt.sharding.place(w, pt.sharding.Placement(mesh, {"w": P("m")}))
    assert_close(jax.jit(mapped)(opt.init(placed), x)[0].params, {"w": np.array([-0.6, -0.8])})


JOB = """
from jax import P
from tests.helpers import assert_close
from tests.train import test_replicas as t
state, run = t.ten_steps("packed", "data")
placement = pt.sharding.Placement(jax.devices())
rows = [np.concatenate(x[2 * rank : 2 * rank + 2], axis=1) for x in (t.X, t.MASK)]
mapped = jax.shard_map(run, mesh=placement.mesh, in_specs=(P(), P(None, "data")), out_specs=P())
found = jax.jit(mapped)(pt.sharding.place(state, placement), placement.batch(tuple(rows), axis=1))
assert_close(jax.tree.map(np.asarray, found), t.on_one_device("params"), 2e-4)
"""


@pytest.mark.slow
def test_two_processes_take_the_same_steps():
    in_two_processes(JOB, JAX_NUM_CPU_DEVICES="2")
