"""Sizes at which a quadratic step or an unbounded cache would show. No test here reads a clock."""

import gc
import sys
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import (
    alive,
    assert_laid_out_alike,
    assert_same,
    compilations,
    make_mesh,
    named,
    raises,
)


def wide_tree(n, offset=0):
    return pt.Params(
        {f"l{i // 2}/{'wb'[i % 2]}": np.full(2, i + offset, np.float32) for i in range(n)}
    )


def calls(work):
    """How many Python and C functions `work` calls."""
    total = 0

    def tally(*_):
        nonlocal total
        total += 1

    sys.setprofile(tally)
    try:
        work()
    finally:
        sys.setprofile(None)
    return total


def test_work_grows_in_proportion_and_windows_share_their_programs(tmp_path):
    def work(n):
        tree = wide_tree(n).tag("**/w", "regularizable")
        packed = pt.pack(pt.merge(*tree.partition("**/b", "l1*")))
        doubled = pt.unravel(2 * pt.ravel(packed), pt.unpack(packed))
        moved = pt.polyak(packed, source=pt.pack(doubled), tau=0.5)
        pt.save(tmp_path / "t.safetensors", moved)
        loaded = pt.load(tmp_path / "t.safetensors", like=packed)
        np.testing.assert_array_equal(pt.ravel(loaded), 1.5 * pt.ravel(tree))
        str(pt.summary(loaded))

    work(1280)
    small = calls(lambda: work(1536))
    with compilations() as seen:
        large = calls(lambda: work(4 * 1536))
    assert large < 4.4 * small
    assert len(seen) < 30


@pytest.mark.parametrize("inside", [lambda run: run, jax.checkpoint], ids=["plain", "checkpoint"])
def test_an_inner_run_costs_what_its_own_scope_holds(inside):
    def layer(s):
        s.assign("n", s.state("n", (), pt.initializers.zeros()) + 1)

    def cost(n):
        def model(s):
            for i in range(n):
                s.absorb(inside(lambda own: pt.run(layer, own))(s / f"l{i}"))

        params = pt.Params({f"l{i}/n": 0.0 for i in range(n)}).tag("**", "state")
        return calls(lambda: jax.eval_shape(lambda p: pt.run(model, p).state, params))

    cost(2)
    assert cost(300) < 11 * cost(30)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_stacking_layers_compiles_no_program_for_all_of_them(on_mesh):
    def round_trip(n):
        rows = np.arange(8.0 * n, dtype=np.float32).reshape(n, 8)
        place = named(make_mesh((8,)), "data") if on_mesh else None
        layers = jax.device_put(pt.Params({f"h/{i}/w": x for i, x in enumerate(rows)}), place)
        stack = pt.stack_layers(layers, "h")
        np.testing.assert_array_equal(stack["h/w"], rows)
        assert_same(back := pt.unstack_layers(stack, "h"), layers)
        assert_laid_out_alike(back, layers)

    round_trip(3 * 96)
    with compilations() as seen:
        round_trip(5 * 96)
    assert seen
    assert not [name for name in seen if "stack" in name]


def test_a_large_donation_checks_everything_first():
    target, source = wide_tree(1100), wide_tree(1100, 1)
    with raises(ValueError, "l99/w"):
        pt.copy(target, source=dict(source) | {"l99/w": jnp.ones(3)}, donate=True)
    with raises(ValueError, "l0/b", "l99/w"):
        pt.copy(target, source=source.set({"l99/w": target["l0/b"]}), donate=True)
    assert alive(target)
    assert_same(pt.copy(target, source=source, donate=True), source)
    assert not alive(target)


def test_a_mismatch_among_100000_leaves_is_one_screen():
    x = jnp.zeros(1)
    a, b = ({f"{name}{i}/w": x for i in range(100_000)} for name in ("a", "b"))
    with raises(ValueError, "200,000 paths", "199,988 more") as caught:
        pt.map(jnp.add, a, b)
    assert len(str(caught.value).splitlines()) <= 16


@pytest.mark.optimized
def test_a_variable_of_more_than_2_to_the_28_elements():
    n = 2**28 + 1
    params = pt.init(
        lambda s: (
            s.param("big", n, pt.initializers.ones()),
            s.param("z", 1, pt.initializers.zeros()),
        ),
        jax.random.key(0),
    )
    vector = pt.ravel(pt.copy(pt.clone(params), source=params, donate=True))
    assert (vector.size, vector[-2:].tolist()) == (n + 1, [1, 0])


def test_limits_are_refused_clearly():
    with raises(ValueError, "129 segments", "128"):
        pt.Params({"/".join("a" * 129): 1.0})
    assert len(str(pt.summary({"/".join("a" * 128): 1.0})).splitlines()) < 70
    huge = {name: jax.ShapeDtypeStruct((2**30,), jnp.float32) for name in "ab"}
    for flatten in (pt.ravel, lambda tree: pt.pack(tree, max_size=None)):
        with raises(ValueError, "'a'", "2,147,483,647"):
            jax.eval_shape(flatten, huge)


def growth(work, rounds):
    """The bytes of Python objects that a second run of `work` leaves behind."""
    tracemalloc.start()
    try:
        sizes = []
        for start in (0, rounds):
            for i in range(start, start + rounds):
                work(i)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes[1] - sizes[0]


def test_100000_updates_hold_memory_steady():
    target, source = pt.pack(wide_tree(4)), pt.pack(wide_tree(4, 1))

    def update(i):
        nonlocal target
        target = pt.polyak(target, source=source, tau=1 / (i + 2), step=i, every=3, donate=True)

    assert growth(update, 50_000) < 100_000


def test_thousands_of_trees_and_selectors_hold_memory_steady():
    x = jnp.zeros(1)

    def select(i):
        tree = pt.Params({f"a{i}": {"w": x}, "b": x})
        pt.ravel_index(tree.freeze(f"a{i}").partition(lambda path: path == "b")[0])

    assert growth(select, 2000) < 200_000


@pytest.mark.parametrize("form", [pt.Params, dict, pt.pack])
def test_no_cache_keeps_an_array_alive(form):
    tree, held = form(dict(wide_tree(4))), jnp.ones(3)
    opt = pt.Optimizer(pt.optim.adam(0.1))
    opt.step(opt.init(tree), pt.polyak(tree, source=tree, tau=0.5, where=lambda _, held=held: True))
    opt.minimize(lambda s, x, held=held: held @ x, donate=True)(opt.init(tree), np.ones(3))
    pt.unravel(pt.ravel(tree), tree)
    pt.materialize({"w": pt.Spec(3, jnp.float32, lambda *_, held=held: held)}, jax.random.key(0))
    references = [weakref.ref(x) for x in (held, *jax.tree.leaves(tree))]
    del tree, held, opt
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
