import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import (
    addresses,
    alive,
    assert_close,
    assert_same,
    both_forms,
    compilations,
    raises,
    random_tree,
)

pytestmark = [pytest.mark.core, pytest.mark.optimized]


def blended(target, source, tau):
    return {k: (1 - tau) * np.float64(target[k]) + tau * np.float64(source[k]) for k in target}


@both_forms
@pytest.mark.parametrize("source_form", [pt.Params, pt.pack, pt.Params.to_nested])
@pytest.mark.one_device
def test_polyak_follows_the_formula(form, source_form):
    target, source = random_tree(0).freeze("head"), random_tree(1)
    result = pt.polyak(form(target), source=source_form(source), tau=0.3)
    assert jax.tree.structure(result) == jax.tree.structure(form(target))
    assert_close(result, blended(target, source, 0.3), 1e-6)


@both_forms
def test_where_and_hard(form):
    target, source = random_tree(0), random_tree(1)
    result = pt.polyak(
        form(target), source=source.drop("head/b"), tau=0.5, where=["fc1", "head/w"], hard="**/b"
    )
    assert_close(
        result,
        blended(target, source, 0.5) | {"fc1/b": source["fc1/b"], "head/b": target["head/b"]},
    )


@both_forms
def test_counters_and_keys_are_copied(form):
    target = pt.Params({"n": 0, "m": 0, "key": jax.random.key(0), "on": False})
    source = pt.Params({"n": 10, "m": 16777217, "key": jax.random.key(1), "on": True})
    assert_same(pt.polyak(form(target), source=source, tau=0.005), source)
    assert_same(pt.copy(form(target), source=source, step=1, every=2), target)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.one_device
def test_tau_1_is_a_copy_and_tau_0_changes_no_bit(dtype):
    odd = {"w": np.array([np.nan, np.inf, -0.0, 1e4, 6e-8, 1.0], dtype)}
    plain = {"w": np.array([1.0, 2.0, 3.0, 1e-3, np.nan, -0.0], dtype)}
    traced = jax.jit(lambda tau: pt.polyak(odd, source=plain, tau=tau, key=jax.random.key(0)))
    for tau, expected in ((1, plain), (0, odd)):
        assert_same(pt.polyak(odd, source=plain, tau=tau), expected)
        assert_same(traced(float(tau)), expected)


def test_an_infinite_mask_stays_infinite():
    assert pt.polyak({"m": -np.inf}, source={"m": -np.inf}, tau=0.1)["m"] == -np.inf


def test_an_infinity_on_one_side_is_not_lost():
    target, source = {"m": np.array([-np.inf, 1.0])}, {"m": np.array([1.0, np.inf])}
    assert pt.polyak(target, source=source, tau=0.1)["m"].tolist() == [-np.inf, np.inf]


@pytest.mark.optimized
@pytest.mark.parametrize("tau", [0.25, 0.5, 0.875])
def test_a_distance_that_overflows_gives_a_finite_blend(tau):
    target, source = np.float32([-3e38, 3e38]), np.float32([3e38, -3e38])
    expected = (1 - tau) * np.float64(target) + tau * np.float64(source)
    np.testing.assert_allclose(pt.polyak(target, source=source, tau=tau), expected, rtol=1e-6)


@pytest.mark.optimized
def test_an_infinite_target_stays_so_beside_the_largest_source_of_the_other_sign():
    largest = np.finfo(np.float32).max
    target, source = np.float32([-np.inf, np.inf]), np.float32([largest, -largest])
    assert pt.polyak(target, source=source, tau=0.25).tolist() == [-np.inf, np.inf]


def test_a_16_bit_target_raises_and_a_float32_one_converges():
    target, source = {"w": jnp.ones(1, jnp.bfloat16)}, {"w": jnp.full(1, 2, jnp.bfloat16)}
    with raises(TypeError, "w", "bfloat16", "float32", "key="):
        pt.polyak(target, source=source, tau=0.005)
    assert_same(pt.polyak(target, source=source, tau=0.005, hard="w"), source)
    wide = pt.clone(target, dtype=jnp.float32)
    wide = lax.fori_loop(0, 1000, lambda _, t: pt.polyak(t, source=source, tau=0.005), wide)
    assert wide["w"] == pytest.approx(1.9933, abs=1e-4)


