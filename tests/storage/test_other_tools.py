"""Files as Orbax, Flax, NumPy, Equinox and Hugging Face's library write them."""

import json
import random
import shutil
import sys

import equinox as eqx
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
from flax import serialization
from flax.training import checkpoints, train_state
from orbax.checkpoint import v1
from safetensors.numpy import save_file

import paramtree as pt
from paramtree._inspect.command import main
from tests.helpers import assert_same, bytes_read, named, notices, raises


def agent(step=0):
    params = {"fc": {"kernel": jnp.full((8, 2), 1.0 + step), "bias": jnp.ones(2, jnp.bfloat16)}}
    keys = {"fry": jax.random.key(step), "rbg": jax.random.split(jax.random.key(1, impl="rbg"), 3)}
    return {"params": params, "opt": optax.adam(0.1).init(params), "keys": keys, "step": step}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"step_prefix": "ck", "step_format_fixed_length": 4}])
def test_a_checkpoint_managers_run_gives_its_newest_step(tmp_path, options):
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(**options)) as run:
        for step in (2, 10):
            run.save(step, args=ocp.args.StandardSave(agent(step)))
    early, late = ("ck_0002", "ck_0010") if options else ("2", "10")
    shutil.copytree(tmp_path / early, tmp_path / f"{late}0.orbax-checkpoint-tmp")
    assert_same(pt.load(tmp_path), pt.Params(agent(10)))
    for path in (tmp_path / early, tmp_path / early / "default"):
        assert_same(pt.Params(pt.load(path, like=agent())), pt.Params(agent(2)))
    shutil.rmtree(tmp_path / late / "default")
    with raises(ValueError, late, "default"):
        pt.load(tmp_path)


def test_the_items_of_a_composite_stand_under_their_names(tmp_path):
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(agent(3)),
        ema=ocp.args.PyTreeSave({"w": np.ones(2, np.float32), "name": "slow"}),
        mask=ocp.args.ArraySave(jnp.arange(3)),
        rng=ocp.args.JaxRandomKeySave(jax.random.key(5)),
        config=ocp.args.JsonSave({"lr": 0.1}),
    )
    with ocp.CheckpointManager(tmp_path) as run:
        run.save(1, args=items)
    rest = {"ema/w": jnp.ones(2), "mask": jnp.arange(3), "rng": jax.random.key(5)}
    assert_same(pt.load(tmp_path), pt.Params({"state": agent(3), **rest}))
    assert_same(pt.load(tmp_path / "1" / "state"), pt.Params(agent(3)))
    assert pt.metadata(tmp_path) == {"config": {"lr": 0.1}}
    assert pt.load(tmp_path, {"w": np.zeros(2), "name": ""}, scope="ema")["name"] == "slow"


def test_a_step_that_orbax_has_not_committed_is_none(tmp_path, caplog):
    mode = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
    options = ocp.CheckpointManagerOptions(atomicity_options=mode)
    with ocp.CheckpointManager(tmp_path, options=options) as run:
        for step in (9, 10):
            run.save(step, args=ocp.args.StandardSave({"step": np.int32(step)[None]}))
    for file in (tmp_path / "10").rglob("commit_success.txt"):
        file.unlink()
    assert (
        pt.load(tmp_path)["step"][0]
        == ocp.CheckpointManager(tmp_path, options=options).latest_step()
    )
    assert "10' is passed over" in notices(caplog)[0]
    pt.save(tmp_path / "model.safetensors", {"w": 1.0})
    with raises(ValueError, "'9'", "'model.safetensors'", "Name the one"):
        pt.load(tmp_path)


