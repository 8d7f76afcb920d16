"""The one selector language, behind every `where` and every rule table."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

from paramtree._base.arrays import ArrayType
from paramtree._base.dtypes import is_floating
from paramtree._base.errors import ArgumentTypeError, SelectorError
from paramtree._base.messages import listing, shorten, some, suggest
from paramtree._base.paths import scopes, segments
from paramtree._base.public import Public
from paramtree._layout.globs import compile_glob
from paramtree._layout.layout import CACHE_SIZE, Layout, only_floating
from paramtree._layout.masks import Mask, both, complement, union
from paramtree._layout.tags import OUR_TAGS, RNG, STATE, TRAINABLE, Tags, tag_set

P = ParamSpec("P")
V = TypeVar("V")


Where: TypeAlias = "str | re.Pattern[str] | Selector | Callable[[str], object] | Sequence[Where]"


@dataclass(frozen=True, repr=False)
class Selector(metaclass=Public):
    """A choice of paths that `&`, `|` and `~` combine. `match`, `tagged` and `find` make one."""

    _kind: str
    _args: tuple[Any, ...]
    _cacheable: bool = field(default=True, compare=False)  # False where it holds a function.

    def __and__(self, other: Where) -> "Selector":
        return _combine("&", self, other)

    def __rand__(self, other: Where) -> "Selector":
        return _combine("&", other, self)

    def __or__(self, other: Where) -> "Selector":
        return _combine("|", self, other)

    def __ror__(self, other: Where) -> "Selector":
        return _combine("|", other, self)

    def __invert__(self) -> "Selector":
        return _combine("~", self)

    def __bool__(self) -> bool:
        raise ArgumentTypeError("Combine selectors with &, | and ~, not with and, or and not.")

    def __repr__(self) -> str:
        if self._kind == "paths":
            return f"find({some(sorted(self._args[0]), 3)})"
        args = [repr(arg) for arg in self._args]
        if self._kind in "&|":
            return f"({f' {self._kind} '.join(args)})"
        forms = {"~": "~{}", "tags": "tagged({})", "optional": "match({}, optional=True)"}
        return forms.get(self._kind, "match({})").format(", ".join(args))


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
        result = Selector("glob", (selector,))
    elif isinstance(selector, re.Pattern):
        result = Selector("regex", (selector,))
    elif isinstance(selector, (tuple, list)):
        result = _combine("|", *selector)
    elif isinstance(selector, type):
        # Called on a path, most classes would give something true, and so select every leaf.
        raise ArgumentTypeError(
            f"The class {shorten(selector.__name__)} is no selector, because a selector sees paths "
            f"and not types. Pass pt.find(tree, {shorten(selector.__name__)}), which finds them in "
            "the tree. list(pt.Params.from_tree(tree)) shows all paths."
        )
    elif callable(selector):
        result = Selector("function", (selector,), False)
    else:
        raise ArgumentTypeError(
            f"{shorten(repr(selector))} is no selector. Pass a glob, a compiled regex, "
            "pt.tagged(...), a function of the path, or a list of those."
        )
    return _combine("optional", result) if optional else result


def tagged(tag: str, *more: str) -> Selector:
    """Select the leaves that carry all of these tags.

    A tag of your own raises on a tree in which no leaf has it, unless the selector is wrapped in
    `pt.match(..., optional=True)`.
    """
    return Selector("tags", tuple(sorted(tag_set([tag, *more]))))


def of_paths(paths: Iterable[str], trained: Iterable[str] = ()) -> Selector:
    """Select these very paths. An optimizer takes those in `trained` whatever their tags."""
    return Selector("paths", (frozenset(paths), frozenset(trained)))


def trained_by(selector: Selector) -> frozenset[str]:
    """The `trained` of each `of_paths` that `selector` includes, and does not exclude."""
    kind, args = selector._kind, selector._args
    if kind == "paths":
        return frozenset().union(*args[1:])
    return frozenset().union(*map(trained_by, args if kind in ("&", "|", "optional") else ()))


IS_TRAINABLE, IS_STATE, IS_RNG = tagged(TRAINABLE), tagged(STATE), tagged(RNG)


def is_selector(x: object) -> bool:
    if isinstance(x, (tuple, list)):
        return all(map(is_selector, x))
    return isinstance(x, (Selector, str, re.Pattern)) or callable(x)


def is_optional(selector: Selector) -> bool:
    if selector._kind == "|":
        return bool(selector._args) and all(map(is_optional, selector._args))
    return selector._kind == "optional"


def _combine(kind: str, *parts: Where) -> Selector:
    selectors = tuple(map(match, parts))
    return Selector(kind, selectors, all(s._cacheable for s in selectors))


def holds_function(where: Any) -> bool:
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
        self._cached: Any = lru_cache(size)(plan)

    def given(self, *wheres: Any) -> Callable[P, V]:
        """The function to call with these selectors."""
        for where in wheres:
            if where is not None and holds_function(where):
                return self._afresh
        cached: Callable[P, V] = self._cached
        return cached


def resolve(layout: Layout, where: "Where | None", what: str) -> Mask:
    """The paths that `where` selects. `None` selects all."""
    if where is None:
        return layout.everything
    selector = match(where)
    return _masks.given(selector)(layout, selector, what, False)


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


def _evaluate(layout: Layout, selector: Selector, what: str, optional: bool) -> Mask:
    kind, args = selector._kind, selector._args
    if kind == "optional":
        return _evaluate(layout, args[0], what, True)
    if kind == "tags":
        return _with_tags(layout, args, what, optional)
    if kind == "function":
        return bytes(bool(args[0](path)) for path in layout.paths)
    if kind == "paths":
        return _among(layout, args[0], what, optional)
    if kind in ("glob", "regex"):
        return _matches(layout, args[0], what, optional)
    masks = [_evaluate(layout, arg, what, optional) for arg in args]
    if kind == "~":
        return complement(masks[0])
    if kind == "&":
        return both(*masks)
    return union(masks) if masks else complement(layout.everything)


_masks = Planner(_evaluate, 4 * CACHE_SIZE)


def _matches(layout: Layout, pattern: str | re.Pattern[str], what: str, optional: bool) -> Mask:
    test: Callable[[str], object]
    if isinstance(pattern, str):
        test, text, any_depth = compile_glob(pattern), pattern, "**/"
        if "" in segments(text):
            raise SelectorError(
                f"{what}: the glob '{shorten(text)}' has an empty segment. Write it without a "
                "leading, trailing or double slash; '**' selects everything."
            )
    else:
        test, text, any_depth = pattern.fullmatch, pattern.pattern, "(.*/)?"
    mask = bytes(bool(test(path)) for path in layout.paths)
    if not optional and not any(mask):
        hint = suggest(text, [*layout.paths, *scopes(layout.paths)])
        raise SelectorError(
            f"{what}: '{shorten(text)}' matches no path{hint}.\n"
            f"The tree has: {some(layout.paths)}.\n"
            f"A pattern matches whole segments from the root, so start with '{any_depth}' for any "
            "depth. To let this one match nothing, pass pt.match(..., optional=True)."
        )
    return mask


def _with_tags(layout: Layout, wanted: Sequence[str], what: str, optional: bool) -> Mask:
    known = Tags().union(*set(layout.tags))
    if not optional and (missing := sorted({*wanted} - known - {*OUR_TAGS})):
        raise SelectorError(
            f"{what}: no leaf has the tag '{shorten(missing[0])}'{suggest(missing[0], known)}.\n"
            f"The tree's tags are: {some(sorted(known))}.\n"
            "To let it match nothing, pass pt.match(..., optional=True)."
        )
    return bytes(tags.issuperset(wanted) for tags in layout.tags)


def _among(layout: Layout, paths: frozenset[str], what: str, optional: bool) -> Mask:
    mask = bytes(path in paths for path in layout.paths)
    if not optional and not any(mask):
        remedy = (
            "Call it on a tree with the same root."
            if paths
            else "Check its test. Params and Packed hold no nodes of a class: search the model."
        )
        raise SelectorError(
            f"{what}: pt.find found {some(sorted(paths))}, and so matches no path.\n"
            f"The tree has: {some(layout.paths)}.\n"
            f"{remedy} To let it match nothing, pass pt.match(..., optional=True)."
        )
    return mask


def require_some(layout: Layout, mask: Mask, what: str, kind: str = "leaf") -> None:
    """Raise where `mask` is empty, with the remedy that fits the tree's tags."""
    if 1 in mask:
        return
    remedy = "This call needs at least one. Check where=, and the tags with pt.summary(tree)."
    if not layout.paths:
        remedy = "Pass a tree that holds arrays. A Python int counts as none."
    elif kind != "leaf" and not any(TRAINABLE in tags for tags in layout.tags):
        remedy = (
            "No leaf is 'trainable'. p.unfreeze(where) makes floating leaves so, but for state."
        )
        if what != "Optimizer":
            remedy += " To take floating leaves whatever their tags, pass where=None."
    raise SelectorError(
        f"{what}: no {kind} is selected.\nThe tree has: {some(layout.paths)}.\n{remedy}"
    )


