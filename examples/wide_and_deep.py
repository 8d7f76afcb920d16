"""A click model with two large tables that are split over devices, in one process or in several.

The wide table has a weight for each hashed pair of values from two fields, and is split by rows.
The deep table has a vector for each hashed value, and is split by columns. The dense layers are
replicated. A step touches only the rows that its batch looks up.
"""

import argparse
import itertools
import multiprocessing
import multiprocessing.connection
import socket
import sys
import time
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from tqdm import tqdm

import paramtree as pt

# Both tables and the batch split evenly over any number of devices that divides FEATURES.
FIELDS, FEATURES, BATCH = 4, 24, 1536
FIRST, SECOND = np.transpose(list(itertools.combinations(range(FIELDS), 2)))
HELD_OUT, DROPOUT = 20 * BATCH, 0.1
ZIPF = 1.5  # The share of a field's nth most frequent value goes as n ** -ZIPF.


def hashed(*parts: jax.Array, rows: int) -> jax.Array:
    """A row for each combination of `parts`. It takes NumPy arrays too."""
    mixed = 0
    for part in parts:
        mixed = (mixed ^ part.astype(np.uint32)) * np.uint32(0x9E3779B1)
        mixed ^= mixed >> 15
    return (mixed % rows).astype(np.int32)


def wide_rows(values: jax.Array, rows: int) -> jax.Array:
    return hashed(np.arange(len(FIRST)), values[:, FIRST], values[:, SECOND], rows=rows)


def deep_rows(values: jax.Array, rows: int) -> jax.Array:
    return hashed(np.arange(FIELDS), values, rows=rows)


class Clicks:
    """Generated data with a planted signal.

    Some pairs of values have an effect of their own, which the wide part can memorize. Each value
    also has hidden traits that interact, which the deep part can learn.
    """

    def __init__(self, rng: np.random.Generator, rows: int) -> None:
        self.rng, self.rows = rng, rows
        self.effects = rng.normal(0, 1.5, rows) * (rng.random(rows) < 0.1)
        self.traits = rng.normal(0, 0.6, (rows, 2))
        # A few frequent values make much of the signal, so its size would depend on the seed.
        signal = self.signal(self.values(HELD_OUT))
        self.mean, self.std = signal.mean(), signal.std()

    def signal(self, values: np.ndarray) -> np.ndarray:
        traits = self.traits[deep_rows(values, self.rows)]
        affinity = (traits[:, FIRST] * traits[:, SECOND]).sum((1, 2))
        return self.effects[wide_rows(values, self.rows)].sum(1) + affinity

    def logits(self, values: np.ndarray) -> np.ndarray:
        return 1.7 * (self.signal(values) - self.mean) / self.std - 1

    def values(self, count: int) -> np.ndarray:
        return (self.rng.zipf(ZIPF, (count, FIELDS)) % 2**31).astype(np.int32)

    def sample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        values = self.values(count)
        return values, self.rng.logistic(size=count) < self.logits(values)


def model(s: pt.Scope, values: jax.Array, key: jax.Array | None = None, *, rows: int) -> jax.Array:
    """The logit of a click. Dropout is on where there is a `key`."""
    zeros = pt.initializers.zeros()
    wide = pt.layers.embedding(s / "wide", wide_rows(values, rows), rows, 1, w_init=zeros)
    h = pt.layers.embedding(s / "deep", deep_rows(values, rows), rows, FEATURES)
    h = jax.nn.relu(pt.layers.dense(s / "mlp/fc1", h.reshape(len(h), -1), 64))
    h = pt.layers.dropout(key, h, 0 if key is None else DROPOUT)
    h = jax.nn.relu(pt.layers.dense(s / "mlp/fc2", h, 32))
    return wide.sum((1, 2)) + pt.layers.dense(s / "mlp/head", h, 1)[:, 0]


def loss(s: pt.Scope, batch: tuple[jax.Array, ...], key: jax.Array, *, rows: int) -> jax.Array:
    values, clicked = batch
    return optax.sigmoid_binary_cross_entropy(model(s, values, key, rows=rows), clicked).mean()


