"""One sharding for a value, and another for its gradient."""

from functools import partial
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

from paramtree._base.arrays import Array
from paramtree._base.axes import constrain, explicit_axes
from paramtree._base.errors import PlacementError
from paramtree._tree.flatten import flatten
from paramtree.sharding._placement import Placement, check_placement
from paramtree.sharding._rules import Rule

T = TypeVar("T")


def parallel_cast(
    x: T,
    placement: Placement,
    distribute: Rule | PartitionSpec | None = None,
    gradient_distribute: Rule | PartitionSpec | None = None,
) -> T:
    """The identity, with one sharding forward and another for the gradient.

    Args:
        x: An array or a tree.
        placement: Gives the mesh. Its rules are not used.
        distribute: The sharding of the result. `None` leaves it as it is.
        gradient_distribute: The sharding of the gradient with respect to `x`. It needs Auto mesh
            axes and rules out `jvp`. Without it this is a plain constraint.

    Returns:
        `x` in its own type, with the same values.

    Raises:
        PlacementError: For `gradient_distribute` on a mesh with Explicit axes.
    """
    mesh, flat = check_placement(placement, "parallel_cast").mesh, flatten(x).on_device()
    if gradient_distribute is not None and explicit_axes(mesh):
        raise PlacementError(
            f"parallel_cast: gradient_distribute needs Auto mesh axes, but "
            f"{sorted(explicit_axes(mesh))} are Explicit, where a gradient has the sharding "
            "of its value. Leave it out, or make the mesh with jax.sharding.Mesh."
        )
    buffers = flat.buffers
    for rule, lay_out in ((gradient_distribute, _on_gradient), (distribute, constrain)):
        if rule is not None and buffers:
            buffers = tuple(map(lay_out, buffers, Placement(mesh, {"**": rule})._of_buffers(flat)))
    return flat.rebuild(buffers)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _on_gradient(x: Array, sharding: Any) -> Array:
    return x


_on_gradient.defvjp(
    lambda x, sharding: (x, None),
    lambda sharding, _, gradient: (constrain(gradient, sharding),),
)
