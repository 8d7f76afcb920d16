"""A pickle names modules, so each name that one has ever held must go on leading somewhere."""

import inspect
import io
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import ROOT, assert_same, python, raises

pytestmark = pytest.mark.core

FIXTURES = ROOT / "tests" / "data" / "pickles1"
RULES = {"fc": pt.optim.adam(0.5), "**": pt.optim.sgd(0.5, 0.5)}


def params(scale=1):
    leaves = {
        "fc/b": np.array([1, 2], np.float32) * scale,
        "fc/w": np.array([[3, 4], [5, 6]], np.float32) * scale,
        "head/w": np.array([7, 8], jnp.bfloat16) * scale,
        "n": np.int32(9),
    }
    return pt.Params(leaves).tag("**/w", "regularizable")


def trained(tree):
    opt = pt.Optimizer(RULES)
    return opt.step(opt.init(tree), params(2))


def stacked(s):
    return s.stack("h", 2).param("w", (3,), pt.initializers.normal(0.5))


def counting(s):
    s.assign("n", s.state("n", (), pt.initializers.zeros()) + 1)


def error():
    try:
        params()["fc/x"]
    except KeyError as caught:
        return caught


TREES = {
    "params": params,
    "packed": lambda: pt.pack(params(), by="fc"),
    "train_state": lambda: trained(params()),
    "packed_train_state": lambda: trained(pt.pack(params())),
    "moving_average": lambda: pt.MovingAverage.of(params(), 0.5, where="fc").update(params(2)),
    "delayed": lambda: pt.Delayed.of(params(), 2).push(params(2)),
    "result": lambda: pt.run(counting, pt.init(counting, jax.random.key(0))),
    "stats": lambda: pt.stats({"w": jnp.array([3.0, 4.0])}),
}
VALUES = {
    "spec": lambda: pt.Spec((2, 3), jnp.bfloat16, pt.initializers.normal(0.5), "regularizable"),
    "stacked_specs": lambda: pt.specs(stacked),
    "selector": lambda: pt.match("fc") & ~pt.tagged("regularizable") | pt.match("x", optional=True),
    "structure": lambda: jax.tree.structure(pt.pack(params())),
    "rule": lambda: pt.sharding.fsdp("data", 4),
    "diff": lambda: pt.diff(params(), params(2).drop("n")),
}
OTHERS = {
    "summary": lambda: pt.summary(params()),
    "error": error,
    "names": lambda: {
        f"{module.__name__}.{name}": value
        for module in (pt, pt.layers, pt.lowrank, pt.sharding, pt.optim, pt.initializers)
        for name in module.__all__
        if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value)
    },
}
EVERYTHING = TREES | VALUES | OTHERS


