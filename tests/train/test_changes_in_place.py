"""An NNX model trains with the loss that `nnx.grad` took, and no change in place is lost."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import errors, nnx

import paramtree as pt
from tests.helpers import MESHES, alive, assert_close, assert_same, compilations, pairwise, raises
from tests.train.frameworks import KEY, X, Y, error

BATCHES = list(zip(X, Y, strict=True))
TX = optax.adamw(0.01, weight_decay=0.1)
SGD = pt.Optimizer(pt.optim.sgd(0.1))


def network(seed=0):
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(3, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), jnp.tanh
    return nnx.Sequential(*layers, nnx.Dropout(0.3, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))


def loss(model, batch):
    return error(model(batch[0]), batch)


def own_loop(model, tx, batches, loss=loss, *others):
    @nnx.jit
    def step(model, optimizer, batch, *others):
        optimizer.update(model, nnx.grad(loss)(model, batch, *others))

    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for batch in batches:
        step(model, optimizer, batch, *others)
    return model


@cache
def after_ten_steps():
    return own_loop(network(), TX, BATCHES)


def returning(model, batch):
    return pt.Result(loss(model, batch), state=nnx.state(model, nnx.Not(nnx.Param)))


def merged(state, batch):
    return loss(nnx.merge(nnx.graphdef(network()), state), batch)


FORMS = {
    "module": (network, loss),
    "state": (lambda: nnx.state(network()), merged),
    "in a dict": (lambda: {"m": network()}, lambda tree, batch: loss(tree["m"], batch)),
    "packed": (lambda: pt.pack(network()), lambda p, b: returning(p.to_tree(network()), b)),
}


@pairwise(how=["plain", "jit", "scan", "auto8", "explicit8"], form=list(FORMS))
def test_ten_steps_are_those_of_the_nnx_optimizer(form, how):
    (make, fn), opt, batches = FORMS[form], pt.Optimizer(TX), BATCHES
    tree, step = make(), opt.minimize(fn, scope=False, donate=True)
    if how in MESHES:
        placement = pt.sharding.Placement(MESHES[how]())
        # Flax's dropout says nothing of Explicit axes, so there the batch is whole.
        place = (
            placement.batch if how == "auto8" else partial(pt.sharding.place, placement=placement)
        )
        tree, batches = pt.sharding.place(tree, placement), list(map(place, batches))
    state, step = opt.init(tree), jax.jit(step) if how == "jit" else step
    if how == "scan":
        state, _ = jax.lax.scan(step, state, (X, Y))
    else:
        state, _ = step(state, batches[0])
        with compilations() as compiled:
            for batch in batches[1:]:
                state, _ = step(state, batch)
        assert not compiled
    assert jax.tree.structure(state.params) == jax.tree.structure(tree)
    assert_close(state.params["m"] if form == "in a dict" else state.params, after_ten_steps())


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_microbatches_thread_statistics_and_streams(form):
    (make, fn), pieces = FORMS[form], zip(*(np.split(x, 4) for x in BATCHES[0]), strict=True)
    expected = own_loop(network(), optax.MultiSteps(optax.sgd(0.1), 4), pieces)
    state, result = SGD.minimize(fn, scope=False, microbatches=4)(SGD.init(make()), BATCHES[0])
    assert_close(state.params["m"] if form == "in a dict" else state.params, expected)
    written = pt.Params.from_tree(result.state)
    assert_same(written, pt.Params.from_tree(state.params).select(list(written)))
    assert len(written) >= 3


def test_a_layer_that_changes_its_own_weights_is_stepped_from_those():
    def make():
        return nnx.SpectralNorm(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))

    state, step = SGD.init(make()), SGD.minimize(loss, scope=False)
    for batch in BATCHES[:3]:
        state, _ = step(state, batch)
    assert_close(state.params, own_loop(make(), optax.sgd(0.1), BATCHES[:3]))


def test_state_that_does_not_change_is_not_copied():
    model = network()
    model.eval()
    first = SGD.init(model)
    state, result = SGD.minimize(loss, scope=False)(first, BATCHES[0])
    assert state.params.layers[1].mean.get_value() is first.params.layers[1].mean.get_value()
    assert result.state is None


def distance(model, batch, target):
    return jnp.mean((model(batch[0]) - target(batch[0])) ** 2)


@pytest.mark.slow
def test_a_target_with_dropout_raises_as_an_argument_and_trains_in_the_tree():
    step, state = SGD.minimize(distance, scope=False, donate=True), SGD.init(network())
    with raises(ValueError, "argument 3/layers/3/rngs/count/value", "'target': target", "eval()"):
        step(state, BATCHES[0], network(1))
    with raises(ValueError, "\n  target/layers/1/mean/value"):
        step(state, BATCHES[0], target=network(1))
    assert alive(state)
    fixed = network(1)
    fixed.eval()
    assert step(state, BATCHES[0], fixed)[0].step == 1

    opt, target = pt.Optimizer(TX, where="model"), network(1)
    step = opt.minimize(lambda t, batch: distance(t["model"], batch, t["target"]), scope=False)
    state = opt.init({"model": network(), "target": target})
    for batch in BATCHES[:3]:
        state, _ = step(state, batch)
    model = own_loop(network(), TX, BATCHES[:3], distance, target)
    assert_close(state.params, {"model": model, "target": target})


def test_a_module_from_outside_the_loss_is_told_of_the_same_way():
    target = network(1)
    with pytest.raises(errors.TraceContextError) as caught:
        SGD.minimize(partial(distance, target=target), scope=False)(SGD.init(network()), BATCHES[0])
    assert "'target': target" in "".join(caught.value.__notes__)


def in_16_bits(model):
    return pt.map(lambda x: x.astype(jnp.bfloat16), model, where=pt.tagged("trainable"))


def cast_and_returned(model, batch):
    half = in_16_bits(model)
    value, state = loss(half, batch), nnx.state(half, nnx.Not(nnx.Param))
    return pt.Result(value, state=jax.tree.map(jnp.copy, state))


def written_back(model, batch):
    half = in_16_bits(model)
    value = loss(half, batch)
    nnx.update(model, nnx.state(half, nnx.Not(nnx.Param)))
    return value


@pytest.mark.parametrize(
    "fn", [lambda m, batch: returning(in_16_bits(m), batch), cast_and_returned, written_back]
)
def test_changes_to_a_module_that_the_loss_builds_are_written_once_returned(fn):
    state, step = SGD.init(network()), SGD.minimize(fn, scope=False)
    for batch in BATCHES[:2]:
        state, _ = step(state, batch)
    assert state.params.layers[3].rngs.count[...] == 2
    assert np.all(state.params.layers[1].mean[...] != 0)


def test_weights_that_the_loss_casts_in_place_or_replaces_are_not_written():
    def cast(tree, batch):
        nnx.update(tree["m"], nnx.state(in_16_bits(tree["m"]), nnx.Param))
        return loss(tree["m"], batch)

    def replaced(tree, batch):
        tree["m"] = jax.tree.map(lambda x: x * 2 if x.ndim > 1 else x, tree["m"])
        return loss(tree["m"], batch)

    for fn in (cast, replaced):
        with raises(ValueError, "in place", "m/layers/0/kernel/value", "change a copy"):
            SGD.minimize(fn, scope=False)(SGD.init({"m": network()}), BATCHES[0])


def with_a_packed_target(model, batch):
    target = pt.pack(network(1)).to_tree(model)
    value = distance(model, batch, target)
    return pt.Result(value, state=nnx.state(model, nnx.Not(nnx.Param)))


def with_two_builds(model, batch):
    result = cast_and_returned(model, batch)
    return pt.Result(result.out + loss(pt.clone(model), batch), state=result.state)


LOSING = {
    "map": lambda model, batch: loss(in_16_bits(model), batch),
    "to_tree": lambda model, batch: loss(pt.pack(model).to_tree(model), batch),
    "under checkpoint": jax.checkpoint(lambda model, batch: loss(in_16_bits(model), batch)),
    "another's state is returned": with_a_packed_target,
    "one of two is returned": with_two_builds,
}


@pytest.mark.parametrize("case", LOSING)
def test_changes_to_a_module_that_the_loss_builds_raise_unless_returned(case):
    with raises(ValueError, "builds an NNX module", "layers/3/rngs/count/value", "nnx.state(built"):
        SGD.minimize(LOSING[case], scope=False)(SGD.init(network()), BATCHES[0])


def test_the_loss_of_a_scope_loses_no_change_either():
    def fn(s, batch, packed, copy):
        return s.param("w", (), pt.initializers.ones()) * loss(
            copy(packed.to_tree(network())), batch
        )

    evaluate = partial(pt.value_and_grad(fn), {"w": 1.0}, BATCHES[0], pt.pack(network()))
    with raises(ValueError, "builds an NNX module", "layers/1/mean/value"):
        evaluate(lambda model: model)
    assert_close(evaluate(nnx.clone)[1]["w"], loss(network(), BATCHES[0]))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nnx.remat, nnx.jit])
def test_weights_that_nnx_only_writes_back_are_no_change_wherever_they_stand(wrap):
    def run(layers):
        return nnx.scan(wrap(lambda x, layer: layer(x)), out_axes=nnx.Carry)(X[0], layers).sum()

    def fn(model, other):
        return run(model) + run(pt.clone(model)) + run(other)

    layers = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(jax.random.split(KEY))
    state, result = SGD.minimize(fn, scope=False)(SGD.init(layers), layers)
    expected = jax.tree.map(lambda x, g: x - 0.2 * g, nnx.state(layers), nnx.grad(run)(layers))
    assert_close(state.params, expected)
    assert result.state is None


def test_a_new_variable_raises_and_an_intermediate_lasts_one_call():
    def fn(model, kind):
        model.seen = getattr(nnx, kind)(model.bias[...])
        return model.bias[...].sum()

    state, step = SGD.init(nnx.Linear(1, 1, rngs=nnx.Rngs(0))), SGD.minimize(fn, scope=False)
    assert not hasattr(step(state, "Intermediate")[0].params, "seen")
    with raises(ValueError, "seen/value  is new"):
        step(state, "Cache")
