"""`Conversion`: a table from our paths to a file's tensors, for `via=` in both directions.

Since it starts from our paths, one table serves load and save, and checks need only the header.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from paramtree._base.arrays import HostArray, Shape
from paramtree._base.errors import ArgumentError, ArgumentTypeError, import_extra
from paramtree._base.messages import count, shorten, some
from paramtree._base.paths import scopes, segments
from paramtree._base.public import Public
from paramtree._layout.selectors import Where, match
from paramtree._storage.archive import dots_to_path

Rules: TypeAlias = Mapping[Any, str | tuple[str, ...] | None]

_CAPTURE = re.compile(r"\{(?P<star>\*?)(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")
_AXIS = re.compile(r"\([^)]*\)|[^\s()]+")  # One axis of an einops pattern: a name, or a group.
_AXIS_NAME = re.compile(r"\.\.\.|[^\W\d]\w*")

_Arguments: TypeAlias = tuple[Rules, "Where | None", dict[str, int]]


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
        self._arguments: _Arguments = dict(rules), ignore, sizes
        self._rules = [Rule(n, key, value, sizes) for n, (key, value) in enumerate(rules.items())]
        self._index = _RuleIndex(self._rules)
        self._ignore = match(_with_slashes([] if ignore is None else ignore), optional=True)
        self._named = {key for rule in self._rules if rule.name for key in rule.keys}
        known = {name for rule in self._rules for name in _AXIS_NAME.findall(rule.axes.ours)}
        for name, size in sizes.items():
            if name not in known or not isinstance(size, Integral) or size < 1:
                raise ArgumentError(
                    f"Conversion: {shorten(name)}={shorten(repr(size))} must be an int of 1 or "
                    f"more, for an axis of a pattern. The axes are: {some(sorted(known))}."
                )

    def __repr__(self) -> str:
        return f"Conversion({count(len(self._rules), 'rule')})"

    def __getstate__(self) -> _Arguments:
        return self._arguments

    def __setstate__(self, state: _Arguments) -> None:
        rules, ignore, sizes = state
        Conversion.__init__(self, rules, ignore=ignore, **sizes)


def check_conversion(via: Conversion, what: str) -> None:
    if not isinstance(via, Conversion):
        raise ArgumentTypeError(
            f"{what}: via is a {shorten(type(via).__name__)}. Pass pt.Conversion(rules)."
        )


def _with_slashes(where: "Where") -> "Where":
    """A glob over a file's tensors may be written as their names are."""
    if isinstance(where, (list, tuple)):
        return list(map(_with_slashes, where))
    return dots_to_path(where) if isinstance(where, str) else where


class _Axes(NamedTuple):
    """The two sides of a pattern. Both are empty for a rule without one."""

    theirs: str = ""
    ours: str = ""
    sizes: Mapping[str, int] = {}

    def to_file(self, x: HostArray) -> HostArray:
        if not self.theirs and not self.ours:
            return x
        return _rearrange(x, f"{self.ours}->{self.theirs}", self.sizes)

    def from_file(self, x: HostArray, shape: Shape) -> HostArray:
        if not self.theirs and not self.ours:
            return x
        return _rearrange(x, f"{self.theirs}->{self.ours}", self.sizes_in(shape))

    def sizes_in(self, shape: Shape) -> dict[str, int]:
        """The size of each named axis, where our side has `shape`."""
        names = " ".join(_AXIS_NAME.findall(self.ours))
        split = _rearrange(blank(shape), f"{self.ours}->{names}", self.sizes)
        return dict(import_einops().parse_shape(split, names))


def import_einops() -> ModuleType:
    return import_extra("einops", "einops", "A Conversion with a pattern of axes")


def _rearrange(x: HostArray, pattern: str, sizes: Mapping[str, int]) -> HostArray:
    result: HostArray = import_einops().rearrange(x, pattern, **sizes)
    return result


def blank(shape: Shape) -> HostArray:
    """An array of any size that takes no memory, however its axes are moved."""
    return np.broadcast_to(np.uint8(0), shape)


class Match(NamedTuple):
    rule: "Rule"
    member: int  # Which of the rule's keys the leaf has matched.
    captures: dict[str, str]