@both_forms
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_rounding_converges_on_average(form, dtype):
    target = form({"a": jnp.ones((64, 64), dtype), "b": jnp.ones((64, 64), dtype)})
    source = pt.map(lambda x: x * 2, target)

    def update(i, t):
        return pt.polyak(t, source=source, tau=0.005, key=jax.random.key(i))

    for steps in (100, 1000):
        result = lax.fori_loop(0, steps, update, target)
        assert result["a"].dtype == dtype
        assert np.float64(result["a"]).mean() == pytest.approx(2 - 0.995**steps, abs=2e-3)
    early = lax.fori_loop(0, 100, update, target)
    a, b = np.float64(early["a"]).ravel(), np.float64(early["b"]).ravel()
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.06
    assert abs(np.corrcoef(a[1:], a[:-1])[0, 1]) < 0.06


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(jnp.bfloat16, -3.015625, -3), (jnp.float16, 0, 2.0**-24), (jnp.float8_e4m3fn, 1.875, 2)],
)
def test_stochastic_rounding_picks_a_neighbour_in_proportion(dtype, low, high):
    target, source = jnp.full(40_000, low, dtype), jnp.full(40_000, high, jnp.float32)
    result = np.float64(pt.polyak(target, source=source, tau=0.25, key=jax.random.PRNGKey(0)))
    assert set(result) == {low, high}
    assert (result == high).mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("as_step", [int, jnp.int32, lambda n: n + 3 * 2**40])
@pytest.mark.one_device
def test_the_soft_update_of_mindspore_rl(as_step):
    target, seen = {"w": 0.0}, []
    for step in range(7):
        target = pt.polyak(target, source={"w": 1.0}, tau=0.25, step=as_step(step), every=3)
        seen.append(float(target["w"]))
    assert seen == [0.25, 0.25, 0.25, 0.4375, 0.4375, 0.4375, 0.578125]


def test_copy_keeps_the_targets_dtype_and_works_within_one_tree():
    p = pt.Params({"QNet/w": jnp.full(2, 1.5), "QNetT/w": jnp.zeros(2, jnp.bfloat16)}).freeze(
        "QNetT"
    )
    q = pt.copy(p, source=p.scope("QNet").prefixed("QNetT"), where="QNetT", donate=True)
    assert_same(q, {"QNet/w": p["QNet/w"], "QNetT/w": jnp.full(2, 1.5, jnp.bfloat16)})
    assert q.tags("QNetT/w") == set()
    assert q["QNet/w"] is p["QNet/w"]


@both_forms
@pytest.mark.one_device
def test_results_never_share_a_buffer_with_their_source(form):
    source = form(pt.merge(random_tree(), {"n": 1}))
    results = [
        pt.clone(source),
        pt.copy(source, source=source),
        pt.polyak(source, source=source, tau=1),
    ]
    results += [
        pt.MovingAverage.of(source, 0.9),
        pt.Delayed.of(source, 2),
        pt.Store(source).read()[1],
    ]
    results += [
        pt.Optimizer(pt.optim.sgd(1.0)).init(source),
        pt.pack(source),
        pt.unpack(pt.pack(source)),
    ]
    for result in results:
        assert not addresses(result) & addresses(source)


@both_forms
@pytest.mark.parametrize("update", [pt.copy, lambda *a, **k: pt.polyak(*a, tau=0.5, **k)])
@pytest.mark.one_device
def test_only_what_is_asked_for_is_donated(form, update):
    target, source = form(random_tree(0).freeze("head")), form(random_tree(1).freeze("head"))
    target = pt.clone(target)  # XLA reuses only memory that it allocated itself, and not NumPy's.
    update(target, source=source, where="fc1")
    jax.jit(lambda t: update(t, source=source, donate=True))(target)
    assert alive(target)
    before = addresses(target)
    result = update(target, source=source, where="fc1", donate=True)
    assert addresses(result) == before
    assert alive(source, result)
    assert not alive(target)
    with raises(ValueError, "target fc1/b", "donates"):
        update(target, source=source)


