"""To and from `Packed`."""

import math
from collections.abc import Hashable, Sequence
from typing import TypeVar, overload

import jax

from paramtree._base.arrays import ARRAYS, NUMBERS, ArrayType, PyTree
from paramtree._base.dtypes import is_key
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._exec.copying import copy_passed_on
from paramtree._exec.flat import AnyFlat
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers, Layout
from paramtree._layout.pairing import check_batch_ndim, check_leading
from paramtree._layout.selectors import Where, resolve
from paramtree._tree import flax
from paramtree._tree.flatten import flatten
from paramtree._tree.holder import Holder
from paramtree._tree.keys import nodes_by_path
from paramtree._tree.node import is_node
from paramtree._tree.optax_state import is_injected
from paramtree._tree.origins import origin_of
from paramtree._tree.params import Packed, Params, packed_of, params_of
from paramtree._tree.structure import structure_of
from paramtree.sharding._placement import Placement, check_placement, leading_split, place

T = TypeVar("T")


def pack(
    params: PyTree,
    *,
    by: "Where | Sequence[Where]" = (),
    max_size: int | None = 2**18,
    placement: Placement | None = None,
    batch_ndim: int = 0,
) -> Packed:
    """`params` in a few new flat buffers: one for each dtype, set of tags and `by` selector.

    Args:
        params: `Params`, or any tree, which is then read by path.
        by: Selectors that later calls will use. Work on whole buffers is the fastest.
        max_size: A leaf with more elements keeps a buffer of its own, in its own shape: packing it
            would save no time and cost a copy at every use. `None` is no limit.
        placement: Shard the result by this. Leaves that it splits keep their own buffers, unless
            it splits only the `batch_ndim` axes.
        batch_ndim: How many leading axes stay outside the buffers, as a population's must for
            `take`, `put` and `jax.vmap`. `max_size` then counts the elements of one member.

    Returns:
        A `Packed` with the same paths, values and tags. It remembers only the kind of tree that
            `params` was, for optax's masks: `to_tree(params)` is the way back.

    Raises:
        ArgumentTypeError: For a `TrainState`, a `MovingAverage` or a `Delayed`. Pack first, and
            build those from the result.
        StructureError: If the leaves differ in their first `batch_ndim` axes.

    Examples:
        >>> packed = pt.pack(pt.Params({"a": jnp.ones((2, 2)), "b": jnp.zeros(3)}))
        >>> [buffer.shape for buffer in jax.tree.leaves(packed)], packed["a"].shape
        ([(7,)], (2, 2))
    """
    if isinstance(params, Holder):
        raise ArgumentTypeError(
            f"pack takes parameters, not a {type(params).__name__}. Pack them first and build it "
            "from them; pt.copy(packed_state, source=state) then carries the values over."
        )
    if max_size is not None and max_size < 0:
        raise ArgumentError(
            f"pack: max_size must be 0 or more, or None for no limit, not {max_size}."
        )
    check_batch_ndim(batch_ndim, "pack")
    flat = flatten(Params(params) if _is_dict_of_arrays(params) else params).on_device()
    origin = origin_of(structure_of(params).without_settings())
    layout = Layout(flat.layout.paths, flat.layout.tags, (), origin)
    described = flat.describe()
    whole_shapes = [shape for shape, _ in described]
    if described:
        check_leading("pack", dict(zip(layout.paths, whole_shapes, strict=True)), batch_ndim)
    members = [ArrayType(shape[batch_ndim:], dtype) for shape, dtype in described]
    shapes = [shape for shape, _ in members]
    keys = _buffer_keys(layout, members, by, max_size)
    if placement is None:
        layout = layout.group_by(keys, shapes)
        return packed_of(layout, _regroup_anew(layout, flat))
    shardings = check_placement(placement, "pack")._of_paths(layout, whole_shapes)
    for i, sharding in enumerate(shardings):
        leading = leading_split(sharding, batch_ndim)
        keys[i] = None if keys[i] is None or leading is None else (keys[i], leading)
    layout = layout.group_by(keys, shapes)
    return place(packed_of(layout, regroup(layout, flat.source)), placement)


def _buffer_keys(
    layout: Layout,
    described: Sequence[ArrayType],
    by: "Where | Sequence[Where]",
    max_size: int | None,
) -> list[Hashable]:
    """A key for each leaf. Equal keys share a buffer, and a leaf with `None` stays alone."""
    wheres = by if isinstance(by, (tuple, list)) else [by]
    masks = [resolve(layout, where, "pack") for where in wheres]
    keys: list[Hashable] = []
    for (shape, dtype), tags, *selected in zip(described, layout.tags, *masks, strict=True):
        is_large = max_size is not None and math.prod(shape) > max_size
        keys.append(None if is_large or is_key(dtype) else (dtype, tags, *selected))
    return keys


def _is_dict_of_arrays(tree: PyTree) -> bool:
    """Whether `tree` is a dict in which every leaf is meant to be an array.

    `Params` then refuses a leaf that is none. A module inside a dict may hold functions, names or
    `None` in its attributes, and those are settings.
    """
    if not isinstance(tree, dict):
        return False
    for keys, x in jax.tree.leaves_with_path(tree, lambda x: x is None):
        is_array = isinstance(x, (*ARRAYS, *NUMBERS))
        if not is_array and any(isinstance(key, jax.tree_util.GetAttrKey) for key in keys):
            return False
    return True


@overload
def unpack(packed: Packed) -> Params: ...
@overload
def unpack(packed: T) -> T: ...
def unpack(packed: PyTree) -> PyTree:
    """A `Packed` as `Params`, in new buffers.

    In any other tree, such as a `TrainState`, every `Packed` is unpacked and the rest stays.
    """

    def unpack_node(node: PyTree) -> PyTree:
        if is_injected(node):  # A tunable rule keeps its values packed, whatever the parameters.
            return node._replace(inner_state=unpack(node.inner_state))
        if not isinstance(node, Packed):
            return node
        flat = flatten(node).on_device()
        layout = flat.layout.unpacked()
        return params_of(layout, _regroup_anew(layout, flat))

    flax.check_no_ties(flax.find_ties(nodes_by_path(packed, flax.is_variable)))
    return jax.tree.map(unpack_node, packed, is_leaf=lambda x: is_node(x) or is_injected(x))


def _regroup_anew(layout: Layout, flat: AnyFlat) -> Buffers:
    """The buffers of `layout`, none of which is shared with `flat`."""
    return copy_passed_on(regroup(layout, flat.source), flat.buffers)
