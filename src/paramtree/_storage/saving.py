"""`save`: any tree, by path, in the format that the file name asks for."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from paramtree._base.dtypes import HOST_ARRAYS, NUMBERS, is_numeric
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import Row, listing, printable, shorten
from paramtree._base.tracing import is_concrete
from paramtree._storage import hub_folder, orbax_directory, orbax_writing, safetensors_file
from paramtree._storage.archive import Outline, own_entry
from paramtree._storage.manifest import Contents
from paramtree._storage.metadata import checked_metadata
from paramtree._storage.opening import PathLike, full_path
from paramtree._tree.inventory import Inventory, as_plain
from paramtree._tree.opaque import is_empty

_OTHER_FORMATS = (".safetensor", ".npz", ".npy", ".pt", ".pth", ".bin", ".pkl", ".msgpack")


def save(
    path: PathLike,
    tree: Any,
    *,
    sep: str = "/",
    metadata: Mapping[str, Any] | None = None,
    checksum: bool = True,
) -> None:
    """Write all that `tree` holds, with its tags, so that `load(like=)` gives it back.

    What stood at `path` is replaced only once the new file is whole and opens. Savers of one path
    take turns. Packing and devices leave no trace. With several processes, each of them makes this
    call, with the same tree.

    Args:
        path: One that ends in `.safetensors` gives a file that any safetensors reader opens. Any
            other gives an Orbax directory, in which each process writes its own shards.
        tree: Any pytree of arrays, numbers, strings, bytes, enum members and plain dataclasses.
            Functions, classes and dtypes in it are code, and are not saved.
        sep: What joins the segments of a name in a safetensors file. PyTorch uses `"."`.
        metadata: A JSON object that travels with the tree. `pt.metadata` reads it.
        checksum: Add CRC-32s of the arrays and of the manifest, which `load` verifies.

    Raises:
        ArgumentTypeError: If any other object in `tree` holds data. It lists the paths.
    """
    target = full_path(path, "save")
    single = target.name.lower().endswith(safetensors_file.SUFFIX)
    if target.suffix.lower() in _OTHER_FORMATS or hub_folder.is_index(target.name):
        raise ArgumentError(
            f"save: '{printable(target)}' would be a directory, and no {target.suffix} file. End "
            "the name in .safetensors for one file, or leave the suffix out."
        )
    if not isinstance(sep, str) or not sep or not (single or sep == "/"):
        raise ArgumentError(
            f"save: sep={sep!r} must be a non-empty string, and needs a .safetensors path."
        )
    contents = contents_of(Inventory(tree, "save"), metadata, single, sep)
    if single:
        safetensors_file.write(target, contents, sep, checksum)
    else:
        orbax_writing.write(target, contents, checksum)


def contents_of(inventory: Inventory, metadata: Any, single: bool, sep: str = "/") -> Contents:
    """What to write to a `single` file or to a directory. Raises if any of it cannot be saved."""
    metadata = checked_metadata(metadata)
    _check_objects(inventory)
    flat = inventory.flat
    rows: list[Row] = [
        (n, why)
        for n, x in zip(flat.layout.buffer_names, flat.buffers, strict=True)
        if (why := _unfit(x))
    ]
    if rows:
        remedy = "Save plain arrays of numbers, outside jit and before a call donates them."
        raise ArgumentTypeError(listing("save: these leaves cannot be saved.", rows, remedy))
    buffers = tuple(x if isinstance(x, jax.Array) else np.asarray(x) for x in flat.buffers)
    paths, leaves = flat.layout.paths, flat.holding(buffers).leaves()
    names = [p.replace("/", sep) if single else orbax_directory.stored_name(p) for p in paths]
    taken = Counter([*names, *[safetensors_file.RESERVED] * single])
    rows = [
        (p, f"would be named {name!r}")
        for p, name in zip(paths, names, strict=True)
        if taken[name] > 1
    ]
    if rows:
        raise ArgumentError(
            listing(
                "save: names collide in the file.", rows, "Rename the leaves, or use another sep=."
            )
        )
    entries = dict(zip(paths, map(own_entry, names, leaves, flat.layout.tags), strict=True))
    values = {path: as_plain(value) for path, value in inventory.values.items()}
    rules = {path: label for path, label in inventory.rules.items() if label}
    contents = Contents(entries, leaves, metadata, Outline(values, inventory.lengths, rules, True))
    if single:
        safetensors_file.check_header_size(contents)
    return contents


def _check_objects(inventory: Inventory) -> None:
    inventory.check_functions()
    rows: list[Row] = [
        (path, f"is a {shorten(type(x).__name__)}")
        for path, x in inventory.objects.items()
        if not is_empty(x)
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
