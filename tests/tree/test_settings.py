"""What is no parameter: optimizer state, Python numbers, functions and random streams."""

import dataclasses
from functools import partial, wraps
from typing import NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import paramtree as pt
from tests.helpers import EAGER_AND_JIT, ROOT, assert_close, assert_same, pairwise, raises

KEY = jax.random.key(0)
SGD = pt.Optimizer(pt.optim.sgd(0.1))
eager_and_jit = pytest.mark.parametrize("through", [lambda f: f, jax.jit], ids=["eager", "jit"])
MODELS = {
    "dict": lambda: {"w": jnp.ones(2)},
    "packed": lambda: pt.pack({"w": jnp.ones(2), "b": jnp.ones(1)}),
    "nnx": lambda: nnx.Linear(2, 1, rngs=nnx.Rngs(0)),
    "equinox": lambda: eqx.nn.Linear(2, 1, key=KEY),
}


def flax_state(params=None):
    return TrainState.create(apply_fn=None, params=params or {"w": jnp.ones(2)}, tx=ADAM)


ADAM = optax.adam(1e-3)


# Optimizer state.


@pairwise(
    model=list(MODELS), tx={"ours": pt.optim.adam(1e-3), "optax": ADAM}, through=EAGER_AND_JIT
)
def test_optimizer_state_is_not_raveled_mutated_or_narrowed(through, tx, model):
    opt, params = pt.Optimizer(tx), MODELS[model]()
    state = opt.step(opt.init(params), jax.tree.map(lambda x: 0 * x + 1e-3, params))
    np.testing.assert_array_equal(through(pt.ravel)(state), pt.ravel(state.params))
    mutated = through(lambda s: pt.combine([s, pt.random_like(KEY, s)], [1, 1]))(state)
    half = through(partial(pt.clone, dtype=jnp.float16))(state)
    assert pt.diff(state.params, mutated.params).moved
    assert pt.ravel(half).dtype == jnp.float16
    for new in (mutated, half):
        assert_same(new.opt_state, state.opt_state)


def test_other_holders_of_optimizer_state_are_not_narrowed_either():
    params = {"w": jnp.ones(2)}
    bare = params, ADAM.init(params), pt.Optimizer(pt.optim.adam(0.1)).init(params).opt_state
    for tree in (flax_state(), bare):
        narrow = pt.find(half := pt.clone(tree, dtype=jnp.float16), lambda _, x: x.itemsize == 2)
        assert len(pt.Params.from_tree(half).select(narrow)) == 1


def test_a_file_of_an_earlier_release_is_not_narrowed_in_its_moments():
    loaded = pt.load(ROOT / "tests/data/run2/run.safetensors", scope="state", dtype=jnp.float16)
    assert {x.dtype.name for x in loaded.select("**/nu").values()} == {"float32"}
    assert {x.dtype.name for x in loaded.select("params/gru").values()} == {"float16"}


@pytest.mark.parametrize("form", [tuple, pt.pack])
def test_haikus_running_statistics_are_state(form):
    net = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(x, True))
    weights, statistics = net.init(KEY, jnp.ones((4, 3)))
    tree = pt.Params.from_tree(form((weights, statistics)))
    assert list(tree.select(pt.tagged("trainable"))) == [
        "0/batch_norm/offset",
        "0/batch_norm/scale",
    ]
    assert len(tree.select(pt.tagged("state"))) == len(jax.tree.leaves(statistics))


# Python numbers.


@eager_and_jit
@pytest.mark.parametrize("update", [pt.copy, partial(pt.polyak, tau=1.0)], ids=["copy", "polyak"])
@pytest.mark.parametrize("target_step", [0, jnp.int32(0)], ids=["int", "array"])
@pytest.mark.parametrize("source_step", [3, jnp.int32(3)], ids=["int", "array"])
def test_a_flax_train_state_takes_the_step_along(through, update, target_step, source_step):
    target = flax_state().replace(step=target_step)
    source = flax_state({"w": jnp.zeros(2)}).replace(step=source_step)
    for where, expected in (None, (3, 0)), ("params", (0, 0)), ("step", (3, 1)):
        new = through(lambda a, b, where=where: update(a, source=b, where=where))(target, source)
        assert (new.step, new.params["w"][0]) == expected


def test_ints_follow_the_period_and_bools_and_a_modules_floats_stay():
    def tree(n):
        return {
            "w": pt.pack({"a": float(n)}),
            "n": n,
            "flag": bool(n),
            "drop": eqx.nn.Dropout(n / 2),
        }

    new = pt.copy(tree(0), source=tree(1))
    assert (new["n"], type(new["n"]), new["flag"], new["drop"].p) == (1, int, False, 0)
    for step in (3, 4, jnp.int32(3), jnp.int32(4)):
        assert pt.copy(tree(0), source=tree(1), step=step, every=2)["n"] == (step == 4)
    assert pt.copy(tree(0), source={"w/a": 1.0})["n"] == 0
    assert pt.copy({"n": 0}, source={"n": 2**70}) == {"n": 2**70}
    with raises(ValueError, "n  target 0, source 1", "traced step"):
        jax.jit(lambda t: pt.copy(tree(0), source=tree(1), step=t, every=2)["w"])(4)


