"""The executor itself, on one set of devices and on several."""

from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree._exec.device_sets import present
from paramtree._exec.jobs import ReductionJob, UpdateJob
from paramtree._layout.layout import Cover
from paramtree._tree.flatten import flatten
from tests.helpers import addresses, alive, assert_same, compilations, make_mesh, named, raises

pytestmark = pytest.mark.core

CPUS = jax.devices("cpu")
# Where leaf `i` of tree `n` is, and how many programs that takes.
SITUATIONS = {
    "one device": (lambda n, i: None, 1),
    "mesh": (lambda n, i: named(make_mesh((8,)), "data"), 1),
    "a device for each tree": (lambda n, i: CPUS[n], 1),
    "a device for each leaf": (lambda n, i: CPUS[(n + i) % 8], 3),
    "a mesh and a device": (lambda n, i: CPUS[1] if n == i else named(make_mesh((8,)), "data"), 1),
}


def jobs(runs):
    """An update and a reduction. They leave leaf 0 out, and the update notes each trace."""
    layout = flatten([0.0] * 4).layout
    a, b, c = (Cover(layout, b"\0\1\1\1", side) for side in "abc")

    def update(old, sources, scalars, static):
        runs.append(1)
        rows = zip(old, *sources, strict=True)
        return tuple(a * b + scalars[0] * c for a, b, c in rows), None

    def reduction(read, static):
        rows = compress(zip(*read, strict=True), present(a.layout, read[0]))
        return {"dot": sum(jnp.sum(x * y) for x, y in rows)}

    job = UpdateJob("test", update, a, [b, c])

    def run_update(trees, scalars, donate=False):
        return job(trees[0], trees[1:], scalars, donate=donate)

    return run_update, ReductionJob("test", reduction, [a, b], jnp.add)


def trees(situation, seed, size=8):
    values = np.random.default_rng(seed).integers(-4, 5, (3, 4, size)).astype(np.float32)
    return values, [
        [jax.device_put(x, SITUATIONS[situation][0](t, i)).copy() for i, x in enumerate(tree)]
        for t, tree in enumerate(values)
    ]


def check(result, values, scale):
    a, b, c = values
    np.testing.assert_array_equal(result, [a[0], *(a * b + scale * c)[1:]])


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_tree_is_written_from_two_others_and_reduced(situation, donate):
    runs = []
    update, reduction = jobs(runs)
    for seed, scale in enumerate([2.0, 2.0, 2.0, 3.0]):
        values, given = trees(situation, seed)
        before = [x.sharding for x in given[0]]
        found = reduction(list(map(flatten, given[:2])))
        assert found == {"dot": np.sum((values[0] * values[1])[1:])}
        result, _ = update(list(map(flatten, given)), (scale,), donate=donate)
        check(result, values, scale)
        assert [x.sharding for x in result] == before
        assert {x.is_deleted() for x in given[0][1:]} == {donate}
        assert alive(given[1:], given[0][0])
    assert len(runs) == SITUATIONS[situation][1]


def test_inside_a_trace_the_same_job_is_part_of_the_callers_program():
    (values, given), (update, _) = trees("one device", 0), jobs([])
    with compilations() as seen:
        result, _ = jax.jit(lambda t: update(list(map(flatten, t)), (2.0,), donate=True))(given)
    check(result, values, 2.0)
    assert len(seen) == 1
    assert alive(given)


def test_other_shapes_are_planned_anew_and_the_first_plan_is_kept():
    runs = []
    update, _ = jobs(runs)
    for seed, size in enumerate([8, 3, 8, 3]):
        values, given = trees("a device for each tree", seed, size)
        check(update(list(map(flatten, given)), (2.0,))[0], values, 2.0)
    assert len(runs) == 2


@pytest.mark.parametrize("fault", ["shape", "alias"])
def test_a_fault_on_the_last_device_is_found_before_the_first_donates(fault):
    target = {f"l{i}": jax.device_put(np.float32([i, i]), CPUS[i]).copy() for i in range(3)}
    source = pt.clone(target) | {"l2": jnp.ones(3) if fault == "shape" else target["l0"]}
    with raises(ValueError, "l2"):
        pt.copy(target, source=source, donate=True)
    assert alive(target)


def wide(value, n=200):
    return pt.Params({f"l{i}": np.full(2, value + i, np.float32) for i in range(n)})


def test_a_plan_made_where_one_array_stood_twice_does_not_serve_other_calls():
    a, b = wide(0), wide(8)
    assert_same(pt.polyak(a, source=a, tau=0.5), a)
    assert_same(pt.polyak(a, source=b, tau=0.5), wide(4))
    assert_same(pt.polyak(b, source=b, tau=0.5), b)


def test_a_kept_plan_still_refuses_a_wrong_shape_before_it_donates():
    target = pt.copy(wide(0), source=wide(1), donate=True)
    with raises(ValueError, "l199"):
        pt.copy(target, source=pt.merge(wide(1).drop("l199"), {"l199": jnp.ones(3)}), donate=True)
    assert_same(target, wide(1))


@pytest.mark.parametrize("n", [4, 200])
def test_a_selected_integer_is_copied_by_unravel_like_the_floats(n):
    like = pt.merge(wide(0, n), {"count": 7})
    result = pt.unravel(pt.ravel(like, None), like, None)
    assert_same(result, like)
    assert not addresses(result) & addresses(like)


