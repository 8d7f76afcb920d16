"""`scope=False`: other frameworks' models get the whole step."""

import dataclasses
from functools import cache, partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import paramtree as pt
from tests.helpers import (
    MESHES,
    addresses,
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_forms,
    compilations,
    named,
    pairwise,
    raises,
)
from tests.train.frameworks import FRAMEWORKS, KEY, X, Y, equinox, flax_linen, flax_nnx

BATCHES = list(zip(X, Y, strict=True))
BATCH = BATCHES[0]
SGD = pt.Optimizer(pt.optim.sgd(1.0), where="w")
TREE = {"w": jnp.ones(2), "stats": {"n": jnp.int32(0), "mean": jnp.zeros(2, jnp.bfloat16)}}


@cache
def after_own_loop(make):
    return make().own_loop(optax.adamw(0.01, weight_decay=0.1), BATCHES)


def on_auto_axes(loss, mesh, tree, batch):
    arrays, rest = eqx.partition(tree, eqx.is_array)
    run = jax.sharding.auto_axes(lambda arrays, batch: loss(eqx.combine(arrays, rest), batch))
    return run(arrays, batch, out_sharding=named(mesh))


@pairwise(case=["own type", "packed", "auto8", "explicit8"], make=FRAMEWORKS)
def test_ten_steps_are_those_of_the_frameworks_own_loop(make, case):
    (tree, where, loss, _), batches = make(), BATCHES
    if case == "packed":
        tree, loss = pt.pack(tree), lambda p, batch: make().loss(p.to_tree(make().tree), batch)
    elif case in MESHES:
        # Their layers say nothing of Explicit axes. On those the parameters are whole, or the loss
        # runs on Auto axes, as Equinox's must: JAX fails on the `pmean` of its batch norm.
        rules = {"**": pt.sharding.fsdp(min_size=0)} if case == "auto8" or make is equinox else {}
        placement = pt.sharding.Placement(MESHES[case](), rules)
        tree, batches = pt.sharding.place(tree, placement), map(placement.batch, BATCHES)
        if (make, case) == (equinox, "explicit8"):
            loss = partial(on_auto_axes, loss, MESHES[case]())
    opt = pt.Optimizer(pt.optim.adamw(0.01, weight_decay=0.1), where=where)
    state, step = opt.init(tree), opt.minimize(loss, scope=False, donate=True)
    first, *others = batches
    state, _ = step(state, first)
    with compilations() as compiled:
        for batch in others:
            state, _ = step(state, batch)
    assert not compiled
    assert jax.tree.structure(state.params) == jax.tree.structure(tree)
    assert_close(state.params, after_own_loop(make))
    assert_laid_out_alike(*(eqx.filter(own, eqx.is_array) for own in (state.params, tree)))


@pytest.mark.parametrize("make", [flax_linen, equinox])
@pytest.mark.parametrize("packed", [False, True])
def test_a_model_that_returns_its_state_needs_no_other_argument(make, packed):
    model, opt = make(), pt.Optimizer(optax.adamw(0.01, weight_decay=0.1))
    loss = (lambda p, batch: model.loss(p.to_tree(model.tree), batch)) if packed else model.loss
    state = opt.init(pt.pack(model.tree) if packed else model.tree)
    step = opt.minimize(loss, scope=False)
    for batch in BATCHES:
        state, _ = step(state, batch)
    assert_close(state.params, after_own_loop(make))


@pytest.mark.slow
@pytest.mark.parametrize("make", FRAMEWORKS)
def test_microbatches_thread_the_statistics(make):
    tree, where, loss, own_loop = make()
    pieces = zip(*(np.split(x, 4) for x in BATCH), strict=True)
    expected = own_loop(optax.MultiSteps(optax.sgd(0.1), 4), pieces)
    opt = pt.Optimizer(pt.optim.sgd(0.1), where=where)
    state, result = opt.minimize(loss, scope=False, microbatches=4)(opt.init(tree), BATCH)
    assert_close(state.params, expected)
    assert_same(result.state, pt.Params.from_tree(state.params).drop(where))


@pytest.mark.parametrize("make", [flax_nnx, equinox])
def test_value_and_grad_gives_the_gradient_and_the_state(make):
    tree, where, loss, own_loop = make()
    before = pt.Params.from_tree(tree)
    evaluate = pt.value_and_grad(loss, where, scope=False, fill=True)
    result, grads = eqx.filter_jit(evaluate)(tree, BATCH)
    assert jax.tree.structure(grads) == jax.tree.structure(tree)
    stepped = pt.map(jnp.subtract, before, grads, where=where).set(
        pt.Params.from_tree(result.state)
    )
    assert_close(stepped, own_loop(optax.sgd(1.0), [BATCH]))
    assert pt.Params.from_tree(tree) == before


