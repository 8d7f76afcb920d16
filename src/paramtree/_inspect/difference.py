"""`diff`: what changed from one tree to another."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from paramtree._base.arrays import ARRAYS, NO_ARRAY, NUMBERS, PyTree, Shape
from paramtree._base.dtypes import DType, canonical, holds
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import shorten
from paramtree._base.paths import segments
from paramtree._base.public import Public
from paramtree._base.tracing import tracing
from paramtree._exec.guards import check_alive
from paramtree._inspect.diff_rows import SCREEN, Change, Sections, as_html, as_text, in_order
from paramtree._inspect.distance import DISCRETE, FLOAT, GAINED, STRUCTURE, Distance, distance
from paramtree._layout.layout import Layout
from paramtree._layout.pairing import TypesByPath
from paramtree._layout.selectors import Where, select_paths, tags_by_path
from paramtree._tree.extras import Member, Plain, as_plain
from paramtree._tree.inventory import Inventory
from paramtree._tree.opaque import is_empty

_STRUCTURAL = ("added", "removed", "reshaped", "retyped")
_FIELDS = (*_STRUCTURAL, "moved")


class _Object:
    """An object that holds data and is no pytree. It has moved unless `==` says otherwise."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Object):
            return NotImplemented
        try:
            return self.value is other.value or bool(self.value == other.value)
        except (ValueError, TypeError):  # It holds arrays, whose `==` gives no single bool.
            return False


_TYPES = {str: "str", bytes: "bytes", Member: "enum", _Object: "object"}


@dataclass(frozen=True, repr=False)
class Diff(metaclass=Public):
    """What `diff` gives. It is false where the trees are equal, and shows as a table.

    Attributes:
        added: The paths that only the second tree has.
        removed: The paths that only the first has.
        reshaped: For each leaf with another shape, the two shapes.
        retyped: For each leaf with another dtype, the two dtypes.
        moved: For each leaf with other values, the largest absolute change. It is NaN where a NaN
            came or went, and infinite for another random key or string.
        relative: For each of those, the norm of its change over the norm of its finite elements
            in the first tree. It is infinite from zero, and otherwise NaN or infinite as above.
    """

    added: tuple[str, ...]
    removed: tuple[str, ...]
    reshaped: dict[str, tuple[Shape, Shape]]
    retyped: dict[str, tuple[Any, Any]]
    moved: dict[str, float]
    relative: dict[str, float] = field(default_factory=dict, compare=False)
    # The kind and the remark of each moved leaf's `Distance`.
    _kinds: dict[str, tuple[str, str]] = field(default_factory=dict, compare=False, kw_only=True)

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in _FIELDS)

    def __repr__(self) -> str:
        return self._text(SCREEN)

    def _text(self, limit: int | None) -> str:
        sections = self._sections()
        headline = self._headline()
        if GAINED in sections:
            headline += f" ({len(sections[GAINED]):,} to NaN or infinity)"
        return as_text(headline, sections, limit)

    def _repr_html_(self) -> str:
        return as_html(self._headline(), self._sections())

    def _headline(self) -> str:
        counts = {name: len(getattr(self, name)) for name in _FIELDS}
        return ", ".join(f"{n:,} {name}" for name, n in counts.items() if n) or "no differences"

    def _sections(self) -> Sections:
        changes = list(map(self._movement, self.moved))
        for rank, name in enumerate(_STRUCTURAL):
            found = getattr(self, name)
            for path in found:
                text = name
                if isinstance(found, dict):
                    before, after = found[path]
                    text += f" {before} -> {after}"
                changes.append(Change(path, STRUCTURE, text, (rank,)))
        return in_order(changes)

    def _movement(self, path: str) -> Change:
        kind, remark = self._kinds.get(path, (FLOAT, ""))
        largest = self.moved[path]
        relative = self.relative.get(path)
        text = remark or f"moved by up to {largest:.3g}"
        if kind != FLOAT:
            return Change(path, kind, text)
        if remark or relative is None:  # With no number to rank it by, it comes first.
            return Change(path, kind, text, (-math.inf, -math.inf))
        return Change(path, kind, text, (-relative, -largest), relative)


class _LeafType(NamedTuple):
    shape: Shape
    dtype: DType | str  # For a value that is no array, the name of its type.


class Side(NamedTuple):
    """One side of a comparison: a tree or a file."""

    layout: Layout
    described: TypesByPath
    values: Mapping[str, Plain | _Object]  # The leaves that are no arrays.
    read: Callable[[list[str]], Iterable[object]]  # From some paths of `layout` to their arrays.
    check: Callable[[list[str]], None] = lambda paths: None  # Raises if `read` cannot give them.

    def types(self) -> dict[str, _LeafType]:
        """The type of each leaf, whether it is an array or not."""
        types = {
            path: _LeafType((), _TYPES[type(x)]) for path, x in self.values.items() if x is not None
        }
        return types | {path: _LeafType(*found) for path, found in self.described.items()}


