"""`via=`: a file seen through a `Conversion`, and the tensors that one makes of a tree."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from paramtree._base.arrays import Array, Shape, to_host
from paramtree._base.dtypes import is_key
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing, shorten, suggest
from paramtree._base.paths import check_path
from paramtree._layout.pairing import TypesByPath, takes_any_integers, types_by_path
from paramtree._layout.selectors import Where, select_paths, tags_by_path
from paramtree._layout.tags import RNG, TRAINABLE, Tags, default_tags
from paramtree._storage import transfer
from paramtree._storage.archive import Archive, Entry, dots_to_path
from paramtree._storage.conversion import Conversion, check_conversion
from paramtree._storage.fitting import Fit, as_arrays, check_scales, load_headline, report_skipped
from paramtree._storage.links import Link, link_leaves
from paramtree._storage.plan import Plan, plan_of
from paramtree._tree.extras import Extras
from paramtree._tree.inventory import Inventory, Restored

# What may be wrong, with its remedy.
_NO_RULE = (
    "Leaves without a rule:",
    "Add one. For what is not in the file, give load the rule None, and give save where=.",
)
_HIDDEN = (
    "Leaves whose own rule an earlier one hides:",
    "Each leaf takes its first match. Put the rules without captures first.",
)
_LOST = (
    "Trainable leaves whose rule is None, and whose values would be lost:",
    "Give them a rule with a name. To do without them, pass where=~pt.match([...]).",
)
_PART = "Leaves that where= leaves out of a fused tensor:", "Select all of its leaves, or none."
_UNFIT_RULE = "Leaves that their rule does not fit:", ""
_MISSING = "Leaves whose tensors the file lacks:", "Check the names, and the number of layers."
_UNUSED = (
    "Tensors that no leaf takes:",
    "If they are no weights of this model, give the Conversion ignore=.",
)
_UNFIT = (
    "Tensors of another shape or kind of dtype:",
    "Check the model's sizes. A pattern moves axes: (name, 'o i -> i o').",
)


def _types(tree: Inventory) -> TypesByPath:
    return types_by_path(tree.flat.layout, as_arrays(tree.flat.buffers))


def _weights(tree: Inventory, types: TypesByPath, via: Conversion) -> TypesByPath:
    """Of `types`, the leaves that need a rule, and any other that a rule names in full."""
    layout, weights = tree.flat.layout, {}
    for path, kind in types.items():
        is_random = RNG in layout.tags[layout.index[path]] or is_key(kind[1])
        if path in via._named or not (is_random or path in tree.settings):
            weights[path] = kind
    return weights


def _check(headline: str, sections: Mapping[tuple[str, str], Sequence[Row]]) -> None:
    parts = [listing(title, rows, remedy) for (title, remedy), rows in sections.items() if rows]
    if parts:
        raise StructureError("\n".join([headline, *parts]))


def _unfit_rules(links: Sequence[Link]) -> list[Row]:
    return [(x.paths[0], f"the rule for {x.rule.label} {x.problem}") for x in links if x.problem]


def converted_plan(via: Conversion, tree: Inventory, where: "Where | None") -> Plan:
    """What `save` writes for the leaves that `where` selects, by the names of the file."""
    check_conversion(via, "save")
    leaves = plan_of(tree, where)
    links = _links_to_save(via, tree, leaves.entries)
    entries: dict[str, Entry] = {}
    sources: dict[str, tuple[Link, Shape]] = {}
    for link in links:
        dtype = leaves.entries[link.paths[0]].dtype
        for index, name in link.names.items():
            path = check_path(name if "/" in name else dots_to_path(name))
            entries[path] = Entry(name, link.shape, dtype, default_tags(dtype, path))
            sources[path] = link, index

    def tensors_at(paths: Sequence[str]) -> list[Array]:
        tensors = []
        for link, group in groupby(map(sources.__getitem__, paths), lambda source: source[0]):
            arrays = list(map(transfer.gather, leaves.leaves_at(link.paths)))
            for _, index in group:
                parts = [transfer.Transfer(x, index) for x in arrays]
                tensor = link.to_file([part.result() for part in parts])
                tensors.append(np.asarray(tensor, order="C"))
        return tensors

    return Plan(entries, Extras(is_whole=True), tensors_at, leaves.buffers)


def _links_to_save(via: Conversion, tree: Inventory, chosen: Mapping[str, Entry]) -> list[Link]:
    linked = link_leaves(via, _weights(tree, _types(tree), via))
    links = [link for link in linked.links if any(path in chosen for path in link.paths)]
    headline = "save: the Conversion does not fit the tree, and nothing was saved."
    sections: dict[tuple[str, str], Sequence[Row]] = {
        _HIDDEN: linked.hidden,
        _NO_RULE: [path for path in linked.unruled if path in chosen],
        _UNFIT_RULE: _unfit_rules(links),
        _PART: [path for link in links for path in link.paths if path not in chosen],
    }
    _check(headline, sections)
    if not links:
        raise StructureError(f"{headline} It leaves out every leaf: check its rules of None.")
    lost = [path for path in linked.left_out if path in chosen and TRAINABLE in chosen[path].tags]
    _check(headline, {_LOST: lost})
    return links


def fit_via(
    archive: Archive, like: Inventory, via: Conversion, where: "Where | None", strict: bool
) -> tuple[Archive, Fit]:
    """The file as if it had the leaves of `like`. Raises for all that does not fit, at once."""
    types, chosen = _types(like), select_paths(tags_by_path(like.flat.layout, ()), where, "load")
    links, _, unruled, hidden = link_leaves(via, _weights(like, types, via))
    stored, unused = _find_tensors(archive, via, links)
    links = [link for link in links if not chosen.isdisjoint(link.paths)]
    unruled = [path for path in unruled if path in chosen]
    fitting = [link for link in links if not link.problem]
    whole = [link for link in fitting if all(stored[link])]
    lenient = not strict and bool(whole)  # Even so, a stack is never filled in part.
    lacking = [x for x in fitting if not all(stored[x]) and (not lenient or any(stored[x]))]
    unfit = (_unfit_tensor(archive, x, stored[x], types) for x in fitting)
    sections: dict[tuple[str, str], Sequence[Row]] = {
        _HIDDEN: hidden,
        _NO_RULE: [] if lenient else unruled,
        _UNFIT_RULE: _unfit_rules(links),
        _MISSING: [(x.paths[0], partial(_lacks, x, stored[x], unused)) for x in lacking],
        _UNUSED: [] if lenient else unused,
        _UNFIT: list(filter(None, unfit)),
    }
    _check(f"{load_headline(archive)}: the Conversion does not fit like and the file.", sections)
    check_scales(archive, {path: types[x.paths[0]][1] for x in whole for path in stored[x]})

    homes = {path: link for link in whole for path in link.paths if path in chosen}
    entries = [(path, Entry(path, *types[path], Tags())) for path in homes]
    kept = unruled + [p for link in fitting for p in link.paths if p in chosen and p not in homes]
    converted = Archive(archive.file, entries, partial(_read, archive, homes, stored, types))
    selected = {path: kind for path, kind in types.items() if path in chosen}
    return converted, Fit(selected, Restored(), report_skipped(archive, kept, unused))


def _find_tensors(
    archive: Archive, via: Conversion, links: Sequence[Link]
) -> tuple[dict[Link, list[str]], list[str]]:
    """The paths of each link's tensors, with no text for a missing one, and the unused names."""
    # A dot in a name is a slash in a path, but only some formats have made it one.
    by_name = {dots_to_path(path): path for path in archive.entries}
    stored = {x: [by_name.get(dots_to_path(n), "") for n in x.names.values()] for x in links}
    ignored = select_paths(dict.fromkeys(by_name, Tags()), via._ignore, "load", optional=True)
    taken = {by_name[name] for name in ignored}.union(*stored.values())
    return stored, [_name(archive, path) for path in archive.entries if path not in taken]


