"""The values that an optimizer's numbers may take, in its constructor and in `Optimizer.tune`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import DType, widen
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer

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
