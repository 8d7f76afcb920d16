"""What a save takes of a tree. It is checked whole before any leaf is cut, moved or written."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from paramtree._base.arrays import HOST_ARRAYS, NUMBERS, AnyArray, Array
from paramtree._base.dtypes import is_numeric
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing, shorten
from paramtree._base.paths import scopes
from paramtree._base.tracing import is_concrete
from paramtree._exec.flat import AnyFlat, bare
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Cover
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
    leaves_at: Callable[[Sequence[str]], Sequence[AnyArray]]
    buffers: Sequence[AnyArray]

    def named(self, name_of: Callable[[str], str]) -> "Plan":
        """With the names that a format has for the paths."""
        entries = {path: x._replace(name=name_of(path)) for path, x in self.entries.items()}
        return self._replace(entries=entries)

    def check_names(self, reserved: str = "") -> None:
        """Raise if two entries have the same name, or one has the `reserved` name."""
        names = [reserved, *[entry.name for entry in self.entries.values()]]
        if len(set(names)) == len(names):
            return
        uses = Counter(names)
        rows = [
            (path, f"would be named {entry.name!r}")
            for path, entry in self.entries.items()
            if uses[entry.name] > 1
        ]
        remedy = "Rename the leaves, or use another sep=."
        raise ArgumentError(listing("save: names collide in the file.", rows, remedy))

    def contents(self, metadata: Mapping[str, object]) -> Contents:
        return Contents(self.entries, self.leaves_at(list(self.entries)), metadata, self.extras)


def plan_of(tree: Inventory, where: "Where | None" = None) -> Plan:
    """All that `where` selects, under its paths. Raises if any of that cannot be saved."""
    extras = tree.extras
    no_arrays = [path for path in (*extras.values, *extras.empty, *tree.objects) if path]
    chosen = select_paths(tags_by_path(tree.flat.layout, no_arrays), where, "save")
    _check_objects(tree, chosen)
    flat = _checked(_holding(tree.flat, chosen))
    layout = flat.layout
    rows = zip(layout.paths, flat.describe(), layout.places, layout.tags, strict=True)
    entries = {
        path: entry_of(path, kind, flat.buffers[place.buffer], tags)
        for path, kind, place, tags in rows
        if path in chosen
    }
    if where is not None:
        extras = extras.only(scopes(chosen).union(chosen, [""]))
    return Plan(entries, extras, partial(_leaves_at, flat), flat.buffers)


def _leaves_at(flat: AnyFlat, paths: Sequence[str]) -> list[Array]:
    layout = flat.layout
    leaves = flat.buffers
    if layout.shared:  # Only the leaves that are asked for are cut out of the packed buffers.
        wanted = set(paths)
        layout = layout.unpacked().subset(bytes(path in wanted for path in layout.paths))
        leaves = regroup(layout, flat.source)
    return [leaves[layout.index[path]] for path in paths]


def _holding(flat: AnyFlat, chosen: set[str]) -> AnyFlat:
    """The buffers of `flat` that hold a chosen leaf."""
    layout = flat.layout
    if chosen.issuperset(layout.paths):
        return flat
    cover = Cover(layout, bytes(path in chosen for path in layout.paths))
    return bare(cover.layout, cover.pick(flat.buffers))


def _checked(flat: AnyFlat) -> AnyFlat:
    """`flat` with each buffer as an array. Raises if one cannot be saved."""
    problems = list(map(_why_unfit, flat.buffers))
    if any(problems):
        named = zip(flat.layout.buffer_names, problems, strict=True)
        rows = [(name, problem) for name, problem in named if problem]
        remedy = "Save plain arrays of numbers, outside jit and before a call donates them."
        raise ArgumentTypeError(listing("save: these leaves cannot be saved.", rows, remedy))
    arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in flat.buffers]
    return bare(flat.layout, arrays)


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


def _why_unfit(leaf: object) -> str:
    """Why `leaf` cannot be saved, or an empty string."""
    if is_concrete(leaf):
        return "was deleted" if leaf.is_deleted() else ""
    if isinstance(leaf, np.ma.MaskedArray):
        return "is a masked array: save its .data and its .mask"
    if isinstance(leaf, np.ndarray) and not type(leaf).__module__.startswith(("numpy", "jax.")):
        return f"is a {shorten(type(leaf).__name__)}: save np.asarray of it, and its attributes"
    if type(leaf) is int and np.asarray(leaf).dtype == object:
        return "has over 64 bits: save hex() of it"
    if isinstance(leaf, (*NUMBERS, *HOST_ARRAYS)):
        dtype = np.asarray(leaf).dtype
        return "" if is_numeric(dtype) else f"holds {dtype} data"
    if isinstance(leaf, jax.Array):
        return "is a tracer"
    return f"is a {type(leaf).__name__}"
