"""How long a save keeps the learner waiting, and what checksums add to a load."""

import tempfile
from functools import partial
from pathlib import Path

import paramtree as pt
from benchmarks import files, trees
from benchmarks.measure import Case, Contender


def saving(table, opened):
    """`opened(folder)` gives a function that saves a step, and one that waits for the disk."""
    params = pt.Params(trees.on_device(table, 0))
    folder = tempfile.TemporaryDirectory()
    save, rest = opened(Path(folder.name))

    def step(n):
        save(n, params)
        return n + 1

    return Contender(step, 0, lambda _: pt.load(folder.name), rest=rest)


def blocking(folder):
    return lambda _, params: pt.save(folder / "model.safetensors", params), None


def ours(folder, sharded):
    # As inside `with`. Each call is followed by `wait`, which is all that the end of a block does.
    checkpoints = pt.Checkpoints(folder, keep=1, sharded=sharded).__enter__()
    return checkpoints.save, checkpoints.wait


def manager(folder):
    import orbax.checkpoint as ocp

    run = ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=1))

    def save(step, params):
        run.save(step, args=ocp.args.StandardSave(params.to_nested()))

    return save, run.wait_until_finished


def loading(table, load, **options):
    folder = tempfile.TemporaryDirectory()
    pt.save(Path(folder.name) / "model.safetensors", trees.on_host(table, 0), **options)
    return Contender(lambda _: load(Path(folder.name) / "model.safetensors"), None, lambda x: x)


def cases(args):
    ways = {
        "pt.save": blocking,
        "Checkpoints": partial(ours, sharded=False),
        "sharded": partial(ours, sharded=True),
        "CheckpointManager": manager,
    }
    for tree in ("sac", "resnet50"):
        table = trees.shapes(tree, args.quick)
        contenders = {name: partial(saving, table, way) for name, way in ways.items()}
        yield Case(f"save/{tree}", contenders, trees.nbytes(table))
    table = trees.shapes("gpt2", args.quick)
    contenders = {
        "safetensors": partial(loading, table, files.library),
        "pt.load": partial(loading, table, pt.load),
        "unchecked": partial(loading, table, pt.load, checksum=False),
    }
    yield Case("checksum/gpt2", contenders, trees.nbytes(table))
