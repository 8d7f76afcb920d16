"""Whether a file fits the tree that it is loaded into, and what to say where it does not."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import NUMBERS, Array
from paramtree._base.dtypes import DType
from paramtree._base.errors import PlacementError, StructureError
from paramtree._base.messages import Row, listing, listings, printable, shorten, some
from paramtree._base.paths import scopes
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
from paramtree._storage.containers import Containers
from paramtree._tree.extras import Member, Plain
from paramtree._tree.inventory import Inventory, Restored
from paramtree._tree.opaque import is_empty

_NO_ARRAY: tuple[tuple[int, ...], Any] = (), None
_NUMBER_DTYPES = tuple(map(np.dtype, (*NUMBERS, np.uint64)))  # An int may need all 64 bits.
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
    restored: Restored
    notice: str


def as_arrays(buffers: Sequence[Array]) -> Buffers:
    return tuple(np.asarray(x) if type(x) in NUMBERS else x for x in buffers)


def fit_to_like(archive: Archive, like: Inventory, where: "Where | None", strict: bool) -> Fit:
    """Raise unless the file and `like` agree within `where`, as far as `strict` asks for it."""
    layout = like.flat.layout
    containers = Containers(archive, like)
    ours, theirs = _leaves_to_pair(archive, like)
    # A program names its config whether the file that it resumes from has one or not.
    unopened = [] if where is None else like.unopened_paths()
    named = [*unopened, *containers.hollow_in_like, *ours]
    selected = select_paths(tags_by_path(layout, named), where, "load")
    chosen = selected.intersection(ours)
    named = [*containers.hollow_in_file, *theirs]
    asked = select_paths(tags_by_path(archive.layout, named), where, "load", optional=True)
    dropped = [path for path in theirs if path in asked and path not in ours]
    is_related = not theirs.keys().isdisjoint(ours)

    values = _new_values(archive, like, [path for path in ours if path in chosen])
    no_arrays = like.values.keys() | like.objects.keys() | like.settings
    absent = no_arrays - archive.entries.keys()
    settled = values.keys() | set(filter(containers.may_lack, absent))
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

    touched = scopes(selected | asked).union(selected, asked, [""])
    unlike = [(path, why) for path, why in containers.differences() if path in touched]
    if unlike and strict:
        headline = f"{load_headline(archive)}: these would not come back as they were saved."
        remedy = (
            "Give like what was saved there. To keep what like has, as for a class with a new "
            "name, pass strict=False."
        )
        raise StructureError(listing(headline, unlike, remedy))
    kept = [path for path in ours if path not in archive.entries]
    arranged = archive.extras.only(touched)
    restored = Restored(values, arranged.types, arranged.orders)
    return Fit(ours, restored, report_skipped(archive, kept, dropped, unlike))


def _leaves_to_pair(archive: Archive, like: Inventory) -> tuple[TypesByPath, TypesByPath]:
    """Those of like, and those of the file. A `None` counts only where the other has a value."""
    extras = archive.extras
    stored = {path for path, value in extras.values.items() if value is not None}
    filled = stored.union(path for path, entry in archive.entries.items() if _is_number(entry))
    plain = [path for path, x in like.values.items() if x is not None or path in filled]
    # No save takes such an object, so the file is of another tree.
    holding = [path for path, x in like.objects.items() if extras.is_whole and not is_empty(x)]
    arrays = types_by_path(like.flat.layout, as_arrays(like.flat.buffers))
    ours = dict.fromkeys([*plain, *holding], _NO_ARRAY) | arrays
    theirs = dict.fromkeys(stored if extras.is_whole else (), _NO_ARRAY) | archive.describe()
    return ours, theirs


def _new_values(archive: Archive, like: Inventory, paths: Sequence[str]) -> dict[str, Any]:
    """The file's strings, bytes, members and `None`s, and its numbers that change like's type."""
    stored = archive.extras.values
    values: dict[str, Any] = {}
    numbers: list[str] = []
    rows: list[Row] = []
    for path in paths:
        old = _leaf_at(like, path)
        is_array = path in like.flat.layout.index
        entry = archive.entries.get(path)
        if path in stored and (stored[path] is not None or not is_array or type(old) in NUMBERS):
            try:
                values[path] = _in_type_of(old, stored[path])
            except (KeyError, ValueError):
                found = shorten(repr(stored[path]))
                rows.append((path, f"like {type(old).__name__}, the file {found}"))
        elif entry and _is_number(entry) and _takes(old, entry):
            numbers.append(path)
        elif entry and not is_array:
            rows.append((path, f"like {type(old).__name__}, the file {entry.dtype}"))
    if rows:
        headline = f"{load_headline(archive)}: these values do not fit the types that like has."
        remedy = "Give like a value of the type that was saved, or pass where=~pt.match(path)."
        raise StructureError(listing(headline, rows, remedy))
    read = zip(numbers, archive.read(dict.fromkeys(numbers)), strict=False)
    return values | {path: np.asarray(x).item() for path, x in read}


def _leaf_at(tree: Inventory, path: str) -> Any:
    """For a packed leaf, its buffer."""
    layout, buffers = tree.flat.source
    if path not in layout.index:
        return tree.values[path] if path in tree.values else tree.objects[path]
    buffer, _, _ = layout.places[layout.index[path]]
    return buffers[buffer]


def _is_number(entry: Entry) -> bool:
    """Whether it is stored as a Python number is."""
    return not entry.shape and entry.key_impl is None and entry.dtype in _NUMBER_DTYPES


def _takes(old: Any, entry: Entry) -> bool:
    """Python code starts a total at `0` and a best score at `None`, and goes on with floats."""
    return old is None or (type(old) in NUMBERS and np.asarray(old).dtype != entry.dtype)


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


def report_skipped(
    archive: Archive, kept: Sequence[str], dropped: Sequence[str], unlike: Sequence[Row] = ()
) -> str:
    """The notice of what `strict=False` let pass, or no text."""
    sections: dict[str, Sequence[Row]] = {
        "Kept from like, since the file lacks them:": kept,
        "Dropped, since like lacks them:": dropped,
        "As like has them, and not as they were saved:": unlike,
    }
    parts = listings(sections)
    lines = [f"{load_headline(archive)} with strict=False.", *parts, _carry_advice(kept)]
    return "\n".join(lines).rstrip() if parts else ""
