import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import raises

pytestmark = pytest.mark.core

NORMAL = pt.initializers.normal(1.0)


def evaluate(layer, space, kernel, strides, dilation, groups, padding, first):
    """A random input and the layer's output, both with channels last, and its variables."""
    last = np.float32(np.random.default_rng(0).normal(size=(2, *space, 4)))
    x = np.moveaxis(last, -1, 1) if first else last
    kw = {"strides": strides, "dilation": dilation, "groups": groups, "padding": padding}
    table = pt.specs(layer, x, 6, kernel, channels_first=first, **kw)
    rng = np.random.default_rng(1)
    params = {path: np.float32(rng.normal(size=spec.shape)) for path, spec in table.items()}
    y = np.asarray(
        jax.jit(lambda p: pt.apply(layer, p, x, 6, kernel, channels_first=first, **kw))(params)
    )
    return last, np.moveaxis(y, 1, -1) if first else y, np.float64(params["w"]), params["b"]


def per_group(x, w, groups):
    return np.concatenate(
        [a @ b for a, b in zip(np.split(x, groups, -1), np.split(w, groups, -1), strict=True)], -1
    )


CASES = [
    ((7,), (3,), (1,), (1,), 1, "SAME", [(1, 1)]),
    ((6,), (3,), (2,), (1,), 2, "same", [(0, 1)]),
    ((7, 6), (3, 2), (2, 1), (1, 2), 1, "VALID", [(0, 0), (0, 0)]),
    ((5, 6), (2, 3), (3, 2), (2, 1), 2, [(1, 0), 2], [(1, 0), (2, 2)]),
    ((4, 3, 5), (2, 3, 3), (1, 2, 2), (1, 1, 1), 2, 1, [(1, 1)] * 3),
]
cases = pytest.mark.parametrize(
    ("space", "kernel", "strides", "dilation", "groups", "padding", "pads"), CASES
)


@cases
@pytest.mark.parametrize("first", [False, True])
def test_conv_is_a_sum_over_windows(space, kernel, strides, dilation, groups, padding, pads, first):
    x, y, w, b = evaluate(pt.layers.conv, space, kernel, strides, dilation, groups, padding, first)
    padded = np.pad(x, [(0, 0), *pads, (0, 0)])
    out = (np.array(padded.shape[1:-1]) - (np.array(kernel) - 1) * dilation - 1) // strides + 1
    expected = np.zeros((2, *out, 6)) + b
    for i, k in itertools.product(np.ndindex(*out), np.ndindex(*kernel)):
        expected[:, *i] += per_group(
            padded[:, *(np.multiply(i, strides) + np.multiply(k, dilation))], w[k], groups
        )
    assert w.shape == (*kernel, 4 // groups, 6)
    np.testing.assert_allclose(y, expected, atol=1e-4)


@cases
@pytest.mark.parametrize("first", [False, True])
def test_conv_transpose_scatters_each_position(
    space, kernel, strides, dilation, groups, padding, pads, first
):
    x, y, w, b = evaluate(
        pt.layers.conv_transpose, space, kernel, strides, dilation, groups, padding, first
    )
    whole = (np.array(space) - 1) * strides + (np.array(kernel) - 1) * dilation + 1
    expected = np.zeros((2, *whole, 6)) + b
    for i, k in itertools.product(np.ndindex(*space), np.ndindex(*kernel)):
        expected[:, *(np.multiply(i, strides) + np.multiply(k, dilation))] += per_group(
            x[:, *i], w[k], groups
        )
    kept = [slice(low, n - high) for n, (low, high) in zip(whole, pads, strict=True)]
    np.testing.assert_allclose(y, expected[:, *kept], atol=1e-4)


def shape(layer, x_shape, *args, **kw):
    x = jnp.zeros(x_shape)
    return jax.eval_shape(
        lambda: pt.apply(layer, pt.init(layer, jax.random.key(0), x, *args, **kw), x, *args, **kw)
    ).shape


def test_output_shapes():
    assert shape(pt.layers.conv, (5, 5, 2), 3, (3, 3)) == (5, 5, 3)
    assert shape(pt.layers.conv, (7, 2, 5, 2), 3, (3,), use_bias=False) == (7, 2, 5, 3)
    assert shape(pt.layers.conv_transpose, (1, 5, 2), 3, 1, strides=3) == (1, 15, 3)
    assert shape(
        pt.layers.conv_transpose, (1, 5, 2), 3, 3, strides=2, padding=1, output_padding=1
    ) == (1, 10, 3)


@pytest.mark.parametrize(
    ("x_shape", "kw", "phrase"),
    [
        ((2, 4), {}, "1 to 3 axes"),
        ((1, 5, 4), {"groups": 3}, "groups=3"),
        ((1, 5, 4), {"strides": (1, 1)}, "strides"),
        ((1, 5, 4), {"padding": "FULL"}, "padding"),
        ((1, 2, 4), {"padding": "VALID"}, "does not fit"),
    ],
)
def test_bad_geometry_names_the_scope(x_shape, kw, phrase):
    with raises(ValueError, "'c1'", phrase):
        pt.specs(lambda s, x: pt.layers.conv(s / "c1", x, 6, 3, **kw), jnp.zeros(x_shape))
