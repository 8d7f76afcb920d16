import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from paramtree.sharding import Placement, fsdp
from tests.helpers import (
    ROOT,
    addresses,
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    both_forms,
    compilations,
    notices,
    raises,
    random_tree,
)
from tests.train.runs import Plain, exact_values, run

ADAM, AGED, MOMENTUM = (
    pt.optim.adam(0.1),
    pt.optim.adam(0.1, resettable=True),
    pt.optim.sgd(0.1, 0.9),
)
TREE = random_tree()
GROWN = pt.merge(TREE, {"extra/w": np.ones(3)})
REMEDIES = ("a rule of their own", "resettable=True", "keep_count=True")
ONE = {"w": 1.0}


@pytest.fixture(params=["in memory", "from a file"])
def kept(request, tmp_path):
    """A state as `carry=` gets it."""

    def through_file(state):
        pt.save(tmp_path / "run.safetensors", state)
        return pt.load(tmp_path / "run.safetensors")

    return through_file if request.param == "from a file" else lambda state: state


def trained(rules, params=TREE, steps=3):
    opt = pt.Optimizer(rules)
    return run(opt, opt.init(params), steps)


def two_ages():
    """A state whose rules have taken 3 steps and 1."""
    opt = pt.Optimizer({"head": ADAM, "**": ADAM})
    return run(opt, opt.reset(run(opt, opt.init(TREE), 2), "fc1"), 1, 2)


def test_rules_that_swap_places_lose_nothing_and_give_no_notice(kept, caplog):
    old = trained({"head": ADAM, "fc1": MOMENTUM})
    opt = pt.Optimizer({"fc1": optax.chain(optax.clip(99), MOMENTUM), "head": ADAM})
    carry = kept(old)
    state = opt.init(pt.pack(old.params), carry=carry)
    assert not addresses(state) & addresses(carry)
    expected = Plain(optax.sgd(0.1, 0.9), TREE.select("fc1")).run(5)
    expected |= Plain(optax.adam(0.1), TREE.select("head")).run(5)
    assert_close(run(opt, state, 2, 3).params, expected)
    assert (state.step, notices(caplog)) == (3, [])


def test_one_notice_lists_what_started_afresh_and_what_was_dropped(kept, caplog):
    params = pt.merge(GROWN.drop(["fc1/b", "head/b"]), {"head/b": np.ones(2)})
    pt.Optimizer({"head/w": MOMENTUM, "**": AGED}).init(params, carry=kept(trained(ADAM)))
    (text,) = notices(caplog)
    afresh, dropped = (" ".join(part.split()) for part in text.split("Dropped"))
    for row in ("extra/w is new", "head/b was float32[8]", "head/w has no such trace"):
        assert row in afresh
    assert dropped == ": fc1/b mu, nu head/b mu, nu head/w mu, nu"
    assert "fc1/w" not in text


@pytest.mark.slow
def test_a_new_leaf_under_an_old_count_raises_and_each_remedy_works(kept):
    old = trained(ADAM)
    params, carry = pt.merge(old.params, GROWN.select("extra")), kept(old)
    with raises(ValueError, "extra/w", "is new", *REMEDIES):
        pt.Optimizer(ADAM).init(params, carry=carry)
    expected = Plain(optax.adam(0.1), GROWN.select("extra")).run(2, 3)
    expected |= Plain(optax.adam(0.1), TREE).run(5)
    for opt in map(pt.Optimizer, ({"extra": ADAM, "**": ADAM}, AGED)):
        assert_close(run(opt, opt.init(params, carry=carry), 2, 3).params, expected)
    state = pt.Optimizer(ADAM).init(params, carry=carry, keep_count=True)
    assert state.opt_state.rules[0][0].count == 3


@pytest.mark.slow
def test_joining_needs_equal_counts_or_ages(kept):
    carry = kept(two_ages())
    with raises(ValueError, "count", "1, 3", *REMEDIES):
        pt.Optimizer(ADAM).init(TREE, carry=carry)
    assert pt.Optimizer(ADAM).init(TREE, carry=carry, keep_count=True).opt_state[0][0][0].count == 3
    aged = pt.Optimizer(AGED).init(TREE, carry=carry)
    ages = aged.opt_state.rules[0][0].age
    assert (np.unique(ages["fc1/w"]), np.unique(ages["head/w"])) == (1, 3)
    with raises(ValueError, "1, 3", *REMEDIES):
        pt.Optimizer(ADAM).init(TREE, carry=kept(aged))
    back = pt.Optimizer({"head": ADAM, "**": ADAM}).init(TREE, carry=kept(aged))
    assert_same(back.opt_state, two_ages().opt_state)


