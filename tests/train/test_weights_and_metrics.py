"""`minimize(weight=)` and `minimize(metrics=)`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from tests.helpers import assert_close, assert_same, both_axis_types, both_forms, raises

pytestmark = pytest.mark.core

X = np.float32(np.random.default_rng(0).normal(size=(16, 3, 2)))
# Rows of three, one, two and no tokens. Pieces of up to four rows can be padding alone.
MASK = np.arange(3) < np.array([3, 1, 2, 0, 0, 0, 0, 0, 1, 3, 3, 2, 0, 0, 1, 0])[:, None]
W = np.float32([0.5, -1.0])


def tokens(batch):
    return batch["mask"].sum()


def loss(s, batch):
    w = s.param("w", 2, pt.initializers.constant(W))
    s.assign("calls", s.state("calls", (), pt.initializers.zeros()) + 1)
    s.add_loss("l2", 0.1 * w @ w)
    return ((batch["x"] @ w) ** 2 * batch["mask"]).sum() / tokens(batch)


PARAMS = pt.init(loss, jax.random.key(0), {"x": X, "mask": MASK})


def check_is_the_mean_over_tokens(state, result):
    real = np.float64(X[MASK])
    gradient = 2 * real.T @ (real @ W) / len(real) + 0.2 * W
    np.testing.assert_allclose(state.params["w"], W - gradient, rtol=1e-5)
    assert result.out == pytest.approx(np.mean((real @ W) ** 2), rel=1e-5)
    assert result.losses["l2"] == pytest.approx(0.125, rel=1e-5)


@pytest.mark.parametrize(
    ("n", "form"), [(1, pt.pack), (2, pt.Params), (4, pt.pack), (16, pt.Params)]
)
def test_a_padded_batch_gives_one_update_for_any_number_of_pieces(n, form):
    opt = pt.Optimizer(pt.optim.sgd(1.0))
    step = opt.minimize(loss, microbatches=n, weight=tokens)
    state, result = step(opt.init(form(PARAMS)), {"x": X, "mask": MASK})
    check_is_the_mean_over_tokens(state, result)
    assert state.params["calls"] == result.state["calls"] == MASK.reshape(n, -1).any(1).sum()


@both_axis_types
def test_weights_on_a_mesh(mesh):
    opt, placement = pt.Optimizer(pt.optim.sgd(1.0)), pt.sharding.Placement(mesh)
    step = opt.minimize(loss, microbatches=4, weight=tokens, metrics=True)
    first = opt.init(pt.sharding.place(PARAMS, placement))
    check_is_the_mean_over_tokens(*step(first, placement.batch({"x": X, "mask": MASK})))


@pytest.mark.parametrize("n", [1, 2])
def test_with_no_weight_at_all_the_step_has_a_zero_gradient(n):
    opt = pt.Optimizer(pt.optim.adamw(0.1, weight_decay=1.0), skip_nonfinite=True)
    step = opt.minimize(loss, microbatches=n, weight=tokens)
    state, result = step(opt.init(PARAMS), {"x": X, "mask": MASK & False})
    assert_close(state.params, {"calls": 0.0, "w": 0.9 * W})
    assert (result.loss, optax.tree.get(state.opt_state, "count")) == (0, 1)


def test_an_empty_piece_adds_no_nan_to_a_derivative_through_the_step():
    opt = pt.Optimizer(pt.optim.sgd(1.0))
    step = opt.minimize(loss, microbatches=4, weight=tokens)

    def after(w):
        state, _ = step(opt.init(PARAMS.set({"w": w})), {"x": X, "mask": np.float32(MASK)})
        return state.params["w"]

    expected = 0.8 * np.eye(2) - 2 * X[MASK].T @ X[MASK] / MASK.sum()
    np.testing.assert_allclose(jax.jit(jax.jacrev(after))(W), expected, rtol=1e-5)


def test_a_weight_that_is_no_weight_is_loud():
    opt, batch = pt.Optimizer(pt.optim.sgd(1.0)), {"x": X, "mask": MASK}
    with raises(TypeError, "weight is a function"):
        opt.minimize(loss, weight=MASK.sum())
    with raises(ValueError, "one real number", "bool[8,3]"):
        opt.minimize(loss, microbatches=2, weight=lambda b: b["mask"])(opt.init(PARAMS), batch)
    step = opt.minimize(loss, microbatches=2, weight=lambda batch: tokens(batch) - 8)
    assert np.isnan(step(opt.init(PARAMS), batch)[1].loss)


def linear(p, slopes):
    return sum(p[path] * slopes[path] for path in p)


TREE = {"a": 1000.0, "b": 1000.0, "frozen": 1.0}
SLOPES = {"a": 3.0, "b": -4.0, "frozen": 100.0}


def metrics_of(params, slopes=SLOPES, metrics=True, rate=1e-5, **options):
    opt = pt.Optimizer(pt.optim.sgd(rate), where=["a", "b"], **options)
    return opt.minimize(linear, scope=False, metrics=metrics)(opt.init(params), slopes)[1].metrics


@both_forms
def test_metrics_have_the_norm_before_clipping_and_every_digit_of_the_update(form):
    metrics = metrics_of(form(TREE), clip_norm=2.0, constraints={"a": (0, None)})
    assert metrics == {"grad_norm": 5, "update_norm": pytest.approx(2e-5), "skipped": False}


def test_the_update_is_what_a_bound_or_a_skip_lets_through():
    assert metrics_of(TREE, rate=1.0, constraints={"b": (0, 1000)})["update_norm"] == 3
    skipped = metrics_of(TREE, SLOPES | {"a": np.inf}, skip_nonfinite=True)
    assert skipped == {"grad_norm": np.inf, "update_norm": 0, "skipped": True}
    assert not metrics_of(TREE, skip_nonfinite=True)["skipped"]


def test_a_function_gets_each_trained_leaf_in_float32():
    params = pt.pack(pt.clone(pt.Params(TREE), dtype=jnp.bfloat16))
    grads, updates = metrics_of(params, metrics=lambda *trees: trees, rate=0.5)
    assert type(grads) is type(updates) is pt.Params
    assert_same((grads, updates), ({"a": 3.0, "b": -4.0}, {"a": -1.5, "b": 2.0}))


def test_metrics_cost_nothing_unless_asked_for():
    opt = pt.Optimizer(pt.optim.sgd(1.0))
    for metrics in (False, True):
        step = opt.minimize(linear, scope=False, metrics=metrics)
        assert ("sqrt" in str(jax.make_jaxpr(step)(opt.init(TREE), SLOPES))) == metrics
    assert metrics_of(TREE, metrics=False) is None
    with raises(TypeError, "metrics is True, False or a function"):
        opt.minimize(loss, metrics=["grad_norm"])


@pytest.mark.parametrize("form", [dict, pt.pack])
@pytest.mark.parametrize("mapping", ["vmap", "shard_map"])
def test_the_state_of_replicas_is_weighed_as_their_losses_are(form, mapping):
    def loss(p, batch):
        x, mask = batch
        mean = (x * mask).sum() / mask.sum()
        return pt.Result(p["w"] * mean, state={"running_mean": mean})

    opt = pt.Optimizer(pt.optim.sgd(1.0))
    step = opt.minimize(loss, scope=False, weight=lambda batch: batch[1].sum(), axis_name="d")
    x, mask = np.float32([1, 2, 3, 4, 20, 9, 9, 9, 9, 9, 9, 9]), np.arange(12) < 5
    state = opt.init(form({"w": 0.0, "running_mean": 0.0}))
    if mapping == "vmap":
        new, _ = jax.vmap(step, (None, 0), axis_name="d")(
            state, (x.reshape(3, 4), mask.reshape(3, 4))
        )
    else:
        mesh, specs = jax.sharding.Mesh(jax.devices()[:3], ("d",)), (jax.P(), jax.P("d"))
        new, _ = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P()))(
            state, (x, mask)
        )
    np.testing.assert_allclose(new.params["running_mean"], x[mask].mean(), rtol=1e-6)
    np.testing.assert_allclose(new.params["w"], -x[mask].mean(), rtol=1e-6)


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(
    "join", [lambda x: jax.lax.pmean(x, "d"), lambda x: x], ids=["mean", "own"]
)
def test_a_weight_varies_only_over_replicas_or_over_models(microbatches, join):
    opt, mesh = pt.Optimizer(pt.optim.sgd(1.0)), jax.sharding.Mesh(jax.devices()[:2], ("d",))

    def train(loss, prepare):
        step = opt.minimize(loss, scope=False, weight=jnp.sum, microbatches=microbatches)
        each = jax.shard_map(
            lambda w, x: step(opt.init(prepare(w)), x)[0].params[None],
            mesh=mesh,
            in_specs=(jax.P(), jax.P("d")),
            out_specs=jax.P("d"),
        )
        return jax.jit(each)(jnp.zeros(()), jnp.float32([1, 1, 3, 3]))

    with raises(ValueError, "weight= differs along 'd'", "axis_name="):
        train(lambda w, x: join(jnp.mean(w * x)), lambda w: w)
    apart = train(lambda w, x: jnp.mean(w * x), lambda w: jax.lax.pcast(w, "d", to="varying"))
    assert apart.tolist() == [-1, -3]
