"""What Flax and Equinox say of their leaves, and what of their models no pytree can hold."""

import dataclasses
import functools
import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, struct
from flax.core import freeze
from safetensors.numpy import save_file

import paramtree as pt
from tests.helpers import alive, assert_close, assert_same, raises

KEY = jax.random.key(0)
ONES = np.ones(2, np.float32)
TRAINED, STATE, RNG = {"trainable"}, {"state"}, {"state", "rng"}
SGD = pt.Optimizer(pt.optim.sgd(0.5))


class Gain(nnx.Variable):
    pass


class Everything(nnx.Module):
    def __init__(self):
        self.w, self.lora, self.t = (
            nnx.Param(jnp.ones(2)),
            nnx.LoRAParam(jnp.ones(2)),
            nnx.Param(1.0),
        )
        self.mean, self.gain = nnx.BatchStat(jnp.ones(2)), Gain(jnp.ones(2))
        self.table, self.ids = jnp.ones(2), nnx.Param(jnp.arange(2))
        self.rngs, self.rate = nnx.Rngs(noise=0), 0.5


def tags(tree):
    params = pt.Params.from_tree(tree)
    return {path: params.tags(path) for path in params}


@pytest.mark.parametrize("form", [nnx.clone, pt.pack, lambda m: pt.Params({"m": m}).scope("m")])
def test_the_tags_of_an_nnx_module_come_from_its_variables(form):
    assert tags(form(Everything())) == {
        "gain/value": STATE,
        "ids/value": set(),
        "lora/value": TRAINED,
        "mean/value": STATE,
        "rngs/noise/count/value": RNG,
        "rngs/noise/key/value": RNG,
        "t/value": TRAINED,
        "table": set(),
        "w/value": TRAINED,
    }


def test_an_nnx_state_has_the_tags_of_its_module():
    assert tags(nnx.state(Everything())) == tags(Everything())


