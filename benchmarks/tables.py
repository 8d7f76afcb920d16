"""Adam on an embedding table: the sparse step, beside dense optax and PyTorch's `SparseAdam`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender, Skip, jitted, stepping

RATE = 1e-3
EPS = 1e-30  # PyTorch adds it in another place, so it is too small to matter.
BAG = 8  # The ids of one example.


class Size(NamedTuple):
    rows: int
    width: int
    examples: int


SIZES = {
    "small": Size(rows=50_000, width=64, examples=256),
    "medium": Size(rows=2_000_000, width=16, examples=4096),
    "tall": Size(rows=20_000_000, width=16, examples=4096),
    "wide": Size(rows=500_000, width=128, examples=2048),
}


def inputs(size):
    """The leaves, and a batch whose ids follow a Zipf law and lie all over the table."""
    leaves = trees.on_host({"table": (size.rows, size.width), "head": (size.width,)}, 0)
    rng = np.random.default_rng(1)
    ranks = rng.zipf(1.1, (size.examples, BAG)).astype(np.uint64)
    ids = (ranks * np.uint64(2_654_435_761) % np.uint64(size.rows)).astype(np.int32)
    return leaves, (ids, rng.normal(size=size.examples).astype(np.float32))


def loss(params, batch):
    ids, targets = batch
    return jnp.mean((params["table"][ids].sum(1) @ params["head"] - targets) ** 2)


def dense(size):
    """Its first step is the sparse one. Later, it also moves rows by their momentum."""
    leaves, batch = jax.device_put(inputs(size))
    params = jax.tree.map(jnp.copy, leaves)
    tx = optax.adam(RATE, eps=EPS)

    def step(state, batch):
        params, opt_state = state
        updates, opt_state = tx.update(jax.grad(loss)(params, batch), opt_state)
        return optax.apply_updates(params, updates), opt_state

    return jitted(step, (params, tx.init(params)), batch, result=lambda state: state[0])


def sparse(size):
    leaves, batch = inputs(size)
    opt = pt.Optimizer(pt.optim.adam(RATE, eps=EPS))
    step = opt.minimize(loss, scope=False, sparse="table", donate=True)
    state = opt.init(pt.Params(leaves))
    return stepping(step, state, tuple(map(jnp.asarray, batch)), result=lambda state: state.params)


def with_torch(size, is_wanted):
    if not is_wanted:
        raise Skip("runs with --torch")
    import torch

    leaves, batch = inputs(size)
    ids, targets = map(torch.from_numpy, batch)
    table, head = (torch.from_numpy(leaves[name]).requires_grad_() for name in ("table", "head"))
    opts = torch.optim.SparseAdam([table], RATE, eps=EPS), torch.optim.Adam([head], RATE, eps=EPS)

    def step(_):
        sums = torch.nn.functional.embedding(ids, table, sparse=True).sum(1)
        torch.mean((sums @ head - targets) ** 2).backward()
        for opt in opts:
            opt.step()
            opt.zero_grad()

    def result(_):
        return {"head": head.detach().numpy(), "table": table.detach().numpy()}

    return Contender(step, None, result)


def cases(args):
    for name, size in SIZES.items():
        size = Size(rows=64, width=4, examples=4) if args.quick else size
        contenders = {
            "optax": partial(dense, size),
            "sparse=": partial(sparse, size),
            "PyTorch": partial(with_torch, size, args.torch),
        }
        yield Case(f"table/{name}", contenders, tolerance=1e-3, frees_much=True)
