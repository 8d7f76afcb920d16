"""`load`, and whether a file fits the tree that it is loaded into."""

import enum
import math
import re
from collections.abc import Callable, Mapping, Sequence, Set
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

import jax
import numpy as np
from jax.sharding import Sharding

from paramtree._base.arrays import ARRAYS, HOST_ARRAYS, NUMBERS, Array, PyTree, cast, to_host, weak
from paramtree._base.devices import from_host, on_real_devices, put, replicated, to_device, to_numpy
from paramtree._base.dtypes import DType, canonical, castable
from paramtree._base.errors import ArgumentError, PathError, PlacementError, StructureError
from paramtree._base.messages import Row, listing, listings, notice, printable, shorten, some
from paramtree._base.paths import check_path, first_in, no_scope, scopes
from paramtree._exec.job import Flat
from paramtree._exec.overflow import check_cast
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers
from paramtree._layout.pairing import (
    LEAVE_OUT,
    TypesByPath,
    check_pair,
    takes_any_integers,
    types_by_path,
)
from paramtree._layout.selectors import Where, select_paths, tags_by_path
from paramtree._storage.archive import Archive, Entry, Extras, join_archives
from paramtree._storage.formats.detect import PathLike, make_chooser, read_chosen
from paramtree._storage.processes import check_same_file
from paramtree._tree import flax
from paramtree._tree.flatten import ROOT, flatten
from paramtree._tree.inventory import Inventory, Member, Plain
from paramtree._tree.optax_state import COUNT, MOMENTS, SECOND_MOMENTS
from paramtree._tree.params import Outline, Params, params_of
from paramtree._tree.spec import Spec
from paramtree.sharding._placement import Placement, check_placement

T = TypeVar("T")


Specs: TypeAlias = Mapping[str, "Spec | Specs"]