def auc(clicked: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click scores above a row without one. A tie counts half."""
    others = np.sort(scores[~clicked])
    below = [np.searchsorted(others, scores[clicked], side) for side in ("left", "right")]
    return np.mean(below) / len(others)


def own_rows(tree):
    """This process's share of each array. A real loader would read no more than these rows."""
    return jax.tree.map(lambda x: np.split(x, jax.process_count())[jax.process_index()], tree)


def holdings(params: pt.Params, devices: list[jax.Device]) -> list[str]:
    """A line for each device. A process sees only its own shards, so all of them must call this."""
    held = {device: [] for device in devices if device.process_index == jax.process_index()}
    for x in params.values():
        for shard in x.addressable_shards:
            held[shard.device].append(shard.data.nbytes)
    sizes = multihost_utils.process_allgather(np.array(list(map(sum, held.values()))), tiled=True)
    shapes = ", ".join(
        f"{path} {params[path].sharding.shard_shape(params[path].shape)}"
        for path in ("wide/w", "deep/w", "mlp/fc1/w")
    )
    return [
        f"{device.platform} {i} (process {device.process_index}): {size:,} bytes; {shapes}"
        for i, (device, size) in enumerate(zip(devices, sizes, strict=True))
    ]


def train(args: argparse.Namespace, devices: list[jax.Device]) -> None:
    """Every process runs this, and the first one reports."""
    reports = jax.process_index() == 0
    init_key, dropout_key = jax.random.split(jax.random.key(args.seed))
    clicks = Clicks(np.random.default_rng(args.seed), args.rows)
    values, clicked = clicks.sample(HELD_OUT)

    rules = {"wide": pt.sharding.split(0), "deep": pt.sharding.split(1)}
    placement = pt.sharding.Placement(devices, rules)
    # Each device creates only its own shards, so a table may be larger than any one of them.
    params = pt.materialize(pt.specs(model, values, rows=args.rows), init_key, placement=placement)
    lines = holdings(params, devices)
    if reports:
        whole = sum(x.nbytes for x in params.values())
        print(f"parameters: {whole:,} bytes in all", *lines, sep="\n", flush=True)

    opt = pt.Optimizer(pt.optim.adam(optax.linear_schedule(1e-2, 0.0, args.steps)))
    tables = None if args.dense else ["wide", "deep"]
    learn = opt.minimize(partial(loss, rows=args.rows), sparse=tables, donate=True)
    state = opt.init(params)
    del params  # The state has its own copy.
    done, folder, times = 0, args.checkpoints, []
    with pt.Checkpoints(folder, sharded=True) if folder else nullcontext() as checkpoints:
        if checkpoints and checkpoints.steps:
            # Each device reads the shards that it has now, however many devices wrote them.
            done, state = checkpoints.load(like=state)
            clicks.rng.bit_generator.state = pt.metadata(checkpoints.path(done))["data"]
            if reports:
                print(f"resumed at step {done}", flush=True)
        steps = range(done, args.steps)
        for step in (bar := tqdm(steps, "wide and deep", disable=not reports)):
            batch = placement.batch(own_rows(clicks.sample(BATCH)))
            key, start = jax.random.fold_in(dropout_key, step), time.perf_counter()
            state, result = jax.block_until_ready(learn(state, batch, key))
            times.append(time.perf_counter() - start)
            if checkpoints and (step + 1) % args.save_every == 0:
                checkpoints.save(step + 1, state, metadata={"data": clicks.rng.bit_generator.state})
            bar.set_postfix(loss=f"{result.loss:.3f}", refresh=False)

    predict = jax.jit(partial(pt.apply, model, rows=args.rows))
    logits = predict(state.params, placement.batch(own_rows(values)))
    logits = multihost_utils.process_allgather(logits, tiled=True)
    if reports and times:
        print(f"a {'dense' if args.dense else 'sparse'} step: {np.median(times) * 1e3:.1f} ms")
    if reports:
        print(f"AUC of the planted model: {auc(clicked, clicks.logits(values)):.4f}")
        print(f"AUC: {auc(clicked, logits):.4f}")


def work(args: argparse.Namespace, platform: str, address: str, rank: int) -> None:
    """One of several processes, with an equal share of the devices."""
    share = args.devices // args.processes
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", share)
    jax.distributed.initialize(
        address,
        args.processes,
        rank,
        local_device_ids=range(rank * share, (rank + 1) * share),
        # By default the coordinator listens on every interface. JAX has no such setting for its
        # CPU collectives, which listen on the address that the host's name resolves to.
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    train(args, jax.devices())
    jax.distributed.shutdown()


def launch(args: argparse.Namespace, platform: str) -> None:
    """Run the workers until all have finished or one has failed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # JAX runs threads of its own, which a fork would not copy.
    context, running = multiprocessing.get_context("spawn"), {}
    try:
        for rank in range(args.processes):
            worker = context.Process(
                target=work, args=(args, platform, address, rank), name=f"worker {rank}"
            )
            worker.start()
            running[worker.sentinel] = worker
        while running:
            worker = running.pop(multiprocessing.connection.wait(list(running))[0])
            worker.join()
            if worker.exitcode:
                sys.exit(f"{worker.name} failed with exit code {worker.exitcode}")
    finally:
        # The others would wait for their lost peer. JAX catches SIGTERM, so they need SIGKILL.
        for worker in running.values():
            worker.kill()
            worker.join()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=3_000_000, help="of each table")
    parser.add_argument("--dense", action="store_true", help="update every row in each step")
    parser.add_argument(
        "--devices", type=int, default=4, help="in total; simulated CPUs where there are too few"
    )
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument(
        "--checkpoints", metavar="DIR", help="save here, and resume on any number of devices"
    )
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    args = parser.parse_args(argv)
    if min(args.steps, args.rows, args.devices, args.processes, args.save_every) < 1:
        parser.error("--steps, --rows, --devices, --processes and --save-every must be 1 or more")
    if FEATURES % args.devices or args.rows % args.devices:
        parser.error(f"--devices must divide the {FEATURES} columns of the deep table, and --rows")
    if args.devices % args.processes:
        parser.error("--devices must be a multiple of --processes")

    # This must come before JAX first looks for devices.
    jax.config.update("jax_num_cpu_devices", args.devices)
    platform = jax.default_backend() if jax.device_count() >= args.devices else "cpu"
    if args.processes == 1:
        train(args, jax.devices(platform)[: args.devices])
    else:
        launch(args, platform)


if __name__ == "__main__":
    main()
