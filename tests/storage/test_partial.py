"""What an update or a load leaves out, and how it says so."""

import collections
import dataclasses
import functools
import pickle
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import paramtree as pt
from paramtree.sharding import Placement, split
from tests.helpers import assert_laid_out_alike, assert_same, both_forms, notices, raises


@dataclasses.dataclass(slots=True)
class Slotted:
    inside: object


class Table(dict):
    pass


ONE = np.ones(2, np.float32)
DATA = {
    "slots": Slotted(ONE),
    "deep": types.SimpleNamespace(envs=[{"state": Slotted(jnp.ones(1))}]),
    "subclass": Table(w=1.0),
    "deque": collections.deque([(ONE, 1)]),
    "rewards": collections.deque([{"reward": np.float32(1)}]),
    "nested": Table(inner={"step": 3}),
    "generator": np.random.default_rng(0),
    "random": random.Random(0),
    "callable": type("Scale", (), {"__call__": abs})(),
    "namespace": types.SimpleNamespace(rate=0.1),
    "set": {1, 2},
    "frozen": dataclasses.make_dataclass("Frozen", ["value"], frozen=True)([ONE]),
}
Frozen = dataclasses.make_dataclass("Frozen", ["value"], frozen=True)
MESH = jax.sharding.Mesh(jax.devices(), ("data",))
CONFIG = Frozen({"rate": np.float32(0.1), "more": (Frozen(jax.nn.relu), None, "a")})
CODE = [jnp.tanh, jnp.add, jnp.float32, np.dtype("f2"), functools.partial(max, 1), jax.nn.relu, jnp]
SETTINGS = [CONFIG, *CODE, b"a", slice(2), MESH, jax.P("data"), jax.NamedSharding(MESH, jax.P())]


@pytest.mark.parametrize("kind", DATA)
def test_an_object_with_data_raises_where_it_would_be_left_behind(kind, file):
    tree = {"w": ONE, "settings": SETTINGS}
    assert pt.polyak(tree, source=pt.clone(tree), tau=0.5)["settings"] == SETTINGS
    tree["held"] = DATA[kind]
    opt = pt.Optimizer(pt.optim.sgd(0.1))
    for call in (pt.clone, pt.check_finite, opt.init, lambda x: pt.polyak(x, source=x, tau=0.5)):
        with raises(TypeError, "held  is a", "register_static") as error:
            call(tree)
        assert "settings" not in str(error.value)
    safetensors.numpy.save_file({"w": ONE}, file)
    if kind != "callable":  # It has no attributes, so a file cannot lack anything of it.
        with raises(TypeError, "held  is a"):
            pt.load(file, tree)


@pytest.mark.parametrize("box", [Slotted, lambda x: Frozen(x)], ids=["plain", "frozen"])
def test_an_object_is_looked_at_on_every_call(box):
    def copy(x):
        return pt.copy({"w": ONE, "box": box(x)}, source={"w": ONE, "box": box(x)})

    for _ in range(2):
        copy(None)
        with raises(TypeError, "box  is a", f"register_static({type(box(ONE)).__name__})"):
            copy(ONE)


def test_a_static_object_keeps_its_data():
    @jax.tree_util.register_static
    class Space:
        def __init__(self):
            self.low = ONE

    tree = {"w": ONE, "space": Space()}
    assert pt.clone(tree)["space"] is tree["space"]


def test_where_does_not_hide_what_like_lacks_inside_it(file):
    pt.save(file, {"h/0/w": ONE, "h/0/b": ONE, "h/1/w": ONE, "head/w": np.ones(9, np.float32)})
    like = pt.Params({"h/0/w": jnp.zeros(2), "head/w": jnp.zeros(3)})
    for where in (~pt.match("head"), "h", lambda path: "head" not in path):
        with raises(ValueError, "h/0/b  not in like", "h/1/w  not in like", "strict=False"):
            pt.load(file, like, where=where)
        assert pt.load(file, like, where=where, strict=False) == like.set({"h/0/w": ONE})
    assert pt.load(file, like, where="h/0/w") == like.set({"h/0/w": ONE})


def test_strict_false_lists_what_it_kept_and_dropped(file, caplog):
    pt.save(file, {"fc/w": ONE, "head/kernel": ONE})
    pt.load(file, {"fc/w": ONE, "head/kernel": ONE}, strict=False)
    pt.load(file, {"fc/w": ONE, "head/w": ONE}, where="fc", strict=False)
    assert notices(caplog) == []
    pt.load(file, {"fc/w": ONE, "head/w": ONE}, strict=False)
    (text,) = notices(caplog)
    kept, dropped = text.split("Dropped")
    assert ("head/w" in kept, "head/kernel" in dropped, "fc/w" in text) == (True, True, False)
    pt.load(file, {"head/w": ONE, "fc/w": ONE}, where="**/w", strict=False)
    pt.load(file, {"fc/w": ONE}, where="**", strict=False)
    assert ["head/kernel" in text for text in notices(caplog)] == [True, False, True]


