"""A language model in each framework, with tied embeddings, a cell and scanned attention."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import paramtree as pt
from paramtree.sharding import Placement, fsdp, place
from tests.helpers import assert_close, assert_same, make_mesh, named, pairwise, raises
from tests.lowrank.by_hand import (
    KEY,
    assert_as_merged,
    merged,
    nonzero_factors,
    normal,
    values_and_gradients,
)

VOCAB, WIDTH, HEADS, LAYERS = 24, 8, 2, 2
TOKENS = np.arange(24).reshape(8, 3) * 7 % VOCAB


class Model(NamedTuple):
    tree: Any
    apply: Callable
    axes: dict  # For `lowrank.init`.


@cache
def ours():
    def attention(h, s):
        q, k, v = (pt.layers.dense(s / n, h, WIDTH).reshape(*h.shape[:2], HEADS, -1) for n in "qkv")
        mixed = jnp.einsum(
            "bhts,bshk->bthk", jax.nn.softmax(jnp.einsum("bthk,bshk->bhts", q, k)), v
        )
        return h + pt.layers.dense(s / "out", mixed.reshape(h.shape), WIDTH), None

    def model(s, tokens):
        x = pt.layers.embedding(s / "embed", tokens, VOCAB, WIDTH)
        _, h = lax.scan(
            lambda h, x: 2 * (pt.layers.gru(s / "cell", x, h),), 0 * x[:, 0], x.swapaxes(0, 1)
        )
        h, _ = lax.scan(attention, h.swapaxes(0, 1), s.stack("layers", LAYERS))
        return h @ s.param("embed/w", (VOCAB, WIDTH), pt.initializers.zeros()).T

    axes = {"where": "**/w", "batch_ndim": {"layers": 1}}
    return Model(pt.init(model, KEY, TOKENS), partial(pt.apply, model), axes)


@cache
def flax_linen():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, h, _):
            return h + linen.MultiHeadDotProductAttention(HEADS)(h), None

    class Net(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            embed = linen.Embed(VOCAB, WIDTH)
            x = embed(tokens)
            h = linen.RNN(linen.GRUCell(WIDTH))(x, initial_carry=0 * x[:, 0])
            scan = partial(linen.scan, variable_axes={"params": 0}, split_rngs={"params": True})
            h, _ = scan(linen.remat(Layer), length=LAYERS)(name="layers")(h, None)
            return embed.attend(h)

    axes = {
        "where": ["**/kernel", "**/embedding"],
        "batch_ndim": {"params/layers": 1},
        "split": {"**/out": 2, "**": 1},
    }
    return Model(jax.jit(Net().init)(KEY, TOKENS), Net().apply, axes)


@cache
def flax_nnx():
    class Net(nnx.Module):
        def __init__(self, rngs):
            def attention(key):
                return nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(key))

            self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
            self.embed.dtype = None  # It then computes in the dtype of its table.
            self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(WIDTH, WIDTH, rngs=rngs))
            self.layers = nnx.vmap(attention)(jax.random.split(KEY, LAYERS))

        def __call__(self, tokens):
            x = self.embed(tokens)
            h = self.rnn(x, initial_carry=(0 * x[:, 0], 0 * x[:, 0]))
            step = nnx.remat(lambda h, layer: h + layer(h))
            h = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(h, self.layers)
            return self.embed.attend(h)

    axes = {
        "where": ["**/kernel", "**/embedding"],
        "batch_ndim": {"layers": 1},
        "split": {"**/out": 2, "**": 1},
    }
    return Model(Net(nnx.Rngs(0)), lambda net, tokens: net(tokens), axes)


@cache
def equinox():
    class Net(eqx.Module):
        embed: eqx.nn.Embedding
        cell: eqx.nn.GRUCell
        layers: eqx.nn.MultiheadAttention

        def __call__(self, tokens):
            x = jax.vmap(self.embed)(tokens)
            _, h = lax.scan(lambda h, x: 2 * (self.cell(x, h),), 0 * x[0], x)
            arrays, rest = eqx.partition(self.layers, eqx.is_array)
            h, _ = lax.scan(lambda h, a: (h + eqx.combine(a, rest)(h, h, h), None), h, arrays)
            return h @ self.embed.weight.T

    attention = eqx.filter_vmap(lambda key: eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key))
    net = Net(
        eqx.nn.Embedding(weight=normal(VOCAB, WIDTH) / 3),
        eqx.nn.GRUCell(WIDTH, WIDTH, key=KEY),
        attention(jax.random.split(KEY, LAYERS)),
    )
    axes = {"where": "**/weight*", "batch_ndim": {"layers": 1}}
    return Model(net, lambda net, tokens: jax.vmap(net)(tokens), axes)


@cache
def haiku():
    def attention(h):
        start = hk.initializers.VarianceScaling()
        return h + hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=start)(h, h, h)

    def net(tokens):
        embed = hk.Embed(VOCAB, WIDTH, w_init=hk.initializers.RandomNormal(0.3))
        x = embed(tokens)
        h, _ = hk.dynamic_unroll(hk.GRU(WIDTH), x, 0 * x[:, 0], time_major=False)
        return hk.layer_stack(LAYERS, name="layers")(attention)(h) @ embed.embeddings.T

    model = hk.without_apply_rng(hk.transform(net))
    axes = {"where": ["**/w*", "**/embeddings"], "batch_ndim": {"layers": 1}}
    return Model(jax.jit(model.init)(KEY, TOKENS), model.apply, axes)


MODELS = [ours, flax_linen, flax_nnx, equinox, haiku]
each_model = pytest.mark.parametrize("build", MODELS)


@cache
def merging(build):
    """The model, factors for it, and the values and gradients of merging them on one device."""
    tree, apply, axes = build()
    factors = pt.map(lambda x: x / 2, nonzero_factors(tree, **axes))
    by_hand = values_and_gradients(lambda t, f: apply(merged(t, f), TOKENS), tree, factors)
    return tree, apply, factors, by_hand


@pytest.mark.slow
@each_model
def test_values_and_gradients_are_those_of_merging(build):
    tree, apply, factors, expected = merging(build)
    found = values_and_gradients(pt.lowrank.adapt(apply, strict=True), tree, factors, TOKENS)
    assert_close(found, expected, 2e-4)
    assert all(np.any(g) for g in found["grads"].select("factors").values())
    assert type(pt.lowrank.merge(tree, factors)) is type(tree)
    assert_close(pt.lowrank.merge(tree, factors), merged(tree, factors))


def distance(found, expected):
    return float(pt.norm(pt.combine([expected, found], [1, -1])) / pt.norm(expected))


@pytest.mark.slow
@each_model
def test_in_bfloat16_compute_it_is_as_near_to_float32_as_merging_is(build):
    tree, apply, factors, exact = merging(build)

    def in_bfloat16(tree):
        return apply(pt.clone(tree, dtype=jnp.bfloat16), TOKENS)

    found = values_and_gradients(pt.lowrank.adapt(in_bfloat16, strict=True), tree, factors)
    rounded = values_and_gradients(lambda t, f: in_bfloat16(merged(t, f)), tree, factors)
    assert found["out"].dtype == rounded["out"].dtype == jnp.bfloat16
    for part in ("out", "grads"):
        assert distance(found[part], exact[part]) < 2 * distance(rounded[part], exact[part]) < 0.1


@pytest.mark.slow
@each_model
@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
def test_on_a_mesh(build, way):
    tree, apply, factors, expected = merging(build)
    kinds = jax.sharding.AxisType
    mesh = make_mesh((8,), kinds.Explicit if way == "explicit" else kinds.Auto)
    stacks = pt.match("**/layers")
    rules = {stacks: fsdp(min_size=1, batch_ndim=1), "**": fsdp(min_size=1)}
    tree = place(tree, Placement(mesh, rules))

    def gathered(tree, tokens):
        """On Explicit axes, the frameworks' layers ask for whole weights."""
        return apply(pt.map(lambda w: jax.sharding.reshard(w, named(mesh)), tree), tokens)

    adapted = pt.lowrank.adapt(gathered if way == "explicit" else apply, strict=True)
    if way == "shard_map":
        specs = {"in_specs": (P(), P(), P("data")), "out_specs": P("data")}
        leaves_adapted, like = adapted, tree

        def adapted(tree, factors, tokens):
            def local(leaves, factors, tokens):
                return leaves_adapted(leaves.to_tree(like), factors, tokens)

            mapped = jax.shard_map(local, mesh=mesh, **specs)
            return mapped(pt.Params.from_tree(tree), factors, tokens)

    tokens = TOKENS if way == "explicit" else jax.device_put(TOKENS, named(mesh, "data"))
    assert_close(values_and_gradients(adapted, tree, factors, tokens), expected, 2e-4)


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.fc = nnx.Linear(3, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.fc(x)))