def test_inside_jit_and_vmap_rules_split_but_do_not_join():
    old, opt = trained(ADAM), pt.Optimizer({"head": AGED, "**": ADAM})
    carry = jax.jit(jax.vmap(lambda old: opt.init(old.params, carry=old)))
    assert_same(pt.unstack(carry(pt.stack([old, old])))[1], opt.init(old.params, carry=old))
    with raises(ValueError, "cannot be compared", "keep_count=True"):
        jax.jit(lambda old: pt.Optimizer(ADAM).init(TREE, carry=old))(two_ages())
    with raises(ValueError, "jax.vmap"):
        opt.init(TREE, carry=pt.stack([old, old]))


TRACES = {
    "plain": MOMENTUM,
    "with the rate": pt.optim.sgd(0.1, 0.9, lr_in_velocity=True),
    "rmsprop": pt.optim.rmsprop(0.1, momentum=0.9),
}


@pytest.mark.parametrize("source", TRACES)
def test_a_trace_carries_only_between_the_same_kind(kept, source):
    carry = kept(trained(TRACES[source], ONE, 1))
    for name, tx in TRACES.items():
        for own in (tx, optax.chain(optax.clip(9), tx)):
            state = pt.Optimizer(own).init(ONE, carry=carry)
            assert bool(optax.tree.get(state.opt_state, "trace")["w"]) == (name == source)


def test_a_trace_in_a_nested_chain():
    for target, is_carried in (
        (optax.chain(optax.scale(-0.1), optax.chain(optax.trace(0.9))), False),
        (optax.chain(optax.scale_by_rms(), MOMENTUM), False),
        (optax.MultiSteps(optax.chain(optax.zero_nans(), MOMENTUM), 2), True),
    ):
        state = pt.Optimizer(target).init(ONE, carry=trained(MOMENTUM, ONE, 1))
        assert bool(optax.tree.get(state.opt_state, "trace")["w"]) == is_carried


def test_a_trace_of_unknown_kind_raises_and_the_remedy_works(kept):
    clip, trace, rate = optax.clip(9), optax.trace(0.9), optax.scale(-0.1)
    middle = optax.chain(clip, trace, rate)
    for unknown in (middle, optax.named_chain(("rate", rate), ("sum", trace))):
        with raises(ValueError, "in this optimizer", "Nest it"):
            pt.Optimizer(unknown).init(ONE, carry=kept(trained(MOMENTUM, ONE, 1)))
    old = trained(middle, ONE, 1)
    with raises(ValueError, "in carry", "jax.tree.unflatten"):
        pt.Optimizer(TRACES["with the rate"]).init(ONE, carry=kept(old))
    nested = pt.Optimizer(optax.chain(clip, MOMENTUM))
    moved = jax.tree.unflatten(jax.tree.structure(nested.init(old.params)), jax.tree.leaves(old))
    state = run(nested, nested.init(old.params, carry=kept(moved)), 1, 1)
    assert_close(state.params, Plain(middle, ONE).run(2))


def test_paths_alone_do_not_show_where_a_chain_ends():
    old, opt = trained(TRACES["rmsprop"], ONE, 1), pt.Optimizer(TRACES["rmsprop"])
    with raises(ValueError, "like="):
        opt.init(old.params, carry=pt.Params.from_tree(old))
    bare = pt.TrainState(old.params, old.opt_state.rules[0], old.step)
    assert_same(opt.init(old.params, carry=bare), old)


def test_fields_carry_together_or_not_at_all(kept):
    for a, b in ((pt.optim.rmsprop(0.1), ADAM), (ADAM, optax.lion(0.1)), (ADAM, optax.novograd(1))):
        params = {"w": np.ones(2)}
        state = (opt := pt.Optimizer(b)).init(params, carry=kept(trained(a, params, 1)))
        assert_same(state.opt_state, opt.init(params).opt_state)


def test_repeated_names_pair_in_order_or_raise(kept):
    twice = optax.chain(optax.ema(0.5), optax.ema(0.9))
    old = trained(twice, ONE, 2)
    state = pt.Optimizer(optax.chain(optax.clip(9), twice)).init(ONE, carry=kept(old))
    assert_same(state.opt_state.rules[0][1], old.opt_state.rules[0])
    with raises(ValueError, "'w' has 2 of ema"):
        pt.Optimizer(optax.ema(0.5)).init(ONE, carry=kept(old))


