import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import addresses, assert_same, both_forms, raises, random_tree

pytestmark = pytest.mark.core


def test_leaves_stand_in_the_order_of_the_same_nested_dict():
    nested = {"a": {"z": 0.0, "b": {"c": 1.0}}, "a-b": 2.0, "a.b": 3.0, "l10": 4.0, "l2": 5.0}
    p = pt.Params(nested)
    assert [float(x) for x in jax.tree.leaves(p)] == jax.tree.leaves(nested)
    assert [keys[0].key for keys, _ in jax.tree.leaves_with_path(p)] == list(p)
    assert p.to_nested() == nested


@pytest.mark.parametrize(
    "mapping", [{"a/b": 1.0, "a": {"b": 2.0}}, {"a/b": 1.0, "a": 2.0, "a.": 3.0}]
)
@pytest.mark.parametrize("read", [pt.Params, pt.Params.from_tree, pt.clone])
def test_colliding_paths_raise(mapping, read):
    with raises(ValueError, "a/b", "rename"):
        read(mapping)


@pytest.mark.parametrize("path", ["", "/a", "a/", "a//b"])
def test_empty_segments_raise(path):
    with raises(ValueError, "empty segment"):
        pt.Params({path: 1.0})


@pytest.mark.parametrize("leaf", ["text", None, np.array(["a"]), len])
def test_a_leaf_that_is_no_array_raises(leaf):
    with raises(TypeError):
        pt.Params({"ok": 1.0, "a": {"bad": leaf}})


