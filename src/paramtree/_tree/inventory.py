"""All that a tree holds, also what `flatten` leaves out. Files and `diff` miss none of it."""

import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax

from paramtree._base.arrays import NUMBERS, PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import MAX_DEPTH, first_in, join, path_order
from paramtree._exec.flat import AnyFlat
from paramtree._tree.equinox import is_equinox_module
from paramtree._tree.extras import CODE, DICT, FILTERED, LIST, TUPLE, Extras, as_plain
from paramtree._tree.flatten import ARRAY_LIKE, ROOT, flatten, key_names, settings
from paramtree._tree.flax import check_no_ties, find_ties, is_variable
from paramtree._tree.node import is_node
from paramtree._tree.opaque import (
    check_settings,
    find_captured,
    has_only_attributes,
    is_code,
    is_empty,
)
from paramtree._tree.optax_state import AnyOptState, labels_of
from paramtree._tree.spec import Spec

_DICTS = (dict, OrderedDict, defaultdict)
_CONTAINERS: dict[type, str] = {list: LIST, tuple: TUPLE} | dict.fromkeys(_DICTS, DICT)


class Restored(NamedTuple):
    """What a load takes from a file beside the arrays, by path. See `Extras`."""

    values: Mapping[str, Any] = {}
    types: Mapping[str, str] = {}
    orders: Mapping[str, list[str]] = {}


_Rebuild = Callable[[Any, Restored], Any]


