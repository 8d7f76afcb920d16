"""Pure initializers: functions `(key, shape, dtype) -> array` that compare by value.

Variables with equal initializers, shapes and dtypes share one compiled program. Floats of 16 bits
or fewer are drawn in float32 and then rounded.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers as nn
from jax.typing import ArrayLike, DTypeLike

from paramtree._base.arrays import Array, Scalar, Shape, shape_of, to_host
from paramtree._base.dtypes import DType, canonical, is_complex, is_floating, widen
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import shorten
from paramtree._base.tracing import is_tracer
from paramtree._tree.spec import Initializer, as_shape

__all__ = [
    "Initializer",
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "identity",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "zeros",
]

_Axes = int | Sequence[int]
_Mode = Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]
_Distribution = Literal["truncated_normal", "normal", "uniform"]


@dataclass(frozen=True, repr=False)
class _Initializer:
    """`draw(key, shape, dtype, *args)`. Pickles hold the names of this class and of each `draw`."""

    draw: Callable[..., Array]
    identity: tuple[
        Hashable, ...
    ]  # It stands for `args` in comparisons, since arrays have no hash.
    args: tuple[object, ...] = field(compare=False)

    def __call__(
        self, key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        dtype = canonical(dtype)
        if self.draw not in (_constant, _uniform, _identity) and not is_floating(dtype):
            raise ArgumentTypeError(
                f"{self!r} draws floats, not {dtype}. For integers use uniform(low, high), and for "
                "bools a constant."
            )
        return self.draw(key, as_shape(shape, repr(self)), dtype, *self.args).astype(dtype)

    def __repr__(self) -> str:
        name = self.draw.__name__.removeprefix("_")
        return f"{name}({', '.join(map(_show, self.args))})"


def _show(value: object) -> str:
    return f"array{list(shape_of(value))}" if shape_of(value) else repr(value)


def _make(draw: Callable[..., Array], *args: object) -> Initializer:
    copies = tuple(map(_copy, args))
    return _Initializer(draw, tuple(map(_identify, copies)), copies)


def _copy(value: object) -> object:
    """An argument in a form that is on no device, and that the caller cannot change later."""
    if isinstance(value, (jax.Array, np.ndarray, np.generic)) and not is_tracer(value):
        return np.array(value) if value.ndim else value.item()
    return tuple(value) if isinstance(value, list) else value


def _identify(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if is_tracer(value):
        return id(value)
    return repr(value)  # The text tells 1 from 1.0, and 0.0 from -0.0.


def zeros() -> Initializer:
    """All zeros."""
    return constant(0)


def ones() -> Initializer:
    """All ones."""
    return constant(1)


def constant(scalar_or_array: ArrayLike | Sequence[object]) -> Initializer:
    """One value everywhere, or an array of exactly the variable's shape."""
    value = scalar_or_array
    return _make(_constant, value if isinstance(value, jax.Array) else np.asarray(value))


def uniform(minval: float = 0.0, maxval: float = 1.0) -> Initializer:
    """Uniform from `minval` up to, and without, `maxval`. It draws integers too."""
    is_traced = is_tracer(minval) or is_tracer(maxval)
    if not is_traced and not minval < maxval:
        raise ArgumentError(f"uniform: minval must be below maxval, but got {minval} and {maxval}.")
    return _make(_uniform, minval, maxval)


def normal(stddev: float = 0.01, mean: float = 0.0) -> Initializer:
    """A normal distribution."""
    return _make(_normal, stddev, mean)


def truncated_normal(
    stddev: float = 0.01, mean: float = 0.0, *, lower: float = -2.0, upper: float = 2.0
) -> Initializer:
    """A normal distribution, cut at `lower` and `upper` times `stddev` from the mean.

    Args:
        stddev: That of the distribution before the cut, as in JAX. With the default cuts, the
            values have about 0.88 times this.
        mean: Added after the cut.
        lower: The lower cut, in units of `stddev`.
        upper: The upper cut, in the same units.

    Returns:
        An initializer for floating variables of any shape.
    """
    return _make(_truncated_normal, stddev, mean, lower, upper)


