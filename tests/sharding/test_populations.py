"""Stacks whose members, or whose other axes, are split over devices."""

import re
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree.sharding import Placement, split
from tests.helpers import (
    AXIS_TYPES,
    EAGER_AND_JIT,
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    in_two_processes,
    named,
    needs_explicit_vmap,
    needs_offloading,
    pairwise,
    raises,
)

pytestmark = pytest.mark.core

N = 8
RULES = {
    "members": {"**": split(0, "data")},
    "both": {"w": jax.P("data", None, "model"), "**": split(0, "data")},
    "inner": {"w": split(2, "model")},
}
FORMS = {
    "params": lambda leaves, placement: pt.sharding.place(pt.Params(leaves), placement),
    "packed": lambda leaves, placement: pt.pack(leaves, batch_ndim=1, placement=placement),
}
INDEXES = {"int": -3, "three": np.array([6, 1, 6]), "all": np.arange(N)[::-1].copy()}


def leaves(seed=0):
    rng = np.random.default_rng(seed)
    floats = {"b": (N, N), "c": (N,), "w": (N, 3, 4)}
    others = {"n": rng.integers(99, size=N, dtype=np.int32), "on": rng.random(N) < 0.5}
    return others | {path: rng.normal(size=s).astype(np.float32) for path, s in floats.items()}


@pairwise(mesh=AXIS_TYPES, rules=RULES, form=FORMS, index=INDEXES, wrap=EAGER_AND_JIT)
def test_take_and_put_keep_the_split(mesh, rules, form, index, wrap):
    stack = form(leaves(), Placement(mesh, rules))
    other = form(leaves(1), Placement(mesh, rules))
    members = wrap(pt.take)(other, index)
    assert_same(members, {path: x[index] for path, x in leaves(1).items()})
    if np.size(index) == N:
        assert_laid_out_alike(members, stack)
    assert members["w"].sharding.shard_shape(members["w"].shape)[-1] == (2 if "w" in rules else 4)

    found = wrap(pt.put)(stack, index, members)
    expected = leaves()
    for path, x in expected.items():
        x[index] = leaves(1)[path][index]
    assert_same(found, expected)
    assert_laid_out_alike(found, stack)


@pairwise(mesh=AXIS_TYPES, rules=RULES, form=FORMS, is_split=[False, True], wrap=EAGER_AND_JIT)
def test_a_condition_and_a_rate_for_each_member_keep_the_split(mesh, rules, form, is_split, wrap):
    target = form(leaves(), Placement(mesh, rules))
    when = np.arange(N) % 3 > 0
    tau = np.linspace(0, 1, N, dtype=np.float32)
    operands = jax.device_put((when, tau), named(mesh, "data")) if is_split else (when, tau)
    update = wrap(lambda tree, when, tau: pt.polyak(tree, source=leaves(1), tau=tau, when=when))
    found = update(target, *operands)
    expected = {}
    for path, x in leaves().items():
        y = leaves(1)[path]
        expected[path] = np.where(when, x.T + tau * (y - x).T if x.dtype == "f" else y.T, x.T).T
    assert_close(found, expected)
    # Inside `jit` on Auto axes, the compiler may pass the operands' split on to a whole leaf.
    if mesh.explicit_axes or wrap is not jax.jit or not is_split or "**" in rules:
        assert_laid_out_alike(found, target)


@both_axis_types
@pytest.mark.parametrize("index", [3, np.array([1, 5, 1])])
def test_only_the_chosen_members_cross_between_devices(mesh, index):
    stack = jax.device_put({"w": jnp.ones((64, 100))}, named(mesh, "data"))
    move = jax.jit(lambda stack, i: pt.put(stack, i + 1, pt.take(stack, i)), donate_argnums=0)
    text = move.lower(stack, index).compile().as_text()
    sent = re.findall(r"= f32\[([\d,]+)\]\S* (?:all-|collective-|reduce-scatter)", text)
    (size,) = (np.prod(list(map(int, shape.split(",")))) for shape in sent)
    assert size <= 100 * max(np.size(index), 2)  # An older JAX looks a single member up twice.


@pairwise(mesh=AXIS_TYPES, in_context=[False, True], rules={"whole": {}} | RULES)
def test_a_selection_in_a_scan_and_its_gradient(mesh, in_context, rules):
    stack = FORMS["params"]({"w": leaves()["w"]}, Placement(mesh, rules))

    def total(stack):
        def select(stack, t):
            rolled = pt.take(stack, (jnp.arange(N) + 1) % N)
            return pt.put(rolled, t, pt.take(stack, 0)), None

        return pt.norm(jax.lax.scan(select, stack, jnp.array([2, 5]))[0], ord=1)

    with jax.set_mesh(mesh) if in_context else nullcontext():
        found = jax.jit(jax.grad(total))(stack)
    uses = np.bincount([2, 0, 4, 5, 6, 1, 0, 1], minlength=N)
    assert_close(found, {"w": uses[:, None, None] * np.sign(leaves()["w"])})


