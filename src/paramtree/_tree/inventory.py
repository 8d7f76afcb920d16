"""All that a tree holds, also what `flatten` leaves out. Files and `diff` miss none of it."""

import dataclasses
import enum
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax

from paramtree._base.arrays import NUMBERS, PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import MAX_DEPTH, first_in, join, path_order
from paramtree._exec.job import Flat
from paramtree._tree.equinox import is_equinox_module
from paramtree._tree.flatten import ARRAY_LIKE, ROOT, flatten, key_names, settings
from paramtree._tree.flax import check_no_ties, find_ties, is_variable
from paramtree._tree.node import is_node
from paramtree._tree.opaque import find_captured, has_only_attributes, is_code
from paramtree._tree.optax_state import AnyOptState, labels_of
from paramtree._tree.spec import Spec


class Member(NamedTuple):
    """An enum member without its class: its name, or the number of a combination of flags."""

    name: str | int

    def __repr__(self) -> str:
        return str(self.name)


# What a file holds beside its arrays.
Plain = str | bytes | Member | None
_Rebuild = Callable[[Any, Mapping[str, Any]], Any]


def as_plain(value: str | bytes | enum.Enum | None) -> Plain:
    if not isinstance(value, enum.Enum):
        return value
    return Member(value.name if value.name in type(value).__members__ else value.value)


class Extras(NamedTuple):
    """What a file says of its tree beside the arrays, by path. See `Inventory`."""

    values: Mapping[str, Plain] = {}
    lengths: Mapping[str, int] = {}
    rules: Mapping[str, tuple[str, ...]] = {}
    is_whole: bool = False  # Other people's files, and ours before 0.3.0, leave things out.

    def under(self, scope: str) -> "Extras":
        def inside(table: Mapping[str, Any], root: str) -> dict[str, Any]:
            paths = (path for path in table if f"{path}/".startswith(f"{scope}/"))
            return {path[len(scope) + 1 :] or root: table[path] for path in paths}

        parts = inside(self.values, ROOT), inside(self.lengths, ""), inside(self.rules, "")
        return Extras(*parts, self.is_whole)


def extras_of(tree: PyTree) -> Extras:
    """What the file of `tree` has said beside its arrays, as `carry=` needs it."""
    return getattr(tree, "_from_file", Extras())


