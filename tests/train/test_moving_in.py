"""A job that ran under Flax and optax, or under version 0.2.0, goes on."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import train_state

import paramtree as pt
from tests.helpers import ROOT, assert_close, assert_same, notices, pairwise, raises
from tests.train.frameworks import X, Y, error, flax_linen, flax_nnx

BATCHES = list(zip(X, Y, strict=True))
RATE = optax.cosine_decay_schedule(0.01, 150)
TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, weight_decay=0.1))


class LinenState(train_state.TrainState):
    batch_stats: dict


@jax.jit
def linen_step(state, batch):
    def loss(params):
        result = flax_linen().loss({"params": params, "batch_stats": state.batch_stats}, batch)
        return result.out, result.state

    grads, stats = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **stats)


@nnx.jit
def nnx_step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(lambda model: error(model(batch[0]), batch))(model))


@cache
def run(make):
    """The model and Flax's state after 100 steps, and the model after ten more."""
    if make is flax_linen:
        state, ends = LinenState.create(apply_fn=None, tx=TX, **make().tree), []
        for batches in (BATCHES * 10, BATCHES):
            for batch in batches:
                state = linen_step(state, batch)
            ends.append(({"params": state.params, "batch_stats": state.batch_stats}, state))
    else:
        model, ends = nnx.clone(make().tree), []
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        for batches in (BATCHES * 10, BATCHES):
            for batch in batches:
                nnx_step(model, optimizer, batch)
            ends.append(nnx.clone((model, optimizer)))
    return *ends[0], ends[1][0]


def from_bytes(old, folder):
    tree = nnx.to_pure_dict(nnx.state(old)) if isinstance(old, nnx.Optimizer) else old
    (folder / "old.msgpack").write_bytes(serialization.to_bytes(tree))
    return pt.load(folder / "old.msgpack")


def from_orbax(old, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        tree = nnx.state(old) if isinstance(old, nnx.Optimizer) else old
        checkpointer.save(folder / "old", {"optimizer": tree, "epoch": 3})
    with raises(ValueError, "pt.load(path).scope('optimizer')"):
        pt.Optimizer(TX).init({"w": 1.0}, carry=pt.load(folder / "old"))
    return pt.load(folder / "old").scope("optimizer")


def from_our_file(old, folder):
    pt.save(folder / "old.safetensors", old)
    return pt.load(folder / "old.safetensors")


def ten_steps(opt, state, loss):
    step = opt.minimize(loss, scope=False)
    for batch in BATCHES:
        state, _ = step(state, batch)
    return state


@pytest.mark.slow
@pytest.mark.parametrize("make", [flax_linen, flax_nnx])
@pytest.mark.parametrize("source", [lambda old, _: old, from_bytes, from_orbax, from_our_file])
def test_the_next_steps_are_those_of_the_run_that_stayed(make, source, tmp_path, caplog):
    (model, old, expected), opt = run(make), pt.Optimizer(TX)
    state = ten_steps(opt, opt.init(model, carry=source(old, tmp_path)), make().loss)
    assert_close(state.params, expected)
    assert state.step == 110
    assert not notices(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("make", [flax_linen, flax_nnx])
def test_it_moves_into_our_adam_packed_and_beside_a_target(make, caplog):
    (model, old, expected), loss = run(make), make().loss
    opt = pt.Optimizer(pt.optim.adamw(RATE, weight_decay=0.1), where="online", clip_norm=1.0)
    both = {"online": model, "target": pt.clone(model)}

    def nested(packed, batch):
        result = loss(packed.to_tree(both)["online"], batch)
        return pt.Result(result.out, state={"online": result.state})

    first = opt.init(pt.pack(both), carry=old)
    assert_close(ten_steps(opt, first, nested).params, {"online": expected, "target": model})
    assert not notices(caplog)


LAYER = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}


def stepped(tx, params=LAYER):
    old = train_state.TrainState.create(apply_fn=None, params=params, tx=tx)
    return old.apply_gradients(grads=jax.tree.map(lambda x: -3 * x, params))


OTHERS = {
    "no state": optax.sgd(0.1),
    "momentum": optax.chain(optax.zero_nans(), optax.sgd(RATE, 0.9)),
    "labels": optax.partition({"a": TX, "b": optax.rmsprop(0.1)}, {"kernel": "a", "bias": "b"}),
    "accumulating": optax.MultiSteps(TX, 2),
    "injected": optax.inject_hyperparams(optax.adam)(RATE),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS)
def test_a_bare_optax_state_of_any_kind_moves_in(case, caplog):
    old, opt = stepped(OTHERS[case]), pt.Optimizer(OTHERS[case])
    variables = {"params": old.params, "batch_stats": {"mean": 1.0}}
    state = opt.init(variables, carry=pt.TrainState(old.params, old.opt_state, old.step))
    expected = old.apply_gradients(grads=LAYER).params
    assert_close(opt.step(state, {"params": LAYER}).params["params"], expected)
    assert not notices(caplog)


@pytest.mark.parametrize("count", [np.float32(1), 1.0, 1])
def test_counts_may_be_floats_as_those_of_pytorch_are(count):
    old, opt = stepped(optax.adam(0.1)), pt.Optimizer(pt.optim.adam(0.1))
    moments = old.opt_state[0]._replace(count=count)
    state = opt.init(old.params, carry=pt.TrainState(old.params, moments, 1.0))
    assert_same((state.opt_state.rules[0], state.step), (old.opt_state, jnp.int32(1)))


def test_a_state_that_fits_no_scope_or_two_raises(caplog):
    old, opt = stepped(optax.adam(0.1)), pt.Optimizer(pt.optim.adam(0.1))
    with raises(ValueError, "fits each of", "actor, critic", "where="):
        opt.init({"actor": LAYER, "critic": LAYER}, carry=old)
    with raises(ValueError, "no path in carry=", "opt_state/0/mu/bias", "trains: w"):
        opt.init({"w": jnp.ones(2)}, carry=old)
    with raises(ValueError, "head", "keep_count=True"):
        opt.init(LAYER | {"head": jnp.ones(2)}, carry=old)
    with raises(TypeError, "nnx.Optimizer", "not this str"):
        opt.init(LAYER, carry="run.safetensors")
    assert opt.init({"kernel": LAYER["kernel"]}, carry=old).opt_state.rules[0][0].count == 1
    assert "Dropped:\n  bias  mu, nu" in notices(caplog)[0]


# What version 0.2.0 stored after three steps.

FIXTURES = ROOT / "tests" / "data" / "frameworks2"
ADAMW = optax.adamw(0.01, weight_decay=0.1)


def assert_goes_on(opt, state, make):
    step = opt.minimize(make().loss, scope=False)
    for batch in BATCHES[3:]:
        state, _ = step(state, batch)
    assert_close(state.params, make().own_loop(ADAMW, BATCHES))


@pytest.mark.parametrize("make", [flax_linen, flax_nnx])
def test_a_file_of_the_last_release_trains_on(make):
    opt, file = pt.Optimizer(ADAMW), FIXTURES / f"{make.__name__}.safetensors"
    assert_goes_on(opt, pt.load(file, like=opt.init(make().tree)), make)


@pytest.mark.slow
@pytest.mark.parametrize("view", [None, "params", "tree"])
def test_a_pickle_of_the_last_release_trains_on(view):
    state = pickle.loads((FIXTURES / "flax_linen.pickle").read_bytes())
    assert_goes_on(pt.Optimizer(ADAMW, view=view), state, flax_linen)


@pytest.mark.parametrize("make", [flax_linen, flax_nnx])
def test_a_file_with_moments_for_statistics_is_told_the_way_on(make, caplog):
    opt, file = pt.Optimizer(ADAMW), FIXTURES / f"{make.__name__}_all_trained.safetensors"
    with raises(ValueError, "/mean", "opt.init(params, carry=saved)", "scope='params'"):
        pt.load(file, like=opt.init(make().tree))
    saved = pt.load(file)
    state = opt.init(pt.load(file, like=make().tree, scope="params"), carry=saved)
    kept = pt.Params.from_tree(state)
    assert_same(kept, saved.drop(["opt_state/**/mean", "opt_state/**/var"]))
    assert "Dropped" in notices(caplog)[0]


@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.sgd(0.1)], ids=["adam", "sgd"])
@pytest.mark.parametrize("way", ["memory", "jit", "file"])
def test_the_loss_scale_of_a_flax_job_is_carried(tmp_path, caplog, tx, way):
    from flax.training import dynamic_scale, train_state

    class Job(train_state.TrainState):
        scaler: dynamic_scale.DynamicScale

    scaler = dynamic_scale.DynamicScale(scale=128.0, fin_steps=1500)
    old = Job.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=tx, scaler=scaler)
    if way == "file":
        pt.save(tmp_path / "job.safetensors", old)
        old = pt.load(tmp_path / "job.safetensors")
    init = pt.Optimizer(tx, loss_scale=True).init
    state = (jax.jit(init) if way == "jit" else init)({"w": jnp.ones(2)}, carry=old)
    assert (*state.opt_state.loss_scale, notices(caplog)) == (128, 1500, [])
    pt.Optimizer(tx).init(state.params, carry=old)
    assert "loss_scale" in notices(caplog)[0]


