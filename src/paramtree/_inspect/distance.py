"""How far one leaf is from another, measured on the host."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._base.arrays import blocks
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import is_complex, is_float0, is_floating, is_key
from paramtree._base.tracing import is_concrete
from paramtree._inspect.outline import nonfinite_text

# The kinds of change, in the order in which they are listed. Pickles hold these words.
GAINED, STRUCTURE, FLOAT, DISCRETE = KINDS = "gained", "structure", "float", "discrete"


class Distance(NamedTuple):
    largest: float
    relative: float
    kind: str
    remark: str = ""  # What to say in the place of the numbers.


def distance(a: Any, b: Any, rtol: float, atol: float) -> Distance | None:
    """`None` for values that are close enough, and for leaves that have none."""
    if not all(is_concrete(x) or isinstance(x, (np.ndarray, np.generic)) for x in (a, b)):
        return None
    if is_float0(a) or is_float0(b):
        return None
    if any(is_concrete(x) and is_key(x.dtype) for x in (a, b)):
        data = (to_numpy(jax.random.key_data(x)) for x in (a, b))
        same = a.dtype == b.dtype and np.array_equal(*data)
        return None if same else Distance(math.inf, math.inf, DISCRETE, "moved to another key")
    a, b = to_numpy(a), to_numpy(b)
    if a.dtype == b.dtype and all(map(np.array_equal, blocks(a), blocks(b))):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        if is_floating(a.dtype) or is_floating(b.dtype):
            return _between_floats(a, b, rtol, atol)
        return _between_integers(a, b)


def _between_floats(a: Any, b: Any, rtol: float, atol: float) -> Distance | None:
    exact = complex if is_complex(a.dtype) or is_complex(b.dtype) else float
    has_moved, peaks, changes, sizes, tallies = False, [], [], [], []
    for x, y in zip(blocks(a), blocks(b), strict=True):
        x, y = x.astype(exact), y.astype(exact)
        # An infinite mask that both have is no part of the leaf's size, and no change.
        sizes.append(_norm(np.abs(x[np.isfinite(x)])))
        changed = (x != y) & ((x == x) | (y == y))
        x, y = x[changed], y[changed]
        gap, lost = np.abs(x - y), ~np.isfinite(x) & np.isfinite(y)
        has_moved |= bool(np.any((gap > atol + rtol * np.abs(x)) | ~np.isfinite(gap)))
        peaks.append(gap.max(initial=0))
        changes.append(_norm(gap))
        tallies.append((np.isnan(y).sum(), (np.isinf(y) & ~np.isnan(y)).sum(), lost.sum()))
    if not has_moved:
        return None
    (nan, inf, n_lost), numbers = np.sum(tallies, axis=0), _measures(peaks, changes, sizes)
    if nan or inf:
        return Distance(*numbers, GAINED, nonfinite_text(nan, inf))
    return Distance(*numbers, FLOAT, "moved from NaN or infinity" if n_lost else "")


def _between_integers(a: Any, b: Any) -> Distance | None:
    # float64 cannot tell all 64-bit integers apart.
    exact = object if max(a.itemsize, b.itemsize) == 8 else float
    peaks, changes, sizes = [], [], []
    for x, y in zip(blocks(a), blocks(b), strict=True):
        gap = np.abs(x.astype(exact) - y.astype(exact)).astype(float)
        peaks.append(gap.max())
        changes.append(_norm(gap))
        sizes.append(_norm(np.abs(x.astype(float))))
    return Distance(*_measures(peaks, changes, sizes), DISCRETE) if any(peaks) else None


def _measures(peaks: list[Any], changes: list[float], sizes: list[float]) -> tuple[float, float]:
    """The largest and the relative change, from those of the blocks."""
    change, size = _norm(np.array(changes)), _norm(np.array(sizes))
    return float(np.max(peaks)), change / size if size else change * math.inf


def _norm(magnitudes: Any) -> float:
    """Scaled first, since the squares of float64 values can leave its range."""
    peak = float(magnitudes.max(initial=0))
    return peak * math.sqrt(np.square(magnitudes / peak).sum()) if 0 < peak < math.inf else peak
