"""Named axes of `shard_map`, `pmap` and `vmap`.

Under `shard_map` with `check_vma`, an array's type says over which axes it varies. Elsewhere no
array varies by its type, and these functions change nothing.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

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
    if missing:
        x = lax.pcast(x, missing, to="varying")
    return x


def vary_like(x: Array, model: Array) -> Array:
    return vary(x, varies_over(model))


class _VariesMore(Exception):
    """Ends a trace in which a carry comes to vary over more axes."""

    def __init__(self, axes: PyTree) -> None:
        self.axes = axes  # For each leaf of the carry, all that it now varies over.


def scan_varying(
    body: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], first: PyTree, xs: PyTree
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, with a carry that varies over whichever axes `body` makes it vary."""

    def checked(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        new, y = body(carry, x)
        new = jax.tree.map(vary_like, new, carry)
        if (axes := jax.tree.map(varies_over, new)) != jax.tree.map(varies_over, carry):
            raise _VariesMore(axes)
        return new, y

    while True:
        try:
            return lax.scan(checked, first, xs)
        except _VariesMore as more:
            first = jax.tree.map(vary, first, more.axes)
