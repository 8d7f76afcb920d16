"""What JAX and optax promise of their own functions and trees holds for ours."""

import copy
import pickle
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import paramtree as pt
from paramtree.sharding import Placement, split
from tests.helpers import (
    assert_close,
    assert_same,
    both_forms,
    pairwise,
    python,
    raises,
    random_tree,
)

KEY = jax.random.key(0)


@contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def every_layer(s, x, mode):
    kw = {"dtype": x.dtype}
    x += pt.layers.embedding(s / "embedding", np.zeros((2, 3), int), 5, 4, **kw)
    x = pt.layers.conv(s / "conv", x, 4, 2, **kw)
    x = pt.layers.conv_transpose(s / "back", x, 4, 2, **kw)
    x = pt.layers.batch_norm(s / "batch", x, mode=mode, **kw)
    x = pt.layers.instance_norm(s / "instance", x, mode=mode, **kw)
    x = pt.layers.dropout(KEY, pt.layers.layer_norm(s / "layer", x, **kw), 0.5)
    s.add_loss("extra", (pt.layers.zero_state(x, 1).sum() + x).mean())
    return pt.layers.dense(s / "dense", s.watch("x", x), 1, **kw).mean()


def same_program_when_strict(fn, *args):
    """Tracing is where promotion is refused. `fn` is traced anew, so nothing comes from a cache."""
    usual = jax.eval_shape(lambda *args: fn(*args), *args)
    with strict():
        assert jax.tree.leaves(jax.eval_shape(lambda *args: fn(*args), *args)) == jax.tree.leaves(
            usual
        )


@pairwise(mode=["train", "finetune", "eval"], dtype=[jnp.float32, jnp.bfloat16])
def test_layers_and_training_under_strict_promotion(dtype, mode):
    def train(x):
        params, schedule = (
            pt.init(every_layer, KEY, x, mode),
            pt.optim.piecewise_constant([1], [1, 2]),
        )
        rules = {
            "conv": pt.optim.sgd(schedule, 0.9, lr_in_velocity=True),
            "back": pt.optim.rmsprop(0.1),
            "layer": optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(1.0, 9)),
            "dense": pt.optim.adam(0.1, bias_correction=False),
            "**": pt.optim.adamw(0.1, mask="**/w"),
        }
        opt = pt.Optimizer(rules, clip_norm=1, constraints={"dense": (0, 1)}, skip_nonfinite=True)
        step = opt.minimize(every_layer, microbatches=2)
        return step(opt.init(pt.pack(params)), jnp.concatenate([x, x]), mode), pt.probe(
            every_layer, params, x, mode
        )

    same_program_when_strict(train, jnp.ones((2, 3, 4), dtype))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_cells_and_running_norm_under_strict_promotion(dtype):
    def model(s, x):
        x = pt.layers.running_norm(s / "obs", x, update=True, clip=5)
        h = pt.layers.gru(s / "gru", x, x[0], dtype=dtype)
        return pt.layers.lstm(s / "lstm", x, (h, h[0]), dtype=dtype)

    same_program_when_strict(
        lambda x: pt.run(model, pt.init(model, KEY, x), x), jnp.ones((2, 4), dtype)
    )


@pytest.mark.slow
@both_forms
def test_updates_under_strict_promotion(form):
    def updates(tree, tau, step):
        wide, bounded = pt.clone(tree, dtype=jnp.float32), ["half", "single", "n"]
        return (
            pt.copy(tree, source=wide, step=step, every=3),
            [pt.polyak(tree, source=wide, tau=t, step=step, every=2, key=KEY) for t in (tau, 0.5)],
            [
                pt.MovingAverage.of(tree, d, debias=b).update(tree)
                for d in (None, 0.9)
                for b in (0, 1)
            ],
            pt.Delayed.of(tree, 2).push(wide).value,
            pt.project(tree, {tuple(bounded): (0.5, step)}),
            pt.violations(tree, {"half": (tau, None), "n": (0, np.ones(2)), "on": jnp.logical_not}),
            pt.unravel(pt.ravel(tree), tree),
            pt.stats(tree),
            pt.unstack(pt.stack([tree, wide])),
            tree.set({"half": wide["half"]}),
        )

    kinds = {"half": jnp.bfloat16, "single": float, "z": complex, "n": jnp.int8, "on": bool}
    tree = form({name: jnp.ones(2, dtype) for name, dtype in kinds.items()})
    same_program_when_strict(updates, tree, jnp.float32(0.5), jnp.uint8(1))


def test_initializers_files_and_views_under_strict_promotion(tmp_path):
    with strict():
        for name in set(pt.initializers.__all__) - {"Initializer", "constant"}:
            for dtype in (jnp.bfloat16, jnp.float32):
                draw = getattr(pt.initializers, name)()
                assert jax.eval_shape(lambda: draw(KEY, (2, 2), dtype)).dtype == dtype  # noqa: B023
        pt.save(tmp_path / "run", half := random_tree(dtype=jnp.bfloat16))
        pt.check_finite(loaded := pt.load(tmp_path / "run", like=random_tree()))
        assert not pt.diff(half, loaded).moved
        assert "svg" in half._repr_html_()


def counted(s, x):
    s.assign("n", s.state("n", (), pt.initializers.zeros()) + 1)
    return (x @ s.param("w", (2,), pt.initializers.ones())).sum()