@pytest.mark.parametrize(
    ("returned", "has_aux", "aux"),
    [
        (lambda loss: loss, False, None),
        (lambda loss: (loss, 5), True, 5),
        (lambda loss: pt.Result(loss - 1, losses={"extra": 1.0}), False, None),
        (lambda loss: pt.Result(loss, aux=5), False, 5),
        (lambda loss: pt.Result(loss, aux=5), True, 5),
        (lambda loss: pt.Result((loss, 5)), True, 5),
        (lambda loss: (pt.Result(loss), 5), True, 5),
    ],
)
def test_a_loss_returns_a_scalar_a_pair_or_a_result(returned, has_aux, aux):
    step = SGD.minimize(lambda p, x: returned(p["w"].sum() * x), scope=False, has_aux=has_aux)
    state, result = step(SGD.init(TREE), 3.0)
    assert (state.params["w"].tolist(), result.loss, result.aux) == ([-2, -2], 6, aux)
    assert (result.state, result.watched, result.metrics) == (None, {}, None)


def test_a_result_needs_only_its_output_and_keeps_the_children_of_the_first_release():
    result = jax.jit(lambda result: result)(pt.Result(2.0))
    assert (result.loss, result.state, result.losses, result.metrics) == (2, None, None, None)
    assert jax.tree.structure(result).node_data() == (pt.Result, (0,))
    assert len(jax.tree.structure(result).children()) == 5
    assert jax.tree.map(abs, pt.Result(2.0, metrics={"a": -1})).metrics == {"a": 1}


@pytest.mark.slow
@both_forms
def test_a_scope_model_trains_through_a_change_of_its_parameters(form):
    def loss(s, x):
        y = pt.layers.batch_norm(s / "bn", pt.layers.dense(s / "fc", x, 2), mode="train")
        s.add_loss("l2", (s / "fc").param("w", (3, 2), pt.initializers.ones()).sum())
        return jnp.sin(y).mean(), y.max()

    opt, options = pt.Optimizer(pt.optim.sgd(0.1)), {"has_aux": True, "microbatches": 2}
    state = opt.init(form(pt.init(loss, KEY, X[0])))
    through = opt.minimize(lambda p, x: pt.run(loss, p, x), scope=False, **options)
    assert_close(through(state, X[0]), opt.minimize(loss, **options)(state, X[0]))


def test_state_takes_the_dtype_of_its_leaf_and_only_it_is_copied():
    def loss(p, x, count):
        stats = {"mean": p["w"] / 3} | ({"n": 7} if count else {})
        return pt.Result(p["w"] @ p["base"], state={"stats": stats})

    first, step = SGD.init(TREE | {"base": jnp.ones(2)}), SGD.minimize(loss, scope=False)
    state, result = step(first, 0.0, False)
    assert_same(result.state, {"stats/mean": jnp.full(2, 1 / 3, jnp.bfloat16)})
    assert state.params["stats"]["n"] is first.params["stats"]["n"]
    assert addresses(result.state).isdisjoint(addresses(state))
    state, _ = step(state, 0.0, True)
    assert_same(state.params["stats"], {"n": jnp.int32(7), "mean": jnp.zeros(2, jnp.bfloat16)})
    assert state.params["base"] is first.params["base"]


def test_the_step_runs_in_a_scan_of_a_population_and_skips_state_too():
    opt = pt.Optimizer(pt.optim.sgd(1.0), where="w", skip_nonfinite=True)

    def loss(p, x):
        return pt.Result(p["w"].sum() * x, state={"stats/n": p["stats"]["n"] + 1})

    run = jax.vmap(partial(jax.lax.scan, opt.minimize(loss, scope=False), opt.init(TREE)))
    state, _ = run(jnp.array([[1.0, 2.0], [jnp.nan, 5.0]]))
    assert state.params["w"][:, 0].tolist() == [-2, -4]
    assert state.params["stats"]["n"].tolist() == [2, 1]


def test_each_structure_and_each_setting_has_its_own_program():
    def loss(p, x):
        factor = {dict: 1, pt.Params: 2}[type(p)] * p.get("f", abs)(-3.0)
        return p["w"].sum() * factor * (10 if p.get("n") is True else 1)

    step, w = SGD.minimize(loss, scope=False), {"w": jnp.zeros(1)}
    trees = [w, pt.Params(w), w | {"f": abs}, w | {"f": float}, w | {"n": 1}, w | {"n": True}]
    steps = [step(SGD.init(tree), 0.0)[0].params["w"].item() for tree in trees]
    assert steps == [-3, -6, -3, 3, -3, -30]
    config = dataclasses.make_dataclass("Config", ["names"], frozen=True)(["a"])
    with raises(TypeError, "no hash", "config  is a Config"):
        step(SGD.init(w | {"config": config}), 0.0)


def test_dropout_in_an_nnx_module_goes_on_to_new_masks():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def loss(model, x):
        y = model(x)
        return pt.Result(y.sum(), state=nnx.state(model, nnx.Not(nnx.Param)), aux=y != 0)

    opt = pt.Optimizer(pt.optim.sgd(0.0), where=pt.find(model, nnx.Param), skip_nonfinite=True)
    step = opt.minimize(loss, scope=False, microbatches=2, weight=len)
    _, result = step(opt.init(model), X[0])
    np.testing.assert_array_equal(result.aux, [model(x) != 0 for x in np.split(X[0], 2)])


