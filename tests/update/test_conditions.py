"""`when=`, and a `tau` for each member. `test_members.py` holds both against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import EAGER_AND_JIT, alive, assert_same, compilations, raises

pytestmark = pytest.mark.core

KEY = jax.random.key(0)
UPDATES = {
    "copy": pt.copy,
    "polyak": lambda target, **kw: pt.polyak(target, tau=0.25, key=KEY, **kw),
}
both_updates = pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
eager_and_jit = pytest.mark.parametrize("wrap", EAGER_AND_JIT.values(), ids=EAGER_AND_JIT)


@pytest.mark.optimized
@both_updates
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_where_it_is_false_every_bit_stays(update, dtype):
    words = np.arange(2**16, dtype=np.uint32)
    is_wide = dtype is jnp.float32
    target = {"w": jnp.asarray((words * 65537 if is_wide else np.uint16(words)).view(dtype))}
    source = {"w": jnp.full(2**16, jnp.nan, dtype)}
    for when in (False, np.zeros(2**16, bool)):
        assert_same(update(target, source=source, when=when), target)
        assert_same(jax.jit(update)(target, source=source, when=when), target)


@eager_and_jit
def test_it_is_due_only_where_the_step_is_too(wrap):
    @wrap
    def update(step, when):
        target = {"w": jnp.zeros(2)}
        return pt.copy(target, source={"w": jnp.ones(2)}, step=step, every=3, when=when)["w"]

    assert update(3, np.array([True, False])).tolist() == [1, 0]
    assert update(4, np.array([True, False])).tolist() == [0, 0]
    assert [float(update(3, when)[0]) for when in (True, False)] == [1, 0]


@pytest.mark.parametrize("form", [dict, pt.Params])
def test_one_program_serves_true_and_false(form):
    target, source = (form({"w": jnp.full(5, x, "float32")}) for x in (0, 1))
    pt.copy(target, source=source, when=True)
    with compilations() as seen:
        found = [pt.copy(target, source=source, when=w) for w in (False, np.True_, False, False)]
    assert not seen
    assert [float(tree["w"][0]) for tree in found] == [0, 1, 0, 0]


def test_a_step_that_does_not_count_has_no_derivative():
    def total(target, source, tau):
        when = jnp.array([True, False, True])
        return pt.polyak({"w": target}, source={"w": source}, tau=tau, when=when)["w"].sum()

    source = jnp.array([4, jnp.nan, 8])
    found = jax.grad(total, (0, 1, 2))(jnp.zeros(3), source, jnp.array([0.25, 0.5, 1]))
    assert [x.tolist() for x in found] == [[0.75, 1, 0], [0.25, 0, 1], [4, 0, 8]]


def test_each_members_tau_rounds_a_narrow_target_as_one_tau_does():
    target = {"w": jnp.ones((3, 4096), jnp.bfloat16)}
    source = {"w": jnp.full((3, 4096), 3.0)}
    found = pt.polyak(target, source=source, tau=[0, 0.001, 1], key=KEY)["w"]
    np.testing.assert_allclose(np.float64(found).mean(1), [1, 1.002, 3], atol=3e-4)
    with raises(TypeError, "stalls"):
        pt.polyak(target, source=source, tau=[0, 0.001, 1])


@both_updates
def test_leaves_without_its_axes_are_named(update):
    tree = {"good": jnp.ones((2, 3)), "last": jnp.ones((3, 2)), "one": jnp.ones((1, 2)), "s": 1.0}
    when = np.array([True, False])
    with raises(ValueError, "when=, (2,)", "last  has shape (3, 2)", "one ", "s  ", "where="):
        update(tree, source=pt.clone(tree), when=when, donate=True)
    assert alive(tree["good"])
    assert_same(update(tree, source=tree, when=when, where="good"), tree)


@pytest.mark.parametrize(
    ("kw", "builtin", "phrase"),
    [
        ({"when": 1}, TypeError, "done != 0"),
        ({"when": jnp.ones(2)}, TypeError, "array of bools"),
        ({"when": "yes"}, TypeError, "array of bools"),
        ({"when": [[True], []]}, TypeError, "array of bools"),
        ({"tau": [0.5, 1.5]}, ValueError, "not 1.5"),
        ({"tau": jnp.array([0.5, jnp.nan])}, ValueError, "not nan"),
        ({"tau": np.ones(2, bool)}, TypeError, "real number"),
    ],
)
def test_bad_arguments_raise(kw, builtin, phrase):
    with raises(builtin, phrase):
        pt.polyak({"w": jnp.zeros(2)}, source={"w": jnp.ones(2)}, **{"tau": 0.5} | kw)


@both_updates
def test_python_ints_follow_a_plain_answer_and_raise_without_one(update):
    target = {"w": jnp.zeros(2), "n": 1}
    source = {"w": jnp.ones(2), "n": 2}
    answers = True, False, jnp.array(True), [True, True], [False, False]
    assert [update(target, source=source, when=w)["n"] for w in answers] == [2, 1, 2, 2, 1]
    with raises(ValueError, "n  target 1, source 2", "differs between members"):
        update(target, source=source, when=[True, False])
    with raises(ValueError, "n  target 1, source 2", "traced when="):
        jax.jit(lambda when: update(target, source=source, when=when))(True)
    same = jax.jit(lambda when: update(target, source=source | {"n": 1}, when=when))(True)
    assert same["n"] == 1


def test_a_whole_step_counts_only_on_a_condition():
    opt = pt.Optimizer(pt.optim.adam(0.5))
    first = opt.init(pt.pack({"a": jnp.ones(2), "b": jnp.ones(3)}))
    grads = first.params

    def attempt(state, counts):
        return pt.copy(state, source=opt.step(state, grads), when=counts), None

    found, _ = jax.lax.scan(attempt, first, jnp.array([False, True, False, True, False]))
    assert found.step == found.opt_state.rules[0][0].count == 2
    np.testing.assert_allclose(found.params["b"], 0, atol=1e-4)  # Adam moves by its rate.


def test_a_tuple_of_traced_values_is_an_array():
    @jax.jit
    def update(flag, tau):
        target = {"w": jnp.zeros(2)}
        return pt.polyak(target, source={"w": jnp.ones(2)}, tau=(tau, tau), when=(flag, ~flag))

    assert update(True, 0.5)["w"].tolist() == [0.5, 0]
