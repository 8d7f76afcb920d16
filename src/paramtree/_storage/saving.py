"""`save`: any tree, by path, in the format that the file name asks for."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from paramtree._base.dtypes import HOST_ARRAYS, NUMBERS, is_numeric
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import Row, listing, printable
from paramtree._base.tracing import is_concrete
from paramtree._storage import orbax_directory, orbax_writing, safetensors_file
from paramtree._storage.archive import own_entry
from paramtree._storage.manifest import Contents
from paramtree._storage.metadata import checked_metadata
from paramtree._storage.opening import PathLike, full_path
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import flatten

_OTHER_FORMATS = (".safetensor", ".npz", ".npy", ".pt", ".pth", ".bin", ".pkl")


def save(
    path: PathLike,
    tree: Any,
    *,
    sep: str = "/",
    metadata: Mapping[str, Any] | None = None,
    checksum: bool = False,
) -> None:
    """Write the arrays and the numbers of `tree`, with their tags.

    What stood at `path` is replaced only once the new file is whole and opens. Savers of one path
    take turns. Packing and devices leave no trace. With several processes, each of them makes this
    call, with the same tree.

    Args:
        path: One that ends in `.safetensors` gives a file that any safetensors reader opens. Any
            other gives an Orbax directory, in which each process writes its own shards.
        tree: Any pytree. Strings and functions in it are not saved. Neither is an object that is
            no pytree, and one that holds data gives a notice.
        sep: What joins the segments of a name in a safetensors file. PyTorch uses `"."`.
        metadata: A JSON object that travels with the tree. `pt.metadata` reads it.
        checksum: Add a CRC-32 of each tensor and of the manifest, which `load` verifies. It is for
            safetensors files only.
    """
    target, flat = full_path(path, "save"), flatten(tree, numbers=True, saving=True)
    single = target.name.lower().endswith(safetensors_file.SUFFIX)
    if target.suffix.lower() in _OTHER_FORMATS:
        raise ArgumentError(
            f"save: '{printable(target)}' would be a directory, and no {target.suffix} file. End "
            "the name in .safetensors for one file, or leave the suffix out."
        )
    if not isinstance(sep, str) or not sep or not (single or sep == "/"):
        raise ArgumentError(
            f"save: sep={sep!r} must be a non-empty string, and needs a .safetensors path."
        )
    if checksum and not single:
        raise ArgumentError(
            f"save: checksum=True needs a .safetensors path, and '{printable(target)}' would be an "
            "Orbax directory. End the name in .safetensors, or leave checksum= out."
        )
    contents = contents_of(flat, metadata, single, sep)
    if single:
        safetensors_file.write(target, contents, sep, checksum)
    else:
        orbax_writing.write(target, contents)


def contents_of(flat: Flat[Any], metadata: Any, single: bool, sep: str = "/") -> Contents:
    """What to write to a `single` file or to a directory. Raises if any of it cannot be saved."""
    metadata = checked_metadata(metadata)
    buffers = tuple(
        np.asarray(x) if isinstance(x, (*NUMBERS, *HOST_ARRAYS)) else x for x in flat.buffers
    )
    rows: list[Row] = [
        (n, why)
        for n, x in zip(flat.layout.buffer_names, buffers, strict=True)
        if (why := _unfit(x))
    ]
    if rows:
        remedy = "Save arrays that hold values, outside jit and before a call donates them."
        raise ArgumentTypeError(listing("save: these leaves have no values to save.", rows, remedy))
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
    return Contents(entries, leaves, metadata)


def _unfit(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray):
        return "" if is_numeric(leaf.dtype) else f"holds {leaf.dtype} data"
    if not is_concrete(leaf):
        return "is a tracer" if isinstance(leaf, jax.Array) else f"is a {type(leaf).__name__}"
    return "was deleted" if leaf.is_deleted() else ""