def variance_scaling(
    scale: float = 1.0,
    mode: Literal["fan_in", "fan_out", "fan_avg", "fan_geo_avg"] = "fan_in",
    distribution: Literal["truncated_normal", "normal", "uniform"] = "truncated_normal",
    in_axis: _Axes = -2,
    out_axis: _Axes = -1,
) -> Initializer:
    """A distribution with mean 0 and variance `scale / fan`.

    `fan_in` and `fan_out` are the sizes of `in_axis` and of `out_axis`, each times the sizes of all
    the remaining axes, such as a convolution's window.

    Args:
        scale: 1 for LeCun's and Glorot's, and 2 for He's.
        mode: Which is the fan: one of the two, or their arithmetic or geometric mean.
        distribution: A truncated normal is cut at two standard deviations, and widened so that the
            variance holds after the cut.
        in_axis: The axis or axes of the inputs. For output-first kernels (OIHW), pass 1.
        out_axis: The axis or axes of the outputs. For those kernels, pass 0.

    Returns:
        An initializer for floating variables of two or more axes.
    """
    _check_choice(mode, get_args(_Mode))
    _check_choice(distribution, get_args(_Distribution))
    return _make(_variance_scaling, scale, mode, distribution, in_axis, out_axis)


def glorot_uniform(in_axis: _Axes = -2, out_axis: _Axes = -1) -> Initializer:
    """Uniform, with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling(1.0, "fan_avg", "uniform", in_axis, out_axis)


def glorot_normal(in_axis: _Axes = -2, out_axis: _Axes = -1) -> Initializer:
    """Truncated normal, with variance `2 / (fan_in + fan_out)`."""
    return variance_scaling(1.0, "fan_avg", "truncated_normal", in_axis, out_axis)


def he_uniform(in_axis: _Axes = -2, out_axis: _Axes = -1) -> Initializer:
    """Uniform, with variance `2 / fan_in`."""
    return variance_scaling(2.0, "fan_in", "uniform", in_axis, out_axis)


def he_normal(in_axis: _Axes = -2, out_axis: _Axes = -1) -> Initializer:
    """Truncated normal, with variance `2 / fan_in`."""
    return variance_scaling(2.0, "fan_in", "truncated_normal", in_axis, out_axis)


def lecun_uniform(in_axis: _Axes = -2, out_axis: _Axes = -1) -> Initializer:
    """Uniform, with variance `1 / fan_in`."""
    return variance_scaling(1.0, "fan_in", "uniform", in_axis, out_axis)


def lecun_normal(in_axis: _Axes = -2, out_axis: _Axes = -1) -> Initializer:
    """Truncated normal, with variance `1 / fan_in`."""
    return variance_scaling(1.0, "fan_in", "truncated_normal", in_axis, out_axis)


def orthogonal(scale: float = 1.0, column_axis: int = -1) -> Initializer:
    """A random orthogonal matrix times `scale`. The axes besides `column_axis` form its rows."""
    return _make(_orthogonal, scale, column_axis)


def identity(scale: float = 1.0) -> Initializer:
    """`scale` on the diagonal of the last two axes, and zero elsewhere."""
    return _make(_identity, scale)


def _check_choice(given: str, allowed: Sequence[str]) -> None:
    if given not in allowed:
        raise ArgumentError(f"variance_scaling: {given!r} is none of {', '.join(allowed)}.")


def _check_fits(dtype: DType, value: ArrayLike) -> None:
    """Raise unless `dtype` holds `value`: rounded if it is floating, and otherwise exactly."""
    if is_floating(dtype):
        fits = is_complex(dtype) or not jnp.iscomplexobj(value)
        if fits and not is_tracer(value):
            # `to_host` raises for an overflow. It would also refuse an int of more than 64 bits.
            to_host("the initial value", float(value) if type(value) is int else value, dtype)
    elif is_tracer(value):
        fits = True
    else:
        with np.errstate(invalid="ignore"):
            fits = np.array_equal(np.asarray(value).astype(dtype), value)
    if not fits:
        raise ArgumentTypeError(
            f"{dtype} cannot hold {shorten(value)}. Change the value or the dtype. Dtypes of "
            "64 bits need jax_enable_x64."
        )


def _check_matrix(name: str, shape: Shape) -> None:
    if len(shape) < 2:
        raise StructureError(
            f"{name} needs a shape of two or more axes, not {shape}. For a vector use normal or "
            "zeros."
        )


def _constant(key: Array, shape: Shape, dtype: DType, value: ArrayLike) -> Array:
    if np.shape(value) not in ((), shape):
        raise StructureError(
            f"constant: the array has shape {np.shape(value)}, and the variable {shape}. "
            "Pass a scalar, or reshape or broadcast the array."
        )
    _check_fits(dtype, value)
    return jnp.broadcast_to(jnp.asarray(value, dtype), shape)


def _uniform(key: Array, shape: Shape, dtype: DType, minval: Scalar, maxval: Scalar) -> Array:
    if jnp.issubdtype(dtype, jnp.integer):
        _check_fits(dtype, minval)
        _check_fits(dtype, maxval - 1)
        return _integers(key, shape, dtype, int(minval), int(maxval))
    x = jax.random.uniform(key, shape, widen(dtype), minval, maxval).astype(dtype)
    # Rounding can reach the excluded maximum.
    return jnp.where(x < jnp.asarray(maxval, dtype), x, jnp.asarray(minval, dtype))


def _integers(key: Array, shape: Shape, dtype: DType, low: int, high: int) -> Array:
    if high <= jnp.iinfo(canonical(int)).max:
        return jax.random.randint(key, shape, low, high, dtype)
    # `randint` would have to hold `high` in a signed integer, where it does not fit. So the
    # distance from `low` is drawn without a sign, and added with wraparound.
    bits = jnp.iinfo(dtype).bits
    unsigned = np.dtype(f"uint{bits}")
    if high - low == 2**bits:
        steps = jax.random.bits(key, shape, unsigned)
    else:
        zero, span = np.array([0, high - low], unsigned)
        steps = jax.random.randint(key, shape, zero, span, unsigned)
    return (steps + np.array(low % 2**bits, unsigned)).view(dtype)


def _normal(key: Array, shape: Shape, dtype: DType, stddev: Scalar, mean: Scalar) -> Array:
    return nn.normal(stddev)(key, shape, widen(dtype)) + mean


def _truncated_normal(
    key: Array,
    shape: Shape,
    dtype: DType,
    stddev: Scalar,
    mean: Scalar,
    lower: Scalar,
    upper: Scalar,
) -> Array:
    return nn.truncated_normal(stddev, lower=lower, upper=upper)(key, shape, widen(dtype)) + mean


def _variance_scaling(
    key: Array,
    shape: Shape,
    dtype: DType,
    scale: Scalar,
    mode: _Mode,
    distribution: _Distribution,
    in_axis: _Axes,
    out_axis: _Axes,
) -> Array:
    _check_matrix("variance_scaling", shape)
    if 0 in shape:  # JAX would divide by a fan of 0.
        return jnp.zeros(shape)
    draw = nn.variance_scaling(scale, mode, distribution, in_axis, out_axis)
    return draw(key, shape, widen(dtype))


def _orthogonal(key: Array, shape: Shape, dtype: DType, scale: Scalar, column_axis: int) -> Array:
    _check_matrix("orthogonal", shape)
    if 0 in shape:
        return jnp.zeros(shape)
    return nn.orthogonal(scale, column_axis)(key, shape, widen(dtype))


def _identity(key: Array, shape: Shape, dtype: DType, scale: Scalar) -> Array:
    _check_matrix("identity", shape)
    _check_fits(dtype, scale)
    rows, columns = shape[-2:]
    return jnp.broadcast_to(jnp.eye(rows, columns, dtype=dtype) * jnp.asarray(scale, dtype), shape)
