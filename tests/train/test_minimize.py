import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import paramtree as pt
from tests.helpers import (
    MESHES,
    alive,
    assert_close,
    assert_same,
    both_forms,
    compilations,
    named,
    needs_explicit_vmap,
    raises,
)

pytestmark = pytest.mark.core

KEY, ZEROS = jax.random.key(0), pt.initializers.zeros()
X = np.float32(np.random.default_rng(0).normal(size=(8, 3)))


def loss(s, x):
    """Its gradient by `w` is the mean row of `x` plus `w`. `seen` depends on the order of calls."""
    w = s.param("w", (3,), pt.initializers.ones())
    s.param("frozen", (2,), ZEROS, trainable=False)
    s.assign("seen", 2 * s.state("seen", (), ZEROS) + x[0, 0])
    s.add_loss("l2", (w**2).sum() / 2)
    return (x @ w).mean()


def start(form, **kw):
    opt = pt.Optimizer(pt.optim.sgd(0.5, momentum=0.9), **kw)
    return opt, opt.init(form(pt.init(loss, KEY, X)))


@both_forms
@pytest.mark.parametrize("n", [1, 4])
def test_one_update_from_the_mean_gradient_with_state_threaded_through(form, n):
    opt, state = start(form)
    state, result = opt.minimize(lambda s, x: (loss(s, x), x[0]), has_aux=True, microbatches=n)(
        state, X
    )
    firsts = X[:: 8 // n]
    seen = firsts[:, 0] @ 2.0 ** np.arange(n)[::-1]
    assert_close(
        state.params, {"w": 1 - 0.5 * (X.mean(0) + 1), "frozen": np.zeros(2), "seen": seen}
    )
    assert_close(result.state, {"seen": seen})
    assert (state.step, result.losses) == (1, {"l2": 1.5})
    assert result.loss == pytest.approx(X.sum(1).mean() + 1.5, abs=1e-6)
    np.testing.assert_array_equal(result.aux, firsts if n > 1 else X[0])


def test_keys_are_folded_with_the_index_and_raw_ones_raise():
    opt, state = start(pt.Params)
    step = opt.minimize(
        lambda s, x, keys: (loss(s, x), jax.random.uniform(keys["k"])), has_aux=True, microbatches=2
    )
    expected = [jax.random.uniform(jax.random.fold_in(KEY, i)) for i in range(2)]
    np.testing.assert_array_equal(step(state, X, {"k": KEY})[1].aux, expected)
    for raw in (jax.random.PRNGKey(0), jax.random.split(jax.random.PRNGKey(0), 3)):
        with raises(TypeError, "extra/0/k", "jax.random.key"):
            step(state, X, {"k": raw})


@pytest.mark.parametrize("axis", [1, -2])
def test_a_batch_with_time_first_is_cut_along_its_batch_axis(mesh, axis):
    x, placement = np.float32(np.arange(96).reshape(2, 16, 3)), pt.sharding.Placement(mesh)
    batch, opt = placement.batch(x, axis=axis), pt.Optimizer(pt.optim.sgd(1.0))
    assert batch.addressable_data(0).shape == (2, 16 // mesh.shape["data"], 3)
    step = opt.minimize(
        lambda p, x: ((p["w"] * x[-1]).mean(), x),
        scope=False,
        has_aux=True,
        microbatches=2,
        batch_axis=axis,
    )
    state, result = step(opt.init(pt.sharding.place({"w": 0.0}, placement)), batch)
    assert state.params["w"] == -x[-1].mean()
    np.testing.assert_array_equal(result.aux, [x[:, :8], x[:, 8:]])


def test_a_batch_that_does_not_divide_raises():
    opt, state = start(pt.Params)
    with raises(ValueError, "microbatches=3", "x", "(8, 3)"):
        opt.minimize(lambda s, b: loss(s, b["x"]), microbatches=3, donate=True)(state, {"x": X})
    assert alive(state)


@both_forms
@pytest.mark.parametrize("n", [1, 2])
def test_a_nan_skips_one_update_and_the_next_is_whole(form, n):
    opt, first = start(form, skip_nonfinite=True, clip_norm=10.0)
    step, poisoned = opt.minimize(loss, microbatches=n), X.copy()
    poisoned[-1, -1] = np.nan
    skipped, _ = step(first, poisoned)
    assert_same(skipped, first.replace(step=jnp.int32(1)))
    assert_same(step(skipped, X)[0], step(first, X)[0].replace(step=jnp.int32(2)))
    assert step(skipped, X)[0].params != first.params


@both_forms
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_constraints_hold_after_each_update_of_trained_leaves(form, dtype):
    opt = pt.Optimizer(
        pt.optim.sgd(1.0), constraints={"u": lambda u: u / jnp.abs(u).max(), "**": (0, 0.5)}
    )
    params = pt.Params(
        {"a": jnp.zeros(2, dtype), "frozen": dtype(9), "u": jnp.zeros(2, dtype)}
    ).freeze("frozen")
    grads = {"a": np.array([-1.0, 1.0]), "u": np.array([-1.0, 4.0])}
    state = opt.step(opt.init(form(params)), grads)
    assert_close(
        state.params, {"a": np.array([0.5, 0]), "frozen": 9.0, "u": np.array([0.25, -1])}, 0
    )


@both_forms
def test_only_strings_and_bools_compile_again(form):
    opt, state = start(form)
    step = opt.minimize(
        lambda s, x, scale, mode, on: loss(s, x) * (scale if mode == "a" and on else 0), donate=True
    )
    with compilations() as seen:
        for extra in (
            (1.0, "a", True),
            (2.0, "a", True),
            (1.0, "b", True),
            (3.0, "a", False),
            (0.0, "a", True),
        ):
            old, (state, _) = state, step(state, X, *extra)
    assert len(seen) == 3
    assert not alive(old)
    assert alive(old.params["frozen"])


def test_a_target_that_is_the_donated_parameters_raises():
    opt, state = start(pt.Params)
    step = opt.minimize(lambda s, x, target: loss(s, x @ jnp.diag(target["w"])), donate=True)
    with raises(ValueError, "params w", "pt.clone"):
        step(state, X, state.params)
    assert alive(state)


def test_optax_gets_the_loss():
    opt = pt.Optimizer(optax.polyak_sgd(10.0))
    state, _ = opt.minimize(lambda s, _: s.param("w", (), ZEROS) ** 2)(opt.init({"w": 4.0}), None)
    assert state.params["w"] == 4 - 16 / 8**2 * 8


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.chain(optax.clip(9.0), tx)])
def test_a_transformation_that_takes_no_loss_is_not_given_one(wrap):
    tx, w = wrap(optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))), {"w": jnp.ones(3)}
    opt, (updates, _) = pt.Optimizer(tx), tx.update({"w": X[0]}, tx.init(w), w)
    state, _ = opt.minimize(lambda p, x: p["w"] @ x, scope=False)(opt.init(w), X[0])
    assert_close(state.params, optax.apply_updates(w, updates))