@pytest.mark.parametrize(
    "tx",
    [
        optax.adafactor(0.1, min_dim_size_to_factor=4),
        optax.sm3(0.1),
        optax.MultiSteps(optax.adam(lambda step: 0.1), 2),
        optax.partition({"a": ADAM, "b": MOMENTUM}, lambda p: jax.tree.map(label, p)),
        optax.named_chain(("clip", optax.clip(9)), ("mu", optax.scale_by_adam())),
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.apply_if_finite(MOMENTUM, 2)),
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.scale(-0.1)),
        optax.GradientTransformation(lambda p: p, lambda g, state, p: (g, g)),
    ],
    ids=["factored", "lists", "accumulating", "partition", "named", "scalars", "noise", "bare"],
)
def test_other_transformations_carry_into_themselves_bit_for_bit(kept, caplog, tx):
    old = trained(tx, TREE.select("head"))
    assert_same(pt.Optimizer(tx).init(old.params, carry=kept(old)), old)
    assert notices(caplog) == []


def label(x):
    return "a" if x.ndim == 2 else "b"


def test_state_that_is_not_kept_by_path_carries_only_to_the_same_leaves(kept, caplog):
    tx, twins = optax.flatten(optax.adam(0.1)), {"a": np.ones(2), "b": np.ones(2)}
    old = trained({"a": tx, "b": None}, twins)
    assert_same(pt.Optimizer({"a": tx, "b": None}).init(old.params, carry=kept(old)), old)
    assert notices(caplog) == []
    opt = pt.Optimizer({"b": tx, "a": None})
    assert_same(opt.init(twins, carry=kept(old)).opt_state, opt.init(twins).opt_state)
    assert "is not kept by the paths" in notices(caplog)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "paths",
    [
        ["mu/w", "nu/w", "w", "count"],
        ["trace/w", "w"],
        ["0", "1", "2"],
        ["b1", "b2", "eps", "eps_root", "learning_rate"],
        ["hyperparams/w", "inner_state/w", "age", "step", "params/w"],
    ],
    ids=lambda paths: paths[0],
)
def test_parameters_that_are_named_like_the_state(kept, caplog, paths):
    params = pt.Params(dict.fromkeys(paths, 1.0))
    for tx in (pt.optim.sgd(lambda i: 0.1, 0.9), pt.optim.adam(0.1, resettable=True, tunable=True)):
        for rules in (tx, {paths[-1]: tx, "**": tx}):
            old = trained(rules, params, 1)
            assert_same(pt.Optimizer(rules).init(old.params, carry=kept(old)), old)
    assert notices(caplog) == []


@pytest.mark.slow
def test_where_schedules_go_on(kept):
    def rate(step):
        return 1.0 + step

    def rules(**more):
        return pt.Optimizer({"a": pt.optim.adam(rate), "b": pt.optim.sgd(rate), **more})

    first = trained({"a": ADAM, "b": pt.optim.sgd(0.1)}, {"a": 0.0, "b": 0.0}, 3)
    params = dict.fromkeys("abcde", 0.0)
    opt = rules(c=pt.optim.adam(rate), d=pt.optim.sgd(rate), e=pt.optim.adam(0.1))
    state = run(opt, opt.init(params, carry=kept(first)), 2)
    rates = [opt.hyperparams(state, path)["learning_rate"] for path in "abcd"]
    assert rates == [6, 6, 3, 3]
    tunable = pt.optim.adam(rate, resettable=True, tunable=True)
    opt = rules(c=tunable, d=pt.optim.sgd(rate), e=pt.optim.adam(rate))
    after = opt.init(params, carry=kept(state))
    assert [opt.hyperparams(after, path)["learning_rate"] for path in "cde"] == [3, 3, 3]
    joined = pt.Optimizer({("a", "c"): tunable, "**": None})
    with raises(ValueError, "5, 2", "keep_count=True"):
        joined.init(params, carry=kept(state))
    after = joined.init(params, carry=kept(state), keep_count=True)
    assert joined.hyperparams(after)["learning_rate"] == 6