class Inventory:
    """The contents of one tree, by path.

    Attributes:
        tree: It, with a dict for each plain dataclass and `None` for each of `values`.
        rebuild: The way back, from a new `tree` and what is `Restored`.
        values: Its strings, bytes and enum members, and each `None`.
        rules: For the state of each optimizer rule, its label.
        objects: The leaves that are none of all that.
        variables: Its NNX variables.
        dataclasses: The paths of its dataclasses, whether they are plain or pytrees.
    """

    def __init__(self, tree: PyTree, what: str, known: Container[str] | None = None) -> None:
        """Given `known`, only the dataclasses at those paths are opened."""
        self.values: dict[str, str | bytes | enum.Enum | None] = {}
        self.rules: dict[str, tuple[str, ...] | None] = {}
        self.objects: dict[str, Any] = {}
        self.variables: dict[str, Any] = {}
        self.dataclasses: set[str] = set()
        self._what = what
        self._known = known
        self._lengths: dict[str, int] = {}
        self._types: dict[str, str] = {}
        self._empty: dict[str, str] = {}
        self._orders: dict[str, list[str]] = {}
        self._taken: list[str] = []  # The paths of `values` and `_empty`, with any repeats.
        self._numeric_fields: set[str] = set()
        self._equinox_modules: set[str] = set()
        self._opened: set[int] = set()  # The ids of the plain dataclasses.
        # An error within JAX's walk would use up Python's recursion limit for good.
        self._refusal: Exception | None = None
        self.tree, self.rebuild = self._open(tree, [], in_dataclass=False)

    @cached_property
    def flat(self) -> AnyFlat:
        """The arrays and the Python numbers."""
        flat = flatten(self.tree, numbers=True)
        if named := [path for path, value in self.values.items() if value is not None]:
            path_order([*named, *flat.layout.paths], self._what)
        uses = Counter(self._taken)
        if repeats := [path for path, n in uses.items() if n > 1 or path in flat.layout.index]:
            remedy = "Each value needs a path of its own: rename, prefix or drop one of them."
            raise StructureError(listing(f"{self._what}: paths collide.", repeats, remedy))
        return flat

    @cached_property
    def extras(self) -> Extras:
        """What a file of this tree says beside the arrays."""
        return Extras(
            values={path: as_plain(value) for path, value in self.values.items()},
            lengths=self._lengths,
            rules={path: label for path, label in self.rules.items() if label},
            types=self._types,
            empty=self._empty,
            orders=self._orders,
            is_whole=True,
        )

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
        """Raise if `rebuild` would leave data behind, or no longer share what this tree shares."""
        self.check_functions()
        check_no_ties(find_ties(self.variables))
        objects = self.objects.items()
        check_settings((p, x) for p, x in objects if not is_empty(x) and not self._is_config(x))

    def _is_config(self, x: Any) -> bool:
        """Whether it is a dataclass without arrays. One that a file lacks stays as it is."""
        if not _is_dataclass(x):
            return False
        return all(type(leaf) in NUMBERS for leaf in Inventory(x, self._what).flat.buffers)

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

    def is_in_equinox(self, path: str) -> bool:
        return first_in(self._equinox_modules, path) in self._equinox_modules

    def _open(self, tree: PyTree, above: list[str], *, in_dataclass: bool) -> tuple[Any, _Rebuild]:
        treedef: Any
        visit = partial(self._visit, above, in_dataclass)
        rows, treedef = jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
        if self._refusal:
            raise self._refusal
        leaves = [x for _, x in rows]
        ways_back: dict[int, _Rebuild] = {}
        for i, (keys, x) in enumerate(rows):
            if not isinstance(x, (*ARRAY_LIKE, Spec)) and not is_node(x):
                leaves[i], ways_back[i] = self._open_leaf(x, [*above, *key_names(keys)])

        def rebuild(new: Any, restored: Restored) -> Any:
            parts = treedef.flatten_up_to(new)
            for i, way_back in ways_back.items():
                parts[i] = way_back(parts[i], restored)
            return treedef.unflatten(parts)

        return treedef.unflatten(leaves), rebuild

    def _open_leaf(self, x: Any, names: list[str]) -> tuple[Any, _Rebuild]:
        """What stands for `x` in `tree`, and the way back."""
        scope = "/".join(names)
        path = scope or ROOT
        if type(x) in _CONTAINERS:
            return self._open_container(x, names)
        if _is_dataclass(x) and (not names or self._known is None or path in self._known):
            return self._open_dataclass(x, names)
        if x is None and self.is_in_equinox(path):
            self._types[scope] = FILTERED
        elif x is None or type(x) in (str, bytes) or isinstance(x, enum.Enum):
            self.values[path] = x
            self._taken.append(path)
            if isinstance(x, enum.Enum):
                self._note_type(scope, type(x).__name__)
            return None, lambda _, restored: restored.values.get(path, x)
        elif type(x) not in NUMBERS:
            self.objects[path] = x
            if is_code(x):
                self._note_type(scope, CODE)
            else:
                self._note_type(scope, type(x).__name__, is_empty=is_empty(x))
        return x, lambda new, restored: restored.values.get(path, new)

    def _open_container(self, x: Any, names: list[str]) -> tuple[Any, _Rebuild]:
        """One within a plain dataclass. It is a value, so it keeps the saved type and order."""
        scope = "/".join(names)
        opened, rebuild_items = self._open(x, names, in_dataclass=True)
        self._note_numbers(scope, x.items() if type(x) in _DICTS else enumerate(x))
        if type(x) in _DICTS:
            self._orders[scope] = list(map(str, x))

        def rebuild(new: Any, restored: Restored) -> Any:
            items = rebuild_items(new, restored)
            if type(x) in _DICTS:
                return _in_order(items, restored.orders.get(scope, self._orders[scope]))
            return {LIST: list, TUPLE: tuple}.get(restored.types.get(scope, ""), type(x))(items)

        return opened, rebuild

    def _open_dataclass(self, x: Any, names: list[str]) -> tuple[Any, _Rebuild]:
        kind = type(x)
        scope = "/".join(names)
        self._opened.add(id(x))
        self.dataclasses.add(scope)
        # With what `__post_init__` has set, and without what can be computed again.
        fields = {
            name: getattr(x, name)
            for name in (*(f.name for f in dataclasses.fields(x)), *getattr(x, "__dict__", ()))
            if not isinstance(getattr(kind, name, None), cached_property) and hasattr(x, name)
        }
        self._note_numbers(scope, fields.items())
        opened, rebuild_fields = self._open(fields, names, in_dataclass=True)
        # So far it has passed for the dict of its fields.
        self._types[scope] = kind.__name__
        if not fields:
            self._empty[scope] = kind.__name__

        def rebuild(new: Any, restored: Restored) -> Any:
            twin = object.__new__(kind)
            for name, value in rebuild_fields(new, restored).items():
                object.__setattr__(twin, name, value)
            return twin

        return opened, rebuild

    def _note_numbers(self, scope: str, items: Iterable[tuple[Any, Any]]) -> None:
        self._numeric_fields |= {join(scope, str(key)) for key, x in items if type(x) in NUMBERS}

    def _note_type(self, path: str, name: str, *, is_empty: bool = False) -> None:
        self._types[path] = name
        if is_empty:
            self._empty[path] = name
            self._taken.append(path)

    def _why_not(self, x: Any, depth: int, path: Callable[[], str]) -> Exception | None:
        if depth > MAX_DEPTH:
            return ArgumentError(
                f"{self._what}: '{shorten(path())}' is over {MAX_DEPTH} levels deep, or the tree "
                "holds itself there. Remove the reference, or put the parts side by side."
            )
        if type(x) is dict and not _can_sort(x):
            return ArgumentTypeError(
                f"{self._what}: JAX cannot sort the keys of the dict '{shorten(path())}'. Use "
                "strings as its keys."
            )
        return None

    def _visit(self, above: list[str], in_dataclass: bool, keys: tuple[Any, ...], x: Any) -> bool:
        """Take note of `x`, which JAX is about to enter, and say whether it is to stop there."""

        def path() -> str:
            return "/".join([*above, *key_names(keys)])

        self._refusal = self._refusal or self._why_not(x, len(above) + len(keys), path)
        if self._refusal:
            return True
        if type(x) in _CONTAINERS:
            if in_dataclass and keys:
                return True  # `_open_container` enters it.
            self._note_type(path(), _CONTAINERS[type(x)], is_empty=not x)
            if type(x) not in _DICTS:
                self._lengths[path()] = len(x)
        elif isinstance(x, AnyOptState):
            labels = enumerate(labels_of(x.rules))
            self.rules |= {join(path(), f"rules/{n}"): label for n, label in labels}
        elif is_equinox_module(x):
            self._equinox_modules.add(path())
        elif is_variable(x):
            self.variables[path()] = x
        elif dataclasses.is_dataclass(type(x)):
            self.dataclasses.add(path())
            # With arrays it is a tree, and trees pair by path. Without, it is a Python value.
            if not any(isinstance(leaf, (*ARRAY_LIKE, Spec)) for leaf in jax.tree.leaves(x)):
                self._note_type(path(), type(x).__name__)
        return x is None or is_node(x)


def _in_order(items: dict[Any, Any], names: Sequence[str]) -> dict[Any, Any]:
    """Rearrange `items` as `names` has their keys. Any other comes last."""
    rank = {name: n for n, name in enumerate(names)}
    for key in sorted(items, key=lambda key: rank.get(str(key), len(rank))):
        items[key] = items.pop(key)
    return items


def _can_sort(keys: Iterable[Any]) -> bool:
    try:
        sorted(keys)
    except TypeError:
        return False
    return True


def _is_dataclass(x: Any) -> bool:
    return dataclasses.is_dataclass(type(x)) and has_only_attributes(x) and not is_code(x)
