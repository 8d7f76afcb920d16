"""A load never joins part of a saved optimizer state with part of another."""

import re
from collections.abc import Set

from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing, shorten, some
from paramtree._base.paths import first_in
from paramtree._layout.tags import is_optimizer_state
from paramtree._storage.archive import Archive
from paramtree._storage.fitting import CARRY, load_headline
from paramtree._tree import flax
from paramtree._tree.inventory import Inventory
from paramtree._tree.optax_state import COUNT, MOMENTS, SECOND_MOMENTS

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
            if any(below(p) if is_optimizer_state(p) else layout.under(p) for p in second):
                moments = [path for name in MOMENTS for path in below(state + name)]
                states[state.removesuffix("/")] = [count, *moments]
    return states
