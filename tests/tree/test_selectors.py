import collections
import fnmatch
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paramtree as pt
from tests.helpers import raises

PATHS = [
    "QNet/fc/b",
    "QNet/fc/w",
    "QNetT/fc/w",
    "h/0/attn/bias",
    "h/0/attn/c_attn/bias",
    "w",
    "x[0]?",
]
TREE = pt.Params(dict.fromkeys(PATHS, 1.0)).tag("**/w", "regularizable").freeze("h")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("QNet", [0, 1]),
        ("QNet*", [0, 1, 2]),
        ("**/w", [1, 2, 5]),
        ("*/*/w", [1, 2]),
        ("h/*/attn/bias", [3]),
        ("h/**/bias", [3, 4]),
        ("x[0]?", [6]),
        (re.compile(r".*/w|Q"), [1, 2]),
        (lambda path: len(path) == 1, [5]),
        (("w", ["QNetT"]), [2, 5]),
        ((), []),
        (pt.tagged("trainable") & ~pt.tagged("regularizable"), [0, 6]),
        (pt.tagged("trainable", "regularizable"), [1, 2, 5]),
        ("**/w" & ~pt.match("QNet") | "h/0/attn/bias", [2, 3, 5]),
        (pt.match(["nope", "w"], optional=True), [5]),
    ],
)
def test_selects(where, expected):
    assert list(TREE.select(where)) == [PATHS[i] for i in expected]


@pytest.mark.parametrize("where", ["QNte", ("w", "QNte"), ~pt.match("QNte"), re.compile("QNte")])
def test_a_pattern_that_matches_nothing_raises(where):
    with raises(ValueError, "QNte", "did you mean 'QNet'", "optional=True"):
        TREE.select(where)


def test_misuse_raises():
    with raises(TypeError, "no selector"):
        TREE.select(3)
    with raises(TypeError, "&"):
        TREE.select(pt.tagged("a") and pt.tagged("b"))
    with raises(ValueError, "empty segment"):
        TREE.select("QNet/")


def test_a_function_is_asked_again_on_every_call():
    wanted = {"w"}
    where = pt.match(wanted.__contains__)
    assert len(TREE.select(where)) == 1
    wanted.add("x[0]?")
    assert len(TREE.select(where)) == 2


def backtrack(pattern, path):
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(backtrack(pattern[1:], path[i:]) for i in range(len(path) + 1))
    return (
        bool(path) and fnmatch.fnmatchcase(path[0], pattern[0]) and backtrack(pattern[1:], path[1:])
    )


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.lists(st.just("**") | st.text("ab*", min_size=1, max_size=4), min_size=1, max_size=4),
    st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=5),
)
def test_globs_agree_with_a_backtracking_matcher(pattern, path):
    tree = pt.Params({"/".join(path): pt.Spec(())})
    assert bool(tree.select(pt.match("/".join(pattern), optional=True))) == backtrack(pattern, path)


def test_globs_that_would_backtrack_for_years_finish():
    tree = pt.Params({"/".join(["a" * 60] * 100): 1.0})
    for pattern in ("**/a*/" * 40 + "b", "**/" + "*a" * 30 + "*b"):
        assert not tree.select(pt.match(pattern, optional=True))


def test_find_asks_a_function_about_each_leaf_of_any_form():
    tree = {"a*": np.ones((2, 2)), "ab": np.ones(2), "n": {"w": np.ones((1, 1))}, "name": "text"}
    params = pt.Params.from_tree(tree)
    for own in (tree, params, pt.pack(params)):
        matrices = pt.find(own, lambda path, leaf: leaf.ndim == 2)
        assert list(params.select(matrices)) == ["a*", "n/w"]
    assert list(params.select(~matrices | "n")) == ["ab", "n/w"]
    assert list(params.drop("n").select(matrices)) == ["a*"]
    assert pickle.loads(pickle.dumps(matrices)) == matrices
    assert repr(matrices) == "find(a*, n/w)"


def test_find_takes_the_leaves_inside_nodes_of_a_class():
    Pair = collections.namedtuple("Pair", "first second")
    tree = {"p": Pair(1.0 * np.ones(2), {"x": np.ones(1)}), "p/third": np.ones(1)}
    tree |= {"q": [pt.pack({"u": 1.0, "v": 2.0})]}
    params = pt.Params.from_tree(tree)
    assert list(params.select(pt.find(tree, Pair))) == ["p/first", "p/second/x"]
    assert list(params.drop(pt.find(tree, (Pair, pt.Packed)))) == ["p/third"]
    assert params.select(pt.find(tree, dict)) == params
    with raises(TypeError, "pt.find(tree, Pair)"):
        params.select(Pair)


def test_find_raises_in_use_where_none_of_its_paths_is_present():
    params = pt.Params({"fc/w": 1.0})
    elsewhere, nothing = pt.find({"w": 1.0}, lambda *_: True), pt.find(params, list)
    with raises(ValueError, "pt.find found w,", "fc/w", "same root"):
        params.select(elsewhere)
    with raises(ValueError, "found nothing", "no nodes of a class", "optional=True"):
        params.select(~nothing)
    assert not params.select(pt.match([elsewhere, nothing], optional=True))
    with raises(TypeError, "pt.match"):
        pt.find(params, "fc")
    with pytest.raises(TypeError, match=r"test\(path, leaf\).*'fc/w'"):
        pt.find(params, lambda leaf: True)


def test_a_tag_that_no_leaf_has_raises_unless_it_is_optional_or_the_librarys():
    tree = pt.Params({"a": 1.0, "b": 1.0}).tag("a", "backbone").tag("b", "head")
    with raises(ValueError, "'backbon' (did you mean 'backbone'?)", "optional=True"):
        tree.freeze(~pt.tagged("trainable", "backbon"))
    ours = map(pt.tagged, ("state", "rng", "regularizable"))
    for nothing in (pt.match(pt.tagged("x"), optional=True), pt.tagged("backbone", "head"), *ours):
        assert not tree.select(nothing)
