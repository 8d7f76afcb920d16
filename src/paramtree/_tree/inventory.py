"""All that a tree holds, also what `flatten` leaves out. Files and `diff` miss none of it."""

import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeGuard

import jax

from paramtree._base.arrays import NUMBERS, PyTree
from paramtree._base.errors import ArgumentError, ArgumentTypeError, StructureError
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import MAX_DEPTH, first_in, join, path_order
from paramtree._exec.flat import AnyFlat
from paramtree._tree.equinox import is_equinox_module
from paramtree._tree.extras import CODE, DICT, FILTERED, LIST, TUPLE, Extras, as_plain
from paramtree._tree.flatten import ARRAY_LIKE, flatten, settings
from paramtree._tree.flax import check_no_ties, find_ties, is_variable
from paramtree._tree.keys import ROOT, key_names
from paramtree._tree.node import Node
from paramtree._tree.opaque import (
    check_settings,
    find_captured,
    has_only_attributes,
    is_code,
    is_empty,
)
from paramtree._tree.optax_state import AnyOptState, labels_of
from paramtree._tree.spec import Spec

_ARRAYS_AND_SPECS = (*ARRAY_LIKE, Spec)
_DICTS = (dict, OrderedDict, defaultdict)
_SEQUENCES: dict[str, type] = {LIST: list, TUPLE: tuple}
_CONTAINERS: dict[type, str] = {list: LIST, tuple: TUPLE} | dict.fromkeys(_DICTS, DICT)


class Restored(NamedTuple):
    """What a load takes from a file beside the arrays, by path. See `Extras`."""

    values: Mapping[str, object] = {}
    types: Mapping[str, str] = {}
    orders: Mapping[str, list[str]] = {}


# From a tree in the form of `Inventory.tree` to one in the user's own types.
_Rebuild = Callable[[PyTree, Restored], PyTree]
_Keys = tuple[object, ...]  # JAX's keys on the way to a node.


class _Opened(NamedTuple):
    """What stands for a node in `Inventory.tree`, and the way back."""

    tree: PyTree
    rebuild: _Rebuild


