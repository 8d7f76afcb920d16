"""The summary as a notebook shows it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.helpers import MESHES, ROOT, both_axis_types, both_forms, named
from tests.inspect.pages import alerts, in_view, parsed, rows, words


def blocks(n, shape=lambda i: 3, **odd):
    names = "norm/scale", "norm/offset", "conv/w"
    tree = {f"blocks/{i}/{name}": np.ones(shape(i), np.float32) for i in range(n) for name in names}
    return pt.summary(tree | odd)


def test_mean_and_std_are_those_of_the_finite_values():
    x = np.random.default_rng(0).normal(3, 0.25, 600_000) + np.arange(600_000) / 1e6
    tree = {
        "a": np.append(x, [np.nan, np.inf]),
        "far": np.array([1e308, 1.5e308]),
        "step": np.int32(1234567),
        "z": np.array([3 + 4j, 1]),
    }
    assert [row.cells[:2] for row in rows(pt.summary(tree))] == [
        ["a 1 NaN, 1 inf", f"{x.mean():.3g} ± {x.std():.3g} {x.min():.3g} to {x.max():.3g}"],
        ["far", "1.25e+308 ± 2.5e+307 1e+308 to 1.5e+308"],
        ["step", "1,234,567"],
        ["z", "3 ± 2 1 to 5"],
    ]


@pytest.mark.parametrize("form", [dict, pt.Params, lambda tree: pt.pack(tree, max_size=None)])
def test_a_large_leaf_is_sampled_evenly_and_counted_whole(form):
    kernel = np.zeros((400, 400, 3, 3), np.float32)
    kernel[..., 1, 1], kernel[123, 45, 2, 1] = 9, np.nan
    bias, weight = rows(pt.summary(form({"b": np.ones(2, np.float32), "w": kernel})))
    assert (bias.name, weight.name) == ("b", "w 1 NaN")
    assert weight.cells[1].endswith("(sample) 0 to 9")
    assert float(weight.cells[1].split()[0]) == pytest.approx(1, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32])
def test_the_range_of_a_sampled_leaf_is_that_of_all_its_shards(dtype):
    x = np.zeros((8, 2**18), dtype)
    x[:, ::2], x[7, 1234], x[3, 99] = 1, 96, -48
    split = jax.device_put(x, named(MESHES["auto8"](), "data"))
    for row in rows(pt.summary({"host": x, "one": jnp.asarray(x), "split": split})):
        assert row.cells[1].endswith("(sample) -48 to 96")


def test_long_names_that_differ_in_the_middle_stay_distinct():
    paths = [f"{'encoder.' * 9}{i}.{'decoder.' * 9}w" for i in range(2)]
    a, b = ({path: np.full(i + 1, x) for i, path in enumerate(paths)} for x in (1.0, 2.0))
    for shown in (pt.summary(a), pt.diff(a, b)):
        assert sorted(in_view(shown)) == paths
        assert all(path in str(shown) for path in paths)


@both_axis_types
def test_each_shard_is_counted_once(mesh):
    x = np.ones((8, 8192), np.float32)
    x[7, 0] = np.inf
    sharding = named(mesh, "data")
    tree = {"split": sharding, "offloaded": sharding.with_memory_kind("pinned_host")}
    shown = pt.summary({name: jax.device_put(x, own) for name, own in tree.items()})
    assert in_view(shown) == ["offloaded 1 inf", "split 1 inf"]


@both_forms
def test_a_scope_with_one_child_takes_one_row_and_shows_every_dtype(form):
    tree = form({"a/b/c/w": 1.0, "net/norm/mean": jnp.bfloat16(0), "net/norm/n": 0})
    found = rows(tree)
    assert [row.name for row in found] == ["a/b/c/w", "net/norm/", "mean", "n"]
    assert "bfloat16, int32" in found[1].cells
    assert "net/     2 leaves  bfloat16, int32" in str(pt.summary(tree, depth=2))
    assert in_view(pt.summary(tree, depth=2)) == ["a/b/", "net/norm/"]


@pytest.mark.slow
@pytest.mark.parametrize("n", [12, 3000])
@pytest.mark.parametrize("shape", [lambda i: 3, lambda i: i % 7 + 1], ids=["alike", "different"])
def test_it_opens_on_about_a_screen_with_values_in_view(n, shape):
    shown = [row for row in rows(blocks(n, shape)) if row.in_view]
    assert len(shown) <= 55
    assert sum(row.element.find(".//svg") is not None for row in shown) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("shape", [lambda i: 3, lambda i: i % 7 + 1], ids=["alike", "different"])
def test_one_nan_among_ten_thousand_leaves_is_in_view_and_on_each_scope_above(shape):
    bad = np.ones(shape(2500), np.float32)
    bad[0] = np.nan
    summary = blocks(3334, shape, **{"blocks/2500/norm/scale": bad})
    assert alerts(summary) == ["NaN or infinity in 1 leaf: blocks/2500/norm/scale"]
    warned = [name for name in in_view(summary) if "NaN" in name]
    assert warned == ["blocks/ 1 NaN", "2500/ 1 NaN", "norm/ 1 NaN", "scale 1 NaN"]


@pytest.mark.slow
def test_a_diverged_tree_with_long_names_stays_small():
    tree = {
        f"{'<' * 200}{i // 100}/{'&' * 200}{i}": np.full(i % 5 + 1, np.nan) for i in range(10_000)
    }
    summary = pt.summary(tree)
    assert len(summary._repr_html_().encode()) < 1_000_000
    assert alerts(summary)[0].startswith("NaN or infinity in 10,000 leaves")
    assert len(in_view(summary)) < 120


def test_a_scope_that_depth_cuts_off_shows_what_is_below_it():
    tree = {
        "a": {"x": np.array([np.nan, np.nan]), "y": np.array(np.inf)},
        "b": {"x": 0.0, "y": 0.0},
    }
    assert in_view(pt.summary(tree, depth=1)) == ["a/ 2 NaN, 1 inf", "b/"]


def test_trees_without_values_and_the_summary_of_a_release_are_drawn():
    assert words(parsed(pt.summary({}))).endswith("0 leaves, 0 elements (0 trainable), 0 B")
    assert in_view(pt.Params({"w": pt.Spec(3)})) == ["w"]
    old = pickle.loads((ROOT / "tests/data/pickles1/summary.pickle").read_bytes())
    assert (in_view(old), old.nbytes_per_device) == (["fc/", "b", "w", "head/w", "n"], 32)
