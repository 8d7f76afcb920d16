"""Load a published Llama into Flax NNX, fine-tune its upper layers or a LoRA, and export that."""

import argparse
import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

import paramtree as pt

LAYER = "model.layers.{i}."
LLAMA = pt.Conversion(
    {
        "embed/embedding": "model.embed_tokens.weight",
        "blocks/ln1/scale": LAYER + "input_layernorm.weight",
        "blocks/ln2/scale": LAYER + "post_attention_layernorm.weight",
        "blocks/attn/o/kernel": (LAYER + "self_attn.o_proj.weight", "d (h k) -> h k d"),
        "blocks/attn/{n}/kernel": (LAYER + "self_attn.{n}_proj.weight", "(h k) d -> d h k"),
        "blocks/mlp/{n}/kernel": (LAYER + "mlp.{n}_proj.weight", "o i -> i o"),
        "norm/scale": "model.norm.weight",
        "head/kernel": ("lm_head.weight", "o i -> i o"),
    }
)
# PEFT's names for the factors of the attention.
ATTENTION = "base_model.model." + LAYER + "self_attn."
PEFT = pt.Conversion(
    {
        "blocks/attn/o/kernel/a": (ATTENTION + "o_proj.lora_A.weight", "r (h k) -> h k r"),
        "blocks/attn/o/kernel/b": (ATTENTION + "o_proj.lora_B.weight", "d r -> r d"),
        "blocks/attn/{n}/kernel/a": (ATTENTION + "{n}_proj.lora_A.weight", "r d -> d r"),
        "blocks/attn/{n}/kernel/b": (ATTENTION + "{n}_proj.lora_B.weight", "(h k) r -> r h k"),
    }
)
SCALE = 2  # Of the adapter. PEFT's lora_alpha is this times the rank.
# The settings in config.json that the model below takes for granted.
ASSUMED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "rope_type": "default",
    "rope_scaling": None,
}


