"""A model with most kinds of layer, trained on any placement. Also a worker for two processes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import paramtree as pt

RNG = np.random.default_rng(0)
BATCH = {"ids": RNG.integers(0, 16, (32, 4), np.int32), "y": np.float32(RNG.normal(size=(32, 8)))}
SGD, ADAM, RMSPROP = (
    pt.optim.sgd(0.05, 0.9),
    pt.optim.adam(0.01, eps=1e-3),
    pt.optim.rmsprop(0.01, eps=1e-4),
)
RULES = {
    "sgd": SGD,
    "adam": ADAM,
    "rmsprop": RMSPROP,
    "mix": {"emb": SGD, "fc1": RMSPROP, "**": ADAM},
}


def loss(s, batch, key):
    h = pt.layers.embedding(s / "emb", batch["ids"], 16, 8)
    h = pt.layers.conv(s / "conv", h, 8, 2, use_bias=False)
    h = pt.layers.batch_norm(s / "bn", h, mode="train").mean(1)
    h = pt.layers.dropout(key, jnp.tanh(pt.layers.dense(s / "fc1", h, 16)), 0.25)
    return jnp.mean((pt.layers.dense(s / "fc2", h, 8) - batch["y"]) ** 2)


def start(rules, placement=None, state_placement=None, packed=False):
    params = pt.materialize(
        pt.specs(loss, BATCH, jax.random.key(0)), jax.random.key(0), placement=placement
    )
    opt = pt.Optimizer(RULES[rules], clip_norm=1.0)
    return opt, opt.init(
        pt.pack(params, placement=placement) if packed else params, placement=state_placement
    )


def train(step, state, batch, keys):
    for key in keys:
        state, _ = step(state, batch, key)
    return state


if __name__ == "__main__":
    address, rank, *files = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    devices = pt.sharding.devices("cpu", ["0:0-1", "1:0-1"])
    placement = pt.sharding.Placement(devices, {"**/w": pt.sharding.fsdp(min_size=1)})
    opt, state = start("mix", placement, packed=True)
    rows = placement.batch(jax.tree.map(lambda x: np.split(x, 2)[int(rank)], BATCH))
    state = train(opt.minimize(loss, donate=True), state, rows, map(jax.random.key, range(3)))
    average = pt.MovingAverage.of(state.params, 0.9).update(state.params)
    assert pt.polyak(average.value, source=state.params, tau=0.5) == state.params
    assert pt.sharding.place(pt.Params({"w": np.arange(8.0)}), placement) == pt.Params(
        {"w": np.arange(8.0)}
    )
    for file in files:
        pt.save(file, state)
        assert pt.load(file, like=state).params == state.params
