"""`Conversion`: a table from our paths to a file's tensors, for `via=` in both directions."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from paramtree._base.arrays import Array, Shape
from paramtree._base.errors import ArgumentError, ArgumentTypeError, import_extra
from paramtree._base.messages import count, shorten, some
from paramtree._base.paths import scopes, segments
from paramtree._base.public import Public
from paramtree._layout.selectors import Where, match
from paramtree._storage.archive import dots_to_path

Rules: TypeAlias = Mapping[Any, str | tuple[str, ...] | None]

_CAPTURE = re.compile(r"\{(\*?)([A-Za-z_][A-Za-z0-9_]*)\}")
_AXIS, _AXIS_NAME = re.compile(r"\([^)]*\)|[^\s()]+"), re.compile(r"\.\.\.|[^\W\d]\w*")


class Conversion(metaclass=Public):
    """How a model's leaves stand in someone else's file. `load` and `save` take it as `via=`.

    Args:
        rules: From our path to the file's name. Each leaf takes its first match. `{n}` captures
            text within a segment, and `{*scope}` one or more segments. A capture that only the
            name has counts along a leading axis. `(name, pattern)` also moves the axes, by an
            einops pattern from the file's to ours. With several paths as the key,
            `(name, pattern, axis)` cuts one tensor into them. `None` says that a leaf or a scope is
            not in the file.
        ignore: Selects the file's tensors that no leaf takes. It may match nothing.
        **sizes: Those of the patterns' axes that our leaves do not show.

    Raises:
        ArgumentError: If a rule is malformed. It names the rule.

    Examples:
        >>> table = pt.Conversion({"blocks/{n}/w": ("layers.{i}.{n}.weight", "o i -> i o")})
        >>> pt.save("model.safetensors", {"blocks/up/w": jnp.ones((2, 3, 4))}, via=table)
        >>> {path: x.shape for path, x in pt.load("model.safetensors").items()}
        {'layers/0/up/weight': (4, 3), 'layers/1/up/weight': (4, 3)}
    """

    def __init__(self, rules: Rules, *, ignore: "Where | None" = None, **sizes: int) -> None:
        if not isinstance(rules, Mapping) or not rules:
            raise ArgumentTypeError(
                "Conversion takes a dict from our paths to the file's names, like "
                f"{{'fc/b': 'fc.bias'}}, not {shorten(repr(rules))}."
            )
        self._arguments = dict(rules), ignore, sizes
        self._rules = [Rule(n, *row, sizes) for n, row in enumerate(rules.items())]
        self._with_captures = [rule for rule in self._rules if rule.has_captures]
        self._by_key: dict[str, list[Rule]] = {}  # The others.
        for rule in self._rules:
            for key in () if rule.has_captures else rule.keys:
                self._by_key.setdefault(key, []).append(rule)
        self._ignore = match(_with_slashes([] if ignore is None else ignore), optional=True)
        self._named = {key for rule in self._rules if rule.name for key in rule.keys}
        known = {name for rule in self._rules for name in _AXIS_NAME.findall(rule.axes.ours)}
        for name, size in sizes.items():
            if name not in known or not isinstance(size, Integral) or size < 1:
                raise ArgumentError(
                    f"Conversion: {shorten(name)}={shorten(repr(size))} must be an int of 1 or "
                    f"more, for an axis of a pattern. The axes are: {some(sorted(known))}."
                )

    def _matches(self, path: str, name: str) -> "list[Match]":
        """For a leaf: the first rule with captures that matches, and each one without, in order."""
        keys = scopes([name]).union([path, name])
        exact = (rule.match(path, name) for key in keys for rule in self._by_key.get(key, ()))
        general = (rule.match(path, name) for rule in self._with_captures)
        found = filter(None, [next(filter(None, general), None), *exact])
        return sorted(found, key=lambda match: match.rule.position)

    def __repr__(self) -> str:
        return f"Conversion({count(len(self._rules), 'rule')})"

    def __getstate__(self) -> Any:
        return self._arguments

    def __setstate__(self, state: Any) -> None:
        Conversion.__init__(self, state[0], ignore=state[1], **state[2])


def check_conversion(via: Conversion, what: str) -> None:
    if not isinstance(via, Conversion):
        raise ArgumentTypeError(
            f"{what}: via is a {shorten(type(via).__name__)}. Pass pt.Conversion(rules)."
        )


def _with_slashes(where: Any) -> Any:
    """A glob over a file's tensors may be written as their names are."""
    if isinstance(where, (list, tuple)):
        return list(map(_with_slashes, where))
    return dots_to_path(where) if isinstance(where, str) else where


