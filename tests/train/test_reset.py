import pickle
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from paramtree.sharding import Placement, fsdp
from tests.helpers import (
    AXIS_TYPES,
    addresses,
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    both_forms,
    by_path,
    compilations,
    pairwise,
    raises,
    random_tree,
)
from tests.train.runs import Plain, exact_values, gradient, run

RATE = 0.01
PLAIN = pt.Optimizer(pt.optim.adam(RATE))
AGED = pt.Optimizer(pt.optim.adam(RATE, resettable=True))
SPLIT = pt.Optimizer({"head": pt.optim.adam(RATE), "**": pt.optim.adam(RATE)})
OLD, NEW = random_tree(0), random_tree(1)
REMEDIES = ("a rule of their own", "resettable=True", "keep_count=True")
COLUMNS = np.arange(16) % 3 == 0
DORMANT = {"fc1/w": COLUMNS, "fc1/b": COLUMNS, "head/w": COLUMNS[:, None]}


def after_reset(tx, where, before=3, after=2):
    """What plain optax gives: an old run for most leaves, and a new one for those in `where`."""
    new = Plain(tx, NEW.select(where)).run(after, before)
    return Plain(tx, OLD).run(before + after) | new


@pytest.mark.slow
def test_after_5000_steps_what_starts_again_follows_a_new_adam_and_the_rest_the_old():
    frozen = pt.pack(OLD.freeze("head/b"))
    grads = [gradient(OLD, i) for i in range(8)]
    grads = {path: np.stack([g[path] for g in grads]) for path in OLD}

    def long_run(step, state):
        def body(i, state):
            return step(state, jax.tree.map(lambda g: jnp.asarray(g)[i % 8], grads))

        return jax.lax.fori_loop(0, 5000, body, state)

    old = Plain(optax.adam(RATE), OLD)
    _, old.state = long_run(lambda s, g: old._step(*s, g), (old.params, old.state))
    # Both go on from small values, so that the tolerance is small beside a step.
    state = long_run(AGED.step, AGED.init(frozen)).replace(params=frozen)
    state = AGED.init(pt.pack(OLD), carry=state)
    state = AGED.reset(state, "fc1/b", params=NEW)
    state = AGED.reset(state, "fc1/w", params=NEW, mask={"fc1/w": COLUMNS})
    new = Plain(optax.adam(RATE), NEW.set({"head/b": OLD["head/b"]}))
    young = {"fc1/b": True, "fc1/w": COLUMNS, "head/b": True, "head/w": False}
    for i in range(20):
        state, a, b = run(AGED, state, 1, i), new.run(1, i), old.run(1, i)
        assert_close(state.params, {p: np.where(young[p], a[p], b[p]) for p in OLD}, 1e-6)
    assert state.step == 5020


@pytest.mark.parametrize("form", [pt.Params, pt.pack, pt.Params.to_nested])
@pytest.mark.parametrize(
    ("opt", "tx"),
    [
        (AGED, optax.adam(RATE)),
        (SPLIT, optax.adam(RATE)),
        (pt.Optimizer(pt.optim.sgd(RATE, 0.9)), optax.sgd(RATE, 0.9)),
    ],
    ids=["resettable", "a rule of its own", "no count"],
)
def test_a_reset_layer_steps_as_under_a_new_optimizer(form, opt, tx):
    state = run(opt, opt.init(form(OLD)), 3)
    reset = opt.reset(state, "head", params=NEW)
    assert jax.tree.structure(reset) == jax.tree.structure(state)
    assert not addresses(reset) & addresses((state, NEW))
    assert_close(run(opt, reset, 2, 3).params, after_reset(tx, "head"))


@pytest.mark.parametrize(
    "tx",
    [
        optax.rmsprop(RATE, initial_scale=2.0, momentum=0.5),
        optax.adafactor(RATE, min_dim_size_to_factor=4),
        optax.sm3(RATE),
        optax.flatten(optax.adam(RATE)),
        optax.contrib.schedule_free_sgd(RATE),
        optax.partition({"a": optax.adam(RATE), "b": optax.lion(RATE)}, lambda p: labels(p)),
    ],
    ids=["initial_scale", "factored", "lists", "flattened", "a copy of the values", "partition"],
)
def test_a_whole_rule_becomes_what_init_gives_for_the_new_values(tx):
    opt = pt.Optimizer({"head": tx, "**": pt.optim.adam(RATE)})
    state = run(opt, opt.init(OLD), 2)
    reset = opt.reset(state, "head", params=NEW)
    assert_same(reset.opt_state.rules[0], tx.init(NEW.select("head")))
    assert_same(reset.opt_state.rules[1], state.opt_state.rules[1])