def test_the_folders_of_orbax_v1(tmp_path):
    v1.save(tmp_path / "one", agent(1))
    v1.save_checkpointables(tmp_path / "two", {"a": agent(2), "b": {"w": jnp.ones(1)}})
    with v1.training.Checkpointer(tmp_path / "run") as run:
        for step in (9, 11):
            run.save(step, agent(step))
    v1.save(tmp_path / "bare", jnp.ones(1))
    assert_same(pt.load(tmp_path / "bare"), jnp.ones(1))
    assert_same(pt.load(tmp_path / "one"), pt.Params(agent(1)))
    assert_same(pt.load(tmp_path / "two"), pt.Params({"a": agent(2), "b/w": jnp.ones(1)}))
    assert_same(pt.load(tmp_path / "run"), pt.Params(agent(11)))


def test_a_run_of_flaxs_save_checkpoint(tmp_path):
    for step in (9, 10, 10.5):
        checkpoints.save_checkpoint(tmp_path, {"w": jnp.float32(step)}, step, keep=2)
    assert pt.load(tmp_path) == pt.Params({"w": 10.5})
    (tmp_path / "checkpoint_10.5").rename(tmp_path / ".checkpoint_10.5.previous")
    assert pt.load(tmp_path) == pt.Params({"w": 10.5})


def test_orbax_keys_that_give_one_path_raise(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", {"a/b": jnp.ones(1), "a": {"b": jnp.zeros(1)}})
    with raises(ValueError, "a/b", "more than once"):
        pt.load(tmp_path / "c")


def test_a_foreign_checkpoint_is_read_in_part_and_shard_by_shard(tmp_path, mesh):
    big = np.random.default_rng(0).random(2**20, np.float32)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", {"layers": [big, np.arange(8.0, dtype=np.float32)]})
    folder = shutil.move(tmp_path / "plain", tmp_path / "lr=[0.1]*")
    like = {"layers": [None, jax.device_put(jnp.zeros(8), named(mesh, "data"))]}
    found = pt.load(folder, like, where="layers/1")["layers"][1]
    assert (found.tolist(), found.sharding) == (list(range(8)), like["layers"][1].sharding)
    assert bytes_read(lambda: pt.load(folder, where="layers/1")) < 2**20
    assert bytes_read(lambda: pt.load(folder, where="layers/0")) > 2**21


@pytest.mark.parametrize("name", ["agent.msgpack", "agent.pt", "checkpoint_7", "a.safetensors"])
def test_flaxs_to_bytes_under_any_name(tmp_path, name, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 24)
    state = train_state.TrainState.create(
        apply_fn=None, params=agent(2)["params"], tx=optax.adam(0.1)
    ).replace(step=7)
    (tmp_path / name).write_bytes(serialization.to_bytes(state))
    like = jax.tree.map(lambda x: 0 * x, state)
    loaded = pt.load(tmp_path / name, like)
    assert_same(loaded, state)
    assert loaded.step == 7


@pytest.mark.parametrize(
    "tree",
    [
        {},
        jnp.arange(3),
        {"hello": np.ones(27, np.float32), "z": 1j, "s": np.float16(2), "text": "left out"},
        {f"k{i}": i for i in range(9)},
        {f"k.{i}": [0.5, True] for i in range(17)},
        {"abcdef{": 1.0},
    ],
    ids=["empty", "bare", "scalars", "nine", "many", "brace"],
)
def test_every_start_of_a_flax_file(tmp_path, tree):
    (tmp_path / "f").write_bytes(serialization.to_bytes(tree))
    numbers = {k: v for k, v in tree.items() if k != "text"} if isinstance(tree, dict) else None
    assert pt.load(tmp_path / "f") == pt.Params({"value": tree} if numbers is None else numbers)


def test_a_flax_file_without_msgpack_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.to_bytes({"w": 1.0}))
    (tmp_path / "pytorch_model.bin").write_bytes(b"\x80\2")
    assert pt.load(tmp_path)["w"] == 1
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with raises(ImportError, '".[msgpack]"'):
        pt.load(tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, jnp.savez])
def test_bfloat16_in_an_npz(tmp_path, save):
    w = jnp.array([[1.5, -3e30], [0, 7]], jnp.bfloat16)
    save(tmp_path / "a.npz", w=w, t=np.asarray(w).T, small=w.astype(jnp.float8_e4m3fn))
    assert_same(pt.load(tmp_path / "a.npz", where=["w", "t"]), {"w": w, "t": w.T})
    with raises(ValueError, "small", "8-bit"):
        pt.load(tmp_path / "a.npz")


