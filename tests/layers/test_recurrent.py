from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from paramtree import layers
from tests.helpers import assert_close, both_axis_types, named, raises, reference

pytestmark = pytest.mark.core

KEY = jax.random.key(0)
PATHS = {
    "weight_ih": "input/w",
    "bias_ih": "input/b",
    "weight_hh": "hidden/w",
    "bias_hh": "hidden/b",
}
both_cells = pytest.mark.parametrize("name", ["gru", "lstm"])


def from_pytorch(weights):
    return pt.Params({PATHS[name]: np.float32(value).T for name, value in weights.items()})


def state_of(name, h):
    return h if name == "gru" else (h, h)


def unroll(cell, s, xs, start):
    """The sum of the last h, and the state after each step."""
    last, states = lax.scan(lambda state, x: (cell(s, x, state),) * 2, start, xs)
    return jax.tree.leaves(last)[0].sum(), states


@both_cells
def test_states_and_gradients_are_those_of_pytorch(name):
    recorded, fn = reference("pytorch_cells")[name], partial(unroll, getattr(layers, name))
    xs, start, states = (np.float32(recorded[key]) for key in ("xs", "start", "states"))
    if name == "lstm":
        start, states = tuple(start), tuple(states.swapaxes(0, 1))
    params = pt.init(fn, KEY, xs, start).set(from_pytorch(recorded["weights"]))
    result, grads = jax.jit(pt.value_and_grad(fn, has_aux=True))(params, xs, start)
    assert_close(result.aux, states, 2e-6)
    assert_close(grads, from_pytorch(recorded["gradients"]), 2e-6)


@both_cells
def test_the_arguments_reach_both_layers_and_the_state_keeps_its_dtype(name):
    ones, twos = pt.initializers.ones(), pt.initializers.constant(2)
    cell = partial(getattr(layers, name), w_init=ones, b_init=twos, dtype=jnp.float16)
    x, state = jnp.ones((5, 3)), state_of(name, jnp.zeros(2, jnp.bfloat16))
    params = pt.init(cell, KEY, x, state)
    assert list(params.select(pt.tagged("regularizable"))) == ["hidden/w", "input/w"]
    for path, leaf in params.items():
        assert (leaf.dtype, set(leaf.ravel().tolist())) == (jnp.float16, {1 + path.endswith("b")})
    for new in jax.tree.leaves(jax.eval_shape(partial(pt.apply, cell), params, x, state)):
        assert (new.shape, new.dtype) == ((5, 2), jnp.bfloat16)


@both_cells
@both_axis_types
def test_a_split_batch_and_split_weights_give_the_same_state(name, mesh):
    x, h = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
    cell, state = getattr(layers, name), state_of(name, h)
    params, step = pt.init(cell, KEY, x, state), jax.jit(partial(pt.apply, cell))
    placement = pt.sharding.Placement(mesh, {"**/w": pt.sharding.split(1, "model")})
    placed = pt.sharding.place(params, placement), *jax.device_put((x, state), named(mesh, "data"))
    assert_close(step(*placed), step(params, x, state))


@pytest.mark.parametrize(
    ("name", "state", "phrase"),
    [
        ("gru", np.zeros((1, 5, 2)), "take [0]"),
        ("gru", np.zeros((4, 2)), "x has shape (5, 3) and h (4, 2)"),
        ("gru", np.zeros((5, 2), int), ".astype(float)"),
        ("gru", None, "jnp.zeros((batch, size))"),
        ("lstm", np.zeros((2, 5, 2)), "a tuple (h, c)"),
        ("lstm", (np.zeros((5, 2)), np.zeros((5, 1))), "one size"),
    ],
)
def test_a_state_that_does_not_fit_raises(name, state, phrase):
    with raises(ValueError, f"{name} at 'cell'", phrase):
        pt.specs(lambda s: getattr(layers, name)(s / "cell", jnp.ones((5, 3)), state))
