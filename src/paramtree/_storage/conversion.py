"""`Conversion`: a table from our paths to a file's tensors, for `via=` in both directions."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from paramtree._base.arrays import Array, Shape, to_host
from paramtree._base.devices import to_numpy
from paramtree._base.dtypes import is_key
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError, import_extra
from paramtree._base.messages import Row, count, listing, shorten, some, suggest
from paramtree._base.paths import segments
from paramtree._layout.layout import RNG, Tags
from paramtree._layout.pairing import TypesByPath, takes_any_integers, types_by_path
from paramtree._layout.selectors import Where, match, select_paths, tags_by_path
from paramtree._storage.archive import Archive, Entry, dots_to_path
from paramtree._storage.fitting import Fit, as_arrays, check_scales, load_headline, report_skipped
from paramtree._tree.flax import variable_names
from paramtree._tree.inventory import Inventory

Rules: TypeAlias = Mapping[Any, str | tuple[str, ...] | None]

_CAPTURE = re.compile(r"\{(\*?)([A-Za-z_][A-Za-z0-9_]*)\}")
_AXIS, _AXIS_NAME = re.compile(r"\([^)]*\)|[^\s()]+"), re.compile(r"\.\.\.|[^\W\d]\w*")
_MAX_TENSORS = 1_000_000  # For one leaf.


class Conversion:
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
        self._rules = [_Rule(key, value, sizes) for key, value in rules.items()]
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
        return _einops().rearrange(x, f"{self.ours}->{self.theirs}", **self.sizes)

    def from_file(self, x: Array, shape: Shape) -> Array:
        if not self.theirs and not self.ours:
            return x
        einops, names = _einops(), " ".join(_AXIS_NAME.findall(self.ours))
        split = einops.rearrange(_blank(shape), f"{self.ours}->{names}", **self.sizes)
        return einops.rearrange(
            x, f"{self.theirs}->{self.ours}", **einops.parse_shape(split, names)
        )


def _einops() -> Any:
    return import_extra("einops", "einops", "A Conversion with a pattern of axes")


def _blank(shape: Shape) -> Array:
    """An array of any size that takes no memory, however its axes are moved."""
    return np.broadcast_to(np.uint8(0), shape)


class _Rule:
    """One row of the table.

    Attributes:
        paths: A regex for each path of its key.
        name: The file's name, or no text for `None`.
        counters: The captures that only `name` has.
        cut: The axis along which the leaves of a fused tensor are joined.
    """

    def __init__(self, key: Any, value: Any, sizes: Mapping[str, int]) -> None:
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
        self.name, pattern, cut = (*parts, "", "", "")[:3]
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
        self.cut = self._find_axis(cut) if cut else 0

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
            trial.from_file(trial.to_file(_blank(shape)), shape)
        except (_einops().EinopsError, TypeError) as error:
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

    def match(self, path: str, name: str) -> tuple[int, dict[str, str]] | None:
        """Which of its paths a leaf has, and the captures. `name` lacks NNX's closing segment."""
        for n, (key, regex) in enumerate(zip(self.keys, self.paths, strict=True)):
            if found := regex.fullmatch(path if key == path else name):
                return n, found.groupdict()
        return None


class Link:
    """One leaf, or the leaves of a fused tensor, with the file's tensors that hold them.

    Attributes:
        paths: Of the leaves.
        names: Of the tensors, by their index along the leaves' leading axes.
        shape: Of each tensor in the file.
        problem: Why the rule does not fit these leaves, or no text.
    """

    def __init__(
        self,
        rule: _Rule,
        captures: Mapping[str, str],
        members: Mapping[int, str],
        types: TypesByPath,
    ) -> None:
        self.rule, self.paths = rule, [members[n] for n in sorted(members)]
        self.names: dict[Shape, str] = {}
        self.shape: Shape = ()
        shape, depth = types[self.paths[0]][0], len(rule.counters)
        if len(shape) < depth or math.prod(shape[:depth]) > _MAX_TENSORS:
            self.problem = f"counts {some(rule.counters)}, which are no leading axes of {shape}"
            return
        template = _CAPTURE.sub(r"{\2}", rule.name)
        sep = "/" if "/" in rule.name else "."
        texts = {name: text.replace("/", sep) for name, text in captures.items()}
        for index in np.ndindex(shape[:depth]):
            numbers = zip(rule.counters, map(str, index), strict=True)
            self.names[index] = template.format_map(texts | dict(numbers))
        absent = [key for n, key in enumerate(rule.keys) if n not in members]
        self.problem = f"finds no leaf for {some(absent)}" if absent else self._measure(types)

    def _measure(self, types: TypesByPath) -> str:
        rule, depth = self.rule, len(self.rule.counters)
        shapes, dtypes = zip(*map(types.__getitem__, self.paths), strict=True)
        if any(map(is_key, dtypes)):
            return "names a random key, which is no weight"
        try:
            self._joined = _joined_shape([shape[depth:] for shape in shapes], rule.cut)
            self._stops = list(accumulate(shape[depth:][rule.cut] for shape in shapes[:-1]))
        except (IndexError, ValueError):
            return f"cannot join {some(list(map(str, shapes)))}"
        if len({shape[:depth] for shape in shapes}) > 1 or len(set(dtypes)) > 1:
            return "joins leaves of different dtypes or leading axes"
        try:
            self.shape = rule.axes.to_file(_blank(self._joined)).shape
        except _einops().EinopsError:
            sizes = "".join(f", {name}={size}" for name, size in rule.axes.sizes.items())
            return f"gives '{shorten(rule.axes.ours.strip())}'{sizes}, not {self._joined}"
        return ""

    def from_file(self, tensor: Array) -> list[Array]:
        """What one tensor holds of each leaf."""
        whole = self.rule.axes.from_file(tensor, self._joined)
        return np.split(whole, self._stops, self.rule.cut) if self._stops else [whole]

    def to_file(self, parts: Sequence[Array]) -> Array:
        whole = np.concatenate(parts, self.rule.cut) if self._stops else parts[0]
        return self.rule.axes.to_file(whole)


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    if len(shapes) == 1:
        return shapes[0]
    if len({(len(shape), *np.delete(shape, axis)) for shape in shapes}) > 1:
        raise ValueError
    joined = list(shapes[0])
    joined[axis] = sum(shape[axis] for shape in shapes)
    return tuple(joined)


