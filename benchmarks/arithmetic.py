"""`combine`, `dot` and `norm` beside jitted `optax.tree`."""

from functools import partial

import jax
import optax

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender

SCALE = 0.25
PEERS = {
    "combine": lambda a, b: optax.tree.add_scale(a, SCALE, b),
    "dot": optax.tree.vdot,
    "norm": lambda a, b: optax.tree.norm(a),
}
OURS = {
    "combine": lambda a, b: pt.combine([a, b], [1.0, SCALE]),
    "dot": pt.dot,
    "norm": lambda a, b: pt.norm(a),
}
PASSES = {"combine": 3, "dot": 2, "norm": 1}


def contender(op, table, form):
    a, b = (form(trees.on_device(table, seed)) for seed in (0, 1))
    if op == "dot":
        # The dot product of unrelated trees is near zero, where no two orders of summing agree.
        b = jax.tree.map(jax.numpy.add, a, b)
    if form is not dict:
        return Contender(lambda _: OURS[op](a, b), None)
    peer = jax.jit(PEERS[op])
    if op == "norm":
        b = None  # The peer would otherwise pay for passing a tree that it does not read.
    return Contender(lambda _: peer(a, b), None)


def cases(args):
    forms = {"optax.tree": dict, "Params": pt.Params, "Packed": pt.pack}
    for tree in ("small24", "sac", "resnet50", "gpt2", "small1000"):
        table = trees.shapes(tree, args.quick)
        for op, passes in PASSES.items():
            contenders = {name: partial(contender, op, table, form) for name, form in forms.items()}
            yield Case(f"{op}/{tree}", contenders, trees.nbytes(table), passes)
