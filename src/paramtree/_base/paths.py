"""What a path is, and the order of paths."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import listing, shorten, some, suggest

MAX_DEPTH = 128


def segments(path: str) -> list[str]:
    """Also the sort key: paths compare segment by segment, as JAX flattens nested dicts."""
    return path.split("/")


def check_path(path: object) -> str:
    if not isinstance(path, str):
        raise ArgumentTypeError(
            f"A path is a string, not {shorten(repr(path))}. For a number, write f'layer{{i}}'."
        )
    parts = segments(path)
    if "" in parts:
        raise ArgumentError(
            f"'{shorten(path)}' has an empty segment. A path is non-empty names joined by single "
            "slashes, like 'fc1/w'."
        )
    if len(parts) > MAX_DEPTH:
        raise ArgumentError(
            f"'{shorten(path)}' is {len(parts)} segments deep, and the limit is {MAX_DEPTH}. "
            "Number the layers side by side instead of nesting them."
        )
    return path


def check_depth(depth: object, what: str) -> None:
    if depth is not None and (not isinstance(depth, int) or depth < 1):
        raise ArgumentError(
            f"{what}: depth is a number of levels, 1 or more, or None, not {depth!r}."
        )


def join(prefix: str, name: str) -> str:
    return f"{prefix}/{name}" if prefix and name else prefix or name


def first_in(known: Container[str], path: str) -> str:
    """`path` or the scope above it that is `known`, or else no text."""
    while path and path not in known:
        path = path.rpartition("/")[0]
    return path


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for path, leaf in flat.items():
        *above, name = segments(path)
        level = nested
        for scope in above:
            level = level.setdefault(scope, {})
        level[name] = leaf
    return nested


def scopes(paths: Iterable[str]) -> set[str]:
    """Every scope above any of `paths`."""
    found: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in found:
            found.add(path)
    return found


def no_scope(prefix: str, paths: Sequence[str]) -> str:
    """What to say where none of `paths` is below `prefix`."""
    found = sorted(scopes(paths))
    hint = " (it is a leaf)" if prefix in paths else suggest(prefix, found)
    return f"No scope '{shorten(prefix)}'{hint}.\nThe scopes are: {some(found)}."


def path_order(paths: Sequence[str], what: str) -> list[int]:
    """The positions of `paths` in path order. Raises unless they can stand in one tree."""
    order = sorted(range(len(paths)), key=lambda i: segments(check_path(paths[i])))
    if clashes := collisions([paths[i] for i in order]):
        remedy = "Each leaf needs a path of its own: rename, prefix or drop one of them."
        raise StructureError(listing(f"{what}: paths collide.", clashes, remedy))
    return order


def collisions(ordered: Sequence[str]) -> list[tuple[str, str]]:
    """The paths, of some in path order, that cannot stand in one tree with the next."""
    return [
        (a, "occurs more than once" if a == b else f"is a leaf, and the scope of '{shorten(b)}'")
        for a, b in pairwise(ordered)
        if a == b or b.startswith(a + "/")
    ]
