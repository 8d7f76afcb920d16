"""The folders that Orbax puts around a checkpoint: a run of steps, and a step of items."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from paramtree._base.messages import notice, printable, some
from paramtree._storage import atomic
from paramtree._storage.archive import Archive, join_archives
from paramtree._storage.formats.orbax_read import STEP_METADATA, is_checkpoint, read, step_metadata
from paramtree._storage.places import Place
from paramtree._storage.refusals import refusal
from paramtree._tree.extras import Extras

_COMMIT = "commit_success.txt"
# Other handlers write a tree too, as that of a partial save does. Their items show it.
_TREE_HANDLER = re.compile(r"\.(PyTree|Standard)(Checkpoint)?Handler$")
# Flax's steps may be floats.
_STEP = re.compile(r"(.*_)?([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")


def newest_step(folder: Path, names: Sequence[str]) -> Path | None:
    """The last step of a `CheckpointManager` or of Flax's `save_checkpoint` that was committed."""
    runs: dict[str, dict[float, Path]] = {}
    for name in map(atomic.target_name, names):
        if found := _STEP.fullmatch(name):
            runs.setdefault(found[1] or "", {})[float(found[2])] = atomic.current_path(
                folder / name
            )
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
        if step.is_file() or (step / _COMMIT).exists() or not (has_commits or _is_open(step)):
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
    handlers = step_metadata(folder).get("item_handlers")
    if isinstance(handlers, str):
        raise refusal(folder, "the checkpoint is damaged or holds no tree: it lacks '_METADATA'.")
    handlers = handlers or {name: "" for name in names if is_checkpoint(folder / name)}
    items, parts, metadata = [], [], {}
    for name, handler in sorted(handlers.items()):
        if name in names and handler.endswith(".JaxRandomKeyCheckpointHandler"):
            parts.append((name, _read_key(folder / name), "checkpoint"))
        elif name in names and handler.endswith(".ArrayCheckpointHandler"):
            parts.append((name, read(folder / name), "checkpoint"))
        elif name in names and re.search(r"\.Json(Checkpoint)?Handler$", handler):
            metadata[name] = _read_json(folder / name)
        elif _TREE_HANDLER.search(handler) or is_checkpoint(folder / name):
            if name not in names:
                raise refusal(folder, f"it is incomplete: it lacks the item {some([name])}.")
            items.append((name, read(folder / name)))
    is_v1 = any(".v1." in handler for handler in handlers.values())
    unnamed = ("state", "pytree") if is_v1 else ("default",)
    if not parts and len(items) == 1 and items[0][0] in unnamed:
        items[0][1].metadata |= metadata
        return items[0][1]
    parts += [(f"{name}/{path}", item, path) for name, item in items for path in item.entries]
    if not parts:
        raise refusal(folder, f"none of its items holds arrays. It holds: {some(names)}.")
    values = {f"{name}/{p}": x for name, item in items for p, x in item.extras.values.items()}
    return join_archives(folder, parts, metadata, Extras(values))


def _read_json(item: Path) -> Any:
    """The handler lets its user name the one file."""
    (name,) = (n for n in os.listdir(item) if n not in (_COMMIT, STEP_METADATA) and n[0] != ".")
    return json.loads((item / name).read_bytes())


def _read_key(item: Path) -> Archive:
    """An item of `JaxRandomKeySave`. It records no implementation, so Orbax takes the default."""
    (notes,) = item.glob("*_metadata")
    typed = json.loads((notes / "metadata").read_bytes())["typed"]
    impl = str(jax.random.key_impl(jax.random.key(0)))
    data = item / notes.name.removesuffix("_metadata")
    return read(data, {"checkpoint": impl} if typed else {})
