"""What a compiled step leaves on each device, and what it sends."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree.sharding import Placement, fsdp, split
from tests.helpers import (
    AXIS_TYPES,
    BOTH_FORMS,
    EAGER_AND_JIT,
    assert_close,
    both_axis_types,
    named,
    pairwise,
)

pytestmark = pytest.mark.core

KEY = jax.random.key(0)
SGD = pt.Optimizer(pt.optim.sgd(1.0))


def program(step, state, batch):
    shardings = jax.tree.map(lambda x: x.sharding, state)
    jitted = jax.jit(lambda state, batch: step(state, batch)[0], out_shardings=shardings)
    return jitted.lower(state, batch).compile().as_text()


@both_axis_types
@pytest.mark.parametrize(
    ("form", "pieces", "axis", "through"),
    [
        (pt.Params, 4, 0, jax.jit),
        (pt.pack, 8, 0, None),
        (pt.Params, 2, 1, None),
        (pt.Params, 3, 0, None),
    ],
)
def test_microbatches_are_consecutive_rows_on_all_devices(mesh, form, pieces, axis, through):
    def loss(s, x):
        h = jnp.tanh(pt.layers.dense(s, x, 5))
        jax.debug.inspect_array_sharding(h, callback=lambda s: held.add(s.shard_shape(h.shape)))
        return jnp.mean(h**2), x

    held, placement = set(), Placement(mesh)
    x = np.moveaxis(np.random.default_rng(0).normal(size=(96, 3, 7)).astype(np.float32), 0, axis)
    params = pt.init(lambda s: pt.layers.dense(s, x, 5), KEY)
    step = SGD.minimize(loss, has_aux=True, microbatches=pieces, batch_axis=axis)
    state = SGD.init(form(pt.sharding.place(params, placement)))
    batch = jax.device_put(x, named(mesh, *[None] * axis, "data"))
    new, result = (through(step) if through else step)(state, batch)
    assert {shape[axis] for shape in held} == {96 // pieces // 4}
    np.testing.assert_array_equal(result.aux, np.split(x, pieces, axis))
    grads = jax.grad(lambda p: jnp.mean(jnp.tanh(x @ p["w"] + p["b"]) ** 2))(params)
    assert_close(new.params, jax.tree.map(jnp.subtract, params, grads))


@pairwise(
    dtype=[jnp.float32, jnp.bfloat16],
    rule={
        "rows": split(0, "data"),
        "columns": split(1, "data"),
        "model": split(0, "model"),
        "fsdp": fsdp(),
    },
    mesh=AXIS_TYPES,
)
def test_a_split_table_is_never_whole_on_a_device(mesh, rule, dtype):
    rows, width, ids = 40_000, 16, np.arange(64, dtype=np.int32) // 2 * 1000

    def loss(s, ids):
        found = pt.layers.embedding(s, ids, rows, width, dtype=dtype)
        return jnp.sum(found.astype(jnp.float32)), found

    placement = Placement(mesh, {"w": rule})
    state = SGD.init(pt.materialize(pt.specs(loss, ids), KEY, placement=placement))
    step, batch = SGD.minimize(loss, has_aux=True), placement.batch(ids)
    assert f"[{rows},{width}]" not in re.sub("metadata=.*", "", program(step, state, batch))
    table, (new, result) = np.array(state.params["w"], np.float32), step(state, batch)
    np.testing.assert_array_equal(np.float32(result.aux), table[ids])
    np.subtract.at(table, ids, 1)
    np.testing.assert_allclose(np.float32(new.params["w"]), table, rtol=2**-8)


@pairwise(
    options={"plain": {}, "guarded": {"skip_nonfinite": True, "clip_norm": 1.0}}, mesh=AXIS_TYPES
)
def test_packed_parameters_with_split_state_are_gathered_once(mesh, options):
    def loss(p, x):
        return sum(jnp.mean((x @ w) ** 2) for w in p.values())

    params = pt.Params({f"w{i}": jnp.full((16, 16), i / 10) for i in range(8)})
    whole, opt = Placement(mesh), pt.Optimizer(pt.optim.adamw(0.1), **options)
    zero = Placement(mesh, {"**": fsdp(min_size=1)})
    state = opt.init(pt.pack(pt.sharding.place(params, whole)), placement=zero)
    step, x = opt.minimize(loss, scope=False), np.ones((8, 16), np.float32)
    text = program(step, state, whole.batch(x))
    sent = re.findall(r"= f32\[([\d,]+)\]\S* (?:all-gather|collective-permute|all-to-all)\(", text)
    assert sum(math.prod(map(int, shape.split(","))) for shape in sent) == 8 * 16 * 16
    assert_close(step(state, whole.batch(x))[0].params, step(opt.init(params), x)[0].params)


@pairwise(through=EAGER_AND_JIT, stored=[jnp.float32, jnp.bfloat16], form=BOTH_FORMS)
def test_a_frequent_id_gets_its_whole_gradient_in_bfloat16(form, stored, through):
    def loss(params):
        half = pt.clone(params, dtype=jnp.bfloat16)
        rows = pt.apply(pt.layers.embedding, half, np.zeros(4096, np.int32), 4, 2)
        assert rows.dtype == jnp.bfloat16
        return rows.astype(jnp.float32).sum()

    grads = through(jax.grad(loss))(form({"w": jnp.zeros((4, 2), stored)}))
    assert grads["w"].tolist() == [[4096, 4096], [0, 0], [0, 0], [0, 0]]


@pytest.mark.optimized
def test_a_lookup_in_bfloat16_makes_no_wide_copy_of_the_table():
    look_up = jax.jit(lambda p, ids: pt.apply(pt.layers.embedding, p, ids, 10**5, 16))
    table = {"w": jax.ShapeDtypeStruct((10**5, 16), jnp.bfloat16)}
    compiled = look_up.lower(table, np.arange(8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5
