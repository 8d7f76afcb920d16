"""Whether a file fits the tree that it is loaded into, and what to say where it does not."""

import enum
import math
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import NUMBERS, Array
from paramtree._base.dtypes import DType
from paramtree._base.errors import PlacementError, StructureError
from paramtree._base.messages import Row, listing, listings, printable, shorten, some
from paramtree._base.paths import first_in
from paramtree._layout.layout import Buffers
from paramtree._layout.pairing import (
    LEAVE_OUT,
    TypesByPath,
    check_pair,
    takes_any_integers,
    types_by_path,
)
from paramtree._layout.selectors import Where, select_paths, tags_by_path
from paramtree._storage.archive import Archive, Entry
from paramtree._tree import flax
from paramtree._tree.inventory import Extras, Inventory, Member, Plain
from paramtree._tree.optax_state import COUNT, MOMENTS, SECOND_MOMENTS

_NO_ARRAY: tuple[tuple[int, ...], Any] = (), None
_NUMBER_DTYPES = tuple(map(np.dtype, NUMBERS))
_RENAME = (
    "For a subtree of the file, pass scope=. For other names or axes, pass "
    "via=pt.Conversion({'our/path': 'their.name', ...})."
)
CARRY = (
    "To resume a pt.TrainState with other leaves or rules, load it without like=, and call "
    "opt.init(params, carry=saved). It takes each parameter's optimizer state by path. "
    "pt.load(path, like=params, scope='params') gives the parameters."
)


def load_headline(archive: Archive) -> str:
    """How a message about this load starts."""
    return f"Loading '{printable(archive.file)}'"


class Fit(NamedTuple):
    """What a load takes from the file."""

    arrays: TypesByPath  # As like has them. Without `strict` the file may lack some.
    values: dict[str, Any]  # The new ones.
    notice: str


def as_arrays(buffers: Sequence[Array]) -> Buffers:
    return tuple(np.asarray(x) if type(x) in NUMBERS else x for x in buffers)


def fit_to_like(archive: Archive, like: Inventory, where: "Where | None", strict: bool) -> Fit:
    """Raise unless the file and `like` agree within `where`, as far as `strict` asks for it."""
    layout, extras = like.flat.layout, archive.extras
    stored = {path for path, value in extras.values.items() if value is not None}
    filled = stored.union(path for path, entry in archive.entries.items() if _is_number(entry))
    plain = {p: x for p, x in like.values.items() if x is not None or p in filled}
    ours = dict.fromkeys(plain, _NO_ARRAY) | types_by_path(layout, as_arrays(like.flat.buffers))
    theirs = dict.fromkeys(stored if extras.is_whole else (), _NO_ARRAY) | archive.describe()
    # A program names its config whether the file that it resumes from has one or not.
    named = ours if where is None else [*like.unopened_paths(), *ours]
    chosen = select_paths(tags_by_path(layout, named), where, "load").intersection(ours)
    asked = select_paths(tags_by_path(archive.layout, theirs), where, "load", optional=True)
    dropped = [path for path in theirs if path in asked and path not in ours]
    is_related = not theirs.keys().isdisjoint(ours)

    values = _new_values(archive, like, [path for path in ours if path in chosen])
    # A setting that the file lacks, like a dropout rate, stays as it is.
    absent = (like.settings | plain.keys()) - archive.entries.keys()
    settled = values.keys() | {path for path in absent if not _ends_before(extras, path)}
    ours = {path: ours[path] for path in ours if path in chosen and path not in settled}
    shared = [path for path in ours if path in archive.entries]
    archive.check_readable(shared)
    theirs = {path: theirs[path] for path in (*shared, *dropped)}
    _check_pair(archive, ours, theirs, strict, is_related)
    if chosen and not shared and not values:
        raise StructureError(
            f"{load_headline(archive)}: it has none of the paths of like.\n"
            f"It has: {some(archive.layout.paths)}.\n"
            f"like has: {some(sorted(chosen))}.\n{_RENAME}"
        )
    kept = [path for path in ours if path not in archive.entries]
    return Fit(ours, values, report_skipped(archive, kept, dropped))


