"""`view=`: masks, labels and objectives that were written for plain optax."""

import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util
from flax.core import freeze
from jax.tree_util import DictKey, keystr

import paramtree as pt
from tests.helpers import (
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    both_forms,
    by_path,
    notices,
    pairwise,
    raises,
    random_tree,
)
from tests.train.frameworks import KEY, flax_nnx

SHAPES = {"fc/kernel": (8, 4), "fc/bias": (4,), "stack/kernel": (2, 4, 4), "stack/bias": (2, 4)}
NESTED = random_tree(**SHAPES).to_nested()
# Its leaves are not in path order, and some are no arrays.
MODULE = eqx.nn.Sequential(
    [eqx.nn.Linear(3, 4, key=KEY), eqx.nn.LayerNorm(4), eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout()]
)
FLAGS = {"fc": {"kernel": True, "bias": False}, "stack": False}


def no_bias(tree):
    return jax.tree.map_with_path(lambda path, _: path[-1].key != "bias", tree)


def by_layer(tree):
    return jax.tree.map_with_path(lambda path, _: "a" if path[0].key == "fc" else "b", tree)


def linear_layers(tree):
    def is_linear(x):
        return isinstance(x, eqx.nn.Linear)

    return jax.tree.map(is_linear, tree, is_leaf=is_linear)


def by_position(grads, params):
    leaves, treedef = jax.tree.flatten(grads)
    return treedef.unflatten([-(0.5**n) * x for n, x in enumerate(leaves)])


def partition(labels):
    return optax.partition({"a": optax.adam(0.1), "b": optax.sgd(0.1, 0.9)}, labels)


def muon():
    numbers = optax.contrib.MuonDimensionNumbers
    axes = {"fc": {"kernel": numbers(0, 1), "bias": None}}
    axes["stack"] = {"kernel": numbers(1, 2), "bias": None}
    return optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes)


CLIP = optax.clip_by_global_norm(1.0)
decay = partial(optax.adamw, 0.1, weight_decay=0.5)
WRITTEN_FOR_OPTAX = {
    "key path": (NESTED, decay(mask=no_bias)),
    "key path in ours": (NESTED, pt.optim.adamw(0.1, weight_decay=0.5, mask=no_bias)),
    "dict": (NESTED, decay(mask=FLAGS)),
    "flax": (NESTED, decay(mask=partial(traverse_util.path_aware_map, lambda p, _: "fc" in p))),
    "label function": (NESTED, partition(by_layer)),
    "label dict": (NESTED, partition({"fc": "a", "stack": "b"})),
    "layer type": (MODULE, decay(mask=linear_layers)),
    "position": ([jnp.ones(2)] * 11, optax.stateless(by_position)),
    "inside a cond": (NESTED, optax.apply_if_finite(optax.chain(CLIP, decay(mask=no_bias)), 3)),
    "muon": (NESTED, muon()),
}


def arrays(tree):
    return eqx.filter(tree, eqx.is_array)


def gradient(tree):
    return jax.tree.map(jnp.cos, arrays(tree))


def with_optax(tx, tree, steps=3):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(gradient(params), state, params)
        return optax.apply_updates(params, updates), state

    carry = arrays(tree), tx.init(arrays(tree))
    for _ in range(steps):
        carry = step(*carry)
    return carry


def trained(opt, state, steps=3):
    for _ in range(steps):
        state = opt.step(state, gradient(state.params))
    return state


@pytest.mark.parametrize("case", WRITTEN_FOR_OPTAX)
@pytest.mark.parametrize("view", [None, "tree"])
def test_the_tree_gives_the_steps_and_the_state_of_plain_optax(case, view):
    tree, tx = WRITTEN_FOR_OPTAX[case]
    opt = pt.Optimizer(tx, view=view)
    state, (params, opt_state) = trained(opt, opt.init(tree)), with_optax(tx, tree)
    assert_close(state.params, params)
    assert jax.tree.structure(state.opt_state.rules[0]) == jax.tree.structure(opt_state)


def stepped(opt, tree, steps=3):
    state = opt.init(tree)
    for _ in range(steps):
        state = opt.step(state, pt.map(jnp.cos, state.params, where=pt.tagged("trainable")))
    return state


