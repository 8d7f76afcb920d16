"""Stage 2: the gradient is paired with the parameters, widened, unscaled and measured."""

import jax.numpy as jnp

from paramtree._base.axes import split_like
from paramtree._base.dtypes import widen
from paramtree._base.norms import clipping_factors
from paramtree._exec.regroup import Source, regroup
from paramtree._layout.layout import Buffers
from paramtree._layout.pairing import check_pair, types_by_path
from paramtree._train.rules import ResolvedRules
from paramtree._train.step.loss_scale import unscale
from paramtree._train.step.skipping import finite_in_derivatives
from paramtree._train.step.values import Prepared, Reduced


def prepare_gradient(resolved: ResolvedRules, params: Buffers, reduced: Reduced) -> Prepared:
    """Bring the gradient into the buffers and shardings of the trained `params`."""
    arguments = resolved.arguments
    check_gradient(
        Source(resolved.trained, params),
        reduced.gradient,
        "grads",
        "A gradient has its parameter's shape. For a batch of them, use jax.vmap.",
    )
    gradient = regroup(resolved.trained, reduced.gradient, dtypes=[widen(x.dtype) for x in params])
    gradient = tuple(map(split_like, gradient, params))
    if reduced.loss_scale is not None:
        gradient = tuple(unscale(g, reduced.loss_scale) for g in gradient)
    if reduced.needs_conjugate:
        gradient = tuple(map(jnp.conj, gradient))
    if arguments.clip_norm is None:
        return Prepared(gradient, [])
    measured = tuple(map(finite_in_derivatives, gradient)) if arguments.may_drop else gradient
    return Prepared(gradient, clipping_factors(measured, arguments.clip_norm))


def check_gradient(params: Source, gradient: Source, name: str, unfit_remedy: str = "") -> None:
    """Raise unless `gradient`, which errors call `name`, has a partner for each of `params`."""
    check_pair(
        "Optimizer",
        ("params", types_by_path(*params)),
        (name, types_by_path(*gradient)),
        "Every trained leaf needs a gradient, at its path from the root of the parameters. To "
        "train fewer, pass where= to the Optimizer.",
        unfit_remedy=unfit_remedy,
        allow_extra=True,
    )