X = normal(6, 3)


def call(model, x):
    return model(x)


def test_a_factors_path_drops_the_closing_value():
    assert list(pt.lowrank.init(KEY, Noisy(), 2, where="**/kernel")) == [
        "fc/kernel/a",
        "fc/kernel/b",
    ]


@pairwise(around=[lambda f: f, nnx.remat, nnx.jit])
def test_what_the_function_changes_shows_in_the_callers_module(around):
    model = Noisy()
    factors = nonzero_factors(model, where="**/kernel")
    twin, kernel = merged(nnx.clone(model), factors), model.fc.kernel[...]
    adapted = pt.lowrank.adapt(around(call), strict=True)
    for _ in range(2):
        assert_close(adapted(model, factors, X), twin(X))
    assert model.drop.rngs.count[...] == 2
    assert_close(model.norm, twin.norm)
    assert model.fc.kernel[...] is kernel


def test_modules_among_the_arguments_and_new_variables_show_too():
    def fn(model, x, *, rngs, same):
        assert rngs.default is same.default
        model.seen = nnx.Intermediate(model.fc(x))
        model.plain = nnx.data(x.sum())
        return jax.random.normal(rngs())

    model, rngs, twin = Noisy(), nnx.Rngs(3), nnx.Rngs(3)
    factors = nonzero_factors(model, where="**/kernel")
    expected = merged(model, factors).fc(X)
    for _ in range(2):
        drawn = pt.lowrank.adapt(fn, strict=True)(model, factors, X, rngs=rngs, same=rngs)
        assert_close(drawn, jax.random.normal(twin()))
    assert_close(model.seen[...], expected)
    assert_close(model.plain, X.sum())


