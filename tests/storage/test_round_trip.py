import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy

import paramtree as pt
from paramtree.sharding import Placement, fsdp
from tests.helpers import (
    ROOT,
    assert_laid_out_alike,
    assert_same,
    both_forms,
    compilations,
    raises,
    random_tree,
)
from tests.sharding import model

pytestmark = pytest.mark.core


def awkward():
    """What `tests/data/format1` holds."""
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    leaves = {
        "a/b": grid,
        "a.b": -grid.T,
        "odd/nan": np.array([np.nan, -0.0, np.inf], np.float16),
        "odd/empty": np.zeros((0, 3), np.float32),
        "odd/<ü> %2E\n": np.array([True, False]),
        "odd/..": np.int32(16777217),
        "keys/fry": jax.random.wrap_key_data(np.arange(4, dtype=np.uint32).reshape(2, 2)),
        "keys/rbg": jax.random.wrap_key_data(np.arange(4, dtype=np.uint32), impl="rbg"),
    }
    kinds = (
        jnp.bfloat16,
        jnp.float8_e4m3fn,
        jnp.float8_e5m2,
        jnp.float8_e4m3,
        jnp.int4,
        jnp.complex64,
        jnp.uint8,
    )
    leaves |= {f"dtypes/{kind.dtype.name}": grid.astype(kind) for kind in kinds}
    return pt.Params(leaves).freeze("a.b").tag("odd", "state", "x y")


def fixture_state():
    opt = pt.Optimizer({"a": pt.optim.adam(0.5), "b": pt.optim.sgd(0.25, 0.5)})
    params = pt.Params({"a": jnp.ones(2), "b": jnp.ones(2, jnp.bfloat16)})
    return {
        "state": opt.init(params),
        "average": pt.MovingAverage.of(params, 0.5),
        "stale": pt.Delayed.of(params, 2),
    }


def test_awkward_leaves_come_back_bit_for_bit_with_their_tags(file):
    pt.save(file, awkward())
    for loaded in (pt.load(file), pt.load(file, like=jax.eval_shape(awkward))):
        assert_same(loaded, awkward())
        assert jax.tree.structure(loaded) == jax.tree.structure(awkward())


@pytest.mark.parametrize("suffix", [".safetensors", ""])
def test_files_of_format_1_open(suffix):
    folder = ROOT / "tests" / "data" / "format1"
    loaded = pt.load(folder / f"params{suffix}")
    assert_same(loaded, awkward())
    assert loaded == awkward()
    assert_same(pt.load(folder / f"training{suffix}", like=fixture_state()), fixture_state())


def test_a_foreign_tree_comes_back_whole(file):
    view = np.arange(6.0).reshape(2, 3).T
    tree = {
        "view": view,
        "big": np.array([2**40], ">i8"),
        "list": [0.1, jnp.ones(2), 2**35, True],
        "fn": len,
    }
    pt.save(file, tree)
    like = {
        "view": np.zeros((3, 2)),
        "big": np.zeros(1, np.int64),
        "list": [0.0, jnp.zeros(2), 0, False],
        "fn": len,
    }
    loaded = pt.load(file, like)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, tree))
    assert list(map(type, jax.tree.leaves(loaded))) == list(map(type, jax.tree.leaves(tree)))


def test_an_empty_tree(file):
    pt.save(file, {})
    assert pt.load(file) == pt.Params()


@both_forms
def test_a_resumed_run_continues_bit_for_bit_packed_or_not(file, form):
    opt = pt.Optimizer(
        {
            "fc1": pt.optim.adam(optax.linear_schedule(0.1, 0, 9)),
            "head": optax.adamw(0.1, mask=lambda p: p.mask("**/w")),
        }
    )

    def start(form):
        params = form(random_tree(dtype=jnp.bfloat16))
        return opt.init(params), pt.MovingAverage.of(params, 0.9), pt.Delayed.of(params, 3)

    @jax.jit
    def advance(run):
        state = opt.step(run[0], run[2].value)
        return state, run[1].update(state.params), run[2].push(state.params)

    halfway = advance(advance(start(form)))
    pt.save(file, halfway)
    assert_same(advance(pt.load(file, start(form))), advance(halfway))
    other = start(pt.pack if form is pt.Params else pt.Params)
    assert_same(pt.load(file, other), halfway)
    assert jax.tree.structure(pt.load(file, other)) == jax.tree.structure(other)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_a_state_from_8_devices_loads_on_1_and_on_4(file, packed):
    cpus, rules = jax.devices("cpu"), {"**": fsdp(min_size=32)}
    _, state = model.start("adam", Placement(cpus, rules), packed=packed)
    pt.save(file, state)
    for placement in (None, Placement(cpus[:4], rules)):
        opt, like = model.start("adam", placement, packed=packed)
        like = opt.step(like, like.params)
        loaded, bare = pt.load(file, like), pt.load(file, placement=placement)
        assert_same(loaded, state)
        assert_same(bare, state)
        assert_laid_out_alike(loaded, like)
        assert_laid_out_alike(bare["params/fc1/w"], like.params["fc1/w"])
        with compilations() as seen:
            opt.step(loaded, loaded.params)
        assert seen == []