def _ends_before(extras: Extras, path: str) -> bool:
    """Whether the file has `None` or a shorter list above `path`, and so is not merely older."""
    while path:
        path, _, name = path.rpartition("/")
        is_beyond = name.isdecimal() and int(name) >= extras.lengths.get(path, math.inf)
        if is_beyond or path in extras.values:
            return True
    return False


def _new_values(archive: Archive, like: Inventory, paths: Sequence[str]) -> dict[str, Any]:
    """The file's strings, bytes, members and `None`s, and its numbers that change like's type."""
    stored, values, rows = archive.extras.values, dict[str, Any](), list[Row]()
    layout, buffers = like.flat.source
    for path in paths:
        is_plain = path in like.values
        old = like.values[path] if is_plain else buffers[layout.places[layout.index[path]][0]]
        if path in stored and (stored[path] is not None or is_plain or type(old) in NUMBERS):
            try:
                values[path] = _in_type_of(old, stored[path])
            except (KeyError, ValueError):
                rows.append(
                    (path, f"like {type(old).__name__}, the file {shorten(repr(stored[path]))}")
                )
        elif (entry := archive.entries.get(path)) and _is_number(entry) and _takes(old, entry):
            values[path] = np.asarray(next(iter(archive.read({path: None})))).item()
        elif is_plain and path in archive.entries:
            rows.append(
                (path, f"like {type(old).__name__}, the file {archive.entries[path].dtype}")
            )
    if rows:
        headline = f"{load_headline(archive)}: these values do not fit the types that like has."
        remedy = "Give like a value of the type that was saved, or pass where=~pt.match(path)."
        raise StructureError(listing(headline, rows, remedy))
    return values


def _is_number(entry: Entry) -> bool:
    """Whether it is stored as a Python number is."""
    return not entry.shape and entry.key_impl is None and entry.dtype in _NUMBER_DTYPES


def _takes(old: Any, entry: Entry) -> bool:
    """Python code starts a total at `0` and a best score at `None`, and goes on with floats."""
    return old is None or (type(old) in NUMBERS and np.dtype(type(old)) != entry.dtype)


def _in_type_of(old: Any, new: Plain) -> Any:
    """Convert `new` for the place of `old`, or raise a `KeyError` or a `ValueError`."""
    if isinstance(new, Member) and isinstance(old, enum.Enum):
        return type(old)[new.name] if isinstance(new.name, str) else type(old)(new.name)
    if new is None or type(new) is type(old) or (old is None and not isinstance(new, Member)):
        return new
    raise ValueError


def _check_pair(
    archive: Archive, ours: TypesByPath, theirs: TypesByPath, strict: bool, is_related: bool
) -> None:
    differing = [p for p, kind in ours.items() if p not in theirs or kind[0] != theirs[p][0]]
    carry = _carry_advice([*differing, *(theirs.keys() - ours.keys())])
    check_pair(
        load_headline(archive),
        ("like", ours),
        ("the file", theirs),
        f"{carry}Pass strict=False to allow missing and extra paths, where= to read a part, or "
        "via=pt.Conversion(rules) for other names."
        if is_related
        else _RENAME,
        unfit_remedy=f"{carry}{LEAVE_OUT} To move its axes, pass via=pt.Conversion(rules).",
        fits=takes_any_integers,  # Their values are checked as they are read.
        allow_missing=not strict,
        allow_extra=not strict,
    )


def check_splits(archive: Archive, wanted: Mapping[str, Sharding | None]) -> None:
    """Raise unless each leaf can have its sharding. In a reader, that would look like damage."""
    rows: list[Row] = []
    for path, sharding in wanted.items():
        shape = archive.entries[path].shape
        try:
            if sharding is not None:
                sharding.shard_shape(shape)
        except ValueError:
            rows.append((path, f"{shape} by {shorten(getattr(sharding, 'spec', sharding))}"))
    if rows:
        headline = f"{load_headline(archive)}: these leaves do not split evenly over their devices."
        raise PlacementError(listing(headline, rows, "Split another axis, or replicate them."))