def test_settings_and_deleted_variables_show_too():
    def fn(model):
        model.eval()
        model.calls += 1
        return nnx.pop(model, nnx.Intermediate)

    model = Noisy()
    model.calls, model.seen = 0, nnx.Intermediate(jnp.ones(()))
    pt.lowrank.adapt(fn)(model, nonzero_factors(model, where="**/kernel"))
    assert (model.calls, model.drop.deterministic, hasattr(model, "seen")) == (1, True, False)


def test_a_variable_that_gets_an_earlier_value_of_a_loop_is_written():
    def fn(model):
        first = jnp.zeros(3), model.last.get_value()
        previous, _ = lax.fori_loop(0, 3, lambda _, pair: (pair[1], pair[1] + 1), first)
        model.last.set_value(previous)

    model = Noisy()
    model.last = nnx.Variable(jnp.arange(3.0))
    pt.lowrank.adapt(fn)(model, nonzero_factors(model, where="**/kernel"))
    assert model.last[...].tolist() == [2, 3, 4]


def test_a_state_that_the_function_merges_gets_its_changes():
    graph, state = nnx.split(Noisy())
    factors = nonzero_factors(state, where="**/kernel")
    pt.lowrank.adapt(lambda state: nnx.merge(graph, state)(X), strict=True)(state, factors)
    assert state["drop"]["rngs"]["count"][...] == 1


