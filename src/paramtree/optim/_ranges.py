"""The values that a hyperparameter may take, in a constructor and in `Optimizer.tune`."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import HostArray
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import DType, is_floating, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer
from paramtree.optim._transforms import Hyperparameter

_DECAYS = ("b1", "b2", "decay")
_GUARDS = ("eps", "eps_root", "initial_scale")  # These keep a division finite.


def check_ranges(
    what: str, hyperparams: Mapping[str, Hyperparameter | HostArray | None], dtype: DType
) -> None:
    """Raise for a value that gives NaN on a state in `dtype`. Schedules and tracers pass."""
    for name, value in hyperparams.items():
        if value is None or callable(value) or is_tracer(value):
            continue
        if remedy := _remedy(name, to_numpy(value), dtype):
            raise ArgumentError(f"{what}: {name}={shorten(value)} {remedy}")


def _remedy(name: str, given: HostArray, dtype: DType) -> str:
    with np.errstate(over="ignore"):
        held = given.real.astype(widen(dtype))
    if not np.isfinite(held).all():
        return f"is no finite {held.dtype}, and the next step would spread NaN."
    if name in _DECAYS and ((held < 0) | (held >= 1)).any():
        return f"must be at least 0 and below 1, as a {held.dtype}."
    if name in _GUARDS and (given < 0).any():
        return "must be 0 or more."
    tiny = float(jnp.finfo(dtype).tiny) if is_floating(dtype) else 0.0
    if name in _GUARDS and ((given > 0) & (given < tiny)).any():
        return (
            f"is zero in {dtype}. Make it at least {tiny:.2g}, or keep the state in a wider dtype, "
            "as pt.Optimizer does for 16-bit parameters."
        )
    return ""
