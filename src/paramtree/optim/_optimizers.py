"""SGD, Adam, AdamW and RMSProp, plain or tunable."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from paramtree._base.arrays import PyTree, Scalar
from paramtree._base.dtypes import is_floating, widen
from paramtree._tree.optax_state import OptaxState
from paramtree.optim._adam import scale_by_adam
from paramtree.optim._masks import is_function, weight_decay_within
from paramtree.optim._ranges import check_ranges
from paramtree.optim._transforms import Hyperparameter, Transform, TransformInfo, with_info
from paramtree.optim._tunable import inject


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    lr_in_velocity: bool = False,
    tunable: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.sgd`: `v = momentum * v + g`, and a step of `-learning_rate * v`.

    Args:
        learning_rate: A number, or a function of the steps so far.
        momentum: With `None`, the step is `-learning_rate * g` and there is no `v`.
        nesterov: Step along `g + momentum * v`.
        accumulator_dtype: The dtype of `v`.
        lr_in_velocity: Use `v = momentum * v - learning_rate * g` and a step of `v`, as OneFlow
            does. The two forms differ once the rate changes.
        tunable: Keep the numbers in the state, where `Optimizer.tune` changes them.

    Returns:
        An optax transformation, which `Optimizer` runs on whole buffers.
    """

    def build(learning_rate: Scalar, momentum: Scalar | None) -> optax.GradientTransformation:
        if not lr_in_velocity or momentum is None:
            return optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype)
        velocity = optax.trace(momentum, nesterov, accumulator_dtype)
        return optax.chain(optax.scale_by_learning_rate(learning_rate), velocity)

    hyperparams = {"learning_rate": learning_rate, "momentum": momentum}
    return _optimizer("sgd", build, hyperparams, tunable=tunable)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    bias_correction: bool = True,
    resettable: bool = False,
    tunable: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam`: a step of `-learning_rate * m / (sqrt(v + eps_root) + eps)`.

    After `t` steps, `m = mu / (1 - b1**t)` and `v = nu / (1 - b2**t)`.

    Args:
        learning_rate: A number, or a function of the steps so far.
        b1: The decay of `mu`, the moving average of the gradient.
        b2: The decay of `nu`, that of its square.
        eps: Added outside the root.
        eps_root: Added inside it, which a derivative through the step needs.
        mu_dtype: The dtype of `mu`.
        nesterov: Look ahead with the momentum, as NAdam does.
        bias_correction: With `False`, `m` is `mu` and `v` is `nu`.
        resettable: Keep a `t` for each element, in the int32 field `age`. Any leaf or element can
            then be reset, added or unfrozen exactly. It takes memory and time.
        tunable: Keep the numbers in the state, where `Optimizer.tune` changes them.

    Returns:
        An optax transformation, which `Optimizer` runs on whole buffers.
    """
    scale = partial(scale_by_adam, mu_dtype=mu_dtype, nesterov=nesterov, resettable=resettable)

    def build(
        learning_rate: Scalar, b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar
    ) -> optax.GradientTransformation:
        direction = scale(b1, b2, eps, eps_root, corrected=bias_correction)
        return optax.chain(direction, optax.scale_by_learning_rate(learning_rate))

    hyperparams = {
        "learning_rate": learning_rate,
        "b1": b1,
        "b2": b2,
        "eps": eps,
        "eps_root": eps_root,
    }
    return _optimizer("adam", build, hyperparams, tunable=tunable)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PyTree = None,
    *,
    nesterov: bool = False,
    resettable: bool = False,
    tunable: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`: the step of `adam`, less `learning_rate * weight_decay * parameter`.

    Args:
        learning_rate: A number, or a function of the steps so far.
        b1: As for `adam`.
        b2: As for `adam`.
        eps: As for `adam`.
        eps_root: As for `adam`.
        mu_dtype: As for `adam`.
        weight_decay: A number, or a function of the steps so far.
        mask: The leaves to decay: a selector such as `pt.tagged("regularizable")`, or a tree of
            bools, which is paired by path. A bare function is optax's kind, from the tree to its
            mask, and runs leaf by leaf. Wrap a function of the path in `pt.match`.
        nesterov: As for `adam`.
        resettable: As for `adam`.
        tunable: Keep the numbers in the state, where `Optimizer.tune` changes them.

    Returns:
        An optax transformation, which `Optimizer` runs on whole buffers unless `mask` is a
            bare function.
    """
    scale = partial(scale_by_adam, mu_dtype=mu_dtype, nesterov=nesterov, resettable=resettable)

    def build(
        learning_rate: Scalar,
        b1: Scalar,
        b2: Scalar,
        eps: Scalar,
        eps_root: Scalar,
        weight_decay: Scalar,
    ) -> optax.GradientTransformation:
        direction = scale(b1, b2, eps, eps_root, corrected=True)
        decay = weight_decay_within(weight_decay, mask)
        return optax.chain(direction, decay, optax.scale_by_learning_rate(learning_rate))

    hyperparams = {
        "learning_rate": learning_rate,
        "b1": b1,
        "b2": b2,
        "eps": eps,
        "eps_root": eps_root,
        "weight_decay": weight_decay,
    }
    function = mask if is_function(mask) else None
    return _optimizer("adamw", build, hyperparams, tunable=tunable, mask=function)


def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    tunable: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.rmsprop`: a step of `-learning_rate * g / sqrt(nu + eps)`.

    Args:
        learning_rate: A number, or a function of the steps so far.
        decay: That of `nu`, the moving average of the squared gradient.
        eps: Keeps the step finite.
        initial_scale: The first value of `nu`. A reset uses this one, and not a tuned one.
        eps_in_sqrt: With `False`, divide by `sqrt(nu) + eps`, as PyTorch does.
        centered: Subtract the square of the gradient's moving average from `nu`.
        momentum: Step along `v = momentum * v + step`, a velocity that includes the rate.
        nesterov: Step along `step + momentum * v`.
        bias_correction: Divide the averages by `1 - decay**t` after `t` steps.
        tunable: Keep the numbers in the state, where `Optimizer.tune` changes them.

    Returns:
        An optax transformation, which `Optimizer` runs on whole buffers.
    """
    options = {
        "eps_in_sqrt": eps_in_sqrt,
        "centered": centered,
        "nesterov": nesterov,
        "bias_correction": bias_correction,
    }

    def build(
        learning_rate: Scalar, decay: Scalar, eps: Scalar, initial_scale: Scalar, momentum: Scalar
    ) -> optax.GradientTransformation:
        return optax.rmsprop(learning_rate, decay, eps, initial_scale, momentum=momentum, **options)

    hyperparams = {
        "learning_rate": learning_rate,
        "decay": decay,
        "eps": eps,
        "initial_scale": initial_scale,
        "momentum": momentum,
    }
    return _optimizer("rmsprop", build, hyperparams, tunable=tunable)


def _optimizer(
    what: str,
    build: Callable[..., Transform],
    hyperparams: Mapping[str, Hyperparameter | None],
    *,
    tunable: bool,
    mask: Callable[[PyTree], PyTree] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`build(**hyperparams)`, with what an `Optimizer` may know of it."""
    given = {name: value for name, value in hyperparams.items() if value is not None}
    tx = inject(build, hyperparams) if tunable else build(**hyperparams)
    check_ranges(what, hyperparams, jnp.dtype(jnp.float64))

    def init(params: PyTree) -> OptaxState:
        for dtype in filter(is_floating, {jnp.result_type(x) for x in jax.tree.leaves(params)}):
            # Tunable values are float32 or wider, and so is what they are added to.
            check_ranges(what, hyperparams, jnp.finfo(widen(dtype) if tunable else dtype).dtype)
        return tx.init(params)

    checked = optax.GradientTransformationExtraArgs(init, tx.update)
    info = TransformInfo(elementwise=mask is None, hyperparams=given, tunable=tunable, mask=mask)
    return with_info(checked, info)
