"""The one selector language, behind every `where` and every rule table."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final, Generic, Literal, ParamSpec, TypeAlias, TypeVar, cast

from paramtree._base.arrays import ArrayType
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentTypeError, SelectorError
from paramtree._base.messages import listing, shorten, some, suggest
from paramtree._base.paths import scopes, segments
from paramtree._base.public import Public
from paramtree._layout.globs import compile_glob, fixed_head
from paramtree._layout.layout import CACHE_SIZE, Layout, only_floating
from paramtree._layout.masks import Mask, both, complement, mask_of, positions_of, union
from paramtree._layout.tags import OUR_TAGS, RNG, STATE, TRAINABLE, Tags, tag_set

P = ParamSpec("P")
V = TypeVar("V")

Where: TypeAlias = "str | re.Pattern[str] | Selector | Callable[[str], object] | Sequence[Where]"

# The kinds of `Selector`, each with what its `_args` hold. Pickles store these strings.
_Kind = Literal["glob", "regex", "function", "tags", "paths", "&", "|", "~", "optional"]
_GLOB: Final = "glob"  # One string.
_REGEX: Final = "regex"  # One compiled pattern.
_FUNCTION: Final = "function"  # One function of the path.
_TAGS: Final = "tags"  # The tags, sorted.
_PATHS: Final = "paths"  # The set of paths, and the set of those to train whatever their tags.
_AND: Final = "&"  # Two selectors.
_OR: Final = "|"  # Any number of selectors.
_NOT: Final = "~"  # One selector.
_OPTIONAL: Final = "optional"  # One selector, which may match nothing.


@dataclass(frozen=True, repr=False)
class Selector(metaclass=Public):
    """A choice of paths that `&`, `|` and `~` combine. `match`, `tagged` and `find` make one."""

    _kind: _Kind
    _args: tuple[Any, ...]
    _cacheable: bool = field(default=True, compare=False)  # False where it holds a function.

    def __and__(self, other: Where) -> "Selector":
        return _combine(_AND, self, other)

    def __rand__(self, other: Where) -> "Selector":
        return _combine(_AND, other, self)

    def __or__(self, other: Where) -> "Selector":
        return _combine(_OR, self, other)

    def __ror__(self, other: Where) -> "Selector":
        return _combine(_OR, other, self)

    def __invert__(self) -> "Selector":
        return _combine(_NOT, self)

    def __bool__(self) -> bool:
        raise ArgumentTypeError("Combine selectors with &, | and ~, not with and, or and not.")

    def __repr__(self) -> str:
        if self._kind == _PATHS:
            paths, *_ = self._args
            return f"find({some(sorted(paths), 3)})"
        args = [repr(arg) for arg in self._args]
        if self._kind in (_AND, _OR):
            return "(" + f" {self._kind} ".join(args) + ")"
        listed = ", ".join(args)
        if self._kind == _NOT:
            return f"~{listed}"
        if self._kind == _TAGS:
            return f"tagged({listed})"
        if self._kind == _OPTIONAL:
            return f"match({listed}, optional=True)"
        return f"match({listed})"


def match(selector: Where, *, optional: bool = False) -> Selector:
    """Wrap a glob, a regex, a function of the path or a list of them, so that they combine.

    Args:
        selector: In a glob, `*` stands for anything within one segment and `**` for any number
            of segments. A glob also selects everything below what it matches.
        optional: Let a glob, a regex, a tag or a `find` match nothing. Otherwise that is an error.

    Examples:
        >>> p = pt.Params({"fc/w": 1.0, "fc/b": 0.0, "head/w": 2.0})
        >>> list(p.select(pt.match("**/w") & ~pt.match("head")))
        ['fc/w']
    """
    if isinstance(selector, Selector):
        result = selector
    elif isinstance(selector, str):
        result = Selector(_GLOB, (selector,))
    elif isinstance(selector, re.Pattern):
        result = Selector(_REGEX, (selector,))
    elif isinstance(selector, (tuple, list)):
        result = _combine(_OR, *selector)
    elif isinstance(selector, type):
        # Called on a path, most classes would give something true, and so select every leaf.
        raise ArgumentTypeError(
            f"The class {shorten(selector.__name__)} is no selector, because a selector sees paths "
            f"and not types. Pass pt.find(tree, {shorten(selector.__name__)}), which finds them in "
            "the tree. list(pt.Params.from_tree(tree)) shows all paths."
        )
    elif callable(selector):
        result = Selector(_FUNCTION, (selector,), _cacheable=False)
    else:
        raise ArgumentTypeError(
            f"{shorten(repr(selector))} is no selector. Pass a glob, a compiled regex, "
            "pt.tagged(...), a function of the path, or a list of those."
        )
    return _combine(_OPTIONAL, result) if optional else result


def tagged(tag: str, *more: str) -> Selector:
    """Select the leaves that carry all of these tags.

    A tag of your own raises on a tree in which no leaf has it, unless the selector is wrapped in
    `pt.match(..., optional=True)`.
    """
    return Selector(_TAGS, tuple(sorted(tag_set([tag, *more]))))


def of_paths(paths: Iterable[str], trained: Iterable[str] = ()) -> Selector:
    """Select these very paths. An optimizer takes those in `trained` whatever their tags."""
    return Selector(_PATHS, (frozenset(paths), frozenset(trained)))


def trained_by(selector: Selector) -> frozenset[str]:
    """The `trained` of each `of_paths` that `selector` includes, and does not exclude."""
    if selector._kind == _PATHS:
        _, *trained = selector._args  # A pickle of an earlier version may have the paths alone.
        return frozenset().union(*trained)
    if selector._kind in (_AND, _OR, _OPTIONAL):
        return frozenset().union(*map(trained_by, selector._args))
    return frozenset()


IS_TRAINABLE = tagged(TRAINABLE)
IS_STATE = tagged(STATE)
IS_RNG = tagged(RNG)


def is_selector(x: object) -> bool:
    if isinstance(x, (tuple, list)):
        return all(map(is_selector, x))
    return isinstance(x, (Selector, str, re.Pattern)) or callable(x)


def is_optional(selector: Selector) -> bool:
    """Whether `selector` was marked as one that may match nothing, or all its alternatives were."""
    if selector._kind == _OR:
        return bool(selector._args) and all(map(is_optional, selector._args))
    return selector._kind == _OPTIONAL


def _combine(kind: _Kind, *parts: Where) -> Selector:
    selectors = tuple(map(match, parts))
    return Selector(kind, selectors, all(part._cacheable for part in selectors))


def holds_function(where: object) -> bool:
    """Whether `where` may answer otherwise the next time, or keep the user's arrays alive."""
    if isinstance(where, Selector):
        return not where._cacheable
    if isinstance(where, tuple):
        return any(map(holds_function, where))
    return not isinstance(where, (str, re.Pattern))  # A list can change too.


