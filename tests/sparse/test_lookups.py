"""Which uses of a table are lookups, and which rows they touch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import named, pairwise, raises
from tests.sparse.dense import KEY, assert_dense_on_rows, compiled, sent

pytestmark = pytest.mark.core

IDS = np.int32([[7, 2], [7, 4]])
OUTSIDE = np.int32([3, 12, -1, -30])
TABLE = jax.random.normal(KEY, (9, 4))
# With decay, a row that counts as looked up moves even where its gradient is zero.
OPT = pt.Optimizer(pt.optim.adamw(0.1, eps=1e-2, weight_decay=0.5))

# A function of the table and of `IDS`, and the rows that it looks up.
LOOKUPS = {
    "index": (lambda w, ids: w[ids], [2, 4, 7]),
    "take": (lambda w, ids: jnp.take(w, ids, axis=0), [2, 4, 7]),
    "twice": (lambda w, ids: w[ids] * w[ids[0] - 1], [1, 2, 4, 6, 7]),
    "one id": (lambda w, ids: w[ids[0, 0]], [7]),
    "one id in an array": (lambda w, ids: w[ids[0, :1]], [7]),
    "a constant id": (lambda w, ids: w[3] * w[-1], [3, 8]),
    "first rows": (lambda w, ids: w[:3], [0, 1, 2]),
    "strided": (lambda w, ids: lax.slice(w, (1, 1), (8, 3), (3, 1)), [1, 4, 7]),
    "dynamic slice": (lambda w, ids: lax.dynamic_slice(w, (ids[0, 0], 1), (3, 2)), [6, 7, 8]),
    "in a slice": (lambda w, ids: w[1:][ids + 1], [4, 6]),
    "in a dynamic slice": (lambda w, ids: lax.dynamic_slice_in_dim(w, ids[0, 1], 6)[ids], [4, 6]),
    "one column": (lambda w, ids: w[ids, 1], [2, 4, 7]),
    "elements": (lambda w, ids: w[ids, ids - 1], [2, 4, 7]),
    "small ints": (lambda w, ids: w[ids.astype(jnp.uint8)], [2, 4, 7]),
    "no ids": (lambda w, ids: w[ids[:0]], []),
    "unused": (lambda w, ids: 1.0 * ids, []),
    "vmap": (lambda w, ids: jax.vmap(jax.vmap(lambda i: w[i]), 1)(ids), [2, 4, 7]),
    "jit": (lambda w, ids: jax.jit(lambda w: w.copy()[ids])(w), [2, 4, 7]),
    "checkpoint": (lambda w, ids: jax.checkpoint(lambda w: jnp.sin(w[ids]))(w), [2, 4, 7]),
    "cast": (lambda w, ids: w.astype(jnp.float16)[ids[0]].astype(float), [2, 7]),
    "ids from the table": (lambda w, ids: w[jnp.argmax(w[:, 0])], [int(TABLE[:, 0].argmax())]),
    "beside a frozen use": (lambda w, ids: w[ids] @ lax.stop_gradient(w).T, [2, 4, 7]),
    "before a scan": (lambda w, ids: lax.map(jnp.cos, w[ids]), [2, 4, 7]),
    "out of range": (lambda w, ids: w[OUTSIDE], [3, 8]),
    "clipped": (lambda w, ids: jnp.take(w, OUTSIDE, axis=0, mode="clip"), [0, 3, 8]),
    "filled": (lambda w, ids: w.at[OUTSIDE].get(mode="fill", fill_value=0), [3, 8]),
    "all out of range": (lambda w, ids: w[ids[0, :1] + 9], []),
}


def step_of(use, **options):
    return OPT.minimize(lambda p, ids: jnp.sin(use(p["w"], ids)).sum(), scope=False, **options)


QUICK = "twice", "one id", "one column", "vmap", "out of range"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in LOOKUPS]
)
def test_the_rows_of_a_lookup_get_the_dense_step(name):
    use, rows = LOOKUPS[name]
    state = OPT.init({"w": TABLE})
    new, _ = step_of(use, sparse="w")(state, IDS)
    assert_dense_on_rows(new, step_of(use)(state, IDS)[0], state, {"w": rows})


@pytest.mark.parametrize("shape", [(9,), (9, 2, 3)])
def test_a_row_has_any_shape(shape):
    use, rows = LOOKUPS["twice"]
    if len(shape) > 1:
        use, rows = LOOKUPS["vmap"]
    state = OPT.init({"w": jax.random.normal(KEY, shape)})
    new, _ = step_of(use, sparse="w")(state, IDS)
    assert_dense_on_rows(new, step_of(use)(state, IDS)[0], state, {"w": rows})


def test_a_row_that_is_filled_with_nan_spoils_no_step():
    opt = pt.Optimizer(pt.optim.sgd(1.0), skip_nonfinite=True, clip_norm=99)
    step = opt.minimize(lambda p, ids: jnp.sum(jnp.take(p, ids, 0) ** 2), scope=False, sparse="**")
    new, _ = step(opt.init(TABLE), np.int32([1, 99]))
    np.testing.assert_allclose(new.params, TABLE.at[1].multiply(-1), 1e-6)


def test_a_value_to_fill_with_is_not_rounded_to_the_stored_dtype():
    def loss(p, ids):
        return jnp.take(p.astype(float), ids, axis=0, fill_value=-1e9).sum()

    step = OPT.minimize(loss, scope=False, sparse="**")
    assert step(OPT.init(jnp.zeros((5, 2), jnp.float16)), np.int32([1, 5]))[1].out == -2e9


FEW_ROWS = ["one id", "one id in an array", "a constant id", "first rows"]


@pytest.mark.optimized
@pairwise(name=FEW_ROWS, mesh=["auto8"], is_split=[False, True])
def test_slices_and_single_ids_neither_copy_nor_send_the_table(name, mesh, is_split):
    use, rows = LOOKUPS[name]
    table = jax.random.normal(KEY, (40_000, 4))
    state = OPT.init({"w": jax.device_put(table, named(mesh, "data")) if is_split else table})
    step = step_of(use, sparse="w")
    program = compiled(step, state, IDS)
    assert program.memory_analysis().temp_size_in_bytes < table.nbytes / 20
    assert max(map(np.prod, sent(program)), default=0) < 100
    moved = np.flatnonzero(np.any(step(state, IDS)[0].params["w"] != np.array(table), axis=1))
    assert moved.tolist() == ([3, 39_999] if name == "a constant id" else rows)


def test_a_checkpoint_still_computes_again():
    use, _ = LOOKUPS["checkpoint"]
    text = jax.jit(step_of(use, sparse="w")).lower(OPT.init({"w": TABLE}), IDS).as_text()
    assert "optimization_barrier" in text


OTHER_USES = {
    "tied output": lambda w, ids: w[ids] @ w.T,
    "penalty": lambda w, ids: w[ids].sum() + (w**2).sum(),
    "scaled first": lambda w, ids: (2 * w)[ids],
    "columns": lambda w, ids: w[:, ids[0, 1:]],
    "one whole column": lambda w, ids: w[:, 0],
    "scan": lambda w, ids: lax.map(lambda i: w[i], ids),
    "cond": lambda w, ids: lax.cond(ids[0, 0] > 0, lambda: w[ids], lambda: -w[ids]),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_raises_before_anything_is_donated(name):
    state = OPT.init({"w": TABLE})
    with raises(ValueError, "\n  w\n", "tied output layer", "leave the leaf out of sparse="):
        step_of(OTHER_USES[name], sparse="w", donate=True)(state, IDS)
    np.testing.assert_array_equal(state.params["w"], TABLE)
