"""`scopes=`: a target and its source in one tree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import (
    EAGER_AND_JIT,
    addresses,
    alive,
    assert_close,
    assert_same,
    compilations,
    pairwise,
    raises,
)

pytestmark = pytest.mark.core

CPUS = jax.devices("cpu")
FORMS = {
    "params": pt.Params,
    "dict": lambda leaves: pt.Params(leaves).to_nested(),
    "one buffer": pt.pack,
    "by scope": lambda leaves: pt.pack(leaves, by=["q", "target"]),
}
MOVES = {
    "one": {"target": "q"},
    "swap": {"target": "q", "q": "target"},
    "chain": {"target": "q", "q2/deep": "target"},
    "twice": {"target": "q", "q2/deep": "q"},
    "leaf": {"target/b": "q2/deep/b"},
}


def nets():
    rng = np.random.default_rng(0)
    return {
        f"{scope}/{name}": rng.normal(size=shape).astype(np.float32)
        for scope in ("q", "q2/deep", "target")
        for name, shape in (("w", (2, 3)), ("b", (3,)))
    }


def blended(leaves, scopes, tau, source=None):
    expected = dict(leaves)
    for ours, theirs in scopes.items():
        for path, x in leaves.items():
            if f"{path}/".startswith(f"{ours}/"):
                expected[path] = x + tau * ((source or leaves)[theirs + path[len(ours) :]] - x)
    return expected


@pairwise(form=FORMS, scopes=MOVES, wrap=EAGER_AND_JIT, tau=[1, 0.25])
def test_all_reads_come_before_any_write(form, scopes, wrap, tau):
    tree = pt.clone(form(nets()))
    structure = jax.tree.structure(tree)

    @wrap
    def update(tree):
        if tau == 1:
            return pt.copy(tree, scopes=scopes, donate=True)
        return pt.polyak(tree, scopes=scopes, tau=tau, donate=True)

    found = update(tree)
    assert_close(found, blended(nets(), scopes, tau))
    assert jax.tree.structure(found) == structure
    assert len(addresses(found)) == structure.num_leaves


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_donating_loop_reuses_its_memory_and_its_program(form):
    tree = pt.polyak(pt.clone(form(nets())), scopes=MOVES["one"], tau=0.5, donate=True)
    before = addresses(tree)
    with compilations() as seen:
        tree = pt.polyak(tree, source=tree, scopes={"target": "q"}, tau=0.5, donate=True)
    assert not seen
    assert addresses(tree) == before
    assert_close(tree, blended(nets(), MOVES["one"], 0.75))


def test_a_source_of_its_own_may_be_a_whole_tree_or_fill_one():
    tree = pt.Params(nets())
    doubled = pt.map(lambda x: 2 * x, tree)
    expected = blended(nets(), MOVES["one"], 1, dict(doubled))
    assert_close(pt.copy(tree, source=pt.pack(doubled), scopes={"target": "q"}), expected)
    assert_close(pt.copy(tree, source=doubled.scope("q"), scopes={"target": ""}), expected)
    assert_same(pt.copy(tree.scope("target"), source=tree, scopes={"": "q"}), tree.scope("q"))


def test_selectors_and_conditions_see_the_targets_own_paths():
    tree = pt.pack(nets())
    found = pt.polyak(tree, scopes=MOVES["twice"], tau=0.5, where="target", hard="target/b")
    assert_close(found, blended(nets(), MOVES["one"], 0.5) | {"target/b": nets()["q/b"]})
    assert_same(pt.copy(tree, scopes=MOVES["swap"], when=False), tree)
    with raises(ValueError, "no leaf is selected"):
        pt.copy(tree, scopes=MOVES["one"], where="q")


def test_the_parameters_of_a_state_have_their_scopes():
    state = pt.Optimizer(pt.optim.adam(0.1), where="q").init(pt.pack(nets()))
    found = pt.copy(state, scopes={"params/target": "params/q"})
    assert_close(found.params, blended(nets(), MOVES["one"], 1))
    assert_same(found.opt_state, state.opt_state)


def test_the_gradient_reaches_both_scopes():
    total = lambda tree: pt.polyak(tree, scopes={"a": "b"}, tau=0.25)["a"]  # noqa: E731
    assert_same(jax.grad(total)(pt.pack({"a": 1.0, "b": 2.0})), {"a": 0.75, "b": 0.25})


@pytest.mark.parametrize(
    ("scopes", "builtin", "phrases"),
    [
        ({"traget": "q"}, KeyError, ["in the target", "did you mean 'target'"]),
        ({"target": "critic"}, KeyError, ["in the source", "No scope 'critic'"]),
        ({"target": "q2"}, ValueError, ["target/b  ", "not in source 'q2'", "target/deep/b"]),
        ({"target/w": "q/b"}, ValueError, ["target (2, 3), source 'q/b' (3,)"]),
        ({"target": "q", "target/b": "q/b"}, ValueError, ["'target/b' twice"]),
        ({"target/": "q"}, ValueError, ["empty segment"]),
        ({}, TypeError, ["{'target': 'critic'}"]),
        (("target", "q"), TypeError, ["is a dict"]),
        ({"target": ["q"]}, TypeError, ["is a dict"]),
        (None, TypeError, ["needs source="]),
    ],
)
def test_scopes_that_do_not_pair_raise_and_delete_nothing(scopes, builtin, phrases):
    tree = pt.Params(nets())
    with raises(builtin, *phrases):
        pt.copy(tree, scopes=scopes, donate=True)
    assert alive(tree)


def test_a_larger_source_scope_needs_where():
    tree = pt.merge(nets(), {"q/head": 1.0})
    with raises(ValueError, "target/head", "not in target", "where="):
        pt.copy(tree, scopes=MOVES["one"])
    assert_same(
        pt.copy(tree, scopes=MOVES["one"], where="target").scope("target"),
        tree.scope("q").drop("head"),
    )


def test_a_value_that_would_overflow_any_of_its_targets_raises():
    tree = {"a": jnp.float16(0), "b": jnp.bfloat16(0), "q": jnp.float32(1e6)}
    with raises(ValueError, "'q'", "float16"):
        pt.copy(tree, scopes={"a": "q", "b": "q"})
    assert pt.copy(tree, scopes={"b": "q"})["b"] == jnp.bfloat16(1e6)


def test_python_ints_move_with_their_scopes():
    tree = {"a": {"n": 1, "w": 1.0}, "b": {"n": 2, "w": 2.0}, "c": 3, "d": jnp.int32(4), "e": 5}
    found = pt.copy(tree, scopes={"a": "b", "b": "a", "c": "e"})
    assert (found["a"], found["b"], found["c"]) == (tree["b"], tree["a"], 5)
    assert pt.copy(tree, scopes={"c": "e"})["c"] == 5
    swapped = pt.copy(tree, scopes={"c": "d", "d": "c"})
    assert (swapped["c"], swapped["d"]) == (4, 3)
    with raises(KeyError, "No scope 'f'"):
        pt.copy(tree, scopes={"c": "f"})


def test_each_scope_stays_on_its_devices():
    def placed():
        devices = {"q": CPUS[0], "q2": CPUS[1], "target": CPUS[2]}
        return pt.Params(
            {p: jax.device_put(x, devices[p.split("/")[0]]) for p, x in nets().items()}
        )

    found = pt.polyak(placed(), scopes=MOVES["twice"], tau=0.5, donate=True)
    assert_close(found, blended(nets(), MOVES["twice"], 0.5))
    assert [x.device for x in found.values()] == [x.device for x in placed().values()]
    tree = placed()
    with raises(pt.PlacementError, "both written and read", "source=pt.clone(tree)"):
        pt.copy(tree, scopes=MOVES["swap"], donate=True)
    found = pt.copy(tree, source=pt.clone(tree), scopes=MOVES["swap"], donate=True)
    assert_close(found, blended(nets(), MOVES["swap"], 1))
