"""The rows of the sweep: a name, our call, and the line that a user would otherwise write.

Each parameter of a line names one of the `Inputs`. The peers' lines are eager, but for the steps
of an optimizer, which nobody runs without `jit`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

import paramtree as pt
from benchmarks.sweep import plain
from benchmarks.sweep.inputs import SHAPES

ALL = ("Params", "dict", "NNX")
MAPPINGS = ("Params", "dict")
PARAMS = ("Params",)
TRAINABLE = pt.tagged("trainable")
BOUNDS = {"**": (-0.03, 0.03)}

# The public calls that have no row, as globs.
EXEMPT = {
    "works on one array, or makes something that does": (
        "initializers.* layers.* optim.* Scope.* Spec"
    ),
    "only holds its arguments": (
        "Checkpoints Conversion Optimizer Result TrainState TrainState.replace match tagged "
        "sharding.Placement sharding.broadcast sharding.fsdp sharding.split"
    ),
    "takes and gives no tree": (
        "Checkpoints.close Checkpoints.path Checkpoints.remove Checkpoints.wait sharding.devices"
    ),
    "is the method of Params, on a form that the other benchmarks measure": "Packed.*",
}


class Row(NamedTuple):
    name: str
    ours: Callable
    peer: Callable
    forms: tuple[str, ...] = ALL
    read: Callable | None = None  # From our result `out` to what the peer's line gives.
    compare: Callable = lambda result: result  # From either result to what must agree.
    size: int = 24  # The smaller number of leaves.


def shapes(tree):
    """Random draws differ between libraries, so only their shapes can agree."""
    return [x.shape for x in jax.tree.leaves(tree)]


def elements(text):
    return int(re.search(r"(\d[\d,]*) elements", text)[1].replace(",", ""))


def ends(slices):
    return [(part.start, part.stop) for part in slices]


def shard_shapes(shardings):
    return [sharding.shard_shape(SHAPES["w"]) for sharding in jax.tree.leaves(shardings)]


def with_shardings(tree):
    return tree, [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(tree)]


def is_bias(path):
    return path.endswith("/b")


# fmt: off
ARITHMETIC = (
    Row("map",
        lambda a, b: pt.map(lambda x, y: y, a, b),
        lambda a, b: jax.tree.map(lambda x, y: y, a, b)),
    Row("combine",
        lambda a, b: pt.combine([a, b], [1.0, 0.25]),
        lambda a, b: jax.tree.map(lambda x, y: x + 0.25 * y, a, b)),
    Row("dot",
        lambda a, b: pt.dot(a, b),
        lambda a, b: optax.tree.vdot(a, b)),
    Row("norm",
        lambda a: pt.norm(a),
        lambda a: optax.tree.norm(a)),
    Row("random_like",
        lambda key, a: pt.random_like(key, a),
        lambda key, a: optax.tree.random_like(key, a),
        compare=shapes),
    Row("project",
        lambda a: pt.project(a, BOUNDS),
        lambda a: jax.tree.map(lambda x: jnp.clip(x, -0.03, 0.03), a)),
    Row("violations",
        lambda a: pt.violations(a, BOUNDS),
        lambda a: jax.tree.map(lambda x: jnp.abs(x - jnp.clip(x, -0.03, 0.03)).max(), a)),
)

LOW_RANK = (
    Row("lowrank.init",
        lambda key, a: pt.lowrank.init(key, a, 2, where="**/w"),
        lambda key, a: plain.new_factors(key, a, 2),
        compare=shapes),
    Row("lowrank.merge",
        lambda a, factors: pt.lowrank.merge(a, factors),
        lambda a, factors_by_path: plain.merged(a, factors_by_path)),
    Row("lowrank.adapt",
        lambda a, factors, x: pt.lowrank.adapt(plain.loss)(a, factors, x),
        lambda a, factors_by_path, x: plain.loss(plain.merged(a, factors_by_path), x)),
)

COPIES = (
    Row("clone",
        lambda a: pt.clone(a),
        lambda a: plain.copy(a)),
    Row("copy",
        lambda a, b: pt.copy(a, source=b),
        lambda b: plain.copy(b)),
    Row("polyak",
        lambda a, b: pt.polyak(a, source=b, tau=0.1),
        lambda a, b: optax.incremental_update(b, a, 0.1)),
    Row("MovingAverage.of",
        lambda a: pt.MovingAverage.of(a, 0.9).value,
        lambda a: plain.copy(a)),
    Row("MovingAverage.update",
        lambda average, b: average.update(b).value,
        lambda zeros, b: optax.incremental_update(b, zeros, 0.1)),
    Row("Delayed.of",
        lambda a: pt.Delayed.of(a, 2).slots,
        lambda a: [plain.copy(a) for _ in range(2)]),
    Row("Delayed.push",
        lambda delayed, b: delayed.push(b).slots,
        lambda a, b: [plain.copy(b), a]),
    Row("Delayed.value",
        lambda delayed: delayed.value,
        lambda a: jax.tree.map(lambda x: x, a)),
    Row("Store",
        lambda a: pt.Store(a),
        lambda a: (0, plain.copy(a)),
        read=lambda out: out.read()),
    Row("Store.read",
        lambda store: store.read(),
        lambda a: (0, jax.tree.map(lambda x: x, a))),
    Row("Store.write",
        lambda store, b: store.write(b),
        lambda b: (1, plain.copy(b)),
        read=lambda store: store.read()),
    Row("Store.update",
        lambda store, b: store.update(lambda old: b),
        lambda b: (1, plain.copy(b)),
        read=lambda store: store.read()),
)

REGROUPING = (
    Row("pack",
        lambda a: pt.pack(a),
        lambda a: ravel_pytree(a)[0]),
    Row("unpack",
        lambda packed: pt.unpack(packed),
        lambda unraveler, raveled: unraveler(raveled),
        PARAMS),
    Row("ravel",
        lambda a: pt.ravel(a),
        lambda a: ravel_pytree(a)[0]),
    Row("unravel",
        lambda vector, a: pt.unravel(vector, a),
        lambda vector, unraveler: unraveler(vector)),
    Row("ravel_index",
        lambda a: pt.ravel_index(a),
        lambda a: plain.slices(a),
        read=lambda out: out.values(), compare=ends),
    Row("stack",
        lambda members: pt.stack(members),
        lambda members: plain.stack(members)),
    Row("unstack",
        lambda population: pt.unstack(population),
        lambda population: plain.unstack(population)),
    Row("take",
        lambda population: pt.take(population, 1),
        lambda population: jax.tree.map(lambda x: x[1], population)),
    Row("put",
        lambda population, b: pt.put(population, 1, b),
        lambda population, b: jax.tree.map(lambda x, y: x.at[1].set(y), population, b)),
    Row("stack_layers",
        lambda numbered, stem: pt.stack_layers(numbered, stem),
        lambda numbered, stem: plain.stack(numbered[stem].values()),
        MAPPINGS),
    Row("unstack_layers",
        lambda stacked, stem: pt.unstack_layers(stacked, stem),
        lambda stacked: {str(i): layer for i, layer in enumerate(plain.unstack(stacked))},
        MAPPINGS),
)

PATHS = (
    Row("Params",
        lambda a: pt.Params(a),
        lambda a: plain.by_path(a),
        ("dict",)),
    Row("Params.from_tree",
        lambda a: pt.Params.from_tree(a),
        lambda a: plain.by_path(a)),
    Row("Params.to_tree",
        lambda params, a: params.to_tree(a),
        lambda flat, a: jax.tree.structure(a).unflatten(flat.values())),
    Row("Params.to_nested",
        lambda a: a.to_nested(),
        lambda flat: plain.nest(flat),
        PARAMS),
    Row("Params.get",
        lambda a, path: a.get(path),
        lambda flat, path: flat.get(path),
        PARAMS),
    Row("Params.items",
        lambda a: list(a.items()),
        lambda flat: list(flat.items()),
        PARAMS),
    Row("Params.values",
        lambda a: list(a.values()),
        lambda flat: list(flat.values()),
        PARAMS),
    Row("Params.set",
        lambda a, path, matrix: a.set({path: matrix}),
        lambda flat, path, matrix: flat | {path: matrix},
        PARAMS),
    Row("Params.select",
        lambda a: a.select("**/b"),
        lambda flat: {p: x for p, x in flat.items() if is_bias(p)},
        PARAMS),
    Row("Params.drop",
        lambda a: a.drop("**/b"),
        lambda flat: {p: x for p, x in flat.items() if not is_bias(p)},
        PARAMS),
    Row("Params.partition",
        lambda a: a.partition("**/b"),
        lambda flat: [{p: x for p, x in flat.items() if is_bias(p) == b} for b in (True, False)],
        PARAMS),
    Row("Params.scope",
        lambda a, scope: a.scope(scope),
        lambda flat, scope: {p[len(scope) + 1:]: flat[p] for p in flat if p.startswith(scope)},
        PARAMS),
    Row("Params.prefixed",
        lambda a: a.prefixed("actor"),
        lambda flat: {f"actor/{p}": x for p, x in flat.items()},
        PARAMS),
    Row("Params.rename",
        lambda a: a.rename(str.upper),
        lambda flat: {p.upper(): x for p, x in flat.items()},
        PARAMS),
    Row("merge",
        lambda halves: pt.merge(*halves),
        lambda halves: {p: x for half in halves for p, x in plain.by_path(half).items()},
        MAPPINGS),
    Row("find",
        lambda a: pt.find(a, lambda path, x: x.ndim > 1),
        lambda a: jax.tree.map_with_path(lambda path, x: x.ndim > 1, a),
        read=lambda out, params: params.mask(out)),
)

# Without tags, a user keeps a dict of labels beside the parameters.
TAGS = (
    Row("Params.mask",
        lambda a: a.mask("**/b"),
        lambda flat: {p: is_bias(p) for p in flat},
        PARAMS),
    Row("Params.tags",
        lambda a, path: "trainable" in a.tags(path),
        lambda labels, path: labels[path],
        PARAMS),
    Row("Params.tag",
        lambda a: a.tag("**/b", "bias"),
        lambda flat: {p: is_bias(p) for p in flat},
        PARAMS, read=lambda out: out.mask(pt.tagged("bias"))),
    Row("Params.untag",
        lambda a: a.untag("**/b", "trainable"),
        lambda flat: {p: not is_bias(p) for p in flat},
        PARAMS, read=lambda out: out.mask(TRAINABLE)),
    Row("Params.freeze",
        lambda a: a.freeze("**/b"),
        lambda flat: {p: not is_bias(p) for p in flat},
        PARAMS, read=lambda out: out.mask(TRAINABLE)),
    Row("Params.unfreeze",
        lambda frozen: frozen.unfreeze("**/b"),
        lambda flat: {p: is_bias(p) for p in flat},
        PARAMS, read=lambda out: out.mask(TRAINABLE)),
)

INSPECTION = (
    Row("check_finite",
        lambda a: pt.check_finite(a),
        lambda a: all(jnp.isfinite(x).all() for x in jax.tree.leaves(a)),
        read=lambda out: out is None),
    Row("stats",
        lambda a: pt.stats(a),
        lambda a: jax.tree.map(plain.stats, a)),
    Row("summary",
        lambda a: str(pt.summary(a)),
        lambda a: plain.summary(a),
        compare=elements),
    Row("diff",
        lambda a, b: pt.diff(a, b).moved,
        lambda a, b: jax.tree.map(lambda x, y: float(jnp.abs(x - y).max()), a, b)),
)

MODELS = (
    Row("init",
        lambda model, key, x: pt.init(model, key, x),
        lambda linen, key, x: linen.init(key, x),
        PARAMS, compare=shapes),
    Row("specs",
        lambda model, x: pt.specs(model, x),
        lambda linen, key, x: jax.eval_shape(linen.init, key, x),
        PARAMS, compare=shapes),
    Row("materialize",
        lambda specs, key: pt.materialize(specs, key),
        lambda a, key: optax.tree.random_like(key, a),
        PARAMS, compare=shapes),
    Row("apply",
        lambda model, a, x: pt.apply(model, a, x),
        lambda linen, a, x: linen.apply({"params": a}, x),
        MAPPINGS),
    Row("run",
        lambda model, a, x: pt.run(model, a, x).out,
        lambda linen, a, x: linen.apply({"params": a}, x, mutable="batch_stats"),
        MAPPINGS),
    Row("probe",
        lambda model, a, x: pt.probe(model, a, x),
        lambda linen, a, x: (x, jax.grad(linen.apply, 1)({"params": a}, x)),
        MAPPINGS),
    Row("value_and_grad",
        lambda a, x: pt.value_and_grad(plain.loss, scope=False)(a, x),
        lambda a, x: jax.value_and_grad(plain.loss)(a, x),
        read=lambda out: (out[0].loss, out[1])),
)

TRAINING = (
    Row("Optimizer.init",
        lambda opt, a: opt.init(a),
        lambda tx, a: (plain.copy(a), tx.init(a)),
        read=lambda out: (out.params, out.opt_state)),
    Row("Optimizer.step",
        lambda opt, state, b: opt.step(state, b),
        lambda tx_step, a, tx_state, b: tx_step(a, tx_state, b),
        read=lambda out: (out.params, out.opt_state)),
    Row("Optimizer.update",
        lambda opt, state, b: opt.update(state.params, state.opt_state, b),
        lambda tx_step, a, tx_state, b: tx_step(a, tx_state, b)),
    Row("Optimizer.minimize",
        lambda learn, state, x: learn(state, x)[0],
        lambda tx_learn, a, tx_state, x: tx_learn(a, tx_state, x),
        read=lambda out: (out.params, out.opt_state)),
    Row("Optimizer.reset",
        lambda opt, state: opt.reset(state).opt_state,
        lambda tx, a: tx.init(a)),
    Row("Optimizer.tune",
        lambda tunable, tunable_state: tunable.tune(tunable_state, learning_rate=0.5),
        lambda injected_state: optax.tree.set(injected_state, learning_rate=0.5).hyperparams,
        read=lambda tunable, out: tunable.hyperparams(out),
        compare=lambda hyperparams: hyperparams["learning_rate"]),
    Row("Optimizer.hyperparams",
        lambda tunable, tunable_state: tunable.hyperparams(tunable_state)["learning_rate"],
        lambda injected_state: optax.tree.get(injected_state, "learning_rate")),
)

FILES = (
    Row("save",
        lambda file, a: pt.save(file, a),
        lambda file, a: plain.save(file, a),
        read=lambda file: pt.load(file)),
    Row("load",
        lambda saved, a: pt.load(saved, like=a),
        lambda plain_saved, a: plain.load(plain_saved, a)),
    Row("metadata",
        lambda saved: pt.metadata(saved),
        lambda plain_saved: plain.metadata(plain_saved),
        PARAMS, compare=len),
    Row("Checkpoints.save",
        lambda run, counter, b: run.save(next(counter), b),
        lambda file, b: plain.save(file, b),
        read=lambda run: pt.load(run.path())),
    Row("Checkpoints.load",
        lambda run, a: run.load(like=a),
        lambda plain_saved, a: (0, plain.load(plain_saved, a))),
)

DEVICES = (
    Row("sharding.Placement.shardings",
        lambda placement, a: placement.shardings(a),
        lambda split, a: jax.tree.map(lambda x: split.update(spec=split.spec), a),
        compare=shard_shapes),
    Row("sharding.place",
        lambda placement, a: pt.sharding.place(a, placement),
        lambda split, a: jax.device_put(a, split),
        compare=with_shardings),
    Row("sharding.Placement.batch",
        lambda placement, a: placement.batch(a),
        lambda split, a: jax.device_put(a, split),
        compare=with_shardings),
    Row("sharding.parallel_cast",
        lambda placement, placed: pt.sharding.parallel_cast(placed, placement, jax.P("data")),
        lambda split, placed: jax.lax.with_sharding_constraint(placed, split),
        compare=with_shardings),
)

CALLS = (
    *ARITHMETIC, *COPIES, *REGROUPING, *PATHS, *TAGS, *INSPECTION, *MODELS, *TRAINING, *FILES,
    *DEVICES, *LOW_RANK,
)

# Here the number of listed paths, of rules or of kept steps grows too.
GROWTH = (
    Row("listed paths: select",
        lambda a, paths: a.select(paths),
        lambda flat, paths: {p: flat[p] for p in paths},
        PARAMS, size=100),
    Row("exact rules: Placement",
        lambda split_rules, a: pt.sharding.Placement(jax.devices(), split_rules).shardings(a),
        lambda split, flat: {p: split.update(spec=split.spec) for p in flat},
        PARAMS, compare=shard_shapes, size=100),
    Row("exact rules: Conversion",
        lambda foreign, names, a: pt.load(foreign, like=a, via=pt.Conversion(names)),
        lambda foreign, names: plain.load_renamed(foreign, names),
        PARAMS, size=100),
    Row("exact rules: Optimizer.init",
        lambda many, a: many.init(a),
        lambda many_tx, a: (plain.copy(a), many_tx.init(a)),
        PARAMS, read=lambda out: (out.params, out.opt_state), size=10),
    Row("exact rules: Optimizer.step",
        lambda many, many_state, b: many.step(many_state, b),
        lambda many_tx_step, a, many_tx_state, b: many_tx_step(a, many_tx_state, b),
        PARAMS, read=lambda out: (out.params, out.opt_state), size=10),
    Row("exact rules: carry",
        lambda many, many_state, a: many.init(a, carry=many_state),
        lambda a, many_tx_state: plain.copy((a, many_tx_state)),
        PARAMS, read=lambda out: (out.params, out.opt_state), size=10),
    Row("kept steps: steps",
        lambda long_run: long_run.steps,
        lambda plain_run: plain.steps(plain_run),
        PARAMS, size=20),
    Row("kept steps: save",
        lambda long_run, n, x: long_run.save(n, {"x": x}),
        lambda plain_run, x: plain.save(plain_run / str(max(plain.steps(plain_run))), {"x": x}),
        PARAMS, read=lambda long_run: pt.load(long_run.path()), size=20),
    Row("kept steps: load",
        lambda long_run: long_run.load()[1],
        lambda plain_run, x: plain.load(plain_run / str(max(plain.steps(plain_run))), {"x": x}),
        PARAMS, size=20),
)
# fmt: on
