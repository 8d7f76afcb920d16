"""A call on nested dicts tries its compiled program first, and still does all that a job does."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import (
    alive,
    assert_same,
    compilations,
    make_mesh,
    named,
    needs_offloading,
    raises,
)

pytestmark = pytest.mark.core

CPUS = jax.devices("cpu")
NUMBERS = itertools.count()
SGD = pt.Optimizer(pt.optim.sgd(0.5))


def polyak(target, source, **options):
    return pt.polyak(target, source=source, tau=0.5, **options)


@pytest.fixture
def tree():
    """Makes dicts under a new key, on which `polyak` has taken the short way."""
    key = f"net{next(NUMBERS)}"

    def make(value, b=None):
        return {
            key: {
                "a": jnp.full(8, value, "float32"),
                "b": jnp.full(8, value, "float32") if b is None else b,
            }
        }

    assert_same(polyak(make(0), make(8)), make(4))
    return make


def leaf(tree, name="b"):
    (inner,) = tree.values()
    return inner[name]


def test_a_repeated_call_flattens_nothing_in_python(tree, monkeypatch):
    target, source = tree(0), tree(8)
    state = SGD.step(SGD.init(target), source)
    with monkeypatch.context() as patched:
        patched.delattr(jax.tree_util, "tree_flatten")
        results = polyak(target, source), SGD.step(state, source).params
    assert_same(results, (tree(4), tree(-8)))


def test_one_program_serves_the_first_call_and_every_rate_and_step(tree):
    target, source = tree(0), tree(8)
    pt.polyak(target, source=source, tau=0.5, step=0, every=2)
    with compilations() as seen:
        found = [pt.polyak(target, source=source, tau=tau) for tau in (0, 0.25, 1)]
        found += [pt.polyak(target, source=source, tau=0.5, step=n, every=2) for n in (1, 2)]
    assert seen == []
    assert [leaf(x)[0] for x in found] == [0, 2, 8, 0, 4]


@pytest.mark.parametrize(("value", "dtype"), [(1e300, np.float64), (1e30, jnp.float32)])
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # JAX's, as it refuses the leaf.
def test_a_value_that_would_overflow_still_raises(tree, value, dtype):
    is_host = dtype is np.float64
    target = tree(0) if is_host else tree(0, jnp.zeros(8, jnp.float16))
    source = tree(8, (np if is_host else jnp).full(8, value, dtype))
    pt.copy(tree(0), source=tree(8))
    with raises(ValueError, "/b", "cannot"):
        pt.copy(target, source=source, donate=True)
    assert alive(target)


def test_an_uncommitted_target_stays_on_its_device(tree):
    with jax.default_device(CPUS[2]):
        target = tree(0)
    result = polyak(target, tree(8))
    assert {x.device for x in jax.tree.leaves(result)} == {CPUS[2]}
    assert_same(result, tree(4))


@pytest.mark.parametrize(
    "where", ["device", "mesh", pytest.param("host memory", marks=needs_offloading)]
)
def test_each_leaf_keeps_its_place_wherever_the_source_is(tree, where):
    place = {
        "device": CPUS[1],
        "mesh": named(make_mesh((8,)), "data"),
        "host memory": leaf(tree(0)).sharding.with_memory_kind("pinned_host"),
    }[where]
    here, there = tree(0), tree(8, jax.device_put(leaf(tree(8)), place))
    for target, source in ((here, there), (there, here)):
        result = polyak(target, source)
        assert_same(result, tree(4))
        assert leaf(result).sharding == leaf(target).sharding


def test_python_numbers_stay_python_numbers(tree):
    polyak(tree(0, jnp.int32(0)), tree(8, jnp.int32(1)))
    copied = leaf(polyak(tree(0, 3), tree(8, 5)))
    assert (type(copied), copied) == (int, 5)


def test_keys_that_jax_takes_for_equal_do_not_pair(tree):
    assert polyak(tree(0, {1: jnp.zeros(())}), tree(8, {1: jnp.ones(())}))
    with raises(ValueError, "b/True"):
        polyak(tree(0, {1: jnp.zeros(())}), tree(8, {True: jnp.ones(())}))


def test_faults_are_named_by_path_and_donate_nothing(tree):
    target = tree(0)
    with raises(ValueError, "/b", "(3,)"):
        polyak(target, tree(8, jnp.ones(3)), donate=True)
    with raises(pt.DonationError, "same buffer"):
        polyak(target, target, donate=True)
    assert alive(target)


def test_a_donated_tree_is_used_up_and_says_so(tree):
    target = tree(0)
    assert_same(polyak(target, tree(8), donate=True), tree(4))
    with raises(pt.DonationError, "target", "/a"):
        polyak(target, tree(8), donate=True)


def test_a_step_takes_gradients_from_the_host_and_from_another_device(tree):
    for grads in (jax.device_get(tree(8)), jax.device_put(tree(8), CPUS[2])):
        opt = pt.Optimizer(pt.optim.sgd(0.5))
        opt.step(opt.init(tree(0)), tree(8))
        assert_same(opt.step(opt.init(tree(0)), grads, donate=True).params, tree(-4))


def test_a_step_shares_frozen_leaves_and_does_not_donate_them(tree):
    opt = pt.Optimizer({"**/a": pt.optim.sgd(0.5), "**": None})
    state = opt.init(tree(0))
    assert leaf(opt.step(state, tree(8), donate=True).params) is leaf(state.params)


@pytest.mark.parametrize("in_mask", [False, True])
def test_a_selector_function_is_asked_on_each_step(tree, in_mask):
    chosen = {"a", "b"}
    selector = pt.match(lambda path: path[-1] in chosen)
    if in_mask:
        opt = pt.Optimizer(pt.optim.adamw(1.0, weight_decay=0.5, mask=selector))
    else:
        opt = pt.Optimizer(pt.optim.sgd(1.0), constraints={selector: (None, 4)})
    state = opt.init(tree(8))
    assert leaf(opt.step(state, tree(0)).params)[0] == 4
    chosen.remove("b")
    assert leaf(opt.step(state, tree(0)).params)[0] == 8
