"""`minimize(sparse=)` with each optimizer, each option of the step and each form of tree."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from paramtree._base.rows import Rows
from paramtree._train.sparse import distinct
from tests.helpers import assert_close, assert_same, compilations, pairwise, raises, reference
from tests.sparse.dense import (
    KEY,
    TABLES,
    USERS,
    WIDTH,
    WORDS,
    assert_dense_on_rows,
    batches,
    compiled,
    first_params,
    looked_up,
    loss,
)

pytestmark = pytest.mark.core

ADAM = pt.optim.adam(0.05, eps=1e-4)


@pytest.fixture(scope="module")
def params():
    return first_params()


def squares(table, batch):
    ids, targets = batch
    return jnp.mean((table["w"][ids] - targets) ** 2)


@pytest.mark.parametrize(
    ("name", "tx"),
    [
        ("SparseAdam", pt.optim.adam(0.1, eps=1e-30)),
        ("Adagrad", pt.optim.elementwise(optax.adagrad(0.1, 0.1, eps=1e-30))),
    ],
)
def test_twenty_steps_are_pytorchs(name, tx):
    recorded = reference("pytorch_sparse")
    opt = pt.Optimizer(tx)
    step = opt.minimize(squares, scope=False, sparse="w", donate=True)
    state, tables = opt.init({"w": np.float32(recorded["first"])}), []
    for batch in zip(np.int32(recorded["ids"]), np.float32(recorded["targets"]), strict=True):
        state, _ = step(state, batch)
        tables.append(np.array(state.params["w"]))
    np.testing.assert_allclose(tables[4::5], recorded[name], atol=3e-5)


def follow_the_dense_step(opt, params, data, fn=loss, tol=1e-5, **options):
    """Check each sparse step against the dense one from the same state."""
    dense, sparse = (opt.minimize(fn, sparse=tables, **options) for tables in (None, TABLES))
    state = opt.init(params)
    for batch in data:
        new, result = sparse(state, batch)
        expected, expected_result = dense(state, batch)
        assert jax.tree.structure(new) == jax.tree.structure(expected)
        assert_dense_on_rows(new, expected, state, looked_up(batch), tol)
        assert_close(result.out, expected_result.out, tol)
        state = new
    return state


OPTIMIZERS = {
    "adam": ADAM,
    "sgd": pt.optim.sgd(0.1),
    "momentum": pt.optim.sgd(optax.linear_schedule(0.1, 0, 30), 0.9, True, lr_in_velocity=True),
    "resettable": pt.optim.adam(0.05, eps=1e-4, nesterov=True, resettable=True, tunable=True),
    "adamw": pt.optim.adamw(0.05, eps=1e-4, weight_decay=0.5, mask=["words", "head/w"]),
    "mask function": pt.optim.adamw(
        0.05, eps=1e-4, mask=partial(jax.tree.map, lambda x: x.ndim > 1)
    ),
    "rmsprop": pt.optim.rmsprop(0.01, eps=1e-4, centered=True, momentum=0.5, bias_correction=True),
    "elementwise": pt.optim.elementwise(
        optax.chain(optax.clip(0.01), optax.adamax(0.05, eps=1e-4))
    ),
    "rules": {"words": pt.optim.sgd(0.5, 0.5), "users": ADAM, "**": optax.lamb(0.01)},
}


@pairwise(tx=OPTIMIZERS)
def test_twenty_steps_are_the_dense_ones_with_the_other_rows_put_back(tx, params):
    last = follow_the_dense_step(pt.Optimizer(tx), params, batches(20))
    assert set(pt.diff(params, last.params).moved) == set(params)


def test_plain_sgd_is_the_dense_step(params):
    opt = pt.Optimizer(pt.optim.sgd(0.1))
    found = []
    for tables in (None, TABLES):
        state, step = opt.init(params), opt.minimize(loss, sparse=tables)
        for batch in batches(5):
            state, _ = step(state, batch)
        found.append(state)
    assert_close(*found)


LOW = np.float32(-np.arange(WORDS * WIDTH).reshape(WORDS, WIDTH) / 2000)
OF_THE_OPTIMIZER = {
    "plain": {},
    "clip": {"clip_norm": 0.05},
    "skip": {"skip_nonfinite": True},
    "loss scale": {"loss_scale": True},
    "bounds": {"constraints": {"words": (LOW, 0.3), "users": (-0.2, None), "head": jnp.tanh}},
}
OF_THE_STEP = {
    "one piece": {},
    "microbatches": {"microbatches": 4},
    "weight": {"weight": lambda batch: batch["mask"].sum()},
    "weighted pieces": {"microbatches": 2, "weight": lambda batch: batch["mask"].sum()},
}
FORMS = {
    "params": lambda params: params,
    "packed": pt.pack,
    "tables apart": partial(pt.pack, max_size=100),
    "dict": lambda params: params.to_nested(),
    "packed in a dict": lambda p: p.to_nested() | {"head": pt.pack(p.scope("head"))},
    "bfloat16": lambda params: pt.clone(params, dtype=jnp.bfloat16, where=TABLES),
}


@pairwise(arguments=OF_THE_OPTIMIZER, options=OF_THE_STEP, form=FORMS, scope=[True, False])
def test_each_option_works_on_the_rows(arguments, options, form, scope, params):
    def on_tree(tree, batch):
        own = pt.Params.from_tree(tree).tag("calls", "state")
        return pt.run(loss, own, batch)

    tree = form(params)
    if isinstance(
        tree, dict
    ):  # A dict has no tags, so its state cannot be written through a scope.
        scope = False
    data = list(batches(3))
    data[1]["mask"][:8] *= "weight" not in options  # A piece of nothing but padding.
    if arguments.keys() & {"skip_nonfinite", "loss_scale"}:
        data[1]["y"][-1] = np.inf
    opt = pt.Optimizer(ADAM, where=~pt.match("calls"), **arguments)
    # The dense step rounds the summed gradient of a 16-bit table, and the sparse one does not.
    tol = 1e-2 if form is FORMS["bfloat16"] else 2e-5
    fn = loss if scope else on_tree
    last = follow_the_dense_step(opt, tree, data, fn, tol, scope=scope, **options)
    pt.check_finite(last)


@pytest.mark.slow
@pytest.mark.parametrize("view", [None, "params", "tree"])
def test_aux_another_batch_axis_and_a_rule_that_sees_the_tree(view, params):
    def with_aux(tree, batch, key):
        batch = jax.tree.map(lambda x: x[0], batch)
        value = pt.run(loss, pt.Params.from_tree(tree).tag("calls", "state"), batch).out
        return value * jax.random.uniform(key), tree["users"]["w"][batch["users"]]

    rules = {TABLES: ADAM, "head": optax.lamb(0.01), "calls": None}
    opt = pt.Optimizer(rules, view=view, clip_norm=0.1)
    state, batch = opt.init(params.to_nested()), next(batches(1))
    options = {"has_aux": True, "scope": False, "microbatches": 2, "batch_axis": 1}
    (found, result), (expected, dense) = (
        opt.minimize(with_aux, sparse=tables, **options)(state, pt.stack([batch]), KEY)
        for tables in (TABLES, None)
    )
    assert_dense_on_rows(found, expected, state, looked_up(batch))
    assert_same(result.aux, dense.aux)


def test_seeds_run_under_vmap_and_steps_in_a_scan(params):
    opt = pt.Optimizer(ADAM, clip_norm=0.1, skip_nonfinite=True)
    step = opt.minimize(loss, sparse=TABLES)
    runs = [pt.stack(list(batches(3, seed))) for seed in range(2)]
    starts = [opt.init(pt.map(lambda x, n=n: x * n, params)) for n in (1, 2)]

    def train(state, data):
        return jax.lax.scan(step, state, data)[0]

    together = jax.jit(jax.vmap(train))(pt.stack(starts), pt.stack(runs))
    assert_close(together, pt.stack(list(map(jax.jit(train), starts, runs))))


def test_a_step_is_differentiated_by_its_rate(params):
    batch, later = batches(2)

    def after_a_step(rate, tables):
        opt = pt.Optimizer(pt.optim.sgd(rate))
        state, _ = opt.minimize(loss, sparse=tables)(opt.init(params), batch)
        return pt.run(loss, state.params, later).out

    found, expected = (
        jax.jit(jax.grad(partial(after_a_step, tables=x)))(0.3) for x in (TABLES, None)
    )
    assert_close(found, expected)


def test_metrics_count_each_distinct_row_once(params):
    opt = pt.Optimizer(pt.optim.adamw(0.05, weight_decay=0.5))
    earlier, batch = batches(2)
    state, _ = opt.minimize(loss)(opt.init(params), earlier)
    new, result = opt.minimize(loss, sparse=TABLES, metrics=True)(state, batch)
    _, dense = pt.value_and_grad(loss)(state.params, batch)
    moved = pt.combine([new.params, state.params], [1, -1]).drop("calls")
    assert_close(result.metrics["grad_norm"], np.linalg.norm(pt.ravel(dense)))
    assert_close(result.metrics["update_norm"], np.linalg.norm(pt.ravel(moved)))

    _, result = opt.minimize(loss, sparse=TABLES, metrics=lambda *both: both)(state, batch)
    for found, expected in zip(result.metrics, (dense, moved), strict=True):
        rows, wanted = np.array(found["words/w"]), expected["words/w"][np.unique(batch["words"])]
        assert len(rows) == 16 * 4 > len(wanted)
        used = rows[rows.any(1)]
        assert_close(used[np.argsort(used[:, 0])], wanted[np.argsort(wanted[:, 0])])


@pytest.mark.optimized
@pytest.mark.parametrize("lookup", ["index", "layer"])
def test_the_gradients_of_a_16_bit_table_are_summed_in_float32(lookup):
    def total(s, ids):
        if lookup == "layer":
            return pt.layers.embedding(s, ids, 3, 2).astype(float).sum()
        return s.param("w", (3, 2), pt.initializers.zeros())[ids].astype(float).sum()

    opt = pt.Optimizer(pt.optim.sgd(1.0))
    state = opt.init({"w": jnp.zeros((3, 2), jnp.bfloat16)})
    state, _ = opt.minimize(total, sparse="w")(state, np.ones(1025, int))
    exact = np.float32(state.params["w"]) + state.opt_state.residual["w"]
    assert exact[:, 0].tolist() == [0, -1025, 0]


@pytest.mark.slow
def test_a_run_switches_between_sparse_and_dense_and_resumes_bit_for_bit(params, tmp_path):
    def run(state, steps):
        opt = pt.Optimizer(ADAM, clip_norm=1.0)
        kinds = [opt.minimize(loss, sparse=tables, donate=True) for tables in (TABLES, None)]
        state = opt.init(pt.pack(params)) if state is None else state(opt.init(pt.pack(params)))
        for n, batch in list(enumerate(batches(8)))[steps]:
            state, _ = kinds[n % 3 == 2](state, batch)
        return state

    pt.Checkpoints(tmp_path).save(4, run(None, slice(4)))
    resumed = run(lambda like: pt.Checkpoints(tmp_path).load(like=like)[1], slice(4, 8))
    assert_same(resumed, run(None, slice(8)))


@pytest.mark.one_device
def test_other_ids_compile_nothing(params):
    opt = pt.Optimizer(ADAM)
    step = opt.minimize(loss, sparse=TABLES, donate=True)
    first, *others = batches(3)
    state, _ = step(opt.init(params), first)
    with compilations() as seen:
        for batch in others:
            state, _ = step(state, batch)
    assert not seen


@pytest.mark.optimized
@pairwise(
    arguments={name: OF_THE_OPTIMIZER[name] for name in ("plain", "clip", "skip", "loss scale")},
    options=OF_THE_STEP,
    cast=[False, True],
)
def test_a_donated_step_makes_no_array_of_a_tables_size(arguments, options, cast):
    def fn(tree, batch):
        table = tree["w"].astype(jnp.bfloat16) if cast else tree["w"]
        words, users = table[batch["words"]], table[batch["users"]]
        # The gradient needs only some of these rows, so XLA may read the others after the write.
        return jnp.mean((words.sum(1) + users) @ tree["head"]) + jnp.sum(users**2)

    tree = {"w": jax.ShapeDtypeStruct((10**6, 8), "f4"), "head": jax.ShapeDtypeStruct((8,), "f4")}
    opt = pt.Optimizer(ADAM, **arguments)
    step = opt.minimize(fn, scope=False, sparse="w", **options)
    memory = compiled(step, jax.eval_shape(opt.init, tree), next(batches(1))).memory_analysis()
    assert memory.temp_size_in_bytes < 10**5
    assert memory.alias_size_in_bytes >= 3 * 32 * 10**6


@pytest.mark.parametrize("way", ["_first_by_hashing", "_first_by_sorting"])
@pytest.mark.parametrize("step", [1, 2**12, 2**20])
def test_both_ways_find_the_first_position_of_each_id(way, step):
    ids = np.int32(np.random.default_rng(step).integers(2000, size=3000) * step)
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    np.testing.assert_array_equal(jax.jit(getattr(distinct, way))(ids), first[inverse])


def test_an_accelerator_sorts_and_never_loops():
    rows = Rows(jnp.zeros(8, int), jnp.ones((8, 2)))
    summed = jax.jit(lambda ids, values: tuple(distinct.sum_equal_ids(Rows(ids, values), 5)))
    text = jax.export.export(summed, platforms=["cuda"])(*rows).mlir_module()
    assert ("stablehlo.sort" in text, "stablehlo.while" in text) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ({"tx_or_rules": optax.adam(0.1)}, ["users/w", "may combine rows", "pt.optim.elementwise"]),
        (
            {"tx_or_rules": pt.optim.elementwise(optax.MultiSteps(optax.sgd(0.1), 2))},
            ["MultiSteps"],
        ),
        ({"tx_or_rules": pt.optim.elementwise(optax.apply_every(2))}, ["microbatches="]),
        (
            {"tx_or_rules": pt.optim.elementwise(optax.contrib.schedule_free_sgd(0.1))},
            ["schedule-free"],
        ),
        (
            {"tx_or_rules": {"users": pt.optim.sgd(np.ones((USERS, 1))), "**": ADAM}},
            ["users/w", "for each row"],
        ),
        (
            {
                "tx_or_rules": pt.optim.adamw(
                    0.1, mask=partial(jax.tree.map, lambda x: x.size < 500)
                )
            },
            ["words/w", "goes by the number of rows", "selector"],
        ),
        ({"tx_or_rules": ADAM, "constraints": {"words": jnp.tanh}}, ["words/w", "(low, high)"]),
        ({"tx_or_rules": ADAM, "where": "head"}, ["no leaf that is trained", "users/w"]),
    ],
)
def test_a_rule_that_cannot_run_on_rows_raises(arguments, phrases, params):
    opt = pt.Optimizer(**arguments)
    with raises(ValueError, "minimize", *phrases):
        opt.minimize(loss, sparse=TABLES)(opt.init(params), next(batches(1)))


def test_a_frozen_table_is_passed_over(params):
    opt, batch = pt.Optimizer(ADAM), next(batches(1))
    state = opt.init(params.freeze("users"))
    new, _ = opt.minimize(loss, sparse=TABLES)(state, batch)
    assert_dense_on_rows(new, opt.minimize(loss)(state, batch)[0], state, looked_up(batch))


def test_a_selector_that_matches_no_table_raises():
    opt = pt.Optimizer(ADAM)
    state = opt.init({"w": 1.0})
    for sparse, phrase in (("table", "matches no path"), ("w", "scalars")):
        with raises(ValueError, "sparse=", phrase):
            opt.minimize(lambda p, x: p["w"] * x, scope=False, sparse=sparse)(state, 1.0)


def test_strict_promotion_and_the_leak_checker_pass(params):
    opt = pt.Optimizer(ADAM, clip_norm=1.0)
    step = opt.minimize(loss, sparse=TABLES, microbatches=2, metrics=True)
    state, batch = opt.init(params), next(batches(1))
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        new, _ = jax.eval_shape(step, state, batch)
    assert jax.tree.structure(new) == jax.tree.structure(state)


@pytest.mark.usefixtures("x64")
def test_64_bits():
    opt = pt.Optimizer(pt.optim.sgd(1.0))
    table = jax.random.normal(KEY, (5, 2), jnp.float64)
    batch = np.array([1, 1, 2**40]), np.zeros((3, 2))
    found, expected = (
        opt.minimize(squares, scope=False, sparse=sparse)(opt.init({"w": table}), batch)[0]
        for sparse in ("w", None)
    )
    assert_close(found, expected, 1e-14)
