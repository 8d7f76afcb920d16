"""Sparse steps on replicas, and on tables that are split over devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import paramtree as pt
from paramtree.sharding import Placement, place, split
from tests.helpers import (
    AXIS_TYPES,
    assert_close,
    assert_laid_out_alike,
    both_axis_types,
    in_two_processes,
    named,
    needs_explicit_vmap,
    pairwise,
)
from tests.sparse.dense import (
    TABLES,
    USERS,
    WORDS,
    assert_dense_on_rows,
    batches,
    compiled,
    first_params,
    looked_up,
    loss,
    sent,
)

pytestmark = pytest.mark.core

ADAM = pt.optim.adam(0.05, eps=1e-4)
WEIGHT = {"weight": lambda batch: batch["mask"].sum()}
OPTIONS = {
    "plain": ({}, {}),
    "clip": ({"clip_norm": 0.05}, {"metrics": True}),
    "skip": ({"skip_nonfinite": True, "constraints": {"users": (-0.2, 0.2)}}, {}),
    "pieces": ({"loss_scale": True}, {"microbatches": 2}),
}
RULES = {
    "whole": {},
    "rows": {TABLES: split(0)},
    "columns": {TABLES: split(1, "model")},
    "both": {"words": P("data", "model"), "users": split(0, "model")},
}


@pytest.fixture(scope="module")
def params():
    return first_params()


def assert_as_on_one_device(step, state, put, opt, params, **options):
    """Follow two steps. `put` brings a batch to the devices."""
    dense = opt.minimize(loss, **options | WEIGHT)
    for batch in batches(2):
        before = pt.copy(opt.init(params), source=jax.device_get(state))
        new, result = step(state, put(batch))
        expected, expected_result = dense(before, batch)
        assert_dense_on_rows(new, expected, before, looked_up(batch), 2e-5)
        assert_close(result.out, expected_result.out)
        assert_laid_out_alike(new, state)
        state = new


@pairwise(mesh=AXIS_TYPES, rules=RULES, options=OPTIONS, packed=[False, True])
def test_a_split_table_stays_split(mesh, rules, options, packed, params):
    arguments, options = options
    opt, placement = pt.Optimizer(ADAM, **arguments), Placement(mesh, rules)
    tree = place(params, placement)
    state = opt.init(pt.pack(tree, max_size=100) if packed else tree)
    step = opt.minimize(loss, sparse=TABLES, **options | WEIGHT)
    put = partial(jax.device_put, device=named(mesh, "data"))
    assert_as_on_one_device(step, state, put, opt, params, **options)


@pytest.mark.optimized
@pairwise(mesh=AXIS_TYPES, rules=RULES, options=OPTIONS)
def test_no_program_holds_or_sends_a_table(mesh, rules, options):
    def large(s, batch):
        words = pt.layers.embedding(s / "words", batch["words"], 2**20, 8).sum(1)
        users = pt.layers.embedding(s / "users", batch["users"], 2**20, 8)
        return pt.layers.dense(s / "head", jnp.tanh(words * users), 1).mean()

    arguments, options = options
    opt, placement = pt.Optimizer(ADAM, **arguments), Placement(mesh, rules)
    batch = jax.device_put(next(batches(1)), named(mesh, "data"))
    abstract = jax.eval_shape(lambda: opt.init(pt.init(large, jax.random.key(0), next(batches(1)))))
    state = jax.tree.map(lambda x, s: x.update(sharding=s), abstract, placement.shardings(abstract))
    program = compiled(opt.minimize(large, sparse=TABLES, **options), state, batch)
    assert 0 < max(map(np.prod, sent(program))) < 1000
    assert program.memory_analysis().temp_size_in_bytes < 10**5
    new, _ = program.output_shardings
    for x, sharding in zip(jax.tree.leaves(state), jax.tree.leaves(new), strict=True):
        assert x.size < 2**20 or x.sharding.is_equivalent_to(sharding, x.ndim)


@both_axis_types
def test_the_state_may_be_split_where_the_table_is_not(mesh, params):
    opt = pt.Optimizer(ADAM)
    state = opt.init(pt.pack(params), placement=Placement(mesh, RULES["rows"]))
    put = partial(jax.device_put, device=named(mesh, "data"))
    assert_as_on_one_device(opt.minimize(loss, sparse=TABLES), state, put, opt, params)


def replicated_step(step, mesh, **kw):
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), **kw))


@pairwise(mesh=AXIS_TYPES, options=OPTIONS, way=["checked", "unchecked", "split by jit"])
def test_replicas_exchange_rows(mesh, options, way, params):
    arguments, options = options
    opt = pt.Optimizer(ADAM, **arguments)
    local = opt.minimize(loss, sparse=TABLES, axis_name="data", **options | WEIGHT)
    kw = {"unchecked": {"check_vma": False}, "split by jit": {"axis_names": {"data"}}}.get(way, {})
    step = replicated_step(local, mesh, **kw)
    rules = {TABLES: split(0, "model")} if way == "split by jit" else {}
    state = opt.init(place(params, Placement(mesh, rules)))
    put = partial(jax.device_put, device=named(mesh, "data"))
    assert_as_on_one_device(step, state, put, opt, params, **options)
    is_explicit = mesh.axis_types[0] == jax.sharding.AxisType.Explicit
    if way == "split by jit" and is_explicit and jax.__version_info__ < (0, 12):
        return  # There a shard_map itself gathers all its arguments, whatever is in it.
    shapes = sent(compiled(step, state, put(next(batches(1)))))
    assert (64, 6) in shapes
    assert not {shape[0] for shape in shapes} & {WORDS, USERS, WORDS // 2, USERS // 2}


@pytest.mark.parametrize("mapped", [jax.vmap, pytest.param(jax.pmap, marks=pytest.mark.slow)])
def test_replicas_of_vmap_and_pmap(mapped, params):
    opt, batch = pt.Optimizer(ADAM), next(batches(1))
    state = opt.init(params)
    step = opt.minimize(loss, sparse=TABLES, axis_name="i", **WEIGHT)
    parts = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    new, _ = mapped(step, in_axes=(None, 0), axis_name="i")(state, parts)
    expected, _ = opt.minimize(loss)(state, batch)
    for replica in pt.unstack(jax.device_get(new)):
        assert_dense_on_rows(replica, expected, state, looked_up(batch))


@pytest.mark.parametrize("mesh", ["auto4x2"], indirect=True)
def test_a_loss_that_takes_its_own_mean_over_devices(mesh):
    def own_mean(tree, ids):
        return jax.lax.pmean(jnp.sin(tree["w"][ids]).mean() + tree["w"][ids[0]].sum(), "data")

    opt, ids = pt.Optimizer(ADAM), np.int32([3, 1, 3, 3, 9, 0, 1, 5])
    state = opt.init(jax.device_put({"w": jnp.arange(24.0).reshape(12, 2)}, named(mesh)))
    found, expected = (
        replicated_step(opt.minimize(own_mean, scope=False, sparse=sparse), mesh)(state, ids)[0]
        for sparse in ("w", None)
    )
    assert_dense_on_rows(found, expected, state, {"w": ids})


@needs_explicit_vmap
@both_axis_types
def test_a_population_may_be_split_over_its_members(mesh):
    opt = pt.Optimizer(ADAM)
    step = opt.minimize(lambda p, i: jnp.sin(p["w"][i]).sum(), scope=False, sparse="w")
    states = pt.stack([opt.init({"w": jnp.full((9, 2), n / 2)}) for n in range(4)])
    ids = np.int32(np.arange(12).reshape(4, 3) ** 2 % 9)
    members = jax.jit(jax.vmap(step))
    assert_close(members(*jax.device_put((states, ids), named(mesh, "data"))), members(states, ids))


JOB = """
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, PartitionSpec as P
from tests.sparse.dense import *

opt = pt.Optimizer(pt.optim.adam(0.05, eps=1e-4), clip_norm=0.1, skip_nonfinite=True)
params, weight = first_params(), lambda batch: batch["mask"].sum()
dense = opt.minimize(loss)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("data",), (kind,))
    split = {"words": pt.sharding.split(0), "users": pt.sharding.split(1)}
    replica = opt.minimize(loss, sparse=TABLES, axis_name="data", weight=weight)
    replicas = jax.shard_map(replica, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    for rules, step in ((split, opt.minimize(loss, sparse=TABLES)), ({}, jax.jit(replicas))):
        placement = pt.sharding.Placement(mesh, rules)
        state = opt.init(pt.sharding.place(params, placement))
        for batch in batches(2):
            before = process_allgather(state, tiled=True)
            own = jax.tree.map(lambda x: np.split(x, 2)[rank], batch)
            state, _ = step(state, placement.batch(own))
            found = process_allgather(state, tiled=True)
            assert_dense_on_rows(found, dense(before, batch)[0], before, looked_up(batch), 2e-5)
"""


@pytest.mark.slow
def test_two_processes_take_the_step_of_one():
    in_two_processes(JOB, JAX_NUM_CPU_DEVICES="1")
