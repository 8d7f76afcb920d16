"""Casts: what `clone` narrows, and that none overflows in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import alive, both_forms, raises

pytestmark = pytest.mark.core

KEY, SGD = jax.random.key(0), pt.Optimizer(pt.optim.sgd(0.1))


def assign(half, wide):
    def model(s):
        s.assign("w", wide["w"])

    return pt.run(model, pt.unpack(half).tag("w", "state")).state


CASTS = {
    "set": lambda half, wide: half.set(wide),
    "copy": lambda half, wide: pt.copy(half, source=wide, donate=True),
    "polyak": lambda half, wide: pt.polyak(half, source=wide, tau=0.5, hard="w", key=KEY),
    "clone": lambda half, wide: pt.clone(wide, dtype=jnp.float16),
    "combine": lambda half, wide: pt.combine([half, wide], [0, 1]),
    "stack": lambda half, wide: pt.unstack(pt.stack([half, wide]))[1],
    "ravel": lambda half, wide: {"w": pt.ravel(wide, dtype=jnp.float16)[1:]},
    "unravel": lambda half, wide: pt.unravel(pt.ravel(wide), half),
    "reset": lambda half, wide: SGD.reset(SGD.init(half), params=wide).params,
    "delayed": lambda half, wide: pt.Delayed.of(half, 1).push(wide).value,
    "assign": assign,
}


@both_forms
@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
def test_a_cast_that_overflows_raises_and_loses_nothing(form, cast):
    half = form({"b": jnp.zeros((), jnp.float16), "w": jnp.zeros(3, jnp.float16)})
    with raises(ValueError, "'w'", "-65520", "float16 cannot"):
        cast(half, form({"b": 0.0, "w": jnp.array([1.0, -65520.0, 0.0])}))
    assert alive(half)
    # The first rounds down, and the others are not finite to begin with.
    fits = cast(half, form({"b": 0.0, "w": jnp.array([65519.0, -np.inf, np.nan])}))
    np.testing.assert_array_equal(fits["w"], [65504, -np.inf, np.nan])


def test_only_the_selected_leaves_count_on_whichever_devices():
    half = pt.Params({"a": jnp.zeros(2, jnp.float16), "b": jnp.zeros(2, jnp.bfloat16)})
    values = np.float32([[1, 2], [3, np.finfo(np.float32).min]])
    wide = dict(zip("ab", map(jax.device_put, values, jax.devices()[::-1]), strict=False))
    assert pt.copy(half, source=wide, where="a")["a"].tolist() == [1, 2]
    with raises(ValueError, "'b'", "bfloat16 cannot"):
        pt.copy(half, source=wide)
    with raises(ValueError, "float16 cannot"):
        pt.materialize({"w": pt.Spec((), jnp.float16, pt.initializers.constant(1e5))}, KEY)


@both_forms
def test_clone_narrows_state_only_where_it_is_asked_to(form):
    def dtypes(tree, **options):
        return [x.dtype.name for x in pt.clone(form(tree), **options).values()]

    tree = {"b": 0.0, "running_mean": 1001.3, "w": 1.0}
    assert dtypes(tree, dtype=jnp.bfloat16) == ["bfloat16", "float32", "bfloat16"]
    assert dtypes(tree, dtype=jnp.bfloat16, where="running_mean") == [
        "float32",
        "bfloat16",
        "float32",
    ]
    narrow = pt.clone(tree, dtype=jnp.bfloat16, where="**")
    assert dtypes(narrow, dtype=jnp.float16) == ["float16", "bfloat16", "float16"]
    assert dtypes(narrow, dtype=jnp.float32) == ["float32"] * 3


def test_clone_cannot_cast_part_of_a_buffer():
    tree = {"b": 0.0, "w": 1.0}
    with raises(ValueError, "part of the buffer", "by="):
        pt.clone(pt.pack(tree), dtype=jnp.float16, where="w")
    assert pt.clone(pt.pack(tree, by="w"), dtype=jnp.float16, where="w")["b"].dtype == jnp.float32
