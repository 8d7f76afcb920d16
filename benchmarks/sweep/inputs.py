"""The arguments of the sweep's lines. A line gets the attribute that each parameter names."""

import itertools
import tempfile
from functools import cache, cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

import paramtree as pt
from benchmarks import trees
from benchmarks.sweep import plain
from benchmarks.training import EPS
from benchmarks.updates import RATE

WIDTH = 16
SHAPES = {"b": (WIDTH,), "w": (WIDTH, WIDTH)}


@cache
def _module_class():
    from flax import nnx

    class Dense(nnx.Module):
        def __init__(self, b, w):
            self.b = nnx.Param(b)
            self.w = nnx.Param(w)

    class Net(nnx.Module):
        def __init__(self, nested):
            for name, leaves in nested.items():
                setattr(self, name, Dense(**leaves))

    return Net


def as_module(nested):
    return _module_class()(nested)


FORMS = {"Params": pt.Params, "dict": dict, "NNX": as_module}


class Inputs:
    """Each is made when a line first names it, before the clock starts.

    Args:
        form: A key of `FORMS`.
        n: The number of leaves, and so of exact rules. For a run, the number of kept steps.
        stem: What the name of each layer starts with.
    """

    out = None  # What our line has returned, for a row's `read`.

    def __init__(self, form, n, stem):
        self.n = n
        self.stem = stem
        self.layers = [f"{stem}_{i:04}" for i in range(n // 2)]
        self.scope = self.layers[0]
        self.path = f"{self.scope}/w"
        self.paths = [f"{layer}/{name}" for layer in self.layers for name in SHAPES]
        self.counter = itertools.count(1)
        self._form = FORMS[form]

    def _nested(self, seed, lead=()):
        table = {path: lead + SHAPES[path.rpartition("/")[-1]] for path in self.paths}
        return plain.nest(jax.device_put(trees.on_host(table, seed)))

    # Trees.

    @cached_property
    def a(self):
        return self._form(self._nested(0))

    @cached_property
    def b(self):
        return self._form(self._nested(1))

    @cached_property
    def nested(self):
        """`a` as a nested dict."""
        return self._nested(0)

    @cached_property
    def flat(self):
        """`a` as a dict from path to array."""
        return plain.by_path(self.nested)

    @cached_property
    def params(self):
        """`a` as `Params`."""
        return pt.Params.from_tree(self.a)

    @cached_property
    def frozen(self):
        return self.params.freeze("**")

    @cached_property
    def labels(self):
        return dict.fromkeys(self.paths, True)

    @cached_property
    def halves(self):
        items = list(self.nested.items())
        middle = len(items) // 2
        return self._form(dict(items[:middle])), self._form(dict(items[middle:]))

    @cached_property
    def packed(self):
        return pt.pack(self.a)

    @cached_property
    def vector(self):
        size = sum(x.size for x in self.flat.values())
        return jax.device_put(trees.on_host({"v": (size,)}, 2)["v"])

    @cached_property
    def unraveler(self):
        _, unravel = ravel_pytree(self.a)
        return unravel

    @cached_property
    def raveled(self):
        return jnp.asarray(np.concatenate([np.ravel(x) for x in self.flat.values()]))

    @cached_property
    def members(self):
        return [self._form(self._nested(seed)) for seed in range(4)]

    @cached_property
    def population(self):
        return self._form(self._nested(0, lead=(4,)))

    @cached_property
    def numbered(self):
        """The layers of `a` as `stem/0`, `stem/1`, ..."""
        layers = {str(i): layer for i, layer in enumerate(self.nested.values())}
        return self._form({self.stem: layers})

    @cached_property
    def stacked(self):
        table = {name: (len(self.layers), *shape) for name, shape in SHAPES.items()}
        return self._form({self.stem: jax.device_put(trees.on_host(table, 0))})

    @cached_property
    def matrix(self):
        return jax.device_put(trees.on_host(SHAPES, 2)["w"])

    @cached_property
    def zeros(self):
        return jax.tree.map(jnp.zeros_like, self.a)

    @cached_property
    def factors(self):
        shapes = {"a": (WIDTH, 2), "b": (2, WIDTH)}
        table = {f"{layer}/w/{name}": shapes[name] for layer in self.layers for name in shapes}
        return pt.Params(trees.on_host(table, 3))

    @cached_property
    def factors_by_path(self):
        """`factors` as a pair for each weight, under its path in `a`."""
        weights = [path for path, x in plain.by_path(self.a).items() if x.ndim == 2]
        names = {path: path.removesuffix("/value") for path in weights}
        return {p: (self.factors[f"{n}/a"], self.factors[f"{n}/b"]) for p, n in names.items()}

    # Models.

    @cached_property
    def key(self):
        return jax.random.key(0)

    @cached_property
    def x(self):
        return jax.device_put(trees.on_host({"x": (8, WIDTH)}, 2)["x"])

    @cached_property
    def model(self):
        init = pt.initializers.normal()

        def model(s, x):
            scopes = [s / layer for layer in self.layers]
            leaves = [inner.param(name, SHAPES[name], init) for inner in scopes for name in SHAPES]
            return plain.chain(leaves, s.watch("x", x))

        return model

    @cached_property
    def linen(self):
        """`model` in Flax Linen."""
        from flax import linen

        layers = self.layers
        init = linen.initializers.normal()

        class Dense(linen.Module):
            @linen.compact
            def __call__(self):
                return [self.param(name, init, shape) for name, shape in SHAPES.items()]

        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                return plain.chain([leaf for name in layers for leaf in Dense(name=name)()], x)

        return Model()

    @cached_property
    def specs(self):
        init = pt.initializers.normal()
        return {path: pt.Spec(x.shape, init=init) for path, x in self.flat.items()}

    # Optimizers. `opt` and `state` are ours, and `tx` and `tx_state` are optax's.

    @cached_property
    def opt(self):
        return pt.Optimizer(pt.optim.adam(RATE, eps=EPS))

    @cached_property
    def state(self):
        return self.opt.init(self.a)

    @cached_property
    def learn(self):
        return self.opt.minimize(plain.loss, scope=False)

    @cached_property
    def tx(self):
        return optax.adam(RATE, eps=EPS)

    @cached_property
    def tx_state(self):
        return self.tx.init(self.a)

    @cached_property
    def tx_step(self):
        return plain.step_of(self.tx)

    @cached_property
    def tx_learn(self):
        return jax.jit(lambda p, s, x: self.tx_step(p, s, jax.grad(plain.loss)(p, x)))

    @cached_property
    def tunable(self):
        return pt.Optimizer(pt.optim.adam(RATE, tunable=True))

    @cached_property
    def tunable_state(self):
        return self.tunable.init(self.a)

    @cached_property
    def injected_state(self):
        return optax.inject_hyperparams(optax.adam)(RATE).init(self.a)

    # An optimizer with one exact rule for each leaf.

    @cached_property
    def many(self):
        return pt.Optimizer({path: pt.optim.adam(RATE, eps=EPS) for path in self.paths})

    @cached_property
    def many_state(self):
        return self.many.init(self.a)

    @cached_property
    def many_tx(self):
        labels = jax.tree.structure(self.a).unflatten(self.paths)
        return optax.partition(dict.fromkeys(self.paths, self.tx), labels)

    @cached_property
    def many_tx_state(self):
        return self.many_tx.init(self.a)

    @cached_property
    def many_tx_step(self):
        return plain.step_of(self.many_tx)

    # Past versions.

    @cached_property
    def average(self):
        return pt.MovingAverage.of(self.a, 0.9, debias=False)

    @cached_property
    def delayed(self):
        return pt.Delayed.of(self.a, 2)

    @cached_property
    def store(self):
        return pt.Store(self.a)

    # Files.

    @cached_property
    def folder(self):
        self._folder = tempfile.TemporaryDirectory()  # It is removed with this object.
        return Path(self._folder.name)

    @cached_property
    def file(self):
        """A name at which nothing stands yet."""
        return self.folder / "new.safetensors"

    @cached_property
    def saved(self):
        pt.save(self.folder / "ours.safetensors", self.a, metadata={"note": "ours"})
        return self.folder / "ours.safetensors"

    @cached_property
    def plain_saved(self):
        plain.save(self.folder / "plain.safetensors", self.a)
        return self.folder / "plain.safetensors"

    @cached_property
    def names(self):
        """From each path to its name in `foreign`."""
        return {path: f"tensor{i}" for i, path in enumerate(self.paths)}

    @cached_property
    def foreign(self):
        tensors = {self.names[path]: np.asarray(x) for path, x in self.flat.items()}
        safetensors.numpy.save_file(tensors, self.folder / "foreign.safetensors")
        return self.folder / "foreign.safetensors"

    @cached_property
    def run(self):
        """It holds `a` as step 0."""
        run = pt.Checkpoints(self.folder)
        run.save(0, self.a)
        return run

    @cached_property
    def long_run(self):
        """It holds `x` as the steps 1 to `n`, and keeps them all."""
        run = pt.Checkpoints(self.folder, keep=None)
        for step in range(1, self.n + 1):
            run.save(step, {"x": self.x})
        return run

    @cached_property
    def plain_run(self):
        for step in range(1, self.n + 1):
            plain.save(self.folder / str(step), {"x": self.x})
        return self.folder

    # Devices.

    @cached_property
    def placement(self):
        return pt.sharding.Placement(jax.devices(), {"**": pt.sharding.split(0)})

    @cached_property
    def split(self):
        """The sharding that `placement` gives each leaf."""
        return NamedSharding(self.placement.mesh, PartitionSpec("data"))

    @cached_property
    def placed(self):
        return jax.device_put(self.a, NamedSharding(self.placement.mesh, PartitionSpec()))

    @cached_property
    def split_rules(self):
        return dict.fromkeys(self.paths, pt.sharding.split(0))
