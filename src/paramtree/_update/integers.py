"""Python ints in a copy. A user's `jit` makes arrays of them, so they are copied outside it too."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from paramtree._base.arrays import to_host
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import Row, listing
from paramtree._base.paths import segments
from paramtree._base.tracing import is_tracer
from paramtree._exec.device_sets import EQUAL_PATHS
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._layout.layout import CACHE_SIZE, Layout, layout_of_names
from paramtree._layout.scopes import Scopes
from paramtree._layout.selectors import (
    Planner,
    Where,
    is_optional,
    match,
    select_paths,
    tags_by_path,
)
from paramtree._tree.flatten import flatten, has_python_ints, python_ints, with_python_numbers
from paramtree._update.sides import Sides
from paramtree._update.timing import Timing

T = TypeVar("T")


def has_ints(sides: Sides[T]) -> bool:
    return has_python_ints(sides.target) or has_python_ints(sides.source)


def copy_ints(
    what: str, sides: Sides[T], may_write: Callable[[Sequence[Row]], bool]
) -> tuple[Sides[T], bool]:
    """Give the selected ints of the target the values of their partners.

    Args:
        what: The public function, for errors.
        sides: Those of the call.
        may_write: It is shown the ints that differ, if any do, and may raise.

    Returns:
        The sides for the update of the arrays, and whether only ints are selected, so that no
            array needs an update.
    """
    target, source, where, partners = sides
    ours = python_ints(target)
    theirs = python_ints(source)
    scopes = partners.scopes
    _check_scopes(what, scopes, target.layout, tuple(ours), source.layout, tuple(theirs))
    selected = _selection.given(where)(target.layout, tuple(ours), where, what)
    chosen = {path: other for path in selected if (other := scopes.partner(path)) is not None}

    our_arrays = {}  # On either side, an int whose partner is an array becomes one.
    their_arrays = {}
    new = {}  # Where both are ints, and differ, the source's.
    for path, other in chosen.items():
        if path in ours and other in source.layout.index:
            our_arrays[path] = to_host(path, ours[path])
        elif path not in ours and other in theirs:
            their_arrays[other] = to_host(other, theirs[other])
        elif path in ours and theirs.get(other, ours[path]) != ours[path]:
            new[path] = theirs[other]
    rows = [(path, f"target {ours[path]}, source {new[path]}") for path in sorted(new)]
    if new and not may_write(rows):
        new = {}

    where = among_arrays(target, where, what)
    if our_arrays or new:
        target = flatten(with_python_numbers(target, {**our_arrays, **new}))
    if their_arrays:
        source = flatten(with_python_numbers(source, their_arrays))
    scopes = scopes.without_those_of(ours, unless_in=target.layout)
    has_only_ints = bool(chosen) and chosen.keys().isdisjoint(target.layout.paths)
    return Sides(target, source, where, partners._replace(scopes=scopes)), has_only_ints


def with_ints_of(what: str, held: Flat[T], source: AnyFlat) -> tuple[Flat[T], AnyFlat]:
    """Both sides of an update of all leaves, once `held` has taken the ints of `source`."""
    sides = Sides(held, source, None, EQUAL_PATHS)
    if has_ints(sides):
        sides, _ = copy_ints(what, sides, lambda rows: True)
    return sides.target, sides.source


def are_ints_due(what: str, timing: Timing, every: int, rows: Sequence[Row]) -> bool:
    """Whether the ints of `rows` are to be written. Raises unless there is one plain answer."""
    due = timing.is_due(every)
    if due is None:
        return True
    if is_tracer(due):
        cause = "a traced step" if timing.when is None else "a traced when= or step"
    elif np.any(due) != np.all(due):
        cause = "a when= that differs between members"
    else:
        return bool(np.all(due))
    headline = f"{what}: these Python ints differ, and {cause} cannot choose among them."
    remedy = "Make them arrays, with jnp.asarray, or leave them out with where=."
    raise ArgumentError(listing(headline, rows, remedy))


def among_arrays(target: AnyFlat, where: "Where | None", what: str) -> "Where | None":
    """`where`, checked against the arrays and the ints, for a call that sees no ints."""
    if where is None or not (ints := tuple(python_ints(target))):
        return where
    _selection.given(where)(target.layout, ints, where, what)
    return match(where, optional=True)


@Planner
def _selection(
    layout: Layout, ints: tuple[str, ...], where: "Where | None", what: str
) -> frozenset[str]:
    optional = where is not None and is_optional(match(where))
    return frozenset(select_paths(tags_by_path(layout, ints), where, what, optional=optional))


@lru_cache(CACHE_SIZE)
def _check_scopes(
    what: str,
    scopes: Scopes,
    target: Layout,
    our_ints: tuple[str, ...],
    source: Layout,
    their_ints: tuple[str, ...],
) -> None:
    """The update of the arrays does not see a scope that holds only ints."""
    scopes.in_target(layout_of_names(sorted([*target.paths, *our_ints], key=segments)), what)
    scopes.check_source(layout_of_names(sorted([*source.paths, *their_ints], key=segments)), what)