def publish(folder, value, stem="model", variant="", sharded=False):
    """Weights that are split by Hugging Face's library, and named as transformers names them."""
    weights = {name: np.full(4, value, np.float32) for name in "ab"}
    split = huggingface_hub.split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda x: x.nbytes,
        filename_pattern=f"{stem}{variant}{{suffix}}.safetensors",
        max_shard_size=16 if sharded else 99,
    )
    for name, members in split.filename_to_tensors.items():
        save_file({member: weights[member] for member in members}, folder / name, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index{variant}.json").write_text(json.dumps(index))


SHARDS, FP16, UNET = {"sharded": True}, {"variant": ".fp16"}, {"stem": "diffusion_pytorch_model"}


@pytest.mark.parametrize(
    ("winner", "others"),
    [
        ({}, [SHARDS]),
        ({}, [FP16, FP16 | SHARDS]),
        (SHARDS, [FP16, {"stem": "consolidated"}]),
        (FP16, []),
        (FP16, [FP16 | SHARDS]),
        (FP16 | SHARDS, []),
        (UNET, [UNET | FP16, UNET | FP16 | SHARDS]),
        (UNET | SHARDS, [UNET, UNET | FP16 | SHARDS]),
    ],
)
def test_a_hugging_face_folder_gives_the_weights_that_its_library_takes(tmp_path, winner, others):
    for other in others:
        publish(tmp_path, 0, **other)
    publish(tmp_path, 1, **winner)
    for name in [file.name for file in tmp_path.iterdir()]:
        (tmp_path / f"._{name}").write_bytes(b"\0\5\26\7")
    assert_same(pt.load(tmp_path), {"a": jnp.ones(4), "b": jnp.ones(4)})


def test_a_choice_that_is_open_raises_unless_the_config_makes_it(tmp_path):
    publish(tmp_path, 0, **FP16)
    publish(tmp_path, 1, variant=".bf16", sharded=True)
    with raises(ValueError, "model.fp16.safetensors", "index.bf16.json", "Name one"):
        pt.load(tmp_path)
    assert pt.load(tmp_path / "model.safetensors.index.bf16.json")["b"][0] == 1
    publish(tmp_path, 2)
    (tmp_path / "config.json").write_text('{"transformers_weights": "model.fp16.safetensors"}')
    assert pt.load(tmp_path)["b"][0] == 0
    (tmp_path / "model.fp16.safetensors").unlink()
    with raises(FileNotFoundError, "model.fp16.safetensors"):
        pt.load(tmp_path)


def test_a_config_that_does_not_parse_raises_where_it_could_have_chosen(tmp_path):
    publish(tmp_path, 1)
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors",}')
    assert pt.load(tmp_path)["a"][0] == 1
    publish(tmp_path, 2, stem="tuned")
    with raises(ValueError, "config.json", "no JSON", "tuned.safetensors"):
        pt.load(tmp_path)


def test_the_older_index_of_a_diffusers_variant(tmp_path):
    publish(tmp_path, 1, **UNET | FP16 | SHARDS)
    (index,) = tmp_path.glob("*.json")
    index.rename(tmp_path / index.name.replace("index.fp16", "fp16.index"))
    assert_same(pt.load(tmp_path), {"a": jnp.ones(4), "b": jnp.ones(4)})


def test_an_adapter_beside_its_model_raises(tmp_path):
    publish(tmp_path, 2, stem="adapter_model")
    assert pt.load(tmp_path)["a"][0] == 2
    publish(tmp_path, 1)
    with raises(ValueError, "'model.safetensors' for the model", "'adapter_model.safetensors'"):
        pt.load(tmp_path)
    assert pt.load(tmp_path / "model.safetensors")["a"][0] == 1


def test_a_variant_does_not_win_over_other_weights(tmp_path):
    publish(tmp_path, 0, variant=".ema")
    publish(tmp_path, 1, stem="final")
    with raises(ValueError, "final.safetensors", "model.ema.safetensors"):
        pt.load(tmp_path)


def test_an_export_for_pytorch_says_so(tmp_path):
    pt.save(tmp_path / "m.safetensors", {"fc/weight": 1.0}, sep=".")
    with safetensors.safe_open(tmp_path / "m.safetensors", "numpy") as file:
        assert file.metadata()["format"] == "pt"


def test_an_entry_that_cannot_be_a_leaf_stops_only_those_who_select_it(tmp_path, capsys):
    file, one = tmp_path / "a.npz", np.ones(1, np.float32)
    bad = {"name": "vit", "args": {"lr": 1}, "l.w": one, "x..y": one}
    np.savez(file, **bad, **{"l.w.absmax": 2 * one, "norm": one})
    with raises(ValueError, "a.npz", "name", "args", "l/w", "x//y", "where="):
        pt.load(file)
    left_out = ["name", "args", "l/w", "x//y"]
    assert list(pt.load(file, where=lambda path: path not in left_out)) == ["l/w/absmax", "norm"]
    assert pt.load(file, {"l/w": 0 * one}, strict=False)["l/w"] == 1
    assert main(["show", str(file)]) == 0
    assert "2 leaves" in (shown := capsys.readouterr().out)
    assert all(path in shown.partition("Not counted")[2] for path in left_out)


def test_formats_that_are_not_read_are_named(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    eqx.tree_serialise_leaves(tmp_path / "b.eqx", eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    (tmp_path / "c").write_bytes(b"\x89HDF\r\n\x1a\n")
    for name, phrase in (("a.npy", "np.load"), ("b.eqx", "tree_deserialise_leaves"), ("c", "HDF5")):
        with raises(ValueError, name, phrase):
            pt.load(tmp_path / name)


@pytest.mark.parametrize(
    "header",
    [
        {"__metadata__": {"paramtree": "[" * 200_000}},
        {"a": {"dtype": "F32", "shape": [0, 2**62], "data_offsets": [0, 0]}},
        {"a": {"dtype": "F32", "shape": [0] * 99, "data_offsets": [0, 0]}},
    ],
    ids=["nesting", "size", "axes"],
)
def test_an_absurd_header_is_refused(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "odd.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    with raises(ValueError, "odd.safetensors"):
        pt.load(tmp_path / "odd.safetensors")


def _write_foreign(path, tree):
    with ocp.CheckpointManager(path) as run:
        run.save(1, args=ocp.args.StandardSave(tree | {"key": jax.random.key(0)}))


WRITERS = {
    "a.safetensors": (pt.save, 150),
    "a.npz": (lambda path, tree: np.savez_compressed(path, **tree), 150),
    "a.msgpack": (lambda path, tree: path.write_bytes(serialization.to_bytes(tree)), 150),
    "ours": (pt.save, 40),
    "theirs": (_write_foreign, 40),
}


@pytest.mark.parametrize("name", WRITERS)
def test_no_damage_gives_an_error_that_is_not_ours(tmp_path, name):
    (write, trials), path, rng = WRITERS[name], tmp_path / name, random.Random(0)
    write(path, {"w": jnp.arange(6.0).reshape(2, 3), "n": np.int32(3)})
    files, messages = sorted(filter(lambda f: f.is_file(), [path, *path.rglob("*")])), []
    for _ in range(trials):
        victim = rng.choice(files)
        whole = victim.read_bytes()
        at, noise = rng.randrange(len(whole)), rng.randbytes(1)
        victim.write_bytes(rng.choice([whole[:at], whole[:at] + noise + whole[at + 1 :]]))
        try:
            pt.load(path)
        except pt.ParamtreeError as error:
            messages.append(str(error))
        victim.write_bytes(whole)
    assert len(messages) > trials / 4
    assert [text for text in messages if name not in text] == []