STATS = {"batch_stats": {"bn": {"mean": jnp.ones(2)}}}
AROUND = {
    "packed": (pt.pack, lambda tree: tree),
    "linen": (lambda tree: {"params": tree} | STATS,) * 2,
    "frozen": (lambda tree: freeze({"params": tree} | STATS), lambda t: {"params": t} | STATS),
    "packed linen": (lambda t: pt.pack({"params": t} | STATS), lambda t: {"params": t} | STATS),
}


@pairwise(
    form=["packed", "linen", "packed linen"],
    case=[n for n in WRITTEN_FOR_OPTAX if WRITTEN_FOR_OPTAX[n][0] is NESTED],
)
def test_what_was_written_for_linens_params_sees_them_in_any_form(case, form):
    (make, around), tx = AROUND[form], WRITTEN_FOR_OPTAX[case][1]
    state, (params, _) = stepped(pt.Optimizer(tx), make(NESTED)), with_optax(tx, NESTED)
    assert_close(state.params, around(params))
    # The state has whole paths, as that of any other view.
    if "key path" in case:
        other = pt.Optimizer(decay(mask=True), view="params").init(make(NESTED))
        assert by_path(state).keys() == by_path(other).keys()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["frozen", "packed linen"])
def test_our_masks_go_by_whole_paths_in_a_chain_too(form):
    (make, around), flags = AROUND[form], no_bias(NESTED)
    expected = around(with_optax(optax.chain(CLIP, decay(mask=flags)), NESTED)[0])
    found = pt.find(make(NESTED), lambda path, _: "kernel" in path)
    for mask in ("params/*/kernel", found, flags, {"params": flags}):
        ours = pt.optim.adamw(0.1, weight_decay=0.5, mask=mask)
        for opt in (pt.Optimizer(optax.chain(CLIP, ours)), pt.Optimizer(ours, clip_norm=1.0)):
            assert_close(stepped(opt, make(NESTED)).params, expected)


def nnx_kernels(state):
    return nnx.map_state(lambda path, x: path[-1] == "kernel" and type(x) is nnx.Param, state)


@pytest.mark.parametrize("form", [nnx.clone, nnx.state, pt.pack])
@pytest.mark.parametrize("kind", ["function", "tree"])
def test_a_mask_sees_the_params_of_an_nnx_module_as_a_state(form, kind):
    model = nnx.clone(flax_nnx().tree)
    params = nnx.state(model, nnx.Param)
    tx = decay(mask=nnx_kernels if kind == "function" else nnx_kernels(params))
    state = stepped(pt.Optimizer(tx), form(model))
    nnx.update(model, with_optax(tx, params)[0])
    assert_close(state.params, model)


def name_of(path):
    return [key for key in path if isinstance(key, DictKey)][-1].key


@pytest.mark.slow
@pytest.mark.parametrize("form", [nnx.clone, pt.pack])
def test_a_mask_that_would_miss_the_names_of_nnx_variables_raises(form):
    def by(test):
        return pt.Optimizer(decay(mask=partial(jax.tree.map_with_path, lambda p, _: test(p))))

    model = form(flax_nnx().tree)
    for test in (lambda p: "kernel" in str(p[-1]), lambda p: keystr(p).endswith("['kernel']")):
        with raises(ValueError, "last key", "path[-2].key"):
            by(test).init(model)
    expected = stepped(pt.Optimizer(pt.optim.adamw(0.1, weight_decay=0.5, mask="**/kernel")), model)
    for test in (
        lambda p: p[-2].key == "kernel",
        lambda p: "kernel" in keystr(p),
        lambda p: keystr(p).endswith("['kernel'].value"),
        lambda p: name_of(p) == "kernel",
    ):
        assert_close(stepped(by(test), model).params, expected.params)