@pytest.mark.parametrize("n", [4, 200])
def test_a_result_never_shares_the_buffer_that_it_equals(n):
    packed = pt.pack(wide(0, n), max_size=None)
    for _ in range(2):
        vector = pt.ravel(packed)
        results = packed, vector, pt.unravel(vector, packed), pt.copy(packed, source=packed)
        assert len(addresses(results)) == 4


@pytest.mark.parametrize("n", [4, 200])
@pytest.mark.parametrize("place", ["default", "committed", "mesh"])
def test_no_later_call_compiles_whatever_the_rate(place, n):
    to = {"default": None, "committed": CPUS[1], "mesh": named(make_mesh((8,)))}[place]
    target, source = (pt.clone(jax.device_put(wide(value, n), to)) for value in (0, 64))
    target = pt.polyak(target, source=source, tau=0.5, donate=True)
    with compilations() as seen:
        for tau in (0.5, 0.5, 0.25, 0.5):
            target = pt.polyak(target, source=source, tau=tau, donate=True)
    assert seen == []
    assert_same(target, wide(61, n))


@pytest.mark.parametrize("n", [4, 200])
def test_a_target_that_is_not_committed_stays_on_its_device(n):
    with jax.default_device(CPUS[2]):
        target = pt.clone(wide(0, n))
    source = wide(8, n)
    for _ in range(3):
        results = [
            pt.clone(target),
            pt.copy(target, source=source),
            pt.polyak(target, source=source, tau=0.5),
            pt.unravel(pt.ravel(source), target),
        ]
        assert {x.device for x in jax.tree.leaves(results)} == {CPUS[2]}
    assert_same(results[2], wide(4, n))


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_rate_that_is_kept_on_the_device_has_the_precision_of_the_leaves(on_mesh):
    whole = named(make_mesh((8,))) if on_mesh else None
    for x64, dtype in [(False, np.float32), (True, np.float64)]:
        with jax.enable_x64(x64):
            zero, one = (pt.Params({"w": jax.device_put(dtype(x), whole)}) for x in (0, 1))
            for _ in range(3):
                assert pt.polyak(zero, source=one, tau=0.1)["w"] == dtype(0.1)


@pytest.mark.parametrize("alias_in", ["source", "target"])
def test_shared_memory_is_refused_in_a_warm_call(alias_in):
    trees = {"target": pt.copy(wide(0), source=wide(1), donate=True), "source": wide(2)}
    alias = jax.device_put(trees["target"]["l98"], CPUS[0])
    trees[alias_in] = trees[alias_in].set({"l99": alias})
    with raises(pt.DonationError, "l98", "l99", "Nothing was deleted"):
        pt.copy(trees["target"], source=trees["source"], donate=True)
    assert alive(trees)


@pytest.mark.parametrize(("n", "n_on_mesh"), [(4, 0), (4, 1), (200, 0), (200, 1)])
def test_a_mesh_in_the_context_takes_uncommitted_leaves_only_while_it_is_set(n, n_on_mesh, mesh):
    def tree(value):
        placed = {
            f"l{i}": jax.device_put(wide(value)[f"l{i}"], named(mesh)) for i in range(n_on_mesh)
        }
        return wide(value, n).set(placed)

    start, source = tree(0), tree(8)
    for _ in range(2):
        with jax.set_mesh(mesh):
            target = start
            for _ in range(3):
                target = pt.polyak(target, source=source, tau=0.5)
            assert pt.violations(start, {"l3": (0, 1)}) == {"l3": 2}
            assert_same(pt.MovingAverage.of(start, 0.9).update(source).value, source)
        assert_same(target, wide(7, n))
        outside = pt.polyak(start, source=source, tau=0.5)["l3"]
        assert (outside.devices(), outside.committed) == ({CPUS[0]}, False)
        assert_same(pt.copy(target, source=jax.device_put(source, CPUS[0])), source)


def test_under_a_mesh_in_the_context_array_scalars_serve_every_set_of_devices(mesh):
    def tree(value):
        return {"a": jax.device_put(np.float32(value), named(mesh)).copy(), "b": jnp.float32(value)}

    target, source, elsewhere = tree(0), tree(8), jax.device_put(1, CPUS[0])
    average, step = pt.MovingAverage.of(target, 0.5), jax.device_put(np.int32(0), named(mesh))
    with jax.set_mesh(mesh):
        assert_same(average.update(source).value, source)
        assert_same(pt.polyak(target, source=source, tau=0.5, key=jax.random.key(0)), tree(4))
        assert_same(pt.combine([source, source], jnp.ones(2)), tree(16))
        assert pt.norm({"a": source["a"], "count": elsewhere}) == 8
        assert_same(pt.copy(target, source=source, step=step, every=2, donate=True), source)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_warm_call_sends_nothing_from_the_host(on_mesh):
    whole = named(make_mesh((8,))) if on_mesh else None
    target, source = (jax.device_put(wide(value), whole) for value in (0, 1))
    pt.unravel(pt.ravel(pt.copy(target, source=source)), target)
    with jax.transfer_guard("disallow"):
        result = pt.unravel(pt.ravel(pt.copy(target, source=source)), target)
    assert_same(result, wide(1))
