"""Sets of a layout's paths."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

# One byte per path, 0 or 1. Bytes remember their hash, so a mask is a cheap cache key.
# `1 in mask` is the quick way to ask whether it selects anything.
Mask = bytes


def bits(mask: Mask) -> npt.NDArray[np.bool_]:
    return np.frombuffer(mask, np.bool_)


def mask_of(positions: Iterable[int], size: int) -> Mask:
    """The mask of `size` paths that selects `positions`. It runs no Python for the others."""
    mask = bytearray(size)
    for i in positions:
        mask[i] = 1
    return bytes(mask)


def positions_of(mask: Mask) -> list[int]:
    """The inverse of `mask_of`."""
    (positions,) = bits(mask).nonzero()
    listed: list[int] = positions.tolist()
    return listed


def union(masks: Iterable[Mask]) -> Mask:
    remaining = iter(masks)
    result = bits(next(remaining, b"")).copy()
    for mask in remaining:
        result |= bits(mask)
    return result.tobytes()


def both(a: Mask, b: Mask) -> Mask:
    return (bits(a) & bits(b)).tobytes()


def complement(mask: Mask) -> Mask:
    return (~bits(mask)).tobytes()
