"""`save`, and what any save takes of a tree."""

from collections import Counter
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._base.arrays import HOST_ARRAYS, NUMBERS, Array, PyTree, blocks
from paramtree._base.devices import distinct_shards, is_offloaded, to_device_memory
from paramtree._base.dtypes import is_floating, is_key, is_numeric
from paramtree._base.errors import ArgumentError, ArgumentTypeError
from paramtree._base.messages import listing, printable, shorten
from paramtree._base.tracing import is_concrete
from paramtree._layout.layout import Layout
from paramtree._storage.archive import Contents, dots_to_path, entry_of
from paramtree._storage.conversion import Conversion, check_conversion, to_tensors
from paramtree._storage.formats import huggingface, orbax_read, orbax_write, safetensors
from paramtree._storage.formats.orbax_write import is_by_shard
from paramtree._storage.places import PathLike, full_path, on_disk
from paramtree._storage.processes import is_local, spans_processes
from paramtree._tree.inventory import Extras, Inventory, as_plain
from paramtree._tree.opaque import is_empty

_OTHER_FORMATS = (".safetensor", ".npz", ".npy", ".pt", ".pth", ".bin", ".pkl", ".msgpack")


def save(
    path: PathLike,
    tree: PyTree,
    *,
    sep: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    checksum: bool = True,
    via: Conversion | None = None,
) -> None:
    """Write all that `tree` holds, with its tags, so that `load(like=)` gives it back.

    What stood at `path` is replaced only once the new file is whole and opens. Savers of one path
    take turns. Packing and devices leave no trace. With several processes, each of them makes this
    call, with the same tree.

    Args:
        path: One that ends in `.safetensors` gives a file that any safetensors reader opens. Any
            other gives an Orbax directory, in which each process writes its own shards. A file may
            be at a URL, such as `s3://bucket/model.safetensors`.
        tree: Any pytree of arrays, numbers, strings, bytes, enum members and plain dataclasses.
            Functions, classes and dtypes in it are code, and are not saved.
        sep: What joins the segments of a name in a safetensors file: by default `"/"`, or
            what the rules of `via` have. PyTorch uses `"."`.
        metadata: A JSON object that travels with the tree. `pt.metadata` reads it.
        checksum: Add CRC-32s of the arrays and of the manifest, which `load` verifies.
        via: A `Conversion`. The file then holds the weights alone, under its names and with its
            axes, for other programs to load.

    Raises:
        ArgumentTypeError: If any other object in `tree` holds data. It lists the paths.
    """
    target = full_path(path, "save")
    single = target.name.lower().endswith(safetensors.SUFFIX)
    if target.suffix.lower() in _OTHER_FORMATS or huggingface.is_index(target.name):
        raise ArgumentError(
            f"save: '{printable(target)}' would be a directory, and no {target.suffix} file. End "
            "the name in .safetensors for one file, or leave the suffix out."
        )
    if sep not in (None, "/") and not (single and sep and isinstance(sep, str)):
        raise ArgumentError(
            f"save: sep={sep!r} must be a non-empty string, and needs a .safetensors path."
        )
    given = inventory = Inventory(tree, "save")
    names = {}
    if via is not None:
        check_conversion(via, "save")
        tensors = to_tensors(via, given, _leaves_of(given))
        names = {name if "/" in name else dots_to_path(name): name for name in tensors}
        inventory = Inventory(dict(zip(names, tensors.values(), strict=True)), "save")

    def name_of(path: str) -> str:
        return path.replace("/", sep) if sep else names.get(path, path)

    contents = contents_of(inventory, metadata, single=single, name_of=name_of)
    if single:
        together, for_torch = spans_processes(given.tree), sep == "." or via is not None
        safetensors.write(
            target, contents, for_torch=for_torch, checksum=checksum, together=together
        )
    else:
        orbax_write.write(on_disk(target, "save"), contents, checksum)


def contents_of(
    inventory: Inventory, metadata: Any, *, single: bool, name_of: Callable[[str], str] = str
) -> Contents:
    """What to write to a `single` file or to a directory. Raises if any of it cannot be saved."""
    metadata = _copy_metadata(metadata)
    _check_objects(inventory)
    flat = inventory.flat
    paths, leaves = flat.layout.paths, tuple(_leaves_of(inventory).values())
    names = list(map(name_of if single else orbax_read.stored_name, paths))
    taken = Counter([*names, *[safetensors.RESERVED] * single])
    rows = [
        (p, f"would be named {name!r}")
        for p, name in zip(paths, names, strict=True)
        if taken[name] > 1
    ]
    if rows:
        remedy = "Rename the leaves, or use another sep=."
        raise ArgumentError(listing("save: names collide in the file.", rows, remedy))
    entries = dict(zip(paths, map(entry_of, names, leaves, flat.layout.tags), strict=True))
    values = {path: as_plain(value) for path, value in inventory.values.items()}
    rules = {path: label for path, label in inventory.rules.items() if label}
    contents = Contents(entries, leaves, metadata, Extras(values, inventory.lengths, rules, True))
    if single:
        safetensors.check_header_size(contents)
    return contents


