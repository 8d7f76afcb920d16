"""Any pytree, seen as a layout and buffers."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from paramtree._base.arrays import HOST_ARRAYS, NUMBERS, PyTree, Shape, to_host
from paramtree._base.dtypes import canonical
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.paths import check_path, join, path_order
from paramtree._exec.flat import AnyFlat, Builder, Flat
from paramtree._layout.layout import CACHE_SIZE, Buffers, Layout, Shared
from paramtree._layout.picks import Picks, getter
from paramtree._layout.tags import Tags, as_state, is_optimizer_state
from paramtree._tree import flax
from paramtree._tree.node import Key, Node, is_node
from paramtree._tree.opaque import check_settings, is_always_a_setting
from paramtree._tree.roles import FIELD, PLAIN, Role, role_within
from paramtree._tree.spec import Spec

# The path of a tree that is one bare array.
ROOT = "value"
T = TypeVar("T")
ARRAY_LIKE = (jax.Array, jax.core.Tracer, jax.ShapeDtypeStruct, *HOST_ARRAYS)
# While it is set, it is told of each tree with NNX variables that is rebuilt.
on_rebuild: ContextVar["Callable[[PyTree, TreeBuilder], None] | None"] = ContextVar(
    "paramtree rebuilds", default=None
)


def flatten(tree: T, *, numbers: bool = False) -> Flat[T]:
    """See `tree` by path. Leaves that are no arrays stay out, and `rebuild` puts them back.

    Args:
        tree: Any pytree. `Params` and `Packed` inside it keep their tags and their buffers.
        numbers: Count every Python number as a leaf, and leave it as it is. Otherwise an object
            that is no pytree and no setting raises.
    """
    if isinstance(tree, Node):
        return tree._flat
    treedef: Any
    leaves, treedef = jax.tree.flatten(tree)
    kinds = tuple(map(operator.call, _kind_readers(*map(type, leaves)), leaves))
    info = _read_treedef(treedef, kinds, numbers)
    if info.has_odd_keys:
        # The keys 1, 1.0 and True are equal, and so are their treedefs. Their paths are not.
        info = _read_treedef(treedef, kinds, numbers, repr(treedef))
    if info.objects and not numbers:
        check_settings([(path, leaves[i]) for i, path in info.objects])
    builder = TreeBuilder(info, treedef, leaves)
    # A tied variable shows as one object twice, which is quicker to see than the variable.
    if info.variables and len(set(map(id, held := info.variables(leaves)))) < len(held):
        builder.ties = flax.find_ties(nodes_by_path(tree, flax.is_variable))
    for i, path in info.numbers:
        x = leaves[i]
        leaves[i] = np.asarray(x, canonical(float)) if type(x) is float else to_host(path, x)
    flat = Flat(info.layout, info.picks.pick(leaves), builder)
    flat._dtypes = info.dtypes
    return flat


@dataclass(slots=True, eq=False)
class TreeBuilder(Builder[PyTree]):
    """The way back to a tree that is neither `Params` nor `Packed`."""

    info: "_TreeInfo"
    treedef: Any
    leaves: list[Any]
    ties: list[tuple[str, str]] | None = None

    def check(self) -> None:
        """Raise if there is no way back."""
        if self.ties:
            flax.check_no_ties(self.ties)

    def pick(self, leaves: Sequence[Any]) -> Buffers:
        return self.info.picks.pick(leaves)

    def build(self, buffers: Buffers, like: "AnyFlat | None") -> PyTree:
        tree = self.treedef.unflatten(self.info.picks.put(self.leaves, buffers))
        if self.info.variables:
            self.check()
            if tell := on_rebuild.get():
                tell(tree, self)
        return tree


def paths_in_fields(flat: AnyFlat) -> frozenset[str]:
    """The leaves that are attributes or within a module, where a Python float is a setting."""
    return flat.builder.info.fields if isinstance(flat.builder, TreeBuilder) else frozenset()


def nodes_by_path(tree: PyTree, test: Callable[[Any], bool]) -> dict[str, Any]:
    """The outermost nodes of `tree` that pass `test`."""
    rows = jax.tree.leaves_with_path(tree, test)
    return {"/".join(key_names(keys)): x for keys, x in rows if test(x)}


def settings(tree: PyTree) -> set[str]:
    """The paths of the Python numbers that count as no arrays."""
    rebuild = flatten(tree, numbers=True).builder
    return set(rebuild.info.setting_paths if isinstance(rebuild, TreeBuilder) else ())


def has_python_ints(flat: AnyFlat) -> bool:
    return type(flat.builder) is TreeBuilder and bool(flat.builder.info.ints)


def python_ints(flat: AnyFlat) -> dict[str, int]:
    """Those that count as no arrays, by path."""
    if not isinstance(rebuild := flat.builder, TreeBuilder):
        return {}
    return {path: rebuild.leaves[i] for path, i in rebuild.info.ints.items()}


def with_python_ints(flat: Flat[T], new: Mapping[str, Any]) -> T:
    """The tree of `flat`, with `new` values at some paths of `python_ints`."""
    rebuild = flat.builder
    assert isinstance(rebuild, TreeBuilder)
    leaves = list(rebuild.leaves)
    for path, value in new.items():
        leaves[rebuild.info.ints[path]] = value
    tree: T = replace(rebuild, leaves=leaves).build(flat.buffers, None)
    return tree


@lru_cache(CACHE_SIZE)
def _kind_readers(*types: type) -> list[Callable[[Any], Any]]:
    """For each leaf, what reads all that the layout needs to know: a dtype, tags, or the type."""
    dtype, tags = operator.attrgetter("dtype"), operator.attrgetter("tags")
    return [
        dtype if issubclass(t, ARRAY_LIKE) else tags if issubclass(t, Spec) else type for t in types
    ]


class _Entry(NamedTuple):
    """One pytree leaf: a parameter, a buffer of several, or something else."""

    paths: tuple[str, ...]
    tags: tuple[Tags, ...] | None  # Known where the leaf stands in `Params` or `Packed`.
    shapes: tuple[Shape, ...] = ()
    role: Role = FIELD
    odd_keys: bool = False  # Whether a key on the way to it is neither a string nor a position.
    in_optimizer: bool = False


def _is_optax_state(node: object) -> bool:
    """Those of optax and our own are NamedTuples that say so by their name."""
    kind = type(node)
    is_ours = kind.__module__.startswith(("optax.", "paramtree"))
    return is_ours and issubclass(kind, tuple) and kind.__name__.endswith("State")


def _walk(tree: PyTree, prefix: str = "", *, in_optimizer: bool = False) -> Iterator[_Entry]:
    within, roles = [PLAIN], {}  # For each node on the way down, and for each leaf.

    optimizers: set[tuple[Any, ...]] = set()  # The keys of each optimizer's state.

    def visit(keys: tuple[Any, ...], x: Any) -> bool:
        if _is_optax_state(x):
            optimizers.add(keys)
        roles[id(x)] = outer = within[len(keys)]
        if type(x) is not object:
            within[len(keys) + 1 :] = [role_within(x, outer)]
        return is_node(x)

    for keys, leaf in jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)[0]:
        path = join(prefix, key_path(keys))
        odd = any(isinstance(key, DictKey) and type(key.key) is not str for key in keys)
        is_below = bool(optimizers) and any(keys[:n] in optimizers for n in range(len(keys)))
        entry = partial(_Entry, odd_keys=odd, in_optimizer=in_optimizer or is_below)
        if not isinstance(leaf, Node):
            is_field = bool(keys) and not isinstance(keys[-1], (DictKey, SequenceKey))
            role = FIELD if is_field and roles[id(leaf)] is PLAIN else roles[id(leaf)]
            hidden = any(key is Key.HIDDEN for key in keys)
            yield entry(() if hidden else (path or ROOT,), None, role=role)
            continue
        layout = leaf._layout
        for group, child in zip(layout.groups, leaf._buffers, strict=True):
            paths = tuple(join(path, layout.paths[i]) for i in group)
            if jax.tree_util.all_leaves([child]):
                shapes = tuple(layout.packed_shapes.get(i, ()) for i in group)
                yield entry(paths, tuple(layout.tags[i] for i in group), shapes)
            else:  # optax puts empty nodes and lists in the place of leaves.
                yield from _walk(child, paths[0], in_optimizer=in_optimizer or is_below)


def key_names(keys: Sequence[Any]) -> list[str]:
    return [str(key_name(key)) for key in keys if key is not Key.UNNAMED]


def key_name(key: Any) -> Any:
    if isinstance(key, GetAttrKey):
        return key.name
    return key.idx if isinstance(key, SequenceKey) else getattr(key, "key", key)


def key_path(keys: Sequence[Any]) -> str:
    names = key_names(keys)
    return check_path("/".join(names)) if names else ""


class _TreeInfo(NamedTuple):
    layout: Layout
    picks: Picks  # The pytree leaf behind each buffer.
    numbers: list[tuple[int, str]]  # The Python numbers among those, with their paths.
    settings: list[int]  # The other pytree leaves.
    treedef: Any  # One object for all equal ones, so that it compares quickly.
    objects: list[tuple[int, str]]  # The leaves whose type does not show that they are settings.
    setting_paths: list[str]  # Those of the Python numbers that are no arrays without `numbers`.
    ints: dict[str, int]  # The positions of the ints among them.
    has_odd_keys: bool
    variables: Callable[[list[Any]], Any] | None  # Picks the leaves that are in NNX variables.
    fields: frozenset[str]  # The paths at which a Python float is a setting.
    dtypes: frozenset[Any] | None  # Those of the buffers, where all are arrays already.


@lru_cache(CACHE_SIZE)
def _read_treedef(
    treedef: Any, kinds: tuple[Any, ...], numbers: bool, spelling: str = ""
) -> _TreeInfo:
    """What follows from a tree's structure. `spelling` only tells cache entries apart."""
    if treedef.node_data() is None and isinstance(kinds[0], type) and kinds[0] not in NUMBERS:
        raise ArgumentTypeError(
            f"Expected a pytree of arrays, but got a {kinds[0].__name__}. Pass Params, nested "
            "dicts, or an object that is registered as a JAX pytree."
        )
    paths: list[str] = []
    tags: list[Tags] = []
    found, converted, others = [], [], {}
    setting_paths: list[str] = []
    ints: dict[str, int] = {}
    entries = list(_walk(treedef.unflatten([object() for _ in kinds])))
    for i, entry in enumerate(entries):
        kind, leaf_tags, role = kinds[i], entry.tags, entry.role
        if not entry.paths:
            continue
        is_number = leaf_tags is None and isinstance(kind, type) and kind in NUMBERS
        if is_number and kind not in role.numbers:
            setting_paths += entry.paths
            ints |= dict.fromkeys(entry.paths if kind is int else (), i)
        if leaf_tags is None and not isinstance(kind, type):
            leaf_tags = (kind if isinstance(kind, frozenset) else role.tags_of(kind, *entry.paths),)
        elif leaf_tags is None and kind in (NUMBERS if numbers else role.numbers):
            leaf_tags = (role.tags_of(np.dtype(kind), *entry.paths),)
            converted += [] if numbers else [(i, entry.paths[0])]
        if leaf_tags is not None:
            if entry.in_optimizer or all(map(is_optimizer_state, entry.paths)):
                leaf_tags = tuple(map(as_state, leaf_tags))
            found.append((i, range(len(paths), len(paths) + len(leaf_tags)), entry.shapes))
            paths += entry.paths
            tags += leaf_tags
        elif not is_always_a_setting(kind):
            others[i] = entry.paths[0]
    flax.check_no_refs((path, kinds[i]) for i, path in others.items() if entries[i].role.in_module)
    order = path_order(paths, "Reading a tree by path")
    rank = np.argsort(order).tolist()
    shared = [Shared(tuple(rank[j] for j in members), shapes) for _, members, shapes in found]
    layout = Layout((paths[j] for j in order), (tags[j] for j in order), shared)
    by_first_member = sorted((rank[members[0]], i) for i, members, _ in found)
    picks = Picks([i for _, i in by_first_member], len(kinds))
    rest = sorted(set(range(len(kinds))).difference(i for i, _, _ in found))
    has_odd_keys = any(entry.odd_keys for entry in entries)
    held = [i for i, entry in enumerate(entries) if entry.role.in_variable]
    variables = getter(held) if held else None
    fields = frozenset(p for e in entries if not e.tags and not e.role.numbers for p in e.paths)
    used = frozenset(picks.pick(kinds))
    dtypes = used if all(isinstance(kind, np.dtype) for kind in used) else None
    return _TreeInfo(
        layout=layout,
        picks=picks,
        numbers=converted,
        settings=rest,
        treedef=treedef,
        objects=list(others.items()),
        setting_paths=setting_paths,
        ints=ints,
        has_odd_keys=has_odd_keys,
        variables=variables,
        fields=fields,
        dtypes=dtypes,
    )
