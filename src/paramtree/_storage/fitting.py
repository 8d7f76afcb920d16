"""Whether a file fits the tree that it is loaded into, and what to say where it does not."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._storage.archive import Archive
from paramtree._tree.dtypes import Shape, castable
from paramtree._tree.errors import Row, StructureError, listing, printable, shorten, some
from paramtree._tree.flat import key_path
from paramtree._tree.pairing import Described, check_pair
from paramtree._tree.paths import join

# The fields of optax's states that are corrected by the `count` beside them.
_MOMENTS = ("mu", "nu", "m", "v", "v_row", "v_col", "ema")
_RENAME = (
    "Load it without like=, fit its names with .scope or .rename, and pass that to like.set or "
    "call .to_tree(like) on it."
)


def loading(archive: Archive) -> str:
    """How a message about this load starts."""
    return f"Loading '{printable(archive.file)}'"


def check_fit(archive: Archive, ours: Described, strict: bool, partial: bool) -> None:
    """Raise unless the file has what `ours` describes, as far as `strict` asks for it."""
    shared = [path for path in ours if path in archive.entries]
    archive.check_readable(shared)
    check_pair(
        loading(archive),
        ("like", ours),
        ("the file", archive.describe()),
        "Pass strict=False to allow missing and extra paths, where= to read a part, or no like= "
        "and rename."
        if shared
        else _RENAME,
        unfit_remedy="To keep like's value where a shape or dtype differs, leave the leaf out "
        "with where=~pt.match(path). To convert it, load without like=.",
        fits=_fits,
        allow_missing=not strict,
        allow_extra=not strict or partial,
    )
    if ours and not shared:
        raise StructureError(
            f"{loading(archive)}: it has none of the paths of like.\n"
            f"It has: {some(archive.layout.paths)}.\n"
            f"like has: {some(list(ours))}.\n{_RENAME}"
        )


def _fits(ours: tuple[Shape, Any], theirs: tuple[Shape, Any]) -> bool:
    # Integers of any width pass here, and their values are checked as they are read.
    integers = all(jnp.issubdtype(side[1], jnp.integer) for side in (ours, theirs))
    return ours[0] == theirs[0] and (integers or castable(theirs[1], ours[1]))


def check_counts(archive: Archive, like: Any, ours: Described, kept: Sequence[str]) -> None:
    """Raise if an optimizer would get its count from the file, and the moments `kept` from like."""
    rows: list[Row] = []
    states = []
    for keys, node in jax.tree.leaves_with_path(like, is_leaf=_has_counted_moments):
        if not _has_counted_moments(node):
            continue
        state = key_path(keys)
        count, fields = join(state, "count"), tuple(join(state, f"{m}/") for m in _MOMENTS)
        lacking = [path for path in kept if f"{path}/".startswith(fields)]
        is_read = count in ours and count in archive.entries
        if lacking and is_read and np.any(next(archive.read({count: None}))):
            rows += [(path, "") for path in lacking]
            states.append(state or "**")
    if rows:
        headline = (
            f"{loading(archive)}: it has the optimizer's count, but not these moments. New moments "
            "under an old count make Adam's steps up to 6.5 times too large."
        )
        remedy = (
            f"To keep that state as it is in like, pass where=~pt.match({shorten(states, 300)})."
        )
        raise StructureError(listing(headline, rows, remedy))


def _has_counted_moments(node: Any) -> bool:
    fields = getattr(type(node), "_fields", ())
    is_optax = type(node).__module__.startswith("optax.")
    return is_optax and "count" in fields and any(name in fields for name in _MOMENTS)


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
    return "\n".join([f"{loading(archive)} with strict=False.", *parts]) if parts else ""
