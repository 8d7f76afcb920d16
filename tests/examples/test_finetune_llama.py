import json
import re
from pathlib import Path

import finetune_llama as example
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import paramtree as pt
from tests.helpers import ROOT, hub_file, reference

pytestmark = pytest.mark.optimized

TINY = reference("tiny_llama")
forward = jax.jit(lambda model, tokens: model(tokens[None])[0])


def make_folder(folder, dtype=np.float32, **settings):
    rng, text = np.random.default_rng(0), (ROOT / "examples" / "lighthouse.txt").read_text()
    tensors = {name: rng.normal(len(s) == 1, 0.2, s) for name, s in TINY["shapes"].items()}
    save_file({name: x.astype(dtype) for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TINY["config"] | settings))
    vocab = {word: i for i, word in enumerate(["?", *sorted(set(text.split()))])}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def bits(folder):
    found = {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in found.items()}


def test_a_tiny_llama_gives_the_logits_that_transformers_gives(tmp_path):
    model = example.read_model(make_folder(tmp_path), jnp.float32)
    logits = forward(model, np.array(TINY["tokens"]))
    np.testing.assert_allclose(logits[:, :6], TINY["logits"], 0, atol=1e-3)


def test_smollm2_gives_the_logits_that_transformers_gives_and_is_saved_as_it_was(tmp_path):
    names = "config.json", "tokenizer.json", "model.safetensors"
    _, tokenizer, weights = (hub_file("HuggingFaceTB/SmolLM2-135M-Instruct", n) for n in names)
    folder, recorded = Path(weights).parent, reference("smollm2_logits")
    tokens = Tokenizer.from_file(tokenizer).compile().encode(recorded["text"]).ids
    assert tokens == recorded["tokens"]
    model = example.read_model(folder, jnp.float32)
    logits = np.asarray(forward(model, np.array(tokens)))
    np.testing.assert_allclose(logits[:, recorded["columns"]], recorded["logits"], 0, atol=1e-3)
    assert logits.argmax(-1).tolist() == recorded["argmax"]
    example.write_model(tmp_path, model, folder)
    assert bits(tmp_path) == bits(folder)
    index, half = tmp_path / "shards" / "model.safetensors.index.json", jnp.bfloat16
    pt.save(index, pt.clone(model, dtype=half), via=example.LLAMA, max_shard_bytes=10**8)
    assert len(list(index.parent.iterdir())) == 3 + 1
    assert bits(index.parent) == bits(folder)


def test_a_run_changes_the_upper_layers_alone_and_writes_a_whole_folder(tmp_path, capsys):
    folder, out = make_folder(tmp_path, jnp.bfloat16), tmp_path / "out"
    (text := tmp_path / "own.txt").write_text("the keeper rings the bell, " * 9)
    flags = "--layers", "2", "--length", "8", "--steps", "30", "--learning-rate", "0.01"
    example.main(["--model", str(folder), "--out", str(out), "--text", str(text), *flags])
    losses = re.search(r"loss: (\S+) before, (\S+) after", capsys.readouterr().out)
    assert float(losses[2]) < float(losses[1]) - 1
    old, new = bits(folder), bits(out)
    assert {name: x[:2] for name, x in new.items()} == {name: x[:2] for name, x in old.items()}
    changed = {name for name in old if old[name] != new[name]}
    assert changed == {name for name in old if re.match(r"model\.layers\.[12]\.", name)}
    assert example.read_config(out) == example.read_config(folder)


def adapter_of(model):
    rng, first = np.random.default_rng(1), example.new_adapter(jax.random.key(0), model, 3)
    return pt.Params({path: np.float32(rng.normal(0, 0.1, x.shape)) for path, x in first.items()})


def test_an_adapter_is_written_as_peft_loaded_it_and_gives_its_logits(tmp_path):
    recorded = reference("peft_adapters")["llama"]
    model = example.read_model(make_folder(tmp_path), jnp.float32)
    factors, out = adapter_of(model), tmp_path / "adapter"
    adapted = pt.lowrank.adapt(forward, scale=example.SCALE, strict=True)
    logits = jax.jit(adapted)(model, factors, np.array(TINY["tokens"]))
    np.testing.assert_allclose(logits[:, :6], recorded["logits"], 0, atol=1e-3)
    assert np.abs(np.subtract(recorded["logits"], TINY["logits"])).max() > 0.1

    example.write_adapter(out, factors, "base")
    config = json.loads((out / "adapter_config.json").read_text())
    assert config == recorded["config"] | {"base_model_name_or_path": "base"}
    # Each element counts by its position, so that a transposed tensor has another sum.
    tensors = load_file(out / "adapter_model.safetensors")
    sums = {name: x.ravel() @ np.arange(x.size) for name, x in tensors.items()}
    assert sums == pytest.approx(recorded["sums"], abs=1e-3)


def test_a_lora_run_writes_an_adapter_that_lowers_the_loss(tmp_path, capsys):
    folder, out = make_folder(tmp_path), tmp_path / "out"
    (text := tmp_path / "own.txt").write_text("the keeper rings the bell, " * 9)
    flags = "--lora", "--rank", "2", "--length", "8", "--steps", "30", "--learning-rate", "0.02"
    example.main(["--model", str(folder), "--out", str(out), "--text", str(text), *flags])
    losses = re.search(r"loss: (\S+) before, (\S+) after", capsys.readouterr().out)
    assert float(losses[2]) < float(losses[1]) - 1
    assert {file.name for file in out.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    model = example.read_model(folder, jnp.float32)
    factors = pt.load(out, like=example.new_adapter(jax.random.key(0), model, 2), via=example.PEFT)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text.read_text())
    tuned = pt.lowrank.merge(model, factors, scale=example.SCALE)
    loss = jax.jit(example.next_token_loss)(tuned, np.array([tokens.ids[-9:]]))
    assert loss == pytest.approx(float(losses[2]), abs=0.1)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--layers", "0"], "1 or more"),
        (["--text", "absent.txt"], "no file absent.txt"),
        (["--length", "500"], "needs 1002"),
        (["--out", "."], "would overwrite --model"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, monkeypatch, capsys, flags, phrase):
    monkeypatch.chdir(make_folder(tmp_path))
    with pytest.raises(SystemExit):
        example.main(["--model", str(tmp_path), *flags])
    assert phrase in capsys.readouterr().err


def test_a_model_with_another_forward_pass_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="rope_type='default', not 'llama3'"):
        example.read_model(make_folder(tmp_path, rope_parameters={"rope_type": "llama3"}))
