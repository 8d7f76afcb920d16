"""Loading a file of GPT-2's size and shapes (548 MB) from the page cache."""

import contextlib
import io
import tempfile
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path

import jax
import safetensors.numpy

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender, Goal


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
    goals = [
        Goal("load", "pt.load", round(1 / 1.3, 3)),
        Goal("load", "pt.load", 1.3, "memory share", backend="cpu"),
    ]
    yield Case("load/gpt2", contenders, goals, trees.nbytes(table))
