"""Convolutions in one to three dimensions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from paramtree._base.arrays import Array
from paramtree._base.axes import unsplit
from paramtree._model.scope import Scope
from paramtree._tree.spec import Initializer
from paramtree.layers._common import WEIGHTS, ZEROS, add_bias, input_of, misuse, variable

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]
_Pads = Sequence[tuple[int, int]]  # For each axis of space, an amount at its start and at its end.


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
    layer = _Convolution(
        s, "conv", x, kernel_size, strides, padding, dilation, channels_first=channels_first
    )
    w = layer.weights(features, groups, w_init, dtype)
    pads = layer.padding
    if isinstance(pads, str):
        pads = lax.padtype_to_pads(layer.space, layer.reach, layer.strides, pads)
    for size, (before, after), reach in zip(layer.space, pads, layer.reach, strict=True):
        if before + size + after < reach:
            raise layer.misuse(
                f"a window of {layer.reach} does not fit into {layer.space}. Pad the input."
            )
    b = variable(s, "b", (features,), b_init, dtype) if use_bias else None
    return layer.apply(w, b, groups, pads, strides=layer.strides)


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
    layer = _Convolution(
        s,
        "conv_transpose",
        x,
        kernel_size,
        strides,
        padding,
        dilation,
        channels_first=channels_first,
    )
    w = layer.weights(features, groups, w_init, dtype)
    extras = layer.per_axis("output_padding", output_padding, least=0)
    # The transpose is a convolution with the window flipped, over an input whose positions stand
    # `strides` apart. Its whole result needs `reach - 1` zeros at each end.
    pads = [
        (reach - 1 - before, reach - 1 - after + extra)
        for reach, (before, after), extra in zip(layer.reach, _cuts(layer), extras, strict=True)
    ]
    b = variable(s, "b", (features,), b_init, dtype) if use_bias else None
    flipped = jnp.flip(w, range(layer.ndim))
    return layer.apply(
        flipped, b, groups, pads, strides=(1,) * layer.ndim, input_dilation=layer.strides
    )


def _cuts(layer: "_Convolution") -> _Pads:
    """How much the `padding` of a transposed convolution cuts from its whole result."""
    if not isinstance(layer.padding, str):
        return layer.padding
    if layer.padding == "VALID":
        return [(0, 0)] * layer.ndim
    cuts = []
    for reach, stride in zip(layer.reach, layer.strides, strict=True):
        overlap = reach - stride  # If it is negative, the result grows at its end.
        before = max(overlap, 0) // 2
        cuts.append((before, overlap - before))
    return cuts


class _Convolution:
    """The checked geometry of one call.

    Attributes:
        ndim: The number of axes of space.
        x: The input, with its channels last.
        space: The sizes of its axes of space.
        reach: How far the dilated window extends along each of them.
        padding: `"SAME"`, `"VALID"`, or a pair for each of them.
    """

    def __init__(
        self,
        s: Scope,
        name: str,
        x: ArrayLike,
        window: Sizes,
        strides: Sizes,
        padding: Padding,
        dilation: Sizes,
        *,
        channels_first: bool,
    ) -> None:
        x = input_of(s, name, x)
        self.s = s
        self.channels_first = channels_first
        self.misuse = partial(misuse, s, name)
        self.ndim = len(window) if isinstance(window, Sequence) else x.ndim - 2
        if not 1 <= self.ndim <= 3 or x.ndim <= self.ndim:
            raise self.misuse(
                f"x has shape {x.shape}, but needs a batch axis, 1 to 3 axes of space, and "
                "channels."
            )
        self.batch_ndim = x.ndim - self.ndim - 1
        self.x = jnp.moveaxis(x, self.batch_ndim, -1) if channels_first else x
        self.space = self.x.shape[self.batch_ndim : -1]
        self.window = self.per_axis("kernel_size", window, least=1)
        self.strides = self.per_axis("strides", strides, least=1)
        self.dilation = self.per_axis("dilation", dilation, least=1)
        self.reach = tuple((k - 1) * d + 1 for k, d in zip(self.window, self.dilation, strict=True))
        self.padding = self._read_padding(padding)

    def _read_padding(self, padding: Padding) -> str | _Pads:
        if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
            return padding.upper()
        entries = padding if isinstance(padding, Sequence) else [padding] * self.ndim
        pairs = [entry if isinstance(entry, Sequence) else (entry, entry) for entry in entries]
        if len(pairs) == self.ndim and all(len(pair) == 2 for pair in pairs):
            return cast(_Pads, [tuple(pair) for pair in pairs])
        raise self.misuse(
            f"padding is 'SAME', 'VALID', an int, or {self.ndim} ints or pairs, not {padding!r}."
        )

    def per_axis(self, name: str, value: Sizes, *, least: int) -> tuple[int, ...]:
        """The argument `name`, as one size for each axis of space."""
        sizes = tuple(value) if isinstance(value, Sequence) else (value,) * self.ndim
        are_valid = all(isinstance(size, (int, np.integer)) and size >= least for size in sizes)
        if len(sizes) != self.ndim or not are_valid:
            raise self.misuse(
                f"{name} is an int of {least} or more, or {self.ndim} of them, not {value!r}."
            )
        return sizes

    def weights(self, features: int, groups: int, init: Initializer, dtype: DTypeLike) -> Array:
        channels = self.x.shape[-1]
        if groups < 1 or channels % groups or features % groups:
            raise self.misuse(
                f"groups={groups} must divide both the {channels} channels of x and the {features} "
                "features."
            )
        return variable(self.s, "w", (*self.window, channels // groups, features), init, dtype)

    def apply(
        self,
        w: Array,
        b: Array | None,
        groups: int,
        pads: _Pads,
        *,
        strides: Sequence[int],
        input_dilation: Sequence[int] | None = None,
    ) -> Array:
        dtype = jnp.result_type(self.x, w)
        batch = self.x.shape[: self.batch_ndim]
        x = self.x.reshape((math.prod(batch), *self.x.shape[self.batch_ndim :]))
        # On Explicit axes JAX convolves only where nothing but the batch is split.
        x = unsplit(x, self.ndim + 1)
        w = unsplit(w, w.ndim)
        space = "XYZ"[: self.ndim]
        y = lax.conv_general_dilated(
            x.astype(dtype),
            w.astype(dtype),
            window_strides=strides,
            padding=pads,
            lhs_dilation=input_dilation,
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=groups,
        )
        y = y.reshape(batch + y.shape[1:])
        if b is not None:
            y = add_bias(y, b)
        return jnp.moveaxis(y, -1, self.batch_ndim) if self.channels_first else y