@pytest.mark.parametrize("form", [lambda tree: tree, pt.pack])
def test_models_in_a_dict_are_each_seen_as_on_their_own(form):
    def not_bias(tree):
        return jax.tree.map_with_path(lambda path, _: DictKey("bias") not in path, tree)

    model, tx = flax_nnx().tree, decay(mask=not_bias)
    state = stepped(pt.Optimizer(tx), {"actor": form(model), "critic": form(NESTED)})
    expected, _ = with_optax(tx, {"actor": nnx.state(model, nnx.Param), "critic": NESTED})
    assert_close(pt.Params.from_tree(state.params).select(pt.tagged("trainable")), expected)


UNKNOWN_TO_A_PACKED = {
    "equinox": MODULE,
    "in a list": [NESTED],
    "haiku": {"mlp/linear": NESTED["fc"]},
    "a class of its own": nnx.Dict(a=nnx.LoRAParam(jnp.ones(2))),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", UNKNOWN_TO_A_PACKED)
def test_a_mask_raises_where_a_packed_cannot_stand_for_its_tree(case):
    packed = pt.pack(UNKNOWN_TO_A_PACKED[case])
    for tx in (decay(mask=no_bias), decay(mask=FLAGS), pt.optim.adamw(0.1, mask=no_bias)):
        for tree in (packed, {"model": packed}, pickle.loads(pickle.dumps(packed))):
            with raises(ValueError, "selectors", "mask='**/weight'", 'view="params"'):
                pt.Optimizer(tx).init(tree)
    expected = with_optax(optax.lamb(0.1), pt.unpack(packed))[0]
    assert_close(stepped(pt.Optimizer(optax.lamb(0.1)), packed).params, expected)
    assert (
        stepped(pt.Optimizer(decay(mask=lambda p: p.mask("**")), view="params"), packed).step == 3
    )


def test_packs_of_one_kind_of_tree_have_one_structure():
    def structure(tree):
        return jax.tree.structure(pt.pack(tree))

    first, other = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    assert structure(first) == structure(other) == structure(nnx.state(first))
    assert structure(NESTED) == structure(freeze(NESTED)) == structure(pt.pack(NESTED))
    assert structure(dict(pt.Params(NESTED))) == structure(pt.unpack(pt.pack(NESTED)))
    assert structure(NESTED) != structure(pt.Params(NESTED))
    packed = pt.pack(NESTED)
    grads = pt.value_and_grad(lambda p: p["fc/bias"].sum(), scope=False)(packed)[1]
    exported = jax.export.export(jax.jit(lambda tree: tree))(packed)
    for tree in (grads, jax.export.deserialize(exported.serialize()).call(packed)):
        assert jax.tree.structure(tree) == jax.tree.structure(packed)


@both_forms
def test_params_are_seen_with_whole_paths_and_so_is_any_tree_on_request(form):
    def by_whole_path(tree):
        return jax.tree.map_with_path(lambda path, _: not path[0].key.endswith("/bias"), tree)

    tx, (expected, _) = decay(mask=by_whole_path), with_optax(decay(mask=no_bias), NESTED)
    assert_close(stepped(pt.Optimizer(tx), form(pt.Params(NESTED))).params, expected)
    assert_close(stepped(pt.Optimizer(tx, view="params"), NESTED).params, expected)
    with pytest.raises(AttributeError) as caught:
        pt.Optimizer(decay(mask=lambda p: p.mask("**/kernel"))).init(NESTED)
    assert 'view="params"' in "".join(caught.value.__notes__)


def test_a_bare_array_is_seen_as_one_and_its_state_has_its_path():
    x, tx = jnp.ones((2, 2)), decay(mask=lambda x: x.ndim > 1)
    assert_close(stepped(pt.Optimizer(tx), x).params, with_optax(tx, x)[0])
    assert "opt_state/rules/0/0/mu/value" in by_path(pt.Optimizer(decay()).init(x))


@pytest.mark.parametrize("tree", [NESTED, MODULE, flax_nnx().tree, {"params": NESTED} | STATS])
@pytest.mark.parametrize("tx", [decay(), optax.flatten(decay())], ids=["by path", "by position"])
def test_a_state_from_params_goes_on_in_the_nodes_that_it_has(tree, tx):
    before, opt = pt.Optimizer(tx, view="params"), pt.Optimizer(tx)
    state = stepped(before, tree, 1)
    grads = pt.map(jnp.cos, state.params)
    new, expected = opt.step(state, grads), before.step(state, grads)
    assert jax.tree.structure(new) == jax.tree.structure(expected)
    assert_close(new, expected)
    assert_close(stepped(opt, tree, 1), state)


def test_a_mask_raises_beside_state_that_depends_on_the_order_of_the_leaves():
    tx = optax.chain(optax.flatten(optax.adam(0.1)), optax.add_decayed_weights(0.1, linear_layers))
    with raises(ValueError, "optax.flatten", 'view="tree"', 'view="params"'):
        pt.Optimizer(tx).init(MODULE)


@pytest.mark.slow
def test_our_adam_and_that_of_optax_take_each_others_state():
    ours, theirs = pt.Optimizer(pt.optim.adam(0.1)), pt.Optimizer(optax.adam(0.1))
    for tree in (NESTED, pt.pack(NESTED)):
        for first, second in ((ours, theirs), (theirs, ours)):
            state = stepped(first, tree, 1)
            assert_close(second.step(state, NESTED), first.step(state, NESTED))


@pytest.mark.parametrize("form", [dict, pt.Params, pt.pack])
def test_a_rule_sees_masked_nodes_where_optax_partition_has_them(form):
    seen = []
    spy = optax.stateless(lambda grads, params: seen.append((grads, params)) or grads)
    tree = form(NESTED | {"n": jnp.int32(0)})
    opt = pt.Optimizer({"fc": spy, "stack/bias": None, "**": pt.optim.sgd(1.0)}, view="tree")
    opt.step(opt.init(tree), NESTED)
    masked = optax.MaskedNode()
    expected = {"fc": NESTED["fc"], "n": masked, "stack": {"bias": masked, "kernel": masked}}
    for own in seen[-1]:
        own = own if form is dict else own.to_nested()
        assert jax.tree.structure(own) == jax.tree.structure(expected)


def bowl(tree, scale):
    return scale * jnp.sum((tree["fc"]["w"] * tree["gain"] - 1) ** 4) + (tree["fc"]["b"] - 2) ** 2


BOWL = {"fc": {"w": jnp.array([0.1, -0.4]), "b": jnp.float32(0)}, "gain": jnp.array([1.0, 3.0])}


@pytest.mark.slow
@pytest.mark.parametrize(("where", "view"), [("**", "tree"), ("fc", "tree"), ("fc", None)])
def test_lbfgs_is_that_of_plain_optax_also_with_a_frozen_leaf(where, view):
    tx, frozen = optax.lbfgs(), {"gain": BOWL["gain"]} if where == "fc" else {}

    @jax.jit
    def plain(params, state):
        def objective(params):
            return bowl(params | frozen, 2.0)

        value, grad = jax.value_and_grad(objective)(params)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=objective)
        return optax.apply_updates(params, updates), state

    params = {name: x for name, x in BOWL.items() if name not in frozen}
    opt, carry = pt.Optimizer(tx, where=where, view=view), (params, tx.init(params))
    carry, state = jax.tree.map(lambda x: x.astype(x.dtype), carry), opt.init(BOWL)
    for _ in range(4):
        carry, (value, grad) = plain(*carry), jax.value_and_grad(bowl)(state.params, 2.0)
        extra = {"value": value, "grad": pt.Params(grad), "value_fn": bowl, "scale": 2.0}
        state = opt.step(state, grad, **extra)
    assert_close(state.params, carry[0] | frozen, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["linen", "packed linen"])
