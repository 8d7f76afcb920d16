"""An error's advice, when it is followed, works."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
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
    call(floats := pt.merge(pt.Params(integers).drop("n"), {"n": integers["n"].astype(float)}))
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


def test_another_shape_or_dtype_is_no_missing_path():
    params, longer = pt.Params({"w": jnp.ones(2), "b": 0.0}).freeze("w"), {"w": jnp.ones(3)}
    with raises(ValueError, "pt.map(lambda _: value, p, where=path)"):
        params.set(longer)
    grown = pt.map(lambda _: longer["w"], params, where="w")
    assert (grown["w"].shape, grown.tags("w")) == ((3,), set())
    with raises(ValueError, "where=~pt.match(path)"):
        pt.copy(params, source=grown)
    assert pt.copy(params, source=grown, where=~pt.match("w")) == params
    with raises(ValueError, ".astype") as caught:
        pt.copy(params, source={"w": jnp.arange(2), "b": 0.0})
    assert "where=" not in str(caught.value)


def test_a_rate_that_is_passed_as_a_keyword():
    for tx in (SGD, optax.inject_hyperparams(pt.optim.sgd)(1.0)):
        state = (opt := pt.Optimizer(tx)).init({"w": 1.0})
        with raises(TypeError, "learning_rate", "opt.tune(state, name=value)"):
            opt.step(state, {"w": 1.0}, learning_rate=0.5)
    assert opt.step(opt.tune(state, learning_rate=0.5), {"w": 1.0}).params["w"] == 0.5


def test_optional_selectors_in_a_list():
    mask = [pt.match(pattern, optional=True) for pattern in ("a", "b")]
    opt = pt.Optimizer(pt.optim.adamw(1.0, weight_decay=0.5, mask=mask))
    assert opt.step(opt.init({"w": 1.0}), {"w": 0.0}).params["w"] == 1


def test_patterns_and_prefixes():
    params = pt.Params({"fc/w": 1.0, "b": 0.0})
    with raises(ValueError, "'(.*/)?'"):
        params.select(re.compile("w"))
    assert list(params.select(re.compile("(.*/)?w"))) == ["fc/w"]
    with raises(ValueError, "path.removeprefix('fc/')"):
        params.rename({"fc": ""})
    assert list(params.rename(lambda path: path.removeprefix("fc/"))) == ["b", "w"]


def test_a_file_with_other_names(tmp_path):
    pt.save(file := tmp_path / "a.safetensors", {"model/w": 1.0})
    with raises(ValueError, "scope=", "via=pt.Conversion") as caught:
        pt.load(file, like={"w": 0.0})
    assert "strict=False" not in str(caught.value)
    assert "to_tree" not in str(caught.value)
    assert pt.load(file, like={"w": 0.0}, scope="model") == {"w": 1}
    assert pt.load(file, like={"w": 0.0}, via=pt.Conversion({"w": "model.w"})) == {"w": 1}


def test_a_negative_id():
    with raises(ValueError, "-1", "0 or more"):
        pt.apply(pt.layers.embedding, {"w": jnp.ones((2, 1))}, [-1], 2, 1)
