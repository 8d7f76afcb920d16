"""One sharding for a value, and another for its gradient."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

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
    mesh = check_placement(placement, "parallel_cast").mesh
    flat = flatten(x).on_device()
    explicit = sorted(explicit_axes(mesh), key=str)
    if gradient_distribute is not None and explicit:
        raise PlacementError(
            f"parallel_cast: gradient_distribute needs Auto mesh axes, but "
            f"{explicit} are Explicit, where a gradient has the sharding "
            "of its value. Leave it out, or make the mesh with jax.sharding.Mesh."
        )

    def shardings_under(rule: Rule | PartitionSpec) -> Sequence[NamedSharding]:
        return Placement(mesh, {"**": rule})._of_buffers(flat)

    buffers = flat.buffers
    if buffers and gradient_distribute is not None:
        buffers = tuple(map(_constrain_gradient, buffers, shardings_under(gradient_distribute)))
    if buffers and distribute is not None:
        buffers = tuple(map(constrain, buffers, shardings_under(distribute)))
    return flat.rebuild(buffers)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _constrain_gradient(x: Array, sharding: NamedSharding) -> Array:
    """The identity, whose gradient is put into `sharding`."""
    return x


def _forward(x: Array, sharding: NamedSharding) -> tuple[Array, None]:
    return x, None


def _backward(sharding: NamedSharding, residual: None, gradient: Array) -> tuple[Array]:
    return (constrain(gradient, sharding),)


_constrain_gradient.defvjp(_forward, _backward)