@pytest.mark.one_device
def test_a_buffer_that_stands_twice_is_an_error_and_survives():
    p, x = random_tree(), jnp.arange(3.0)
    with raises(ValueError, "target fc1/b", "source fc1/b", "pt.clone"):
        pt.polyak(p, source=p, tau=0.5, donate=True)
    with raises(ValueError, "target a", "target b"):
        pt.copy({"a": x, "b": x}, source={"a": x + 1, "b": x + 2}, donate=True)
    assert alive(p, x)


@both_forms
@pytest.mark.one_device
def test_a_mismatch_raises_before_anything_is_donated(form):
    target = form({"w": jnp.ones((3, 1)), "head/b": jnp.ones(2), "n": 1})
    source = {"w": jnp.ones(3), "head/bias": jnp.ones(2), "n": 1.5}
    with raises(
        ValueError,
        "target (3, 1), source (3,)",
        "'head/bias'?",
        "target int32, source float32",
        "where=",
    ):
        pt.polyak(target, source=source, tau=0.5, donate=True)
    assert alive(target)


@pytest.mark.parametrize(
    ("kw", "builtin", "phrase"),
    [
        ({"tau": 1.5}, ValueError, "from 0 to 1"),
        ({"tau": np.float32(-0.1)}, ValueError, "from 0 to 1"),
        ({"tau": float("nan")}, ValueError, "from 0 to 1"),
        ({"tau": np.ones(2)}, ValueError, "leading axes of tau="),
        ({"tau": "0.1"}, TypeError, "one real number"),
        ({"every": 3}, ValueError, "step="),
        ({"every": 0, "step": 1}, ValueError, "1 or more"),
        ({"step": 1.5}, TypeError, "integer"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"where": "nope"}, ValueError, "nope"),
        ({"where": pt.tagged("state")}, ValueError, "no leaf is selected"),
    ],
)
def test_bad_arguments_raise(kw, builtin, phrase):
    with raises(builtin, phrase):
        pt.polyak({"w": 0.0}, source={"w": 1.0}, **{"tau": 0.5} | kw)


@both_forms
@pytest.mark.one_device
def test_a_new_tau_step_or_equal_selection_compiles_nothing(form):
    target, source = (
        form(random_tree(0, w=(7, 11), b=(11,))),
        form(random_tree(1, w=(7, 11), b=(11,))),
    )
    later = [
        (0.2, 1),
        (1, 2),
        (0, np.int64(3)),
        (np.float32(0.5), jnp.int32(4)),
        (jnp.float32(0.1), 5),
    ]

    def call(tau, step):
        moved = pt.polyak(
            target, source=source, tau=tau, step=step, every=4, where=lambda p: p == "w"
        )
        return pt.clone(pt.copy(moved, source=source, step=step, every=4))

    with compilations() as first:
        call(0.1, 0)
    with compilations() as repeated:
        for tau, step in later:
            call(tau, step)
    assert len(first) == 3
    assert repeated == []


def test_polyak_works_under_vmap_and_grad():
    def mix(tau):
        return pt.polyak({"w": 1.0}, source={"w": 5.0}, tau=tau)["w"]

    assert jax.vmap(mix)(jnp.array([0, 0.5, 1])).tolist() == [1, 3, 5]
    assert jax.grad(mix)(0.5) == 4


def test_clone_casts_only_floats():
    result = pt.clone({"w": 1.5, "n": jnp.int32(3), "z": jnp.complex64(1j)}, dtype=jnp.bfloat16)
    assert_same(result, {"w": jnp.bfloat16(1.5), "n": jnp.int32(3), "z": jnp.complex64(1j)})
    with raises(TypeError, "floating"):
        pt.clone({"w": 1.5}, dtype=jnp.int32)


@pytest.mark.parametrize(
    "use", [pt.clone, pt.pack, pt.stats, pt.ravel, lambda p: pt.diff(p, p), lambda p: pt.stack([p])]
)
@pytest.mark.one_device
def test_a_donated_tree_is_explained_wherever_it_turns_up(use):
    tree = pt.clone(random_tree())
    pt.copy(tree, source=random_tree(1), donate=True)
    with raises(ValueError, "fc1/w", "donates"):
        use(tree)
