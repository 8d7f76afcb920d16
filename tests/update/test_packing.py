import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import assert_close, assert_same, raises, random_tree

pytestmark = pytest.mark.core


def shapes(tree):
    return [x.shape for x in jax.tree.leaves(tree)]


def test_a_dict_may_hold_a_module_with_leaves_that_are_no_arrays():
    module = collections.namedtuple("Module", "w activation bias")(np.ones(2), abs, None)
    assert list(pt.pack({"model": module})) == ["model/w"]
    with raises(TypeError, "'activation' is a builtin"):
        pt.pack({"w": np.ones(2), "activation": abs})


def test_there_is_one_buffer_for_each_dtype_set_of_tags_and_selector():
    p = random_tree()
    assert shapes(pt.pack(p)) == [(280,)]
    assert shapes(pt.pack(p.freeze("**/b"))) == [(24,), (256,)]
    assert shapes(pt.pack(p, by="head")) == [(144,), (136,)]
    assert shapes(pt.pack(pt.merge(p, {"n": 1, "m": 2}))) == [(280,), (2,)]
    assert shapes(pt.pack(p, max_size=16)) == [(24,), (8, 16), (16, 8)]


def test_the_layout_holds_no_dtypes_and_keeps_leading_axes():
    packed = pt.pack(random_tree(dtype=jnp.bfloat16))
    moments = jax.tree.map(lambda x: jnp.stack([x, x]).astype(jnp.float32), packed)
    assert jax.typeof(moments["fc1/w"]) == jax.typeof(jnp.zeros((2, 8, 16)))


def test_a_packed_stack_pairs_with_a_stack_of_packed():
    trees = [random_tree(i) for i in range(3)]
    inside, outside = pt.pack(pt.stack(trees)), pt.stack([pt.pack(t) for t in trees])
    for target, source in ((inside, outside), (outside, inside)):
        assert_same(pt.copy(jax.tree.map(jnp.zeros_like, target), source=source), pt.stack(trees))


@pytest.mark.parametrize("where", [None, "head"])
def test_work_on_whole_buffers_neither_cuts_nor_joins(where):
    packed = pt.pack(random_tree(), by="head")
    opt = pt.Optimizer({"head": pt.optim.rmsprop(0.1), "**": pt.optim.adamw(0.1, mask="fc1")})

    def work(state, other):
        moved = pt.polyak(other, source=state.params, tau=0.1, where=where)
        return opt.step(state, pt.copy(moved, source=other, where=where))

    text = jax.jit(work).lower(opt.init(packed), packed).as_text()
    assert "concatenate" not in text
    assert "slice" not in text


def test_gradients_come_back_packed():
    packed = pt.pack(random_tree())
    grads = jax.grad(lambda p: sum((x**2).sum() for x in pt.unpack(p).values()))(packed)
    assert shapes(grads) == [(280,)]
    assert_close(grads, {k: 2 * np.asarray(v) for k, v in packed.items()})


def test_unpack_reaches_into_a_train_state_and_copy_packs_it_again():
    opt, grads = pt.Optimizer(pt.optim.adam(0.1)), random_tree(1)
    packed = opt.init(pt.pack(random_tree()))
    plain = opt.step(pt.unpack(packed), grads)
    assert type(plain.params) is pt.Params
    again = pt.copy(packed, source=plain)
    assert jax.tree.structure(again) == jax.tree.structure(packed)
    assert_close(again, opt.step(packed, grads))


def test_misuse_names_the_remedy():
    packed = pt.pack(random_tree())
    with pytest.raises(AttributeError, match="unpack"):
        packed.select("fc1")
    with raises(ValueError, "fc1/b", "unpack"):
        jax.tree.map(jnp.sum, packed)["fc1/w"]
    with raises(TypeError, "pt.pack"):
        pt.Packed({"w": 1.0})
    with raises(TypeError, "TrainState"):
        pt.pack(pt.Optimizer(pt.optim.sgd(1.0)).init(packed))


def test_a_packed_stack_is_the_stack_of_its_packed_members():
    members = [random_tree(seed) for seed in range(3)]
    expected = pt.stack([pt.pack(member, max_size=16) for member in members])
    found = pt.pack(pt.stack(members), max_size=16, batch_ndim=1)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_same(jax.tree.leaves(found), jax.tree.leaves(expected))
    assert_same(pt.unstack(found), members)
    with raises(ValueError, "batch_ndim=1", "head/b"):
        pt.pack(members[0].drop("fc1/w"), batch_ndim=1)


def test_map_may_change_the_leading_axes_of_a_packed_stack():
    leaves = {"b": np.arange(9.0).reshape(3, 3), "w": np.arange(18.0).reshape(3, 2, 3)}
    packed = pt.pack(leaves, batch_ndim=1)
    for fn in (lambda x: x.mean(0), lambda x: x[:2], lambda x: x[None] * 2):
        assert_same(pt.map(fn, packed), {path: fn(x) for path, x in leaves.items()})
    for options in ({"fn": lambda x: x.mean(0), "where": "w"}, {"fn": lambda x: x.mean(-1)}):
        with raises(ValueError, "no longer fits"):
            pt.map(tree=packed, **options)
