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
        shapes = jax.eval_shape(lambda: tree)

        @jax.jit
        def ravel(tree):
            vector, _ = ravel_pytree(tree)
            return vector

        @jax.jit
        def unravel(vector):
            _, to_tree = ravel_pytree(jax.tree.map(jax.numpy.zeros_like, shapes))
            return to_tree(vector)

    else:
        ravel = pt.ravel
        unravel = partial(pt.unravel, like=tree)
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