@needs_explicit_vmap
@pairwise(mesh=AXIS_TYPES, wrap=EAGER_AND_JIT, rules={"whole": {}, "members": RULES["members"]})
def test_each_row_of_a_split_batch_gets_its_own_member(mesh, wrap, rules):
    stack = FORMS["packed"](leaves(), Placement(mesh, rules))
    index = np.arange(16) * 5 % N
    ids, x = jax.device_put((index, np.ones((16, 3), np.float32)), named(mesh, "data"))

    @wrap
    def act(stack, ids, x):
        together = jax.vmap(lambda member, x: x @ member["w"])(pt.take(stack, ids), x)
        return together, jax.vmap(lambda i, x: x @ pt.take(stack, i)["w"])(ids, x)

    for found in act(stack, ids, x):
        np.testing.assert_allclose(found, leaves()["w"][index].sum(1), atol=1e-5)


@both_axis_types
def test_under_shard_map_each_device_has_its_own_members(mesh):
    stack = FORMS["packed"](leaves(), Placement(mesh, RULES["members"]))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    def keep_the_better(pair):
        better = jnp.argmax(pair["c"])
        both = pt.put(pair, jnp.arange(2), pt.take(pair, better))
        return pt.copy(pair, source=both, when=pair["on"])

    winners = np.repeat(leaves()["c"].reshape(4, 2).argmax(1) + np.arange(0, N, 2), 2)
    chosen = np.where(leaves()["on"], winners, np.arange(N))
    assert_same(jax.jit(keep_the_better)(stack), {p: x[chosen] for p, x in leaves().items()})


@both_axis_types
def test_leaves_that_are_split_alike_along_the_members_share_a_buffer(mesh):
    placement = Placement(mesh, RULES["both"])
    packed = FORMS["packed"](leaves(), placement)
    shards = sorted(x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(packed))
    assert shards == [(2,), (2,), (2, 3, 2), (2, 9)]
    assert_same(packed, leaves())
    with raises(pt.PlacementError, "share a buffer", "\n  b "):
        pt.sharding.place(packed, Placement(mesh, {"b": split(0, "data")}))
    by_members = pt.sharding.place(pt.Params(leaves()), Placement(mesh, RULES["members"]))
    for x in jax.tree.leaves(pt.pack(by_members, batch_ndim=1)):
        assert x.sharding.shard_shape(x.shape)[0] == 2


@pairwise(mesh=AXIS_TYPES, place=[0, N - 1], wrap=EAGER_AND_JIT)
def test_a_nan_on_one_device_shows_in_every_measure(mesh, place, wrap):
    w = np.ones((N, N), np.float32)
    w[1, place] = np.nan
    tree = jax.device_put({"w": w}, named(mesh, "model", "data"))
    stats = wrap(lambda tree: pt.stats(tree, batch_ndim=1))(tree)["w"]
    norms = [wrap(lambda t, o=o: pt.norm(t, ord=o, batch_ndim=1))(tree) for o in (1, 2, np.inf)]
    for found in (*norms, *stats[:4]):
        assert np.isnan(np.asarray(found)).tolist() == (np.arange(N) == 1).tolist()
    with raises(pt.NonFiniteError, f"first at [1, {place}]"):
        pt.check_finite(tree)


@both_axis_types
def test_scopes_that_are_split_otherwise_keep_their_own_split(mesh):
    placement = Placement(mesh, {"q": split(0, "data"), "target": split(1, "model")})
    tree = pt.sharding.place({"q": leaves()["b"], "target": leaves(1)["b"]}, placement)
    found = pt.copy(pt.clone(tree), scopes={"target": "q", "q": "target"}, donate=True)
    assert_same(found, {"q": leaves(1)["b"], "target": leaves()["b"]})
    assert_laid_out_alike(found, tree)


def test_leaves_on_several_devices_stay_there():
    devices = dict(zip(leaves(), jax.devices(), strict=False))
    stack = {path: jax.device_put(x, devices[path]) for path, x in leaves().items()}
    member = pt.take(stack, jax.device_put(1, jax.devices()[-1]))
    found = pt.put(stack, [0, 2], jax.device_get(member), donate=True)
    assert_same(found, {path: x[[1, 1, 1, 3, 4, 5, 6, 7]] for path, x in leaves().items()})
    for tree in (member, found):
        assert {path: x.device for path, x in tree.items()} == devices


@needs_offloading
@both_axis_types
def test_an_offloaded_stack_stays_offloaded(mesh):
    sharding = named(mesh, "data").with_memory_kind("pinned_host")
    stack = jax.device_put({"b": leaves()["b"]}, sharding)
    found = pt.put(stack, 0, pt.take(stack, 1))
    assert_same(found, {"b": leaves()["b"][[1, 1, 2, 3, 4, 5, 6, 7]]})
    assert found["b"].sharding == sharding


@pytest.mark.slow
def test_members_move_between_two_processes():
    in_two_processes("""
placement = pt.sharding.Placement(jax.devices(), {"**": pt.sharding.split(0)})
stack = pt.pack({"a": np.arange(4.0), "b": np.arange(4.0)}, batch_ndim=1, placement=placement)
order = jax.jit(lambda stack: jax.numpy.argsort(-stack["a"]))(stack)
stack = pt.put(stack, [0], pt.take(stack, 3), donate=True)
stack = pt.copy(stack, source=pt.take(stack, order), when=[False, True, False, False])
assert [float(pt.take(stack, i)["b"]) for i in range(4)] == [3, 2, 2, 3]
""")
