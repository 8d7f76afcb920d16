import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import assert_close, assert_same, compilations, raises

pytestmark = pytest.mark.core

KEY, NORMAL = jax.random.key(0), pt.initializers.normal(1.0)


def variables(s, *names):
    return [s.param(name, (3,), NORMAL) for name in names]


def test_a_value_depends_on_the_key_and_the_path_alone():
    few, more = pt.init(variables, KEY, "b", "c"), pt.init(variables, KEY, "a", "c", "b")
    assert more.drop("a") == few
    assert pt.init(variables, jax.random.PRNGKey(0), "b", "c") == few
    assert pt.init(variables, jax.random.key(1), "b", "c") != few
    a, b = pt.init(variables, KEY, "q/1w", "q1/w").values()
    assert not np.any(a == b)


def test_the_scheme_is_pinned():
    digest = hashlib.sha256(b"fc/w").digest()
    key = jax.random.fold_in(
        jax.random.fold_in(KEY, int.from_bytes(digest[:4])), int.from_bytes(digest[4:8])
    )
    value = pt.init(variables, KEY, "fc/w")["fc/w"]
    np.testing.assert_allclose(value, jax.random.normal(key, (3,)), rtol=1e-6)
    np.testing.assert_allclose(value, [-0.0670285, 0.8540194, -2.156147], rtol=1e-5)
    stacked = pt.init(lambda s: variables(s.stack("fc", 2), "w"), KEY)["fc/w"]
    np.testing.assert_allclose(
        stacked[1], jax.random.normal(jax.random.fold_in(key, 1), (3,)), rtol=1e-6
    )


def test_specs_allocate_nothing_and_keep_python_arguments():
    def model(s, x, width, *, name, twice):
        s.param(name, (x.shape[1], width * (2 if twice else 1)), NORMAL, tags="big")

    table = pt.specs(
        model, jax.ShapeDtypeStruct((10**6, 10**6), jnp.float32), 10**6, name="w", twice=True
    )
    assert table == {"w": pt.Spec((10**6, 2 * 10**6), jnp.float32, NORMAL, {"trainable", "big"})}


TRANSFORMS = {
    "scan": lambda f, s, x: lax.scan(lambda x, _: (f(s, x), None), x, length=2)[0],
    "scope in the carry": lambda f, s, x: lax.scan(
        lambda c, _: ((c[0], f(*c)), None), (s, x), length=2
    )[0][1],
    "cond": lambda f, s, x: lax.cond(x.sum() > 0, f, lambda s, x: x, s, x),
    "vmap": lambda f, s, x: jax.vmap(f, (None, 0))(s, x[None])[0],
    "checkpoint": lambda f, s, x: jax.checkpoint(f)(s, x),
    "jit": lambda f, s, x: jax.jit(f)(s, x),
}


def shift(s, x):
    return x + s.param("w", (3,), NORMAL)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_variables_can_be_created_inside_transforms(name):
    def model(s, x):
        return TRANSFORMS[name](shift, s / "in", x)

    with jax.checking_leaks():
        first, again = (pt.init(model, KEY, jnp.ones(3)) for _ in range(2))
        out = pt.apply(model, first, jnp.ones(3))
    assert first == again == pt.init(variables, KEY, "in/w")
    np.testing.assert_allclose(
        out, 1 + first["in/w"] * (2 if name in ("scan", "scope in the carry") else 1), atol=1e-6
    )


def test_init_works_under_jit_and_vmap():
    def init(key):
        return pt.init(variables, key, "a", "b", "c")

    keys = jax.random.split(KEY, 2)
    assert_close(jax.jit(init)(KEY), init(KEY), 1e-6)
    assert_close(jax.vmap(init)(keys), pt.stack([init(key) for key in keys]), 1e-6)


@pytest.mark.parametrize("make", [pt.initializers.he_normal, jax.nn.initializers.he_normal])
def test_equal_variables_share_one_program(make):
    def model(s):
        for i in range(20):
            s.param(f"l{i}", (5, 13), make())

    with compilations() as seen:
        params = pt.init(model, KEY)
        assert pt.init(model, KEY) == params
    assert len(seen) == 1
    assert len({float(x[0, 0]) for x in jax.device_get(params).values()}) == 20


def test_closures_that_differ_are_not_confused():
    table = {
        f"v{i}": pt.Spec((), jnp.float32, lambda k, s, d, i=i: jnp.full(s, i, d)) for i in range(2)
    }
    table |= {
        f"w{i}": pt.Spec((), jnp.float32, jax.nn.initializers.constant(i)) for i in (2.0, 3.0)
    }
    assert list(pt.materialize(table, KEY).values()) == [0, 1, 2, 3]


def test_an_initializer_may_hold_what_jnp_computed_from_constants():
    def model(s, x):
        s.param("a", (2,), pt.initializers.constant(jnp.log(jnp.array([1.0, 2.0]))))
        s.param("b", (), jax.nn.initializers.constant(jnp.sqrt(x.shape[0])))
        return x * s.param("c", (), pt.initializers.normal(0 * jnp.sqrt(2.0), 7.0))

    with jax.checking_leaks():
        assert_close(pt.init(model, KEY, jnp.ones(9)), {"a": np.log([1, 2]), "b": 3.0, "c": 7.0})


