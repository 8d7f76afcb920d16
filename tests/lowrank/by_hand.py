"""Merging written out, and the comparison of `adapt` with it."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import paramtree as pt
from tests.helpers import assert_close

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


def nonzero_factors(tree, rank=2, *, where="**", **kw):
    """Factors whose product is not zero, and is as large as a trained model's weights."""
    factors = pt.lowrank.init(KEY, tree, rank, where=where, **kw)
    seeds = dict(zip(factors, range(len(factors)), strict=True))
    return pt.map(
        lambda path, x: x * 0 + 0.4 * normal(*x.shape, seed=seeds[path]), factors, with_path=True
    )


def merged(tree, factors, scale=1.0):
    def one(path, w):
        name = path if f"{path}/a" in factors else path.removesuffix("/value")
        if f"{name}/a" not in factors:
            return w
        a, b = factors[f"{name}/a"], factors[f"{name}/b"]
        stack, rank = w.shape[: a.ndim + b.ndim - 2 - w.ndim], a.shape[-1]
        layers = math.prod(stack)
        change = a.reshape(layers, -1, rank) @ b.reshape(layers, rank, -1)
        return (w + scale * change.reshape(w.shape)).astype(w.dtype)

    return pt.map(one, tree, with_path=True)


def loss_of(out):
    """A scalar in which each element of `out` counts in its own way."""
    arrays = [x.astype(float) for x in jax.tree.leaves(out)]
    return sum(jnp.sum(jnp.sin(x) * normal(*x.shape, seed=9)) for x in arrays)


def values_and_gradients(fn, tree, factors, *args):
    """By the factors, and by the tree's trainable leaves."""

    def run(trees):
        out = fn(trees["tree"], trees["factors"], *args)
        return loss_of(out), out

    gradient = pt.value_and_grad(run, has_aux=True, scope=False)
    leaves = pt.Params.from_tree(tree)

    @jax.jit
    def compiled(leaves, factors):
        result, grads = gradient({"tree": leaves.to_tree(tree), "factors": factors})
        return {"out": result.aux, "grads": grads}

    return compiled(leaves, factors)


def assert_as_merged(fn, tree, factors, *args, strict=True, scale=0.5, tol=2e-4):
    adapted = pt.lowrank.adapt(fn, scale=scale, strict=strict)
    found = values_and_gradients(adapted, tree, factors, *args)
    expected = values_and_gradients(
        lambda tree, factors, *args: fn(merged(tree, factors, scale), *args), tree, factors, *args
    )
    for x, y in zip(*(jax.tree.leaves(each["out"]) for each in (found, expected)), strict=True):
        assert jax.typeof(x) == jax.typeof(y)
    assert_close(found, expected, tol)
    return found


def shapes_made(fn, *args):
    """The shapes of all sums and products in `fn`."""

    def of(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("add", "add_any", "dot_general", "mul"):
                yield from (var.aval.shape for var in eqn.outvars)
            for body in pt._base.tracing.jaxprs_in_params(eqn.params):
                yield from of(body)

    return list(of(jax.make_jaxpr(fn)(*args).jaxpr))