class Rule:
    """One row of the table.

    Attributes:
        position: Its place in the table.
        keys: Our paths, as the table has them. There are several for a fused tensor.
        name: The file's name, or an empty string for `None`.
        counters: The captures that only `name` has.
        cut: The axis along which the leaves of a fused tensor are joined.
        cut_name: What the pattern calls that axis, or the first one of its group.
    """

    def __init__(
        self,
        position: int,
        key: str | tuple[str, ...],
        value: str | tuple[str, ...] | None,
        sizes: Mapping[str, int],
    ) -> None:
        self.position = position
        self.label = shorten(repr(key))
        self.keys = key if isinstance(key, tuple) else (key,)
        self.name, pattern, self.cut_name = self._read_value(value)
        self._regexes = [self._compile(path) for path in self.keys]
        self.has_captures = any(regex is not None for regex in self._regexes)
        self.counters = self._find_counters() if self.name else []
        self.axes = self._read_pattern(pattern, sizes) if pattern else _Axes()
        self.cut = self._find_axis(self.cut_name) if self.cut_name else 0

    def _malformed(self, problem: str) -> ArgumentError:
        return ArgumentError(f"Conversion: the rule for {self.label} {problem}.")

    def _read_value(self, value: str | tuple[str, ...] | None) -> tuple[str, ...]:
        """The name, the pattern and the axis to cut along. Each is empty where it is not given."""
        parts: tuple[str, ...] = ()
        if value is not None:
            parts = value if isinstance(value, tuple) else (value,)
        is_text = all(isinstance(x, str) and x for x in (*self.keys, *parts))
        lengths = (3,) if len(self.keys) > 1 else (1, 2)
        has_right_length = value is None or len(parts) in lengths
        if not (self.keys and is_text and has_right_length):
            raise self._malformed(
                f"has the value {shorten(repr(value))}. A path takes a name, (name, pattern) or "
                "None, and a tuple of paths takes (name, pattern, axis)"
            )
        return (*parts, "", "", "")[:3]

    def _check_braces(self, text: str) -> None:
        if found := re.search(r"[{}*]", _CAPTURE.sub("", text)):
            raise self._malformed(
                f"has a stray '{found.group()}' in '{shorten(text)}'. Write {{n}} for text within "
                "a segment, and {*scope} for one or more segments"
            )

    def _compile(self, path: str) -> re.Pattern[str] | None:
        """Check one key. Only one with captures gets a regex, since compiling is slow."""
        self._check_braces(path)
        if "" in segments(path):
            raise self._malformed("has an empty segment. Join the names with single slashes")
        # After the first text, the split has three items for each capture.
        first, *rest = _CAPTURE.split(path)
        if not rest:
            return None
        regex = re.escape(first)
        seen = set()
        for star, name, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if name in seen:
                regex += f"(?P={name})"  # A repeated capture has to match the same text again.
            elif star:
                regex += f"(?P<{name}>.+)"
            else:
                regex += f"(?P<{name}>[^/]+)"
            seen.add(name)
            regex += re.escape(text)
        if not self.name:
            regex += "(/.+)?"  # A rule of `None` also takes all that is below its key.
        return re.compile(regex, re.DOTALL)

    def _find_counters(self) -> list[str]:
        """Check the name against the keys, and return the captures that only the name has."""
        captured, *others = ({name for _, name in _CAPTURE.findall(key)} for key in self.keys)
        if any(names != captured for names in others):
            raise self._malformed("has paths with different captures. Give each the same")
        self._check_braces(self.name)
        if "" in segments(dots_to_path(self.name)):
            raise self._malformed(f"has an empty segment in '{shorten(self.name)}'")
        counters = []
        for star, name in _CAPTURE.findall(self.name):
            if name in captured:
                continue
            if star:
                raise self._malformed(f"has {{*{name}}} only in its name. Put it into the path too")
            if name not in counters:
                counters.append(name)
        return counters

    def _read_pattern(self, pattern: str, sizes: Mapping[str, int]) -> _Axes:
        theirs, arrow, ours = pattern.partition("->")
        if not arrow or "->" in ours:
            raise self._malformed(f"has the pattern {shorten(repr(pattern))}. Write 'o i -> i o'")
        axes = _AXIS.findall(ours)
        # Only the axes in a group need `sizes`. The leaf shows the size of one that stands alone.
        grouped = _AXIS_NAME.findall(" ".join(axis for axis in axes if axis.startswith("(")))
        given = {name: sizes[name] for name in grouped if name in sizes}
        # einops checks a pattern only as it runs it, so it is tried on an array of one element.
        trial = _Axes(theirs, ours, dict.fromkeys(given, 1))
        shape = (1,) * len(axes)
        try:
            trial.from_file(trial.to_file(blank(shape)), shape)
        except (import_einops().EinopsError, TypeError) as error:
            raise self._malformed(
                f"has the pattern {shorten(repr(pattern))}, which does not run both ways: "
                f"{shorten(str(error).splitlines()[-1].strip(), 200)}\nEach axis stands once on "
                "each side. In a group on our side, give all sizes but one, as in heads=12"
            ) from None
        return _Axes(theirs, ours, given)

    def _find_axis(self, name: str) -> int:
        """The position, on our side, of the axis that is `name` or whose group starts with it."""
        groups = map(_AXIS_NAME.findall, _AXIS.findall(self.axes.ours))
        outermost = [names[0] if names else "" for names in groups]
        if name not in outermost or name == "...":
            raise self._malformed(
                f"cuts along {shorten(repr(name))}. Name an axis of '{shorten(self.axes.ours)}' "
                "that stands alone, or first in its group"
            )
        position = outermost.index(name)
        if "..." in outermost[:position]:  # Then only the position from the end is known.
            return position - len(outermost)
        return position

    def match(self, path: str, name: str) -> Match | None:
        """`name` is the leaf's path without NNX's closing segment."""
        for member, (key, regex) in enumerate(zip(self.keys, self._regexes, strict=True)):
            if regex is not None:
                if found := regex.fullmatch(path if key == path else name):
                    return Match(self, member, found.groupdict())
            elif key in (path, name) or (not self.name and name.startswith(f"{key}/")):
                return Match(self, member, {})
        return None

    def tensor_name(self, captures: Mapping[str, str], index: Shape) -> str:
        """The file's name for this `index` along the leading axes that `counters` count."""
        sep = "/" if "/" in self.name else "."
        texts = {name: text.replace("/", sep) for name, text in captures.items()}
        texts |= zip(self.counters, map(str, index), strict=True)
        return _CAPTURE.sub(lambda found: texts[found["name"]], self.name)

    def lies_within(self, other: "Rule") -> bool:
        """Whether `other` leaves out a scope, and this rule is an exception within that scope."""
        within = tuple(f"{scope}/" for scope in other.keys)
        return not other.name and all(key.startswith(within) for key in self.keys)