@pytest.mark.parametrize(
    "value", [lambda s, x: x.mean(), lambda s, x: s.param("v", (), NORMAL) + 1]
)
def test_an_initializer_that_needs_data_raises(value):
    with raises(TypeError, "'w'", "p.set"):
        pt.init(
            lambda s, x: s.param("w", (), pt.initializers.constant(value(s, x))), KEY, jnp.ones(2)
        )


def test_the_first_call_gives_initializer_and_tags():
    def model(s):
        s.frozen().param("w", 2, pt.initializers.ones(), tags=["a"])
        s.param("w", (2,), NORMAL)
        s.param("n", (), pt.initializers.ones(), dtype=jnp.int32)
        s.param("v", (), pt.initializers.ones(), trainable=False)

    params = pt.init(model, KEY)
    assert_same(params, {"n": np.int32(1), "v": 1.0, "w": np.ones(2)})
    assert [params.tags(path) for path in params] == [set(), set(), {"a", "trainable"}]


@pytest.mark.parametrize(
    ("reads", "is_trained"),
    [
        ("frozen live", True),
        ("frozen frozen", False),
        ("live fixed", False),
        ("frozen fixed", False),
    ],
)
def test_the_order_of_reads_does_not_decide_what_is_trained(reads, is_trained):
    def model(s, order):
        for read in order:
            scope = s.frozen() if read == "frozen" else s
            jax.jit(lambda s, fixed=read == "fixed": s.param("q", (), NORMAL, trainable=not fixed))(
                scope
            )

    for order in (reads.split(), reads.split()[::-1]):
        assert ("trainable" in pt.specs(model, order)["q"].tags) == is_trained


def test_a_raw_key_is_one_of_the_default_implementation():
    def model(s):
        return s.param("w", 2, NORMAL)

    pt.init(model, jax.random.PRNGKey(0))
    with jax.default_prng_impl("rbg"):
        assert pt.init(model, jax.random.PRNGKey(0)) == pt.init(model, jax.random.key(0))


@pytest.mark.parametrize(
    ("second", "builtin", "phrase"),
    [
        (lambda s: s.param("w", (4,), NORMAL), ValueError, "(4,)"),
        (lambda s: s.param("w", (3,), NORMAL, dtype=jnp.float16), ValueError, "float16"),
        (lambda s: s.state("w", (3,), NORMAL), ValueError, "state"),
        (lambda s: s.param("w/x", (3,), NORMAL), ValueError, "collide"),
        (lambda s: s.param("w2", (3.0,), NORMAL), TypeError, "shape"),
        (lambda s: s.param("w2", (3,), 0.0), TypeError, "constant"),
        (lambda s: s.param("w2", (3,), pt.initializers.zeros), TypeError, "zeros()"),
        (lambda s: s.param("w2", (3,), lambda k, s, d: jnp.ones(2)), ValueError, "(2,)"),
        (
            lambda s: s.param("w2", (3,), pt.initializers.he_normal()),
            ValueError,
            "two or more axes",
        ),
    ],
)
def test_a_bad_declaration_names_its_path(second, builtin, phrase):
    with raises(builtin, "fc/w", phrase):
        pt.init(lambda s: (variables(s, "fc/w"), second(s / "fc")), KEY)


def test_bad_arguments_raise():
    with raises(TypeError, "jax.random.key"):
        pt.init(variables, 0, "w")
    with raises(TypeError, "'w'", "no initializer"):
        pt.materialize({"w": pt.Spec((2,))}, KEY)


def test_an_initializer_keeps_the_loop_variables_that_it_closed_over():
    def model(s, x):
        for i, n in enumerate([5, 7, 1]):

            def init(key, shape, dtype):
                return jnp.full(shape, 10.0 * i + len(x))  # noqa: B023

            x = x @ s.param(f"w{i}", (len(x), n), init)

    params = pt.init(model, KEY, jnp.ones(3))
    assert [float(w[0, 0]) for w in params.values()] == [3, 15, 27]


def test_an_initializer_that_changes_raises():
    def model(s):
        scale = [1.0]
        s.param("w", 2, lambda key, shape, _: scale[0] * jax.random.normal(key, shape))
        scale[0] = 2.0

    with raises(TypeError, "'w'", "changed since s.param"):
        pt.init(model, KEY)
    with raises(TypeError, "'u'", "jax.random"):
        pt.init(lambda s: s.param("u", 2, lambda *_: np.random.default_rng().random(2)), KEY)


def test_initializers_that_close_over_equal_values_of_another_sign_stay_apart():
    def reciprocal(*given):
        return lambda key, shape, dtype: 1 / jnp.full(shape, given[0], dtype)

    table = {name: pt.Spec((), init=reciprocal(x)) for name, x in (("a", 0.0), ("b", -0.0))}
    assert pt.ravel(pt.materialize(table, jax.random.key(0))).tolist() == [np.inf, -np.inf]