class _Axes(NamedTuple):
    """The two sides of a pattern, or no text for a rule without one."""

    theirs: str = ""
    ours: str = ""
    sizes: Mapping[str, int] = {}

    def to_file(self, x: Array) -> Array:
        if not self.theirs and not self.ours:
            return x
        return import_einops().rearrange(x, f"{self.ours}->{self.theirs}", **self.sizes)

    def from_file(self, x: Array, shape: Shape) -> Array:
        if not self.theirs and not self.ours:
            return x
        return import_einops().rearrange(x, f"{self.theirs}->{self.ours}", **self.sizes_in(shape))

    def sizes_in(self, shape: Shape) -> dict[str, int]:
        """The size of each named axis, where our side has `shape`."""
        einops = import_einops()
        names = " ".join(_AXIS_NAME.findall(self.ours))
        split = einops.rearrange(blank(shape), f"{self.ours}->{names}", **self.sizes)
        return dict(einops.parse_shape(split, names))


def import_einops() -> Any:
    return import_extra("einops", "einops", "A Conversion with a pattern of axes")


def blank(shape: Shape) -> Array:
    """An array of any size that takes no memory, however its axes are moved."""
    return np.broadcast_to(np.uint8(0), shape)


class Match(NamedTuple):
    rule: "Rule"
    member: int  # Which of the rule's paths the leaf has.
    captures: dict[str, str]