def test_the_objective_of_a_line_search_gets_what_plain_optax_would(form):
    def objective(params):
        assert params.keys() == BOWL.keys()
        return bowl(params, 2.0)

    opt, (value, grad) = pt.Optimizer(optax.lbfgs()), jax.value_and_grad(objective)(BOWL)
    ends = [
        opt.step(opt.init(tree), grads, value=value, grad=grads, value_fn=objective).params
        for tree, grads in [(BOWL, grad), (AROUND[form][0](BOWL), {"params": grad})]
    ]
    assert_close(ends[1], AROUND[form][1](ends[0]))
    assert objective(ends[0]) < value


@pytest.mark.slow
@both_axis_types
@pytest.mark.parametrize("view", [None, "tree"])
def test_state_in_the_trees_own_type_follows_its_parameter(mesh, view, tmp_path):
    tx = partition(by_layer)
    placement = pt.sharding.Placement(mesh, {"**/kernel": pt.sharding.split(-2, "data")})
    opt = pt.Optimizer(tx, view=view)
    placed, whole = (pt.sharding.place(NESTED, p) for p in (placement, pt.sharding.Placement(mesh)))
    apart = opt.init(whole, placement=placement)
    for state in (opt.init(placed), pt.sharding.place(opt.init(NESTED), placement), apart):
        for name, layer in (("mu", "fc"), ("trace", "stack")):
            assert_laid_out_alike(optax.tree.get(state.opt_state, name)[layer], placed[layer])
    state = opt.reset(trained(opt, apart), "**", mask=False)
    assert_laid_out_alike(state, apart)
    assert_close(state.params, with_optax(tx, NESTED)[0])
    pt.save(tmp_path / "run.safetensors", state)
    assert_same(pt.load(tmp_path / "run.safetensors", like=apart), state)


