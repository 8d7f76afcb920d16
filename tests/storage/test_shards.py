"""A tree as safetensors shards with an index."""

import json
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import paramtree as pt
from paramtree._storage import transfer
from paramtree._storage.formats import detect
from tests.helpers import AXIS_TYPES, assert_same, in_two_processes, named, pairwise, raises
from tests.storage.test_checkpoints import disk_and_bucket, listed
from tests.storage.test_round_trip import awkward

pytestmark = pytest.mark.core

INDEX = "model.safetensors.index.json"
TABLE = pt.Conversion({"w": ("layers.{i}.weight", "o i -> i o")})


def model(value):
    return {name: np.full(4, value, np.float32) for name in "abc"}


def save(folder, value, name=INDEX):
    pt.save(f"{folder}/{name}", model(value), max_shard_bytes=16)


def shards_of(index):
    return set(json.loads(index.read_text())["weight_map"].values())


def as_transformers_saves(folder, value):
    files = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate("abc", 1)}
    for name, file in files.items():
        save_file({name: model(value)[name]}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def test_the_index_and_its_shards_are_what_transformers_reads(tmp_path):
    sizes = {"a": 3, "b": 2, "c": 9, "d": 0, "e": 5, "f": 1}
    tree = {"fc": {name: np.arange(n, dtype=np.float32) for name, n in sizes.items()}}
    pt.save(tmp_path / INDEX, tree, sep=".", max_shard_bytes=20)
    index = json.loads((tmp_path / INDEX).read_text())
    assert index["metadata"] == {"total_size": 80}
    files = sorted(shards_of(tmp_path / INDEX))
    assert sorted(os.listdir(tmp_path)) == [*files, INDEX]
    assert [name[-27:] for name in files] == [f"-0000{n}-of-00004.safetensors" for n in range(1, 5)]
    for file, names in zip(files, ["ab", "c", "de", "f"], strict=True):
        assert_same(load_file(tmp_path / file), {f"fc.{name}": tree["fc"][name] for name in names})
        assert {index["weight_map"][f"fc.{name}"] for name in names} == {file}
        with safetensors.safe_open(tmp_path / file, "numpy") as opened:
            assert opened.metadata()["format"] == "pt"


@disk_and_bucket
def test_all_that_a_tree_holds_comes_back_and_the_old_shards_go(folder):
    save(folder, 0)
    old = set(listed(folder))
    tree = {"arrays": awkward(), "packed": pt.pack(model(2)), "names": ["a", None], "n": 2**40}
    pt.save(f"{folder}/{INDEX}", tree, metadata={"n": 1}, max_shard_bytes=32)
    assert old & set(listed(folder)) == {INDEX}
    found = pt.load(folder, like=tree | {"names": ["", ""], "n": 0})
    assert (found.pop("names"), found.pop("n"), pt.metadata(folder)) == (
        ["a", None],
        2**40,
        {"n": 1},
    )
    assert_same(found, {key: tree[key] for key in found})


def test_only_the_shards_that_no_index_lists_are_removed(tmp_path):
    as_transformers_saves(tmp_path, 0)
    mine = ["model-00001-of-00009.safetensors", "best.safetensors", "notes.txt"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    save(tmp_path, 1)
    assert set(os.listdir(tmp_path)) == {*mine, INDEX, *shards_of(tmp_path / INDEX)}
    shutil.copy(tmp_path / INDEX, backup := tmp_path / "backup.safetensors.index.json")
    save(tmp_path, 2, variant := "model.safetensors.index.fp16.json")
    save(tmp_path, 3)
    for index, value in ((backup, 1), (tmp_path / variant, 2), (tmp_path, 3)):
        assert_same(pt.load(index), model(value))


@disk_and_bucket
@pytest.mark.parametrize(
    ("single", "index"),
    [
        ("model.safetensors", INDEX),
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ("v1.5.safetensors", "v1.5.safetensors.index.json"),
    ],
)
def test_neither_form_is_saved_beside_the_other(folder, single, index):
    for first, second in ((single, index), (index, single)):
        pt.save(f"{folder}/{first[::-1]}/{first}", model(1))
        before = listed(f"{folder}/{first[::-1]}")
        with raises(OSError, f"'{first}' stands beside it", "Nothing was saved"):
            pt.save(f"{folder}/{first[::-1]}/{second}", model(2))
        assert listed(f"{folder}/{first[::-1]}") == before


@disk_and_bucket
@pytest.mark.parametrize("error", [OSError("no space"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_the_old_model_and_nothing_else(folder, monkeypatch, error):
    def third_fails(*args):
        calls.append(write(*args))
        if len(calls) == 3:
            raise error

    save(folder, 1)
    before, calls, write = listed(folder), [], safetensors.serialize_file
    monkeypatch.setattr(safetensors, "serialize_file", third_fails)
    with pytest.raises(type(error)):
        save(folder, 2)
    assert listed(folder) == before
    assert_same(pt.load(folder), model(1))


def test_a_kill_before_any_rename_or_removal_leaves_the_old_or_the_new_model(tmp_path, monkeypatch):
    """A copy of the folder at some moment is what a kill at that moment would leave."""
    folder, moments, is_copying = tmp_path / "model", [], []
    save(folder, 1)

    def copying_first(real):
        def call(*args, **kw):
            if not is_copying:
                is_copying.append(True)
                moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
                is_copying.clear()
            return real(*args, **kw)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save(folder, 2)
    seen = []
    for moment in moments:
        seen.append(float(pt.load(moment)["a"][0]))
        assert_same(pt.load(moment), model(seen[-1]))
        save(moment, 3)
        assert set(os.listdir(moment)) == {INDEX, *shards_of(moment / INDEX)}
    assert seen == sorted(seen)
    assert set(seen) == {1, 2}


@disk_and_bucket
@pytest.mark.parametrize("overtaken_at", [1, 3])
def test_a_load_that_a_save_overtakes_starts_again(folder, monkeypatch, overtaken_at):
    def overtaken(*args):
        opened.append(open_shard(*args))
        if len(opened) == overtaken_at:
            save(folder, 2)
        return opened[-1]

    save(folder, 1)
    opened, open_shard = [], detect._open_shard
    monkeypatch.setattr(detect, "_open_shard", overtaken)
    assert_same(pt.load(folder), model(2))


def test_what_a_killed_save_has_left_goes_before_new_shards_take_room(tmp_path, monkeypatch):
    save(tmp_path, 1)
    (litter := tmp_path / "model-pt0123456789-00001-of-00003.safetensors").write_text("half")
    seen, write = [], safetensors.serialize_file
    monkeypatch.setattr(
        safetensors, "serialize_file", lambda *args: (seen.append(litter.exists()), write(*args))
    )
    save(tmp_path, 2)
    assert seen == [False] * 3


def test_savers_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: save(tmp_path, value), range(12)))
    assert set(os.listdir(tmp_path)) == {INDEX, *shards_of(tmp_path / INDEX)}
    assert_same(pt.load(tmp_path), model(float(pt.load(tmp_path)["a"][0])))


def test_the_shards_of_a_private_model_are_private(tmp_path):
    save(tmp_path, 1)
    (tmp_path / INDEX).chmod(0o600)
    save(tmp_path, 2)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


@pairwise(
    platform=["cpu", "gpu"],
    spec=[(), ("data",), (None, "model", "data"), ("model", "data")],
    mesh=AXIS_TYPES,
)
def test_a_split_stack_is_exported_layer_by_layer(tmp_path, monkeypatch, mesh, spec, platform):
    monkeypatch.setattr(transfer, "_platform", lambda x: platform)
    stack = np.arange(4 * 4 * 8, dtype=np.float32).reshape(4, 4, 8)
    tree = {"w": jax.device_put(stack, named(mesh, *spec))}
    pt.save(tmp_path / INDEX, tree, via=TABLE, max_shard_bytes=300)
    found = {
        k: x for name in shards_of(tmp_path / INDEX) for k, x in load_file(tmp_path / name).items()
    }
    assert_same(found, {f"layers.{i}.weight": x.T for i, x in enumerate(stack)})


def test_the_host_holds_about_one_shard(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    tree = {"w": jax.device_put(jnp.ones((32, 512, 512)), named(mesh, None, "data"))}
    pt.save(tmp_path / "warm" / INDEX, {"w": tree["w"][:1]}, via=TABLE)
    tracemalloc.start()
    try:
        pt.save(tmp_path / INDEX, tree, via=TABLE, max_shard_bytes=2**22)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2**22 < peak < 1.5 * 2**22


@pytest.mark.slow
def test_two_processes_export_one_model(tmp_path):
    code = """
placement = pt.sharding.Placement(jax.devices(), {"**": pt.sharding.split(0)})
table = pt.Conversion({"w": ("layers.{i}.weight", "o i -> i o")})
for offset in (5, 0):
    tree = pt.sharding.place({"w": offset + np.arange(24.0).reshape(4, 2, 3)}, placement)
    pt.save(sys.argv[3], tree, via=table, max_shard_bytes=48)
assert not pt.diff(pt.load(sys.argv[3], like=tree, via=table), tree)
"""
    in_two_processes(code, tmp_path / INDEX)
    assert len(os.listdir(tmp_path)) == 2 + 1
    assert pt.load(tmp_path)["layers/3/weight"].tolist() == [[18, 21], [19, 22], [20, 23]]


@pytest.mark.parametrize(
    ("name", "tree", "limit", "phrase"),
    [
        (INDEX, 1.0, "5GB", "number of bytes"),
        (INDEX, 1.0, 0, "number of bytes"),
        (INDEX, {"name": "a"}, 10, "has none"),
        ("model.safetensors", 1.0, 10, "path of an index"),
    ],
)
def test_what_cannot_be_sharded_raises(tmp_path, name, tree, limit, phrase):
    with raises(ValueError, phrase):
        pt.save(tmp_path / name, tree, max_shard_bytes=limit)
    assert not os.listdir(tmp_path)