@both_forms
@pytest.mark.parametrize("tx", [pt.optim.adam(0.1), optax.lamb(0.1)], ids=["ours", "optax"])
def test_a_saved_count_is_not_paired_with_new_moments(tmp_path, form, tx):
    file, opt = tmp_path / "a.safetensors", pt.Optimizer(tx)
    first, like = opt.init(form({"a": ONE})), opt.init(form({"a": 0 * ONE, "b": ONE}))
    pt.save(file, stepped := opt.step(first, {"a": ONE}))
    with raises(ValueError, "0/mu/b", "0/nu/b", "where=~pt.match(['opt_state/rules/0'])"):
        pt.load(file, like, strict=False)
    with raises(ValueError, "0/mu/b", "carry=saved"):
        pt.load(file, like, where=~pt.match("**/b"))
    loaded = pt.load(file, like, strict=False, where=~pt.match(["opt_state/rules/0"]))
    assert_same(loaded.opt_state, like.opt_state)
    assert_same(loaded.params["a"], stepped.params["a"])


def test_the_count_of_an_nnx_optimizer_too(tmp_path):
    def optimizer(layers):
        model = nnx.Sequential(*(nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for _ in range(layers)))
        opt = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        opt.update(model, nnx.state(model))
        return opt

    pt.save(file := tmp_path / "a.safetensors", optimizer(1))
    for like in (optimizer(2), nnx.state(optimizer(2))):
        with raises(ValueError, "mu/layers/1/bias", "count"):
            pt.load(file, like, strict=False)


def test_momentum_loads_whole_too_and_parameters_may_have_its_names(tmp_path):
    file, opt = tmp_path / "a.safetensors", pt.Optimizer(pt.optim.sgd(lambda step: 0.1, 0.9))
    pt.save(file, opt.step(opt.init({"a": ONE, "count": jnp.int32(5)}), {"a": ONE}))
    like = opt.init({"a": ONE, "mu": ONE, "count": jnp.int32(0)})
    with raises(ValueError, "trace/mu", "carry=saved"):
        pt.load(file, like, strict=False)
    assert pt.load(file, like, strict=False, where="params").params["count"] == 5


NAMELESS = {
    "tuned": lambda rate: pt.optim.sgd(rate, tunable=True),
    "flattened": lambda rate: optax.flatten(optax.adam(rate)),
    "scheduled": lambda rate: pt.optim.sgd(lambda step: rate),
}


@both_forms
@pytest.mark.parametrize("kind", NAMELESS)
def test_a_rules_state_goes_to_no_rule_of_other_parameters(tmp_path, form, kind):
    file, make, params = tmp_path / "a.safetensors", NAMELESS[kind], form({"a": ONE, "b": ONE})
    opt = pt.Optimizer({"a": make(0.1), "b": make(0.001)})
    swapped = pt.Optimizer({"b": make(0.001), "a": make(0.1)})
    pt.save(file, state := opt.step(opt.init(params), params))
    for strict in (True, False):
        with raises(ValueError, "rules/0", "is for a, and in like for b", "carry=saved"):
            pt.load(file, swapped.init(params), strict=strict)
    with raises(ValueError, "rule 0 is for a", "carry="):
        swapped.step(state, params)
    swapped.step(swapped.init(params, carry=pt.load(file)), params)
    for same in (pt.load(file, opt.init(params)), pickle.loads(pickle.dumps(state))):
        assert_same(opt.step(same, params), opt.step(state, params))
        assert jax.tree.structure(same) == jax.tree.structure(state)


def test_leaves_that_are_only_named_like_adams_load(tmp_path):
    pt.save(file := tmp_path / "a.safetensors", {"t/count": jnp.int32(3), "t/nu": ONE})
    like = {"t": {"count": jnp.int32(0), "mu": ONE, "nu": 0 * ONE}}
    assert pt.load(file, like, strict=False)["t"]["count"] == 3


def test_a_wrong_shape_gets_advice_that_works(file):
    pt.save(file, {"fc/w": np.ones((3, 2), np.float32), "fc/b": ONE})
    like = pt.Params({"fc/w": jnp.zeros((2, 3)), "fc/b": jnp.zeros(2)})
    with raises(ValueError, "reversed", "where=~pt.match(path)") as caught:
        pt.load(file, like, strict=False)
    assert "strict=False" not in str(caught.value)
    assert pt.load(file, like, where=~pt.match("fc/w")) == like.set({"fc/b": ONE})
    assert like.set(pt.map(jnp.transpose, pt.load(file), where="fc/w"))["fc/w"].sum() == 6


def test_a_value_that_overflows_on_its_device_raises(file):
    pt.save(file, {"w": jnp.array([1e6, jnp.inf]), "v": jnp.array([1.0, jnp.inf])})
    like = jax.device_put(dict.fromkeys("wv", jnp.zeros(2, jnp.float16)), jax.devices()[0])
    with raises(ValueError, file.name, "'w'", "1000000", "float16"):
        pt.load(file, like)
    assert pt.load(file, like, where="v")["v"].tolist() == [1, np.inf]


def test_an_abstract_state_keeps_the_layout_that_its_type_has(file):
    mesh, opt = jax.make_mesh((4, 2), ("a", "b")), pt.Optimizer(pt.optim.adam(0.1))
    params = pt.sharding.place(pt.Params({"w": jnp.arange(8.0)}), Placement(mesh, {"w": split(0)}))
    pt.save(file, state := opt.init(params))
    loaded = pt.load(file, like=jax.eval_shape(opt.init, params))
    assert_same(loaded, state)
    assert_laid_out_alike(loaded, state)
