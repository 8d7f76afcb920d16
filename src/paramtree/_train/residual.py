"""What rounding takes from 16-bit parameters. It is kept in float32, so small steps add up."""

from typing import Any

import jax.numpy as jnp

from paramtree._base.arrays import Array, cast
from paramtree._base.axes import split_like
from paramtree._base.dtypes import is_narrow
from paramtree._base.errors import StructureError
from paramtree._base.messages import listing
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers, Cover, Layout
from paramtree._train.rules import START_OVER
from paramtree._tree.flatten import flatten
from paramtree._update.rounding import round_to, spacing


def narrow_part(layout: Layout, buffers: Buffers) -> Cover:
    """The buffers of 16 bits or fewer."""
    return Cover(layout, bytes(is_narrow(dtype) for _, dtype in layout.describe(buffers)))


def check_residual(narrow: Cover, residual: Any) -> None:
    if changed := set(narrow.layout.paths).symmetric_difference(residual or ()):
        headline = "Optimizer: the 16-bit leaves that are trained are not those of opt_state."
        raise StructureError(listing(headline, sorted(changed), START_OVER))


def add_residual(narrow: Cover, buffers: Buffers, residual: Any) -> Buffers:
    """Restore the float32 value behind each narrow buffer."""
    if residual is None:
        return buffers
    lost = regroup(narrow.layout, flatten(residual).source)
    return narrow.put(buffers, tuple(map(_restore, narrow.pick(buffers), lost)))


def _restore(rounded: Array, lost: Array) -> Array:
    value, lost = rounded.astype(jnp.float32), split_like(lost, rounded)
    # More than rounding could have left means that the parameter has been replaced since.
    return value + jnp.where(jnp.abs(lost) <= spacing(value, rounded.dtype) / 2, lost, 0)


def round_like(exact: Buffers, old: Buffers) -> Buffers:
    """Round `exact` to the dtypes of `old`."""
    return tuple(
        cast(round_to(x, like.dtype) if is_narrow(like.dtype) else x, like.dtype)
        for x, like in zip(exact, old, strict=True)
    )


def next_residual(narrow: Cover, exact: Buffers, kept: Buffers, residual: Any) -> Any:
    """What `kept` lacks of `exact`, in the buffers of the last `residual`."""
    pairs = zip(narrow.pick(exact), narrow.pick(kept), strict=True)
    flat, lost = flatten(residual), [x - rounded.astype(x.dtype) for x, rounded in pairs]
    return flat.rebuild(regroup(flat.layout, (narrow.layout, lost)))