def _name(archive: Archive, path: str) -> str:
    """As the table would have it. Under `scope=`, that is the end of the file's own name."""
    name = archive.entries[path].name[-len(path) :]
    return name if dots_to_path(name) == dots_to_path(path) else path


def _lacks(link: Link, stored: Sequence[str], unused: Sequence[str]) -> str:
    first, *more = (n for n, path in zip(link.names.values(), stored, strict=True) if not path)
    # Where it has other layers of the stack, the name is right.
    hint = "" if any(stored) else suggest(first, unused)
    return f"needs '{shorten(first)}'" + (f" and {len(more):,} more" if more else "") + hint


def _unfit_tensor(
    archive: Archive, link: Link, stored: Sequence[str], types: TypesByPath
) -> Row | None:
    """The first tensor of `link` that its leaves cannot take."""
    needed = link.shape, types[link.paths[0]][1]
    for path in filter(None, stored):
        entry = archive.entries[path]
        if entry.problem:
            return _name(archive, path), entry.problem
        if not takes_any_integers(needed, found := (entry.shape, entry.dtype)):
            n = 0 if needed[0] != found[0] else 1
            remark = f"is {found[n]}, '{shorten(link.paths[0])}' needs {needed[n]}"
            return _name(archive, path), remark
    return None


def _read(
    archive: Archive,
    homes: Mapping[str, Link],
    stored: Mapping[Link, Sequence[str]],
    types: TypesByPath,
    wanted: Mapping[str, Any],
) -> Iterator[Array]:
    links = dict.fromkeys(homes[path] for path in wanted)
    tensors = archive.read({path: None for link in links for path in stored[link]})
    ready: dict[str, Array] = {}  # The other leaves of a fused tensor wait here for their turn.
    for path in wanted:
        if path not in ready:
            ready |= _assemble(homes[path], tensors, types, wanted)
        yield ready.pop(path)


def _assemble(
    link: Link, tensors: Iterator[Array], types: TypesByPath, wanted: Container[str]
) -> dict[str, Array]:
    leaves = {path: np.empty(*types[path]) for path in link.paths if path in wanted}
    for index, name in link.names.items():
        for path, part in zip(link.paths, link.from_file(next(tensors)), strict=True):
            if path in leaves and index:
                leaves[path][index] = to_host(name, part, types[path][1], copy=False)
            elif path in leaves:
                leaves[path] = to_host(name, part, types[path][1], copy=False)
    return leaves