@pytest.mark.parametrize(
    ("tx", "phrase"),
    [
        (optax.lbfgs(), "value_fn"),
        (optax.contrib.sophia(0.1), "obj_fn"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True), "grad_fn"),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "pt.polyak"),
        (optax.contrib.differentially_private_aggregate(1.0, 0.1, key=0), "each example"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_transformation_that_needs_more_is_refused(tx, phrase):
    opt = pt.Optimizer(tx)
    with raises(Exception, phrase, "opt.step" if phrase != "pt.polyak" else ""):
        opt.minimize(lambda p, x: p["w"] @ x, scope=False)(opt.init({"w": X[0]}), X[0])


@pytest.mark.parametrize("make", [pt.optim.adam, optax.adam])
def test_a_step_keeps_each_shape_and_takes_one_state(make):
    def steps(opt):
        return opt.step, opt.minimize(lambda p, _: p["b"].sum(), scope=False)

    stack = pt.Params({"w": jnp.ones((4, 3, 3)), "b": jnp.ones((4, 3))})
    opt = pt.Optimizer(make(jnp.arange(4.0).reshape(4, 1, 1)))
    for step in steps(opt):
        with raises(
            ValueError, "b  has shape (4, 3), and its update (4, 4, 3)", "rule of their own"
        ):
            step(opt.init(stack), stack)
    opt = pt.Optimizer(pt.optim.sgd(1.0), clip_norm=1.0)
    for step in steps(opt):
        with raises(ValueError, "population", "jax.vmap"):
            step(jax.vmap(opt.init)(stack), stack)


@pytest.mark.parametrize("tx", [pt.optim.sgd(0.1, tunable=True), pt.optim.adam(0.1)])
def test_update_sees_a_population_by_what_its_leaves_share(tx):
    opt = pt.Optimizer(tx)
    seeds = jax.vmap(opt.init)({"w": jnp.ones((2, 2))})
    with raises(ValueError, "population", "jax.vmap"):
        opt.update(seeds.params, seeds.opt_state, seeds.params)


def test_a_step_that_may_be_dropped_is_the_same_under_each_transform():
    opt = pt.Optimizer(
        pt.optim.sgd(0.5), constraints={"w": (0, np.float32([np.inf, 4]))}, skip_nonfinite=True
    )
    state, grads = opt.init({"w": jnp.full(2, 5.0)}), np.float32([[1, 1], [1, np.nan]])

    def after(g):
        return opt.step(state, {"w": g}).params["w"]

    expected = [[4.5, 4], [5, 5]]
    assert [after(g).tolist() for g in grads] == expected
    assert checkify.checkify(jax.vmap(after))(grads)[1].tolist() == expected
    values, slopes = jax.vmap(lambda g: jax.jvp(after, (g,), (jnp.ones(2),)))(grads)
    assert (values.tolist(), slopes.tolist()) == (expected, [[-0.5, 0], [0, 0]])


@needs_explicit_vmap
def test_one_seed_skips_alone_on_an_explicit_axis():
    opt = pt.Optimizer(pt.optim.sgd(1.0), clip_norm=9.0, skip_nonfinite=True)
    grads, rows = np.float32([1] * 7 + [np.nan]), named(MESHES["explicit8"](), "data")
    seeds = jax.device_put((jax.vmap(opt.init)(jnp.zeros(8)), np.stack([grads] * 2, 1)), rows)
    step = opt.minimize(lambda w, x: w * x[0], scope=False, microbatches=2)
    assert jax.jit(jax.vmap(step))(*seeds)[0].params.tolist() == [-1] * 7 + [0]


def test_a_complex_leaf_descends_once_the_gradient_is_declared():
    def size(p, _=None):
        return jnp.abs(p["z"]) ** 2

    params, sgd = {"z": jnp.complex64(1 + 2j)}, pt.optim.sgd(0.25)
    grads, opt = jax.grad(size)(params), pt.Optimizer(sgd)
    state, half = opt.init(params), {"z": np.complex64(0.5 + 1j)}
    assert_close(opt.minimize(size, scope=False)(state, None)[0].params, half)
    with raises(ValueError, "z", "conjugate=True"):
        opt.update(params, state.opt_state, grads)
    assert_close(pt.Optimizer(sgd, conjugate=True).step(state, grads).params, half)
    ascent = pt.map(jnp.conj, grads)
    assert_close(pt.Optimizer(sgd, conjugate=False).step(state, ascent).params, half)


def test_a_step_has_no_branch_on_a_gpu():
    def count_branches(fn, platform, *args):
        text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
        # Before JAX 0.11, the choice of a platform is a `case` on a constant, which XLA folds.
        constants = set(re.findall(r"(%\w+) = (?:stablehlo.constant|\"stablehlo.case\"\(%c)", text))
        return sum(x not in constants for x in re.findall(r'"stablehlo.case"\((%\w+)\)', text))

    opt, state = start(pt.pack, clip_norm=1.0, skip_nonfinite=True, loss_scale=True)
    step = opt.minimize(loss, metrics=True)
    assert count_branches(step, "cuda", state, X) == 0 < count_branches(step, "cpu", state, X)


def test_state_that_is_also_trainable_raises():
    opt, state = start(lambda p: p.tag("seen", "trainable"))
    with raises(ValueError, "seen", "freeze"):
        opt.minimize(loss)(state, X)


def test_skip_nonfinite_keeps_an_infinity_out_of_the_state():
    def overflowing(s, x, *, scale):
        s.state("floor", (), pt.initializers.constant(-np.inf))
        s.assign("total", s.state("total", (), ZEROS) + scale * x.sum())
        return s.param("w", (), ZEROS)

    opt, x = pt.Optimizer(pt.optim.sgd(1.0), skip_nonfinite=True), jnp.ones(2)
    state, step = opt.init(pt.init(overflowing, KEY, x, scale=1.0)), opt.minimize(overflowing)
    for scale in (3e38, 2.0):
        state, _ = step(state, x, scale=scale)
    assert dict(state.params) == {"floor": -np.inf, "total": 4, "w": -1}