def labels(params):
    return jax.tree.map(lambda x: "a" if x.ndim == 2 else "b", params)


@both_forms
def test_part_of_a_rule_with_a_count_raises_and_keep_count_accepts_it(form):
    state = run(PLAIN, PLAIN.init(form(OLD)), 2)
    with raises(ValueError, "head/w", "count", *REMEDIES):
        PLAIN.reset(state, "head")
    with raises(ValueError, *REMEDIES):
        PLAIN.reset(state, mask=OLD.mask("**"))
    adam = PLAIN.reset(state, "head", keep_count=True).opt_state.rules[0][0]
    assert (adam.count, np.any(adam.mu["head/w"]), np.all(adam.nu["fc1/w"])) == (2, False, True)
    assert PLAIN.reset(state, keep_count=True).opt_state.rules[0][0].count == 2
    assert_same(PLAIN.reset(state), PLAIN.init(state.params).replace(step=state.step))


class Nested(NamedTuple):
    count: Any
    moments: Any


@pytest.mark.parametrize(
    "pack",
    [
        lambda count, m: (count, (m, m)),
        lambda count, m: Nested(count, {"m": m}),
        lambda count, m: {"count": count, "m": m},
    ],
    ids=["tuples", "nested", "dict"],
)
def test_a_count_is_seen_wherever_a_transformation_of_the_user_keeps_it(pack):
    def update(grads, state, params):
        return grads, jax.tree.map(lambda x: x + 1, state)

    tx = optax.GradientTransformation(lambda params: pack(jnp.int32(0), params), update)
    state = run(opt := pt.Optimizer(tx), opt.init(OLD), 1)
    with raises(ValueError, *REMEDIES):
        opt.reset(state, "head")
    assert_same(opt.reset(state).opt_state.rules[0], tx.init(state.params))


def test_state_that_is_not_kept_by_path_or_by_element_raises():
    opt = pt.Optimizer(optax.flatten(optax.sgd(RATE, 0.9)))
    with raises(ValueError, "head/w", "a rule of their own"):
        opt.reset(opt.init(OLD), "head", keep_count=True)
    opt = pt.Optimizer(optax.adafactor(RATE, min_dim_size_to_factor=4))
    with raises(ValueError, "v_row/fc1/w", "whole leaves"):
        opt.reset(opt.init(OLD), "fc1", mask=DORMANT, keep_count=True)


@pytest.mark.parametrize("tunable", [False, True])
def test_schedules_and_tuned_values_run_on(tunable):
    schedule = pt.optim.piecewise_constant([1], [1.0, 0.25])
    opt = pt.Optimizer(optax.apply_if_finite(pt.optim.adam(schedule, tunable=tunable), 3))
    state = run(opt, opt.init({"w": 0.0}), 2)
    state = opt.tune(state, eps=3.0) if tunable else state
    state = opt.step(opt.reset(state, params={"w": 0.0}), {"w": 1.0})
    assert state.params["w"] == pytest.approx(-0.25 / (1 + 3 * tunable), rel=1e-4)
    assert state.step == 3


def test_a_layer_that_is_named_like_a_field_is_no_special_case():
    params = pt.Params({"mu/w": 1.0, "nu": 1.0, "count": 1.0, "hyperparams": 1.0})
    state = run(AGED, AGED.init(params), 2)
    for path in params:
        ages = AGED.reset(state, path).opt_state.rules[0][0].age
        assert {p: int(age) for p, age in ages.items()} == {p: 2 * (p != path) for p in params}


@both_forms
def test_untrained_leaves_take_their_new_values_too(form):
    def tree(seed):
        leaves = {"bn/mean": seed + 0.5, "bn/n": seed, "bn/key": jax.random.key(seed), "w": 1.0}
        return pt.Params(leaves).freeze("bn")

    state = PLAIN.init(form(tree(1)))
    for mask, seed in ((None, 2), (True, 2), (jnp.bool_(False), 1)):
        assert_same(PLAIN.reset(state, "bn", params=tree(2), mask=mask).params, tree(seed))


@pytest.mark.slow
@both_forms
def test_the_residual_of_16_bit_parameters_goes_with_the_old_value(form):
    old, new = (pt.clone(tree, dtype=jnp.bfloat16) for tree in (OLD, NEW))
    state = AGED.reset(run(AGED, AGED.init(form(old)), 3), list(DORMANT), params=new, mask=DORMANT)
    a, b = Plain(optax.adam(RATE), new).run(2, 3), Plain(optax.adam(RATE), old).run(5)
    expected = {path: np.where(DORMANT.get(path, False), a[path], b[path]) for path in OLD}
    assert_close(exact_values(run(AGED, state, 2, 3)), expected)


