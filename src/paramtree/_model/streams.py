"""Catching a loss that draws from an NNX random stream of the tree, and leaves it where it was.

A stream is a key and a count, and a draw folds the count into the key. A copy from `jax.tree.map`
has both, and advances only its own count. So each step would draw the same noise.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._base.tracing import jaxprs_in_params
from paramtree._layout.layout import RNG, Buffers, Layout, Picks

_Origins = frozenset[int]  # The counts that a value was computed from.


def check_streams_advance(
    call: Callable[[Buffers], object], layout: Layout, buffers: Buffers, advanced: Container[str]
) -> None:
    """Raise if `call` draws from a stream whose count is not among the paths `advanced`."""
    idle = [
        n
        for n, group in enumerate(layout.groups)
        if RNG in layout.tags[group[0]]
        and jnp.issubdtype(buffers[n].dtype, jnp.integer)
        and not any(layout.paths[i] in advanced for i in group)
    ]
    if not idle:
        return
    picks = Picks(idle, len(buffers))

    def trace(counts: Buffers) -> None:
        call(picks.put(buffers, counts))

    drawn: set[int] = set()
    _follow(jax.make_jaxpr(trace)(picks.pick(buffers)).jaxpr, [_Origins([n]) for n in idle], drawn)
    if drawn:
        headline = (
            "The loss draws from these random streams and does not advance them, as in a copy of "
            "the module. Each step would draw the same noise."
        )
        remedy = (
            "Return the copy's streams: pt.Result(loss, state=nnx.state(copy, nnx.RngCount)). Or "
            "switch its dropout off with .eval(), or give it rngs= from a key that the loss gets."
        )
        raise ScopeError(listing(headline, [layout.buffer_names[n] for n in sorted(drawn)], remedy))


def _follow(jaxpr: Any, inputs: Sequence[_Origins], drawn: set[int]) -> list[_Origins]:
    """The origins of each output. Those of all that is folded into a key go into `drawn`."""
    # A body's inputs are the last operands of its call.
    origins = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def origins_of(atom: Any) -> _Origins:
        return _Origins() if isinstance(atom, Literal) else origins.get(atom, _Origins())

    for eqn in jaxpr.eqns:
        operands = list(map(origins_of, eqn.invars))
        if not (everything := _Origins().union(*operands)):
            continue
        if eqn.primitive.name == "random_fold_in":
            _, data = operands
            drawn |= data
        bodies = [_follow(body, operands, drawn) for body in jaxprs_in_params(eqn.params)]
        bodies = [outputs for outputs in bodies if len(outputs) == len(eqn.outvars)]
        for n, var in enumerate(eqn.outvars):
            origins[var] = _Origins().union(*(body[n] for body in bodies)) if bodies else everything
    return list(map(origins_of, jaxpr.outvars))