def released(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


def new(name):
    return pickle.loads(pickle.dumps(EVERYTHING[name]()))


both_ages = pytest.mark.parametrize("load", [released, new])


@both_ages
@pytest.mark.parametrize("name", TREES)
def test_a_tree_comes_back_whole(load, name):
    assert jax.tree.structure(load(name)) == jax.tree.structure(TREES[name]())
    assert_same(load(name), TREES[name]())


@both_ages
@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_equal(load, name):
    assert load(name) == VALUES[name]()


@both_ages
def test_what_comes_back_goes_on_working(load):
    assert list(params().select(load("selector"))) == ["fc/b"]
    assert pt.Optimizer(RULES).step(load("packed_train_state"), params()).step == 2
    assert load("moving_average").update(params(5)).value["fc/b"].tolist() == [4, 8]
    assert_same(load("delayed").push(params(3)).value, params(2))
    assert pt.materialize(load("stacked_specs"), jax.random.key(0))["h/w"].shape == (2, 3)
    assert str(load("summary")) == str(pt.summary(params()))
    assert (type(load("error")), str(load("error"))) == (pt.PathError, str(error()))
    assert load("names").items() <= OTHERS["names"]().items()


def results():
    """A result of each kind of start: on a tree, by hand, and on a scope after one write."""
    inner = []

    def model(s):
        counting(s)
        inner.append(pt.run(counting, s))

    on_tree = pt.run(model, pt.Params({"n": 0.0}).tag("n", "state"))
    return {
        "on_tree": on_tree,
        "by_hand": pt.Result(None, on_tree.state, {}, {}),
        "inner": inner[0],
    }


def third_release(name):
    return pickle.loads((ROOT / "tests" / "data" / "pickles3" / f"{name}.pickle").read_bytes())


def rebuilt_by(treedefs):
    return {kind: treedefs[kind].unflatten(jax.tree.leaves(x)) for kind, x in results().items()}


@pytest.mark.parametrize(
    "load",
    [
        lambda: third_release("results_protocol0"),
        lambda: third_release("results_protocol4"),
        lambda: rebuilt_by(third_release("result_treedefs")),
        lambda: pickle.loads(pickle.dumps(results())),
    ],
    ids=["protocol 0", "protocol 4", "treedefs", "new"],
)
def test_a_result_still_knows_where_its_run_began(load):
    loaded = load()
    assert jax.tree.structure(loaded) == jax.tree.structure(results())

    def absorb(kind, writes):
        def model(s):
            for _ in range(writes):
                counting(s)
            s.absorb(loaded[kind])

        return pt.run(model, pt.init(counting, jax.random.key(0))).state["n"]

    assert absorb("by_hand", writes=0) == 1
    assert absorb("inner", writes=1) == 2
    with raises(pt.ScopeError, "from a run on a tree"):
        absorb("on_tree", writes=0)
    with raises(pt.ScopeError, "would undo a write"):
        absorb("inner", writes=2)


def test_the_treedefs_of_old_results_match_new_ones():
    treedefs = {kind: jax.tree.structure(result) for kind, result in results().items()}
    assert third_release("result_treedefs") == treedefs


def test_the_one_private_error_loads_under_its_old_name():
    with pytest.raises(pt.ArgumentTypeError) as caught:
        pt.specs(lambda s, x: s.param("w", 2, pt.initializers.constant(x)), jnp.ones(2))
    assert pickle.loads(b"cparamtree._model.deferred\nTracedInitializerError\n.") is caught.type
    assert type(pickle.loads(pickle.dumps(caught.value))) is caught.type


def test_cloudpickle_stores_no_code_and_finds_what_it_named_before():
    assert b"cloudpickle" not in cloudpickle.dumps(params().mask("**"))
    for name in (b"_exec.operand\nOperand", b"_tree.flat\nFlat"):
        assert pickle.loads(b"cparamtree." + name + b"\n.") is type(params()._flat)


def test_a_process_that_has_not_imported_paramtree_loads_them():
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    assert "tagged('regularizable')" in python("-c", script, FIXTURES / "selector.pickle").stdout


CLASSES = [
    value
    for module in (pt, pt.sharding)
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name)) and not issubclass(value, (Exception, tuple))
]


@pytest.mark.parametrize("cls", CLASSES)
def test_a_class_shows_its_source_and_no_pickle_names_that_file(cls):
    assert f"class {cls.__name__}(" in inspect.getsource(cls)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        for data in (pickle.dumps(cls, protocol), cloudpickle.dumps(cls, protocol)):
            assert cls.__module__.encode() not in data
            assert pickle.loads(data) is cls


class OwnState(pt.TrainState):
    pass


def test_a_users_subclass_goes_by_its_own_name():
    assert type(pickle.loads(pickle.dumps(OwnState(1, 2, 3)))) is OwnState


def test_new_pickles_name_no_module_that_may_move():
    modules = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    for make in EVERYTHING.values():
        Reader(io.BytesIO(pickle.dumps(make()))).load()
    lasting = "_pickles", "initializers", "layers", "lowrank", "optim", "sharding"
    assert {module for module in modules if module.startswith("paramtree")} == {
        "paramtree",
        *(f"paramtree.{name}" for name in lasting),
    }
