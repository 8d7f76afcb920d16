"""Which tensors hold which leaves: the rules of a `Conversion`, applied to one tree."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from paramtree._base.arrays import HostArray, Shape
from paramtree._base.dtypes import is_key
from paramtree._base.messages import Row, shorten, some
from paramtree._layout.pairing import TypesByPath
from paramtree._storage.archive import dots_to_path
from paramtree._storage.conversion import Conversion, Rule, blank, import_einops
from paramtree._tree.flax import variable_names

_MAX_TENSORS = 1_000_000  # For one leaf.


class Link:
    """One leaf, or the leaves of a fused tensor, with the file's tensors that hold them.

    Attributes:
        paths: The paths of the leaves.
        path: The first of them, which stands for all in messages.
        names: The names of the tensors, by their index along the leaves' leading axes.
        shape: The shape of each tensor in the file.
        problem: Why the rule does not fit these leaves, or an empty string.
    """

    def __init__(
        self,
        rule: Rule,
        captures: Mapping[str, str],
        members: Mapping[int, str],
        types: TypesByPath,
    ) -> None:
        """`members` has the path of each leaf, by the position of its key in the rule."""
        self.rule = rule
        self.paths = [members[n] for n in sorted(members)]
        self.path = self.paths[0]
        self.names: dict[Shape, str] = {}
        self.shape: Shape = ()
        shape = types[self.path].shape
        depth = len(rule.counters)
        if len(shape) < depth or math.prod(shape[:depth]) > _MAX_TENSORS:
            self.problem = f"counts {some(rule.counters)}, which are no leading axes of {shape}"
            return
        self.names = {
            index: rule.tensor_name(captures, index) for index in np.ndindex(shape[:depth])
        }
        absent = [key for n, key in enumerate(rule.keys) if n not in members]
        if absent:
            self.problem = f"finds no leaf for {some(absent)}"
        else:
            self.problem = self._measure(types)

    def _measure(self, types: TypesByPath) -> str:
        """Work out the tensor's shape and where to cut it. Returns the `problem`."""
        rule = self.rule
        depth = len(rule.counters)
        shapes = [types[path].shape for path in self.paths]
        dtypes = {types[path].dtype for path in self.paths}
        if any(map(is_key, dtypes)):
            return "names a random key, which is no weight"
        parts = [shape[depth:] for shape in shapes]  # What one tensor holds of each leaf.
        try:
            self._joined = _joined_shape(parts, rule.cut)
            self._stops = list(accumulate(part[rule.cut] for part in parts[:-1]))
        except (IndexError, ValueError):
            return f"cannot join {some(list(map(str, shapes)))}"
        if len({shape[:depth] for shape in shapes}) > 1 or len(dtypes) > 1:
            return "joins leaves of different dtypes or leading axes"
        try:
            self.shape = rule.axes.to_file(blank(self._joined)).shape
        except import_einops().EinopsError:
            sizes = "".join(f", {name}={size}" for name, size in rule.axes.sizes.items())
            return f"gives '{shorten(rule.axes.ours.strip())}'{sizes}, not {self._joined}"
        return self._check_cuts() if self._stops else ""

    def _check_cuts(self) -> str:
        """In a group such as `(n h)`, a cut has to fall between two indexes of `n`."""
        rule = self.rule
        size = rule.axes.sizes_in(self._joined)[rule.cut_name]
        length = self._joined[rule.cut]
        if length == 0 or all(stop * size % length == 0 for stop in self._stops):
            return ""
        return (
            f"would cut {length} at {some(list(map(str, self._stops)))}, within one of the {size} "
            f"indexes of '{rule.cut_name}'. Keep one fused leaf, or cut along another axis"
        )

    def from_file(self, tensor: HostArray) -> list[HostArray]:
        """What one tensor holds of each leaf."""
        whole = self.rule.axes.from_file(tensor, self._joined)
        return np.split(whole, self._stops, self.rule.cut) if self._stops else [whole]

    def to_file(self, parts: Sequence[HostArray]) -> HostArray:
        """One tensor, from what it holds of each leaf."""
        whole = np.concatenate(parts, self.rule.cut) if self._stops else parts[0]
        return self.rule.axes.to_file(whole)


class Tensor(NamedTuple):
    """One tensor of a link."""

    link: Link
    at: Shape  # Its index along the leading axes of the link's leaves.


def _joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    """The shape that `np.concatenate` would give. Raises a `ValueError` or an `IndexError`."""
    first, *others = shapes
    if not others:
        return first
    if len({(len(shape), *np.delete(shape, axis)) for shape in shapes}) > 1:
        raise ValueError
    joined = list(first)
    joined[axis] = sum(shape[axis] for shape in shapes)
    return tuple(joined)


class Linked(NamedTuple):
    """What becomes of the leaves of a tree."""

    links: list[Link]
    left_out: list[str]  # Their rule is `None`.
    unruled: list[str]
    hidden: list[Row]  # A rule names them in full, and an earlier one takes them.


def link_leaves(via: Conversion, types: TypesByPath) -> Linked:
    # The leaves that have the same rule and the same captures share their tensors.
    groups = defaultdict[tuple[Rule, frozenset[tuple[str, str]]], dict[int, str]](dict)
    left_out = []
    unruled = []
    hidden: list[Row] = []
    for path, name in variable_names(types).items():
        matches = via._index.matches(path, name)
        if not matches:
            unruled.append(path)
            continue
        (rule, member, captures), *later = matches
        hidden += [
            (path, f"takes the rule for {rule.label}, and not that for {other.rule.label}")
            for other in later
            if _hides_by_mistake(rule, other.rule)
        ]
        if rule.name:
            groups[rule, frozenset(captures.items())][member] = path
        else:
            left_out.append(path)
    links = [
        Link(rule, dict(captures), members, types) for (rule, captures), members in groups.items()
    ]
    _note_name_clashes(links)
    return Linked(links, left_out, unruled, hidden)


def _hides_by_mistake(rule: Rule, later: Rule) -> bool:
    """Whether it looks unintended that a leaf takes `rule`, where `later` matches it too."""
    # `{"head": None} | rules` is meant to override. Any tensor that it leaves unused is reported.
    is_override = not rule.name and not rule.has_captures
    return not (is_override or later.has_captures or rule.lies_within(later))


def _note_name_clashes(links: Sequence[Link]) -> None:
    """Set the `problem` of each link that gives a tensor a name which is taken."""
    owners: dict[str, Tensor] = {}
    for link in links:
        for index, name in link.names.items():
            tensor = Tensor(link, index)
            owner = owners.setdefault(dots_to_path(name), tensor)
            if owner != tensor:
                other = (
                    f"'{shorten(owner.link.path)}' has from the rule for {owner.link.rule.label}"
                )
                link.problem = f"gives the name '{shorten(name)}', which {other}"
