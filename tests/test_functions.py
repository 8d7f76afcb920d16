"""Functions and keys that users hand over are neither stale nor taken for something else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import paramtree as pt
from tests.helpers import both_forms, compilations, raises

KEY, ZEROS = jax.random.key(0), pt.initializers.zeros()
SETTING = {}
CHANGING = {
    "a setting of an operation": lambda key, k: jnp.sort(jax.random.normal(key, (3, 3)), axis=k),
    "a constant in an inner jit": lambda key, k: jnp.tril(jnp.ones((3, 3)), k),
    "an array in a branch": lambda key, k: lax.cond(
        jax.random.bernoulli(key), lambda: jnp.array(np.eye(3, k=k)), lambda: jnp.ones((3, 3))
    ),
    "the wiring": lambda key, k: lax.sub(*[jnp.eye(3), jnp.ones((3, 3))][:: 1 - 2 * k]),
}


@pytest.mark.parametrize("what", CHANGING)
def test_an_initializer_that_changes_in_any_part_raises(what):
    def model(s, settings):
        for n, SETTING["k"] in enumerate(settings):
            s.param(f"w{n}", (3, 3), lambda key, *_: CHANGING[what](key, SETTING["k"]))

    assert list(pt.specs(model, [1, 1])) == ["w0", "w1"]
    with raises(TypeError, "'w0'", "functools.partial"):
        pt.specs(model, [0, 1])


def test_an_array_that_the_model_changes_in_place_is_noticed():
    def model(s):
        table = np.zeros(2, np.float32)
        s.param("w", (2,), lambda *_: jnp.ones(2) * table)
        table += 1

    with raises(TypeError, "'w'"):
        pt.specs(model)


def test_derivative_rules_callbacks_and_fixed_keys_are_no_change():
    fixed = jax.jit(lambda: jax.random.uniform(KEY))

    def init(key, shape, dtype):
        outside = jax.pure_callback(lambda: np.float32(2), jax.ShapeDtypeStruct((), dtype))
        return (
            jax.checkpoint(jax.nn.relu)(outside * jnp.ones(shape))
            + jax.random.gamma(key, 1.0)
            + fixed()
        )

    assert pt.init(lambda s: s.param("w", (), init), KEY)["w"] > 2


@both_forms
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain], ids=["alone", "in a chain"])
def test_a_selector_function_in_a_decay_mask_is_asked_on_every_step(form, wrap):
    chosen = {"a"}
    opt = pt.Optimizer(
        wrap(pt.optim.adamw(1.0, weight_decay=0.5, mask=pt.match(chosen.__contains__)))
    )
    state, zeros = opt.init(form({"a": 8.0, "b": 8.0})), pt.Params({"a": 0.0, "b": 0.0})
    with compilations() as seen:
        for path in "aaba":
            chosen.clear(), chosen.add(path)
            state = opt.step(state, zeros)
    assert (dict(state.params), len(seen)) == ({"a": 1, "b": 4}, 2)


def test_a_function_of_the_path_is_no_mask_of_optaxs_kind():
    params, zeros = pt.Params({"fc/bias": 1.0, "fc/w": 1.0}), {"fc/bias": 0.0, "fc/w": 0.0}

    def decayed(mask):
        opt = pt.Optimizer(pt.optim.adamw(1.0, weight_decay=0.5, mask=mask))
        return list(opt.step(opt.init(params), zeros).params.values())

    for of_path in (lambda path: "bias" not in path, lambda path: path.endswith("w")):
        with pytest.raises((pt.SelectorError, AttributeError), match=r"pt\.match\(function\)"):
            decayed(of_path)
        assert decayed(pt.match(of_path)) == [1, 0.5]
    assert decayed(lambda tree: True) == [0.5, 0.5]


@pytest.mark.parametrize(
    "use",
    [
        lambda cls: pt.polyak({"w": 0.0}, source={"w": 1.0}, tau=0.5, hard=cls),
        lambda cls: pt.Params({"w": 0.0}).freeze(["w", cls]),
        lambda cls: pt.Optimizer({cls: None}),
        lambda cls: pt.optim.adamw(0.1, mask=cls),
    ],
    ids=["hard", "list", "rule", "mask"],
)
def test_a_class_is_no_selector(use):
    with raises(TypeError, "BatchStat", "no selector"):
        use(nnx.BatchStat)


def test_equal_keys_keep_their_own_spelling():
    for wrap in (dict, lambda inner: {"in": inner}):
        paths = [next(iter(pt.Params.from_tree(wrap({key: 0.0})))) for key in (1, True, 1.0, 1)]
        assert [path.removeprefix("in/") for path in paths] == ["1", "True", "1.0", "1"]


def count(s):
    s.assign("n", s.state("n", (), ZEROS) + 1)
    s.add_loss("cost", 2.0)


@pytest.mark.parametrize("through", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_the_state_of_another_tree_is_not_absorbed(through):
    params = pt.init(count, KEY)

    def student(s, **kw):
        s.absorb(through(functools.partial(pt.run, count))(params.set({"n": 100.0})), **kw)

    with raises(ValueError, "(n)", "state={}"):
        pt.run(student, params)
    result = pt.run(student, params, state={})
    assert (dict(result.state), result.losses) == ({"n": 0}, {"cost": 2})
    made_by_hand = pt.Result(None, result.state, result.losses, {})
    assert jax.tree.structure(result) == jax.tree.structure(made_by_hand)


def test_a_scope_is_a_tree_of_its_leaves_by_full_path():
    def model(s):
        stack = s.stack("h", 2)
        assert pt.ravel_index(stack) == {"h/w": slice(0, 2)}
        doubled = pt.map(lambda w: 2 * w, s, where="fc")
        return doubled.param("fc/w", (), ZEROS) + doubled.stack("h", 2).param("w", (), ZEROS)

    assert pt.apply(model, {"fc/w": 1.0, "h/w": jnp.ones(2)}).tolist() == [3, 3]
