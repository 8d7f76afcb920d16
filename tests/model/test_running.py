import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import assert_close, both_forms, raises

pytestmark = pytest.mark.core

KEY, ONES = jax.random.key(0), pt.initializers.ones()


def affine(s, x):
    return s.param("a", (), ONES) * x + (s / "out").param("b", (), ONES)


@both_forms
def test_apply_reads_the_stored_dtype(form):
    params = form(pt.clone(pt.Params({"a": 2.0, "out/b": 3.0}).freeze("a"), dtype=jnp.bfloat16))
    out = pt.apply(affine, params, x=jnp.bfloat16(4))
    assert (out, out.dtype) == (11, jnp.bfloat16)


def test_a_missing_or_reshaped_variable_raises():
    with raises(KeyError, "'out/b'", "did you mean 'out/bb'", "pt.init"):
        pt.apply(affine, {"a": 1.0, "out": {"bb": 1.0}}, 1.0)
    with raises(ValueError, "'a'", "(2,)", "()"):
        pt.apply(affine, {"a": jnp.ones(2), "out/b": 1.0}, 1.0)


def test_a_scope_is_a_pytree_of_the_leaves_below_it():
    assert pt.apply(
        lambda s: jax.tree.leaves(s / "out"), {"a": 2.0, "out/b": 3.0, "outer": 4.0}
    ) == [3]


def test_stack_gives_layers_to_scan_and_members_to_vmap():
    def model(s, x):
        def member(s):
            return lax.scan(
                lambda x, layer: (pt.layers.dense(layer, x, 2), None), x, s.stack("deep", 3)
            )[0]

        return jax.vmap(member)(s.stack("twin", 2))

    x = np.array([1.0, -2.0], np.float32)
    params = pt.init(model, KEY, x)
    w = np.asarray(params["twin/deep/w"])
    assert w.shape == (2, 3, 2, 2)
    assert len(np.unique(w)) == w.size
    np.testing.assert_allclose(
        pt.apply(model, params, x), [x @ m[0] @ m[1] @ m[2] for m in w], rtol=1e-5
    )


def test_a_stacked_slice_has_its_own_fans():
    params = pt.init(
        lambda s: s.stack("l", 16).param("w", (64, 32), pt.initializers.lecun_normal()), KEY
    )
    assert np.var(params["l/w"]) == pytest.approx(1 / 64, rel=0.05)
    with raises(ValueError, "'l'", "vmap"):
        pt.init(lambda s: pt.layers.dense(s.stack("l", 2), jnp.ones(3), 2), KEY)


@both_forms
def test_only_the_selected_leaves_are_differentiated(form):
    params = form(pt.Params({"a": 2.0, "out/b": 3.0, "unused": 1.0, "n": 1}).freeze("out"))
    result, grads = pt.value_and_grad(lambda s, x: (affine(s, x) ** 2, "aux"), has_aux=True)(
        params, 4.0
    )
    assert (result.loss, result.aux, type(grads)) == (121, "aux", type(params))
    assert dict(grads) == {"a": 88, "unused": 0}
    filled = pt.value_and_grad(affine, ["out", "n"], fill=True)(params, 4.0)[1]
    assert jax.tree.structure(filled) == jax.tree.structure(params)
    assert_close(filled, {"a": 0.0, "n": np.int32(0), "out/b": 1.0, "unused": 0.0})


def test_a_frozen_scope_passes_no_gradient():
    params = pt.Params({"a": 2.0, "out/b": 3.0})
    grads = pt.value_and_grad(lambda s: affine(s.frozen(), affine(s, 4.0)))(params)[1]
    assert dict(grads) == {"a": 8, "out/b": 2}


def test_a_loss_that_is_no_scalar_or_an_empty_selection_raises():
    params = pt.Params({"a": 2.0, "out/b": 3.0})
    with raises(ValueError, "float32[1]", "jnp.mean"):
        pt.value_and_grad(affine)(params, jnp.ones(1))
    with raises(ValueError, "pair"):
        pt.value_and_grad(affine, has_aux=True)(params, 1.0)
    with raises(ValueError, "unfreeze"):
        pt.value_and_grad(affine)(params.freeze("**"), 1.0)