def exportable_run(form, tx):
    params = form(pt.merge(pt.init(counted, KEY, jnp.ones(2)), {"ü": 1.0}).tag("w", "mine"))
    opt = pt.Optimizer(tx)

    def advance(state, average, stale):
        state, result = opt.minimize(counted)(state, jnp.ones(2))
        return (
            state,
            average.update(state.params),
            stale.push(state.params),
            result,
            pt.stats(params),
        )

    return advance, (opt.init(params), pt.MovingAverage.of(params, 0.5), pt.Delayed.of(params, 2))


@pytest.mark.slow
def test_our_trees_are_exported_and_called_in_another_process(tmp_path):
    script = """
import sys, jax, optax, paramtree as pt
from tests.test_conventions import assert_same, exportable_run
jax.export.register_namedtuple_serialization(optax.EmptyState, serialized_name="EmptyState")
jax.export.register_namedtuple_serialization(optax.ScaleByScheduleState, serialized_name="Count")
# The schedule's state does not name its parameters, so it has a label.
for form, tx in ((pt.Params, optax.identity()), (pt.pack, optax.scale_by_schedule(jax.numpy.cos))):
    (advance, run), file = exportable_run(form, tx), f"{sys.argv[1]}/{form.__name__}"
    if sys.argv[2] == "write":
        open(file, "wb").write(jax.export.export(jax.jit(advance))(*run).serialize())
    else:
        found = jax.export.deserialize(bytearray(open(file, "rb").read())).call(*run)
        assert_same(found, advance(*run))
        assert jax.tree.structure(found) == jax.tree.structure(advance(*run))
"""
    for mode in ("write", "read"):
        python("-c", script, tmp_path, mode)


def test_batch_norm_is_exported_for_any_batch_size():
    x = jnp.array([[1.0], [3.0]])
    params = pt.init(pt.layers.batch_norm, KEY, x, mode="train")
    norm = jax.jit(lambda x: pt.run(pt.layers.batch_norm, params, x, mode="finetune").state["var"])
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 1"), x.dtype)
    assert jax.export.export(norm)(rows).call(x).tolist() == [2]


def test_what_cannot_be_pickled_says_why_and_is_still_copied():
    opt, store = pt.Optimizer(pt.optim.sgd(1.0)), pt.Store({"w": 1.0})
    for thing, phrase in ((opt, "TrainState"), (store, "store.read()")):
        with raises(TypeError, f"{type(thing).__name__} cannot be pickled", phrase):
            pickle.dumps(thing)
    assert copy.deepcopy(opt).step(copy.copy(opt).init({"w": 1.0}), {"w": 1.0}).params["w"] == 0
    assert copy.copy(store).read() == (0, {"w": 1})


def quadratic(p):
    return jnp.sum((p["w"] * jnp.arange(1.0, 9.0) + p["b"] - 3) ** 2)


START = {"b": np.zeros((), np.float32), "w": np.zeros(8, np.float32)}


@pytest.fixture(scope="module")
def plain_lbfgs():
    tx, params = optax.lbfgs(memory_size=3), START

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(quadratic)(params)
        steps, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=quadratic)
        return optax.apply_updates(params, steps), state

    return step(*step(params, tx.init(params)))[0]


@pytest.mark.slow
@pytest.mark.parametrize("form", [dict, pt.pack, "split"])
def test_a_line_search_is_optaxs(form, plain_lbfgs):
    opt, placement = (
        pt.Optimizer(optax.lbfgs(memory_size=3)),
        Placement(jax.devices(), {"w": split(0)}),
    )
    state = opt.init(pt.sharding.place(START, placement) if form == "split" else form(START))
    for _ in range(2):
        value, grads = jax.value_and_grad(quadratic)(state.params)
        state = opt.step(state, grads, value=value, grad=grads, value_fn=quadratic)
    assert_close(state.params, plain_lbfgs)
    if form is dict:
        with raises(ValueError, "b", "not in grad="):
            opt.step(state, grads, value=value, grad={"w": grads["w"]}, value_fn=quadratic)


def test_state_with_leading_axes_is_split_like_its_parameter(mesh):
    def update(grads, history, params):
        history = jax.tree.map(lambda h, g: h + g[None], history, grads)
        return jax.tree.map(lambda h: -h.sum(0), history), history

    tx = optax.GradientTransformation(
        lambda p: jax.tree.map(lambda x: jnp.zeros((3, 8)), p), update
    )
    opt, placement = pt.Optimizer(tx), Placement(mesh, {"w": split(0)})
    params = pt.sharding.place(pt.Params({"w": jnp.ones(8)}), placement)
    state = opt.step(opt.init(params), params)
    assert state.params["w"].tolist() == [-2] * 8
    for shardings in (jax.tree.map(lambda x: x.sharding, state), placement.shardings(state)):
        assert shardings.opt_state.rules[0]["w"].shard_shape((3, 8)) == (3, 1)


def test_keywords_reach_every_transformation_that_takes_them():
    def named(grads, state, params=None, factor=1.0):
        return jax.tree.map(lambda g: -factor * g, grads), state

    plain = optax.scale(-1.0)
    rules = {
        "a": optax.MultiSteps(optax.polyak_sgd(10.0), 1),
        "b": optax.GradientTransformation(plain.init, named),
        "c": optax.GradientTransformation(plain.init, lambda *a, **kw: plain.update(*a, **kw)),
    }
    opt = pt.Optimizer(rules)
    state = opt.step(
        opt.init(dict.fromkeys("abc", 0.0)), dict.fromkeys("abc", 2.0), value=8.0, factor=3.0
    )
    assert_same(state.params, {"a": -8 / 2**2 * 2, "b": -6.0, "c": -2.0})
