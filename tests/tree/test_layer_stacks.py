import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree.sharding import Placement, fsdp, place, split
from tests.helpers import (
    assert_laid_out_alike,
    both_axis_types,
    needs_offloading,
    raises,
    random_tree,
)

pytestmark = pytest.mark.core

LAYERS = random_tree(
    **{f"net/h/{i}/{name}": shape for i in range(12) for name, shape in (("w", (8, 8)), ("b", 8))},
    **{"net/head": (8,), "net/h.b": (), "a": ()},
).freeze("**/b")


def test_a_scan_over_the_stack_is_the_loop_over_the_layers():
    def model(s, x):
        def layer(x, s):
            return jnp.tanh(pt.layers.dense(s, x, 8) / 4), None

        return jax.lax.scan(layer, x, s.stack("net/h", 12))[0]

    stacked, x = pt.stack_layers(LAYERS, "net/h"), np.ones(8, np.float32)
    assert list(stacked) == ["a", "net/h/b", "net/h/w", "net/h.b", "net/head"]
    assert (stacked.tags("net/h/b"), stacked.tags("net/h/w")) == (set(), {"trainable"})
    found = pt.apply(model, stacked, x)
    for i in range(12):
        x = np.tanh(
            (x @ np.float64(LAYERS[f"net/h/{i}/w"]) + np.float64(LAYERS[f"net/h/{i}/b"])) / 4
        )
    np.testing.assert_allclose(found, x, atol=1e-5)
    assert pt.unstack_layers(stacked, "net/h") == LAYERS


def test_layers_may_be_single_leaves_and_traced():
    keys = {"k": [jax.random.key(0), jax.random.key(1)]}
    stacked = jax.jit(lambda tree: pt.stack_layers(tree, "k"))(keys)
    assert (list(stacked), stacked["k"].shape) == (["k"], (2,))
    assert jax.jit(lambda tree: pt.unstack_layers(tree, "k"))(stacked) == pt.Params(keys)


@both_axis_types
def test_shardings_are_kept_both_ways(mesh):
    layers = place(LAYERS, Placement(mesh, {"**/w": split(1), "**/b": split(0, "model")}))
    stacked = pt.stack_layers(layers, "net/h")
    assert stacked["net/h/w"].sharding.shard_shape((12, 8, 8)) == (12, 8, 1)
    assert_laid_out_alike(pt.unstack_layers(stacked, "net/h"), layers)
    by_layer = place(stacked, Placement(mesh, {"net/h": split(0, "data")}))
    assert pt.unstack_layers(by_layer, "net/h") == LAYERS


def test_fsdp_can_leave_the_layer_axis_whole():
    def shard(rule, shape):
        placement = Placement(jax.devices(), {"w": rule})
        return placement.shardings({"w": pt.Spec(shape)})["w"].shard_shape(shape)

    assert shard(fsdp(min_size=1), (32, 8, 16)) == (4, 8, 16)
    assert shard(fsdp(min_size=1, batch_ndim=1), (32, 8, 16)) == (32, 8, 2)
    assert shard(fsdp(min_size=1, batch_ndim=1), (32, 3)) == (32, 3)
    assert shard(fsdp(min_size=1, batch_ndim=2), (32,)) == (32,)
    assert repr(fsdp(batch_ndim=1)) == "fsdp(min_size=16384, batch_ndim=1)"
    with raises(ValueError, "batch_ndim"):
        fsdp(batch_ndim=-1)


@pytest.mark.parametrize(
    ("change", "builtin", "phrases"),
    [
        (lambda p: p.drop("net/h/3"), ValueError, ["lacks layer 3", "has 11"]),
        (lambda p: p.rename({"net/h/1": "net/h/01"}), ValueError, ["lacks layer 1", "has 01"]),
        (lambda p: p.rename({"a": "net/h/norm"}), ValueError, ["these are not: norm"]),
        (lambda p: p.drop("net/h/5/b"), ValueError, ["net/h/b", "not in layer 5"]),
        (lambda p: pt.map(jnp.ravel, p, where="**/4/w"), ValueError, ["layer 4 (64,)"]),
        (lambda p: p.tag("net/h/10", "a"), ValueError, ["net/h/w", "layer 10 float32 ['a']"]),
        (lambda p: pt.map(jnp.float16, p, where="**/2/b"), ValueError, ["layer 2 float16"]),
        (lambda p: p.rename({"net/h": "net/hh"}), KeyError, ["did you mean 'net/hh'"]),
        (pt.pack, TypeError, ["pt.unpack"]),
    ],
)
def test_layers_that_make_no_stack_raise(change, builtin, phrases):
    with raises(builtin, "stack_layers", *phrases):
        pt.stack_layers(change(LAYERS), "net/h")


def test_a_scope_that_is_no_stack_raises():
    for shape in ((), (0,), (3,)):
        with raises(ValueError, f"has shape {shape}", "leading axis"):
            pt.unstack_layers({"h/a": jnp.ones(2), "h/b": jnp.ones(shape)}, "h")
    with raises(KeyError, "No scope 'x'"):
        pt.unstack_layers(LAYERS, "x")


@pytest.mark.parametrize("first", [0, pytest.param(1, marks=needs_offloading)])
def test_a_stack_lies_where_its_first_row_does(first):
    places = [jnp.zeros((), device=device).sharding for device in jax.devices("cpu")[1:3]]
    places[1] = places[1].with_memory_kind("pinned_host")
    rows = [jax.device_put(jnp.full(2, i), places[i]) for i in (first, 1 - first)]
    layers = pt.Params({"h": dict(zip("01", rows, strict=True))})
    for stack in pt.stack_layers(layers, "h")["h"], pt.stack(rows):
        assert stack.tolist() == [[first] * 2, [1 - first] * 2]
        assert stack.sharding == places[first]


def test_frozen_layers_stay_and_do_not_count_in_the_norm_when_the_loss_stacks():
    def loss(layers, slopes):
        return pt.stack_layers(layers, "h")["h/w"] @ slopes

    layers = pt.unstack_layers({"h/w": jnp.zeros(3)}, "h").freeze("h/0")
    opt = pt.Optimizer({"h/1": pt.optim.sgd(1.0), "h/2": pt.optim.sgd(10.0)}, clip_norm=1.0)
    state, _ = opt.minimize(loss, scope=False)(opt.init(layers), jnp.array([100.0, 3.0, 4.0]))
    np.testing.assert_allclose(pt.stack_layers(state.params, "h")["h/w"], [0, -0.6, -8], 1e-5)


def test_an_optimizer_does_not_train_a_stack_with_frozen_layers():
    stack = pt.stack_layers(pt.Params({"h/0/w": 0.0, "h/1/w": 0.0, "b": 0.0}).freeze("h/0"), "h")
    opt = pt.Optimizer(pt.optim.sgd(1.0))
    for tree in (stack, pt.pack(stack), pt.unstack_layers(stack, "h")):
        with raises(ValueError, "some were frozen", "stack them in the loss", "p.unfreeze"):
            opt.init(tree)
    ones = {"h/w": jnp.ones(2), "b": 1.0}
    assert opt.step(opt.init(stack.unfreeze("h")), ones).params["h/w"].tolist() == [-1, -1]
    assert opt.step(opt.init(stack.freeze("h")), ones).params["h/w"].tolist() == [0, 0]
