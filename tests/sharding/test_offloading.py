"""Arrays in pinned host memory stay there, and arrays on a device never go there."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import paramtree as pt
from tests.helpers import (
    assert_close,
    compilations,
    make_mesh,
    named,
    needs_offloading,
    pairwise,
    random_tree,
)

pytestmark = [pytest.mark.core, needs_offloading]

HOST, DEVICE = "pinned_host", "device"
PLACES = {
    "one device": lambda: jax.device_put(0, jax.devices("cpu")[0]).sharding,
    "other device": lambda: jax.device_put(0, jax.devices("cpu")[1]).sharding,
    "auto": lambda: named(make_mesh((8,)), "data"),
    "explicit": lambda: named(make_mesh((8,), AxisType.Explicit), "data"),
}


def in_memory(tree, kind):
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(kind)), tree)


def kinds(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree)}


def stored(target, source):
    store = pt.Store(target)
    store.write(source)
    return store.read()[1]


# Each update, and its formula.
UPDATES = {
    "clone": (lambda t, s: pt.clone(t), lambda t, s: t),
    "copy": (lambda t, s: pt.copy(t, source=s), lambda t, s: s),
    "polyak": (lambda t, s: pt.polyak(t, source=s, tau=0.25), lambda t, s: (3 * t + s) / 4),
    "donated": (
        lambda t, s: pt.polyak(pt.clone(t), source=s, tau=0.5, step=0, every=2, donate=True),
        lambda t, s: (t + s) / 2,
    ),
    "average": (
        lambda t, s: pt.MovingAverage.of(t, 0.5, debias=False).update(s).value,
        lambda t, s: s / 2,
    ),
    "delayed": (lambda t, s: pt.Delayed.of(t, 1).push(s).value, lambda t, s: s),
    "store": (stored, lambda t, s: s),
    "unravel": (lambda t, s: pt.unravel(pt.ravel(s), t), lambda t, s: s),
    "project": (lambda t, s: pt.project(t, {"**": (0, 1)}), lambda t, s: np.clip(t, 0, 1)),
}


def check_updates(target, source, names=UPDATES, transform=lambda update: update):
    for name in names:
        update, formula = UPDATES[name]
        result = transform(update)(target, source)
        pairs = zip(jax.tree.leaves(result), jax.tree.leaves(target), strict=True)
        for new, old in pairs:
            assert new.sharding.memory_kind == old.sharding.memory_kind, name
            assert new.sharding.is_equivalent_to(old.sharding, old.ndim), name
        values = {p: formula(np.asarray(x), np.asarray(source[p])) for p, x in target.items()}
        assert_close(result, values)


@pairwise(
    places={
        f"{a} from {b}": (a, b)
        for a, b in [*zip(PLACES, PLACES, strict=True), ("one device", "auto")]
    },
    memories={f"{a} from {b}": (a, b) for a, b in [(HOST, DEVICE), (DEVICE, HOST), (HOST, HOST)]},
)
def test_a_target_keeps_its_memory_whatever_the_source(places, memories):
    (here, there), (own, other) = places, memories
    target = in_memory(jax.device_put(random_tree(0, w=(8, 2), b=8), PLACES[here]()), own)
    source = in_memory(jax.device_put(random_tree(1, w=(8, 2), b=8), PLACES[there]()), other)
    check_updates(target, source)


@pytest.mark.slow
@pytest.mark.parametrize("n", [4, 200])
def test_each_leaf_keeps_its_own_memory(n):
    target, source = (random_tree(seed, **{f"l{i}": 2 for i in range(n)}) for seed in (0, 1))
    offloaded = in_memory(target.select("l1*"), HOST)
    check_updates(pt.merge(target.drop("l1*"), offloaded), source)


@pytest.mark.parametrize(("own", "other"), [(HOST, DEVICE), (DEVICE, HOST)])
def test_a_computed_source_changes_its_devices_and_its_memory_at_once(own, other):
    target = in_memory(jax.device_put(random_tree(0, b=8), PLACES["other device"]()), own)
    for place in PLACES["one device"](), named(make_mesh((8,))):
        source = pt.clone(in_memory(jax.device_put(random_tree(1, b=8), place), other))
        check_updates(target, source, ["copy", "polyak"])


def test_a_packed_target_keeps_its_memory():
    target = in_memory(pt.pack(random_tree(0)), HOST)
    check_updates(target, random_tree(1))
    assert kinds(pt.copy(target, source=random_tree(1), where="head")) == {HOST}
    assert kinds(target.set({"head/b": jnp.ones(8)})) == {HOST}
    assert kinds((pt.unpack(target), pt.pack(pt.unpack(target)))) == {HOST}


def test_set_puts_a_host_value_where_the_leaf_was():
    assert kinds(in_memory(random_tree(), HOST).set({"head/b": np.ones(8)})) == {HOST}


def test_an_offloaded_target_is_the_carry_of_a_scan():
    target, source = in_memory(random_tree(0), HOST), random_tree(1)

    def blend(target, _):
        return pt.polyak(target, source=source, tau=0.5), None

    out = jax.tree.map(lambda x: x.sharding, target)
    result = jax.jit(lambda t: jax.lax.scan(blend, t, length=2)[0], out_shardings=out)(target)
    assert_close(result, jax.tree.map(lambda t, s: (t + 3 * s) / 4, random_tree(0), source))


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("place", ["one device", "auto", "explicit"])
def test_offloaded_optimizer_state_stays_offloaded(place, donate):
    params = jax.device_put(random_tree(w=(8, 2), b=8), PLACES[place]())
    opt, tx = pt.Optimizer(pt.optim.adam(0.1)), optax.adam(0.1)
    state = opt.init(params)
    state = state.replace(opt_state=in_memory(state.opt_state, HOST))
    expected = jax.device_get(dict(params))
    moments = tx.init(expected)

    def loss(s, _):
        zeros = pt.initializers.zeros()
        return sum(jnp.sum(s.param(p, x.shape, zeros) ** 2) for p, x in expected.items()) / 2

    train = opt.minimize(loss, donate=donate)
    for n in range(2):
        with compilations() as seen:
            state = opt.step(state, pt.clone(state.params), donate=donate)
            state, _ = train(state, None)
        assert (kinds(state.params), kinds(state.opt_state)) == ({DEVICE}, {HOST})
        assert not (n and seen)
    for _ in range(4):
        updates, moments = tx.update(expected, moments)
        expected = optax.apply_updates(expected, updates)
    assert_close(state.params, expected)


def test_the_state_of_offloaded_parameters_starts_offloaded():
    opt = pt.Optimizer(pt.optim.adam(0.1))
    state = opt.step(opt.init(in_memory(random_tree(), HOST)), random_tree(1))
    assert kinds((state.params, state.opt_state.rules[0][0].mu)) == {HOST}


@pytest.mark.parametrize("kind", [HOST, DEVICE])
@pytest.mark.parametrize("place", PLACES)
def test_bounds_that_are_arrays_or_functions_keep_a_leaf_in_its_place(place, kind):
    tree = in_memory(jax.device_put(random_tree(a=8, b=8), PLACES[place]()), kind)
    low = np.linspace(-1, 1, 8, dtype=np.float32)
    result = pt.project(tree, {"a": (low, None), "b": lambda x: jnp.ones(8)})
    assert [x.sharding for x in result.values()] == [x.sharding for x in tree.values()]
    assert_close(result, {"a": np.maximum(np.asarray(tree["a"]), low), "b": np.ones(8)})


@pytest.mark.slow
@pytest.mark.parametrize(("own", "other"), [(HOST, DEVICE), (DEVICE, HOST)])
def test_a_target_keeps_its_memory_with_jit_disabled(own, other):
    with jax.disable_jit():
        check_updates(in_memory(random_tree(0), own), in_memory(random_tree(1), other))
