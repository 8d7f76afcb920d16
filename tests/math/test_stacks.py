"""Numbers for each member, layer or scope of a stack."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import pairwise, raises

pytestmark = pytest.mark.core

SHAPES = {"a/b": (3, 3), "a/w": (3, 2, 3), "c": (3,)}
FORMS = {
    "params": pt.Params,
    "flattened": pt.pack,
    "packed": lambda leaves: pt.pack(leaves, batch_ndim=1),
    "two devices": lambda leaves: {
        path: jax.device_put(x, jax.devices()[i % 2]) for i, (path, x) in enumerate(leaves.items())
    },
}


def stack(seed):
    rng = np.random.default_rng(seed)
    return {path: rng.normal(size=shape).astype(np.float32) for path, shape in SHAPES.items()}


def rows(leaves, scope, batch_ndim):
    lead = (3,)[:batch_ndim]
    parts = [x.reshape(*lead, -1) for path, x in leaves.items() if path.startswith(scope)]
    return np.concatenate(parts, -1, dtype=np.float64)


@pairwise(form=FORMS, order=[1, 2, math.inf], batch_ndim=[0, 1])
def test_a_norm_of_each_order_is_numpys(form, order, batch_ndim):
    tree = form(stack(0))
    found = pt.norm(tree, ord=order, depth=1, batch_ndim=batch_ndim)
    assert list(found) == ["a", "c"]
    found[""] = pt.norm(tree, ord=order, batch_ndim=batch_ndim)
    for scope, norm in found.items():
        expected = np.linalg.norm(rows(stack(0), scope, batch_ndim), order, axis=-1)
        np.testing.assert_allclose(norm, expected, 1e-5)


def test_other_orders_take_magnitudes_in_float32_and_have_no_slope_at_zero():
    tree = {"half": jnp.full(1000, -1, jnp.bfloat16), "z": jnp.array([3 + 4j]), "no": jnp.ones(0)}
    assert (pt.norm(tree, ord=1), pt.norm(tree, ord=jnp.inf)) == (1005, 5)
    for order, expected in ((1, [0, -1, 1]), (math.inf, [0, -1, 0])):
        slope = jax.grad(lambda x, order=order: pt.norm({"w": x}, ord=order))
        assert slope(jnp.array([0.0, -2.0, 1.0])).tolist() == expected
        assert slope(jnp.zeros(2)).tolist() == [0, 0]
    for order in (0, 3, "inf", None, [1], -math.inf):
        with raises(ValueError, "1, 2 or math.inf"):
            pt.norm(tree, ord=order)


@pairwise(form=FORMS, batch_ndim=[0, 1])
def test_dot_gives_a_sum_for_each_scope(form, batch_ndim):
    found = pt.dot(form(stack(0)), stack(1), depth=1, batch_ndim=batch_ndim)
    assert list(found) == ["a", "c"]
    for scope, total in found.items():
        expected = (rows(stack(0), scope, batch_ndim) * rows(stack(1), scope, batch_ndim)).sum(-1)
        np.testing.assert_allclose(total, expected, atol=1e-5)
    with raises(ValueError, "depth"):
        pt.dot(stack(0), stack(1), depth=0)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_stats_give_a_number_for_each_member_of_the_selected_leaves(form):
    leaves = stack(0) | {"shared": np.float32(1)}
    leaves["a/w"][2, 1, 0] = np.inf
    tree = {"stack": form({path: leaves[path] for path in SHAPES}), "shared": 1.0}
    found = pt.stats(tree, where="stack/a", batch_ndim=1)
    assert list(found) == ["stack/a/b", "stack/a/w"]
    for path, stats in found.items():
        x = rows(leaves, path.removeprefix("stack/"), 1)
        expected = np.linalg.norm(x, axis=1), x.mean(1), x.min(1), x.max(1), np.isinf(x).sum(1)
        np.testing.assert_allclose(stats, expected, atol=1e-5)
    with raises(ValueError, "batch_ndim=1", "shared"):
        pt.stats(tree, batch_ndim=1)


@pytest.mark.parametrize("form", [pt.Params, pt.pack])
def test_the_first_element_that_is_not_finite_shows_its_layer(form):
    before = {"h/w": np.zeros((5, 300, 200), jnp.bfloat16), "s": np.float32(0)}
    before["h/w"][0, 0, 1] = -np.inf  # A mask, which has not changed.
    after = {"h/w": before["h/w"].copy(), "s": np.float32(np.nan)}
    after["h/w"][4, 299, 7:9] = np.nan
    lines = [" ".join(line.split()) for line in repr(pt.diff(before, form(after))).splitlines()]
    assert lines[1:] == ["h/w gained 2 NaN, first at [4, 299, 7]", "s gained 1 NaN"]
    with raises(
        pt.NonFiniteError, "2 NaN and 1 infinite, of 300,000, first at [0, 0, 1]", "of 1\n"
    ):
        pt.check_finite(form(after))
