import json
import re
from pathlib import Path

import finetune_gpt2 as example
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import paramtree as pt
from tests.helpers import ROOT, assert_close, assert_same, compilations, hub_file, python, reference

pytestmark = pytest.mark.optimized

TEXT = (ROOT / "examples" / "lighthouse.txt").read_text()
WORDS = ["?", *sorted(set(TEXT.split()))]
CONFIG = example.Config(len(WORDS), n_positions=24, n_embd=32, n_head=2, n_layer=2)
SMALL = "--length", "8", "--new-tokens", "4", "--prompt", "the keeper"
forward = jax.jit(
    lambda p, tokens, config: pt.apply(example.gpt2, p, tokens, config), static_argnums=2
)


def make_folder(folder, prefix="transformer.", masks=True, dtype=np.float32, **settings):
    """A tiny random GPT-2, with the names and shapes that transformers writes."""
    d, rng = CONFIG.n_embd, np.random.default_rng(0)
    shapes = {"wte.weight": (len(WORDS), d), "wpe.weight": (CONFIG.n_positions, d)}
    layers = {"ln_f": (d,)}
    for i in range(CONFIG.n_layer):
        block = {"ln_1": (d,), "attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d)}
        block |= {"ln_2": (d,), "mlp.c_fc": (d, 4 * d), "mlp.c_proj": (4 * d, d)}
        layers |= {f"h.{i}.{name}": shape for name, shape in block.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    tensors = {name: rng.normal(0, 0.2, shape) for name, shape in shapes.items()}
    tensors |= {name: x + 1 for name, x in tensors.items() if re.search(r"ln_.\.weight", name)}
    if masks:
        mask = np.tri(CONFIG.n_positions)[None, None]
        tensors |= {f"h.{i}.attn.bias": mask for i in range(CONFIG.n_layer)}
    save_file(
        {prefix + k: v.astype(dtype) for k, v in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(CONFIG._asdict() | settings))
    vocab = {word: i for i, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("gpt2"))


def test_distilgpt2_gives_the_logits_that_transformers_gives():
    names = "config.json", "tokenizer.json", "model.safetensors"
    _, tokenizer, weights = (hub_file("distilbert/distilgpt2", name) for name in names)
    folder, recorded = Path(weights).parent, reference("distilgpt2_logits")
    tokens = Tokenizer.from_file(tokenizer).compile().encode(recorded["text"]).ids
    assert tokens == recorded["tokens"]
    logits = forward(example.read_weights(folder), np.array(tokens), example.read_config(folder))
    logits = np.asarray(logits)
    np.testing.assert_allclose(logits[:, recorded["columns"]], recorded["logits"], 0, atol=1e-3)
    assert logits.argmax(-1).tolist() == recorded["argmax"]


def test_a_run_trains_the_last_block_alone(folder, tmp_path, capsys):
    flags = "--steps", "200", "--batch", "16", "--learning-rate", "0.01", "--out", str(tmp_path)
    example.main(["--model", str(folder), *SMALL, *flags])
    out = capsys.readouterr().out
    before, after = map(float, re.findall(r"loss (\S+) on a training window", out))
    assert after < before - 1
    saved, original = (load_file(own / "model.safetensors") for own in (tmp_path, folder))
    changed = {n.replace(".", "/") for n, x in saved.items() if not np.array_equal(original[n], x)}
    changed = {path.removeprefix("transformer/") for path in changed}
    assert changed == {path for path in example.read_weights(folder) if path.startswith("h/1/")}
    assert changed == set(re.findall(r"(\S+) +moved by", out))


@pytest.mark.parametrize(("prefix", "dtype"), [("transformer.", np.float32), ("", np.float16)])
def test_lora_saves_its_adapter_and_merged_weights_as_published(tmp_path, capsys, prefix, dtype):
    folder, out = make_folder(tmp_path, prefix, dtype=dtype), tmp_path / "out"
    flags = "--lora", "--rank", "4", "--steps", "100", "--batch", "16", "--learning-rate", "0.004"
    example.main(["--model", str(folder), *SMALL, *flags, "--out", str(out)])
    ids = [WORDS.index(word) for word in TEXT.split()]
    windows, loss = np.lib.stride_tricks.sliding_window_view(ids, 9), example.next_token_loss
    evaluate = jax.jit(lambda params: pt.apply(loss, params, windows, CONFIG))
    before, after = (evaluate(example.read_weights(own)) for own in (folder, out))
    assert after < before - 0.5
    adapter, expected = (
        load_file(out / "adapter.safetensors"),
        load_file(folder / "model.safetensors"),
    )
    names = [f"h.{i}.attn.c_attn.weight" for i in range(2)]
    assert {name: x.shape for name, x in adapter.items()} == {
        f"{name}.{part}": shape
        for name in names
        for part, shape in (("a", (32, 4)), ("b", (4, 96)))
    }
    for name in names:
        change = adapter[f"{name}.a"] @ adapter[f"{name}.b"]
        assert np.abs(change).max() > 0.1
        expected[prefix + name] += change
    expected = {name: x for name, x in expected.items() if not name.endswith(".attn.bias")}
    written = load_file(out / "model.safetensors")
    assert {name: x.dtype for name, x in written.items()} == dict.fromkeys(expected, dtype)
    assert_close(written, expected, 2 * np.finfo(dtype).eps + 1e-6)
    assert example.read_config(out) == CONFIG
    with pytest.raises(SystemExit):
        example.main(["--model", str(out), "--lora", "--out", str(out)])
    assert "would overwrite --model" in capsys.readouterr().err


def test_a_model_of_one_block_has_no_stack(tmp_path):
    pt.save(file := tmp_path / "model.safetensors", pt.load(make_folder(tmp_path)).drop("*/h/1"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG._replace(n_layer=1)._asdict()))
    params = example.read_weights(file.parent)
    assert params == pt.load(file).scope("transformer").drop("h/0/attn/bias")


def test_a_new_process_goes_on_bit_for_bit(folder, tmp_path):
    flags = "--model", str(folder), *SMALL, "--steps", "4", "--checkpoints", str(tmp_path)
    example.main(list(flags))
    undisturbed, checkpoints = pt.load(tmp_path), pt.Checkpoints(tmp_path)
    for step in (4, 3):
        checkpoints.path(step).unlink()
    assert "going on from step 2" in python("examples/finetune_gpt2.py", *flags).stdout
    assert_same(pt.load(tmp_path), undisturbed)
    assert {path.split("/")[1] for path in undisturbed.scope("0/params")} == {"1"}


@pytest.mark.parametrize(
    ("prefix", "masks", "dtype"),
    [("transformer.", True, np.float32), ("", True, np.float32), ("", False, np.float16)],
)
def test_each_kind_of_checkpoint_gives_the_variables_of_the_model(tmp_path, prefix, masks, dtype):
    params = example.read_weights(make_folder(tmp_path, prefix, masks, dtype))
    specs = pt.specs(example.gpt2, np.zeros(3, int), CONFIG)
    assert {path: (x.shape, x.dtype) for path, x in params.items()} == {
        path: (spec.shape, spec.dtype) for path, spec in specs.items()
    }


def test_generation_compiles_once_and_follows_the_logits_of_each_prefix(folder):
    # Logits this far apart leave the sampler no choice.
    params = pt.map(lambda x: 1e4 * x, example.read_weights(folder), where="ln_f")
    # Strong positions keep a random model from repeating one token.
    params = pt.map(lambda x: 10 * x, params, where="wpe")
    key, prompt = jax.random.key(0), np.array([5, 9, 2], np.int32)
    with compilations() as seen:
        tokens = np.asarray(example.generate(params, key, prompt, CONFIG, 12))
    assert len(seen) == 1
    np.testing.assert_array_equal(tokens[:3], prompt)
    np.testing.assert_array_equal(tokens[3:], forward(params, tokens, CONFIG).argmax(-1)[2:-1])
    assert len(set(tokens[3:])) > 1


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--length", "25"], "must fit 24"),
        (["--new-tokens", "23"], "must fit 24"),
        (["--prompt", ""], "--prompt is empty"),
        (["--steps", "0"], "1 or more"),
        (["--text", "absent.txt"], "no file absent.txt"),
        (["--text", "short.txt"], "has 3 tokens"),
    ],
)
def test_flags_that_cannot_work_are_refused(folder, tmp_path, monkeypatch, capsys, flags, phrase):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("the keeper climbs")
    with pytest.raises(SystemExit):
        example.main(["--model", str(folder), *SMALL, *flags])
    assert phrase in capsys.readouterr().err


def test_a_model_with_another_forward_pass_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="activation_function='gelu_new', not 'relu'"):
        example.main(["--model", str(make_folder(tmp_path, activation_function="relu"))])
