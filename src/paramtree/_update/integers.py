"""Python ints in a copy. A user's `jit` makes arrays of them, so they are copied outside it too."""

from typing import TypeVar

from paramtree._base.arrays import to_host
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import listing
from paramtree._base.tracing import is_tracer
from paramtree._exec.flat import AnyFlat, Flat
from paramtree._layout.layout import Layout
from paramtree._layout.selectors import (
    Planner,
    Where,
    is_optional,
    match,
    select_paths,
    tags_by_path,
)
from paramtree._tree.flatten import flatten, python_ints, with_python_ints
from paramtree._update.period import Phase, is_due

T = TypeVar("T")


def copy_ints(
    what: str, target: Flat[T], source: AnyFlat, where: "Where | None", phase: Phase, every: int
) -> "tuple[Flat[T], AnyFlat, Where | None, bool]":
    """Give the selected ints of `target` the values of `source`, if the update is due.

    Returns:
        The target, the source and the selector for the update of the arrays, and whether `where`
            selects only ints, so that no array needs an update.
    """
    ours = python_ints(target)
    theirs = python_ints(source)
    chosen = _selection.given(where)(target.layout, tuple(ours), where, what)
    for_arrays = among_arrays(target, where, what)
    # An int whose partner is an array becomes one.
    arrays = {p: to_host(p, n) for p, n in ours.items() if p in chosen and p in source.layout.index}
    partners = {p: to_host(p, n) for p, n in theirs.items() if p in target.layout.index}
    new = {p: n for p, n in theirs.items() if p in chosen and ours.get(p, n) != n}
    due = is_due(phase, every) if new else None
    if is_tracer(due):
        headline = f"{what}: these Python ints differ, and a traced step cannot choose among them."
        remedy = "Make them arrays, with jnp.asarray, or leave them out with where=."
        rows = [(path, f"target {ours[path]}, source {n}") for path, n in new.items()]
        raise ArgumentError(listing(headline, rows, remedy))
    if due is not None and not due:
        new = {}
    if arrays or new:
        target = flatten(with_python_ints(target, {**arrays, **new}))
    if partners:
        source = flatten(with_python_ints(source, partners))
    has_only_ints = chosen.isdisjoint(target.layout.paths) and not chosen.isdisjoint(ours)
    return target, source, for_arrays, has_only_ints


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