def test_a_traced_bool_resets_in_a_scan_and_for_each_member_of_a_vmap():
    grads = jax.tree.map(lambda *g: np.stack(g), *(gradient(OLD, i) for i in range(5)))

    def train(when):
        def body(state, grads):
            state = SPLIT.reset(state, "head", params=NEW, mask=state.step == when)
            return SPLIT.step(state, grads), None

        return jax.lax.scan(body, SPLIT.init(pt.pack(OLD)), grads)[0]

    population = jax.jit(jax.vmap(train))(jnp.array([3, -1]))
    reset, undisturbed = pt.unstack(population.params)
    assert_close(reset, after_reset(optax.adam(RATE), "head"))
    assert_close(undisturbed, Plain(optax.adam(RATE), OLD).run(5))
    with raises(ValueError, "jax.vmap"):
        SPLIT.reset(population)


@pairwise(mesh=AXIS_TYPES, kind=["sharded", "packed, with the state alone sharded"])
def test_on_a_mesh_the_shardings_stay_and_nothing_compiles_after(mesh, kind):
    split = Placement(mesh, {"**": fsdp("data", min_size=100)})
    params = pt.sharding.place(OLD, split) if kind == "sharded" else pt.pack(OLD)
    state = run(AGED, AGED.init(params, placement=split), 3)
    reset = AGED.reset(state, list(DORMANT), params=NEW, mask=DORMANT)
    assert_laid_out_alike(reset, state)
    with compilations() as seen:
        after = run(AGED, reset, 2, 3)
        AGED.reset(after, list(DORMANT), params=OLD, mask=DORMANT)
    assert seen == []
    a, b = Plain(optax.adam(RATE), NEW).run(2, 3), Plain(optax.adam(RATE), OLD).run(5)
    expected = {path: np.where(DORMANT.get(path, False), a[path], b[path]) for path in OLD}
    assert_close(by_path(after.params), expected)


@both_axis_types
def test_inside_jit_the_shardings_stay_too(mesh):
    state = PLAIN.init(pt.sharding.place(OLD, Placement(mesh, {"**": fsdp("data", min_size=100)})))
    assert_laid_out_alike(jax.jit(lambda state: PLAIN.reset(state, params=NEW))(state), state)


def test_a_mask_and_new_values_in_the_models_own_type():
    old, new = (eqx.nn.Linear(2, 3, key=jax.random.key(i)) for i in range(2))
    state = AGED.reset(AGED.init(old), params=new, mask=jax.tree.map(lambda x: x > 0, old))
    assert_same(state.params, jax.tree.map(lambda a, b: np.where(a > 0, b, a), old, new))
    assert isinstance(state.params, eqx.nn.Linear)


@pytest.mark.parametrize(
    ("kw", "error", "phrases"),
    [
        ({"where": "haed"}, ValueError, ["did you mean 'head'"]),
        ({"where": pt.tagged("state")}, ValueError, ["no leaf is selected"]),
        ({"params": NEW.select("head")}, ValueError, ["fc1/w", "not in params=", "where="]),
        ({"where": "head/b", "params": {"head/b": np.ones(3)}}, ValueError, ["(3,)", "carry="]),
        ({"where": "fc1", "mask": {"fc1/w": True}}, ValueError, ["fc1/b", "not in mask="]),
        ({"where": "head/w", "mask": {"head/w": COLUMNS}}, ValueError, ["(16,)", "[:, None]"]),
        ({"where": "fc1/b", "mask": {"fc1/b": COLUMNS * 1.0}}, TypeError, ["fc1/b", "bools"]),
        ({"where": "fc1/b", "mask": COLUMNS}, ValueError, ["{path: bools}"]),
        ({"mask": "head"}, TypeError, ["where="]),
        ({"mask": np.int32(1)}, TypeError, ["one bool"]),
    ],
)
def test_bad_arguments_name_the_path_and_the_remedy(kw, error, phrases):
    with raises(error, *phrases):
        AGED.reset(AGED.init(OLD), **kw)


def test_a_pickle_of_ages_names_no_module_that_may_move():
    data = pickle.dumps(state := run(AGED, AGED.init(OLD), 1))
    assert b"optim." not in data
    assert_same(pickle.loads(data), state)


def test_the_state_of_another_optimizer_raises():
    for other in (PLAIN, SPLIT):
        with raises(ValueError, "carry=state"):
            AGED.reset(other.init(OLD))