def require_floats(layout: Layout, types: Sequence[ArrayType], mask: Mask, what: str) -> Mask:
    """The floating leaves of `mask`. Raises where there are none."""
    floating = only_floating(types, mask)
    if 1 not in floating:
        among = mask if 1 in mask else layout.everything
        rows = list(compress(zip(layout.paths, types, strict=True), among))
        if rows and not any(is_floating(dtype) for _, (_, dtype) in rows):
            headline = f"{what}: no floating leaf is selected, and it takes no others."
            remedy = (
                "Put floats in their place, with x.astype(float). On Params that is "
                "pt.merge(p.drop(path), {path: p[path].astype(float)})."
            )
            raise SelectorError(listing(headline, [(p, str(d[1])) for p, d in rows], remedy))
        require_some(layout, floating, what, "floating leaf")
    return floating


def first_matches(layout: Layout, wheres: Sequence[Any], what: str) -> tuple[Mask, ...]:
    """For each selector the paths that it is the first to match, and then the rest."""
    return _exclusive(layout.everything, *(resolve(layout, where, what) for where in wheres))


@lru_cache(CACHE_SIZE)
def _exclusive(left: Mask, *masks: Mask) -> tuple[Mask, ...]:
    parts = []
    for mask in masks:
        parts.append(both(left, mask))
        left = both(left, complement(mask))
    return (*parts, left)


def rule_table(rules: Mapping[Any, V], what: str) -> tuple[tuple[Selector, ...], tuple[V, ...]]:
    """A private copy of a rule table: its selectors and its values."""
    if not isinstance(rules, Mapping):
        raise ArgumentTypeError(
            f"{what}: rules are a dict from selector to value, not a {type(rules).__name__}. "
            "For one value everywhere, write {'**': value}."
        )
    return tuple(map(match, rules)), tuple(rules.values())
