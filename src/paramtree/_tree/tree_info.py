"""All that follows from a pytree's structure and the kinds of its leaves. It is worked out once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, PyTreeDef, SequenceKey

from paramtree._base.arrays import NUMBERS, PyTree, Shape
from paramtree._base.dtypes import DType
from paramtree._base.errors import ArgumentTypeError
from paramtree._base.paths import join, path_order
from paramtree._layout.layout import CACHE_SIZE, Layout, Shared
from paramtree._layout.picks import Picks, getter
from paramtree._layout.tags import Tags, as_state, is_optimizer_state
from paramtree._tree import flax
from paramtree._tree.keys import ROOT, Keys, key_path
from paramtree._tree.node import Key, Node, is_node
from paramtree._tree.opaque import is_always_a_setting
from paramtree._tree.roles import FIELD, PLAIN, Role, role_within

# All that a layout needs to know of a leaf: an array's dtype, a `Spec`'s tags, or any other's type.
LeafKind = DType | Tags | type


@dataclass(slots=True, eq=False)
class TreeInfo:
    """How to read any tree of one structure. A position is that of a pytree leaf.

    Attributes:
        layout: The paths of its arrays.
        treedef: One object for all equal ones, so that it compares quickly.
        picks: Takes the buffers of `layout` from the leaves.
        dtypes: Those of the buffers, if all of them are arrays already.
        numbers: By position, the paths of the Python numbers that are to become arrays.
        settings: The positions of the leaves that are no buffers.
        objects: By position, the paths of the settings whose type does not show that they are.
        number_settings: By path, the positions of the Python numbers that are settings by default.
        ints: By path, the positions of the ints among those.
        fields: The paths at which a Python float would be a setting.
        variables: Takes the leaves that stand in NNX variables, if there are any.
        has_odd_keys: Whether a dict in it has a key that is no string.
        has_hidden: Whether a leaf has no path.
    """

    layout: Layout
    treedef: PyTreeDef
    picks: Picks
    dtypes: frozenset[DType] | None
    numbers: dict[int, str]
    settings: list[int]
    objects: dict[int, str]
    number_settings: dict[str, int]
    ints: dict[str, int]
    fields: frozenset[str]
    variables: Callable[[Sequence[object]], Sequence[object]] | None
    has_odd_keys: bool
    has_hidden: bool


class _Leaf(NamedTuple):
    """One pytree leaf: a parameter, a buffer of several, or something else."""

    paths: tuple[str, ...]  # It has no path if it is hidden.
    tags: tuple[Tags, ...] | None  # Known where the leaf stands in `Params` or `Packed`.
    shapes: tuple[Shape, ...]  # Those of the parameters in a buffer of several.
    role: Role
    has_odd_keys: bool
    in_optimizer: bool


@dataclass
class _Buffers:
    """The leaves that are buffers, in the order of the pytree."""

    positions: list[int] = field(default_factory=list)
    members: list[range] = field(default_factory=list)  # Each one's share of `paths` and `tags`.
    shapes: list[tuple[Shape, ...]] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    tags: list[Tags] = field(default_factory=list)

    def add(self, position: int, leaf: _Leaf, tags: Sequence[Tags]) -> None:
        if leaf.in_optimizer or all(map(is_optimizer_state, leaf.paths)):
            tags = list(map(as_state, tags))
        self.positions.append(position)
        self.members.append(range(len(self.paths), len(self.paths) + len(tags)))
        self.shapes.append(leaf.shapes)
        self.paths += leaf.paths
        self.tags += tags

    def in_path_order(self) -> tuple[Layout, list[int]]:
        """Their layout, and the position of each of its buffers."""
        order = path_order(self.paths, "Reading a tree by path")
        rank = np.argsort(order).tolist()
        groups = [tuple(rank[i] for i in members) for members in self.members]
        layout = Layout(
            (self.paths[i] for i in order),
            (self.tags[i] for i in order),
            map(Shared, groups, self.shapes),
        )
        return layout, [i for _, i in sorted(zip(groups, self.positions, strict=True))]


@lru_cache(CACHE_SIZE)
def read_treedef(
    treedef: PyTreeDef, kinds: tuple[LeafKind, ...], numbers: bool, spelling: str = ""
) -> TreeInfo:
    """Work out the `TreeInfo`.

    Args:
        treedef: The tree's structure.
        kinds: Those of its leaves.
        numbers: As for `flatten`.
        spelling: It only tells cache entries apart.
    """
    if treedef.node_data() is None and isinstance(kinds[0], type) and kinds[0] not in NUMBERS:
        raise ArgumentTypeError(
            f"Expected a pytree of arrays, but got a {kinds[0].__name__}. Pass Params, nested "
            "dicts, or an object that is registered as a JAX pytree."
        )
    leaves = list(_walk(treedef.unflatten([object() for _ in kinds])))
    buffers = _Buffers()
    to_convert = {}
    objects = {}
    number_settings = {}
    ints = {}
    in_modules = []  # The path and the type of each object in a module.
    for i, (leaf, kind) in enumerate(zip(leaves, kinds, strict=True)):
        if not leaf.paths:
            continue
        path = leaf.paths[0]
        if leaf.tags is not None:
            buffers.add(i, leaf, leaf.tags)
        elif isinstance(kind, frozenset):
            buffers.add(i, leaf, [kind])
        elif not isinstance(kind, type):
            buffers.add(i, leaf, [leaf.role.tags_of(kind, path)])
        elif kind in NUMBERS:
            is_setting = kind not in leaf.role.numbers
            if is_setting:
                number_settings[path] = i
            if is_setting and kind is int:
                ints[path] = i
            if numbers or not is_setting:
                buffers.add(i, leaf, [leaf.role.tags_of(np.dtype(kind), path)])
            if not numbers and not is_setting:
                to_convert[i] = path
        elif not is_always_a_setting(kind):
            objects[i] = path
            if leaf.role.in_module:
                in_modules.append((path, kind))
    flax.check_no_refs(in_modules)

    layout, positions = buffers.in_path_order()
    used = {kinds[i] for i in positions}
    dtypes = frozenset(kind for kind in used if isinstance(kind, np.dtype))
    in_variables = [i for i, leaf in enumerate(leaves) if leaf.role.in_variable]
    in_fields = (leaf for leaf in leaves if not leaf.tags and not leaf.role.numbers)
    return TreeInfo(
        layout=layout,
        treedef=treedef,
        picks=Picks(positions, len(kinds)),
        dtypes=dtypes if len(dtypes) == len(used) else None,
        numbers=to_convert,
        settings=sorted(set(range(len(kinds))).difference(positions)),
        objects=objects,
        number_settings=number_settings,
        ints=ints,
        fields=frozenset(path for leaf in in_fields for path in leaf.paths),
        variables=getter(in_variables) if in_variables else None,
        has_odd_keys=any(leaf.has_odd_keys for leaf in leaves),
        has_hidden=not all(leaf.paths for leaf in leaves),
    )


def _walk(tree: PyTree, prefix: str = "", *, in_optimizer: bool = False) -> Iterator[_Leaf]:
    """Describe each leaf of `tree`, whose leaves are distinct placeholders."""
    roles_by_depth = [PLAIN]  # For each node on the way down, the role of what stands in it.
    roles: dict[int, Role] = {}  # By the `id` of each node and leaf.
    optimizers: set[Keys] = set()  # The keys of each optimizer's state.

    def visit(keys: Keys, x: object) -> bool:
        if _is_optax_state(x):
            optimizers.add(keys)
        outer = roles[id(x)] = roles_by_depth[len(keys)]
        if type(x) is not object:
            roles_by_depth[len(keys) + 1 :] = [role_within(x, outer)]
        return is_node(x)

    for keys, x in jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True):
        path = join(prefix, key_path(keys))
        is_odd = any(isinstance(key, DictKey) and type(key.key) is not str for key in keys)
        is_below = bool(optimizers) and any(keys[:n] in optimizers for n in range(len(keys)))
        is_state = in_optimizer or is_below
        if not isinstance(x, Node):
            role = roles[id(x)]
            if role is PLAIN and keys and not isinstance(keys[-1], (DictKey, SequenceKey)):
                role = FIELD
            is_hidden = any(key is Key.HIDDEN for key in keys)
            yield _Leaf(() if is_hidden else (path or ROOT,), None, (), role, is_odd, is_state)
            continue
        layout = x._layout
        for group, child in zip(layout.groups, x._buffers, strict=True):
            paths = tuple(join(path, layout.paths[i]) for i in group)
            if jax.tree_util.all_leaves([child]):
                tags = tuple(layout.tags[i] for i in group)
                shapes = tuple(layout.packed_shapes.get(i, ()) for i in group)
                yield _Leaf(paths, tags, shapes, FIELD, is_odd, is_state)
            else:  # optax puts empty nodes and lists in the place of leaves.
                yield from _walk(child, paths[0], in_optimizer=is_state)


def _is_optax_state(node: object) -> bool:
    """The states of optax and our own are NamedTuples that say so by their name."""
    kind = type(node)
    is_known = kind.__module__.startswith(("optax.", "paramtree"))
    return is_known and issubclass(kind, tuple) and kind.__name__.endswith("State")
