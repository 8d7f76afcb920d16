"""Low-rank changes to trees that are split over devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import paramtree as pt
from paramtree.sharding import Placement, fsdp, place, split
from tests.helpers import (
    AXIS_TYPES,
    assert_close,
    assert_laid_out_alike,
    both_axis_types,
    make_mesh,
    named,
    pairwise,
)
from tests.lowrank.by_hand import (
    KEY,
    assert_as_merged,
    merged,
    nonzero_factors,
    normal,
    shapes_made,
)

pytestmark = pytest.mark.core

IDS = np.arange(16).reshape(8, 2) * 5 % 24
AXES = {"where": "**/w", "batch_ndim": {"layers": 1}}


def model(s, ids):
    h = pt.layers.embedding(s / "embed", ids, 24, 16)

    def layer(h, s):
        new = jnp.tanh(pt.layers.dense(s, h, 16))
        if jax.typeof(new) != jax.typeof(h):  # On Explicit axes, a carry has to keep its split.
            new = jax.sharding.reshard(new, jax.typeof(h).sharding)
        return new, None

    h, _ = lax.scan(layer, h, s.stack("layers", 2))
    return pt.layers.dense(s / "head", h, 8)


APPLY = partial(pt.apply, model)
RULES = {
    "fsdp": {"layers": fsdp(min_size=1, batch_ndim=1), "**": fsdp(min_size=1)},
    "rows": {"embed": split(0, "model"), "head/w": split(0, "model"), "**": P()},
    "columns": {"embed": split(1, "model"), "layers/w": split(2, "data"), "**": P()},
}


@pytest.fixture(scope="module")
def params():
    return pt.init(model, KEY, IDS)


@pytest.fixture(scope="module")
def factors(params):
    return nonzero_factors(params, **AXES)


def gradient(apply):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(apply(*args)).sum(), (0, 1)))


@pytest.fixture(scope="module")
def expected(params, factors):
    return gradient(lambda p, f, ids: APPLY(merged(p, f), ids))(params, factors, IDS)


@pairwise(mesh=AXIS_TYPES, rules=RULES, split_factors=[False, True])
def test_a_split_model_gives_what_merging_does(
    mesh, rules, split_factors, params, factors, expected
):
    placement = Placement(mesh, rules)
    params = place(params, placement)
    if split_factors:
        factors = place(factors, Placement(mesh, {"**": fsdp(min_size=1)}))
    ids = jax.device_put(IDS, named(mesh, "data"))
    adapted = pt.lowrank.adapt(APPLY, strict=True)
    assert_close(gradient(adapted)(params, factors, ids), expected, 1e-4)
    with jax.set_mesh(mesh):
        assert_close(gradient(adapted)(params, factors, ids), expected, 1e-4)
    assert_close(jnp.sin(adapted(params, factors, ids)).sum(), expected[0], 1e-4)

    for merge in (pt.lowrank.merge, jax.jit(pt.lowrank.merge)):
        found = merge(params, factors)
        assert_laid_out_alike(found, params)
        assert_close(found, merged(jax.device_get(params), jax.device_get(factors)))


@both_axis_types
def test_new_factors_are_whole_on_the_models_devices_and_train_there(mesh, params):
    plain = pt.lowrank.init(KEY, params, 2, **AXES)
    params = place(params, Placement(mesh, RULES["fsdp"]))
    factors = pt.lowrank.init(KEY, params, 2, **AXES)
    assert_close(factors, plain, 1e-6)
    assert {x.sharding for x in factors.values()} == {named(mesh)}

    adapted = pt.lowrank.adapt(APPLY, strict=True)
    opt = pt.Optimizer(pt.optim.sgd(0.1), where="lora")
    step = opt.minimize(lambda t, ids: adapted(t["model"], t["lora"], ids).var(), scope=False)
    state = opt.init({"model": params, "lora": factors})
    state, first = step(state, jax.device_put(IDS, named(mesh, "data")))
    state, second = step(state, jax.device_put(IDS, named(mesh, "data")))
    assert second.loss < first.loss
    assert_laid_out_alike(state.params, {"model": params, "lora": factors})


def test_a_tree_on_two_devices_keeps_them():
    first, second = jax.devices()[1:3]
    tree = {"u": jax.device_put(normal(4, 3), first), "v": jax.device_put(normal(3, 4), second)}
    factors = pt.lowrank.init(KEY, tree, 2, where="**")
    assert [x.devices() for x in factors.values()] == [{first}, {first}, {second}, {second}]
    elsewhere = jax.device_put(nonzero_factors(jax.device_get(tree)), jax.devices()[3])
    found = pt.lowrank.merge(tree, elsewhere)
    assert_laid_out_alike(found, tree)
    assert_close(found, merged(jax.device_get(tree), jax.device_get(elsewhere)))


@pairwise(mesh=AXIS_TYPES, check_vma=[True, False], inside=[False, True])
def test_under_shard_map_and_around_one(mesh, check_vma, inside, params, factors, expected):
    def spread(fn, n_trees):
        specs = (*[P()] * n_trees, P("data"))
        return jax.shard_map(
            fn, mesh=mesh, in_specs=specs, out_specs=P("data"), check_vma=check_vma
        )

    if inside:
        adapted = pt.lowrank.adapt(spread(APPLY, 1), strict=True)
    else:
        adapted = spread(pt.lowrank.adapt(APPLY, strict=True), 2)
    params, factors = jax.device_put((params, factors), named(mesh))
    ids = jax.device_put(IDS, named(mesh, "data"))
    assert_close(gradient(adapted)(params, factors, ids), expected, 1e-4)


@both_axis_types
def test_a_shard_map_inside_may_split_the_weights(mesh):
    def tensor_parallel(tree, x):
        def local(up, down, x):
            return lax.psum(jnp.tanh(x @ up) @ down, "model")

        specs = P(None, "model"), P("model"), P("data")
        mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P("data"))
        return mapped(tree["up"], tree["down"], x)

    plain = {"up": normal(6, 10) / 3, "down": normal(10, 6) / 3}
    factors = nonzero_factors(plain)
    tree = jax.device_put(plain, {"up": named(mesh, None, "model"), "down": named(mesh, "model")})
    x = jax.device_put(normal(8, 6), named(mesh, "data"))

    def on_one_device(tree, factors, x):
        tree = merged(tree, factors)
        return jnp.tanh(x @ tree["up"]) @ tree["down"]

    found = gradient(pt.lowrank.adapt(tensor_parallel, strict=True))(tree, factors, x)
    assert_close(found, gradient(on_one_device)(plain, factors, normal(8, 6)), 1e-4)


@both_axis_types
@pytest.mark.parametrize("mapped", [False, True], ids=["jit", "shard_map"])
def test_members_are_spread_over_devices(mesh, mapped, params, factors):
    noise = pt.random_like(KEY, factors, batch_shape=8)
    adapted = pt.lowrank.adapt(lambda p: APPLY(p, IDS).sum(), scale=0.1, strict=True)

    def generation(params, noise, total=lambda x: x):
        fitness = jax.vmap(adapted, (None, 0))(params, noise)
        zeros = pt.map(jnp.zeros_like, params.select("**/w"))
        return fitness, total(pt.lowrank.merge(zeros, noise, scale=fitness))

    expected = jax.jit(generation)(params, noise)
    if mapped:
        specs = {"in_specs": (P(), P("data")), "out_specs": (P("data"), P())}
        summed = partial(generation, total=partial(lax.psum, axis_name="data"))
        generation = jax.shard_map(summed, mesh=mesh, **specs)
    placed = jax.device_put(params, named(mesh)), jax.device_put(noise, named(mesh, "data"))
    assert_close(jax.jit(generation)(*placed), expected, 1e-4)
    assert not {shape for shape in shapes_made(generation, *placed) if shape[-3:] == (8, 24, 16)}


@both_axis_types
def test_constraints_and_reshards_keep_a_weight_factored(mesh):
    is_explicit = mesh.axis_types[0] == jax.sharding.AxisType.Explicit
    constrain = jax.sharding.reshard if is_explicit else lax.with_sharding_constraint

    def fn(tree):
        w = constrain(tree["w"], named(mesh, None, "model"))
        w = jax.jit(jnp.copy, out_shardings=named(mesh, None, "data"))(w)
        return normal(3, 8) @ w + normal(3, 8) @ jax.device_put(tree["w"], named(mesh))

    tree = {"w": jax.device_put(normal(8, 4), named(mesh))}
    assert_as_merged(fn, tree, nonzero_factors(tree))


@pytest.mark.parametrize("mesh", ["explicit4x2"], indirect=True)
def test_rows_of_experts_that_are_split(mesh):
    def fn(tree, ids):
        return jax.vmap(lambda w, i: w[i])(tree["w"], ids)

    plain, ids = {"w": normal(4, 6, 5)}, np.int32([1, 5, 0, 1])
    factors = nonzero_factors(plain, batch_ndim=1)
    expected = gradient(lambda t, f, ids: fn(merged(t, f), ids))(plain, factors, ids)
    tree, ids = jax.device_put((plain, ids), named(mesh, "data"))
    with jax.set_mesh(mesh):
        assert_close(gradient(pt.lowrank.adapt(fn, strict=True))(tree, factors, ids), expected)


@both_axis_types
def test_an_eager_function_may_move_a_weight_to_a_mesh(mesh):
    def fn(tree):
        return normal(3, 8) @ jax.device_put(tree["w"], named(mesh, None, "model"))

    tree = {"w": normal(8, 4)}
    factors = nonzero_factors(tree)
    assert_close(pt.lowrank.adapt(fn, strict=True)(tree, factors), fn(merged(tree, factors)))


def test_auto_axes_inside_explicit_ones():
    mesh = make_mesh((4, 2), jax.sharding.AxisType.Explicit)
    plain = {"w": normal(8, 4)}
    factors = nonzero_factors(plain)
    product = jax.sharding.auto_axes(lambda t: normal(3, 8) @ t["w"], out_sharding=P())
    with jax.set_mesh(mesh):
        tree = jax.device_put(plain, named(mesh, "data"))
        found = jax.jit(pt.lowrank.adapt(product, strict=True))(tree, factors)
    assert_close(found, normal(3, 8) @ merged(plain, factors)["w"])


@pytest.mark.parametrize("mesh", ["auto8"], indirect=True)
def test_a_frozen_split_weight_gets_no_gradient_of_its_size(mesh):
    tree = {"w": jax.device_put(normal(512, 384), named(mesh, "data"))}
    adapted = pt.lowrank.adapt(lambda t, x: jnp.tanh(x @ t["w"]).sum(), strict=True)
    step = jax.jit(jax.grad(adapted, 1)).lower(tree, nonzero_factors(tree), normal(4, 512))
    assert step.compile().memory_analysis().temp_size_in_bytes < tree["w"].nbytes / 8
