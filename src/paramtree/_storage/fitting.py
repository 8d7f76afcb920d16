"""Whether a file fits the tree that it is loaded into, and what to say where it does not."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from paramtree._base.arrays import NO_ARRAY, NUMBERS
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
from paramtree._storage.archive import Archive, Entry, Wanted
from paramtree._storage.containers import Containers
from paramtree._tree.extras import Member, Plain
from paramtree._tree.inventory import Inventory, Restored
from paramtree._tree.opaque import is_empty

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

    arrays: TypesByPath  # The types that `like` has. Without `strict`, the file may lack some.
    restored: Restored
    notice: str


def as_arrays(buffers: Iterable[object]) -> Buffers:
    """Turn the Python numbers among `buffers` into NumPy arrays. Abstract shapes stay."""
    arrays: list[Any] = [np.asarray(x) if type(x) in NUMBERS else x for x in buffers]
    return tuple(arrays)


def fit_to_like(archive: Archive, like: Inventory, where: "Where | None", strict: bool) -> Fit:
    """Raise unless the file and `like` agree within `where`, as far as `strict` asks for it."""
    containers = Containers(archive, like)
    in_like = _leaves_of_like(archive, like)
    in_file = _leaves_of_file(archive)
    selected_in_like = _select_in_like(like, [*containers.hollow_in_like, *in_like], where)
    file_tags = tags_by_path(archive.layout, [*containers.hollow_in_file, *in_file])
    selected_in_file = select_paths(file_tags, where, "load", optional=True)
    chosen = [path for path in in_like if path in selected_in_like]
    dropped = [path for path in in_file if path in selected_in_file and path not in in_like]

    values = _new_values(archive, like, chosen)
    settled = values.keys() | _may_stay(archive, like, containers)
    arrays = {path: in_like[path] for path in chosen if path not in settled}
    shared = [path for path in arrays if path in archive.entries]
    archive.check_readable(shared)
    partners = {path: in_file[path] for path in (*shared, *dropped)}
    is_related = not in_file.keys().isdisjoint(in_like)
    _check_pair(archive, arrays, partners, strict, is_related)
    if chosen and not shared and not values:
        raise StructureError(
            f"{load_headline(archive)}: it has none of the paths of like.\n"
            f"It has: {some(archive.layout.paths)}.\n"
            f"like has: {some(sorted(chosen))}.\n{_RENAME}"
        )

    selected = selected_in_like | selected_in_file
    touched = scopes(selected).union(selected, [""])
    unlike = [(path, why) for path, why in containers.differences() if path in touched]
    if unlike and strict:
        headline = f"{load_headline(archive)}: these would not come back as they were saved."
        remedy = (
            "Give like what was saved there. To keep what like has, as for a class with a new "
            "name, pass strict=False."
        )
        raise StructureError(listing(headline, unlike, remedy))
    kept = [path for path in arrays if path not in archive.entries]
    extras = archive.extras.only(touched)
    restored = Restored(values, extras.types, extras.orders)
    return Fit(arrays, restored, report_skipped(archive, kept, dropped, unlike))


def _leaves_of_like(archive: Archive, like: Inventory) -> TypesByPath:
    """The leaves of `like` that need a partner. A `None` does only where the file has a value."""
    no_arrays = [
        path for path, x in like.values.items() if x is not None or _has_value(archive, path)
    ]
    if archive.extras.is_whole:
        # A save refuses an object that holds data. So the file is of another tree, and the
        # pairing has to report the object.
        no_arrays += [path for path, x in like.objects.items() if not is_empty(x)]
    arrays = types_by_path(like.flat.layout, as_arrays(like.flat.buffers))
    return dict.fromkeys(no_arrays, NO_ARRAY) | arrays


def _has_value(archive: Archive, path: str) -> bool:
    """Whether the file has a Python value other than `None` at `path`."""
    if archive.extras.values.get(path) is not None:
        return True
    return path in archive.entries and _is_number(archive.entries[path])


def _leaves_of_file(archive: Archive) -> TypesByPath:
    """The leaves of the file that need a partner. A `None` does not."""
    if not archive.extras.is_whole:
        return archive.describe()
    values = [path for path, value in archive.extras.values.items() if value is not None]
    return dict.fromkeys(values, NO_ARRAY) | archive.describe()


def _select_in_like(like: Inventory, paths: list[str], where: "Where | None") -> set[str]:
    if where is not None:
        # A selector may name a config whether the file has one or not, and has to match either way.
        paths = [*like.unopened_paths(), *paths]
    return select_paths(tags_by_path(like.flat.layout, paths), where, "load")


def _may_stay(archive: Archive, like: Inventory, containers: Containers) -> set[str]:
    """The Python values of `like` that the file may lack."""
    no_arrays = like.values.keys() | like.objects.keys() | like.settings
    return {path for path in no_arrays if path not in archive.entries and containers.may_lack(path)}


def _new_values(archive: Archive, like: Inventory, paths: Sequence[str]) -> dict[str, object]:
    """The file's strings, bytes, members and `None`s, and its numbers that change like's type."""
    stored = archive.extras.values
    arrays = like.flat.layout.index
    values: dict[str, object] = {}
    numbers: list[str] = []
    rows: list[Row] = []
    for path in paths:
        entry = archive.entries.get(path)
        is_number = entry is not None and _is_number(entry)
        if path in arrays and path not in stored and not is_number:
            continue
        old = _leaf_at(like, path)
        # The file's `None` takes the place of a Python number, but never that of an array.
        takes_none = path not in arrays or type(old) in NUMBERS
        if path in stored and (stored[path] is not None or takes_none):
            try:
                values[path] = _in_type_of(old, stored[path])
            except (KeyError, ValueError):
                found = shorten(repr(stored[path]))
                rows.append((path, f"like {type(old).__name__}, the file {found}"))
        elif entry is not None and is_number and _changes_type(old, entry):
            numbers.append(path)
        elif entry is not None and path not in arrays:
            rows.append((path, f"like {type(old).__name__}, the file {entry.dtype}"))
    if rows:
        headline = f"{load_headline(archive)}: these values do not fit the types that like has."
        remedy = "Give like a value of the type that was saved, or pass where=~pt.match(path)."
        raise StructureError(listing(headline, rows, remedy))
    read = zip(numbers, archive.read(dict.fromkeys(numbers)), strict=False)
    return values | {path: np.asarray(x).item() for path, x in read}


def _leaf_at(tree: Inventory, path: str) -> object:
    """What `tree` has at `path`. For a packed leaf, that is its buffer."""
    layout, buffers = tree.flat.source
    if path in layout.index:
        return buffers[layout.places[layout.index[path]].buffer]
    return tree.values[path] if path in tree.values else tree.objects[path]


def _is_number(entry: Entry) -> bool:
    """Whether it is stored as a Python number is."""
    return not entry.shape and entry.key_impl is None and entry.dtype in _NUMBER_DTYPES


def _changes_type(old: object, number: Entry) -> bool:
    """Whether the file's `number` replaces `old` with a Python value of another type.

    Python code starts a total at `0` and a best score at `None`, and goes on with floats.
    """
    if old is None:
        return True
    return type(old) in NUMBERS and np.asarray(old).dtype != number.dtype


def _in_type_of(old: object, new: Plain) -> object:
    """Convert `new` for the place of `old`, or raise a `KeyError` or a `ValueError`."""
    if isinstance(new, Member):
        if not isinstance(old, enum.Enum):
            raise ValueError
        kind = type(old)
        return kind[new.name] if isinstance(new.name, str) else kind(new.name)
    if new is None or old is None or type(new) is type(old):
        return new
    raise ValueError


def _check_pair(
    archive: Archive, ours: TypesByPath, theirs: TypesByPath, strict: bool, is_related: bool
) -> None:
    """`is_related` says whether the file and `like` have any path in common."""
    differing = [
        path
        for path, kind in ours.items()
        if path not in theirs or kind.shape != theirs[path].shape
    ]
    carry = _carry_advice([*differing, *(theirs.keys() - ours.keys())])
    remedy = _RENAME
    if is_related:
        remedy = (
            f"{carry}Pass strict=False to allow missing and extra paths, where= to read a part, or "
            "via=pt.Conversion(rules) for other names."
        )
    check_pair(
        load_headline(archive),
        ("like", ours),
        ("the file", theirs),
        remedy,
        unfit_remedy=f"{carry}{LEAVE_OUT} To move its axes, pass via=pt.Conversion(rules).",
        # Integers of any width pair, since their values are checked as they are read. Each
        # distinct pair of types is judged once.
        fits=cache(takes_any_integers),
        allow_missing=not strict,
        allow_extra=not strict,
    )


def check_splits(archive: Archive, wanted: Wanted) -> None:
    """Raise unless each leaf can have its sharding. In a reader, that would look like damage."""
    rows: list[Row] = []
    for path, sharding in wanted.items():
        if sharding is None:
            continue
        shape = archive.entries[path].shape
        try:
            sharding.shard_shape(shape)
        except ValueError:
            rows.append((path, f"{shape} by {shorten(getattr(sharding, 'spec', sharding))}"))
    if rows:
        headline = f"{load_headline(archive)}: these leaves do not split evenly over their devices."
        raise PlacementError(listing(headline, rows, "Split another axis, or replicate them."))


def check_scales(archive: Archive, dtypes: Mapping[str, DType]) -> None:
    """Raise if an 8-bit float would be widened without its scale. `dtypes` has all that is read."""
    read = {archive.entries[path].name for path in dtypes}
    rows: list[Row] = []
    for path, dtype in dtypes.items():
        entry = archive.entries[path]
        if entry.scales and dtype.itemsize > 1 and not read.issuperset(entry.scales):
            unread = [name for name in entry.scales if name not in read]
            rows.append((path, f"is {entry.dtype}, and {some(unread)} beside it is not read"))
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
    """The notice of what `strict=False` let pass, or an empty string."""
    sections: dict[str, Sequence[Row]] = {
        "Kept from like, since the file lacks them:": kept,
        "Dropped, since like lacks them:": dropped,
        "As like has them, and not as they were saved:": unlike,
    }
    parts = listings(sections)
    if not parts:
        return ""
    lines = [f"{load_headline(archive)} with strict=False.", *parts, _carry_advice(kept)]
    return "\n".join(lines).rstrip()
