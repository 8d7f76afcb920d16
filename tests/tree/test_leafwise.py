from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import assert_same, both_forms, raises, random_tree

pytestmark = pytest.mark.core


class Layer(NamedTuple):
    w: jax.Array
    b: jax.Array
    rate: float = 0.5


def test_trees_are_paired_by_path_and_not_by_position():
    first = Layer(w=jnp.array(1.0), b=jnp.array(2.0))
    total = pt.map(jnp.add, first, OrderedDict(b=10.0, w=20.0), where="**")
    assert total == Layer(21.0, 12.0, 0.5)
    assert type(total.rate) is float


@both_forms
def test_map_keeps_the_first_trees_type_and_tags(form):
    p, q = random_tree(0).freeze("fc1"), random_tree(1)
    result = pt.map(jnp.subtract, form(p), q.select("fc1").to_nested(), where="fc1")
    assert jax.tree.structure(result) == jax.tree.structure(form(p))
    assert_same(result, {k: np.asarray(p[k]) - np.asarray(q[k]) * k.startswith("fc1") for k in p})


def test_map_takes_a_mask():
    p = pt.Params({"a": jnp.ones(2), "b": jnp.ones(2)})
    assert pt.map(lambda x, keep: x * keep, p, p.mask("a"))["b"].tolist() == [0, 0]


def test_one_error_lists_every_difference():
    a = {"fc1/w": jnp.ones((3, 1)), "head/b": jnp.ones(2)}
    b = {"fc1/w": jnp.ones(3), "head/bias": jnp.ones(2)}
    with raises(ValueError, "3 paths", "(3, 1)", "(3,)", "did you mean 'head/bias'", "where="):
        pt.map(jnp.add, a, b)


def test_an_error_in_fn_gets_the_path():
    with pytest.raises(ZeroDivisionError) as caught:
        pt.map(lambda x: 1 / 0, {"a": {"b": 1.0}})
    assert "'a/b'" in caught.value.__notes__[0]


def test_map_refuses_to_reshape_packed_leaves():
    with raises(ValueError, "fc1/b", "unpack"):
        pt.map(jnp.sum, pt.pack(random_tree()))


@both_forms
def test_unstack_undoes_stack(form):
    trees = [pt.merge(random_tree(i), {"key": jax.random.key(i)}) for i in range(3)]
    stacked = pt.stack([form(trees[0]), trees[1].to_nested(), pt.pack(trees[2])])
    assert type(stacked) is type(form(trees[0]))
    np.testing.assert_array_equal(stacked["fc1/w"], np.stack([t["fc1/w"] for t in trees]))
    assert pt.unstack(stacked) == trees


def test_stack_and_unstack_check_their_input():
    with raises(ValueError, "at least one"):
        pt.stack([])
    with raises(ValueError, "tree 1", "(3,)"):
        pt.stack([{"w": jnp.ones(2)}, {"w": jnp.ones(3)}])
    with raises(ValueError, "b", "(3,)"):
        pt.unstack({"a": jnp.ones(2), "b": jnp.ones(3)})
    with raises(ValueError, "unpack"):
        pt.unstack(pt.pack(pt.stack([random_tree()] * 2)))


def test_something_that_is_no_pytree_raises():
    with raises(TypeError, "object", "pytree"):
        pt.clone(object())


def test_map_gives_params_none_of_a_callers_numpy_memory():
    theirs = np.ones(2, np.float32)
    params = pt.map(lambda _, b: b, pt.Params({"w": jnp.zeros(2)}), {"w": theirs})
    closed_over = pt.map(lambda _: theirs, params)
    theirs[:] = 5
    assert params["w"].tolist() == closed_over["w"].tolist() == [1, 1]


@both_forms
def test_map_gives_the_path_first_if_asked(form):
    tree = form({"a/w": 1.0, "long/w": 1.0, "z": 1.0})
    found = pt.map(lambda path, x, y: len(path) * x + y, tree, tree, where="*/w", with_path=True)
    assert_same(found, {"a/w": 4.0, "long/w": 7.0, "z": 1.0})
