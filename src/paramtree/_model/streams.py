"""Catching a loss that draws from an NNX random stream of the tree, and leaves it where it was.

A stream is a key and a count, and a draw folds the count into the key. A copy from `jax.tree.map`
has both, and advances only its own count. So each step would draw the same noise.
"""

from collections.abc import Callable, Container, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from paramtree._base.arrays import Array
from paramtree._base.errors import ScopeError
from paramtree._base.messages import listing
from paramtree._jaxpr.aliases import find_aliases
from paramtree._jaxpr.origins import Origins, find_origins
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.picks import Picks
from paramtree._layout.tags import RNG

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
        Origins([buffer]) if new is old else Origins()
        for buffer, old, new in zip(counts, jaxpr.invars, find_aliases(jaxpr), strict=True)
    ]
    drawn: set[int] = set()

    def note_draw(eqn: JaxprEqn, operands: Sequence[Origins]) -> None:
        if eqn.primitive.name in _DRAWS:
            of_key, *_ = operands
            drawn.update(of_key)

    find_origins(jaxpr, inputs, note_draw)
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
