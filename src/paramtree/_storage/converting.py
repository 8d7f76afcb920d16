"""`via=`: a file seen through a `Conversion`, and the tensors that one makes of a tree."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from paramtree._base.arrays import AnyArray, ArrayType, HostArray, Shape, in_batches, to_host
from paramtree._base.dtypes import is_key
from paramtree._base.errors import StructureError
from paramtree._base.messages import Row, listing, shorten, suggest
from paramtree._base.paths import check_path
from paramtree._layout.pairing import TypesByPath, takes_any_integers, types_by_path
from paramtree._layout.selectors import Where, select_paths, tags_by_path
from paramtree._layout.tags import RNG, TRAINABLE, Tags, default_tags
from paramtree._storage import transfer
from paramtree._storage.archive import Archive, Entry, Wanted, dots_to_path
from paramtree._storage.conversion import Conversion, check_conversion
from paramtree._storage.fitting import Fit, as_arrays, check_scales, load_headline, report_skipped
from paramtree._storage.links import Link, Tensor, link_leaves
from paramtree._storage.plan import Plan, plan_of
from paramtree._tree.extras import Extras
from paramtree._tree.inventory import Inventory, Restored

# The leaves of a packed tree are cut out in batches of this size. One by one, that would take
# quadratic time, and all at once it would take a second copy of the tree.
_BATCH_BYTES = 2**25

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
    layout = tree.flat.layout
    weights = {}
    for path, kind in types.items():
        is_random = RNG in layout.tags[layout.index[path]] or is_key(kind.dtype)
        needs_rule = not is_random and path not in tree.settings
        if needs_rule or path in via._named:
            weights[path] = kind
    return weights


def _check(headline: str, sections: Mapping[tuple[str, str], Sequence[Row]]) -> None:
    """Raise if there are any rows. The key of a section is its title and its remedy."""
    parts = [listing(title, rows, remedy) for (title, remedy), rows in sections.items() if rows]
    if parts:
        raise StructureError("\n".join([headline, *parts]))


def _unfit_rules(links: Sequence[Link]) -> list[Row]:
    return [(x.path, f"the rule for {x.rule.label} {x.problem}") for x in links if x.problem]


def converted_plan(via: Conversion, tree: Inventory, where: "Where | None") -> Plan:
    """What `save` writes for the leaves that `where` selects, by the names of the file."""
    check_conversion(via, "save")
    ours = plan_of(tree, where)
    entries: dict[str, Entry] = {}
    tensors: dict[str, Tensor] = {}
    for link in _links_to_save(via, tree, ours.entries):
        dtype = ours.entries[link.path].dtype
        for index, name in link.names.items():
            path = check_path(name if "/" in name else dots_to_path(name))
            entries[path] = Entry(name, link.shape, dtype, default_tags(dtype, path))
            tensors[path] = Tensor(link, index)

    def tensors_at(paths: Sequence[str]) -> list[HostArray]:
        return _make_tensors(ours, [tensors[path] for path in paths])

    return Plan(entries, Extras(is_whole=True), tensors_at, ours.buffers)


def _make_tensors(ours: Plan, tensors: Sequence[Tensor]) -> list[HostArray]:
    indexes = defaultdict[Link, list[Shape]](list)
    for tensor in tensors:
        indexes[tensor.link].append(tensor.at)

    def leaf_bytes(link: Link) -> int:
        return sum(ours.entries[path].stored_bytes() for path in link.paths)

    made = {}
    for links in in_batches(indexes, leaf_bytes, _BATCH_BYTES):
        paths = [path for link in links for path in link.paths]
        leaves = dict(zip(paths, ours.leaves_at(paths), strict=True))
        for link in links:
            arrays = [transfer.gather(leaves.pop(path)) for path in link.paths]
            for index in indexes[link]:
                parts = [transfer.Transfer(x, index) for x in arrays]
                joined = link.to_file([part.result() for part in parts])
                made[Tensor(link, index)] = np.asarray(joined, order="C")
    return [made[tensor] for tensor in tensors]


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
    types = _types(like)
    chosen = select_paths(tags_by_path(like.flat.layout, ()), where, "load")
    linked = link_leaves(via, _weights(like, types, via))
    stored, unused = _find_tensors(archive, via, linked.links)
    links = [link for link in linked.links if not chosen.isdisjoint(link.paths)]
    unruled = [path for path in linked.unruled if path in chosen]
    fitting = [link for link in links if not link.problem]
    whole = [link for link in fitting if all(stored[link])]
    lacking = [link for link in fitting if not all(stored[link])]
    is_lenient = not strict and bool(whole)
    if is_lenient:
        # A leaf may lack all of its tensors, but a stack is never filled in part.
        lacking = [link for link in lacking if any(stored[link])]
    unfit = [_unfit_tensor(archive, link, stored[link], types) for link in fitting]
    sections: dict[tuple[str, str], Sequence[Row]] = {
        _HIDDEN: linked.hidden,
        _NO_RULE: [] if is_lenient else unruled,
        _UNFIT_RULE: _unfit_rules(links),
        _MISSING: [(link.path, partial(_lacks, link, stored[link], unused)) for link in lacking],
        _UNUSED: [] if is_lenient else unused,
        _UNFIT: [row for row in unfit if row is not None],
    }
    _check(f"{load_headline(archive)}: the Conversion does not fit like and the file.", sections)
    check_scales(archive, {path: types[link.path].dtype for link in whole for path in stored[link]})

    link_of = {path: link for link in whole for path in link.paths if path in chosen}
    entries = [
        (path, Entry(path, types[path].shape, types[path].dtype, Tags())) for path in link_of
    ]
    converted = Archive(archive.file, entries, partial(_read, archive, link_of, stored, types))
    ruled = [path for link in fitting for path in link.paths if path in chosen]
    kept = unruled + [path for path in ruled if path not in link_of]
    selected = {path: kind for path, kind in types.items() if path in chosen}
    return converted, Fit(selected, Restored(), report_skipped(archive, kept, unused))


def _find_tensors(
    archive: Archive, via: Conversion, links: Sequence[Link]
) -> tuple[dict[Link, list[str]], list[str]]:
    """The paths of each link's tensors, with `""` for a missing one, and the unused names."""
    # Only some formats turn the dots of a name into slashes, so this does it for all.
    by_name = {dots_to_path(path): path for path in archive.entries}
    stored = {
        link: [by_name.get(dots_to_path(name), "") for name in link.names.values()]
        for link in links
    }
    ignored = select_paths(dict.fromkeys(by_name, Tags()), via._ignore, "load", optional=True)
    taken = {by_name[name] for name in ignored}.union(*stored.values())
    return stored, [_name(archive, path) for path in archive.entries if path not in taken]


