"""A load never joins part of a saved optimizer state with part of another."""

from collections.abc import Set

from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing, shorten, some
from paramtree._storage.archive import Archive
from paramtree._storage.fitting import CARRY, load_headline
from paramtree._tree.inventory import Inventory
from paramtree._tree.state_guesses import at_or_below, guess_counted_states


def check_optimizers(archive: Archive, like: Inventory, read: Set[str]) -> None:
    """Raise if an optimizer's state would be read in part, or into a rule of other parameters."""
    layout = like.flat.layout
    states = {rule: at_or_below(layout, rule) for rule in like.rules}
    states |= guess_counted_states(layout, like.rules)
    rows: list[Row] = []
    refused = []
    for scope, paths in states.items():
        if not read.isdisjoint(paths) and (faults := _faults(archive, like, read, scope, paths)):
            rows += faults
            refused.append(scope or "**")
    if rows:
        headline = (
            f"{load_headline(archive)}: the state of an optimizer's rule, with its count, loads "
            "whole or not at all, and only for the same parameters."
        )
        remedy = (
            "To keep that state as it is in like, leave it out: "
            f"where=~pt.match({shorten(refused, 300)}).\n{CARRY}"
        )
        raise StructureError(listing(headline, rows, remedy))


def _faults(
    archive: Archive, like: Inventory, read: Set[str], scope: str, paths: list[str]
) -> list[Row]:
    """Why the state at `scope`, which has `paths` in `like`, would not load whole."""
    rows: list[Row] = [(path, "would stay as it is in like") for path in paths if path not in read]
    if scope in like.rules:
        saved = (archive.layout.paths[i] for i in archive.layout.under(scope))
        rows += [(path, "is not in like") for path in saved if path not in like.flat.layout.index]
    saved_label = archive.extras.rules.get(scope)
    label = like.rules.get(scope)
    if saved_label and label and saved_label != label:
        rows.append((scope, f"is for {some(saved_label, 3)}, and in like for {some(label, 3)}"))
    return rows