class _RuleIndex:
    """Finds the rules of a leaf without trying each, which would take quadratic time."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._by_key = defaultdict[str, list[Rule]](list)  # The rules without captures.
        self._by_segment = defaultdict[str, list[Rule]](list)  # Those with captures.
        uses = Counter(name for rule in rules for key in rule.keys for name in segments(key))
        for rule in rules:
            for key in rule.keys:
                if not rule.has_captures:
                    self._by_key[key].append(rule)
                    continue
                # A path that matches has each literal segment of the key, so any of them can stand
                # for the key. The rarest is shared with the fewest other rules.
                literal = [name for name in segments(key) if "{" not in name]
                self._by_segment[min(literal, key=uses.__getitem__, default="")].append(rule)

    def matches(self, path: str, name: str) -> list[Match]:
        """For a leaf: the first rule with captures that matches, and each one without, in order.

        `name` is the leaf's path without NNX's closing segment.
        """
        found = []
        general = {rule for x in ("", *segments(path)) for rule in self._by_segment.get(x, ())}
        for rule in sorted(general, key=attrgetter("position")):
            if first := rule.match(path, name):
                found.append(first)
                break
        for key in scopes([name]).union([path, name]):
            for rule in self._by_key.get(key, ()):
                if exact := rule.match(path, name):
                    found.append(exact)
        return sorted(found, key=attrgetter("rule.position"))
