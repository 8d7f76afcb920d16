"""The trees that are measured, filled with random float32 data.

The two JSON files list the names, dtypes and shapes in the published checkpoints of GPT-2
(124M parameters) and ResNet-50.
"""

import json
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np

import paramtree as pt

FOUR = ("sac", "resnet50", "gpt2", "many")
LAYERS = {"small24": 12, "small200": 100, "small1000": 500, "many": 500, "deep": 1000}
BUFFERS = (".attn.bias", ".running_mean", ".running_var", ".num_batches_tracked")


def mlp(prefix, sizes):
    return {
        f"{prefix}{i}/{name}": shape
        for i, (m, n) in enumerate(pairwise(sizes))
        for name, shape in (("w", (m, n)), ("b", (n,)))
    }


def shapes(tree, quick=False, buffers=False):
    """From path to shape. `quick` leaves a few tiny leaves."""
    if tree in ("resnet50", "gpt2"):
        listed = json.loads(Path(__file__).with_name(f"{tree}_shapes.json").read_text())
        found = {
            n.replace(".", "/"): tuple(s)
            for n, (_, s) in listed.items()
            if buffers or not n.endswith(BUFFERS)
        }
    elif tree == "sac":
        found = (
            mlp("actor/l", [17, 256, 256, 12])
            | mlp("q1/l", [23, 256, 256, 1])
            | mlp("q2/l", [23, 256, 256, 1])
        )
    else:
        found = mlp("l", [64] * (1 + LAYERS[tree]))
    if quick:
        return {path: tuple(min(n, 4) for n in shape) for path, shape in list(found.items())[:4]}
    return found


def on_host(table, seed):
    rng = np.random.default_rng(seed)
    return {
        path: (rng.random(shape, np.float32) - np.float32(0.5)) / 8 for path, shape in table.items()
    }


def on_device(table, seed):
    """A plain dict, in memory that JAX allocated itself and can therefore reuse when donated."""
    return {path: jax.device_put(x).copy() for path, x in on_host(table, seed).items()}


def on_mesh(table, seed):
    """The same on all devices, with each matrix split and each vector whole."""
    rules = {pt.match(lambda path: len(table[path]) > 1): pt.sharding.fsdp(min_size=1)}
    return pt.sharding.place(on_host(table, seed), pt.sharding.Placement(jax.devices(), rules))


def nbytes(table):
    return 4 * sum(int(np.prod(shape)) for shape in table.values())
