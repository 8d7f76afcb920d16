"""Copy, Polyak and Adam on whole trees: on one device, and on a mesh."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender, Skip

TAU = 0.005
RATE = 1e-3
FORMS = {
    "Params": pt.Params,
    "nested dict": lambda tree: pt.Params(tree).to_nested(),
    "Packed": pt.pack,
    "one buffer": partial(pt.pack, max_size=None),
}
PASSES = {"copy": 2, "polyak": 3, "adam": 7}


def peer(op, table, fill=trees.on_device):
    tree = fill(table, 0)
    other = fill(table, 1)
    tx = optax.adam(RATE)

    def adam(state, grads):
        updates, opt_state = tx.update(grads, state[1])
        return optax.apply_updates(state[0], updates), opt_state

    work = {
        "copy": lambda target, source: jax.tree.map(jnp.copy, source),
        "polyak": lambda target, source: optax.incremental_update(source, target, TAU),
        "adam": adam,
    }[op]
    step = jax.jit(work, donate_argnums=0, keep_unused=True)
    if op == "adam":
        return Contender(
            lambda state: step(state, other), (tree, tx.init(tree)), lambda state: state[0]
        )
    return Contender(lambda target: step(target, other), tree)


def ours(op, table, form, fill=trees.on_device, **options):
    tree = form(fill(table, 0))
    other = form(fill(table, 1))
    if op == "copy":
        return Contender(lambda target: pt.copy(target, source=other, donate=True), tree)
    if op == "polyak":
        return Contender(lambda target: pt.polyak(target, source=other, tau=TAU, donate=True), tree)
    opt = pt.Optimizer(pt.optim.adam(RATE, **options))
    return Contender(
        lambda state: opt.step(state, other, donate=True),
        opt.init(tree),
        lambda state: state.params,
    )


def pytorch(op, table, anywhere):
    on_gpu = jax.default_backend() == "gpu"
    if not on_gpu and not anywhere:
        raise Skip("runs on a GPU, or with --torch")
    import torch

    if on_gpu and not torch.cuda.is_available():
        raise Skip("this PyTorch has no CUDA")
    tree, other = (
        [
            torch.tensor(x, device="cuda" if on_gpu else "cpu")
            for x in trees.on_host(table, seed).values()
        ]
        for seed in (0, 1)
    )
    if op == "adam":
        for x, grad in zip(tree, other, strict=True):
            x.grad = grad
        work = torch.optim.Adam(tree, RATE, fused=True).step
    else:
        work = (
            partial(torch._foreach_copy_, tree, other)
            if op == "copy"
            else partial(torch._foreach_lerp_, tree, other, TAU)
        )
    return Contender(
        lambda _: work(),
        None,
        lambda _: {path: x.cpu().numpy() for path, x in zip(table, tree, strict=True)},
        lambda _: on_gpu and torch.cuda.synchronize(),
    )


def stochastic(table):
    tree, other = (
        pt.clone(pt.pack(trees.on_device(table, seed)), dtype=jnp.bfloat16) for seed in (0, 1)
    )
    key = jax.random.key(0)
    return Contender(
        lambda target: pt.polyak(target, source=other, tau=TAU, key=key, donate=True), tree
    )


def cases(args):
    yield from on_one_device(args)
    for tree in ("small24", "sac", "resnet50"):
        for op in PASSES:
            yield beside_peer(
                f"mesh/{op}/{tree}", op, trees.shapes(tree, args.quick), trees.on_mesh
            )
    for op in ("copy", "polyak"):
        yield beside_peer(f"{op}/deep", op, trees.shapes("deep", args.quick), trees.on_device)
    for tree in ("small24", "sac", "resnet50", "gpt2", "deep"):
        packed = partial(ours, "adam", trees.shapes(tree, args.quick), pt.pack)
        options = "tunable", "resettable"
        contenders = {"plain": packed} | {name: partial(packed, **{name: True}) for name in options}
        yield Case(f"options/{tree}", contenders)


def beside_peer(name, op, table, fill):
    contenders = {
        "optax": partial(peer, op, table, fill),
        "Params": partial(ours, op, table, pt.Params, fill),
    }
    return Case(name, contenders, trees.nbytes(table), PASSES[op])


def on_one_device(args):
    for tree in ("small24", *trees.FOUR):
        table = trees.shapes(tree, args.quick)
        for op, passes in PASSES.items():
            contenders = {"optax": partial(peer, op, table)}
            contenders |= {name: partial(ours, op, table, form) for name, form in FORMS.items()}
            contenders["PyTorch"] = partial(pytorch, op, table, args.torch)
            yield Case(f"{op}/{tree}", contenders, trees.nbytes(table), passes)
        if tree in trees.FOUR:
            contenders = {
                "float32": partial(ours, "polyak", table, pt.pack),
                "bfloat16": partial(stochastic, table),
            }
            # The inputs and the result are each rounded to the 8 bits of bfloat16.
            yield Case(f"stochastic/{tree}", contenders, tolerance=2**-6)