TREES = {
    "module": (lambda: MODULE, "layers/0"),
    "nnx": (lambda: nnx.state(flax_nnx().tree, nnx.Param), "layers/0"),
    "tuple": (lambda: tuple(NESTED["fc"].values()), "0"),
    "labels for keys": (lambda: {"a": jnp.ones(2), "b": jnp.zeros(3)}, "a"),
    "linen": (lambda: {"params": NESTED} | STATS, "params/fc"),
    "params": (lambda: pt.Params(NESTED), "fc"),
    "array": (lambda: jnp.ones(3), "**"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", TREES)
def test_resets_carries_tuning_and_skipping_act_as_under_the_other_view(case, caplog):
    def build(rate):
        return optax.partition({"a": optax.sgd(rate, 0.9)}, partial(jax.tree.map, lambda _: "a"))

    (make, part), ends = TREES[case], []
    for view in ("params", "tree", None):
        tx = optax.inject_hyperparams(build)(rate=0.1)
        opt = pt.Optimizer(tx, view=view, skip_nonfinite=True)
        state = opt.tune(trained(opt, opt.init(make()), 1), rate=0.5)
        assert opt.hyperparams(state) == {"rate": 0.5}
        state = trained(opt, opt.reset(state, part), 1)
        carried = pt.Optimizer(pt.optim.sgd(0.1, 0.9)).init(state.params, carry=state)
        ends.append((state.params, carried.opt_state))
        # The parameters would stay finite, but not their second moments.
        adam = pt.Optimizer(optax.adam(0.1), view=view, skip_nonfinite=True)
        first = adam.init(make())
        huge = jax.tree.map(lambda x: x + 1e30, arrays(make()))
        assert_same(adam.step(first, huge).opt_state, first.opt_state)
    assert_close(*ends[:2])
    assert_close(*ends[1:])
    assert np.any(jax.tree.leaves(ends[1][1])[0])
    (text,) = set(notices(caplog))
    assert text.split()[3:7] == ["Dropped:", "opt_state/rules/0/hyperparams/rate", "was", "0.5,"]


def test_a_state_of_the_other_tree_and_an_unknown_view_raise():
    opt = pt.Optimizer(optax.adam(0.1), view="tree")
    state = opt.init(NESTED).replace(params={"fc": NESTED["fc"]})
    with raises(ValueError, "stack/bias", "opt.init"):
        opt.step(state, NESTED)
    with raises(ValueError, '"params", "tree" or None', "'own'"):
        pt.Optimizer(optax.adam(0.1), view="own")


@pytest.mark.parametrize("view", [None, "tree"])
def test_eval_between_steps_does_no_harm(view):
    opt = pt.Optimizer(optax.adam(0.1), view=view)
    state = stepped(opt, nnx.BatchNorm(2, rngs=nnx.Rngs(0)), 1)
    expected = opt.step(state, state.params)
    state.params.eval()
    assert_same(opt.step(state, state.params), expected)
