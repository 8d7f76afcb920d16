"""Sets of a layout's paths."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

# One byte per path, 0 or 1. Bytes remember their hash, so a mask is a cheap cache key.
Mask = bytes


def bits(mask: Mask) -> npt.NDArray[np.bool_]:
    return np.frombuffer(mask, np.bool_)


def union(masks: Sequence[Mask]) -> Mask:
    return bytes(np.any([bits(mask) for mask in masks], axis=0).tobytes())


def both(a: Mask, b: Mask) -> Mask:
    return (bits(a) & bits(b)).tobytes()


def complement(mask: Mask) -> Mask:
    return (~bits(mask)).tobytes()
