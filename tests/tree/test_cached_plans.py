"""Work on paths is done once. A later call still sees all that has changed, and checks it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree.sharding import Placement, fsdp, split
from tests.helpers import raises
from tests.test_scale import calls

pytestmark = pytest.mark.core

ONES = jnp.ones(8)


def numbered(n, scope):
    return pt.Params({f"{scope}/{i}/w": ONES for i in range(n)})


def select_listed(tree):
    assert len(tree.select(list(tree))) == len(tree)


def select_by_a_glob_each(tree):
    assert len(tree.select([path.replace("/w", "/*") for path in tree])) == len(tree)


def place_by_a_rule_each(tree):
    Placement(jax.devices(), dict.fromkeys(tree, split(0))).shardings(tree)


def partition_into_leaves(tree):
    assert len(tree.partition(*tree)) == len(tree) + 1


@pytest.mark.parametrize(
    "work", [select_listed, select_by_a_glob_each, place_by_a_rule_each, partition_into_leaves]
)
def test_ten_times_the_selectors_and_leaves_make_about_ten_times_the_calls(work):
    small = numbered(30, f"small_{work.__name__}")
    large = numbered(300, f"large_{work.__name__}")
    assert calls(lambda: work(large)) < 14 * calls(lambda: work(small))


def test_a_glob_does_not_take_the_neighbours_of_its_scope():
    tree = pt.Params(dict.fromkeys(["a/b/w", "a/b.c/w", "a/b0", "a/bb/w", "a.b/w", "b"], ONES))
    assert list(tree.select("a/b")) == ["a/b/w"]
    assert list(tree.select("a/b0/**")) == ["a/b0"]
    assert list(tree.select("a/*/w")) == ["a/b/w", "a/b.c/w", "a/bb/w"]


def test_a_placement_follows_shapes_its_mesh_and_its_functions():
    def shard_shape(placement, shape):
        return placement.shardings({"w": pt.Spec(shape)})["w"].shard_shape(shape)

    placement = Placement(jax.devices()[:2], {"w": fsdp(min_size=1)})
    assert shard_shape(placement, (8, 4)) == (4, 4)
    assert shard_shape(placement, (4, 8)) == (4, 4)
    placement.mesh = Placement(jax.devices()[:4]).mesh
    assert shard_shape(placement, (4, 8)) == (4, 2)

    chosen = {"w"}
    placement = Placement(jax.devices()[:2], {lambda path: path in chosen: split(0)})
    assert shard_shape(placement, (8,)) == (4,)
    chosen.clear()
    assert shard_shape(placement, (8,)) == (8,)


def test_a_second_call_checks_shapes_and_dtypes_again():
    good = pt.Params({"h/0": ONES, "h/1": ONES})
    longer = pt.Params({"h/0": ONES, "h/1": jnp.ones(9)})
    integers = pt.Params({"h/0": ONES, "h/1": jnp.ones(8, int)})
    for call in (
        lambda other: pt.stack([good, other]),
        lambda other: pt.stack_layers(other, "h"),
        good.set,
    ):
        call(good)
        with raises(ValueError, "(9,)"):
            call(longer)
        with raises(ValueError, "int32"):
            call(integers)
    pt.map(jnp.add, good, good)
    with raises(ValueError, "tree 2 (9,)"):
        pt.map(jnp.add, good, longer)


def test_a_deleted_leaf_is_named_where_nothing_computes_with_it():
    tree = pt.Params({"a": np.ones(8), "b": np.ones(8)})
    tree["b"].delete()
    for call in (lambda: pt.map(lambda x: x, tree), lambda: tree.set({"a": ONES})):
        with pytest.raises(pt.DonationError, match="\n  b\n"):
            call()


def test_rename_reads_its_dict_anew_and_refuses_what_is_no_path():
    tree = pt.Params({"a": ONES})
    names = {"a": "b"}
    assert list(tree.rename(names)) == ["b"]
    names["a"] = "c"
    assert list(tree.rename(names)) == ["c"]
    for bad in ({"a": ["b"]}, lambda path: [path]):
        with raises(TypeError, "A path is a string"):
            tree.rename(bad)


def test_map_finds_a_tied_leaf_that_its_function_has_donated():
    tied = pt.sharding.place(jnp.ones(8), Placement(jax.devices()))
    with raises(pt.DonationError, "head"):
        pt.map(jax.jit(lambda x: x + 1, donate_argnums=0), {"embedding": tied, "head": tied})


def test_a_mesh_in_the_context_does_not_commit_loaded_keys(mesh, tmp_path):
    pt.save(tmp_path / "key.safetensors", {"key": jax.random.key(0)})
    with jax.set_mesh(mesh):
        assert not pt.load(tmp_path / "key.safetensors")["key"].committed