def rotate(x, theta):
    """Rotary positions, for the axes (batch, time, head, feature)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, c, dtype, rngs):
        d, wide, heads = c.hidden_size, c.intermediate_size, c.num_attention_heads
        size, shared = getattr(c, "head_dim", d // heads), getattr(c, "num_key_value_heads", heads)
        linear = partial(nnx.LinearGeneral, use_bias=False, dtype=dtype, rngs=rngs)
        self.ln1, self.ln2 = (nnx.RMSNorm(d, epsilon=c.rms_norm_eps, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(
            q=linear(d, (heads, size)),
            k=linear(d, (shared, size)),
            v=linear(d, (shared, size)),
            o=linear((heads, size), d, axis=(-2, -1)),
        )
        self.mlp = nnx.Dict(gate=linear(d, wide), up=linear(d, wide), down=linear(wide, d))
        self.theta = c.rope_theta

    def __call__(self, x):
        attn, mlp, h = self.attn, self.mlp, self.ln1(x)
        q, k = rotate(attn.q(h), self.theta), rotate(attn.k(h), self.theta)
        x += attn.o(jax.nn.dot_product_attention(q, k, attn.v(h), is_causal=True))
        h = self.ln2(x)
        return x + mlp.down(nnx.silu(mlp.gate(h)) * mlp.up(h))


class Llama(nnx.Module):
    """Its weights and its residual stream are float32, and its layers compute in `dtype`."""

    def __init__(self, c, dtype, rngs):
        keys, d = jax.random.split(rngs.params(), c.num_hidden_layers), c.hidden_size
        self.embed = nnx.Embed(c.vocab_size, d, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(c, dtype, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(d, epsilon=c.rms_norm_eps, rngs=rngs)
        tied = getattr(c, "tie_word_embeddings", False)
        self.head = None if tied else nnx.Linear(d, c.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), self.embed(tokens), self.blocks)
        return (self.head or self.embed.attend)(self.norm(x))


def read_config(folder):
    settings = json.loads((folder / "config.json").read_text())
    settings = {"rope_theta": 1e4} | settings | settings.get("rope_parameters", {})
    for name, value in ASSUMED.items():
        if settings.get(name, value) != value:
            raise SystemExit(f"This program needs {name}={value!r}, not {settings[name]!r}.")
    return SimpleNamespace(**settings)


def read_model(folder, dtype=jnp.bfloat16, placement=None):
    build = partial(Llama, read_config(folder), dtype)
    return pt.load(folder, build=lambda: build(nnx.Rngs(0)), via=LLAMA, placement=placement)


def write_model(out, model, folder):
    """A copy of the model in `folder`, with these weights in its dtype."""
    dtype = pt.load(folder, where="model/norm")["model/norm/weight"].dtype
    pt.save(out / "model.safetensors", pt.clone(model, dtype=dtype), via=LLAMA)
    for file in folder.iterdir():
        if file.suffix in (".json", ".jinja") and not file.name.endswith(".index.json"):
            shutil.copyfile(file, out / file.name)


def new_adapter(key, model, rank):
    split = {"**/o": 2, "**": 1}  # The output layer's rows are the heads and their features.
    return pt.lowrank.init(key, model, rank, where="blocks/attn", batch_ndim=1, split=split)


def write_adapter(out, factors, base):
    """A folder that PEFT loads onto the model `base`."""
    rank = factors["blocks/attn/q/kernel/a"].shape[-1]
    pt.save(out / "adapter_model.safetensors", factors, via=PEFT)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "r": rank,
        "lora_alpha": SCALE * rank,
    }
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2))


def next_token_loss(model, batch):
    logits = model(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    model_help = "a hub name or a folder"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=model_help)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--out", type=Path, help="the folder to write: tuned-llama or llama-lora")
    parser.add_argument("--lora", action="store_true", help="train an adapter on all attention")
    parser.add_argument("--rank", type=int, default=8, help="of the adapter")
    parser.add_argument("--layers", type=int, default=4, help="how many to train, from the top")
    parser.add_argument("--devices", type=int, default=2, help="simulated, on a CPU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=48, help="tokens in each device's window")
    parser.add_argument("--learning-rate", type=float, help="0.0002, or 0.001 with --lora")
    args = parser.parse_args(argv)
    out = args.out or Path("llama-lora" if args.lora else "tuned-llama")
    rate = (1e-3 if args.lora else 2e-4) if args.learning_rate is None else args.learning_rate
    if min(args.layers, args.rank, args.devices, args.steps, args.length) < 1:
        parser.error("--layers, --rank, --devices, --steps and --length must be 1 or more")
    if not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    if (folder := Path(args.model)).resolve() == out.resolve():
        parser.error("--out would overwrite --model: name another folder")
    with suppress(RuntimeError):  # Once JAX runs, the number of simulated devices is fixed.
        jax.config.update("jax_num_cpu_devices", args.devices)
    if not folder.is_dir():
        files = ["*.json", "*.jinja", "model*.safetensors"]
        folder = Path(snapshot_download(args.model, allow_patterns=files))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode(args.text.read_text(encoding="utf-8")).ids, np.int32)
    if len(tokens) < 2 * (size := args.length + 1):
        parser.error(f"the text has {len(tokens)} tokens, and this --length needs {2 * size}")
    windows = np.lib.stride_tricks.sliding_window_view(tokens[:-size], size)

    rules = {"blocks": pt.sharding.fsdp(batch_ndim=1), "**": pt.sharding.fsdp()}
    placement = pt.sharding.Placement(jax.devices()[: args.devices], rules)
    model = read_model(folder, placement=placement)
    print(pt.summary(model, depth=2))

    if args.lora:
        factors = new_adapter(jax.random.key(args.seed), model, args.rank)
        tree, trained = {"model": model, "lora": factors}, "lora"
        adapted = pt.lowrank.adapt(next_token_loss, scale=SCALE, strict=True)

        def loss(tree, batch):
            return adapted(tree["model"], tree["lora"], batch)
    else:
        # The optimizer sees the layers one by one, and the loss stacks them for the scan.
        depth, outline = read_config(folder).num_hidden_layers, jax.eval_shape(lambda m: m, model)
        tree = pt.unstack_layers(pt.Params.from_tree(model), "blocks")
        trained = [f"blocks/{i}" for i in range(depth)][-args.layers :]

        def as_model(layers):
            return pt.stack_layers(layers, "blocks").to_tree(outline)

        def loss(layers, batch):
            return next_token_loss(as_model(layers), batch)

    del model
    opt = pt.Optimizer(pt.optim.adam(rate), where=trained, clip_norm=1.0)
    state, step = opt.init(tree), opt.minimize(loss, scope=False)
    held_out = partial(jax.jit(loss), batch=tokens[None, -size:])
    before, rng = held_out(tree), np.random.default_rng(args.seed)
    for _ in (bar := tqdm(range(args.steps), "Llama")):
        state, result = step(state, placement.batch(rng.choice(windows, placement.mesh.size)))
        bar.set_postfix(loss=f"{result.loss:.3f}", refresh=False)
    print(f"held-out loss: {before:.3f} before, {held_out(state.params):.3f} after")
    if args.lora:
        write_adapter(out, state.params["lora"], args.model)
        print(f"wrote {out}, which PEFT loads")
    else:
        write_model(out, as_model(state.params), folder)
        print(f"wrote {out}, which transformers loads")


if __name__ == "__main__":
    main()
