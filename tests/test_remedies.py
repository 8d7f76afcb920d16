"""An error's advice, when it is followed, works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import paramtree as pt
from tests.helpers import assert_close, raises

KEY, SGD = jax.random.key(0), pt.optim.sgd(1.0)
NEEDS_FLOATS = {
    "ravel": pt.ravel,
    "ravel_index": pt.ravel_index,
    "unravel": lambda tree, *where: pt.unravel(jnp.zeros(2), tree, *where),
    "value_and_grad": lambda tree, *where: pt.value_and_grad(lambda s: 1.0, *where)(tree),
    "Optimizer": pt.Optimizer(SGD).init,
}


@pytest.mark.parametrize("name", NEEDS_FLOATS)
def test_a_tree_with_nothing_to_train(name):
    call, integers = NEEDS_FLOATS[name], {"n": jnp.arange(2)}
    with raises(ValueError, name, "int32", "astype(float)") as caught:
        call(integers)
    assert "unfreeze" not in str(caught.value)
    floats = pt.Params({path: x.astype(float) for path, x in pt.Params.from_tree(integers).items()})
    with raises(ValueError, "unfreeze") as caught:
        call(floats.freeze("n"))
    call(floats.freeze("n").unfreeze("n"))
    assert ("where=None" in str(caught.value)) == (name != "Optimizer")
    if name != "Optimizer":
        call(floats.freeze("n"), None)
    with raises(ValueError, "holds arrays"):
        call({"n": 1})


def test_a_selection_of_nothing_is_no_matter_of_freezing():
    with raises(ValueError, "where=") as caught:
        pt.copy({"w": 0.0}, source={"w": 1.0}, where=pt.tagged("state"))
    assert "unfreeze" not in str(caught.value)


def test_a_transposed_weight():
    theirs, x = pt.Params({"w": np.arange(6.0).reshape(2, 3), "b": np.zeros(2)}), jnp.ones(3)
    ours = pt.init(pt.layers.dense, KEY, x, 2)
    for call in (lambda p: p, ours.set, lambda p: pt.copy(ours, source=p)):
        with raises(ValueError, "reversed", "jnp.transpose") as caught:
            pt.apply(pt.layers.dense, call(theirs), x, 2)
        assert "pt.init" not in str(caught.value)
        fixed = call(pt.map(jnp.transpose, theirs, where="w"))
        assert pt.apply(pt.layers.dense, fixed, x, 2).tolist() == [3, 12]


def test_a_kernel_in_pytorchs_order():
    rng = np.random.default_rng(0)
    w, x = np.float32(rng.normal(size=(4, 2, 3, 3))), np.float32(rng.normal(size=(1, 2, 5, 5)))

    def convolve(w):
        return pt.apply(pt.layers.conv, {"w": w}, x, 4, 3, use_bias=False, channels_first=True)

    with raises(ValueError, "jnp.moveaxis(w, (0, 1), (-1, -2))"):
        convolve(w)
    assert_close(convolve(jnp.moveaxis(w, (0, 1), (-1, -2))), lax.conv(x, w, (1, 1), "SAME"))


def test_a_tag_that_loaded_parameters_lack(tmp_path):
    np.savez(tmp_path / "a.npz", w=1.0)
    params = pt.load(tmp_path / "a.npz")
    opt = pt.Optimizer(pt.optim.adamw(1.0, weight_decay=0.5, mask=pt.tagged("regularizable")))
    with raises(ValueError, "p.tag(where, tag)") as caught:
        opt.init(params)
    assert "Only Params" not in str(caught.value)
    assert opt.step(opt.init(params.tag("w", "regularizable")), {"w": 0.0}).params["w"] == 0.5


def test_set_with_another_shape():
    params = pt.Params({"w": jnp.ones(2)})
    with raises(ValueError, "pt.merge(p.drop(path), {path: value})"):
        params.set({"w": jnp.ones(3)})
    assert pt.merge(params.drop("w"), {"w": jnp.ones(3)})["w"].shape == (3,)


def test_a_file_with_other_names(tmp_path):
    pt.save(file := tmp_path / "a.safetensors", {"model/w": 1.0})
    with raises(ValueError, ".scope", ".to_tree(like)") as caught:
        pt.load(file, like={"w": 0.0})
    assert "strict=False" not in str(caught.value)
    assert pt.load(file).scope("model").to_tree({"w": 0.0}) == {"w": 1}


def test_a_negative_id():
    with raises(ValueError, "-1", "0 or more"):
        pt.apply(pt.layers.embedding, {"w": jnp.ones((2, 1))}, [-1], 2, 1)