@overload
def load(
    path: PathLike,
    like: Specs | None = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> Params: ...
@overload
def load(
    path: PathLike,
    like: T,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> T: ...
def load(
    path: PathLike,
    like: PyTree = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> Any:
    """The leaves of a file: one of `save`'s, or someone else's. Nothing is ever unpickled.

    Args:
        path: A safetensors file, a Hugging Face folder, an Orbax directory, step or run, an `.npz`,
            or a file of Flax's `to_bytes`. In other people's safetensors and `.npz` files, the dots
            in a name become slashes. A directory of `Checkpoints` gives its newest step.
        like: A tree that gives the result its structure, dtypes, tags and shardings. Abstract
            shapes will do, and a spec table gives `Params`. Without it the result is `Params`,
            which hold the arrays and the numbers, and no strings.
        where: Read only these leaves. With `like`, the others come from it, and it must have each
            path of the file that is selected.
        placement: Shard the result by this.
        strict: With `False`, leaves that the file lacks come from `like`, and those that `like`
            lacks are dropped. A notice lists both. A wrong shape or kind of dtype raises all the
            same, and so does the state of an optimizer's rule that would be read in part.
        scope: Read the subtree under this path as if it were the file. The other arguments then
            see paths without it.

    Returns:
        A tree in the type of `like`, or else `Params`. Without `like` they have the file's tags,
            and where it has none, those that `Params` gives.

    Raises:
        MissingFileError: If there is nothing at `path`.
        FileFormatError: If the file is damaged, or in a format that is not read.
        StructureError: If the file does not fit `like`. It lists the paths.
    """
    tree, identity = load_chosen(
        make_chooser(path), like, where=where, placement=placement, strict=strict, scope=scope
    )
    check_same_file(tree, identity)
    return tree


def load_chosen(
    choose: Callable[[], Path],
    like: PyTree,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> tuple[Any, str]:
    """The tree, and words that tell the file from another."""

    def use(archive: Archive) -> tuple[Any, str, str]:
        loaded = _load(_under(archive, scope), like, where, placement, strict)
        return *loaded, f"checksum {archive.checksum or 'unknown'}"

    tree, skipped, identity = read_chosen(choose, use)
    if skipped:
        notice(skipped)
    return tree, identity


def _under(archive: Archive, scope: str | None) -> Archive:
    """The file that saving the subtree at `scope` would have given. That may be one bare leaf."""
    if scope is None:
        return archive
    paths, extras = archive.layout.paths, archive.extras.under(check_path(scope))
    parts = [(paths[i][len(scope) + 1 :], archive, paths[i]) for i in archive.layout.under(scope)]
    if not parts and scope in archive.entries:
        parts = [(ROOT, archive, scope)]
    if not parts and not any(value is not None for value in extras.values.values()):
        raise PathError(f"{load_headline(archive)}: {no_scope(scope, paths)}")
    return join_archives(archive.file, parts, extras=extras)


def _load(
    archive: Archive, like: PyTree, where: "Where | None", placement: Placement | None, strict: bool
) -> tuple[Any, str]:
    """The tree, and the text of a notice."""
    if like is None:
        if not archive.entries and any(archive.extras.values.values()):
            raise ArgumentError(
                f"{load_headline(archive)}: this is text, which Params cannot hold. Pass like=, "
                "such as like='' for one string."
            )
        specs = (Spec(entry.shape, entry.dtype) for entry in archive.entries.values())
        outline, archive.extras = Outline(archive.extras.lengths, archive.extras.rules), Extras()
        params, text = _load(archive, params_of(archive.layout, specs), where, placement, strict)
        params._from_file = outline
        return params, text
    # A file that leaves things out may lack a dataclass, which then stays as it is.
    known = None if archive.extras.is_whole else scopes(archive.entries)
    inventory = Inventory(like, "load", known)
    inventory.check_functions()
    flax.check_no_ties(flax.find_ties(inventory.variables))
    flat, shardings = inventory.flat, _shardings(inventory, placement)
    fit = fit_to_like(archive, inventory, where, strict)
    if (
        isinstance(like, Mapping)
        and flat.buffers
        and all(isinstance(x, Spec) for x in flat.buffers)
    ):
        mask = bytes(path in fit.arrays for path in flat.layout.paths)
        flat = flatten(params_of(flat.layout.unpacked().subset(mask), compress(flat.buffers, mask)))
        shardings = list(compress(shardings, mask))
        return flat.rebuild(_fill(archive, flat, fit.arrays, shardings)), fit.notice
    check_optimizers(archive, inventory, fit.arrays.keys() & archive.entries.keys())
    tree = flat.rebuild(_fill(archive, flat, fit.arrays, shardings))
    return inventory.rebuild(tree, fit.values), fit.notice


def _shardings(inventory: Inventory, placement: Placement | None) -> list[Any]:
    """Where each buffer goes. `None` leaves it to JAX."""
    flat = inventory.flat
    if placement is not None:
        found = flat.buffers_of(check_placement(placement, "load").shardings(inventory.tree))
        return [
            s if isinstance(s, Sharding) and name not in inventory.settings else None
            for name, s in zip(flat.layout.buffer_names, found, strict=True)
        ]
    fixed = (x if getattr(x, "committed", True) else None for x in flat.buffers)
    return on_real_devices([getattr(x, "sharding", None) for x in fixed])


def _fill(archive: Archive, flat: Flat[Any], ours: TypesByPath, shardings: list[Any]) -> list[Any]:
    """The buffers of `flat`, with the file's values at those paths of `ours` that it has."""
    layout, old = flat.layout, as_arrays(flat.buffers)
    homes = {path: place[0] for path, place in zip(layout.paths, layout.places, strict=True)}
    part = layout.unpacked().subset(
        bytes(path in ours and path in archive.entries for path in layout.paths)
    )
    rows = [
        (p, "") for p, b in homes.items() if p not in part.index and not isinstance(old[b], ARRAYS)
    ]
    if rows:
        headline = (
            f"{load_headline(archive)}: these leaves are not read, and like has no values for them."
        )
        raise StructureError(listing(headline, rows, "Pass a tree of arrays as like."))

    wanted = {}
    for path in part.paths:
        sharding = shardings[homes[path]]
        shared = sharding is not None and layout.index[path] in layout.packed_shapes
        wanted[path] = replicated(sharding) if shared else sharding
    check_splits(archive, wanted)
    leaves = []
    for (path, sharding), value in zip(wanted.items(), archive.read(wanted), strict=True):
        template = flat.buffers[homes[path]]
        on_host = sharding is None and isinstance(template, (*NUMBERS, *HOST_ARRAYS))
        try:
            leaf = _convert(path, value, ours[path][1], sharding, on_host)
        except ArgumentError as error:
            advice = "To read the rest, pass where= or scope=."
            raise ArgumentError(f"{load_headline(archive)}: {error}\n{advice}") from None
        leaves.append(weak(leaf) if archive.entries[path].weak and not on_host else leaf)
    buffers = regroup(layout, (part, leaves), (layout, old))
    return list(map(_finish, buffers, flat.buffers, shardings))


def _convert(path: str, value: Any, dtype: DType, sharding: Any, on_host: bool) -> Any:
    if isinstance(value, jax.Array) and castable(value.dtype, dtype):
        check_cast("load", path, value, dtype)
        return cast(value, dtype)
    if on_host:
        return to_host(path, value, dtype, copy=False)
    return from_host(to_host(path, to_numpy(value), canonical(dtype), copy=False), sharding)


def _finish(buffer: Any, template: Any, sharding: Any) -> Any:
    if sharding is None:
        return buffer.item() if type(template) in NUMBERS else buffer
    if isinstance(buffer, jax.Array):
        return put(buffer, sharding)
    return to_device("like", buffer, sharding)


def metadata(path: PathLike) -> dict[str, Any]:
    """What was passed as `metadata=` when `path` was saved, or `{}`. No array is read.

    Args:
        path: Whatever `load` opens.

    Examples:
        >>> pt.save("model.safetensors", {"w": 1.0}, metadata={"layers": [64, 64]})
        >>> pt.metadata("model.safetensors")
        {'layers': [64, 64]}
    """
    return read_chosen(make_chooser(path, "metadata"), lambda archive: archive.metadata)


# Whether a file fits the tree that it is loaded into, and what to say where it does not.

_NO_ARRAY: tuple[tuple[int, ...], Any] = (), None
_NUMBER_DTYPES = tuple(map(np.dtype, NUMBERS))
_RENAME = (
    "Load it without like=, fit its names with .scope or .rename, and pass that to like.set or "
    "call .to_tree(like) on it. For a subtree of the file, pass scope=."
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
    return Fit(ours, values, _report_skipped(archive, kept, dropped))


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
        f"{carry}Pass strict=False to allow missing and extra paths, where= to read a part, or no "
        "like= and rename."
        if is_related
        else _RENAME,
        unfit_remedy=f"{carry}{LEAVE_OUT} To convert it, load without like=.",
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


def _carry_advice(paths: Sequence[str]) -> str:
    """A line that names `carry=`, if any of `paths` is in the optimizer state of a `TrainState`."""
    is_optimizer = any("/opt_state/rules/" in f"/{path}" for path in paths)
    return f"{CARRY}\n" if is_optimizer else ""


def _report_skipped(archive: Archive, kept: Sequence[str], dropped: Sequence[str]) -> str:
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
