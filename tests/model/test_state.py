import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import assert_close, both_forms, raises

pytestmark = pytest.mark.core

KEY, ZEROS, ONES = jax.random.key(0), pt.initializers.zeros(), pt.initializers.ones()


def tally(s, x):
    """Adds `w * x` to a total, returns the new total, and has a loss of `x`."""
    s.assign("total", s.state("total", (), ZEROS) + s.param("w", (), ONES) * x)
    s.add_loss("cost", x)
    return s.state("total", (), ZEROS)


def run(model, *args):
    with jax.checking_leaks():
        return pt.run(model, pt.init(model, KEY, *args), *args)


@both_forms
def test_later_reads_see_a_write_and_losses_add_up(form):
    def model(s, x):
        s.state("idle", (), ONES)
        return tally(s / "t", x) + tally(s / "t", x)

    params = form(pt.init(model, KEY, 2.0))
    result, grads = pt.value_and_grad(model)(params, 2.0)
    assert (result.out, result.losses, result.loss) == (6, {"t/cost": 4}, 10)
    assert (type(result.state), dict(result.state)) == (type(params), {"idle": 1, "t/total": 4})
    assert dict(grads) == {"t/w": 0}
    assert jax.jit(lambda p: pt.run(model, p, 2.0))(params.set(result.state)).out == 14


def test_added_losses_are_differentiated_and_apply_ignores_them():
    def model(s):
        w = s.param("w", (), ONES)
        s.add_loss("l2", w**2)
        return w

    assert pt.value_and_grad(model)({"w": 3.0})[1]["w"] == 7
    assert pt.apply(model, {"w": 3.0}) == 3


def test_apply_refuses_to_lose_a_write_even_in_an_inner_run():
    params = pt.init(tally, KEY, 1.0)
    for model in (tally, lambda s, x: jax.jit(lambda s: pt.run(tally, s, x))(s)):
        with raises(ValueError, "'total'", "pt.run"):
            pt.apply(model, params, 1.0)


@pytest.mark.parametrize(
    ("write", "builtin", "phrase"),
    [
        (lambda s: s.assign("w", 1.0), ValueError, "only state"),
        (lambda s: s.assign("totl", 1.0), KeyError, "did you mean 't/total'"),
        (lambda s: s.assign("total", jnp.ones(2)), ValueError, "(2,)"),
        (lambda s: s.assign("total", jnp.int32(2)), ValueError, "int32"),
        (lambda s: s.add_loss("x", jnp.ones(2)), ValueError, "jnp.mean"),
    ],
)
def test_a_bad_write_raises_in_init_and_in_run(write, builtin, phrase):
    params = pt.init(lambda s: tally(s / "t", 1.0), KEY)
    for start, first in ((pt.init, KEY), (pt.run, params)):
        with raises(builtin, "'t/", phrase):
            start(lambda s: (tally(s / "t", 1.0), write(s / "t")), first)


INNER = {
    "scan": lambda f, s: lax.scan(lambda c, _: (c, f(s)), 0, length=2),
    "vmap": lambda f, s: jax.vmap(lambda _: f(s))(jnp.ones(2)),
    "cond": lambda f, s: lax.cond(True, lambda: f(s), lambda: None),
    "jit": lambda f, s: jax.jit(f)(s),
    "checkpoint": lambda f, s: jax.checkpoint(lambda: f(s))(),
    "grad": lambda f, s: jax.grad(lambda x: (f(s), x)[1])(1.0),
    "rebuilt": lambda f, s: f(jax.tree.map(lambda x: x, s)),
    "with_state": lambda f, s: f(s.with_state(s.current_state())),
}
WRITES = {
    "assign": lambda s: s.assign("total", 1.0),
    "add_loss": lambda s: s.add_loss("total", 1.0),
    "watch": lambda s: (s.watch("total", 1.0), None)[1],
}


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize("verb", WRITES)
def test_a_write_inside_an_inner_transform_raises(inner, verb):
    params = pt.init(lambda s: tally(s / "t", 1.0), KEY)
    with raises(ValueError, verb, "'t/total'", "pt.run", "absorb"):
        pt.probe(lambda s: INNER[inner](WRITES[verb], s / "t"), params)