def test_a_spec_table_gives_params(file, mesh):
    pt.save(file, random_tree())
    table = {path: pt.Spec(x.shape, jnp.bfloat16, tags="x") for path, x in random_tree().items()}
    loaded = pt.load(file, table, where="fc1", placement=Placement(mesh, {"**": fsdp(min_size=1)}))
    assert loaded == pt.clone(random_tree().select("fc1"), dtype=jnp.bfloat16).freeze("**").tag(
        "**", "x"
    )
    assert not loaded["fc1/w"].is_fully_replicated
    with raises(ValueError, "extra", "no values"):
        pt.load(file, table | {"extra": pt.Spec(())}, strict=False)


@both_forms
def test_where_and_strict_take_the_rest_from_like(file, form):
    saved, like = random_tree(0), pt.merge(random_tree(1).drop("head/b"), {"new": 1.0})
    pt.save(file, saved)
    assert pt.load(file, where="**/w") == saved.select("**/w")
    assert pt.load(file, form(like), where="fc1") == like.set(saved.select("fc1"))
    assert pt.load(file, form(like), strict=False) == like.set(saved.drop("head/b"))
    with raises(ValueError, "none of the paths", "model/fc1/b"):
        pt.load(file, form(like.prefixed("model")), strict=False)


def test_one_error_lists_every_mismatch(file):
    pt.save(file, {"w": jnp.ones((2, 3)), "n": jnp.float32(1.7), "extra": jnp.ones(1)})
    like = {"w": jnp.ones((2, 5)), "n": jnp.int32(0), "missing": jnp.ones(1)}
    with raises(
        ValueError,
        file.name,
        "4 paths",
        "like (2, 5), the file (2, 3)",
        "like int32, the file float32",
        "missing",
        "extra",
    ):
        pt.load(file, like)
    with raises(ValueError, "2 paths"):
        pt.load(file, like, strict=False)


def test_values_that_do_not_fit_raise(file):
    pt.save(file, {"big": np.int64(2**32 + 5), "small": np.int64(7), "w": np.float32(1e6)})
    assert_same(pt.load(file, where="small"), {"small": np.int32(7)})
    with raises(ValueError, file.name, "'big'", "4294967301", "jax_enable_x64"):
        pt.load(file)
    with raises(ValueError, "'w'", "float16"):
        pt.load(file, {"w": jnp.float16(0)}, strict=False)


def test_a_newer_format_is_refused(file, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("paramtree._storage.manifest.FORMAT_VERSION", 2)
        pt.save(file, random_tree())
    with raises(ValueError, file.name, "version 2", "Upgrade"):
        pt.load(file)


def test_the_safetensors_library_reads_our_file(tmp_path):
    file, tree = tmp_path / "t.safetensors", random_tree().freeze("head")
    pt.save(file, tree, sep=".")
    assert_same(safetensors.numpy.load_file(file), tree.rename(lambda path: path.replace("/", ".")))
    with safetensors.safe_open(file, "numpy") as opened:
        assert json.loads(opened.metadata()["paramtree"])["version"] == 1
    assert pt.load(file) == tree
    with raises(ValueError, "a.b", "a/b", "sep="):
        pt.save(file, awkward(), sep=".")


def test_relative_home_and_upper_case_paths(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    monkeypatch.setenv("HOME", str(file.parent))
    name = file.name.upper()
    pt.save(f"~/new/{name}", random_tree())
    assert (file.parent / "new" / name).is_file() == bool(file.suffix)
    assert pt.load(f"new/{name}") == random_tree()


def test_what_has_no_values_is_not_saved(file):
    with raises(TypeError, "fc1/b", "tracer"):
        jax.jit(lambda p: pt.save(file, p))(random_tree())
    with raises(TypeError, "w", "Spec"):
        pt.save(file, {"w": pt.Spec(())})
    with raises(TypeError, "path"):
        pt.save(random_tree(), file)
    assert not list(file.parent.iterdir())


def test_a_python_float_is_an_array_and_an_int_is_a_setting(file):
    tree = {"w": jnp.ones(2), "step": 7}
    pt.save(file, tree)
    assert not pt.diff(tree, pt.load(file))
    assert pt.diff(tree, tree | {"step": 9}).moved == {"step": 2}
    assert pt.load(file).to_tree(tree)["step"] == 7
    loaded = pt.load(file, like={"w": jnp.zeros(2), "step": 0, "layers": 3}, strict=False)
    assert (loaded["step"], loaded["layers"]) == (7, 3)
    with raises(ValueError, "log_alpha", "not in the file"):
        pt.load(file, like=tree | {"log_alpha": 0.0})
