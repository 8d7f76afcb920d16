import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import assert_close, assert_same, both_forms, notices, raises, reference

pytestmark = pytest.mark.core

OPT = pt.Optimizer(pt.optim.sgd(0.125), loss_scale=True)


def in_half(p, x):
    return (p["w"].astype(jnp.float16) * x).astype(jnp.float32)


def run(opt, state, xs, **options):
    return lax.scan(
        opt.minimize(in_half, scope=False, metrics=True, **options), state, np.float16(xs)
    )


def test_the_scale_follows_pytorchs_grad_scaler():
    recorded = reference("pytorch_grad_scaler")
    xs = np.concatenate([np.full(n, float(x)) for n, x in recorded["inputs"]])
    state, results = run(OPT, OPT.init({"w": 0.0}), xs)
    scales = np.asarray(results.metrics["loss_scale"])
    changes = np.flatnonzero(np.diff(scales, prepend=0))
    assert [[i, scales[i]] for i in changes] == recorded["scale_from_step"]
    assert np.flatnonzero(results.metrics["skipped"]).tolist() == recorded["skipped"]
    assert (state.step, state.opt_state.loss_scale.value) == (len(xs), recorded["last_scale"])
    assert state.params["w"] == pytest.approx(recorded["w_after_each_input"][-1], rel=1e-6)


def test_the_scale_stays_within_its_limits():
    step = OPT.minimize(lambda p, x: p["w"] * x, scope=False)
    for x, limit in ((np.nan, 1), (0.0, 2**24)):
        state, _ = lax.scan(step, OPT.init({"w": 0.0}), np.full(20_000, x, np.float32))
        assert state.opt_state.loss_scale.value == limit


@both_forms
def test_a_small_gradient_arrives_whole_and_an_overflow_drops_the_state_too(form):
    def loss(s, x):
        s.assign("calls", s.state("calls", (), pt.initializers.zeros()) + 1)
        w = s.param("w", (), pt.initializers.zeros(), dtype=jnp.float16)
        return (w * x[0]).astype(jnp.float32) * 2.0**-14

    def after(x, **options):
        opt = pt.Optimizer(pt.optim.sgd(2.0**20, momentum=0.5), clip_norm=1.0, **options)
        step = opt.minimize(loss, microbatches=2, metrics=True)
        first = opt.init(form(pt.init(loss, jax.random.key(0), np.float16(x))))
        return first, *step(first, np.float16(x))

    assert after([2.0**-14] * 2)[1].params["w"] == 0
    _, state, result = after([2.0**-14] * 2, loss_scale=True)
    assert (result.metrics["grad_norm"], state.params["w"]) == (2.0**-28, -(2.0**-8))
    first, state, result = after([1.0, 2.0**15], loss_scale=True)
    assert (result.metrics["skipped"], state.opt_state.loss_scale.value) == (True, 2**15)
    assert_same((state.params, state.opt_state[:2]), (first.params, first.opt_state[:2]))


def test_a_step_that_is_skipped_for_its_result_does_not_lower_the_scale():
    opt = pt.Optimizer(pt.optim.sgd(3e38), loss_scale=True, skip_nonfinite=True)
    state, results = run(opt, opt.init({"w": -3e38}), [2.0, 0.25])
    assert results.metrics["skipped"].tolist() == [True, True]
    assert jax.tree.map(int, tuple(state.opt_state.loss_scale)) == (2**15, 1)


def test_the_scale_survives_a_save_a_carry_and_a_reset(tmp_path, caplog):
    first = OPT.init({"w": 0.0})
    state, _ = run(OPT, first, [np.inf, np.inf, 0.25])
    pt.save(path := tmp_path / "run.safetensors", state)
    adam = pt.Optimizer(pt.optim.adam(0.1), loss_scale=True)
    for later in (
        pt.load(path, like=first),
        pickle.loads(pickle.dumps(state)),
        OPT.reset(state),
        adam.init(state.params, carry=state),
        adam.init(state.params, carry=pt.load(path)),
    ):
        assert_close(later.opt_state.loss_scale, {"value": 2.0**14, "good_steps": np.int32(1)}, 0)
    plain = pt.Optimizer(pt.optim.sgd(0.1)).init(state.params, carry=state)
    assert (plain.opt_state.loss_scale, "loss_scale" in notices(caplog)[-1]) == (None, True)
    assert OPT.init(state.params, carry=plain).opt_state.loss_scale.value == 2**16
    with raises(ValueError, "loss_scale=False", "carry=state"):
        run(OPT, plain, [1.0])


def test_only_minimize_can_scale():
    state = OPT.init({"w": 0.0})
    with raises(ValueError, "only minimize"):
        OPT.step(state, state.params)
    with raises(ValueError, "only minimize"):
        OPT.update(state.params, state.opt_state, state.params)
    with raises(TypeError, "True or False"):
        pt.Optimizer(pt.optim.sgd(0.1), loss_scale=1024.0)


@both_forms
def test_the_scale_falls_below_one_while_the_loss_is_finite(form):
    """The loss is 4096 and its gradient -2**17, which float16 holds under a scale of 1/4."""

    def loss(p, x):
        y = x.astype(jnp.float16) @ p["w"].astype(jnp.float16)
        return jnp.sum((y.astype(jnp.float32) - 1) ** 2)

    step, x = OPT.minimize(loss, scope=False), jnp.full((4096, 4), 16.0)
    state = lax.fori_loop(0, 18, lambda _, s: step(s, x)[0], OPT.init(form({"w": jnp.zeros(4)})))
    assert (state.opt_state.loss_scale.value, state.params["w"][0]) == (2**-2, 0)
    assert step(step(state, x * np.nan)[0], x)[0].params["w"][0] == 0.125 * 2**17


def test_a_gradient_that_no_scale_mends_leaves_the_scale_at_its_floor():
    step = OPT.minimize(lambda p, _: jnp.sqrt(p["w"]), scope=False)
    state, _ = lax.scan(step, OPT.init({"w": 0.0}), length=50)
    assert state.opt_state.loss_scale.value == 2**-14
