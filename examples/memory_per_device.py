"""What each device would hold of a transformer and its Adam state. Nothing is allocated."""

import argparse

import jax

import paramtree as pt
from paramtree.sharding import Placement, fsdp, split

EVERYWHERE = {"**": fsdp()}
BY_TENSOR = {
    ("**/qkv", "**/up", "head"): split(1, "model"),
    ("**/out", "**/down", "embed"): split(0, "model"),
}
SHARDINGS = {  # The rules for the parameters, and those for the optimizer state.
    "Data-parallel": ({}, {}),
    "Replicated, with sharded state": ({}, EVERYWHERE),
    "Tensor-parallel, 8 ways": (BY_TENSOR, BY_TENSOR),
    "FSDP": (EVERYWHERE, EVERYWHERE),
}


def transformer(layers, d=4096, ff=11008, vocab=64000):
    """For a model of your own, return `pt.Params(pt.specs(model, x))`."""
    layer = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 2 * ff), "down": (ff, d), "norms": (2, d)}
    shapes = {f"h/{i}/{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= {"embed": (vocab, d), "head": (d, vocab), "norm": (d,)}
    return pt.Params({path: pt.Spec(shape) for path, shape in shapes.items()})


def bytes_per_device(state, devices, parameter_rules, state_rules):
    mesh = jax.sharding.AbstractMesh((devices // 8, 8), ("data", "model"))

    def size(tree, rules):
        return pt.summary(tree, placement=Placement(mesh, rules)).nbytes_per_device

    optimizer_state = size(state, state_rules) - size(state.params, state_rules)
    return size(state.params, parameter_rules) + optimizer_state


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args(argv)

    state = jax.eval_shape(pt.Optimizer(pt.optim.adam(1e-3)).init, transformer(args.layers))
    print(f"{pt.summary(state.params).elements / 1e9:.2f} billion parameters\n")
    print("| Sharding | 8 devices | 64 devices | 512 devices |\n|---|--:|--:|--:|")
    for name, rules in SHARDINGS.items():
        cells = [f"{bytes_per_device(state, n, *rules) / 1e9:.2f} GB" for n in (8, 64, 512)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
