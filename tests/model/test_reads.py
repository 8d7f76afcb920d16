"""Reading a scope as a tree: frozen, and stacked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import BOTH_FORMS, EAGER_AND_JIT, both_forms, pairwise

pytestmark = pytest.mark.core

READS = {
    "ravel": lambda s: pt.ravel(s).sum(),
    "norm": pt.norm,
    "dot": lambda s: pt.dot(s, s),
    "leaves": lambda s: jax.tree.leaves(s)[0].sum(),
    "from_tree": lambda s: pt.Params.from_tree(s)[f"{s.path}/w"].sum(),
    "jit": jax.jit(pt.norm),
    "run": lambda s: pt.run(pt.norm, s).out,
    "probe": lambda s: pt.probe(lambda r: r.watch("x", pt.norm(r / s.path)), s)[0]["x"],
}


@pairwise(read=list(READS), through=EAGER_AND_JIT, form=BOTH_FORMS)
def test_no_read_of_a_frozen_scope_has_a_gradient(form, through, read):
    def loss(s):
        return READS[read](s / "live") * READS[read](s.frozen() / "anchor")

    params = form({"live/w": jnp.float32([3, 4]), "anchor/w": jnp.float32([6, 8])})
    _, grads = through(pt.value_and_grad(loss))(params)
    assert grads["anchor/w"].tolist() == [0, 0]
    assert (grads["live/w"] > 0).all()


@both_forms
@pytest.mark.parametrize("chosen", [[0, 3], 2])
def test_a_stack_takes_a_traced_index(form, chosen):
    def loss(s, x, index):
        some = jax.tree.map(lambda leaf: leaf[index], s.stack("q", 5))
        critic = lambda q: pt.layers.dense(q, x, 1)  # noqa: E731
        return (jax.vmap(critic) if index.ndim else critic)(some).sum()

    x, index = np.float32([1, 2, 3]), jnp.asarray(chosen)
    params = jax.jit(lambda key, index: pt.init(loss, key, x, index))(jax.random.key(0), index)
    assert params == pt.init(loss, jax.random.key(0), x, index)
    result, grads = jax.jit(pt.value_and_grad(loss))(form(params), x, index)
    np.testing.assert_allclose(
        result.loss, (x @ np.asarray(params["q/w"])[chosen]).sum(), rtol=1e-5
    )
    assert grads["q/b"][:, 0].tolist() == np.isin(np.arange(5), chosen).tolist()
