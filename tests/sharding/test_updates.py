"""Trees that the user sharded with plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import paramtree as pt
from tests.helpers import (
    BOTH_FORMS,
    COLLECTIVES,
    MESHES,
    alive,
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_forms,
    compilations,
    named,
    pairwise,
    raises,
    random_tree,
)

pytestmark = pytest.mark.core

CPUS = jax.devices("cpu")
OPTIMIZERS = {
    "sgd": pt.optim.sgd(0.1, 0.9),
    "adam": pt.optim.adam(0.1),
    "rmsprop": pt.optim.rmsprop(0.1),
}


def shard(tree, mesh, axis=0):
    def put(x):
        return jax.device_put(
            np.asarray(x), named(mesh, *[None] * axis, "data") if x.ndim == 2 else named(mesh)
        )

    return jax.tree.map(put, tree)


def updates(target, source):
    return [
        pt.copy(target, source=source),
        pt.polyak(target, source=source, tau=0.25, step=jnp.int32(0)),
        pt.MovingAverage.of(target, 0.5, debias=False).update(source).value,
        pt.Delayed.of(target, 1).push(source).value,
        pt.unravel(pt.ravel(source), target, "**"),
        pt.project(pt.clone(target), {"**": (0, 1)}),
    ]


SOURCES = {
    "equal": shard,
    "other axis": lambda tree, mesh: shard(tree, mesh, 1),
    "packed": lambda tree, mesh: pt.pack(shard(tree, mesh), max_size=None),
    "other devices": lambda tree, mesh: shard(tree, Mesh(np.array(CPUS[:1:-1][:4]), ("data",))),
    "one device": lambda tree, mesh: jax.device_put(tree, CPUS[3]),
    "host": lambda tree, mesh: jax.device_get(tree),
}


@pairwise(mesh=list(MESHES), source=list(SOURCES))
def test_results_keep_the_targets_layout(mesh, source):
    target = shard(random_tree(0), mesh)
    results = updates(target, SOURCES[source](random_tree(1), mesh))
    for actual, expected in zip(results, updates(random_tree(0), random_tree(1)), strict=True):
        assert_close(actual, expected, 1e-6)
        assert_laid_out_alike(actual, target)


@pairwise(mesh=list(MESHES), scatter=[False, True], form=BOTH_FORMS)
def test_single_devices_stay_too(form, scatter, mesh):
    target = form(random_tree(0).freeze("fc1"))
    if scatter:
        leaves, treedef = jax.tree.flatten(target)
        target = treedef.unflatten([jax.device_put(x, CPUS[i + 1]) for i, x in enumerate(leaves)])
    for result in updates(target, shard(random_tree(1), mesh)):
        assert_laid_out_alike(result, target)
    assert_same(pt.copy(target, source=shard(random_tree(1), mesh), donate=True), random_tree(1))


def test_a_population_keeps_the_layout_behind_its_axis(mesh):
    population = pt.unravel(np.ones((3, 280)), shard(random_tree(), mesh))
    assert_laid_out_alike(population["fc1/w"], named(mesh, None, "data"))


def test_stochastic_rounding_does_not_depend_on_the_layout(mesh):
    target, kw = (
        random_tree(0, jnp.bfloat16),
        {"source": random_tree(1), "tau": 0.25, "key": jax.random.key(0)},
    )
    assert_same(pt.polyak(shard(target, mesh), **kw), pt.polyak(target, **kw))


@pairwise(mesh=list(MESHES), name=list(OPTIMIZERS))
def test_optimizer_state_follows_and_a_step_compiles_once(mesh, name):
    opt, params = pt.Optimizer(OPTIMIZERS[name]), shard(random_tree(0), mesh)
    first = opt.init(params.set({"fc1/b": random_tree(0)["fc1/b"]}))
    grads = shard(random_tree(1), mesh, 1)
    with compilations() as seen:
        state = opt.step(opt.step(opt.step(first, grads), grads), grads)
    assert len(seen) == 1
    expected = opt.init(random_tree(0))
    for _ in range(3):
        expected = opt.step(expected, random_tree(1))
    assert_close(state, expected)
    assert_laid_out_alike(state, first)
    for path, x in pt.Params.from_tree(first).items():
        assert_laid_out_alike(x, named(mesh, "data") if path.endswith("w") else named(mesh))


@pairwise(mesh=list(MESHES), packed=[False, True])
def test_equal_layouts_need_no_collective(mesh, packed):
    placement = pt.sharding.Placement(mesh, {"**/w": pt.sharding.fsdp(min_size=1)})
    tree = random_tree(dtype=jnp.bfloat16)
    tree = pt.pack(tree, placement=placement) if packed else pt.sharding.place(tree, placement)
    rules = {"fc1/w": OPTIMIZERS["sgd"], "fc1": OPTIMIZERS["rmsprop"], "head": OPTIMIZERS["adam"]}
    opt = pt.Optimizer(rules)

    def work(state, other):
        moved = pt.polyak(other, source=state.params, tau=0.1, key=jax.random.key(0))
        return opt.step(state, pt.copy(moved, source=other, step=state.step, every=2))

    def hlo(fn):
        state = opt.init(tree)
        return (
            jax.jit(fn, out_shardings=placement.shardings(state))
            .lower(state, tree)
            .compile()
            .as_text()
        )

    assert not COLLECTIVES.search(hlo(work))
    assert COLLECTIVES.search(hlo(pt.Optimizer(rules, clip_norm=1.0).step))


def test_a_buffer_that_stands_twice_is_refused_on_a_mesh(mesh):
    tree = random_tree()
    a, b = (jax.device_put(tree, named(mesh)) for _ in range(2))
    for source in (a, b):
        with raises(ValueError, "fc1/w", "pt.clone"):
            pt.polyak(a, source=source, tau=0.5, donate=True)
    assert alive(a, b, tree)


def test_memory_that_one_device_of_a_mesh_shares_is_refused_after_warm_calls(mesh):
    """Left to JAX, the other devices would run, and its next call would hang."""
    target, source = (pt.clone(jax.device_put(random_tree(), named(mesh))) for _ in range(2))
    for _ in range(3):
        target = pt.polyak(target, source=source, tau=0.5, donate=True)
    a, b = (jax.device_put(tree, named(mesh)) for tree in [random_tree()] * 2)
    with raises(pt.DonationError, "fc1/w", "Nothing was deleted"):
        pt.polyak(a, source=b, tau=0.5, donate=True)
    assert_same(pt.polyak(a, source=b, tau=0.5), random_tree())


def test_one_optimizer_needs_one_set_of_devices():
    tree = {"a": jax.device_put(1.0, CPUS[1]), "b": jax.device_put(1.0, CPUS[2])}
    with raises(ValueError, "b", "place"):
        pt.Optimizer(OPTIMIZERS["sgd"]).init(tree)


def test_a_state_that_was_donated_is_refused(mesh):
    opt, grads = pt.Optimizer(pt.optim.adam(0.1)), shard(random_tree(1), mesh)
    state = opt.init(shard(random_tree(0), mesh))
    opt.step(state, grads, donate=True)
    with raises(ValueError, "params fc1/w", "donates"):
        opt.step(state, grads, donate=True)


@both_forms
@pytest.mark.parametrize("work", ["place", "batch", "ravel", "map", "set", "load"])
def test_a_tree_that_was_donated_is_refused_after_warm_calls(work, form, tmp_path):
    """JAX 0.10 crashes where a repeated call on a mesh gets a donated buffer."""
    placement = pt.sharding.Placement(CPUS)
    tree = pt.sharding.place(form(pt.Params({"a": jnp.ones(8), "b": jnp.ones(8)})), placement)
    pt.save(file := tmp_path / "b.safetensors", {"b": jnp.zeros(8)})
    call = {
        "place": lambda: pt.sharding.place(tree, placement),
        "batch": lambda: placement.batch(tree),
        "ravel": lambda: pt.ravel(tree),
        "map": lambda: pt.map(jnp.abs, tree),
        "set": lambda: tree.set({"b": jnp.zeros(8)}),
        "load": lambda: pt.load(file, tree, strict=False),
    }[work]
    for _ in range(3):
        call()
    pt.copy(tree, source=pt.clone(tree), donate=True)
    with raises(pt.DonationError, "\n  a"):
        call()


@both_forms
def test_a_tree_that_was_donated_still_serves_to_load_all_of_it(form, tmp_path):
    tree = pt.sharding.place(form(random_tree()), pt.sharding.Placement(CPUS))
    pt.save(file := tmp_path / "all.safetensors", tree)
    pt.copy(tree, source=pt.clone(tree), donate=True)
    assert_same(pt.load(file, tree), random_tree())


def test_gradients_on_another_device_are_named():
    opt = pt.Optimizer(pt.optim.sgd(0.1))
    params, grads = (jax.device_put(random_tree(), CPUS[i]) for i in (1, 2))
    with raises(ValueError, "grads fc1/b", "devices [2]", "place"):
        opt.step(opt.init(params), grads)
