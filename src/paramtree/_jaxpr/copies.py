"""The operations that give an array's values again, in another dtype or place."""

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from paramtree._base.arrays import Array
from paramtree._base.axes import mesh_of
from paramtree._base.dtypes import DType, is_complex, is_floating
from paramtree._jaxpr.walk import type_of_atom

COPIES = (
    "convert_element_type",
    "copy",
    "device_put",
    "mesh_cast",
    "name",  # From `checkpoint_name`.
    "reshard",
    "sharding_constraint",
)


def keeps_values(eqn: JaxprEqn) -> bool:
    """Whether one of `COPIES` changes values by no more than rounding, and leaves no mesh."""
    if "new_dtype" in eqn.params:
        (operand,) = eqn.invars
        return all(map(_is_real_float, [type_of_atom(operand).dtype, eqn.params["new_dtype"]]))
    return not any(map(_is_one_device, eqn.params.get("devices", ())))


def follow_mesh(x: Array, old: Array, new: Array) -> Array:
    """Take `x` along if a copy from `old` to `new` changes the mesh, as `auto_axes` does."""
    mesh = mesh_of(new)
    if mesh.axis_types == mesh_of(old).axis_types:
        return x
    whole: Array = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
    return whole


def _is_real_float(dtype: DType) -> bool:
    return is_floating(dtype) and not is_complex(dtype) and dtype.itemsize >= 2


def _is_one_device(target: object) -> bool:
    if isinstance(target, Sharding):
        return not isinstance(target, NamedSharding)
    return hasattr(target, "platform")
