"""A save keeps all that a tree holds, or raises."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import json
import logging
import pathlib
import random
import types
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import paramtree as pt
from tests.helpers import ROOT, assert_same, host, notices, raises
from tests.storage.test_round_trip import fixture_state

ONE = np.ones(2, np.float32)


@dataclasses.dataclass
class Progress:
    frames: object = 0
    returns: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    inside: object


class Pair(NamedTuple):
    left: object
    right: object


class Table(dict):
    pass


class Replay:
    def __init__(self, rows):
        self.rows = rows


class Marker:
    pass


Phase = enum.IntEnum("Phase", ["WARMUP", "FINETUNE"])
Mode = enum.StrEnum("Mode", ["TRAIN", "EVAL"])
Rate = enum.Enum("Rate", {"LOW": 0.1, "HIGH": (1, 2)})
Parts = enum.Flag("Parts", ["ACTOR", "CRITIC", "TARGET"])


def same(a, b):
    """Equal types and contents, by plain Python."""
    if isinstance(a, jax.Array):
        return (a.dtype, a.shape, host(a).tobytes()) == (b.dtype, b.shape, host(b).tobytes())
    if isinstance(a, (np.ndarray, np.generic)):
        mask = np.ma.getmaskarray(a).tolist() == np.ma.getmaskarray(b).tolist()
        return mask and (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    if type(a) is not type(b):
        return False
    if dataclasses.is_dataclass(a):
        return all(same(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(a))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or repr(a) == repr(b)


def arrays(make, *dtypes):
    def pair(dtype, shape, seed):
        values = np.random.default_rng(seed).integers(1, 7, shape)
        return make(values.astype(dtype)), make(np.zeros(shape, dtype))

    shapes = st.sampled_from([(), (0, 2), (3,), (2, 2)])
    return st.builds(pair, st.sampled_from(dtypes), shapes, st.integers(0, 9))


def beside(values, fresh):
    return values.map(lambda value: (value, fresh))


# Each strategy gives what is saved, and what a program that has just started would pass as like.
KEPT = st.one_of(
    arrays(jnp.asarray, np.float32, jnp.bfloat16, np.int8, bool, np.complex64, jnp.int4),
    arrays(np.asarray, np.float64, np.int64, np.uint8, np.complex128),
    st.integers(1, 9).map(lambda seed: (jax.random.key(seed), jax.random.key(0))),
    beside(st.floats(), 0.0),
    beside(st.integers(-(2**63), 2**64 - 1), 0),
    beside(st.complex_numbers(), 0j),
    beside(st.just(True), False),
    beside(st.text(st.characters()), "fresh"),
    beside(st.binary(), b"fresh"),
    beside(st.just(Phase.FINETUNE), Phase.WARMUP),
    beside(st.just(Mode.EVAL), Mode.TRAIN),
    beside(st.just(Rate.HIGH), Rate.LOW),
    beside(st.sampled_from([Parts(0), Parts.CRITIC | Parts.TARGET]), Parts.ACTOR),
    st.sampled_from([(None, "fresh"), (None, 3), ("text", None), (None, None)]),
    st.sampled_from([(0.9, None), (2**40, None), (1.5, 0), (3, 0.0), (7, False), (True, 0)]),
    st.sampled_from([jax.nn.relu, len, jnp.float32, np.dtype("f2"), Table]).map(lambda f: (f, f)),
)
OBJECTS = {
    "namespace": argparse.Namespace(rate=0.1),
    "deep": types.SimpleNamespace(envs=[{"state": Slotted(jnp.ones(1))}]),
    "subclass": Table(w=1.0),
    "deque": collections.deque([(ONE, 1)]),
    "set": {"seen"},
    "range": range(3),
    "path": pathlib.PurePath("data/shard-7"),
    "bytearray": bytearray(2),
    "generator": np.random.default_rng(0),
    "random": random.Random(0),
    "date": datetime.date(2020, 1, 1),
    "half filled": Replay([ONE] * 500 + [None] * 500),
    "filled at the end": Replay([[] for _ in range(5000)] + [ONE]),
    "counter": Replay(7),
    "masked": np.ma.array([1.0, 99.0], mask=[False, True]),
    "texts": np.array(["a"]),
    "huge": 2**64,
}
REFUSED = beside(st.sampled_from(list(OBJECTS.values())), 0)


def trees(leaves):
    def wrapped(make):
        return lambda pairs: tuple(make(*(pair[side] for pair in pairs)) for side in (0, 1))

    def branches(children):
        two, few = st.tuples(children, children), st.lists(children, max_size=3)
        return st.one_of(
            few.map(wrapped(lambda *xs: list(xs))),
            few.map(wrapped(lambda *xs: xs)),
            few.map(wrapped(lambda *xs: dict(zip(["a", "b.c", "ü"], xs, strict=False)))),
            two.map(wrapped(Pair)),
            two.map(wrapped(Progress)),
            st.tuples(children).map(wrapped(Slotted)),
        )

    return st.recursive(leaves, branches, max_leaves=12)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "examples"), [("a.safetensors", 300), ("a", 20)])
def test_every_kind_of_leaf_comes_back_equal(tmp_path, name, examples):
    @settings(max_examples=examples)
    @given(trees(KEPT))
    def check(pair):
        saved, fresh = ({"x": side} for side in pair)
        pt.save(tmp_path / name, saved)
        assert same(saved, pt.load(tmp_path / name, like=fresh))

    check()


@pytest.mark.slow
@settings(max_examples=100)
@given(trees(KEPT | REFUSED))
def test_a_step_comes_back_equal_or_its_save_raises(tmp_path_factory, pair):
    saved, fresh = ({"x": side} for side in pair)
    checkpoints = pt.Checkpoints(tmp_path_factory.mktemp("run"))
    try:
        checkpoints.save(1, saved)
    except pt.ArgumentTypeError:
        assert checkpoints.steps == []
    else:
        assert same(saved, checkpoints.load(fresh)[1])


@pytest.mark.parametrize("kind", OBJECTS)
def test_any_other_object_with_data_raises_and_the_old_file_stays(tmp_path, kind):
    pt.save(file := tmp_path / "a.safetensors", {"w": ONE})
    for tree in ({"held": OBJECTS[kind]}, {"held": Progress(0, [OBJECTS[kind]])}):
        with raises(TypeError, "held"):
            pt.save(file, tree)
    assert list(pt.load(file)) == ["w"]


def test_code_and_empty_objects_come_from_like(tmp_path, caplog):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    code = [jnp.tanh, jnp.add, jax.jit(abs), functools.partial(max, 1), jnp, mesh, Marker()]
    tree = {"w": ONE, "code": code, "replay": collections.deque()}
    pt.save(file := tmp_path / "a.safetensors", tree)
    assert pt.load(file, tree)["code"] == code
    assert notices(caplog) == []
    tree["replay"].append(ONE)
    with raises(TypeError, "replay  is a deque", "list(queue)"):
        pt.save(file, tree)
    with raises(TypeError, "log  is a Logger"):
        pt.save(file, {"log": logging.getLogger("agent")})


@pytest.mark.parametrize("mode", ["ref", "hijax"])
def test_mutable_nnx_variables_raise_with_a_remedy_that_works(tmp_path, mode):
    if not hasattr(nnx, "with_vars"):
        pytest.skip("this Flax has no such variables")
    with nnx.var_defaults(**{mode: True}):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    with raises(TypeError, "kernel", "nnx.with_vars(model, ref=False, hijax=False)"):
        pt.save(tmp_path / "a.safetensors", model)
    pt.save(tmp_path / "a.safetensors", nnx.with_vars(model, ref=False, hijax=False))
    assert_same(pt.load(tmp_path / "a.safetensors"), nnx.Linear(3, 2, rngs=nnx.Rngs(0)))


def test_a_dataclass_keeps_what_its_post_init_has_set_and_like_is_unchanged(file):
    @dataclasses.dataclass
    class Config:
        width: int

        def __post_init__(self):
            self.depth = self.width // 2

        @functools.cached_property
        def size(self):
            return self.width * self.depth

    saved, like = Config(8), Config(2)
    saved.depth += 1
    assert like.size == 2
    pt.save(file, saved)
    found = pt.load(file, like)
    assert (found.width, found.depth, found.size, like.width) == (8, 5, 40, 2)
    assert pt.load(file) == pt.Params({"width": 8, "depth": 5})


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.__repr__,
        lambda x: lambda: x.frames,
        lambda x: lambda own=x: own.frames,
        lambda x: functools.partial(repr, x),
        lambda x: jax.jit(x.__repr__),
    ],
    ids=["method", "closure", "default", "partial", "jit"],
)
def test_a_function_that_would_go_on_using_the_old_dataclass_raises(tmp_path, make):
    agent, file = Progress(7, make(Progress())), tmp_path / "a.safetensors"
    pt.save(file, agent)
    agent.returns = make(agent)
    for call in (pt.save, pt.load):
        with raises(TypeError, "returns  uses this Progress", "methods of the class"):
            call(file, agent)


def test_keys_that_jax_cannot_sort_are_refused_by_path(tmp_path):
    with raises(TypeError, "'config/frames'", "strings as its keys"):
        pt.save(tmp_path / "a.safetensors", {"config": Progress({Rate.LOW: 1, Rate.HIGH: 2})})


def test_a_number_too_large_for_params_raises_with_a_remedy_that_works(tmp_path):
    pt.save(file := tmp_path / "a.safetensors", {"w": ONE, "config": Progress(10**10)})
    with raises(ValueError, "config/frames", "pass where="):
        pt.load(file)
    assert list(pt.load(file, where=~pt.match("config"))) == ["w"]


@pytest.mark.parametrize(
    ("saved", "like", "phrase"),
    [
        ("a", 1, "like int, the file 'a'"),
        (1, "a", "like str, the file int64"),
        ("a", ONE, "like ndarray, the file 'a'"),
        (b"a", "a", "like str, the file b'a'"),
        (Mode.EVAL, Phase.WARMUP, "like Phase, the file EVAL"),
        (Mode.EVAL, None, "like NoneType, the file EVAL"),
        (None, ONE, "not in the file"),
        (ONE, None, "not in like"),
        (["a", "b"], ["a"], "x/1  not in like"),
        (["a"], ["a", "b"], "x/1  not in the file"),
        ([], [1], "x/0  not in the file"),
        (None, Progress(), "x/frames  not in the file"),
    ],
    ids=range(12),
)
def test_a_value_that_like_cannot_take_raises(tmp_path, saved, like, phrase):
    pt.save(file := tmp_path / "a.safetensors", {"w": ONE, "x": saved})
    with raises(ValueError, phrase):
        pt.load(file, {"w": ONE, "x": like})
    assert same(pt.load(file, {"w": ONE, "x": like}, where="w")["x"], like)


def test_where_and_scope_reach_strings(file):
    pt.save(file, {"data": {"cursor": "shard-7", "epoch": 2}, "name": "sac"})
    like = {"data": {"cursor": "", "epoch": 0}, "name": ""}
    assert pt.load(file, like, where="**/cursor") == like | {
        "data": {"cursor": "shard-7", "epoch": 0}
    }
    assert pt.load(file, like["data"], scope="data") == {"cursor": "shard-7", "epoch": 2}
    assert pt.load(file, "", scope="name") == "sac"
    with raises(ValueError, "like=''"):
        pt.load(file, scope="name")


def test_what_an_older_file_lacks_comes_from_like():
    new = {"cursor": "start", "progress": Progress(0, [0.5]), "phase": Phase.WARMUP}
    for name in ("training", "training.safetensors"):
        file = ROOT / "tests" / "data" / "format1" / name
        for where in (None, ~pt.match("progress"), ~pt.match(["progress/frames", "cursor"])):
            found = pt.load(file, fixture_state() | new, where=where)
            assert {key: found[key] for key in new} == new


def test_the_half_of_an_equinox_model_does_not_blank_the_rest(tmp_path):
    model = eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.25)])
    pt.save(file := tmp_path / "a.safetensors", eqx.filter(model, eqx.is_array))
    assert pt.load(file, model).layers[1].p == 0.25


def test_the_manifest_holds_values_as_the_manual_describes(tmp_path):
    tree = {"s": "ü", "b": b"\xff", "e": [Phase.WARMUP, Parts(3)], "n": None}
    tree["c"] = Slotted({"z": 1, "a": ()})
    pt.save(tmp_path / "a.safetensors", tree)
    with safetensors.safe_open(tmp_path / "a.safetensors", "numpy") as file:
        manifest = json.loads(file.metadata()["paramtree"])
    members = {"e/0": {"enum": "WARMUP"}, "e/1": {"enum": 3}}
    assert manifest["values"] == {"s": "ü", "b": {"bytes": "/w=="}, "n": None, **members}
    assert manifest["lengths"] == {"e": 2, "c/inside/a": 0}
    containers = {
        "": "dict",
        "e": "list",
        "c": "Slotted",
        "c/inside": "dict",
        "c/inside/a": "tuple",
    }
    assert manifest["types"] == containers | {"e/0": "Phase", "e/1": "Parts"}
    assert (manifest["empty"], manifest["orders"]) == (["c/inside/a"], {"c/inside": ["z", "a"]})


def nested(depth, make):
    return functools.reduce(lambda inner, _: make(inner), range(depth), 1.0)


@pytest.mark.parametrize("make", [lambda x: [x], Slotted], ids=["list", "dataclass"])
def test_a_tree_may_be_128_levels_deep(file, make):
    pt.save(file, nested(128, make))
    assert pt.load(file, nested(128, make)) == nested(128, make)
    for depth in (129, 100_000):
        with raises(ValueError, "over 128 levels deep"):
            pt.save(file, nested(depth, make))


def test_a_tree_that_holds_itself_is_refused(tmp_path):
    loop, config = {"w": ONE}, Progress()
    loop["a"] = loop["b"] = loop
    config.frames = config.returns = config
    for tree, path in ((loop, "a/a/a"), (config, "frames/frames")):
        with raises(ValueError, path, "holds itself"):
            pt.Checkpoints(tmp_path).save(1, tree)


@pytest.mark.slow
def test_what_is_too_large_for_a_header_is_refused_by_name(tmp_path):
    checkpoints, quotes = pt.Checkpoints(tmp_path), '"' * 26_000_000  # Each takes four bytes.
    with raises(ValueError, "100,000,000 bytes", "metadata takes"):
        checkpoints.save(1, {"w": ONE}, metadata={"log": quotes})
    with raises(ValueError, "100,000,000 bytes", "'log' takes"):
        checkpoints.save(1, {"log": quotes})
    checkpoints.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.msgpack", "a.npz", "flax_model.msgpack.index.json"])
def test_no_directory_gets_the_name_of_another_format(tmp_path, name):
    with raises(ValueError, name, "End the name in .safetensors"):
        pt.save(tmp_path / name, {"w": ONE})
    assert not list(tmp_path.iterdir())


# What comes back is equal to what was saved, or the load raises.


@dataclasses.dataclass
class Other:
    frames: object = 0
    returns: object = None


Cosine, Linear = (
    jax.tree_util.register_dataclass(dataclasses.make_dataclass(name, ["rate"]))
    for name in ("Cosine", "Linear")
)


@dataclasses.dataclass
class Nothing:
    pass


@dataclasses.dataclass
class Blank:
    pass


@pytest.mark.parametrize("wrap", [lambda x: x, Slotted], ids=["bare", "in a dataclass"])
@pytest.mark.parametrize(
    ("saved", "like", "phrase"),
    [
        (Progress(), Other(), "like Other, the file Progress"),
        (Nothing(), Blank(), "like an empty Blank, the file an empty Nothing"),
        (Nothing(), None, "like None, the file an empty Nothing"),
        (Mode.EVAL, enum.Enum("Kind", ["EVAL"]).EVAL, "like Kind, the file Mode"),
        ([], None, "like None, the file an empty list"),
        (None, [], "like an empty list, the file None"),
        ({}, [], "like an empty list, the file an empty dict"),
        (set(), None, "the file an empty set"),
        (None, set(), "like an empty set"),
        (set(), slice(2), "not in the file"),
        ([None, None], [None], "the file None, not in like"),
        ([None], [None, None], "like None, not in the file"),
        ({"a": [], "b": "x"}, {"b": ""}, "the file an empty list, not in like"),
        ({"b": "x"}, {"a": None, "b": ""}, "like None, not in the file"),
        ({"b": "x"}, {"a": "gone", "b": ""}, "not in the file"),
        ({"b": 1}, {"a": 7, "b": 0}, "not in the file"),
        ({}, {"a": Progress()}, "not in the file"),
        ([1], [0, Progress()], "not in the file"),
        (None, jnp.float16, "like code, the file None"),
        (jax.nn.relu, None, "like None, the file code"),
        (Cosine(0.1), Linear(0.2), "like Linear, the file Cosine"),
        (Slotted(Slotted(5)), Slotted({"inside": 0}), "like dict, the file Slotted"),
    ],
    ids=range(22),
)
def test_what_would_come_back_changed_raises_unless_it_is_allowed(
    tmp_path, caplog, wrap, saved, like, phrase
):
    pt.save(file := tmp_path / "a.safetensors", {"w": ONE, "x": wrap(saved)})
    like = {"w": 0 * ONE, "x": wrap(like)}
    with raises(ValueError, phrase, "strict=False"):
        pt.load(file, like)
    assert same(pt.load(file, like, where="w"), like | {"w": ONE})
    assert not notices(caplog)
    assert same(pt.load(file, like, strict=False)["w"], ONE)
    assert "  x" in notices(caplog)[0]


@pytest.mark.parametrize("kind", [set, collections.deque])
def test_a_container_that_was_empty_does_not_come_back_with_likes_items(tmp_path, kind):
    pt.save(file := tmp_path / "a.safetensors", Progress(kind()))
    with raises(TypeError, f"frames  is a {kind.__name__}"):
        pt.load(file, Progress(kind([1])))


def test_containers_in_a_dataclass_keep_their_order_and_their_type(file):
    phases = {"warmup": 10, "main": (1, [2]), "cool": collections.OrderedDict(z=1, a=2)}
    like = {"cool": collections.OrderedDict(a=0, z=0), "warmup": 0, "main": [0, (0,)]}
    pt.save(file, Progress(phases, Pair({2: "b", 1: "a"}, ())))
    found = pt.load(file, Progress(like, Pair({1: "", 2: ""}, [])))
    assert repr(found) == repr(Progress(phases, Pair({2: "b", 1: "a"}, ())))
    assert repr(pt.load(file, Progress(like, None), where="frames/warmup").frames) == repr(
        {"warmup": 10, "main": [0, (0,)], "cool": collections.OrderedDict(a=0, z=0)}
    )


@pytest.mark.parametrize("saved", [2**63 + 5, 2**64 - 1, -(2**63), -5])
@pytest.mark.parametrize("like", [0, None, 0.0, 2**63, 2**70])
def test_an_integer_of_64_bits_comes_back(tmp_path, saved, like):
    pt.save(file := tmp_path / "a.safetensors", Progress(saved))
    assert same(pt.load(file, Progress(like)), Progress(saved))


@pytest.mark.parametrize("first", ["x", None, [], 1])
@pytest.mark.parametrize("second", ["y", None, {}, ONE], ids=str)
def test_two_values_with_one_path_are_refused(tmp_path, first, second):
    with raises(ValueError, "collide", "a/b"):
        pt.save(tmp_path / "a.safetensors", {"a/b": first, "a": {"b": second}})


def test_a_dataclass_may_gain_fields_of_any_python_value(file, caplog):
    new = {"betas": (0.9, 0.99), "names": {"a": "b"}, "inner": Other(1), "none": None, "list": []}
    grown = dataclasses.make_dataclass("Progress", ["frames", "returns", *new])
    pt.save(file, {"config": Progress(7)})
    found = pt.load(file, {"config": grown(0, None, **new)})
    assert found == {"config": grown(7, None, **new)}
    assert pt.load(file, {"config": {"frames": 0}}) == {"config": {"frames": 7}}
    assert not notices(caplog)


def test_refusing_a_deep_tree_leaves_python_its_recursion_limit(tmp_path):
    for _ in range(20):
        with raises(ValueError, "over 128 levels deep"):
            pt.save(tmp_path / "a.safetensors", nested(129, lambda x: [x]))


def test_where_saves_these_leaves_alone(file):
    left_out = {"log": logging.getLogger("agent"), "base": jax.ShapeDtypeStruct((2,), "f4")}
    packed = pt.pack({"a": ONE, "b": 2 * ONE})
    tree = {"net": packed, "names": ["x", "y"], "config": Progress(3, []), "other": left_out}
    pt.save(file, tree, where=["net/b", "names", "config"])
    assert pt.load(file) == pt.Params({"net/b": 2 * ONE, "config/frames": 3})
    like = {"net": {"b": 0 * ONE}, "names": ["", ""], "config": Progress(0, [])}
    assert same(
        pt.load(file, like), {"net": {"b": 2 * ONE}, "names": ["x", "y"], "config": Progress(3, [])}
    )
    with raises(ValueError, "nte"):
        pt.save(file, tree, where="nte")
