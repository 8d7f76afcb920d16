"""`diff`: what changed from one tree to another."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from paramtree._base.dtypes import NUMBERS, Shape, canonical, holds, is_complex, is_floating, is_key
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import Row, listing
from paramtree._base.shardings import to_numpy
from paramtree._base.tracing import is_concrete, tracing
from paramtree._exec.checks import check_alive
from paramtree._layout.pairing import Described, described
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import flatten, settings
from paramtree._view.outline import natural

_ROWS, _BLOCK = 40, 2**20

# What a tree has, and a function from some of its paths to their values.
Side = tuple[Described, Callable[[list[str]], Iterable[Any]]]


@dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` gives. It is false where the trees are equal, and prints as a table.

    Attributes:
        added: The paths that only the second tree has.
        removed: The paths that only the first has.
        reshaped: For each leaf with another shape, the two shapes.
        retyped: For each leaf with another dtype, the two dtypes.
        moved: For each leaf with other values, the largest absolute change. It is NaN where a NaN
            came or went, and infinite for another random key.
    """

    added: tuple[str, ...]
    removed: tuple[str, ...]
    reshaped: dict[str, tuple[Shape, Shape]]
    retyped: dict[str, tuple[Any, Any]]
    moved: dict[str, float]

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __repr__(self) -> str:
        return self._text(_ROWS)

    def _text(self, limit: int | None) -> str:
        rows: list[Row] = []
        for kind, found in vars(self).items():
            for path in sorted(found, key=natural):
                change = found[path] if isinstance(found, dict) else ()
                detail = (
                    f" by up to {change:.3g}"
                    if kind == "moved"
                    else " {} -> {}".format(*change)
                    if change
                    else ""
                )
                rows.append((path, kind + detail))
        headline = ", ".join(
            f"{len(found):,} {kind}" for kind, found in vars(self).items() if found
        )
        return listing(headline or "no differences", rows, "", limit or len(rows))


def diff(a: Any, b: Any) -> Diff:
    """What changed from `a` to `b`, by path. Tags, packing and devices do not count.

    Examples:
        >>> pt.diff({"w": 1.0, "old": 0.0}, {"w": 1.5})
        1 removed, 1 moved
          old  removed
          w    moved by up to 0.5
    """
    if tracing():
        raise ArgumentError("diff needs values, so call it outside JAX transforms.")
    first, second = flatten(a, numbers=True), flatten(b, numbers=True)
    # A Python number that is no array counts only where both trees have its path.
    shared = first.layout.index.keys() & second.layout.index.keys()
    return compare(_side(first, settings(a) - shared), _side(second, settings(b) - shared))


def _side(flat: Flat[Any], ignored: set[str]) -> Side:
    check_alive(flat.layout.buffer_names, flat.buffers)
    flat = flat.holding(tuple(map(_number_as_array, flat.buffers)))
    leaves = flat.by_path()
    found = {path: d for path, d in described(*flat.source).items() if path not in ignored}
    return found, lambda paths: map(leaves.__getitem__, paths)


def _number_as_array(x: Any) -> Any:
    if type(x) not in NUMBERS:
        return x
    dtype = canonical(type(x))
    return np.asarray(x, dtype if holds(dtype, x) else None)


def compare(first: Side, second: Side) -> Diff:
    (a, read_a), (b, read_b) = first, second
    common = [path for path in a if path in b]
    reshaped, retyped = (
        {p: (a[p][i], b[p][i]) for p in common if a[p][i] != b[p][i]} for i in (0, 1)
    )
    paired = [path for path in common if path not in reshaped]
    distances = zip(paired, map(_distance, read_a(paired), read_b(paired)), strict=True)
    added, removed = tuple(p for p in b if p not in a), tuple(p for p in a if p not in b)
    return Diff(
        added, removed, reshaped, retyped, {path: d for path, d in distances if d is not None}
    )


def _distance(a: Any, b: Any) -> float | None:
    """The largest change, or `None` for equal values and for leaves that have none."""
    if not all(
        is_concrete(x) or isinstance(x, (np.ndarray, np.generic, int, float)) for x in (a, b)
    ):
        return None
    if any(is_concrete(x) and is_key(x.dtype) for x in (a, b)):
        same = a.dtype == b.dtype and np.array_equal(
            *(to_numpy(jax.random.key_data(x)) for x in (a, b))
        )
        return None if same else np.inf
    a, b = (to_numpy(x).reshape(-1) for x in (a, b))
    exact: Any = complex if is_complex(a.dtype) or is_complex(b.dtype) else float
    if not is_floating(a.dtype) and not is_floating(b.dtype) and max(a.itemsize, b.itemsize) == 8:
        exact = object  # float64 cannot tell all 64-bit integers apart.
    peaks = []
    for start in range(0, a.size, _BLOCK):
        x, y = (side[start : start + _BLOCK].astype(exact) for side in (a, b))
        changed = (x != y) & ((x == x) | (y == y))
        if changed.any():
            peaks.append(float(np.abs(x[changed] - y[changed]).max()))
    return float(np.max(peaks)) if peaks else None
