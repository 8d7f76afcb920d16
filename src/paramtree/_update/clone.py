"""`clone`: a tree in new buffers."""

from typing import TypeVar

from jax.typing import DTypeLike

from paramtree._base.dtypes import DType, after_cast, floating_dtype
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._exec.copying import copy_buffers
from paramtree._exec.flat import AnyFlat
from paramtree._exec.overflow import check_casts
from paramtree._layout.selectors import Where, resolve
from paramtree._layout.tags import STATE
from paramtree._tree.flatten import flatten

T = TypeVar("T")


def clone(tree: T, *, dtype: DTypeLike | None = None, where: "Where | None" = None) -> T:
    """`tree` in new buffers, on the same devices.

    Args:
        tree: Any pytree.
        dtype: Cast the floating leaves to this. Complex leaves change only for a complex dtype.
        where: The leaves to cast. By default all, except that `state` is never narrowed: a running
            mean in 16 bits is too coarse.

    Returns:
        A tree in the type of `tree`, which shares no buffer with it.

    Raises:
        ArgumentError: If a value is too large for `dtype`. Inside `jit` it becomes infinite.

    Examples:
        >>> half = pt.clone({"w": 1.0, "running_mean": 0.0}, dtype=jnp.bfloat16)
        >>> half["w"].dtype.name, half["running_mean"].dtype.name
        ('bfloat16', 'float32')
    """
    flat = flatten(tree).on_device()
    if dtype is None:
        if where is not None:
            raise ArgumentError("clone: where= selects the leaves to cast. Pass dtype= too.")
        return flat.rebuild(copy_buffers(flat.buffers))
    dtypes = _cast_dtypes(flat, floating_dtype(dtype, "clone"), where)
    check_casts("clone", flat, dtypes)
    return flat.rebuild(copy_buffers(flat.buffers, dtypes))


def _cast_dtypes(flat: AnyFlat, new: DType, where: "Where | None") -> list[DType]:
    """The new dtype of each buffer."""
    layout = flat.layout
    mask = resolve(layout, where, "clone")
    dtypes = []
    for name, group, x in zip(layout.buffer_names, layout.groups, flat.buffers, strict=True):
        is_state = STATE in layout.tags[group[0]]  # All members of a buffer have the same tags.
        narrow = where is not None or not is_state
        chosen = {after_cast(x.dtype, new, narrow=narrow) if mask[i] else x.dtype for i in group}
        if len(chosen) > 1:
            raise ArgumentError(
                f"clone: where= selects part of the buffer of '{shorten(name)}', which has one "
                "dtype. Pack with by= that selector, or cast before packing."
            )
        dtypes.append(chosen.pop())
    return dtypes