class Inventory:
    """The contents of one tree, by path.

    Attributes:
        tree: It, with a dict for each plain dataclass and `None` for each of `values`.
        rebuild: The way back, from a new `tree` and some new values by path.
        values: Its strings, bytes and enum members, and each `None`.
        lengths: Those of its lists and tuples.
        rules: For the state of each optimizer rule, its label.
        objects: The leaves that are none of all that.
        variables: Its NNX variables.
    """

    def __init__(self, tree: PyTree, what: str, known: Container[str] | None = None) -> None:
        """Given `known`, only the dataclasses at those paths are opened."""
        self.values: dict[str, str | bytes | enum.Enum | None] = {}
        self.lengths: dict[str, int] = {}
        self.rules: dict[str, tuple[str, ...] | None] = {}
        self.objects: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self._what, self._known = what, known
        self._numeric_fields: set[str] = set()
        self._equinox_modules: set[str] = set()
        self._opened: set[int] = set()  # The ids of the dataclasses.
        self.tree, self.rebuild = self._open(tree, [])

    @cached_property
    def flat(self) -> Flat[Any]:
        """The arrays and the Python numbers."""
        flat = flatten(self.tree, numbers=True)
        if named := [path for path, value in self.values.items() if value is not None]:
            path_order([*named, *flat.layout.paths], self._what)
        return flat

    @cached_property
    def settings(self) -> set[str]:
        """The paths of the Python numbers that count as no arrays."""
        return settings(self.tree) | self._numeric_fields

    def unopened_paths(self) -> list[str]:
        """The paths within the dataclasses that are not `known`."""
        closed = {path: x for path, x in self.objects.items() if _is_dataclass(x)}
        inside = Inventory(closed, self._what)
        return [*closed, *inside.values, *inside.flat.layout.paths]

    def check_rebuild(self) -> None:
        """Raise if what `rebuild` gives would no longer share what this tree shares."""
        self.check_functions()
        check_no_ties(find_ties(self.variables))

    def check_functions(self) -> None:
        """Raise if a function would go on using a dataclass that `rebuild` replaces."""
        rows = [
            (path, f"uses this {shorten(type(owner).__name__)}")
            for path, x in self.objects.items()
            for owner in (find_captured(x) if self._opened and is_code(x) else ())
            if id(owner) in self._opened
        ]
        if rows:
            headline = (
                f"{self._what}: a loaded dataclass is a new object, and these functions would go "
                "on using the old one."
            )
            remedy = "Make them methods of the class, or save a dict of the other fields."
            raise ArgumentTypeError(listing(headline, rows, remedy))

    def _open(self, tree: PyTree, above: list[str]) -> tuple[Any, _Rebuild]:
        treedef: Any
        rows, treedef = jax.tree.flatten_with_path(
            tree, partial(self._visit, above), is_leaf_takes_path=True
        )
        leaves, ways_back = [x for _, x in rows], dict[int, _Rebuild]()
        for i, (keys, x) in enumerate(rows):
            if isinstance(x, (*ARRAY_LIKE, Spec)) or is_node(x):
                continue
            names = [*above, *key_names(keys)]
            path = "/".join(names) or ROOT
            if x is None and self._is_in_equinox(path):
                continue  # There it stands for what `eqx.filter` has left out.
            if x is None or type(x) in (str, bytes) or isinstance(x, enum.Enum):
                leaves[i], self.values[path] = None, x
            elif _is_dataclass(x) and (not names or self._known is None or path in self._known):
                leaves[i], ways_back[i] = self._open_dataclass(x, names)
                continue
            elif type(x) not in NUMBERS:
                self.objects[path] = x
            ways_back[i] = partial(_new_value, path, path in self.values, x)

        def rebuild(new: Any, values: Mapping[str, Any]) -> Any:
            parts = treedef.flatten_up_to(new)
            for i, way_back in ways_back.items():
                parts[i] = way_back(parts[i], values)
            return treedef.unflatten(parts)

        return treedef.unflatten(leaves), rebuild

    def _open_dataclass(self, x: Any, names: list[str]) -> tuple[Any, _Rebuild]:
        kind, scope = type(x), "/".join(names)
        self._opened.add(id(x))
        # With what `__post_init__` has set, and without what can be computed again.
        fields = {
            name: getattr(x, name)
            for name in (*(f.name for f in dataclasses.fields(x)), *getattr(x, "__dict__", ()))
            if not isinstance(getattr(kind, name, None), cached_property) and hasattr(x, name)
        }
        self._numeric_fields |= {join(scope, n) for n in fields if type(fields[n]) in NUMBERS}
        opened, rebuild_fields = self._open(fields, names)

        def rebuild(new: Any, values: Mapping[str, Any]) -> Any:
            twin = object.__new__(kind)
            for name, value in rebuild_fields(new, values).items():
                object.__setattr__(twin, name, value)
            return twin

        return opened, rebuild

    def _visit(self, above: list[str], keys: tuple[Any, ...], x: Any) -> bool:
        """Take note of `x`, which JAX is about to enter, and say whether it is to stop there."""

        def path() -> str:
            return "/".join([*above, *key_names(keys)])

        if len(above) + len(keys) > MAX_DEPTH:
            raise ArgumentError(
                f"{self._what}: '{shorten(path())}' is over {MAX_DEPTH} levels deep, or the tree "
                "holds itself there. Remove the reference, or put the parts side by side."
            )
        if type(x) is dict and not _can_sort(x):
            raise ArgumentTypeError(
                f"{self._what}: JAX cannot sort the keys of the dict '{shorten(path())}'. Use "
                "strings as its keys."
            )
        if type(x) in (list, tuple):
            self.lengths[path()] = len(x)
        elif isinstance(x, AnyOptState):
            labels = enumerate(labels_of(x.rules))
            self.rules |= {join(path(), f"rules/{n}"): label for n, label in labels}
        elif is_equinox_module(x):
            self._equinox_modules.add(path())
        elif is_variable(x):
            self.variables[path()] = x
        return x is None or is_node(x)

    def _is_in_equinox(self, path: str) -> bool:
        return first_in(self._equinox_modules, path) in self._equinox_modules


def _can_sort(keys: Iterable[Any]) -> bool:
    try:
        sorted(keys)
    except TypeError:
        return False
    return True


def _is_dataclass(x: Any) -> bool:
    return dataclasses.is_dataclass(type(x)) and has_only_attributes(x) and not is_code(x)


def _new_value(path: str, is_plain: bool, old: Any, new: Any, values: Mapping[str, Any]) -> Any:
    return values.get(path, old if is_plain else new)
