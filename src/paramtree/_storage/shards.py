"""Saving a tree as safetensors shards with an index, as transformers and diffusers read them.

Each save's shards have new names. So the old model is whole until the index is replaced, and the
new one from then on.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from paramtree._base.errors import ArgumentError, FileAccessError, FileFormatError
from paramtree._base.messages import notice, printable, shorten
from paramtree._storage import atomic, places
from paramtree._storage.archive import Entry
from paramtree._storage.formats import huggingface, safetensors
from paramtree._storage.manifest import Contents
from paramtree._storage.places import Place
from paramtree._storage.plan import Plan
from paramtree._storage.processes import by_lead
from paramtree._tree.extras import Extras


def write(
    index: Place,
    plan: Plan,
    metadata: Mapping[str, object],
    limit: float,
    options: safetensors.Options,
) -> None:
    """The first shard also gets `metadata`, and all that the tree holds beside its arrays."""
    groups = _group(plan.entries, limit)
    if not groups:
        raise ArgumentError(
            "save: an index lists tensors, and this tree has none. End the name in .safetensors."
        )
    with ExitStack() as held:
        new: list[str] = []

        def begin() -> str:
            with atomic.unchanged_on_error(index):
                held.enter_context(places.take_turn(index))
                check_no_twin(index)
                _sweep(index, (), ())  # The shards of repeatedly killed saves would fill the disk.
                # At the end, this removes the old shards if the save has succeeded, and the new
                # ones if it has failed. `new` is filled by then.
                held.callback(_sweep, index, _listed_by(index), new)
            return huggingface.new_mark()

        mark = by_lead(begin, together=options.together)
        new += huggingface.shard_names(huggingface.base_name(index.name), mark, len(groups))
        weight_map: dict[str, str] = {}
        for name, entries in zip(new, groups, strict=True):
            shard = Contents(entries, plan.leaves_at(list(entries)), {}, Extras())
            if name == new[0]:
                shard = shard._replace(metadata=metadata, extras=plan.extras)
            safetensors.write(index.parent / name, shard, options, owner=index)
            del shard  # The host is to hold one shard at a time.
            weight_map |= {entry.name: name for entry in entries.values()}
        total = sum(entry.stored_bytes() for entry in plan.entries.values())
        content = {"metadata": {"total_size": total}, "weight_map": weight_map}
        places.replace_file(index, partial(_write_index, content), together=options.together)


def check_no_twin(target: Place) -> None:
    """Raise if a file would stand beside an index of the same model. Readers may take either."""
    if huggingface.is_index(target.name):
        twins = [huggingface.base_name(target.name) + safetensors.SUFFIX]
    else:
        stem, _, _ = target.name.rpartition(".")
        twins = huggingface.index_names(stem)
    places.refresh(target)
    for twin in twins:
        if places.exists(target.parent / twin):
            raise FileAccessError(
                f"Cannot save '{printable(target)}': '{shorten(twin)}' stands beside it, and a "
                "reader may take that in its place. Nothing was saved.\nSave under that name, "
                "remove it, or choose another folder."
            )


def _group(entries: Mapping[str, Entry], limit: float) -> list[dict[str, Entry]]:
    groups: list[dict[str, Entry]] = []
    total = 0
    for path, entry in entries.items():
        size = entry.stored_bytes()
        if not groups or total + size > limit:
            groups.append({})
            total = 0
        groups[-1][path] = entry
        total += size
    return groups


def _write_index(content: Mapping[str, object], new: Path) -> None:
    new.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _listed_by(index: Place) -> set[str]:
    """The names of the shards of `index`. There are none if it is missing or is no index."""
    with suppress(FileNotFoundError, FileFormatError):
        return set(huggingface.weight_map(index, index.read_bytes()).values())
    return set()


def _sweep(index: Place, old: Iterable[str], new: Iterable[str]) -> None:
    """Remove this model's shards that no index in the folder lists. This never raises."""
    folder = index.parent
    base = huggingface.base_name(index.name)
    try:
        names = places.names_in(folder)
        doomed = {name for name in (*old, *new) if huggingface.is_shard(name, base)}
        # A killed save has left these. Without a lock, they may be those of a save that runs.
        if isinstance(folder, Path):
            doomed |= {name for name in names if huggingface.is_shard(name, base, only_ours=True)}
        for name in filter(huggingface.is_index, names):
            doomed -= _listed_by(folder / name)
        for name in doomed.intersection(names):
            (folder / name).unlink()
    except OSError as error:
        notice(
            f"Shards that '{printable(index)}' does not list cannot be removed: "
            f"{shorten(error, 400)}"
        )
