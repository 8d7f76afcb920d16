"""The operations that give an array's values again, in another dtype or place."""

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import Sharding

from paramtree._base.arrays import Array, device_put
from paramtree._base.axes import onto_mesh
from paramtree._base.dtypes import DType, is_complex, is_floating
from paramtree._base.shardings import replicated
from paramtree._jaxpr.walk import type_of_atom

COPIES = (
    "convert_element_type",
    "copy",
    "device_put",
    "name",  # From `checkpoint_name`.
    "pvary",
    "reduced_vary_cast",
    "reshard",
    "sharding_constraint",
)


def keeps_values(eqn: JaxprEqn) -> bool:
    """Whether one of `COPIES` changes values by no more than rounding."""
    if "new_dtype" not in eqn.params:
        return True
    (operand,) = eqn.invars
    return all(map(_is_real_float, [type_of_atom(operand).dtype, eqn.params["new_dtype"]]))


def _is_real_float(dtype: DType) -> bool:
    return is_floating(dtype) and not is_complex(dtype) and dtype.itemsize >= 2


def follow(eqn: JaxprEqn, position: int, x: Array) -> Array:
    """Take `x`, whole, to the devices or the mesh that one of `COPIES` takes an operand to."""
    target = eqn.params["devices"][position] if "devices" in eqn.params else None
    if isinstance(target, Sharding):
        return device_put(x, replicated(target))
    if isinstance(target, jax.Device):
        return device_put(x, target)
    old = type_of_atom(eqn.invars[position]).sharding.mesh
    new = type_of_atom(eqn.outvars[position]).sharding.mesh
    return x if new.axis_types == old.axis_types else onto_mesh(x, new)