def test_numpy_memory_is_never_shared():
    raw = np.zeros(1024 + 16, np.float32)
    aligned = raw[(-raw.ctypes.data % 64) // 4 :][:1024]
    base = pt.Params({"w": jnp.ones(1024)})
    trees = [
        pt.Params({"w": aligned}),
        base.set({"w": aligned}),
        pt.Params.from_tree({"w": aligned}),
    ]
    trees += [
        pt.clone({"w": aligned}),
        pt.copy(base, source={"w": aligned}),
        pt.pack({"w": aligned}),
    ]
    aligned[:] = 7
    assert [float(tree["w"].max()) for tree in trees] == [0] * 6


def test_an_int64_that_does_not_fit_raises():
    with raises(ValueError, "'n'", "jax_enable_x64"):
        pt.Params({"n": np.int64(2**32 + 5)})


def test_untagged_floats_are_trainable_and_given_tags_are_kept():
    p = pt.Params({"w": 1.0, "z": 1j, "n": 1, "k": jax.random.key(0)})
    assert [path for path in p if p.tags(path) == {"trainable"}] == ["w", "z"]
    assert pt.Params(p.freeze("w")).tags("w") == set()
    assert pt.Params({"outer": p.tag("n", "state")}).tags("outer/n") == {"state"}


def test_unfreeze_passes_over_state_and_integers():
    p = pt.Params({"w": 1.0, "mean": 0.0, "n": 1}).freeze("**").tag("mean", "state").unfreeze("**")
    assert {path: p.tags(path) for path in p} == {"mean": {"state"}, "n": set(), "w": {"trainable"}}
    assert p.untag("**", "state", "trainable").tags("mean") == set()


@both_forms
def test_a_miss_suggests_near_names(form):
    p = form(random_tree())
    with raises(KeyError, "fc1/ww", "did you mean 'fc1/w'"):
        p["fc1/ww"]
    with raises(KeyError, "is a scope"):
        p["fc1"]
    assert "fc1" not in p
    assert p.get("nope", 3) == 3


def test_scope_and_prefixed_undo_each_other_on_whole_segments():
    p = pt.Params({"Q/a": 1.0, "Q/b/c": 2.0, "Q-/a": 0.0, "QT/a": 3.0}).freeze("Q/a")
    assert list(p.scope("Q")) == ["a", "b/c"]
    assert p.scope("Q").prefixed("Q") == p.select("Q")
    with raises(KeyError, "'Q/a'", "leaf"):
        p.scope("Q/a")


def test_selecting_shares_buffers():
    p = random_tree()
    assert addresses(pt.merge(*p.partition("fc1", "**/w"))) == addresses(p)
    assert [list(part) for part in p.partition("fc1", "**/w")] == [
        ["fc1/b", "fc1/w"],
        ["head/w"],
        ["head/b"],
    ]
    assert list(p.drop("**/w")) == ["fc1/b", "head/b"]
    with raises(ValueError, "fc1/b", "more than once"):
        pt.merge(p, p.select("fc1/b"))


@both_forms
def test_set_keeps_dtype_and_tags_and_checks_the_rest(form):
    p = form(
        pt.Params(
            {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(1, jnp.bfloat16), "n": np.int8(1)}
        ).freeze("a")
    )
    q = p.set({"a": np.array([2.0, 3.0]), "n": 5})
    assert type(q) is type(p)
    assert q.tags("a") == set()
    assert_same(q, {"a": jnp.array([2, 3], jnp.bfloat16), "b": p["b"], "n": np.int8(5)})
    with raises(ValueError, "a ", "(2,)", "(3,)", "nn", "did you mean 'n'"):
        p.set({"a": jnp.ones(3), "nn": 1})
    for bad in (1.7, 300):
        with raises(ValueError, "int8"):
            p.set({"n": bad})


def test_rename_takes_leaves_scopes_and_functions():
    p = random_tree().freeze("fc1/b")
    q = p.rename({"fc1": "z/in", "fc1/w": "kernel"})
    assert list(q) == ["head/b", "head/w", "kernel", "z/in/b"]
    assert q["kernel"] is p["fc1/w"]
    assert q.tags("z/in/b") == set()
    assert p.rename(str.upper).rename(str.lower) == p
    with raises(KeyError, "did you mean 'head'"):
        p.rename({"haed": "x"})
    with raises(ValueError, "collide"):
        p.rename(lambda path: path[-1])


def test_equality_compares_paths_tags_dtypes_and_values():
    p = pt.Params({"w": jnp.array([1.0, jnp.nan]), "k": jax.random.key(0)})
    assert p == pt.clone(p) == pt.pack(p)
    for other in (
        p.freeze("w"),
        p.prefixed("a"),
        pt.clone(p, dtype=jnp.float16),
        p.set({"k": jax.random.key(1)}),
        dict(p),
    ):
        assert p != other


@both_forms
def test_it_pickles_and_is_immutable(form):
    p = form(random_tree().tag("fc1", "x"))
    for twin in (pickle.loads(pickle.dumps(p)), copy.deepcopy(p), copy.copy(p)):
        assert twin == p
        assert jax.tree.structure(twin) == jax.tree.structure(p)
    with pytest.raises(TypeError):
        p["fc1/w"] = 0


def test_the_structure_holds_no_shapes():
    p = random_tree()
    assert jax.eval_shape(lambda p: p, p)["fc1/w"].shape == (8, 16)
    assert dict(p.mask("fc1")) == {"fc1/b": True, "fc1/w": True, "head/b": False, "head/w": False}
    sums = jax.vmap(lambda p: p["fc1/b"].sum())(pt.stack([p, p]))
    np.testing.assert_allclose(sums, [np.sum(p["fc1/b"])] * 2, rtol=1e-5)


def test_to_tree_restores_a_foreign_structure():
    like = {"layers": [(jnp.ones(2), "relu"), (2.0, 7)]}
    p = pt.Params.from_tree(like)
    assert list(p) == ["layers/0/0", "layers/1/0"]
    assert p.set({"layers/1/0": 5.0}).to_tree(like)["layers"][1] == (5.0, 7)
    with raises(ValueError, "layers/1/0", "not in the tree"):
        p.drop("layers/1").to_tree(like)
