import socket
import subprocess
import sys
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import paramtree as pt
from paramtree.sharding import Placement, fsdp, split
from tests.helpers import MESHES, assert_close, assert_laid_out_alike, compilations, named, raises
from tests.sharding import model

KEYS = [jax.random.key(i) for i in range(3)]
FSDP = {"**": fsdp(min_size=32)}


def placements(recipe, mesh):
    over = mesh.axis_names[-1]
    tensor = {"emb": split(0, over), "fc1": split(-1, over), "fc2/w": split(0, over)}
    of_state = Placement(mesh, FSDP) if recipe == "sharded state" else None
    return Placement(mesh, {"fsdp": FSDP, "tensor": tensor}.get(recipe)), of_state


@cache
def on_one_device(rules, microbatches=1):
    opt, state = model.start(rules)
    return model.train(
        opt.minimize(model.loss, microbatches=microbatches), state, model.BATCH, KEYS
    )


RECIPES = ["data", "fsdp", "tensor", "sharded state"]
# The mix holds all three optimizers and runs everywhere. Each alone meets every recipe and mesh.
CASES = [
    (mesh, recipe, "mix", packed)
    for mesh in MESHES
    for recipe in RECIPES
    for packed in (False, True)
]
CASES += [
    (list(MESHES)[(i + j) % 4], recipe, rules, (i + j) % 3 == 0)
    for i, recipe in enumerate(RECIPES)
    for j, rules in enumerate(["sgd", "adam", "rmsprop"])
]


@pytest.mark.parametrize(("mesh_name", "recipe", "rules", "packed"), CASES)
def test_every_recipe_gives_the_one_device_result_and_compiles_once(
    mesh_name, recipe, rules, packed
):
    placement, state_placement = placements(recipe, MESHES[mesh_name]())
    opt, first = model.start(rules, placement, state_placement, packed)
    layout, batch = jax.tree.map(lambda x: x.sharding, first), placement.batch(model.BATCH)
    with compilations() as seen:
        state = model.train(opt.minimize(model.loss, donate=True), first, batch, KEYS)
    assert len(seen) == 1
    assert_close(jax.device_get(state), on_one_device(rules))
    assert_laid_out_alike(state, layout)
    whole = [
        all(x.is_fully_replicated for x in jax.tree.leaves(part))
        for part in (state.params, state.opt_state)
    ]
    assert whole == [recipe in ("data", "sharded state"), recipe == "data"]


def test_microbatches_and_a_users_own_jit_under_set_mesh(mesh):
    placement = Placement(mesh, FSDP)
    with jax.set_mesh(mesh):
        state = jax.jit(lambda: model.start("mix", placement, placement)[1])()
        assert_laid_out_alike(state, placement.shardings(state))
        step = pt.Optimizer(model.RULES["mix"], clip_norm=1.0).minimize(model.loss, microbatches=2)
        train = jax.jit(partial(model.train, step), out_shardings=placement.shardings(state))
        state = train(state, placement.batch(model.BATCH), KEYS)
    assert_close(state, on_one_device("mix", 2))


@pytest.mark.parametrize("through", ["sharded batch", "axis_name"])
def test_batch_norm_over_devices_is_batch_norm_over_the_whole_batch(mesh, through):
    x = np.float32(np.random.default_rng(0).normal(size=(16, 3)) + np.arange(16)[:, None])
    params = pt.init(pt.layers.batch_norm, KEYS[0], x, mode="train")

    def norm(params, x, axis_name=None):
        result = pt.run(pt.layers.batch_norm, params, x, mode="train", axis_name=axis_name)
        return result.out, result.state

    def outcome(norm, params, x):
        def loss(trained, x):
            y, state = norm(params.set(trained), x)
            return jnp.sin(y).sum(), (y, state)

        return jax.grad(loss, (0, 1), has_aux=True)(params.select(pt.tagged("trainable")), x)

    specs = {
        "in_specs": (PartitionSpec(), PartitionSpec("data")),
        "out_specs": (PartitionSpec("data"), PartitionSpec()),
    }
    spread = (
        jax.shard_map(partial(norm, axis_name="data"), mesh=mesh, **specs)
        if through == "axis_name"
        else norm
    )
    actual = jax.jit(partial(outcome, spread))(
        jax.device_put(params, named(mesh)), Placement(mesh).batch(x)
    )
    assert_close(actual, jax.jit(partial(outcome, norm))(params, x))


def test_two_processes_train_to_the_one_process_result(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    files = [tmp_path / "state", tmp_path / "state.safetensors"]
    logs, workers = [tmp_path / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as out:
                command = [sys.executable, model.__file__, address, str(rank), *files]
                workers.append(subprocess.Popen(command, stdout=out, stderr=out))
        for worker, log in zip(workers, logs, strict=True):
            assert worker.wait(timeout=180) == 0, log.read_text()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    expected, four = on_one_device("mix"), Placement(jax.devices("cpu")[:4], {"**/fc1/w": split(0)})
    for file in files:
        for like in (None, expected):
            assert_close(pt.load(file, like), expected)
            assert_close(spread := pt.load(file, like, placement=four), expected)
            assert {len(x.devices()) for x in jax.tree.leaves(spread)} == {4}


def test_mistakes_on_explicit_axes_get_a_remedy():
    def loss(s, x):
        return pt.layers.dense(s, x, 1).mean()

    placement, opt = Placement(MESHES["explicit8"]()), pt.Optimizer(pt.optim.sgd(0.1))
    x = placement.batch(np.ones((24, 2), np.float32))
    params = pt.init(loss, KEYS[0], np.ones((1, 2), np.float32))
    with pytest.raises(Exception, match=r"pt\.sharding\.place"):
        opt.minimize(loss)(opt.init(params), x)
    with raises(ValueError, "12 rows", "multiple of 16"):
        opt.minimize(loss, microbatches=2)(opt.init(pt.sharding.place(params, placement)), x)


def test_skipping_with_state_that_is_split_otherwise_than_its_parameter(mesh):
    opt = pt.Optimizer(pt.optim.adam(0.5), clip_norm=1e30, skip_nonfinite=True)
    params = pt.sharding.place(pt.Params({"w": jnp.ones(64)}), Placement(mesh))
    state = opt.init(params, placement=Placement(mesh, FSDP))
    for size, expected in ((jnp.nan, 1), (1e25, 1), (1.0, 0.5)):
        state = opt.step(state, params.set({"w": np.full(64, size)}))
        assert_close(state.params, {"w": np.full(64, expected)})
