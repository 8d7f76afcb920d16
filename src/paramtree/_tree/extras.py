"""What a file says of its tree beside the arrays."""

import enum
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from paramtree._base.arrays import PyTree
from paramtree._tree.flatten import ROOT

T = TypeVar("T")

# Names in `Extras.types`. Any other is that of a class.
DICT, LIST, TUPLE = "dict", "list", "tuple"
CODE = "code"  # A function, a class, a dtype or their like, which comes from `like`.
FILTERED = "-"  # A `None` in an Equinox module, which stands for what `eqx.filter` has left out.


class Member(NamedTuple):
    """An enum member without its class: its name, or the number of a combination of flags."""

    name: str | int

    def __repr__(self) -> str:
        return str(self.name)


Plain = str | bytes | Member | None


def as_plain(value: str | bytes | enum.Enum | None) -> Plain:
    if not isinstance(value, enum.Enum):
        return value
    return Member(value.name if value.name in type(value).__members__ else value.value)


class Extras(NamedTuple):
    """Tables by path. The root is `""` as a container, and `ROOT` as a leaf.

    Attributes:
        values: The strings, bytes and enum members, and each `None`.
        lengths: Those of the lists and tuples.
        rules: For the state of each optimizer rule, its label.
        types: The type's name for each dict, list, tuple, enum member and other object. A
            dataclass that is a pytree has one only if it holds no arrays.
        empty: The same, for the containers and objects among those that hold nothing.
        orders: The keys of each dict within a plain dataclass, in their order.
        is_whole: False in other people's files, and in ours before 0.3.0. They leave values out.
    """

    values: Mapping[str, Plain] = {}
    lengths: Mapping[str, int] = {}
    rules: Mapping[str, tuple[str, ...]] = {}
    types: Mapping[str, str] = {}
    empty: Mapping[str, str] = {}
    orders: Mapping[str, list[str]] = {}
    is_whole: bool = False

    def under(self, scope: str) -> "Extras":
        """Those of the subtree at `scope`."""

        def inside(table: Mapping[str, T], root: str = "") -> dict[str, T]:
            paths = (path for path in table if f"{path}/".startswith(f"{scope}/"))
            return {path[len(scope) + 1 :] or root: table[path] for path in paths}

        return Extras(
            values=inside(self.values, ROOT),
            lengths=inside(self.lengths),
            rules=inside(self.rules),
            types=inside(self.types),
            empty=inside(self.empty),
            orders=inside(self.orders),
            is_whole=self.is_whole,
        )

    def only(self, paths: set[str]) -> "Extras":
        """Those at `paths`."""

        def kept(table: Mapping[str, T]) -> dict[str, T]:
            return {path: value for path, value in table.items() if path in paths}

        return Extras(
            values=kept(self.values),
            lengths=kept(self.lengths),
            rules=kept(self.rules),
            types=kept(self.types),
            empty=kept(self.empty),
            orders=kept(self.orders),
            is_whole=self.is_whole,
        )


def extras_of(tree: PyTree) -> Extras:
    """What the file of `tree` has said beside its arrays, as `carry=` needs it."""
    return getattr(tree, "_from_file", Extras())
