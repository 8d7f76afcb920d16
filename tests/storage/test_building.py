import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import paramtree as pt
from paramtree.sharding import Placement, split
from tests.helpers import (
    assert_close,
    assert_laid_out_alike,
    assert_same,
    both_axis_types,
    compilations,
    named,
    raises,
)

BODY = np.arange(8, dtype=np.float32)


@pytest.fixture
def saved(tmp_path):
    pt.save(file := tmp_path / "a.safetensors", {"body": BODY})
    return file


def test_only_what_the_file_does_not_fill_is_computed(saved):
    computed = []

    def make(name):
        def on_host():
            computed.append(name)
            return np.ones(8, np.float32)

        return jax.pure_callback(on_host, jax.ShapeDtypeStruct((8,), np.float32))

    loaded = pt.load(saved, build=lambda: {n: make(n) for n in ("body", "head")}, where="body")
    assert_same(loaded, {"body": BODY, "head": np.ones(8, np.float32)})
    assert computed == ["head"]
    assert not any(x.committed for x in loaded.values())


def test_a_placed_tree_that_the_file_fills_is_never_compiled(saved):
    def build():
        return {"body": jax.random.normal(jax.random.key(0), 8)}

    with compilations() as seen, jax.checking_leaks():
        loaded = pt.load(saved, build=build, placement=Placement(jax.devices()))
    assert_same(loaded, {"body": BODY})
    assert not seen


@dataclasses.dataclass
class Head:
    w: jax.Array
    name: str = "new"
    rate: float = 0.1


def test_what_is_no_array_comes_from_build(saved):
    def build():
        return {"body": jnp.zeros(8), "head": Head(jnp.ones(2)), "f": abs, "table": BODY}

    loaded = pt.load(saved, build=build, where="body")
    assert (loaded["f"], loaded["head"].name, loaded["head"].rate) == (abs, "new", 0.1)
    assert [loaded["head"].w.tolist(), loaded["table"].tolist()] == [[1, 1], BODY.tolist()]


def test_a_built_module_has_its_own_first_values_and_can_change(tmp_path):
    def build(seed=0):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    with pt.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, pt.map(jnp.ones_like, build(1), where="**/bias"))
        _, model = checkpoints.load(build=build, where="**/bias")
    assert_close(model, pt.map(jnp.ones_like, build(), where="**/bias"))
    model(jnp.ones(2))
    assert model.layers[1].rngs.count[...] == 1


@both_axis_types
def test_leaves_are_sharded_by_the_placement_or_else_as_build_has_them(saved, mesh):
    placement, whole = Placement(mesh, {"**": split(0)}), {"body": BODY, "head": BODY + 1}

    def build():
        return {"body": jnp.zeros(8), "head": jnp.arange(8.0) + 1}

    for loaded in (
        pt.load(saved, build=build, placement=placement, where="body"),
        pt.load(saved, build=lambda: pt.sharding.place(build(), placement), where="body"),
        pt.load(
            saved, build=jax.jit(build, out_shardings=placement.shardings(whole)), where="body"
        ),
    ):
        assert_same(loaded, whole)
        assert_laid_out_alike(loaded, [named(mesh, mesh.axis_names)] * 2)


def test_a_build_that_cannot_work_raises(saved):
    def tied():
        shared = nnx.Param(jnp.zeros(8))
        return nnx.Dict(a=shared, b=shared)

    with raises(ValueError, "two places"):
        pt.load(saved, build=tied)
    with raises(ValueError, "Pass one of them"):
        pt.load(saved, like={"body": BODY}, build=tied)
    for tree in ({"body": BODY}, nnx.Linear(1, 1, rngs=nnx.Rngs(0))):
        with raises(TypeError, f"build is a {type(tree).__name__}", "like="):
            pt.load(saved, build=tree)
    with raises(TypeError, "no arrays"):
        pt.load(saved, build=lambda: None)


def test_dtype_casts_floating_leaves_and_never_narrows_state(file):
    half, third = jnp.ones(2, jnp.float16), np.float32([1 / 3])
    pt.save(file, {"w": third, "n": jnp.arange(2), "a/running_var": third, "b/running_var": half})
    narrow, wide = (pt.load(file, dtype=dtype) for dtype in (jnp.bfloat16, jnp.float32))
    assert [x.dtype.name for x in narrow.values()] == ["float32", "float16", "int32", "bfloat16"]
    assert [x.dtype.name for x in wide.values()] == ["float32", "float32", "int32", "float32"]
    assert float(narrow["w"][0]) == 171 / 512


def test_a_dtype_that_cannot_work_raises(saved):
    pt.save(saved, {"body": np.float32([1e6])})
    with raises(ValueError, "'body' holds", "float16"):
        pt.load(saved, dtype=jnp.float16)
    with raises(TypeError, "must be floating"):
        pt.load(saved, dtype=jnp.int8)
    with raises(ValueError, "pt.clone"):
        pt.load(saved, like={"body": BODY}, dtype=jnp.float16)


@pytest.mark.parametrize(
    "use",
    [
        int,
        np.asarray,
        lambda x: jnp.zeros(x),
        lambda x: [0, 1, 2][x],
        lambda x: jnp.ones(2)[jnp.ones(2) < x],
    ],
)
def test_a_build_that_needs_a_computed_value_is_told_what_works(saved, use):
    def build():
        use(jnp.ones(2, int).sum())
        return {"body": jnp.zeros(8), "head": jnp.zeros(8)}

    with raises(TypeError, "build is traced", "like="):
        pt.load(saved, build=build, strict=False)
    assert_same(pt.load(saved, like=build(), strict=False)["body"], BODY)
