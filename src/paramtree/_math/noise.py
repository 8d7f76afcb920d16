"""`random_like`: noise in the form of a tree."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from paramtree._base.arrays import Array, Shape, typed_key
from paramtree._base.axes import (
    explicit_sharding,
    explicit_spec,
    follow_sharding,
    on_auto_axes,
    split_like,
)
from paramtree._base.dtypes import is_floating
from paramtree._base.offload import not_offloaded
from paramtree._base.shardings import adding_axes, replicated, with_leading
from paramtree._base.tracing import tracing
from paramtree._exec.flat import bare
from paramtree._exec.jobs import UpdateJob
from paramtree._exec.program import Columns, Scalars
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import CACHE_SIZE, Buffers, Cover, Layout
from paramtree._layout.masks import Mask, complement
from paramtree._layout.selectors import IS_TRAINABLE, Where, require_floats, resolve
from paramtree._model.deferred import check_initializer
from paramtree._model.materialize import Stacked, draw_all
from paramtree._tree.flatten import flatten
from paramtree._tree.spec import Initializer, Spec, as_shape
from paramtree.initializers import normal

T = TypeVar("T")
_STANDARD_NORMAL = normal(1.0)
# Each leaf's key is derived from this prefix and its path. No path starts with a slash, so the
# noise never repeats what `init` draws with the same key.
_STREAM = "/noise/"


def random_like(
    key: jax.Array,
    tree: T,
    init: Initializer = _STANDARD_NORMAL,
    *,
    where: "Where | None" = IS_TRAINABLE,
    batch_shape: int | Sequence[int] = (),
) -> T:
    """Noise to `combine` with `tree`.

    A value depends on the key, the path and the member's index alone. It is independent of what
    `pt.init` draws with the same key.

    Args:
        key: One random key.
        tree: Any pytree.
        init: An initializer, by default the standard normal. It is asked for one member at a
            time, in the leaf's own shape.
        where: The leaves to draw, by default the trainable ones. Other floating leaves are zero,
            and those that are not floating are the tree's own.
        batch_shape: Leading axes for every leaf, as for a population.

    Returns:
        A tree with the type, dtypes, tags and devices of `tree`.

    Examples:
        >>> noise = pt.random_like(jax.random.key(0), {"w": jnp.ones(3)}, batch_shape=(8,))
        >>> noise["w"].shape
        (8, 3)
    """
    key = typed_key(key, "random_like")
    flat = flatten(tree).on_device()
    layout = flat.layout
    lead = as_shape(batch_shape, "random_like: batch_shape")
    check_initializer("random_like", init)
    described = flat.describe()
    mask = require_floats(layout, described, resolve(layout, where, "random_like"), "random_like")
    if lead:
        init = Stacked(init, len(lead))
    specs = []
    shardings = []
    for i, (shape, dtype) in compress(enumerate(described), mask):
        specs.append(Spec(lead + shape, dtype, init))
        buffer = flat.buffers[layout.places[i].buffer]
        shardings.append(_sharding(buffer, i in layout.packed_shapes, len(lead)))
    # On Auto axes, the compiler gives all leaves that are drawn in one loop the same sharding, and
    # that would spread to the tree. So there each leaf is drawn apart.
    apart = any(map(on_auto_axes, flat.buffers))
    drawn = layout.unpacked().subset(mask)
    noise = draw_all(key, drawn.paths, specs, shardings, stream=_STREAM, apart=apart)
    new, _ = _job(layout, mask, len(lead))(flat, [bare(drawn, noise)], static=lead)
    return new


def _sharding(buffer: Array, is_shared: bool, lead: int) -> NamedSharding | None:
    """Where to draw a leaf of `buffer`, so that no device computes more than its own part."""
    sharding = explicit_sharding(explicit_spec(buffer), buffer) if tracing() else buffer.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    if is_shared:  # The split of a packed buffer says nothing about the axes of its leaves.
        return cast(NamedSharding, replicated(sharding))
    return cast(NamedSharding, with_leading(not_offloaded(sharding), lead))


@lru_cache(CACHE_SIZE)
def _job(layout: Layout, mask: Mask, ndim: int) -> UpdateJob:
    """Puts the noise and the other leaves into the tree's buffers, devices and memory."""
    noise = layout.unpacked().subset(mask)
    rest = layout.subset(complement(mask))

    def body(old: Buffers, sources: Columns, _: Scalars, lead: Shape) -> tuple[Buffers, None]:
        (drawn,) = sources
        others = [_not_drawn(x, lead) for x in regroup(rest, Source(layout, old))]
        new = regroup(layout, Source(noise, drawn), Source(rest, others))
        return tuple(map(follow_sharding, map(split_like, new, old), old)), None

    return UpdateJob("random_like", body, Cover(layout), [Cover(noise)], resplit=adding_axes(ndim))


def _not_drawn(x: Array, lead: Shape) -> Array:
    if is_floating(x.dtype):
        x = jnp.zeros_like(x)
    return jnp.broadcast_to(x, lead + x.shape).copy()
