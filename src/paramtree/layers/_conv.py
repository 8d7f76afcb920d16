"""Convolutions in one to three dimensions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from paramtree._base.arrays import Array
from paramtree._base.axes import unsplit
from paramtree._base.dtypes import DType
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer
from paramtree.layers._common import WEIGHTS, ZEROS, add_bias, input_of, misuse, variable

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]


def conv(
    s: Scope,
    x: ArrayLike,
    features: int,
    kernel_size: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    groups: int = 1,
    dilation: Sizes = 1,
    channels_first: bool = False,
    w_init: Initializer = WEIGHTS,
    b_init: Initializer = ZEROS,
    use_bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """A convolution (a cross-correlation), with `w` of shape `(*window, in / groups, features)`.

    Args:
        s: The scope of the variables.
        x: `(batch, *space, channels)`. With a tuple for `kernel_size`, it may have any number of
            batch axes, or none.
        features: The number of output channels.
        kernel_size: One size for all axes of space, or one for each. So are `strides` and
            `dilation`.
        strides: The step between windows.
        padding: `"SAME"`, `"VALID"`, a number of zeros, or for each axis a number or a pair.
        groups: Convolve this many slices of the channels apart.
        dilation: The step within a window.
        channels_first: `x` and the result are `(batch, channels, *space)`.
        w_init: The initializer of `w`.
        b_init: The initializer of `b`.
        use_bias: Whether there is a `b`.
        dtype: The dtype that the variables are created in. It does not cast `x`.

    Returns:
        An array `(batch, *space, features)`, in the dtype that JAX promotes `x` and the variables
            to. Under `"SAME"`, an axis of space of length `n` becomes `ceil(n / stride)`.
    """
    geometry = kernel_size, strides, padding, dilation
    layer = _Convolution(s, "conv", x, *geometry, channels_first=channels_first)
    w = layer.weights(features, groups, w_init, dtype)
    pads = layer.padding
    if isinstance(pads, str):
        pads = lax.padtype_to_pads(layer.space, layer.reach, layer.strides, pads)
    if any(n + sum(p) < k for n, p, k in zip(layer.space, pads, layer.reach, strict=True)):
        raise layer.misuse(
            f"a window of {layer.reach} does not fit into {layer.space}. Pad the input."
        )
    b = variable(s, "b", (features,), b_init, dtype) if use_bias else None
    return layer.apply(w, b, groups, layer.strides, pads, None)


def conv_transpose(
    s: Scope,
    x: ArrayLike,
    features: int,
    kernel_size: Sizes,
    *,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    channels_first: bool = False,
    w_init: Initializer = WEIGHTS,
    b_init: Initializer = ZEROS,
    use_bias: bool = True,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """The transpose of `conv`: position `i` adds `x[i] @ w[k]` at `i * stride + k * dilation`.

    `w` has the shape `(*window, in / groups, features)`, as in `conv`.

    Args:
        s: The scope of the variables.
        x: As for `conv`.
        features: The number of output channels.
        kernel_size: One size for all axes of space, or one for each. So are `strides`,
            `output_padding` and `dilation`.
        strides: The step in the result between two positions of `x`.
        padding: `"VALID"` keeps the whole result, and `"SAME"` makes it `strides` times as long as
            the input. A number, or for each axis a number or a pair, is cut from its ends.
        output_padding: Then lengthens the result by this much at the far end.
        groups: As for `conv`.
        dilation: As for `conv`.
        channels_first: As for `conv`.
        w_init: As for `conv`.
        b_init: As for `conv`.
        use_bias: As for `conv`.
        dtype: As for `conv`.

    Returns:
        An array `(batch, *space, features)`. Under `"VALID"`, an axis of space of length `n`
            becomes `(n - 1) * stride + (kernel_size - 1) * dilation + 1 + output_padding`.
    """
    geometry = kernel_size, strides, padding, dilation
    layer = _Convolution(s, "conv_transpose", x, *geometry, channels_first=channels_first)
    w = layer.weights(features, groups, w_init, dtype)
    cuts: Any = layer.padding
    if isinstance(cuts, str):
        overlaps = [
            k - step if cuts == "SAME" else 0
            for k, step in zip(layer.reach, layer.strides, strict=True)
        ]
        cuts = [(max(n, 0) // 2, n - max(n, 0) // 2) for n in overlaps]
    more = layer.per_axis("output_padding", output_padding, 0)
    pads = [
        (k - 1 - low, k - 1 - high + n)
        for k, (low, high), n in zip(layer.reach, cuts, more, strict=True)
    ]
    b = variable(s, "b", (features,), b_init, dtype) if use_bias else None
    return layer.apply(
        jnp.flip(w, range(layer.ndim)), b, groups, (1,) * layer.ndim, pads, layer.strides
    )


class _Convolution:
    """The checked geometry of one call."""

    def __init__(
        self,
        s: Scope,
        name: str,
        x: Array,
        window: Sizes,
        strides: Sizes,
        padding: Padding,
        dilation: Sizes,
        *,
        channels_first: bool,
    ) -> None:
        self.s, self.first, x = s, channels_first, input_of(s, name, x)
        self.misuse = partial(misuse, s, name)
        self.ndim = n = len(window) if isinstance(window, Sequence) else x.ndim - 2
        if not 1 <= n <= 3 or x.ndim <= n:
            raise self.misuse(
                f"x has shape {x.shape}, but needs a batch axis, 1 to 3 axes of space, and "
                "channels."
            )
        self.x = jnp.moveaxis(x, -n - 1, -1) if channels_first else x
        self.space = self.x.shape[-n - 1 : -1]
        self.window = self.per_axis("kernel_size", window, 1)
        self.strides = self.per_axis("strides", strides, 1)
        self.dilation = self.per_axis("dilation", dilation, 1)
        self.reach = tuple((k - 1) * d + 1 for k, d in zip(self.window, self.dilation, strict=True))
        self.padding: Any = padding.upper() if isinstance(padding, str) else padding
        if self.padding not in ("SAME", "VALID"):
            sides: Any = padding if isinstance(padding, Sequence) else [padding] * n
            self.padding = [tuple(p) if isinstance(p, Sequence) else (p, p) for p in sides]
            if len(sides) != n or any(len(p) != 2 for p in self.padding):
                raise self.misuse(
                    f"padding is 'SAME', 'VALID', an int, or {n} ints or pairs, not {padding!r}."
                )

    def per_axis(self, name: str, value: Sizes, least: int) -> tuple[int, ...]:
        sizes = tuple(value) if isinstance(value, Sequence) else (value,) * self.ndim
        if len(sizes) != self.ndim or not all(
            isinstance(v, (int, np.integer)) and v >= least for v in sizes
        ):
            raise self.misuse(
                f"{name} is an int of {least} or more, or {self.ndim} of them, not {value!r}."
            )
        return sizes

    def weights(self, features: int, groups: int, init: Initializer, dtype: DType) -> jax.Array:
        channels = self.x.shape[-1]
        if groups < 1 or channels % groups or features % groups:
            problem = (
                f"groups={groups} must divide both the {channels} channels of x and the {features} "
                "features."
            )
            raise self.misuse(problem)
        return variable(self.s, "w", (*self.window, channels // groups, features), init, dtype)

    def apply(
        self, w: Array, b: Array, groups: int, strides: Any, pads: Any, spread: Any
    ) -> jax.Array:
        n, dtype = self.ndim, jnp.result_type(self.x, w)
        batch, axes = self.x.shape[: -n - 1], "XYZ"[:n]
        x = self.x.reshape((math.prod(batch), *self.x.shape[-n - 1 :]))
        # On Explicit axes JAX convolves only where nothing but the batch is split.
        x, w = unsplit(x, n + 1), unsplit(w, w.ndim)
        orders = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
        y = lax.conv_general_dilated(
            x.astype(dtype), w.astype(dtype), strides, pads, spread, self.dilation, orders, groups
        )
        y = y.reshape(batch + y.shape[1:])
        y = y if b is None else add_bias(y, b)
        return jnp.moveaxis(y, -1, -n - 1) if self.first else y
