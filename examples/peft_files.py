"""Read and write PEFT's LoRA adapters, for linear layers that are named as in PyTorch."""

import json
import re
from pathlib import Path

import jax.numpy as jnp

import paramtree as pt


def read_peft(folder):
    """The factors of an adapter. Each `b` includes its module's scale, so use `scale=1`."""
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    changes_base = config.get("init_lora_weights", True) not in (True, False, "gaussian")
    if changes_base or config.get("alora_invocation_tokens") or config.get("layer_replication"):
        raise ValueError("This adapter is no plain LoRA. Merge it in PEFT.")
    factors = {}
    for path, tensor in pt.load(Path(folder, "adapter_model.safetensors")).items():
        found = re.fullmatch(r"base_model/model/(.+)/lora_([AB])/weight", path)
        if not found:
            raise ValueError(f"{path} is no factor of a linear layer. Merge this adapter in PEFT.")
        module, factor = found.groups()
        tensor = tensor.T.astype(jnp.float32)
        if factor == "B":
            tensor *= peft_scale(config, module.replace("/", "."), rank=len(tensor))
        factors[f"{module}/kernel/{factor.lower()}"] = tensor
    return pt.Params(factors)


def peft_scale(config, module, rank):
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, config["lora_alpha"]) / (rank**0.5 if config.get("use_rslora") else rank)


def write_peft(folder, factors, scale):
    """Save the factors as they are, and state each module's rank and alpha."""
    module = "base_model.model.{m}"
    table = pt.Conversion(
        {
            "{*m}/kernel/a": (module + ".lora_A.weight", "r i -> i r"),
            "{*m}/kernel/b": (module + ".lora_B.weight", "o r -> r o"),
        }
    )
    pt.save(Path(folder, "adapter_model.safetensors"), factors, via=table)
    ranks = {
        "^" + re.escape(path.removesuffix("/kernel/b").replace("/", ".")): len(b)
        for path, b in factors.select("**/kernel/b").items()
    }
    config = {
        "peft_type": "LORA",
        "target_modules": "|".join(ranks),
        "rank_pattern": ranks,
        "alpha_pattern": {name: scale * rank for name, rank in ranks.items()},
        "lora_alpha": 1,
    }
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
