"""Whether a file fits the tree that it is loaded into, and what to say where it does not."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from jax.sharding import Sharding

from paramtree._base.errors import PlacementError, StructureError
from paramtree._base.messages import Row, listing, printable, shorten, some
from paramtree._base.paths import scopes
from paramtree._base.states import MOMENTS, OLD_COUNT, SECOND_MOMENTS
from paramtree._layout.pairing import LEAVE_OUT, Described, check_pair, takes_any_integers
from paramtree._storage.archive import Archive

_COUNT = re.compile(r"(.*/)?count(/value)?", re.DOTALL)
_RENAME = (
    "Load it without like=, fit its names with .scope or .rename, and pass that to like.set or "
    "call .to_tree(like) on it. For a subtree of the file, pass scope=."
)
_CARRY = (
    "To resume with other leaves or rules, load without like=, and pass the saved TrainState to "
    "opt.init(params, carry=saved). It takes each parameter's optimizer state by path."
)


def loading(archive: Archive) -> str:
    """How a message about this load starts."""
    return f"Loading '{printable(archive.file)}'"


def check_fit(archive: Archive, ours: Described, strict: bool, partial: bool) -> None:
    """Raise unless the file has what `ours` describes, as far as `strict` asks for it."""
    shared = [path for path in ours if path in archive.entries]
    archive.check_readable(shared)
    theirs = archive.describe()
    differing = [p for p, own in ours.items() if p not in theirs or own[0] != theirs[p][0]]
    carry = _carry_advice([*differing, *([] if partial else theirs.keys() - ours.keys())])
    check_pair(
        loading(archive),
        ("like", ours),
        ("the file", theirs),
        f"{carry}Pass strict=False to allow missing and extra paths, where= to read a part, or no "
        "like= and rename."
        if shared
        else _RENAME,
        unfit_remedy=f"{carry}{LEAVE_OUT} To convert it, load without like=.",
        fits=takes_any_integers,  # Their values are checked as they are read.
        allow_missing=not strict,
        allow_extra=not strict or partial,
    )
    if ours and not shared:
        raise StructureError(
            f"{loading(archive)}: it has none of the paths of like.\n"
            f"It has: {some(archive.layout.paths)}.\n"
            f"like has: {some(list(ours))}.\n{_RENAME}"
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
        headline = f"{loading(archive)}: these leaves do not split evenly over their devices."
        raise PlacementError(listing(headline, rows, "Split another axis, or replicate them."))


def _carry_advice(paths: Sequence[str]) -> str:
    """A line that names `carry=`, if any of `paths` is in the optimizer state of a `TrainState`."""
    is_optimizer = any("/opt_state/rules/" in f"/{path}" for path in paths)
    return f"{_CARRY}\n" if is_optimizer else ""


def check_counts(archive: Archive, ours: Described, kept: Sequence[str]) -> None:
    """Raise if an optimizer would get its count from the file, and the moments `kept` from like."""
    rows: list[Row] = []
    # A moment is a single leaf only where the parameters are one array. Users name leaves so, too.
    states, known = [], scopes(ours) | {path for path in ours if "/opt_state/" in f"/{path}"}
    for count in filter(archive.entries.__contains__, ours):
        if not (found := _COUNT.fullmatch(count)):
            continue
        state = found[1] or ""
        if not any(state + name in known for name in SECOND_MOMENTS):
            continue
        fields = tuple(f"{state}{name}/" for name in MOMENTS)
        lacking = [path for path in kept if f"{path}/".startswith(fields)]
        if lacking and np.any(next(archive.read({count: None}))):
            rows += [(path, "") for path in lacking]
            states.append(state.removesuffix("/") or "**")
    if rows:
        headline = (
            f"{loading(archive)}: it has the optimizer's count, but not these moments. {OLD_COUNT}"
        )
        remedy = (
            f"{_carry_advice([path for path, _ in rows])}To keep that state as it is in like, pass "
            f"where=~pt.match({shorten(states, 300)})."
        )
        raise StructureError(listing(headline, rows, remedy))


def skipped(archive: Archive, kept: Sequence[str], dropped: Sequence[str]) -> str:
    """The notice of what `strict=False` let pass, or no text."""
    parts = [
        listing(headline, [(path, "") for path in paths], "")
        for headline, paths in (
            ("Kept from like, since the file lacks them:", kept),
            ("Dropped, since like lacks them:", dropped),
        )
        if paths
    ]
    lines = [f"{loading(archive)} with strict=False.", *parts, _carry_advice(kept)]
    return "\n".join(lines).rstrip() if parts else ""
