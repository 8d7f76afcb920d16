"""`save`."""

import enum
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any

from paramtree._base.arrays import PyTree
from paramtree._base.errors import ArgumentError
from paramtree._base.messages import printable, shorten
from paramtree._layout.selectors import Where
from paramtree._storage import shards
from paramtree._storage.atomic import out_of_memory
from paramtree._storage.conversion import Conversion
from paramtree._storage.converting import converted_plan
from paramtree._storage.formats import huggingface, orbax_write, safetensors
from paramtree._storage.metadata import copy_metadata
from paramtree._storage.places import PathLike, Place, check_writable, full_path, on_disk
from paramtree._storage.plan import plan_of
from paramtree._storage.processes import by_lead, spans_processes
from paramtree._tree.inventory import Inventory

_SHARD_BYTES = 5 * 10**9
_OTHER_FORMATS = (".safetensor", ".npz", ".npy", ".pt", ".pth", ".bin", ".pkl", ".msgpack")


def save(
    path: PathLike,
    tree: PyTree,
    *,
    sep: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    checksum: bool = True,
    via: Conversion | None = None,
    where: "Where | None" = None,
    max_shard_bytes: int = _SHARD_BYTES,
) -> None:
    """Write all that `tree` holds, with its tags, so that `load(like=)` gives it back.

    What stood at `path` is replaced only once the new file is whole and opens. Savers of one path
    take turns. Packing and devices leave no trace. With several processes, each of them makes this
    call, with the same tree.

    Args:
        path: One that ends in `.safetensors` gives a file that any safetensors reader opens. One
            that ends in `.safetensors.index.json` gives several such files beside that index, as
            transformers reads them. Any other gives an Orbax directory, in which each process
            writes its own shards. Files may be at a URL, such as `s3://bucket/model.safetensors`.
        tree: Any pytree of arrays, numbers, strings, bytes, enum members and plain dataclasses.
            Functions, classes and dtypes in it are code, and are not saved.
        sep: What joins the segments of a name in a safetensors file: by default `"/"`, or
            what the rules of `via` have. PyTorch uses `"."`.
        metadata: A JSON object that travels with the tree. `pt.metadata` reads it.
        checksum: Add CRC-32s of the arrays and of the manifest, which `load` verifies.
        via: A `Conversion`. The file then holds the weights alone, under its names and with its
            axes, for other programs to load.
        where: Save these leaves alone.
        max_shard_bytes: With an index, the most bytes of tensors in one file. A larger tensor
            gets a file of its own. The host holds one file's tensors at a time.

    Raises:
        ArgumentTypeError: If any other object in `tree` holds data. It lists the paths.
        StructureError: If `via` has the rule `None` for a trainable leaf that `where` selects.
        FileAccessError: If the write fails. What stood at `path` is then unchanged.
    """
    target = full_path(path, "save")
    check_writable(target)
    form = _form_of(target, sep)
    limit = _shard_limit(max_shard_bytes, form)
    notes = copy_metadata(metadata)
    inventory = Inventory(tree, "save")
    plan = plan_of(inventory, where) if via is None else converted_plan(via, inventory, where)
    with out_of_memory(target):
        if form is _Form.DIRECTORY:
            plan = orbax_write.named(plan)
            orbax_write.write(on_disk(target, "save"), plan.contents(notes), checksum=checksum)
            return
        plan = safetensors.named(plan, sep)
        options = safetensors.Options(
            for_torch=sep == "." or via is not None,
            checksum=checksum,
            together=spans_processes(plan.buffers),
        )
        if form is _Form.SHARDS:
            shards.write(target, plan, notes, limit, options)
            return
        by_lead(partial(shards.check_no_twin, target), together=options.together)
        safetensors.write(target, plan.contents(notes), options)


class _Form(enum.Enum):
    FILE = enum.auto()
    SHARDS = enum.auto()
    DIRECTORY = enum.auto()


def _form_of(target: Place, sep: str | None) -> _Form:
    """The form that the name of `target` asks for. Raises if `sep` does not go with it."""
    if target.name.lower().endswith(safetensors.SUFFIX):
        form = _Form.FILE
    elif huggingface.is_index(target.name, safetensors.SUFFIX):
        form = _Form.SHARDS
    elif target.suffix.lower() in _OTHER_FORMATS or huggingface.is_index(target.name):
        raise ArgumentError(
            f"save: '{printable(target)}' would be a directory, and no {target.suffix} file. End "
            "the name in .safetensors for one file, or leave the suffix out."
        )
    else:
        form = _Form.DIRECTORY
    is_text = isinstance(sep, str) and sep != ""
    is_usable = is_text and form is not _Form.DIRECTORY
    if sep not in (None, "/") and not is_usable:
        raise ArgumentError(
            f"save: sep={sep!r} must be a non-empty string, and needs a .safetensors path."
        )
    return form


def _shard_limit(value: object, form: _Form) -> float:
    # `not ... >= 1` also refuses a NaN.
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 1:
        raise ArgumentError(
            f"save: max_shard_bytes is a number of bytes, like 2 * 10**9, not "
            f"{shorten(repr(value))}."
        )
    if value != _SHARD_BYTES and form is not _Form.SHARDS:
        raise ArgumentError(
            "save: max_shard_bytes needs the path of an index, like "
            "'model/model.safetensors.index.json'."
        )
    return float(value)
