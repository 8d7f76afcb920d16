"""What a file says of its tree beside the arrays."""

import enum
import weakref
from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeVar

from paramtree._tree.keys import ROOT

T = TypeVar("T")

# Names in `Extras.types`. Any other is that of a class.
DICT = "dict"
LIST = "list"
TUPLE = "tuple"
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
    has_own_name = value.name in type(value).__members__  # A combination of flags has none.
    return Member(value.name if has_own_name else value.value)


class _TableMap(Protocol):
    def __call__(self, table: Mapping[str, T], /) -> Mapping[str, T]: ...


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

        return self._map_tables(inside)._replace(values=inside(self.values, ROOT))

    def only(self, paths: set[str]) -> "Extras":
        """Those at `paths`."""

        def at_paths(table: Mapping[str, T]) -> dict[str, T]:
            return {path: x for path, x in table.items() if path in paths}

        return self._map_tables(at_paths)

    def _map_tables(self, change: _TableMap) -> "Extras":
        return Extras(
            values=change(self.values),
            lengths=change(self.lengths),
            rules=change(self.rules),
            types=change(self.types),
            empty=change(self.empty),
            orders=change(self.orders),
            is_whole=self.is_whole,
        )


# For each living tree that `load` has given without `like`. The key is its `id`, since `Params`
# have no hash.
_of_loaded: dict[int, Extras] = {}


def remember_extras(tree: object, extras: Extras) -> None:
    """Keep what the file of `tree` has said beside its arrays, for as long as `tree` lives."""
    _of_loaded[id(tree)] = extras
    weakref.finalize(tree, _of_loaded.pop, id(tree))


def extras_of(tree: object) -> Extras:
    """What was remembered for `tree`. `carry=` needs it to read a saved optimizer state."""
    return _of_loaded.get(id(tree), Extras())