def check_scales(archive: Archive, dtypes: Mapping[str, DType]) -> None:
    """Raise if an 8-bit float would be widened without its scale. `dtypes` has all that is read."""
    read, rows = {archive.entries[path].name for path in dtypes}, list[Row]()
    for path, dtype in dtypes.items():
        entry = archive.entries[path]
        if (unused := [name for name in entry.scales if name not in read]) and dtype.itemsize > 1:
            rows.append((path, f"is {entry.dtype}, and {some(unused)} beside it is not read"))
    if rows:
        headline = f"{load_headline(archive)}: these values mean nothing without their scales."
        remedy = "Load each scale into a leaf too, and multiply. Or get weights of 16 or 32 bits."
        raise StructureError(listing(headline, rows, remedy))


def _carry_advice(paths: Sequence[str]) -> str:
    """A line that names `carry=`, if any of `paths` is in the optimizer state of a `TrainState`."""
    is_optimizer = any("/opt_state/rules/" in f"/{path}" for path in paths)
    return f"{CARRY}\n" if is_optimizer else ""


def report_skipped(archive: Archive, kept: Sequence[str], dropped: Sequence[str]) -> str:
    """The notice of what `strict=False` let pass, or no text."""
    sections = {"Kept from like, since the file lacks them:": kept}
    parts = listings(sections | {"Dropped, since like lacks them:": dropped})
    lines = [f"{load_headline(archive)} with strict=False.", *parts, _carry_advice(kept)]
    return "\n".join(lines).rstrip() if parts else ""


# A load never joins part of a saved optimizer state with part of another.

_COUNT = re.compile(f"(.*/)?{COUNT}(/{flax.VALUE})?", re.DOTALL)


def check_optimizers(archive: Archive, like: Inventory, read: Set[str]) -> None:
    """Raise if an optimizer's state would be read in part, or into a rule of other parameters."""
    layout, rows, states = like.flat.layout, list[Row](), []
    for scope, paths in _optimizer_states(like).items():
        if read.isdisjoint(paths):
            continue
        found: list[Row] = [
            (path, "would stay as it is in like") for path in paths if path not in read
        ]
        if scope in like.rules:
            theirs = (archive.layout.paths[i] for i in archive.layout.under(scope))
            found += [(path, "is not in like") for path in theirs if path not in layout.index]
        saved, label = archive.extras.rules.get(scope), like.rules.get(scope)
        if saved and label and saved != label:
            found.append((scope, f"is for {some(saved, 3)}, and in like for {some(label, 3)}"))
        rows += found
        states += [scope or "**"] * bool(found)
    if rows:
        headline = (
            f"{load_headline(archive)}: the state of an optimizer's rule, with its count, loads "
            "whole or not at all, and only for the same parameters."
        )
        remedy = (
            "To keep that state as it is in like, leave it out: "
            f"where=~pt.match({shorten(states, 300)}).\n{CARRY}"
        )
        raise StructureError(listing(headline, rows, remedy))


def _optimizer_states(like: Inventory) -> dict[str, list[str]]:
    """The paths of each of our rules, and of each count with moments in any other optimizer."""
    layout = like.flat.layout

    def below(scope: str) -> list[str]:
        return [scope] if scope in layout.index else [layout.paths[i] for i in layout.under(scope)]

    states = {scope: below(scope) for scope in like.rules}
    for count in layout.paths:
        if (found := _COUNT.fullmatch(count)) and not first_in(like.rules, count):
            state = found[1] or ""
            # Users name leaves so too. A moment is a leaf only where the parameters are one array.
            second = (state + name for name in SECOND_MOMENTS)
            if any(below(p) if "/opt_state/" in f"/{p}" else layout.under(p) for p in second):
                moments = [path for name in MOMENTS for path in below(state + name)]
                states[state.removesuffix("/")] = [count, *moments]
    return states
