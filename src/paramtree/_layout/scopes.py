"""`scopes=`: which path of a source each path of a target pairs with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from paramtree._base.errors import ArgumentError, ArgumentTypeError, PathError
from paramtree._base.messages import shorten
from paramtree._base.paths import check_path, first_in, join, no_scope
from paramtree._layout.layout import CACHE_SIZE, Layout
from paramtree._layout.masks import Mask, mask_of


@dataclass(frozen=True)
class Scopes:
    """Scopes of a target, of which none is within another, each with its scope in the source.

    A scope may also be one leaf, and the root is the empty string.
    """

    pairs: tuple[tuple[str, str], ...]

    @cached_property
    def _sources(self) -> dict[str, str]:
        return dict(self.pairs)

    def partner(self, path: str) -> str | None:
        """The source's path for the target's `path`, or `None` outside the scopes."""
        scope = first_in(self._sources, path)
        if scope not in self._sources:
            return None
        return moved(path, scope, self._sources[scope])

    def in_target(self, layout: Layout, what: str) -> Mask:
        """The paths that they hold. Raises for a scope that `layout` lacks."""
        positions = []
        for scope, _ in self.pairs:
            positions += _find(layout, scope, f"{what}: scopes=, in the target")
        return mask_of(positions, len(layout.paths))

    def check_source(self, layout: Layout, what: str) -> None:
        for _, scope in self.pairs:
            _find(layout, scope, f"{what}: scopes=, in the source")

    def in_source(self, layout: Layout, paths: Sequence[str]) -> Mask:
        """The partners of the target's `paths`, as far as the source's `layout` has them."""
        partners = layout.index.keys() & map(self.partner, paths)
        return mask_of((layout.index[str(path)] for path in partners), len(layout.paths))

    def without_those_of(self, ints: Iterable[str], *, unless_in: Layout) -> "Scopes":
        """Drop the scopes that hold Python `ints` and no array, which would count as misspelt."""
        with_ints = {first_in(self._sources, path) for path in ints}
        empty = {scope for scope in with_ints if scope and not unless_in.at_or_under(scope)}
        return Scopes(tuple((ours, theirs) for ours, theirs in self.pairs if ours not in empty))


SAME_PATHS = Scopes((("", ""),))


def moved(path: str, old: str, new: str) -> str:
    """`path`, which is at or below the scope `old`, at the same place in the scope `new`."""
    return join(new, path.removeprefix(old).lstrip("/"))


def read_scopes(scopes: Mapping[str, str], what: str) -> Scopes:
    """The `scopes=` argument of `what`, checked."""
    pairs = tuple(scopes.items()) if isinstance(scopes, Mapping) else ()
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ArgumentTypeError(
            f"{what}: scopes is a dict from a target's scope to its source's, like "
            f"{{'target': 'critic'}}, not {shorten(repr(scopes))}."
        )
    return _checked(pairs, what)


@lru_cache(CACHE_SIZE)
def _checked(pairs: tuple[tuple[str, str], ...], what: str) -> Scopes:
    targets = dict(pairs)
    for name in filter(None, [*targets, *targets.values()]):
        check_path(name)
    for scope in filter(None, targets):
        parent, _, _ = scope.rpartition("/")
        outer = first_in(targets, parent)
        if outer in targets:
            raise ArgumentError(
                f"{what}: scopes= would write '{shorten(scope)}' twice, since it is within "
                f"'{shorten(outer)}'. Name scopes that stand side by side, or make two calls."
            )
    return Scopes(pairs)


def _find(layout: Layout, scope: str, what: str) -> list[int]:
    positions = layout.at_or_under(scope)
    if scope and not positions:
        raise PathError(f"{what}: {no_scope(scope, layout.paths)}")
    return positions
