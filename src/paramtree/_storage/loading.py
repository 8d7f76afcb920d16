"""`load`: a file's leaves, as `Params` or in the structure of a template."""

from collections.abc import Callable, Mapping
from itertools import compress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from paramtree._base.dtypes import (
    ARRAYS,
    HOST_ARRAYS,
    NUMBERS,
    canonical,
    cast,
    castable,
    to_host,
    weak,
)
from paramtree._base.errors import ArgumentError, PathError, StructureError
from paramtree._base.messages import Row, listing, notice
from paramtree._base.paths import checked, no_scope
from paramtree._base.shardings import on_real_devices, put, replicated, to_numpy
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import Buffers, subset
from paramtree._layout.pairing import Described, described
from paramtree._layout.selectors import Where, match, require_some, resolve
from paramtree._storage import fitting
from paramtree._storage.archive import Archive, joined
from paramtree._storage.opening import PathLike, chooser, reading_chosen
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import ROOT, flatten, settings
from paramtree._tree.packed import params_of
from paramtree._tree.params import Params
from paramtree._tree.spec import Spec
from paramtree.sharding._placement import Placement, checked_placement

T = TypeVar("T")
Specs: TypeAlias = Mapping[str, "Spec | Specs"]


@overload
def load(
    path: PathLike,
    like: Specs | None = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> Params: ...
@overload
def load(
    path: PathLike,
    like: T,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> T: ...
def load(
    path: PathLike,
    like: Any = None,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> Any:
    """The leaves of a file: one of `save`'s, or someone else's. Nothing is ever unpickled.

    Args:
        path: A safetensors file, a Hugging Face folder, an Orbax directory, step or run, an `.npz`,
            or a file of Flax's `to_bytes`. In other people's safetensors and `.npz` files, the dots
            in a name become slashes. A directory of `Checkpoints` gives its newest step.
        like: A tree that gives the result its structure, dtypes, tags and shardings. Abstract
            shapes will do, and a spec table gives `Params`. Without it the result is `Params`.
        where: Read only these leaves. With `like`, the others come from it.
        placement: Shard the result by this.
        strict: With `False`, leaves that the file lacks come from `like`, and those that `like`
            lacks are dropped. A notice lists both. A wrong shape or kind of dtype raises all the
            same, and so do missing moments of an optimizer whose count the file has.
        scope: Read the subtree under this path as if it were the file. The other arguments then
            see paths without it.

    Returns:
        A tree in the type of `like`, or else `Params`. Without `like` they have the file's tags,
            and where it has none, every floating leaf is `trainable`.

    Raises:
        MissingFileError: If there is nothing at `path`.
        FileFormatError: If the file is damaged, or in a format that is not read.
        StructureError: If the file does not fit `like`. It lists the paths.
    """
    return load_chosen(
        chooser(path), like, where=where, placement=placement, strict=strict, scope=scope
    )


def load_chosen(
    choose: Callable[[], Path],
    like: Any,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> Any:
    tree, skipped = reading_chosen(
        choose, lambda archive: _load(_under(archive, scope), like, where, placement, strict)
    )
    if skipped:
        notice(skipped)
    return tree


def _under(archive: Archive, scope: str | None) -> Archive:
    """The file that saving the subtree at `scope` would have given. That may be one bare array."""
    if scope is None:
        return archive
    paths = archive.layout.paths
    inside = [paths[i] for i in archive.layout.under(checked(scope))]
    parts = [(path[len(scope) + 1 :], archive, path) for path in inside]
    if not parts and scope not in archive.entries:
        raise PathError(f"{fitting.loading(archive)}: {no_scope(scope, paths)}")
    return joined(archive.file, parts or [(ROOT, archive, scope)])


def _load(
    archive: Archive, like: Any, where: Any, placement: Placement | None, strict: bool
) -> tuple[Any, str]:
    """The tree, and the text of a notice."""
    if like is None:
        specs = (Spec(entry.shape, entry.dtype) for entry in archive.entries.values())
        flat = flatten(params_of(archive.layout, specs))
    else:
        flat = flatten(like, numbers=True)
    mask = resolve(flat.layout, where, "load")
    if where is not None:
        require_some(flat.layout, mask, "load")
    shardings = _shardings(like, flat, placement)
    is_table = isinstance(like, Mapping) and all(isinstance(x, Spec) for x in flat.buffers)
    if like is None or (is_table and flat.buffers):
        flat = flatten(params_of(subset(flat.layout, mask), compress(flat.buffers, mask)))
        shardings, mask = list(compress(shardings, mask)), flat.layout.everything
    # A setting that the file lacks, like a dropout rate, stays as it is.
    absent = settings(like) - archive.entries.keys()
    mask = bytes(m and p not in absent for p, m in zip(flat.layout.paths, mask, strict=True))
    old = tuple(np.asarray(x) if type(x) in NUMBERS else x for x in flat.buffers)
    ours = described(flat.layout, old, mask)
    fitting.check_fit(archive, ours, strict, where is not None)
    kept = [path for path in ours if path not in archive.entries]
    if kept:
        fitting.check_counts(archive, ours, kept)
    result = flat.rebuild(_fill(archive, flat, old, ours, shardings))
    if strict:
        return result, ""
    asked = resolve(archive.layout, None if where is None else match(where, optional=True), "load")
    dropped = [p for p in compress(archive.entries, asked) if p not in flat.layout.index]
    return result, fitting.skipped(archive, kept, dropped)


def _shardings(like: Any, flat: Flat[Any], placement: Placement | None) -> list[Any]:
    """Where each buffer goes. `None` leaves it to JAX."""
    if placement is not None:
        tree = flat.rebuild(flat.buffers) if like is None else like
        found = flat.buffers_of(checked_placement(placement, "load").shardings(tree))
        return [s if isinstance(s, Sharding) else None for s in found]
    return on_real_devices(
        [
            getattr(x, "sharding", None) if getattr(x, "committed", True) else None
            for x in flat.buffers
        ]
    )


def _fill(
    archive: Archive, flat: Flat[Any], old: Buffers, ours: Described, shardings: list[Any]
) -> list[Any]:
    """The buffers of `flat`, with the file's values at those paths of `ours` that it has."""
    layout = flat.layout
    homes = {path: place[0] for path, place in zip(layout.paths, layout.places, strict=True)}
    part = subset(
        layout.unpacked(), bytes(path in ours and path in archive.entries for path in layout.paths)
    )
    rows: list[Row] = [
        (p, "") for p, b in homes.items() if p not in part.index and not isinstance(old[b], ARRAYS)
    ]
    if rows:
        headline = (
            f"{fitting.loading(archive)}: these leaves are not read, and like has no values for "
            "them."
        )
        raise StructureError(listing(headline, rows, "Pass a tree of arrays as like."))

    wanted = {}
    for path in part.paths:
        sharding = shardings[homes[path]]
        shared = sharding is not None and layout.index[path] in layout.packed_shapes
        wanted[path] = replicated(sharding) if shared else sharding
    fitting.check_splits(archive, wanted)
    leaves = []
    for (path, sharding), value in zip(wanted.items(), archive.read(wanted), strict=True):
        template = flat.buffers[homes[path]]
        on_host = sharding is None and isinstance(template, (*NUMBERS, *HOST_ARRAYS))
        try:
            leaf = _convert(path, value, ours[path][1], sharding, on_host)
        except ArgumentError as error:
            raise ArgumentError(f"{fitting.loading(archive)}: {error}") from None
        leaves.append(weak(leaf) if archive.entries[path].weak and not on_host else leaf)
    buffers = regroup(layout, (part, leaves), (layout, old))
    return list(map(_finish, buffers, flat.buffers, shardings))


def _convert(path: str, value: Any, dtype: Any, sharding: Any, on_host: bool) -> Any:
    if isinstance(value, jax.Array) and castable(value.dtype, dtype):
        result = cast(value, dtype)
        if value.dtype == dtype or jnp.array_equal(jnp.isfinite(value), jnp.isfinite(result)):
            return result
        # A value has overflowed, and `to_host` says which.
    if on_host:
        return to_host(path, value, dtype, copy=False)
    return jax.device_put(to_host(path, to_numpy(value), canonical(dtype), copy=False), sharding)


def _finish(buffer: Any, template: Any, sharding: Any) -> Any:
    if sharding is None:
        return buffer.item() if type(template) in NUMBERS else buffer
    return (
        put(buffer, sharding) if isinstance(buffer, jax.Array) else jax.device_put(buffer, sharding)
    )