class Rule(metaclass=Public):
    """One row of the table.

    Attributes:
        position: Its place in the table.
        paths: A regex for each path of its key.
        name: The file's name, or no text for `None`.
        counters: The captures that only `name` has.
        cut: The axis along which the leaves of a fused tensor are joined.
        cut_name: What the pattern calls that axis, or the first one of its group.
    """

    def __init__(self, position: int, key: Any, value: Any, sizes: Mapping[str, int]) -> None:
        self.position = position
        self.label = shorten(repr(key))
        self.keys = key if isinstance(key, tuple) else (key,)
        parts = () if value is None else value if isinstance(value, tuple) else (value,)
        is_text = all(isinstance(x, str) and x for x in (*self.keys, *parts))
        lengths = (0, 3) if len(self.keys) > 1 else (0, 1, 2) if self.keys else ()
        if not is_text or len(parts) not in lengths or value == ():
            raise self._malformed(
                f"has the value {shorten(repr(value))}. A path takes a name, (name, pattern) or "
                "None, and a tuple of paths takes (name, pattern, axis)"
            )
        self.name, pattern, self.cut_name = (*parts, "", "", "")[:3]
        self.paths = [self._compile(path) for path in self.keys]
        captured = self.paths[0].groupindex
        if parts and any(path.groupindex.keys() != captured.keys() for path in self.paths):
            raise self._malformed("has paths with different captures. Give each the same")
        self._check_braces(self.name)
        if parts and "" in segments(dots_to_path(self.name)):
            raise self._malformed(f"has an empty segment in '{shorten(self.name)}'")
        theirs = [found for found in _CAPTURE.findall(self.name) if found[1] not in captured]
        if stars := [name for star, name in theirs if star]:
            raise self._malformed(f"has {{*{stars[0]}}} only in its name. Put it into the path too")
        self.counters = list(dict.fromkeys(name for _, name in theirs))
        self.axes = self._read_pattern(pattern, sizes) if pattern else _Axes()
        self.cut = self._find_axis(self.cut_name) if self.cut_name else 0
        self.has_captures = any(path.groupindex for path in self.paths)

    def _malformed(self, problem: str) -> ArgumentError:
        return ArgumentError(f"Conversion: the rule for {self.label} {problem}.")

    def _check_braces(self, text: str) -> None:
        if found := re.search(r"[{}*]", _CAPTURE.sub("", text)):
            raise self._malformed(
                f"has a stray '{found[0]}' in '{shorten(text)}'. Write {{n}} for text within a "
                "segment, and {*scope} for one or more segments"
            )

    def _compile(self, path: str) -> re.Pattern[str]:
        self._check_braces(path)
        if "" in segments(path):
            raise self._malformed("has an empty segment. Join the names with single slashes")
        first, *rest = _CAPTURE.split(path)
        regex = re.escape(first)
        for star, name, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            group = f"(?P<{name}>{'.' if star else '[^/]'}+)"
            regex += (f"(?P={name})" if f"(?P<{name}>" in regex else group) + re.escape(text)
        return re.compile(regex if self.name else f"{regex}(/.+)?", re.DOTALL)

    def _read_pattern(self, pattern: str, sizes: Mapping[str, int]) -> _Axes:
        theirs, arrow, ours = pattern.partition("->")
        if not arrow or "->" in ours:
            raise self._malformed(f"has the pattern {shorten(repr(pattern))}. Write 'o i -> i o'")
        axes = _AXIS.findall(ours)
        # A leaf shows the size of an axis that stands alone.
        grouped = _AXIS_NAME.findall(" ".join(axis for axis in axes if axis[0] == "("))
        given = {name: sizes[name] for name in grouped if name in sizes}
        trial, shape = _Axes(theirs, ours, dict.fromkeys(given, 1)), (1,) * len(axes)
        try:
            trial.from_file(trial.to_file(blank(shape)), shape)
        except (import_einops().EinopsError, TypeError) as error:
            raise self._malformed(
                f"has the pattern {shorten(repr(pattern))}, which does not run both ways: "
                f"{shorten(str(error).splitlines()[-1].strip(), 200)}\nEach axis stands once on "
                "each side. In a group on our side, give all sizes but one, as in heads=12"
            ) from None
        return trial._replace(sizes=given)

    def _find_axis(self, name: str) -> int:
        outermost = [
            (_AXIS_NAME.findall(axis) or [""])[0] for axis in _AXIS.findall(self.axes.ours)
        ]
        if name not in outermost or name == "...":
            raise self._malformed(
                f"cuts along {shorten(repr(name))}. Name an axis of '{shorten(self.axes.ours)}' "
                "that stands alone, or first in its group"
            )
        position = outermost.index(name)
        return position - len(outermost) if "..." in outermost[:position] else position

    def match(self, path: str, name: str) -> Match | None:
        """`name` is the leaf's path without NNX's closing segment."""
        for n, (key, regex) in enumerate(zip(self.keys, self.paths, strict=True)):
            if found := regex.fullmatch(path if key == path else name):
                return Match(self, n, found.groupdict())
        return None

    def tensor_name(self, captures: Mapping[str, str], index: Shape) -> str:
        """The file's name for this `index` along the leading axes that `counters` count."""
        sep = "/" if "/" in self.name else "."
        texts = {name: text.replace("/", sep) for name, text in captures.items()}
        texts |= zip(self.counters, map(str, index), strict=True)
        return _CAPTURE.sub(lambda found: texts[found[2]], self.name)

    def lies_within(self, other: "Rule") -> bool:
        """Whether it spells out a part of the scope that `other` names, and so is an exception."""
        within = tuple(f"{scope}/" for scope in other.keys)
        return not other.name and all(key.startswith(within) for key in self.keys)
