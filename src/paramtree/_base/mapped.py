"""Named axes of `shard_map`, `pmap` and `vmap`.

Under `shard_map` with `check_vma`, an array's type says over which axes it varies. Elsewhere no
array varies by its type, and these functions change nothing.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax

from paramtree._base.arrays import Array, PyTree

Axes = tuple[Hashable, ...]
AxisName = Hashable | Sequence[Hashable]  # As users give it: one name, several, or `None`.

# The axes over which the loss that is being traced is averaged. A `jit` traces anew for each value.
averaged_axes = jax.make_user_context(())


def varies_over(x: Array) -> frozenset[Hashable]:
    kind = jax.typeof(x)
    return frozenset(kind.vma if jax.__version_info__ < (0, 10) else kind.manual_axis_type.varying)


def vary(x: Array, axes: Iterable[Hashable]) -> Array:
    """Type `x` as varying over those of `axes` that a `shard_map` checks."""
    has = varies_over(x)
    missing = tuple(n for n in axes if n not in has and n in varies_over(lax.axis_index(n)))
    return lax.pcast(x, missing, to="varying") if missing else x


def vary_like(x: Array, model: Array) -> Array:
    return vary(x, varies_over(model))


class _VariesMore(Exception):
    """Ends a trace in which a carry comes to vary over more axes. Its argument has the new ones."""


def scan_varying(body: Callable[[Any, Any], Any], first: PyTree, xs: PyTree) -> Any:
    """`lax.scan`, with a carry that varies over whichever axes `body` makes it vary."""

    def checked(carry: PyTree, x: PyTree) -> Any:
        new, y = body(carry, x)
        new = jax.tree.map(vary_like, new, carry)
        if (axes := jax.tree.map(varies_over, new)) != jax.tree.map(varies_over, carry):
            raise _VariesMore(axes)
        return new, y

    while True:
        try:
            return lax.scan(checked, first, xs)
        except _VariesMore as more:
            first = jax.tree.map(vary, first, more.args[0])