def _leaves_of(inventory: Inventory) -> dict[str, Array]:
    flat = inventory.flat
    named = zip(flat.layout.buffer_names, flat.buffers, strict=True)
    rows = [(name, why) for name, x in named if (why := _unfit(x))]
    if rows:
        remedy = "Save plain arrays of numbers, outside jit and before a call donates them."
        raise ArgumentTypeError(listing("save: these leaves cannot be saved.", rows, remedy))
    buffers = tuple(x if isinstance(x, jax.Array) else np.asarray(x) for x in flat.buffers)
    return flat.with_buffers(buffers).by_path()


def _check_objects(inventory: Inventory) -> None:
    inventory.check_functions()
    rows = [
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


# The JSON object that travels with a tree.

# Readers of JSON recurse, and Python refuses to parse an integer of over 4,300 digits.
_MAX_DEPTH, _MAX_BITS = 100, 14_000


def _copy_metadata(value: Any) -> dict[str, Any]:
    """A copy of the `metadata=` argument, in JSON's types."""
    if not isinstance(value, (Mapping, NoneType)):
        raise ArgumentTypeError(
            f"save: metadata is a dict, not a {type(value).__name__}. Give the value a name, as in "
            "{'note': value}, or use vars() or dataclasses.asdict() on a config."
        )
    copied: dict[str, Any] = _as_json({} if value is None else value, ())
    return copied


def _as_json(value: Any, keys: tuple[str | int, ...]) -> Any:
    if len(keys) > _MAX_DEPTH:
        raise ArgumentError(
            f"{_naming(keys)} is over {_MAX_DEPTH} levels deep, or contains itself. Flatten it."
        )
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise ArgumentTypeError(
                    f"{_naming(keys)} has the key {shorten(repr(key))}, and JSON's keys are "
                    "strings. Use str(key)."
                )
        return {key: _as_json(inner, (*keys, key)) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(inner, (*keys, i)) for i, inner in enumerate(value)]
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        raise ArgumentError(f"{_naming(keys)} has over {_MAX_BITS:,} bits. Use hex(value).")
    if isinstance(value, (str, int, float, NoneType)):
        return value
    remedy = (
        "Put it into the tree, or call .tolist() on it."
        if hasattr(value, "tolist")
        else "Use dicts, lists, strings, numbers, bools and None."
    )
    raise ArgumentTypeError(
        f"{_naming(keys)} is a {shorten(type(value).__name__)}, which JSON cannot hold. {remedy}"
    )


def _naming(keys: tuple[str | int, ...]) -> str:
    return "save: metadata" + shorten("".join(f"[{key!r}]" for key in keys))


# Leaves that stay as they are while the program donates or changes its own.


def snapshot(
    contents: Contents, layout: Layout, sharded: bool
) -> tuple[Contents, Callable[[], int]]:
    """Copy `contents`, so that bringing it to the host gives one copy that nothing else holds.

    `layout` is that of the saved tree. A leaf that was cut out of a buffer is a copy already.
    The second result counts the leaves that hold a NaN. Any thread may call it.
    """
    leaves = [
        leaf if len(layout.groups[place[0]]) > 1 else _copy_leaf(leaf, sharded)
        for leaf, place in zip(contents.leaves, layout.places, strict=True)
    ]
    # A weak leaf that came back strong would change the dtypes that the run computes in.
    entries = {
        path: entry._replace(weak=bool(getattr(leaf, "weak_type", False)))
        for (path, entry), leaf in zip(contents.entries.items(), contents.leaves, strict=True)
    }
    # The host of one process may never see the whole of a split leaf, so its devices look.
    witnesses = [
        _nan_or_zero(to_device_memory(x)) if _stays_split(x, sharded) else np.asarray(x)
        for x in leaves
        if is_floating(x.dtype)
    ]

    def count_nan() -> int:
        return sum(any(np.isnan(part).any() for part in blocks(np.asarray(x))) for x in witnesses)

    return contents._replace(entries=entries, leaves=leaves), count_nan


def _stays_split(x: Array, sharded: bool) -> bool:
    return not is_local(x) or (sharded and is_by_shard(x))


@jax.jit
def _nan_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(), jnp.nan, 0)


def _platform(x: Array) -> str:
    return str(next(iter(x.devices())).platform)


def _copy_leaf(x: Array, sharded: bool) -> Array:
    if isinstance(x, np.ndarray):
        return x.copy()
    if _platform(x) != "cpu" and not is_offloaded(x.sharding):
        return x  # The transfer is the copy.
    # The host's view of such an array is no copy, and may be the memory of a NumPy array.
    if is_key(x.dtype):
        return jax.random.wrap_key_data(
            _copy_leaf(jax.random.key_data(x), sharded), impl=jax.random.key_impl(x)
        )
    if _stays_split(x, sharded):
        shards = distinct_shards(x)
        return jax.make_array_from_callback(
            x.shape, x.sharding, lambda index: np.array(shards[str(index)]), x.dtype
        )
    if x.is_fully_replicated:
        return np.array(x)
    # JAX would keep the array that it joins from the shards for as long as `x` lives.
    whole = np.empty(x.shape, x.dtype)
    for shard in x.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = shard.data
    return whole