def test_a_module_that_does_not_change_may_be_closed_over_and_one_that_does_raises():
    model = Noisy()
    factors = nonzero_factors(model, where="**/kernel")
    gradient = jax.grad(lambda f: pt.lowrank.adapt(nnx.remat(call))(model, f, X).var())
    with pytest.raises(Exception, match="different trace level"):
        gradient(factors)
    model.eval()
    assert_close(gradient(factors), jax.grad(lambda f: merged(model, f)(X).var())(factors))


def test_a_weight_that_is_changed_in_place_raises():
    def fn(model):
        model.fc.kernel[...] *= 2

    model = Noisy()
    with raises(ValueError, "fc/kernel/value", "in place", "nnx.clone"):
        pt.lowrank.adapt(fn)(model, nonzero_factors(model, where="**/kernel"))
    assert_same(model, Noisy())


@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lora_in_minimize_advances_dropout_and_statistics(microbatches):
    def loss(model, x):
        return jnp.mean((model(x) - 1) ** 2)

    def by_merging(t, x):
        model = merged(t["model"], t["lora"], 2)
        value = loss(model, x)
        return pt.Result(value, state={"model": nnx.state(model, nnx.Not(nnx.Param))})

    adapted = pt.lowrank.adapt(loss, scale=2, strict=True)
    opt = pt.Optimizer(pt.optim.sgd(0.1), where="lora")
    found = []
    for fn in (lambda t, x: adapted(t["model"], t["lora"], x), by_merging):
        state = opt.init(
            {"model": Noisy(), "lora": pt.lowrank.init(KEY, Noisy(), 2, where="**/kernel")}
        )
        step = opt.minimize(fn, scope=False, microbatches=microbatches)
        for _ in range(3):
            state, _ = step(state, X)
        found.append(state.params)
    assert_close(*found)
    assert found[0]["model"].drop.rngs.count[...] == 3 * microbatches
    assert_same(found[0]["model"].fc, Noisy().fc)


def test_a_scopes_state_and_losses_come_back_in_the_result():
    def model(s, x):
        h = pt.layers.batch_norm(s / "norm", pt.layers.dense(s / "fc", x, 4), mode="train")
        s.add_loss("activity", jnp.abs(h).mean())
        return pt.layers.dense(s.frozen() / "head", h, 2).var()

    params = pt.init(model, KEY, X)
    assert_as_merged(partial(pt.run, model), params, nonzero_factors(params, where="**/w"), X)


@pytest.mark.parametrize(
    "changed",
    [pt.lowrank.adapt, lambda fn: lambda s, factors: fn(pt.lowrank.merge(s, factors))],
    ids=["adapt", "merge"],
)
def test_a_frozen_scope_raises_since_its_factors_would_not_train(changed):
    def model(s):
        return pt.layers.dense(s / "fc", X, 4).var()

    params = pt.init(model, KEY)
    factors = nonzero_factors(params, where="**/w")

    def gradient(loss):
        return jax.grad(lambda factors: pt.apply(loss, params, factors))(factors)

    with raises(pt.ScopeError, "frozen", "params.freeze"):
        gradient(lambda s, factors: changed(model)(s.frozen(), factors))
    with raises(pt.ScopeError, "frozen"):
        gradient(lambda s, f: changed(lambda t: model(t["m"]))({"m": s.frozen()}, {"m": f}))
    expected = jax.grad(lambda factors: pt.apply(model, merged(params, factors)))(factors)
    assert_close(gradient(changed(model)), expected)
    assert pt.norm(gradient(changed(lambda s: model(s.frozen())))) == 0