@pytest.mark.parametrize("update", [pt.copy, partial(pt.polyak, tau=1.0)], ids=["copy", "polyak"])
def test_a_selector_may_leave_an_int_out(update):
    target, source = {"w": jnp.ones(2), "step": 1}, {"w": jnp.zeros(2), "step": 3}
    new = update(target, source=source, where=~pt.match("step"))
    assert (new["step"], new["w"].tolist()) == (1, [0, 0])
    with raises(pt.SelectorError, "steps"):
        update(target, source=source, where=~pt.match("steps"))


def test_hard_may_name_an_int():
    blend = partial(pt.polyak, {"w": 0.0, "step": 1}, source={"w": 4.0, "step": 3}, tau=0.5)
    assert blend(hard="step") == blend(hard=pt.match("none", optional=True)) == {"w": 2, "step": 3}
    with raises(pt.SelectorError, "steps"):
        blend(hard="steps")


def test_a_frozen_config_is_refused_with_the_name_of_its_field():
    config = dataclasses.make_dataclass("Config", ["width", "folder"], frozen=True)
    with raises(TypeError, "is a Config, with a PosixPath in its field folder", "static(Config)"):
        pt.clone({"w": 1.0, "config": config(3, ROOT)})


def test_a_partial_that_is_a_pytree_is_a_function_as_a_mask():
    mask = jax.tree_util.Partial(lambda n, tree: jax.tree.map(lambda x: x.ndim > n, tree), 1)
    opt = pt.Optimizer(pt.optim.adamw(1.0, weight_decay=0.5, mask=mask))
    tree = {"w": jnp.ones((1, 1)), "b": jnp.ones(1)}
    new = opt.step(opt.init(tree), jax.tree.map(jnp.zeros_like, tree)).params
    assert (new["w"].item(), new["b"].item()) == (0.5, 1)


class Agent(NamedTuple):
    w: object
    log_alpha: float


@pytest.mark.parametrize("model", MODELS)
def test_a_float_in_a_named_tuple_is_not_left_untrained_in_silence(model):
    agent = {"agent": Agent(MODELS[model](), 0.5)}
    for init in (SGD.init, jax.jit(SGD.init)):
        with raises(TypeError, "agent/log_alpha", "jnp.float32", "where="):
            init(agent)
    opt = pt.Optimizer(pt.optim.sgd(0.1), where="**")
    assert opt.init(agent).params["agent"].log_alpha == 0.5


def test_a_named_tuple_within_a_module_holds_settings():
    class Model(eqx.Module):
        config: Agent

    assert SGD.init(Model(Agent(jnp.ones(2), 0.5))).params.config.log_alpha == 0.5


@pairwise(
    model=["equinox", "nnx"], form={"module": lambda x: x, "packed": pt.pack}, through=EAGER_AND_JIT
)
def test_a_module_of_bools_is_a_mask(through, form, model):
    model = pt.map(jnp.ones_like, MODELS[model]())
    mask, zeros = jax.tree.map(lambda x: x.ndim > 1, model), jax.tree.map(jnp.zeros_like, model)
    opt = pt.Optimizer(pt.optim.adamw(1.0, weight_decay=0.5, mask=mask))
    found = through(opt.step)(opt.init(form(model)), zeros).params
    assert_close(found, jax.tree.map(lambda x: x / 2 if x.ndim > 1 else x, model))


# What a stack keeps once.


@dataclasses.dataclass
class Scale:
    by: float

    def apply(self, x):
        return self.by * x


def recursive(slope):
    def f(x):
        return slope * x if x else f(1)

    return f


def reversal(slope):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (-slope * g,))
    return f


def surrogate(slope):
    f = jax.custom_jvp(jnp.sign)
    f.defjvp(lambda x, t: (jnp.sign(x[0]), slope * t[0]))
    return f


class Wrapper:
    def __init__(self, by):
        self.__wrapped__, self.by = abs, by

    def __call__(self, x):
        return self.by * abs(x)


FUNCTIONS = {
    "custom_vjp": reversal,
    "custom_jvp": surrogate,
    "wrapper": Wrapper,
    "closure": lambda n: lambda x: jax.nn.leaky_relu(x, n),
    "array": lambda n: (lambda a: lambda x: a * x)(np.full(2, n)),
    "default": lambda n: lambda x, slope=n: x * slope,
    "keyword": lambda n: lambda x, *, slope=n: x * slope,
    "bound": lambda n: Scale(n).apply,
    "partial": lambda n: partial(jax.nn.leaky_relu, negative_slope=n),
    "jit": lambda n: jax.jit(lambda x: n * x),
    "wraps": lambda n: wraps(abs)(lambda x: n * x),
    "recursive": recursive,
    "code": lambda n: [lambda x: x, lambda x: -x][n == 0.5],
}
HOLDERS = {
    "leaf": lambda f: {"w": pt.pack({"a": 1.0}), "f": f},
    "equinox": lambda f: eqx.nn.MLP(2, 2, 2, 0, final_activation=f, key=KEY),
    "static": lambda f: nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), f),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_stack_keeps_a_function_only_if_it_is_the_same_in_every_tree(holder, function):
    def member(slope):
        return HOLDERS[holder](FUNCTIONS[function](slope))

    assert len(pt.unstack(pt.stack([member(0.5), member(0.5)]))) == 2
    with raises(ValueError, "settings differ", "tree 2 has"):
        pt.stack([member(0.5), member(0.5), member(0.25)])


