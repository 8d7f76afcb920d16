"""The folders that Orbax puts around a checkpoint: a run of steps, and a step of items."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import jax

from paramtree._base.messages import notice, printable, some
from paramtree._storage import atomic
from paramtree._storage.archive import Archive, Part, join_archives
from paramtree._storage.formats.orbax_read import STEP_METADATA, is_checkpoint, read, step_metadata
from paramtree._storage.places import Place
from paramtree._storage.refusals import refusal
from paramtree._tree.extras import Extras, Plain

_COMMIT = "commit_success.txt"
# Other handlers write a tree too, as that of a partial save does. Their items show it.
_TREE_HANDLER = re.compile(r"\.(PyTree|Standard)(Checkpoint)?Handler$")
# Flax's steps may be floats.
_STEP = re.compile(r"(?P<prefix>.*_)?(?P<step>[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")
_JSON_HANDLER = re.compile(r"\.Json(Checkpoint)?Handler$")


def newest_step(folder: Path, names: Sequence[str]) -> Path | None:
    """The last step of a `CheckpointManager` or of Flax's `save_checkpoint` that was committed."""
    runs: dict[str, dict[float, Path]] = {}
    for name in map(atomic.target_name, names):
        if found := _STEP.fullmatch(name):
            steps = runs.setdefault(found["prefix"] or "", {})
            steps[float(found["step"])] = atomic.current_path(folder / name)
    last = [
        _newest_committed(folder, [steps[n] for n in sorted(steps, reverse=True)])
        for prefix, steps in runs.items()
        if prefix == "checkpoint_" or any(map(is_step, steps.values()))
    ]
    if len(last) > 1:
        raise refusal(folder, f"it holds several runs: {some([s.name for s in last])}. Name one.")
    return last[0] if last else None


def _newest_committed(folder: Path, steps: Sequence[Path]) -> Path:
    # Orbax's older versions rename a finished step, and write no such file into any.
    has_commits = any((step / _COMMIT).exists() for step in steps)
    for step in steps:
        if step.is_file() or (step / _COMMIT).exists():
            return step
        if not has_commits and not _is_open(step):
            return step
        notice(f"'{printable(step)}' is passed over: Orbax has not committed it.")
    raise refusal(folder, "Orbax has committed none of its steps. Wait for the save to end.")


def _is_open(step: Path) -> bool:
    """Whether Orbax has noted the start of this save, and not its end."""
    notes = step_metadata(step)
    return bool(notes.get("init_timestamp_nsecs")) and not notes.get("commit_timestamp_nsecs")


def is_step(folder: Place) -> bool:
    if is_checkpoint(folder):
        return False
    return (folder / STEP_METADATA).is_file() or is_checkpoint(folder / "default")


def read_step(folder: Path, names: Sequence[str]) -> Archive:
    """The arrays of each item, under its name. The only item of a plain save has no prefix.

    The items that are JSON are its metadata.
    """
    if _is_open(folder) and _COMMIT not in names:
        raise refusal(folder, "Orbax has not committed it. Load an earlier step.")
    handlers = _handlers(folder, names)
    trees: dict[str, Archive] = {}
    parts: list[Part] = []
    metadata: dict[str, object] = {}
    for name, handler in sorted(handlers.items()):
        if name in names and handler.endswith(".JaxRandomKeyCheckpointHandler"):
            parts.append(Part(name, _read_key(folder / name), "checkpoint"))
        elif name in names and handler.endswith(".ArrayCheckpointHandler"):
            parts.append(Part(name, read(folder / name), "checkpoint"))
        elif name in names and _JSON_HANDLER.search(handler):
            metadata[name] = _read_json(folder / name)
        elif _TREE_HANDLER.search(handler) or is_checkpoint(folder / name):
            if name not in names:
                raise refusal(folder, f"it is incomplete: it lacks the item {some([name])}.")
            trees[name] = read(folder / name)
    # The names that Orbax gives an item which the user has not named.
    is_v1 = any(".v1." in handler for handler in handlers.values())
    default_names = {"state", "pytree"} if is_v1 else {"default"}
    if not parts and len(trees) == 1 and trees.keys() <= default_names:
        (tree,) = trees.values()
        tree.metadata |= metadata
        return tree
    values: dict[str, Plain] = {}
    for name, tree in trees.items():
        parts += [Part(f"{name}/{path}", tree, path) for path in tree.entries]
        values |= {f"{name}/{path}": value for path, value in tree.extras.values.items()}
    if not parts:
        raise refusal(folder, f"none of its items holds arrays. It holds: {some(names)}.")
    return join_archives(folder, parts, metadata, Extras(values))


def _handlers(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """For each item of a step, the class that wrote it, or `""` where that is not recorded."""
    handlers = step_metadata(folder).get("item_handlers")
    if isinstance(handlers, str):  # One handler alone is that of a checkpoint, and not of a step.
        raise refusal(folder, "the checkpoint is damaged or holds no tree: it lacks '_METADATA'.")
    return handlers or {name: "" for name in names if is_checkpoint(folder / name)}


def _read_json(item: Path) -> object:
    """The content of the item's one file, whose name the user has chosen."""
    visible = [name for name in os.listdir(item) if not name.startswith(".")]
    (name,) = set(visible) - {_COMMIT, STEP_METADATA}
    return json.loads((item / name).read_bytes())


def _read_key(item: Path) -> Archive:
    """An item of `JaxRandomKeySave`. It records no implementation, so Orbax takes the default."""
    (notes,) = item.glob("*_metadata")
    typed = json.loads((notes / "metadata").read_bytes())["typed"]
    impl = str(jax.random.key_impl(jax.random.key(0)))
    data = item / notes.name.removesuffix("_metadata")
    return read(data, {"checkpoint": impl} if typed else {})