def diff(
    a: PyTree, b: PyTree, *, where: "Where | None" = None, rtol: float = 0, atol: float = 0
) -> Diff:
    """What changed from `a` to `b`, by path. Tags, packing and devices do not count.

    A float has moved if any element differs by more than `atol + rtol * abs(a)`, or becomes or
    ceases to be NaN or infinite. Integers, bools, keys, strings, bytes and enum members are
    compared exactly. A Python float keeps its digits, and a dataclass is compared by its fields.
    Any other object that holds data has moved unless `==` says that it is equal.

    Args:
        a: Any pytree.
        b: Any other.
        where: The leaves to compare, among those of both trees. A leaf of both has its tags in `a`.
        rtol: The relative tolerance.
        atol: The absolute tolerance.

    Returns:
        A `Diff`, which is false where nothing changed, and prints as a table.

    Raises:
        ArgumentError: Inside a JAX transform, where there are no values to compare.
        ArgumentTypeError: For the name of a file. Pass what `load` gives.

    Examples:
        >>> pt.diff({"w": 1.0, "old": 0.0}, {"w": 1.5})
        1 removed, 1 moved
          old  removed
          w    moved by up to 0.5  relative 0.5  ##########
    """
    if tracing():
        raise ArgumentError("diff needs values, so call it outside JAX transforms.")
    for name in (a, b):
        if isinstance(name, (str, os.PathLike)):
            raise ArgumentTypeError(
                f"diff compares trees, and {shorten(repr(name))} is none. For files, call "
                "pt.diff(pt.load(a), pt.load(b)), or run: paramtree diff a b"
            )
    first = Inventory(a, "diff")
    second = Inventory(b, "diff")
    return compare(_side(first, second), _side(second, first), where, rtol, atol)


def _side(tree: Inventory, other: Inventory) -> Side:
    flat = tree.flat
    check_alive(flat.layout.buffer_names, flat.buffers)
    partners = other.flat.types_by_path()
    dtypes = [partners.get(name, NO_ARRAY).dtype for name in flat.layout.buffer_names]
    flat = flat.with_buffers(tuple(map(_number_as_array, flat.buffers, dtypes)))
    values = {path: as_plain(value) for path, value in tree.values.items()}
    objects = {path: _Object(x) for path, x in tree.objects.items() if not is_empty(x)}
    leaves = flat.by_path()

    def read(paths: list[str]) -> list[object]:
        return [leaves[path] for path in paths]

    return Side(flat.layout, flat.types_by_path(), {**values, **objects}, read)


def _number_as_array(x: Any, partner: DType | None) -> Any:
    """Make an array of a Python number. It keeps all its digits, with one exception.

    Where its `partner` has the dtype that JAX gives such a number, it gets that too. Otherwise
    0.1 would differ from `jnp.asarray(0.1)`.
    """
    if type(x) not in NUMBERS:
        return x
    dtype = canonical(type(x))
    is_narrowed = partner is not None and partner == dtype and holds(dtype, x)
    with np.errstate(over="ignore"):
        return np.asarray(x, dtype if is_narrowed else None)


def compare(first: Side, second: Side, where: "Where | None", rtol: float, atol: float) -> Diff:
    rtol = _tolerance(rtol, "rtol")
    atol = _tolerance(atol, "atol")
    old, new = _selected_types(first, second, where)
    first.check([path for path in old if path in first.described])
    second.check([path for path in new if path in second.described])

    common = [path for path in old if path in new]
    reshaped = {}
    retyped = {}
    arrays = []  # The paths at which both have an array, of one shape.
    for path in common:
        if old[path].shape != new[path].shape:
            reshaped[path] = (old[path].shape, new[path].shape)
        elif path in first.described and path in second.described:
            arrays.append(path)
        if _differ(old[path].dtype, new[path].dtype):
            retyped[path] = (old[path].dtype, new[path].dtype)

    # `map` reads one pair at a time and lets go of it, so that files are never held whole.
    measure = partial(distance, rtol=rtol, atol=atol)
    distances = zip(arrays, map(measure, first.read(arrays), second.read(arrays)), strict=True)
    moved = {path: found for path, found in distances if found is not None}
    for path in common:
        before = first.values.get(path)
        after = second.values.get(path)
        if path not in retyped and before != after:
            remark = f"moved from {shorten(repr(before), 60)} to {shorten(repr(after), 60)}"
            moved[path] = Distance(math.inf, math.inf, DISCRETE, remark)
    return Diff(
        added=tuple(path for path in new if path not in old),
        removed=tuple(path for path in old if path not in new),
        reshaped=reshaped,
        retyped=retyped,
        moved={path: found.largest for path, found in moved.items()},
        relative={path: found.relative for path, found in moved.items()},
        _kinds={path: (found.kind, found.remark) for path, found in moved.items()},
    )


def _differ(a: DType | str, b: DType | str) -> bool:
    """Compare by text, since NumPy's `!=` would read the name of a type as a dtype."""
    return a is not b and str(a) != str(b)


def _selected_types(
    first: Side, second: Side, where: "Where | None"
) -> tuple[dict[str, _LeafType], dict[str, _LeafType]]:
    """The types of the leaves that `where` selects on each side, in path order."""
    old = first.types()
    new = second.types()
    tags = tags_by_path(second.layout, new) | tags_by_path(first.layout, old)
    chosen = sorted(select_paths(tags, where, "diff"), key=segments)
    return (
        {path: old[path] for path in chosen if path in old},
        {path: new[path] for path in chosen if path in new},
    )


def _tolerance(value: object, name: str) -> float:
    number = value.item() if isinstance(value, ARRAYS) and not value.ndim else value
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ArgumentError(
            f"diff: {name} is a finite number, 0 or more, not {shorten(repr(value))}."
        )
    return float(number)
