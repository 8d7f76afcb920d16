"""Catching a loss that draws from an NNX random stream of the tree, and leaves it where it was.

A stream is a key and a count, and a draw folds the count into the key. A copy from `jax.tree.map`
has both, and advances only its own count. So each step would draw the same noise.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._base.tracing import jaxprs_in_params
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.picks import Picks
from paramtree._layout.tags import RNG
from paramtree._model.aliases import find_aliases

_Origins = frozenset[int]  # The counts that a value was computed from.
# A key that is only made is no draw: a recurrent cell makes one for its carry of zeros.
_DRAWS = ("random_bits", "random_gamma")


def check_streams_advance(
    call: Callable[[Buffers], Mapping[str, Any]],
    layout: Layout,
    buffers: Buffers,
    changed: Container[str],
) -> None:
    """Raise if `call` draws from a stream, and neither has `changed` its count nor returns another.

    `call` gives the state that the loss returns, by path.
    """
    counts = [
        n
        for n, group in enumerate(layout.groups)
        if RNG in layout.tags[group[0]]
        and jnp.issubdtype(buffers[n].dtype, jnp.integer)
        and not any(layout.paths[i] in changed for i in group)
    ]
    if not counts:
        return
    picks = Picks(counts, len(buffers))

    def new_counts(old: Buffers) -> list[Any]:
        state = call(picks.put(buffers, old))
        paths = ([layout.paths[i] for i in layout.groups[n]] for n in counts)
        pairs = zip(paths, old, strict=True)
        return [next((state[p] for p in group if p in state), x) for group, x in pairs]

    jaxpr = jax.make_jaxpr(new_counts)(picks.pick(buffers)).jaxpr
    rows = zip(counts, jaxpr.invars, find_aliases(jaxpr), strict=True)
    drawn: set[int] = set()
    _follow(jaxpr, [_Origins([n] if old is new else []) for n, old, new in rows], drawn)
    if drawn:
        headline = (
            "The loss draws from these random streams and does not advance them, as in a copy of "
            "the module. Each step would draw the same noise."
        )
        remedy = (
            "Return the streams of the copy that drew, with NNX's own transforms around it: "
            "pt.Result(loss, state=nnx.state(copy, nnx.RngCount)), or state={'name': ...} if it "
            "stands in a dict. Or switch its dropout off with .eval(), or give it rngs= from a key "
            "that the loss gets."
        )
        raise ScopeError(listing(headline, [layout.buffer_names[n] for n in sorted(drawn)], remedy))


def _follow(jaxpr: Any, inputs: Sequence[_Origins], drawn: set[int]) -> list[_Origins]:
    """The origins of each output. Those of each key that numbers are drawn from go into `drawn`."""
    # A body's inputs are the last operands of its call.
    origins = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def origins_of(atom: Any) -> _Origins:
        return _Origins() if isinstance(atom, Literal) else origins.get(atom, _Origins())

    for eqn in jaxpr.eqns:
        operands = list(map(origins_of, eqn.invars))
        if not (everything := _Origins().union(*operands)):
            continue
        if eqn.primitive.name in _DRAWS:
            drawn |= operands[0]
        bodies = [_follow(body, operands, drawn) for body in jaxprs_in_params(eqn.params)]
        bodies = [outputs for outputs in bodies if len(outputs) == len(eqn.outvars)]
        for n, var in enumerate(eqn.outvars):
            origins[var] = _Origins().union(*(body[n] for body in bodies)) if bodies else everything
    return list(map(origins_of, jaxpr.outvars))