def test_a_stack_of_flax_states_needs_one_model_and_one_optimizer():
    def member(width, rate):
        apply, tx = linen.Dense(width).apply, optax.adam(rate)
        return TrainState.create(apply_fn=apply, params={"w": jnp.ones(2)}, tx=tx)

    assert pt.stack([member(2, 0.1), member(2, 0.1)]).params["w"].shape == (2, 2)
    for other, phrase in (member(3, 0.1), "tree 1 has 3"), (member(2, 0.5), "0.5"):
        with raises(ValueError, phrase):
            pt.stack([member(2, 0.1), other])
    with raises(ValueError, "f  tree 0 has None, tree 1 has abs"):
        pt.stack([{"w": 1.0, "f": None}, {"w": 1.0, "f": abs}])


# Random streams.


def noisy():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def call(model, x):
    return model(x).sum()


COPIES = {"map": partial(jax.tree.map, lambda x: x), "clone": nnx.clone}
CALLS = {"plain": call, "jit": nnx.jit(call), "remat": nnx.remat(call)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "copy", "how", "through", "options"),
    [
        (None, "map", "plain", None, {}),
        (None, "clone", "jit", jax.jit, {}),
        (None, "map", "remat", None, {"microbatches": 2}),
        (pt.pack, "clone", "plain", jax.jit, {}),
    ],
)
def test_a_loss_that_would_draw_the_same_noise_each_step_raises(form, copy, how, through, options):
    def losses(finish, prepare=lambda model: None):
        def loss(tree, x):
            model = COPIES[copy](tree.to_tree(outline) if form else tree)
            prepare(model)
            return finish(CALLS[how](model, x), model, tree)

        step = still.minimize(loss, scope=False, **options)
        state, found = still.init(form(noisy()) if form else noisy()), set()
        for _ in range(3):
            state, result = (through(step) if through else step)(state, jnp.ones((8, 3)))
            found.add(float(result.loss))
        return len(found)

    still, outline = pt.Optimizer(pt.optim.sgd(0.0)), noisy()
    with raises(ValueError, "count", "same noise", "nnx.state(copy, nnx.RngCount)"):
        losses(lambda loss, *_: loss)
    assert losses(lambda loss, copy, _: pt.Result(loss, state=nnx.state(copy, nnx.RngCount))) == 3
    assert losses(lambda loss, *_: loss, lambda model: model.eval()) == 1
    if not form:
        with raises(ValueError, "same noise"):
            losses(lambda loss, _, tree: pt.Result(loss, state=nnx.state(tree, nnx.RngCount)))


def test_a_copy_of_a_count_is_no_new_count():
    def loss(model, x):
        copy = pt.clone(model)
        return pt.Result(jax.checkpoint(call)(copy, x), state=nnx.state(copy, nnx.RngCount))

    with raises(ValueError, "same noise", "NNX's own transforms"):
        SGD.minimize(loss, scope=False)(SGD.init(noisy()), jnp.ones((2, 3)))


def test_the_streams_of_a_copy_in_a_dict_are_returned_under_its_name():
    def loss(tree, x):
        copy = pt.clone(tree["q"])
        return pt.Result(nnx.remat(call)(copy, x), state={"q": nnx.state(copy, nnx.RngCount)})

    state, _ = SGD.minimize(loss, scope=False)(SGD.init({"q": noisy()}), jnp.ones((2, 3)))
    assert state.params["q"].layers[1].rngs.count[...] == 1


@pytest.mark.slow
def test_a_key_for_a_carry_of_zeros_is_no_noise():
    model, x = nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0))), jnp.ones((2, 5, 3))
    step = SGD.minimize(lambda m, x: call(jax.tree.map(lambda x: x, m), x), scope=False)
    assert_close(step(SGD.init(model), x)[1].loss, call(model, x))


def test_a_stream_that_is_idle_beside_one_that_advances_is_no_fault():
    tree = {"model": noisy(), "target": noisy()}
    tree["target"].eval()

    def loss(tree, x):
        return nnx.jit(lambda a, b: call(a, x) + call(b, x))(tree["model"], tree["target"])

    state, _ = SGD.minimize(loss, scope=False)(SGD.init(tree), jnp.ones((2, 3)))
    assert [int(m.layers[1].rngs.count[...]) for m in state.params.values()] == [1, 0]
