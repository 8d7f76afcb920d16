"""`view=`: masks, labels and objectives that were written for plain optax."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import paramtree as pt
from tests.helpers import (
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    both_forms,
    notices,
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
def test_the_tree_view_gives_the_steps_and_the_state_of_plain_optax(case, caplog):
    tree, tx = WRITTEN_FOR_OPTAX[case]
    opt = pt.Optimizer(tx, view="tree")
    state, (params, opt_state) = trained(opt, opt.init(tree)), with_optax(tx, tree)
    assert_close(state.params, params)
    assert jax.tree.structure(state.opt_state.rules[0]) == jax.tree.structure(opt_state)
    assert not notices(caplog)


@pytest.mark.parametrize("case", WRITTEN_FOR_OPTAX)
def test_left_unset_it_gives_a_notice_and_any_error_names_the_view(case, caplog):
    tree, tx = WRITTEN_FOR_OPTAX[case]
    errors = []
    for view in ("params", None):
        opt = pt.Optimizer(tx, view=view)
        try:
            eqx.filter_eval_shape(lambda tree: trained(opt, opt.init(tree), 1), tree)  # noqa: B023
        except (ValueError, TypeError, AssertionError) as error:
            errors.append("".join(error.__notes__))
    (text,) = notices(caplog)
    assert all('view="tree"' in own for own in [text, *errors])


INDIFFERENT = {
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=3),
    "chain": optax.chain(CLIP, optax.add_noise(0.1, 0.5, 0), optax.adam(0.1)),
    "by rank": decay(mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
    "selector": optax.MultiSteps(optax.chain(CLIP, pt.optim.adamw(0.1, mask="**/0")), 2),
    "for Params": decay(mask=lambda p: p.mask("**/weight")),
    "flattened": optax.apply_if_finite(optax.flatten(optax.adam(0.1)), 3),
}


@pytest.mark.parametrize("case", INDIFFERENT)
def test_a_transformation_that_acts_alike_gives_no_notice(case, caplog):
    opt = pt.Optimizer(INDIFFERENT[case], where=~pt.match("layers/1/bias"))
    for tree in (MODULE, pt.pack(MODULE)):
        eqx.filter_eval_shape(opt.init, tree)
    assert not notices(caplog)


def test_a_traced_rate_hides_no_notice_and_adds_none(caplog):
    for mask, expected in ((None, 0), (no_bias, 1)):
        start = lambda rate: pt.Optimizer(optax.adamw(rate, mask=mask)).init(NESTED)  # noqa: B023, E731
        jax.eval_shape(start, 0.1)
        assert len(notices(caplog)) == expected


@both_forms
@pytest.mark.parametrize("view", [None, "tree"])
def test_a_flat_tree_has_no_keys_for_a_mask_to_find(form, view, caplog):
    def for_paths(tree):
        return jax.tree.map_with_path(lambda path, _: not path[-1].key.endswith("/bias"), tree)

    jax.eval_shape(pt.Optimizer(decay(mask=for_paths), view=view).init, form(NESTED))
    assert not notices(caplog)
    large = {f"layer{n}": NESTED["fc"] for n in range(60 if view else 1)}
    opt = pt.Optimizer(optax.add_decayed_weights(0.1, no_bias), view=view)
    jax.eval_shape(lambda tree: opt.init(form(tree)), large)
    (text,) = notices(caplog)
    assert "p.mask(" in text


@pytest.mark.parametrize(
    "decays",
    [
        lambda path: not jax.tree_util.keystr(path).endswith(".bias"),
        lambda path: path[-1].key != "bias" and "stack" not in jax.tree_util.keystr(path),
    ],
)
def test_the_notice_on_a_packed_tree_names_the_leaves(decays, caplog):
    mask = partial(jax.tree.map_with_path, lambda path, _: decays(path))
    jax.eval_shape(pt.Optimizer(decay(mask=mask), view="tree").init, pt.pack(NESTED))
    (text,) = notices(caplog)
    assert "\n  fc/bias\n" in text
    assert "\n  fc/kernel" not in text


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


@pytest.mark.parametrize("where", ["**", "fc"])
def test_lbfgs_is_that_of_plain_optax_also_with_a_frozen_leaf(where, caplog):
    tx, frozen = optax.lbfgs(), {"gain": BOWL["gain"]} if where == "fc" else {}

    @jax.jit
    def plain(params, state):
        def objective(params):
            return bowl(params | frozen, 2.0)

        value, grad = jax.value_and_grad(objective)(params)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=objective)
        return optax.apply_updates(params, updates), state

    params = {name: x for name, x in BOWL.items() if name not in frozen}
    opt, carry = pt.Optimizer(tx, where=where, view="tree"), (params, tx.init(params))
    carry, state = jax.tree.map(lambda x: x.astype(x.dtype), carry), opt.init(BOWL)
    for _ in range(4):
        carry, (value, grad) = plain(*carry), jax.value_and_grad(bowl)(state.params, 2.0)
        extra = {"value": value, "grad": pt.Params(grad), "value_fn": bowl, "scale": 2.0}
        state = opt.step(state, grad, **extra)
    assert_close(state.params, carry[0] | frozen, 1e-4)
    assert not notices(caplog)
    jax.eval_shape(pt.Optimizer(tx, where=where).init, BOWL)
    (text,) = notices(caplog)
    assert "value_fn" in text


def test_a_line_search_on_params_gives_a_notice_only_where_a_leaf_is_left_out(caplog):
    jax.eval_shape(pt.Optimizer(optax.lbfgs()).init, pt.Params(BOWL))
    assert not notices(caplog)
    jax.eval_shape(pt.Optimizer(optax.lbfgs()).init, pt.Params(BOWL).freeze("gain"))
    assert len(notices(caplog)) == 1


@both_axis_types
def test_state_in_the_trees_own_type_follows_its_parameter(mesh, tmp_path):
    tx = partition(by_layer)
    placement = pt.sharding.Placement(mesh, {"**/kernel": pt.sharding.split(-2, "data")})
    opt = pt.Optimizer(tx, view="tree")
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
    "params": (lambda: pt.Params(NESTED), "fc"),
    "array": (lambda: jnp.ones(3), "**"),
}


@pytest.mark.parametrize("case", TREES)
def test_resets_carries_tuning_and_skipping_act_as_under_the_other_view(case, caplog):
    def build(rate):
        return optax.partition({"a": optax.sgd(rate, 0.9)}, partial(jax.tree.map, lambda _: "a"))

    (make, part), ends = TREES[case], []
    for view in ("params", "tree"):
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
    assert_close(*ends)
    assert np.any(jax.tree.leaves(ends[1][1])[0])
    assert not notices(caplog)


def test_a_state_of_the_other_tree_and_an_unknown_view_raise():
    opt = pt.Optimizer(optax.adam(0.1), view="tree")
    state = opt.init(NESTED).replace(params={"fc": NESTED["fc"]})
    with raises(ValueError, "stack/bias", "opt.init"):
        opt.step(state, NESTED)
    state = opt.init(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
    state.params.eval()
    with raises(ValueError, "model.eval()", "carry=state"):
        opt.step(state, state.params)
    assert opt.step(opt.init(state.params, carry=state), state.params).step == 1
    with raises(ValueError, '"params", "tree" or None', "'own'"):
        pt.Optimizer(optax.adam(0.1), view="own")