def link_leaves(via: Conversion, types: TypesByPath) -> tuple[list[Link], list[str]]:
    """The links of a tree's leaves, and the paths that no rule matches."""
    groups, unruled = defaultdict[Any, dict[int, str]](dict), []
    for path, name in variable_names(types).items():
        for rule in via._rules:
            if found := rule.match(path, name):
                groups[rule, frozenset(found[1].items())][found[0]] = path
                break
        else:
            unruled.append(path)
    links = [
        Link(rule, dict(captures), members, types)
        for (rule, captures), members in groups.items()
        if rule.name
    ]
    owners: dict[str, tuple[Link, Shape]] = {}
    for link in links:
        for index, name in link.names.items():
            first, at = owners.setdefault(dots_to_path(name), (link, index))
            if (first, at) != (link, index):
                other = f"'{shorten(first.paths[0])}' has from the rule for {first.rule.label}"
                link.problem = f"gives the name '{shorten(name)}', which {other}"
    return links, unruled


# `via=`: a file seen through a `Conversion`, and the tensors that one makes of a tree.


# What may be wrong, with its remedy.
_NO_RULE = (
    "Leaves without a rule:",
    "Add one. The rule None keeps a leaf or a scope out of the file.",
)
_UNFIT_RULE = "Leaves that their rule does not fit:", ""
_MISSING = "Leaves whose tensors the file lacks:", "Check the names, and the number of layers."
_UNUSED = (
    "Tensors that no leaf takes:",
    "If they are no weights of this model, give the Conversion ignore=.",
)
_UNFIT = (
    "Tensors of another shape or kind of dtype:",
    "Check the model's sizes. A pattern moves axes: (name, 'o i -> i o').",
)


def _types(tree: Inventory) -> TypesByPath:
    return types_by_path(tree.flat.layout, as_arrays(tree.flat.buffers))


def _weights(tree: Inventory, types: TypesByPath, via: Conversion) -> TypesByPath:
    """Of `types`, the leaves that need a rule, and any other that a rule names in full."""
    layout, weights = tree.flat.layout, {}
    for path, kind in types.items():
        is_random = RNG in layout.tags[layout.index[path]] or is_key(kind[1])
        if path in via._named or not (is_random or path in tree.settings):
            weights[path] = kind
    return weights


def _check(headline: str, sections: Mapping[tuple[str, str], Sequence[Row]]) -> None:
    parts = [listing(title, rows, remedy) for (title, remedy), rows in sections.items() if rows]
    if parts:
        raise StructureError("\n".join([headline, *parts]))


def _unfit_rules(links: Sequence[Link]) -> list[Row]:
    return [(x.paths[0], f"the rule for {x.rule.label} {x.problem}") for x in links if x.problem]


def to_tensors(via: Conversion, tree: Inventory, leaves: Mapping[str, Array]) -> dict[str, Array]:
    """What `save` writes for the `leaves` of `tree`, by the names of the file."""
    links, unruled = link_leaves(via, _weights(tree, _types(tree), via))
    headline = "save: the Conversion does not fit the tree, and nothing was saved."
    _check(headline, {_NO_RULE: unruled, _UNFIT_RULE: _unfit_rules(links)})
    if not links:
        raise StructureError(f"{headline} It leaves out every leaf: check its rules of None.")
    tensors = {}
    for link in links:
        arrays = [to_numpy(leaves[path]) for path in link.paths]
        for index, name in link.names.items():
            tensors[name] = link.to_file([x[*index, ...] for x in arrays])
    return tensors