@pytest.mark.parametrize(
    ("before", "rate"),
    [
        (pt.optim.sgd(0.1), 3),
        ({"a": ADAM, "b": ADAM}, 3),
        ({"a": None, "b": pt.optim.sgd(0.1)}, 0),
    ],
    ids=["trained without state", "trained with other state", "frozen"],
)
def test_a_schedule_over_new_moments_restarts_only_for_new_leaves(kept, caplog, before, rate):
    old = trained(before, pt.Params(dict.fromkeys("abc", 0.0)).freeze("c"))
    opt = pt.Optimizer(pt.optim.sgd(lambda step: 1.0 * step, 0.9), where="**" if rate else "a")
    assert opt.hyperparams(opt.init(old.params, carry=kept(old)))["learning_rate"] == rate
    assert ("is a schedule, and starts at 0" in notices(caplog)[0]) == (rate == 0)


def test_a_schedule_goes_on_from_its_own_count_in_any_rule(kept):
    def rate(step):
        return 1.0 * step

    sgd, params = pt.optim.sgd(rate), {"a": 0.0, "b": 0.0}
    opt = pt.Optimizer({"a": sgd, "b": sgd})
    old = run(opt, opt.init(params, carry=trained(sgd, {"a": 0.0}, 3)), 1)
    for tx in (sgd, pt.optim.adam(rate)):
        swapped = pt.Optimizer({"b": tx, "a": tx})
        state = swapped.init(params, carry=kept(old))
        assert [swapped.hyperparams(state, path)["learning_rate"] for path in "ab"] == [4, 1]


def test_the_notice_lists_the_tuned_values_that_are_dropped(kept, caplog):
    opt = pt.Optimizer(pt.optim.adamw(lambda step: 0.5**step, tunable=True))
    old = run(opt, opt.init(ONE), 2)
    opt.init(ONE, carry=kept(old))
    assert notices(caplog) == []
    opt.init(ONE, carry=kept(opt.tune(old, b1=0.5)))
    assert notices(caplog)[0].splitlines()[2:] == [
        "  opt_state/rules/0/hyperparams/b1  was 0.5, which opt.tune can set again"
    ]


@pytest.mark.slow
def test_the_hyperparameters_are_those_of_the_new_optimizer(kept):
    tx = optax.inject_hyperparams(pt.optim.adam)(0.5, resettable=True)
    opt = pt.Optimizer({"head": tx, "**": tx})
    old = opt.init(TREE, carry=trained({"head": ADAM, "**": None}))
    carry = kept(opt.tune(old, learning_rate=0.25))
    for own in (
        opt,
        pt.Optimizer(tx),
        pt.Optimizer(pt.optim.adam(0.5, resettable=True, tunable=True)),
    ):
        assert own.hyperparams(own.init(TREE, carry=carry))["learning_rate"] == 0.5


def test_so_are_those_that_optax_keeps_beside_the_moments(kept):
    old = trained(optax.contrib.muon(0.1), TREE.select("head"), 1)
    opt = pt.Optimizer(optax.contrib.muon(0.1, ns_coeffs=(3.0, -4.0, 2.0)))
    found, before = (
        s.opt_state.rules[0].inner_states["muon"].inner_state[0]
        for s in (opt.init(old.params, carry=kept(old)), old)
    )
    assert_same(found, before._replace(ns_coeffs=np.float32([3, -4, 2])))


@pytest.mark.slow
@both_forms
def test_a_residual_carries_with_the_value_that_it_belongs_to(kept, form):
    narrow = pt.clone(TREE, dtype=jnp.bfloat16)
    old, opt = trained(ADAM, form(narrow)), pt.Optimizer(ADAM)
    state = opt.init(old.params, carry=kept(old))
    assert_close(exact_values(run(opt, state, 2, 3)), Plain(optax.adam(0.1), narrow).run(5))
    state = opt.init(old.params.set({"fc1/w": np.full((8, 16), 100.0)}), carry=kept(old))
    assert np.all(exact_values(state)["fc1/w"] == 100)
    wide = opt.init(pt.clone(old.params, dtype=jnp.float32), carry=kept(old))
    assert_same(wide.opt_state, old.opt_state._replace(residual=None))