def test_a_change_in_place_that_is_not_returned_raises_where_no_step_writes_it():
    model, where, *_ = flax_nnx()
    with raises(ValueError, "in place", "layers/1/mean/value", "layers/1/var/value", "nnx.state("):
        pt.value_and_grad(lambda m: m(X[0]).sum(), where, scope=False)(model)
    on_a_copy = pt.value_and_grad(lambda m: jax.tree.map(lambda x: x, m)(X[0]).sum(), scope=False)
    assert jax.eval_shape(on_a_copy, model)[0].state is None


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nnx.remat, nnx.jit])
def test_what_a_transform_of_nnx_writes_back_unchanged_is_no_change(wrap):
    def stack(make):
        return nnx.vmap(lambda key: make(rngs=nnx.Rngs(key)))(jax.random.split(KEY))

    def loss(layers):
        return nnx.scan(wrap(lambda x, layer: layer(x)), out_axes=nnx.Carry)(X[0], layers).sum()

    layers, evaluate = (
        stack(partial(nnx.Linear, 3, 3)),
        pt.value_and_grad(loss, "bias", scope=False),
    )
    assert_close(jax.jit(evaluate)(layers)[1], {"bias": nnx.grad(loss)(layers)["bias"]})
    with raises(ValueError, "in place", "lost.\n  mean/value\n  var/value\nReturn"):
        jax.eval_shape(evaluate, stack(partial(nnx.BatchNorm, 3)))


def test_a_python_number_that_changes_in_place_raises():
    def loss(p):
        p["calls"] += 1
        return p["w"]

    with raises(ValueError, "in place", "calls  is a Python number"):
        pt.value_and_grad(loss, scope=False)({"w": 1.0, "calls": 0})


def test_find_takes_no_filter_of_flax():
    with raises(TypeError, "~pt.find(model, nnx.Param)"):
        pt.find(flax_nnx().tree, nnx.Not(nnx.Param))


def test_a_state_of_equinox_that_was_used_up_must_be_returned():
    layer = partial(eqx.nn.SpectralNorm, eqx.nn.Linear(3, 2, key=KEY), "weight", key=KEY)
    tree = eqx.nn.make_with_state(layer)()

    def loss(tree, keep):
        y, state = tree[0](X[0, 0], tree[1])
        # The layer's own settings may come back too.
        return pt.Result(y.sum(), state=({"inference": False}, state) if keep else None)

    evaluate = partial(eqx.filter_eval_shape, pt.value_and_grad(loss, "0", scope=False), tree)
    assert type(evaluate(True)[0].state[1]) is eqx.nn.State
    with raises(ValueError, "in place", "1/0/0", "1/0/1"):
        evaluate(False)


@pytest.mark.parametrize(
    ("fields", "phrases"),
    [
        ({"state": {"w": jnp.ones(2)}}, ["trained too", "\n  w\n", "where="]),
        ({"state": {"mean": jnp.ones(2)}}, ["not in the parameters", "'stats/mean'"]),
        ({"state": {"new": 1}}, ["new", "not in the parameters", "aux="]),
        ({"state": {"stats/mean": jnp.ones(3)}}, ["stats/mean", "(2,)", "(3,)"]),
        ({"state": {"stats/n": 0.5}}, ["stats/n", "int32", "float32"]),
        ({"losses": {"l2": jnp.ones(2)}}, ["'l2'", "scalar"]),
        ({"losses": jnp.ones(())}, ["flat dict"]),
        ({"metrics": {"accuracy": 1.0}}, ["aux="]),
    ],
)
def test_a_result_that_does_not_fit_raises(fields, phrases):
    step = SGD.minimize(lambda p, x: pt.Result(p["w"].sum(), **fields), scope=False)
    with raises(ValueError, *phrases):
        step(SGD.init(TREE), 0.0)


def said(loss, tree, call=lambda loss, tree: pt.value_and_grad(loss)(tree, BATCH)):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        call(loss, tree)
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize("make", FRAMEWORKS)
def test_a_loss_that_is_handed_a_scope_is_told_of_scope_false(make):
    tree, where, loss, _ = make()
    opt = pt.Optimizer(pt.optim.sgd(1.0), where=where)
    assert "scope=False" in said(loss, tree, lambda f, p: opt.minimize(f)(opt.init(p), BATCH))


def test_the_note_comes_only_where_the_scope_is_to_blame():
    def layer(s, batch):
        return pt.layers.dense(s, np.ones((4, 2)), 2) @ np.ones(5)

    variables, dense = flax_linen().tree, {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}
    assert "scope=False" in said(lambda p, b: linen.Dense(1).apply(p, b[0]).sum(), variables)
    assert "scope=False" in said(lambda p, b: pt.run(lambda s: 1.0, p), dense)
    without = lambda f, p: pt.value_and_grad(f, scope=False)(p)  # noqa: E731
    assert "no pt.Scope" in said(lambda s: s / "fc", dense, without)
    for loss in (layer, jax.jit(layer), partial(pt.apply, layer), lambda s, batch: batch[5]):
        assert "scope=False" not in said(loss, dense)
