"""`take` and `put`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paramtree as pt
from paramtree._base.rows import _drop_earlier_equals
from tests.helpers import (
    EAGER_AND_JIT,
    addresses,
    alive,
    assert_same,
    compilations,
    host,
    pairwise,
    raises,
)

pytestmark = pytest.mark.core

KEY = jax.random.key(0)
# Each makes a tree of a dict of arrays with this many leading axes.
FORMS = {
    "params": lambda leaves, ndim: pt.Params(leaves),
    "dict": lambda leaves, ndim: pt.Params(leaves).to_nested(),
    "numpy": lambda leaves, ndim: jax.tree.map(np.array, pt.Params(leaves).to_nested()),
    "packed": lambda leaves, ndim: pt.pack(leaves, batch_ndim=ndim),
    "in parts": lambda leaves, ndim: pt.pack(leaves, batch_ndim=ndim, max_size=3, by="a"),
}
forms = st.sampled_from(list(FORMS.values()))
eager_and_jit = pytest.mark.parametrize("wrap", EAGER_AND_JIT.values(), ids=EAGER_AND_JIT)


def fill(rng, types, lead):
    return {
        path: (rng.integers(-99, 99, lead + shape) * (rng.random(lead + shape) < 0.7)).astype(dtype)
        for path, (shape, dtype) in types.items()
    }


@st.composite
def stacks(draw):
    """A number of members, and the type of each leaf. An axis is often as long as that number."""
    n = draw(st.integers(1, 4))
    shapes = st.lists(st.sampled_from([n, n, 1, 3]), max_size=2).map(tuple)
    dtypes = st.sampled_from([np.float32, np.float32, np.float32, jnp.bfloat16, np.int32, bool])
    paths = st.sampled_from(["a/w", "b/w", "b/x/y", "c"])
    types = draw(st.dictionaries(paths, st.tuples(shapes, dtypes), min_size=1))
    return n, {"a/b": ((n,), np.float32)} | types


@st.composite
def indexes(draw, n, *, traced):
    entries = st.integers(-n - 2, n + 1) if traced else st.integers(-n, n - 1)
    if not traced and draw(st.integers(0, 3)) == 0:
        return draw(st.slices(n + 1))
    shape = draw(st.sampled_from([(), (n,), (n,), (1,), (5,), (2, n), (0,)]))
    size = int(np.prod(shape))
    values = np.array(draw(st.lists(entries, min_size=size, max_size=size)), np.int32)
    return draw(st.sampled_from([np.asarray, np.ndarray.tolist, jnp.asarray]))(
        values.reshape(shape)
    )


def call(fn, traced, stack, index, *args):
    if traced:
        return jax.jit(fn)(stack, jnp.asarray(index, int), *args)
    return fn(stack, index, *args)


def as_entries(index, n):
    return np.arange(n)[index] if isinstance(index, slice) else np.asarray(index, int)


@settings(max_examples=60)
@given(stacks(), forms, st.booleans(), st.data())
def test_take_is_numpys_indexing(stack, form, traced, data):
    n, types = stack
    index = data.draw(indexes(n, traced=traced))
    leaves = fill(np.random.default_rng(0), types, (n,))
    tree = form(leaves, 1)
    found = call(pt.take, traced, tree, index)

    entries = as_entries(index, n)
    expected = {path: np.array(x[entries.clip(-n, n - 1)]) for path, x in leaves.items()}
    for x in expected.values():
        if jnp.issubdtype(x.dtype, jnp.floating):
            x[(entries < -n) | (entries >= n)] = np.nan
    assert_same(found, expected)
    assert jax.tree.structure(found) == jax.tree.structure(tree)


@settings(max_examples=60)
@given(stacks(), forms, forms, st.booleans(), st.booleans(), st.data())
def test_put_is_numpys_assignment_in_turn(stack, form, their_form, traced, is_one, data):
    n, types = stack
    index = data.draw(indexes(n, traced=traced))
    where = data.draw(st.none() | st.lists(st.sampled_from(list(types)), min_size=1))
    entries = as_entries(index, n)
    rng = np.random.default_rng(0)
    leaves = fill(rng, types, (n,))
    lead = () if is_one else entries.shape
    new = fill(rng, types, lead)
    members = their_form(new, data.draw(st.sampled_from([0, len(lead)])))
    tree = form(leaves, 1)
    structure = jax.tree.structure(tree)
    put = lambda *args: pt.put(*args, where=where, donate=True)  # noqa: E731
    found = call(put, traced, tree, index, members)

    for place in np.ndindex(entries.shape):
        for path in where or leaves:
            if -n <= entries[place] < n:
                leaves[path][entries[place]] = new[path] if is_one else new[path][place]
    assert_same(found, leaves)
    assert jax.tree.structure(found) == structure


@settings(max_examples=60)
@given(stacks(), forms, forms, st.booleans(), st.sampled_from([None, 0.5, "each"]), st.data())
def test_when_is_numpys_where_along_the_leading_axes(stack, form, their_form, traced, tau, data):
    n, types = stack
    lead = data.draw(st.sampled_from([(n,), (n,), (n, n), (2, n)]))
    ndim = data.draw(st.integers(0, len(lead)))
    rng = np.random.default_rng(data.draw(st.integers(0, 9)))
    types = {p: (s, np.float32 if tau and t is jnp.bfloat16 else t) for p, (s, t) in types.items()}
    old = fill(rng, types, lead)
    new = fill(rng, types, lead)
    when = rng.random(lead[:ndim]) < 0.5
    tau = rng.integers(0, 5, lead[:1]) / 4 if tau == "each" else tau

    def update(target, source, when, tau):
        if tau is None:
            return pt.copy(target, source=source, when=when)
        return pt.polyak(target, source=source, tau=tau, when=when)

    trees = form(old, len(lead)), their_form(new, data.draw(st.sampled_from([0, len(lead)])))
    found = (jax.jit(update) if traced else update)(*trees, when, tau)

    expected = {}
    for path, x in old.items():
        y = new[path]
        if tau is not None and x.dtype == np.float32:
            y = (x.T + tau * (y.T - x.T)).T.astype(np.float32)  # Quarters of integers are exact.
        expected[path] = np.where(np.asarray(when).T, y.T, x.T).T + np.zeros((), x.dtype)
    assert_same(pt.map(lambda x: x + jnp.zeros((), x.dtype), found), expected)


def pool(n=4):
    return pt.Params({"w": np.arange(3.0 * n).reshape(n, 3), "n": np.arange(n, dtype=np.int32)})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_a_traced_index_of_any_width_never_wraps_into_the_range(dtype):
    limits = np.iinfo(dtype)
    index = np.array([limits.min, limits.max, 1], dtype)
    for n in (3, 300):
        exists = (index.astype(int) >= -n) & (index.astype(int) < n)
        found = jax.jit(pt.take)(pool(n), index)
        assert found["n"].tolist() == np.arange(n)[index.astype(int).clip(-n, n - 1)].tolist()
        assert np.isfinite(found["w"][:, 0]).tolist() == exists.tolist()


@pytest.mark.parametrize("index", [4, -5, 2**40, [0, 4], np.array([2**32 + 1]), jnp.int32(-5)])
def test_an_index_without_a_member_raises_and_deletes_nothing(index):
    stack = pool()
    with raises(IndexError, "take", "out of range", "4 members", "-4 to 3"):
        pt.take(stack, index)
    with raises(IndexError, "put", "out of range"):
        pt.put(stack, index, pt.take(stack, 0), donate=True)
    with raises(IndexError, "out of range"):
        jax.jit(lambda stack: pt.take(stack, index))(stack)
    assert alive(stack)


@pytest.mark.parametrize(
    ("index", "builtin", "phrase"),
    [
        (1.0, TypeError, "astype"),
        (None, TypeError, "not None."),
        (True, TypeError, "when="),
        (np.ones(4, bool), TypeError, "when="),
        ((0, 1), TypeError, "pass a list"),
        ([[0], [1, 2]], TypeError, "an int, a slice"),
        (slice(0.5, 2), ValueError, "plain ints"),
    ],
)
def test_what_is_no_index_raises(index, builtin, phrase):
    with raises(builtin, phrase):
        pt.take(pool(), index)


def test_a_traced_start_goes_into_a_list_or_an_array_but_not_into_a_slice():
    with raises(ValueError, "start + jnp.arange(k)"):
        jax.jit(lambda t: pt.take(pool(), slice(t, t + 2)))(1)
    assert jax.jit(lambda t: pt.take(pool(), [t, 0]))(2)["n"].tolist() == [2, 0]


def test_an_empty_stack_has_no_member_for_a_traced_index():
    with raises(IndexError, "0 members"):
        jax.jit(pt.take)(pool(0), 0)
    assert pt.take(pool(0), slice(None))["w"].shape == (0, 3)


@eager_and_jit
@pytest.mark.parametrize("odd", [np.float32(1), np.ones((2, 4), np.float32)])
def test_leaves_without_the_member_axis_are_named(wrap, odd):
    stack = pt.merge(pool(), {"a_shared": odd})
    for fn in (pt.take, lambda stack, i: pt.put(stack, i, pt.take(pool(), 0))):
        with raises(ValueError, "a_shared  has shape", "4 members") as caught:
            wrap(fn)(stack, 3)
        assert "\n  w" not in str(caught.value)
    found = pt.put(stack, 3, pt.take(pool(), 0), where=~pt.match("a_shared"))
    assert found["n"].tolist() == [0, 1, 2, 0]


def test_a_buffer_as_long_as_the_population_is_not_taken_for_its_axis():
    flattened = pt.pack({"a": np.ones((4, 1)), "b": np.ones((4, 0))})
    with raises(ValueError, "inside the packed buffers", "batch_ndim=1"):
        pt.take(flattened, 0)
    with raises(ValueError, "inside the packed buffers"):
        pt.copy(flattened, source=flattened, when=np.ones(4, bool))


def test_members_that_do_not_fit_are_named():
    stack = pt.merge(pool(), {"v": np.zeros((4, 2))})
    two = pt.take(stack, [0, 1])
    with raises(ValueError, "stack[index] (3, 3), members (2, 3)"):
        pt.put(stack, [0, 1, 2], two)
    with raises(ValueError, "at 1 path", "w  stack[index] (2, 3), members (3,)"):
        pt.put(stack, [0, 1], pt.merge(two.drop("w"), {"w": np.zeros(3)}))
    with raises(ValueError, "not in members (did you mean 'ww'?)", "where="):
        pt.put(stack, [0, 1], two.rename({"w": "ww"}))


def test_put_casts_to_the_stacks_dtype_unless_a_value_would_overflow():
    half = {"w": jnp.zeros(2, jnp.float16)}
    assert_same(pt.put(half, 1, {"w": 0.5}), {"w": np.float16([0, 0.5])})
    with raises(ValueError, "'w'", "float16"):
        pt.put(half, 1, {"w": 1e6})


def test_a_python_int_is_written_to_an_array_and_never_dropped():
    assert pt.put({"step": jnp.zeros(2, int)}, 1, {"step": 7})["step"].tolist() == [0, 7]
    stack = {"w": jnp.zeros(2), "step": 1}
    assert pt.take(stack, 0)["step"] == pt.put(stack, 0, {"w": 1.0, "step": 1})["step"] == 1
    for where in (None, "**"):
        with raises(ValueError, "\n  step ", "room for only one", "where="):
            pt.put(stack, 0, {"w": 1.0, "step": 2}, where=where)
    assert pt.put({"done": jnp.zeros(2, bool)}, 1, {"done": True})["done"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "new",
    [
        lambda flag: {"w": 1.0, "done": flag},
        lambda flag: {"w": 1.0, "name": str(flag)},
        lambda flag: {"w": 1.0, "activation": lambda x: x * flag},
        lambda flag: pt.MovingAverage.of({"w": 1.0}, 0.5 * flag),
    ],
    ids=["bool", "string", "closure", "static field"],
)
def test_a_member_with_another_setting_is_refused(new):
    stack = pt.stack([new(False), new(False)])
    assert_same(pt.put(stack, 0, new(False)), stack)
    with raises(ValueError, "put: these settings differ", "the member has", "where="):
        pt.put(stack, 0, new(True))
    assert_same(pt.put(stack, 0, new(True), where="**"), stack)


def test_the_last_of_many_equal_indexes_wins_here_and_on_an_accelerator():
    index = np.random.default_rng(0).integers(0, 50, (4, 5000))
    expected = np.zeros(50)
    for position, i in enumerate(index.flat):
        expected[i] = position
    rows = np.broadcast_to(np.arange(index.size).reshape(4, -1, 1), (4, 5000, 64)).astype(float)
    found = jax.jit(pt.put)({"w": jnp.zeros((50, 64))}, index, {"w": rows})
    assert (found["w"] == expected[:, None]).all()

    kept = np.asarray(_drop_earlier_equals(jnp.asarray(index))).ravel()
    assert sorted(np.flatnonzero(kept >= 0)) == sorted(expected)
    assert (kept[expected.astype(int)] == np.arange(50)).all()
    for_gpu = jax.export.export(jax.jit(pt.put), platforms=["cuda"])(found, index, {"w": rows})
    assert "stablehlo.sort" in for_gpu.mlir_module()


def test_only_a_donated_put_reuses_the_stack_and_no_result_shares_a_buffer():
    stack = pt.clone(pool())
    everyone = pt.take(stack, slice(None))
    kept = pt.put(stack, slice(None), everyone)
    before = addresses(stack)
    assert len(before | addresses(everyone) | addresses(kept)) == 6
    assert addresses(pt.put(stack, 0, pt.take(everyone, 1), donate=True)) == before
    with raises(pt.DonationError, "deleted"):
        pt.take(stack, 0)


@pytest.mark.parametrize("where", [None, "a"])
def test_a_donated_put_makes_nothing_as_large_as_the_stack(where):
    member = pt.pack({"a": jnp.ones(100), "b": jnp.ones(100)})
    stack = pt.stack([member] * 64)
    put = jax.jit(lambda *args: pt.put(*args, where=where), donate_argnums=0)
    memory = put.lower(stack, jnp.arange(2), member).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * 200 * 4


def test_one_program_serves_every_index():
    stack = pt.pack(pool(), batch_ndim=1)
    stack = pt.put(stack, 0, pt.take(stack, 1), donate=True)
    with compilations() as seen:
        for i in (1, -1, np.int64(2), 1, 1):
            stack = pt.put(stack, i, pt.take(stack, i - 1), donate=True)
    assert not seen


def test_an_index_that_its_owner_changes_afterwards_has_been_read():
    index = np.array([1, 2], np.int32)
    found = pt.take(pool(), index)
    index[:] = 0
    assert found["n"].tolist() == [1, 2]


def test_derivatives_go_to_the_members_that_count():
    stack = {"w": jnp.ones(3)}
    weights = jnp.array([1.0, 10.0, 100.0])
    taken = jax.grad(lambda stack: pt.take(stack, jnp.array([2, 0, 2]))["w"] @ weights)
    assert taken(stack)["w"].tolist() == [10, 0, 101]
    put = jax.grad(lambda *trees, i: pt.put(trees[0], i, trees[1])["w"] @ weights, (0, 1))
    for fn in (put, jax.jit(put)):
        of_stack, of_members = fn(stack, stack, i=jnp.array([2, 0, 2]))
        assert of_stack["w"].tolist() == [0, 10, 0]
        assert of_members["w"].tolist() == [0, 1, 100]


def test_under_vmap_and_scan():
    stack = pt.pack(pool(), batch_ndim=1)
    index = jnp.array([3, 0, -3])
    assert jax.vmap(pt.take, (None, 0))(stack, index)["n"].tolist() == [3, 0, 1]
    each = jax.vmap(pt.put, (None, 0, None))(stack, index, pt.take(stack, 2))
    assert each["n"].tolist() == [[0, 1, 2, 2], [2, 1, 2, 3], [0, 2, 2, 3]]

    def shift(stack, t):
        return pt.put(stack, t, pt.take(stack, t + 1)), None

    assert jax.lax.scan(shift, stack, jnp.arange(3))[0]["n"].tolist() == [1, 2, 3, 3]


def test_strict_promotion_changes_nothing():
    stack = {"half": jnp.ones((3, 2), jnp.bfloat16), "on": jnp.ones(3, bool), "z": jnp.ones(3) * 1j}

    def run(index, when, tau):
        moved = pt.put(stack, index, pt.take(stack, index))
        return pt.polyak(moved, source=stack, tau=tau, when=when, step=index[0], every=2, key=KEY)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(jax.jit(run)(np.uint8([0, 1]), np.ones(3, bool), np.ones(3)), stack)


def new_member(form, seed):
    """A state and averages with all that they can hold, after `seed` steps."""
    params = form({"w": jnp.full((3, 3), seed, "bfloat16"), "b": jnp.ones(3), "c": jnp.ones(2)})
    opt = pt.Optimizer(pt.optim.adam(0.1 * (1 + seed), tunable=True), loss_scale=True)
    member = {"state": opt.init(params), "average": pt.MovingAverage.of(params, 0.5)}
    member |= {"ring": pt.Delayed.of(params, 2), "key": jax.random.key(seed)}
    return jax.tree.map(lambda x: x if x is member["key"] else x + seed, member)


@pairwise(form={"params": pt.Params, "packed": pt.pack, "dict": dict}, wrap=EAGER_AND_JIT)
def test_whole_states_and_averages_are_members(form, wrap):
    a, b, c = (new_member(form, seed) for seed in range(3))

    @wrap
    def select(population, weak, strong, is_weak):
        best = pt.take(population, strong)
        reversed_order = pt.take(population, slice(None, None, -1))
        return (
            best,
            pt.put(population, weak, best),
            pt.copy(population, source=reversed_order, when=is_weak),
        )

    found = select(pt.stack([a, b, c]), jnp.array([0]), 2, jnp.array([True, True, False]))
    expected = c, pt.stack([c, b, c]), pt.stack([c, b, c])
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert host(x).tobytes() == host(y).tobytes()


@pytest.mark.parametrize("chosen", [[0, 3], 2])
def test_a_stacked_scope_gives_some_of_its_slices(chosen):
    def loss(s, x, index):
        some = pt.take(s.stack("q", 5), index)
        critic = lambda q: pt.layers.dense(q, x, 1)  # noqa: E731
        return (jax.vmap(critic) if index.ndim else critic)(some).sum()

    x = np.float32([1, 2, 3])
    index = jnp.asarray(chosen)
    params = jax.jit(lambda index: pt.init(loss, KEY, x, index))(index)
    assert params["q/w"].shape == (5, 3, 1)
    result, grads = jax.jit(pt.value_and_grad(loss))(pt.pack(params), x, index)
    np.testing.assert_allclose(result.loss, (x @ np.asarray(params["q/w"])[chosen]).sum(), 1e-5)
    assert grads["q/b"][:, 0].tolist() == np.isin(np.arange(5), chosen).tolist()
    np.testing.assert_allclose(pt.apply(loss, params, x, index), result.loss, 1e-5)


def test_an_index_out_of_range_never_reaches_beyond_a_slice_of_a_larger_array():
    @jax.jit
    def in_window(x, start, index):
        window = {"n": jax.lax.dynamic_slice_in_dim(x, start, 2)}
        return pt.take(window, index)["n"], pt.put(window, index, {"n": x[0] - 1})["n"]

    for index, nearest in ((5, 4), (-5, 3)):
        taken, written = in_window(jnp.arange(8), 3, index)
        assert (taken, written.tolist()) == (nearest, [3, 4])


def counting_critic(s, writes):
    count = s.state("count", (), pt.initializers.zeros())
    if writes:
        s.assign("count", count + 1)
    s.add_loss("seen", count)
    return s.watch("q", s.param("w", (), pt.initializers.ones()))


@pytest.mark.parametrize("index", [[2, 0, 1], [2, 0]])
def test_the_slices_of_a_scope_never_write_to_other_slices(index):
    def model(s, writes=False):
        some = pt.take(s.stack("q", 3), index)
        results = jax.vmap(lambda q: pt.run(counting_critic, q, writes))(some)
        s.absorb(results)
        return results.out.sum()

    params = pt.init(model, KEY).set({"q/count": np.float32([1, 10, 100])})
    result = pt.run(model, params)
    assert result.state["q/count"].tolist() == [1, 10, 100]
    assert result.losses["q/seen"] == sum(10**i for i in index)
    with raises(pt.ScopeError, "assign at 'q/count'", "other slices"):
        pt.run(model, params, writes=True)
    with raises(pt.ScopeError, "watch at 'q/q'", "other slices"):
        pt.probe(model, params)


def test_a_scope_is_taken_alone_and_only_as_long_as_it_is_stored():
    params = {"q/w": jnp.ones(3)}
    with raises(ValueError, "tree/q/w  has shape (3,)", "10 members"):
        pt.apply(lambda s: pt.take(s.stack("q", 10), 1), params)
    with raises(ValueError, "'q' has no slices"):
        pt.apply(lambda s: pt.take(s / "q", 1), params)
    with raises(TypeError, "on its own"):
        pt.apply(lambda s: pt.take((s.stack("q", 3), jnp.ones(3)), 1), params)
