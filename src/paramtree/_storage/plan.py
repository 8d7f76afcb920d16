"""What a save takes of a tree. It is checked whole before any leaf is cut, moved or written."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._base.arrays import HOST_ARRAYS, NUMBERS, Array
from paramtree._base.dtypes import is_numeric
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import scopes
from paramtree._base.tracing import is_concrete
from paramtree._exec.flat import AnyFlat, bare
from paramtree._exec.regroup import regroup
from paramtree._layout.selectors import Where, select_paths, tags_by_path
from paramtree._storage.archive import Entry, entry_of
from paramtree._storage.manifest import Contents
from paramtree._tree.extras import Extras
from paramtree._tree.inventory import Inventory
from paramtree._tree.opaque import is_empty


class Plan(NamedTuple):
    """The entries of a file, and the way to their leaves. A sharded save asks for few at a time.

    Attributes:
        leaves_at: From some paths of `entries` to their leaves.
        buffers: The arrays that those come from.
    """

    entries: Mapping[str, Entry]
    extras: Extras
    leaves_at: Callable[[Sequence[str]], Sequence[Array]]
    buffers: Sequence[Array]

    def named(self, name_of: Callable[[str], str], reserved: str = "") -> "Plan":
        """With the names that a format has for the paths. Raises if two are the same."""
        entries = {path: x._replace(name=name_of(path)) for path, x in self.entries.items()}
        taken = Counter([reserved, *(entry.name for entry in entries.values())])
        rows = [(p, f"would be named {x.name!r}") for p, x in entries.items() if taken[x.name] > 1]
        if rows:
            remedy = "Rename the leaves, or use another sep=."
            raise ArgumentError(listing("save: names collide in the file.", rows, remedy))
        return self._replace(entries=entries)

    def contents(self, metadata: Mapping[str, Any]) -> Contents:
        return Contents(self.entries, self.leaves_at(list(self.entries)), metadata, self.extras)


def plan_of(tree: Inventory, where: "Where | None" = None) -> Plan:
    """All that `where` selects, under its paths. Raises if any of that cannot be saved."""
    extras = tree.extras
    others = filter(None, [*extras.values, *extras.empty, *tree.objects])
    chosen = select_paths(tags_by_path(tree.flat.layout, others), where, "save")
    _check_objects(tree, chosen)
    flat = _checked(tree.flat, chosen)
    layout = flat.layout
    described = layout.describe(flat.buffers)
    entries = {}
    for i, path in enumerate(layout.paths):
        if path in chosen:
            shape, _ = described[i]
            buffer, _, _ = layout.places[i]
            entries[path] = entry_of(path, shape, flat.buffers[buffer], layout.tags[i])

    def leaves_at(paths: Sequence[str]) -> Sequence[Array]:
        part = layout.unpacked().subset(bytes(map(set(paths).__contains__, layout.paths)))
        leaves = regroup(part, flat.source)
        return [leaves[part.index[path]] for path in paths]

    if where is not None:
        extras = extras.only(scopes(chosen).union(chosen, [""]))
    return Plan(entries, extras, leaves_at, flat.buffers)


def _checked(flat: AnyFlat, chosen: Container[str]) -> AnyFlat:
    """The buffers that hold a chosen leaf, each as an array."""
    layout = flat.layout
    is_used = [any(layout.paths[i] in chosen for i in group) for group in layout.groups]
    buffers = list(compress(flat.buffers, is_used))
    named = zip(compress(layout.buffer_names, is_used), buffers, strict=True)
    if rows := [(name, why) for name, x in named if (why := _unfit(x))]:
        remedy = "Save plain arrays of numbers, outside jit and before a call donates them."
        raise ArgumentTypeError(listing("save: these leaves cannot be saved.", rows, remedy))
    part = layout.subset(bytes(is_used[buffer] for buffer, _, _ in layout.places))
    return bare(part, tuple(x if isinstance(x, jax.Array) else np.asarray(x) for x in buffers))


def _check_objects(inventory: Inventory, chosen: Container[str]) -> None:
    inventory.check_functions()
    rows = [
        (path, f"is a {shorten(type(x).__name__)}")
        for path, x in inventory.objects.items()
        if path in chosen and not is_empty(x)
    ]
    if rows:
        headline = (
            "save: these objects are no pytrees, and their data would be lost. Nothing was saved."
        )
        remedy = (
            "Use dicts, lists, NamedTuples and dataclasses of arrays, numbers and strings: "
            "vars(config), list(queue), str(path), nnx.with_vars(model, ref=False, hijax=False)."
            "\nLeave out of the tree what the program makes anew, such as a Linen module or an "
            "optimizer.\nA NumPy generator can travel as metadata={'rng': rng.bit_generator.state}."
        )
        raise ArgumentTypeError(listing(headline, rows, remedy))


def _unfit(leaf: Any) -> str:
    if isinstance(leaf, np.ma.MaskedArray):
        return "is a masked array: save its .data and its .mask"
    if isinstance(leaf, np.ndarray) and not type(leaf).__module__.startswith(("numpy", "jax.")):
        return f"is a {shorten(type(leaf).__name__)}: save np.asarray of it, and its attributes"
    if type(leaf) is int and np.asarray(leaf).dtype == object:
        return "has over 64 bits: save hex() of it"
    if isinstance(leaf, (*NUMBERS, *HOST_ARRAYS)):
        return "" if is_numeric(dtype := np.asarray(leaf).dtype) else f"holds {dtype} data"
    if not is_concrete(leaf):
        return "is a tracer" if isinstance(leaf, jax.Array) else f"is a {type(leaf).__name__}"
    return "was deleted" if leaf.is_deleted() else ""
