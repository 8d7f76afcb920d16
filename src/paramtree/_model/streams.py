"""Catching a loss that draws from an NNX random stream of the tree, and leaves it where it was.

A stream is a key and a count, and a draw folds the count into the key. A copy from `jax.tree.map`
has both, and advances only its own count. So each step would draw the same noise.
"""

from collections.abc import Callable, Container, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from paramtree._base.arrays import Array
from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._base.tracing import jaxprs_in_params
from paramtree._jaxpr.aliases import Atom, find_aliases
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.picks import Picks
from paramtree._layout.tags import RNG

_Origins = frozenset[int]  # The counts that a value was computed from.
# The primitives that draw numbers. Making a key does not count, since a recurrent cell makes one
# even for its carry of zeros.
_DRAWS = ("random_bits", "random_gamma")


def check_streams_advance(
    call: Callable[[Buffers], Mapping[str, Array]],
    layout: Layout,
    buffers: Buffers,
    changed: Container[str],
) -> None:
    """Raise if `call` draws from a stream, and neither has `changed` its count nor returns another.

    `call` gives the state that the loss returns, by path.
    """
    counts = _unchanged_counts(layout, buffers, changed)
    if not counts:
        return
    picks = Picks(counts, len(buffers))

    def new_counts(old_counts: Buffers) -> list[Array]:
        state = call(picks.put(buffers, old_counts))
        found = []
        for buffer, old in zip(counts, old_counts, strict=True):
            paths = [layout.paths[i] for i in layout.groups[buffer]]
            returned = [state[path] for path in paths if path in state]
            found.append(returned[0] if returned else old)
        return found

    jaxpr = jax.make_jaxpr(new_counts)(picks.pick(buffers)).jaxpr
    # Only the counts that come back as they were are followed. The others have advanced.
    inputs = [
        _Origins([buffer]) if new is old else _Origins()
        for buffer, old, new in zip(counts, jaxpr.invars, find_aliases(jaxpr), strict=True)
    ]
    drawn: set[int] = set()
    _follow(jaxpr, inputs, drawn)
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


def _unchanged_counts(layout: Layout, buffers: Buffers, changed: Container[str]) -> list[int]:
    """The positions of the buffers that hold counts of streams, of which none has `changed`."""
    found = []
    for buffer, members in enumerate(layout.groups):
        is_stream = RNG in layout.tags[members[0]]
        is_count = is_stream and jnp.issubdtype(buffers[buffer].dtype, jnp.integer)
        if is_count and not any(layout.paths[i] in changed for i in members):
            found.append(buffer)
    return found


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Origins], drawn: set[int]) -> list[_Origins]:
    """The origins of each output. Those of each key that numbers are drawn from go into `drawn`."""
    # A body's inputs line up with the last operands of its call.
    origins = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def origins_of(atom: Atom) -> _Origins:
        return _Origins() if isinstance(atom, Literal) else origins.get(atom, _Origins())

    for eqn in jaxpr.eqns:
        operands = [origins_of(atom) for atom in eqn.invars]
        of_all_operands = _Origins().union(*operands)
        if not of_all_operands:
            continue
        if eqn.primitive.name in _DRAWS:
            of_key, *_ = operands
            drawn |= of_key
        bodies = [_follow(body, operands, drawn) for body in jaxprs_in_params(eqn.params)]
        # A body with other outputs than the operation has, such as a loop's condition, gives none.
        bodies = [outputs for outputs in bodies if len(outputs) == len(eqn.outvars)]
        for n, var in enumerate(eqn.outvars):
            if bodies:
                origins[var] = _Origins().union(*(outputs[n] for outputs in bodies))
            else:
                origins[var] = of_all_operands
    return [origins_of(atom) for atom in jaxpr.outvars]
