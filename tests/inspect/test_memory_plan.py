import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import paramtree as pt
from paramtree.sharding import Placement, fsdp, place, split
from tests.helpers import both_axis_types, needs_offloading, raises, random_tree
from tests.inspect.pages import alerts, in_view

SPECS = pt.Params(
    {
        "even/w": pt.Spec((64, 9)),
        "odd/w": pt.Spec((33, 9)),
        "odd/b": pt.Spec(9),
        "ice": pt.Spec(640),
    }
).freeze("ice")
OPT = pt.Optimizer(pt.optim.adam(1e-3))


def measured(tree):
    held = dict.fromkeys(jax.devices(), 0)
    for x in jax.tree.leaves(tree):
        for shard in x.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return max(held.values())


def row(summary, start):
    return next(line for line in str(summary).splitlines() if line.lstrip().startswith(start))


@both_axis_types
def test_the_plan_is_what_the_devices_then_hold(mesh):
    placement = Placement(mesh, {"**": fsdp(min_size=100)})
    plan = pt.summary(jax.eval_shape(OPT.init, SPECS), placement=placement)
    state = OPT.init(place(pt.map(lambda spec: jnp.ones(spec.shape), SPECS), placement))
    assert plan.nbytes_per_device == pt.summary(state).nbytes_per_device == measured(state)
    # The frozen leaf has no moments. The step and Adam's count come on top.
    assert plan.nbytes_per_device == 4 * (3 * (64 * 9 // 8 + 33 * 9 + 9) + 640 // 8 + 2)
    assert str(pt.summary(state)).endswith("(882 trainable), 13.2 kB, 4.9 kB per device")


def test_what_fsdp_cannot_split_is_marked_on_its_row_and_above():
    placement = Placement(
        AbstractMesh((64,), ("data",)), {"**/ice": split(0), "**": fsdp(min_size=100)}
    )
    summary = pt.summary({"run": jax.eval_shape(OPT.init, SPECS)}, placement=placement)
    marked = [line.split()[0] for line in str(summary).splitlines() if "not split" in line]
    assert marked == ["run/", "params/", "odd/", "w"]
    assert "holds all of: run/params/odd/w." in str(summary).splitlines()[-1]
    assert alerts(summary) == str(summary).splitlines()[-1:]
    assert "w not split" in in_view(summary)
    assert row(pt.summary(SPECS, placement=placement), "even/").split()[-7:] == [
        *("(1,", "9)", "576", "2.3", "kB", "36", "B")
    ]


def test_a_packed_leaf_is_marked_by_itself():
    packed = pt.pack(random_tree(a=(3,), b=(101,), c=(5,)))
    summary = pt.summary(packed, placement=Placement(jax.devices(), {"**": fsdp(min_size=100)}))
    assert in_view(summary) == ["a", "b not split", "c"]


@needs_offloading
def test_each_device_counts_its_own_leaves_and_none_that_are_offloaded():
    first, second = jax.devices()[:2]
    tree = jax.device_put([np.ones(n, np.float32) for n in (10, 20, 5)], [first, second, first])
    assert pt.summary(tree).nbytes_per_device == 80
    assert "per device" not in str(pt.summary(tree))
    tree[1] = jax.device_put(tree[1], tree[1].sharding.with_memory_kind("pinned_host"))
    assert pt.summary(tree).nbytes_per_device == 60
    assert "offloaded" in row(pt.summary(tree), "1")
    assert pt.summary(SPECS).nbytes_per_device == pt.summary(SPECS).nbytes


@pytest.mark.parametrize(
    ("placement", "builtin", "phrase"),
    [
        (lambda: jax.devices(), TypeError, "pt.sharding.Placement("),
        (lambda: Placement(jax.devices(), {"odd": split(0)}), ValueError, "odd/w"),
    ],
)
def test_a_placement_that_cannot_work_raises(placement, builtin, phrase):
    with raises(builtin, phrase):
        pt.summary(SPECS, placement=placement())


def test_the_plan_counts_the_dtypes_that_the_devices_will_hold():
    placement = pt.sharding.Placement(jax.devices("cpu"), {"w": pt.sharding.split(0)})
    assert pt.summary({"w": np.ones((8, 4))}, placement=placement).nbytes_per_device == 4 * 4
