"""`adapt`: running any function as if its weights were merged, without merging them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

import jax
from jax.typing import ArrayLike

from paramtree._base.arrays import Array, PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing
from paramtree._base.offload import to_device_memory
from paramtree._exec.guards import on_device
from paramtree._exec.regroup import regroup
from paramtree._jaxpr.walk import Value, Walk, evaluate
from paramtree._layout.masks import positions_of
from paramtree._layout.picks import Picks
from paramtree._tree.flatten import flatten
from paramtree._tree.structure import structure_of
from paramtree.lowrank._factored import Factored, factored
from paramtree.lowrank._pairing import check_factors, check_not_frozen, read_factors, read_scale
from paramtree.lowrank._rules import RULES
from paramtree.lowrank._traced_call import TracedCall

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
_WHAT = "lowrank.adapt"


def adapt(
    fn: Callable[Concatenate[T, P], R],
    *,
    scale: ArrayLike | Sequence[ArrayLike] = 1.0,
    strict: bool = False,
) -> Callable[Concatenate[T, PyTree, P], R]:
    """A function `(tree, factors, *args, **kw)` for `fn(merge(tree, factors), *args, **kw)`.

    Values and derivatives are those of merging, up to rounding. But where `fn` multiplies by a
    weight or looks up its rows, the factors are applied apart, as in `x @ w + (x @ a) @ b`.

    Args:
        fn: Any function that `jax.jit` could trace. For a model that takes a `Scope`, pass
            `functools.partial(pt.apply, model)`, or the same with `pt.run`. What it changes in an
            NNX module shows in the caller's. In a `Packed`, it gets each weight that has factors
            as a buffer of its own.
        scale: As for `merge`.
        strict: Raise if `fn` uses a weight in any other way. By default that leaf is merged, once.

    Returns:
        The function. It is not compiled, and traces `fn` on each call: use it inside `jax.jit` or
            `minimize`.

    Examples:
        >>> factors = {"w/a": jnp.ones((3, 1)), "w/b": jnp.array([[1.0, 2.0]])}
        >>> adapted = pt.lowrank.adapt(lambda tree, x: x @ tree["w"], strict=True)
        >>> adapted({"w": jnp.ones((3, 2))}, factors, jnp.ones(3)).tolist()
        [6.0, 9.0]
    """
    if not callable(fn):
        raise ArgumentTypeError(
            f"{_WHAT} takes a function of the tree, not a {type(fn).__name__}. For a model, write "
            "adapt(lambda model, x: model(x))."
        )
    checked_scale = read_scale(_WHAT, scale)

    def adapted(tree: T, factors: PyTree, /, *args: P.args, **kw: P.kwargs) -> R:
        check_not_frozen(_WHAT, tree)
        flat = flatten(tree)
        pairing, firsts, seconds = read_factors(_WHAT, flat.layout, factors)
        paths = pairing.weights.paths
        structure = structure_of(tree, flat).apart(pairing.weights.index)
        layout = structure.layout
        buffers = regroup(layout, flat.source)
        picks = Picks([layout.places[i].buffer for i in positions_of(pairing.mask)], len(buffers))
        weights = on_device(paths, picks.pick(buffers))
        a, b = (to_device_memory(side.on_device().buffers) for side in (firsts, seconds))
        check_factors(_WHAT, paths, weights, a, b, checked_scale)
        stand_ins = list(map(partial(factored, scale=checked_scale), paths, weights, a, b))

        call = TracedCall(
            fn,
            lambda weights: structure.fill(picks.put(buffers, weights)),
            {x.path: x.array for x in stand_ins},
            (tree, args, kw),
        )
        result: R = call.finish(_run_factored(call, stand_ins, strict=strict))
        return result

    return adapted


def _run_factored(call: TracedCall, stand_ins: Sequence[Factored], *, strict: bool) -> list[Array]:
    """The arrays that `call` gives. A trial shows which leaves to merge, outside all loops."""
    values: list[Value] = list(stand_ins)
    while True:
        walk = Walk(RULES)

        def run(values: Sequence[Value], walk: Walk = walk) -> list[Array]:
            return walk.plain(call.needed(walk.run(call.jaxpr, values)), "the result")

        program = jax.make_jaxpr(run)(values)
        if not walk.other_uses:
            return evaluate(program, jax.tree.leaves(values))
        if strict:
            raise _would_be_formed(walk.other_uses)
        values = [
            x.formed() if isinstance(x, Factored) and x.path in walk.other_uses else x
            for x in values
        ]


def _would_be_formed(uses: Mapping[str, str]) -> ArgumentError:
    headline = f"{_WHAT}: strict=True, and these weights would have to be merged."
    rows = [(path, f"goes into {use}") for path, use in uses.items()]
    remedy = (
        "Only matrix products and lookups of rows take the factors apart. Give these leaves no "
        "factors, or pass strict=False, which merges them."
    )
    return ArgumentError(listing(headline, rows, remedy))