class Planner(Generic[P, V]):
    """A function that is cached, unless a selector among its arguments holds a function."""

    def __init__(self, plan: Callable[P, V], size: int = CACHE_SIZE) -> None:
        self._afresh = plan
        self._cached = cast(Callable[P, V], lru_cache(size)(plan))

    def given(self, *wheres: object) -> Callable[P, V]:
        """The function to call with these selectors."""
        for where in wheres:
            if where is not None and holds_function(where):
                return self._afresh
        return self._cached


def resolve(layout: Layout, where: "Where | None", what: str) -> Mask:
    """The paths that `where` selects. `None` selects all."""
    if where is None:
        return layout.everything
    # A glob is a cache key as it is, and so is a tuple of globs. A `Selector` is slower.
    if isinstance(where, (list, tuple)) and set(map(type, where)) == {str}:
        return _masks.given()(layout, tuple(where), what)
    if not isinstance(where, str):
        where = match(where)
    return _masks.given(where)(layout, where, what)


def tags_by_path(layout: Layout, paths: Iterable[str]) -> dict[str, Tags]:
    """The tags of `layout`, and none for the other `paths`."""
    return dict.fromkeys(paths, Tags()) | dict(zip(layout.paths, layout.tags, strict=True))


def select_paths(
    tags: Mapping[str, Tags], where: "Where | None", what: str, *, optional: bool = False
) -> set[str]:
    """Those that `where` selects, among paths that need not stand in one tree."""
    if where is None:
        return set(tags)
    paths = sorted(tags, key=segments)
    layout = Layout(paths, map(tags.__getitem__, paths))
    mask = resolve(layout, match(where, optional=optional), what)
    if not optional:
        require_some(layout, mask, what)
    return {path for path, chosen in zip(paths, mask, strict=True) if chosen}