class Inventory:
    """The contents of one tree, by path.

    Attributes:
        tree: The tree, with a dict for each plain dataclass and `None` for each of `values`.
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
        self.objects: dict[str, object] = {}
        self.variables: dict[str, object] = {}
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
        # It is raised after JAX's walk. One raised within it would leave Python's count of
        # recursion levels too high for good.
        self._refusal: Exception | None = None
        self.tree, self.rebuild = self._open(tree, [], in_dataclass=False)

    @cached_property
    def flat(self) -> AnyFlat:
        """The arrays and the Python numbers."""
        flat = flatten(self.tree, numbers=True)
        named = [path for path, value in self.values.items() if value is not None]
        if named:
            path_order([*named, *flat.layout.paths], self._what)  # It raises if paths collide.
        uses = Counter(self._taken)
        repeats = [path for path, n in uses.items() if n > 1 or path in flat.layout.index]
        if repeats:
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
        if not _has_numbers(self.flat.buffers):
            return self._numeric_fields
        return settings(self.tree) | self._numeric_fields

    def unopened_paths(self) -> list[str]:
        """The paths within the dataclasses that are not `known`."""
        closed = {path: x for path, x in self.objects.items() if _is_dataclass(x)}
        inside = Inventory(closed, self._what)
        return [*closed, *inside.values, *inside.flat.layout.paths]

    def check_rebuild(self) -> None:
        """Raise if `rebuild` would leave data behind, or would separate what this tree shares."""
        self.check_functions()
        check_no_ties(find_ties(self.variables))
        check_settings(
            (path, x) for path, x in self.objects.items() if not (is_empty(x) or self._is_config(x))
        )

    def _is_config(self, x: object) -> bool:
        """Whether it is a dataclass without arrays. One that a file lacks stays as it is."""
        if not _is_dataclass(x):
            return False
        leaves: Sequence[object] = Inventory(x, self._what).flat.buffers
        return all(type(leaf) in NUMBERS for leaf in leaves)

    def check_functions(self) -> None:
        """Raise if a function would go on using a dataclass that `rebuild` replaces."""
        if not self._opened:
            return
        functions = {path: x for path, x in self.objects.items() if is_code(x)}
        rows = [
            (path, f"uses this {shorten(type(owner).__name__)}")
            for path, function in functions.items()
            for owner in find_captured(function)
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

    def _open(self, tree: PyTree, above: list[str], *, in_dataclass: bool) -> _Opened:
        """Walk `tree`, whose own path has the segments `above`."""
        treedef: Any  # JAX's stubs lack the methods of a treedef.
        visit = partial(self._visit, above, in_dataclass)
        rows, treedef = jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
        if self._refusal:
            raise self._refusal
        opened = {
            i: self._open_leaf(x, [*above, *key_names(keys)])
            for i, (keys, x) in enumerate(rows)
            if not isinstance(x, _ARRAYS_AND_SPECS) and not isinstance(x, Node)
        }
        if not opened:
            return _Opened(tree, lambda new, restored: new)

        def rebuild(new: PyTree, restored: Restored) -> PyTree:
            parts = treedef.flatten_up_to(new)
            for i, leaf in opened.items():
                parts[i] = leaf.rebuild(parts[i], restored)
            return treedef.unflatten(parts)

        leaves = [opened[i].tree if i in opened else x for i, (_, x) in enumerate(rows)]
        return _Opened(treedef.unflatten(leaves), rebuild)

    def _open_leaf(self, x: object, names: list[str]) -> _Opened:
        scope = "/".join(names)
        path = scope or ROOT
        if type(x) in _CONTAINERS:
            return self._open_container(x, names)
        is_known = not names or self._known is None or path in self._known
        if is_known and _is_dataclass(x):
            return self._open_dataclass(x, names)
        if x is None and self.is_in_equinox(path):
            self._types[scope] = FILTERED
        elif _is_value(x):
            self.values[path] = x
            self._taken.append(path)
            if isinstance(x, enum.Enum):
                self._note_type(scope, type(x).__name__)
            return _Opened(None, lambda new, restored: restored.values.get(path, x))
        elif type(x) not in NUMBERS:
            self.objects[path] = x
            if is_code(x):
                self._note_type(scope, CODE)
            else:
                self._note_type(scope, type(x).__name__, is_empty=is_empty(x))
        return _Opened(x, lambda new, restored: restored.values.get(path, new))

    def _open_container(self, x: PyTree, names: list[str]) -> _Opened:
        """Open a dict, a list or a tuple within a plain dataclass.

        There it is a value, so it comes back in the saved type and with the saved order of keys.
        """
        scope = "/".join(names)
        items = self._open(x, names, in_dataclass=True)

        def rebuild_dict(new: PyTree, restored: Restored) -> PyTree:
            order = restored.orders.get(scope, self._orders[scope])
            return _in_order(items.rebuild(new, restored), order)

        def rebuild_sequence(new: PyTree, restored: Restored) -> PyTree:
            kind = _SEQUENCES.get(restored.types.get(scope, ""), type(x))
            return kind(items.rebuild(new, restored))

        if type(x) in _DICTS:
            self._note_numbers(scope, x.items())
            self._orders[scope] = list(map(str, x))
            return _Opened(items.tree, rebuild_dict)
        self._note_numbers(scope, enumerate(x))
        return _Opened(items.tree, rebuild_sequence)

    def _open_dataclass(self, x: object, names: list[str]) -> _Opened:
        kind = type(x)
        scope = "/".join(names)
        self._opened.add(id(x))
        self.dataclasses.add(scope)
        attributes = _attributes_of(x)
        self._note_numbers(scope, attributes.items())
        opened = self._open(attributes, names, in_dataclass=True)
        # `_open` has noted it as a dict.
        self._types[scope] = kind.__name__
        if not attributes:
            self._empty[scope] = kind.__name__

        def rebuild(new: PyTree, restored: Restored) -> object:
            twin = object.__new__(kind)
            for name, value in opened.rebuild(new, restored).items():
                object.__setattr__(twin, name, value)
            return twin

        return _Opened(opened.tree, rebuild)

    def _note_numbers(self, scope: str, items: Iterable[tuple[object, object]]) -> None:
        self._numeric_fields |= {join(scope, str(key)) for key, x in items if type(x) in NUMBERS}

    def _note_type(self, path: str, name: str, *, is_empty: bool = False) -> None:
        self._types[path] = name
        if is_empty:
            self._empty[path] = name
            self._taken.append(path)

    def _visit(self, above: list[str], in_dataclass: bool, keys: _Keys, x: PyTree) -> bool:
        """Take note of `x`, which JAX is about to enter, and say whether it is to stop there."""
        if self._refusal:
            return True
        if len(above) + len(keys) > MAX_DEPTH:
            self._refusal = ArgumentError(
                f"{self._what}: '{shorten(_path_of(above, keys))}' is over {MAX_DEPTH} levels "
                "deep, or the tree holds itself there. Remove the reference, or put the parts side "
                "by side."
            )
            return True
        if issubclass(type(x), _ARRAYS_AND_SPECS):
            return False
        if x is None or isinstance(x, Node):
            return True
        path = _path_of(above, keys)
        if type(x) is dict and not _can_sort(x):
            self._refusal = ArgumentTypeError(
                f"{self._what}: JAX cannot sort the keys of the dict '{shorten(path)}'. Use "
                "strings as its keys."
            )
            return True
        if type(x) in _CONTAINERS and in_dataclass and keys:
            return True  # `_open_container` enters it.
        self._note_node(path, x)
        return False

    def _note_node(self, path: str, x: PyTree) -> None:
        if type(x) in _CONTAINERS:
            self._note_type(path, _CONTAINERS[type(x)], is_empty=not x)
            if type(x) not in _DICTS:
                self._lengths[path] = len(x)
        elif isinstance(x, AnyOptState):
            for n, label in enumerate(labels_of(x.rules)):
                self.rules[join(path, f"rules/{n}")] = label
        elif is_equinox_module(x):
            self._equinox_modules.add(path)
        elif is_variable(x):
            self.variables[path] = x
        elif dataclasses.is_dataclass(type(x)):
            self.dataclasses.add(path)
            # With arrays it is a tree, and trees pair by path. Without, it is a Python value,
            # whose class has to match.
            if not any(isinstance(leaf, _ARRAYS_AND_SPECS) for leaf in jax.tree.leaves(x)):
                self._note_type(path, type(x).__name__)


def _path_of(above: list[str], keys: _Keys) -> str:
    return "/".join([*above, *key_names(keys)])


def _has_numbers(leaves: Iterable[object]) -> bool:
    return not set(map(type, leaves)).isdisjoint(NUMBERS)


def _is_value(x: object) -> TypeGuard[str | bytes | enum.Enum | None]:
    return x is None or type(x) in (str, bytes) or isinstance(x, enum.Enum)


def _attributes_of(dataclass: Any) -> dict[str, object]:
    """Its fields and whatever `__post_init__` has set, but no cached property."""
    names = [field.name for field in dataclasses.fields(dataclass)]
    names += getattr(dataclass, "__dict__", ())
    attributes = {}
    for name in names:
        is_cached = isinstance(getattr(type(dataclass), name, None), cached_property)
        if not is_cached and hasattr(dataclass, name):
            attributes[name] = getattr(dataclass, name)
    return attributes


def _in_order(items: dict[object, object], names: Sequence[str]) -> dict[object, object]:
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


def _is_dataclass(x: object) -> bool:
    """Whether `x` is an instance of a dataclass, with all its data in its attributes."""
    return dataclasses.is_dataclass(type(x)) and has_only_attributes(x) and not is_code(x)
