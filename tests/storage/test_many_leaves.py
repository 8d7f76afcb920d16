"""Trees, tables and runs that are large in number, where work is batched or indexed."""

import jax
import numpy as np
import pytest

import paramtree as pt
from paramtree._storage import conversion, converting, filling, retention


def leaves(count):
    return {f"l{i:03d}/w": np.full((2, 3), i, np.float32) for i in range(count)}


def test_small_leaves_go_to_their_devices_in_batches(tmp_path, monkeypatch):
    file, tree = tmp_path / "a.safetensors", leaves(12)
    pt.save(file, tree)
    devices = jax.devices()[:2]
    like = {path: jax.device_put(x * 0, devices[i % 2]) for i, (path, x) in enumerate(tree.items())}
    like["l000/w"] = np.zeros((2, 3), np.float64)
    sizes, put = [], jax.device_put
    monkeypatch.setattr(filling, "_BATCH_ELEMENTS", 6 * 6)
    monkeypatch.setattr(jax, "device_put", lambda xs, s: sizes.append(len(xs)) or put(xs, s))
    loaded = pt.load(file, like=like)
    assert sorted(sizes) == [2, 3, 3, 3]
    assert type(loaded["l000/w"]) is np.ndarray
    for path, x in loaded.items():
        np.testing.assert_array_equal(x, tree[path])
        assert x.dtype == like[path].dtype
        assert getattr(x, "sharding", None) == getattr(like[path], "sharding", None)


@pytest.mark.parametrize("last", ["w", "{name}"])
def test_a_leaf_is_tried_only_against_rules_that_could_match(tmp_path, monkeypatch, last):
    file, tree = tmp_path / "a.safetensors", leaves(50)
    via = pt.Conversion({f"l{i:03d}/{last}": f"t{i}" for i in range(50)})
    tried, match = [], conversion.Rule.match
    monkeypatch.setattr(conversion.Rule, "match", lambda *a: tried.append(a) or match(*a))
    pt.save(file, tree, via=via)
    assert len(tried) == 50
    np.testing.assert_array_equal(pt.load(file)["t7"], tree["l007/w"])


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (["{*all}", "a/{n}", "{s}/w"], ["r0"]),
        (["{s}/w", "a/{n}", "{*all}"], ["r0"]),
        (["b/{n}", "a/{n}x", "a/{n}", "{s}/w"], ["r2"]),
    ],
)
def test_the_first_rule_with_captures_wins_whatever_segments_it_names(tmp_path, keys, names):
    via = pt.Conversion({key: f"r{n}" for n, key in enumerate(keys)})
    pt.save(tmp_path / "a.safetensors", {"a/w": np.ones(2, np.float32)}, via=via)
    assert list(pt.load(tmp_path / "a.safetensors")) == names


def test_a_packed_tree_is_exported_in_batches(tmp_path, monkeypatch):
    file, tree = tmp_path / "a.safetensors", leaves(5)
    monkeypatch.setattr(converting, "_BATCH_BYTES", 2 * 24)
    via = pt.Conversion({"{layer}/w": ("{layer}.weight", "o i -> i o")})
    pt.save(file, pt.pack(pt.Params(tree)), via=via)
    loaded = pt.load(file)
    for path, x in tree.items():
        np.testing.assert_array_equal(loaded[f"{path}eight"], x.T)


def test_a_restart_verifies_the_best_steps_without_choosing_anew_for_each(tmp_path, monkeypatch):
    first = pt.Checkpoints(tmp_path, keep=1, keep_best=6)
    for step in range(6):
        first.save(step, {"w": 1.0}, score=step)
    choices, choose = [], retention.Retention._choose
    monkeypatch.setattr(retention.Retention, "_choose", lambda *a: choices.append(a) or choose(*a))
    restarted = pt.Checkpoints(tmp_path, keep=1, keep_best=6)
    restarted.save(6, {"w": 1.0}, score=6)
    assert len(choices) == 1
    assert restarted.steps == [1, 2, 3, 4, 5, 6]