def _evaluate(layout: Layout, where: Where, what: str, optional: bool = False) -> Mask:
    selector = match(where)
    kind = selector._kind
    if kind == _TAGS:
        return _with_tags(layout, selector._args, what, optional)
    if kind == _PATHS:
        paths, *_ = selector._args
        return _among(layout, paths, what, optional)
    if kind == _GLOB:
        (glob,) = selector._args
        return _match_glob(layout, glob, what, optional)
    if kind == _REGEX:
        (regex,) = selector._args
        return _match_regex(layout, regex, what, optional)
    if kind == _FUNCTION:
        (test,) = selector._args
        return bytes(bool(test(path)) for path in layout.paths)
    if kind == _OPTIONAL:
        (inner,) = selector._args
        return _evaluate(layout, inner, what, optional=True)

    # A generator, since the masks of a long list would together take much memory.
    masks = (_evaluate(layout, part, what, optional) for part in selector._args)
    if kind == _NOT:
        return complement(*masks)
    if kind == _AND:
        return both(*masks)
    return union(masks) if selector._args else complement(layout.everything)


_masks = Planner(_evaluate, 4 * CACHE_SIZE)


def _match_glob(layout: Layout, glob: str, what: str, optional: bool) -> Mask:
    if "" in segments(glob):
        raise SelectorError(
            f"{what}: the glob '{shorten(glob)}' has an empty segment. Write it without a "
            "leading, trailing or double slash; '**' selects everything."
        )
    # If each glob tested every path, a table with a rule for each layer would take quadratic time.
    positions = layout.at_or_under(fixed_head(glob))
    if "*" in glob:
        matches = compile_glob(glob)
        positions = [i for i in positions if matches(layout.paths[i])]
    if not positions and not optional:
        raise _no_match(layout, glob, what, any_depth="**/")
    return mask_of(positions, len(layout.paths))


def _match_regex(layout: Layout, regex: re.Pattern[str], what: str, optional: bool) -> Mask:
    mask = bytes(bool(regex.fullmatch(path)) for path in layout.paths)
    if 1 not in mask and not optional:
        raise _no_match(layout, regex.pattern, what, any_depth="(.*/)?")
    return mask


def _no_match(layout: Layout, pattern: str, what: str, any_depth: str) -> SelectorError:
    hint = suggest(pattern, [*layout.paths, *scopes(layout.paths)])
    return SelectorError(
        f"{what}: '{shorten(pattern)}' matches no path{hint}.\n"
        f"The tree has: {some(layout.paths)}.\n"
        f"A pattern matches whole segments from the root, so start with '{any_depth}' for any "
        "depth. To let this one match nothing, pass pt.match(..., optional=True)."
    )


def _with_tags(layout: Layout, wanted: Sequence[str], what: str, optional: bool) -> Mask:
    known = Tags().union(*set(layout.tags))
    unknown = set(wanted).difference(known, OUR_TAGS)
    if unknown and not optional:
        tag = min(unknown)
        raise SelectorError(
            f"{what}: no leaf has the tag '{shorten(tag)}'{suggest(tag, known)}.\n"
            f"The tree's tags are: {some(sorted(known))}.\n"
            "To let it match nothing, pass pt.match(..., optional=True)."
        )
    return bytes(tags.issuperset(wanted) for tags in layout.tags)


