"""SGD, Adam, AdamW and RMSProp, plain or tunable, and a schedule for them."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from paramtree._base.arrays import PyTree, Scalar
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import DType, is_floating, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer
from paramtree._exec.regroup import regroup
from paramtree._tree.flatten import flatten
from paramtree._tree.optax_state import OptaxState
from paramtree._tree.params import packed_of
from paramtree.optim._adam import scale_by_adam
from paramtree.optim._masks import is_function, weight_decay_within
from paramtree.optim._transforms import TransformInfo, with_info


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: DType = None,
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

    def build(learning_rate: Scalar, momentum: Scalar) -> Any:
        if not lr_in_velocity or momentum is None:
            return optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype)
        velocity = optax.trace(momentum, nesterov, accumulator_dtype)
        return optax.chain(optax.scale_by_learning_rate(learning_rate), velocity)

    numbers = {"learning_rate": learning_rate, "momentum": momentum}
    return _optimizer("sgd", build, numbers, tunable=tunable)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DType = None,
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
    options = {"mu_dtype": mu_dtype, "nesterov": nesterov, "resettable": resettable}

    def build(learning_rate: Scalar, b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar) -> Any:
        direction = scale_by_adam(b1, b2, eps, eps_root, corrected=bias_correction, **options)
        return optax.chain(direction, optax.scale_by_learning_rate(learning_rate))

    numbers = {"learning_rate": learning_rate, "b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    return _optimizer("adam", build, numbers, tunable=tunable)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DType = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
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
    options = {"mu_dtype": mu_dtype, "nesterov": nesterov, "resettable": resettable}

    def build(
        learning_rate: Scalar,
        b1: Scalar,
        b2: Scalar,
        eps: Scalar,
        eps_root: Scalar,
        weight_decay: Scalar,
    ) -> Any:
        direction = scale_by_adam(b1, b2, eps, eps_root, corrected=True, **options)
        decay = weight_decay_within(weight_decay, mask)
        return optax.chain(direction, decay, optax.scale_by_learning_rate(learning_rate))

    numbers = {"learning_rate": learning_rate, "b1": b1, "b2": b2, "eps": eps, "eps_root": eps_root}
    numbers["weight_decay"] = weight_decay
    return _optimizer("adamw", build, numbers, tunable=tunable, elementwise=not is_function(mask))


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
    options = {"eps_in_sqrt": eps_in_sqrt, "centered": centered, "nesterov": nesterov}
    options["bias_correction"] = bias_correction

    def build(
        learning_rate: Scalar, decay: Scalar, eps: Scalar, initial_scale: Scalar, momentum: Scalar
    ) -> Any:
        return optax.rmsprop(learning_rate, decay, eps, initial_scale, momentum=momentum, **options)

    numbers = {"learning_rate": learning_rate, "decay": decay, "eps": eps}
    numbers |= {"initial_scale": initial_scale, "momentum": momentum}
    return _optimizer("rmsprop", build, numbers, tunable=tunable)


def _optimizer(
    what: str,
    build: Callable[..., Any],
    numbers: dict[str, Scalar],
    *,
    tunable: bool,
    elementwise: bool = True,
) -> optax.GradientTransformationExtraArgs:
    settings = {name: value for name, value in numbers.items() if value is not None}
    tx = _inject(build, numbers) if tunable else build(**numbers)
    check_numbers(what, numbers, jnp.float64)

    def init(params: PyTree) -> Any:
        for dtype in filter(is_floating, {jnp.result_type(x) for x in jax.tree.leaves(params)}):
            # Tunable values are float32 or wider, and so is what they are added to.
            check_numbers(what, numbers, jnp.finfo(widen(dtype) if tunable else dtype).dtype)
        return tx.init(params)

    checked = optax.GradientTransformationExtraArgs(init, tx.update)
    return with_info(checked, TransformInfo(elementwise, settings, tunable))


# `optax.inject_hyperparams`, with all the values in one buffer.


def _inject(build: Callable[..., Any], settings: Mapping[str, Any]) -> Any:
    """Wrap `build(**settings)`, so that it reads the settings from its state.

    JAX pays for each leaf on each call, and loose scalars would slow a small step by a third. For
    the same reason the state lacks the `count` that optax keeps there and never reads.
    """
    settings = {name: _as_float(name, value) for name, value in settings.items()}

    def with_dtype(dtype: DType) -> Any:
        return optax.inject_hyperparams(build, hyperparam_dtype=dtype)(**settings)

    def init(params: PyTree) -> Any:
        found = {jnp.result_type(x).name for x in jax.tree.leaves(params)}
        dtype = jnp.float64 if found & {"float64", "complex128"} else jnp.float32
        state = with_dtype(dtype).init(params)
        flat = flatten(jax.tree.map(lambda x: jnp.asarray(x, dtype), state.hyperparams))
        layout = flat.layout.group_by([0] * len(flat.buffers), [()] * len(flat.buffers))
        values = packed_of(layout, regroup(layout, flat.source))
        return state._replace(count=None, hyperparams=values)

    def update(grads: PyTree, state: OptaxState, params: PyTree = None, **extra: Any) -> Any:
        held = flatten(state.hyperparams)
        loose = state._replace(count=jnp.int32(0), hyperparams=dict(state.hyperparams.items()))
        updates, new = with_dtype(held.buffers[0].dtype).update(grads, loose, params, **extra)
        values = held.buffers
        if state.hyperparams_states:  # A schedule has written its value.
            dtypes = [x.dtype for x in values]
            values = regroup(held.layout, flatten(new.hyperparams).source, dtypes=dtypes)
        # Float32 values would widen 16-bit moments, which no `scan` accepts.
        inner = optax.tree.cast_like(new.inner_state, state.inner_state)
        return updates, new._replace(
            count=None, hyperparams=held.rebuild(values), inner_state=inner
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _as_float(name: str, value: Any) -> Any:
    """optax would keep an int as an int, and take a NumPy scalar for no number at all."""
    if value is None or callable(value):
        return value
    if np.shape(value):
        raise ArgumentError(
            f"With tunable=True, {name} is one number or a schedule, not {shorten(repr(value))}. "
            "To give each member of a population its own, call opt.tune on their stacked states."
        )
    return value if isinstance(value, jax.Array) else float(value)


# Schedules that optax lacks.


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> optax.Schedule:
    """A schedule of absolute `values`. At `step == boundary` the earlier value still holds.

    Examples:
        >>> schedule = pt.optim.piecewise_constant([2], [1.0, 0.5])
        >>> [float(schedule(step)) for step in range(4)]
        [1.0, 1.0, 1.0, 0.5]
    """
    if len(values) != len(boundaries) + 1 or any(a >= b for a, b in pairwise(boundaries)):
        raise ArgumentError(
            "piecewise_constant needs rising boundaries and one more value than boundaries, but "
            f"got {list(boundaries)} and {list(values)}."
        )
    return _PiecewiseConstant(boundaries, values)


class _PiecewiseConstant:
    def __init__(self, boundaries: Sequence[int], values: Sequence[float]) -> None:
        self._boundaries, self._values = np.asarray(boundaries).tolist(), list(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return piecewise_constant, (self._boundaries, self._values)

    def __call__(self, step: Any) -> jax.Array:
        levels = jnp.asarray(self._values, float)
        if not isinstance(step, jax.Array):  # On the host, a step may have any size.
            return levels[np.searchsorted(self._boundaries, step)]
        step = step.astype(int) if step.dtype == bool else step
        passed, edges = 0, self._boundaries
        if not is_floating(step.dtype):
            # A boundary that the step's dtype cannot hold is always passed, or never.
            info = jnp.iinfo(step.dtype)
            passed = sum(edge < info.min for edge in edges)
            edges = [math.floor(edge) for edge in edges if info.min <= edge < info.max]
        column = np.array(edges, widen(step.dtype)).reshape(-1, *[1] * step.ndim)
        return levels[passed + jnp.sum(step.astype(column.dtype)[None] > column, 0)]


# The values that an optimizer's numbers may take, in its constructor and in `Optimizer.tune`.


_DECAYS, _GUARDS = ("b1", "b2", "decay"), ("eps", "eps_root", "initial_scale")


def check_numbers(what: str, numbers: Mapping[str, Any], dtype: DType) -> None:
    """Raise for a value that gives NaN on a state in `dtype`. Schedules and tracers pass."""
    for name, value in numbers.items():
        is_known = value is not None and not callable(value) and not is_tracer(value)
        if is_known and (remedy := _remedy(name, to_numpy(value), jnp.dtype(dtype))):
            raise ArgumentError(f"{what}: {name}={shorten(value)} {remedy}")


def _remedy(name: str, given: Any, dtype: DType) -> str:
    with np.errstate(over="ignore"):
        held = given.real.astype(widen(dtype))
    if not np.isfinite(held).all():
        return f"is no finite {held.dtype}, and the next step would spread NaN."
    if name in _DECAYS and ((held < 0) | (held >= 1)).any():
        return f"must be at least 0 and below 1, as a {held.dtype}."
    if name in _GUARDS and (given < 0).any():
        return "must be 0 or more."
    if name in _GUARDS and ((given > 0) & (given < (tiny := float(jnp.finfo(dtype).tiny)))).any():
        return (
            f"is zero in {dtype}. Make it at least {tiny:.2g}, or keep the state in a wider dtype, "
            "as pt.Optimizer does for 16-bit parameters."
        )
    return ""