@both_forms
def test_a_copy_of_the_parameters_does_not_pull_new_values_back(kept, form):
    tx = optax.contrib.schedule_free_sgd(0.1)
    old, opt = trained(tx, form(TREE)), pt.Optimizer(tx)
    new = old.params.set({"fc1/w": old.params["fc1/w"].at[0].set(100.0)})
    state = opt.init(new, carry=kept(old))
    before, after = (pt.Params.from_tree(s.opt_state.rules[0].z) for s in (old, state))
    assert not np.allclose(before["fc1/w"][1:], old.params["fc1/w"][1:])
    assert_same(after, before.set({"fc1/w": before["fc1/w"].at[0].set(100.0)}))
    for _ in range(5):
        state = opt.step(state, pt.map(jnp.zeros_like, TREE))
    assert_close(state.params["fc1/w"][0], np.full(16, 100.0))


def test_a_copy_that_goes_by_position_does_not_pull_new_values_back(kept):
    opt = pt.Optimizer(optax.flatten(optax.contrib.schedule_free_sgd(0.1)))
    old = run(opt, opt.init(TREE), 3)
    state = opt.init(old.params.set({"fc1/w": np.full((8, 16), 100.0)}), carry=kept(old))
    for _ in range(5):
        state = opt.step(state, pt.map(jnp.zeros_like, TREE))
    assert_close(state.params["fc1/w"], np.full((8, 16), 100.0))


def test_a_cast_of_the_parameters_keeps_their_copy(kept):
    tx = optax.contrib.schedule_free_sgd(0.1)
    old = trained(tx, TREE)
    state = pt.Optimizer(tx).init(pt.clone(old.params, dtype=jnp.bfloat16), carry=kept(old))
    assert_same(state.opt_state.rules[0].z, old.opt_state.rules[0].z)


@pytest.mark.slow
@both_axis_types
def test_from_one_mesh_to_another_and_back_to_one_device(mesh):
    two = Placement(jax.sharding.Mesh(jax.devices()[2:4], "data"), {"**": fsdp(min_size=0)})
    narrow = pt.clone(TREE, dtype=jnp.bfloat16)
    old = trained({"head": ADAM, "**": ADAM}, pt.sharding.place(narrow, two))
    opt, placement = pt.Optimizer(AGED), Placement(mesh, {"**": fsdp("data", min_size=100)})
    params = pt.sharding.place(old.params, placement)
    state = opt.init(params, carry=old)
    run(opt, first := opt.init(params), 1)
    assert_laid_out_alike(state, first)
    with compilations() as seen:
        state = run(opt, state, 1, 3)
    assert seen == []
    opt = pt.Optimizer(ADAM)
    state = opt.init(jax.device_get(state.params), carry=state)
    assert len(state.step.devices()) == 1
    assert_close(exact_values(run(opt, state, 1, 4)), Plain(optax.adam(0.1), narrow).run(5))


@pytest.mark.parametrize("name", ["training.safetensors", "training"])
def test_a_file_of_format_1(name, caplog):
    saved = pt.load(ROOT / "tests" / "data" / "format1" / name)
    opt = pt.Optimizer({"b": pt.optim.sgd(0.25, 0.5), "a": AGED})
    params = saved.scope("state/params")
    with raises(ValueError, ".scope('state')"):
        opt.init(params, carry=saved)
    assert_same(opt.init(params, carry=saved.scope("state")), opt.init(params))
    assert notices(caplog) == []


def test_one_bare_array_and_a_bare_opt_state(kept):
    old, opt = trained(ADAM, jnp.ones(2)), pt.Optimizer(ADAM)
    assert_same(opt.init(old.params, carry=kept(old)), old)
    with raises(TypeError, "pt.TrainState(params, opt_state, step)"):
        opt.init(old.params, carry=old.opt_state)
    assert_same(opt.init(old.params, carry=kept(pt.TrainState(old.params, old.opt_state, 3))), old)
    with raises(ValueError, "no saved TrainState"):
        opt.init(TREE, carry=TREE)


def test_a_load_that_would_lose_moments_names_carry(tmp_path, caplog):
    pt.save(file := tmp_path / "run.safetensors", trained({"head": MOMENTUM, "fc1": MOMENTUM}))
    like = pt.Optimizer({"fc1": MOMENTUM, "head": MOMENTUM}).init(TREE)
    with raises(ValueError, "carry=saved"):
        pt.load(file, like)
    pt.load(file, like, strict=False)
    assert "carry=saved" in notices(caplog)[0]
    pt.save(file, trained(ADAM))
    with raises(ValueError, "mu/extra/w", "carry=saved"):
        pt.load(file, pt.Optimizer(ADAM).init(GROWN), strict=False)
