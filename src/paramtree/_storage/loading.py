"""`load`: a file's leaves, as `Params` or in the structure of a template."""

from collections.abc import Callable, Mapping
from itertools import compress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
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
from paramtree._base.paths import checked, no_scope, scopes
from paramtree._base.shardings import (
    from_host,
    on_real_devices,
    put,
    replicated,
    to_device,
    to_numpy,
)
from paramtree._exec.regroup import regroup
from paramtree._layout.layout import subset
from paramtree._layout.pairing import Described
from paramtree._layout.selectors import Where
from paramtree._storage import fitting
from paramtree._storage.archive import Archive, Outline, joined
from paramtree._storage.opening import PathLike, chooser, reading_chosen
from paramtree._storage.optimizer_fit import check_optimizers
from paramtree._storage.processes import check_same_file
from paramtree._tree.flat import Flat
from paramtree._tree.flatten import ROOT, flatten
from paramtree._tree.inventory import Inventory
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
            shapes will do, and a spec table gives `Params`. Without it the result is `Params`,
            which hold the arrays and the numbers, and no strings.
        where: Read only these leaves. With `like`, the others come from it, and it must have each
            path of the file that is selected.
        placement: Shard the result by this.
        strict: With `False`, leaves that the file lacks come from `like`, and those that `like`
            lacks are dropped. A notice lists both. A wrong shape or kind of dtype raises all the
            same, and so does the state of an optimizer's rule that would be read in part.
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
    tree, identity = load_chosen(
        chooser(path), like, where=where, placement=placement, strict=strict, scope=scope
    )
    check_same_file(tree, identity)
    return tree


def load_chosen(
    choose: Callable[[], Path],
    like: Any,
    *,
    where: "Where | None" = None,
    placement: Placement | None = None,
    strict: bool = True,
    scope: str | None = None,
) -> tuple[Any, str]:
    """The tree, and words that tell the file from another."""

    def use(archive: Archive) -> tuple[Any, str, str]:
        loaded = _load(_under(archive, scope), like, where, placement, strict)
        return *loaded, f"checksum {archive.checksum or 'unknown'}"

    tree, skipped, identity = reading_chosen(choose, use)
    if skipped:
        notice(skipped)
    return tree, identity


def _under(archive: Archive, scope: str | None) -> Archive:
    """The file that saving the subtree at `scope` would have given. That may be one bare leaf."""
    if scope is None:
        return archive
    paths, outline = archive.layout.paths, archive.outline.under(checked(scope))
    parts = [(paths[i][len(scope) + 1 :], archive, paths[i]) for i in archive.layout.under(scope)]
    if not parts and scope in archive.entries:
        parts = [(ROOT, archive, scope)]
    if not parts and not any(value is not None for value in outline.values.values()):
        raise PathError(f"{fitting.loading(archive)}: {no_scope(scope, paths)}")
    return joined(archive.file, parts, outline=outline)


def _load(
    archive: Archive, like: Any, where: Any, placement: Placement | None, strict: bool
) -> tuple[Any, str]:
    """The tree, and the text of a notice."""
    if like is None:
        if not archive.entries and any(archive.outline.values.values()):
            raise ArgumentError(
                f"{fitting.loading(archive)}: this is text, which Params cannot hold. Pass like=, "
                "such as like='' for one string."
            )
        specs = (Spec(entry.shape, entry.dtype) for entry in archive.entries.values())
        like, archive.outline = params_of(archive.layout, specs), Outline()
    # A file that leaves things out may lack a dataclass, which then stays as it is.
    known = None if archive.outline.is_whole else scopes(archive.entries)
    inventory = Inventory(like, "load", known)
    inventory.check_functions()
    flat, shardings = inventory.flat, _shardings(inventory, placement)
    fit = fitting.fit(archive, inventory, where, strict)
    if (
        isinstance(like, Mapping)
        and flat.buffers
        and all(isinstance(x, Spec) for x in flat.buffers)
    ):
        mask = bytes(path in fit.arrays for path in flat.layout.paths)
        flat = flatten(params_of(subset(flat.layout, mask), compress(flat.buffers, mask)))
        shardings = list(compress(shardings, mask))
        return flat.rebuild(_fill(archive, flat, fit.arrays, shardings)), fit.notice
    check_optimizers(archive, inventory, fit.arrays.keys() & archive.entries.keys())
    tree = flat.rebuild(_fill(archive, flat, fit.arrays, shardings))
    return inventory.rebuild(tree, fit.values), fit.notice


def _shardings(inventory: Inventory, placement: Placement | None) -> list[Any]:
    """Where each buffer goes. `None` leaves it to JAX."""
    flat = inventory.flat
    if placement is not None:
        found = flat.buffers_of(checked_placement(placement, "load").shardings(inventory.tree))
        return [
            s if isinstance(s, Sharding) and name not in inventory.settings else None
            for name, s in zip(flat.layout.buffer_names, found, strict=True)
        ]
    return on_real_devices(
        [
            getattr(x, "sharding", None) if getattr(x, "committed", True) else None
            for x in flat.buffers
        ]
    )


def _fill(archive: Archive, flat: Flat[Any], ours: Described, shardings: list[Any]) -> list[Any]:
    """The buffers of `flat`, with the file's values at those paths of `ours` that it has."""
    layout, old = flat.layout, fitting.as_arrays(flat.buffers)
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
            advice = "To read the rest, pass where= or scope=."
            raise ArgumentError(f"{fitting.loading(archive)}: {error}\n{advice}") from None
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
    return from_host(to_host(path, to_numpy(value), canonical(dtype), copy=False), sharding)


def _finish(buffer: Any, template: Any, sharding: Any) -> Any:
    if sharding is None:
        return buffer.item() if type(template) in NUMBERS else buffer
    return (
        put(buffer, sharding)
        if isinstance(buffer, jax.Array)
        else to_device("like", buffer, sharding)
    )
