"""Whatever a function does with a weight, `adapt` gives the values and derivatives of merging."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import paramtree as pt
from tests.helpers import assert_close, raises
from tests.lowrank.by_hand import assert_as_merged, merged, nonzero_factors, normal, shapes_made

pytestmark = pytest.mark.core

X, Y = normal(3, 7), normal(3, 11)
IDS = jnp.array([[1, 6], [1, 0]])
TREE = {"w": normal(7, 11) / 3, "v": normal(11, 7) / 3, "stack": normal(4, 7, 7) / 3}


@pytest.fixture(scope="module")
def factors():
    return nonzero_factors(TREE, batch_ndim={"stack": 1})


def layer(h, w):
    return jnp.tanh(h @ w), h


def there_and_back(h, t):
    return jnp.tanh(h @ t["w"]) @ t["v"]


def carried(t):
    step = jax.checkpoint(lambda carry, _: ((carry[0], there_and_back(carry[1], carry[0])), None))
    (t, h), _ = lax.scan(step, (t, X), length=2)
    return h @ t["w"]


def handed_through_a_cond(t):
    branch = jax.checkpoint(lambda t, h: (t, there_and_back(h, t)))
    t, h = lax.cond(X[0, 0] < 9, branch, lambda t, h: (t, h), t, X)
    return h @ t["w"]


def swap(a, b):
    return lax.scan(lambda pair, _: (pair[::-1], None), (a, b), length=2)[0]


@jax.custom_vjp
def doubled_gradient(w):
    return w


doubled_gradient.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))


NEVER_FORMED = {
    "right": lambda t: X @ t["w"],
    "left": lambda t: t["w"] @ Y.T,
    "vector": lambda t: X[0] @ t["w"],
    "integers": lambda t: jax.nn.one_hot(IDS, 7, dtype=int) @ t["w"],
    "transposed": lambda t: Y @ t["w"].T,
    "two weights": lambda t: t["w"][:2] @ t["v"],
    "one weight twice": lambda t: jnp.einsum("ij,ij->i", t["w"], t["w"]),
    "copied": lambda t: X @ jax.device_put(checkpoint_name(t["w"].copy(), "w")),
    "no gradient": lambda t: X @ lax.stop_gradient(t["w"]) + X @ t["w"],
    "rows": lambda t: t["w"][IDS],
    "columns": lambda t: t["w"][:, IDS],
    "elements": lambda t: t["w"][IDS, IDS.T],
    "take": lambda t: jnp.take(t["w"], IDS, axis=0),
    "one row": lambda t: t["w"][2] + t["w"][IDS[0, 1]],
    "rows under vmap": lambda t: jax.vmap(lambda i: t["w"][i])(IDS[0]),
    "first rows": lambda t: t["w"][:3] + Y,
    "out of range": lambda t: t["w"][jnp.array([-1, 9, 2, -30])],
    "clipped": lambda t: jnp.take(t["w"], jnp.array([9, 2]), axis=0, mode="clip"),
    "filled": lambda t: t["w"].at[jnp.array([9, 2])].get(mode="fill", fill_value=3),
    "split": lambda t: [X @ part for part in jnp.split(t["w"], [4], axis=1)],
    "strided": lambda t: X @ lax.slice(t["w"], (0, 1), (7, 11), (1, 2)),
    "one layer": lambda t: X @ t["stack"][1],
    "each layer": lambda t: [X @ w for w in t["stack"][::-1]],
    "a new axis": lambda t: X[None] @ t["w"][None],
    "one expert": lambda t: jnp.einsum("ni,nio->no", X, t["stack"][:1][jnp.zeros(3, int)]),
    "the only row": lambda t: t["w"][:1][IDS * 0],
    "rows through a custom rule": lambda t: lax.cond(
        X[0, 0] < 9, doubled_gradient, doubled_gradient, t["w"][:3]
    ),
    "rows that swap places": lambda t: lax.cond(X[0, 0] < 9, swap, swap, t["w"][:3], t["w"][3:6]),
    "on one device": lambda t: X @ jax.device_put(t["w"], jax.devices()[0]),
    "experts": lambda t: jnp.einsum("ni,nio->no", X, t["stack"][jnp.array([3, 0, 3])]),
    "rows of each layer": lambda t: jax.vmap(lambda w, i: w[i])(t["stack"], IDS.ravel()),
    "ensemble": lambda t: jax.vmap(lambda w: X @ w)(t["stack"]),
    "jit": lambda t: X @ jax.jit(lambda w: w.T)(jax.jit(jnp.transpose)(t["w"])),
    "checkpoint": lambda t: jax.checkpoint(there_and_back)(X, t),
    "scan over layers": lambda t: lax.scan(layer, X, t["stack"], reverse=True, unroll=2),
    "scan over time": lambda t: lax.scan(lambda h, _: (there_and_back(h, t), h), X, length=2),
    "scan of results": lambda t: Y[:, :7] @ lax.map(jnp.transpose, t["stack"]),
    "carried": carried,
    "fori_loop": lambda t: lax.fori_loop(0, 4, lambda i, h: layer(h, t["stack"][i])[0], X),
    "cond": lambda t: lax.cond(X[0, 0] < 9, there_and_back, lambda h, t: h, X, t),
    "switch": lambda t: lax.switch(IDS[0, 0], [jnp.sin, partial(there_and_back, t=t)], X),
    "handed through a cond": handed_through_a_cond,
    "gradient inside": lambda t: jax.grad(lambda x: there_and_back(x, t).sum())(X),
}


MERGED = {
    "tanh": lambda t: X @ jnp.tanh(t["w"]) + X @ t["w"],
    "reduce_sum": lambda t: jnp.einsum("ij,nk->ink", t["w"], X),
    "reshape": lambda t: Y @ t["w"].reshape(11, 7),
    "concatenate": lambda t: X @ jnp.concatenate([t["w"], t["w"]], axis=1),
    "custom_vjp_call": lambda t: X @ doubled_gradient(t["w"]),
    "conv_general_dilated": lambda t: lax.conv(normal(1, 7, 9), t["stack"], (1,), "SAME"),
    "convert_element_type": lambda t: X @ t["w"].astype(int),
    "scan": lambda t: lax.scan(lambda h, row: (h * row, None), Y, t["w"])[0],
    "cond": lambda t: X @ lax.cond(X[0, 0] < 9, lambda: t["w"], lambda: t["v"].T),
    "the result": lambda t: t["w"].T,
    "cos": lambda t: list(map(jnp.cos, jnp.split(t["w"], [3]))),
    "mul": lambda t: lax.scan(lambda h, w: (h @ (w * w), None), X, t["stack"])[0],
}


def cases(table, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in table]


@pytest.mark.parametrize("use", cases(NEVER_FORMED, ["right", "rows", "scan over layers", "cond"]))
def test_products_and_lookups_equal_merging_and_form_no_weight(use, factors):
    fn = NEVER_FORMED[use]
    assert_as_merged(fn, TREE, factors)
    adapted = pt.lowrank.adapt(fn)
    loss = jax.grad(lambda f: sum(x.sum() for x in jax.tree.leaves(adapted(TREE, f))))
    assert not {shape[-2:] for shape in shapes_made(loss, factors)} & {(7, 11), (11, 7), (7, 7)}


@pytest.mark.parametrize("use", cases(MERGED, ["tanh", "the result"]))
def test_any_other_use_is_merged_and_strict_names_it(use, factors):
    assert_as_merged(MERGED[use], TREE, factors, strict=False)
    path = "stack" if use in ("conv_general_dilated", "mul") else "w"
    with raises(ValueError, f"{path}  goes into {use}", "strict=False"):
        pt.lowrank.adapt(MERGED[use], strict=True)(TREE, factors)


def test_a_leaf_is_merged_once_outside_all_loops_and_the_others_stay_apart(factors):
    def fn(t):
        def step(h, _):
            return (h @ jnp.sin(t["w"]) + h @ jnp.cos(t["w"].T).T) @ t["v"], None

        return lax.scan(step, X, length=5)[0]

    adapted = pt.lowrank.adapt(fn)
    shapes = shapes_made(adapted, TREE, factors)
    assert (shapes.count((7, 11)), shapes.count((11, 7))) == (2, 0)  # One product, and one sum.
    (loop,) = [e for e in jax.make_jaxpr(adapted)(TREE, factors).eqns if e.primitive.name == "scan"]
    assert (7, 11) not in shapes_made(
        jax.extend.core.jaxpr_as_fun(loop.params["jaxpr"]), *loop.params["jaxpr"].in_avals
    )


@pytest.mark.parametrize("members", [False, True])
def test_a_while_loop_takes_the_factors_apart(members, factors):
    def until_small(t, h):
        def goes_on(carry):
            return (carry[0] < 9) & (jnp.abs(carry[1] @ t["w"]).max() > 0.01)

        def step(carry):
            return carry[0] + 1, there_and_back(carry[1], t) / 9

        return lax.while_loop(goes_on, step, (0, h))

    def fn(t):
        if members:
            return jax.vmap(until_small, (None, 0))(t, X * jnp.array([[0.003], [0.1], [5]]))
        return until_small(t, X)

    found = jax.jit(pt.lowrank.adapt(fn, strict=True))(TREE, factors)
    assert_close(found, fn(merged(TREE, factors)))
    assert len(set(np.ravel(found[0]))) == (3 if members else 1)


def test_each_platform_keeps_its_own_branch(factors):
    def fn(t):
        return lax.platform_dependent(t["w"], cpu=lambda w: X @ w, default=lambda w: -X @ w)

    assert_close(jax.jit(pt.lowrank.adapt(fn))(TREE, factors), jax.jit(fn)(merged(TREE, factors)))


def test_a_row_that_is_filled_with_nan_spoils_no_gradient(factors):
    def loss(t):
        return jnp.sum(jnp.take(t["w"], jnp.array([2, 99]), axis=0) ** 2)

    found = jax.grad(pt.lowrank.adapt(loss, strict=True), 1)(TREE, factors)
    assert_close(found, jax.grad(lambda f: loss(merged(TREE, f)))(factors))
    pt.check_finite(found)


@pytest.mark.slow
def test_derivatives_of_any_order_and_by_the_scale(factors):
    def fn(t):
        return lax.scan(layer, there_and_back(t["v"][IDS[0]], t), t["stack"])[0].sum()

    def ours(factors, scale):
        return pt.lowrank.adapt(fn, scale=scale, strict=True)(TREE, factors)

    def theirs(factors, scale):
        return fn(merged(TREE, factors, scale))

    def second(f):
        return jax.jit(lambda *x: jax.jvp(jax.grad(f, (0, 1)), x, x))(factors, 0.3)

    assert_close(second(ours), second(theirs), 1e-4)


def test_a_population_shares_the_weights():
    tree = {"w": TREE["w"], "v": TREE["v"]}
    noise = pt.random_like(jax.random.key(1), nonzero_factors(tree, 1), batch_shape=5)
    population = jax.vmap(pt.lowrank.adapt(partial(there_and_back, X), scale=0.1), (None, 0))
    expected = [there_and_back(X, merged(tree, member, 0.1)) for member in pt.unstack(noise)]
    assert_close(population(tree, noise), np.stack(expected))
    assert not {shape[-2:] for shape in shapes_made(population, tree, noise)} & {(7, 11), (11, 7)}


def test_an_effect_happens_once_and_python_values_pass(factors):
    seen = []

    def fn(t, times, *, name):
        jax.debug.callback(seen.append, jnp.tanh(t["w"])[0, 0])
        return {"name": name * times, "out": X @ t["v"].T, "constant": jnp.ones(()), "none": None}

    found = pt.lowrank.adapt(fn)(TREE, factors, 2, name="ab")
    jax.effects_barrier()
    assert (found["name"], found["none"], found["constant"]) == ("abab", None, 1)
    assert_close(seen, [jnp.tanh(merged(TREE, factors)["w"][0, 0])])


def test_no_tracer_leaks_and_strict_promotion_passes(factors):
    def fn(t):
        h = t["v"].astype(jnp.bfloat16)[IDS[0]].astype(float)
        return lax.scan(layer, jax.checkpoint(there_and_back)(h, t), t["stack"])[0].sum()

    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.checking_leaks(), strict[0], strict[1]:
        grads = jax.eval_shape(jax.grad(pt.lowrank.adapt(fn, scale=2), 1), TREE, factors)
    assert list(grads) == list(factors)


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16, jnp.complex64, jnp.float64])
def test_other_dtypes(kind, factors):
    with jax.enable_x64(kind == jnp.float64):
        tree = jax.tree.map(lambda w: w.astype(kind), TREE)

        def fn(t):
            return X.astype(kind) @ t["w"] + t["w"][IDS[0, 0]]

        found = pt.lowrank.adapt(fn, strict=True)(tree, factors)
        change = np.float64(factors["w/a"]) @ np.float64(factors["w/b"])
        w = np.complex128(tree["w"]) + change
        assert found.dtype == kind
        assert_close(
            found, np.complex128(X.astype(kind)) @ w + w[1], 8 * float(jnp.finfo(kind).eps)
        )


def test_a_weakly_typed_weight_promotes_as_the_merged_one_does(factors):
    def fn(t):
        return X.astype(jnp.bfloat16) @ t["w"]

    tree = TREE | {"w": jnp.full((7, 11), 0.1)}
    assert pt.lowrank.adapt(fn)(tree, factors).dtype == jnp.float32


def test_a_cast_to_8_bits_is_no_copy(factors):
    def fn(t):
        return X @ t["w"].astype(jnp.float8_e4m3fn).astype(float)

    assert_close(pt.lowrank.adapt(fn)(TREE, factors), fn(merged(TREE, factors)))


@st.composite
def uses(draw):
    """A weight's shape, how it is factored, and a function that does some things to it."""
    n_stack, n_rows, n_columns = (draw(st.integers(least, 2)) for least in (0, 1, 1))
    shape = tuple(draw(st.integers(1, 4)) for _ in range(n_stack + n_rows + n_columns))
    steps, sizes, is_factored = [], list(shape), True
    for kind in draw(st.lists(st.sampled_from("tsicgpo"), max_size=3)):
        axis = draw(st.integers(0, len(sizes) - 1))
        if kind == "t":
            order = draw(st.permutations(range(len(sizes))))
            steps.append(partial(jnp.transpose, axes=order))
            sizes = [sizes[i] for i in order]
        elif kind == "s":
            start = draw(st.integers(-1, sizes[axis]))
            sizes[axis] = draw(st.integers(1, sizes[axis]))
            steps.append(
                partial(
                    lax.dynamic_slice_in_dim,
                    start_index=jnp.int32(start),
                    slice_size=sizes[axis],
                    axis=axis,
                )
            )
        elif kind == "i":
            ids = draw(st.lists(st.integers(-5, 5), min_size=1, max_size=3))
            mode = draw(st.sampled_from(["clip", "fill", "promise_in_bounds"]))
            index = (slice(None),) * axis + (np.array(ids),)
            steps.append(lambda w, index=index, mode=mode: w.at[index].get(mode=mode, fill_value=2))
            sizes[axis] = len(ids)
        else:
            is_factored &= kind != "o"
            steps.append(
                {
                    "c": jnp.copy,
                    "g": jax.jit(jnp.copy),
                    "p": jax.checkpoint(jnp.copy),
                    "o": jnp.cos,
                }[kind]
            )
    letters = "abcdef"[: len(sizes)]
    roles = [draw(st.sampled_from(["summed", "batch", "free"])) for _ in letters]
    in_x = [c for c, role in zip(letters, roles, strict=True) if role != "free"] + ["z"]
    in_out = [c for c, role in zip(letters, roles, strict=True) if role != "summed"] + ["z"]
    in_x, in_out = ("".join(draw(st.permutations(x))) for x in (in_x, in_out))
    x = normal(*[dict(zip(letters, sizes, strict=True)).get(c, 2) for c in in_x])
    weight_first = draw(st.booleans())
    around = draw(st.sampled_from(["call", "scan", "cond", "checkpoint"]))

    def product(w):
        for step in steps:
            w = step(w)
        if weight_first:
            return jnp.einsum(f"{letters},{in_x}->{in_out}", w, x)
        return jnp.einsum(f"{in_x},{letters}->{in_out}", x, w)

    def fn(tree):
        w = tree["w"]
        if around == "scan":
            return lax.map(lambda n: n * product(w), jnp.arange(2.0))
        if around == "cond":
            return lax.cond(x.sum() > 0, product, lambda w: -product(w), w)
        return jax.checkpoint(product)(w) if around == "checkpoint" else product(w)

    axes = {"batch_ndim": n_stack, "split": n_rows, "rank": draw(st.integers(1, 3))}
    return shape, axes, fn, is_factored


@pytest.mark.slow
@settings(max_examples=40)
@given(uses())
def test_drawn_einsums_after_drawn_uses_equal_merging(use):
    shape, axes, fn, is_factored = use
    tree = {"w": normal(*shape) / 2}
    assert_as_merged(fn, tree, nonzero_factors(tree, **axes), strict=is_factored)
