"""The gradient of a 16-bit table counts every lookup of a run. A bfloat16 sum stalls at 256."""

import jax
import jax.numpy as jnp
import pytest

import paramtree as pt

pytestmark = pytest.mark.core

IDS = jnp.zeros((1024, 1), int)


def total(s, ids):
    return pt.layers.embedding(s / "table", ids, 4, 2).astype(jnp.float32).sum()


def scanned(step):
    def model(s):
        return jax.lax.scan(lambda so_far, ids: (so_far + step(s, ids), None), 0.0, IDS)[0]

    return model


MODELS = {
    "scan": scanned(total),
    "remat": scanned(lambda s, ids: jax.checkpoint(lambda ids: total(s, ids))(ids)),
    "inner run": scanned(lambda s, ids: pt.run(total, s.with_state({}), ids).out),
    # In the backward pass the large term comes first, and each 1 is lost beside it.
    "calls": lambda s: sum(total(s, IDS[:n]) for n in [1] * 8 + [1016]),
}


@pytest.mark.slow
@pytest.mark.parametrize("through", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("model", MODELS)
def test_every_lookup_counts(model, through):
    params = pt.Params({"table/w": jnp.ones((4, 2), jnp.bfloat16)})
    gradient = jax.value_and_grad(lambda p: pt.run(MODELS[model], p).out)
    with jax.checking_leaks():
        value, grads = through(gradient)(params)
    assert value == 2048
    assert grads["table/w"].tolist() == [[1024, 1024], [0, 0], [0, 0], [0, 0]]


def test_a_frozen_read_adds_nothing():
    model = scanned(lambda s, ids: total(s, ids) + total(s.frozen(), ids))
    params = pt.Params({"table/w": jnp.ones((4, 2), jnp.bfloat16)})
    assert jax.grad(lambda p: pt.apply(model, p))(params)["table/w"][0, 0] == 1024
