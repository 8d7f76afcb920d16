"""Which tensors hold which leaves: the rules of a `Conversion`, applied to one tree."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from paramtree._base.arrays import Array, Shape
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
        paths: Of the leaves.
        names: Of the tensors, by their index along the leaves' leading axes.
        shape: Of each tensor in the file.
        problem: Why the rule does not fit these leaves, or no text.
    """

    def __init__(
        self,
        rule: Rule,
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
        self.names = {
            index: rule.tensor_name(captures, index) for index in np.ndindex(shape[:depth])
        }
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
            self.shape = rule.axes.to_file(blank(self._joined)).shape
        except import_einops().EinopsError:
            sizes = "".join(f", {name}={size}" for name, size in rule.axes.sizes.items())
            return f"gives '{shorten(rule.axes.ours.strip())}'{sizes}, not {self._joined}"
        return self._check_cuts() if self._stops else ""

    def _check_cuts(self) -> str:
        """In a group such as `(n h)`, each index of `n` stands for several of the joined axis."""
        rule = self.rule
        size = rule.axes.sizes_in(self._joined)[rule.cut_name]
        length = self._joined[rule.cut]
        if all(stop * size % length == 0 for stop in self._stops if length):
            return ""
        return (
            f"would cut {length} at {some(list(map(str, self._stops)))}, within one of the {size} "
            f"indexes of '{rule.cut_name}'. Keep one fused leaf, or cut along another axis"
        )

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


class Linked(NamedTuple):
    """What becomes of the leaves of a tree."""

    links: list[Link]
    left_out: list[str]  # Their rule is `None`.
    unruled: list[str]
    hidden: list[Row]  # A rule names them in full, and an earlier one takes them.


def link_leaves(via: Conversion, types: TypesByPath) -> Linked:
    groups = defaultdict[tuple[Rule, Any], dict[int, str]](dict)
    left_out = []
    unruled = []
    hidden: list[Row] = []
    for path, name in variable_names(types).items():
        matches = via._matches(path, name)
        if not matches:
            unruled.append(path)
            continue
        (rule, member, captures), *later = matches
        # As in `{"head": None} | rules`. Any tensor that this leaves unused is reported.
        is_override = not rule.name and not rule.has_captures
        hidden += [
            (path, f"takes the rule for {rule.label}, and not that for {other.rule.label}")
            for other in later
            if not (is_override or other.rule.has_captures or rule.lies_within(other.rule))
        ]
        if rule.name:
            groups[rule, frozenset(captures.items())][member] = path
        else:
            left_out.append(path)
    links = [
        Link(rule, dict(captures), members, types) for (rule, captures), members in groups.items()
    ]
    owners: dict[str, tuple[Link, Shape]] = {}
    for link in links:
        for index, name in link.names.items():
            first, at = owners.setdefault(dots_to_path(name), (link, index))
            if (first, at) != (link, index):
                other = f"'{shorten(first.paths[0])}' has from the rule for {first.rule.label}"
                link.problem = f"gives the name '{shorten(name)}', which {other}"
    return Linked(links, left_out, unruled, hidden)
