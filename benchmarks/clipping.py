"""AdamW with global clipping, and the same where a step that is not finite is dropped."""

from functools import partial

import jax
import optax

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender
from benchmarks.updates import RATE

CLIP = 1.0


def peer(table, skips):
    tx = optax.chain(optax.clip_by_global_norm(CLIP), optax.adamw(RATE))
    tx = optax.apply_if_finite(tx, 10) if skips else tx
    params = trees.on_device(table, 0)
    grads = trees.on_device(table, 1)

    @partial(jax.jit, donate_argnums=0)
    def step(state, grads):
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    return Contender(lambda state: step(state, grads), (params, tx.init(params)), lambda s: s[0])


def ours(table, skips, form):
    opt = pt.Optimizer(pt.optim.adamw(RATE), clip_norm=CLIP, skip_nonfinite=skips)
    params = form(trees.on_device(table, 0))
    grads = form(trees.on_device(table, 1))
    return Contender(
        lambda state: opt.step(state, grads, donate=True), opt.init(params), lambda s: s.params
    )


def cases(args):
    for work in ("clipped", "skipping"):
        for tree in ("sac", "resnet50"):
            given = trees.shapes(tree, args.quick), work == "skipping"
            contenders = {
                "optax": partial(peer, *given),
                "Params": partial(ours, *given, pt.Params),
                "Packed": partial(ours, *given, pt.pack),
            }
            yield Case(f"{work}/{tree}", contenders)