def _name(archive: Archive, path: str) -> str:
    """The name that a rule would give for `path`. Under `scope=`, it lacks the scope."""
    name = archive.entries[path].name[-len(path) :]
    return name if dots_to_path(name) == dots_to_path(path) else path


def _lacks(link: Link, stored: Sequence[str], unused: Sequence[str]) -> str:
    names = link.names.values()
    first, *more = (name for name, path in zip(names, stored, strict=True) if not path)
    remark = f"needs '{shorten(first)}'"
    if more:
        remark += f" and {len(more):,} more"
    if not any(stored):  # If the file has other layers of the stack, the name is not misspelt.
        remark += suggest(first, unused)
    return remark


def _unfit_tensor(
    archive: Archive, link: Link, stored: Sequence[str], types: TypesByPath
) -> Row | None:
    """The first tensor of `link` that its leaves cannot take."""
    needed = ArrayType(link.shape, types[link.path].dtype)
    for path in filter(None, stored):
        entry = archive.entries[path]
        if entry.problem:
            remark = entry.problem
        elif entry.shape != needed.shape:
            remark = f"is {entry.shape}, '{shorten(link.path)}' needs {needed.shape}"
        elif not takes_any_integers(needed, ArrayType(entry.shape, entry.dtype)):
            remark = f"is {entry.dtype}, '{shorten(link.path)}' needs {needed.dtype}"
        else:
            continue
        return _name(archive, path), remark
    return None


def _read(
    archive: Archive,
    link_of: Mapping[str, Link],
    stored: Mapping[Link, Sequence[str]],
    types: TypesByPath,
    wanted: Wanted,
) -> Iterator[HostArray]:
    links = dict.fromkeys(link_of[path] for path in wanted)
    tensors = archive.read({path: None for link in links for path in stored[link]})
    ready: dict[str, HostArray] = {}  # The other leaves of a fused tensor wait here for their turn.
    for path in wanted:
        if path not in ready:
            ready |= _assemble(link_of[path], tensors, types, wanted)
        yield ready.pop(path)


def _assemble(
    link: Link, tensors: Iterator[AnyArray], types: TypesByPath, wanted: Container[str]
) -> dict[str, HostArray]:
    """The wanted leaves of `link`. Its tensors are the next ones of `tensors`."""
    leaves = {
        path: np.empty(types[path].shape, types[path].dtype)
        for path in link.paths
        if path in wanted
    }
    for index, name in link.names.items():
        for path, part in zip(link.paths, link.from_file(np.asarray(next(tensors))), strict=True):
            if path not in leaves:
                continue
            if index:
                leaves[path][index] = to_host(name, part, types[path].dtype, copy=False)
            else:  # The tensor is the whole leaf, which then needs no copy.
                leaves[path] = to_host(name, part, types[path].dtype, copy=False)
    return leaves
