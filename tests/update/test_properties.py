"""Laws that hold for random trees, dtypes, tags, packings and selectors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import paramtree as pt
from tests.helpers import assert_close, assert_same

DTYPES = [jnp.float32, jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.bool_]
PATHS = ["a/w", "a/b", "a/x/w", "a.b", "ab/w", "l10/w", "l2/b", "z"]
ATOMS = [pt.tagged("trainable"), pt.match(pt.tagged("x"), optional=True)]
ATOMS += [pt.match(lambda path: len(path) % 2)]
ATOMS += [pt.match(p, optional=True) for p in ("**", "a", "**/w", "l*", "*/b", re.compile("a.*"))]
selectors = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds(lambda a: ~a, inner)
        | st.builds(lambda a, b: a | b, inner, inner)
        | st.builds(lambda a, b: a & b, inner, inner)
    ),
    max_leaves=3,
)
packings = st.fixed_dictionaries(
    {"by": st.lists(selectors, max_size=1), "max_size": st.sampled_from([None, 3])}
)


@st.composite
def pairs(draw):
    """Two trees with the same structure and other values."""
    rng, a, b = np.random.default_rng(draw(st.integers(0, 99))), {}, {}
    for path in draw(st.lists(st.sampled_from(PATHS), min_size=3, unique=True)):
        shape = draw(st.sampled_from([(3,), (), (2, 2), (1, 3), (0, 2)]))
        dtype = draw(st.sampled_from(DTYPES))
        a[path], b[path] = (np.asarray(4 * rng.normal(size=shape)).astype(dtype) for _ in "ab")
    tagged, frozen = draw(selectors), draw(st.sampled_from([(), ATOMS[-2]]))
    return tuple(pt.Params(tree).tag(tagged, "x").freeze(frozen) for tree in (a, b))


def floats(tree, where):
    return [path for path, x in tree.select(where).items() if jnp.issubdtype(x.dtype, jnp.floating)]


@given(pairs(), st.lists(selectors, max_size=3))
def test_partition_and_merge_undo_each_other(pair, wheres):
    parts = pair[0].partition(*wheres)
    assert pt.merge(*reversed(parts)) == pair[0]
    assert pt.merge(*parts).partition(*wheres) == parts


@pytest.mark.slow
@given(pairs(), packings)
def test_unpack_undoes_pack(pair, packing):
    packed = pt.pack(pair[0], **packing)
    assert_same(pt.unpack(packed), pair[0])
    assert_same({path: packed[path] for path in packed}, pair[0])
    assert jax.tree.structure(pt.unpack(packed)) == jax.tree.structure(pair[0])


@pytest.mark.slow
@given(pairs(), selectors, packings)
def test_unravel_undoes_ravel(pair, where, packing):
    (tree, like), chosen = pair, floats(pair[0], where)
    assume(chosen)
    for form in (pt.Params, lambda p: pt.pack(p, **packing)):
        vector = pt.ravel(form(tree), where)
        np.testing.assert_array_equal(
            np.float64(vector), np.concatenate([np.float64(tree[p]).ravel() for p in chosen])
        )
        assert_same(
            pt.unravel(vector, form(like), where), dict(like) | {p: tree[p] for p in chosen}
        )


@pytest.mark.slow
@settings(max_examples=15)
@given(pairs(), selectors, selectors, packings, packings)
def test_updates_give_the_same_values_packed(pair, where, hard, packing, other_packing):
    assume(floats(pair[0], where))
    numbers = floats(pair[0], where)

    @jax.jit
    def work(target, source):
        return [
            pt.copy(target, source=source, where=where),
            pt.polyak(
                pt.clone(target, dtype=jnp.float32), source=source, tau=0.25, where=where, hard=hard
            ),
            pt.MovingAverage.of(target, 0.5, debias=False, where=where).update(source).value,
            pt.Delayed.of(target, 1).push(source).value,
            pt.project(target, {numbers[0]: jnp.abs, tuple(numbers): (-1, 1)}),
            pt.map(jnp.maximum, target, source, where=where),
            pt.stack([target, source]),
            target.set({path: source[path] for path in numbers}),
        ]

    packed = work(pt.pack(pair[0], **packing), pt.pack(pair[1], **other_packing))
    assert all(isinstance(tree, pt.Packed) for tree in packed)
    for actual, expected in zip(packed, work(*pair), strict=True):
        assert_same(jax.device_get(actual), expected)


@pytest.mark.slow
@settings(max_examples=12)
@given(pairs(), selectors, selectors, packings, packings)
def test_training_gives_the_same_values_packed(pair, first, second, packing, other_packing):
    assume(floats(pair[0], pt.tagged("trainable")))
    rules = {first: pt.optim.adamw(0.1, weight_decay=0.5, mask=ATOMS[5]), second: optax.lamb(0.1)}
    rules = {
        pt.match(where, optional=True): tx
        for where, tx in [*rules.items(), (("**",), pt.optim.sgd(0.1, 0.9))]
    }
    opt = pt.Optimizer(rules, clip_norm=1.0)

    def loss(s, batch):
        return sum(
            jnp.sum(s.param(p, x.shape, None).astype(jnp.float32) ** 2) for p, x in pair[0].items()
        )

    @jax.jit
    def work(params, grads):
        state = opt.step(opt.init(params), grads)
        return opt.minimize(loss)(state, None)[0].params, pt.value_and_grad(loss, fill=True)(
            params, None
        )[1]

    packed = work(pt.pack(pair[0], **packing), pt.pack(pair[1], **other_packing))
    for actual, expected in zip(packed, work(*pair), strict=True):
        assert_close(jax.device_get(actual), expected)


@pytest.mark.slow
@settings(max_examples=12)
@given(pairs(), selectors, packings, packings)
def test_arithmetic_is_numpys_in_every_form(pair, where, packing, other_packing):
    chosen = floats(pair[0], where)
    assume(chosen)
    a, b = ({path: np.float64(tree[path]) for path in chosen} for tree in pair)

    def work(x, y, where=where):
        return (
            pt.combine([x, y], [0.5, -2], where=where),
            pt.random_like(jax.random.key(0), x, where=where),
            pt.dot(x, y, where=where),
            pt.norm(x, where=where),
            pt.norm(x, where=where, depth=1),
        )

    packed = pt.pack(pair[0], **packing), pt.pack(pair[1], **other_packing)
    nested = [tree.to_nested() for tree in pair]  # They have no tags to select by.
    forms = jax.device_get(jax.jit(lambda: [work(*pair), work(*packed), work(*nested, chosen)])())
    sums = {path: np.asarray(a[path] / 2 - 2 * b[path], pair[0][path].dtype) for path in chosen}
    squares = {path.split("/")[0]: 0 for path in chosen}
    for path in chosen:
        squares[path.split("/")[0]] += np.sum(a[path] ** 2)
    for kind, (combined, noise, dot, norm, norms) in zip(
        (pt.Params, pt.Packed, dict), forms, strict=True
    ):
        assert (type(combined), type(noise)) == (kind, kind)
        assert_close(combined, dict(pair[0]) | sums, 1e-6)
        assert_same(noise, forms[0][1])
        np.testing.assert_allclose(dot, sum(np.sum(a[p] * b[p]) for p in chosen), atol=1e-4)
        np.testing.assert_allclose(norm, np.sqrt(sum(squares.values())), rtol=1e-6)
        assert_close(norms, {scope: np.sqrt(total) for scope, total in squares.items()}, 1e-6)
