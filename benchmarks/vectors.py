"""`ravel` and `unravel` beside jitted `ravel_pytree`."""

from functools import partial

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender


def contender(op, table, form):
    # Tagged as a model's leaves are, so that path order interleaves the buffers of a Packed.
    params = pt.Params(trees.on_device(table, 0)).tag(
        lambda path: len(table[path]) > 1, "regularizable"
    )
    tree = form(params)
    if form is pt.Params.to_nested:
        ravel = jax.jit(lambda tree: ravel_pytree(tree)[0])
        unravel = jax.jit(
            lambda vector: ravel_pytree(jax.tree.map(jax.numpy.zeros_like, shapes))[1](vector)
        )
        shapes = jax.eval_shape(lambda: tree)
    else:
        ravel, unravel = pt.ravel, lambda vector: pt.unravel(vector, tree)
    if op == "ravel":
        return Contender(lambda _: ravel(tree), None)
    vector = jax.device_put(
        np.random.default_rng(1).random(trees.nbytes(table) // 4, np.float32)
    ).copy()
    return Contender(lambda _: unravel(vector), None)


def cases(args):
    forms = {"ravel_pytree": pt.Params.to_nested, "Params": pt.Params, "Packed": pt.pack}
    for tree in (*trees.FOUR, "deep"):
        table = trees.shapes(tree, args.quick)
        for op in ("ravel", "unravel"):
            contenders = {name: partial(contender, op, table, form) for name, form in forms.items()}
            yield Case(f"{op}/{tree}", contenders, trees.nbytes(table), 2)
