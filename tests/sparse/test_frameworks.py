"""The embedding layers of other frameworks, unchanged."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import paramtree as pt
from tests.helpers import raises
from tests.sparse.dense import KEY, assert_dense_on_rows, compiled

ROWS = 50_000
IDS = np.int32([[7, 2, 49_999], [7, 4, 0]])
OPT = pt.Optimizer(pt.optim.adamw(0.1, eps=1e-2, weight_decay=0.5))


def flax_linen():
    net = linen.Sequential([linen.remat(linen.Embed)(ROWS, 4), linen.Dense(2)])
    return jax.jit(net.init)(KEY, IDS), net.apply, "params/layers_0/embedding"


def linen_in_bfloat16():
    net = linen.Embed(ROWS, 4, dtype=jnp.bfloat16)
    return jax.jit(net.init)(KEY, IDS), lambda v, ids: net.apply(v, ids[0]), "params/embedding"


def flax_nnx():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Embed(ROWS, 4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))
    return net, nnx.jit(lambda net, ids: net(ids)), "layers/0/embedding/value"


def equinox():
    net = eqx.nn.Embedding(ROWS, 4, key=KEY)
    return net, lambda net, ids: jax.vmap(jax.vmap(net))(ids), "weight"


def haiku():
    net = hk.without_apply_rng(hk.transform(lambda ids: hk.Linear(2)(hk.Embed(ROWS, 4)(ids))))
    return jax.jit(net.init)(KEY, IDS), net.apply, "embed/embeddings"


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("build", [flax_linen, linen_in_bfloat16, flax_nnx, equinox, haiku])
def test_a_step_touches_only_the_rows_that_were_looked_up(build):
    tree, apply, table = build()

    def loss(tree, ids):
        return jnp.sin(apply(tree, ids).astype(float)).sum()

    state = OPT.init(tree)
    dense, sparse = (OPT.minimize(loss, scope=False, sparse=x) for x in (None, table))
    new, _ = sparse(state, IDS)
    assert type(new.params) is type(tree)
    rows = IDS[0] if build is linen_in_bfloat16 else IDS
    assert_dense_on_rows(new, dense(state, IDS)[0], state, {table: rows})
    assert compiled(sparse, state, IDS).memory_analysis().temp_size_in_bytes < ROWS


def test_a_table_that_the_loss_changes_in_place_raises():
    def loss(embed, ids):
        rows = embed(ids)
        embed.embedding[...] = embed.embedding[...] / 2
        return rows.sum()

    state = OPT.init(nnx.Embed(8, 2, rngs=nnx.Rngs(0)))
    with raises(ValueError, "embedding/value", "in place"):
        OPT.minimize(loss, scope=False, sparse="embedding")(state, IDS[:, 1])