@pairwise(
    form=[dict, pt.pack],
    inject=[False, True],
    name=["b1", "ns_coeffs", "hyperparams", "hyperparams/b1", "count"],
)
def test_a_parameter_may_have_a_name_that_optax_uses(tmp_path, name, inject, form):
    params = pt.Params({name: jnp.ones(2)}).to_nested()
    tx = (optax.inject_hyperparams(optax.adam) if inject else optax.adam)(0.1)
    old = pt.TrainState(params, tx.update(params, tx.init(params))[1], jnp.int32(1))
    opt = pt.Optimizer(pt.optim.adam(0.1, tunable=inject))
    state = opt.init(form(params), carry=old)
    pt.save(file := tmp_path / "state.safetensors", state)
    for found in (state, opt.init(form(params), carry=pt.load(file))):
        moments = pt.Params.from_tree(found).select(f"**/mu/{name}")
        np.testing.assert_allclose(*moments.values(), 0.1, rtol=1e-5)


@pytest.mark.parametrize("scope", ["", "params/", "model/params/"])
@pytest.mark.parametrize("kind", ["flax", "bare", "file"])
def test_optaxs_copy_of_the_parameters_does_not_pull_new_values_back(kind, scope, tmp_path):
    tx = optax.contrib.schedule_free_sgd(0.1)
    old = train_state.TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=tx)
    for _ in range(5):
        old = old.apply_gradients(grads={"w": jnp.ones(2)})
    new = {f"{scope}w": old.params["w"].at[0].set(100.0)}
    carry = old
    if kind == "bare":
        carry = pt.TrainState({f"{scope}w": old.params["w"]}, old.opt_state, old.step)
    if kind == "file":
        (file := tmp_path / "old.msgpack").write_bytes(serialization.to_bytes(old))
        carry = pt.load(file)
    opt = pt.Optimizer(tx)
    state = opt.init(new, carry=carry)
    for _ in range(5):
        state = opt.step(state, {f"{scope}w": jnp.zeros(2)})
        old = old.apply_gradients(grads={"w": jnp.zeros(2)})
    assert_close(state.params[f"{scope}w"], np.array([100.0, old.params["w"][1]]))