def test_a_scope_that_outlives_its_call_cannot_write():
    escaped = pt.run(lambda s: s, pt.init(tally, KEY, 1.0)).out
    with raises(ValueError, "returned"):
        escaped.assign("total", 1.0)


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.checkpoint, lambda f: lambda s: lax.cond(True, f, f, s)]
)
def test_absorb_takes_over_what_an_inner_run_wrote(transform):
    def model(s, x):
        tally(s / "t", x)
        s.absorb(transform(lambda s: pt.run(tally, s, x))(s / "t"))
        return tally(s / "t", x)

    result = run(model, 2.0)
    assert (result.out, dict(result.state), result.losses) == (6, {"t/total": 6}, {"t/cost": 6})


def test_stacked_layers_each_have_their_own_state():
    def model(s, x):
        def layer(x, s):
            result = pt.run(tally, s, x)
            return result.out + 1, result

        x, results = lax.scan(layer, x, s.stack("layers", 3))
        s.absorb(results)
        return x

    result = run(model, 1.0)
    assert result.state["layers/total"].tolist() == [1, 2, 3]
    assert (result.out, result.losses) == (4, {"layers/cost": 6})


@pytest.mark.parametrize("from_root", [True, False])
def test_state_that_is_shared_over_time_goes_in_the_carry(from_root):
    def model(s, xs, carried=True):
        tally(s / "before", 5.0)
        holder = s if from_root else s / "cell"

        def step(state, x):
            bound = holder.with_state(state)
            result = pt.run(tally, bound / "cell" if from_root else bound, x)
            return result.state, result

        final, results = lax.scan(step, holder.current_state(), xs)
        s.absorb(results, state=final if carried else None)
        return results.out

    result = run(model, jnp.array([1.0, 2.0, 3.0]))
    assert (result.out.tolist(), dict(result.state)) == (
        [1, 3, 6],
        {"before/total": 5, "cell/total": 6},
    )
    with raises(ValueError, "(3,)", "state=final"):
        run(model, jnp.ones(3), False)


def test_absorb_refuses_to_undo_a_newer_write():
    def model(s):
        results = [pt.run(lambda s, name=name: tally(s / name, 1.0), s) for name in "ab"]
        for result in results:
            s.absorb(result)

    with raises(ValueError, "'a/total'", "undo"):
        run(model)


def test_probe_gives_values_and_gradients_at_each_watch():
    def model(s, x):
        h = (s / "in").watch("h", s.param("w", (), ONES) * x)
        pair = s.watch("pair", (h + 1, jnp.int32(7)))
        s.add_loss("extra", 10 * h.sum())
        return (pair[0] ** 2).sum()

    x = jnp.array([1.0, 2.0])
    values, grads = jax.jit(lambda p: pt.probe(model, p, x))({"w": 3.0})
    assert_close(
        values, {"in/h": np.array([3, 6]), "pair/0": np.array([4, 7]), "pair/1": np.int32(7)}
    )
    assert_close(grads, {"in/h": np.array([18, 24]), "pair/0": np.array([8, 14])})
    assert pt.run(model, {"w": 3.0}, x).watched == {}
    assert pt.probe(lambda s: s.watch("x", x), {})[1] is None
    with raises(ValueError, "'x'", "twice"):
        pt.probe(lambda s: s.watch("x", s.watch("x", x)), {})


@pytest.mark.parametrize("stacked", [True, False])
def test_probe_in_a_scan_is_per_layer_under_stack_and_otherwise_summed(stacked):
    def model(s, x):
        def step(x, layer):
            result = pt.run(lambda s: 2 * s.watch("x", x), layer if stacked else s / "l")
            return result.out, result

        x, results = lax.scan(step, x, s.stack("l", 3) if stacked else None, length=3)
        s.absorb(results)
        return x

    values, grads = pt.probe(model, {}, 1.0)
    assert values["l/x"].tolist() == [1, 2, 4]
    assert grads["l/x"].tolist() == ([8, 4, 2] if stacked else 14)


@pytest.mark.parametrize("transform", [lambda f: f, jax.checkpoint, jax.jit])
def test_a_later_inner_run_does_not_hide_a_write_from_absorb(transform):
    def model(s):
        inner = transform(lambda s: pt.run(lambda s: tally(s / "a", 1.0), s))
        first = inner(s)
        tally(s / "b", 5.0)
        inner(s)
        s.absorb(first)

    with raises(ValueError, "'b/total'", "undo"):
        run(model)


def test_a_write_after_the_carry_was_taken_is_not_undone():
    def model(s):
        state = s.current_state()
        tally(s, 5.0)
        result = pt.run(tally, s.with_state(state), 1.0)
        s.absorb(result, state=result.state)

    with raises(ValueError, "'total'", "undo"):
        run(model)
