"""What rounding takes from 16-bit parameters. It is kept in float32, so small steps add up."""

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
from paramtree._tree.params import Packed, Params
from paramtree._update.rounding import round_to, spacing

Residual = Params | Packed


def narrow_part(layout: Layout, buffers: Buffers) -> Cover:
    """The buffers of 16 bits or fewer."""
    return Cover(layout, bytes(is_narrow(found.dtype) for found in layout.describe(buffers)))


def add_residual(layout: Layout, buffers: Buffers, residual: Residual | None) -> Buffers:
    """Restore the float32 value behind each narrow buffer."""
    narrow = narrow_part(layout, buffers)
    if changed := set(narrow.layout.paths).symmetric_difference(residual or ()):
        headline = "Optimizer: the 16-bit leaves that are trained are not those of opt_state."
        raise StructureError(listing(headline, sorted(changed), START_OVER))
    if residual is None:
        return buffers
    lost = regroup(narrow.layout, flatten(residual).source)
    return narrow.put(buffers, tuple(map(_restore, narrow.pick(buffers), lost)))


def _restore(rounded: Array, lost: Array) -> Array:
    value = rounded.astype(jnp.float32)
    lost = split_like(lost, rounded)
    # More than rounding could have left means that the parameter has been replaced since.
    return value + jnp.where(jnp.abs(lost) <= spacing(value, rounded.dtype) / 2, lost, 0)


def round_like(exact: Buffers, old: Buffers) -> Buffers:
    """Round `exact` to the dtypes of `old`."""
    return tuple(
        cast(round_to(x, like.dtype) if is_narrow(like.dtype) else x, like.dtype)
        for x, like in zip(exact, old, strict=True)
    )


def next_residual(layout: Layout, exact: Buffers, rounded: Buffers, last: Residual) -> Residual:
    """What `rounded` lacks of `exact`, in the buffers of the `last` residual."""
    narrow = narrow_part(layout, rounded)
    pairs = zip(narrow.pick(exact), narrow.pick(rounded), strict=True)
    lost = [x - kept.astype(x.dtype) for x, kept in pairs]
    flat = flatten(last)
    return flat.rebuild(regroup(flat.layout, (narrow.layout, lost)))
