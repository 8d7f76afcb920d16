import io
import json
import pickle
import shutil
import zipfile

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import paramtree as pt
from paramtree._inspect.command import main
from tests.helpers import assert_same, bytes_read, hub_file, make_mesh, named, raises, random_tree

WEIGHTS = {
    "h.0.w": np.float32([[1, 2], [3, 4]]),
    "h.0.count": np.array(3, np.int64),
    "out": np.float16([5]),
}
LOADED = pt.Params({name.replace(".", "/"): x for name, x in WEIGHTS.items()})
GOOD = safetensors.numpy.save(WEIGHTS)


def test_published_weights_load_and_are_written_back(tmp_path):
    file = hub_file("timm/resnet18.a1_in1k", "model.safetensors")
    params, original = pt.load(file), safetensors.numpy.load_file(file)
    assert params.tags("layer1/0/conv1/weight") == {"trainable"}
    assert params.tags("bn1/num_batches_tracked") == set()
    pt.save(tmp_path / "back.safetensors", params, sep=".")
    back = safetensors.numpy.load_file(tmp_path / "back.safetensors")
    assert back.keys() == original.keys()
    assert all(np.array_equal(back[name], x) for name, x in original.items())


def test_a_file_a_folder_and_an_npz(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(GOOD)
    np.savez_compressed(
        tmp_path / "w.npz", **WEIGHTS | {"h.0.w": np.asfortranarray(WEIGHTS["h.0.w"], ">f8")}
    )
    for path in (tmp_path / "model.safetensors", tmp_path, tmp_path / "w.npz"):
        assert pt.load(path) == LOADED


def test_a_plain_orbax_checkpoint_from_8_devices(tmp_path):
    tree = {"layers": [jax.device_put(np.arange(8.0), named(make_mesh((8,)), "data"))], "step": 3}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", tree)
    assert_same(pt.load(tmp_path / "theirs"), pt.Params(tree))


@pytest.fixture
def sharded(tmp_path):
    """A folder like those in Hugging Face's cache, whose shards are links to elsewhere."""
    folder, shards = (
        tmp_path / "model",
        {name: f"model-0000{i + 1}-of-00003.safetensors" for i, name in enumerate(WEIGHTS)},
    )
    folder.mkdir()
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: WEIGHTS[name]}, tmp_path / name)
        (folder / shard).symlink_to(tmp_path / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder, shards


def test_a_folder_with_a_shard_index(sharded):
    assert pt.load(sharded[0]) == LOADED
    assert pt.load(sharded[0] / "model.safetensors.index.json", where="h") == LOADED.select("h")
    (sharded[0] / "model.safetensors.index.json").unlink()
    with raises(ValueError, "no index"):
        pt.load(sharded[0])


@pytest.mark.parametrize(
    ("shard", "builtin", "cause"),
    [
        ("gone.safetensors", FileNotFoundError, "'gone.safetensors' is missing"),
        ("../out", ValueError, "outside its folder"),
        ("{parent}/out", ValueError, "outside its folder"),
        ("model-00001-of-00003.safetensors", ValueError, "lack tensors that it lists: out"),
        (7, ValueError, "weight_map"),
    ],
)
def test_a_bad_index(sharded, shard, builtin, cause):
    folder, shards = sharded
    shards["out"] = shard.format(parent=folder.parent) if isinstance(shard, str) else shard
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with raises(builtin, "model.safetensors.index.json", cause):
        pt.load(folder)


def zipped(name, data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        bundle.writestr(name, data)
    return buffer.getvalue()


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(4)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


BAD = {
    "empty.safetensors": (b"", "empty"),
    "short.safetensors": (GOOD[:5], "truncated"),
    "cut.safetensors": (GOOD[:-1], "truncated"),
    "header.safetensors": ((2**60).to_bytes(8, "little") + GOOD[8:], "claims"),
    "tensor.safetensors": (
        with_header({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
        "does not describe",
    ),
    "names.safetensors": (
        safetensors.numpy.save({"a.b": np.ones(1), "a/b": np.ones(1)}),
        "more than once",
    ),
    "metadata.safetensors": (
        safetensors.numpy.save(WEIGHTS, {"paramtree": "{"}),
        "metadata is damaged",
    ),
    "edited.safetensors": (
        safetensors.numpy.save(WEIGHTS, {"paramtree": '{"version": 1, "leaves": {}}'}),
        "another program",
    ),
    "lfs.safetensors": (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
        "git lfs pull",
    ),
    "page.safetensors": (b"<!DOCTYPE html>", "DOCTYPE"),
    "old.bin": (pickle.dumps(Trap(), 2), "pickle"),
    "new.pt": (zipped("archive/data.pkl", pickle.dumps(Trap())), "pickle"),
    "objects.npz": (zipped("w.npy", npy(np.array([Trap()]))), "Python objects"),
    "text.npz": (zipped("w.npy", npy(np.array(["a"]))), "not numbers"),
    "cut.npz": (zipped("w.npy", npy(np.ones(9)))[:-30], "truncated"),
    "claims.npz": (zipped("w.npy", npy(np.ones(999))[:200]), "claims"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_an_error_with_its_name_and_the_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with raises(ValueError, name) as caught:
        pt.load(tmp_path / name)
    assert BAD[name][1] in str(caught.value).partition(name)[2]


def test_missing_things(tmp_path):
    pt.save(tmp_path / "step_100", random_tree())
    with raises(FileNotFoundError, "step_10'", "did you mean 'step_100'"):
        pt.load(tmp_path / "step_10")
    with raises(ValueError, "no checkpoint", "step_100"):
        pt.load(tmp_path)
    for data in list(tmp_path.glob("step_100/**/d")):
        shutil.rmtree(data)
    with raises(ValueError, "step_100", "damaged"):
        pt.load(tmp_path / "step_100")


def test_where_reads_only_what_it_selects(tmp_path):
    file = tmp_path / "t.safetensors"
    pt.save(file, {"big": np.ones(2**22, np.float32), "small": np.ones(4, np.float32)})
    for call, low, high in (
        (lambda: pt.load(file), 2**24, 2**25),
        (lambda: pt.load(file, where="small"), 0, 2**20),
        (lambda: main(["show", str(file)]), 0, 2**20),
    ):
        assert low <= bytes_read(call) < high


@pytest.mark.parametrize(
    "tensor",
    [
        '"dtype":"F32","dtype":"I32","shape":[1],"data_offsets":[0,4]',
        '"dtype":"F32","shape":[2],"data_offsets":[0,4]',
        '"dtype":"F32","shape":[-1,-1],"data_offsets":[0,4]',
        '"dtype":"F32","shape":[1.0],"data_offsets":[0,4]',
        '"dtype":"F16","shape":[1],"data_offsets":[2,4]',
        '"dtype":"F16","shape":[1],"data_offsets":[0,2]',
        '"dtype":"F32","shape":[1]',
    ],
)
def test_a_header_that_the_safetensors_library_refuses_is_refused(tmp_path, tensor):
    header, file = f'{{"w":{{{tensor}}}}}'.encode(), tmp_path / "a.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(file, "numpy")
    with raises(ValueError, "does not describe"):
        pt.load(file)


TENSOR = '{"dtype":"F32","shape":[1],"data_offsets":[0,4]}'


@pytest.mark.parametrize(
    "header",
    [
        f' \n\t\r{{"w":{TENSOR}}}',
        f'{" " * 200}{{"w":{TENSOR}}}\n',
        f'{{"w":{{"dtype":"U8","shape":[3],"data_offsets":[0,3]}},"w":{TENSOR}}}',
        f'{{"__metadata__":{{"dtype":"1","dtype":"2"}},"w":{TENSOR}}}',
        f'{{"__metadata__":null,"w":{TENSOR}}}',
        '{"w":["F32",[1],[0,4]]}',
        '{"w":{"dtype":{"F32":null},"shape":[1],"data_offsets":[0,4],"x":1,"x":2}}',
        *(f'{{"w":{TENSOR}}}'.ljust(int.from_bytes(mark, "little")) for mark in (b"PK", b"<!")),
    ],
    ids=range(9),
)
def test_a_header_that_the_safetensors_library_opens_loads(tmp_path, header):
    file, data = tmp_path / "a.safetensors", np.float32(1.5).tobytes()
    file.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    assert (
        pt.load(file)
        == pt.Params(safetensors.numpy.load_file(file))
        == pt.Params({"w": np.float32([1.5])})
    )


def test_a_partial_save_of_orbax_loads_once_it_is_finalized(tmp_path):
    from orbax.checkpoint import v1

    parts = [{"w": np.ones(2, np.float32)}, {"head": {"b": np.arange(3, dtype=np.int32)}}]
    for part in parts:
        v1.partial.save(tmp_path / "step", part)
    with raises(ValueError, "step.partial_save"):
        pt.load(tmp_path / "step.partial_save")
    v1.partial.finalize(tmp_path / "step")
    assert_same(pt.load(tmp_path / "step"), parts[0] | parts[1])
