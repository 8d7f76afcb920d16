"""Files: GPT-2's shapes (548 MB), and SmolLM2's through a table (538 MB), in and out."""

import contextlib
import io
import json
import os
import tempfile
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender


def library(file):
    """The peer, which verifies nothing."""
    return {
        name.replace(".", "/"): jax.device_put(x)
        for name, x in safetensors.numpy.load_file(file).items()
    }


def cases(args):
    table = trees.shapes("gpt2", args.quick, buffers=True)

    @cache
    def folder():
        """It is removed when the cache is."""
        made = tempfile.TemporaryDirectory()
        weights = {path.replace("/", "."): x for path, x in trees.on_host(table, 0).items()}
        safetensors.numpy.save_file(weights, Path(made.name) / "model.safetensors")
        return made

    def contender(load, whole=True):
        file = Path(folder().name) / "model.safetensors"
        return Contender(lambda _: load(file), None, (lambda tree: tree) if whole else None)

    def show(file):
        with contextlib.redirect_stdout(io.StringIO()):
            if command(["show", str(file)]):
                raise AssertionError("paramtree show failed")

    command = entry_points(group="console_scripts")["paramtree"].load()
    contenders = {
        "safetensors": partial(contender, library),
        "pt.load": partial(contender, pt.load),
        "one block": partial(contender, partial(pt.load, where="h/0"), False),
        "paramtree show": partial(contender, show, False),
    }
    yield Case("load/gpt2", contenders, trees.nbytes(table))
    yield conversion_case(args.quick)
    yield export_case(args.quick)


RULES = {"blocks/{n}": ("layers.{i}.{n}", "o i -> i o"), "embed": "embed"}


def smollm2(quick):
    """Its depth, the shapes of one layer's kernels, and those of all leaves."""
    depth, d, vocab = (2, 48, 128) if quick else (30, 576, 49152)
    kernels = dict.fromkeys("qo", (d, d)) | dict.fromkeys("kv", (d, d // 3))
    kernels |= dict.fromkeys(["gate", "up"], (d, 8 * d // 3))
    kernels["down"] = kernels["up"][::-1]
    table = {f"blocks/{n}": (depth, *shape) for n, shape in kernels.items()} | {"embed": (vocab, d)}
    return depth, kernels, table


def conversion_case(quick):
    """bfloat16 layers into float32 stacks of transposed kernels, split over all devices."""
    depth, kernels, table = smollm2(quick)
    specs = {path: pt.Spec(shape) for path, shape in table.items()}

    @cache
    def folder():
        made = tempfile.TemporaryDirectory()
        weights = trees.on_host(table, 0)
        tensors = {"embed": weights["embed"]} | {
            f"layers.{i}.{n}": weights[f"blocks/{n}"][i].T for n in kernels for i in range(depth)
        }
        narrow = {name: x.astype(jnp.bfloat16, order="C") for name, x in tensors.items()}
        safetensors.numpy.save_file(narrow, Path(made.name) / "model.safetensors")
        return made

    def by_hand(folder, placement):
        theirs = pt.load(folder).rename({"layers": "blocks"})
        stacked = pt.stack_layers(pt.map(jnp.transpose, theirs, where="blocks"), "blocks")
        return pt.sharding.place(pt.clone(stacked, dtype=jnp.float32), placement)

    def contender(load):
        name = folder().name
        fsdp = pt.sharding.fsdp(batch_ndim=1)
        placement = pt.sharding.Placement(jax.devices(), {"**": fsdp})
        return Contender(lambda _: load(name, placement=placement), None)

    def converted(folder, placement):
        return pt.load(folder, like=specs, via=pt.Conversion(RULES), placement=placement)

    contenders = {"by hand": partial(contender, by_hand), "via=": partial(contender, converted)}
    return Case("load/converted", contenders, trees.nbytes(table), rounds=5)


def alias(x):
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)


def export_case(quick):
    """Split stacks into transposed layers, in shards of 120 MB. Both flush them to the disk."""
    depth, kernels, table = smollm2(quick)
    limit = 30_000 if quick else 120 * 10**6

    def by_hand(model, folder):
        # New arrays on the same buffers, or JAX would keep the host's copy for the next round.
        host = {path: np.asarray(alias(x)) for path, x in model.items()}
        tensors = {"embed": host["embed"]} | {
            f"layers.{i}.{n}": host[f"blocks/{n}"][i].T for n in kernels for i in range(depth)
        }
        shards = [{}]
        for name, x in tensors.items():
            if sum(y.nbytes for y in shards[-1].values()) + x.nbytes > limit:
                shards.append({})
            shards[-1][name] = x
        files = {}
        for n, shard in enumerate(shards):
            file = folder / f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors"
            safetensors.numpy.save_file(
                {k: np.ascontiguousarray(x) for k, x in shard.items()}, file
            )
            with file.open("rb+") as written:
                os.fsync(written.fileno())
            files |= dict.fromkeys(shard, file.name)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def converted(model, folder):
        index = folder / "model.safetensors.index.json"
        pt.save(index, model, via=pt.Conversion(RULES), max_shard_bytes=limit)

    def contender(save):
        placement = pt.sharding.Placement(jax.devices(), {"**": pt.sharding.fsdp(batch_ndim=1)})
        model = pt.sharding.place(pt.Params(trees.on_host(table, 0)), placement)
        folder = tempfile.TemporaryDirectory()
        return Contender(
            lambda _: save(model, Path(folder.name)), model, lambda _: pt.load(folder.name)
        )

    contenders = {"by hand": partial(contender, by_hand), "via=": partial(contender, converted)}
    return Case("export/shards", contenders, trees.nbytes(table), rounds=5)