def fit_via(
    archive: Archive, like: Inventory, via: Conversion, where: "Where | None", strict: bool
) -> tuple[Archive, Fit]:
    """The file as if it had the leaves of `like`. Raises for all that does not fit, at once."""
    types, chosen = _types(like), select_paths(tags_by_path(like.flat.layout, ()), where, "load")
    links, unruled = link_leaves(via, _weights(like, types, via))
    stored, unused = _find_tensors(archive, via, links)
    links = [link for link in links if not chosen.isdisjoint(link.paths)]
    unruled = [path for path in unruled if path in chosen]
    fitting = [link for link in links if not link.problem]
    whole = [link for link in fitting if all(stored[link])]
    lenient = not strict and bool(whole)  # Even so, a stack is never filled in part.
    lacking = [x for x in fitting if not all(stored[x]) and (not lenient or any(stored[x]))]
    unfit = (_unfit_tensor(archive, x, stored[x], types) for x in fitting)
    sections: dict[tuple[str, str], Sequence[Row]] = {
        _NO_RULE: [] if lenient else unruled,
        _UNFIT_RULE: _unfit_rules(links),
        _MISSING: [(x.paths[0], partial(_lacks, x, stored[x], unused)) for x in lacking],
        _UNUSED: [] if lenient else unused,
        _UNFIT: list(filter(None, unfit)),
    }
    _check(f"{load_headline(archive)}: the Conversion does not fit like and the file.", sections)
    check_scales(archive, {path: types[x.paths[0]][1] for x in whole for path in stored[x]})

    homes = {path: link for link in whole for path in link.paths if path in chosen}
    entries = [(path, Entry(path, *types[path], Tags())) for path in homes]
    kept = unruled + [p for link in fitting for p in link.paths if p in chosen and p not in homes]
    converted = Archive(archive.file, entries, partial(_read, archive, homes, stored, types))
    selected = {path: kind for path, kind in types.items() if path in chosen}
    return converted, Fit(selected, {}, report_skipped(archive, kept, unused))


def _find_tensors(
    archive: Archive, via: Conversion, links: Sequence[Link]
) -> tuple[dict[Link, list[str]], list[str]]:
    """The paths of each link's tensors, with no text for a missing one, and the unused names."""
    # A dot in a name is a slash in a path, but only some formats have made it one.
    by_name = {dots_to_path(path): path for path in archive.entries}
    stored = {x: [by_name.get(dots_to_path(n), "") for n in x.names.values()] for x in links}
    ignored = select_paths(dict.fromkeys(by_name, Tags()), via._ignore, "load", optional=True)
    taken = {by_name[name] for name in ignored}.union(*stored.values())
    return stored, [_name(archive, path) for path in archive.entries if path not in taken]


def _name(archive: Archive, path: str) -> str:
    """As the table would have it. Under `scope=`, that is the end of the file's own name."""
    name = archive.entries[path].name[-len(path) :]
    return name if dots_to_path(name) == dots_to_path(path) else path


def _lacks(link: Link, stored: Sequence[str], unused: Sequence[str]) -> str:
    first, *more = (n for n, path in zip(link.names.values(), stored, strict=True) if not path)
    # Where it has other layers of the stack, the name is right.
    hint = "" if any(stored) else suggest(first, unused)
    return f"needs '{shorten(first)}'" + (f" and {len(more):,} more" if more else "") + hint


def _unfit_tensor(
    archive: Archive, link: Link, stored: Sequence[str], types: TypesByPath
) -> Row | None:
    """The first tensor of `link` that its leaves cannot take."""
    needed = link.shape, types[link.paths[0]][1]
    for path in filter(None, stored):
        entry = archive.entries[path]
        if entry.problem:
            return _name(archive, path), entry.problem
        if not takes_any_integers(needed, found := (entry.shape, entry.dtype)):
            n = 0 if needed[0] != found[0] else 1
            remark = f"is {found[n]}, '{shorten(link.paths[0])}' needs {needed[n]}"
            return _name(archive, path), remark
    return None


def _read(
    archive: Archive,
    homes: Mapping[str, Link],
    stored: Mapping[Link, Sequence[str]],
    types: TypesByPath,
    wanted: Mapping[str, Any],
) -> Iterator[Array]:
    links = dict.fromkeys(homes[path] for path in wanted)
    tensors = archive.read({path: None for link in links for path in stored[link]})
    ready: dict[str, Array] = {}  # The other leaves of a fused tensor wait here for their turn.
    for path in wanted:
        if path not in ready:
            ready |= _assemble(homes[path], tensors, types, wanted)
        yield ready.pop(path)


def _assemble(
    link: Link, tensors: Iterator[Array], types: TypesByPath, wanted: Container[str]
) -> dict[str, Array]:
    leaves = {path: np.empty(*types[path]) for path in link.paths if path in wanted}
    for index, name in link.names.items():
        for path, part in zip(link.paths, link.from_file(next(tensors)), strict=True):
            if path in leaves and index:
                leaves[path][index] = to_host(name, part, types[path][1], copy=False)
            elif path in leaves:
                leaves[path] = to_host(name, part, types[path][1], copy=False)
    return leaves
