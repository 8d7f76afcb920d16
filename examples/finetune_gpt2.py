"""Load GPT-2 from Hugging Face, fine-tune its last block or a LoRA adapter, save and resume."""

import argparse
import json
import shutil
import tempfile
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
TEXT = """\
The lighthouse stands on a black rock, two miles from the harbour. Every evening the keeper climbs \
the stairs, trims the wick and winds the clockwork that turns the lens. Then the keeper writes the \
wind, the tide and the state of the sea in the log, and watches the beam sweep over the water.

When fog comes in from the sea, the lamp is of little use to the ships. The keeper goes down to \
the gallery and rings the bell, two strokes in every minute, until the fog lifts. The fishing \
boats count the strokes, keep the rock to the north, and find their way home to the harbour.

In winter the waves break over the rock and the tower hums in the wind. Salt dries on the glass of \
the lantern, and the keeper washes it off at dawn, one pane after another. The supply boat cannot \
land in such a sea, so the keeper measures the oil and the flour, and writes what is left in the \
log.

In spring the birds come back to the rock, and the supply boat brings oil, paint and letters from \
the harbour. The keeper paints the tower white and the gallery red, polishes the lens, and oils \
the clockwork. On a calm night the ships can see the beam from twenty miles out at sea.

In autumn the nights grow long, and the lamp burns more oil. The keeper climbs the stairs before \
dusk, washes the salt from the glass and watches the sea for fog. When the last of the fishing \
boats has passed the rock and reached the harbour, the keeper winds the clockwork, writes the wind \
and the tide in the log, and waits for dawn.
"""


class Config(NamedTuple):
    """The sizes, under their names in config.json."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float = 1e-5
    n_inner: int | None = None


# The layers name their leaves as the checkpoint does, so no leaf needs a new name or a transpose.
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
    # A stack is frozen or trained as a whole, so the last block stands outside it.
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


def read_weights(folder: Path) -> pt.Params:
    params = pt.load(folder).rename(lambda path: path.removeprefix("transformer/"))
    # Some checkpoints hold the causal masks too. They are no weights, and must not be trained.
    params = params.drop(pt.match(["h/*/attn/bias", "h/*/attn/masked_bias"], optional=True))
    params, last = pt.clone(params, dtype=jnp.float32), read_config(folder).n_layer - 1
    if not last:
        return params
    return pt.stack_layers(params.rename({f"h/{i}": f"stack/{i}" for i in range(last)}), "stack")


def by_layer(params: pt.Params) -> pt.Params:
    """`params` under the names of the published layers: the stacking undone."""
    if not params.select(pt.match("stack", optional=True)):
        return params
    return pt.unstack_layers(params, "stack").rename({"stack": "h"})


def write_weights(out: Path, params: pt.Params, folder: Path) -> None:
    """A copy of the model in `folder`, with its names and dtypes and with these weights."""
    published, params = pt.load(folder), by_layer(params)
    if "transformer/wte/weight" in published:
        params = params.prefixed("transformer")
    pt.save(out / "model.safetensors", published.set(params), sep=".")
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(folder / name, out / name)


def new_adapter(key: jax.Array, params: pt.Params, rank: int) -> pt.Params:
    """Two thin matrices for each adapted weight. Their product starts at zero."""
    specs = {}
    for path, weight in params.select(ADAPTED).items():
        *layers, rows, columns = weight.shape
        small = pt.initializers.normal(rows**-0.5)
        specs[f"{path}/a"] = pt.Spec((*layers, rows, rank), init=small)
        specs[f"{path}/b"] = pt.Spec((*layers, rank, columns), init=ZEROS)
    return pt.materialize(specs, key)


def merged(params: pt.Params, adapter: pt.Params) -> pt.Params:
    def adapt(path, weight):
        return weight + adapter[f"{path}/a"] @ adapter[f"{path}/b"]

    return pt.map(adapt, params, where=ADAPTED, with_path=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="fine-tune on this UTF-8 text")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="keep the whole last state here")
    parser.add_argument(
        "--checkpoints", metavar="DIR", help="save each step here, and resume from the newest"
    )
    parser.add_argument(
        "--lora",
        action="store_true",
        help="train an adapter on every block; --out then gets it alone, and the folder merged/",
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
    if args.lora and args.out and Path(args.model).resolve() == (args.out / "merged").resolve():
        parser.error("--out would overwrite --model: name another folder")
    if args.text and not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    sample_key, train_key = jax.random.split(jax.random.key(args.seed))

    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=FILES))
    config = read_config(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = np.array(tokenizer.encode(args.prompt).ids, np.int32)
    text = args.text.read_text(encoding="utf-8") if args.text else TEXT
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
        # The model knows nothing of the adapter: the weights are merged inside the gradient.
        def adapted_loss(adapter, windows, frozen):
            return pt.run(loss, merged(frozen, adapter), windows)

        initial = new_adapter(jax.random.key(args.seed), pretrained, args.rank)
        learn = partial(opt.minimize(adapted_loss, scope=False, donate=True), frozen=pretrained)
    else:
        initial, learn = pretrained, opt.minimize(loss, donate=True)

    def start():
        # An average of the frozen leaves would be one more copy of them.
        return opt.init(initial), pt.MovingAverage.of(initial.select(trained), decay=0.9)

    def advance(state, average):
        # The batch follows from the step, so a checkpoint needs nothing else to go on from.
        key = jax.random.fold_in(train_key, state.step)
        state, result = learn(state, windows[jax.random.choice(key, len(windows), (args.batch,))])
        return state, average.update(state.params.select(trained)), result.loss

    def changing(state, average):
        # The frozen leaves are most of the bytes, and the model's own files have them.
        return state.replace(params=state.params.select(trained)), average

    done, (state, average) = 0, start()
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
    tuned = merged(pretrained, average.value) if args.lora else pretrained.set(average.value)
    print(pt.diff(by_layer(pretrained), by_layer(tuned)))
    report("fine-tuned", tuned)
    if args.lora and args.out:
        pt.save(args.out / "adapter.safetensors", by_layer(average.value), sep=".")
        write_weights(args.out / "merged", tuned, folder)

    with nullcontext(args.out) if args.out else tempfile.TemporaryDirectory() as out:
        file = Path(out, "checkpoint.safetensors")
        pt.save(file, (state, average))
        resumed = pt.load(file, like=jax.eval_shape(start))
    print(f"resumed at step {resumed[0].step}")
    difference = pt.diff(advance(state, average), advance(*resumed))
    print(f"one more step, with and without the file: {difference}")


if __name__ == "__main__":
    main()
