"""How far one leaf is from another, measured on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import jax
import numpy as np

from paramtree._base.arrays import AnyArray, HostArray, blocks
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import is_complex, is_float0, is_floating, is_key
from paramtree._base.tracing import is_concrete
from paramtree._inspect.outline import nonfinite_text
from paramtree._inspect.statistics import first_at

# The kinds of change, in the order in which they are listed. Pickles hold these words.
GAINED = "gained"  # A leaf has gained a NaN or an infinity.
STRUCTURE = "structure"
FLOAT = "float"
DISCRETE = "discrete"
KINDS = (GAINED, STRUCTURE, FLOAT, DISCRETE)


class Distance(NamedTuple):
    largest: float
    relative: float
    kind: str
    remark: str = ""  # What to say in the place of the numbers.


def distance(a: object, b: object, rtol: float, atol: float) -> Distance | None:
    """`None` for values that are close enough, and for leaves that have none."""
    if not _has_values(a) or not _has_values(b):
        return None
    if is_key(a.dtype) or is_key(b.dtype):
        return _between_keys(a, b)
    old = to_numpy(a)
    new = to_numpy(b)
    if old.dtype == new.dtype and all(map(np.array_equal, blocks(old), blocks(new))):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        if is_floating(old.dtype) or is_floating(new.dtype):
            return _between_floats(old, new, rtol, atol)
        return _between_integers(old, new)


def _has_values(x: object) -> TypeGuard[AnyArray]:
    is_array = is_concrete(x) or isinstance(x, (np.ndarray, np.generic))
    return is_array and not is_float0(x)


def _between_keys(a: AnyArray, b: AnyArray) -> Distance | None:
    def data(keys: AnyArray) -> HostArray:
        return to_numpy(jax.random.key_data(keys))

    if a.dtype == b.dtype and np.array_equal(data(a), data(b)):
        return None
    return Distance(math.inf, math.inf, DISCRETE, "moved to another key")


class _Block(NamedTuple):
    """The measures of one piece of a leaf."""

    largest: float  # The largest absolute change.
    change: float  # The norm of the changes.
    size: float  # The norm of the old values.
    has_moved: bool
    nan: int = 0  # How many elements have become NaN.
    inf: int = 0  # How many have become infinite.
    has_recovered: bool = False  # Whether any has become finite.


def _between_floats(a: HostArray, b: HostArray, rtol: float, atol: float) -> Distance | None:
    exact = complex if is_complex(a.dtype) or is_complex(b.dtype) else float
    measured = [
        _measure_floats(old.astype(exact), new.astype(exact), rtol, atol)
        for old, new in zip(blocks(a), blocks(b), strict=True)
    ]
    if not any(block.has_moved for block in measured):
        return None
    nan = sum(block.nan for block in measured)
    inf = sum(block.inf for block in measured)
    if nan or inf:
        remark = nonfinite_text(nan, inf) + first_at(_first_gained(a, b, exact), b.shape)
        return _over_blocks(measured, GAINED, remark)
    has_recovered = any(block.has_recovered for block in measured)
    return _over_blocks(measured, FLOAT, "moved from NaN or infinity" if has_recovered else "")


def _first_gained(a: HostArray, b: HostArray, exact: type) -> int:
    """The flat position of the first element that has become NaN or infinite."""
    start = 0
    for old, new in zip(blocks(a), blocks(b), strict=True):
        is_gained = _have_changed(old.astype(exact), new.astype(exact)) & ~np.isfinite(new)
        if is_gained.any():
            break
        start += new.size
    return start + int(is_gained.argmax())


def _have_changed(old: HostArray, new: HostArray) -> HostArray:
    changed: HostArray = (old != new) & ~(np.isnan(old) & np.isnan(new))
    return changed


def _measure_floats(old: HostArray, new: HostArray, rtol: float, atol: float) -> _Block:
    gap = np.abs(old - new)
    largest = float(gap.max())
    if not math.isfinite(largest):
        return _measure_nonfinite(old, new, rtol, atol)
    magnitudes = np.abs(old)
    has_moved = bool((gap > atol + rtol * magnitudes).any())
    return _Block(largest, _norm(gap[gap > 0]), _norm(magnitudes), has_moved)


def _measure_nonfinite(old: HostArray, new: HostArray, rtol: float, atol: float) -> _Block:
    """NaNs and infinities that both have, as in an attention mask, add to no measure."""
    size = _norm(np.abs(old[np.isfinite(old)]))
    changed = _have_changed(old, new)
    old = old[changed]
    new = new[changed]
    gap = np.abs(old - new)
    return _Block(
        largest=float(gap.max(initial=0)),
        change=_norm(gap),
        size=size,
        has_moved=bool(np.any((gap > atol + rtol * np.abs(old)) | ~np.isfinite(gap))),
        nan=int(np.isnan(new).sum()),
        inf=int((np.isinf(new) & ~np.isnan(new)).sum()),  # A complex number can be both.
        has_recovered=bool(np.any(~np.isfinite(old) & np.isfinite(new))),
    )


def _between_integers(a: HostArray, b: HostArray) -> Distance | None:
    # float64 cannot tell all 64-bit integers apart, and Python's integers can.
    exact = object if max(a.itemsize, b.itemsize) == 8 else float
    measured = []
    for old, new in zip(blocks(a), blocks(b), strict=True):
        gap = np.abs(old.astype(exact) - new.astype(exact)).astype(float)
        size = _norm(np.abs(old.astype(float)))
        measured.append(_Block(float(gap.max()), _norm(gap), size, has_moved=bool(gap.any())))
    if not any(block.has_moved for block in measured):
        return None
    return _over_blocks(measured, DISCRETE)


def _over_blocks(measured: Sequence[_Block], kind: str, remark: str = "") -> Distance:
    if len(measured) == 1:
        ((largest, change, size, *_),) = measured
    else:
        largest = float(np.max([block.largest for block in measured]))  # `max` could drop a NaN.
        change = _norm(np.array([block.change for block in measured]))
        size = _norm(np.array([block.size for block in measured]))
    relative = change / size if size else change * math.inf  # The product keeps a NaN too.
    return Distance(largest, relative, kind, remark)


def _norm(magnitudes: HostArray) -> float:
    """The Euclidean norm. It scales first, since the squares of float64 values can overflow."""
    peak = float(magnitudes.max(initial=0))
    if not 0 < peak < math.inf:
        return peak
    return peak * math.sqrt(np.square(magnitudes / peak).sum())
