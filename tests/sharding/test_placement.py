import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import paramtree as pt
from benchmarks import trees
from paramtree.sharding import Placement, broadcast, devices, fsdp, parallel_cast, place, split
from tests.helpers import (
    addresses,
    assert_laid_out_alike,
    assert_same,
    make_mesh,
    named,
    needs_no_mesh,
    raises,
    random_tree,
)

pytestmark = pytest.mark.core

KEY = jax.random.key(0)


def test_devices_by_process_and_index():
    cpus = jax.devices("cpu")
    assert devices("cpu") == cpus
    assert devices("cpu", "0:1") == [cpus[1]]
    assert devices("cpu", ["0:6-7", "0:0-1", "0:7"]) == [*cpus[6:], *cpus[:2]]


@pytest.mark.parametrize("spec", ["0:3-1", "0", "0:1-", "a:b", "0:0-8", "1:0", "0:-1"])
def test_a_bad_device_spec_says_what_is_available(spec):
    with raises(ValueError, repr(spec), "'0:0-7'"):
        devices("cpu", spec)


def test_other_bad_placements_say_what_is_available():
    mesh = make_mesh((4, 2))
    with raises(ValueError, "'npu'", "cpu"):
        devices("npu")
    for rule in (split(0, "modle"), fsdp("modle"), PartitionSpec(None, "modle")):
        with raises(ValueError, "'fc1'", "'modle'", "'model': 2"):
            Placement(mesh, {"fc1": rule})
    with raises(ValueError, "wte", "50257", "by 8", "fsdp()"):
        Placement(mesh, {"wte": split(0)}).shardings({"wte": pt.Spec((50257, 768))})
    with raises(ValueError, "fc1/b", "no axis 1"):
        Placement(mesh, {"fc1": split(1)}).shardings(random_tree())
    with raises(ValueError, "did you mean 'fc1'"):
        Placement(mesh, {"fc2": split(0)}).shardings(random_tree())
    with raises(ValueError, "x", "(6,)", "by 4"):
        Placement(mesh).batch({"x": np.ones(6)})
    with raises(ValueError, "distinct devices"):
        Placement([])
    with raises(TypeError, "Placement("):
        place(random_tree(), mesh)


def test_rules_give_these_shards():
    rules = {
        "a": split(-1, "model"),
        "b": fsdp(min_size=1),
        "c": PartitionSpec("model", "data"),
        "d": broadcast(),
        "e*": fsdp("data"),
    }
    shapes = {
        "a": (8, 8),
        "b": (8, 24, 25),
        "c": (8, 8),
        "d": (8,),
        "e1": (64, 64),
        "e2": (129, 129),
        "e3": (50257, 768),
        "z": (8,),
    }
    found = Placement(make_mesh((4, 2)), rules).shardings(
        {p: pt.Spec(s) for p, s in shapes.items()}
    )
    split_ones = {"a": (8, 4), "b": (8, 3, 25), "c": (4, 2), "e3": (50257, 192)}
    assert {p: found[p].shard_shape(s) for p, s in shapes.items()} == shapes | split_ones


@pytest.mark.parametrize("packed", [False, True])
def test_under_fsdp_no_device_holds_much_more_than_its_share_of_gpt2(mesh, packed):
    table = {
        path: pt.Spec(shape, jnp.float32, pt.initializers.zeros())
        for path, shape in trees.shapes("gpt2").items()
    }
    placement, opt = Placement(mesh, {"**": fsdp()}), pt.Optimizer(pt.optim.adam(0.1))

    def build():
        params = pt.materialize(table, KEY, placement=placement)
        return opt.init(
            pt.pack(params, placement=placement) if packed else params, placement=placement
        )

    state = jax.eval_shape(build)
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(placement.shardings(state)), strict=True)
    held = sum(math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize for x, sharding in pairs)
    assert 1 <= held / (3 * 4 * 124_439_808 / 8) <= 1.1


@pytest.mark.slow
@pytest.mark.parametrize("in_context", [pytest.param(False, marks=needs_no_mesh), True])
def test_sharded_materialize_gives_the_same_values_and_never_a_whole_variable(mesh, in_context):
    table = {
        name: pt.Spec((512, 512), jnp.float32, pt.initializers.lecun_normal()) for name in "ab"
    }
    placement, expected = Placement(mesh, {"**": fsdp()}), pt.materialize(table, KEY)

    def create(key):
        return pt.materialize(table, key, placement=placement)

    with jax.set_mesh(mesh if in_context else None):
        params = create(KEY)
        compiled = jax.jit(create).lower(jax.device_put(KEY, named(mesh))).compile()
    assert_same(params, expected)
    assert_laid_out_alike(params, placement.shardings(table))
    assert "512,512]" not in compiled.as_text()


def test_place_makes_new_buffers_and_state_follows_its_parameter(mesh):
    placement, params = Placement(mesh, {"fc1/w": split(1), "head/w": split(0)}), random_tree()
    opt = pt.Optimizer(pt.optim.adam(0.1))
    holders = [
        opt.init(params.to_nested()),
        pt.MovingAverage.of(params, 0.9),
        pt.Delayed.of(params, 2),
    ]
    for holder in holders:
        placed = place(holder, placement)
        assert_same(placed, holder)
        assert not addresses(placed) & addresses(holder)
        for path, x in pt.Params.from_tree(placed).items():
            expected = (
                (8, 2) if path.endswith("fc1/w") else (2, 8) if path.endswith("head/w") else x.shape
            )
            assert (x.sharding.shard_shape(x.shape), len(x.devices())) == (expected, 8), path


def test_a_shared_buffer_is_not_split(mesh):
    placement = Placement(mesh, {"fc1/w": split(1)})
    with raises(ValueError, "fc1/w", "placement="):
        place(pt.pack(random_tree()), placement)
    packed = pt.pack(random_tree(), placement=placement)
    assert [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(packed)] == [(152,), (8, 2)]
    assert_same(packed, random_tree())


def test_parallel_cast_lays_out_the_value(mesh):
    x = jax.device_put(jnp.arange(64.0).reshape(8, 8), named(mesh))

    def cast(x):
        return parallel_cast(x, Placement(mesh), split(1, "data"))

    for y in (cast(x), jax.jit(cast)(x), jax.jit(lambda x: jax.jvp(cast, (x,), (x,))[1])(x)):
        np.testing.assert_array_equal(y, x)
        assert_laid_out_alike(y, named(mesh, None, "data"))


def test_parallel_cast_lays_out_the_gradient_on_auto_axes_only(mesh):
    x = jax.device_put(jnp.arange(64.0).reshape(8, 8), named(mesh))

    def loss(x):
        y = parallel_cast(x, Placement(mesh), split(1, "data"), split(0, "data"))
        return (y**2).sum(), y

    if AxisType.Explicit in mesh.axis_types:
        with raises(ValueError, "Auto", "data"):
            loss(x)
        return
    grad, y = jax.jit(jax.grad(loss, has_aux=True))(x)
    np.testing.assert_array_equal(grad, 2 * x)
    assert_laid_out_alike((y, grad), (named(mesh, None, "data"), named(mesh, "data")))
