"""`metadata=`, `checksum=` and `scope=`."""

import json
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import paramtree as pt
from paramtree.sharding import Placement, split
from tests.helpers import MESHES, assert_same, bytes_read, named, raises, random_tree
from tests.storage.test_round_trip import awkward


def test_metadata_travels_with_the_tree(file):
    rng = np.random.default_rng(0)
    config = {"sizes": (1, 2), "rate": 0.1, "best": -math.inf, "off": None, "ü\n/.": {}, "on": True}
    pt.save(file, random_tree(), metadata={"config": config, "rng": rng.bit_generator.state})
    found, resumed = pt.metadata(file), np.random.default_rng()
    assert found["config"] == config | {"sizes": [1, 2]}
    resumed.bit_generator.state = found["rng"]
    assert resumed.random(3).tolist() == rng.random(3).tolist()
    assert pt.load(file) == random_tree()
    pt.save(file, random_tree())
    assert pt.metadata(file) == {}


def test_other_peoples_files_have_no_metadata(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(1))
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "a.safetensors", {"format": "pt"})
    assert pt.metadata(tmp_path / "a.npz") == pt.metadata(tmp_path / "a.safetensors") == {}
    with raises(FileNotFoundError, "absent"):
        pt.metadata(tmp_path / "absent")


LOOP = {}
LOOP["again"] = LOOP


@pytest.mark.parametrize(
    ("metadata", "error", "phrases"),
    [
        ({"a": [1, np.ones(2)]}, TypeError, ["metadata['a'][1]", "ndarray", ".tolist()"]),
        ({"loss": np.float32(1)}, TypeError, ["metadata['loss']", ".tolist()"]),
        ({"a": {1: 2}}, TypeError, ["metadata['a']", "the key 1", "str(key)"]),
        ({"a": {2}}, TypeError, ["set", "lists"]),
        ([1], TypeError, ["is a dict, not a list"]),
        (LOOP, ValueError, ["contains itself"]),
        ({"n": 10**5000}, ValueError, ["hex(value)"]),
    ],
    ids=range(7),
)
def test_what_json_would_refuse_or_change_raises(tmp_path, metadata, error, phrases):
    with raises(error, *phrases):
        pt.save(tmp_path / "a.safetensors", {"w": 1.0}, metadata=metadata)
    assert not list(tmp_path.iterdir())


def test_checksums_are_those_that_the_manual_describes(tmp_path):
    file, tree = tmp_path / "a.safetensors", random_tree()
    pt.save(file, tree, sep=".")
    with safetensors.safe_open(file, "numpy") as opened:
        notes = opened.metadata()
    assert notes["paramtree_crc32"] == str(zlib.crc32(notes["paramtree"].encode()))
    assert json.loads(notes["paramtree"])["crc32"] == {
        path.replace("/", "."): zlib.crc32(np.asarray(x).tobytes()) for path, x in tree.items()
    }
    pt.save(tmp_path / "folder", {"fc/w": tree["fc1/w"]})
    notes = json.loads((tmp_path / "folder/_CHECKPOINT_METADATA").read_text())["custom_metadata"]
    text = json.dumps(notes["paramtree"], separators=(",", ":"))
    assert notes["paramtree_crc32"] == str(zlib.crc32(text.encode()))
    assert list(notes["paramtree"]["crc32"]) == ["fc.w/.zarray", "fc.w/0.0"]


@pytest.mark.parametrize("checksum", [True, False])
def test_a_flipped_bit_in_the_data_is_noticed_unless_checksums_are_off(file, checksum):
    w = np.random.default_rng(0).integers(0, 256, 2**18, np.uint8)  # It does not compress.
    pt.save(file, {"w": w, "small": 1}, **({} if checksum else {"checksum": False}))
    data = max([file, *file.rglob("*")], key=lambda path: path.stat().st_size)
    raw = bytearray(data.read_bytes())
    raw[len(raw) // 2] ^= 1
    data.write_bytes(raw)
    assert pt.load(file, where="small")["small"] == 1
    if not checksum:
        assert np.sum(pt.load(file)["w"] != w) == 1
        return
    like = {"w": jax.device_put(w, named(MESHES["auto8"](), "data")), "small": 0}
    for own in (None, like):
        with raises(ValueError, "damaged", "'w", "checksum"):
            pt.load(file, own)


def test_a_checksum_names_the_tensor_and_stops_only_those_who_read_it(tmp_path):
    file = tmp_path / "a.safetensors"
    pt.save(file, awkward(), checksum=True)
    assert_same(pt.load(file), awkward())
    pt.save(file, {"a": np.ones(4, np.float32), "b": np.full(4, 2, np.float32)}, checksum=True)
    file.write_bytes(file.read_bytes().replace(np.float32(2).tobytes(), np.float32(3).tobytes(), 1))
    with raises(ValueError, "damaged", "the tensor 'b'", "checksum"):
        pt.load(file)
    assert pt.load(file, where="a")["a"].tolist() == [1] * 4


def test_a_scope_is_read_as_if_it_were_the_file(file):
    params, key = random_tree().freeze("head"), jax.random.key(3)
    state = pt.Optimizer(pt.optim.adam(0.1)).init(params)
    pt.save(file, {"state": state, "state2": {"w": 1.0}, "key": key, "round": 7})
    zeros = jax.tree.map(jnp.zeros_like, state)
    assert pt.load(file, scope="state/params") == params
    assert pt.load(file, scope="state/params", where="fc1") == params.select("fc1")
    assert_same(pt.load(file, like=zeros, scope="state"), state)
    assert_same(pt.load(file, like=pt.pack(zeros.params), scope="state/params"), params)
    assert pt.load(file, like=jax.random.key(0), scope="key") == key
    assert pt.load(file, like=0, scope="round") == 7
    placement = Placement(jax.devices(), {"fc1/w": split(0)})
    placed = pt.load(file, scope="state/params", placement=placement)
    assert placed["fc1/w"].addressable_shards[0].data.shape == (1, 16)
    with raises(ValueError, "head/w", "not in like"):
        pt.load(file, like=params.select("fc1"), scope="state/params")
    with raises(KeyError, file.name, "did you mean 'state/params'"):
        pt.load(file, scope="state/parms")
    with raises(ValueError, "empty segment"):
        pt.load(file, scope="state/")


def test_a_scope_and_the_metadata_are_read_without_the_rest(tmp_path):
    file = tmp_path / "a.safetensors"
    pt.save(file, {"small": {"w": 1.0}, "big": np.ones(2**20)}, metadata={"a": 1}, checksum=True)
    pt.load(file, scope="small")
    assert bytes_read(lambda: (pt.load(file, scope="small"), pt.metadata(file))) < 2**20