def _among(layout: Layout, paths: frozenset[str], what: str, optional: bool) -> Mask:
    positions = [layout.index[path] for path in paths if path in layout.index]
    if not positions and not optional:
        if paths:
            remedy = "Call it on a tree with the same root."
        else:
            remedy = "Check its test. Params and Packed hold no nodes of a class: search the model."
        raise SelectorError(
            f"{what}: pt.find found {some(sorted(paths))}, and so matches no path.\n"
            f"The tree has: {some(layout.paths)}.\n"
            f"{remedy} To let it match nothing, pass pt.match(..., optional=True)."
        )
    return mask_of(positions, len(layout.paths))


def require_some(
    layout: Layout, mask: Mask, what: str, kind: str = "leaf", *, offer_where_none: bool = True
) -> None:
    """Raise where `mask` is empty, with the remedy that fits the tree's tags.

    `offer_where_none` is false for a caller whose `where=None` does not take untrainable leaves.
    """
    if 1 in mask:
        return
    remedy = "This call needs at least one. Check where=, and the tags with pt.summary(tree)."
    if not layout.paths:
        remedy = "Pass a tree that holds arrays. A Python int counts as none."
    elif kind != "leaf" and not any(TRAINABLE in tags for tags in layout.tags):
        remedy = (
            "No leaf is 'trainable'. p.unfreeze(where) makes floating leaves so, but for state."
        )
        if offer_where_none:
            remedy += " To take floating leaves whatever their tags, pass where=None."
    raise SelectorError(
        f"{what}: no {kind} is selected.\nThe tree has: {some(layout.paths)}.\n{remedy}"
    )


def require_floats(
    layout: Layout,
    types: Sequence[ArrayType],
    mask: Mask,
    what: str,
    *,
    offer_where_none: bool = True,
) -> Mask:
    """The floating leaves of `mask`. Raises where there are none, as `require_some` does."""
    floating = only_floating(types, mask)
    if 1 in floating:
        return floating
    among = mask if 1 in mask else layout.everything
    dtypes = {layout.paths[i]: types[i].dtype for i in positions_of(among)}
    if dtypes and not any(map(is_floating, dtypes.values())):
        headline = f"{what}: no floating leaf is selected, and it takes no others."
        rows = [(path, str(dtype)) for path, dtype in dtypes.items()]
        remedy = (
            "Put floats in their place, with x.astype(float). On Params that is "
            "pt.merge(p.drop(path), {path: p[path].astype(float)})."
        )
        raise SelectorError(listing(headline, rows, remedy))
    require_some(layout, floating, what, "floating leaf", offer_where_none=offer_where_none)
    return floating


def first_matches(layout: Layout, wheres: Sequence["Where | None"], what: str) -> tuple[Mask, ...]:
    """For each selector the paths that it is the first to match, and then the rest."""
    return _exclusive(layout.everything, *(resolve(layout, where, what) for where in wheres))


@lru_cache(CACHE_SIZE)
def _exclusive(left: Mask, *masks: Mask) -> tuple[Mask, ...]:
    parts = []
    for mask in masks:
        parts.append(both(left, mask))
        left = both(left, complement(mask))
    return (*parts, left)


def first_match_numbers(layout: Layout, wheres: Sequence[Where], what: str) -> list[int]:
    """For each path the number of the first selector that matches it, or else `len(wheres)`."""
    numbers: dict[int, int] = {}
    for number, where in enumerate(wheres):
        for i in positions_of(resolve(layout, where, what)):
            numbers.setdefault(i, number)
    return [numbers.get(i, len(wheres)) for i in range(len(layout.paths))]


def rule_table(rules: Mapping[Any, V], what: str) -> tuple[tuple[Selector, ...], tuple[V, ...]]:
    """A private copy of a rule table: its selectors and its values."""
    if not isinstance(rules, Mapping):
        raise ArgumentTypeError(
            f"{what}: rules are a dict from selector to value, not a {type(rules).__name__}. "
            "For one value everywhere, write {'**': value}."
        )
    return tuple(map(match, rules)), tuple(rules.values())