def test_the_state_of_equinox_and_its_first_values_are_state():
    norm = eqx.nn.BatchNorm(2, "batch", mode="batch")
    for tree in (norm, eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")):
        found = tags(tree)
        trained = [path.rpartition("/")[2] for path in found if found[path] == TRAINED]
        assert trained == ["bias", "weight"]
        assert list(found.values()).count(STATE) == len(found) - 2 >= 3


def test_statistics_go_by_their_names_in_other_peoples_files_too(tmp_path):
    found = {
        "batch_stats/bn/mean": STATE,
        "bn/running_mean": STATE,
        "bn/running_var": STATE,
        "bn/weight": TRAINED,
        "my_batch_stats/w": TRAINED,
        "running_mean/w": TRAINED,
    }
    assert tags(dict.fromkeys(found, ONES)) == found
    save_file({path.replace("/", "."): ONES for path in found}, tmp_path / "theirs.safetensors")
    np.savez(tmp_path / "theirs.npz", **dict.fromkeys(found, ONES))
    for name in ("theirs.safetensors", "theirs.npz"):
        assert tags(pt.load(tmp_path / name).rename(lambda p: p.replace(".", "/"))) == found


def changed(opt, tree):
    state = opt.step(opt.init(tree), pt.Params.from_tree(tree))
    before, after = pt.Params.from_tree(tree), pt.Params.from_tree(state.params)
    return [path for path in before if before.select(path) != after.select(path)]


@pytest.mark.slow
@pytest.mark.parametrize("form", [nnx.clone, nnx.state, pt.pack])
def test_only_a_class_of_variables_widens_what_is_trained(form):
    model, sgd = Everything(), pt.optim.sgd(0.5)
    tree, gains = form(model), pt.find(model, Gain)
    params = ["lora/value", "t/value", "w/value"]
    assert changed(SGD, tree) == changed(pt.Optimizer(sgd, where="**"), tree) == params
    assert changed(pt.Optimizer(sgd, where=pt.find(model, Everything)), tree) == params
    assert changed(pt.Optimizer(sgd, where=~gains), tree) == params
    assert changed(pt.Optimizer(sgd, where=gains), tree) == ["gain/value"]
    assert changed(pt.Optimizer(sgd, where=gains | "w"), tree) == ["gain/value", "w/value"]
    assert changed(pt.Optimizer({gains: sgd, "**": None}), tree) == ["gain/value"]
    with raises(ValueError, "no trainable leaf"):
        pt.Optimizer(sgd, where="gain").init(tree)


@pytest.mark.parametrize("form", [dict, freeze, pt.pack])
@pytest.mark.parametrize("root", ["", "actor/"])
def test_a_collection_beside_params_raises_until_it_is_named(form, root):
    sgd, paths = pt.optim.sgd(0.5), [f"{root}constants/fourier/B", f"{root}params/fc/w"]
    tree = form(pt.Params(dict.fromkeys(paths, ONES)).to_nested())
    for opt in (SGD, pt.Optimizer({"**/w": sgd, "**": sgd})):
        with raises(ValueError, paths[0], "where='**/params'", "where='**'"):
            opt.init(tree)
    assert changed(pt.Optimizer(sgd, where="**/params"), tree) == paths[1:]
    assert changed(pt.Optimizer({"**/params": sgd, "**": None}), tree) == paths[1:]
    assert changed(pt.Optimizer(sgd, where="**"), tree) == paths
    assert changed(pt.Optimizer({"**/constants": sgd, "**": sgd}), tree) == paths


class Hyper(eqx.Module):
    params: dict
    head: dict


@pytest.mark.parametrize(
    "tree",
    [
        {"params": {"w": ONES}, "log_alpha": ONES},
        {"actor": {"params": {"w": ONES}, "log_std": ONES}, "critic": {"fc": {"w": ONES}}},
        {"params": ONES, "head": {"w": ONES}},
        nnx.Dict(params=nnx.Param(ONES), head=nnx.Dict(w=nnx.Param(ONES))),
        Hyper({"w": ONES}, {"w": ONES}),
        pt.Params({"params/w": ONES, "head/w": ONES}),
    ],
)
def test_what_cannot_be_a_collection_is_trained_beside_params(tree):
    assert changed(SGD, tree) == list(pt.Params.from_tree(tree))


def test_a_rule_may_freeze_statistics():
    tree = {"params": {"w": ONES}, "batch_stats": {"mean": ONES}}
    opt = pt.Optimizer({"batch_stats": None, "**": pt.optim.sgd(0.5)})
    assert changed(opt, tree) == ["params/w"]


@pytest.mark.parametrize("form", [nnx.clone, nnx.state, pt.pack, lambda model: {"q": model}])
@pytest.mark.parametrize("hard", [None, pt.tagged("state"), "**"])
def test_polyak_leaves_the_targets_random_streams_alone(form, hard):
    def droq(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    online = droq(0)
    online(ONES)
    target, source = (pt.Params.from_tree(form(model)) for model in (droq(1), online))
    new = pt.polyak(form(droq(1)), source=form(online), tau=0.25, hard=hard, donate=True)
    streams, weights = pt.Params.from_tree(new).partition("**/rngs")
    assert streams == target.select("**/rngs") != source.select("**/rngs")
    tau = 1 if hard == "**" else 0.25
    assert_close(weights, {p: (1 - tau) * target[p] + tau * source[p] for p in weights})


class Policy(eqx.Module):
    w: jax.Array
    limit: float
    bounds: tuple[float, float]


def policy_loss(model, x):
    return (model.w * x).sum() * model.limit * model.bounds[1]


def scanned(step):
    return lambda state, x: jax.lax.scan(step, state, x[None])


@pytest.mark.parametrize("wrap", [lambda step: step, jax.jit, scanned])
@pytest.mark.parametrize("name", ["ours", "theirs"])
def test_python_floats_in_a_module_stay_settings_under_the_users_transforms(wrap, name):
    opt = pt.Optimizer({"ours": pt.optim.sgd, "theirs": optax.sgd}[name](0.5, 0.0))
    step = opt.minimize(policy_loss, scope=False)
    state, _ = wrap(step)(opt.init(Policy(jnp.ones(()), 2.0, (-5.0, 3.0))), jnp.ones(()))
    state, _ = step(pickle.loads(pickle.dumps(state)), jnp.ones(()))
    state, _ = wrap(step)(opt.init(state.params, carry=state), jnp.ones(()))
    assert jax.tree.leaves(state.params) == [1 - 3 * 3, 2, -5, 3]


def test_init_under_jit_raises_where_a_setting_may_be_a_parameter_and_each_remedy_works():
    model = Policy(jnp.ones(()), 2.0, (-5.0, 3.0))
    with raises(TypeError, "bounds/0", "limit", "jnp.float32(1.0)", "where="):
        jax.jit(SGD.init)(model)
    for opt, tree in [
        (pt.Optimizer(pt.optim.sgd(0.5), where="w"), model),
        (SGD, jax.tree.map(jnp.float32, model)),
        (SGD, {"w": 1.0}),
    ]:
        assert_same(jax.jit(opt.init)(tree).params, jax.tree.map(jnp.float32, tree))


def test_a_setting_that_has_been_through_jit_is_not_taken_for_a_parameter():
    model = Policy(jnp.array(1.0), 2.0, (-5.0, 3.0))
    assert changed(SGD, model) == ["w"]
    with raises(TypeError, "\n  bounds/0\n  bounds/1\n  limit\n", "a float again"):
        SGD.init(jax.jit(lambda: model)())


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(5, 3, rngs=nnx.Rngs(0))
        self.head = nnx.Embed(5, 3, rngs=nnx.Rngs(1))
        self.head.embedding = self.embed.embedding


def tied_loss(model, x):
    return jnp.sum(jnp.sin(model.head.attend(model.embed(x))))


UNTYING = {
    "init": SGD.init,
    "clone": pt.clone,
    "pack": pt.pack,
    "unpack": pt.unpack,
    "map": partial(pt.map, jnp.negative),
    "in a dict": lambda model: SGD.init({"a": model.embed, "b": model.head}),
    "polyak": lambda model: pt.polyak(model, source=Tied(), tau=0.5, donate=True),
    "to_tree": lambda model: pt.Params.from_tree(model).to_tree(model),
    "place": lambda model: pt.sharding.place(model, pt.sharding.Placement(jax.devices())),
    "grad": lambda model: pt.value_and_grad(tied_loss, scope=False)(model, jnp.arange(2)),
}


@pytest.mark.parametrize("call", UNTYING)
def test_a_call_that_would_untie_a_variable_raises_and_loses_nothing(call):
    model = Tied()
    with raises(ValueError, "embedding  is also '", "nnx.split", "nnx.merge"):
        UNTYING[call](model)
    assert alive(model)


def test_one_rngs_in_two_layers_is_a_tie_and_one_array_in_two_variables_is_none():
    model = Everything()
    model.mean = nnx.BatchStat(model.w[...])
    assert_same(pt.clone(model), model)
    with raises(ValueError, "b/rngs/noise/key", "is also 'a/rngs/noise/key'"):
        pt.clone({"a": model, "b": nnx.Dict(rngs=model.rngs)})


def test_tied_weights_train_and_load_as_the_error_says(tmp_path):
    model, x, file = Tied(), jnp.arange(3), tmp_path / "both.safetensors"
    pt.save(file, model)
    with raises(ValueError, "strict=False"):
        pt.load(file, like=model)
    graph, like = nnx.split(Tied())
    state = SGD.init(pt.load(file, like=pt.map(jnp.zeros_like, like), strict=False))
    step = SGD.minimize(lambda state, x: tied_loss(nnx.merge(graph, state), x), scope=False)
    trained = nnx.merge(graph, step(state, x)[0].params)
    gradient = nnx.grad(tied_loss)(model, x)["embed"]["embedding"]
    assert trained.head.embedding is trained.embed.embedding
    assert_close(trained.head.embedding[...], model.embed.embedding[...] - 0.5 * gradient[...])


@pytest.mark.skipif(not hasattr(nnx, "with_vars"), reason="This Flax is too old to make one.")
def test_a_variable_that_is_a_reference_raises():
    model = nnx.with_vars(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), ref=True)
    with raises(TypeError, "kernel/value", "mutable references", "nnx.with_vars(model, ref=False"):
        SGD.init(model)
    assert changed(SGD, nnx.with_vars(model, ref=False, hijax=False)) == ["kernel/value"]


def test_the_fp8_collection_is_not_served():
    model = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = jax.eval_shape(model.init, KEY, jnp.ones((2, 4)))
    with raises(ValueError, "fp8", "not served", "input_amax_history"):
        jax.eval_shape(SGD.init, variables)


def test_a_stack_raises_for_python_numbers_that_it_cannot_keep():
    class Member(struct.PyTreeNode):
        w: jax.Array
        gamma: float
        size: int = struct.field(pytree_node=False, default=1)

    first = Member(jnp.zeros(2), 0.9)
    assert pt.unstack(pt.stack([first, first]))[1].gamma == 0.9
    with raises(ValueError, "gamma  tree 0 has 0.9, tree 2 has 0.99", "jnp.asarray"):
        pt.stack([first, first, first.replace(gamma=0.99)])
    config = dataclasses.make_dataclass("Config", ["rate"], frozen=True)
    for sizes in ((1, 2), np.linspace(0, 1, 2), (config(0.1), config(0.5))):
        with raises(ValueError, "static fields"):
            pt.stack([first.replace(size=size) for size in sizes])
    members = [first.replace(gamma=jnp.asarray(gamma)) for gamma in (0.5, 0.25)]
    assert pt.unstack(pt.stack(members))[1].gamma == 0.25


def test_a_stack_raises_for_functions_and_strings_that_it_cannot_keep():
    def mlp(activation):
        return eqx.nn.MLP(2, 2, 4, 1, activation=activation, key=jax.random.key(0))

    def leaky(slope):
        return functools.partial(jax.nn.leaky_relu, negative_slope=slope)

    for pair in ((jax.nn.relu, jnp.tanh), (leaky(0.1), leaky(0.2))):
        with raises(ValueError, "activation", "tree 1 has"):
            pt.stack(map(mlp, pair))
    with raises(ValueError, "act  tree 0 has 'relu', tree 1 has 'tanh'"):
        pt.stack([{"w": 1.0, "act": act} for act in ("relu", "tanh")])
    with raises(ValueError, "static fields"):
        pt.stack([nnx.Conv(1, 1, 3, padding=p, rngs=nnx.Rngs(0)) for p in ("SAME", "VALID")])
    members = [mlp(lambda x: 2 * x) for _ in range(2)]
    assert pt.unstack(pt.stack(members))[1].activation(3) == 6


def nnx_member(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.relu)


MEMBERS = {
    "nnx": nnx_member,
    "equinox": lambda seed: eqx.nn.MLP(3, 3, 3, 1, key=jax.random.key(seed)),
    "linen": lambda seed: freeze(linen.Dense(3).init(jax.random.key(seed), jnp.ones(3))),
}


@pytest.mark.parametrize("new", MEMBERS.values(), ids=MEMBERS)
def test_a_stack_of_any_frameworks_models_has_members(new):
    a, b, c = map(new, range(3))
    stack = pt.stack([a, b, c])
    assert jax.tree.structure(pt.take(stack, -1)) == jax.tree.structure(c)
    assert_same(pt.take(stack, -1), c)
    assert_same(pt.put(stack, [0, 2], b), pt.stack([b, b, b]))
    mixed = pt.copy(stack, source=pt.stack([c, c, a]), when=[True, False, True])
    assert_same(mixed, pt.stack([c, b, a]))
    assert_same(pt.copy({"q": a, "target": b}, scopes={"target": "q"}), {"q": a, "target": a})


def test_polyak_within_one_tree_leaves_the_targets_random_streams_alone():
    nets = {"q": nnx_member(0), "target": nnx_member(1)}
    found = pt.Params.from_tree(pt.polyak(nets, scopes={"target": "q"}, tau=1)["target"])
    for where, seed in ((pt.tagged("rng"), 1), (pt.tagged("trainable"), 0)):
        assert_same(found.select(where), pt.Params.from_tree(nnx_member(seed)).select(where))
