"""Cold `init`, and the cost of passing a tree to `jit`, beside other libraries."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

import paramtree as pt
from benchmarks import trees
from benchmarks.measure import Case, Contender


def initializer(library, depth, width):
    """A function from a key to the parameters of `depth` dense layers."""
    x = np.ones((1, width), np.float32)

    def chain(make):
        y = x
        for i in range(depth):
            y = make(i)(y)
        return y

    if library == "paramtree":
        return partial(
            pt.init,
            lambda s: chain(lambda i: partial(pt.layers.dense, s / f"l{i}", features=width)),
        )
    if "Haiku" in library:
        import haiku as hk

        init = hk.transform(lambda: chain(lambda i: hk.Linear(width))).init
        return jax.jit(init) if "jitted" in library else init
    if library == "Equinox":
        import equinox as eqx

        return lambda key: [
            eqx.nn.Linear(width, width, key=k) for k in jax.random.split(key, depth)
        ]
    from flax import linen, nnx

    if library == "Flax Linen":
        return lambda key: linen.Sequential([linen.Dense(width) for _ in range(depth)]).init(key, x)

    def build(key):
        rngs = nnx.Rngs(key)
        return [nnx.Linear(width, width, rngs=rngs) for _ in range(depth)]

    return build


def cold_init(library, depth, width):
    init = initializer(library, depth, width)
    key = jax.random.key(0)
    # Each library draws other numbers, so only the amount can agree.
    return Contender(
        lambda _: init(key),
        None,
        lambda tree: jnp.array(sum(x.size for x in jax.tree.leaves(tree))),
    )


def as_modules(nested, library):
    if library == "Equinox":
        import equinox as eqx

        def build(node):
            if not isinstance(node, dict):
                return node
            return module(tuple(sorted(node)))(*(build(node[name]) for name in sorted(node)))

        @cache
        def module(names):
            return type(
                "Layer", (eqx.Module,), {"__annotations__": {f"_{n}": object for n in names}}
            )

        return build(nested)
    from flax import nnx

    def build(node):
        return (
            nnx.Dict({name: build(child) for name, child in node.items()})
            if isinstance(node, dict)
            else nnx.Param(node)
        )

    return build(nested)


def call(table, library):
    params = pt.Params(trees.on_device(table, 0))
    forms = {"nested dict": pt.Params.to_nested, "Params": pt.Params}
    tree = forms[library](params) if library in forms else as_modules(params.to_nested(), library)

    def first_element(tree):
        return jax.tree.leaves(tree)[0].ravel()[0]

    jitted = jax.jit(first_element, keep_unused=True)
    return Contender(lambda _: jitted(tree), None)


def cases(args):
    size = (2, 4) if args.quick else (50, 64)
    libraries = ("jitted Haiku", "eager Haiku", "Flax Linen", "Flax NNX", "Equinox", "paramtree")
    yield Case(
        "init/50 layers",
        {name: partial(cold_init, name, *size) for name in libraries},
        cold=True,
    )
    for tree in trees.FOUR:
        table = trees.shapes(tree, args.quick)
        contenders = {
            name: partial(call, table, name)
            for name in ("nested dict", "Params", "Equinox", "Flax NNX")
        }
        yield Case(f"call/{tree}", contenders)
