"""Load GPT-2 from Hugging Face, fine-tune its last block or a LoRA adapter, and export it."""

import argparse
import json
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

import paramtree as pt

FILES = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]
# The settings in config.json that the forward pass below takes for granted.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
ADAPTED = "**/attn/c_attn/weight"
NORMAL, ZEROS, ONES = pt.initializers.normal(0.02), pt.initializers.zeros(), pt.initializers.ones()


class Config(NamedTuple):
    """The sizes, under their names in config.json."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float = 1e-5
    n_inner: int | None = None


def linear(s: pt.Scope, x: jax.Array, features: int) -> jax.Array:
    return x @ s.param("weight", (x.shape[-1], features), NORMAL) + s.param("bias", features, ZEROS)


def norm(s: pt.Scope, x: jax.Array, config: Config) -> jax.Array:
    scale, offset = s.param("weight", config.n_embd, ONES), s.param("bias", config.n_embd, ZEROS)
    return pt.layers.layer_norm(s, x, eps=config.layer_norm_epsilon, scale=scale, offset=offset)


def block(s: pt.Scope, x: jax.Array, config: Config) -> jax.Array:
    qkv = linear(s / "attn/c_attn", norm(s / "ln_1", x, config), 3 * config.n_embd)
    q, k, v = jnp.split(qkv.reshape(*x.shape[:-1], 3 * config.n_head, -1), 3, axis=-2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
    x += linear(s / "attn/c_proj", attended, config.n_embd)
    h = linear(s / "mlp/c_fc", norm(s / "ln_2", x, config), config.n_inner or 4 * config.n_embd)
    return x + linear(s / "mlp/c_proj", jax.nn.gelu(h), config.n_embd)


def gpt2(s: pt.Scope, tokens: jax.Array, config: Config, at: jax.Array | None = None) -> jax.Array:
    """The logits of the next token at each position, or at the position `at` alone."""
    words = s.param("wte/weight", (config.vocab_size, config.n_embd), NORMAL)
    positions = s.param("wpe/weight", (config.n_positions, config.n_embd), NORMAL)
    x = words[tokens] + positions[: tokens.shape[-1]]
    # The last block stands outside the stack, so that its gradient needs no pass through that.
    if last := config.n_layer - 1:
        x, _ = jax.lax.scan(lambda x, s: (block(s, x, config), None), x, s.stack("stack", last))
    x = block(s / f"h/{last}", x, config)
    x = norm(s / "ln_f", x if at is None else x[..., at, :], config)
    return jnp.einsum("...d,vd->...v", x, words)


def next_token_loss(s: pt.Scope, windows: jax.Array, config: Config) -> jax.Array:
    logits = gpt2(s, windows[:, :-1], config)
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@partial(jax.jit, static_argnames=("config", "count"))
def generate(params: pt.Params, key: jax.Array, prompt: jax.Array, config: Config, count: int):
    """`prompt` and `count` more tokens, each drawn from the 20 most likely."""

    # The buffer keeps one length, so this compiles once. Causal attention hides its unwritten end.
    def write(t, tokens):
        logits, ids = jax.lax.top_k(pt.apply(gpt2, params, tokens, config, at=t - 1), 20)
        return tokens.at[t].set(ids[jax.random.categorical(jax.random.fold_in(key, t), logits)])

    return jax.lax.fori_loop(len(prompt), len(prompt) + count, write, jnp.pad(prompt, (0, count)))


def read_config(folder: Path) -> Config:
    settings = json.loads((folder / "config.json").read_text())
    for name, value in ASSUMED.items():
        if settings.get(name, value) != value:
            raise SystemExit(f"This program needs {name}={value!r}, not {settings[name]!r}.")
    return Config(**{name: settings[name] for name in Config._fields if name in settings})


def conversion(prefix: str = "") -> pt.Conversion:
    """Our leaves have the published names and axes, but for the stack."""
    rules = {"stack/{*leaf}": prefix + "h.{i}.{leaf}", "{*leaf}": prefix + "{leaf}"}
    # Some checkpoints hold the causal masks too, which are no weights.
    return pt.Conversion(rules, ignore=["**/attn/bias", "**/attn/masked_bias"])


def read_style(folder: Path) -> tuple[pt.Conversion, np.dtype]:
    """The table and the dtype of a checkpoint. The names in some start with "transformer."."""
    ((path, sample),) = pt.load(folder, where="**/ln_f/bias").items()
    return conversion(path.removesuffix("ln_f/bias").replace("/", ".")), sample.dtype


def read_weights(folder: Path) -> pt.Params:
    specs = pt.specs(gpt2, np.zeros(1, np.int32), read_config(folder))
    return pt.load(folder, like=specs, via=read_style(folder)[0])


def write_weights(out: Path, params: pt.Params, folder: Path) -> None:
    """A copy of the model in `folder`, with its names and its dtype and with these weights."""
    table, dtype = read_style(folder)
    pt.save(out / "model.safetensors", pt.clone(params, dtype=dtype), via=table)
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(folder / name, out / name)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="write the tuned model here")
    parser.add_argument(
        "--checkpoints", metavar="DIR", help="save each step here, and resume from the newest"
    )
    parser.add_argument(
        "--lora",
        action="store_true",
        help="train an adapter on every block; --out also gets it alone",
    )
    parser.add_argument("--rank", type=int, default=8, help="of the adapter")
    parser.add_argument("--prompt", default="Every night the keeper of the lighthouse")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=48, help="tokens in a training window")
    parser.add_argument("--new-tokens", type=int, default=30)
    parser.add_argument("--learning-rate", type=float, help="0.0002, or 0.002 with --lora")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length, args.new_tokens, args.rank) < 1:
        parser.error("--steps, --batch, --length, --new-tokens and --rank must be 1 or more")
    if args.out and Path(args.model).resolve() == args.out.resolve():
        parser.error("--out would overwrite --model: name another folder")
    if not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    sample_key, train_key = jax.random.split(jax.random.key(args.seed))

    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=FILES))
    config = read_config(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = np.array(tokenizer.encode(args.prompt).ids, np.int32)
    text = args.text.read_text(encoding="utf-8")
    tokens, size = np.array(tokenizer.encode(text).ids, np.int32), args.length + 1
    if not len(prompt):
        parser.error("--prompt is empty")
    if max(args.length, len(prompt) + args.new_tokens) > config.n_positions:
        parser.error(f"--length, and --prompt with --new-tokens, must fit {config.n_positions}")
    if len(tokens) < 2 * size:
        parser.error(f"the text has {len(tokens)} tokens, and this --length needs {2 * size}")
    windows = np.lib.stride_tricks.sliding_window_view(tokens[:-size], size)
    seen, held_out = windows[None, len(windows) // 2], tokens[None, -size:]
    loss = partial(next_token_loss, config=config)
    evaluate = jax.jit(partial(pt.apply, loss))

    def report(name, params):
        losses = evaluate(params, seen), evaluate(params, held_out)
        print(f"{name}: loss {losses[0]:.3f} on a training window, {losses[1]:.3f} held out")
        continued = generate(params, sample_key, prompt, config, args.new_tokens)
        print(f"  {tokenizer.decode(continued.tolist())!r}")

    trained = "**" if args.lora else f"h/{config.n_layer - 1}"
    pretrained = read_weights(folder).freeze("**" if args.lora else ~pt.match(trained))
    print(pt.summary(pretrained, depth=2))
    report("pretrained", pretrained)

    rate = (2e-3 if args.lora else 2e-4) if args.learning_rate is None else args.learning_rate
    opt = pt.Optimizer(pt.optim.adam(rate), clip_norm=1.0)
    if args.lora:
        key, stacked = jax.random.key(args.seed), {pt.match("stack", optional=True): 1}
        initial = pt.lowrank.init(key, pretrained, args.rank, where=ADAPTED, batch_ndim=stacked)
        adapted = pt.lowrank.adapt(partial(pt.apply, loss), strict=True)
        tune = opt.minimize(lambda lora, x, base: adapted(base, lora, x), scope=False, donate=True)
        learn = partial(tune, base=pretrained)
    else:
        initial, learn = pretrained, opt.minimize(loss, donate=True)

    def advance(state, average):
        # The batch follows from the step, so a checkpoint needs nothing else to go on from.
        key = jax.random.fold_in(train_key, state.step)
        state, result = learn(state, windows[jax.random.choice(key, len(windows), (args.batch,))])
        return state, average.update(state.params.select(trained)), result.loss

    def changing(state, average):
        # The frozen leaves are most of the bytes, and the model's own files have them.
        return state.replace(params=state.params.select(trained)), average

    # An average of the frozen leaves would be one more copy of them.
    done, state, average = (
        0,
        opt.init(initial),
        pt.MovingAverage.of(initial.select(trained), decay=0.9),
    )
    with pt.Checkpoints(args.checkpoints) if args.checkpoints else nullcontext() as checkpoints:
        if checkpoints and checkpoints.steps:
            done, (state, average) = checkpoints.load(like=changing(state, average))
            state = state.replace(params=initial.set(state.params))
            print(f"going on from step {done}")
        for step in (bar := tqdm(range(done, args.steps), "GPT-2", args.steps, initial=done)):
            state, average, value = advance(state, average)
            if checkpoints:
                checkpoints.save(step + 1, changing(state, average))
            bar.set_postfix(loss=f"{value:.3f}", refresh=False)
    if args.lora:
        tuned = pt.lowrank.merge(pretrained, average.value)
    else:
        tuned = pretrained.set(average.value)
    print(pt.diff(pretrained, tuned))
    report("fine-tuned", tuned)
    if args.out:
        write_weights(args.out, tuned, folder)
    if args.out and args.lora:
        pt.save(args.out / "adapter.safetensors", average.value, via=conversion())


if __name__ == "__main__":
    main()
